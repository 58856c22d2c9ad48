"""An end of a connection that a tenant may not read, such as a workload of another namespace.

Too little is known to make one Endpoint of it. It could be a pod, which may or may not be enrolled, or a node, or
neither. So `examples` gives an Endpoint for each such case. Their labels, ServiceAccounts and addresses are made up,
and matching.py never looks at those.
"""

from collections.abc import Iterator
from enum import Flag, auto
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple

from msgspec.structs import replace

from identity.spiffe import SpiffeID
from policy.addresses import Address
from policy.flow import Endpoint
from policy.objects import NO_ACCOUNT, Mesh, Node, Pod, Ref
from watchword.analysis.tenants.snapshot import TenantSnapshot

UNNAMED = "_other"  # stands for a namespace or a node that no rule names. No real one can have this name
_UNSPECIFIED: dict[int, Address] = {4: IPv4Address(0), 6: IPv6Address(0)}


class Owner(Flag):
    """What may have an address."""

    POD = auto()
    NODE = auto()  # which includes a hostNetwork pod
    OTHER = auto()
    ANY = POD | NODE | OTHER


class HiddenEnd(NamedTuple):
    """What is known of an end. A field that is None is not known."""

    name: str  # as output shows it
    owner: Owner
    namespace: str | None = None  # if it is a pod
    service_account: str | None = None
    node: str | None = None  # if it is a node
    address: Address | None = None
    domain_name: str | None = None  # under which the client has looked it up
    service: Ref | None = None  # of which it is an endpoint
    translated: bool = False  # the port that was dialled may lead to any other
    may_be_own: bool = False  # it may turn out to be one of the tenant's own pods

    def examples(self, snapshot: TenantSnapshot, other: Endpoint) -> Iterator[Endpoint]:
        """An Endpoint for each sort of thing that this may be, in a connection with `other`."""
        version, cluster = other.address.version, snapshot.cluster
        address = self.address or _UNSPECIFIED[version]
        if Owner.POD in self.owner:
            namespace, account = self.namespace or UNNAMED, self.service_account or NO_ACCOUNT
            pod = Pod(Ref("Pod", namespace, self.name), "hidden", {}, account, UNNAMED, (address,))
            plain = Endpoint(
                address, pod, identity=SpiffeID.of_service_account(cluster.trust_domain, namespace, account)
            )
            is_covered = cluster.federation.ambient is not None
            yield replace(plain, mesh=Mesh.AUDIT)
            yield plain
            yield replace(plain, pod=replace(pod, istio_redirected=True), ambient=is_covered)
        if Owner.NODE in self.owner:
            # A pod's own node is a special case, and a stand-in's real pods could be on any node.
            may_be_either = self.node is None or (self.node != UNNAMED and snapshot.is_made_up(other))
            for name in [UNNAMED, other.pod.node] if may_be_either and other.pod else [self.node or UNNAMED]:
                yield Endpoint(address, node=Node(Ref("Node", "", name), {}, (), ()))
            if self.node in (None, UNNAMED):
                yield Endpoint(address, claimed_by=UNNAMED)
        if Owner.OTHER in self.owner:
            yield Endpoint(address)
            if self.domain_name:
                yield Endpoint(address, names=(self.domain_name,))
            for domain in cluster.federation.domains if self.address is None else ():
                if domain.networks.size:
                    yield Endpoint(address, federated=True)
                    yield Endpoint(address, identity=SpiffeID(domain.ref.name), federated=True)


def hidden_at(snapshot: TenantSnapshot, address: Address, *, dialled: bool = False) -> HiddenEnd | None:
    """Whatever has this address, or None if the snapshot knows all about it.

    A connection to an address that was `dialled` may be translated, as at a node port or a Service's address.
    """
    end = snapshot.cluster.endpoint(address)
    if address in snapshot.own_addresses or end.federated:
        return None
    if dialled and address in snapshot.frontend_networks:
        return HiddenEnd(str(address), Owner.ANY, translated=True, may_be_own=snapshot.has_frontends)
    if end.node and address in snapshot.node_addresses.get(end.node.ref.name, ()):
        return HiddenEnd(end.node.ref.name, Owner.NODE, node=end.node.ref.name, address=address)
    # The snapshot makes up addresses for pods and nodes that lack them. The real owner of such an address is unknown.
    if address in snapshot.pod_networks or end.pod or end.node or end.unowned:
        return HiddenEnd(str(address), Owner.ANY, address=address)
    if address in snapshot.frontend_networks:
        return HiddenEnd(str(address), Owner.NODE | Owner.OTHER, address=address)
    return None
