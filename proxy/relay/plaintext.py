"""Relays between two sockets with no tunnel, when a Service's chosen endpoint is not enrolled or is the pod itself."""

from collections.abc import Callable

import trio

from proxy import limits
from proxy.connection_log import Usage
from proxy.handover_state import SocketState
from proxy.meter import TrafficCounter
from proxy.sockets import Socket

_READ_SIZE = 1 << 16

SocketPair = tuple[SocketState, SocketState]  # the application's, and the endpoint's


class PlaintextRelay:
    """Relays one pod's plaintext connections.

    All of a connection's state is in its `SocketPair`, and none in its task. So the task can be cancelled at any
    point, and the next agent can continue the connection after a hand-over.
    """

    def __init__(self, count: Callable[[int], None]) -> None:
        """`count` is called with each change in the number of connections."""
        self._count = count
        self.live: dict[int, SocketPair] = {}

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        """Run until cancelled. That leaves the connections open, and the caller must collect them with `take_all`."""
        async with trio.open_nursery() as self._nursery:
            task_status.started()
            await trio.sleep_forever()

    def join(
        self,
        application: Socket,
        endpoint: Socket,
        pair: TrafficCounter,
        usage: Usage | None = None,
        on_end: Callable[[Usage], None] | None = None,
    ) -> None:
        """Take ownership of two sockets and relay between them, counting the bytes in `pair` and in `usage`."""
        near, far = (SocketState(sock.unwrapped(), bytearray(), False) for sock in (application, endpoint))
        self.resume((near, far), pair, usage, on_end)

    def resume(
        self,
        joint: SocketPair,
        pair: TrafficCounter,
        usage: Usage | None = None,
        on_end: Callable[[Usage], None] | None = None,
    ) -> None:
        """Relay a connection from the state that it is in, such as one that the previous agent handed over."""
        self.live[id(joint)] = joint
        self._count(1)
        self._nursery.start_soon(self._relay, joint, pair, usage or Usage(0), on_end)

    def take_all(self) -> list[SocketPair]:
        """Give up every connection, still open. Call this only after `run` has been cancelled."""
        connections, self.live = list(self.live.values()), {}
        self._count(-len(connections))
        return connections

    async def _relay(
        self, sockets: SocketPair, counter: TrafficCounter, usage: Usage, on_end: Callable[[Usage], None] | None
    ) -> None:
        """Move bytes both ways until the connection is over. Both sockets are reset unless both ended cleanly."""
        broken = over = False

        async def pump(source: SocketState, sink: SocketState) -> None:
            nonlocal broken
            reader, writer = Socket(source.socket), Socket(sink.socket)
            while not source.read_to_end:
                try:
                    data = b"" if sink.unsent else await reader.receive(_READ_SIZE)
                except OSError:
                    broken, data = True, b""
                sink.unsent += data
                if source is sockets[0]:
                    counter.sent += len(data)
                    usage.sent += len(data)
                else:
                    counter.received += len(data)
                    usage.received += len(data)
                # A socket reports a reset only once, and then reads like a clean end. Do not pass that on as a FIN.
                if broken and not sink.unsent:
                    return nursery.cancel_scope.cancel()
                try:
                    if not sink.unsent:
                        source.read_to_end = True
                        writer.send_end()
                    await writer.send(sink.unsent)
                except OSError:
                    # The sink has gone. Give the other direction time to deliver what it wrote, ahead of the reset.
                    broken, nursery.cancel_scope.relative_deadline = True, limits.RESET_TIMEOUT
                    break
            return None

        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(pump, *sockets)
                nursery.start_soon(pump, *sockets[::-1])
            over = True
        finally:
            if over or broken:  # otherwise `run` was cancelled, and the connection stays open for `take_all`
                del self.live[id(sockets)]
                self._count(-1)
                if on_end:
                    on_end(usage)
                for side in sockets:
                    if broken:
                        side.socket.close()
                    else:
                        Socket(side.socket).finish()
