"""Answering the packets that a table has stopped because it does not know their destination by any allowed name.

A pod often connects before the agent has read the DNS answer. So the table copies such a packet here and drops it. By
then the answer is waiting on the pod's tap. If it allows the packet, that is sent again as soon as the tables have the
address, and they decide it like any other. Otherwise the pod gets the reset that the table would have sent.

A packet is sent again only once. It comes back if the tables could not be written, if they have yet to get the rule
that allows it, or if they see more in it than the agent does, such as the ports behind an IPv6 extension header.
"""

import socket
import struct
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

import trio

from kernel.inet import FAMILIES, Address, address_from, text_of
from kernel.nflog import LoggedPacket
from kernel.packets import parse_ip_header, reset_for, with_checksum
from policy.decide import decide, is_refused
from policy.flow import Direction, Flow
from proxy.dns.learner import NameLearner
from proxy.dns.watch import PodWatch
from proxy.node_context import NodeContext
from proxy.sandbox import Sandbox

_MAX_WAITING, _SENT_REMEMBERED_FOR = 4096, 5.0
_MAX_UNDECIDED_PER_POD, _UNDECIDED_LIFETIME = 64, 1.0  # by then TCP has sent its SYN again


class _Stopped(NamedTuple):
    """A packet that is to be sent again."""

    sandbox: Sandbox
    address: Address
    packet: LoggedPacket


class UnknownAddresses:
    """`write_address` puts one learnt address in a pod's tables, or returns False if that takes a pass.

    `run_pass` must return once the tables have everything that has been learnt so far.
    """

    def __init__(
        self,
        context: NodeContext,
        learner: NameLearner,
        write_address: Callable[[Sandbox, Address], Awaitable[bool]],
        run_pass: Callable[[], Awaitable[None]],
    ) -> None:
        self._context = context
        self._learner = learner
        self._write_address = write_address
        self._run_pass = run_pass
        self._allowed_in, self._allowed = trio.open_memory_channel[_Stopped](_MAX_WAITING)
        self._nursery: trio.Nursery | None = None
        self._awaiting_pass: list[_Stopped] = []
        self._sent_at = OrderedDict[int, float]()  # by fingerprint, with the latest last

    def answer(self, flow: Flow, packet: LoggedPacket) -> None:
        """`flow` must have the names that its source has learnt."""
        watch = self._learner.watches.get(flow.source.pod.ref) if flow.source.pod else None
        if watch is None:
            return
        answer = decide(self._context.cluster, flow, Direction.EGRESS)
        if answer.allowed and not self._has_come_back(packet):
            with suppress(trio.WouldBlock):
                self._allowed_in.send_nowait(_Stopped(watch.sandbox, flow.destination.address, packet))
        elif not answer.allowed and watch.is_behind:  # an answer that is still unread may allow it
            if self._nursery and len(watch.awaiting_answers) < _MAX_UNDECIDED_PER_POD:
                self._nursery.start_soon(self._answer_once_read, watch, flow, packet)
        elif not answer.allowed and is_refused(answer, flow, Direction.EGRESS):
            _send(watch.sandbox, reset_for(packet.data), 0)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            self._nursery = nursery
            async for stopped in self._allowed:
                if await self._write_address(stopped.sandbox, stopped.address):
                    self._send_again(stopped)
                elif len(self._awaiting_pass) < _MAX_WAITING:
                    if not self._awaiting_pass:
                        nursery.start_soon(self._send_after_pass)  # so that other pods' packets do not wait too
                    self._awaiting_pass.append(stopped)

    async def _answer_once_read(self, watch: PodWatch, flow: Flow, packet: LoggedPacket) -> None:
        with trio.move_on_after(_UNDECIDED_LIFETIME), suppress(ValueError, OSError, struct.error):
            if watch.is_behind:
                await watch.awaiting_answers.park()
            if self._learner.watches.get(watch.ref) is watch:
                self.answer(self._context.cluster.with_learnt_names(flow), packet)

    async def _send_after_pass(self) -> None:
        while count := len(self._awaiting_pass):
            await self._run_pass()
            for stopped in self._awaiting_pass[:count]:
                self._send_again(stopped)
            del self._awaiting_pass[:count]

    def _send_again(self, stopped: _Stopped) -> None:
        packet = stopped.packet
        with suppress(ValueError, OSError, struct.error):  # it is truncated, or its pod has gone
            _send(stopped.sandbox, with_checksum(packet.data), packet.mark if packet.outgoing else 0)
            self._note_sent(_fingerprint(packet.data))

    def _has_come_back(self, packet: LoggedPacket) -> bool:
        sent_at = self._sent_at.get(_fingerprint(packet.data))
        return sent_at is not None and time.monotonic() < sent_at + _SENT_REMEMBERED_FOR

    def _note_sent(self, fingerprint: int) -> None:
        self._sent_at[fingerprint] = time.monotonic()
        self._sent_at.move_to_end(fingerprint)
        if len(self._sent_at) > 2 * _MAX_WAITING:
            self._sent_at.popitem(last=False)


def _fingerprint(packet: bytes) -> int:
    """A number that is the same when the packet comes back. Raises ValueError if it is truncated."""
    header = parse_ip_header(packet)
    return hash((header.source, header.destination, with_checksum(packet)[header.length :]))


def _send(sandbox: Sandbox, packet: bytes, mark: int) -> None:
    """Send a whole IP packet from inside the pod."""
    header = parse_ip_header(packet)
    with sandbox.namespace.socket(FAMILIES[header.version], socket.SOCK_RAW, socket.IPPROTO_RAW) as raw:
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, mark)
        raw.sendto(packet, socket.MSG_DONTWAIT, (text_of(address_from(header.destination)), 0))
