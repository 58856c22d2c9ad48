"""The limit on the peers of all the node's pod tables together, which bounds their memory.

Beyond the limit, the largest table forgets its oldest peers that have no open flow.
"""

from collections.abc import Callable, Collection, Container
from functools import partial

import trio

from policy.nftables.peer_index import PeerKey
from policy.nftables.pod_compiler import PodCompiler
from proxy.pod_tables.table import PodTable

MAX_PEERS = 40_000
PEERS_PER_TURN = 100  # added or forgotten before other tasks get a turn
_TRIM_INTERVAL = 0.25  # after a trim that could not get below the limit


class PeerLimit:
    """Counts the peers of `tables`. `on_full` gets the largest, and must have its flows listed and passed to `trim`."""

    def __init__(self, tables: Callable[[], Collection[PodTable]], on_full: Callable[[PodTable], None]) -> None:
        self._tables = tables
        self._on_full = on_full
        self._peers_at_most = 0  # the tables' peers at the last count, plus those that were added since
        self._next_trim = 0.0

    def may_grow(self, table: PodTable) -> bool:
        """Whether a table may meet another peer. Beyond the limit, this also has the largest table trimmed."""
        self._peers_at_most += 2  # an address and a frontend
        if self._peers_at_most <= MAX_PEERS or self._count_peers() < MAX_PEERS:
            return True
        if trio.current_time() >= self._next_trim:
            self._on_full(self._largest())
        # A peer with an open flow is never forgotten, so trimming may not help. Small tables can still grow then.
        if self._peers_at_most < 2 * MAX_PEERS or table.peer_count < MAX_PEERS // len(self._tables()):
            return True
        table.last_refused_peer = trio.current_time()
        return False

    def note_met(self, count: int) -> None:
        """Count peers that a table has met without asking, as it must for its open flows."""
        self._peers_at_most += count

    async def trim(self, table: PodTable, in_use: Container[PeerKey]) -> bool:
        """Forget a table's idle peers for as long as it is the largest. Returns whether any were forgotten.

        It stops a tenth below the limit, or a scan would cause a trim for each address.
        """
        changed, target = False, MAX_PEERS * 9 // 10
        while self._peers_at_most > target and (excess := self._count_peers() - target) > 0:
            forget = partial(PodCompiler.forget, count=min(excess, PEERS_PER_TURN), in_use=in_use)
            if table.peer_count < self._largest().peer_count or not await table.change(forget):
                self._next_trim = trio.current_time() + _TRIM_INTERVAL
                break
            changed = True
            await trio.lowlevel.checkpoint()
        return changed

    def _count_peers(self) -> int:
        self._peers_at_most = sum(table.peer_count for table in self._tables())
        return self._peers_at_most

    def _largest(self) -> PodTable:
        return max(self._tables(), key=lambda table: table.peer_count)
