"""Watching one pod's look-ups, on its link."""

import math
import socket
import struct
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, suppress

import structlog
import trio

from kernel.inet import Address
from kernel.port_tap import PortTap
from kernel.sockdiag import TcpSockets
from proxy.dns.exchanges import Exchanges
from proxy.sandbox import Sandbox

_LOSS_REPORTED_FOR = 300.0

log = structlog.get_logger()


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
        self.awaiting_answers = trio.lowlevel.ParkingLot()  # for waiting until it is no longer behind
        self.reading = trio.CancelScope()
        self._exchanges = Exchanges(is_trusted)
        self._has_gap = False  # packets are missing somewhere among those that wait on the tap
        self._lost_at = -math.inf

    @property
    def has_recent_loss(self) -> bool:
        return time.monotonic() < self._lost_at + _LOSS_REPORTED_FOR

    def note_loss(self) -> None:
        if not self.has_recent_loss:
            log.warning("look-ups missed", pod=str(self.ref))
        self._has_gap, self._lost_at = True, time.monotonic()

    def open_tap(self, ports: Collection[int], *, inside: bool) -> PortTap:
        """A new tap, on the pod's own end of its link or on the node's."""
        if not inside:
            return PortTap(self.sandbox.interface, ports)
        with self.sandbox.namespace.entered(), closing(TcpSockets()) as sockets:
            return PortTap(socket.if_indextoname(sockets.interface_of(self.sandbox.addresses[0])), ports)

    def answers(self, seconds: float) -> Iterator[bytes]:
        """Yield the answers that count, until none waits or the caller has used this much processor time."""
        deadline, tap = time.thread_time() + seconds, self.tap
        if tap is None:
            return
        for packet, was_sent in tap.read():
            if tap.take_lost():
                self.note_loss()
            if self._has_gap:  # the kernel does not say where it is, so it may be just before this packet
                self._exchanges.forget_incomplete()
            with suppress(ValueError, struct.error):
                yield from self._exchanges.add(packet, time.monotonic(), from_pod=was_sent == self.is_inside)
            if time.thread_time() > deadline and not tap.is_empty():
                return
        self.is_behind = self._has_gap = False
        self.awaiting_answers.unpark_all()


def key_of(sandbox: Sandbox) -> str:
    """Tells a pod from any other of its name, and its sandbox from any other that it has had."""
    assert sandbox.pod is not None
    return f"{sandbox.pod.ref} {sandbox.pod.uid} {sandbox.pod.service_account} {sandbox.namespace.inode}"
