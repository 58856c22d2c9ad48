"""The pod tables of one node: which pods have one, and keeping them all in line with the cluster.

In the mode `auto`, a pod gets a table when the self-test asks for one, and keeps it for life. So a lost probe cannot
make enforcement come and go, and a later agent adopts the tables that it finds.

The reconciler calls `update` in every pass. Each table also has two tasks, which run only while this agent is in charge
of the node. One answers its first contacts (first_contact.py), and the other reviews its open flows (reviewer.py).
"""

import gc
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import asynccontextmanager, suppress
from enum import StrEnum
from functools import partial

import structlog
import trio
from msgspec.structs import replace

from kernel.netns import NetworkNamespace
from kernel.nftables import NftablesError
from kernel.notices import are_notices_waiting
from policy.addresses import Address, AddressSet
from policy.ambient import PROBE_SOURCES
from policy.cluster import policies_of
from policy.decide import is_audited
from policy.events import Change
from policy.frontends import Region
from policy.nftables.node_facts import NodeFacts
from policy.nftables.peer_index import PeerIndex, PeerKey
from policy.nftables.peer_lookups import PeerLookups
from policy.nftables.pod_compiler import PodCompiler
from policy.nftables.pod_layout import PodTableInputs
from policy.objects import OtherMesh, Ref
from proxy.capture.marks import Mark
from proxy.node_context import NodeContext
from proxy.pod_tables.first_contact import answer_packets
from proxy.pod_tables.peer_limit import PeerLimit
from proxy.pod_tables.reviewer import FlowReviewer, ReviewSlots
from proxy.pod_tables.table import PodTable, has_table, remove_table
from proxy.sandbox import Sandbox

_MAX_PARALLEL_WRITES = 16
_POLL_INTERVAL = 0.25
_COOLDOWN = 1.0  # between two repairs, so that a pod which flushes its table in a loop cannot keep the agent busy

log = structlog.get_logger()


class PodTableMode(StrEnum):
    """Which pods get a table."""

    AUTO = "auto"  # those whose traffic the self-test does not prove to pass the node table
    ON = "on"
    OFF = "off"


class _Managed:
    """A table, with the state of its tasks."""

    def __init__(self, table: PodTable, reviewer: FlowReviewer) -> None:
        self.table = table
        self.reviewer = reviewer
        self.tasks = trio.CancelScope()


class PodTables:
    """Adds, updates and repairs the tables of the node's pods. `on_damage` must ask for a full pass."""

    def __init__(self, context: NodeContext, mode: PodTableMode, on_damage: Callable[[], None]) -> None:
        self._context = context
        self._on_damage = on_damage
        self._tables: dict[NetworkNamespace, _Managed] = {}
        self._index = PeerIndex[PodCompiler](context.node)
        self._inspected: set[NetworkNamespace] = set()  # searched for an earlier agent's table
        self._requested: dict[NetworkNamespace, str] = {}
        self._surroundings: object = None  # what the tables' inputs were last worked out from
        self._nursery: trio.Nursery | None = None
        self._reviewing = ReviewSlots()
        self._peer_limit = PeerLimit(self.tables, on_full=self._request_trim)
        self._not_added: dict[Ref, str] = {}  # the pods that should have a table, with the error
        self.mode = mode
        self.has_adopted = False  # whether any table was an earlier agent's
        self.reason_for_all = "podTables is on" if mode is PodTableMode.ON else None
        self.failures: dict[Ref, str] = {}  # why a pod's table could not be written

    def request(self, namespace: NetworkNamespace, reason: str) -> None:
        """Give a pod a table in the next full pass."""
        self._requested.setdefault(namespace, reason)

    def covers(self, namespace: NetworkNamespace) -> bool:
        return namespace in self._tables

    def tables(self) -> list[PodTable]:
        return [managed.table for managed in self._tables.values()]

    async def run(self) -> None:
        """Run the tables' tasks, and notice when someone else changes a table."""
        try:
            async with trio.open_nursery() as self._nursery:
                for managed in self._tables.values():
                    self._start_tasks(managed)
                while True:
                    await trio.sleep(_POLL_INTERVAL)
                    has_notices = are_notices_waiting()
                    suspects = (table for table in self.tables() if has_notices or table.compiler is None)
                    damaged = [table for table in suspects if table.is_damaged()]
                    if damaged or self._not_added:
                        self._on_damage()
                        await trio.sleep(_COOLDOWN)
        finally:
            self._nursery = None

    async def select(self, sandboxes: Collection[Sandbox]) -> None:
        """Settle which pods have a table. Call it in a full pass, before `update`."""
        live = {sandbox.namespace: sandbox for sandbox in sandboxes}
        self._inspected &= live.keys()
        self._requested = {namespace: reason for namespace, reason in self._requested.items() if namespace in live}
        for namespace in self._tables.keys() - live.keys():
            managed = self._tables.pop(namespace)
            managed.tasks.cancel()
            managed.table.close()
        found = await trio.to_thread.run_sync(self._inspect, live.keys() - self._inspected)
        self._inspected.update(found)
        for namespace in (namespace for namespace, has_one in found.items() if has_one):
            self.request(namespace, "an earlier agent gave it one")
            self.has_adopted = True

        self._not_added = {}
        for namespace, sandbox in live.items():
            reason = self._requested.get(namespace) or self.reason_for_all
            if namespace in self._tables:
                table = self._tables[namespace].table
                if table.sandbox != sandbox:
                    table.sandbox, self._surroundings = sandbox, None
            elif reason:
                self._add(sandbox, reason)
        self._context.with_pod_tables = frozenset(
            address for table in self.tables() for address in table.sandbox.addresses
        )

    async def update(self, facts: NodeFacts, own_node: AddressSet, change: Change) -> None:
        """Bring every table up to date. The cluster must not change until this returns."""
        if not (self._tables or self._not_added):
            self.failures = {}
            return
        await self._follow_names(change)
        cluster = self._context.cluster
        frontends = cluster.frontends.regions_on(own_node)
        surroundings, self._surroundings = self._surroundings, (facts, own_node, frontends)
        affects_all = change.policies or surroundings != self._surroundings
        # A Service's endpoints at federated addresses affect which of those addresses a pod may reach.
        affects_all |= bool(facts.federated.size) and any(address in facts.federated for address in change.addresses)
        affects_local = not change.addresses.isdisjoint(self._context.with_pod_tables)
        lookups = PeerLookups(cluster, self._context.node, self._index.all_sets())
        stale_peers = self._index.stale_peers(change, lookups)
        # An address outside the pod networks is never met, so any table may need it.
        outsiders = [address for address in change.addresses if address not in facts.held]
        failures = dict(self._not_added)
        slots = trio.Semaphore(_MAX_PARALLEL_WRITES)

        async def lay_out(managed: _Managed, inputs: PodTableInputs) -> None:
            table = managed.table
            before = table.inputs
            try:
                async with slots:
                    await table.lay_out(inputs)
            except (OSError, NftablesError) as error:
                if table.sandbox.pod:
                    failures[table.sandbox.pod.ref] = str(error)
            managed.reviewer.request(change.vacated, audit=_has_new_findings(before, inputs))

        async with trio.open_nursery() as nursery, _no_garbage_collection():
            to_refresh: dict[_Managed, list[PeerKey]] = {}
            written: dict[_Managed, PodTableInputs] = {}
            for managed in self._tables.values():
                table = managed.table
                inputs = table.inputs
                is_subject = affects_local and not change.addresses.isdisjoint(table.sandbox.addresses)
                if inputs is None or affects_all or is_subject:
                    wanted = self._inputs_of(table.sandbox, facts, own_node, frontends)
                    if wanted != inputs:
                        nursery.start_soon(lay_out, managed, wanted)
                        continue
                    inputs = wanted
                assert table.compiler is not None
                if stale := stale_peers.get(table.compiler, []) + outsiders:
                    to_refresh[managed], written[managed] = stale, inputs
            for managed in await _refresh_peers(to_refresh, lookups, change.vacated):
                nursery.start_soon(lay_out, managed, written[managed])
        for ref, reason in failures.items() - self.failures.items():
            log.error("pod table not written", pod=str(ref), reason=reason)
        self.failures = failures

    async def end_inherited_flows(self, change: Change) -> None:
        """End the flows with each vacated address that has a new pod. Call it in a pass, after `update`."""
        if any(self._context.cluster.endpoint(address).pod for address in change.addresses):
            for managed in list(self._tables.values()):
                await managed.reviewer.end_inherited_flows()

    async def write_names(self, namespace: NetworkNamespace, change: Change) -> bool:
        """Update one pod's sets of looked-up addresses, at any time. False if its table must first be written whole."""
        managed = self._tables.get(namespace)
        if managed:
            await managed.table.change(partial(PodCompiler.follow_names, change=change))
        return managed is None or managed.table.compiler is not None

    async def wait_for_reviews(self) -> None:
        """Wait until the flows that the updates so far have denied are cut, or until the tasks are stopped.

        Passes go on meanwhile. One may remove a table, whose review then never ends.
        """
        for namespace, managed in list(self._tables.items()):
            review = managed.reviewer.last_requested
            while review and self._nursery and self._tables.get(namespace) is managed and not review.done.is_set():
                with trio.move_on_after(_POLL_INTERVAL):
                    await review.done.wait()

    async def _follow_names(self, change: Change) -> None:
        """Update the sets of looked-up addresses. One that has become a node's or a Service's loses its flows too."""
        names = self._context.cluster.learnt_names
        reassigned = names.known_among(change.addresses)
        for managed in list(self._tables.values()) if reassigned or change.looked_up else ():
            table, pod = managed.table, managed.table.sandbox.pod
            if table.compiler is not None and table.compiler.name_sets:
                await table.change(partial(PodCompiler.follow_names, change=change))
                if pod and any(names.names(pod.ref, address, expired_too=True) for address in reassigned):
                    managed.reviewer.request()

    def _add(self, sandbox: Sandbox, reason: str) -> None:
        new_compiler = partial(PodCompiler, self._context.cluster, self._context.node, self._index)
        try:
            table = PodTable(new_compiler, sandbox, reason)
        except OSError as error:
            if sandbox.pod:
                self._not_added[sandbox.pod.ref] = str(error)
            return
        reviewer = FlowReviewer(self._context, table, self._peer_limit, self._reviewing)
        managed = _Managed(table, reviewer)
        self._tables[sandbox.namespace] = managed
        self._start_tasks(managed)
        log.info("pod table added", pod=str(sandbox.pod.ref) if sandbox.pod else None, reason=reason)

    def _request_trim(self, table: PodTable) -> None:
        self._tables[table.sandbox.namespace].reviewer.request_trim()

    def _inspect(self, namespaces: Collection[NetworkNamespace]) -> dict[NetworkNamespace, bool]:
        """Whether each has a table already. In the mode `off` such a table is removed instead. Blocks."""
        found = {}
        for namespace in namespaces:
            # A pod that changes its rules without end cannot be listed. It is left out, and tried in a later pass.
            with suppress(NftablesError, OSError), namespace.entered():
                if self.mode is PodTableMode.OFF:
                    remove_table()
                found[namespace] = has_table()
        return found

    def _inputs_of(
        self, sandbox: Sandbox, facts: NodeFacts, own_node: AddressSet, frontends: tuple[Region, ...]
    ) -> PodTableInputs:
        cluster = self._context.cluster
        end = cluster.endpoint(sandbox.addresses[0])
        subject = end if sandbox.pod and end.pod and end.pod.instance == sandbox.pod.instance else None
        # Each of the pod's addresses gives the reachable addresses of its own IP version.
        ends = [replace(end, address=address) if subject else None for address in sandbox.addresses]
        is_istios = end.other_mesh is OtherMesh.ISTIO_AMBIENT or (end.pod and end.pod.istio_redirected)
        return PodTableInputs(
            subject=subject,
            tiers=cluster.policies_for(subject) if subject else {},
            addresses=sandbox.addresses,
            captured=sandbox.addresses[0] in facts.captured,
            held=facts.held,
            observing=facts.observing,
            federated=facts.federated,
            reachable=AddressSet.union([facts.reachable_from(cluster, each) for each in ends]),
            own_node=own_node | PROBE_SOURCES if is_istios else own_node,
            frontends=frontends,
            capture_mark=Mark.OUTBOUND,
            covers_ambient=cluster.federation.ambient is not None,
            recording=facts.recording,
        )

    def _start_tasks(self, managed: _Managed) -> None:
        async def run_tasks(scope: trio.CancelScope) -> None:
            with scope:
                async with trio.open_nursery() as nursery:
                    may_grow = partial(self._peer_limit.may_grow, managed.table)
                    nursery.start_soon(answer_packets, self._context, managed.table, may_grow)
                    await managed.reviewer.run()

        if self._nursery:
            managed.tasks = trio.CancelScope()
            self._nursery.start_soon(run_tasks, managed.tasks)


@asynccontextmanager
async def _no_garbage_collection() -> AsyncIterator[None]:
    """The changes of many tables are enough new objects to start a collection, which would delay their writing.

    The block seldom waits, and then only for a table that is in use or whose change needs a script.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


async def _refresh_peers(
    stale: Mapping[_Managed, list[PeerKey]], lookups: PeerLookups, vacated: set[Address]
) -> list[_Managed]:
    """Decide each table's stale peers again, and ask for the reviews. Returns the tables that must be written whole."""
    changed = await PodTable.change_many(
        {managed.table: partial(PodCompiler.refresh, peers=peers, lookups=lookups) for managed, peers in stale.items()}
    )
    out_of_step = []
    for managed, peers in stale.items():
        compiler = managed.table.compiler
        if compiler is None:
            out_of_step.append(managed)
        elif compiler.recheck_open_flows(peers, lookups) or managed.table in changed or not vacated.isdisjoint(peers):
            managed.reviewer.request(vacated)
    return out_of_step


def _has_new_findings(before: PodTableInputs | None, after: PodTableInputs) -> bool:
    """Whether a pod has just been enrolled, or is under audit and has new policies."""
    if not (before and before.subject and after.subject):
        return False
    if after.subject.enrolled and not before.subject.enrolled:
        return True
    changed = (before.subject.mesh, before.tiers) != (after.subject.mesh, after.tiers)
    return changed and is_audited(after.subject.mesh, policies_of(after.tiers))
