"""A stream whose every byte both ends can predict: a plan, then blocks in turn, then a half-close each way.

Each end reads and writes from one task. A reset is reported only once, so with two the reader could take it for a
clean end.
"""

import hashlib
import secrets
import socket
import struct
from typing import NamedTuple, Self

import trio
from trio.socket import SocketType

MARKER = b"soak plaintext"
_MARKER_SPACING = 512  # so that every full packet has one
_PLAN = struct.Struct(f"!{len(MARKER)}s16sIId")
_CHECKSUM_BYTES = 8


class CorruptionError(Exception):
    pass


class Plan(NamedTuple):
    key: bytes
    blocks: int
    block_bytes: int
    pause: float  # the server's, before it reads each block. A large block waits in the proxies meanwhile

    @classmethod
    def new(cls, blocks: int, block_bytes: int, pause: float = 0) -> Self:
        return cls(secrets.token_bytes(16), blocks, block_bytes, pause)

    def encode(self) -> bytes:
        packed = _PLAN.pack(MARKER, *self)
        return packed + hashlib.shake_128(packed).digest(_CHECKSUM_BYTES)

    def block(self, number: int, sender: str) -> bytes:
        noise = hashlib.shake_128(self.key + f"{sender} {number}".encode()).digest(self.block_bytes)
        pieces = (noise[start : start + _MARKER_SPACING] for start in range(0, len(noise), _MARKER_SPACING))
        return b"".join(MARKER + piece for piece in pieces)[: self.block_bytes]


async def ask(sock: SocketType, plan: Plan, number: int) -> None:
    """The client's side of one exchange."""
    await send(sock, (b"" if number else plan.encode()) + plan.block(number, "client"))
    await expect(sock, plan.block(number, "server"))


async def finish(sock: SocketType) -> None:
    sock.shutdown(socket.SHUT_WR)
    await _expect_end(sock)


async def answer(sock: SocketType) -> None:
    """The server's side of a whole stream."""
    plan = await receive_plan(sock)
    for number in range(plan.blocks):
        await trio.sleep(plan.pause)
        await expect(sock, plan.block(number, "client"))
        await send(sock, plan.block(number, "server"))
    await _expect_end(sock)


async def receive_plan(sock: SocketType) -> Plan:
    encoded = await _receive(sock, _PLAN.size + _CHECKSUM_BYTES)
    plan = Plan(*_PLAN.unpack_from(encoded)[1:])
    if plan.encode() != encoded:
        raise CorruptionError("the plan's checksum is wrong")
    return plan


async def send(sock: SocketType, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[await sock.send(rest) :]


async def expect(sock: SocketType, block: bytes) -> None:
    """Compares as it reads, so that a reset cannot hide the wrong bytes before it."""
    offset = 0
    while offset < len(block):
        piece = await _receive_some(sock, len(block) - offset)
        if not block.startswith(piece, offset):
            raise CorruptionError(f"wrong bytes among the {len(piece)} at offset {offset} of a block")
        offset += len(piece)


def reset_on_close(sock: SocketType, resets: bool = True) -> None:
    """An end that gives up must not look to the other like a truncated stream."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))


async def _receive(sock: SocketType, count: int) -> bytes:
    data = b""
    while len(data) < count:
        data += await _receive_some(sock, count - len(data))
    return data


async def _receive_some(sock: SocketType, most: int) -> bytes:
    if data := await sock.recv(most):
        return data
    raise CorruptionError(f"a clean end with at least {most} bytes to come")


async def _expect_end(sock: SocketType) -> None:
    if await sock.recv(1):
        raise CorruptionError("bytes after the last block")
    reset_on_close(sock, False)
