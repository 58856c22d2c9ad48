"""Decides one direction of a connection on every port, once for all the ends that policy treats alike.

To ask `decide` about each pair of pods on each port would take far too long. The verdicts still all come from `decide`,
but three things cut down the number of questions:

- Subjects. Pods that the same policies select, and that agree in their mesh label, proxy and named ports, treat
  every peer in the same way. They share one SubjectRules for each direction.
- Peers. Those rules look at only some of a peer's bits (see peer_bits.py). SubjectRules caches its verdicts under just
  those bits, so peers that differ only in other ways share an entry.
- Ports. The rules that could match a peer divide the ports into a few sets, each of which they treat alike. `decide` is
  asked about one port of each set. Between two ambient pods it is asked about port 15008 for every set of TCP ports.

An EndpointClass holds an endpoint's bits and its two SubjectRules. So endpoints of one class are interchangeable, as
subjects and as peers. The verdicts from `a` to `b` are `a.egress.toward(b)` and `b.ingress.toward(a)`.

EndpointClass, SubjectRules and PortVerdicts are interned: equal ones are the same object. They therefore compare and
hash by identity, which makes them cheap keys for grid.py.

One evaluator serves one state of the cluster. `matrix` has one, and `diff` has two.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from policy.cluster import Cluster, policies_of
from policy.decide import Answer, Step, is_audited
from policy.federation import HBONE_PORT
from policy.flow import Direction, Endpoint
from policy.objects import Pod
from policy.peers import ServiceEndpoints
from policy.ports import NamedPort, PortRange, Protocol, resolve
from policy.rules import Policy, Rule
from watchword.analysis.ambient_paths import AmbientPath, ambient_path, enforced_answer
from watchword.analysis.foreign_identities import flow_of, lacks_server
from watchword.analysis.matrix.peer_bits import PeerBits, mesh_bits, questions_of
from watchword.analysis.matrix.ports import PortSet, partition
from watchword.analysis.snapshot import Snapshot

_HBONE_PORT_SET = PortSet.of([PortRange(Protocol.TCP, HBONE_PORT, HBONE_PORT)])


class Verdict(NamedTuple):
    """One direction's answer for some set of ports."""

    answer: Answer
    audited: Answer  # the answer if everything in audit mode were enforced
    mtls: bool
    ambient: AmbientPath | None = None


@dataclass(frozen=True, eq=False)
class PortVerdicts:
    """One direction's verdict on every port. Make these with `_interned`, since they compare by identity."""

    parts: tuple[tuple[Verdict, PortSet], ...]
    shut: bool  # no port is allowed


@cache
def _interned(parts: tuple[tuple[Verdict, PortSet], ...]) -> PortVerdicts:
    return PortVerdicts(parts, shut=not any(verdict.answer.allowed for verdict, _ in parts))


@dataclass(frozen=True, eq=False)
class EndpointClass:
    """All the endpoints that policy treats alike, both as subjects and as peers."""

    example: Endpoint
    traits: int  # its peer bits
    egress: "SubjectRules"
    ingress: "SubjectRules"


class MatrixEvaluator:
    """Sorts the endpoints of one snapshot into classes."""

    def __init__(self, snapshot: Snapshot, *, enforce: bool = False, true_ports: bool = False) -> None:
        """With `enforce`, everything in audit mode is treated as enforced.

        With `true_ports`, TCP between two ambient pods is decided as if they were enrolled: at its own port, and under
        mTLS. That is what the policies' author means, and not what is enforced.
        """
        self.true_ports = true_ports
        self.snapshot, self.cluster, self.enforce = snapshot, snapshot.cluster, enforce
        ends = (self.cluster.endpoint(address) for pod in self.cluster.every(Pod) for address in pod.addresses)
        policies = {policy.ref: policy for end in ends for policy in _policies_for(self.cluster, end)}
        self.rules = [rule for policy in policies.values() for rule in (*policy.ingress, *policy.egress)]
        self.traits = PeerBits(self.cluster, self.rules)  # `rules` has only those of policies that select some pod
        self._named_ports = self.traits.mask(
            question for question in questions_of(self.rules) if isinstance(question, NamedPort)
        )
        self._subject_rules: dict[Hashable, SubjectRules] = {}
        self._classes: dict[Hashable, EndpointClass] = {}

    @property
    def audits(self) -> bool:
        """Whether anything about an endpoint that has been classified so far is audited and not enforced."""
        return any(rules.audits for rules in self._subject_rules.values())

    def class_of(self, end: Endpoint) -> EndpointClass:
        bits = self.traits.of(end)
        key = bits, self._rules_for(end, bits, Direction.EGRESS), self._rules_for(end, bits, Direction.INGRESS)
        return self._classes.setdefault(key, EndpointClass(end, *key))

    def _rules_for(self, end: Endpoint, bits: int, direction: Direction) -> "SubjectRules":
        selecting = _policies_for(self.cluster, end)
        policies = [policy for policy in selecting if policy.rules(direction) or direction in policy.isolates]
        # An ingress rule's named ports resolve on the subject, so subjects that number them differently cannot share.
        key = direction, end.mesh, mesh_bits(end), bits & self._named_ports, *(policy.ref for policy in policies)
        if key not in self._subject_rules:
            self._subject_rules[key] = SubjectRules(self, end, direction, policies)
        return self._subject_rules[key]


class SubjectRules:
    """How the pods that the same policies select treat their peers, in one direction. `judge` is the evaluator."""

    def __init__(
        self, judge: MatrixEvaluator, subject: Endpoint, direction: Direction, policies: Sequence[Policy]
    ) -> None:
        self._evaluator, self._direction = judge, direction
        # The steps `self` and `node` let a pod reach itself, and a node its own pods. Neither holds for a workload as a
        # whole, whose replicas are different pods on different nodes. So give the subject another UID, and no node.
        self._subject = replace(subject, pod=subject.pod and replace(subject.pod, uid="replica", node=""))
        self.rules = [rule for policy in policies for rule in policy.rules(direction)]
        self._rules = [(rule, judge.traits.needed_by(rule)) for rule in self.rules]
        self.mask = judge.traits.mask(questions_of(self.rules))  # the peer bits that its verdicts depend on
        self._verdicts: dict[int, PortVerdicts] = {}
        self.audits = not judge.enforce and is_audited(subject.mesh, policies)

    def toward(self, peer: EndpointClass) -> PortVerdicts:
        """The verdicts on every port for this peer. They are cached."""
        visible_bits = peer.traits & self.mask
        verdicts = self._verdicts.get(visible_bits)
        if verdicts is None:
            verdicts = self._verdicts[visible_bits] = self._decide(peer)
        return verdicts

    def _decide(self, peer: EndpointClass) -> PortVerdicts:
        cluster, direction = self._evaluator.cluster, self._direction
        ends = self._subject, peer.example
        source, destination = ends if direction is Direction.EGRESS else reversed(ends)
        rules = (rule for rule, needed in self._rules if needed is None or needed & peer.traits)
        found = defaultdict[Verdict, PortSet](PortSet)
        for ports in partition(frozenset(port_sets_of(rules, cluster, destination))):
            sample = ports.ranges()[0]
            flow = flow_of(source, destination, sample.protocol, sample.first)
            if direction is Direction.EGRESS and lacks_server(flow):
                closed = _closed_by_federation(cluster, destination)
                found[Verdict(closed, closed, flow.mtls)] |= ports
                continue
            path = ambient_path(cluster, flow)
            if path is AmbientPath.ZTUNNEL and self._evaluator.true_ports:
                flow, path = replace(flow, mtls=True), None
            answer = enforced_answer(cluster, flow, direction, path, audit=self._evaluator.enforce)
            audited = enforced_answer(cluster, flow, direction, path, audit=True) if self.audits else answer
            found[Verdict(answer, audited, flow.mtls, path)] |= ports
        return _interned(tuple(found.items()))


def _closed_by_federation(cluster: Cluster, destination: Endpoint) -> Answer:
    """The denial of an enrolled pod's TCP to a federated address where the server has no certificate.

    That connection would go by HBONE, so it fails whatever policy says.
    """
    domain = next(domain for domain in cluster.federation.domains if destination.address in domain.networks)
    return Answer(False, Step.DEFAULT, domain.ref)


def port_sets_of(rules: Iterable[Rule], cluster: Cluster, destination: Endpoint) -> Iterable[PortSet]:
    """Each set of the destination's ports that some rule, or the proxy, treats differently from the rest."""
    if cluster.federation.ambient is not None:
        yield _HBONE_PORT_SET
    for rule in rules:
        if rule.ports:
            yield PortSet.of(resolve(rule.ports, destination.pod.ports if destination.pod else ()))
        for peer in (*rule.peers, *rule.exceptions):
            if isinstance(peer, ServiceEndpoints):
                yield PortSet.of(cluster.service_ports(peer.service, destination.address))


def _policies_for(cluster: Cluster, end: Endpoint) -> list[Policy]:
    return list(policies_of(cluster.policies_for(end))) if end.pod else []
