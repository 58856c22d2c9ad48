"""Watching one pod's look-ups, on its link."""

import socket
import struct
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, suppress

import trio

from kernel.inet import Address
from kernel.port_tap import PortTap
from kernel.sockdiag import TcpSockets
from proxy.dns.exchanges import Exchanges
from proxy.sandbox import Sandbox


class PodWatch:
    """The tap of one sandbox, and its open questions."""

    def __init__(self, sandbox: Sandbox, is_trusted: Callable[[Address, int, int], bool]) -> None:
        assert sandbox.pod is not None
        self.sandbox = sandbox
        self.ref = sandbox.pod.ref
        self.key = key_of(sandbox)
        self.tap: PortTap | None = None
        self.is_inside = False
        self.reading = trio.CancelScope()
        self._exchanges = Exchanges(is_trusted)

    def open_tap(self, ports: Collection[int], *, inside: bool) -> PortTap:
        """A new tap, on the pod's own end of its link or on the node's."""
        if not inside:
            return PortTap(self.sandbox.interface, ports)
        with self.sandbox.namespace.entered(), closing(TcpSockets()) as sockets:
            return PortTap(socket.if_indextoname(sockets.interface_of(self.sandbox.addresses[0])), ports)

    def answers(self, most: int) -> Iterator[bytes]:
        """Read up to this many packets, and yield the answers that count."""
        for packet, was_sent in self.tap.read(most) if self.tap else ():
            with suppress(ValueError, struct.error):
                yield from self._exchanges.add(packet, time.monotonic(), from_pod=was_sent == self.is_inside)


def key_of(sandbox: Sandbox) -> str:
    """Tells a pod from any other of its name, and its sandbox from any other that it has had."""
    assert sandbox.pod is not None
    return f"{sandbox.pod.ref} {sandbox.pod.uid} {sandbox.pod.service_account} {sandbox.namespace.inode}"
