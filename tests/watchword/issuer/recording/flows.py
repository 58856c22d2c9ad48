"""Flows as an agent would report them."""

from datetime import UTC, datetime, timedelta

from policy.flow import Direction
from policy.ports import Protocol
from policy.steps import Step
from watchword.observability.flow_record import FlowKey, RecordedAnswer, RecordedEnd, RecordedFlow

NOW = datetime.now(UTC).replace(microsecond=0)
ALLOW = RecordedAnswer("allow", Step.DEFAULT)
DENY = RecordedAnswer("deny", Step.IDENTITY, "IdentityPolicy", "shop/strict", "no-web")


def end(name):
    """The workload of the lone pod NAMESPACE/NAME, whose ServiceAccount has its name."""
    if isinstance(name, RecordedEnd):
        return name
    namespace, _, workload = name.partition("/")
    return RecordedEnd(namespace, workload, workload)


def egress(client, server, port=80, answer=ALLOW, **more):
    return _flow(Direction.EGRESS, end(client), end(server), port, answer, **more)


def ingress(client, server, port=80, answer=ALLOW, **more):
    return _flow(Direction.INGRESS, end(server), end(client), port, answer, **more)


def _flow(direction, subject, peer, port, answer, count=1, age=timedelta(minutes=1), **more):
    fields = {"protocol": Protocol.TCP, "outcome": "connected" if answer.verdict == "allow" else "refused"} | more
    key = FlowKey(direction=direction, subject=subject, peer=peer, port=port, answer=answer, **fields)
    return RecordedFlow(key=key, first_seen=NOW - age, last_seen=NOW - age, count=count, pod=subject.workload)
