"""What every part of one node's proxy shares."""

from collections import deque
from collections.abc import Awaitable, Callable

import trio

from kernel.inet import Address
from kernel.netns import NetworkNamespace
from kernel.nflog import LoggedPacket
from policy.cluster import Cluster
from policy.flow import Endpoint, Flow
from policy.objects import Ref
from proxy import limits
from proxy.background import BackgroundPause
from proxy.flow_counter import FlowCounter
from proxy.meter import Meter
from proxy.strangers import Strangers


class NodeContext:
    """The cluster as this node knows it, which of its pods are captured, the meter, and a way to wait for a change."""

    def __init__(self, cluster: Cluster, node: str, *, observing: bool, is_stale: Callable[[], bool]) -> None:
        """`is_stale` says whether `cluster` is known to be behind its source, as when the API server is down."""
        self.cluster = cluster
        self.node = node
        self.observing = observing  # the node table only logs, so Kubernetes' own policies deny nothing
        self._is_stale = is_stale
        self.captured: frozenset[Address] = frozenset()  # of the local pods whose tunnels the table leaves to the proxy
        self.unproven: frozenset[Address] = frozenset()  # of those that have rules, but whose traffic may go round them
        self.with_pod_tables: frozenset[Address] = frozenset()  # of the local pods that have a pod table
        self.half_closed_errors: dict[NetworkNamespace, str] = {}  # where half_closed.py fails at present, and why
        self.unbound_log_groups: dict[int, str] = {}  # the node table's NFLOG groups that cannot be read, and why
        # An agent sets these two. See proxy/dns/.
        self.read_look_ups: Callable[[Ref], None] = lambda _pod: None
        self.answer_unknown_address: Callable[[Flow, LoggedPacket], None] = lambda _flow, _packet: None
        # An agent sets this too. It waits while the event of a pod that may have this address is queued behind a pass.
        self.wait_for_queued_pods: Callable[[Address], Awaitable[None]] = _nothing_is_queued
        self.background_pause = BackgroundPause()
        self.meter = Meter()
        self.counted: deque[FlowCounter] | None = None  # see flow_counter.py. None while no flows are recorded
        self.strangers = Strangers()
        self._changed = trio.Event()

    def announce_change(self) -> None:
        self._changed.set()
        self._changed = trio.Event()

    async def wait_for_change(self, at_most: float) -> None:
        with trio.move_on_after(at_most):
            await self._changed.wait()

    async def wait_for_owner(self, address: Address) -> None:
        """If an address should belong to a pod or a Service but none is known, wait a moment for it to appear.

        A pod runs before its address is in the API, and without this wait it would be decided as an anonymous peer.
        The wait is longer while the cluster is known to be stale. A node's claim does not end it while a new pod may
        have the address, since a false claim must not get that pod sent plaintext.
        """
        if self.cluster.endpoint(address).pod:
            return
        await self._wait_while(address, lambda: self._lacks_owner(address))
        if self.cluster.endpoint(address).claimed_by:  # the claim may have come during that wait
            await self._wait_for_starting_pods(address)

    async def wait_for_client(self, address: Address, hop_limit: int) -> None:
        """Like `wait_for_owner`, for the sender of a SYN. A stranger waits less, and strangers.py says why it may."""
        end = self.cluster.endpoint(address)
        if end.unowned:
            await self._wait_for_unowned_client(address, hop_limit)
            end = self.cluster.endpoint(address)
        if end.claimed_by:
            await self._wait_for_claimed_client(address, hop_limit, end.claimed_by)

    async def _wait_for_unowned_client(self, address: Address, hop_limit: int) -> None:
        if self.strangers.knows(address, hop_limit):
            await self._wait_for_starting_pods(address)
        else:
            await self._wait_while(address, lambda: self._lacks_owner(address))
        if self._lacks_owner(address) and not self._is_stale():
            self.strangers.remember(address, hop_limit)

    async def _wait_for_claimed_client(self, address: Address, hop_limit: int, claimant: str) -> None:
        """Wait for the starting pods that may have the address, so that a wrong claim does not make one a node.

        API servers call webhooks from such addresses, and one stuck pod must not slow every call. So a client that has
        been heard from lately does not wait.
        """
        if not self.strangers.knows(address, hop_limit, claimant):
            await self.wait_for_queued_pods(address)
            with trio.move_on_after(limits.OWNER_WAIT):  # nodes must still reach pods while the API server is down
                await self._wait_for_pods(address, self.cluster.rivals_of(claimant, address))
        self.strangers.remember(address, hop_limit, claimant)

    def _lacks_owner(self, address: Address) -> bool:
        return self.cluster.endpoint(address).unowned or self.cluster.frontends.is_unowned(address)

    async def _wait_for_starting_pods(self, address: Address) -> None:
        """Wait for every pod that is starting now. A stale cluster may lack some of them, so it waits in full."""
        await self.wait_for_queued_pods(address)
        if self._is_stale():
            await self._wait_while(address, lambda: self.cluster.endpoint(address).pod is None)
        else:
            await self._wait_for_pods(address, self.cluster.starting_pods.copy())

    async def _wait_for_pods(self, address: Address, starting: set[Ref]) -> None:
        """Wait until a pod has this address, or each of these has another."""
        cluster = self.cluster

        def is_in_doubt() -> bool:
            return not starting.isdisjoint(cluster.starting_pods) and cluster.endpoint(address).pod is None

        await self._wait_while(address, is_in_doubt)

    async def _wait_while(self, address: Address, is_in_doubt: Callable[[], bool]) -> None:
        """Wait while this holds, for at most OWNER_WAIT of a cluster that is not stale, and then for queued pods."""
        began = trio.current_time()
        deadline, stale_deadline = began + limits.OWNER_WAIT, began + limits.STALE_OWNER_WAIT
        while is_in_doubt():
            now = trio.current_time()
            if self._is_stale() and now < stale_deadline:
                deadline = now + limits.OWNER_WAIT
            if now >= deadline:
                await self.wait_for_queued_pods(address)
                return
            await self.wait_for_change(deadline - now)

    def with_names(self, flow: Flow) -> Flow:
        """A new flow, with the DNS names of every answer that its source has had by now."""
        if flow.source.pod:
            self.read_look_ups(flow.source.pod.ref)
        return self.cluster.with_learnt_names(flow)

    def own_node(self, version: int) -> Endpoint:
        """This node as an end of a flow, for one IP version."""
        return self.cluster.node_endpoint(self.node, version)

    def is_local(self, end: Endpoint) -> bool:
        return end.pod is not None and end.pod.node == self.node


async def _nothing_is_queued(_address: Address) -> None:
    """Without an agent, events are applied as they come."""
