"""Made-up flows of the record."""

from datetime import UTC, datetime

from policy.flow import Direction
from policy.ports import Protocol
from policy.steps import Step
from watchword.observability.flow_record import FlowKey, RecordedAnswer, RecordedEnd, RecordedFlow

START = datetime(2026, 1, 1, tzinfo=UTC)


def end(name):
    namespace, _, workload = name.partition("/")
    return RecordedEnd(namespace, f"deploy/{workload}", workload) if workload else RecordedEnd(address=name)


def flow(client="shop/web", server="shop/db", port=5432, *, ingress=False, denied=False, at=START, count=1, **key):
    subject, peer = (server, client) if ingress else (client, server)
    fields = {
        "direction": Direction.INGRESS if ingress else Direction.EGRESS,
        "answer": RecordedAnswer("deny" if denied else "allow", Step.DEFAULT),
        "outcome": "refused" if denied else "connected",
        "dialled": "" if ingress else f"{end(server).address or '10.0.0.1'}:{port}",
    }
    made = FlowKey(subject=end(subject), peer=end(peer), protocol=Protocol.TCP, port=port, **fields | key)
    return RecordedFlow(key=made, first_seen=at, last_seen=at, count=count)
