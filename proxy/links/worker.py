"""The agent's connection to one worker of its relay: sending commands, and passing events to their links and pods."""

import socket
import struct
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import msgspec
import structlog
import trio

from proxy.links import messages
from proxy.links.messages import MAX_LINK_ID, MAX_PACKET

# A worker that takes this long to read a command, or to answer `Sync`, is given up on.
_TIMEOUT = 10
_EVENTS_PER_TURN = 32

_ENCODER, _DECODER = msgspec.msgpack.Encoder(), msgspec.msgpack.Decoder(messages.Event)

PodHandler = Callable[[messages.PodEvent, socket.SocketType | None], None]

log = structlog.get_logger()


class RelayError(Exception):
    """The relay cannot be used for the moment."""


class RelayWorker:
    """Commands never wait for an answer. If one cannot be sent, the connection ends, and `run` raises."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", _TIMEOUT, 0))
        self._socket = connected
        self._syncs: deque[trio.Event] = deque()
        self._last_id = 0
        self._why_lost: str | None = None
        self._needs_sync = False
        self.links: dict[int, Callable[[messages.LinkEvent], None]] = {}
        self.pods: dict[int, PodHandler] = {}
        self.listed: list[messages.Listed] = []
        self.early_reports: list[messages.LinkEvent] = []  # for the links in `listed`

    @property
    def is_lost(self) -> bool:
        return self._why_lost is not None

    @property
    def has_unconfirmed_commands(self) -> bool:
        """Whether the worker may have yet to carry out a command of `send_confirmed`."""
        return self._needs_sync or bool(self._syncs)

    async def greet(self) -> int:
        """Become the worker's agent, and return how many workers the relay has."""
        self.send(messages.Greet(messages.FORMAT))
        with trio.move_on_after(_TIMEOUT):
            await trio.lowlevel.wait_readable(self._socket)
            welcome, _ = self._receive()
            if not isinstance(welcome, messages.Welcome) or welcome.format != messages.FORMAT:
                raise RelayError("it is of another version than the agent")
            return welcome.workers
        raise RelayError(f"it did not answer in {_TIMEOUT} s")

    async def run(self) -> NoReturn:
        """Pass events on until the connection ends, and then raise RelayError."""
        while True:
            await trio.lowlevel.wait_readable(self._socket)
            with suppress(BlockingIOError):
                for _ in range(_EVENTS_PER_TURN):
                    event, descriptors = self._receive()
                    try:
                        self._dispatch(event, descriptors)
                    except Exception:
                        log.exception("connection failed")  # one link's fault must not end the others

    def send(self, command: messages.Command, descriptors: Sequence[int] = ()) -> None:
        packet = bytearray(MAX_PACKET if isinstance(command, messages.Adopt) else 0)  # so that its keys never move
        _ENCODER.encode_into(command, packet)
        try:
            if descriptors:
                socket.send_fds(self._socket, [packet], descriptors)
            else:
                self._socket.send(packet)
        except OSError as error:
            self._give_up(f"a command could not be sent: {error}")
        packet[:] = bytes(len(packet))

    def send_confirmed(self, command: messages.Command) -> None:
        """Send a command that must be in force before the change that caused it counts as enforced."""
        self._needs_sync = True
        self.send(command)

    def reset_unwanted(self, link: int) -> None:
        """Reset a listed link that no pod has taken. Its ID stays in use until it has ended."""

        def handle(event: messages.LinkEvent) -> None:
            if isinstance(event, messages.Report) and event.status.ended:
                del self.links[link]

        self.links[link] = handle
        self.send_confirmed(messages.Reset(link, spare_complete=True))

    async def sync(self, seconds: float = _TIMEOUT) -> None:
        """Wait until the commands so far have been carried out and their events passed on, or the worker is lost."""
        if self._why_lost is None:
            self._syncs.append(synced := trio.Event())
            self._needs_sync = False
            self.send(messages.Sync())
            with trio.move_on_after(seconds):
                return await synced.wait()
            self._give_up(f"it did not answer in {seconds:g} s")
        return None

    def free_link_id(self) -> int:
        while True:
            self._last_id = self._last_id % MAX_LINK_ID + 1
            if self._last_id not in self.links:
                return self._last_id

    def close(self) -> None:
        """Disconnect. The links go on in the relay, if it is alive, but to this process they have ended."""
        self._why_lost = self._why_lost or "the agent has disconnected"
        self._socket.close()
        for link, handle in list(self.links.items()):
            handle(messages.Report(link, messages.Tally(0, 0, 0, 0, [], []), messages.LinkStatus(ended=True)))
        while self._syncs:
            self._syncs.pop().set()

    def _give_up(self, reason: str) -> None:
        self._why_lost = self._why_lost or reason
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _receive(self) -> tuple[messages.Event, list[int]]:
        try:
            packet, ancillary, _, _ = self._socket.recvmsg(
                MAX_PACKET, socket.CMSG_LEN(4), socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC
            )
        except BlockingIOError:
            raise
        except OSError as error:
            raise RelayError(self._why_lost or str(error)) from None
        if not packet:
            raise RelayError(self._why_lost or "it has closed the connection")
        try:
            event = _DECODER.decode(packet)
        except msgspec.DecodeError as error:
            raise RelayError(f"its message cannot be read: {error}") from None
        return event, [number for _, _, data in ancillary for number in memoryview(data).cast("i")]

    def _dispatch(self, event: messages.Event, descriptors: list[int]) -> None:
        match event:
            case messages.Report(link) | messages.Asked(link) | messages.WasCut(link):
                if link in self.links:
                    self.links[link](event)
                elif self.listed:
                    self.early_reports.append(event)
            case messages.Accepted(pod) | messages.NotAttached(pod):
                accepted = socket.SocketType(fileno=descriptors[0]) if descriptors else None
                if pod in self.pods:
                    self.pods[pod](event, accepted)
                elif accepted:
                    accepted.close()
            case messages.Listed():
                self.listed.append(event)
            case messages.Synced():
                self._syncs.popleft().set()
            case messages.Failed(reason):
                log.error("relay command failed", reason=reason)


def connect(path: Path) -> socket.socket:
    """Connect to a worker's socket. Raises OSError, and never waits."""
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
    try:
        sock.connect(str(path))
    except OSError:
        sock.close()
        raise
    sock.settimeout(None)
    return sock
