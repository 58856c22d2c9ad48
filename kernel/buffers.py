"""Giving a socket a larger buffer than the system's default."""

import socket

_SO_SNDBUFFORCE, _SO_RCVBUFFORCE = 32, 33


def enlarge_receive_buffer(sock: socket.socket, size: int) -> None:
    """Ask for `size` bytes. In a user namespace the kernel grants at most net.core.rmem_max."""
    _enlarge(sock, _SO_RCVBUFFORCE, socket.SO_RCVBUF, size)


def enlarge_send_buffer(sock: socket.socket, size: int) -> None:
    """Ask for `size` bytes. In a user namespace the kernel grants at most net.core.wmem_max."""
    _enlarge(sock, _SO_SNDBUFFORCE, socket.SO_SNDBUF, size)


def _enlarge(sock: socket.socket, forced_option: int, option: int, size: int) -> None:
    try:
        sock.setsockopt(socket.SOL_SOCKET, forced_option, size)
    except PermissionError:
        sock.setsockopt(socket.SOL_SOCKET, option, size)
