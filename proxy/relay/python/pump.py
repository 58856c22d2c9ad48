"""Moves one connection's bytes in both directions, between its application and its tunnel.

Each direction reads only when it has written what it last read. A slow application thus slows its own peer through
TCP's window, and a connection never holds more than a frame or two in this process.
"""

from enum import Enum, auto

import trio

from proxy import limits
from proxy.relay.frames import FULL_DATA, Frame, FrameType, TunnelError
from proxy.relay.python.stream import FrameStream
from proxy.sockets import Socket


class PumpResult(Enum):
    """How a connection ended."""

    CLEAN = auto()  # both applications ended their streams
    RESET_HERE = auto()  # the local application failed, and the peer must be sent RESET
    RESET_THERE = auto()  # the peer sent RESET


class ConnectionPump:
    """Relays one connection, with a task for each direction. `sent` and `received` count the application's bytes."""

    def __init__(self, stream: FrameStream, connection: int, application: Socket) -> None:
        self._stream = stream
        self._connection = connection
        self._application = application
        self._scope = trio.CancelScope()
        self._sent_end = self._received_end = self._application_gone = False
        self._result: PumpResult | TunnelError | None = None
        self.sent = self.received = 0

    async def run(self) -> PumpResult:
        """Move bytes both ways until the connection is over. Its last frames may still be queued."""
        with self._scope:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._from_application)
                await self._to_application()
        if isinstance(self._result, TunnelError):
            raise self._result
        return self._result or PumpResult.RESET_HERE

    async def _from_application(self) -> None:
        try:
            while data := await self._application.receive(FULL_DATA):
                self._stream.queue(Frame(FrameType.DATA, self._connection, data))
                self.sent += len(data)
                await self._stream.flush()
            # A socket reports a reset only once. If a write has had that error, a read looks like a clean end.
            if self._application_gone:
                return self._stop(PumpResult.RESET_HERE)
            self._stream.queue(Frame(FrameType.END, self._connection))
            self._sent_end = True
            self._stop_if_over()
            # If the connection is over, leave the flush to the caller. Otherwise the peer's next frame could reach
            # the other direction's task before that task has stopped.
            if self._result is None:
                await self._stream.flush()
        except OSError:
            self._stop(PumpResult.RESET_HERE)
        except TunnelError as error:
            self._stop(error)

    async def _to_application(self) -> None:
        try:
            while self._result is None:
                frame = await self._stream.receive()
                if frame.connection != self._connection:
                    raise frame.out_of_turn()
                if frame.kind is FrameType.RESET:
                    self._stop(PumpResult.RESET_THERE)
                elif frame.kind in (FrameType.DATA, FrameType.END) and not self._received_end:
                    await self._deliver(frame)
                    self._stop_if_over()
                else:
                    raise frame.out_of_turn()
        except TunnelError as error:
            self._stop(error)

    async def _deliver(self, frame: Frame) -> None:
        self._received_end = frame.kind is FrameType.END
        if self._application_gone:
            return
        try:
            if self._received_end:
                self._application.send_end()
            else:
                await self._application.send(bytearray(frame.payload))
                self.received += len(frame.payload)
        except OSError:
            # The application has gone. Delay the reset until what it wrote first, such as an error page, has been sent.
            self._application_gone = True
            self._scope.relative_deadline = limits.RESET_TIMEOUT

    def _stop_if_over(self) -> None:
        if self._sent_end and self._application_gone:
            self._stop(PumpResult.RESET_HERE)
        elif self._sent_end and self._received_end:
            self._stop(PumpResult.CLEAN)

    def _stop(self, result: PumpResult | TunnelError) -> None:
        self._result = self._result or result
        self._scope.cancel()
