"""Logging and counting each connection, denial and cut. The counts stay exact even when the log is rate-limited."""

import time

import structlog
from msgspec import Struct, field

from kernel.inet import address_from
from policy.cluster import Cluster
from policy.decide import Answer, decide, is_silent
from policy.federated_egress import decide_before_handshake
from policy.flow import Direction, Flow
from policy.frontend_decision import Dialled
from policy.ports import Protocol
from proxy.flow_counter import OPENED_OUTCOMES, FlowCounter, destination_denial
from proxy.meter import TrafficCounter, pair_labels, verdict_labels
from proxy.node_context import NodeContext
from proxy.unproxied.routes import route_via

log = structlog.get_logger()


class Usage(Struct, gc=False):
    """What is kept of one connection that the proxy carries, for the line that the log gets at its end."""

    source_port: int
    service: str | None = None  # that the client dialled
    sent: int = 0  # the application's bytes, from this node's pod
    received: int = 0
    since: float = field(default_factory=time.monotonic)
    seconds: float | None = None  # how long it lasted, if the relay has measured that


class LoggedDecision:
    """One direction's answer for a flow, ready to be logged and counted.

    It serves every connection of that flow, so its log line, its counters and its audit finding are worked out once.
    """

    __slots__ = (
        *("_counters", "_described", "_direction", "_line", "_seen", "_source", "_unenforced_denial"),
        *("answer", "far_end", "flow", "pair"),
        *("_audit", "_context", "_flow_counters", "maybe_translated"),
    )

    def __init__(
        self,
        view: NodeContext,
        flow: Flow,
        direction: Direction,
        answer: Answer,
        by: str = "proxy",
        seen: Flow | None = None,
    ) -> None:
        """`by` names what enforces the answer: the proxy or the node table.

        `seen` is the flow as it is on the wire, if that differs from the flow that was decided. The log shows `seen`.
        """
        self.flow = flow
        self._seen = seen or flow
        self.answer = answer
        self.far_end: LoggedDecision | None = None  # the other direction's, if no other agent logs that
        self._direction = direction
        self._source = flow.source.fields()
        self._described = _describe(self._seen, 0, direction)
        self._line = {**self._described, **answer.fields(), "by": by}
        meter = view.meter
        self._context = view
        self._flow_counters: dict[tuple[str, object], FlowCounter] = {}  # for the flow record, by outcome and Service
        self.maybe_translated = False  # the client may have dialled another address, though no Service is known

        # The node table reports only some of what it allows, so its connections go to a counter that nobody reads.
        self.pair = meter.pairs[pair_labels(flow, direction)] if answer.allowed and by == "proxy" else TrafficCounter()
        self._counters: list[TrafficCounter] = []  # of denials and audit findings, which each log line adds to
        if not answer.allowed:
            self._counters.append(meter.denials[verdict_labels(flow, direction, answer)])

        # Would the answer differ if everything in audit mode were enforced?
        audited = decide_before_handshake(view.cluster, flow, direction, audit=True, observe=view.observing)
        self._audit = None if audited.allowed == answer.allowed else audited
        if self._audit:
            finding = f"would be {'allowed' if audited.allowed else 'denied'}"
            self._line["audit"] = {"finding": finding, **audited.fields()}
            self._counters.append(meter.findings[verdict_labels(flow, direction, audited)])

        # Would it be denied if the node table enforced Kubernetes' own policies, where it only observes them?
        self._unenforced_denial: Answer | None = None
        if view.observing and answer.allowed:
            enforced = decide_before_handshake(view.cluster, flow, direction)
            if not enforced.allowed:
                self._unenforced_denial = enforced
                self._counters.append(meter.findings[verdict_labels(flow, direction, enforced)])

    @property
    def has_audit_finding(self) -> bool:
        return "audit" in self._line

    def record(self, outcome: str, service: object = None) -> None:
        """Count one connection for the flow record alone."""
        queue = self._context.counted
        if queue is None:
            return
        counter = self._flow_counters.get((outcome, service))
        if counter is None:
            counter = self._flow_counters[outcome, service] = self._new_flow_counter(outcome, str(service or ""))
        counter.count += 1
        if counter.count == 1:
            queue.append(counter)

    def is_dropped_at_destination(self) -> bool:
        """Whether the server's side denies this flow in silence."""
        denial = destination_denial(self._context.cluster, self.flow, observing=self._context.observing)
        return denial is not None and is_silent(denial, self.flow, Direction.INGRESS)

    def _new_flow_counter(self, outcome: str, service: str) -> FlowCounter:
        context, direction, answer, audit = self._context, self._direction, self.answer, self._audit
        # A node reports only on its own pods. So a denial that it gave for an ambient peer is told from this side.
        if not answer.allowed and self.flow.via_ztunnel and not context.is_local(self.flow.subject(direction)):
            direction, audit = direction.opposite, None
            answer = decide(context.cluster, self.flow, direction, observe=context.observing)
        may_be_denied = direction is Direction.EGRESS and answer.allowed and outcome not in ("connected", "open")
        denial = destination_denial(context.cluster, self.flow, observing=context.observing) if may_be_denied else None
        return FlowCounter(
            flow=self._seen,
            direction=direction,
            answer=answer,
            outcome=outcome,
            audit=audit or self._unenforced_denial,
            service=service,
            maybe_translated=self.maybe_translated or outcome in ("open", "cut"),
            denied_by_destination=denial is not None,
            sampled=self._line["by"] == "table" and outcome != "cut",
        )

    def log(self, source_port: int, outcome: str, **more: object) -> None:
        """Log and count what became of one connection. `more` has further fields for its line."""
        if outcome in OPENED_OUTCOMES:
            self.pair.count += 1
        for counter in self._counters:
            counter.count += 1
        self.record(outcome, more.get("service"))
        if self._unenforced_denial:
            log_observation(self._seen, source_port, self._direction, self._unenforced_denial)
        log.info(
            "connection", **self._line | {"source": {**self._source, "port": source_port}}, outcome=outcome, **more
        )
        if self.far_end:
            self.far_end.log(source_port, outcome)

    def log_end(self, usage: Usage) -> None:
        """Like the function `log_end`, and faster."""
        _log_end(self._described | {"source": {**self._source, "port": usage.source_port}}, usage)


def service_at(cluster: Cluster, dialled: str) -> str | None:
    """The Service that a TCP client reaches at this ADDRESS:PORT, as NAMESPACE/svc/NAME:PORT."""
    host, _, port = dialled.rpartition(":")
    return route_via(cluster, Dialled(address_from(host.strip("[]")), Protocol.TCP, int(port))).service or None


def log_end(flow: Flow, direction: Direction, usage: Usage) -> None:
    """Log the end of a connection that the proxy has carried, whatever has ended it."""
    _log_end(_describe(flow, usage.source_port, direction), usage)


def _log_end(line: dict[str, object], usage: Usage) -> None:
    if usage.service:
        line["service"] = usage.service
    seconds = round(time.monotonic() - usage.since, 6) if usage.seconds is None else usage.seconds
    log.info("connection ended", **line, sent_bytes=usage.sent, received_bytes=usage.received, seconds=seconds)


def log_observation(flow: Flow, source_port: int, direction: Direction, denial: Answer) -> None:
    """Log a denial that was not enforced, because the node table only observes."""
    log.info("would be denied", **_describe(flow, source_port, direction), **denial.fields())


def log_cut(flow: Flow, source_port: int, direction: Direction, reason: str) -> None:
    """Log a cut that no policy caused. One that a policy caused is a `connection` line with the outcome `cut`."""
    log.info("connection cut", **_describe(flow, source_port, direction), reason=reason)


def log_tunnel_failure(flow: Flow, source_port: int, direction: Direction, reason: object) -> None:
    log.warning("tunnel failed", **_describe(flow, source_port, direction), reason=str(reason))


def _describe(flow: Flow, source_port: int, direction: Direction) -> dict[str, object]:
    described: dict[str, object] = {
        "direction": direction.value,
        "protocol": flow.protocol,
        "source": {**flow.source.fields(), "port": source_port},
        "destination": {**flow.destination.fields(), "port": flow.port},
        "mtls": flow.mtls,
    }
    if flow.predates_enrolment:
        described["predates_enrolment"] = True
    return described
