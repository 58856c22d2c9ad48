"""The Kubernetes objects that policies refer to, reduced to the fields that matter.

Each class is looked up by its name, which must be the object's Kubernetes kind. Those with `gc=False` exist once or
more for every pod, and can be in no reference cycle, so the garbage collector is spared from visiting them.
"""

from enum import IntEnum, StrEnum

from msgspec import Struct

from identity.bundle import TrustBundle
from identity.bundle_endpoint import BundleEndpoint
from policy.addresses import Address, AddressSet, Network
from policy.ports import DeclaredPort, Port, Protocol
from policy.selectors import Labels, Selector

MESH_LABEL = "watchword.dev/mesh"
NAMESPACE_NAME_LABEL = "kubernetes.io/metadata.name"
ACCESS_ANNOTATION = "net.alpha.kubernetes.io/access-policy"
# Stands for the ServiceAccount of a static pod. Any node can create such a pod in any namespace, so it gets no
# certificate, and a name that no real ServiceAccount can have.
STATIC_ACCOUNT = "_static"
# Stands for a ServiceAccount that no rule names. No real one can have this name.
NO_ACCOUNT = "_none"
# The labels of nodes that can run no agent: Windows, AWS Fargate, and virtual nodes such as those of AKS.
AGENTLESS_NODE_LABELS = {
    "kubernetes.io/os": "windows",
    "eks.amazonaws.com/compute-type": "fargate",
    "type": "virtual-kubelet",
}


def can_run_agent(node_labels: Labels) -> bool:
    return all(node_labels.get(key) != value for key, value in AGENTLESS_NODE_LABELS.items())


class Ref(Struct, frozen=True, order=True, gc=False):
    """Names one object in the cluster."""

    kind: str
    namespace: str  # empty for a cluster-scoped object
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name


class Mesh(IntEnum):
    """The values of the label `watchword.dev/mesh`, from the loosest to the tightest."""

    DISABLED = 0
    AUDIT = 1
    ENFORCE = 2


class Access(StrEnum):
    """The values of the access-policy annotation."""

    OPEN = "Open"
    CLOSED = "Closed"


class OtherMesh(StrEnum):
    """The meshes to which a Namespace can give its pods. Watchword does not capture those pods."""

    ISTIO_AMBIENT = "Istio (ambient)"
    ISTIO_SIDECARS = "Istio (sidecars)"
    LINKERD = "Linkerd"


class Namespace(Struct, frozen=True):
    """A Namespace, with its enrolment label and its access-policy annotation."""

    ref: Ref
    labels: Labels
    mesh: Mesh = Mesh.DISABLED
    access: Access | None = None
    other_mesh: OtherMesh | None = None


class ServiceAccount(Struct, frozen=True):
    """A ServiceAccount, which matters only for its enrolment label. Pods have its identity whether or not it exists."""

    ref: Ref
    mesh: Mesh


class Node(Struct, frozen=True):
    """A Node, with its internal and external IPs and its podCIDRs."""

    ref: Ref
    labels: Labels
    addresses: tuple[Address, ...]
    pod_networks: tuple[Network, ...]


class AddressClaim(Struct, frozen=True):
    """The addresses that a node says it has, besides those that its Node lists. It is named for the Node."""

    ref: Ref
    addresses: tuple[Address, ...]


class PodPool(Struct, frozen=True):
    """Networks from which a CNI gives pods their addresses. Its `ref` has the CNI's own kind, such as IPPool."""

    ref: Ref
    networks: tuple[Network, ...]


class HostPort(Struct, frozen=True):
    """A port of a pod's node that is forwarded to one of the pod's."""

    address: Address | None  # None: every address of the pod's node
    protocol: Protocol
    number: int
    container_port: int


class Pod(Struct, frozen=True, gc=False):
    """A Pod. Most changes to its status leave this equal, and so cause no work."""

    ref: Ref
    uid: str
    labels: Labels
    service_account: str
    node: str  # empty until it is scheduled
    addresses: tuple[Address, ...]
    ports: tuple[DeclaredPort, ...] = ()  # only those that have a name
    host_ports: tuple[HostPort, ...] = ()
    host_network: bool = False
    finished: bool = False  # its phase is Succeeded or Failed
    terminating: bool = False
    created: str = ""  # RFC 3339 in UTC, so it sorts as text
    runtime_class: str = ""
    capabilities: tuple[str, ...] = ()  # of NET_ADMIN and NET_RAW, those that one of its running containers may have
    multi_homed: bool = False  # it asks Multus for further networks
    istio_redirected: bool = False  # it has the annotation by which Istio marks an ambient pod. Tenants can set that
    workload: str = ""  # its name within the namespace, such as deploy/web. See workload_names.py

    @property
    def static(self) -> bool:
        return self.service_account == STATIC_ACCOUNT

    @property
    def instance(self) -> tuple[Ref, str, str]:
        """Tells this pod from an earlier or later one of the same name. Pods from files may have no UID."""
        return self.ref, self.uid, self.service_account


class ServicePort(Struct, frozen=True):
    """One entry in a Service's `ports`."""

    name: str
    number: int
    target: Port
    node_port: int | None = None

    @property
    def protocol(self) -> Protocol:
        return self.target.protocol or Protocol.TCP


class Service(Struct, frozen=True):
    """A Service, with what policy needs and what the proxy needs to pick an endpoint as kube-proxy would."""

    ref: Ref
    selector: Selector | None
    ports: tuple[ServicePort, ...]
    access: Access | None = None
    cluster_addresses: tuple[Address, ...] = ()
    external_addresses: tuple[Address, ...] = ()
    balancer_addresses: tuple[Address, ...] = ()
    balancer_sources: AddressSet | None = None  # loadBalancerSourceRanges. None: any client
    internally_local: bool = False  # internalTrafficPolicy is Local
    externally_local: bool = False  # externalTrafficPolicy is Local
    affinity_seconds: int | None = None  # None: no session affinity

    @property
    def addresses(self) -> tuple[Address, ...]:
        return *self.cluster_addresses, *self.external_addresses, *self.balancer_addresses

    @property
    def targets(self) -> tuple[Port, ...]:
        return tuple(port.target for port in self.ports)


class Backend(Struct, frozen=True, gc=False):
    """One endpoint of an EndpointSlice."""

    address: Address
    ready: bool
    serving: bool
    terminating: bool
    node: str
    # Its topology hints.
    for_nodes: tuple[str, ...]
    for_zones: tuple[str, ...]


class EndpointSlice(Struct, frozen=True):
    """Some of a Service's endpoints, which all serve on the same ports."""

    ref: Ref
    service: Ref
    backends: tuple[Backend, ...]
    ports: tuple[DeclaredPort, ...]

    @property
    def addresses(self) -> list[Address]:
        return [backend.address for backend in self.backends]


class ServiceCIDR(Struct, frozen=True):
    """Networks from which Services get their cluster IPs."""

    ref: Ref
    networks: tuple[Network, ...]


class TrustDomain(Struct, frozen=True):
    """Another mesh's roots, and where its workloads live. The object is named for their trust domain."""

    ref: Ref
    bundle: TrustBundle
    networks: AddressSet
    ambient: bool = False  # it also covers this cluster's pods in Istio's ambient mesh
    endpoint: BundleEndpoint | None = None  # where the issuer fetches `bundle` from
    polls_our_bundle: bool = False  # it fetches this cluster's roots from the bundle server
