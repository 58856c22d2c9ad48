"""Deciding the node's open flows again after a change, in the background.

A node may track hundreds of thousands of flows, DNS look-ups among them, and any pod can make more. To decide them all
takes seconds, and the next change must not wait for that. So a pass only asks for a *sweep*. The sweep lists flows
while passes go on, and decides them in short turns between passes, when the cluster model does not change.

One sweep runs at a time, and is never started over, so constant change cannot keep it from ending. Its later turns
may meet a newer model than its earlier ones. That is safe, because the pass that changed the model asks for the next
sweep.

Two rare jobs do hold up passes for a whole listing: finding untracked connections after the node table was damaged, and
`end_inherited_flows`.
"""

import time
from collections import deque
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from typing import NoReturn

import trio

from kernel.conntrack import Conntrack, ConntrackEntry
from kernel.inet import Address
from kernel.routing import local_addresses
from policy.events import Change
from proxy.dns.learner import NameLearner
from proxy.node_context import NodeContext
from proxy.pod_tables.node import PodTables
from proxy.sandbox import Sandbox
from proxy.unproxied.audit import AuditScope, OpenFlowAuditor
from proxy.unproxied.cut import CutScope, FlowCutter

_FLOWS_PER_LISTING = 5000
# A pass waits for the turn in progress. After a long pass the next is longer, so that passes cannot starve the sweep.
_MIN_TURN, _MAX_TURN, _TURN_PER_SECOND_WAITED = 0.003, 0.25, 0.2
_RETRY_INTERVAL = 1.0


class _Sweep:
    """What one sweep has to do. It gathers all the requests that come before it starts."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.wanted, self.ended = trio.Event(), trio.Event()
        self.cut, self.audit = CutScope(), AuditScope()
        self.waits_for_pod_tables = False


class FlowSweeper:
    """Cuts the denied flows that no proxy carries, and logs the open ones that an audited policy would deny."""

    def __init__(self, context: NodeContext, learner: NameLearner, pod_tables: PodTables, writing: trio.Lock) -> None:
        """`writing` must be held during each pass."""
        self._context = context
        self._learner = learner
        self._pod_tables = pod_tables
        self._writing = writing
        self._cutter = FlowCutter(context)
        self._auditor = OpenFlowAuditor(context)
        self._running: _Sweep | None = None
        self._next = _Sweep(1)
        self._last_requested: _Sweep | None = None
        self.sandboxes: Collection[Sandbox] = ()  # as the last survey found them
        self.last_succeeded = 0  # the number of a sweep. It has also done the work of any earlier one that failed
        self.error: OSError | None = None  # why the last sweep failed

    @property
    def last_requested(self) -> int:
        """The number of the sweep that covers every request so far."""
        return self._last_requested.number if self._last_requested else 0

    def note_gap(self) -> None:
        """Note that the node table was missing or damaged for a while, so that the next request is for every flow."""
        self._cutter.note_gap()

    def request(self, change: Change, *, with_pod_tables: bool) -> None:
        """Ask for a sweep, if a change needs one. Call it in a pass, once the node table has the change.

        With `with_pod_tables`, the sweep does not end before the pod tables have cut their denied flows too.
        """
        sweep = self._next
        sweep.waits_for_pod_tables |= with_pod_tables
        if change.addresses or change.policies:
            sweep.cut.add(self._cutter.take_scope(change))
            sweep.audit.add(self._auditor.take_scope())
        if sweep.waits_for_pod_tables or sweep.cut or sweep.audit:
            self._last_requested = sweep
            sweep.wanted.set()

    async def cut_listed(
        self, change: Change, listed: Iterable[ConntrackEntry], is_event_waiting: Callable[[], bool]
    ) -> None:
        """Cut the denied ones of a few flows at once, ahead of any sweep. Call it in a pass.

        An event waits for only one turn of this. The flows that remain then are left to a sweep.
        """

        def take() -> Iterator[ConntrackEntry]:
            yield from _take_for(_MIN_TURN, flows)
            while flows and not is_event_waiting():
                yield flows.popleft()

        await self._learner.catch_up_all()
        flows = deque(listed)
        await trio.to_thread.run_sync(self._cutter.cut_denied_flows, self.sandboxes, change, take())
        if flows:
            self.request(change, with_pod_tables=False)

    async def end_inherited_flows(self) -> None:
        """End now the flows of a vacated address that has a new pod, since a later sweep would end that pod's too.

        Call it in a pass, after `request`.
        """
        scopes = [sweep.cut for sweep in (self._running, self._next) if sweep]
        vacated = (address for scope in scopes for address in scope.vacated)
        reused = {address for address in vacated if self._context.cluster.endpoint(address).pod}
        if reused:
            await trio.to_thread.run_sync(self._cutter.end_flows, self.sandboxes, reused)
            self._next.cut.vacated -= reused  # which has the running sweep's too, if that has failed meanwhile
            for scope in scopes:
                scope.vacated -= reused

    async def wait(self) -> None:
        """Wait until the sweeps that have been asked for so far have succeeded or failed."""
        if self._last_requested:
            await self._last_requested.ended.wait()

    async def run(self, on_end: Callable[[], None], request_pass: Callable[[], None]) -> NoReturn:
        """`on_end` is called after each sweep. One that fails is done again only once a full pass asks for it.

        So an agent that has stood aside, and runs no such pass, leaves the node alone.
        """
        with closing(Conntrack(self._context.background_pause.block)) as conntrack:
            while True:
                await self._next.wanted.wait()
                sweep, self._next = self._next, _Sweep(self._next.number + 1)
                self._running = sweep
                try:
                    await self._carry_out(sweep, conntrack)
                    self.last_succeeded, self.error = sweep.number, None
                except OSError as error:
                    self.error = error
                    self._next.cut.add(sweep.cut)
                    self._next.audit.add(sweep.audit)
                    self._next.waits_for_pod_tables |= sweep.waits_for_pod_tables
                self._running = None
                on_end()
                sweep.ended.set()
                if self.error:
                    await trio.sleep(_RETRY_INTERVAL)
                    request_pass()

    async def _carry_out(self, sweep: _Sweep, conntrack: Conntrack) -> None:
        if sweep.cut:
            await self._walk(conntrack, sweep.cut.ends, partial(self._cutter.cut_among, sweep.cut))
        if sweep.cut.untracked_too:
            async with self._writing:
                await trio.to_thread.run_sync(self._cutter.cut_untracked, self.sandboxes)
        if sweep.audit:
            await self._walk(conntrack, sweep.audit.subjects, partial(self._auditor.audit_among, sweep.audit))
        if sweep.waits_for_pod_tables:
            await self._pod_tables.wait_for_reviews()

    async def _walk(
        self,
        conntrack: Conntrack,
        ends: Collection[Address] | None,
        decide: Callable[[Collection[Sandbox], Container[Address], Iterable[ConntrackEntry]], None],
    ) -> None:
        """Give the flows of these addresses, or all flows, to `decide`, in short turns and in a worker thread."""
        node_addresses = None
        with closing(conntrack.entries(ends)) as entries:
            while flows := await trio.to_thread.run_sync(deque[ConntrackEntry], islice(entries, _FLOWS_PER_LISTING)):
                if node_addresses is None:  # read once, since under IPVS the node has every Service's address
                    node_addresses = await trio.to_thread.run_sync(local_addresses)
                await self._learner.catch_up_all()  # a flow may have begun before its DNS answer was read
                while flows:
                    asked_at = trio.current_time()
                    async with self._writing:
                        turn = min(_MIN_TURN + _TURN_PER_SECOND_WAITED * (trio.current_time() - asked_at), _MAX_TURN)
                        await trio.to_thread.run_sync(decide, self.sandboxes, node_addresses, _take_for(turn, flows))


def _take_for(seconds: float, flows: deque[ConntrackEntry]) -> Iterator[ConntrackEntry]:
    """Take flows until the time is up, and at least one. A cut costs far more than a flow that is allowed."""
    deadline = time.monotonic() + seconds
    while flows:
        yield flows.popleft()
        if time.monotonic() >= deadline:
            return
