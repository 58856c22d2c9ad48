"""What a lab's clients ask of its supervisor: one line of JSON each way, and perhaps a descriptor with the answer."""

from enum import StrEnum
from typing import Any

from msgspec import Struct

SOCKET_NAME = "lab.sock"
# What a supervisor prints once it has started.
LISTENING = "The lab is listening."


class Datapath(StrEnum):
    """How a lab's nodes move their pods' packets."""

    ROUTED = "routed"  # a routed link to each pod
    BRIDGE = "bridge"  # a bridge on each node
    OVERLAY = "overlay"  # a bridge on each node, VXLAN between the nodes, and masquerading
    REDIRECT = "redirect"  # from link to link, past the node's IP hooks


class LabOptions(Struct, frozen=True):
    """The settings of a lab, which are fixed when it starts."""

    trust_domain: str
    certificate_seconds: int  # the lifetime of workloads' certificates
    bridged: bool = False  # the older way to ask for `Datapath.BRIDGE`; any other datapath than the default wins
    observing: bool = False  # run the agents with --node-table=observe
    relays: dict[str, str] = {}  # each agent's --relay, by node; the default is "auto"
    agent_arguments: tuple[str, ...] = ()  # further arguments for every agent
    pod_networks: tuple[str, ...] = ()  # CIDRs from which to allocate the pod networks of nodes that have none
    datapath: Datapath = Datapath.ROUTED

    @property
    def chosen_datapath(self) -> Datapath:
        return Datapath.BRIDGE if self.bridged and self.datapath == Datapath.ROUTED else Datapath(self.datapath)


class LinkEnd(Struct, frozen=True):
    """What another lab needs to know to link to this one."""

    name: str
    fabric: str  # the path of the fabric's network namespace
    device: str  # the name of the interface that leads to this lab, in a partner's fabric


class _Request(Struct, frozen=True):
    """A request's tag is sent as its `type`, so it must stay as it is when its class is renamed."""


class Apply(_Request, frozen=True, tag="Apply"):
    """Make these Kubernetes objects the lab's whole state."""

    documents: list[dict[str, Any]]
    dns_names: dict[str, list[str]] | None = None  # turns DNS on, with these outside names. None: DNS stays as it is


class Describe(_Request, frozen=True, tag="Describe"):
    """Ask for the lab's `Description`."""


class Locate(_Request, frozen=True, tag="Locate"):
    """Ask for the `Location` of a pod, a node or an address."""

    target: str


class OpenSocket(_Request, frozen=True, tag="OpenSocket"):
    """Open a socket in the target's network namespace. Its descriptor comes with the reply."""

    target: str
    family: int
    kind: int
    protocol: int


class StopAgent(_Request, frozen=True, tag="StopAgent"):
    """Send a node's agent a signal, and wait for it to exit."""

    node: str
    signal: int


class StartAgent(_Request, frozen=True, tag="StartAgent"):
    """Start a node's agent, if it is not running."""

    node: str


class RestartAgent(_Request, frozen=True, tag="RestartAgent"):
    """Replace a node's agent: by a hand-over, or with `kill` after killing the old one."""

    node: str
    kill: bool
    relay: str | None = None


class ReplaceAuthority(_Request, frozen=True, tag="ReplaceAuthority"):
    """Replace the CA's certificate and key."""

    pem: bytes


class Partition(_Request, frozen=True, tag="Partition"):
    """Cut exactly these nodes off from the rest of the lab."""

    nodes: list[str]


class LinkLabs(_Request, frozen=True, tag="Link"):
    """Link this lab to another."""

    partner: LinkEnd
    trial: bool  # only check that their addresses do not clash


class Down(_Request, frozen=True, tag="Down"):
    """End the lab."""


Request = (
    Apply
    | Describe
    | Locate
    | OpenSocket
    | StopAgent
    | StartAgent
    | RestartAgent
    | ReplaceAuthority
    | Partition
    | LinkLabs
    | Down
)


class Description(Struct, frozen=True):
    """What a lab is running."""

    documents: list[dict[str, Any]]  # the applied objects, with the nodes, addresses and so on that the lab made up
    agent_directories: dict[str, str]  # each agent's --run-dir, by node
    authority: str  # the path of the CA's certificate and key
    link_end: LinkEnd
    trust_domain: str
    datapath: Datapath = Datapath.ROUTED


class Location(Struct, frozen=True):
    """The paths of the namespaces that a process must join to be in one of the lab's hosts."""

    network_namespace: str
    user_namespace: str | None
    resolv_conf: str | None = None  # the text of that file, for a pod of a lab that has DNS


class LabReply(Struct, frozen=True, omit_defaults=True):
    """The answer to any request. It has succeeded unless `error` is set."""

    error: str | None = None
    description: Description | None = None
    location: Location | None = None
