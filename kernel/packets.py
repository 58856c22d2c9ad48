"""Parsing the header of an IPv4 or IPv6 packet, finishing its checksum, and answering it with a reset."""

import socket
import struct

from msgspec import Struct

_IPV4 = struct.Struct("!9xB2x4s4s")
_IPV6 = struct.Struct("!6xBx16s16s")
_CHECKSUM_OFFSETS = {socket.IPPROTO_TCP: 16, socket.IPPROTO_UDP: 6}
_RST, _ACK, _HOP_LIMIT = 0x04, 0x10, 64


class IpHeader(Struct, frozen=True):
    """The fields of an IP header that say who sent what to whom. IPv6 extension headers count as payload."""

    version: int
    length: int  # in bytes, with any IPv4 options, so the payload starts at this offset
    protocol: int  # for IPv6 this is the next header, which may be an extension
    source: bytes
    destination: bytes


def parse_ip_header(packet: bytes) -> IpHeader:
    """Raises ValueError unless the packet starts with an IP header."""
    try:
        version, ipv4_length = packet[0] >> 4, (packet[0] & 0xF) * 4
        if version == 4 and ipv4_length >= _IPV4.size:
            return IpHeader(4, ipv4_length, *_IPV4.unpack_from(packet))
        if version == 6:
            return IpHeader(6, _IPV6.size, *_IPV6.unpack_from(packet))
    except (IndexError, struct.error):
        raise ValueError("the packet is truncated") from None
    raise ValueError("the packet's IP header is malformed")


def with_checksum(packet: bytes) -> bytes:
    """The packet with a correct TCP or UDP checksum. Raises ValueError if it is truncated.

    The kernel's copy of a packet may have only the partial sum that was left for the network card to finish.
    """
    header = parse_ip_header(packet)
    length = int.from_bytes(packet[2:4]) if header.version == 4 else header.length + int.from_bytes(packet[4:6])
    offset, payload = _CHECKSUM_OFFSETS.get(header.protocol), bytearray(packet[header.length : length])
    if len(packet) < length or (offset and len(payload) < offset + 2):
        raise ValueError("the packet is truncated")
    if offset:
        payload[offset : offset + 2] = bytes(2)
        words = header.source + header.destination + payload + bytes(len(payload) % 2)
        # In UDP, a checksum of 0 means that there is none. In ones' complement, 0xFFFF is the same number.
        checksum = -(int.from_bytes(words) + header.protocol + len(payload)) % 0xFFFF or 0xFFFF
        payload[offset : offset + 2] = checksum.to_bytes(2)
    return packet[: header.length] + payload


def reset_for(packet: bytes) -> bytes:
    """The TCP reset that answers a segment. Raises ValueError if that is itself a reset, or else struct.error."""
    header = parse_ip_header(packet)
    source_port, port, sequence, acknowledged, flags = struct.unpack_from("!HHIIxB", packet, header.length)
    if flags & _RST:
        raise ValueError("a reset gets no answer")
    numbers = (acknowledged, 0, _RST) if flags & _ACK else (0, (sequence + 1) % (1 << 32), _RST | _ACK)
    segment = struct.pack("!HHIIBB6x", port, source_port, *numbers[:2], 5 << 4, numbers[2])
    if header.version == 4:  # the kernel fills in the header's checksum
        start = struct.pack("!BxH4xBB2x", 0x45, 20 + len(segment), _HOP_LIMIT, socket.IPPROTO_TCP)
    else:
        start = struct.pack("!B3xHBB", 0x60, len(segment), socket.IPPROTO_TCP, _HOP_LIMIT)
    return with_checksum(start + header.destination + header.source + segment)
