"""The part of a cluster that a tenant may read, with what the issuer tells them of the rest."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import copy
from functools import cached_property
from typing import Any

from policy.addresses import Address, AddressSet, Network, parse_address
from policy.flow import Endpoint
from policy.objects import Namespace, Pod, Ref, Service
from policy.readers.field import Field
from watchword.analysis.placement import manifest_of
from watchword.analysis.ranges import networks_of
from watchword.analysis.snapshot import Snapshot
from watchword.kube.excerpt import SettingsExcerpt
from watchword.sources.excerpts import addresses_in, installation_of, manifests_in
from watchword.sources.files import FileFinding, Manifest
from watchword.sources.installation import Installation
from watchword.sources.namespace_facts import NamespaceFacts
from watchword.wording import some_of

_AGENTLESS = {"type": "virtual-kubelet"}  # one of the labels by which a Cluster knows that a node can run no agent
_MADE_UP_NODE = "made-up"  # for a namespace that has no pod on any node


class TenantSnapshot(Snapshot):
    """A Snapshot of some namespaces.

    Its `cluster` decides rightly between two pods of one namespace, but lacks all the other pods, and knows little of
    nodes. So ask `verdicts.sides_of`, which allows for that.

    A workload with no running pod gets a stand-in, as in any Snapshot. Its node and its address are only guesses, and
    an administrator's guesses differ. So no verdict that depends on them is certain.

    `doubts` says why the excerpts may not be true. While there are any, no verdict is certain.
    """

    def __init__(self, namespaces: Sequence[NamespaceFacts], assumed: Installation) -> None:
        """The `assumed` settings are used if no namespace has an excerpt."""
        self.namespaces = {facts.name: facts for facts in namespaces}
        self.doubts = [doubt for facts in namespaces for doubt in facts.doubts()]
        excerpts = {facts.name: facts.excerpt for facts in namespaces if facts.excerpt}
        settings = next((excerpt.settings for excerpt in excerpts.values()), SettingsExcerpt("", assumed.trust_domain))
        # A TrustDomain's addresses are never the cluster's own, though rounding may have made them look so.
        federated = addresses_in(network for domain in settings.trust_domains for network in domain.networks)
        self.pod_networks = addresses_in(settings.pod_networks) - federated
        self.frontend_networks = addresses_in(settings.frontend_networks) - federated
        self.endpoint_networks = addresses_in(settings.endpoint_networks)
        self.backing_other_services = {name for name, excerpt in excerpts.items() if excerpt.backs_other_services}

        own = [manifest for facts in namespaces for manifest in facts.manifests]
        self.node_addresses = _node_addresses(own)
        agentless = {node.name for excerpt in excerpts.values() for node in excerpt.nodes if node.agentless}
        told = {found.object.ref: found for name, excerpt in excerpts.items() for found in manifests_in(excerpt, name)}
        installation = installation_of(settings) if excerpts else assumed
        nodes = _nodes(self.node_addresses or {_MADE_UP_NODE: set()}, agentless, _for_stand_ins(self.pod_networks))
        super().__init__(
            [*own, *nodes, *told.values()],
            installation._replace(pod_networks=tuple(networks_of(self.pod_networks))),
            left_out=[*self.doubts, *(finding for facts in namespaces for finding in facts.unlisted)],
        )

    @cached_property
    def own_addresses(self) -> set[Address]:
        """Those that the namespaces' pods really have, and their Services' cluster IPs."""
        objects = [found for found, _ in self.given]
        pods = (pod for pod in objects if isinstance(pod, Pod) and not (pod.host_network or pod.finished))
        services = (service for service in objects if isinstance(service, Service))
        return {
            *(address for pod in pods for address in pod.addresses),
            *(address for service in services for address in service.cluster_addresses),
        }

    def is_made_up(self, end: Endpoint) -> bool:
        """Whether it is a pod whose address, and perhaps whose node, the snapshot has had to guess."""
        return end.pod is not None and end.address not in self.own_addresses

    @cached_property
    def unplaced_host_pods(self) -> set[str]:
        """The names of the hostNetwork pods whose node is a guess, and of their workloads."""
        placed = {pod.ref for pod, _ in self.given if isinstance(pod, Pod) and pod.node}
        return {
            name
            for workload in self.workloads
            for pod in workload.pods
            if pod.host_network and pod.ref not in placed
            for name in (workload.name, str(pod.ref))
        }

    @property
    def cluster_networks(self) -> AddressSet:
        """The addresses that may belong to a pod, a node or a Service."""
        return self.pod_networks | self.frontend_networks

    @cached_property
    def has_frontends(self) -> bool:
        """Whether a node port, a load balancer or the like may lead to one of the namespaces' pods."""
        host_ports = any(pod.host_ports for pod in self.cluster.every(Pod))
        return host_ports or bool(self.exposed_services or self.backing_other_services)

    def after(self, manifests: Sequence[Manifest]) -> "TenantSnapshot":
        """Like `with_applied`. A manifest that is not for these namespaces is left out, since its effect is unknown."""
        left_out, doubts, applied = [], [], []
        for manifest in manifests:
            new = manifest.object
            facts = self.namespaces.get(new.ref.name if isinstance(new, Namespace) else new.ref.namespace)
            if facts is None:
                left_out.append(_warning(new.ref, "is left out, since it is not in a namespace that you may read"))
                continue
            applied.append(manifest)
            if isinstance(new, Namespace) and new.labels != facts.namespace.labels:
                doubts.append(_warning(new.ref, "gets other labels, so other cluster-wide policies may apply to it"))
        after = self.with_applied(applied)
        after.doubts = [*self.doubts, *doubts, *left_out]
        after.left_out = [*self.left_out, *doubts, *left_out]
        return after

    def with_installation(self, installation: Installation) -> "TenantSnapshot":
        other = copy(self)
        other.installation = installation
        return other.rebuilt(self.given, self.manifests)

    def covers(self, namespace: str) -> bool:
        return namespace in self.namespaces

    def limit(self) -> FileFinding:
        """The warning for an answer that depends on what could not be read."""
        read = some_of(list(self.namespaces))
        message = f"their pods and policies are unknown, as are the nodes, since only namespace {read} was read"
        return FileFinding("other namespaces", None, None, message, warning=True)


def _warning(ref: Ref, message: str) -> FileFinding:
    return FileFinding(f"{ref.kind} {ref}", None, None, message, warning=True)


def _node_addresses(manifests: Sequence[Manifest]) -> dict[str, set[Address]]:
    """The nodes that run these pods, with the addresses that the pods' status gives for them."""
    found = defaultdict[str, set[Address]](set)
    for pod, document in manifests:
        if isinstance(pod, Pod) and pod.node and not pod.finished:
            listed = (entry["ip"].text() for entry in Field(document)["status"]["hostIPs"].items())
            found[pod.node].update(map(parse_address, listed), pod.addresses if pod.host_network else ())
    return dict(found)


def _for_stand_ins(pod_networks: AddressSet) -> list[Network]:
    """A network of each IP version that the cluster's pods have, for the addresses of stand-ins.

    It is the upper half of the largest, since a rounded network may have the Services' addresses at its start.
    """
    networks = sorted(networks_of(pod_networks), key=lambda network: network.num_addresses)
    largest = {network.version: network for network in networks}
    return [list[Network](largest[version].subnets())[-1] for version in sorted(largest)]


def _nodes(addresses_of: dict[str, set[Address]], agentless: set[str], networks: list[Network]) -> Iterator[Manifest]:
    for name, addresses in addresses_of.items():
        listed = [{"type": "InternalIP", "address": address} for address in sorted(map(str, addresses))]
        metadata: dict[str, Any] = {"name": name, "labels": _AGENTLESS if name in agentless else {}}
        spec, status = {"podCIDRs": list(map(str, networks))}, {"addresses": listed}
        yield manifest_of({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": spec, "status": status})
