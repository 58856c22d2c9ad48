"""Finds policies that block port 15008 between two ambient pods which they mean to let talk.

ztunnel sends all TCP between such pods to that port, so it is the only one that the tables see. Two pods are meant to
talk if both directions would allow one of the server's ports, were the pods enrolled. That is asked for today, and for
when audit mode is enforced.

Pairs are not tried one by one. Each pod's rules tell only a few sets of peers apart, and one peer of each set is
decided. Only in a set that is blocked are the peers searched for one whose own rules allow the connection too.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, reduce
from operator import or_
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


class _Allowed(NamedTuple):
    """The TCP ports that one answer allows a subject with some of its peers."""

    peers: int
    answer: Answer
    ports: PortSet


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
    is_audited = any(group.rules(direction).audits for group in groups for direction in Direction)
    for audit in (False, True) if is_audited else (False,):
        finder = _BlockFinder(context, groups, audit)
        for blocked in (found for direction in Direction for found in finder.find(direction)):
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
    """Searches one state: today's, or with `audit` that once audit mode is enforced.

    A set of groups is an integer here, with a bit for each index into `groups`.
    """

    def __init__(self, context: LintContext, groups: Sequence[_Alike], audit: bool) -> None:
        self._cluster, self._groups, self._audit = context.cluster, groups, audit
        self._having = defaultdict[int, int](int)  # the groups that have each peer bit
        self._with_ports = defaultdict[PortSet, int](int)
        for index, group in enumerate(groups):
            self._with_ports[group.ports] |= 1 << index
            for bit in _bits(group.kind.traits):
                self._having[bit] |= 1 << index
        self._serving_any = cache(lambda ports: sum(some for own, some in self._with_ports.items() if own & ports))
        self._allowed = {side: [list(self._allows(group, side)) for group in groups] for side in Direction}

    def find(self, direction: Direction) -> Iterator[_Blocked]:
        """An example for each group of subjects, each set of its peers, and each rule that allows them a port."""
        willing = None
        for index, subject in enumerate(self._groups):
            for allowed in self._allowed[direction][index]:
                denial = self._at_hbone_port(subject, self._example(allowed.peers, subject), direction)
                if not denial.allowed:
                    willing = willing or self._willing(direction.opposite)
                    example = self._talking(subject, allowed.peers & willing(index), allowed.ports, direction)
                    if example:
                        yield _Blocked(*example, direction, allowed.answer, denial, self._audit)

    def _allows(self, subject: _Alike, direction: Direction) -> Iterator[_Allowed]:
        """Split the peers into the sets that the subject's rules treat alike, and decide one peer of each."""
        rules, parts = subject.rules(direction), [(1 << len(self._groups)) - 1]
        for bit in _bits(rules.mask):
            having = self._having[bit]
            parts = [piece for part in parts for piece in (part & having, part & ~having) if piece]
        for peers in parts:
            for answer, ports in _allowed_tcp(rules, self._example(peers, subject), self._audit).items():
                if direction is Direction.EGRESS and (servers := peers & self._serving_any(ports)):
                    yield _Allowed(servers, answer, ports)
                elif direction is Direction.INGRESS and ports & subject.ports:
                    yield _Allowed(peers, answer, ports)

    def _example(self, peers: int, subject: _Alike) -> _Alike:
        candidates = (self._groups[index] for index in _bits(peers))
        return next((group for group in candidates if group is not subject), subject)

    def _at_hbone_port(self, subject: _Alike, peer: _Alike, direction: Direction) -> Answer:
        """A group of one pod, with itself as the peer, gets the step `self`, which allows."""
        client, server = (peer, subject) if direction is Direction.INGRESS else (subject, peer)
        link = Flow.new(client.pods[0][1], server.pods[-1][1], Protocol.TCP, HBONE_PORT)
        return decide(self._cluster, link, direction, audit=self._audit)

    def _willing(self, direction: Direction) -> Callable[[int], int]:
        """A function from a group's index to the groups that allow it something in this direction.

        It reads a column from a table of binary digits, which has a row for the peers that each group allows.
        """
        width = len(self._groups)
        rows = (reduce(or_, (allowed.peers for allowed in own), 0) for own in reversed(self._allowed[direction]))
        table = "".join(f"{row:0{width}b}" for row in rows)
        return lambda index: int(table[width - 1 - index :: width], 2)

    def _talking(
        self, subject: _Alike, peers: int, ports: PortSet, direction: Direction
    ) -> tuple[str, str, int] | None:
        """A client, a server and one of these ports, for the first of the peers whose own rules allow one."""
        for peer in (self._groups[index] for index in _bits(peers)):
            if peer is subject and len(peer.pods) == 1:
                continue
            client, server = (peer, subject) if direction is Direction.INGRESS else (subject, peer)
            for own in _allowed_tcp(peer.rules(direction.opposite), subject, self._audit).values():
                common = ports & server.ports & own
                if common:
                    return client.pods[0][0], server.pods[-1][0], common.ranges()[0].first
        return None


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
