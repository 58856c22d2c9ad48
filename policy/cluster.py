"""An indexed view of the cluster: who owns an address, and which policies select a pod.

A Cluster is built from events, each of which creates, replaces or deletes one object. They may come in any order, since
each kind has a watch of its own. So objects are stored as they arrive and never linked to each other. A pod is joined
with its Namespace and ServiceAccount only when `endpoint` is asked about its address, and a missing one counts as
having no labels. The same objects always give the same decisions, however they arrived.

Applying events returns a Change, which says what has to be decided again. It holds every address whose Endpoint, or
whose place in a Service, may differ, both as it was and as it is. So a relabelled Namespace yields all its pods'
addresses. A change to a policy yields no addresses, and just sets a flag.

Several pods can have one address, because a CNI may reuse it before the old pod has left the API. The owner is a pod
that is not terminating, and then the newest. A finished pod owns nothing, and nor does a hostNetwork pod, whose address
is its node's. An address that no pod has and no Node lists may be claimed by a node: see claims.py.

The annotations Open and Closed are turned into policies here, so that nothing downstream treats them specially.

There is no locking, and some lookups fill caches. Do not apply events while another thread is reading.
"""

import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from ipaddress import IPv4Address, IPv6Address
from typing import TypeVar
from weakref import WeakValueDictionary

from msgspec.structs import replace

from identity.spiffe import DEFAULT_TRUST_DOMAIN, SpiffeID
from policy.access_annotations import access_policy
from policy.addresses import Address, AddressSet, Network
from policy.claims import Claims
from policy.events import Change, Deleted, Event, Object
from policy.federation import Federation
from policy.flow import Endpoint, Flow
from policy.frontends import Frontends
from policy.index import Index
from policy.learnt_names import NEVER_NAMED, LearntNames
from policy.objects import (
    NAMESPACE_NAME_LABEL,
    AddressClaim,
    EndpointSlice,
    Mesh,
    Namespace,
    Node,
    OtherMesh,
    Pod,
    PodPool,
    Ref,
    Service,
    ServiceAccount,
    ServiceCIDR,
    TrustDomain,
    can_run_agent,
)
from policy.pod_networks import PodNetworks
from policy.ports import PortRange, resolve
from policy.rules import Policy, Tier

Tiers = Mapping[Tier, Sequence[Policy]]  # the policies that select one pod, in order of rank. Every tier is a key
Kind = TypeVar("Kind", bound=Object)

_CLUSTER_WIDE = ""  # the namespace of a cluster-scoped object
_UNSPECIFIED: dict[int, Address] = {4: IPv4Address(0), 6: IPv6Address(0)}

# Validating a SPIFFE ID costs more than all the rest of `endpoint`, so the results are cached.
_identity = functools.lru_cache(maxsize=4096)(SpiffeID.of_service_account)


class _SharedTiers(dict[Tier, Sequence[Policy]]):
    """One object for all the pods that the same policies select, since an agent is asked about thousands of peers."""


class Cluster:
    """The Kubernetes objects and policies that `decide` reads. Give it objects at the start, or `apply` them later."""

    def __init__(
        self,
        objects: Iterable[Object] = (),
        trust_domain: str = DEFAULT_TRUST_DOMAIN,
        pod_networks: Iterable[Network] = (),
        service_networks: Iterable[Network] = (),
        *,
        kubelet_only: bool = False,
        sole_identity: SpiffeID | None = None,
        unenrolled_runtime_classes: Iterable[str] = (),
        node_networks: Iterable[Network] = (),
        shared_trust_domain: bool = True,
    ) -> None:
        """`pod_networks` and `service_networks` add to the networks that Nodes and ServiceCIDRs declare.

        With `kubelet_only`, policy applies to what a node sends its own pods, except for the kubelet's traffic.
        Pods of the `unenrolled_runtime_classes` are kept out of the mesh.
        Any node may claim addresses in `node_networks`, besides those in its own podCIDRs.
        Without `shared_trust_domain`, a TrustDomain that has the local domain's name is refused.
        `sole_identity` is for a sidecar, whose cluster has a single pod with that identity. The rest of its trust
        domain is then federated, like any other.
        """
        self.trust_domain = trust_domain
        self._sole_identity = sole_identity
        self._shared_trust_domain = shared_trust_domain
        self._unenrolled_runtime_classes = frozenset(unenrolled_runtime_classes)
        self.kubelet_only = kubelet_only
        self.frontends = Frontends(service_networks)
        self.claims = Claims(node_networks, functools.partial(self.get, Node, ""))
        self.learnt_names = LearntNames()  # only an agent has any, and only for its own node's pods
        self.starting_pods: set[Ref] = set()  # these have a node and no address yet, though they may be using one
        self._objects: dict[Ref, Object] = {}
        self._pods_at = Index[Address, Pod]()
        self._pods_in = Index[str, Pod]()  # by namespace
        self._pods_on = Index[str, Pod]()  # by node
        self._agentless_nodes: set[str] = set()
        self._nodes_at = Index[Address, Node]()
        self._node_addresses: frozenset[Address] | None = None
        self._slices_at = Index[Address, EndpointSlice]()
        self._slices_of = Index[Ref, EndpointSlice]()  # by Service
        self._policies_in = Index[str, Policy]()  # by the namespace whose pods they can select
        self._tiers: dict[Ref, tuple[Endpoint, Tiers]] = {}  # the cache of `policies_for`, by pod
        self._shared_tiers = WeakValueDictionary[tuple[int, ...], _SharedTiers]()  # by the ids of their policies
        self._pod_networks = PodNetworks(pod_networks, self._pods_at)
        self._trust_domains: dict[Ref, TrustDomain] = {}
        self._federation_inputs: object = None  # what `federation` was last built from
        self.federation = Federation()
        self.apply_all(objects)

    def apply(self, event: Event) -> Change:
        return self.apply_all([event])

    def apply_all(self, events: Iterable[Event]) -> Change:
        """Apply the events, and return what they may have changed."""
        change = Change()
        # Pods go last, for speed: each Namespace, ServiceAccount and Service searches the pods that are already known.
        for event in sorted(events, key=lambda event: event.ref.kind == "Pod"):
            old = self._objects.get(event.ref)
            new = None if isinstance(event, Deleted) else event
            if old != new:
                self._replace(old, new, change)
        if self._trust_domains or self._federation_inputs:
            self._update_federation(change)
        return change

    def get(self, kind: type[Kind], namespace: str, name: str) -> Kind | None:
        """Look up an object of a class in policy.objects. The namespace of a cluster-scoped one is empty."""
        found = self._objects.get(Ref(kind.__name__, namespace, name))
        return found if isinstance(found, kind) else None

    def every(self, kind: type[Kind]) -> list[Kind]:
        return [found for found in self._objects.values() if isinstance(found, kind)]

    def pods_on(self, node: str) -> Collection[Pod]:
        """The node's pods that have not finished."""
        return self._pods_on[node]

    def nodes_with_pods(self) -> list[str]:
        return [node for node in self._pods_on.keys() if node]  # noqa: SIM118 (an Index is not a dict)

    def rivals_of(self, claimant: str, address: Address) -> set[Ref]:
        """The starting pods of other nodes that may have been given an address which this node claims."""

        def may_have_it(pod: Pod | None) -> bool:
            if pod is None or pod.node == claimant:
                return False
            node = self.get(Node, "", pod.node)
            return node is None or not node.pod_networks or self.claims.may_claim(node, address)

        return {ref for ref in self.starting_pods if may_have_it(self.get(Pod, ref.namespace, ref.name))}

    def slices_of(self, service: Ref) -> Collection[EndpointSlice]:
        return self._slices_of[service]

    def slices_at(self, address: Address) -> Collection[EndpointSlice]:
        return self._slices_at[address]

    def node_addresses(self) -> frozenset[Address]:
        if self._node_addresses is None:
            self._node_addresses = frozenset(self._nodes_at.keys())
        return self._node_addresses

    def owned_addresses(self) -> Iterable[Address]:
        """The addresses of pods and nodes. One that belongs to both, as with a hostNetwork pod, comes twice."""
        return *self._pods_at.keys(), *self._nodes_at.keys(), *self.claims.addresses()

    def namespaces_at(self, address: Address) -> set[str]:
        """The namespaces whose Services may have this address as an endpoint."""
        of_pods = {pod.ref.namespace for pod in self._pods_at[address]}
        return of_pods.union(endpoints.ref.namespace for endpoints in self._slices_at[address])

    def endpoints_of(self, ref: Ref) -> Iterable[Address]:
        """The addresses of a Service's endpoints, and perhaps more. `service_ports` gives the exact answer for each."""
        service = self._objects.get(ref)
        return self._addresses_affected_by(service) if service else ()

    def addresses(self) -> set[Address]:
        """Every address that some object names."""
        return {*self.owned_addresses(), *self._slices_at.keys()}

    @property
    def pod_networks(self) -> AddressSet:
        """Where pods live: the declared networks, and the address of any pod outside them."""
        return self._pod_networks.current()

    def has_pod_pools(self) -> bool:
        """Whether some of the pod networks are known from a CNI's own objects."""
        return self._pod_networks.has_pools()

    def endpoint(self, address: Address) -> Endpoint:
        """What the cluster knows of an address's owner: a pod, a node or neither."""
        pod = self._owner(address)
        if pod is None:
            node = min(self._nodes_at[address], key=lambda node: node.ref, default=None)
            if node is None and (claimant := self.claims.claimant(address)):
                return Endpoint(address, claimed_by=claimant)
            unowned = node is None and address in self.pod_networks
            return Endpoint(address, node=node, unowned=unowned, federated=address in self.federation.networks)
        name = pod.ref.namespace
        labels, mesh, other_mesh = None, Mesh.DISABLED, None
        namespace = self._objects.get(Ref("Namespace", "", name))
        if isinstance(namespace, Namespace):
            labels, mesh, other_mesh = namespace.labels, namespace.mesh, namespace.other_mesh
        account = self._objects.get(Ref("ServiceAccount", name, pod.service_account))
        if isinstance(account, ServiceAccount):
            mesh = max(mesh, account.mesh)  # a ServiceAccount's label can only tighten its Namespace's
        end = Endpoint(
            address,
            pod=pod,
            identity=self._sole_identity or _identity(self.trust_domain, name, pod.service_account),
            namespace_labels={NAMESPACE_NAME_LABEL: name} if labels is None else labels,
            mesh=mesh,
            unenrolled_runtime=pod.runtime_class in self._unenrolled_runtime_classes,
            agentless=pod.node in self._agentless_nodes,
            other_mesh=other_mesh,
        )
        if self.federation.ambient is None or end.enrolled:
            return end
        # A pod that has our label must not fall back to plaintext when a tenant removes the annotation.
        must_have_mtls = mesh is not Mesh.DISABLED and other_mesh is OtherMesh.ISTIO_AMBIENT
        return replace(end, ambient=pod.istio_redirected or must_have_mtls)

    def named(self, end: Endpoint, names: tuple[str, ...]) -> Endpoint:
        """The endpoint with these DNS names, unless its address is one that a name never stands for."""
        if not names or end.pod or end.of_a_node or end.unowned or end.federated:
            return end
        is_reserved = end.address in NEVER_NAMED or self.frontends.is_for_services(end.address)
        return end if is_reserved else replace(end, names=names)

    def with_learnt_names(self, flow: Flow, *, is_open: bool = False) -> Flow:
        """The flow with the names under which its source has looked its destination up. An open one outlives them."""
        pod, destination = flow.source.pod, flow.destination
        names = self.learnt_names.names(pod.ref, destination.address, expired_too=is_open) if pod else ()
        return replace(flow, destination=self.named(destination, names)) if names else flow

    def node_endpoint(self, name: str, version: int) -> Endpoint:
        """A node as its own pods' policies see it, whichever of its addresses it sends from."""
        node = self.get(Node, "", name) or Node(Ref("Node", "", name), {}, (), ())
        addresses = (address for address in node.addresses if address.version == version)
        return Endpoint(next(addresses, _UNSPECIFIED[version]), node=node)

    def policies_for(self, subject: Endpoint) -> Tiers:
        """The policies that select a pod, in order within each tier."""
        assert subject.pod is not None
        ref = subject.pod.ref
        cached, tiers = self._tiers.get(ref, (None, {}))
        if not cached or (cached.pod, cached.namespace_labels) != (subject.pod, subject.namespace_labels):
            candidates = (*self._policies_in[_CLUSTER_WIDE], *self._policies_in[ref.namespace])
            selecting = [policy for policy in candidates if policy.subject.matches(subject)]
            selecting.sort(key=lambda policy: policy.rank)
            tiers = _SharedTiers({tier: [policy for policy in selecting if policy.tier is tier] for tier in Tier})
            tiers = self._shared_tiers.setdefault(tuple(map(id, selecting)), tiers)
            self._tiers[ref] = subject, tiers
        return tiers

    def service_ports(self, ref: Ref, address: Address) -> list[PortRange]:
        """The ports on which an address is an endpoint of a Service, by its selector or by a slice."""
        service = self.get(Service, ref.namespace, ref.name)
        if service is None:
            return []
        ports = [
            PortRange(port.protocol, port.number, port.number)
            for endpoints in self._slices_at[address]
            if endpoints.service == ref
            for port in endpoints.ports
        ]
        if service.selector is not None:
            owner = self._owner(address)
            for pod in [owner] if owner else self._pods_at[address]:  # with no owner, any pods are hostNetwork ones
                if pod.ref.namespace == ref.namespace and service.selector.matches(pod.labels):
                    ports += resolve(service.targets, pod.ports)
        return ports

    def _update_federation(self, change: Change) -> None:
        """Rebuild `federation` if a TrustDomain has changed, or the local addresses that it must not overlap."""
        domains, nodes = list(self._trust_domains.values()), self.node_addresses()
        networks = self.pod_networks, self.frontends.service_networks(), self.claims.node_networks
        if self._federation_inputs != (domains, nodes, networks):
            self._federation_inputs = domains, nodes, networks
            local = AddressSet.union([*networks, AddressSet.of(nodes)])
            federation = Federation.of(domains, self.trust_domain, local, self._shared_trust_domain)
            change.policies |= federation != self.federation
            if (federation.ambient is None) != (self.federation.ambient is None):
                change.addresses.update(self._pods_at.keys())
            self.federation = federation

    def _replace(self, old: Object | None, new: Object | None, change: Change) -> None:
        touched = self._addresses_changed(old, new)
        change.addresses.update(touched)
        of_pods = isinstance(old or new, Pod)
        owners = [(address, owner) for address in touched if (owner := self._owner(address))] if of_pods else ()
        if old is not None:
            self._index(old, change, present=False)
        if new is not None:
            self._index(new, change, present=True)
        for address, owner in owners:
            if not self._is_owner(owner, address):
                change.vacated.add(address)

    def _owner(self, address: Address) -> Pod | None:
        owner = None
        for pod in self._pods_at[address]:
            if not pod.host_network and (owner is None or _precedence(pod) > _precedence(owner)):
                owner = pod
        return owner

    def _is_owner(self, pod: Pod, address: Address) -> bool:
        owner = self._owner(address)
        return owner is not None and owner.instance == pod.instance

    def _addresses_changed(self, old: Object | None, new: Object | None) -> Sequence[Address]:
        # An EndpointSlice is large and changes often, so only the endpoints that differ are counted.
        if isinstance(old, EndpointSlice) and isinstance(new, EndpointSlice):  # noqa: SIM102
            if (old.service, old.ports) == (new.service, new.ports):
                return [backend.address for backend in set(old.backends) ^ set(new.backends)]
        return *(self._addresses_affected_by(old) if old else ()), *(self._addresses_affected_by(new) if new else ())

    def _addresses_affected_by(self, changed: Object) -> Iterable[Address]:
        match changed:
            case Pod() | EndpointSlice() | AddressClaim():
                return changed.addresses
            case Node():  # its podCIDRs say which of its claimed addresses count
                claim = self.get(AddressClaim, "", changed.ref.name)
                unenrolled = () if can_run_agent(changed.labels) else self._pods_on[changed.ref.name]
                return *changed.addresses, *(claim.addresses if claim else ()), *_addresses_of(unenrolled)
            case Namespace():
                return _addresses_of(self._pods_in[changed.ref.name])
            case ServiceAccount(ref=ref):
                return _addresses_of(pod for pod in self._pods_in[ref.namespace] if pod.service_account == ref.name)
            case Service(ref=ref, selector=selector):
                selected = (pod for pod in self._pods_in[ref.namespace] if selector and selector.matches(pod.labels))
                return _addresses_of([*selected, *self._slices_of[ref]])
            case Policy() | ServiceCIDR() | TrustDomain() | PodPool():
                return ()

    def _index(self, resource: Object, change: Change, *, present: bool) -> None:
        """Add an object to the store and its indexes, or remove it from them."""
        ref = resource.ref
        if present:
            self._objects[ref] = resource
        else:
            del self._objects[ref]
        if isinstance(resource, Service | EndpointSlice) or (isinstance(resource, Pod) and resource.host_ports):
            change.frontends = True
        match resource:
            case Pod():
                self._index_pod(resource, present=present)
                return
            case Node():
                self._nodes_at.update(resource.addresses, resource, present=present)
                self._pod_networks.update(resource, present=present)
                self._node_addresses = None
                self._agentless_nodes.discard(ref.name)
                if present and not can_run_agent(resource.labels):
                    self._agentless_nodes.add(ref.name)
            case AddressClaim():
                self.claims.update(resource, present=present)
            case PodPool():
                self._pod_networks.update(resource, present=present)
            case EndpointSlice():
                self._slices_at.update(resource.addresses, resource, present=present)
                self._slices_of.update([resource.service], resource, present=present)
            case Service():  # no DNS name stands for a Service's address, so this may close one or open it again
                self.frontends.update(resource, present=present)
                change.addresses.update(self.learnt_names.known_among(resource.addresses))
            case ServiceCIDR():
                self.frontends.update(resource, present=present)
                change.addresses.update(self.learnt_names.known_within(AddressSet.of(resource.networks)))
            case TrustDomain() if present:
                self._trust_domains[ref] = resource
            case TrustDomain():
                del self._trust_domains[ref]
        policy = _policy_in(resource)
        if policy:
            scope = ref.name if isinstance(resource, Namespace) else ref.namespace
            self._policies_in.update([scope], policy, present=present)
            self._tiers.clear()
            change.policies = True

    def _index_pod(self, pod: Pod, *, present: bool) -> None:
        self._tiers.pop(pod.ref, None)
        if not pod.finished:
            self._pods_at.update(pod.addresses, pod, present=present)
            self._pods_in.update([pod.ref.namespace], pod, present=present)
            self._pods_on.update([pod.node], pod, present=present)
            self._pod_networks.update(pod, present=present)
            if pod.node and not (pod.addresses or pod.host_network):
                (self.starting_pods.add if present else self.starting_pods.discard)(pod.ref)
        if pod.host_ports:
            self.frontends.update(pod, present=present)


def policies_of(tiers: Tiers) -> Iterator[Policy]:
    """The policies of every tier."""
    return itertools.chain.from_iterable(tiers.values())


def _precedence(pod: Pod) -> tuple[bool, str, Ref]:
    """Of several pods with one address, the one for which this is greatest owns it."""
    return not pod.terminating, pod.created, pod.ref


def _policy_in(resource: Object) -> Policy | None:
    if isinstance(resource, Namespace | Service):
        return access_policy(resource)
    return resource if isinstance(resource, Policy) else None


def _addresses_of(holders: Iterable[Pod | EndpointSlice]) -> list[Address]:
    return [address for holder in holders for address in holder.addresses]
