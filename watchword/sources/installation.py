"""What is known of a cluster from its agents' settings, and not from its objects."""

from collections.abc import Iterable
from typing import NamedTuple

from identity.spiffe import DEFAULT_TRUST_DOMAIN
from policy.addresses import Network
from policy.cluster import Cluster
from policy.events import Object
from policy.resolvers import DnsSettings


class Installation(NamedTuple):
    """The agents' settings that bear on a verdict."""

    trust_domain: str = DEFAULT_TRUST_DOMAIN
    pod_networks: tuple[Network, ...] = ()
    service_networks: tuple[Network, ...] = ()
    kubelet_only: bool = False  # nodeTraffic is kubelet: of a node's own traffic, only the kubelet's is always allowed
    unenrolled_runtime_classes: tuple[str, ...] = ()
    node_networks: tuple[Network, ...] = ()
    shared_trust_domain: bool = True  # a TrustDomain may have the local name. In a cluster, only if the chart says so
    dns: DnsSettings = DnsSettings()  # only which resolvers are trusted is read

    def cluster_of(self, objects: Iterable[Object]) -> Cluster:
        return Cluster(objects, **{name: value for name, value in self._asdict().items() if name != "dns"})
