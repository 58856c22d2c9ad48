"""Turning the proxy's counters, which name pods and addresses, into the record's flows, which name workloads."""

import re
from datetime import datetime
from functools import lru_cache
from typing import TypeVar

from kernel.inet import host_and_port
from policy.decide import Answer
from policy.flow import Direction, Endpoint
from proxy.flow_counter import FlowCounter
from watchword.observability.flow_record import ANY, FlowKey, RecordedAnswer, RecordedEnd, RecordedFlow

_MAX_TEXT_LENGTH = 253  # within the CRD's limits. Only a rule's name is likely to be longer
_HOST_NAME = re.compile(r"[a-z0-9.-]{1,253}")  # the leader refuses a flow whose `dialled` has other characters

_Part = TypeVar("_Part", RecordedEnd, RecordedAnswer)


def recorded_flow(counter: FlowCounter, count: int, now: datetime) -> RecordedFlow:
    flow, direction = counter.flow, counter.direction
    subject = flow.subject(direction)
    key = FlowKey(
        direction=direction,
        subject=_shared(_end(subject)),
        peer=_shared(_end(flow.peer(direction))),
        protocol=flow.protocol,
        port=flow.port,
        mtls=flow.mtls,
        answer=_shared(_answer(counter.answer)),
        audit=_answer(counter.audit) if counter.audit else None,
        outcome=counter.outcome,
        dialled=_dialled(counter) if direction is Direction.EGRESS else "",
        denied_by_destination=counter.denied_by_destination,
        predates_enrolment=flow.predates_enrolment,
    )
    pod = subject.pod.ref.name if subject.pod else ""
    return RecordedFlow(key=key, first_seen=now, last_seen=now, count=count, sampled=counter.sampled, pod=pod)


@lru_cache(maxsize=512)
def _shared(part: _Part) -> _Part:
    """One object for all the equal ones, since the tally keeps thousands of keys that have few ends and answers."""
    return part


def _end(end: Endpoint) -> RecordedEnd:
    if pod := end.pod:
        workload = pod.workload or pod.ref.name
        return RecordedEnd(pod.ref.namespace, workload, pod.service_account, ambient=end.ambient)
    if end.identity:
        return RecordedEnd(identity=str(end.identity))
    if node := end.node.ref.name if end.node else end.claimed_by:
        return RecordedEnd(node=node)
    if end.names:
        return RecordedEnd(domain_name=end.names[0][:_MAX_TEXT_LENGTH])
    return RecordedEnd(address=str(end.address))


def _answer(answer: Answer) -> RecordedAnswer:
    kind, policy = (answer.policy.kind, str(answer.policy)) if answer.policy else ("", "")
    rule = (answer.rule or "")[:_MAX_TEXT_LENGTH]
    return RecordedAnswer("allow" if answer.allowed else "deny", answer.step, kind, policy, rule)


def _dialled(counter: FlowCounter) -> str:
    """A tenant reads this even where the peer is withheld, so it is never an address that the client may not know."""
    server, port = counter.flow.destination, counter.flow.port
    if counter.service:
        return counter.service
    if server.names and _HOST_NAME.fullmatch(server.names[0]):  # a name's addresses change all the time
        return f"{server.names[0]}:{port}"
    return ANY if counter.maybe_translated else host_and_port(server.address, port)
