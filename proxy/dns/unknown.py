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

import trio

from kernel.inet import FAMILIES, Address, address_from, text_of
from kernel.nflog import LoggedPacket
from kernel.packets import parse_ip_header, reset_for, with_checksum
from policy.decide import Answer, decide, is_refused
from policy.flow import Direction, Flow
from proxy.dns.learner import NameLearner
from proxy.dns.watch import PodWatch
from proxy.node_context import NodeContext
from proxy.sandbox import Sandbox

_MAX_WAITING, _MAX_WAITING_PER_POD, _SENT_REMEMBERED_FOR = 4096, 512, 5.0
_BACKLOG_WAIT = 1.0  # by then TCP has sent its SYN again
_PACKETS_PER_TURN = 64
_PACKET_ERRORS = ValueError, OSError, struct.error  # a packet is truncated, or its pod has gone


class UnknownAddresses:
    """Each pod has a queue and a task of its own, so that one whose table or answers are slow holds up no other.

    `write_addresses` must return once a pod's tables have what has been learnt so far about those addresses.
    """

    def __init__(
        self,
        context: NodeContext,
        learner: NameLearner,
        write_addresses: Callable[[Sandbox, set[Address]], Awaitable[None]],
    ) -> None:
        self._context = context
        self._learner = learner
        self._write_addresses = write_addresses
        self._nursery: trio.Nursery | None = None
        self._waiting: dict[PodWatch, list[tuple[Flow, LoggedPacket]]] = {}  # only for the pods whose task is running
        self._sent_at = OrderedDict[int, float]()  # by fingerprint, with the latest last

    def answer(self, flow: Flow, packet: LoggedPacket) -> None:
        """`flow` must have the names that its source has learnt."""
        watch = self._learner.watches.get(flow.source.pod.ref) if flow.source.pod else None
        if watch is None or self._nursery is None:
            return
        if (watch.is_behind or self._accept_or_refuse(watch, flow, packet)) and self._has_room(watch):
            if watch not in self._waiting:
                self._nursery.start_soon(self._serve, watch)
            self._waiting.setdefault(watch, []).append((flow, packet))

    async def run(self) -> None:
        try:
            async with trio.open_nursery() as self._nursery:
                await trio.sleep_forever()
        finally:
            self._nursery = None

    def _has_room(self, watch: PodWatch) -> bool:
        total = sum(map(len, self._waiting.values()))
        return total < _MAX_WAITING and len(self._waiting.get(watch, ())) < _MAX_WAITING_PER_POD

    async def _serve(self, watch: PodWatch) -> None:
        """Answer a pod's waiting packets, in order, until it has none."""
        waiting = self._waiting[watch]
        while batch := waiting[:_PACKETS_PER_TURN]:
            if watch.is_behind and not all(self._decide(flow).allowed for flow, _ in batch):
                # An answer that is still unread may allow the rest.
                with trio.move_on_after(_BACKLOG_WAIT):
                    await watch.awaiting_answers.park()
            if self._learner.watches.get(watch.ref) is watch:  # another pod of the same name must not get them
                await self._answer_batch(watch, batch)
            del waiting[: len(batch)]
        del self._waiting[watch]

    async def _answer_batch(self, watch: PodWatch, batch: list[tuple[Flow, LoggedPacket]]) -> None:
        accepted, addresses = [], set()
        for flow, packet in batch:
            with suppress(*_PACKET_ERRORS):
                if self._accept_or_refuse(watch, flow, packet):
                    accepted.append(packet)
                    addresses.add(flow.destination.address)
        await self._write_addresses(watch.sandbox, addresses)
        for packet in accepted:
            with suppress(*_PACKET_ERRORS):
                _send(watch.sandbox, with_checksum(packet.data), packet.mark if packet.outgoing else 0)
                self._note_sent(_fingerprint(packet.data))

    def _accept_or_refuse(self, watch: PodWatch, flow: Flow, packet: LoggedPacket) -> bool:
        """Whether to send the packet again. If it is surely denied, send the pod any reset that is due."""
        answer = self._decide(flow)
        if not (answer.allowed or watch.is_behind) and is_refused(answer, flow, Direction.EGRESS):
            _send(watch.sandbox, reset_for(packet.data), 0)
        return answer.allowed and not self._has_come_back(packet)

    def _decide(self, flow: Flow) -> Answer:
        """Decide it with the names that its source has learnt by now."""
        cluster = self._context.cluster
        return decide(cluster, cluster.with_learnt_names(flow), Direction.EGRESS)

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
