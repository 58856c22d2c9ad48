"""Listing, finding and destroying a network namespace's TCP sockets."""

import errno
import socket
import struct
from collections.abc import Container
from enum import IntEnum
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple

from kernel import netlink
from kernel.inet import FAMILIES, Address, FourTuple
from kernel.routing import local_addresses

# From linux/sock_diag.h and linux/inet_diag.h.
_BY_FAMILY, _DESTROY = 20, 21
_MARK = 15
_ALL_STATES = 0xFFFF_FFFF
_ANY_COOKIE = b"\xff" * 8
_REQUEST = struct.Struct("=BBxxI")
_SOCKET_ID = struct.Struct("!HH16s16s4s8s")
_WRITE_QUEUE_AT, _ATTRIBUTES_AT = 60, 72


class SocketStatus(IntEnum):
    """The TCP state of a socket, as Linux numbers them."""

    ESTABLISHED = 1
    SYN_SENT = 2
    SYN_RECEIVED = 3
    FIN_WAIT_1 = 4
    FIN_WAIT_2 = 5
    TIME_WAIT = 6
    CLOSED = 7
    CLOSE_WAIT = 8
    LAST_ACK = 9
    LISTEN = 10
    CLOSING = 11


_NO_CONNECTION = (SocketStatus.LISTEN, SocketStatus.TIME_WAIT)


class TcpSocket(NamedTuple):
    """What the kernel reports of one socket."""

    ends: FourTuple  # the source is the local end
    state: int
    unacknowledged_bytes: int
    mark: int
    cookie: bytes  # the kernel's unique ID for the socket


class TcpSockets:
    """The TCP socket table of the network namespace that this is made in. It can then be used from any other."""

    def __init__(self) -> None:
        self._interfaces = local_addresses()
        self._netlink = netlink.Netlink(netlink.SOCK_DIAG)

    def connected(self) -> list[TcpSocket]:
        """The sockets that have heard from a peer and have not finished closing."""
        unconnected = (SocketStatus.SYN_SENT, SocketStatus.TIME_WAIT, SocketStatus.CLOSED, SocketStatus.LISTEN)
        return self._in_states(sum(1 << state for state in SocketStatus if state not in unconnected))

    def listening_ports(self) -> set[int]:
        return {sock.ends.source_port for sock in self._in_states(1 << SocketStatus.LISTEN)}

    def _in_states(self, states: int) -> list[TcpSocket]:
        return [
            _parse(reply)
            for family in FAMILIES.values()
            for reply in self._netlink.dump(
                _BY_FAMILY, _REQUEST.pack(family, socket.IPPROTO_TCP, states) + bytes(_SOCKET_ID.size)
            )
        ]

    def find(self, ends: FourTuple) -> TcpSocket | None:
        """Look up the connection whose local end is `ends.source`. One in TIME_WAIT counts as gone."""
        reply = self._netlink.look_up(_BY_FAMILY, self._request_for(ends))
        return None if reply is None or reply[1] in _NO_CONNECTION else _parse(reply)

    def destroy(self, found: TcpSocket) -> None:
        """Abort a connection, with a reset to its peer."""
        # If the connection has ended, the kernel finds the port's listener instead. The cookie keeps that from harm.
        self._netlink.call(_DESTROY, self._request_for(found.ends, found.cookie))

    def try_destroy(self, found: TcpSocket) -> bool:
        """Abort a connection. Returns False if it is still there, as on a kernel without CONFIG_INET_DIAG_DESTROY."""
        try:
            self.destroy(found)
        except OSError as error:
            return error.errno in (errno.ENOENT, errno.ESTALE)  # it has ended already
        return True

    def interface_of(self, address: Address) -> int:
        """The index of the interface that has this address, or zero."""
        return self._interfaces.get(address, 0)

    def close(self) -> None:
        self._netlink.close()

    def _request_for(self, ends: FourTuple, cookie: bytes = _ANY_COOKIE) -> bytes:
        # With an interface, a lookup finds the sockets that are bound to it as well as those that are not.
        interface = struct.pack("=I", self.interface_of(ends.source))
        return _REQUEST.pack(FAMILIES[ends.source.version], socket.IPPROTO_TCP, _ALL_STATES) + _SOCKET_ID.pack(
            ends.source_port, ends.destination_port, ends.source.packed, ends.destination.packed, interface, cookie
        )


def is_server_port(port: int, listening: Container[int], ephemeral_ports: range) -> bool:
    """Whether a connected socket on this local port is the server's end.

    The listener may have closed since, so any port outside the ephemeral range counts too.
    """
    return port in listening or port not in ephemeral_ports


def _parse(reply: bytes) -> TcpSocket:
    family, state = reply[:2]
    local_port, remote_port, local, remote, _, cookie = _SOCKET_ID.unpack_from(reply, 4)
    [unacknowledged] = struct.unpack_from("=I", reply, _WRITE_QUEUE_AT)
    [mark] = struct.unpack("=I", netlink.attributes(reply, _ATTRIBUTES_AT).get(_MARK, bytes(4)))
    ends = FourTuple(_address(family, local), local_port, _address(family, remote), remote_port)
    return TcpSocket(ends, state, unacknowledged, mark, cookie)


def _address(family: int, packed: bytes) -> Address:
    if family == socket.AF_INET:
        return IPv4Address(packed[:4])
    address = IPv6Address(packed)
    return address.ipv4_mapped or address
