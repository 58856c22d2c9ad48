"""The tunnel protocol as straight-line code, for the client's end and for the server's."""

import math
from collections.abc import Awaitable, Callable

import structlog
import trio

from identity.tls import Session
from proxy import limits
from proxy.relay.frames import ConnectResult, Frame, FrameType, TunnelError
from proxy.relay.interface import ChannelOwner, ExportedChannel, Traffic
from proxy.relay.python.pump import ConnectionPump, PumpResult
from proxy.relay.python.stream import FrameStream
from proxy.sockets import Socket

log = structlog.get_logger()


class PythonRelay:
    """A `Relay` that runs each tunnel as a trio task. It is slow, and cannot hand its tunnels over."""

    name = "python"
    export_format: int | None = None  # OpenSSL cannot export a session that is in use

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        async with trio.open_nursery() as self._nursery:
            task_status.started()
            await trio.sleep_forever()

    def adopt(self, wire: Socket, session: Session, unread: bytes, owner: ChannelOwner) -> "_Channel":
        channel = _Channel(Socket(wire.unwrapped()), session, unread, owner)
        self._nursery.start_soon(channel.run, session.is_server)
        return channel

    def resume(self, exported: ExportedChannel, owner: ChannelOwner) -> "_Channel":
        raise ValueError("the Python relay cannot resume a tunnel")


class _Channel:
    """A `Channel` whose task is `run`. A command stores its argument, and wakes the task by cancelling a scope."""

    def __init__(self, wire: Socket, session: Session, unread: bytes, owner: ChannelOwner) -> None:
        self._wire = wire
        self._stream = FrameStream(wire, session, unread)
        self._owner = owner
        self._connection = 0
        self._application: Socket | None = None
        self._pump: ConnectionPump | None = None
        self._earlier_traffic = Traffic()
        self._refusal: int | None = None
        self._source_port = 0
        self._ends_cleanly = False
        self._scope = trio.CancelScope()
        self._awaiting_command = trio.CancelScope()

    @property
    def traffic(self) -> Traffic:
        current = Traffic(self._pump.sent, self._pump.received) if self._pump else Traffic()
        return self._earlier_traffic.plus(current)

    @property
    def mid_frame(self) -> bool:
        return self._stream.mid_frame

    def open(self, source_port: int) -> None:
        self._source_port = source_port
        self._awaiting_command.cancel()

    def refuse(self, outcome: int) -> None:
        self._refusal = outcome
        self._awaiting_command.cancel()

    def carry(self, application: Socket | None) -> None:
        self._refusal, self._application = None, application and Socket(application.unwrapped())
        self._awaiting_command.cancel()
        if self._application and self._scope.cancel_called:
            self._application.close()

    def end(self, *, cleanly: bool) -> None:
        self._ends_cleanly = cleanly
        self._scope.cancel()

    def export(self) -> ExportedChannel | None:
        raise ValueError("the Python relay cannot export a tunnel")

    async def run(self, server: bool) -> None:
        reason = "the tunnel was ended here"
        try:
            with self._scope:
                while True:
                    await (self._server_connection() if server else self._client_connection())
        except TunnelError as error:
            reason = str(error)
        except Exception:
            reason = "the relay failed"
            log.exception("connection failed")  # one tunnel's fault must not end the others
        finally:
            self._scope.cancel()
            if self._application:
                self._application.close()
            (self._wire.finish if self._ends_cleanly else self._wire.close)()
            self._owner.ended(reason)

    async def _client_connection(self) -> None:
        """Wait for `open`, ask the server for the connection, and carry it if the server accepts."""
        with self._awaiting_command:  # an idle client expects no frame, but reads so that it notices a close
            raise (await self._stream.receive()).out_of_turn()
        self._awaiting_command = trio.CancelScope()
        self._connection += 1
        await self._send(FrameType.OPEN, self._source_port.to_bytes(2))
        frame = await self._stream.receive()
        if (frame.kind, frame.connection) != (FrameType.ANSWER, self._connection):
            raise frame.out_of_turn()
        self._owner.answered(frame.payload[0])
        if frame.payload[0] == ConnectResult.CONNECTED:
            await self._next_command()
            await self._carry(self._await_done)

    async def _server_connection(self) -> None:
        """Wait for OPEN, let the owner decide, answer, and carry the connection unless it was refused."""
        while (frame := await self._stream.receive())[:2] != (FrameType.OPEN, self._connection + 1):
            # The client may have sent more of the last connection before it learnt of a reset.
            if not (
                frame.kind in (FrameType.DATA, FrameType.END, FrameType.RESET)
                and 0 < frame.connection <= self._connection
            ):
                raise frame.out_of_turn()
        self._connection += 1
        self._owner.asked(int.from_bytes(frame.payload))
        await self._next_command()
        await self._send(FrameType.ANSWER, bytes([self._refusal or ConnectResult.CONNECTED]))
        if self._refusal is None:
            await self._carry(self._send_done)

    async def _carry(self, exchange_done: Callable[[], Awaitable[None]]) -> None:
        ending = PumpResult.RESET_HERE
        if self._application:
            self._earlier_traffic = self.traffic
            self._pump = ConnectionPump(self._stream, self._connection, self._application)
            ending = await self._pump.run()
            (self._application.finish if ending is PumpResult.CLEAN else self._application.close)()
        if ending is PumpResult.RESET_HERE:
            self._stream.queue(Frame(FrameType.RESET, self._connection))
        # A clean end has no timeout: bytes may still be on their way to a slow reader, which must get them all.
        with trio.move_on_after(math.inf if ending is PumpResult.CLEAN else limits.RESET_TIMEOUT) as timeout:
            await exchange_done()
        if timeout.cancelled_caught:
            raise TunnelError("the peer did not finish a connection that was reset")
        self._owner.idle()

    async def _send_done(self) -> None:
        await self._send(FrameType.DONE)

    async def _await_done(self) -> None:
        await self._stream.flush()
        while (frame := await self._stream.receive())[:2] != (FrameType.DONE, self._connection):
            if frame.connection != self._connection or frame.kind in (FrameType.OPEN, FrameType.ANSWER):
                raise frame.out_of_turn()

    async def _next_command(self) -> None:
        with self._awaiting_command:
            await trio.sleep_forever()
        self._awaiting_command = trio.CancelScope()

    async def _send(self, kind: FrameType, payload: bytes = b"") -> None:
        self._stream.queue(Frame(kind, self._connection, payload))
        await self._stream.flush()
