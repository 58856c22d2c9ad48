"""What the two agents say, in this order. docs/protocol.md is the specification."""

from msgspec import Struct

from proxy.estate import PodEstate

SOCKET_NAME = "handover.sock"
FORMAT = 1


class _Message(Struct, tag=str.lower):
    pass


class Hello(_Message):
    formats: tuple[int, ...]
    tunnel_formats: tuple[int, ...]  # those that its relay can resume
    born: float


class Refusal(_Message):
    reason: str


class Offer(_Message):
    """The old agent has stopped changing the node's rules and its list of pods. It still moves connections."""

    format: int
    credentials: list[bytes]


class Ready(_Message):
    pass


class Estate(_Message):
    """The old agent has stopped. The last descriptor with this is the lock on the node."""

    pods: list[PodEstate]


class Received(_Message):
    pass


class Commit(_Message):
    pass
