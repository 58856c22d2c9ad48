"""The simulated cluster's workloads, and the flows that each node has to report."""

from collections.abc import Iterator
from datetime import UTC, datetime

from policy.flow import Direction
from policy.ports import Protocol
from policy.steps import Step
from watchword.kube.api import Json
from watchword.observability.flow_record import FlowKey, RecordedAnswer, RecordedEnd, RecordedFlow

NODES, PODS_PER_NODE, WORKLOADS, NAMESPACES = 1000, 2, 200, 20
# A workload calls those that are this far from it. The last is in another namespace, and the rest are in its own.
_CALLS = (NAMESPACES, 2 * NAMESPACES, 3 * NAMESPACES, 1)
PORT = 8080


def node_name(node: int) -> str:
    return f"node-{node:04}"


def namespace_name(number: int) -> str:
    return f"team-{number % NAMESPACES:02}"


def workloads_on(node: int) -> list[int]:
    """Each workload has ten pods, on ten nodes."""
    return [(PODS_PER_NODE * node + slot) % WORKLOADS for slot in range(PODS_PER_NODE)]


def pod(workload: int, node: int) -> Json:
    end = _end(workload)
    owner = {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": _name(workload), "uid": "1", "controller": True}
    return {
        "metadata": {"name": f"{_name(workload)}-{node}", "namespace": end.namespace, "ownerReferences": [owner]},
        "spec": {"nodeName": node_name(node), "containers": [{"name": "main", "image": "none"}]},
    }


def usual_flows(node: int, count: int) -> Iterator[RecordedFlow]:
    for workload in workloads_on(node):
        for distance in _CALLS:
            yield _flow(Direction.EGRESS, node, workload, workload + distance, PORT, count)
            yield _flow(Direction.INGRESS, node, workload, workload - distance, PORT, count)


def scan_flows(nodes: int, ports: int) -> Iterator[tuple[int, RecordedFlow]]:
    """One pod tries so many ports of a pod on each of so many nodes, and is denied. Gives each flow with its node."""
    scanner_node = 0
    scanner = workloads_on(scanner_node)[0]
    for node in range(nodes):
        victim = workloads_on(node)[1]
        for port in range(1, ports + 1):
            yield node, _flow(Direction.INGRESS, node, victim, scanner, port, 1, denied=True)
            yield scanner_node, _flow(Direction.EGRESS, scanner_node, scanner, victim, port, 1, denied=True)


def _flow(
    direction: Direction, node: int, subject: int, peer: int, port: int, count: int, *, denied: bool = False
) -> RecordedFlow:
    own, other, is_egress = _end(subject), _end(peer), direction is Direction.EGRESS
    policy = f"{own.namespace}/{_name(subject)}"
    if denied and not is_egress:
        answer = RecordedAnswer("deny", Step.IDENTITY, "IdentityPolicy", policy)
    else:
        answer = RecordedAnswer("allow", Step.IDENTITY, "IdentityPolicy", policy, f"{direction}[0]")
    host = f"10.244.{peer % 256}.{peer // 256}" if denied else f"{other.namespace}/svc/{_name(peer)}"
    key = FlowKey(
        direction=direction,
        subject=own,
        peer=other,
        protocol=Protocol.TCP,
        port=port,
        mtls=True,
        answer=answer,
        outcome="refused" if denied else "connected",
        dialled=f"{host}:{port}" if is_egress else "",
        denied_by_destination=denied and is_egress,
    )
    now = datetime.now(UTC).replace(microsecond=0)
    return RecordedFlow(key=key, first_seen=now, last_seen=now, count=count, pod=f"{_name(subject)}-{node}")


def _name(workload: int) -> str:
    return f"service-{workload % WORKLOADS:03}"


def _end(workload: int) -> RecordedEnd:
    return RecordedEnd(namespace_name(workload), f"sts/{_name(workload)}", "default")
