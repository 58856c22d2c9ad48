"""The Service kube-system/kube-dns of a lab, and the settings that lead a pod to it."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from policy.addresses import Address
from policy.cluster import Cluster
from policy.objects import Pod, Ref, Service
from policy.ports import Protocol
from policy.readers.controllers import Controller
from policy.resolvers import DNS_PORT
from watchword.analysis.placement import manifest_of
from watchword.errors import WatchwordError
from watchword.lab.dns.records import CLUSTER_DOMAIN
from watchword.sources.files import Manifest

_SERVICE = Ref("Service", "kube-system", "kube-dns")
_LABELS = {"k8s-app": "kube-dns"}  # what policies usually select the cluster's DNS pods by
_PORTS = {"dns": "UDP", "dns-tcp": "TCP"}


class DnsEndpoint(NamedTuple):
    """Where the Service sends queries."""

    address: Address
    protocol: Protocol
    port: int


def with_dns_service(manifests: Sequence[Manifest]) -> list[Manifest]:
    """Add the Service if the manifests lack it, and a pod if they have none for it.

    They go last, so that the other objects get the addresses that they would have without them.
    """
    if any(found.ref == _SERVICE for found, _ in manifests):
        return list(manifests)
    added = [_service()] if any(_is_dns_pod(found) for found, _ in manifests) else [_service(), _deployment()]
    return [*manifests, *added]


def dns_endpoints(cluster: Cluster) -> set[DnsEndpoint]:
    """The endpoints of the Service's port 53. Raises if there are none."""
    service = cluster.get(Service, _SERVICE.namespace, _SERVICE.name)
    ports = service.ports if service and service.cluster_addresses else ()
    names = {port.name for port in ports if port.number == DNS_PORT}
    found = {
        DnsEndpoint(backend.address, port.protocol, port.number)
        for endpoints in cluster.slices_of(_SERVICE)
        for port in endpoints.ports
        for backend in endpoints.backends
        if port.name in names
    }
    if not found:
        raise WatchwordError(
            f"the lab's DNS needs the Service {_SERVICE} to have a cluster IP, and a pod behind its port {DNS_PORT};"
            " add those, or leave the Service out so that the lab makes one up"
        )
    return found


def resolv_conf(cluster: Cluster, namespace: str, versions: Collection[int]) -> str:
    """The file that a kubelet would give to a pod of this namespace, which has addresses of these IP versions."""
    service = cluster.get(Service, _SERVICE.namespace, _SERVICE.name)
    addresses = service.cluster_addresses if service else ()
    lines = [
        f"search {namespace}.svc.{CLUSTER_DOMAIN} svc.{CLUSTER_DOMAIN} {CLUSTER_DOMAIN}",
        *(f"nameserver {address}" for address in addresses if address.version in versions),
        "options ndots:5",
    ]
    return "".join(f"{line}\n" for line in lines)


def _is_dns_pod(found: object) -> bool:
    if not isinstance(found, Pod | Controller) or found.ref.namespace != _SERVICE.namespace:
        return False
    labels = found.labels if isinstance(found, Pod) else found.template.labels
    return _LABELS.items() <= labels.items()


def _service() -> Manifest:
    ports = [{"name": name, "protocol": protocol, "port": DNS_PORT} for name, protocol in _PORTS.items()]
    metadata = {"namespace": _SERVICE.namespace, "name": _SERVICE.name}
    spec = {"selector": _LABELS, "ports": ports, "ipFamilyPolicy": "PreferDualStack"}
    return manifest_of({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})


def _deployment() -> Manifest:
    ports = [{"name": name, "protocol": protocol, "containerPort": DNS_PORT} for name, protocol in _PORTS.items()]
    pod = {"serviceAccountName": "coredns", "containers": [{"name": "dns", "image": "dns", "ports": ports}]}
    metadata = {"namespace": _SERVICE.namespace, "name": "lab-dns"}
    spec = {"selector": {"matchLabels": _LABELS}, "template": {"metadata": {"labels": _LABELS}, "spec": pod}}
    return manifest_of({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec})
