"""One pass of the reconciler: from a batch of events to a node that enforces them. reconciler.py says when one runs.

`PassRunner.run` has the stages in order. A quick pass skips the two that are marked "full", and if it has no
events, it only cuts.

    index            apply the events to the cluster model, which says what may have changed
    review           the proxy decides its open connections again, and aborts those that are denied
    capture (full)   survey the local pods, and capture those that are enrolled
    write the table  bring the node table up to date, and the tables of the pods that have their own (proxy/pod_tables/)
    cut              ask for a sweep (sweeper.py), which cuts the denied flows that no proxy carries, after the pass
    release (full)   take capture out of the pods that are gone or are not enrolled

When a policy turns to deny on an open connection, the stage that ends it depends on who carries it:

- A proxied connection has a guard (proxy/guards.py). In *review*, `NodeProxy.review` has each pod's `Authorizer` decide
  again, and the guard of a denied connection aborts it. Both applications get a reset.
- Any other flow (UDP, SCTP, or TCP that no proxy carries) is policed by the node table, which lets an established flow
  pass. So *write the table* stops only new flows. In the sweep, `FlowCutter` (proxy/unproxied/cut.py) decides the
  tracked flows again. For a denied one it destroys the local pod's TCP socket, and labels it for the table to block.

The order matters:

- Nothing is awaited between *index* and *review*, so the proxy never acts on a decision that the model contradicts.
- The table leaves a captured pod's tunnels to the proxy. So capture goes in before the table relies on it, and comes
  out only after the table has stopped relying on it.
- Flows are cut after the table is written. In the other order, a denied flow could begin in between and stay open.

A connect to an address that its pod has just looked up cannot wait for a pass, since a full one can take seconds on a
node with many pods. So `write_looked_up` may run beside any stage, and waits only while one of its tables is written.

If a stage raises, the later ones are skipped. What they left undone is kept, and the next pass does it.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import trio

from policy.addresses import Address
from policy.events import Change, Event
from policy.nftables.node_facts import NodeFacts
from policy.nftables.programmer import Programmer
from proxy.dns.learner import NameLearner
from proxy.node import NodeProxy
from proxy.node_context import NodeContext
from proxy.pod_tables.node import PodTables
from proxy.sandbox import Sandbox
from proxy.unproxied.precheck import FlowPrecheck
from watchword.agent.kernel_check import kernel_facts
from watchword.agent.local_pods import LocalPods, NodeSurvey
from watchword.agent.sweeper import FlowSweeper


class PassResult(NamedTuple):
    """How a pass that raised no error has ended."""

    surveyed: bool  # whether it was a full pass
    fault: str | None  # why the node does not enforce policy all the same


class Stopwatch:
    """Records where the time of a pass goes, for the `ready` log line."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._last = time.monotonic()

    def lap(self, phase: str) -> None:
        """Count the time since the last lap towards this phase."""
        before, self._last = self._last, time.monotonic()
        self.seconds[phase] = round(self._last - before, 3)


class PassRunner:
    """Runs one pass at a time, and keeps what a pass leaves for the next."""

    def __init__(
        self,
        context: NodeContext,
        proxy: NodeProxy,
        local_pods: LocalPods,
        precheck: FlowPrecheck,
        pod_tables: PodTables,
        learner: NameLearner,
        sweeper: FlowSweeper,
        is_event_waiting: Callable[[], bool],
    ) -> None:
        self._is_event_waiting = is_event_waiting
        self._sweeper = sweeper
        self._pod_tables = pod_tables
        self._learner = learner
        self._context = context
        self._proxy = proxy
        self._local_pods = local_pods
        self._precheck = precheck
        self._programmer = Programmer(context.cluster)
        self._writing_node_table = trio.Lock()
        self._facts = NodeFacts(context.node)  # from the last full pass, which the first pass always is
        # The changes that the table and the open flows have yet to follow. It starts with every policy, since anything
        # may have changed while no agent was running.
        self._backlog = Change(policies=True)
        self._has_written = False
        self.has_cut_listed = False  # whether the last pass cut flows itself, which it does until an event comes
        self.stopwatch = Stopwatch()

    async def run(self, events: list[Event], *, cut_all_now: bool) -> PassResult:
        """Run a pass. With `cut_all_now`, its sweep leaves no denied flow to the precheck or to a pod table."""
        self.stopwatch, self.has_cut_listed = Stopwatch(), False

        # Index
        change = self._index(events)
        self.stopwatch.lap("index")
        survey = self._local_pods.reusable_survey(change)
        is_full = survey is None
        if survey and not events and self._backlog == Change():  # for the precheck, or for names that were learnt
            if self._context.cluster.learnt_names.has_changes:
                await self._write_tables(survey)
            await self._cut(everything=False, doubtful_too=cut_all_now)
            return PassResult(surveyed=False, fault=survey.fault)

        # Review. It must happen even if the file of attachments cannot be written, since the model has changed.
        try:
            if is_full:
                self._local_pods.remove_gone_sandboxes()
        finally:
            self._review(change, with_local_pods=is_full)

        # Capture
        if survey is None:
            survey = await self._local_pods.survey()
            self._sweeper.sandboxes = survey.sandboxes
            self.stopwatch.lap("survey")
            self._facts = await self._capture(survey)
            await self._pod_tables.select(survey.sandboxes)
            self.stopwatch.lap("capture")

        if is_full or change.policies:
            self._learner.select(survey.sandboxes, survey.own_node, in_charge=True)

        # Write the table. A newly captured pod's SYNs are held until then, so that no tunnel meets an older table.
        try:
            await self._write_tables(survey)
        finally:
            if is_full:
                self._proxy.serve()
        self._context.announce_change()

        # Cut
        await self._cut(everything=is_full or change.policies, doubtful_too=cut_all_now)

        # Release
        if is_full:
            await self._proxy.release_pods(survey.sandboxes, survey.held)
            self._local_pods.close_removed_sandboxes()
        return PassResult(is_full, survey.fault)

    def run_read_only(self, events: list[Event]) -> None:
        """Run only *index* and *review*, as an agent that is not in charge does. It may still carry connections."""
        self._review(self._index(events), with_local_pods=True)
        self._learner.select(self._local_pods.sandboxes().values(), self._local_pods.own_addresses(), in_charge=False)
        looked_up = self._context.cluster.learnt_names.take_changed()
        if self._has_written:  # a first write has every name anyway, and an agent may wait long for its turn
            self._backlog.looked_up |= looked_up

    async def write_looked_up(self, sandbox: Sandbox, addresses: set[Address]) -> bool:
        """Put addresses that a pod has looked up in its tables. Returns False if only a pass can do that."""
        change = Change(looked_up=addresses)
        async with self._writing_node_table:
            if not self._programmer.knows_tables:
                return False
            if commit := self._programmer.prepare_names(change):
                await trio.to_thread.run_sync(commit)
        return await self._pod_tables.write_names(sandbox.namespace, change)

    def note_table_damaged(self) -> None:
        """Make the next pass a full one that writes the whole table and decides every flow. Call it between passes."""
        self._local_pods.forget_survey()
        self._programmer.forget()
        self._sweeper.note_gap()
        self._backlog.add(Change(policies=True))

    def reset_backlog(self) -> None:
        """Start afresh after another agent, which has cut the flows of the addresses that were vacated so far.

        Those addresses may have new pods, whose flows must not be cut for it.
        """
        self._backlog = Change(policies=True)

    def _index(self, events: list[Event]) -> Change:
        """Apply all events but the local pods', which `_review` applies once their sandboxes are known."""
        return self._context.cluster.apply_all(self._local_pods.set_aside_local(events))

    def _review(self, change: Change, *, with_local_pods: bool) -> None:
        if with_local_pods:
            change.add(self._local_pods.apply_to_cluster())
        self._backlog.add(change)
        self._proxy.review(change)

    async def _capture(self, survey: NodeSurvey) -> NodeFacts:
        """Capture the enrolled pods. Returns what the node table must know, including whose capture is proven."""
        context = self._context
        was_captured, was_unproven = context.captured, context.unproven
        await self._proxy.capture_pods(survey.sandboxes, survey.held)
        # Where a pod's capture has failed, the table has left flows to a proxy that may never have seen them.
        self._backlog.addresses.update(was_captured - context.captured, context.unproven - was_unproven)
        return NodeFacts(
            context.node,
            survey.links,
            context.captured,
            survey.pod_networks,
            context.observing,
            survey.federated,
            kernel=kernel_facts(survey.addresses),
            recording=context.counted is not None,
        )

    async def _write_tables(self, survey: NodeSurvey) -> None:
        self._has_written = True
        self._backlog.looked_up |= self._context.cluster.learnt_names.take_changed()
        try:
            async with self._writing_node_table:
                await trio.to_thread.run_sync(self._write_table)
        finally:  # the pod tables do not depend on the node table, and may be all that enforces policy
            await self._pod_tables.update(self._facts, survey.own_node, self._backlog)
            self._context.background_pause.end()
            await self._pod_tables.end_inherited_flows(self._backlog)

    def _write_table(self) -> None:
        """Blocks, and reads the cluster model meanwhile."""
        commit = self._programmer.prepare(self._facts, self._backlog)
        self.stopwatch.lap("compile")
        commit()
        self.stopwatch.lap("kernel")

    async def _cut(self, *, everything: bool, doubtful_too: bool) -> None:
        """Cut the unproxied flows that are denied, or ask for a sweep that does, and empty the backlog.

        A change to other nodes' pods seldom concerns a flow here. So unless `everything` is to be swept, the precheck
        finds out in the background, and asks for a pass if there is one. Those few flows wait for no long sweep.
        """
        prechecked, flows = self._precheck.take_with_flows(doubtful_too=doubtful_too)
        if everything or flows is None:
            self._backlog.add(prechecked)
            self._sweeper.request(self._backlog, with_pod_tables=doubtful_too)
        else:
            self._precheck.submit(self._backlog)
            self._backlog = prechecked  # so that the next pass has it if this one fails
            if flows:
                self.has_cut_listed = True
                await self._sweeper.cut_listed(prechecked, flows, self._is_event_waiting)
        self._backlog = Change()
        await self._sweeper.end_inherited_flows()
