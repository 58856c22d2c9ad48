"""Turns the facts about an installation into the findings of `watchword status`. It does no I/O.

People read these during an outage. So each problem says what is wrong and what follows from it, and each cure says what
to do. The places where it occurs are printed between the two.
"""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, timedelta
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from policy.nftables.probes import PROBE_PORT
from watchword.fleet.agents import NodeAgent, NoReport, describe_pod, is_ready
from watchword.fleet.domains import Partner
from watchword.fleet.facts import ClusterFacts, IssuerFacts, name_of
from watchword.fleet.quarantine import quarantines_in
from watchword.kube.api import Json
from watchword.observability.condition import Condition, HealthIssue, NamedCount

_ROOT_EXPIRY_NOTICE = timedelta(days=14)


class Level(StrEnum):
    """How serious a finding is."""

    ERROR = "error"  # makes `watchword status` exit with 1
    WARNING = "warning"  # the user may have intended it


class StatusFinding(Struct, frozen=True):
    """One problem, what to do about it, and everywhere that it occurs."""

    level: Level
    problem: str
    cure: str
    cases: tuple[str, ...]  # one line for each place, such as "node-a: shop/db: the reason"


class _FindingKind(NamedTuple):
    level: Level
    problem: str
    cure: str


def _error(problem: str, cure: str) -> _FindingKind:
    return _FindingKind(Level.ERROR, problem, cure)


def _warning(problem: str, cure: str) -> _FindingKind:
    return _FindingKind(Level.WARNING, problem, cure)


_Cases = Iterator[tuple[_FindingKind, str]]  # each problem with one place where it occurs, which may be empty

# The issuer and the CA.
_NO_ISSUER = _error(
    "no issuer is ready, so certificates may not be issued or renewed",
    "run kubectl describe and kubectl logs on the issuer's pods to see why they are not ready",
)
_BAD_CA = _error(
    "the issuer cannot use or update the CA",
    "run watchword ca status for details; if the CA's Secret is at fault, restore it or run watchword ca rotate",
)
_STALE_ISSUER = _error(
    "the issuer's watches of these kinds are failing, so certificates or the status of policies may be out of date",
    'search the log of the leading issuer for "watch interrupted", which gives the reason',
)
_OLD_ROOT = _error(
    "the root certificate expires soon or has expired, and without it enrolled pods cannot connect to each other",
    "run watchword ca rotate; if you supply your own CA, put a new one in its Secret instead",
)
_AWAITING_PARTNERS = _warning(
    "a rotation of the root is waiting until these trust domains have the new root",
    "give each of them the output of watchword ca bundle, then run watchword ca rotate --continue",
)
_AWAITING_POLLS = _warning(
    "a rotation of the root is waiting for these trust domains to fetch the new root from the bundle server",
    "if this lasts, check that they can reach the server; watchword ca rotate --continue ends the wait",
)

# The agents.
_STALE_WATCHES = _error(
    "the agent is cut off from the API server, so it enforces the last state that it saw and misses changes",
    'search the agent\'s log for "watch interrupted", which gives the reason',
)
_UNREADABLE_KIND = _error(
    "a kind is served only in a version that the agent cannot read, so policies of this kind are not enforced",
    'search the agent\'s log for "watch interrupted", and make the CRD serve the version that is missing; or delete'
    " the CRD if nothing uses it",
)
_BEHIND = _error(
    "the agent is behind: changes to policies or pods are still waiting to be enforced",
    'search the agent\'s log for "not ready", which gives the reason; if there is none, give the agent more CPU',
)
_AT_RISK = _error(
    "certificates are missing or will expire soon, and a pod without one cannot connect to enrolled pods",
    'search the agent\'s log for "certificate not issued", which gives the reason, and check that the issuer runs',
)
_CNI_REWRITTEN = _error(
    "another program keeps taking the plugin out of the CNI configuration, so pods can start before policy covers them",
    "configure the primary CNI to allow chained plugins; in Cilium, set cni.exclusive to false",
)
_SLOW_RELAY = _warning(
    "the agent uses the Python relay, which is much slower than the native one",
    "use an image that was built with cargo, and do not pass --relay python to the agent",
)
_OBSERVING = _warning(
    "the node table only observes: it logs the traffic that policy denies, but lets it through",
    "once the agents log nothing that would be denied, set nodeTable to enforce in the chart",
)
_MIXED_VERSIONS = _warning(
    "the agents run different versions of Watchword",
    "this is normal during an upgrade; if it lasts, run kubectl rollout status daemonset/watchword-agent in"
    " Watchword's namespace to see what the upgrade is waiting for",
)

# Pods.
_FAILED_PODS = _error(
    "pods could not be enrolled, so they have no TCP connections to or from enrolled pods",
    "fix the cause that is shown for each pod, or delete the pod so that it is created again; if it runs in a sandbox"
    " such as Kata or gVisor, add its RuntimeClass to unenrolledRuntimeClasses in the chart",
)
_UNCOVERED_PODS = _error(
    "the agent cannot find the network namespaces of these running pods, so it cannot enrol them",
    "restart the pods, or set netnsDir in the chart to the directory where the container runtime keeps network"
    " namespaces",
)
_AGENTLESS_PODS = _error(
    "pods run on nodes that have no agent, so their own policies are not enforced; on Windows, Fargate and virtual"
    " nodes they are not enrolled, and elsewhere an enrolled one has no TCP connections to or from enrolled pods",
    "run an agent on each of these nodes, or move the pods to nodes that have one",
)
_BYPASSED = _error(
    "the traffic of these pods goes round the node table, so most policy is not enforced for them",
    "set podTables to auto in the chart, or configure the CNI to route packets through the node's netfilter",
)
_FAILED_POD_TABLES = _error(
    "the pod tables of these pods could not be written, so their policies may not be enforced",
    "see whether the pod holds a table named watchword_policy itself, and restart the pod",
)
_IMPAIRED_POD_TABLES = _error(
    "the pod tables of these pods are in force, but do not work in full",
    "stop any program in the pod that holds the NFLOG group or scans the pod networks, or restart the pod",
)
_MIXED_FRONTENDS = _warning(
    "policy allows these pods only some endpoints of a Service, so their pod tables deny the whole Service",
    "allow all of the Service's endpoints, or split it into Services whose endpoints are alike",
)
_CAN_EVADE_POD_TABLE = _warning(
    "these pods can get round their own pod table, so their own policies rest on their good will",
    "drop the capabilities NET_ADMIN and NET_RAW from their containers, as the restricted Pod Security Standard does",
)
_UNTESTED = _warning(
    "the self-test cannot prove that the traffic of these pods passes the node table, which enforces their policies",
    f"run a pod on a second node that has an agent, and let UDP port {PROBE_PORT} pass between the nodes' pods",
)
_OTHER_INTERFACES = _error(
    "pods have a second interface, on which no policy is enforced and nothing is encrypted",
    "set podTables to auto in the chart, remove the interface, or protect its network by other means",
)
_STARTED_WITHOUT_PLUGIN = _warning(
    "pods started without the CNI plugin, so their first packets were neither checked against policy nor encrypted",
    "find out what rewrote the node's CNI configuration; the pods are covered now, and restarting them clears this"
    " warning",
)
_UNCLAIMED = _warning(
    "nodes have addresses that other nodes do not know as theirs, so group: Nodes does not match those",
    "set nodeNetworks in the chart to the ranges that the CNI takes these addresses from",
)
_UNENROLLED_RUNTIME = _warning(
    "pods are not enrolled because of their RuntimeClass, so policy knows them only by their address, and their traffic"
    " is not encrypted",
    "if you did not intend this, remove the class from unenrolledRuntimeClasses in the chart",
)
_OTHER_MESH = _warning(
    "pods are not enrolled because their Namespace gives them to another mesh, so Watchword only polices them",
    "to have Watchword take them over, remove that mesh's label or annotation from the Namespace",
)
_BOTH_MESHES = _warning(
    "enrolled pods are in Istio's mesh too, and the connections that ztunnel was carrying for them are not decided",
    "remove the label istio.io/dataplane-mode from the pods, or replace them",
)
_OWN_RULES = _warning(
    "pods have NAT or firewall rules of their own, which may block or misdirect proxied connections",
    "make those rules accept traffic on the loopback interface, or move the pods to a namespace that is not enrolled;"
    " a pod in a user namespace must be moved if containers behind its NAT need to reach pods or Services",
)
_PLAINTEXT = _warning(
    "plaintext connections into enrolled pods are open",
    "enrol the clients, and restart those that connected before enrolment; a Deny of group Plaintext cuts them all",
)
_POD_LABEL = _warning(
    "pods have the label watchword.dev/mesh, which does nothing on a pod",
    "to enrol them, put the label on their Namespace or ServiceAccount instead",
)

# Policies and foreign trust domains.
_NOT_ACCEPTED = _error(
    "policies have errors and are not accepted, so they are not enforced as they were written",
    "correct the errors that are shown; watchword check finds such errors before you apply a file",
)
_BROKEN_QUARANTINE = _error(
    "a quarantine may not hold, because one of its two policies is missing or has been edited",
    "run watchword quarantine on the ServiceAccount again to restore it, or add --undo to lift it",
)
_DOMAIN_REFUSED = _error(
    "TrustDomains have errors and are not accepted, so connections with their workloads may be refused",
    "correct the errors that are shown; watchword check finds such errors before you apply a file",
)
_BUNDLE_NOT_FETCHED = _warning(
    "bundle endpoints cannot be polled, so the last good bundles stay in force and a rotation would be missed",
    "check spec.bundleEndpoint of each TrustDomain; if the domain has new roots already, put them in spec.bundle",
)
_PODS_NOT_LABELLED = _error(
    "the issuer cannot change Istio's tunnel label on pods, and ambient pods cannot connect to a pod that lacks it",
    "remove the cause that is shown; the issuer keeps trying",
)
_NO_FOREIGN_ROOT = _error(
    "trust domains have no valid root, so none of their identities is trusted",
    "get a new bundle from each domain, and put it in spec.bundle of its TrustDomain",
)
_OLD_FOREIGN_ROOT = _warning(
    "trust domains have roots that have expired, or soon will",
    "get a new bundle from each domain, and put it in spec.bundle of its TrustDomain",
)


def diagnose(evidence: ClusterFacts, now: datetime) -> list[StatusFinding]:
    """List what is wrong, with the errors first. A problem that occurs in several places makes one finding."""
    cases = defaultdict[_FindingKind, list[str]](list)
    for kind, case in _cases(evidence, now):
        cases[kind] += [case] if case else []
    findings = (StatusFinding(*kind, tuple(dict.fromkeys(places))) for kind, places in cases.items())
    return sorted(findings, key=lambda finding: finding.level is Level.WARNING)


def _cases(facts: ClusterFacts, now: datetime) -> _Cases:
    if facts.not_installed:
        yield _kind_of(facts.not_installed), ""
    if facts.issuer:
        yield from _of_issuer(facts.issuer)
    for agent in facts.agents:
        for kind, detail in _of_no_report(agent.word) if isinstance(agent.word, NoReport) else _of_agent(agent.word):
            yield kind, f"{agent.node}: {detail}" if detail else agent.node
    yield from ((_AGENTLESS_PODS, pod) for pod in facts.agentless_pods)
    yield from _across_agents(facts.agents, now)
    for policy in facts.policies:
        yield from _of_policy(policy)
    for domain in facts.trust_domains:
        yield from _of_partner(Partner.of(domain, now), now)
    yield from (
        (_BROKEN_QUARANTINE, str(quarantine.account))
        for quarantine in quarantines_in(facts.policies)
        if not quarantine.is_intact
    )
    yield from ((_POD_LABEL, pod) for pod in facts.labelled_pods)


def _kind_of(issue: HealthIssue) -> _FindingKind:
    return _error(issue.problem, issue.cure)


def _quoted(cure: str) -> str:
    """Mark advice as the node's. A node that has been taken over can write anything, and it must not pass for ours."""
    return cure and f'the node says "{cure}"'


def _of_issuer(issuer: IssuerFacts) -> _Cases:
    if issuer.status and issuer.status.problem:
        yield _BAD_CA, issuer.status.problem
    if issuer.status and issuer.status.stale:
        yield _STALE_ISSUER, ", ".join(issuer.status.stale)
    if issuer.status:
        by_hand = (name for name in issuer.status.partners if name not in issuer.status.polling)
        yield from ((_AWAITING_PARTNERS, f"{name}, until {issuer.status.deadline}") for name in by_hand)
        yield from ((_AWAITING_POLLS, f"{name}: {reason}") for name, reason in issuer.status.polling.items())
    if not any(map(is_ready, issuer.pods)):
        yield _NO_ISSUER, ", ".join(map(describe_pod, issuer.pods)) or "it has no pods"


def _of_no_report(no_report: NoReport) -> _Cases:
    yield _kind_of(no_report.concern), no_report.detail


def _of_agent(condition: Condition) -> _Cases:
    unready = condition.unready
    if unready:
        yield _error(f"the agent is not ready: {unready.problem}", _quoted(unready.cure)), ""
    yield from ((_error(warning.problem, _quoted(warning.cure)), "") for warning in condition.warnings)
    if condition.unreadable_kinds:
        yield _UNREADABLE_KIND, ", ".join(condition.unreadable_kinds)
    if condition.stale_kinds or (condition.stale and not condition.unreadable_kinds):
        yield _STALE_WATCHES, ", ".join(condition.stale_kinds)
    if condition.cni_config_rewritten:
        yield _CNI_REWRITTEN, ""
    if condition.behind:
        yield _BEHIND, f"for {condition.backlog:.0f} s"
    if condition.relay == "python":
        yield _SLOW_RELAY, ""
    if condition.observing:
        yield _OBSERVING, ""
    yield from _of_entries(_BYPASSED, condition.bypassed_pods)
    yield from _of_entries(_FAILED_POD_TABLES, condition.failed_pod_tables)
    yield from _of_entries(_IMPAIRED_POD_TABLES, condition.impaired_pod_tables)
    yield from _of_entries(_MIXED_FRONTENDS, condition.mixed_frontends)
    yield from _of_entries(_CAN_EVADE_POD_TABLE, condition.pods_with_network_capabilities)
    yield from _of_entries(_OTHER_INTERFACES, condition.pods_with_other_interfaces)
    yield from _of_entries(_UNTESTED, condition.untested_pods)
    yield from _of_entries(_STARTED_WITHOUT_PLUGIN, condition.pods_started_without_plugin)
    yield from _of_entries(_UNENROLLED_RUNTIME, condition.unenrolled_runtime_pods)
    yield from _of_entries(_OTHER_MESH, condition.other_mesh_pods)
    yield from _of_entries(_BOTH_MESHES, condition.pods_in_both_meshes)
    yield from _of_entries(_UNCLAIMED, condition.unclaimed_addresses)
    yield from _of_entries(_FAILED_PODS, condition.failed_pods)
    yield from _of_entries(_UNCOVERED_PODS, condition.uncovered_pods)
    yield from _of_entries(_AT_RISK, condition.identities_at_risk)
    yield from _of_entries(_OWN_RULES, condition.pods_with_own_rules)
    yield from _of_entries(_PLAINTEXT, condition.plaintext_pods)


def _of_entries(kind: _FindingKind, count: NamedCount) -> _Cases:
    yield from ((kind, f"{name}: {remark}") for name, remark in count.entries.items())
    if count.omitted > 0:
        yield kind, f"and {count.omitted:,} more"


def _across_agents(agents: list[NodeAgent], now: datetime) -> _Cases:
    nodes_with = defaultdict(list)
    for agent in agents:
        condition = agent.condition
        if condition:
            nodes_with[condition.version].append(agent.node)
            if condition.root_expiry and condition.root_expiry < now + _ROOT_EXPIRY_NOTICE:
                yield _OLD_ROOT, f"it expires at {condition.root_expiry:%FT%TZ}"
    if len(nodes_with) > 1:
        for version, (first, *others) in nodes_with.items():
            yield _MIXED_VERSIONS, f"{version}: {first}" + (f" and {len(others):,} more" if others else "")


def _of_partner(partner: Partner, now: datetime) -> _Cases:
    if partner.fetch_problem:
        yield _BUNDLE_NOT_FETCHED, f"{partner.name}: {partner.fetch_problem}"
    if partner.label_problem:
        yield _PODS_NOT_LABELLED, partner.label_problem
    if partner.accepted is False:
        yield _DOMAIN_REFUSED, f"{partner.name}: {partner.message}"
    elif not partner.valid_roots:
        yield _NO_FOREIGN_ROOT, f"{partner.name}: {partner.expired or 'its bundle is empty'}"
    elif partner.root_expiry and partner.root_expiry < now + _ROOT_EXPIRY_NOTICE:
        yield _OLD_FOREIGN_ROOT, f"{partner.name}: the last expires at {partner.root_expiry:%FT%TZ}"
    elif partner.expired:
        yield _OLD_FOREIGN_ROOT, f"{partner.name}: {partner.expired}"


def _of_policy(policy: Json) -> _Cases:
    # On upstream's kinds, a plain Accepted would be another implementation's.
    accepted = "Accepted" if policy["apiVersion"].startswith("watchword.dev/") else "watchword.dev/Accepted"
    for condition in (policy.get("status") or {}).get("conditions") or ():
        if (condition.get("type"), condition.get("status")) == (accepted, "False"):
            yield _NOT_ACCEPTED, f"{policy['kind']} {name_of(policy)}: {condition.get('message')}"
