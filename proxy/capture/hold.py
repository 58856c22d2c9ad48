"""Held SYNs: keeping a connect() waiting until the proxy knows its outcome.

A proxy that accepted each connection at once would make connect() succeed even when policy denies it or the server's
port is closed. So a pod's capture rules (rules.py) copy each SYN to the agent and drop the original. The client sees
only a slow network. To release a SYN, the agent sends it again from a raw socket in the pod, with a mark that tells the
rules what to do with it.

`SynHolder` reads one pod's copies. For each new connection it makes a `HeldSyn`, and starts a task that runs the
handler for that direction: `Outbound.handle` or `Inbound.handle`. The SYN then ends in one of five ways:

- Released. The mark lets it pass with no tunnel, or answers it with a reset or an ICMP error.
- Steered. The mark sends it to the proxy's listener, where the kernel completes the handshake. The holder accepts the
  connection, finds the `HeldSyn` with the same addresses and ports, and gives the socket to its handler.
- Dropped. The handler returns without releasing it, and the client hears nothing. This is how a silent denial works.
- Left to the relay process, which asks the peer on a link, and then releases or steers the SYN itself.
- Cancelled. The pod's application has given up, a new connect() has the same ports, or the pod has too many held SYNs
  and this one is evicted (waiting.py).

It is always safe to forget a SYN, because a client that is still waiting retransmits it. A retransmission of a SYN that
is still held has the same sequence number, and starts no second task.

While the pod is attached to the relay process, that reads the pod's queue and its listeners. The holder then gets only
the SYNs that no grant covers, and the connections that it has steered itself.

All pods share one event loop, so each reads only a few SYNs in a turn. A pod with a backlog skips the SYNs that nobody
is waiting for, and pauses between its turns if other pods are connecting too.

For a hand-over, `settle` stops the reading, and `take_unanswered` gives the SYNs that are still held to the next agent.
"""

import math
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable

import structlog
import trio

from kernel.inet import FourTuple
from kernel.nflog import LoggedPacket, PacketLog
from kernel.sockdiag import SocketStatus
from policy.flow import Direction
from proxy import limits
from proxy.capture.marks import Mark
from proxy.capture.pod import Capture
from proxy.capture.syn import Syn
from proxy.capture.waiting import WaitingSyns
from proxy.fairness import NodeBudget
from proxy.meter import Meter
from proxy.sockets import Socket

_OUT_OF_DESCRIPTORS_PAUSE = 0.1
# Older kernels may stamp a packet with the time since boot, which makes it seem decades old. Such an age is ignored.
_MAX_CREDIBLE_AGE = 86400
_SETTLE_POLL_INTERVAL = 0.002
# A nested client's socket cannot be looked up, so the client counts as gone once it has sent no SYN for this long.
_NESTED_SYN_LIFETIME = 5.0
# How many accepted connections are remembered, so that a late copy of their SYN is ignored. A copy that is later still
# is older than `limits.FRESH_SYN`, so `abandoned` asks the kernel about it.
_MAX_REMEMBERED_SYNS = 256

log = structlog.get_logger()


class HeldSyn:
    """A connect() that is waiting for its outcome. If it is never released, the client hears nothing."""

    def __init__(
        self, capture: Capture, syn: Syn, sent_after: float, collect: Callable[[int], None], *, nested: bool = False
    ) -> None:
        """`sent_after` is a time, on trio's clock, when the SYN had not been sent yet.

        `collect` accepts one connection from the listener of an IP version, if one is ready.
        `nested` is for an outgoing SYN from a container inside the pod, which has an address of its own.
        """
        self._capture = capture
        self._sent_after = sent_after
        self._accept_one = collect
        self.syn = syn
        self.ends = syn.ends  # as the client has them
        self.cluster_ends = syn.ends  # as the cluster sees them, where a nested client has the pod's address
        self._nested = nested
        if nested:
            own = next(address for address in capture.addresses if address.version == syn.ends.source.version)
            self.cluster_ends = syn.ends._replace(source=own)
        self.scope = trio.CancelScope()  # around its handler
        self.awaited_as: Mark | None = None  # the mark that it was steered with, until its connection arrives
        self.left_to_relay = False
        self._arrival_scope: trio.CancelScope | None = None
        self._socket: Socket | None = None
        self._held_at = self.last_sent_at = time.monotonic()
        self._released_at = 0.0

    @property
    def seconds_held(self) -> float:
        return (self._released_at or time.monotonic()) - self._held_at

    @property
    def age(self) -> float:
        return time.monotonic() - self._held_at

    @property
    def is_steered(self) -> bool:
        return self.awaited_as is not None

    @property
    def is_ztunnels_last_dial(self) -> bool:
        return self._capture.is_ztunnels_last_dial(self.ends)

    def release(self, mark: Mark) -> bool:
        """Send the SYN on with a mark. Returns False, and sends nothing, if the application has stopped waiting.

        An earlier copy may have opened the connection by then, and the new mark would steer it elsewhere. That can be
        checked only for a client in the pod itself, so any other SYN is always sent.
        """
        if self.ends.source in self._capture.addresses and self.abandoned():
            return False
        self._capture.inject(self.syn, mark)
        self._released_at = self._released_at or time.monotonic()
        return True

    async def accept(self, mark: Mark) -> Socket | None:
        """Steer the connection to the proxy's listener, and take it from there. None if it never arrives."""
        return await self.arrival(limits.ACCEPT_TIMEOUT) if self.steer(mark) else None

    def steer(self, mark: Mark) -> bool:
        """Release the SYN to the proxy's listener. Returns False if the application has stopped waiting."""
        if not self.release(mark):
            return False
        self.awaited_as = mark
        self._accept_one(self.ends.source.version)  # for the pod's own SYN, the kernel has done the handshake by now
        return True

    async def arrival(self, seconds: float) -> Socket | None:
        """Wait for the connection that `steer` has asked for. After None, the caller may wait again."""
        if self._socket is None:
            with trio.move_on_after(seconds) as self._arrival_scope:
                await trio.sleep_forever()
        accepted, self._socket = self._socket, None
        return accepted

    def abandoned(self) -> bool:
        """Whether the client has stopped waiting. Call it only for an outgoing SYN."""
        if self._nested:
            return time.monotonic() - self.last_sent_at > _NESTED_SYN_LIFETIME
        if trio.current_time() < self._sent_after + limits.FRESH_SYN:
            return False  # it was sent a moment ago, so save the lookup
        return _has_stopped_waiting(self._capture, self.ends)

    def deliver(self, accepted: Socket) -> None:
        """Keep the connection that the listener has accepted for this SYN, and wake `arrival`."""
        self._socket, self.awaited_as = accepted, None
        if self._arrival_scope:
            self._arrival_scope.cancel()

    def close(self) -> None:
        """Close a connection that was delivered but never taken."""
        if self._socket:
            self._socket.close()


def _has_stopped_waiting(capture: Capture, ends: FourTuple) -> bool:
    try:
        found = capture.sockets.find(ends)
    except OSError:
        return True  # if it is still waiting, it retransmits
    return found is None or found.state != SocketStatus.SYN_SENT


Handler = Callable[[HeldSyn], Awaitable[None]]


class SynHolder:
    """Reads one pod's SYNs, runs a handler for each, and gives it the connection that its SYN opens."""

    def __init__(
        self, capture: Capture, outgoing: Handler, incoming: Handler, commons: NodeBudget, meter: Meter
    ) -> None:
        self._budget = commons
        self._capture = capture
        self._syns = capture.syns
        # The keys of the next three say whether a SYN is outgoing.
        self._handlers = {True: outgoing, False: incoming}
        self._durations = {True: meter.held_syns[Direction.EGRESS], False: meter.held_syns[Direction.INGRESS]}
        self._waiting = {outgoing: WaitingSyns[HeldSyn](outgoing=outgoing) for outgoing in (True, False)}
        self._accepted: OrderedDict[FourTuple, int] = OrderedDict()  # recent connections' SYN sequence numbers
        self._unanswered: list[LoggedPacket] = []
        self._reading = trio.CancelScope()
        self._outgoing_held = trio.lowlevel.ParkingLot()  # `_cancel_abandoned` waits here, so an idle pod has no timer
        self.tasks = 0  # how many handlers are running

    async def run(self, forwarded: PacketLog | None = None) -> None:
        """With `forwarded`, read that in place of the pod's own queue, and leave the listeners to the caller."""
        self._syns = forwarded or self._capture.syns
        async with trio.open_nursery() as nursery:
            for version in () if forwarded else self._capture.listeners:
                nursery.start_soon(self._accept_loop, version)
            nursery.start_soon(self._cancel_abandoned)
            with trio.CancelScope() as self._reading:
                await self._read_loop(nursery)

    async def settle(self) -> None:
        """Stop reading, which leaves new SYNs in the kernel's queue, and give the handlers a moment to finish."""
        self._reading.cancel()
        with trio.move_on_after(limits.SETTLING_TIME):
            while self.tasks:  # noqa: ASYNC110 (this is rare, and an event would cost every connection)
                await trio.sleep(_SETTLE_POLL_INTERVAL)

    def take_unanswered(self) -> list[tuple[bool, bytes]]:
        """Return the SYNs that were still held when `run` was cancelled: whether each is outgoing, and its packet."""
        unanswered, self._unanswered = self._unanswered, []
        return [(packet.outgoing, packet.data) for packet in unanswered]

    def keep_unanswered(self, queue: PacketLog) -> None:
        """Add the SYNs of a queue that is about to be closed to those that `take_unanswered` returns."""
        self._unanswered += queue.read(self._budget.quotas.held_syns)

    def expect(self, syns: list[tuple[bool, bytes]]) -> None:
        """Make `run` begin with these SYNs, which come from `take_unanswered` in this process or the last agent's."""
        self._unanswered = [LoggedPacket(outgoing, data) for outgoing, data in syns]

    async def _read_loop(self, nursery: trio.Nursery) -> None:
        packets, self._unanswered = self._unanswered, []
        last_empty = sent_after = -math.inf  # whatever is read was sent after the queue was last seen empty
        backlog_since = math.inf
        while True:
            for packet in packets:
                held = self._hold(packet, sent_after)
                if held:
                    self.tasks += 1
                    nursery.start_soon(self._run_handler, held, packet.outgoing, name="held SYN")
            await trio.lowlevel.wait_readable(self._syns)
            contended = self._budget.is_contended(self)
            limit = limits.SYNS_PER_CONTENDED_TURN if contended else limits.SYNS_PER_TURN
            behind = trio.current_time() > backlog_since + limits.TOLERATED_BACKLOG
            if contended and behind:
                await trio.sleep(limits.FLOOD_PAUSE)
            packets = self._read_skipping_stale(limit) if behind else self._syns.read(limit)
            sent_after = last_empty
            if self._syns.is_empty():
                last_empty, backlog_since = trio.current_time(), math.inf
            else:
                backlog_since = min(backlog_since, trio.current_time())

    def _read_skipping_stale(self, limit: int) -> list[LoggedPacket]:
        """Read past the stale SYNs in a backlog, so that they do not use up the pod's turns."""
        wanted: list[LoggedPacket] = []
        for _ in range(limit + limits.STALE_SYNS_PER_TURN):
            packets = self._syns.read(1) if len(wanted) < limit else []
            if not packets:
                break
            wanted += (packet for packet in packets if not self._is_stale(packet))
        return wanted

    def _is_stale(self, packet: LoggedPacket) -> bool:
        """Whether nobody is waiting for this copy. For a remote client, only the copy's age can tell."""
        if not packet.outgoing:
            return limits.STALE_SYN < (packet.age or 0) < _MAX_CREDIBLE_AGE
        try:
            ends = Syn.parse(packet.data).ends
        except ValueError:
            return True
        # A nested client's socket cannot be looked up, so its SYN is never stale.
        return ends.source in self._capture.addresses and _has_stopped_waiting(self._capture, ends)

    def _hold(self, packet: LoggedPacket, sent_after: float) -> HeldSyn | None:
        """Begin to hold a copied SYN. Returns None if it is malformed or a retransmission, or there is no room."""
        try:
            syn = Syn.parse(packet.data)
        except ValueError:
            return None
        if syn.ends.source.version not in self._capture.listeners:
            return None
        if self._accepted.get(syn.ends) == syn.sequence:
            return None  # a retransmission that was in the queue while the first was answered
        waiting = self._waiting[packet.outgoing]
        earlier = waiting.get(syn.ends)
        if earlier and earlier.syn.sequence == syn.sequence:  # a retransmission
            earlier.last_sent_at = time.monotonic()
            if earlier.awaited_as:  # the steered SYN or its answer was lost
                earlier.release(earlier.awaited_as)
            return None
        if earlier is None and len(waiting) >= self._budget.quotas.held_syns:
            earlier = waiting.giving_way_to(syn.ends)
            if earlier is None:
                return None
        if earlier:  # the new SYN has taken its ports, or its place in the table
            earlier.scope.cancel()
            waiting.discard(earlier)
        nested = packet.outgoing and syn.ends.source not in self._capture.addresses
        held = HeldSyn(self._capture, syn, sent_after, self._accept_one, nested=nested)
        waiting.add(held)
        if packet.outgoing and self._outgoing_held:
            self._outgoing_held.unpark()
        return held

    async def _run_handler(self, held: HeldSyn, outgoing: bool) -> None:
        try:
            with held.scope:
                if not held.scope.cancel_called:  # it may have been evicted before its task began
                    await self._handlers[outgoing](held)
        except trio.Cancelled:
            if held in self._waiting[outgoing]:
                self._unanswered.append(LoggedPacket(outgoing, held.syn.packet))
            raise
        except Exception:
            # A fault in one connection must not end the others. The handler has reset its sockets while unwinding.
            log.exception("connection failed", source=str(held.ends.source), destination=str(held.ends.destination))
        finally:
            self.tasks -= 1
            if not held.left_to_relay:  # which reports how long it was held in all
                self._durations[outgoing].add(held.seconds_held)
            held.close()
            self._waiting[outgoing].discard(held)

    async def _accept_loop(self, version: int) -> None:
        while True:
            await trio.lowlevel.wait_readable(self._capture.listeners[version])
            try:
                # Accept faster than SYNs are steered, or the listener's backlog would grow.
                for _ in range(2 * limits.SYNS_PER_TURN):
                    self.deliver(*self._capture.accept(version))
            except (BlockingIOError, ConnectionError):
                pass
            except OSError:
                await trio.sleep(_OUT_OF_DESCRIPTORS_PAUSE)

    def _accept_one(self, version: int) -> None:
        """Accept a connection if one is ready, which saves its handler a turn of the event loop."""
        try:
            if self._syns is self._capture.syns:
                self.deliver(*self._capture.accept(version))
        except OSError:
            return  # `_accept_loop` will accept it later

    def deliver(self, accepted: Socket, ends: FourTuple) -> None:
        """Give an accepted connection to the handler that has steered it."""
        waiting = self._waiting[ends.destination not in self._capture.addresses]
        held = waiting.get(ends)
        if held and held.awaited_as:
            if held.awaited_as is Mark.OUTBOUND:
                accepted.stays_in_pod()
            waiting.discard(held)
            held.deliver(accepted)
            self._accepted[ends] = held.syn.sequence
            if len(self._accepted) > _MAX_REMEMBERED_SYNS:
                self._accepted.popitem(last=False)
        else:
            accepted.close()  # no handler is waiting for it, as when someone dials the listener itself

    async def _cancel_abandoned(self) -> None:
        """An application that gives up a connect() sends nothing, so poll the outgoing SYNs that have waited long."""
        while True:
            if not self._waiting[True]:
                await self._outgoing_held.park()
            earlier = list(self._waiting[True])
            await trio.sleep(limits.ABANDONMENT_CHECK)
            for held in earlier:
                if held in self._waiting[True] and not held.awaited_as and held.abandoned():
                    held.scope.cancel()
