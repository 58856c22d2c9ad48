"""Which resolvers are trusted, and how long their answers last."""

from collections.abc import Iterator
from datetime import timedelta
from ipaddress import ip_address
from typing import NamedTuple

from policy.addresses import Address
from policy.cluster import Cluster
from policy.objects import Ref, Service
from policy.ports import Protocol, covers

DNS_PORT = 53


class DnsSettings(NamedTuple):
    """The agent's flags that begin with `--dns`."""

    services: tuple[Ref, ...] = (Ref("Service", "kube-system", "kube-dns"),)
    resolvers: tuple[Address, ...] = (ip_address("169.254.20.10"),)  # NodeLocal DNSCache's usual address
    ttl_floor: timedelta = timedelta(minutes=1)
    grace: timedelta = timedelta(minutes=1)

    def lifetime(self, ttl: int) -> float:
        """For how many seconds an answer admits new flows."""
        return max(ttl, self.ttl_floor.total_seconds()) + self.grace.total_seconds()

    def trusts(self, cluster: Cluster, address: Address, protocol: Protocol, port: int) -> bool:
        """A pod may see a Service's cluster IP, or one of its endpoints if its CNI translates at `connect()`."""
        if port == DNS_PORT and address in self.resolvers:
            return True
        return any(
            port == DNS_PORT
            if address in service.cluster_addresses
            else port in _dns_ports(cluster, service)
            and covers(cluster.service_ports(service.ref, address), protocol, port)
            for service in self._services_in(cluster)
        )

    def impostor(self, cluster: Cluster, address: Address, protocol: Protocol, port: int) -> Ref | None:
        """Another Service that has a resolver's address as an external IP. Its pods may be the ones that answer."""
        claimants = cluster.frontends.external_claimants(address, protocol, port)
        return min((service.ref for service in claimants if service.ref not in self.services), default=None)

    def ports(self, cluster: Cluster) -> set[int]:
        """Every port at which a trusted resolver may answer."""
        return {DNS_PORT}.union(*(_dns_ports(cluster, service) for service in self._services_in(cluster)))

    def _services_in(self, cluster: Cluster) -> Iterator[Service]:
        return filter(None, (cluster.get(Service, ref.namespace, ref.name) for ref in self.services))


def _dns_ports(cluster: Cluster, service: Service) -> set[int]:
    """The ports on which a Service's endpoints speak DNS. They may have others, as for metrics."""
    names = {port.name for port in service.ports if port.number == DNS_PORT}
    declared = (port for endpoints in cluster.slices_of(service.ref) for port in endpoints.ports)
    return {DNS_PORT, *(port.number for port in declared if port.name in names)}
