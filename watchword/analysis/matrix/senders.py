"""Finds the senders that a receiver treats alike, without trying each of them.

Where each workload has a policy of its own, no two are in one class, and trying every pair would take quadratic time.
But such a policy names few peers. So the peer bits (see peer_bits.py) are split into common ones, which many ends have,
and rare ones. A sender is *special* to a receiver if the rules of either look at a rare bit that the other has. Those
are found through an index. For any other pair, the verdicts depend only on the common bits and on the sender's own
egress rules, so those senders can be grouped once for all the receivers that have the same common bits.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from watchword.analysis.matrix.ends import MatrixEnd
from watchword.analysis.matrix.evaluator import EndpointClass

_Bit = tuple[int, int]  # a state of the cluster, and the position of one of its peer bits
_ListEnds = Callable[[], frozenset[MatrixEnd]]
_MOST_HOLDERS = 64  # of a rare bit

_traits, _egress_mask, _ingress_mask = map(attrgetter, ("traits", "egress.mask", "ingress.mask"))


class Alike(NamedTuple):
    """Ends that get the same verdicts, with one that stands for the rest."""

    example: MatrixEnd
    ends: frozenset[MatrixEnd]


class _Group(NamedTuple):
    """Senders that are alike to every receiver to which they are not special."""

    members: list[Alike]
    ends: frozenset[MatrixEnd]


class SenderIndex:
    """Both `senders` and `receivers` hold one entry for each class of ends."""

    def __init__(self, senders: Sequence[Alike], receivers: Sequence[Alike]) -> None:
        self._senders = senders
        self._position = {sender.example: position for position, sender in enumerate(senders)}
        examples = {each.example for each in (*senders, *receivers)}
        traits = {end: _bits(end, _traits) for end in examples}
        holders = Counter(bit for bits in traits.values() for bit in bits)
        rare = {bit for bit, count in holders.items() if count <= _MOST_HOLDERS}
        self._rare_traits = {end: bits & rare for end, bits in traits.items()}
        self._common_traits = {end: _common_traits(end, rare) for end in examples}
        self._egress_bits = {each: _bits(each.example, _egress_mask) & rare for each in senders}

        self._having, self._looking_at = defaultdict[_Bit, list[Alike]](list), defaultdict[_Bit, list[Alike]](list)
        for sender in senders:
            for bit in self._rare_traits[sender.example]:
                self._having[bit].append(sender)
            for bit in self._egress_bits[sender]:
                self._looking_at[bit].append(sender)
        self._receivers = defaultdict[Hashable, list[MatrixEnd]](list)  # by their common traits
        for receiver, _ in receivers:
            self._receivers[self._common_traits[receiver]].append(receiver)
        self._groups: dict[Hashable, list[_Group]] = {}

    def toward(self, receiver: MatrixEnd) -> list[tuple[MatrixEnd, _ListEnds]]:
        """Divide the senders into sets with the same verdicts. Gives the first of each, in the senders' order.

        Most sets are large and have no result, so each comes as a function that lists it.
        """
        special = {sender for bit in _bits(receiver, _ingress_mask) for sender in self._having.get(bit, ())}
        special.update(sender for bit in self._rare_traits[receiver] for sender in self._looking_at.get(bit, ()))
        found: dict[MatrixEnd, _ListEnds] = {sender.example: sender.ends.copy for sender in special}
        special_ends = frozenset[MatrixEnd]().union(*(sender.ends for sender in special))
        for group in self._groups_for(self._common_traits[receiver]):
            if ordinary := next((member for member in group.members if member not in special), None):
                found[ordinary.example] = partial(group.ends.difference, special_ends)
        return sorted(found.items(), key=lambda entry: self._position[entry[0]])

    def _groups_for(self, common_traits: Hashable) -> list[_Group]:
        if common_traits not in self._groups:
            members = defaultdict[Hashable, list[Alike]](list)
            for sender in self._senders:
                looked_at, receivers = self._egress_bits[sender], self._receivers[common_traits]
                # If there is no such receiver, the sender is special to them all.
                if plain := next((end for end in receivers if looked_at.isdisjoint(self._rare_traits[end])), None):
                    members[self._common_traits[sender.example], _egress_verdicts(sender.example, plain)].append(sender)
            self._groups[common_traits] = [
                _Group(some, frozenset(end for member in some for end in member.ends)) for some in members.values()
            ]
        return self._groups[common_traits]


def _bits(end: MatrixEnd, part: Callable[[EndpointClass], int]) -> set[_Bit]:
    """The bits that are set in one part of any of an end's classes."""
    classes = ((state, own) for state, in_state in enumerate(end.roles) for _, own in in_state)
    return {(state, position) for state, own in classes for position in _positions(part(own))}


def _positions(bits: int) -> Iterator[int]:
    while bits:
        position = bits.bit_length() - 1
        yield position
        bits ^= 1 << position


def _common_traits(end: MatrixEnd, rare: set[_Bit]) -> Hashable:
    """All that an end shows to a peer whose rules look at none of its rare bits."""
    return end.kind, *(
        (state, version, *(position for position in _positions(own.traits) if (state, position) not in rare))
        for state, in_state in enumerate(end.roles)
        for version, own in in_state
    )


def _egress_verdicts(sender: MatrixEnd, receiver: MatrixEnd) -> Hashable:
    return tuple(
        own.egress.toward(peer)
        for senders, receivers in zip(sender.roles, receiver.roles, strict=True)
        for version, own in senders
        for other_version, peer in receivers
        if version == other_version
    )
