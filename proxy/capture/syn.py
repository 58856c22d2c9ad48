"""Reading a copied SYN, and making it fit to send again."""

import socket
import struct
from typing import NamedTuple, Self

from kernel.inet import FourTuple, address_from

# Enough for the headers. The data of a Fast Open SYN is left off, and the client sends it again once connected.
COPIED_BYTES = 512

_IPV6_HEADER, _SHORTEST_HEADER = 40, 20
_IPV6_EXTENSIONS = (socket.IPPROTO_HOPOPTS, socket.IPPROTO_ROUTING, socket.IPPROTO_DSTOPTS)
_CHECKSUM = slice(16, 18)


class Syn(NamedTuple):
    ends: FourTuple
    sequence: int
    packet: bytes

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Raises ValueError unless the data starts with whole IP and TCP headers."""
        try:
            header, tcp = _split(data)
            source_port, destination_port, sequence = struct.unpack_from("!HHI", tcp)
        except (IndexError, struct.error):
            raise ValueError("the packet is truncated") from None
        if header[0] >> 4 == 4:
            addresses = bytes(header[12:20])
            ends = FourTuple(address_from(addresses[:4]), source_port, address_from(addresses[4:]), destination_port)
            header[2:4] = (len(header) + len(tcp)).to_bytes(2)  # the kernel mends this header's checksum
        else:
            addresses = bytes(header[8:40])
            ends = FourTuple(address_from(addresses[:16]), source_port, address_from(addresses[16:]), destination_port)
            header[4:7] = struct.pack("!HB", len(tcp), socket.IPPROTO_TCP)
        # The copy may hold only the partial sum that was left for the network card to finish.
        tcp[_CHECKSUM] = bytes(2)
        total = int.from_bytes(addresses + tcp) + socket.IPPROTO_TCP + len(tcp)
        tcp[_CHECKSUM] = (-total % 0xFFFF).to_bytes(2)
        return cls(ends, sequence, bytes(header + tcp))


def _split(data: bytes) -> tuple[bytearray, bytearray]:
    """The IP header, without IPv6 extensions, and the TCP header."""
    version = data[0] >> 4
    if version == 4:
        protocol = data[9]
        length = start = (data[0] & 0xF) * 4
    else:
        protocol = data[6]
        length = start = _IPV6_HEADER
        while protocol in _IPV6_EXTENSIONS:
            protocol, start = data[start], start + (data[start + 1] + 1) * 8
    end = start + (data[start + 12] >> 4) * 4
    if version not in (4, 6) or protocol != socket.IPPROTO_TCP:
        raise ValueError("the packet is not TCP")
    if min(length, end - start) < _SHORTEST_HEADER or end > len(data):
        raise ValueError("the packet's headers are malformed")
    return bytearray(data[:length]), bytearray(data[start:end])
