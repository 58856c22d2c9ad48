"""Pairs the DNS questions on one pod's link with their answers, over UDP and TCP. It does no I/O.

An answer counts only if the pod has asked a trusted resolver that very question, with that ID and from that port, and
has had no answer yet.
"""

import socket
import struct
from collections.abc import Callable, Iterator
from typing import TypeVar

from kernel.inet import Address, address_from
from kernel.reassembly import Defragmenter, TcpStream

_MAX_QUESTIONS, _MAX_CONNECTIONS = 4096, 64
_QUESTION_LIFETIME = 60.0
_HEADER = struct.Struct("!2xHHH4x")  # the flags, and the numbers of questions and of answers
_RESPONSE, _OPCODE, _RCODE = 0x8000, 0x7800, 0x000F
_SYN, _RST = 0x02, 0x04

# The pod's address and port, the resolver's, and the protocol.
_Ends = tuple[bytes, int, bytes, int, int]
Key = TypeVar("Key")
Value = TypeVar("Value")


class _Messages:
    """The messages in one direction of a TCP connection, each of which follows its length."""

    def __init__(self, syn_sequence: int) -> None:
        self.syn_sequence = syn_sequence
        self._stream = TcpStream(syn_sequence)
        self._unread = bytearray()

    def add(self, sequence: int, data: bytes) -> Iterator[bytes]:
        self._unread += self._stream.add(sequence, data)
        while len(self._unread) >= (end := 2 + int.from_bytes(self._unread[:2])):
            message = bytes(self._unread[2:end])
            del self._unread[:end]  # unlike a slice, this does not copy the rest for each of many tiny messages
            yield message


class Exchanges:
    """The open questions of one pod."""

    def __init__(self, is_trusted: Callable[[Address, int, int], bool]) -> None:
        """`is_trusted` is given a server's address, protocol and port."""
        self._is_trusted = is_trusted
        self._defragmenters = {True: Defragmenter(), False: Defragmenter()}
        self._asked: dict[tuple[_Ends, bytes], float] = {}
        self._connections: dict[_Ends, dict[bool, _Messages]] = {}

    def add(self, packet: bytes, now: float, *, from_pod: bool) -> list[bytes]:
        """The answers that this packet completes, of those that have records. Raises ValueError or struct.error."""
        whole = self._defragmenters[from_pod].add(packet)
        if whole is None:
            return []
        source, destination, protocol, payload = whole
        source_port, port = struct.unpack_from("!HH", payload)
        pod, server = ((source, source_port), (destination, port))[:: 1 if from_pod else -1]
        ends = *pod, *server, protocol
        if not self._is_trusted(address_from(server[0]), protocol, server[1]):
            return []
        messages = self._read_segment(ends, payload, from_pod) if protocol == socket.IPPROTO_TCP else [payload[8:]]
        if not from_pod:
            return [message for message in messages if self._take_answer(ends, message, now)]
        for message in messages:
            self._note_question(ends, message, now)
        return []

    def forget_incomplete(self) -> None:
        """Call it when packets are missing. Later ones could join a connection or a datagram that is not theirs."""
        self._defragmenters = {True: Defragmenter(), False: Defragmenter()}
        self._connections.clear()

    def _read_segment(self, ends: _Ends, segment: bytes, from_pod: bool) -> list[bytes]:
        sequence, header_words, flags = struct.unpack_from("!4xI4xBB", segment)
        if flags & _SYN and from_pod:
            _put(self._connections, ends, {True: _Messages(sequence)}, _MAX_CONNECTIONS)
        elif (streams := self._connections.get(ends)) is None:
            pass
        elif flags & _SYN:
            # Another connection's bytes would be read from the middle of an answer, whose text the pod may choose.
            if streams.setdefault(False, _Messages(sequence)).syn_sequence != sequence:
                del self._connections[ends]
        elif from_pod in streams and not flags & _RST:
            _put(self._connections, ends, streams, _MAX_CONNECTIONS)
            return list(streams[from_pod].add(sequence, segment[4 * (header_words >> 4) :]))
        return []

    def _note_question(self, ends: _Ends, message: bytes, now: float) -> None:
        flags, questions, answers = _HEADER.unpack_from(message)
        # Some servers send back the records that a question came with, so such a question does not count.
        if not flags & (_RESPONSE | _OPCODE) and (questions, answers) == (1, 0):
            _put(self._asked, (ends, _question_of(message)), now, _MAX_QUESTIONS)

    def _take_answer(self, ends: _Ends, message: bytes, now: float) -> bool:
        flags, questions, answers = _HEADER.unpack_from(message)
        if flags & (_RESPONSE | _OPCODE) != _RESPONSE or questions != 1:
            return False
        asked_at = self._asked.pop((ends, _question_of(message)), None)
        return asked_at is not None and now < asked_at + _QUESTION_LIFETIME and answers > 0 and not flags & _RCODE


def _question_of(message: bytes) -> bytes:
    """The ID, and the question's name, type and class."""
    end = message.index(0, _HEADER.size, _HEADER.size + 255)
    return message[:2] + message[_HEADER.size : end].lower() + message[end : end + 5]


def _put(recent: dict[Key, Value], key: Key, value: Value, most: int) -> None:
    """Make this the latest entry, and drop the oldest if there are too many."""
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > most:
        del recent[next(iter(recent))]
