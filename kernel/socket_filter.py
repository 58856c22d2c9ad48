"""Attaching a classic BPF program to a socket, so that the kernel discards what its reader does not want."""

import ctypes
import socket
import struct
from collections.abc import Sequence

_ATTACH_FILTER = 26

# An operation, how many instructions it skips if its test holds and if it does not, and its value.
Instruction = tuple[int, int, int, int]


def attach_filter(sock: socket.socket, program: Sequence[Instruction]) -> None:
    buffer = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *each) for each in program))
    sock.setsockopt(socket.SOL_SOCKET, _ATTACH_FILTER, struct.pack("HP", len(program), ctypes.addressof(buffer)))
