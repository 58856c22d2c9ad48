"""Gathering the agent's condition, which `watchword status` and the metrics show, from the agent's parts."""

import math
import time
from collections.abc import Callable
from datetime import UTC, datetime
from importlib.metadata import version

import structlog
from cryptography import x509

from identity.authority import CLOCK_ALLOWANCE
from identity.keyring import Keyring
from identity.signer import Signer
from identity.svid import CertificateError
from policy.objects import Mesh, Node, OtherMesh, Ref
from proxy.node import NodeProxy
from proxy.node_context import NodeContext
from proxy.pod_proxy import PodProxy
from proxy.pod_tables.table import PodTable
from watchword.agent.cni_monitor import CniMonitor
from watchword.agent.plaintext import PlaintextCounter
from watchword.agent.reconciler import Reconciler
from watchword.agent.selftest.runner import SelfTest
from watchword.agent.settings import AgentSettings
from watchword.observability.condition import Condition, HealthIssue, NamedCount
from watchword.sources.source import Source
from watchword.wording import some_of

# A certificate is renewed about halfway through its life. After this fraction of it, the renewal counts as overdue.
_OVERDUE = 0.75
# Gathering a condition holds up the event loop. So the more pods a node has, the longer a recent one is used again.
_REUSE_PER_SECOND_OF_WORK, _MAX_REUSE = 600, 5.0

log = structlog.get_logger()


class HealthCheck:
    """Builds the agent's `Condition` on request."""

    def __init__(
        self,
        settings: AgentSettings,
        *,
        view: NodeContext,
        source: Source,
        signer: Signer,
        keyring: Keyring,
        enforcer: Reconciler,
        proxy: NodeProxy,
        why_unready: Callable[[], HealthIssue | None],
        self_test: SelfTest | None = None,
        plugin: CniMonitor | None = None,
        is_bundle_stale: Callable[[], bool] = lambda: False,
        kernel_fallbacks: NamedCount | None = None,
        unclaimed_addresses: Callable[[], NamedCount] = NamedCount,
    ) -> None:
        self._settings = settings
        self._context = view
        self._source = source
        self._signer = signer
        self._keyring = keyring
        self._reconciler = enforcer
        self._proxy = proxy
        self._why_unready = why_unready
        self._self_test = self_test
        self._cni_monitor = plugin
        self._is_bundle_stale = is_bundle_stale
        self._kernel_fallbacks = kernel_fallbacks or NamedCount()
        self._unclaimed_addresses = unclaimed_addresses
        self._version = version("watchword")
        self._refusals: dict[Ref, str] = {}  # as last logged
        self._recent: Condition | None = None
        self._recent_until = -math.inf
        self.plaintext = PlaintextCounter(view, self._enrolled, enforcer.own_addresses)
        # Each gives a warning, or None. They are called often, so none may block.
        self.checks: list[Callable[[], HealthIssue | None]] = [
            self._check_pod_networks,
            self._check_federation,
            self._check_half_closed,
            self._check_table_log,
            self._check_learnt_names,
        ]

    def recent_condition(self) -> Condition:
        """A condition for a caller that polls. It may be a few seconds old, but its quarantines are current."""
        recent, quarantines = self._recent, self._quarantines()
        if recent is None or recent.quarantines != quarantines or time.monotonic() >= self._recent_until:
            began = time.thread_time()
            recent = self._recent = self.condition()
            reuse = _REUSE_PER_SECOND_OF_WORK * (time.thread_time() - began)
            self._recent_until = time.monotonic() + min(reuse, _MAX_REUSE)
        return recent

    def condition(self) -> Condition:
        """The present condition. It reads only what is in memory, once for each of the node's pods."""
        enrolled, progress = self._enrolled(), self._reconciler.progress
        leaves, at_risk = self._certificates(enrolled)
        bundle = self._signer.bundle
        roots = [bundle.signing] if bundle.signing else bundle.roots
        own_rules = {
            str(pod_proxy.pod.ref): ", ".join(pod_proxy.capture.foreign_tables)
            for pod_proxy in enrolled
            if pod_proxy.capture.foreign_tables
        }
        unreadable_kinds = tuple(self._source.unreadable_kinds)
        stale_kinds = [kind for kind in self._source.stale_kinds if kind not in unreadable_kinds]
        stale_kinds += ["the trust bundle"] if self._is_bundle_stale() else []
        test, plugin, pod_tables = self._self_test, self._cni_monitor, self._reconciler.pod_tables
        tables = {str(table.sandbox.pod.ref): table for table in pod_tables.tables() if table.sandbox.pod}
        return Condition(
            node=self._settings.node,
            version=self._version,
            relay=self._proxy.relay.name,
            observing=self._settings.observing,
            unready=self._why_unready(),
            warnings=tuple(warning for check in self.checks if (warning := check())),
            stale=bool(stale_kinds or unreadable_kinds),
            stale_kinds=tuple(stale_kinds),
            unreadable_kinds=unreadable_kinds,
            policy_lag=progress.lag,
            backlog=progress.backlog,
            enrolled_pods=len(enrolled),
            failed_pods=self._failed_pods(),
            uncovered_pods=NamedCount.of({str(ref): reason for ref, reason in self._reconciler.uncovered.items()}),
            pods_with_own_rules=NamedCount.of(own_rules),
            unclaimed_addresses=self._unclaimed_addresses(),
            plaintext_connections=self.plaintext.total,
            plaintext_pods=self.plaintext.pods,
            identities_at_risk=NamedCount.of(at_risk),
            leaf_expiry=min((leaf.not_valid_after_utc for leaf in leaves), default=None),
            root_expiry=max((root.not_valid_after_utc for root in roots), default=None),
            quarantines=self._quarantines(),
            bypassed_pods=test.bypassed if test else NamedCount(),
            untested_pods=test.untested if test else NamedCount(),
            pods_with_other_interfaces=test.with_other_interfaces if test else NamedCount(),
            pods_started_without_plugin=plugin.missed_pods if plugin else NamedCount(),
            unenrolled_runtime_pods=self._unenrolled_runtime_pods(),
            other_mesh_pods=self._other_mesh_pods(),
            pods_in_both_meshes=self._pods_in_both_meshes(enrolled),
            kernel_fallbacks=self._kernel_fallbacks,
            pod_tables=NamedCount.of({name: table.reason for name, table in tables.items()}),
            failed_pod_tables=NamedCount.of({str(ref): reason for ref, reason in pod_tables.failures.items()}),
            impaired_pod_tables=_impairments(tables),
            mixed_frontends=_mixed_frontends(tables),
            pods_with_network_capabilities=_network_capabilities(tables),
            cni_config_rewritten=plugin is not None and plugin.keeps_being_undone,
        )

    def _quarantines(self) -> NamedCount | None:
        in_force = self._reconciler.progress.quarantines
        return None if in_force is None else NamedCount.of(in_force)

    def _failed_pods(self) -> NamedCount:
        """The enrolled pods that have no capture, or one that is not proven."""
        unproven = {
            pod_proxy.pod.ref: pod_proxy.capture.unproven
            for pod_proxy in self._proxy.workloads.values()
            if pod_proxy.capture.unproven and not pod_proxy.draining
        }
        return NamedCount.of({str(ref): reason for ref, reason in (unproven | self._proxy.failures).items()})

    def _unenrolled_runtime_pods(self) -> NamedCount:
        """The pods that would be enrolled if their RuntimeClass were not excluded."""
        cluster = self._context.cluster
        pods = (pod for pod in cluster.pods_on(self._settings.node) if pod.runtime_class and pod.addresses)
        ends = (cluster.endpoint(pod.addresses[0]) for pod in pods)
        left_out = (end.pod for end in ends if end.pod and end.unenrolled_runtime and end.mesh is not Mesh.DISABLED)
        return NamedCount.of({str(pod.ref): pod.runtime_class for pod in left_out})

    def _other_mesh_pods(self) -> NamedCount:
        """The pods that would be enrolled if their Namespace did not give them to another mesh."""
        cluster = self._context.cluster
        ends = (cluster.endpoint(pod.addresses[0]) for pod in cluster.pods_on(self._settings.node) if pod.addresses)
        left_out = (end for end in ends if end.other_mesh and end.mesh is not Mesh.DISABLED)
        return NamedCount.of({str(end.pod.ref): str(end.other_mesh) for end in left_out if end.pod})

    def _pods_in_both_meshes(self, enrolled: list[PodProxy]) -> NamedCount:
        pods = (self._context.cluster.endpoint(pod_proxy.capture.addresses[0]).pod for pod_proxy in enrolled)
        return NamedCount.of({str(pod.ref): OtherMesh.ISTIO_AMBIENT for pod in pods if pod and pod.istio_redirected})

    def _enrolled(self) -> list[PodProxy]:
        """The proxies of the pods whose capture is in force and proven."""
        return [
            pod_proxy
            for pod_proxy in self._proxy.workloads.values()
            if pod_proxy.capture.in_force
            and not (pod_proxy.draining or pod_proxy.capture.unproven or pod_proxy.pod.ref in self._proxy.failures)
        ]

    def _certificates(self, enrolled: list[PodProxy]) -> tuple[list[x509.Certificate], dict[str, str]]:
        """The leaf certificates in use, and what is wrong with each identity that has none or an overdue one."""
        leaves, at_risk, now = [], {}, datetime.now(UTC)
        ends = (self._context.cluster.endpoint(pod_proxy.capture.addresses[0]) for pod_proxy in enrolled)
        for identity in {end.identity for end in ends if end.identity}:
            try:
                leaf = self._keyring.credentials(identity).leaf
            except CertificateError:
                at_risk[str(identity)] = "it has no valid certificate"
                continue
            leaves.append(leaf)
            issued, expiry = leaf.not_valid_before_utc + CLOCK_ALLOWANCE, leaf.not_valid_after_utc
            if now > issued + (expiry - issued) * _OVERDUE:
                at_risk[str(identity)] = f"its certificate was not renewed, and expires at {expiry:%FT%TZ}"
        return leaves, at_risk

    def _check_pod_networks(self) -> HealthIssue | None:
        cluster = self._context.cluster
        node = cluster.get(Node, "", self._settings.node)
        if node is None or node.pod_networks or self._settings.pod_networks or cluster.has_pod_pools():
            return None
        return HealthIssue(
            "no pod network is known, so a new pod is treated as an outside address until the API server reports it",
            "set podNetworks in the chart to the ranges from which the CNI gives pods their addresses",
        )

    def _check_half_closed(self) -> HealthIssue | None:
        reason = next(iter(self._context.half_closed_errors.values()), None)
        if reason is None:
            return None
        return HealthIssue(
            f"conntrack cannot be made to keep half-closed connections, so idle ones may break: {reason}",
            "use a kernel that has NF_CONNTRACK_TIMEOUT",
        )

    def _check_table_log(self) -> HealthIssue | None:
        reason = next(iter(self._context.unbound_log_groups.values()), None)
        if reason is None:
            return None
        return HealthIssue(
            f"flows that no proxy carries are missing from the log or the flow record: {reason}",
            "if another program is using that NFLOG group, give it a different one",
        )

    def _check_learnt_names(self) -> HealthIssue | None:
        learner = self._reconciler.learner
        if impaired := learner.impairments():
            pod = min(impaired)
            return HealthIssue(
                f"{some_of(sorted(map(str, impaired)))} may be denied names that they have looked up: {impaired[pod]}"
            )
        if learner.journal_error:
            return HealthIssue(
                f"the next agent will not know the names that pods have looked up: {learner.journal_error}",
                "make room in the agent's run folder",
            )
        return None

    def _check_federation(self) -> HealthIssue | None:
        logged, self._refusals = self._refusals, self._context.cluster.federation.refusals
        for ref, reason in self._refusals.items() - logged.items():
            log.error("trust domain refused", name=ref.name, reason=reason)
        if not self._refusals:
            return None
        problem = "; ".join(f"TrustDomain {ref} is refused: {reason}" for ref, reason in self._refusals.items())
        return HealthIssue(problem, "correct or delete it; until then, its roots are not trusted")


def _impairments(tables: dict[str, PodTable]) -> NamedCount:
    return NamedCount.of({name: found for name, table in tables.items() if (found := "; ".join(table.impairments()))})


def _network_capabilities(tables: dict[str, PodTable]) -> NamedCount:
    pods = (table.sandbox.pod for table in tables.values() if table.sandbox.pod)
    return NamedCount.of({str(pod.ref): ", ".join(pod.capabilities) for pod in pods if pod.capabilities})


def _mixed_frontends(tables: dict[str, PodTable]) -> NamedCount:
    mixed = {name: table.compiler.mixed for name, table in tables.items() if table.compiler}
    spelt = {name: sorted(f"{at} {port}/{protocol}" for at, protocol, port in found) for name, found in mixed.items()}
    return NamedCount.of({name: ", ".join(frontends) for name, frontends in spelt.items() if frontends})
