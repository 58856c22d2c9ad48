"""Finds egress policies that cut pods off from DNS.

The first pod of each workload is decided against each of the cluster's DNS servers, on UDP. If it can reach none, the
policy that denies it gets a warning. Files often lack the DNS servers, and then the usual kube-dns is assumed.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from ipaddress import IPv4Address

from policy.cluster import Cluster
from policy.decide import Answer, decide
from policy.flow import Direction, Endpoint, Flow
from policy.objects import Service
from policy.peers import Pods
from policy.ports import DeclaredPort, Protocol, covers, resolve
from policy.rules import Action, Policy, Rule
from policy.steps import opened_by
from watchword.analysis.lint.context import LintContext, LintWarning, path_of
from watchword.analysis.lint.made_up_pods import made_up_pod
from watchword.analysis.placement import manifest_of
from watchword.sources.files import Manifest
from watchword.wording import some_of

_NAMESPACES = ("kube-system", "openshift-dns")  # where a cluster's DNS Service is
_PORT = 53
_USUAL_PORTS = [DeclaredPort("dns", Protocol.UDP, number) for number in (_PORT, 5353)]
_NODE_CACHE = IPv4Address("169.254.20.10")  # the usual address of NodeLocal DNSCache


def cut_off_dns(survey: LintContext) -> Iterator[LintWarning]:
    servers = _DnsServers(survey)
    policies = {policy.ref: policy for policy in survey.policies}
    cut_off = defaultdict[Answer, list[str]](list)
    for workload in survey.snapshot.workloads:
        denial = servers.denial(survey.cluster.endpoint(workload.pods[0].addresses[0]))
        if denial:
            cut_off[denial].append(workload.name)

    # A policy whose pods are not in the files is tried on made-up pods. It is reported only if none of the made-up pods
    # that it selects gets DNS, since a default deny may well be meant to leave DNS to just a few.
    unknown = (
        []
        if survey.whole
        else [policy for policy in survey.policies if _restricts(policy) and not survey.subjects(policy)]
    )
    denials = [(end, servers.denial(end)) for policy in unknown for end in made_up_subjects(survey, policy)]
    for _, denial in denials:
        if denial and denial.policy:
            policy = policies[denial.policy]
            if policy in unknown and all(other for end, other in denials if policy.subject.matches(end)):
                cut_off[denial] = ["the pods that it selects"]

    for denial, names in cut_off.items():
        assert denial.policy is not None  # only a policy can deny egress
        policy = policies[denial.policy]
        verb = "would cut off" if policy.audit_only else "cuts off"
        advice = "leave DNS out of it" if denial.rule else "allow egress to the cluster's DNS on port 53, UDP and TCP"
        yield LintWarning(
            policy.ref, path_of(policy, Direction.EGRESS, denial.rule), f"{verb} DNS for {some_of(names)}; {advice}"
        )


class _DnsServers:
    """The cluster's DNS servers, or an assumed kube-dns if the manifests have none."""

    def __init__(self, context: LintContext) -> None:
        self._cluster = context.cluster
        self._servers = list(_servers(context))
        self._assumed = not self._servers
        if self._assumed:
            context = with_usual_dns(context)
            self._cluster, self._servers = context.cluster, list(_servers(context))

    def denial(self, client: Endpoint) -> Answer | None:
        """The answer that cuts this pod off from every server, today or once audit mode is enforced."""
        if client.pod is None or not self._servers:
            return None
        for audit in (False, True):
            flows = (Flow.new(client, server, Protocol.UDP, port) for server, port in self._servers)
            answers = (decide(self._cluster, flow, Direction.EGRESS, audit=audit) for flow in flows)
            first = next(answers)
            if not (first.allowed or any(answer.allowed for answer in answers)):
                return None if self._assumed and may_resolve_elsewhere(self._cluster, client, first) else first
        return None


def may_resolve_elsewhere(
    cluster: Cluster, client: Endpoint, denial: Answer, counts: Callable[[Rule], bool] = lambda _: True
) -> bool:
    """Whether an Allow that could lift the denial, and that `counts`, names a DNS port.

    The real servers are not known, so the author of such a rule is trusted to have pointed it at them.
    """
    tiers = cluster.policies_for(client)
    rules = (rule for tier in opened_by(denial.step, denial.rule) for policy in tiers[tier] for rule in policy.egress)
    allows = (rule for rule in rules if rule.action is Action.ALLOW and counts(rule))
    ports = resolve((port for rule in allows for port in rule.ports or ()), _USUAL_PORTS)
    single = [port for port in ports if port.first == port.last]
    return not denial.rule and any(covers(single, Protocol.UDP, port.number) for port in _USUAL_PORTS)


def with_usual_dns(context: LintContext) -> LintContext:
    """The same cluster, with whatever it lacks of the usual kube-dns."""
    usual = [manifest for manifest in _usual_dns() if manifest.object.ref not in context.documents]
    return LintContext(context.snapshot.with_applied(usual))


def has_node_cache(context: LintContext) -> bool:
    return any(workload.ref.name == "node-local-dns" for workload in context.snapshot.workloads)


def _servers(context: LintContext) -> Iterator[tuple[Endpoint, int]]:
    """Each DNS server in the manifests, with its port."""
    for service in context.cluster.every(Service):
        if service.ref.namespace in _NAMESPACES and service.selector:
            targets = [port.target for port in service.ports if (port.number, port.protocol) == (_PORT, Protocol.UDP)]
            for end in context.pods(Pods(service.ref.namespace, pods=service.selector)) if targets else ():
                yield from ((end, port.first) for port in resolve(targets, end.pod.ports if end.pod else ()))
    if has_node_cache(context):
        yield Endpoint(_NODE_CACHE), _PORT


def _usual_dns() -> list[Manifest]:
    """Manifests for the DNS that most clusters have."""
    labels, metadata = {"k8s-app": "kube-dns"}, {"name": "kube-dns", "namespace": "kube-system"}
    container = {"ports": [{"name": "dns", "containerPort": _PORT, "protocol": "UDP"}]}
    pod = {"serviceAccountName": "coredns", "containers": [container]}
    service = {"selector": labels, "ports": [{"port": _PORT, "protocol": "UDP"}]}
    documents = (
        {"kind": "Namespace", "metadata": {"name": "kube-system", "labels": {"name": "kube-system"}}},
        {"kind": "Pod", "metadata": metadata | {"labels": labels}, "spec": pod},
        {"kind": "Service", "metadata": metadata, "spec": service},
    )
    return [manifest_of({"apiVersion": "v1", **document}) for document in documents]


def _restricts(policy: Policy) -> bool:
    return Direction.EGRESS in policy.isolates or bool(policy.egress)


def made_up_subjects(context: LintContext, policy: Policy) -> Iterator[Endpoint]:
    """Made-up pods that the policy selects, in namespaces whose real pods are not known."""
    for selection in policy.subject.any_of:
        end = made_up_pod(context, selection)
        if end.pod and policy.subject.matches(end) and not context.knows(end.pod.ref.namespace):
            yield end
