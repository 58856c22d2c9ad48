"""Putting a namespace's denied flows into words. They come from its own record, so they say no more than that does."""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from policy.flow import Direction
from watchword.issuer.recording.merging import total
from watchword.issuer.recording.privacy import is_redacted
from watchword.observability.flow_record import ANY, FlowKey, RecordedEnd, RecordedFlow


class Denial(NamedTuple):
    """The denied connections of one workload that share a message, and so an Event."""

    message: str
    client_namespace: str  # empty if the client is no pod
    subject: RecordedEnd
    pod: str
    connections: int
    first_seen: datetime
    last_seen: datetime


def denials(flows: Iterable[RecordedFlow]) -> dict[str, Denial]:
    """Group the flows that deserve an Event by their message."""
    found: dict[str, Denial] = {}
    for flow in sorted((flow for flow in flows if _deserves_event(flow.key)), key=lambda flow: flow.last_seen):
        message = _message(flow.key)
        connections, first_seen = max(flow.count, 1), flow.first_seen
        if earlier := found.get(message):
            connections, first_seen = total((connections, earlier.connections)), min(first_seen, earlier.first_seen)
        found[message] = Denial(
            message, _client(flow.key).namespace, flow.key.subject, flow.pod, connections, first_seen, flow.last_seen
        )
    return found


def _deserves_event(key: FlowKey) -> bool:
    if key.outcome == "open":  # an audit has only found that the flow would be denied if it were new
        return False
    # Within a namespace, the server's Event says more than the client's could, so only the server gets one.
    return key.answer.verdict == "deny" or (key.denied_by_destination and key.peer.namespace != key.subject.namespace)


def _client(key: FlowKey) -> RecordedEnd:
    return key.subject if key.direction is Direction.EGRESS else key.peer


def _message(key: FlowKey) -> str:
    subject, peer = _name(key.subject), _name(key.peer)
    if key.direction is Direction.INGRESS:
        return f"{peer} to {subject} {_port(key)} denied by {_decider(key)}"
    return f"{subject} to {_dialled(key) if is_redacted(key) else f'{peer} {_port(key)}'} denied by {_decider(key)}"


def _name(end: RecordedEnd) -> str:
    if end.workload:
        return f"{end.namespace}/{end.workload}"
    if end.node:
        return f"node {end.node}"
    return end.identity or end.domain_name or end.address or "various peers"


def _port(key: FlowKey) -> str:
    if key.protocol is None:
        return "(a protocol without ports)"
    return f"{key.port}/{key.protocol}" if key.port else f"(various {key.protocol} ports)"


def _dialled(key: FlowKey) -> str:
    host, _, port = key.dialled.rpartition(":")
    if ANY in (key.dialled, host):
        return f"various addresses {port}/{key.protocol}" if host and key.protocol else "various addresses and ports"
    if key.protocol is None or port == "0":
        return f"{host} {_port(key)}"
    return f"{key.dialled}/{key.protocol}"


def _decider(key: FlowKey) -> str:
    answer = key.answer
    if answer.verdict == "allow":
        return "the destination"
    policy = f"{answer.kind} {answer.policy}" if answer.policy else "default"
    return f"{policy} ({key.direction}: {f'rule {answer.rule}' if answer.rule else 'no rule allows it'})"
