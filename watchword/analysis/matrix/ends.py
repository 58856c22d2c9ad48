"""The rows and columns of a matrix: workloads, nodes, ranges of outside addresses, foreign identities and DNS names.

A matrix is about one state of the cluster, and a diff about two. Each state has an evaluator, and an end has its
classes in each. A diff therefore has one list of ends for both states, in which an end may be missing from one.

Policy treats all that one end stands for alike. So a workload becomes several ends if policy tells its replicas apart,
as in `shop/sts/db[db-1,+2]`. A node or a foreign identity does too, if policy tells its addresses apart.

Each DNS name or wildcard in a rule is an end too, but only as a server, and only for the workloads that have a rule
which matches it. To any other it is one of the outside addresses. It may have any of those, so it becomes several ends
if its verdicts depend on which.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from identity.spiffe import SpiffeID
from policy.addresses import Address, AddressSet
from policy.flow import Endpoint
from policy.objects import Node, OtherMesh, Pod, Ref
from policy.peers import DomainName
from watchword.analysis.ambient_paths import has_ztunnel
from watchword.analysis.domain_names import NameableAddresses, patterns_in
from watchword.analysis.foreign_identities import identities_of, spell_identity
from watchword.analysis.matrix.evaluator import EndpointClass, MatrixEvaluator, SubjectRules
from watchword.analysis.matrix.outside import outside_ranges
from watchword.analysis.ranges import describe, networks_of
from watchword.analysis.workloads import Workload

# An end's class for each of its IP versions, in one state of the cluster. It is empty if that state lacks the end.
EndpointClasses = tuple[tuple[int, EndpointClass], ...]
_Range = tuple[AddressSet, Address]  # a range of outside addresses, and one example from it


class EndKind(StrEnum):
    """What an end stands for. Ends are listed in this order."""

    WORKLOAD = "workload"
    NODE = "node"
    OUTSIDE = "outside"
    FOREIGN = "foreign"
    NAME = "name"


@dataclass(frozen=True, eq=False)
class MatrixEnd:
    """One row and column of the matrix. It compares by identity."""

    name: str
    kind: EndKind
    roles: tuple[EndpointClasses, ...]  # its classes in each state of the cluster
    addresses: AddressSet
    namespace: str | None = None
    pods: tuple[str, ...] = ()
    replicated: bool = False  # if so, a connection from this end to itself is one between its replicas
    identity: SpiffeID | None = None  # a foreign identity. With no path, it is any that no rule names
    domain_name: str | None = None  # a wildcard is for the names below it that have no end of their own
    clients: frozenset["MatrixEnd"] = frozenset()  # for a DNS name, the workloads that have a rule for it

    @property
    def example(self) -> Endpoint:
        """An endpoint that policy treats as it does this end, from the last state that has the end."""
        return [endpoint_class for classes in self.roles for _, endpoint_class in classes][-1].example

    def fields(self) -> dict[str, object]:
        """As JSON output shows it."""
        fields: dict[str, object] = {"name": self.name, "kind": self.kind}
        if self.kind is EndKind.WORKLOAD:
            example = self.example
            fields |= {"namespace": self.namespace, "mesh": example.mesh.name.lower(), "pods": self.pods}
            return fields | {"otherMesh": OtherMesh.ISTIO_AMBIENT if has_ztunnel(example) else example.other_mesh}
        if self.domain_name:
            networks = [str(network) for network in networks_of(self.addresses)]
            fields |= {"domainName": self.domain_name, "at": networks if "@" in self.name else None}
            return fields | {"clients": sorted(client.name for client in self.clients)}
        if self.identity:
            fields["trustDomain"] = self.identity.trust_domain
            fields["identity"] = spell_identity(self.identity) if self.identity.path else None
        if self.kind is not EndKind.NODE:
            return fields | {"networks": [str(network) for network in networks_of(self.addresses)]}
        return fields


class _Member(NamedTuple):
    """A pod of a workload, or an address of a node, with its endpoints in each state."""

    name: str
    endpoints: tuple[Sequence[Endpoint], ...]


def ends_of(*judges: MatrixEvaluator) -> list[MatrixEnd]:
    """Every end. `judges` holds the evaluator of each state of the cluster, the old one first."""
    workloads = list(_workloads(judges))
    versions = sorted({version for end in workloads for classes in end.roles for version, _ in classes})
    ranges = [outside_range for version in versions for outside_range in outside_ranges(judges, version)]
    names = _domain_names(judges, workloads, versions)
    return [*workloads, *_nodes(judges), *_outside(judges, ranges), *_foreign(judges, ranges), *names]


def _workloads(evaluators: Sequence[MatrixEvaluator]) -> Iterator[MatrixEnd]:
    states = [{workload.name: workload for workload in evaluator.snapshot.workloads} for evaluator in evaluators]
    given = (manifest.object for evaluator in evaluators for manifest in evaluator.snapshot.given)
    addressed = {obj.ref for obj in given if isinstance(obj, Pod) and obj.addresses}
    for name, workload in sorted({name: workload for state in states for name, workload in state.items()}.items()):
        pods = [_owners(state.get(name), evaluator) for state, evaluator in zip(states, evaluators, strict=True)]
        yield from _grouped(name, workload.ref, _replicas(pods, addressed), evaluators)


def _owners(workload: Workload | None, evaluator: MatrixEvaluator) -> dict[Ref, list[Endpoint]]:
    """The endpoints of each of the workload's pods. A hostNetwork pod counts as its node, and is left out."""
    return {
        pod.ref: owned
        for pod in (workload.pods if workload else ())
        if (owned := [end for end in map(evaluator.cluster.endpoint, pod.addresses) if end.pod == pod])
    }


def _replicas(states: Sequence[dict[Ref, list[Endpoint]]], addressed: set[Ref]) -> Iterator[_Member]:
    """A member for each pod of a workload. `addressed` holds the pods whose addresses were given, and not made up.

    In a state that lacks the pod, another stands in for it: one that only that state has, or else any of its pods. So a
    rollout compares the new pods with the old.
    """
    in_every_state = set(states[0]).intersection(*states)
    substitutes = [state[min(state, key=in_every_state.__contains__)] if state else [] for state in states]
    for ref in sorted(set().union(*states)):
        # Skip an added or removed replica that is just like one in both states, if its address was made up. That
        # address is its only difference, and could show a change that the real cluster would not have.
        may_skip = ref not in in_every_state and ref not in addressed
        if may_skip and any(_has_twin(state, ref, in_every_state) for state in states):
            continue
        endpoints = (state.get(ref, substitute) for state, substitute in zip(states, substitutes, strict=True))
        yield _Member(ref.name, tuple(endpoints))


def _has_twin(state: dict[Ref, list[Endpoint]], ref: Ref, among: Iterable[Ref]) -> bool:
    """Whether the state has this pod, and one `among` the others with the same labels, ServiceAccount and ports."""

    def attributes(pod_ref: Ref) -> object:
        pod = state[pod_ref][0].pod
        return pod and (pod.labels, pod.service_account, pod.ports)

    return ref in state and attributes(ref) in map(attributes, among)


def _nodes(evaluators: Sequence[MatrixEvaluator]) -> Iterator[MatrixEnd]:
    """An end for each node that any state has. It is evaluated in them all, since nodes come and go by themselves."""
    known = {node.ref: node for evaluator in evaluators for node in evaluator.cluster.every(Node)}
    for ref, latest in sorted(known.items()):
        nodes = [evaluator.cluster.get(Node, "", ref.name) or latest for evaluator in evaluators]
        # Rules may tell a node's addresses apart, so each is a member, with the first address of the other IP version.
        primary = {address.version: address for address in reversed(latest.addresses)}
        members = []
        for address in latest.addresses:
            addresses = (primary | {address.version: address}).values()
            endpoints = tuple([Endpoint(own, node=node) for own in addresses] for node in nodes)
            members.append(_Member(str(address), endpoints))
        yield from _grouped(ref.name, ref, members, evaluators)


def _outside(evaluators: Sequence[MatrixEvaluator], ranges: Sequence[_Range]) -> Iterator[MatrixEnd]:
    for addresses, example in ranges:
        yield MatrixEnd(describe(addresses), EndKind.OUTSIDE, _outside_classes(evaluators, [example], None), addresses)


def _foreign(evaluators: Sequence[MatrixEvaluator], ranges: Sequence[_Range]) -> Iterator[MatrixEnd]:
    domains = [
        domain for evaluator in evaluators for domain in evaluator.cluster.federation.domains if domain.bundle.roots
    ]
    for name in sorted({domain.ref.name for domain in domains}):
        networks = AddressSet.union(domain.networks for domain in domains if domain.ref.name == name)
        own = [(addresses, example) for addresses, example in ranges if example in networks]
        if not own:
            continue
        rules = (rule for evaluator in evaluators for rule in evaluator.rules)
        for identity in identities_of(name, rules, evaluators[-1].cluster.trust_domain):
            yield from _ends_of_identity(identity, own, evaluators)


def _ends_of_identity(
    identity: SpiffeID, ranges: Sequence[_Range], evaluators: Sequence[MatrixEvaluator]
) -> Iterator[MatrixEnd]:
    """One end for a foreign identity, or several if rules tell its addresses of one IP version apart."""
    alike = defaultdict[tuple[EndpointClasses, ...], list[_Range]](list)
    for addresses, example in ranges:
        alike[_outside_classes(evaluators, [example], identity)].append((addresses, example))
    whole = len(alike) == len({example.version for _, example in ranges})
    for group in [ranges] if whole else list(alike.values()):
        addresses = AddressSet.union(part for part, _ in group)
        name = spell_identity(identity) + ("" if whole else f"@{describe(addresses)}")
        classes = _outside_classes(evaluators, [example for _, example in group], identity)
        yield MatrixEnd(name, EndKind.FOREIGN, classes, addresses, identity=identity)


def _domain_names(
    evaluators: Sequence[MatrixEvaluator], workloads: Sequence[MatrixEnd], versions: Sequence[int]
) -> Iterator[MatrixEnd]:
    written_for = defaultdict[DomainName, set[MatrixEnd]](set)
    for workload in workloads:
        for pattern in patterns_in(rule for _, egress in _egress_of([workload]) for rule in egress.rules):
            written_for[DomainName(pattern)].add(workload)
    nameable = NameableAddresses(*(evaluator.cluster for evaluator in evaluators))
    for pattern in sorted(peer.pattern for peer in written_for):
        clients = frozenset(end for peer, ends in written_for.items() if peer.matches_name(pattern) for end in ends)
        rules = [rule for _, egress in _egress_of(clients) for rule in egress.rules]
        ranges = [(addresses, example) for addresses, example in nameable.ranges(rules) if example.version in versions]
        yield from _ends_of_name(pattern, clients, ranges, evaluators)


def _egress_of(ends: Iterable[MatrixEnd]) -> set[tuple[int, SubjectRules]]:
    """The egress rules of these ends, each with the number of its state."""
    return {(state, own.egress) for end in ends for state, classes in enumerate(end.roles) for _, own in classes}


def _ends_of_name(
    pattern: str, clients: frozenset[MatrixEnd], ranges: Sequence[_Range], evaluators: Sequence[MatrixEvaluator]
) -> Iterator[MatrixEnd]:
    """One end for a DNS name, or several if its clients' verdicts differ among its addresses of one IP version."""

    def classes_at(examples: Sequence[Address]) -> tuple[EndpointClasses, ...]:
        return tuple(_classes_of([Endpoint(at, names=(pattern,)) for at in examples], each) for each in evaluators)

    senders = list(_egress_of(clients))
    alike = defaultdict[object, list[_Range]](list)
    for addresses, example in ranges:
        in_state = [own for classes in classes_at([example]) for _, own in classes]
        verdicts = (egress.toward(in_state[state]) for state, egress in senders)
        alike[example.version, *(frozenset(each.parts) for each in verdicts)].append((addresses, example))
    whole = len(alike) == len({example.version for _, example in ranges})
    # A node may have the same name, and then a final dot tells them apart.
    spelt = f"{pattern}." if any(each.cluster.get(Node, "", pattern) for each in evaluators) else pattern
    for group in [ranges] if whole and ranges else list(alike.values()):
        addresses = AddressSet.union(part for part, _ in group)
        name = spelt if whole else f"{spelt}@{describe(addresses)}"
        classes = classes_at([example for _, example in group])
        yield MatrixEnd(name, EndKind.NAME, classes, addresses, domain_name=pattern, clients=clients)


def _outside_classes(
    evaluators: Sequence[MatrixEvaluator], addresses: Sequence[Address], identity: SpiffeID | None
) -> tuple[EndpointClasses, ...]:
    """The classes of outside addresses in each state. Where a state distrusts the identity, it is Anonymous."""

    def endpoint(evaluator: MatrixEvaluator, address: Address) -> Endpoint:
        federation = evaluator.cluster.federation
        bundle = identity and federation.bundle_of(identity.trust_domain, address)
        proved = identity if bundle and bundle.roots else None
        return Endpoint(address, identity=proved, federated=address in federation.networks)

    return tuple(
        _classes_of([endpoint(evaluator, address) for address in addresses], evaluator) for evaluator in evaluators
    )


def _grouped(
    name: str, ref: Ref, members: Iterable[_Member], evaluators: Sequence[MatrixEvaluator]
) -> Iterator[MatrixEnd]:
    """One end for all the members, or several if policy can tell them apart."""
    groups = defaultdict[tuple[EndpointClasses, ...], list[_Member]](list)
    for member in members:
        groups[tuple(map(_classes_of, member.endpoints, evaluators))].append(member)
    for classes, group in groups.items():
        others = f",+{len(group) - 1}" if group[1:] else ""
        own_name = name if len(groups) == 1 else f"{name}[{group[0].name}{others}]"
        addresses = AddressSet.of(end.address for member in group for state in member.endpoints for end in state)
        if ref.kind == "Node":
            yield MatrixEnd(own_name, EndKind.NODE, classes, addresses)
        else:
            pods = tuple(member.name for member in group)
            yield MatrixEnd(
                own_name, EndKind.WORKLOAD, classes, addresses, ref.namespace, pods, replicated=ref.kind != "Pod"
            )


def _classes_of(endpoints: Iterable[Endpoint], evaluator: MatrixEvaluator) -> EndpointClasses:
    return tuple(sorted({end.address.version: evaluator.class_of(end) for end in endpoints}.items()))
