"""Logging the flows that are already open when a pod's enrolment or policies change.

A connection is otherwise logged only when it opens. So `audit` mode would not report a long-lived one, such as those of
a database pool, before `enforce` cut it. Nor would anyone learn that a connection stays in plaintext after enrolment.

The flows come from conntrack, so tunnels are among them, busy or idle. A tunnel's line says `by: table`, and has the
tunnel's source port and not the application's.
"""

from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from contextlib import closing

from msgspec import Struct
from msgspec.structs import replace

from kernel.conntrack import Conntrack, ConntrackEntry, TcpState
from kernel.inet import Address
from kernel.netns import NetworkNamespace
from kernel.routing import local_addresses
from policy.ambient import is_link
from policy.cluster import policies_of
from policy.decide import decide, is_audited
from policy.federation import HBONE_PORT
from policy.flow import Direction, Flow
from policy.nftables.syntax import PROTOCOLS_BY_NUMBER
from policy.objects import Mesh
from policy.ports import Protocol
from proxy.capture.dial import is_tunnel_port
from proxy.capture.marks import Mark
from proxy.connection_log import LoggedDecision
from proxy.node_context import NodeContext
from proxy.sandbox import Sandbox
from proxy.unproxied.policy_tracker import PolicyTracker
from proxy.unproxied.sockets import namespaces_by_address, socket_marks


class AuditScope(Struct):
    """The local pods whose open flows must be logged, by address. It is false if there are none."""

    subjects: set[Address] = set()
    enrolled: set[Address] = set()  # those of them that have just been enrolled

    def __bool__(self) -> bool:
        return bool(self.subjects)

    def add(self, other: "AuditScope") -> None:
        self.subjects |= other.subjects
        self.enrolled |= other.enrolled


class OpenFlowAuditor:
    """Logs open flows from the node's conntrack table, with the outcome "open". It never cuts one."""

    def __init__(self, view: NodeContext) -> None:
        self._context = view
        self._policies = PolicyTracker(view)

    def take_scope(self) -> AuditScope:
        """The audited pods whose policies have changed since the last call, and the newly enrolled pods.

        A pod that the last call did not see is skipped.
        """
        scope = AuditScope()
        for address, (before, after) in self._policies.refresh().items():
            if before is None or address in self._context.with_pod_tables:  # pod_tables/cut.py logs those
                continue
            if before.mesh is Mesh.DISABLED and after.mesh is not Mesh.DISABLED:
                scope.enrolled.add(address)
            if address in scope.enrolled or is_audited(after.mesh, policies_of(after.tiers)):
                scope.subjects.add(address)
        return scope

    def audit(self, sandboxes: Collection[Sandbox] = ()) -> None:
        """Take the scope and log all of it, in one call. The agent itself uses `audit_among`."""
        if scope := self.take_scope():
            with closing(Conntrack()) as conntrack:
                self.audit_among(scope, sandboxes, local_addresses(), conntrack.entries(scope.subjects))

    def audit_among(
        self,
        scope: AuditScope,
        sandboxes: Collection[Sandbox],
        node_addresses: Container[Address],
        entries: Iterable[ConntrackEntry],
    ) -> None:
        """Log the findings among these flows, and the plaintext of newly enrolled pods.

        It blocks, and the cluster must not change until it returns.
        """
        namespaces = namespaces_by_address(sandboxes)
        decided: dict[object, list[LoggedDecision]] = {}
        for entry in entries:
            if entry.tcp_state in (None, TcpState.ESTABLISHED) and entry.original.source not in node_addresses:
                # Each look-up is a flow of its own, so most UDP flows are alike. For TCP, the socket's owner matters.
                key = entry.without_client_port() if entry.tcp_state is None else entry.key
                if key not in decided:
                    decided[key] = list(self._worth_logging(entry, scope, namespaces))
                for decision in decided[key]:
                    decision.log(entry.original.source_port, "open")

    def _worth_logging(
        self, entry: ConntrackEntry, scope: AuditScope, namespaces: Mapping[Address, NetworkNamespace]
    ) -> Iterator[LoggedDecision]:
        """Decide a flow as if it were new, since that is what a rule must allow, but show it as it is on the wire."""
        cluster, port = self._context.cluster, entry.reply.source_port
        source, destination = map(cluster.endpoint, (entry.original.source, entry.reply.source))
        flow = Flow.new(source, destination, PROTOCOLS_BY_NUMBER.get(entry.protocol), port)
        if destination.federated or (source.federated and port == HBONE_PORT) or is_link(cluster, flow):
            return  # only the proxy knows an HBONE peer's identity, and the true port
        flow = cluster.with_learnt_names(flow, is_open=True)
        for direction in Direction:
            subject = flow.subject(direction)
            if subject.address not in scope.subjects or not self._context.is_local(subject):  # its pod may have gone
                continue
            answer = decide(cluster, flow, direction)
            if not answer.allowed:
                continue  # it is cut, and logged for that
            has_finding = LoggedDecision(self._context, flow, direction, answer, by="table").has_audit_finding
            if has_finding or (subject.address in scope.enrolled and flow.mtls):
                seen = _as_on_the_wire(flow, entry, namespaces)
                if has_finding or seen.predates_enrolment:
                    yield LoggedDecision(self._context, flow, direction, answer, by="table", seen=seen)


def _as_on_the_wire(flow: Flow, entry: ConntrackEntry, namespaces: Mapping[Address, NetworkNamespace]) -> Flow:
    """The flow with its true `mtls`. A connection stays as it began when its pods are enrolled or un-enrolled."""
    if flow.protocol is not Protocol.TCP or not (flow.source.pod and flow.destination.pod):
        return flow
    # Tunnels come from odd ports, but an application can too. So the port counts only if no socket is found.
    marks = socket_marks(entry, namespaces)
    is_tunnel = Mark.PROXY in marks if marks else flow.mtls and is_tunnel_port(entry.original.source_port)
    return replace(flow, mtls=True) if is_tunnel else flow.in_plaintext()
