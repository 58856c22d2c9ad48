"""Opening, creating and entering network namespaces."""

import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from socket import SocketType
from typing import Self

from kernel import libc

_THIS_THREAD = "/proc/thread-self/ns/net"
_NS_GET_USERNS = 0xB701
_INITIAL_USER_NAMESPACE = 0xEFFF_FFFD  # its inode, which the kernel fixes


class NetworkNamespace:
    """An open network namespace, by default the calling thread's. The namespace lasts at least until `close`."""

    def __init__(self, path: str = _THIS_THREAD) -> None:
        # O_NONBLOCK: a path that turns out to be a FIFO must not hang the caller.
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        status = os.fstat(self._descriptor)
        self.inode = status.st_ino
        self.first_opened_at = status.st_ctime  # for a runtime's namespace, that is when it was made and mounted

    @classmethod
    def create(cls) -> Self:
        """A new, empty namespace. It lives until its last descriptor, socket and process are gone."""
        with _restoring_namespace():
            libc.unshare(libc.CLONE_NEWNET)
            return cls()

    @property
    def path(self) -> str:
        """Where other processes can open this namespace, for as long as this object holds it."""
        return f"/proc/{os.getpid()}/fd/{self._descriptor}"

    def fileno(self) -> int:
        return self._descriptor

    def is_in_user_namespace(self) -> bool:
        """Whether it belongs to another user namespace than the machine's."""
        owner = fcntl.ioctl(self._descriptor, _NS_GET_USERNS)
        try:
            return os.fstat(owner).st_ino != _INITIAL_USER_NAMESPACE
        finally:
            os.close(owner)

    def join(self) -> None:
        """Move this thread into the namespace, and leave it there."""
        libc.setns(self._descriptor, libc.CLONE_NEWNET)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Move this thread into the namespace for the length of a `with` block.

        Never await or start a thread in the block: the other tasks, or the new thread, would run in the namespace too.
        """
        with _restoring_namespace():
            self.join()
            yield

    def socket(self, family: int, kind: int, protocol: int = 0) -> socket.socket:
        with self.entered():
            return socket.socket(family, kind, protocol)

    def socket_from(self, home: "NetworkNamespace", family: int, kind: int) -> SocketType:
        """Make a socket in this namespace, from a thread that is known to be in `home`. It is faster than `socket`."""
        self.join()
        try:
            return SocketType(family, kind)
        finally:
            _return_to(home)

    def read_sysctl(self, name: str) -> str:
        with self.entered():
            return Path("/proc/sys/net", name).read_text().strip()

    def ephemeral_ports(self) -> range:
        """The ports that the kernel gives to a socket which does not choose its own."""
        low, high = map(int, self.read_sysctl("ipv4/ip_local_port_range").split())
        return range(low, high + 1)

    def write_sysctl(self, name: str, value: object) -> None:
        with self.entered():
            Path("/proc/sys/net", name).write_text(str(value))

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1


class OwnNamespace(NetworkNamespace):
    """The namespace of a process that never leaves it, such as a sidecar. Entering it needs no CAP_SYS_ADMIN."""

    @contextmanager
    def entered(self) -> Iterator[None]:
        yield

    def socket_from(self, home: NetworkNamespace, family: int, kind: int) -> SocketType:
        return SocketType(family, kind)


@contextmanager
def _restoring_namespace() -> Iterator[None]:
    home = NetworkNamespace()
    try:
        yield
    finally:
        _return_to(home)
        home.close()


def _return_to(home: NetworkNamespace) -> None:
    try:
        home.join()
    except OSError:
        # A thread that is stuck in another namespace would do all its later work there. That is worse than a crash.
        if Path(_THIS_THREAD).stat().st_ino != home.inode:
            os.abort()
