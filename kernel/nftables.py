"""nftables, mostly through libnftables. Each call works on the calling thread's network namespace, and blocks."""

import ctypes
import functools
import json
import os
import socket
import struct
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple

from kernel import heap, netlink

_OUTPUT_JSON, _OUTPUT_TERSE = 1 << 4, 1 << 11

# A script shorter than this fits the default send buffer of 208 KiB once it is encoded.
_SMALL_SCRIPT = 8192
# The library takes some 25 times a script's length in memory.
_LARGE_SCRIPT = 1 << 16
_LARGEST_BUFFER = 1 << 29

_BATCH_BEGIN, _BATCH_END, _SUBSYSTEM, _NEW_ELEMENTS = 0x10, 0x11, 10, 0xA0C
_REQUEST, _ACKNOWLEDGE = 0x1, 0x4
_TABLE, _SET, _ELEMENTS = 1, 2, 3
_ELEMENT = _KEY = _VALUE = 1
_FAMILIES = {"inet": 1, "bridge": 7}
_ELEMENTS_AT_ONCE = 1800  # of up to 36 bytes, in an attribute of up to 64 KiB
_MESSAGE_HEADER = struct.Struct("=IHH8x")

# The library keeps caches in globals.
_one_at_a_time = threading.Lock()
# Taken while the process still has few descriptors.
_LOW_NUMBER, _FILLER = (os.open(os.devnull, os.O_RDONLY) for _ in range(2))


class NftablesError(Exception):
    """The library or the kernel refused. Nothing of the transaction was applied."""


class Declaration(NamedTuple):
    kind: str  # "chain", "set" or "map"
    table: str  # with its family, such as "inet filter"
    name: str


def run(script: str) -> None:
    """Apply a script as one transaction."""
    _execute(script, 0)
    if len(script) > _LARGE_SCRIPT:
        heap.trim()


def fill(table: str, sets: Mapping[str, Sequence[str]]) -> None:
    """Add elements to sets, in many transactions and with little memory. A refusal raises OSError.

    An element is spelt "address" or "address . protocol number . port".
    """
    family, table_name = table.split()
    encoded = functools.cache(_encode_element)  # an address tends to be in many sets
    begin, end = (_message(kind, 0, netlink.netfilter_header(0, _SUBSYSTEM)) for kind in (_BATCH_BEGIN, _BATCH_END))
    with closing(netlink.Netlink(netlink.NETFILTER)) as link:
        netlink.sign(link.socket)
        for name, elements in sets.items():
            head = netlink.netfilter_header(_FAMILIES[family]) + netlink.attribute(_TABLE, f"{table_name}\0".encode())
            head += netlink.attribute(_SET, f"{name}\0".encode())
            for start in range(0, len(elements), _ELEMENTS_AT_ONCE):
                some = netlink.nested(_ELEMENTS, b"".join(map(encoded, elements[start : start + _ELEMENTS_AT_ONCE])))
                link.socket.send(begin + _message(_NEW_ELEMENTS, netlink.CREATE | _ACKNOWLEDGE, head + some) + end)
                _, answer = next(netlink.messages(link.socket.recv(netlink.LARGEST_DATAGRAM)))
                if code := -struct.unpack_from("=i", answer)[0]:
                    raise OSError(code, f"set {name} could not be filled: {os.strerror(code)}")


def _encode_element(spelt: str) -> bytes:
    address, *rest = spelt.split(" . ")
    key = socket.inet_pton(socket.AF_INET6 if ":" in address else socket.AF_INET, address)
    if rest:
        key += struct.pack("!B3xH2x", *map(int, rest))  # each part fills whole registers
    return netlink.nested(_ELEMENT, netlink.nested(_KEY, netlink.attribute(_VALUE, key)))


def _message(kind: int, flags: int, body: bytes) -> bytes:
    return _MESSAGE_HEADER.pack(_MESSAGE_HEADER.size + len(body), kind, flags | _REQUEST) + body


def declarations(*kinds: str) -> list[Declaration]:
    """The objects of these kinds, in every table."""
    return [
        Declaration(kind, f"{each['family']} {each['table']}", each["name"])
        for kind in kinds
        for each in _list(f"list {kind}s", kind, _OUTPUT_TERSE)
    ]


def concatenations(declared: Declaration) -> list[list[Any]]:
    """The elements of a set whose type has several parts."""
    [listed] = _list(f"list set {declared.table} {declared.name}", "set")
    return [element["concat"] for element in listed.get("elem", ())]


def _list(command: str, kind: str, flags: int = 0) -> list[dict[str, Any]]:
    return [item[kind] for item in json.loads(_execute(command, _OUTPUT_JSON | flags))["nftables"] if kind in item]


@functools.cache
def load() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libnftables.so.1")
    except OSError:
        raise NftablesError("libnftables is missing: install the nftables package") from None
    context, text = ctypes.c_void_p, ctypes.c_char_p
    for name, result, arguments in (
        ("nft_ctx_new", context, [ctypes.c_uint32]),
        ("nft_ctx_free", None, [context]),
        ("nft_ctx_output_set_flags", None, [context, ctypes.c_uint]),
        ("nft_ctx_buffer_output", ctypes.c_int, [context]),
        ("nft_ctx_buffer_error", ctypes.c_int, [context]),
        ("nft_ctx_get_output_buffer", text, [context]),
        ("nft_ctx_get_error_buffer", text, [context]),
        ("nft_run_cmd_from_buffer", ctypes.c_int, [context, text]),
    ):
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def _execute(script: str, flags: int) -> str:
    library = load()
    # The last close of the socket waits for a grace period of the kernel's. Threads can wait side by side.
    with ExitStack() as after_unlocking, _one_at_a_time, ExitStack() as stack:
        # The library exits the process if it cannot open its socket. This fails the same way, with an exception.
        netlink.Netlink(netlink.NETFILTER).close()
        context = library.nft_ctx_new(0)
        stack.callback(library.nft_ctx_free, context)
        sock = after_unlocking.enter_context(stack.enter_context(_renumbered_socket(context)))
        netlink.sign(sock)
        if len(script) > _SMALL_SCRIPT:  # old versions only try SO_SNDBUFFORCE, which a user namespace refuses
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LARGEST_BUFFER)
        library.nft_ctx_output_set_flags(context, flags)
        library.nft_ctx_buffer_output(context)
        library.nft_ctx_buffer_error(context)
        if library.nft_run_cmd_from_buffer(context, script.encode()) != 0:
            raise NftablesError(library.nft_ctx_get_error_buffer(context).decode(errors="replace")[:2000].strip())
        output: bytes = library.nft_ctx_get_output_buffer(context)
        return output.decode(errors="replace")


@contextmanager
def _renumbered_socket(context: int) -> Iterator[socket.socket]:
    """Give the library's socket a low number for a block, and yield a copy of it.

    The library uses select(), which aborts the process for a descriptor above 1023, and a proxy has thousands. It
    offers no way to its socket. But from 0.8 to 1.1, a context begins with a pointer to libmnl's socket, which begins
    with the number.
    """
    number = ctypes.cast(context, ctypes.POINTER(ctypes.POINTER(ctypes.c_int)))[0]
    own = number[0]
    copy = socket.socket(fileno=os.dup(own))
    if (copy.family, copy.proto) != (socket.AF_NETLINK, netlink.NETFILTER):
        copy.close()
        raise NftablesError("this version of libnftables keeps its socket in an unknown place")
    number[0] = os.dup2(own, _LOW_NUMBER, inheritable=False)
    try:
        yield copy
    finally:
        number[0] = own
        os.dup2(_FILLER, _LOW_NUMBER, inheritable=False)
