"""Frontends: the addresses and ports that a node translates to a pod's. Services have them, and so do host ports.

A tunnel has to know its peer, so the proxy picks an endpoint itself in place of kube-proxy. `Frontends.regions` tells
a pod's capture which SYNs to hold for that, and `Frontends.target` says what a held SYN was aimed at.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from policy import spans
from policy.addresses import Address, AddressSet, Network
from policy.flow import Endpoint
from policy.index import Index
from policy.objects import Pod, Service, ServiceCIDR, ServicePort
from policy.ports import Protocol
from policy.spans import Spans


class ServiceTarget(NamedTuple):
    """The port of a Service that a frontend leads to."""

    service: Service
    port: ServicePort
    external: bool  # reached by anything but a cluster IP


class PodTarget(NamedTuple):
    """The pod and container port that a host port leads to."""

    pod: Pod
    port: int


Target = ServiceTarget | PodTarget


class Region(NamedTuple):
    """Every combination of some addresses and some ports."""

    addresses: AddressSet
    ports: Spans | None  # None: all


class Frontends:
    """The cluster's frontends.

    A Service is indexed by address and by node port, never by address and port together: a tenant could make that
    product huge.
    """

    def __init__(self, service_networks: Iterable[Network]) -> None:
        self._configured = tuple(service_networks)
        self._declared = Index[Network, ServiceCIDR]()
        self._services_at = Index[Address, Service]()
        self._node_ports = Index[tuple[Protocol, int], Service]()
        self._host_ports = Index[tuple[str, Protocol, int], Pod]()  # by node, protocol and port
        # The caches of `service_networks`, `regions` and `regions_on`.
        self._networks: AddressSet | None = None
        self._regions: tuple[frozenset[Address], tuple[Region, ...]] | None = None
        self._regions_on: tuple[AddressSet, tuple[Region, ...]] | None = None

    def update(self, each: Pod | Service | ServiceCIDR, *, present: bool) -> None:
        """Add an object's frontends, or remove them."""
        match each:
            case ServiceCIDR() as cidr:
                self._declared.update(cidr.networks, cidr, present=present)
                self._networks = None
            case Service(cluster_addresses=[_, *_]) as service:  # kube-proxy ignores one that has no cluster IP
                self._services_at.update(service.addresses, service, present=present)
                node_ports = [(port.protocol, port.node_port) for port in service.ports if port.node_port]
                self._node_ports.update(node_ports, service, present=present)
                if not node_ports and all(address in self.service_networks() for address in service.addresses):
                    return  # like most Services, it lies within the Service networks, so `regions` is unchanged
            case Pod(host_ports=[_, *_], host_network=False, finished=False) as pod:
                host_ports = [(pod.node, port.protocol, port.number) for port in pod.host_ports]
                self._host_ports.update(host_ports, pod, present=present)
            case _:
                return
        self._regions = self._regions_on = None

    def target(self, end: Endpoint, port: int, protocol: Protocol = Protocol.TCP) -> Target | None:
        """What a connection to this address and port is translated to. None if it is not a frontend."""
        return next(self._targets(end, protocol, port), None)

    def is_for_services(self, address: Address) -> bool:
        """Whether an address is in the Service networks, or is a load balancer's.

        An external IP does not count, since a tenant can list any address as one.
        """
        is_balancers = any(address in service.balancer_addresses for service in self._services_at[address])
        has_it = any(address in service.cluster_addresses for service in self._services_at[address])
        return is_balancers or has_it or address in self.service_networks()

    def external_claimants(self, address: Address, protocol: Protocol, port: int) -> Iterator[Service]:
        """The Services that list this address as an external IP, and have this port."""
        for service in self._services_at[address]:
            has_port = any((each.protocol, each.number) == (protocol, port) for each in service.ports)
            if has_port and address in service.external_addresses:
                yield service

    def is_unowned(self, address: Address) -> bool:
        """Whether an address is in the Service networks, and no known Service has it."""
        return address in self.service_networks() and not self._services_at[address]

    def regions(self, node_addresses: frozenset[Address]) -> tuple[Region, ...]:
        """Up to three regions that cover every TCP frontend, and perhaps more, so that they seldom change.

        They are the Service networks, the node and host ports on the nodes' addresses, and Services' other addresses.
        """
        if self._regions is None or self._regions[0] != node_addresses:
            self._regions = node_addresses, self._find_regions(AddressSet.of(node_addresses), {Protocol.TCP})
        return self._regions[1]

    def regions_on(self, node: AddressSet) -> tuple[Region, ...]:
        """As `regions`, but for every protocol, and with the node and host ports on one node's addresses alone."""
        if self._regions_on is None or self._regions_on[0] != node:
            self._regions_on = node, self._find_regions(node, set(Protocol))
        return self._regions_on[1]

    def _find_regions(self, nodes: AddressSet, protocols: set[Protocol]) -> tuple[Region, ...]:
        networks = self.service_networks()
        on_nodes = [*self._node_ports.keys(), *(key[1:] for key in self._host_ports.keys())]  # noqa: SIM118
        elsewhere = [address for address in self._services_at.keys() if address not in networks]  # noqa: SIM118
        services = {service.ref: service for address in elsewhere for service in self._services_at[address]}
        ports = [(port.protocol, port.number) for service in services.values() for port in service.ports]
        regions = (
            Region(addresses, spans.merge((number, number) for protocol, number in pairs if protocol in protocols))
            for addresses, pairs in ((nodes, on_nodes), (AddressSet.of(elsewhere), ports))
        )
        return Region(networks, None), *(region for region in regions if region.ports)

    def _targets(self, end: Endpoint, protocol: Protocol, number: int) -> Iterator[Target]:
        """Every target that claims this address and port, best first.

        A tenant can write any address as a Service's external IP, so a Service whose cluster IP it is comes first.
        """
        claims = [(end.address not in service.cluster_addresses, service) for service in self._services_at[end.address]]
        for external, service in sorted(claims, key=lambda claim: (claim[0], claim[1].ref)):
            ports = (port for port in service.ports if (port.protocol, port.number) == (protocol, number))
            yield from (ServiceTarget(service, port, external) for port in ports)
        if end.node is None:
            return
        for service in self._node_ports[protocol, number]:
            ports = (port for port in service.ports if (port.protocol, port.node_port) == (protocol, number))
            yield from (ServiceTarget(service, port, True) for port in ports)
        for pod in self._host_ports[end.node.ref.name, protocol, number]:
            for port in pod.host_ports:
                if (port.protocol, port.number) == (protocol, number) and port.address in (None, end.address):
                    yield PodTarget(pod, port.container_port)

    def service_networks(self) -> AddressSet:
        if self._networks is None:
            self._networks = AddressSet.of([*self._configured, *self._declared.keys()])
        return self._networks
