"""Keeping one pod from using up what all the node's pods need: descriptors, handshakes and the event loop."""

import math
import resource
from collections import Counter
from collections.abc import AsyncIterator, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import NamedTuple

import trio

from proxy import limits

_DESCRIPTORS_PER_CONNECTION = 2
_DESCRIPTORS_PER_SHARE = 2  # a pod has four shares, and its capture takes up to seven
_AGENTS_OWN_DESCRIPTORS = 64
# When descriptors run low, the last ones go only to pods that have few.
_RESERVED_DESCRIPTORS, _FEW_CONNECTIONS = 512, 16
_OPEN_TO_ANY_CLIENT = 0.75  # of a pod's quota. The rest is for clients that have less than is left
_PEERS_TO_USE_ALL_HANDSHAKES = 4


class ShortageError(Exception):
    pass


class Quotas(NamedTuple):
    """For each pod and direction."""

    held_syns: int = 1024
    handshakes: int = 64
    connections: int = 16384


class Commons:
    """What the node's pods share."""

    def __init__(self, quotas: Quotas, keepalive: int = limits.KEEPALIVE_IDLE) -> None:
        self.quotas = quotas
        self.keepalive = keepalive
        self.descriptors = _AGENTS_OWN_DESCRIPTORS
        self._last_caller: object = None
        self._last_call = self._others_last_call = -math.inf

    def has_room(self, *, in_reserve: bool) -> bool:
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]  # an operator may change it at any time
        reserve = 0 if in_reserve else min(_RESERVED_DESCRIPTORS, most // 4)
        return self.descriptors + _DESCRIPTORS_PER_CONNECTION <= most - reserve

    def is_contended(self, caller: object) -> bool:
        """Note that this caller has SYNs, and say whether another has had some of late."""
        if caller is not self._last_caller:
            self._last_caller, self._others_last_call = caller, self._last_call
        self._last_call = trio.current_time()
        return self._last_call < self._others_last_call + limits.CONTENTION_MEMORY


class Share:
    """One pod's, in one direction. It counts a tunnel as a connection, whether or not that is carrying one."""

    def __init__(self, commons: Commons) -> None:
        self.commons = commons
        self._connections = 0
        self._by_peer: Counter[Hashable] = Counter()
        self.handshakes = trio.Semaphore(commons.quotas.handshakes)
        self.turn = trio.Lock()
        self._lanes: dict[Hashable, _Lane] = {}
        self._lane_width = max(1, commons.quotas.handshakes // _PEERS_TO_USE_ALL_HANDSHAKES)
        self.ran_short = False
        commons.descriptors += _DESCRIPTORS_PER_SHARE

    def shortage(self, client: Hashable = None) -> str | None:
        """Why the pod may open no more, or take no more from this client, if it may not."""
        commons, own = self.commons, self._connections if client is None else self._by_peer[client]
        most = commons.quotas.connections
        if self._connections >= most:
            reason = f"the pod has reached its limit of {most} connections"
        elif client is not None and own >= most - self._connections and self._connections >= most * _OPEN_TO_ANY_CLIENT:
            reason = f"the pod is near its limit of {most} connections, and this client has {own}"
        elif not commons.has_room(in_reserve=own < _FEW_CONNECTIONS):
            reason = f"the agent is short of descriptors, and the pod has {self._connections} connections"
        else:
            return None
        self.ran_short = True
        return reason

    def demand_room(self) -> None:
        if shortage := self.shortage():
            raise ShortageError(shortage)

    def count(self, connections: int, peer: Hashable = None) -> None:
        self._connections += connections
        self._by_peer[peer] += connections
        if not self._by_peer[peer]:
            del self._by_peer[peer]
        self.commons.descriptors += connections * _DESCRIPTORS_PER_CONNECTION

    @contextmanager
    def opening(self) -> Iterator[None]:
        self.count(1)
        try:
            yield
        finally:
            self.count(-1)

    def is_lane_crowded(self, peer: Hashable) -> bool:
        return peer in self._lanes and self._lanes[peer].users >= 4 * self._lane_width

    @asynccontextmanager
    async def lane(self, peer: Hashable) -> AsyncIterator[None]:
        """For setting up a tunnel with one peer. A slow or silent peer holds up only its own."""
        lane = self._lanes.get(peer) or self._lanes.setdefault(peer, _Lane(self._lane_width))
        lane.users += 1
        try:
            async with lane.places:
                yield
        finally:
            lane.users -= 1
            if not lane.users:
                del self._lanes[peer]

    def close(self) -> None:
        self.commons.descriptors -= _DESCRIPTORS_PER_SHARE


class _Lane:
    def __init__(self, width: int) -> None:
        self.places = trio.Semaphore(width)
        self.users = 0
