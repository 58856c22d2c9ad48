"""What one agent's proxy hands to the next. docs/protocol.md describes the hand-over.

The two agents may be different versions, so the names of these fields are a format. A field may be added with a
default, and any other change needs a new format number. Whoever has one of these objects owns its sockets, and closing
them resets their connections.
"""

from socket import SocketType

from msgspec import Struct

from policy.objects import Pod
from proxy.connection_log import Usage


class PodName(Struct, frozen=True):
    """Enough to tell whether two agents mean the same pod, with the same identity."""

    namespace: str
    name: str
    uid: str
    service_account: str


class TunnelState(Struct, omit_defaults=True):
    """One end of a tunnel, with the connection that it is carrying, if any."""

    server: bool  # whether this is the receiving end
    source: str
    destination: str
    port: int
    peer: PodName
    peer_root: int  # an index into `PodState.roots`
    peer_serial: str
    expiry: float  # when the first of the two certificates expires, in Unix time
    state: bytearray  # the relay's own, with the TLS keys. Resuming it twice would reuse nonces
    wire: SocketType  # the socket to the far proxy
    application: SocketType | None
    carried_port: int | None  # the client application's port, or None if the tunnel is idle
    requests: int  # how many connections have been asked for so far
    tunnel_port: int = 0  # the source port of the tunnel itself. Only the receiving end sets it
    metered: tuple[int, int] = (0, 0)  # the bytes sent and received that an agent has put in its metrics already
    usage: Usage | None = None  # of the connection that it is carrying


class SocketState(Struct):
    """One side of a connection that is relayed with no tunnel."""

    socket: SocketType
    unsent: bytearray  # read from the other side, and yet to be written to this socket
    read_to_end: bool


class Affinity(Struct):
    """The endpoint that a pod keeps to, for one port of a Service with session affinity."""

    namespace: str
    service: str
    port_name: str
    address: str
    port: int
    seconds_left: float


class CaptureState(Struct):
    """The proxy's own sockets in a pod."""

    syns: SocketType  # where the kernel queues its copies of held SYNs
    listeners: dict[int, SocketType]  # by IP version


class PodState(Struct):
    """Everything that is handed over for one pod."""

    pod: PodName
    network_namespace: int  # its inode
    capture: CaptureState
    held_syns: list[tuple[bool, bytes]]  # whether it is outgoing, and the packet
    roots: list[bytes]  # the root certificates of the tunnels' peers, in DER
    tunnels: list[TunnelState]
    joints: list[tuple[SocketState, SocketState]]  # plaintext connections: the application's side, then the endpoint's
    affinities: list[Affinity]
    past_traffic: tuple[int, int]  # the bytes sent and received by tunnels that have ended

    def close(self) -> None:
        """Reset all of the pod's connections, when they cannot be resumed."""
        for tunnel in self.tunnels:
            discard(tunnel)
        for sockets in self.joints:
            for side in sockets:
                side.socket.close()
        for sock in (self.capture.syns, *self.capture.listeners.values()):
            sock.close()


def discard(tunnel: TunnelState) -> None:
    """Wipe a tunnel's keys, and close whichever of its sockets no relay has taken."""
    tunnel.state[:] = bytes(len(tunnel.state))
    tunnel.wire.close()
    if tunnel.application:
        tunnel.application.close()


def name_of(pod: Pod | None) -> PodName | None:
    return PodName(pod.ref.namespace, pod.ref.name, pod.uid, pod.service_account) if pod else None
