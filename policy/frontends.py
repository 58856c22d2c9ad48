"""The addresses and ports behind which a node translates connections: those of Services, and host ports."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from policy import spans
from policy.addresses import Address, AddressSet, Network
from policy.flow import Endpoint
from policy.index import Index
from policy.objects import Pod, Service, ServiceCIDR, ServicePort
from policy.ports import Protocol
from policy.spans import Spans


class Frontend(NamedTuple):
    place: Address | str | None  # an address; or a node's name, for its addresses; or None, for every node's
    protocol: Protocol
    port: int


class ServiceTarget(NamedTuple):
    service: Service
    port: ServicePort
    external: bool  # reached by anything but a cluster IP


class PodTarget(NamedTuple):
    pod: Pod
    port: int


Target = ServiceTarget | PodTarget


class Region(NamedTuple):
    addresses: AddressSet
    ports: Spans | None  # None: all


class Frontends:
    def __init__(self, service_networks: Iterable[Network]) -> None:
        self._configured = tuple(service_networks)
        self._declared = Index[Network, ServiceCIDR]()
        self._cluster_addresses = Index[Address, Service]()
        self._targets = Index[Frontend, Target]()
        self._networks: AddressSet | None = None
        self._regions: tuple[frozenset[Address], tuple[Region, ...]] | None = None

    def file(self, each: Pod | Service | ServiceCIDR, *, present: bool) -> None:
        if isinstance(each, ServiceCIDR):
            self._declared.file(each.networks, each.ref, each if present else None)
            self._networks = self._regions = None
            return
        if isinstance(each, Service):
            self._cluster_addresses.file(each.cluster_addresses, each.ref, each if present else None)
        for frontend, target in frontends_of(each):
            self._targets.file([frontend], each.ref, target if present else None)
            self._regions = None

    def target(self, end: Endpoint, protocol: Protocol, port: int) -> Target | None:
        places = (end.address, end.node.ref.name, None) if end.node else (end.address,)
        for place in places:
            if targets := self._targets[Frontend(place, protocol, port)]:
                return min(targets, key=_precedence)
        return None

    def is_unowned(self, address: Address) -> bool:
        """Whether an address is in the Service networks, and no known Service has it."""
        return address in self._service_networks() and not self._cluster_addresses[address]

    def tcp_regions(self, node_addresses: frozenset[Address]) -> tuple[Region, ...]:
        """A short description that covers every TCP frontend, and seldom changes. It may cover more."""
        if self._regions is None or self._regions[0] != node_addresses:
            networks = self._service_networks()
            tcp = [each for each in self._targets.keys() if each.protocol is Protocol.TCP]  # noqa: SIM118
            on_nodes = [each.port for each in tcp if not isinstance(each.place, Address)]
            elsewhere = [
                (each.place, each.port)
                for each in tcp
                if isinstance(each.place, Address) and each.place not in networks
            ]
            regions = (
                Region(networks, None),
                Region(AddressSet.of(node_addresses), spans.merge((port, port) for port in on_nodes)),
                Region(AddressSet.of(at for at, _ in elsewhere), spans.merge((port, port) for _, port in elsewhere)),
            )
            self._regions = node_addresses, tuple(region for region in regions if region.ports != ())
        return self._regions[1]

    def _service_networks(self) -> AddressSet:
        if self._networks is None:
            self._networks = AddressSet.of([*self._configured, *self._declared.keys()])
        return self._networks


def frontends_of(each: Pod | Service) -> Iterator[tuple[Frontend, Target]]:
    if isinstance(each, Pod):
        for host in () if each.host_network or each.finished else each.host_ports:
            yield Frontend(host.address or each.node, host.protocol, host.number), PodTarget(each, host.container_port)
        return
    for port in each.ports:
        protocol = port.target.protocol or Protocol.TCP
        for address in each.cluster_addresses:
            yield Frontend(address, protocol, port.number), ServiceTarget(each, port, external=False)
        for address in (*each.external_addresses, *each.balancer_addresses):
            yield Frontend(address, protocol, port.number), ServiceTarget(each, port, external=True)
        if port.node_port:
            yield Frontend(None, protocol, port.node_port), ServiceTarget(each, port, external=True)


def _precedence(target: Target) -> tuple[bool, str]:
    """Anyone can write another Service's cluster IP as an external address. Its true owner comes first."""
    if isinstance(target, PodTarget):
        return True, str(target.pod.ref)
    return target.external, str(target.service.ref)
