"""An indexed view of the cluster, built from one object event at a time, in any order."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from identity.spiffe import DEFAULT_TRUST_DOMAIN, SpiffeID
from policy.access import access_policy
from policy.addresses import Address, AddressSet, Network
from policy.events import Change, Deleted, Event, Object
from policy.flow import Endpoint
from policy.frontends import Frontends
from policy.index import Index
from policy.objects import (
    NAMESPACE_NAME_LABEL,
    EndpointSlice,
    Mesh,
    Namespace,
    Node,
    Pod,
    Ref,
    Service,
    ServiceAccount,
    ServiceCIDR,
)
from policy.ports import PortRange, resolve
from policy.rules import Policy, Tier

Tiers = Mapping[Tier, Sequence[Policy]]
Kind = TypeVar("Kind", bound=Object)

_CLUSTER_WIDE = ""


class Cluster:
    def __init__(
        self,
        objects: Iterable[Object] = (),
        trust_domain: str = DEFAULT_TRUST_DOMAIN,
        pod_networks: Iterable[Network] = (),
        service_networks: Iterable[Network] = (),
    ) -> None:
        """The networks add to those that Nodes and ServiceCIDRs declare."""
        self.trust_domain = trust_domain
        self.frontends = Frontends(service_networks)
        self._objects: dict[Ref, Object] = {}
        self._pods_at = Index[Address, Pod]()
        self._pods_in = Index[str, Pod]()
        self._pods_on = Index[str, Pod]()
        self._nodes_at = Index[Address, Node]()
        self._nodes_with = Index[Network, Node]()
        self._slices_at = Index[Address, EndpointSlice]()
        self._slices_of = Index[Ref, EndpointSlice]()
        self._policies_in = Index[str, Policy]()
        self._tiers: dict[Ref, tuple[Endpoint, Tiers]] = {}
        self._pod_networks = _PodNetworks(pod_networks)
        for each in objects:
            self.apply(each)

    def apply(self, event: Event) -> Change:
        old = self._objects.get(event.ref)
        new = None if isinstance(event, Deleted) else event
        if old == new:
            return Change()
        versions = [each for each in (old, new) if each is not None]
        touched = {address for each in versions for address in self._addresses_affected_by(each)}
        owners = {address: self._owner(address) for address in touched}

        if old is not None:
            self._file(old, present=False)
        if new is not None:
            self._file(new, present=True)

        policies = any(_policy_in(each) for each in versions)
        if policies:
            self._tiers.clear()
        self._tiers.pop(event.ref, None)
        vacated = {address for address, owner in owners.items() if owner and not self._is_owner(owner, address)}
        return Change(touched, vacated, policies)

    def get(self, kind: type[Kind], namespace: str, name: str) -> Kind | None:
        found = self._objects.get(Ref(kind.__name__, namespace, name))
        return found if isinstance(found, kind) else None

    def every(self, kind: type[Kind]) -> list[Kind]:
        return [each for each in self._objects.values() if isinstance(each, kind)]

    def pods_on(self, node: str) -> Collection[Pod]:
        """The node's pods that have not finished."""
        return self._pods_on[node]

    def slices_of(self, service: Ref) -> Collection[EndpointSlice]:
        return self._slices_of[service]

    def node_addresses(self) -> frozenset[Address]:
        return frozenset(self._nodes_at.keys())

    def addresses(self) -> set[Address]:
        """Every address that some object names."""
        return {*self._pods_at.keys(), *self._nodes_at.keys(), *self._slices_at.keys()}

    @property
    def pod_networks(self) -> AddressSet:
        """Where pods live: the declared networks, and the address of any pod outside them."""
        return self._pod_networks.current(self._nodes_with.keys(), self._pods_at)

    def endpoint(self, address: Address) -> Endpoint:
        if (pod := self._owner(address)) is None:
            node = min(self._nodes_at[address], key=lambda each: each.ref, default=None)
            return Endpoint(address, node=node, unowned=node is None and address in self.pod_networks)
        name = pod.ref.namespace
        namespace = self.get(Namespace, "", name)
        account = self.get(ServiceAccount, name, pod.service_account)
        return Endpoint(
            address,
            pod=pod,
            identity=SpiffeID.of_service_account(self.trust_domain, name, pod.service_account),
            namespace_labels=namespace.labels if namespace else {NAMESPACE_NAME_LABEL: name},
            mesh=max((each.mesh for each in (namespace, account) if each), default=Mesh.DISABLED),
        )

    def policies_for(self, subject: Endpoint) -> Tiers:
        """The policies that select a pod, in order within each tier."""
        assert subject.pod is not None
        ref = subject.pod.ref
        known, tiers = self._tiers.get(ref, (None, {}))
        if not known or (known.pod, known.namespace_labels) != (subject.pod, subject.namespace_labels):
            candidates = (*self._policies_in[_CLUSTER_WIDE], *self._policies_in[ref.namespace])
            selecting = sorted((each for each in candidates if each.subject.matches(subject)), key=lambda p: p.rank)
            tiers = {tier: [each for each in selecting if each.tier is tier] for tier in Tier}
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
            for pod in [owner] if owner else self._pods_at[address]:  # with no owner, these share a node's address
                if pod.ref.namespace == ref.namespace and service.selector.matches(pod.labels):
                    ports += resolve(service.targets, pod.ports)
        return ports

    def _owner(self, address: Address) -> Pod | None:
        # An address can be reused before its last pod has left the API. The newcomer has it.
        claimants = (pod for pod in self._pods_at[address] if not pod.host_network)
        return max(claimants, key=lambda pod: (not pod.terminating, pod.created, pod.ref), default=None)

    def _is_owner(self, pod: Pod, address: Address) -> bool:
        owner = self._owner(address)
        return owner is not None and owner.instance == pod.instance

    def _addresses_affected_by(self, changed: Object) -> Iterable[Address]:
        match changed:
            case Pod() | Node() | EndpointSlice():
                return changed.addresses
            case Namespace():
                return _addresses_of(self._pods_in[changed.ref.name])
            case ServiceAccount(ref=ref):
                return _addresses_of(pod for pod in self._pods_in[ref.namespace] if pod.service_account == ref.name)
            case Service(ref=ref, selector=selector):
                selected = (pod for pod in self._pods_in[ref.namespace] if selector and selector.matches(pod.labels))
                return _addresses_of([*selected, *self._slices_of[ref]])
            case Policy() | ServiceCIDR():
                return ()

    def _file(self, each: Object, *, present: bool) -> None:
        ref = each.ref
        if present:
            self._objects[ref] = each
        else:
            del self._objects[ref]
        match each:
            case Pod(finished=False):
                pod = each if present else None
                self._pods_at.file(each.addresses, ref, pod)
                self._pods_in.file([ref.namespace], ref, pod)
                self._pods_on.file([each.node], ref, pod)
                self._pod_networks.pod_changed(each)
            case Node():
                self._nodes_at.file(each.addresses, ref, each if present else None)
                self._nodes_with.file(each.pod_networks, ref, each if present else None)
                self._pod_networks.forget()
            case EndpointSlice():
                self._slices_at.file(each.addresses, ref, each if present else None)
                self._slices_of.file([each.service], ref, each if present else None)
        if isinstance(each, Pod | Service | ServiceCIDR):
            self.frontends.file(each, present=present)
        if policy := _policy_in(each):
            scope = ref.name if isinstance(each, Namespace) else ref.namespace
            self._policies_in.file([scope], ref, policy if present else None)


class _PodNetworks:
    """Working them out reads every pod, so the result is kept until an event can have changed it."""

    def __init__(self, configured: Iterable[Network]) -> None:
        self._configured = tuple(configured)
        self._declared = AddressSet()
        self._all: AddressSet | None = None

    def current(self, of_nodes: Iterable[Network], pods_at: Index[Address, Pod]) -> AddressSet:
        if self._all is None:
            self._declared = AddressSet.of([*self._configured, *of_nodes])
            self._all = self._declared | AddressSet.of(
                address
                for address in pods_at.keys()  # noqa: SIM118
                if address not in self._declared and not all(pod.host_network for pod in pods_at[address])
            )
        return self._all

    def pod_changed(self, pod: Pod) -> None:
        if not pod.host_network and any(address not in self._declared for address in pod.addresses):
            self.forget()

    def forget(self) -> None:
        self._all = None


def _policy_in(each: Object) -> Policy | None:
    if isinstance(each, Namespace | Service):
        return access_policy(each)
    return each if isinstance(each, Policy) else None


def _addresses_of(holders: Iterable[Pod | EndpointSlice]) -> list[Address]:
    return [address for holder in holders for address in holder.addresses]
