"""Deciding one pod's connections in one direction, and deciding them again for as long as they are open.

A new connection gets its decision from `authorize`. If it is allowed into a tunnel or an HBONE link, it also gets a
guard from `new_guard`.

When a policy turns to deny on such a connection:

1. The agent applies the change to its `Cluster`, and calls `NodeProxy.review` with no await in between. That calls
   `PodProxy.review` for each captured pod, which calls `Authorizer.review` for each direction.
2. `review` empties the cache of decisions, and decides each guarded flow again.
3. For a flow that is now denied, it logs the connection with the outcome `cut`, and revokes its guard.
4. The guard aborts the tunnel or the stream (see guards.py), and both applications get a TCP reset. That is so even if
   the connection is idle, and even for a denial that would leave a new connection's SYN unanswered.

The agents at both ends do this for their own direction, so the first one to see a denial cuts the connection. A guard
is also revoked if either pod has gone, or if the peer's root is no longer trusted.

A policy in mode Audit revokes nothing. unproxied/audit.py logs the open connections that it would deny, tunnels too.
"""

from collections.abc import Callable

import trio
from cryptography import x509
from msgspec.structs import replace

from identity.spiffe import SpiffeID
from kernel.inet import Address, host_and_port
from policy.ambient import may_speak_hbone
from policy.decide import is_refused
from policy.events import Change
from policy.federated_egress import decide_before_handshake
from policy.flow import Direction, Endpoint, Flow
from policy.objects import Pod
from policy.ports import Protocol
from proxy import limits
from proxy.capture.hold import HeldSyn
from proxy.capture.marks import Mark
from proxy.connection_log import LoggedDecision, Usage, log_cut, service_at
from proxy.guards import ConnectionGuard, GuardIndex
from proxy.node_context import NodeContext
from proxy.relay.frames import ConnectResult


class Authorizer:
    """Makes, caches and logs the decisions of one pod in one direction, and holds the guards of its connections."""

    def __init__(self, view: NodeContext, pod: Pod, direction: Direction) -> None:
        self._context = view
        self._pod = pod
        self._direction = direction
        self.guards = GuardIndex(direction)
        self._decisions: dict[tuple[Address, Address, int, bool, SpiffeID | None], LoggedDecision | None] = {}
        self._services: dict[str, str | None] = {}  # by the address and port that were dialled
        self._silenced_until: dict[object, float] = {}

    def authorize(
        self,
        source: Address,
        destination: Address,
        port: int,
        *,
        tunnelled: bool = False,
        proved: SpiffeID | None = None,
    ) -> LoggedDecision | None:
        """Decide a TCP connection. The result is cached until the next change in the cluster.

        `tunnelled` says that the connection is under mutual TLS already, even if a new one would not be. `proved` is
        the identity in an HBONE peer's certificate. Before a federated server has shown one, the decision is the best
        that any server at its address could get. If the peer's proxy is ztunnel, the peer's direction is decided too.

        Returns None if this pod no longer owns its address, or if `proved` can no longer be at the peer's address. The
        connection must not go ahead then.
        """
        key = source, destination, port, tunnelled, proved
        try:
            return self._decisions[key]
        except KeyError:
            if len(self._decisions) >= limits.MAX_CACHED_DECISIONS:
                self._decisions.clear()
            decision = self._decisions[key] = self._decide(*key)
            return decision

    def new_guard(self, flow: Flow, source_port: int, *, needs_allow: bool) -> ConnectionGuard:
        """Start guarding a flow. There must be no await since `authorize`, or a change in between would be missed."""
        return ConnectionGuard(self.guards, flow, source_port, needs_allow)

    def review(self, change: Change) -> None:
        """Decide again each guarded flow that a change in the cluster may affect, and cut those that must not go on."""
        self._decisions.clear()
        self._services.clear()
        if self.guards.is_empty():
            return
        affects_all = change.policies or not change.addresses.isdisjoint(self._pod.addresses)
        for guard in self.guards.active(None if affects_all else change.addresses):
            if self._recheck(guard):
                guard.note_review()
            else:
                guard.revoke()

    def revoke_untrusted(self, trusts: Callable[[x509.Certificate], bool]) -> None:
        """Cut the tunnels whose peer was vouched for by a root that `trusts` rejects."""
        for guard in self.guards.active():
            if guard.peer_root and not trusts(guard.peer_root):
                log_cut(guard.flow, guard.source_port, self._direction, "the peer's root is no longer trusted")
                guard.revoke()

    def release_or_deny(self, syn: HeldSyn, ruling: LoggedDecision) -> None:
        """Answer a held SYN that the proxy will not carry: let it pass, refuse it, or drop it for a silent denial."""
        if ruling.answer.allowed:
            ruling.log(syn.ends.source_port, "direct")
            syn.release(Mark.DIRECT)
        elif self.deny(ruling, syn.ends.source_port, self.service_of(syn, ruling)) is ConnectResult.REFUSED:
            syn.release(Mark.REFUSE)  # the pod's rules answer this mark with a reset
        # Otherwise the denial is silent, and the SYN is never released.

    def deny(self, denial: LoggedDecision, source_port: int, service: str | None = None) -> ConnectResult:
        """Log a denial, and return how the client is to be answered: REFUSED or SILENT."""
        refused = is_refused(denial.answer, denial.flow, self._direction)
        outcome = ConnectResult.REFUSED if refused else ConnectResult.SILENT
        self.log(denial, source_port, outcome, service)
        return outcome

    def log(
        self,
        ruling: LoggedDecision,
        source_port: int,
        outcome: ConnectResult,
        service: str | None = None,
        **more: object,
    ) -> None:
        """Log and count a connection's outcome. A SYN that goes unanswered is logged once, however often it is sent."""
        if service:
            more["service"] = service
        if outcome is not ConnectResult.SILENT or self.is_first_silence(ruling.flow, source_port):
            ruling.log(source_port, outcome.name.lower(), **more)

    def log_syn(self, ruling: LoggedDecision, syn: HeldSyn, outcome: ConnectResult, **more: object) -> Usage:
        """Like `log`, for a client's held SYN. If that has connected, the result is for the line at its end."""
        usage = Usage(syn.ends.source_port, self.service_of(syn, ruling))
        self.log(ruling, usage.source_port, outcome, usage.service, **more)
        return usage

    def service_of(self, syn: HeldSyn, ruling: LoggedDecision) -> str | None:
        """The Service that a client has dialled, if any, as the log names it."""
        ends = syn.cluster_ends
        is_direct = ends.destination == ruling.flow.destination.address
        return None if is_direct else self.service_at(host_and_port(ends.destination, ends.destination_port))

    def service_at(self, dialled: str | None) -> str | None:
        if dialled is None:
            return None
        if dialled not in self._services:
            if len(self._services) >= limits.MAX_CACHED_DECISIONS:
                self._services.clear()
            self._services[dialled] = service_at(self._context.cluster, dialled)
        return self._services[dialled]

    def is_first_silence(self, flow: Flow, source_port: int) -> bool:
        """Note that a SYN goes unanswered. Returns False if it is a retransmission of one that was noted before."""
        key = flow.peer(self._direction).address, source_port, flow.port
        now = trio.current_time()
        if self._silenced_until.get(key, now) > now:
            return False
        self._silenced_until[key] = now + limits.SYN_LIFETIME
        if len(self._silenced_until) > limits.MAX_REMEMBERED_DENIALS:
            del self._silenced_until[next(iter(self._silenced_until))]
        return True

    def _decide(
        self, source: Address, destination: Address, port: int, tunnelled: bool, proved: SpiffeID | None
    ) -> LoggedDecision | None:
        cluster = self._context.cluster
        flow = Flow.new(cluster.endpoint(source), cluster.endpoint(destination), Protocol.TCP, port)
        flow = replace(flow, mtls=flow.mtls or tunnelled)
        subject = flow.subject(self._direction).pod
        if subject is None or subject.instance != self._pod.instance:
            return None
        if proved:
            if not self._may_be_at(proved, flow.peer(self._direction)):
                return None
            flow = flow.proved(self._direction, proved)
        own = self._decide_one(flow, self._direction)
        if flow.via_ztunnel and own.answer.allowed:
            far_end = self._decide_one(flow, self._direction.opposite)
            if not far_end.answer.allowed:
                return far_end
            own.far_end = far_end
        return own

    def _decide_one(self, flow: Flow, direction: Direction) -> LoggedDecision:
        # This is plain `decide`, unless the peer is a federated server whose identity is not known yet.
        answer = decide_before_handshake(self._context.cluster, flow, direction, observe=self._context.observing)
        return LoggedDecision(self._context, flow, direction, answer)

    def _may_be_at(self, identity: SpiffeID, peer: Endpoint) -> bool:
        cluster = self._context.cluster
        if peer.pod:
            return identity == peer.identity and may_speak_hbone(cluster, peer)
        return cluster.federation.bundle_of(identity.trust_domain, peer.address) is not None

    def _recheck(self, guard: ConnectionGuard) -> bool:
        """Decide a guarded flow again, and return whether it may go on. If an open connection may not, log the cut."""
        flow = guard.flow
        peer = flow.peer(self._direction)
        proved = peer.identity if peer.federated or flow.via_ztunnel else None
        # With `tunnelled`, an open connection keeps its certificates' proof even if a pod has been un-enrolled since.
        decision = self.authorize(
            flow.source.address, flow.destination.address, flow.port, tunnelled=True, proved=proved
        )

        # Both addresses must still belong to the same pods, or the peer's to the same trust domain.
        if decision is None or not decision.flow.peer(self._direction).is_same_peer(peer):
            guard.note_cut(lambda port: log_cut(flow, port, self._direction, "an end's pod is gone"), pod_gone=True)
            return False
        if not guard.needs_allow:
            return True

        if not decision.answer.allowed:
            guard.note_cut(lambda port: decision.log(port, "cut"), pod_gone=False)
            return False

        # Un-enrolling a pod cuts nothing. But a sender that is still dialling starts again, and then needs no tunnel.
        return not guard.dialling or (decision.flow.source.enrolled and decision.flow.destination.enrolled)
