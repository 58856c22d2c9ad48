"""The agent's process: its parts, the tasks that run them, and the ways in which it ends.

Events flow one way: from the source, to the reconciler, to the node table and the proxy. The tasks are in three groups,
which can be stopped apart:

    following     the source, which submits events, and the watch on the trust bundle
    enforcing     the reconciler, the proxy, and the renewal of certificates
    owner tasks   the control socket, the CNI plugin's installer, repair, the self-test, reports, metrics and so on

The first two start at once. `NodeOwnership` runs the owner tasks, and lets the reconciler write, only while this agent
is in charge of the node.

SIGHUP reads the manifests again. On SIGTERM or SIGINT the agent ends in one of three ways:

- **It has handed over** to a newer agent, which has its connections. It waits for the tunnels that could not move, for
  at most the drain timeout.
- **It stops,** after waiting for a successor if it may have one. The relay process goes on carrying its connections.
  The node table and every pod's rules stay in force, so no new connection that policy denies can get through.
- **It leaves the node,** if its DaemonSet is being deleted. It drains, and removes every rule and the CNI plugin. The
  `Leave` request of `watchword cleanup` does the same, but the process then stays until it gets a signal.
"""

import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import NamedTuple

import structlog
import trio

from identity.keyring import Keyring
from identity.signer import Signer
from kernel.conntrack import ConntrackEntry
from kernel.inet import Address
from kernel.netns import OwnNamespace
from kernel.nftables import NftablesError
from policy.cluster import Cluster
from proxy.background import BackgroundPause
from proxy.fairness import NodeBudget
from proxy.half_closed import keep_half_closed
from proxy.node import NodeProxy
from proxy.node_context import NodeContext
from proxy.relay.choice import choose_relay, choose_service
from proxy.unproxied.table_log import log_table_flows
from watchword.agent.attachments import FILE_NAME, Attachments
from watchword.agent.capture_monitor import CaptureMonitor
from watchword.agent.claimer import AddressClaimer, Publish
from watchword.agent.cleanup import clean_node
from watchword.agent.cni_monitor import CniMonitor
from watchword.agent.health import HealthCheck
from watchword.agent.install_trial import InstallTrial
from watchword.agent.ipvs_monitor import IpvsMonitor
from watchword.agent.kernel_check import KernelCheck, unguarded_ports
from watchword.agent.kubelet import KubeletFinder
from watchword.agent.node_lock import NodeLock
from watchword.agent.ownership import NodeOwnership, OwnerTask
from watchword.agent.protocol import SOCKET_NAME
from watchword.agent.reconciler import Reconciler
from watchword.agent.recording.destinations import Destination, FileDestination
from watchword.agent.recording.open_flows import list_open_flows
from watchword.agent.recording.recorder import FlowRecorder
from watchword.agent.repairer import Repairer
from watchword.agent.selftest.runner import SelfTest
from watchword.agent.server import ControlServer
from watchword.agent.settings import AgentSettings
from watchword.errors import WatchwordError
from watchword.observability.condition import Condition, HealthIssue
from watchword.observability.metrics.access import Review, TokenCheck
from watchword.observability.probes import report_health
from watchword.sources.source import Source
from watchword.system.kernel_support import probe_kernel

_POLL_INTERVAL = 0.1

log = structlog.get_logger()


class ClusterAccess(NamedTuple):
    """Where the agent's objects and certificates come from: the API server, or files. main.py builds both kinds."""

    source: Source
    signer: Signer
    follow_bundle: Callable[[], Awaitable[object]] | None = None  # keeps the signer's trust bundle up to date
    is_being_uninstalled: Callable[[], Awaitable[bool]] | None = None
    report: Callable[[Keyring, Callable[[], Condition]], Awaitable[object]] | None = None  # keeps publishing the report
    review_token: Review | None = None  # checks the bearer token of a request for metrics
    is_bundle_stale: Callable[[], bool] = lambda: False
    publish_claim: Publish | None = None
    flow_reports: Destination | None = None  # by default, a file in the run folder
    background_pause: BackgroundPause | None = None  # for a source that calls its `expect_event`


class Agent:
    """Builds the agent's parts, and runs them until the process should end."""

    def __init__(self, settings: AgentSettings, origin: ClusterAccess) -> None:
        try:
            relay = choose_relay(settings.relay)
        except ImportError as error:
            raise WatchwordError(str(error)) from None
        self._settings = settings
        self._access = access = origin
        cluster = Cluster(
            (),
            access.signer.bundle.trust_domain,
            settings.pod_networks,
            settings.service_networks,
            kubelet_only=settings.kubelet_only,
            unenrolled_runtime_classes=settings.unenrolled_runtime_classes,
            node_networks=settings.node_networks,
            shared_trust_domain=settings.shared_trust_domain,
        )
        self._context = NodeContext(
            cluster, settings.node, observing=settings.observing, is_stale=lambda: access.source.stale
        )
        self._context.background_pause = access.background_pause or self._context.background_pause
        self._keyring = Keyring(access.signer)
        budget = NodeBudget(settings.quotas, settings.keepalive, settings.peer_timeout.total_seconds())
        relay_process = choose_service(relay, settings.run_directory, settings.relay_name)
        self._proxy = NodeProxy(self._context, self._keyring, relay, budget, relay_process)
        attachments = Attachments(settings.run_directory / FILE_NAME)
        self._reconciler = Reconciler(
            self._context, self._proxy, attachments, settings.netns_directory, settings.pod_tables, settings.dns
        )
        self._kernel = KernelCheck(probe_kernel())
        trial = InstallTrial(settings.run_directory, attachments, self._reconciler)
        self._cni_monitor = CniMonitor(settings.installer, attachments, self._reconciler, trial)
        self_test = SelfTest(self._context, attachments, self._reconciler)
        claimer = AddressClaimer(cluster, settings.node, access.publish_claim)
        self._health = HealthCheck(
            settings,
            view=self._context,
            source=access.source,
            signer=access.signer,
            keyring=self._keyring,
            enforcer=self._reconciler,
            proxy=self._proxy,
            why_unready=self._why_unready,
            self_test=self_test,
            plugin=self._cni_monitor,
            is_bundle_stale=access.is_bundle_stale,
            kernel_fallbacks=self._kernel.fallbacks,
            unclaimed_addresses=claimer.unclaimed,
        )
        self._health.checks.append(lambda: unguarded_ports(self._reconciler.links))
        ipvs_monitor = IpvsMonitor(cluster)
        self._health.checks.append(ipvs_monitor.concern)
        server = ControlServer(
            access.source,
            attachments,
            self._reconciler,
            self._proxy,
            self._health,
            self._leave,
            is_leaving=lambda: self._ownership.leaving,
            claimer=claimer,
            test_new_pod=self_test.test_new_pod,
            netns_directory=settings.netns_directory,
            note_add=trial.note_add,
        )

        # These put rules, files or the CNI plugin back, or test them, so an agent that is leaving stops them first.
        self._upkeep_tasks = [
            OwnerTask(self._cni_monitor.run),
            OwnerTask(Repairer(self._reconciler, self._proxy).run),
            OwnerTask(self_test.run),
            OwnerTask(self._reconciler.pod_tables.run),
            OwnerTask(CaptureMonitor(self._context, self._proxy, self._reconciler.survey_now).run),
        ]
        self._recorder = self._new_recorder()
        if self._recorder:
            self._health.checks.append(self._recorder.concern)
            self._upkeep_tasks += OwnerTask(self._recorder.read_node_table), OwnerTask(self._recorder.report)
        reporting_tasks = [OwnerTask(partial(server.serve, settings.run_directory / SOCKET_NAME))]
        if access.report:
            reporting_tasks.append(OwnerTask(partial(access.report, self._keyring, self._health.recent_condition)))
        if settings.metrics_address:
            reporting_tasks.append(self._metrics_task(*settings.metrics_address))
        owner_tasks = [
            *reporting_tasks,
            *self._upkeep_tasks,
            OwnerTask(partial(log_table_flows, self._context)),
            OwnerTask(self._health.plaintext.run),
            OwnerTask(partial(keep_half_closed, self._context, OwnNamespace(), self._has_local_end)),
            OwnerTask(claimer.run),
            OwnerTask(ipvs_monitor.run),
        ]
        if settings.kubelet_only:
            kubelet_finder = KubeletFinder()
            kubelet_task = OwnerTask(kubelet_finder.run)
            owner_tasks.append(kubelet_task)
            self._upkeep_tasks.append(kubelet_task)
            self._health.checks.append(kubelet_finder.concern)
        if self._kernel.obstacle:
            # The agent stays up only to say what is missing. With no plugin in the chain, the node's pods still start.
            self._reconciler.obstacle, owner_tasks = self._kernel.obstacle.problem, reporting_tasks
        self._ownership = NodeOwnership(
            settings, self._reconciler, self._proxy, self._keyring, owner_tasks, self._may_take_over
        )

        self._last_awaited: list[str] = []  # what the take-over was last logged as waiting for
        # A group of tasks is stopped by cancelling its scope. It holds its lock until it has ended.
        self._following, self._following_lock = trio.CancelScope(), trio.Lock()
        self._enforcing, self._enforcing_lock = trio.CancelScope(), trio.Lock()
        self._leave_lock = trio.Lock()  # a signal and a `Leave` request may come together

    async def run(self, held: NodeLock | None) -> None:
        """Run until the process should end. If `held` is None, take over from the agent that has the node lock."""
        with trio.open_signal_receiver(signal.SIGHUP, signal.SIGINT, signal.SIGTERM) as signals:
            async with trio.open_nursery() as nursery:
                if self._settings.health_directory:
                    nursery.start_soon(report_health, self._settings.health_directory, self._is_ready)
                await nursery.start(self._enforce)
                await nursery.start(self._follow)
                async with trio.open_nursery() as owning:
                    owning.start_soon(self._handle_signals, signals, owning.cancel_scope)
                    await self._ownership.hold(held)
                    owning.cancel_scope.cancel()
                if self._ownership.retired:
                    nursery.start_soon(self._reload_on_sighup, signals)
                    await self._drain_while(lambda: self._proxy.tunnel_count() > 0)
                log.info("stopping")
                nursery.cancel_scope.cancel()

    async def _enforce(self, task_status: trio.TaskStatus[None]) -> None:
        with self._enforcing:
            async with self._enforcing_lock, trio.open_nursery() as nursery:
                await nursery.start(self._proxy.run)
                nursery.start_soon(self._keyring.keep_fresh)
                nursery.start_soon(self._reconciler.run)
                if self._recorder:
                    nursery.start_soon(self._recorder.collect)
                task_status.started()

    async def _follow(self, task_status: trio.TaskStatus[None]) -> None:
        with self._following:
            async with self._following_lock, trio.open_nursery() as nursery:
                nursery.start_soon(self._access.source.run, self._reconciler.submit)
                if self._access.follow_bundle:
                    nursery.start_soon(self._access.follow_bundle)
                task_status.started()

    def _has_local_end(self, entry: ConntrackEntry) -> bool:
        ends = map(self._context.cluster.endpoint, (entry.original.source, entry.reply.source))
        return any(map(self._context.is_local, ends))

    def _new_recorder(self) -> FlowRecorder | None:
        settings, context, pod_tables = self._settings, self._context, self._reconciler.pod_tables
        if settings.flow_report_interval is None:
            return None
        return FlowRecorder(
            context,
            settings.run_directory,
            self._access.flow_reports or FileDestination(settings.run_directory),
            settings.flow_report_interval,
            lambda: list_open_flows(context, self._proxy.workloads.values(), pod_tables.tables()),
            is_leaving=lambda: self._ownership.leaving,
        )

    def _metrics_task(self, address: Address, port: int) -> OwnerTask:
        # Imported here, so that an agent that serves no metrics does not load the library.
        from watchword.observability.metrics.exporter import Exporter
        from watchword.observability.metrics.server import MetricsServer

        exporter = Exporter(self._context.meter, self._proxy, self._health.condition)
        token_check = TokenCheck(self._access.review_token) if self._access.review_token else None
        return OwnerTask(partial(MetricsServer(exporter.page, token_check).serve, address, port))

    # Signals, and ending

    async def _handle_signals(self, signals: AsyncIterator[int], owning: trio.CancelScope) -> None:
        """Reload on each SIGHUP. On any other signal, get ready to stop, and then cancel `owning`."""
        while await anext(signals) == signal.SIGHUP:
            await self._reload()
        is_being_uninstalled = self._access.is_being_uninstalled
        if self._ownership.in_charge and is_being_uninstalled and await is_being_uninstalled():
            still_in_charge = await self._ownership.refuse_hand_overs()
            if still_in_charge:
                await self._leave()
        elif self._settings.take_over:
            # The DaemonSet starts a new pod as soon as this one is deleted. Wait for that one to take over.
            pods = self._proxy.workloads.values()
            await self._drain_while(lambda: self._ownership.in_charge and any(pod.has_connections() for pod in pods))
        await self._ownership.refuse_hand_overs()
        owning.cancel()

    async def _reload_on_sighup(self, signals: AsyncIterator[int]) -> None:
        async for number in signals:
            if number == signal.SIGHUP:
                await self._reload()

    async def _reload(self) -> None:
        try:
            await self._access.source.reload()
        except WatchwordError as error:
            log.error("manifests refused", reason=str(error))

    async def _drain_while(self, is_busy: Callable[[], bool]) -> None:
        """Wait while this holds, for at most the drain timeout."""
        with trio.move_on_after(self._settings.drain_timeout.total_seconds()):
            while is_busy():  # noqa: ASYNC110 (no one event says that the tunnels of all pods have ended)
                await trio.sleep(_POLL_INTERVAL)

    async def _leave(self) -> None:
        """Stop capturing new pods and connections, give proxied connections time to end, and remove every rule.

        It can be called again, for example after it has failed.
        """
        settings = self._settings
        async with self._leave_lock:
            await self._ownership.start_leaving()
            log.info("leaving the node")
            self._following.cancel()
            for task in self._upkeep_tasks:
                await task.stop()
            try:
                async with self._following_lock:
                    if settings.installer:
                        await trio.to_thread.run_sync(settings.installer.unchain)
                if not self._enforcing.cancel_called:
                    with trio.move_on_after(settings.drain_timeout.total_seconds()):
                        await self._reconciler.drain()
                self._enforcing.cancel()
                async with self._enforcing_lock:
                    await trio.to_thread.run_sync(
                        clean_node, settings.run_directory, settings.netns_directory, settings.installer
                    )
            except (OSError, NftablesError) as error:
                raise WatchwordError(f"the node could not be cleaned: {error}") from None
            log.info("left the node")

    # Readiness

    def _may_take_over(self) -> bool:
        has_relay = not (self._proxy.service and self._proxy.service.problem)
        return not self._kernel.obstacle and has_relay and self._is_up_to_date()

    def _is_up_to_date(self) -> bool:
        """Whether this agent knows enough to take over, which makes it decide every connection again.

        With no trust bundle it would cut every tunnel. With stale objects it could allow a connection that is denied.
        """
        awaited = [*self._access.source.stale_kinds, *([] if self._keyring.has_roots else ["the trust bundle"])]
        if awaited and awaited != self._last_awaited:
            log.warning("take-over delayed", reason=f"there is no current news of {', '.join(awaited)}")
        self._last_awaited = awaited
        return not awaited

    def _is_ready(self) -> bool:
        return self._why_unready() is None

    def _why_unready(self) -> HealthIssue | None:
        if not self._ownership.in_charge:
            return HealthIssue("another agent is in charge of the node", "wait for the hand-over to end")
        if self._ownership.leaving:
            return HealthIssue("the agent is leaving the node")
        if self._kernel.obstacle:
            return self._kernel.obstacle
        if self._reconciler.fault:
            return HealthIssue(self._reconciler.fault)
        if self._proxy.service and self._proxy.service.problem:
            return HealthIssue(self._proxy.service.problem, "see the log of the relay's container, in the agent's pod")
        if not self._keyring.has_roots:
            return HealthIssue(
                "the agent has no trust bundle", "see that the issuer runs, since it publishes the bundle"
            )
        if self._cni_monitor.problem:
            return HealthIssue(f"the CNI plugin is not chained: {self._cni_monitor.problem}", self._cni_monitor.cure)
        return None
