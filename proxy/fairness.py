"""Keeping one pod from using up what all the node's pods need: descriptors, handshakes and the event loop.

Each pod has a quota of connections and handshakes in each direction. The same idea applies again within a pod: the last
part of a quota is kept for the peers that have used little of it, so that one peer cannot shut the others out.
"""

import math
from collections import Counter
from collections.abc import AsyncIterator, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import NamedTuple

import trio

from proxy import limits
from proxy.descriptor_budget import PER_CONNECTION, DescriptorBudget

_FEW_CONNECTIONS = 16  # when descriptors run low, the last ones go only to those who have fewer
# Any peer may use this part of a pod's quota. Beyond it, a peer gets a connection only if it has fewer than are left.
_OPEN_TO_ANY_CLIENT, _OPEN_TO_ANY_SERVER = 0.75, 15 / 16
_ALLOWANCES_IN_ROOM = 8  # several links may each be using an allowance, and the agent hears of that a moment later
_PEERS_TO_USE_ALL_HANDSHAKES = 4
_BUSY_TASKS_PER_SLOT = 4  # a peer is busy once this many tasks have or wait for each of its slots


class QuotaError(Exception):
    """A pod may have no more connections for the moment. The message says which limit it has met."""


class Quotas(NamedTuple):
    """How many of each thing one pod may have at once, in each direction."""

    held_syns: int = 1024
    handshakes: int = 64
    connections: int = 16384


class NodeBudget:
    """What the node's pods share: the agent's descriptors, its event loop, and the settings that limit each pod."""

    def __init__(
        self, quotas: Quotas, keepalive: int = limits.KEEPALIVE_IDLE, peer_timeout: float = limits.PEER_TIMEOUT
    ) -> None:
        self.quotas = quotas
        self.keepalive = keepalive
        self.peer_timeout = peer_timeout
        self.budget = DescriptorBudget()
        self._last_caller: object = None
        self._last_call = self._others_last_call = -math.inf

    @property
    def descriptors(self) -> int:
        """About how many descriptors are open or promised."""
        return self.budget.taken

    def has_room(self, *, in_reserve: bool) -> bool:
        return self.budget.has_room(in_reserve=in_reserve)

    def is_contended(self, caller: object) -> bool:
        """Note that one pod has SYNs to read, and return whether another pod has had some recently."""
        if caller is not self._last_caller:
            self._last_caller, self._others_last_call = caller, self._last_call
        self._last_call = trio.current_time()
        return self._last_call < self._others_last_call + limits.CONTENTION_MEMORY


class PodBudget:
    """What one pod is using of its quotas, in one direction. A tunnel counts as a connection even while it is idle."""

    def __init__(self, commons: NodeBudget) -> None:
        self.commons = commons
        self._connections = 0
        self._by_peer: Counter[Hashable] = Counter()
        self.handshakes = trio.Semaphore(commons.quotas.handshakes)
        self.turn = trio.Lock()  # makes the pod's handshakes take turns: see `shake_hands`
        self._peer_slots: dict[Hashable, _PeerSlots] = {}
        self._slots_per_peer = max(1, commons.quotas.handshakes // _PEERS_TO_USE_ALL_HANDSHAKES)
        self.ran_short = False  # set by a shortage. Housekeeping then closes what is idle, and clears it
        self.slot_users = 0  # how many tasks have a slot or are waiting for one, over all peers

    def shortage(self, client: Hashable = None, *, server: Hashable = None) -> str | None:
        """Why the pod may not have one more connection from `client` or to `server`. None if it may."""
        peer, role, open_to_any = (
            (server, "server", _OPEN_TO_ANY_SERVER) if client is None else (client, "client", _OPEN_TO_ANY_CLIENT)
        )
        quota, with_peer = self.commons.quotas.connections, self._by_peer[peer]
        if self._connections >= quota:
            reason = f"the pod has reached its limit of {quota} connections"
        elif with_peer >= quota - self._connections and self._connections >= quota * open_to_any:
            reason = f"the pod is near its limit of {quota} connections, and this {role} has {with_peer}"
        elif not self._has_descriptors(with_peer, outgoing=client is None):
            reason = f"the agent is short of descriptors, and the pod has {self._connections} connections"
        else:
            return None
        self.ran_short = True
        return reason

    def allowance(self) -> int:
        """How many more connections one link may open without asking. It is zero long before there is a shortage."""
        under_quota = int(self.commons.quotas.connections * _OPEN_TO_ANY_CLIENT) - self._connections
        return max(min(under_quota, self.commons.budget.room(in_reserve=False)), 0) // _ALLOWANCES_IN_ROOM

    def _has_descriptors(self, with_peer: int, *, outgoing: bool) -> bool:
        if self.commons.has_room(in_reserve=False):
            return True
        # Only the reserve is left, which is for light users. The connections to a pod's busiest destination do not
        # count against its other destinations, so that one server cannot shut the rest out.
        elsewhere = self._connections - max(self._by_peer.values(), default=0) if outgoing else 0
        return max(with_peer, elsewhere) < _FEW_CONNECTIONS and self.commons.has_room(in_reserve=True)

    def require_room(self, server: Hashable = None) -> None:
        """Raise QuotaError if the pod may not open one more connection to this server."""
        shortage = self.shortage(server=server)
        if shortage:
            raise QuotaError(shortage)

    def count(self, connections: int, peer: Hashable = None) -> None:
        """Count connections that have opened or, with a negative number, closed."""
        self._connections += connections
        self._by_peer[peer] += connections
        if not self._by_peer[peer]:
            del self._by_peer[peer]
        if connections > 0:
            self.commons.budget.note_admitted(connections)

    @contextmanager
    def opening(self, peer: Hashable = None) -> Iterator[None]:
        """Count a connection while it is being set up, and set aside the descriptors that it will need."""
        self.count(1, peer)
        self.commons.budget.promised += PER_CONNECTION
        try:
            yield
        finally:
            self.commons.budget.promised -= PER_CONNECTION
            self.count(-1, peer)

    def is_peer_busy(self, peer: Hashable) -> bool:
        """Whether so many tasks are waiting for this peer's slots that no more should join them."""
        return peer in self._peer_slots and self._peer_slots[peer].users >= _BUSY_TASKS_PER_SLOT * self._slots_per_peer

    @asynccontextmanager
    async def peer_slot(self, peer: Hashable, width: int | None = None) -> AsyncIterator[None]:
        """Wait for one of a peer's slots, and hold it while setting up a tunnel with that peer.

        Each peer has `width` slots, by default a fraction of the pod's handshakes. So a slow or silent peer holds up
        only its own tunnels.
        """
        slots = self._peer_slots.get(peer)
        if slots is None:
            slots = self._peer_slots[peer] = _PeerSlots(width or self._slots_per_peer)
        slots.users += 1
        self.slot_users += 1
        try:
            async with slots.semaphore:
                yield
        finally:
            slots.users -= 1
            self.slot_users -= 1
            if not slots.users:
                del self._peer_slots[peer]

    def close(self) -> None:
        """Note that the pod has gone, so that its descriptors are soon counted as free."""
        self.commons.budget.count_soon()


class _PeerSlots:
    def __init__(self, slots: int) -> None:
        self.semaphore = trio.Semaphore(slots)
        self.users = 0  # the tasks that have a slot or are waiting for one
