"""The proxy's TCP sockets, which reset their peer unless they are finished on purpose."""

import errno
import os
import socket
import struct
from contextlib import suppress
from typing import Self

import trio

from kernel.inet import FourTuple, text_of
from proxy import limits

_RESET_ON_CLOSE, _FINISH_ON_CLOSE = struct.pack("ii", 1, 0), struct.pack("ii", 0, 0)
_OPTIONS: tuple[tuple[int, int, int | bytes], ...] = (
    (socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE),
    (socket.SOL_SOCKET, socket.SO_OOBINLINE, 1),  # or an urgent byte would be left out of the stream
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    (socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, limits.MAX_UNSENT_BYTES),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, limits.KEEPALIVE_IDLE),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, limits.KEEPALIVE_INTERVAL),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, limits.KEEPALIVE_PROBES),
)
_TCP_REPAIR = 19


def configure(raw: socket.SocketType) -> None:
    """Set the proxy's options on a new socket, or on a listener, whose accepted sockets inherit them."""
    for option in _OPTIONS:
        raw.setsockopt(*option)


class Socket:
    """A TCP socket that resets its peer when it is closed, unless it is closed with `finish`.

    So no fault in the proxy, not even SIGKILL, can look to an application like the clean end of a stream.

    Unlike trio's own sockets, these never yield between a system call and its result. The kernel reports a reset
    only once, and the task that gets it must be able to tell the other direction's task before that one runs.
    """

    def __init__(self, raw: socket.SocketType) -> None:
        """`raw` must have the options of `configure`. It needs to be non-blocking only if it has yet to connect."""
        self._raw = raw
        self.connecting = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def stays_in_pod(self) -> None:
        """Tune a socket whose packets never leave the pod, by choosing the simplest congestion control.

        Nothing is congested there, and an algorithm that paces, such as BBR, costs a timer for each packet.
        """
        self._raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")  # which every kernel allows

    def share_port(self) -> None:
        """Let a listener that has only SO_REUSEPORT, as ztunnel's does, bind this accepted socket's port."""
        self._raw.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)

    def keep_alive_every(self, seconds: int) -> None:
        self._raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, seconds)
        self._raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, min(seconds, limits.KEEPALIVE_INTERVAL))

    def give_up_after(self, seconds: float) -> None:
        """End the connection once sent data has waited this long. It is only for a peer that never stops reading."""
        self._raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(1000 * seconds))

    def start_connecting(self, ends: FourTuple, *, sharing_port: bool = False) -> None:
        """Bind and connect without waiting. If `connecting` is true afterwards, call `finish_connecting`.

        With `sharing_port`, the source port may be one that another socket has bound for itself alone.
        """
        peer = text_of(ends.destination), ends.destination_port
        if sharing_port:  # in repair mode bind() ignores conflicts, but connect() refuses a four-tuple in use
            self._raw.setsockopt(socket.IPPROTO_TCP, _TCP_REPAIR, 1)
        self._raw.bind((text_of(ends.source), ends.source_port))
        if sharing_port:
            self._raw.setsockopt(socket.IPPROTO_TCP, _TCP_REPAIR, 0)
            self._raw.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # which leaving that mode has cleared
        code = self._raw.connect_ex(peer)
        if code == errno.EINPROGRESS:
            code = self._raw.connect_ex(peer)  # within a pod, the kernel has done the whole handshake by now
        self.connecting = code == errno.EALREADY
        if code and not self.connecting:
            raise OSError(code, os.strerror(code))

    async def finish_connecting(self) -> Self:
        """Wait until the socket is connected. After an error or a cancellation, the socket is closed."""
        try:
            await trio.lowlevel.wait_writable(self._raw)
            code = self._raw.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if code:
                raise OSError(code, os.strerror(code))
        except BaseException:
            self.close()
            raise
        self.connecting = False
        return self

    async def receive(self, most: int) -> bytes:
        while True:
            await trio.lowlevel.wait_readable(self._raw)
            with suppress(BlockingIOError):
                return self._raw.recv(most, socket.MSG_DONTWAIT)

    async def send(self, unsent: bytearray) -> None:
        """Send all of a buffer, and remove what is sent from it. After a cancellation it holds exactly the rest."""
        while unsent:
            try:
                del unsent[: self._raw.send(unsent, socket.MSG_DONTWAIT)]
            except BlockingIOError:
                await trio.lowlevel.wait_writable(self._raw)

    def send_end(self) -> None:
        self._raw.shutdown(socket.SHUT_WR)

    def detach(self) -> int:
        """Give the descriptor up. Closing this object then does nothing."""
        return self._raw.detach()

    def unwrapped(self) -> socket.SocketType:
        """Give the descriptor up as a standard socket, for a new owner."""
        return socket.SocketType(fileno=self.detach())

    def finish(self) -> None:
        """Close cleanly, with no reset, and let the kernel deliver what it still holds."""
        self._raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _FINISH_ON_CLOSE)
        self.close()

    def close(self) -> None:
        self._raw.close()
