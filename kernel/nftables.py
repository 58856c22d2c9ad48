"""Changing and listing nftables. Each call works on the calling thread's network namespace, and blocks.

Scripts go through libnftables, whose messages nftables_filter.py edits. Listing names, changing sets' elements and
deleting a table use netlink directly, so they work without the library. A table is always named with its family, as in
"inet filter".
"""

import ctypes
import errno
import functools
import json
import os
import socket
import struct
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import starmap
from typing import Any, NamedTuple

from kernel import heap, netlink
from kernel.nftables_filter import NetlinkFilter

_OUTPUT_JSON = 1 << 4

# A script shorter than this fits the default send buffer of 208 KiB once it is encoded.
_SMALL_SCRIPT = 8192
# The library uses about 25 times a script's length in memory. After a script this long, that is given back.
_LARGE_SCRIPT = 1 << 16
_MAX_SEND_BUFFER = 1 << 29

# From linux/netfilter/nfnetlink.h and nf_tables.h.
_BATCH_BEGIN, _BATCH_END, _SUBSYSTEM, _NEW_ELEMENTS, _DELETE_ELEMENTS = 0x10, 0x11, 10, 0xA0C, 0xA0E
_GET_TABLES, _DELETE_TABLE, _GET_CHAINS, _GET_SETS, _GET_GENERATION = 0xA01, 0xA02, 0xA04, 0xA0A, 0xA10
_REQUEST, _ACKNOWLEDGE = 0x1, 0x4
_TABLE, _SET, _ELEMENTS = 1, 2, 3
_ELEMENT = _KEY = _VALUE = 1
_CHAIN_NAME, _CHAIN_FLAGS, _SET_FLAGS, _GENERATION = 3, 10, 3, 1
# An anonymous chain or set is part of the one rule that uses it.
_ANONYMOUS_CHAIN, _ANONYMOUS_SET, _MAP = 0x4, 0x1, 0x8 | 0x40
_FAMILIES = {"inet": 1, "ip": 2, "arp": 3, "netdev": 5, "bridge": 7, "ip6": 10}
FAMILY_NAMES = {number: name for name, number in _FAMILIES.items()}
_ELEMENTS_AT_ONCE = 1200  # of up to 52 bytes, in an attribute of up to 64 KiB
MAX_CHANGED_ELEMENTS = 1000  # this many fit the default send buffer, even if each is in another set
_DUMP_ATTEMPTS = 10  # a pod can change its own rules without end, and must not hold a thread that long
_MESSAGE_HEADER = struct.Struct("=IHH8x")

# The library keeps caches in globals, so only one thread may use it at a time.
_library_lock = threading.Lock()
# libnftables uses select(), which cannot handle a descriptor above 1023. Reserve a low number on import, before the
# proxy has opened thousands, and lend it to the library's socket for each call. Between calls it is /dev/null.
_LOW_DESCRIPTOR, _PLACEHOLDER = (os.open(os.devnull, os.O_RDONLY) for _ in range(2))


class NftablesError(Exception):
    """The library or the kernel refused. Nothing of the transaction was applied."""


class Declaration(NamedTuple):
    """The name of a chain, set or map that exists in the kernel."""

    kind: str  # "chain", "set" or "map"
    table: str  # with its family, such as "inet filter"
    name: str


def run(script: str) -> None:
    """Apply a script as one transaction."""
    _execute(script, 0)
    if len(script) > _LARGE_SCRIPT:
        heap.trim()


def run_commands(commands: Sequence[str]) -> None:
    """Apply these commands as one transaction, if there are any."""
    if commands:
        run("\n".join(commands))


def check(script: str) -> None:
    """Have the kernel check a script as `run` would, and then discard it. A refusal raises NftablesError."""
    _execute(script, 0, commit=False)


def fill(table: str, sets: Mapping[str, Sequence[str]]) -> None:
    """Add elements to sets, in many transactions and with little memory. A refusal raises OSError.

    An element is spelt "address", "address . protocol number . port" or "address . port . address . port".
    """
    encoded = functools.cache(_encode_element)  # an address tends to be in many sets
    with closing(netlink.Netlink(netlink.NETFILTER)) as link:
        netlink.sign(link.socket)
        for name, elements in sets.items():
            for start in range(0, len(elements), _ELEMENTS_AT_ONCE):
                part = b"".join(map(encoded, elements[start : start + _ELEMENTS_AT_ONCE]))
                body = _set_header(table, name) + netlink.nested(_ELEMENTS, part)
                code = _transact(link, (_NEW_ELEMENTS, netlink.CREATE, body))
                if code:
                    raise OSError(code, f"set {name} could not be filled: {os.strerror(code)}")


def encode_change(table: str, removed: Mapping[str, Sequence[str]], added: Mapping[str, Sequence[str]]) -> bytes:
    """A transaction for `ElementWriter.send`, in any namespace. It is empty if there is nothing to change."""
    messages = [
        _message(kind, flags, _set_header(table, name) + _encode_elements(tuple(elements)))
        for kind, flags, sets in ((_DELETE_ELEMENTS, 0, removed), (_NEW_ELEMENTS, netlink.CREATE, added))
        for name, elements in sets.items()
        if elements
    ]
    return b"".join([_BEGIN, *messages, _END]) if messages else b""


class ElementWriter:
    """Changes the sets of one table in the namespace that this is made in. One thread at a time may use it.

    This is much faster than a script, for which the library first lists every set. Keep it open: closing a netfilter
    socket after a removal waits for an RCU grace period.
    """

    def __init__(self, table: str) -> None:
        self._table = table
        self._link = netlink.Netlink(netlink.NETFILTER)
        self._link.socket.setblocking(False)
        netlink.sign(self._link.socket)

    def change(self, removed: Mapping[str, Sequence[str]], added: Mapping[str, Sequence[str]]) -> None:
        """Remove and add up to MAX_CHANGED_ELEMENTS elements, spelt as for `fill`, in one transaction."""
        self.send(encode_change(self._table, removed, added))
        self.check()

    def send(self, transaction: bytes) -> None:
        """Send what `encode_change` has made. A refusal makes `fileno` readable: then call `check` before any more."""
        # The kernel carries out a transaction within the system call. It is asked for no acknowledgement, so any answer
        # is an error.
        if transaction:
            self._link.socket.send(transaction)

    def check(self) -> None:
        """Raise NftablesError if the kernel has refused what was sent."""
        if codes := list(self._errors()):
            raise NftablesError(f"the sets of table {self._table} could not be changed: {os.strerror(codes[0])}")

    def fileno(self) -> int:
        return self._link.socket.fileno()

    def close(self) -> None:
        self._link.close()

    def _errors(self) -> Iterator[int]:
        """Read every answer, so that none is taken for the next transaction's."""
        while True:
            try:
                yield _read_error(self._link)
            except BlockingIOError:
                return
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                yield errno.ENOBUFS  # there were more errors than the socket's buffer holds


def delete_table(table: str) -> None:
    """Delete a table with all that is in it. It is no error if there is none."""
    with closing(netlink.Netlink(netlink.NETFILTER)) as link:
        netlink.sign(link.socket)
        code = _transact(link, (_DELETE_TABLE, 0, table_header(table)))
        if code not in (0, errno.ENOENT):
            raise NftablesError(f"table {table} could not be deleted: {os.strerror(code)}")


def transact(*messages: tuple[int, int, bytes], commit: bool = True) -> None:
    """Send messages, each a kind, flags and a body, as one transaction. Without `commit`, it is only checked."""
    with closing(netlink.Netlink(netlink.NETFILTER)) as link:
        netlink.sign(link.socket)
        code = _transact(link, *messages, commit=commit)
        if code:
            raise NftablesError(f"the kernel refused a change to nftables: {os.strerror(code)}")


def table_header(table: str) -> bytes:
    """The beginning of a message about a table, or about something in it."""
    family, name = table.split(" ", 1)
    return netlink.netfilter_header(_FAMILIES[family]) + netlink.attribute(_TABLE, f"{name}\0".encode())


@functools.lru_cache(maxsize=4096)
def _set_header(table: str, name: str) -> bytes:
    return table_header(table) + netlink.attribute(_SET, f"{name}\0".encode())


def _transact(link: netlink.Netlink, *messages: tuple[int, int, bytes], commit: bool = True) -> int:
    """Send messages, each a kind, flags and a body, as one transaction. Returns the kernel's error number, or 0."""
    end = _END if commit else b""  # the kernel discards a transaction that has no end
    # Only the last message asks for an acknowledgement, so the first answer is an error if any message has failed.
    *earlier, (kind, flags, body) = messages
    link.socket.send(b"".join([_BEGIN, *starmap(_message, earlier), _message(kind, flags | _ACKNOWLEDGE, body), end]))
    return _read_error(link)


def _read_error(link: netlink.Netlink) -> int:
    """The error number in the kernel's next answer. That of an acknowledgement is 0."""
    _, answer = next(netlink.messages(link.receive()))
    return -int(struct.unpack_from("=i", answer)[0])


@functools.lru_cache(maxsize=64)  # an address tends to enter several sets at once
def _encode_elements(elements: tuple[str, ...]) -> bytes:
    return netlink.nested(_ELEMENTS, b"".join(map(_encode_element, elements)))


def _encode_element(element: str) -> bytes:
    address, *rest = element.split(" . ")
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    key = socket.inet_pton(family, address)
    match rest:  # each part fills whole registers
        case [protocol, port]:
            key += struct.pack("!B3xH2x", int(protocol), int(port))
        case [port, other, other_port]:
            key += struct.pack(f"!H2x{len(key)}sH2x", int(port), socket.inet_pton(family, other), int(other_port))
    return netlink.nested(_ELEMENT, netlink.nested(_KEY, netlink.attribute(_VALUE, key)))


def _message(kind: int, flags: int, body: bytes) -> bytes:
    return _MESSAGE_HEADER.pack(_MESSAGE_HEADER.size + len(body), kind, flags | _REQUEST) + body


_BEGIN, _END = (_message(kind, 0, netlink.netfilter_header(0, _SUBSYSTEM)) for kind in (_BATCH_BEGIN, _BATCH_END))


def tables() -> list[str]:
    """Every table, spelt with its family, even if it is empty."""
    return [table for table, _ in _dump(_GET_TABLES)]


def declarations(*kinds: str) -> list[Declaration]:
    """The objects of these kinds, in every table."""
    found: dict[str, list[Declaration]] = {"chain": [], "set": [], "map": []}
    if "chain" in kinds:
        for table, fields in _dump(_GET_CHAINS):
            if not int.from_bytes(fields.get(_CHAIN_FLAGS, b"")) & _ANONYMOUS_CHAIN:
                found["chain"].append(Declaration("chain", table, _text(fields[_CHAIN_NAME])))
    if "set" in kinds or "map" in kinds:
        for table, fields in _dump(_GET_SETS):
            flags = int.from_bytes(fields.get(_SET_FLAGS, b""))
            if not flags & _ANONYMOUS_SET:
                kind = "map" if flags & _MAP else "set"
                found[kind].append(Declaration(kind, table, _text(fields[_SET])))
    return [declared for kind in kinds for declared in found[kind]]


def _dump(request: int) -> list[tuple[str, dict[int, bytes]]]:
    """The table and the attributes of every object of one kind, as they were at one moment."""
    every_family = netlink.netfilter_header(0)

    def generation() -> bytes:
        return netlink.netfilter_attributes(link.call(_GET_GENERATION, every_family)[0])[_GENERATION]

    with closing(netlink.Netlink(netlink.NETFILTER)) as link:
        try:
            for _ in range(_DUMP_ATTEMPTS):
                # A long list comes in parts, and a transaction between two of them can make it skip an object.
                before, bodies = generation(), list(link.dump(request, every_family))
                if generation() == before:
                    break
            else:
                raise NftablesError("the kernel's nftables keep changing, so they cannot be listed")
        except OSError as error:
            raise NftablesError(f"the kernel's nftables cannot be listed: {error.strerror}") from None
    objects = ((FAMILY_NAMES.get(body[0], body[0]), netlink.netfilter_attributes(body)) for body in bodies)
    return [(f"{family} {_text(fields[_TABLE])}", fields) for family, fields in objects]


def _text(name: bytes) -> str:
    return name.rstrip(b"\0").decode(errors="replace")


def concatenations(declared: Declaration) -> list[list[Any]]:
    """The elements of a set whose type has several parts."""
    items = json.loads(_execute(f"list set {declared.table} {declared.name}", _OUTPUT_JSON))["nftables"]
    [listed] = [item["set"] for item in items if "set" in item]
    return [element["concat"] for element in listed.get("elem", ())]


def load() -> ctypes.CDLL:
    """Load libnftables, once. Raises NftablesError if it is missing or cannot be used."""
    with _library_lock:
        return _load()[0]


@functools.cache
def _load() -> tuple[ctypes.CDLL, NetlinkFilter]:
    try:
        library = ctypes.CDLL("libnftables.so.1")
    except OSError:
        raise NftablesError("libnftables is missing: install the nftables package") from None
    context, text = ctypes.c_void_p, ctypes.c_char_p
    for name, result, arguments in (
        ("nft_ctx_new", context, [ctypes.c_uint32]),
        ("nft_ctx_free", None, [context]),
        ("nft_ctx_output_set_flags", None, [context, ctypes.c_uint]),
        ("nft_ctx_set_dry_run", None, [context, ctypes.c_bool]),
        ("nft_ctx_buffer_output", ctypes.c_int, [context]),
        ("nft_ctx_buffer_error", ctypes.c_int, [context]),
        ("nft_ctx_get_output_buffer", text, [context]),
        ("nft_ctx_get_error_buffer", text, [context]),
        ("nft_run_cmd_from_buffer", ctypes.c_int, [context, text]),
    ):
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    try:
        return library, NetlinkFilter(library)
    except (OSError, AttributeError) as error:
        raise NftablesError(f"this build of libnftables cannot be used: {error}") from None


def _execute(script: str, flags: int, *, commit: bool = True) -> str:
    encoded = script.encode()
    # The last close of the socket waits for an RCU grace period. A copy is closed after the lock is released, so that
    # other threads can use the library during that wait.
    with ExitStack() as after_unlocking, _library_lock, ExitStack() as stack:
        library, message_filter = _load()
        # The library exits the process if it cannot open its socket. Try that first, to get an exception instead.
        netlink.Netlink(netlink.NETFILTER).close()
        context = library.nft_ctx_new(0)
        stack.callback(library.nft_ctx_free, context)
        sock = after_unlocking.enter_context(stack.enter_context(_renumbered_socket(context)))
        netlink.sign(sock)
        if len(script) > _SMALL_SCRIPT:  # old versions only try SO_SNDBUFFORCE, which a user namespace refuses
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _MAX_SEND_BUFFER)
        library.nft_ctx_output_set_flags(context, flags)
        library.nft_ctx_set_dry_run(context, not commit)
        library.nft_ctx_buffer_output(context)
        library.nft_ctx_buffer_error(context)
        with message_filter.applied(encoded, sock):
            failed = library.nft_run_cmd_from_buffer(context, encoded)
        if failed:
            raise NftablesError(library.nft_ctx_get_error_buffer(context).decode(errors="replace")[:2000].strip())
        output: bytes = library.nft_ctx_get_output_buffer(context)
        return output.decode(errors="replace")


@contextmanager
def _renumbered_socket(context: int) -> Iterator[socket.socket]:
    """Give the library's socket a low number for a block, and yield a copy of it.

    Its select() would abort the process on a descriptor above 1023. The library has no API for reaching its socket.
    But in versions 0.8 to 1.1 a context begins with a pointer to libmnl's socket, which begins with the descriptor.
    """
    number = ctypes.cast(context, ctypes.POINTER(ctypes.POINTER(ctypes.c_int)))[0]
    own = number[0]
    copy = socket.socket(fileno=os.dup(own))
    if (copy.family, copy.proto) != (socket.AF_NETLINK, netlink.NETFILTER):
        copy.close()
        raise NftablesError("this version of libnftables keeps its socket in an unknown place")
    number[0] = os.dup2(own, _LOW_DESCRIPTOR, inheritable=False)
    try:
        yield copy
    finally:
        number[0] = own
        os.dup2(_PLACEHOLDER, _LOW_DESCRIPTOR, inheritable=False)
