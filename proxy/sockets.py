"""TCP sockets that fail loudly."""

import os
import socket
import struct
from contextlib import suppress
from typing import Self

import trio

from kernel.inet import Address
from proxy import limits

_RESET_ON_CLOSE, _FINISH_ON_CLOSE = struct.pack("ii", 1, 0), struct.pack("ii", 0, 0)
_OPTIONS = (
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    (socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, limits.MOST_UNSENT_BYTES),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, limits.KEEPALIVE_IDLE),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, limits.KEEPALIVE_INTERVAL),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, limits.KEEPALIVE_PROBES),
)


class Socket:
    """Closing resets the peer unless `finish` came first, so no fault, even SIGKILL, passes for a clean end.

    Unlike trio's own sockets, these never yield between a system call and its result. The kernel reports a reset
    only once, and the task that gets it must be able to tell the other direction's task before that one runs.
    """

    def __init__(self, raw: socket.socket) -> None:
        self._raw = raw
        raw.setblocking(False)
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        for option in _OPTIONS:
            raw.setsockopt(*option)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def connect(self, source: Address, source_port: int, destination: Address, port: int) -> None:
        self._raw.bind((str(source), source_port))
        with suppress(BlockingIOError):
            self._raw.connect((str(destination), port))
        await trio.lowlevel.wait_writable(self._raw)
        if code := self._raw.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(code, os.strerror(code))

    async def receive(self, most: int) -> bytes:
        while True:
            await trio.lowlevel.wait_readable(self._raw)
            with suppress(BlockingIOError):
                return self._raw.recv(most)

    async def send(self, unsent: bytearray) -> None:
        """Empty the buffer. If this is cancelled, the buffer holds exactly what is still to send."""
        while unsent:
            try:
                del unsent[: self._raw.send(unsent)]
            except BlockingIOError:
                await trio.lowlevel.wait_writable(self._raw)

    def send_end(self) -> None:
        self._raw.shutdown(socket.SHUT_WR)

    def is_quiet(self) -> bool:
        """Whether the connection is up, with nothing to read."""
        try:
            self._raw.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def finish(self) -> None:
        """Close, and let the kernel deliver what it still holds."""
        self._raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _FINISH_ON_CLOSE)
        self.close()

    def close(self) -> None:
        self._raw.close()
