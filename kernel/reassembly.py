"""Putting copies of packets together again: the fragments of a datagram, and the segments of a TCP stream.

Both keep only a few pieces, and neither takes pieces that overlap, so what is reordered badly is simply never complete.
"""

import struct
from collections.abc import Collection

from kernel.packets import parse_ip_header

_IPV6_FRAGMENT = 44
_MAX_DATAGRAMS, _MAX_PIECES, _MAX_DATAGRAM_BYTES = 16, 64, 1 << 16
_SEQUENCE_SPACE = 1 << 32

# The source, the destination, the protocol and the payload.
IpPayload = tuple[bytes, bytes, int, bytes]


class Defragmenter:
    """Takes the packets of one direction of one link."""

    def __init__(self) -> None:
        self._pieces: dict[object, dict[int, tuple[bytes, bool]]] = {}  # by datagram and offset, with "more follow"

    def add(self, packet: bytes) -> IpPayload | None:
        """Returns None for a fragment that does not complete its datagram. Raises ValueError or struct.error."""
        header = parse_ip_header(packet)
        protocol, offset, has_more, number = header.protocol, 0, False, 0
        if header.version == 4:
            length, number, flags = struct.unpack_from("!2xHHH", packet)
            payload, offset, has_more = packet[header.length : length], 8 * (flags & 0x1FFF), bool(flags & 0x2000)
        else:
            payload = packet[header.length : header.length + int.from_bytes(packet[4:6])]
            if protocol == _IPV6_FRAGMENT:
                protocol, flags, number = struct.unpack_from("!BxHI", payload)
                payload, offset, has_more = payload[8:], flags & 0xFFF8, bool(flags & 1)
        if offset or has_more:
            whole = self._add_piece((header.source, header.destination, protocol, number), offset, payload, has_more)
            if whole is None:
                return None
            payload = whole
        return header.source, header.destination, protocol, payload

    def _add_piece(self, datagram: object, offset: int, piece: bytes, has_more: bool) -> bytes | None:
        pieces = self._pieces.setdefault(datagram, {})
        if len(self._pieces) > _MAX_DATAGRAMS:
            del self._pieces[next(iter(self._pieces))]
        if _has_room([kept for kept, _ in pieces.values()], piece) and offset + len(piece) <= _MAX_DATAGRAM_BYTES:
            pieces.setdefault(offset, (piece, has_more))
        whole = b""
        while len(whole) in pieces:
            piece, has_more = pieces[len(whole)]
            whole += piece
            if not has_more:
                del self._pieces[datagram]
                return whole
        return None


class TcpStream:
    """One direction of a connection."""

    def __init__(self, syn_sequence: int) -> None:
        self._next = (syn_sequence + 1) % _SEQUENCE_SPACE
        self._early: dict[int, bytes] = {}

    def add(self, sequence: int, data: bytes) -> bytes:
        """Returns the bytes that are now in order, and have not been returned before."""
        seen = (self._next - sequence) % _SEQUENCE_SPACE
        if seen >= len(data):  # it is all old, or there is a gap before it
            is_early = seen > _SEQUENCE_SPACE - _MAX_DATAGRAM_BYTES
            if is_early and _has_room(self._early.values(), data):
                self._early[sequence] = data
            return b""
        in_order, data = b"", data[seen:]
        while data:
            in_order += data
            self._next = (self._next + len(data)) % _SEQUENCE_SPACE
            data = self._early.pop(self._next, b"")
        return in_order


def _has_room(kept: Collection[bytes], piece: bytes) -> bool:
    return bool(piece) and len(kept) < _MAX_PIECES and sum(map(len, kept)) + len(piece) <= _MAX_DATAGRAM_BYTES
