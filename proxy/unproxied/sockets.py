"""Reading a pod's TCP sockets: which are the application's, and which end of each connection is the client."""

from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import closing
from typing import NamedTuple

from kernel.conntrack import ConntrackEntry
from kernel.inet import Address, FourTuple
from kernel.netns import NetworkNamespace
from kernel.sockdiag import TcpSocket, TcpSockets, is_server_port
from proxy.capture.marks import ALL_MARKS
from proxy.sandbox import Sandbox


class PodSocket(NamedTuple):
    """A connected TCP socket in a pod's network namespace."""

    socket: TcpSocket
    is_application: bool  # it is on one of the pod's addresses, and is not the proxy's
    is_server: bool  # inferred from its port, since the kernel does not say which end connected

    @property
    def client_to_server(self) -> FourTuple:
        """The connection's ends, with the client as the source."""
        return self.socket.ends.reversed() if self.is_server else self.socket.ends


def open_sockets(namespace: NetworkNamespace) -> closing[TcpSockets]:
    """Open a namespace's socket table for a `with` block. The thread does not stay in the namespace."""
    with namespace.entered():
        return closing(TcpSockets())


def read_sockets(sockets: TcpSockets, addresses: Container[Address], ephemeral_ports: range) -> list[PodSocket]:
    """List every connected socket of the pod that has these addresses, the proxy's included."""
    return with_roles(sockets.connected(), sockets, addresses, ephemeral_ports)


def with_roles(
    connected: Iterable[TcpSocket], sockets: TcpSockets, addresses: Container[Address], ephemeral_ports: range
) -> list[PodSocket]:
    """Find out whose each of these sockets is, and whether it is the server's end."""
    listening = sockets.listening_ports()
    return [
        PodSocket(
            sock,
            is_application=belongs_to_application(sock, addresses),
            is_server=is_server_port(sock.ends.source_port, listening, ephemeral_ports),
        )
        for sock in connected
    ]


def belongs_to_application(sock: TcpSocket, addresses: Container[Address]) -> bool:
    return sock.mark not in ALL_MARKS and sock.ends.source in addresses


def namespaces_by_address(sandboxes: Iterable[Sandbox]) -> dict[Address, NetworkNamespace]:
    return {address: sandbox.namespace for sandbox in sandboxes for address in sandbox.addresses}


def local_ends(
    entry: ConntrackEntry, namespaces: Mapping[Address, NetworkNamespace]
) -> Iterator[tuple[TcpSockets, FourTuple]]:
    """For each end of a tracked TCP connection that is in one of these pods, its socket table and its key there."""
    for ends in (entry.original, entry.reply):
        if entry.tcp_state is not None and ends.source in namespaces:
            with open_sockets(namespaces[ends.source]) as sockets:
                yield sockets, ends


def socket_marks(entry: ConntrackEntry, namespaces: Mapping[Address, NetworkNamespace]) -> set[int]:
    """The marks of a tracked connection's sockets in these pods. They tell the proxy's from an application's."""
    return {found.mark for sockets, ends in local_ends(entry, namespaces) if (found := sockets.find(ends))}
