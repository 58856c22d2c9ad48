"""The messages between an agent and a worker of its relay, in MessagePack. The relay's messages.rs has the same.

Commands have no reply of their own. They are carried out in order, and events arrive in the order of their causes.
A `pod` is the inode of a network namespace, and a `link` is an ID that is unique within one worker.
"""

from msgspec import Struct

from proxy.relay.frames import ConnectResult

# The version of these messages, and of the links that one relay passes to the next.
FORMAT = 1
MAX_PACKET = 128 << 10
MAX_LINK_ID = (1 << 31) - 1


class Terms(Struct):
    """What the agent says of a link when it gives it to the relay."""

    pod: int
    address: str
    peer: str
    is_hbone: bool = False
    expiry: float = 0.0  # when the first of the two certificates expires, in Unix time. Nothing opens after that
    ping_after: float = 0.0  # the seconds of silence after which the peer is sent a PING
    note: bytes = b""  # a `LinkNote`, which the relay only keeps for the next agent


class Command(Struct):
    """From the agent. A tag is sent as the message's `type`, so it must stay as it is when its class is renamed."""


class Greet(Command, tag="hello"):
    """Become the worker's agent. If it has one already, it closes the connection."""

    format: int


class Abort(Command, tag="abort"):
    """In place of `Greet`: reset every link. Relays of every version must go on understanding this.

    Without `even_with_agent`, a worker that has an agent takes it as `Retire`, until that agent sends `List`.
    """

    even_with_agent: bool


class Pull(Command, tag="pull"):
    """Take the links of this worker's pods from the worker of another relay, whose socket is at `path`."""

    path: str


class List(Command, tag="list"):
    """Send `Listed` for every link, and then report each afresh."""


class Sync(Command, tag="sync"):
    """Report all that has happened so far, and then send `Synced`."""


class Heartbeat(Command, tag="heartbeat"):
    """Keep the grants. They lapse 30 s after the last of these."""


class Retire(Command, tag="retire"):
    """Reset every link when this agent goes, since its successor cannot take them."""


class Attach(Command, tag="attach"):
    """Start reading a pod's held SYNs and its listeners.

    Its descriptors are the pod's namespace if `has_namespace`, its queue of SYNs, a socket for the SYNs that no grant
    covers, and its listeners.
    """

    pod: int
    addresses: list[tuple[str, int, int]]  # each with the index of its interface, and the TCP segment size to offer
    has_namespace: bool  # if not, the pod is the relay's own namespace


class Detach(Command, tag="detach"):
    """Undo `Attach`, and withdraw the pod's grants. Its open connections go on, and new ones wait."""

    pod: int


class RemovePod(Command, tag="leave"):
    """The pod is being removed. Send what its applications have written, and then end its links."""

    pod: int


class Route(Command, tag="route"):
    """When the pod dials this address and port, pick one of these endpoints at random. Each still needs a grant."""

    pod: int
    dialled: str
    endpoints: list[str]


class ForgetRoutes(Command, tag="forget_routes"):
    """Undo every `Route`."""


class Adopt(Command, tag="adopt"):
    """Take a link whose handshake is complete. Its descriptor is the socket."""

    link: int
    terms: Terms
    is_server: bool
    suite: str
    sending: bytearray
    receiving: bytearray
    unread: bytes  # ciphertext that was read past the handshake

    def __repr__(self) -> str:
        return f"Adopt(link={self.link})"  # so that no log can show the keys


class Details(Struct):
    """What the relay keeps of a connection with no tunnel, to give back in its `Ending`."""

    port: int
    source_port: int
    dialled: str


class Join(Command, tag="join"):
    """Relay between two sockets with no tunnel. Its descriptors are the application's, and the endpoint's.

    The connection is then reported, listed and reset as if it were a link.
    """

    link: int
    terms: Terms
    details: Details


class Open(Command, tag="open"):
    """Ask the peer for the connection of a held SYN, and answer the SYN to match.

    If `grant` is not zero, the relay may from now on do the same by itself for this port, while the link has fewer
    connections than that.
    """

    link: int
    port: int
    syn: bytes
    microseconds_held: int
    grant: int


class Admit(Command, tag="admit"):
    """Answer `Asked`: dial the application on this port. `grant` is as in `Open`."""

    link: int
    stream: int
    port: int
    grant: int


class Refuse(Command, tag="refuse"):
    """Answer `Asked` with this HTTP status. With `silent`, the client application is to hear nothing."""

    link: int
    stream: int
    status: int
    silent: bool = False


class TurnAway(Command, tag="turn_away"):
    """Answer `Asked`: drain the link, and have the client ask again on another."""

    link: int
    stream: int


class Withdraw(Command, tag="withdraw"):
    """End the grant for this port."""

    link: int
    port: int


class Cut(Command, tag="cut"):
    """End the grant for this port, reset its connections, and send `WasCut`.

    With `spare_complete`, an application may still read what has come on a stream that is over.
    """

    link: int
    port: int
    spare_complete: bool


class Drain(Command, tag="drain"):
    """Open no more connections on the link, and close it once its last has ended."""

    link: int


class Reset(Command, tag="reset"):
    """Reset the link and its connections. `spare_complete` is as in `Cut`."""

    link: int
    spare_complete: bool


class Welcome(Struct, tag="welcome"):
    """The answer to `Greet`."""

    format: int
    workers: int


class Synced(Struct, tag="synced"):
    """The answer to `Sync`."""


class Failed(Struct, tag="failed"):
    """A command could not be carried out."""

    reason: str


class NotAttached(Struct, tag="not_attached"):
    """`Attach` has failed, so the pod's new connections wait."""

    pod: int
    reason: str


class Listed(Struct, tag="listed"):
    """A link that an earlier agent has left."""

    link: int
    terms: Terms
    connections: int
    ports: list[int]  # the servers' ports of those connections
    is_plain: bool  # it has come from `Join`


class Outcome(Struct, array_like=True):
    """What became of one attempt to connect."""

    port: int
    source_port: int
    result: ConnectResult
    status: int  # the HTTP status of the response
    microseconds_held: int
    dialled: str | None  # at the client's end, the address and port that it asked for, unless those are the server's


class Ending(Struct, array_like=True):
    """A connection that was made, and has ended."""

    port: int
    source_port: int
    sent: int
    received: int
    microseconds: int
    dialled: str | None  # as in `Outcome`


class Tally(Struct):
    """What has happened on a link since its last report."""

    opened: int  # the connections that began under a grant
    closed: int  # each `Open` and each `Admit` also counts here once, even if its connection never began
    sent: int
    received: int
    outcomes: list[Outcome]
    endings: list[Ending]


class Failure(Struct):
    """Why a link's socket has ended."""

    cause: str  # a `HandshakeFailure`
    reason: str


class LinkStatus(Struct):
    """What the agent needs to know to choose a link for a new connection."""

    greeted: bool = False  # the peer's first SETTINGS have come
    capacity: int = 0  # how many connections it may have. Zero while it takes no new one
    busy: bool = False  # it carries a bulk transfer
    failure: Failure | None = None
    ended: bool = False  # it has gone from this relay, and this is its last report


class Report(Struct, tag="report"):
    """A link's news. Outcomes under a grant come within about 50 ms. Byte counts alone wait for a `Sync`."""

    link: int
    tally: Tally
    status: LinkStatus


class Request(Struct):
    """What the relay has read from a request's headers."""

    is_connect: bool  # it is a well-formed, plain CONNECT
    authority: str
    source_port: int  # the client application's, according to the peer. Zero if it does not say


class Asked(Struct, tag="asked"):
    """A request that no grant covers. It must be answered with `Admit`, `Refuse` or `TurnAway`."""

    link: int
    stream: int
    request: Request


class WasCut(Struct, tag="was_cut"):
    """The answer to `Cut`, with the client's port of each connection that was open."""

    link: int
    port: int
    source_ports: list[int]


class Accepted(Struct, tag="accepted"):
    """The pod's listener has accepted a connection that the relay did not steer. Its descriptor is the socket."""

    pod: int


LinkEvent = Report | Asked | WasCut
PodEvent = Accepted | NotAttached
Event = Welcome | Synced | Failed | Listed | LinkEvent | PodEvent
