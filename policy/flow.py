"""A connection, as policy sees it."""

from enum import StrEnum
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from identity.spiffe import SpiffeID
from policy.addresses import Address
from policy.objects import Mesh, Node, OtherMesh, Pod
from policy.ports import Protocol
from policy.selectors import Labels


class Direction(StrEnum):
    """Which end's policies are asked: the destination's for ingress, and the source's for egress."""

    INGRESS = "ingress"
    EGRESS = "egress"

    @property
    def opposite(self) -> "Direction":
        return Direction.EGRESS if self is Direction.INGRESS else Direction.INGRESS


class Endpoint(Struct, frozen=True):
    """An address, and what the cluster knows of its owner. A hostNetwork pod shows as its node."""

    address: Address
    pod: Pod | None = None
    node: Node | None = None
    identity: SpiffeID | None = None
    namespace_labels: Labels = {}
    mesh: Mesh = Mesh.DISABLED  # the tighter of its Namespace's and its ServiceAccount's labels
    unowned: bool = False  # in the pod networks, with no known owner: probably a pod whose event is on its way
    federated: bool = False  # in a foreign trust domain's networks. Only a certificate gives it an identity
    # Its pod's RuntimeClass is one that the administrator keeps out of the mesh. `mesh` still sets its default deny.
    unenrolled_runtime: bool = False
    claimed_by: str | None = None  # the node that claims it, if no pod has it and no Node lists it. See claims.py
    agentless: bool = False  # its pod is on a node that can run no agent, such as one with Windows
    other_mesh: OtherMesh | None = None  # its Namespace gives it to that mesh. `mesh` still sets its default deny
    # It is not enrolled, and a TrustDomain covers it as a pod of Istio's ambient mesh. So its TCP with enrolled pods is
    # HBONE or nothing. A tenant can cause this, so it must never open anything.
    ambient: bool = False
    # The DNS names for which a flow's source was given this address, with the latest first. See `Cluster.named`.
    names: tuple[str, ...] = ()

    @property
    def enrolled(self) -> bool:
        """Whether it is a pod that has a proxy and a certificate, and so speaks mTLS."""
        if self.mesh is Mesh.DISABLED or self.unenrolled_runtime or self.agentless or self.other_mesh:
            return False
        return not (self.pod and self.pod.static)

    @property
    def of_a_node(self) -> bool:
        """Whether a Node lists the address or claims it. This is what `group: Nodes` matches."""
        return self.node is not None or self.claimed_by is not None

    def fields(self) -> dict[str, object]:
        """The endpoint as logs and JSON output show it."""
        return {
            "address": str(self.address),
            "pod": str(self.pod.ref) if self.pod else None,
            "identity": str(self.identity) if self.identity else None,
            **({"federated": True} if self.federated else {}),
            **({"ambient": True} if self.ambient else {}),
            **({"name": self.names[0]} if self.names else {}),
            **({"node": self.claimed_by} if self.claimed_by else {}),
        }

    def has_owner_of(self, other: Self) -> bool:
        """Whether both addresses belong to the same pod."""
        return self.pod is not None and other.pod is not None and self.pod.instance == other.pod.instance

    def is_same_peer(self, earlier: Self) -> bool:
        """Whether an address still belongs to the same pod as before, or is still federated."""
        return self.has_owner_of(earlier) or (self.federated and earlier.federated)


class Flow(Struct, frozen=True):
    """A connection to decide. Its destination is the one after any translation: a Service's endpoint, not its IP."""

    source: Endpoint
    destination: Endpoint
    protocol: Protocol | None  # None: a protocol without ports, such as ICMP
    port: int
    mtls: bool = False
    # It is plaintext between two enrolled pods, and was opened before their enrolment. It had no way to show a
    # certificate, so rules do not demand one of it.
    predates_enrolment: bool = False
    # It is HBONE between two of this cluster's pods, one of which has a proxy of Istio's. Only the other's proxy
    # both sees the true port and knows our policies, so that one decides both directions.
    via_ztunnel: bool = False

    @classmethod
    def new(cls, source: Endpoint, destination: Endpoint, protocol: Protocol | None, port: int) -> Self:
        """A new connection between these ends, with `mtls` set if it would be made under mTLS."""
        if (source.ambient and destination.enrolled) or (source.enrolled and destination.ambient):
            is_tcp = protocol is Protocol.TCP
            return cls(source, destination, protocol, port, mtls=is_tcp, via_ztunnel=is_tcp)
        if source.federated:  # a foreign client chooses whether to use mTLS, and has an identity only if it does
            meshed = destination.enrolled and source.identity is not None
        else:
            speaks_mtls = destination.enrolled or destination.federated
            meshed = source.enrolled and speaks_mtls and not source.has_owner_of(destination)
        return cls(source, destination, protocol, port, mtls=meshed and protocol is Protocol.TCP)

    def proved(self, direction: Direction, identity: SpiffeID) -> Self:
        """The same flow, once its peer in this direction has shown a certificate for `identity` over HBONE."""
        side, peer = "source" if direction is Direction.INGRESS else "destination", self.peer(direction)
        return replace(self, mtls=True, via_ztunnel=peer.pod is not None, **{side: replace(peer, identity=identity)})

    def in_plaintext(self) -> Self:
        """The same flow, for an open connection that no proxy carries.

        If both its pods are enrolled, it must date from before that. An ambient pod gets no such allowance, since a
        tenant can make a pod count as one.
        """
        return replace(self, mtls=False, via_ztunnel=False, predates_enrolment=self.mtls and not self.via_ztunnel)

    def subject(self, direction: Direction) -> Endpoint:
        """The end whose policies decide this direction."""
        return self.destination if direction is Direction.INGRESS else self.source

    def peer(self, direction: Direction) -> Endpoint:
        """The end that this direction's rules name, in `from` or `to`."""
        return self.source if direction is Direction.INGRESS else self.destination
