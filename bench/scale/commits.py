"""Seeing nftables transactions from outside the agent: the kernel announces each as it commits it."""

import errno
import socket
import time

from kernel import netlink
from kernel.netns import NetworkNamespace

_NFTABLES_GROUP = 1 << 6
_NEW_GENERATION = 0xA0F
_SO_RCVBUFFORCE, _BUFFER_BYTES = 33, 256 << 20


class Commits:
    def __init__(self, namespace: NetworkNamespace) -> None:
        self._socket = namespace.socket(socket.AF_NETLINK, socket.SOCK_RAW, netlink.NETFILTER)
        try:
            self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER_BYTES)
        except OSError as error:
            if error.errno != errno.EPERM:
                raise
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
        self._socket.bind((0, _NFTABLES_GROUP))

    def next(self, patience: float = 60) -> float:
        """When the next commit was announced, by `time.perf_counter`."""
        self._socket.settimeout(patience)
        while True:
            if any(kind == _NEW_GENERATION for kind, _ in netlink.messages(self._socket.recv(netlink.MAX_DATAGRAM))):
                return time.perf_counter()

    def until_quiet(self, quiet: float) -> list[float]:
        """Every commit until there has been none for so many seconds."""
        found = []
        try:
            while True:
                found.append(self.next(quiet))
        except TimeoutError:
            return found

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()
