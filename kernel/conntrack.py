"""Reading, labelling and deleting a network namespace's tracked connections."""

import socket
import struct
import sys
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from enum import IntEnum
from ipaddress import ip_address
from typing import NamedTuple

from kernel import netlink
from kernel.inet import Address, FourTuple

_UPDATE, _GET, _DELETE = 0x100, 0x101, 0x102
_ORIGINAL, _REPLY, _PROTOCOL_INFO, _ID, _ZONE, _LABELS, _LABELS_MASK = 1, 2, 4, 12, 18, 22, 23
_TUPLE_ADDRESSES, _TUPLE_PROTOCOL = 1, 2
_PROTOCOL_NUMBER, _SOURCE_PORT, _DESTINATION_PORT = 1, 2, 3
_TCP_INFO = _TCP_STATE = 1
_LABEL_BYTES = 16
_MOST_SEARCHES = 100


class TcpState(IntEnum):
    SYN_SENT = 1
    SYN_RECEIVED = 2
    TIME_WAIT = 7
    CLOSED = 8


class Entry(NamedTuple):
    protocol: int
    original: FourTuple  # as the client sent it
    reply: FourTuple  # as the server answers; it differs from the reverse of `original` under NAT
    tcp_state: int | None
    labels: int
    key: bytes  # names this entry in a request, and no later one with the same tuple


class Conntrack:
    """The connection table of the calling thread's network namespace."""

    def __init__(self) -> None:
        self._link = netlink.Netlink(netlink.NETFILTER)

    def entries(self, involving: Collection[Address] | None = None) -> Iterator[Entry]:
        """All of them, or at least those with one of these addresses. They may be changed as they come."""
        # Searching a message's bytes is far cheaper than parsing it, up to a point.
        wanted = [b""] if involving is None or len(involving) > _MOST_SEARCHES else [each.packed for each in involving]
        with closing(netlink.Netlink(netlink.NETFILTER)) as link:
            for message in link.dump(_GET, netlink.netfilter_header(socket.AF_UNSPEC)):
                if any(packed in message for packed in wanted):
                    yield _parse(message)

    def label(self, entry: Entry, bit: int) -> None:
        """Raises ENOSPC for an entry that is older than the namespace's first rule about labels."""
        value = (1 << bit).to_bytes(_LABEL_BYTES, sys.byteorder)
        labels = netlink.attribute(_LABELS, value) + netlink.attribute(_LABELS_MASK, value)
        with suppress(FileNotFoundError):
            self._link.call(_UPDATE, entry.key + labels)

    def delete(self, entry: Entry) -> None:
        with suppress(FileNotFoundError):
            self._link.call(_DELETE, entry.key)

    def close(self) -> None:
        self._link.close()


def _parse(message: bytes) -> Entry:
    found = netlink.netfilter_attributes(message)
    protocol, original = _parse_tuple(found[_ORIGINAL])
    _, reply = _parse_tuple(found[_REPLY])
    tcp = netlink.attributes(found.get(_PROTOCOL_INFO, b"")).get(_TCP_INFO)
    key = netlink.netfilter_header(message[0]) + netlink.nested(_ORIGINAL, found[_ORIGINAL])
    key += b"".join(netlink.attribute(kind, found[kind]) for kind in (_ID, _ZONE) if kind in found)
    return Entry(
        protocol=protocol,
        original=original,
        reply=reply,
        tcp_state=netlink.attributes(tcp)[_TCP_STATE][0] if tcp else None,
        labels=int.from_bytes(found.get(_LABELS, b""), sys.byteorder),
        key=key,
    )


def _parse_tuple(data: bytes) -> tuple[int, FourTuple]:
    found = netlink.attributes(data)
    source, destination = (
        ip_address(packed) for _, packed in sorted(netlink.attributes(found[_TUPLE_ADDRESSES]).items())
    )
    transport = netlink.attributes(found[_TUPLE_PROTOCOL])
    source_port, destination_port = struct.unpack(
        "!HH", transport.get(_SOURCE_PORT, bytes(2)) + transport.get(_DESTINATION_PORT, bytes(2))
    )
    return transport[_PROTOCOL_NUMBER][0], FourTuple(source, source_port, destination, destination_port)
