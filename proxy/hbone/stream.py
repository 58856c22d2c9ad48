"""One application's connection on an HBONE link.

The link calls the `take_` methods with what the peer sends, and `carry` moves the bytes to and from the application.
The application sees a clean end only if both directions ended cleanly. In every other case it gets a reset, so that
it never takes part of a stream for the whole.
"""

from collections.abc import Callable
from typing import Protocol

import trio

from proxy import limits
from proxy.connection_log import LoggedDecision, Usage
from proxy.hbone.http2 import MAX_FRAME_SIZE, Headers
from proxy.hbone.window import Window
from proxy.meter import TrafficCounter
from proxy.relay.frames import TunnelError
from proxy.sockets import Socket


class StreamTransport(Protocol):
    """What a stream needs of its link."""

    async def send(self, stream: "HboneStream", data: bytes) -> None:
        """Send data, or with none, end our side of the stream. Raises TunnelError if the stream is closed."""

    def delivered(self, stream: "HboneStream", size: int) -> None:
        """Note that the application has taken this many bytes, so that the peer may send more."""

    def release(self, stream: "HboneStream") -> None:
        """Forget the stream, and reset it unless it has ended in both directions."""


class HboneStream:
    """One HTTP/2 stream, from its CONNECT until `close`."""

    def __init__(self, carrier: StreamTransport, number: int, window: Window) -> None:
        self.number = number
        self.headers: Headers | None = None  # the peer's request or response
        self.answered = False  # whether we, as the server, have sent the response
        self.window = window
        self.when_over: Callable[[], None] | None = None  # `close` calls it, once
        self._link = carrier
        self._usage = Usage(0)
        self._undelivered = bytearray()
        self._changed = trio.Event()
        self._received_end = self._sent_end = self._application_failed = False
        self._failure: str | None = None
        self._send_scope, self._carry_scope = trio.CancelScope(), trio.CancelScope()
        self._setup_scope: trio.CancelScope | None = None

    def take_headers(self, headers: Headers) -> None:
        self.headers = headers
        self._changed.set()

    def take_data(self, data: bytes) -> None:
        self._undelivered += data
        self._changed.set()

    def take_end(self) -> None:
        self._received_end = True
        self._changed.set()

    def take_reset(self, reason: str, *, graceful: bool = False) -> None:
        """Stop sending, because the peer has reset the stream or the link has failed.

        It still counts as a clean end if the peer had ended its side, and either we had too or the reset is `graceful`,
        which means that the peer only wants no more. Otherwise the stream is broken, and what has been received has
        `RESET_TIMEOUT` to reach the application before that is reset.
        """
        self._send_scope.cancel()
        if self._received_end and (graceful or self._sent_end):
            self._sent_end = True
        elif self._failure is None:
            self._break(reason)
            self._carry_scope.deadline = trio.current_time() + limits.RESET_TIMEOUT
        self._changed.set()

    @property
    def broken(self) -> bool:
        return self._failure is not None

    def until_broken(self) -> trio.CancelScope:
        """A scope for work that is of no use once the stream has been reset or cut."""
        self._setup_scope = trio.CancelScope()
        return self._setup_scope

    def abort(self) -> None:
        """Cut the connection at once. Both the application and the peer get a reset."""
        self._break(self._failure or "the stream was cut")
        self._carry_scope.cancel()
        self._changed.set()
        self._link.release(self)

    def close(self) -> None:
        """Drop the stream, and reset it unless it has ended both ways. Every stream needs this, even if aborted."""
        self._link.release(self)
        when_over, self.when_over = self.when_over, None
        if when_over:
            when_over()

    async def response(self) -> Headers:
        """Wait for the server's response. Raises TunnelError if the stream breaks first."""
        while self.headers is None:
            if self._failure:
                raise TunnelError(self._failure)
            await self._wait_for_peer()
        return self.headers

    async def carry(self, application: Socket, pair: TrafficCounter) -> None:
        """Relay in both directions until the connection is over, and then close the socket and the stream."""
        try:
            with application, self._carry_scope:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._send_all, application, pair)
                    await self._deliver_all(application, pair)
                if self._sent_end and not (self._failure or self._application_failed):
                    application.finish()
        finally:
            self.close()

    async def carry_and_log(self, application: Socket, decision: LoggedDecision, usage: Usage) -> None:
        """Like `carry`, and log the connection's end."""
        self._usage = usage
        try:
            await self.carry(application, decision.pair)
        finally:
            decision.log_end(usage)

    def _break(self, reason: str) -> None:
        self._failure = reason
        if self._setup_scope:
            self._setup_scope.cancel()

    async def _send_all(self, application: Socket, pair: TrafficCounter) -> None:
        with self._send_scope:
            try:
                while data := await application.receive(MAX_FRAME_SIZE):
                    pair.sent += len(data)
                    self._usage.sent += len(data)
                    await self._link.send(self, data)
                if self._application_failed:  # once a socket's error has been taken, its reset reads like an end
                    self._carry_scope.cancel()
                    return
                await self._link.send(self, b"")
                self._sent_end = True
            except OSError:
                self._carry_scope.cancel()
            except TunnelError as error:
                self.take_reset(str(error))

    async def _deliver_all(self, application: Socket, pair: TrafficCounter) -> None:
        try:
            while self._undelivered or not (self._received_end or self._failure):
                if self._undelivered:
                    data, self._undelivered, size = self._undelivered, bytearray(), len(self._undelivered)
                    await application.send(data)
                    pair.received += size
                    self._usage.received += size
                    self._link.delivered(self, size)
                else:
                    await self._wait_for_peer()
            if not self._failure:
                application.send_end()
        except OSError:
            # The application has gone. What it wrote before that gets a moment to be sent, ahead of the reset.
            self._application_failed = True
            self._carry_scope.deadline = trio.current_time() + limits.RESET_TIMEOUT

    async def _wait_for_peer(self) -> None:
        self._changed = trio.Event()
        await self._changed.wait()
