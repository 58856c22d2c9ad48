"""The agent's books for one link: how many connections it has, and the decision that each of its ports rests on.

All of a link's connections to one port have the same flow, so they share one decision and one `LinkGuard`. The agent
keeps nothing for a single connection. The relay reports each outcome and each end, and the agent logs it under that
decision.

When the agent allows a connection it usually leaves a *grant*, with which the relay opens the next ones by itself. A
grant is for one port of one link, and so for two pods, by UID, whose certificates have been verified. It ends:

- at any change in the cluster that may affect its flow. The next connection comes to the agent, which decides afresh;
- when the link drains, as it does once a certificate has expired or its root is no longer trusted;
- when the pod nears a quota;
- in the relay, when the agent has gone or has sent no heartbeat for 30 s.
"""

import time
from collections import deque
from collections.abc import Callable
from functools import partial

from cryptography import x509
from msgspec import Struct

from identity.tls import HandshakeFailure
from policy.flow import Direction, Flow
from proxy.authorizer import Authorizer
from proxy.capture.hold import HeldSyn
from proxy.connection_log import LoggedDecision, Usage, log_cut, log_tunnel_failure
from proxy.fairness import PodBudget
from proxy.guards import ConnectionGuard
from proxy.handover_state import PodName
from proxy.links import messages
from proxy.links.worker import RelayWorker
from proxy.meter import Meter, pair_labels
from proxy.relay.frames import ConnectResult

# An HBONE link drains once it has been used for this many ports, which bounds what a scan leaves in the agent.
_MAX_PORTS = 256


class LinkNote(Struct):
    """What the next agent needs to decide a link again. A field may be added with a default, and none may change."""

    server: bool  # whether this is the end that was dialled
    pod: PodName
    peer: PodName | str  # an HBONE peer is named by its SPIFFE ID
    port: int  # of the link's own socket, as is the next. The source port is zero at the end that dialled
    source_port: int
    peer_root: bytes  # in DER
    peer_serial: str
    own_serial: str
    hbone_pod: PodName | None = None  # an HBONE peer's pod, if it is in this cluster


class LinkOwner(Struct):
    """What a link needs of its pod."""

    authorizer: Authorizer
    budget: PodBudget
    meter: Meter
    on_request: Callable[["Link", messages.Asked], None]
    on_report: Callable[["Link", messages.Report], None]


def usage_of(ending: messages.Ending, source_port: int, service: str | None) -> Usage:
    return Usage(source_port, service, ending.sent, ending.received, seconds=ending.microseconds / 1e6)


class LinkGuard(ConnectionGuard):
    """Guards a link's connections to one port, and its grant for that port."""

    __slots__ = ("_link", "granted")

    def __init__(self, link: "Link", authorizer: Authorizer, flow: Flow) -> None:
        super().__init__(authorizer.guards, flow, 0, needs_allow=True)
        self._link = link
        self.granted = False

    @property
    def is_carrying(self) -> bool:
        """The agent does not know which of a link's ports its connections are on, so any of them counts."""
        return self._link.connections > 0

    def note_review(self) -> None:
        self._link.withdraw(self)

    def note_cut(self, log_line: Callable[[int], None], *, pod_gone: bool) -> None:
        self._link.cut(self.flow.port, log_line, spare_complete=pod_gone)


class Link:
    """One end of a link that the relay carries, from its adoption until the relay reports that it has ended."""

    def __init__(
        self,
        worker: RelayWorker,
        number: int,
        owner: LinkOwner,
        flow: Flow,
        note: LinkNote,
        peer_root: x509.Certificate,
        expiry: float,
    ) -> None:
        """`flow` is that of the link's own socket, with the identity that the peer has proved."""
        self._worker = worker
        self._number = number
        self._owner = owner
        self._expiry = expiry
        self.flow = flow
        self.note = note
        self.peer_root = peer_root
        self.direction = Direction.INGRESS if note.server else Direction.EGRESS
        self.peer = flow.peer(self.direction)
        self.is_hbone = isinstance(note.peer, str)
        self.status = messages.LinkStatus()
        self.draining = self._is_reset = False
        self.connections = 0  # including those that are being set up
        self._counter = owner.meter.pairs[pair_labels(flow, self.direction)]
        self._guards: dict[int, LinkGuard] = {}
        self._decisions: dict[int, LoggedDecision] = {}  # by port: the last that allowed a connection
        self._cut_loggers: deque[Callable[[int], None]] = deque()  # one for each `Cut` that has yet to be answered
        worker.links[number] = self._handle
        self._charge(1, 2)

    @property
    def budget(self) -> PodBudget:
        return self._owner.budget

    @property
    def expired(self) -> bool:
        """Whether either end's certificate has expired."""
        return self._expiry <= time.time()

    @property
    def has_room(self) -> bool:
        return not self.draining and self.connections < self.status.capacity

    def is_granted(self, port: int) -> bool:
        """Whether it has been given a grant for this port, though that may have lapsed."""
        return self.has_room and port in self._guards and self._guards[port].granted

    def authorize(self, port: int) -> LoggedDecision | None:
        """Decide a connection on this link. None if either address is no longer that of its certificate's owner."""
        source, destination = self.flow.source.address, self.flow.destination.address
        proved = self.peer.identity if self.is_hbone else None
        decision = self._owner.authorizer.authorize(source, destination, port, tunnelled=True, proved=proved)
        return decision if decision and decision.flow.peer(self.direction).is_same_peer(self.peer) else None

    def open(self, syn: HeldSyn, decision: LoggedDecision) -> None:
        """Leave a held SYN to the relay, which asks the peer for its connection. No await may follow the decision."""
        grant, held = self._allow(decision), round(1e6 * syn.seconds_held)
        self._worker.send(messages.Open(self._number, decision.flow.port, syn.syn.packet, held, grant))
        syn.left_to_relay = True

    def admit(self, stream: int, decision: LoggedDecision) -> None:
        """Have the relay dial the application for a request. No await may follow the decision."""
        self._worker.send(messages.Admit(self._number, stream, decision.flow.port, self._allow(decision)))

    def refuse(self, stream: int, status: int, *, silent: bool = False) -> None:
        self._worker.send(messages.Refuse(self._number, stream, status, silent))

    def turn_away(self, stream: int) -> None:
        """Have the client make its request again, on a new link."""
        self._worker.send(messages.TurnAway(self._number, stream))
        self.drain()

    def decide_again(self, listed: messages.Listed) -> None:
        """Guard the connections that an earlier agent has left, and cut those that are denied by now."""
        self._count(listed.connections)
        for port in listed.ports:
            decision = self.authorize(port)
            if decision is None:
                self.reset("an end's pod is gone", spare_complete=True)
            elif decision.answer.allowed:
                self._guard(decision)
            else:
                self.cut(port, partial(decision.log, outcome="cut"), spare_complete=False)

    def withdraw(self, guard: LinkGuard) -> None:
        if guard.granted:
            guard.granted = False
            self._worker.send_confirmed(messages.Withdraw(self._number, guard.flow.port))

    def cut(self, port: int, log_line: Callable[[int], None], *, spare_complete: bool) -> None:
        """Reset the connections to a port. `log_line` is called later, with the client's port of each."""
        if port in self._guards:
            self._guards.pop(port).release()
        self._cut_loggers.append(log_line)
        self._worker.send_confirmed(messages.Cut(self._number, port, spare_complete))

    def drain(self) -> None:
        """Have new connections go elsewhere. The link closes once its open ones have ended."""
        if not self.draining:
            self.draining = True
            self._worker.send_confirmed(messages.Drain(self._number))

    def reset(self, reason: str | None = None, *, spare_complete: bool = False) -> None:
        """Reset the link and its connections. If it has any, `reason` is logged."""
        if reason and self.connections and not self._is_reset:
            log_cut(self.flow, self.note.source_port, self.direction, reason)
        self.draining = self._is_reset = True
        self._release_guards()
        self._worker.send_confirmed(messages.Reset(self._number, spare_complete))

    def _allow(self, decision: LoggedDecision) -> int:
        """Count and guard one more connection. Returns the grant that goes with it, which may be zero."""
        guard = self._guard(decision)
        self._count(1)
        allowance = self.budget.allowance()
        guard.granted = allowance > 0
        return self.connections + allowance if guard.granted else 0

    def _guard(self, decision: LoggedDecision) -> LinkGuard:
        port = decision.flow.port
        self._decisions[port] = decision
        if port not in self._guards:
            self._guards[port] = LinkGuard(self, self._owner.authorizer, decision.flow)
        return self._guards[port]

    def _handle(self, event: messages.LinkEvent) -> None:
        match event:
            case messages.Report():
                self._take_report(event)
            case messages.Asked():
                self._owner.on_request(self, event)
            case messages.WasCut():
                log_line = self._cut_loggers.popleft()
                for source_port in event.source_ports:
                    log_line(source_port)

    def _take_report(self, report: messages.Report) -> None:
        tally, earlier, self.status = report.tally, self.status, report.status
        self._count(tally.opened - tally.closed)
        self._counter.sent += tally.sent
        self._counter.received += tally.received
        for outcome in tally.outcomes:
            self._log(outcome)
        for ending in tally.endings:
            self._log_end(ending)
        failure = self.status.failure
        if failure and not earlier.failure and failure.cause == HandshakeFailure.PROTOCOL:
            log_tunnel_failure(self.flow, self.note.source_port, self.direction, failure.reason)

        if self.status.ended:
            self._count(-self.connections)
            self._charge(-1, -2)
            self._release_guards()
            del self._worker.links[self._number]
        elif len(self._decisions) > _MAX_PORTS:
            self.drain()
        elif tally.opened and not self.budget.allowance():
            for guard in self._guards.values():
                self.withdraw(guard)
        self._owner.on_report(self, report)

    def _log(self, outcome: messages.Outcome) -> None:
        decision = self._decisions.get(outcome.port) or self.authorize(outcome.port)
        if decision is None:
            return  # an earlier agent's connection, whose pod has gone
        source_port, more = outcome.source_port or self.note.source_port, {"peer_serial": self.note.peer_serial}
        if self.direction is Direction.EGRESS:
            self._owner.meter.held_syns[Direction.EGRESS].add(outcome.microseconds_held / 1e6)
            if outcome.result is not ConnectResult.CONNECTED:
                more = {"status": str(outcome.status)} if self.is_hbone else {}
        elif outcome.result is ConnectResult.UNREACHABLE:
            log_tunnel_failure(decision.flow, source_port, self.direction, "the application cannot be dialled")
        authorizer = self._owner.authorizer
        authorizer.log(decision, source_port, outcome.result, authorizer.service_at(outcome.dialled), **more)

    def _log_end(self, ending: messages.Ending) -> None:
        if decision := self._decisions.get(ending.port) or self.authorize(ending.port):
            source_port = ending.source_port or self.note.source_port
            decision.log_end(usage_of(ending, source_port, self._owner.authorizer.service_at(ending.dialled)))

    def _count(self, connections: int) -> None:
        """A link counts as one connection even while it has none, since it takes its first without asking for room."""
        before, self.connections = self.connections, self.connections + connections
        change = max(self.connections, 1) - max(before, 1)
        self._charge(change, change)

    def _charge(self, connections: int, descriptors: int) -> None:
        """The relay has the same limit on descriptors as the agent, so its own are counted with the agent's."""
        self.budget.count(connections, self.peer.address)
        self.budget.commons.budget.promised += descriptors

    def _release_guards(self) -> None:
        while self._guards:
            self._guards.popitem()[1].release()
