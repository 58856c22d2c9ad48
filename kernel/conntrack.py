"""Reading, labelling and deleting a network namespace's tracked connections.

Listing over netlink is slow however few entries there are. The kernel keeps those of all namespaces in one hash table,
and locks every bucket of it in turn. That walk takes 5 to 15 ms, during which nothing else can run on that core. So a
small table is listed through /proc, which takes no locks, where the kernel has that file.
"""

import errno
import os
import re
import socket
import struct
import sys
import threading
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import suppress
from enum import IntEnum
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from kernel import netlink
from kernel.inet import FAMILIES, Address, FourTuple, address_from

# From linux/netfilter/nfnetlink_conntrack.h.
_UPDATE, _GET, _DELETE, _GET_STATISTICS = 0x100, 0x101, 0x102, 0x105
_ENTRY_COUNT = 1
_ORIGINAL, _REPLY, _PROTOCOL_INFO, _ID, _ZONE, _LABELS, _LABELS_MASK = 1, 2, 4, 12, 18, 22, 23
_STATUS, _TIMEOUT, _MARK = 3, 7, 8
_SEEN_REPLY = 0x2
_FILTER, _FILTER_ON, _BY_SOURCE = 25, {_ORIGINAL: 1, _REPLY: 2}, struct.pack("=I", 1)
_TUPLE_ADDRESSES, _TUPLE_PROTOCOL, _IPV4_SOURCE = 1, 2, 1
_ADDRESS_KINDS = {socket.AF_INET: (1, 2), socket.AF_INET6: (3, 4)}  # the source, and the destination
_PROTOCOL_NUMBER, _SOURCE_PORT, _DESTINATION_PORT = 1, 2, 3
_TCP_INFO = _TCP_STATE = 1
_LABEL_BYTES = 16

# A filter in the kernel saves copying. But it needs two walks for each address, and those keep their core to the end,
# where other walks let go of it after each datagram. So each further walk must save the copying of this many entries.
_ENTRIES_PER_WALK, _MAX_FILTERED_ADDRESSES = 15_000, 2
# Walks may take only half of the cores, so that the event loop can still run. Others get a turn after each batch.
_walking = threading.Semaphore(max(len(os.sched_getaffinity(0)) // 2, 1))
_ENTRIES_PER_BATCH = 100

_PROC_FILE = Path("/proc/thread-self/net/nf_conntrack")
_PROC_LINE = re.compile(r"^\w+ +(\d+) \w+ +(\d+) [^=]*src=(\S+) dst=(\S+) sport=(\d+) dport=(\d+)", re.MULTILINE)
_MAX_ENTRIES_FROM_PROC = 200  # each takes two lookups, so with more a walk is as cheap


class TcpState(IntEnum):
    """Some of conntrack's TCP states. Their numbers differ from those of a socket's states."""

    SYN_SENT = 1
    SYN_RECEIVED = 2
    ESTABLISHED = 3
    FIN_WAIT = 4
    CLOSE_WAIT = 5
    TIME_WAIT = 7
    CLOSED = 8


class ConntrackEntry(NamedTuple):
    """One tracked flow."""

    protocol: int
    original: FourTuple  # as the client sent it
    reply: FourTuple  # as the server answers; it differs from the reverse of `original` under NAT
    tcp_state: int | None  # None for other protocols
    labels: int  # a bit for each label
    mark: int
    key: bytes  # identifies this entry in a request. A deletion spares a later entry with the same tuple and another ID
    has_reply: bool = True
    seconds_left: int = 0  # until conntrack forgets it, if no packet comes

    def has_label(self, bit: int) -> bool:
        return bool(self.labels >> bit & 1)

    def without_client_port(self) -> tuple[object, ...]:
        """A key that is the same for all of one client's flows to one port of one server, if their labels are."""
        return self.protocol, self.original.source, self.reply.source, self.reply.source_port, self.labels


class Conntrack:
    """The connection table of the network namespace in which this is made. One thread at a time may use it.

    Closing a netfilter socket can hold up the namespace's next change to nftables for many milliseconds. So keep one
    of these for a job that is done often.
    """

    def __init__(self, between_steps: Callable[[], None] = lambda: None) -> None:
        """A listing calls `between_steps` about once a millisecond, which may block to let other work go first."""
        self._between_steps = between_steps
        self._netlink = netlink.Netlink(netlink.NETFILTER)
        self._idle_listers = [netlink.Netlink(netlink.NETFILTER)]  # each listing has a socket to itself meanwhile

    def count(self) -> int:
        """How many entries there are. This needs no walk."""
        [statistics] = self._netlink.call(_GET_STATISTICS, netlink.netfilter_header(socket.AF_UNSPEC))
        return int.from_bytes(netlink.netfilter_attributes(statistics)[_ENTRY_COUNT])

    def entries(self, ends: Collection[Address] | None = None) -> Generator[ConntrackEntry, None, None]:
        """Yield every entry, or those whose client or server, after DNAT, is one of `ends`. A few others may come too.

        The listing has its own socket, so the caller may label or delete entries while it iterates.
        """
        count = self.count()
        if not count:
            return
        if count <= _MAX_ENTRIES_FROM_PROC and (listed := self._list_from_proc()) is not None:
            yield from (e for e in listed if ends is None or e.original.source in ends or e.reply.source in ends)
            return
        search = None if ends is None else _AddressSearch(ends)
        if ends is not None and _is_worth_filtering(ends, count):
            requests = [_filtered_request(direction, end.packed) for end in ends for direction in (_ORIGINAL, _REPLY)]
        else:
            requests = [netlink.netfilter_header(socket.AF_UNSPEC)]
        for request in requests:
            for message in self._list(request):
                if search is None or search.finds_any_in(message):
                    yield _parse(message)

    def find(self, protocol: int, ends: FourTuple) -> ConntrackEntry | None:
        """The entry that has these ends in either direction, in the default zone. This needs no walk."""
        fields = FAMILIES[ends.source.version].value, protocol, ends.source, ends.destination
        request = _lookup_request(*map(str, (*fields, ends.source_port, ends.destination_port)))
        message = self._netlink.look_up(_GET, request)
        return _parse(message) if message else None

    def read_again(self, entries: Iterable[ConntrackEntry]) -> Iterator[ConntrackEntry]:
        """Yield the present state of those flows that are still tracked. This needs no walk."""
        return (_parse(message) for entry in entries if (message := self._netlink.look_up(_GET, entry.key)))

    def half_closed(self) -> Iterator[ConntrackEntry]:
        """Yield the TCP connections on which one end has sent a FIN."""
        states = (TcpState.FIN_WAIT, TcpState.CLOSE_WAIT)
        # Searching a message for the state's attribute is far cheaper than parsing it.
        one, other = (netlink.attribute(_TCP_STATE, bytes([state])) for state in states)
        for message in self._list(netlink.netfilter_header(socket.AF_UNSPEC)):
            if (one in message or other in message) and (entry := _parse(message)).tcp_state in states:
                yield entry

    def set_timeout(self, entry: ConntrackEntry, seconds: int) -> None:
        """Keep an entry for this long, or until its next packet."""
        with suppress(FileNotFoundError):
            self._netlink.call(_UPDATE, entry.key + netlink.attribute(_TIMEOUT, seconds.to_bytes(4)))

    def label(self, entry: ConntrackEntry, bit: int) -> None:
        """Set one label. Fails with ENOSPC if the entry is older than the namespace's first rule about labels."""
        value = (1 << bit).to_bytes(_LABEL_BYTES, sys.byteorder)
        labels = netlink.attribute(_LABELS, value) + netlink.attribute(_LABELS_MASK, value)
        with suppress(FileNotFoundError):
            self._netlink.call(_UPDATE, entry.key + labels)

    def label_or_delete(self, entry: ConntrackEntry, bit: int) -> None:
        """Set one label, or delete the entry if it is too old to have room for labels."""
        try:
            self.label(entry, bit)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            self.delete(entry)

    def delete(self, entry: ConntrackEntry) -> None:
        with suppress(FileNotFoundError):
            self._netlink.call(_DELETE, entry.key)

    def close(self) -> None:
        for link in (self._netlink, *self._idle_listers):
            link.close()

    def _list_from_proc(self) -> list[ConntrackEntry] | None:
        """Every entry, or None if /proc did not name them all.

        An entry with a zone or with no ports is not found by its line, so each line must lead to an entry of its own.
        The file may also skip a line while the table changes. But entries that are there both before and after a count,
        and are as many, must be all of them.
        """
        self._between_steps()
        try:
            text = _PROC_FILE.read_text()
        except OSError:
            return None
        self._between_steps()
        messages = (self._netlink.look_up(_GET, _lookup_request(*line)) for line in _PROC_LINE.findall(text))
        before = {entry.key: entry for entry in map(_parse, filter(None, messages))}
        if len(before) != text.count("\n"):
            return None
        self._between_steps()
        count = self.count()
        # A lookup ignores the ID in a key, so it may find a later entry, which the count may have missed.
        after = [entry for entry in self.read_again(before.values()) if entry.key in before]
        return after if len(after) == count else None

    def _list(self, request: bytes) -> Iterator[bytes]:
        """Yield each entry's message. Call it in the table's namespace."""
        link = self._idle_listers.pop() if self._idle_listers else netlink.Netlink(netlink.NETFILTER)
        messages = link.dump(_GET, request)
        try:
            while True:
                self._between_steps()
                with _walking:
                    batch = list(islice(messages, _ENTRIES_PER_BATCH))
                yield from batch
                if len(batch) < _ENTRIES_PER_BATCH:
                    break
        except BaseException:  # also if the caller stops early, since the rest of the listing may still be queued
            link.close()
            raise
        self._idle_listers.append(link)


def _is_worth_filtering(ends: Collection[Address], count: int) -> bool:
    """The kernel's filter is relied on only for IPv4."""
    is_cheaper = len(ends) <= _MAX_FILTERED_ADDRESSES and count > (2 * len(ends) - 1) * _ENTRIES_PER_WALK
    return is_cheaper and all(end.version == 4 for end in ends)


def _filtered_request(direction: int, packed: bytes) -> bytes:
    """A request for the entries with this source address in one direction. Kernels before 5.8 send every entry."""
    source = netlink.nested(_TUPLE_ADDRESSES, netlink.attribute(_IPV4_SOURCE, packed))
    by_source = netlink.nested(_FILTER, netlink.attribute(_FILTER_ON[direction], _BY_SOURCE))
    return netlink.netfilter_header(socket.AF_INET) + netlink.nested(direction, source) + by_source


def _lookup_request(family: str, protocol: str, source: str, destination: str, *ports: str) -> bytes:
    """A request for the entry whose original direction has these fields, as /proc writes them."""
    addresses = (socket.inet_pton(int(family), address) for address in (source, destination))
    network = b"".join(map(netlink.attribute, _ADDRESS_KINDS[socket.AddressFamily(int(family))], addresses))
    transport = netlink.attribute(_PROTOCOL_NUMBER, bytes([int(protocol)]))
    for kind, port in zip((_SOURCE_PORT, _DESTINATION_PORT), ports, strict=True):
        transport += netlink.attribute(kind, int(port).to_bytes(2))
    original = netlink.nested(_TUPLE_ADDRESSES, network) + netlink.nested(_TUPLE_PROTOCOL, transport)
    return netlink.netfilter_header(int(family)) + netlink.nested(_ORIGINAL, original)


class _AddressSearch:
    """Finds whether a message holds any of some addresses, which is far cheaper than parsing it.

    An address starts at a multiple of 4 bytes. So the message's 32-bit words are looked up among the addresses' last
    words, which costs the same for any number of addresses.
    """

    def __init__(self, addresses: Collection[Address]) -> None:
        self._ending_in: dict[int, list[bytes]] = {}
        for address in addresses:
            self._ending_in.setdefault(int.from_bytes(address.packed[-4:], sys.byteorder), []).append(address.packed)

    def finds_any_in(self, message: bytes) -> bool:
        endings = self._ending_in.keys() & memoryview(message).cast("I")
        return bool(endings) and any(packed in message for word in endings for packed in self._ending_in[word])


def _parse(message: bytes) -> ConntrackEntry:
    found = netlink.netfilter_attributes(message)
    protocol, original = _parse_tuple(found[_ORIGINAL])
    _, reply = _parse_tuple(found[_REPLY])
    tcp = netlink.attributes(found.get(_PROTOCOL_INFO, b"")).get(_TCP_INFO)
    key = netlink.netfilter_header(message[0]) + netlink.nested(_ORIGINAL, found[_ORIGINAL])
    key += b"".join(netlink.attribute(kind, found[kind]) for kind in (_ID, _ZONE) if kind in found)
    return ConntrackEntry(
        protocol=protocol,
        original=original,
        reply=reply,
        tcp_state=netlink.attributes(tcp)[_TCP_STATE][0] if tcp else None,
        labels=int.from_bytes(found.get(_LABELS, b""), sys.byteorder),
        mark=int.from_bytes(found.get(_MARK, b"")),
        key=key,
        has_reply=bool(int.from_bytes(found.get(_STATUS, b"")) & _SEEN_REPLY),
        seconds_left=int.from_bytes(found.get(_TIMEOUT, b"")),
    )


def _parse_tuple(data: bytes) -> tuple[int, FourTuple]:
    found = netlink.attributes(data)
    source, destination = (
        address_from(packed) for _, packed in sorted(netlink.attributes(found[_TUPLE_ADDRESSES]).items())
    )
    transport = netlink.attributes(found[_TUPLE_PROTOCOL])
    source_port, destination_port = struct.unpack(
        "!HH", transport.get(_SOURCE_PORT, bytes(2)) + transport.get(_DESTINATION_PORT, bytes(2))
    )
    return transport[_PROTOCOL_NUMBER][0], FourTuple(source, source_port, destination, destination_port)
