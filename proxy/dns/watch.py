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
        self.is_behind = False  # there was too much to catch up with, and the tap has not been empty since
        self.reading = trio.CancelScope()
        self._exchanges = Exchanges(is_trusted)

    def open_tap(self, ports: Collection[int], *, inside: bool) -> PortTap:
        """A new tap, on the pod's own end of its link or on the node's."""
        if not inside:
            return PortTap(self.sandbox.interface, ports)
        with self.sandbox.namespace.entered(), closing(TcpSockets()) as sockets:
            return PortTap(socket.if_indextoname(sockets.interface_of(self.sandbox.addresses[0])), ports)

    def answers(self, seconds: float) -> Iterator[bytes]:
        """Yield the answers that count, until none waits or the caller has used this much processor time."""
        deadline = time.thread_time() + seconds
        for packet, was_sent in self.tap.read() if self.tap else ():
            with suppress(ValueError, struct.error):
                yield from self._exchanges.add(packet, time.monotonic(), from_pod=was_sent == self.is_inside)
            if time.thread_time() > deadline and self.tap and not self.tap.is_empty():
                return
        self.is_behind = False


def key_of(sandbox: Sandbox) -> str:
    """Tells a pod from any other of its name, and its sandbox from any other that it has had."""
    assert sandbox.pod is not None
    return f"{sandbox.pod.ref} {sandbox.pod.uid} {sandbox.pod.service_account} {sandbox.namespace.inode}"
