"""Works out each namespace's Excerpt from the cluster's objects. It does no I/O."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import msgspec

from identity.bundle_text import to_pem
from policy.addresses import Address, AddressSet, Network
from policy.events import Object
from policy.objects import (
    EndpointSlice,
    Namespace,
    Node,
    Pod,
    PodPool,
    Service,
    ServiceCIDR,
    TrustDomain,
    can_run_agent,
)
from policy.rules import Policy
from policy.spans import Spans, merge
from watchword.issuer.node_excerpts import node_excerpt
from watchword.issuer.policy_excerpts import PolicyCutter, cidrs_of
from watchword.kube.excerpt import DomainExcerpt, Excerpt, NodeExcerpt, PolicyExcerpt, SettingsExcerpt
from watchword.observability.agent_state import NoReport
from watchword.observability.condition import Condition
from watchword.sources.installation import Installation

Kind = TypeVar("Kind", bound=Object)

# Networks are rounded outwards to the first of these prefix lengths, for IPv4 and IPv6, that leaves few enough. That
# hides single addresses, and keeps a new node or Service from changing every namespace's excerpt.
_PREFIXES = ((16, 48), (8, 16), (0, 0))
_MAX_NETWORKS = 64
_MAX_POLICY_BYTES = 256 << 10  # well within what the API server stores in one object
_MAX_NODES = 100  # with their details. Any further node that has a problem is only named


class Excerpter:
    """Makes the excerpts as often as it is asked. It cuts a namespace's policies again only if they may differ."""

    def __init__(self, system_namespace: str) -> None:
        self._system_namespace = system_namespace
        self._cut_from: object = None
        self._cut: dict[str, tuple[Namespace, tuple[PolicyExcerpt, ...] | None]] = {}

    def excerpts(
        self, objects: Sequence[Object], installation: Installation, state_of: Callable[[str], Condition | NoReport]
    ) -> dict[str, Excerpt]:
        """The excerpt of each namespace. `state_of` gives the state of a node's agent."""
        settings = self._settings(objects, installation)
        self._cut_policies(objects, installation)
        pods = [pod for pod in _every(Pod, objects) if pod.node and not (pod.finished or pod.host_network)]
        nodes_of = defaultdict[str, set[str]](set)
        for pod in pods:
            nodes_of[pod.ref.namespace].add(pod.node)
        agentless = {node.ref.name for node in _every(Node, objects) if not can_run_agent(node.labels)}
        states = {node: state_of(node) for node in set().union(*nodes_of.values()) - agentless}
        backing = _backing_other_services(pods, _every(EndpointSlice, objects))

        def nodes(namespace: str) -> tuple[NodeExcerpt, ...]:
            own = sorted(nodes_of[namespace])
            cut = (node_excerpt(node, states[node], namespace, settings.trust_domain) for node in own if node in states)
            troubled = list(filter(None, cut))
            return (
                *(NodeExcerpt(node, agentless=True) for node in own if node in agentless),
                *troubled[:_MAX_NODES],
                *(
                    NodeExcerpt(node.name, node.agentless, node.problem, node.flags, {}, (*node.truncated, *node.pods))
                    for node in troubled[_MAX_NODES:]
                ),
            )

        return {
            name: Excerpt(settings, dict(namespace.labels), policies, name in backing, nodes(name))
            for name, (namespace, policies) in self._cut.items()
        }

    def _cut_policies(self, objects: Sequence[Object], installation: Installation) -> None:
        policies = [policy for policy in _every(Policy, objects) if not policy.ref.namespace]
        known = self._cut if self._cut_from == (policies, installation) else {}
        cut = {}
        for namespace in _every(Namespace, objects):
            cut_for, excerpts = known.get(namespace.ref.name, (None, None))
            if cut_for != namespace:
                excerpts = PolicyCutter(namespace, installation.trust_domain, installation.dns.services).cut(policies)
                excerpts = excerpts if len(msgspec.json.encode(excerpts)) <= _MAX_POLICY_BYTES else None
            cut[namespace.ref.name] = namespace, excerpts
        self._cut, self._cut_from = cut, (policies, installation)

    def _settings(self, objects: Sequence[Object], installation: Installation) -> SettingsExcerpt:
        pods = [pod for pod in _every(Pod, objects) if not pod.finished]
        # A TrustDomain is refused if it overlaps the cluster. Of all the pods, only those in its networks bear on that.
        federated = AddressSet.union(domain.networks for domain in _every(TrustDomain, objects))
        cluster = installation.cluster_of(
            [
                *(found for found in objects if isinstance(found, Node | PodPool | ServiceCIDR | TrustDomain)),
                *(pod for pod in pods if any(address in federated for address in pod.addresses)),
            ]
        )
        domains = (
            DomainExcerpt(domain.ref.name, cidrs_of(domain.networks), domain.ambient, to_pem(domain.bundle.roots[:1]))
            for domain in cluster.federation.domains
        )
        of_pods = (address for pod in pods if not pod.host_network for address in pod.addresses)
        of_hosts = (address for pod in pods if pod.host_network for address in pod.addresses)
        of_services = (address for service in _every(Service, objects) for address in service.addresses)
        of_slices = (address for endpoints in _every(EndpointSlice, objects) for address in endpoints.addresses)
        return SettingsExcerpt(
            self._system_namespace,
            installation.trust_domain,
            installation.kubelet_only,
            installation.shared_trust_domain,
            installation.unenrolled_runtime_classes,
            tuple(map(str, installation.dns.services)),
            tuple(map(str, installation.dns.resolvers)),
            tuple(domains),
            _rounded([*of_pods, *installation.node_networks], cluster.pod_networks),
            _rounded([*cluster.node_addresses(), *of_hosts, *of_services], cluster.frontends.service_networks()),
            _rounded(of_slices, AddressSet()),
        )


def _every(kind: type[Kind], objects: Iterable[Object]) -> list[Kind]:
    return [found for found in objects if isinstance(found, kind)]


def _backing_other_services(pods: Iterable[Pod], slices: Iterable[EndpointSlice]) -> set[str]:
    """The namespaces with a pod whose address is in another namespace's EndpointSlice."""
    namespaces_at = defaultdict[Address, set[str]](set)
    for endpoints in slices:
        for address in endpoints.addresses:
            namespaces_at[address].add(endpoints.ref.namespace)
    return {
        pod.ref.namespace
        for pod in pods
        if any(namespaces_at.get(address, set()) - {pod.ref.namespace} for address in pod.addresses)
    }


def _rounded(members: Iterable[Address | Network], more: AddressSet) -> tuple[str, ...]:
    """A few CIDRs that hold all these addresses."""
    addresses = AddressSet.of(members) | more
    for v4, v6 in _PREFIXES:
        addresses = AddressSet(_widened(addresses.v4, 32 - v4), _widened(addresses.v6, 128 - v6))
        if len(addresses.v4) + len(addresses.v6) <= _MAX_NETWORKS:
            break
    return cidrs_of(addresses)


def _widened(spans: Spans, host_bits: int) -> Spans:
    mask = (1 << host_bits) - 1
    return merge({(first & ~mask, last | mask) for first, last in spans})
