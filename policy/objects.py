"""The Kubernetes objects that policies refer to, reduced to the fields that matter."""

from enum import IntEnum, StrEnum

from msgspec import Struct

from policy.addresses import Address, Network
from policy.ports import DeclaredPort, Port
from policy.selectors import Labels, Selector

MESH_LABEL = "watchword.dev/mesh"
NAMESPACE_NAME_LABEL = "kubernetes.io/metadata.name"
ACCESS_ANNOTATION = "net.alpha.kubernetes.io/access-policy"


class Ref(Struct, frozen=True, order=True):
    kind: str
    namespace: str  # empty for a cluster-scoped object
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name


class Mesh(IntEnum):
    """Enrolment, from the loosest to the tightest."""

    DISABLED = 0
    AUDIT = 1
    ENFORCE = 2


class Access(StrEnum):
    OPEN = "Open"
    CLOSED = "Closed"


class Namespace(Struct, frozen=True):
    ref: Ref
    labels: Labels
    mesh: Mesh = Mesh.DISABLED
    access: Access | None = None


class ServiceAccount(Struct, frozen=True):
    ref: Ref
    mesh: Mesh


class Node(Struct, frozen=True):
    ref: Ref
    labels: Labels
    addresses: tuple[Address, ...]
    pod_networks: tuple[Network, ...]


class Pod(Struct, frozen=True):
    ref: Ref
    uid: str
    labels: Labels
    service_account: str
    node: str  # empty until it is scheduled
    addresses: tuple[Address, ...]
    ports: tuple[DeclaredPort, ...] = ()
    host_network: bool = False
    finished: bool = False
    terminating: bool = False
    created: str = ""  # RFC 3339 in UTC, so it sorts as text

    @property
    def instance(self) -> tuple[Ref, str, str]:
        """Tells this pod from an earlier or later one of the same name. Pods from files may have no UID."""
        return self.ref, self.uid, self.service_account


class ServicePort(Struct, frozen=True):
    name: str
    target: Port


class Service(Struct, frozen=True):
    ref: Ref
    selector: Selector | None
    ports: tuple[ServicePort, ...]
    access: Access | None = None

    @property
    def targets(self) -> tuple[Port, ...]:
        return tuple(port.target for port in self.ports)


class EndpointSlice(Struct, frozen=True):
    ref: Ref
    service: Ref
    addresses: frozenset[Address]
    ports: tuple[DeclaredPort, ...]
