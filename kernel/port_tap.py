"""Copies of one link's TCP and UDP packets on some ports. The packets themselves go on, whether or not anyone reads."""

import ctypes
import socket
import struct
from collections.abc import Collection, Iterator

from kernel import libc
from kernel.buffers import enlarge_receive_buffer
from kernel.socket_filter import Instruction, attach_filter

_EVERY_PROTOCOL, _IPV4, _IPV6, _IPV6_FRAGMENT = 0x0003, 0x0800, 0x86DD, 44
_SOL_PACKET, _PACKET_STATISTICS = 263, 6
_BUFFER_BYTES, _MAX_PACKET = 4 << 20, 1 << 16
_LINK_ADDRESS = struct.Struct("10xB9x")  # a sockaddr_ll, of which only the packet's direction is read
_MAX_PORTS = 32  # a jump in the filter reaches at most 255 instructions

_LOAD_HALF, _LOAD_BYTE, _LOAD_HALF_AT_X, _SET_X, _SET_X_TO_IPV4_LENGTH = 0x28, 0x30, 0x48, 0x01, 0xB1
_IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x15, 0x45, 0x06
_FRAME_PROTOCOL = 0xFFFF_F000  # the offset at which the kernel gives a frame's type


class PortTap:
    """A tap on a link of the calling thread's network namespace. It also copies every fragment of a datagram."""

    def __init__(self, interface: str, ports: Collection[int]) -> None:
        self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK, 0)
        try:
            enlarge_receive_buffer(self._socket, _BUFFER_BYTES)
            self.watch(ports)
            self._socket.bind((interface, _EVERY_PROTOCOL))
        except OSError:
            self._socket.close()
            raise

    def watch(self, ports: Collection[int]) -> None:
        attach_filter(self._socket, _program(sorted(ports)[:_MAX_PORTS]))

    def fileno(self) -> int:
        return self._socket.fileno()

    def read(self) -> Iterator[tuple[bytes, bool]]:
        """Yield each waiting packet from its IP header on, and whether this end of the link has sent it."""
        data, sender = ctypes.create_string_buffer(_MAX_PACKET), ctypes.create_string_buffer(_LINK_ADDRESS.size)
        while True:
            try:
                length = libc.receive_from(self.fileno(), data, sender)
            except OSError:  # there is no more, or the link is down
                return
            yield bytes(memoryview(data)[:length]), _LINK_ADDRESS.unpack(sender)[0] == socket.PACKET_OUTGOING

    def is_empty(self) -> bool:
        try:
            self._socket.recv(1, socket.MSG_PEEK)
        except OSError:
            return True
        return False

    def take_lost(self) -> int:
        """How many copies have overflowed the buffer since the last call."""
        return int(struct.unpack("II", libc.socket_option(self.fileno(), _SOL_PACKET, _PACKET_STATISTICS, 8))[1])

    def close(self) -> None:
        """This blocks for some milliseconds, while the kernel waits for the packets that are in flight."""
        self._socket.close()


def _program(ports: list[int]) -> list[Instruction]:
    """A jump here names its target, and the last step turns the names into distances."""
    lines: list[tuple[str, int, str, str, int]] = [
        ("", _LOAD_HALF, "", "", _FRAME_PROTOCOL),
        ("", _IF_EQUAL, "ipv6", "", _IPV6),
        ("", _IF_EQUAL, "", "discard", _IPV4),
        ("", _SET_X_TO_IPV4_LENGTH, "", "", 0),
        ("", _LOAD_BYTE, "", "", 9),
        ("", _IF_EQUAL, "ports", "", socket.IPPROTO_TCP),
        ("", _IF_EQUAL, "", "discard", socket.IPPROTO_UDP),
        ("", _LOAD_HALF, "", "", 6),
        ("", _IF_ANY_BIT, "keep", "ports", 0x3FFF),  # it has an offset, or more fragments follow
        ("ipv6", _SET_X, "", "", 40),
        ("", _LOAD_BYTE, "", "", 6),
        ("", _IF_EQUAL, "keep", "", _IPV6_FRAGMENT),
        ("", _IF_EQUAL, "ports", "", socket.IPPROTO_TCP),
        ("", _IF_EQUAL, "", "discard", socket.IPPROTO_UDP),
        ("ports", _LOAD_HALF_AT_X, "", "", 0),
        *(("", _IF_EQUAL, "keep", "", port) for port in ports),
        ("", _LOAD_HALF_AT_X, "", "", 2),
        *(("", _IF_EQUAL, "keep", "", port) for port in ports),
        ("discard", _RETURN, "", "", 0),
        ("keep", _RETURN, "", "", _MAX_PACKET),
    ]
    place = {label: number for number, (label, *_) in enumerate(lines)}
    return [
        (operation, place[if_so] - number - 1 if if_so else 0, place[if_not] - number - 1 if if_not else 0, value)
        for number, (_, operation, if_so, if_not, value) in enumerate(lines)
    ]
