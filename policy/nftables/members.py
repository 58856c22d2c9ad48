"""The member sets: nftables sets whose elements follow the cluster, such as the pods that a rule names as its peers.

Each is defined by a criterion. This module says what elements a criterion gives one endpoint, and
policy.nftables.set_membership applies that to the whole cluster.
"""

from collections.abc import Collection, Iterable
from enum import Enum

from msgspec import Struct

from policy.flow import Endpoint
from policy.nftables.syntax import PROTOCOL_NUMBERS, Family
from policy.objects import Ref
from policy.peers import ByOwner, DomainName, LocalIdentities, Pods, ServiceEndpoints
from policy.ports import NamedPort, PortRange, resolve

# An element is an address and then a suffix. The suffix is a protocol and a port, such as " . 6 . 80", or is empty in a
# set of plain addresses.
Suffixes = Collection[str]
_ADDRESS_ONLY = ("",)


class AnyPeer(Struct, frozen=True):
    """The addresses of the pods and nodes that any of these peers matches."""

    peers: tuple[ByOwner, ...]


class AnyNamedPort(Struct, frozen=True):
    """The address, protocol and number of every port that a pod declares under one of these names."""

    ports: tuple[NamedPort, ...]


class LookedUp(Struct, frozen=True):
    """The addresses that one pod has been given for any of these names. policy.nftables.name_sets keeps such sets."""

    pod: Ref
    names: tuple[DomainName, ...]


class AddressClass(Enum):
    """The addresses of all enrolled pods, ambient pods, pods or nodes. The value begins the set's name."""

    ENROLLED = "enrolled"
    AMBIENT = "ambient"
    POD = "pods"
    NODE = "nodes"


# The criteria that treat two endpoints of a namespace alike if they have the same `equivalence_key`.
ByEquivalence = AnyPeer | AddressClass | AnyNamedPort
Criterion = ByEquivalence | ServiceEndpoints | LookedUp


class MemberSet(Struct, frozen=True):
    """The definition of one member set."""

    family: Family
    criterion: Criterion

    @property
    def type(self) -> str:
        with_ports = isinstance(self.criterion, AnyNamedPort | ServiceEndpoints)
        return self.family.address_type + (" . inet_proto . inet_service" if with_ports else "")


def equivalence_key(end: Endpoint) -> tuple[object, ...]:
    """Everything that a ByEquivalence criterion may read of an endpoint, besides its namespace. Replicas share a key.

    If a criterion comes to read anything more, that must be added here.
    """
    pod = end.pod
    if pod:
        own, namespace = pod.labels, end.namespace_labels
        # The None separates the pod's labels from its namespace's.
        labels = *own, *own.values(), None, *namespace, *namespace.values()
        return pod.service_account, pod.ports, end.enrolled, end.ambient, *labels
    # The None tells a claimed address from that of a Node with no labels.
    return (*end.node.labels, *end.node.labels.values()) if end.node else (None,)


def may_match_namespace(criterion: ByEquivalence, neighbour: Endpoint) -> bool:
    """Whether the criterion may match anything in the namespace that `neighbour` is in."""
    if not isinstance(criterion, AnyPeer):
        return True
    for peer in criterion.peers:
        if not isinstance(peer, Pods | LocalIdentities) or peer.matches_namespace(neighbour):
            return True
    return False


def suffixes(criterion: ByEquivalence, end: Endpoint) -> Suffixes:
    """The suffix of each element that an endpoint has in the criterion's set. There are none if it is not a member."""
    if isinstance(criterion, AnyPeer):
        for peer in criterion.peers:
            if peer.matches(end):
                return _ADDRESS_ONLY
        return ()
    if isinstance(criterion, AnyNamedPort):
        return port_suffixes(resolve(criterion.ports, end.pod.ports if end.pod else ()))
    match criterion:
        case AddressClass.ENROLLED:
            member = end.enrolled
        case AddressClass.AMBIENT:
            member = end.ambient
        case AddressClass.POD:
            member = end.pod is not None
        case AddressClass.NODE:
            member = end.of_a_node
    return _ADDRESS_ONLY if member else ()


def port_suffixes(single_ports: Iterable[PortRange]) -> set[str]:
    return {f" . {PROTOCOL_NUMBERS[port.protocol]} . {port.first}" for port in single_ports}
