"""Keeping the node in line with the cluster: when a pass runs, and who waits for it.

The reconciler works in passes, one at a time. It is in four files:

    reconciler.py   this one, which schedules the passes, and is all that the rest of the agent calls
    passes.py       what one pass does, stage by stage. Read it to see how a new Deny reaches an open connection
    local_pods.py   the survey: the node's own pods, their network namespaces and their links
    sweeper.py      deciding the open flows again, which a pass asks for and does not wait for

The source (the API server, or files) calls `submit` with events, which only queues them. A pass takes everything that
is queued, so a burst of events costs one pass. No pass runs before the first `submit`, which brings the whole cluster.
A starting agent therefore leaves the last agent's rules in force until it knows enough to replace them.

A *full* pass surveys the local pods, and puts capture in or takes it out. Most events are about other nodes' pods or
about policies, and change neither, so a *quick* pass reuses the last survey. A pass is full if an event touches what
the survey depends on, or if a survey is due. One is due:

    at once       after `enforce`, `survey_now` or `rewrite_table`, or for any pass after one that failed
    within 1 s    after a pass that failed, or that left a pod uncaptured, undiscovered, unwatched or draining
    within 10 s   after a quick pass, since a sandbox or a bridge can change with no event (30 s on a large node)

A pass or a sweep that fails sets `fault`, which makes the agent unready. The rules that were in force stay in force,
and the next one does what the failed one left undone.

Only the agent that is in charge of the node may write to it. `NodeOwnership` decides that, and says so by calling
`take_charge` and `stand_aside`. In any other agent, a pass only updates the cluster model and tells the proxy.
"""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NoReturn

import structlog
import trio

from kernel.nftables import NftablesError
from policy.addresses import Address, AddressSet
from policy.events import Deleted, Event
from policy.nftables.node_facts import PodLink
from policy.objects import Namespace, Pod, Ref, Service, ServiceAccount
from policy.resolvers import DnsSettings
from policy.rules import Policy
from proxy.dns.learner import NameLearner
from proxy.dns.unknown import UnknownAddresses
from proxy.limits import HEARTBEAT_INTERVAL, STALE_OWNER_WAIT
from proxy.links.service import RelayService
from proxy.node import NodeProxy
from proxy.node_context import NodeContext
from proxy.pod_tables.node import PodTableMode, PodTables
from proxy.sandbox import Sandbox
from proxy.unproxied.precheck import FlowPrecheck
from watchword.agent import gc_tuning
from watchword.agent.attachments import Attachment, Attachments
from watchword.agent.lag import EnforcementLag
from watchword.agent.local_pods import LocalPods
from watchword.agent.passes import PassRunner
from watchword.agent.protocol import STARTING
from watchword.agent.sweeper import FlowSweeper

_AT_ONCE = -math.inf
_RETRY_INTERVAL, _POLL_INTERVAL = 1.0, 0.01
# Events wait during a full pass. So the longer its survey took, the later a quick pass makes the next one due.
_MIN_SURVEY_DELAY, _MAX_SURVEY_DELAY, _DELAY_PER_SECOND_OF_WORK = 10.0, 30.0, 1000
# If more events arrive while a pass handles some, a burst has probably begun. The next pass waits this long for it.
# It does not wait after a pass that has cut flows itself, since that goes on until the next event comes.
_BURST_PAUSE = 0.01

log = structlog.get_logger()


class Reconciler:
    """Queues the cluster's events, and runs the passes that enforce them.

    Only a pass changes the cluster model. A worker thread may therefore read it while its own task holds `writing`.
    """

    def __init__(
        self,
        view: NodeContext,
        proxy: NodeProxy,
        attachments: Attachments,
        netns_directory: Path | None,
        pod_table_mode: PodTableMode = PodTableMode.OFF,
        dns: DnsSettings = DnsSettings(),  # noqa: B008 (it is immutable)
    ) -> None:
        self._context = view
        self._proxy = proxy
        self._attachments = attachments
        self._local_pods = LocalPods(view, attachments, netns_directory)
        self._precheck = FlowPrecheck(self._request_pass, view.background_pause.block)
        self.pod_tables = PodTables(view, pod_table_mode, self.survey_now)
        self.learner = NameLearner(view, dns, attachments.directory, self._request_pass)
        self._unknown_addresses = UnknownAddresses(view, self.learner, self._write_looked_up)
        view.read_look_ups, view.answer_unknown_address = self.learner.catch_up, self._unknown_addresses.answer
        view.wait_for_queued_pods = self._wait_for_queued_pods
        self.writing = trio.Lock()  # held during a pass, and by anyone else who writes to the kernel between passes
        self._sweeper = FlowSweeper(view, self.learner, self.pod_tables, self.writing)
        self._runner = PassRunner(
            view,
            proxy,
            self._local_pods,
            self._precheck,
            self.pod_tables,
            self.learner,
            self._sweeper,
            self._has_events,
        )
        self._events: list[Event] = []
        self._events_taken = trio.Event()  # its waiters wake once a pass has applied those events to the model
        self._synced = trio.Event()  # set by the first `submit`
        self._pass_requested = trio.Event()
        self._next_pass_ended = trio.Event()  # for the pass that has yet to start, never the one in progress
        self._survey_due = math.inf
        self._survey_delay = _MIN_SURVEY_DELAY
        self._may_write = False
        self._writes_beside_passes = 0  # of looked-up addresses, which do not wait for `writing`
        self._table_damaged = False
        self.obstacle: str | None = None  # why this node must be left alone. While set, each pass fails with it
        self._pass_fault: str | None = STARTING
        self._ready_seconds: dict[str, float] = {}  # the stages of the pass that has ended the last fault
        self.fault: str | None = STARTING  # why the last pass or the last sweep failed, or None if both succeeded
        self.progress = EnforcementLag()

    # Asking for a pass

    def submit(self, events: Iterable[Event]) -> None:
        """Queue events for the next pass. The first call must bring the whole cluster."""
        self._events += events
        if self._events:
            self.progress.note_arrival()
            self._context.background_pause.begin()
        self._synced.set()
        self._request_pass()

    async def enforce(self) -> None:
        """Run a full pass that covers every event and attachment so far, and its sweep. `fault` says if one failed."""
        self.survey_now()
        await self.wait_for_pass()
        await self.wait_for_sweeps()

    async def wait_for_sweeps(self) -> None:
        """Wait until the sweeps that passes have asked for so far have succeeded or failed."""
        await self._sweeper.wait()

    async def wait_for_pass(self) -> None:
        """Wait until a pass that starts after this call has ended. This does not ask for one."""
        await self._next_pass_ended.wait()

    def survey_now(self) -> None:
        """Ask for a full pass, without waiting for it."""
        self._survey_due = _AT_ONCE
        self._request_pass()

    def rewrite_table(self) -> None:
        """Another process has changed the node table. Write it anew, and check every flow, since any may be new."""
        self._table_damaged = True
        self.survey_now()

    async def drain(self) -> None:
        """Forget every policy and enrolment, and return once no pod is captured. The source must have stopped."""
        if self._synced.is_set():
            await self.enforce()
            kinds = (Policy, Namespace, ServiceAccount, Service)
            self.submit(Deleted(known.ref) for kind in kinds for known in self._context.cluster.every(kind))
            await self.enforce()
            while self._proxy.workloads:
                await self.wait_for_pass()

    # For `NodeOwnership`

    def take_charge(self) -> None:
        """Let passes write to the node, starting with a full one."""
        self._may_write = True
        self._local_pods.forget_survey()
        self._request_pass()

    async def stand_aside(self) -> None:
        """Once this returns, nothing here writes to the kernel or to the file of attachments."""
        self._may_write = False
        if self._synced.is_set():
            await self.enforce()
        while self._writes_beside_passes:  # noqa: ASYNC110 (any that remains is about to end)
            await trio.sleep(_POLL_INTERVAL)

    async def read_sandboxes(self) -> list[Sandbox]:
        """The node's pods as the previous agent has left them. Call it only once that agent has stopped writing."""
        self._attachments.read_again()
        await self.enforce()
        self._runner.reset_backlog()
        return list(self._local_pods.sandboxes().values())

    # Questions about the local pods

    @property
    def uncovered(self) -> Mapping[Ref, str]:
        """The running pods whose network namespace is not known, and why."""
        return self._local_pods.discovery.unfound

    @property
    def links(self) -> tuple[PodLink, ...]:
        return self._local_pods.links

    def pod_of(self, attachment: Attachment) -> Pod | None:
        """The live local pod that owns this sandbox and all its addresses, if the cluster model has one."""
        return self._local_pods.pod_of(attachment)

    def knows_enrolment_of(self, pod: Pod) -> bool:
        """Whether the cluster model has the two objects that can enrol a pod: its Namespace and ServiceAccount."""
        cluster, namespace = self._context.cluster, pod.ref.namespace
        account = pod.static or cluster.get(ServiceAccount, namespace, pod.service_account)
        return bool(account and cluster.get(Namespace, "", namespace))

    def own_addresses(self) -> AddressSet:
        """The addresses from which the node sends to its pods."""
        return self._local_pods.own_addresses()

    # The loop

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._precheck.run)
            nursery.start_soon(self._sweeper.run, self._after_sweep, self.survey_now)
            nursery.start_soon(self._unknown_addresses.run)
            await nursery.start(self.learner.run)
            if self._proxy.service:
                self._proxy.service.on_connect = self.survey_now  # a full pass adopts the relay's links
                nursery.start_soon(self._send_heartbeats, self._proxy.service)
            await self._run_passes()

    async def _send_heartbeats(self, service: RelayService) -> NoReturn:
        """Send one between passes, so that the relay's grants lapse if a pass is stuck or the event loop is."""
        while True:
            async with self.writing:
                service.heartbeat()
            await trio.sleep(HEARTBEAT_INTERVAL)

    async def _run_passes(self) -> NoReturn:
        await self._synced.wait()
        while True:
            async with self.writing:
                # Whatever is asked for from here on is left to the pass after this one.
                this_pass_ended, self._next_pass_ended = self._next_pass_ended, trio.Event()
                self._pass_requested, had_events = trio.Event(), bool(self._events)
                try:
                    fault = await self._run_pass()
                except (OSError, NftablesError) as error:
                    fault = _fault_of(error)
            self._after_pass(fault)
            this_pass_ended.set()
            if fault or self._proxy.unsettled or self._local_pods.discovery.unsettled or self.learner.failures:
                self._survey_within(_RETRY_INTERVAL)
            with trio.move_on_at(self._survey_due):
                if had_events and self._events and not self._runner.has_cut_listed:
                    await trio.sleep(_BURST_PAUSE)
                await self._pass_requested.wait()

    async def _run_pass(self) -> str | None:
        """Give the queued events to the runner. Returns why the pass has failed, if it has."""
        events, self._events = self._events, []
        self._events_taken.set()
        self._events_taken = trio.Event()
        survey_due, self._survey_due = self._survey_due, math.inf
        self.progress.note_taken(events)
        if self.obstacle or not self._may_write:
            self._runner.run_read_only(events)
            self.progress.note_left_to_another()
            return self.obstacle or self._pass_fault

        if self._table_damaged:
            self._table_damaged = False
            self._runner.note_table_damaged()
        if self._pass_fault or trio.current_time() >= survey_due:
            self._local_pods.forget_survey()
        # A caller of `enforce` counts on every denied flow being cut once the sweep has ended. So does the
        # operator who is told that this node enforces a quarantine.
        cut_all_now = survey_due == _AT_ONCE or self.progress.has_unconfirmed_quarantines
        result = await self._runner.run(events, cut_all_now=cut_all_now)
        if result.surveyed:
            delay = _DELAY_PER_SECOND_OF_WORK * self._runner.stopwatch.seconds["survey"]
            self._survey_delay = min(max(delay, _MIN_SURVEY_DELAY), _MAX_SURVEY_DELAY)
        else:
            self._survey_due = min(self._survey_due, survey_due)
            self._survey_within(self._survey_delay)
        is_confirmed = self._proxy.service is None or await self._proxy.service.confirm()
        if is_confirmed and not result.fault:
            self.progress.note_written(self._sweeper.last_requested)
        return result.fault

    def _after_pass(self, fault: str | None) -> None:
        if fault:
            self.progress.note_fault()
        elif self._pass_fault:
            self._ready_seconds = self._runner.stopwatch.seconds
        self._pass_fault = fault
        self._report()

    def _after_sweep(self) -> None:
        if self._sweeper.error:
            self.progress.note_fault()
        self._report()

    def _report(self) -> None:
        """Bring `progress` and `fault` up to date."""
        self.progress.note_swept(self._sweeper.last_succeeded)
        fault = self._pass_fault or (_fault_of(self._sweeper.error) if self._sweeper.error else None)
        if not (fault or self._sweeper.last_succeeded):
            return  # an agent is not ready before its first sweep, since any open flow may be denied
        if fault and fault != self.fault:
            log.error("not ready", reason=fault)
        elif self.fault and not fault:
            log.info("ready", seconds=self._ready_seconds)
        if self.fault == STARTING and fault != STARTING:
            gc_tuning.settle()
        self.fault = fault

    async def _write_looked_up(self, sandbox: Sandbox, addresses: set[Address]) -> None:
        """Write them beside any pass that is running. If a table's content is unknown, leave them to the next pass."""
        self._writes_beside_passes += 1
        try:
            if self._may_write and await self._runner.write_looked_up(sandbox, addresses):
                return
        except (OSError, NftablesError):
            self.survey_now()  # a full pass writes the table whole, or reports why it cannot
        finally:
            self._writes_beside_passes -= 1
        self._request_pass()
        await self.wait_for_pass()

    async def _wait_for_queued_pods(self, address: Address) -> None:
        pods = (event for event in self._events if isinstance(event, Pod))
        if any(address in pod.addresses or not pod.addresses for pod in pods):
            with trio.move_on_after(STALE_OWNER_WAIT):
                await self._events_taken.wait()

    def _has_events(self) -> bool:
        return bool(self._events)

    def _request_pass(self) -> None:
        self._pass_requested.set()

    def _survey_within(self, seconds: float) -> None:
        self._survey_due = min(self._survey_due, trio.current_time() + seconds)


def _fault_of(error: Exception) -> str:
    return f"the node could not be brought up to date: {error}"
