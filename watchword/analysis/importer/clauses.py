"""Says a set of connections in the words of Watchword's rules: peers, exceptions and ports.

Not every set can be said. There is no way to name ICMP alone, for example. The clauses then match less than the set,
and never more.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from ipaddress import summarize_address_range
from typing import NamedTuple

from policy import spans
from policy.addresses import AddressSet
from policy.spans import Span, Spans
from watchword.analysis.importer.peer_classes import (
    ANONYMOUS,
    ANYONE,
    NODES,
    PLAINTEXT,
    Branch,
    PeerClasses,
    WrittenPeer,
)
from watchword.analysis.importer.regions import ALL_SLOTS, PORTLESS, TCP, ConnectionSet, common

MAX_LIST_LENGTH = 100  # the CRDs' limit on rules, peers and ports


class Clause(NamedTuple):
    """A rule with no action."""

    peers: tuple[WrittenPeer, ...]
    exceptions: tuple[WrittenPeer, ...]
    slots: Spans
    mask: int  # the classes that it matches

    @property
    def region(self) -> ConnectionSet:
        return ConnectionSet.of(self.slots, self.mask)


class _Term(NamedTuple):
    peers: tuple[WrittenPeer, ...]
    exceptions: tuple[WrittenPeer, ...]
    mask: int


class ClauseFinder:
    """Finds the clauses for sets of connections."""

    def __init__(self, classes: PeerClasses) -> None:
        self._classes = classes
        self._terms = functools.cache(self._find_terms)

    def within(self, limit: ConnectionSet, needed: ConnectionSet) -> list[Clause]:
        """Clauses that match nothing outside `limit`, and as much of `needed` as they can."""
        needed &= limit
        if not needed:
            return []
        on_every_port = functools.reduce(int.__and__, (mask for _, mask in limit.steps()))
        portless = self._terms(on_every_port, False)
        covered = functools.reduce(int.__or__, (term.mask for term in portless), 0)
        found = defaultdict[_Term, list[Span]](list, {term: [*ALL_SLOTS] for term in portless})
        for span, mask in limit.steps():
            for tcp, slots in ((True, common((span,), TCP)), (False, spans.subtract([span], TCP + PORTLESS))):
                for term in self._terms(mask, tcp) if slots else ():
                    if term.mask & ~covered:
                        found[term] += slots
        clauses = (Clause(term.peers, term.exceptions, spans.merge(slots), term.mask) for term, slots in found.items())
        return _merged([clause for clause in clauses if clause.region & needed])

    def around(self, region: ConnectionSet) -> list[Clause]:
        """Clauses that match all of a region, and more. It is the last resort for a Deny that `within` cannot say."""
        clauses = []
        for span, mask in region.steps():
            slots = ALL_SLOTS if common((span,), PORTLESS) else (span,)
            branches = [Branch(ANONYMOUS, self._classes.anonymous, self._classes.anonymous, ())]
            if mask & self._classes.identities.own:
                branches = [Branch(ANYONE, self._classes.everyone, self._classes.everyone, ())]
            else:
                branches += self._classes.identities.children
            while branches:
                branch = branches.pop()
                if branch.own & mask:
                    clauses.append(Clause((branch.peer,), (), slots, branch.mask))
                else:
                    branches += branch.children
        return _merged(clauses)

    def _find_terms(self, mask: int, tcp: bool) -> list[_Term]:
        """Terms for the classes in a mask. Only TCP tells mTLS from plaintext."""
        classes = self._classes
        terms = list(self._from_the_top(mask))
        if tcp:
            # For one transport, treat the other's bits as wanted, and then take them out with `group: Plaintext`.
            mtls = classes.everyone & ~classes.plaintext
            further = [
                _Term(term.peers, (*term.exceptions, PLAINTEXT), term.mask & mtls)
                for term in self._from_the_top(mask | classes.plaintext)
            ]
            further += (
                _Term((PLAINTEXT,), term.exceptions, term.mask & classes.plaintext)
                for term in self._from_the_top(mask | mtls)
                if term.peers == (ANYONE,)
            )
            covered = functools.reduce(int.__or__, (term.mask for term in terms), 0)
            further = [term for term in further if term.mask & ~covered]
            terms = [term for term in terms if all(term.mask & ~other.mask for other in further)] + further
        return terms

    def _from_the_top(self, mask: int) -> Iterator[_Term]:
        classes = self._classes
        missing = classes.anonymous & ~mask
        excepted = {0: (), classes.nodes: (NODES,)}.get(missing, (ANONYMOUS,))
        covered = 0
        for term in _terms_of(classes.identities, mask):
            if term.peers == (ANYONE,):
                covered = 0 if ANONYMOUS in excepted else classes.anonymous & mask
                term = _Term(term.peers, (*term.exceptions, *excepted), term.mask | covered)
            yield term
        if not covered:
            yield from self._anonymous_terms(mask & classes.anonymous)

    def _anonymous_terms(self, mask: int) -> Iterator[_Term]:
        classes = self._classes
        if mask == classes.anonymous:
            yield _Term((ANONYMOUS,), (), mask)
            return
        if mask == classes.anonymous - classes.nodes:
            yield _Term((ANONYMOUS,), (NODES,), mask)
            return
        if not classes.nodes & ~mask:
            yield _Term((NODES,), (), classes.nodes)
        for with_nodes in (True, False):
            pieces = [p for p in classes.ranges if p.others & mask and bool(p.nodes & mask) is with_nodes]
            if pieces:
                matched = sum(piece.others + piece.nodes for piece in pieces) & mask
                cidrs = _cidrs(AddressSet.union(piece.addresses for piece in pieces))
                yield _Term(cidrs, () if with_nodes else (NODES,), matched)


def _terms_of(branch: Branch, mask: int) -> Iterator[_Term]:
    """Name a branch if its own class is wanted, except for the branches in it whose own class is not."""
    if not branch.mask & mask:
        return
    rest = branch.children
    if not branch.own & ~mask:
        excepted = list(_unwanted(branch, mask))
        if len(excepted) <= MAX_LIST_LENGTH - 2:  # the callers add two at most
            matched = branch.mask - sum(other.mask for other in excepted)
            yield _Term((branch.peer,), tuple(other.peer for other in excepted), matched)
            rest = excepted
    for child in rest:
        yield from _terms_of(child, mask)


def _unwanted(branch: Branch, mask: int) -> Iterator[Branch]:
    for child in branch.children:
        if child.own & ~mask:
            yield child
        elif child.mask & ~mask:
            yield from _unwanted(child, mask)


def _cidrs(addresses: AddressSet) -> tuple[WrittenPeer, ...]:
    ranges = (*addresses.ranges(4), *addresses.ranges(6))
    return tuple(WrittenPeer("cidr", (str(cidr),)) for ends in ranges for cidr in summarize_address_range(*ends))


def _merged(clauses: Sequence[Clause]) -> list[Clause]:
    """Join the clauses that differ only in their peers."""
    merged: dict[tuple[tuple[WrittenPeer, ...], Spans], Clause] = {}
    for clause in clauses:
        first = merged.setdefault((clause.exceptions, clause.slots), clause)
        peers = tuple(dict.fromkeys((*first.peers, *clause.peers)))
        merged[clause.exceptions, clause.slots] = first._replace(peers=peers, mask=first.mask | clause.mask)
    return list(merged.values())
