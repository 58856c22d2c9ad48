"""Counting the open TCP connections into enrolled pods that no tunnel carries."""

from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NoReturn

import trio

from kernel.inet import Address, FourTuple
from kernel.sockdiag import SocketStatus, TcpSockets
from policy.addresses import AddressSet
from proxy.capture.pod import Capture
from proxy.node_context import NodeContext
from proxy.pod_proxy import PodProxy
from proxy.unproxied.sockets import open_sockets, read_sockets
from watchword.observability.condition import NamedCount

_MIN_PAUSE = 30.0
_PAUSE_PER_SECOND_OF_WORK = 100  # so that a node with very many sockets spends at most a hundredth of its time here
_MAX_PEERS_NAMED = 3


class PlaintextCounter:
    """Keeps the last count, in all and for each pod. Connections from the node itself are left out.

    A count lists every pod's sockets, so it is made seldom, and in a worker thread.
    """

    def __init__(
        self, view: NodeContext, enrolled: Callable[[], Collection[PodProxy]], own_addresses: Callable[[], AddressSet]
    ) -> None:
        self._context = view
        self._enrolled = enrolled
        self._own_addresses = own_addresses
        self.total = 0
        self.pods = NamedCount()

    async def run(self) -> NoReturn:
        pause = _MIN_PAUSE
        while True:
            await trio.sleep(pause)
            began = trio.current_time()
            await self.count()
            pause = max(_MIN_PAUSE, _PAUSE_PER_SECOND_OF_WORK * (trio.current_time() - began))

    async def count(self) -> None:
        total, pods, node = 0, {}, self._own_addresses()
        for pod_proxy in self._enrolled():
            await self._context.background_pause.wait()
            with suppress(OSError):  # the pod has gone meanwhile
                clients = [client for client in await _plaintext_clients(pod_proxy.capture) if client not in node]
                if clients:
                    total += len(clients)
                    pods[str(pod_proxy.pod.ref)] = self._describe(clients)
        self.total, self.pods = total, NamedCount.of(pods)

    def _describe(self, clients: list[Address]) -> str:
        counts = Counter(clients)
        ends = (self._context.cluster.endpoint(address) for address, _ in counts.most_common(_MAX_PEERS_NAMED))
        names = ", ".join(str(end.pod.ref if end.pod else end.address) for end in ends)
        return f"{len(clients)} from {names}" + (" and others" if len(counts) > _MAX_PEERS_NAMED else "")


async def _plaintext_clients(capture: Capture) -> list[Address]:
    """The client's address of each plaintext connection into a pod."""

    def list_clients() -> list[Address]:
        # A listing takes time, and may catch only one end of a short proxied connection, which then looks like
        # plaintext. So a connection counts only if a second listing agrees.
        found = _accepted(sockets, capture)
        if found:
            found &= _accepted(sockets, capture)
        return [ends.destination for ends in found]

    # This is opened before the thread starts, since the event loop may close the pod's namespace while it runs.
    with open_sockets(capture.namespace) as sockets:
        return await trio.to_thread.run_sync(list_clients)


def _accepted(sockets: TcpSockets, capture: Capture) -> set[FourTuple]:
    """The application's accepted connections whose other end is outside the pod.

    That leaves out the proxied ones, whose other end is a socket of the proxy's in the same namespace.
    """
    connected = read_sockets(sockets, capture.addresses, capture.ephemeral_ports)
    inside = {found.socket.ends for found in connected}
    return {
        found.socket.ends
        for found in connected
        if found.is_application
        and found.is_server
        and found.socket.state == SocketStatus.ESTABLISHED
        and found.socket.ends.reversed() not in inside
    }
