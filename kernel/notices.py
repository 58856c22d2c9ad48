"""Hearing that another process has changed a network namespace's nftables tables, policy routing or links.

The kernel announces every change to the netlink sockets that have joined a multicast group. A BPF socket filter
discards the announcements of this process's own changes (see `netlink.sign`), and those about other tables. So a busy
neighbour such as kube-proxy does not wake the listener, and cannot fill its buffer and crowd out a change that matters.
"""

import errno
import select
import socket
import struct
import sys
from collections.abc import Callable, Collection
from functools import cache, partial
from itertools import starmap
from typing import NamedTuple, Self

from kernel import netlink
from kernel.netns import NetworkNamespace
from kernel.nftables import FAMILY_NAMES
from kernel.socket_filter import attach_filter

_SOL_NETLINK, _JOIN_GROUP = 270, 1
_NFTABLES_GROUP = 7
_ROUTING_GROUPS = (7, 8, 11, 19)  # the routes and the rules of IPv4, and of IPv6
_LINK_GROUPS = (1, 4, 5, 9)  # links, traffic control, and the addresses of IPv4 and of IPv6
_NEW_GENERATION = 0xA0F
_TABLE_NAME, _TABLE_NUMBER, _ROUTING_HEADER_BYTES = 1, 15, 12
_LARGE_TABLE = 252  # what a header says for a routing table above 255

# Offsets in a message. Every notice of nftables begins with its table's name.
_PORT_AT, _ROUTING_TABLE_AT, _TABLE_NAME_AT = 12, 20, 24
_LENGTH_LOW_AT, _LENGTH_HIGH_AT = (0, 1) if sys.byteorder == "little" else (3, 2)
_PORT_PREFIX_AT = _PORT_AT + (2 if sys.byteorder == "little" else 0)
# A datagram holds up to a page of one transaction's messages. Classic BPF has no loops, so the filter repeats its test
# for this many messages, and keeps a datagram that has more. Older kernels allow only the shorter filters.
_MESSAGES_PER_FILTER, _MESSAGES_PER_SMALL_FILTER = (80, 40, 20, 1), (20, 1)
# How many datagrams one call reads while none, some or all of its tests have found a change. The next reads the rest.
_DATAGRAMS_AT_ONCE, _DATAGRAMS_AFTER_CHANGE, _DATAGRAMS_AFTER_ALL_CHANGED = 16, 64, 256

# Classic BPF. A load beyond the datagram's end discards it.
_LOAD_HALF, _LOAD_BYTE, _LOAD_WORD_AT_X, _LOAD_BYTE_AT_X, _LOAD_X, _STORE = 0x28, 0x30, 0x40, 0x50, 0x61, 0x02
_ADD_X, _SHIFT_LEFT, _COPY_TO_X, _SET_X, _IF_EQUAL, _RETURN = 0x0C, 0x64, 0x07, 0x01, 0x15, 0x06


class _Instruction(NamedTuple):
    operation: int
    value: int = 0
    skip_unless_equal: int = 0


_KEEP, _DISCARD = _Instruction(_RETURN, 0xFFFF_FFFF), _Instruction(_RETURN, 0)

NoticeTest = Callable[[int, bytes], bool]  # takes a message's kind and body

_shared_listeners: dict[int, list["SharedTableListener"]] = {}  # the open ones, by their namespace's inode
_with_untaken_change: set["SharedTableListener"] = set()


def are_notices_waiting() -> bool:
    """Whether any listener of this process has something to `take`. This is one system call, however many there are."""
    return bool(_with_untaken_change or _all_listeners().poll(0, 1))


@cache
def _all_listeners() -> select.epoll:
    """The kernel removes a socket from this when it is closed."""
    return select.epoll()


class ChangeListener:
    """Hears of the changes that are made after its creation, in the calling thread's network namespace."""

    def __init__(
        self,
        protocol: int,
        groups: Collection[int],
        filters: list[list[_Instruction]],
        matters: NoticeTest,
    ) -> None:
        """The first of `filters` that the kernel accepts is used. `matters` then tests each message that passes it."""
        self._matters = matters
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, protocol)
        try:
            self._attach_first_that_fits(filters)
            self._socket.bind((0, 0))
            for group in groups:
                self._socket.setsockopt(_SOL_NETLINK, _JOIN_GROUP, group)
            _all_listeners().register(self._socket, select.EPOLLIN)
        except OSError:
            self._socket.close()
            raise

    @classmethod
    def of_tables(cls, *tables: str, chain: str = "", small: bool = False) -> Self:
        """Listen to nftables tables, each named with its family.

        The socket filter compares one 32-bit word, so their names must begin with the same four letters.

        With `chain`, only the changes that name that chain count, since the rest of the tables is someone else's.

        A `small` listener saves the kernel about 25 KiB. Another table's set elements can then fill its buffer, if
        thousands change at once, and that counts as a change.
        """
        [prefix] = {table.split()[1][:4].encode() for table in tables}
        one_message = [
            _Instruction(_LOAD_WORD_AT_X, _TABLE_NAME_AT),
            _Instruction(_IF_EQUAL, int.from_bytes(prefix), 1),
            _KEEP,
            # Move X on by the message's length.
            _Instruction(_LOAD_BYTE_AT_X, _LENGTH_HIGH_AT),
            _Instruction(_SHIFT_LEFT, 8),
            _Instruction(_ADD_X),
            _Instruction(_STORE),
            _Instruction(_LOAD_BYTE_AT_X, _LENGTH_LOW_AT),
            _Instruction(_LOAD_X),
            _Instruction(_ADD_X),
            _Instruction(_COPY_TO_X),
        ]

        counts = _MESSAGES_PER_SMALL_FILTER if small else _MESSAGES_PER_FILTER
        filters = [[_Instruction(_SET_X), *one_message * count, _KEEP] for count in counts]
        return cls(netlink.NETFILTER, [_NFTABLES_GROUP], filters, partial(_changes_tables, tables, chain))

    @classmethod
    def of_routing_table(cls, number: int) -> Self:
        """Listen to a routing table's routes, and to the rules that lead to it."""

        def matters(_kind: int, body: bytes) -> bool:
            return netlink.attributes(body, _ROUTING_HEADER_BYTES).get(_TABLE_NUMBER) == struct.pack("=I", number)

        in_header = number if number < 256 else _LARGE_TABLE
        instructions = [
            _Instruction(_LOAD_BYTE, _ROUTING_TABLE_AT),
            _Instruction(_IF_EQUAL, in_header, 1),
            _KEEP,
            _DISCARD,
        ]
        return cls(netlink.ROUTE, _ROUTING_GROUPS, [instructions], matters)

    @classmethod
    def of_links(cls) -> Self:
        """Listen to every link, with its addresses and its traffic control."""
        return cls(netlink.ROUTE, _LINK_GROUPS, [[_KEEP]], lambda _kind, _body: True)

    def fileno(self) -> int:
        return self._socket.fileno()

    def take(self) -> bool:
        """Whether there was a change since the last call. Never waits, and notices that were lost count as one."""
        return bool(self.take_each([self._matters]))

    def take_each(self, tests: Collection[NoticeTest]) -> set[NoticeTest]:
        """Like `take`, for several tests of a notice. Returns those that have found a change."""
        found: set[NoticeTest] = set()
        # Once a change is found, more of the queue is read, or the next call would report it again.
        for number in range(1, _DATAGRAMS_AFTER_ALL_CHANGED + 1):
            try:
                datagram, sender = self._socket.recvfrom(netlink.MAX_DATAGRAM)
            except BlockingIOError:
                break
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                found.update(tests)
                continue
            for test in set(tests) - found if netlink.is_from_kernel(sender) else ():
                if any(starmap(test, netlink.messages(datagram))):
                    found.add(test)
            if len(found) < len(tests) and number >= (_DATAGRAMS_AFTER_CHANGE if found else _DATAGRAMS_AT_ONCE):
                break
        return found

    def close(self) -> None:
        self._socket.close()

    def _attach_first_that_fits(self, filters: list[list[_Instruction]]) -> None:
        """Attach a filter, behind three instructions that discard this process's own changes."""
        own = int.from_bytes(netlink.OWN_PORT_PREFIX.to_bytes(2, sys.byteorder))
        for instructions in filters:
            whole = [
                _Instruction(_LOAD_HALF, _PORT_PREFIX_AT),
                _Instruction(_IF_EQUAL, own, 1),
                _DISCARD,
                *instructions,
            ]
            try:
                return attach_filter(self._socket, [(operation, 0, skip, value) for operation, value, skip in whole])
            except OSError as error:
                if error.errno != errno.ENOMEM or instructions is filters[-1]:
                    raise
        return None


class SharedTableListener:
    """Like `ChangeListener.of_tables`, for one table. Those of one namespace share a socket, so use them in one thread.

    For each notice, the kernel visits every listening socket on the machine, even those of other namespaces.
    """

    def __init__(self, namespace: NetworkNamespace, table: str, *, small: bool = False) -> None:
        """The tables' names must begin with the same four letters. A `small` socket is shared only with small ones."""
        self._matters = partial(_changes_tables, [table], "")
        self._inode, self._is_small = namespace.inode, small
        others = _shared_listeners.get(self._inode, [])
        if partner := next((other for other in others if small or not other._is_small), None):
            partner._read()  # so that this one hears of no earlier change
            self._listener: ChangeListener = partner._listener
            self._is_small = partner._is_small
        else:
            with namespace.entered():
                self._listener = ChangeListener.of_tables(table, small=small)
        _shared_listeners[self._inode] = [*others, self]

    def take(self) -> bool:
        self._read()
        has_change = self in _with_untaken_change
        _with_untaken_change.discard(self)
        return has_change

    def close(self) -> None:
        _with_untaken_change.discard(self)
        if others := [other for other in _shared_listeners.pop(self._inode, ()) if other is not self]:
            _shared_listeners[self._inode] = others
        if not self._on_same_socket():
            self._listener.close()

    def _read(self) -> None:
        sharers = self._on_same_socket()
        found = self._listener.take_each([each._matters for each in sharers])
        _with_untaken_change.update(each for each in sharers if each._matters in found)

    def _on_same_socket(self) -> list["SharedTableListener"]:
        return [each for each in _shared_listeners.get(self._inode, ()) if each._listener is self._listener]


def _changes_tables(tables: Collection[str], chain: str, kind: int, body: bytes) -> bool:
    name = netlink.netfilter_attributes(body).get(_TABLE_NAME, b"").rstrip(b"\0").decode(errors="replace")
    return kind != _NEW_GENERATION and f"{FAMILY_NAMES.get(body[0])} {name}" in tables and chain.encode() in body
