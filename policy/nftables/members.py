"""The sets that follow the cluster. Each says what an address contributes, so an event touches only its addresses."""

from collections.abc import Iterable
from enum import Enum

from msgspec import Struct

from policy.cluster import Cluster
from policy.flow import Endpoint
from policy.nftables.syntax import PROTOCOL_NUMBERS, Family
from policy.peers import ByOwner, ServiceEndpoints
from policy.ports import NamedPort, PortRange, resolve


class AnyPeer(Struct, frozen=True):
    peers: tuple[ByOwner, ...]


class AnyNamedPort(Struct, frozen=True):
    ports: tuple[NamedPort, ...]


class Standing(Enum):
    ENROLLED = "enrolled"
    POD = "pods"
    NODE = "nodes"


Criterion = AnyPeer | Standing | AnyNamedPort | ServiceEndpoints


class Members(Struct, frozen=True):
    family: Family
    criterion: Criterion

    @property
    def type(self) -> str:
        with_ports = isinstance(self.criterion, AnyNamedPort | ServiceEndpoints)
        return self.family.address_type + (" . inet_proto . inet_service" if with_ports else "")

    def elements(self, cluster: Cluster, end: Endpoint) -> tuple[str, ...]:
        if end.address.version != self.family.version:
            return ()
        match self.criterion:
            case AnyNamedPort(ports):
                return _with_ports(end, resolve(ports, end.pod.ports if end.pod else ()))
            case ServiceEndpoints(service):
                return _with_ports(end, cluster.service_ports(service, end.address))
            case AnyPeer(peers):
                member = any(peer.matches(end) for peer in peers)
            case Standing.ENROLLED:
                member = end.enrolled
            case Standing.POD:
                member = end.pod is not None
            case Standing.NODE:
                member = end.node is not None
        return (str(end.address),) if member else ()


def _with_ports(end: Endpoint, single_ports: Iterable[PortRange]) -> tuple[str, ...]:
    return tuple(sorted({f"{end.address} . {PROTOCOL_NUMBERS[each.protocol]} . {each.first}" for each in single_ports}))
