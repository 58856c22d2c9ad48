"""What the node table needs to know about its node, beyond what the API objects say."""

from enum import Enum, auto

from msgspec import Struct

from policy.addresses import Address, AddressSet
from policy.cluster import Cluster
from policy.federated_egress import reachable
from policy.flow import Endpoint


class PodLink(Struct, frozen=True):
    """The node's end of one pod's network interface."""

    interface: str
    addresses: frozenset[Address]
    owned: bool = True  # False once the pod has finished or left the cluster, when its addresses may be reused
    bridged: bool = False  # the interface is a port of a bridge


class PortGuard(Enum):
    """Where the kernel lets a table check the frames on a bridge's port."""

    BRIDGE = auto()  # in the bridge family
    NETDEV = auto()  # in the netdev family
    NETDEV_INGRESS = auto()  # in the netdev family, but only the frames that the pod sends
    NONE = auto()


class KernelFacts(Struct, frozen=True):
    """How the tables must be written for a kernel that lacks a feature. The defaults suit one that has them all."""

    # Each local pod's address, with the index of the interface that leads to it. None if rules can look that up.
    routes: frozenset[tuple[Address, int]] | None = None
    port_guard: PortGuard = PortGuard.BRIDGE
    sets_timeouts: bool = True  # whether a rule can set a connection's conntrack timeouts
    edits_packets: bool = True  # False in a user namespace, where the kernel may forbid it


class NodeFacts(Struct, frozen=True):
    """What the agent has found on its node, and how it is set to run there."""

    node: str
    links: tuple[PodLink, ...] = ()
    captured: frozenset[Address] = frozenset()  # the addresses of the pods whose capture is proven
    held: AddressSet = AddressSet()  # the pod networks: every captured pod holds its SYNs to and from these
    observing: bool = False  # log what policy denies, and let it pass
    federated: AddressSet = AddressSet()  # the networks of foreign trust domains, whose SYNs are held too
    kernel: KernelFacts = KernelFacts()
    recording: bool = False  # copy allowed flows to the agent, for the flow record

    def reachable_from(self, cluster: Cluster, pod: Endpoint | None) -> AddressSet:
        """The federated addresses to which a table lets a local pod's proxy connect. `pod` is None if it is unknown."""
        if self.observing:
            return self.federated
        if pod and pod.address in self.captured and self.federated.size:
            return reachable(cluster, pod)
        return AddressSet()
