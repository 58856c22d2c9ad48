"""The messages of a hand-over, in the order in which they are sent. docs/protocol.md is the specification."""

from msgspec import Struct

from proxy.handover_state import PodState

SOCKET_NAME = "handover.sock"
FORMAT = 1
# The tables that version 0.1.0 maintains. Its `Hello` does not list them.
_TABLES_OF_0_1_0 = ("inet watchword", "bridge watchword", "inet watchword_kubelet", "inet watchword_capture")


class _Message(Struct):
    """A message's tag is sent as its `type`, so it must stay as it is when its class is renamed."""


class Hello(_Message, tag="hello"):
    """From the new agent: what it can take over.

    After a rollback the new agent is the older version. So a field that is added here needs a default that describes
    version 0.1.0, which does not send it.
    """

    formats: tuple[int, ...]  # the formats of the hand-over that it reads
    tunnel_formats: tuple[int, ...]  # the formats of tunnel state that its relay can resume
    born: float  # when its pod first ran, in seconds since boot
    tables: tuple[str, ...] = _TABLES_OF_0_1_0  # the nftables tables that it keeps up to date
    nested: bool = False  # whether it proxies for containers that run inside a pod
    link_formats: tuple[int, ...] = ()  # the formats in which its relay process can pull links from ours


class Refusal(_Message, tag="refusal"):
    """From the old agent, in place of an offer: it will not hand over to this agent."""

    reason: str


class Offer(_Message, tag="offer"):
    """From the old agent: it has stopped changing the node's rules and its list of pods, but still moves bytes."""

    format: int
    credentials: list[bytes]  # its keys and certificates, so that the new agent need not wait for the issuer


class Ready(_Message, tag="ready"):
    """From the new agent: it has read the list of pods, and the old one may pause the connections."""


class Transfer(_Message, tag="estate"):
    """From the old agent: the state of its paused pods. The last descriptor that comes with it is the node lock."""

    pods: list[PodState]


class Received(_Message, tag="received"):
    """From the new agent: it has the whole transfer, and has used none of it."""


class Commit(_Message, tag="commit"):
    """From the old agent: it will never resume, so the node and its connections are the new agent's."""
