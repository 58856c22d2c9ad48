"""The rows and columns of a matrix: workloads, nodes, and ranges of outside addresses.

Each state of the cluster has a judge: one for a matrix, and two for a difference. An end has its roles in each.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from policy.addresses import AddressSet
from policy.flow import Endpoint
from policy.objects import Node, Pod, Ref
from watchword.matrix.judge import Judge, Role
from watchword.matrix.outside import describe, networks_of, outside_ranges
from watchword.snapshot import Workload

# By IP version. None at all in a state that lacks the end.
Roles = tuple[tuple[int, Role], ...]


class Kind(StrEnum):
    WORKLOAD = "workload"
    NODE = "node"
    OUTSIDE = "outside"


@dataclass(frozen=True, eq=False)
class End:
    name: str
    kind: Kind
    roles: tuple[Roles, ...]
    addresses: AddressSet
    namespace: str | None = None
    pods: tuple[str, ...] = ()
    replicated: bool = False  # if so, a connection from this end to itself is one between its replicas

    @property
    def example(self) -> Endpoint:
        """One that policy treats as it does this end, in the last state that has the end."""
        return [role for roles in self.roles for _, role in roles][-1].example

    def fields(self) -> dict[str, object]:
        """As JSON output shows it."""
        fields: dict[str, object] = {"name": self.name, "kind": self.kind}
        if self.kind is Kind.WORKLOAD:
            return fields | {"namespace": self.namespace, "mesh": self.example.mesh.name.lower(), "pods": self.pods}
        if self.kind is Kind.OUTSIDE:
            return fields | {"networks": [str(network) for network in networks_of(self.addresses)]}
        return fields


class _Member(NamedTuple):
    """A pod of a workload, or an address of a node, with its endpoints in each state."""

    name: str
    endpoints: tuple[Sequence[Endpoint], ...]


def ends_of(*judges: Judge) -> list[End]:
    workloads = list(_workloads(judges))
    versions = sorted({version for end in workloads for roles in end.roles for version, _ in roles})
    return [*workloads, *_nodes(judges), *(end for version in versions for end in _outside(judges, version))]


def _workloads(judges: Sequence[Judge]) -> Iterator[End]:
    states = [{each.name: each for each in judge.snapshot.workloads} for judge in judges]
    given = (each.object for judge in judges for each in judge.snapshot.given)
    addressed = {each.ref for each in given if isinstance(each, Pod) and each.addresses}
    for name, workload in sorted({name: each for state in states for name, each in state.items()}.items()):
        pods = [_owners(state.get(name), judge) for state, judge in zip(states, judges, strict=True)]
        yield from _alike(name, workload.ref, _replicas(pods, addressed), judges)


def _owners(workload: Workload | None, judge: Judge) -> dict[Ref, list[Endpoint]]:
    """The pods that own an address. A hostNetwork pod owns none, and counts as its node."""
    return {
        pod.ref: owned
        for pod in (workload.pods if workload else ())
        if (owned := [end for end in map(judge.cluster.endpoint, pod.addresses) if end.pod == pod])
    }


def _replicas(states: Sequence[dict[Ref, list[Endpoint]]], addressed: set[Ref]) -> Iterator[_Member]:
    """A pod that a state lacks is compared with one that only that state has, or else with any of its pods."""
    lasting = set(states[0]).intersection(*states)
    spares = [state[min(state, key=lasting.__contains__)] if state else [] for state in states]
    for ref in sorted(set().union(*states)):
        # One more replica like the others differs only by an address, which proves nothing if it was made up.
        if ref in lasting or ref in addressed or not any(_has_twin(state, ref, lasting) for state in states):
            yield _Member(ref.name, tuple(state.get(ref, spare) for state, spare in zip(states, spares, strict=True)))


def _has_twin(state: dict[Ref, list[Endpoint]], ref: Ref, among: Iterable[Ref]) -> bool:
    def looks(each: Ref) -> object:
        pod = state[each][0].pod
        return pod and (pod.labels, pod.service_account, pod.ports)

    return ref in state and looks(ref) in map(looks, among)


def _nodes(judges: Sequence[Judge]) -> Iterator[End]:
    """Nodes come and go, or are made up, whatever the policy. So one that any state has is judged in them all."""
    known = {node.ref: node for judge in judges for node in judge.cluster.every(Node)}
    for ref, latest in sorted(known.items()):
        nodes = [judge.cluster.get(Node, "", ref.name) or latest for judge in judges]
        primary = {address.version: address for address in reversed(latest.addresses)}
        members = []
        for address in latest.addresses:
            addresses = (primary | {address.version: address}).values()
            endpoints = tuple([Endpoint(each, node=node) for each in addresses] for node in nodes)
            members.append(_Member(str(address), endpoints))
        yield from _alike(ref.name, ref, members, judges)


def _outside(judges: Sequence[Judge], version: int) -> Iterator[End]:
    for addresses, example in outside_ranges(judges, version):
        roles = tuple(_roles([Endpoint(example)], judge) for judge in judges)
        yield End(describe(addresses), Kind.OUTSIDE, roles, addresses)


def _alike(name: str, ref: Ref, members: Iterable[_Member], judges: Sequence[Judge]) -> Iterator[End]:
    """One end for all the members, or several if policy can tell them apart."""
    groups = defaultdict[tuple[Roles, ...], list[_Member]](list)
    for member in members:
        groups[tuple(map(_roles, member.endpoints, judges))].append(member)
    for roles, group in groups.items():
        others = f",+{len(group) - 1}" if group[1:] else ""
        own_name = name if len(groups) == 1 else f"{name}[{group[0].name}{others}]"
        addresses = AddressSet.of(end.address for member in group for state in member.endpoints for end in state)
        if ref.kind == "Node":
            yield End(own_name, Kind.NODE, roles, addresses)
        else:
            pods = tuple(member.name for member in group)
            yield End(own_name, Kind.WORKLOAD, roles, addresses, ref.namespace, pods, replicated=ref.kind != "Pod")


def _roles(endpoints: Iterable[Endpoint], judge: Judge) -> Roles:
    return tuple(sorted({end.address.version: judge.role_of(end) for end in endpoints}.items()))
