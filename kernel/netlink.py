"""Netlink messages and attributes, and a socket that makes one request at a time.

A pod with CAP_NET_ADMIN can send to any netlink socket in its namespace, and the parsers trust what they read. So a
socket is connected to the kernel, which makes it refuse other senders. It can be reached a moment before that, and a
multicast reaches it all the same, so a reader also skips whatever is not `is_from_kernel`.
"""

import errno
import itertools
import os
import random
import socket
import struct
from collections.abc import Iterator

ROUTE, SOCK_DIAG, NETFILTER = 0, 4, 12

REPLACE, EXCLUSIVE, CREATE = 0x100, 0x200, 0x400
_REQUEST, _ACKNOWLEDGE, _DUMP = 0x1, 0x4, 0x300
_ERROR, _DONE = 2, 3
_NESTED, KIND_MASK = 0x8000, 0x3FFF

_HEADER = struct.Struct("=IHHII")
_ATTRIBUTE = struct.Struct("=HH")
_NETFILTER_HEADER = struct.Struct("!BBH")
MAX_DATAGRAM = 65536
_PAGE = 4096

# The upper 16 bits of the netlink port ID of each socket that `sign` binds. The kernel's own choices are process IDs
# and negative numbers, so they never fall in this range.
OWN_PORT_PREFIX = random.SystemRandom().randrange(0x4000, 0x8000)
_ports_used = itertools.count()
_SIGNING_ATTEMPTS = 8  # the port IDs wrap round, and a socket that is kept open still has its own


def sign(sock: socket.socket) -> None:
    """Bind a new socket to a port ID that marks its changes as this process's, so that `ChangeListener` skips them."""
    for attempts_left in reversed(range(_SIGNING_ATTEMPTS)):
        try:
            sock.bind((OWN_PORT_PREFIX << 16 | next(_ports_used) & 0xFFFF, 0))
        except OSError as error:
            if error.errno != errno.EADDRINUSE or not attempts_left:
                raise
        else:
            connect_to_kernel(sock)
            return


def connect_to_kernel(sock: socket.SocketType) -> None:
    sock.connect((0, 0))


def is_from_kernel(sender: tuple[int, int]) -> bool:
    """`sender` is the address that `recvfrom` gives."""
    return sender[0] == 0


def attribute(kind: int, value: bytes) -> bytes:
    return _ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), kind) + value + bytes(-len(value) % 4)


def nested(kind: int, value: bytes) -> bytes:
    return attribute(kind | _NESTED, value)


def attributes(data: bytes, offset: int = 0) -> dict[int, bytes]:
    """Parse the attributes that start at this offset, and return their values by kind."""
    found = {}
    unpack, header = _ATTRIBUTE.unpack_from, _ATTRIBUTE.size
    last = len(data) - header
    while offset <= last:
        length, kind = unpack(data, offset)
        found[kind & KIND_MASK] = data[offset + header : offset + length]
        offset += (length + 3) & ~3
    return found


def netfilter_header(family: int, resource: int = 0) -> bytes:
    return _NETFILTER_HEADER.pack(family, 0, resource)


def netfilter_attributes(body: bytes) -> dict[int, bytes]:
    return attributes(body, _NETFILTER_HEADER.size)


def messages(datagram: bytes) -> Iterator[tuple[int, bytes]]:
    """The kind and body of each message in a datagram."""
    offset = 0
    while offset < len(datagram):
        length, kind, *_ = _HEADER.unpack_from(datagram, offset)
        yield kind, datagram[offset + _HEADER.size : offset + length]
        offset += _aligned(length)


class Netlink:
    """A netlink socket in the calling thread's network namespace. It blocks, but the kernel answers at once."""

    def __init__(self, protocol: int) -> None:
        self.socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
        self._is_connected = False  # connecting binds it, so that must wait until `sign` has had its chance

    def call(self, kind: int, body: bytes, flags: int = 0) -> list[bytes]:
        """Send a request, and return the bodies of its replies. A refusal raises OSError."""
        return list(self._exchange(kind, body, flags | _ACKNOWLEDGE))

    def look_up(self, kind: int, body: bytes) -> bytes | None:
        """Send a request that has one small reply, and return that. Returns None if there is no such object."""
        self._request(kind, body, 0)
        [(reply_kind, reply)] = messages(self.receive(_PAGE))
        if reply_kind != _ERROR:
            return reply
        code = -struct.unpack_from("=i", reply)[0]
        if code != errno.ENOENT:
            raise OSError(code, os.strerror(code))
        return None

    def dump(self, kind: int, body: bytes) -> Iterator[bytes]:
        """Yield the body of each object in a listing. Read it to its end before the socket's next request."""
        return self._exchange(kind, body, _DUMP)

    def receive(self, size: int = MAX_DATAGRAM) -> bytes:
        """The kernel's next datagram."""
        while True:
            datagram, sender = self.socket.recvfrom(size)
            if is_from_kernel(sender):
                return datagram

    def close(self) -> None:
        self.socket.close()

    def _request(self, kind: int, body: bytes, flags: int) -> None:
        if not self._is_connected:
            connect_to_kernel(self.socket)
            self._is_connected = True
        self.socket.send(_HEADER.pack(_HEADER.size + len(body), kind, flags | _REQUEST, 0, 0) + body)

    def _exchange(self, kind: int, body: bytes, flags: int) -> Iterator[bytes]:
        self._request(kind, body, flags)
        while True:
            for reply_kind, reply in messages(self.receive()):
                if reply_kind in (_ERROR, _DONE):
                    code = -struct.unpack_from("=i", reply)[0]
                    if code:
                        raise OSError(code, os.strerror(code))
                    return
                yield reply


def _aligned(length: int) -> int:
    return (length + 3) & ~3
