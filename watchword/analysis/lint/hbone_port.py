"""Finds policies that block port 15008 between two ambient pods which they mean to let talk.

ztunnel sends all TCP between such pods to that port, so it is the only one that the tables see. Two pods are meant to
talk if both directions would allow one of the server's ports, were the pods enrolled. That is asked for today, and for
when audit mode is enforced.

Pairs are not tried one by one. Each pod's rules tell only a few groups of peers apart, and one peer of each group is
decided. Only in a group that is blocked are the peers searched for one whose own rules allow the connection too.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from policy.cluster import policies_of
from policy.decide import Answer, decide
from policy.federation import HBONE_PORT
from policy.flow import Direction, Endpoint, Flow
from policy.objects import Ref
from policy.peers import Group, LocalIdentities, Pods, ServiceEndpoints
from policy.ports import MAX_PORT, PortRange, Protocol, resolve
from policy.readers.field import FieldPath
from policy.rules import Policy, Rule, Tier
from policy.steps import opened_by
from watchword.analysis.ambient_paths import has_ztunnel
from watchword.analysis.lint.context import LintContext, LintWarning, path_of
from watchword.analysis.lint.made_up_pods import made_up_pod
from watchword.analysis.lint.served_ports import ServedPorts
from watchword.analysis.matrix.evaluator import EndpointClass, MatrixEvaluator, SubjectRules
from watchword.analysis.matrix.ports import PORTS_OF, PortSet
from watchword.analysis.mesh_labels import ambient_namespaces
from watchword.sources.files import Manifest, read_manifest

# For a server whose ports are not known. Many egress rules allow DNS to anywhere, and mean nothing else by it.
_ANY_PORT_BUT_DNS = PORTS_OF[Protocol.TCP] - PortSet.of([PortRange(Protocol.TCP, 53, 53)])


class _Alike(NamedTuple):
    """Ambient pods that policy treats alike, and that serve the same ports."""

    kind: EndpointClass
    ports: PortSet
    pods: list[tuple[str, Endpoint]]  # each with the name of its workload

    def rules(self, direction: Direction) -> SubjectRules:
        return self.kind.ingress if direction is Direction.INGRESS else self.kind.egress


class _Blocked(NamedTuple):
    """A connection that one direction allows at its true port, and denies at the HBONE port."""

    client: str
    server: str
    port: int
    direction: Direction
    allow: Answer
    denial: Answer
    audit: bool  # this holds only once audit mode is enforced


def blocked_hbone_port(survey: LintContext) -> Iterator[LintWarning]:
    made_up = list(_made_up_pods(survey))
    context = LintContext(survey.snapshot.with_applied(made_up)) if made_up else survey
    groups = _ambient_groups(context, {manifest.object.ref for manifest in made_up})
    # The context's own list of policies lacks those that the annotations Open and Closed stand for.
    selecting = (policies_of(context.cluster.policies_for(group.pods[0][1])) for group in groups)
    policies = {policy.ref: policy for some in selecting for policy in some}
    warnings: dict[tuple[Ref, FieldPath], LintWarning] = {}
    for direction in Direction:
        for blocked in sorted(_BlockFinder(context, groups, direction).find(), key=lambda blocked: blocked.audit):
            warning = _warning(blocked, policies)
            warnings.setdefault((warning.ref, warning.path), warning)
    yield from warnings.values()


def _ambient_groups(context: LintContext, made_up: set[Ref]) -> list[_Alike]:
    named = [
        (f"a pod of {pod.ref.namespace}" if pod.ref in made_up else workload.name, end)
        for workload in context.snapshot.workloads
        for pod in workload.pods
        if has_ztunnel(end := context.cluster.endpoint(pod.addresses[0]))
    ]
    if len(named) < 2:
        return []
    evaluator, served = MatrixEvaluator(context.snapshot, true_ports=True), ServedPorts(context)
    groups = defaultdict[tuple[EndpointClass, PortSet], list[tuple[str, Endpoint]]](list)
    for name, end in named:
        groups[evaluator.class_of(end), _likely_ports(context, served, end)].append((name, end))
    return [_Alike(*key, pods) for key, pods in groups.items()]


def _likely_ports(context: LintContext, served: ServedPorts, end: Endpoint) -> PortSet:
    """The ports that a pod declares, that Services lead to, or that its ingress rules name."""
    numbers = served.declared(end) | served.by_service(end).keys()
    if not numbers:
        return _ANY_PORT_BUT_DNS
    rules = (rule for policy in policies_of(context.cluster.policies_for(end)) for rule in policy.ingress)
    named = resolve((port for rule in rules for port in rule.ports or ()), ())
    ranges = [ports for ports in named if ports.protocol is Protocol.TCP and ports.last - ports.first < MAX_PORT - 1]
    return PortSet.of([*ranges, *(PortRange(Protocol.TCP, number, number) for number in numbers)])


class _BlockFinder:
    """Searches one direction."""

    def __init__(self, context: LintContext, groups: Sequence[_Alike], direction: Direction) -> None:
        self._cluster, self._groups, self._direction = context.cluster, groups, direction
        # Sets of groups are integers here, with a bit for each index into `groups`.
        self._having = defaultdict[int, int](int)  # the groups that have each peer bit
        for index, group in enumerate(groups):
            for bit in _bits(group.kind.traits):
                self._having[bit] |= 1 << index

    def find(self) -> Iterator[_Blocked]:
        """An example for each group of subjects, each group of its peers, and each rule that allows them a port."""
        for subject in self._groups:
            rules = subject.rules(self._direction)
            for peers in self._told_apart(rules):
                candidates = (self._groups[index] for index in _bits(peers))
                example = next((group for group in candidates if group is not subject), subject)
                for audit in (False, True):
                    allows = _allowed_tcp(rules, example, audit)
                    denial = self._at_hbone_port(subject, example, audit) if allows else None
                    if denial and not denial.allowed:
                        yield from self._examples(subject, peers, allows, denial, audit)

    def _told_apart(self, rules: SubjectRules) -> list[int]:
        """Split the peers into the sets that these rules treat alike."""
        parts = [(1 << len(self._groups)) - 1]
        for bit in _bits(rules.mask):
            having = self._having[bit]
            parts = [piece for part in parts for piece in (part & having, part & ~having) if piece]
        return parts

    def _at_hbone_port(self, subject: _Alike, peer: _Alike, audit: bool) -> Answer:
        """A group of one pod, with itself as the peer, gets the step `self`, which allows."""
        client, server = self._in_order(subject, peer)
        link = Flow.new(client.pods[0][1], server.pods[-1][1], Protocol.TCP, HBONE_PORT)
        return decide(self._cluster, link, self._direction, audit=audit)

    def _examples(
        self, subject: _Alike, peers: int, allows: dict[Answer, PortSet], denial: Answer, audit: bool
    ) -> Iterator[_Blocked]:
        for allow, ports in allows.items():
            if self._direction is Direction.INGRESS and not ports & subject.ports:
                continue
            for peer in (self._groups[index] for index in _bits(peers)):
                client, server = self._in_order(subject, peer)
                wanted = ports & server.ports
                if not wanted or (peer is subject and len(peer.pods) == 1):
                    continue
                others = _allowed_tcp(peer.rules(self._direction.opposite), subject, audit).values()
                common = next((wanted & other for other in others if wanted & other), None)
                if common:
                    names, port = (client.pods[0][0], server.pods[-1][0]), common.ranges()[0].first
                    yield _Blocked(*names, port, self._direction, allow, denial, audit)
                    break

    def _in_order(self, subject: _Alike, peer: _Alike) -> tuple[_Alike, _Alike]:
        return (peer, subject) if self._direction is Direction.INGRESS else (subject, peer)


def _allowed_tcp(rules: SubjectRules, peer: _Alike, audit: bool) -> dict[Answer, PortSet]:
    """The TCP ports that the rules allow with this peer, by the answer that allows them."""
    found = defaultdict[Answer, PortSet](PortSet)
    for verdict, ports in rules.toward(peer.kind).parts:
        answer = verdict.audited if audit else verdict.answer
        if answer.allowed and verdict.mtls:
            found[answer] |= ports
    return found


def _bits(number: int) -> Iterator[int]:
    """The positions of the bits that are set, from the lowest."""
    while number:
        lowest = number & -number
        yield lowest.bit_length() - 1
        number ^= lowest


def _warning(blocked: _Blocked, policies: dict[Ref, Policy]) -> LintWarning:
    """Point at the Allow if adding the port there is enough, and otherwise at what denies."""
    allow, denial, direction = blocked.allow, blocked.denial, blocked.direction
    verb = "would block" if blocked.audit else "blocks"
    pair = f"the ambient pods {blocked.client} -> {blocked.server}"
    opens = "which opens every TCP port between them"
    if allow.policy and policies[allow.policy].tier in opened_by(denial.step, denial.rule):
        policy = policies[allow.policy]
        blocker = f"{denial.policy.kind} {denial.policy}" if denial.policy else "the default deny of enforce"
        advice = _how_to_allow(policy, _rule_of(policy, allow, direction))
        message = f"allows port {blocked.port} for {pair}, but ztunnel sends that to port {HBONE_PORT}, which {blocker}"
        return LintWarning(policy.ref, path_of(policy, direction, allow.rule), f"{message} {verb}; {advice}, {opens}")

    assert denial.policy is not None  # any Allow opens the default deny of `enforce`
    policy = policies[denial.policy]
    advice = _how_to_spare(policy, _rule_of(policy, denial, direction))
    message = f"{verb} port {HBONE_PORT}, and so all TCP, for {pair}, which may otherwise use port {blocked.port}"
    return LintWarning(policy.ref, path_of(policy, direction, denial.rule), f"{message}; {advice}")


def _rule_of(policy: Policy, answer: Answer, direction: Direction) -> Rule | None:
    return next((rule for rule in policy.rules(direction) if rule.name == answer.rule), None)


def _how_to_allow(policy: Policy, allow: Rule | None) -> str:
    by_service = allow is not None and any(isinstance(peer, ServiceEndpoints) for peer in allow.peers)
    if by_service or policy.tier is Tier.ANNOTATION:  # these cover only a Service's target ports
        return f"add an identity rule that allows TCP port {HBONE_PORT} and names the peers by serviceAccount"
    if allow and Group.PLAINTEXT in allow.exceptions:
        return f"add a rule for TCP port {HBONE_PORT} that does not leave out Plaintext, which ztunnel's links count as"
    return f"add TCP port {HBONE_PORT} to this rule's ports"


def _how_to_spare(policy: Policy, deny: Rule | None) -> str:
    if deny and Group.PLAINTEXT in deny.peers:
        return f"ztunnel's links count as Plaintext, so leave port {HBONE_PORT} or the ambient pods out of this rule"
    if deny:
        return f"leave port {HBONE_PORT} out of this rule, which opens every TCP port between them"
    kind = "a NetworkPolicy" if policy.tier is Tier.NETWORK else "an identity rule"
    return f"allow them TCP port {HBONE_PORT} in {kind}, which opens every TCP port between them"


def _made_up_pods(context: LintContext) -> Iterator[Manifest]:
    """Pods for the ambient Namespaces whose workloads are not known: two plain ones, and each that a policy names."""
    unknown = sorted(name for name in ambient_namespaces(context.snapshot.given) if not context.knows(name))
    if not unknown:
        return
    peers = (peer for placed in context.rules() for peer in placed.rule.peers)
    subjects = (selection for policy in context.policies for selection in policy.subject.any_of)
    named = dict.fromkeys(found for found in (*subjects, *peers) if isinstance(found, Pods | LocalIdentities))
    for number, selection in enumerate([*map(Pods, unknown * 2), *named]):
        pod = made_up_pod(context, selection).pod
        if pod and pod.ref.namespace in unknown:
            metadata = {"name": f"made-up-{number}", "namespace": pod.ref.namespace, "labels": dict(pod.labels)}
            spec = {"serviceAccountName": pod.service_account}
            document = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
            found, _ = read_manifest(document)
            if found:  # a selector may ask for a label that no pod can have
                yield Manifest(found, document)
