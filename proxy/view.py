"""The cluster as this node's proxy sees it, and a way to wait for news."""

import trio

from kernel.inet import Address, FourTuple
from policy.cluster import Cluster
from policy.flow import Endpoint, Flow
from policy.ports import Protocol
from proxy import limits


class View:
    def __init__(self, cluster: Cluster, node: str) -> None:
        self.cluster = cluster
        self.node = node
        self.captured: frozenset[Address] = frozenset()
        self._changed = trio.Event()

    def announce_change(self) -> None:
        self._changed.set()
        self._changed = trio.Event()

    async def wait_for_change(self, at_most: float) -> None:
        with trio.move_on_after(at_most):
            await self._changed.wait()

    async def wait_for_owner(self, address: Address) -> None:
        """A pod runs before its address is in the API, so give its event a moment to arrive."""
        deadline = trio.current_time() + limits.OWNER_WAIT
        while self.cluster.endpoint(address).unowned and (remaining := deadline - trio.current_time()) > 0:
            await self.wait_for_change(remaining)

    def new_flow(self, ends: FourTuple) -> Flow:
        source, destination = self.cluster.endpoint(ends.source), self.cluster.endpoint(ends.destination)
        return Flow.new(source, destination, Protocol.TCP, ends.destination_port)

    def is_local(self, end: Endpoint) -> bool:
        return end.pod is not None and end.pod.node == self.node
