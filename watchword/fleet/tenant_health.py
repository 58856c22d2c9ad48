"""The health of one namespace's pods, from the namespace's own objects and its excerpt. It does no I/O."""

from collections import defaultdict
from datetime import datetime
from typing import Any, NamedTuple

from msgspec import Struct

from policy.objects import MESH_LABEL, Pod
from policy.peers import LocalIdentities
from policy.rules import Policy
from watchword.analysis.tenants.snapshot import TenantSnapshot
from watchword.fleet.agents import NodeAgent, NoReport
from watchword.fleet.diagnosis import Level, StatusFinding, diagnose
from watchword.fleet.facts import ClusterFacts
from watchword.kube import names
from watchword.kube.excerpt import NodeExcerpt
from watchword.observability.condition import Condition, HealthIssue, NamedCount
from watchword.sources.excerpts import ExcerptRef

_ASK = "ask the cluster's administrator to run watchword status"
_FAILURES = ("failed_pods", "uncovered_pods")
# If an agent had no room to name every pod in one of these lists, an error of the namespace's may have gone unseen.
_ERROR_LISTS = {
    *_FAILURES,
    "identities_at_risk",
    "bypassed_pods",
    "failed_pod_tables",
    "impaired_pod_tables",
    "pods_with_other_interfaces",
}


class NodeSummary(Struct, frozen=True):
    """One node, counting only the namespace's pods. What is not known is None."""

    name: str
    ready: bool | None
    pods: int
    enrolled: int | None
    failed: int | None


class NamespaceHealth(NamedTuple):
    """What `watchword status` tells a tenant."""

    nodes: list[NodeSummary]
    findings: list[StatusFinding]
    complete: bool  # no error can have gone unseen


def health_of(snapshot: TenantSnapshot, now: datetime) -> NamespaceHealth:
    [facts] = snapshot.namespaces.values()
    pods = [pod for pod, _ in facts.manifests if isinstance(pod, Pod) and not pod.finished]
    pods_on = defaultdict(list)
    for pod in pods:
        if pod.node and not pod.host_network:  # it may have no address just because the node's agent is down
            pods_on[pod.node].append(pod)
    told = {node.name: node for node in facts.excerpt.nodes} if facts.excerpt else {}
    nodes = [told.get(name, NodeExcerpt(name)) for name in sorted(pods_on)]
    cluster_facts = ClusterFacts(
        [NodeAgent(node.name, _state_of(node)) for node in nodes if not node.agentless],
        [document for _, document in facts.manifests if document["kind"] == "IdentityPolicy"],
        [str(pod.ref) for pod in pods if MESH_LABEL in pod.labels],
        agentless_pods=[f"{node.name}: {pod.ref}" for node in nodes if node.agentless for pod in pods_on[node.name]],
    )
    findings = diagnose(cluster_facts, now)
    unsure = tuple(node.name for node in nodes if _ERROR_LISTS.intersection(node.truncated))
    cut_short = tuple(node.name for node in nodes if node.truncated)
    if cut_short:
        problem = "these nodes have more pods with problems than their agents can list, and yours may be among them"
        findings.append(StatusFinding(Level.WARNING, problem, _ASK, cut_short))
    # An agent's `warnings` are errors to an administrator. A tenant is not told their text, which may name any pod.
    troubled = tuple(node.name for node in nodes if "warnings" in node.flags)
    if troubled:
        problem = "the agents of these nodes report errors that are not shown here, and that may affect your pods"
        findings.append(StatusFinding(Level.WARNING, problem, _ASK, troubled))
    quarantined = tuple(_quarantined(snapshot))
    if quarantined:
        problem = "these ServiceAccounts are in quarantine, so their pods have no connections"
        findings.append(StatusFinding(Level.WARNING, problem, "ask the cluster's administrator why", quarantined))
    if facts.doubt:
        problem = f"the health of the nodes is unknown, because the namespace's NamespaceReport {facts.doubt}"
        findings.append(StatusFinding(Level.WARNING, problem, "", ()))
    summaries = [_summary(snapshot, node, pods_on[node.name]) for node in nodes]
    return NamespaceHealth(summaries, findings, complete=not (facts.doubt or unsure or troubled))


def _state_of(node: NodeExcerpt) -> Condition | NoReport:
    """As much of the agent's condition as the namespace is told."""
    if node.problem:
        return NoReport(HealthIssue(node.problem, _ASK))
    known = (field for field in node.pods if field in Condition.__struct_fields__)
    lists: dict[str, Any] = {field: NamedCount.of(node.pods[field]) for field in known}
    if "unready" in node.flags or "behind" in node.flags:
        problem = "the agent is not ready" if "unready" in node.flags else "the agent is behind in enforcing changes"
        lists["warnings"] = (HealthIssue(f"{problem}; {_ASK}"),)
    flags: dict[str, Any] = {flag: flag in node.flags for flag in ("observing", "stale", "cni_config_rewritten")}
    return Condition(node=node.name, version="", relay="", **flags, **lists)


def _summary(snapshot: TenantSnapshot, node: NodeExcerpt, pods: list[Pod]) -> NodeSummary:
    if snapshot.doubts or node.problem:
        return NodeSummary(node.name, None, len(pods), None, None)
    ready = not (node.agentless or "unready" in node.flags)
    if not set(_FAILURES).isdisjoint(node.truncated):
        return NodeSummary(node.name, ready, len(pods), None, None)
    failed = {name for field in _FAILURES for name in node.pods.get(field, ())}
    working = (pod for pod in pods if pod.addresses and str(pod.ref) not in failed)
    enrolled = sum(snapshot.cluster.endpoint(pod.addresses[0]).enrolled for pod in working)
    return NodeSummary(node.name, ready, len(pods), enrolled, len(failed))


def _quarantined(snapshot: TenantSnapshot) -> list[str]:
    prefix = f"{names.QUARANTINE_PREFIX}pods."
    policies = (policy for policy in snapshot.cluster.every(Policy) if isinstance(policy.ref, ExcerptRef))
    subjects = (each for policy in policies if policy.ref.name.startswith(prefix) for each in policy.subject.any_of)
    return [f"{each.namespace}/{each.service_account}" for each in subjects if isinstance(each, LocalIdentities)]
