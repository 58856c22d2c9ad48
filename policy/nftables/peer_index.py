"""Which of a node's pod tables have each peer, so that an event goes only to the tables that it concerns."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar

from policy.addresses import Address
from policy.events import Change
from policy.frontend_decision import Dialled, Translation, endpoints_behind
from policy.nftables.candidate_sets import CandidateSets
from policy.nftables.layout import QualifiedName
from policy.nftables.members import MemberSet
from policy.nftables.peer_lookups import PeerLookups

PeerKey = Address | Dialled
Table = TypeVar("Table")


class _Frontend(NamedTuple):
    """What the tables' verdicts for a frontend were worked out from."""

    translation: Translation | None
    addresses: frozenset[Address]  # its own, and its endpoints', ready or not


class PeerIndex(Generic[Table]):
    """The peers of one node's tables. `stale_peers` must be called for every change in the cluster."""

    def __init__(self, node: str) -> None:
        self._node = node
        self._tables: dict[PeerKey, tuple[Table, ...]] = {}
        # None if the tables have decided the frontend from different translations.
        self._frontends: dict[Dialled, _Frontend | None] = {}
        self._sets_of: dict[Table, Mapping[QualifiedName, MemberSet]] = {}
        self._all_sets: CandidateSets | None = None  # None until it is next asked for

    def add(self, peer: PeerKey, table: Table) -> None:
        self._tables[peer] = *self._tables.get(peer, ()), table

    def remove(self, peer: PeerKey, table: Table) -> None:
        if others := tuple(other for other in self._tables[peer] if other is not table):
            self._tables[peer] = others
        else:
            del self._tables[peer]
            if isinstance(peer, Dialled):
                del self._frontends[peer]

    def note_sets(self, table: Table, sets: Mapping[QualifiedName, MemberSet]) -> None:
        """Record a table's member sets. A table that is closed must record none."""
        if self._sets_of.pop(table, {}).keys() != sets.keys():
            self._all_sets = None
        if sets:
            self._sets_of[table] = sets

    def all_sets(self) -> CandidateSets:
        """The member sets of all the tables, so that a peer is tested against each only once."""
        if self._all_sets is None:
            sets = {name: members for each in self._sets_of.values() for name, members in each.items()}
            self._all_sets = CandidateSets(sets)
        return self._all_sets

    def note_decided(self, dialled: Dialled, translation: Translation | None) -> None:
        """Record the translation from which a table has decided a frontend."""
        if dialled not in self._frontends:
            self._frontends[dialled] = self._describe(dialled, translation)
        elif (known := self._frontends[dialled]) and known.translation != translation:
            self._frontends[dialled] = None

    def stale_peers(self, change: Change, lookups: PeerLookups) -> dict[Table, list[PeerKey]]:
        """The peers that each table must now decide again."""
        peers: list[PeerKey] = list(self._tables.keys() & change.addresses)
        for dialled, known in self._frontends.items():
            if (
                known is None
                or not known.addresses.isdisjoint(change.addresses)
                or (change.frontends and lookups.translation(dialled) != known.translation)
            ):
                self._frontends[dialled] = self._describe(dialled, lookups.translation(dialled))
                peers.append(dialled)
        stale = defaultdict(list)
        for peer in peers:
            for table in self._tables[peer]:
                stale[table].append(peer)
        return stale

    def _describe(self, dialled: Dialled, translation: Translation | None) -> _Frontend:
        version = dialled.address.version
        behind = endpoints_behind(translation, self._node, version, unready_too=True) if translation else ()
        return _Frontend(translation, frozenset([dialled.address, *(address for address, _ in behind)]))
