"""Sets of connections, for one subject and one direction.

The ports of all protocols lie on one line of slots: TCP's, UDP's, SCTP's, and then one slot for every protocol that has
no ports. A set of peers is a bit mask, whose bits `peer_classes` assigns. A ConnectionSet gives a mask for each slot.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Self

from policy import spans
from policy.ports import MAX_PORT, PortRange, Protocol
from policy.spans import Span, Spans

_OFFSETS = {protocol: index * MAX_PORT - 1 for index, protocol in enumerate(Protocol)}
_PORTLESS_SLOT = len(Protocol) * MAX_PORT


def slots_of(ranges: Iterable[PortRange]) -> Spans:
    return spans.merge((_OFFSETS[r.protocol] + max(r.first, 1), _OFFSETS[r.protocol] + r.last) for r in ranges)


def ranges_of(slots: Spans) -> list[PortRange]:
    """The port ranges in these slots. The protocols that have no ports are left out."""
    return [
        PortRange(protocol, first - offset, last - offset)
        for protocol, offset in _OFFSETS.items()
        for first, last in common(slots, slots_of([PortRange(protocol)]))
    ]


def common(one: Spans, other: Spans) -> Spans:
    return spans.subtract(one, spans.subtract(one, other))


ALL_SLOTS: Spans = ((0, _PORTLESS_SLOT),)
PORTLESS: Spans = ((_PORTLESS_SLOT, _PORTLESS_SLOT),)
TCP = slots_of([PortRange(Protocol.TCP)])


class ConnectionSet:
    """An immutable set of connections. It is false when it is empty."""

    __slots__ = ("_steps",)

    def __init__(self, steps: Iterable[tuple[int, int]] = ((_PORTLESS_SLOT, 0),)) -> None:
        """Each step is a last slot and the mask up to it, in ascending order."""
        self._steps: list[tuple[int, int]] = []
        for last, mask in steps:
            if self._steps and self._steps[-1][1] == mask:
                self._steps.pop()
            self._steps.append((last, mask))

    @classmethod
    def of(cls, slots: Spans, mask: int) -> Self:
        steps = [step for first, last in slots for step in ((first - 1, 0), (last, mask)) if step[0] >= 0]
        return cls(steps if steps and steps[-1][0] == _PORTLESS_SLOT else [*steps, (_PORTLESS_SLOT, 0)])

    def steps(self) -> Iterator[tuple[Span, int]]:
        """Each run of slots that has one mask, empty masks included."""
        first = 0
        for last, mask in self._steps:
            yield (first, last), mask
            first = last + 1

    def __and__(self, other: "ConnectionSet") -> "ConnectionSet":
        return self._combined(other, operator.and_)

    def __or__(self, other: "ConnectionSet") -> "ConnectionSet":
        return self._combined(other, operator.or_)

    def __sub__(self, other: "ConnectionSet") -> "ConnectionSet":
        return self._combined(other, lambda own, others: own & ~others)

    def __bool__(self) -> bool:
        return any(mask for _, mask in self._steps)

    def _combined(self, other: "ConnectionSet", combine: Callable[[int, int], int]) -> "ConnectionSet":
        steps, own, others = [], 0, 0
        while own < len(self._steps):
            (own_last, own_mask), (other_last, other_mask) = self._steps[own], other._steps[others]
            steps.append((min(own_last, other_last), combine(own_mask, other_mask)))
            own += own_last <= other_last
            others += other_last <= own_last
        return ConnectionSet(steps)


NOTHING = ConnectionSet()


def union(regions: Iterable[ConnectionSet]) -> ConnectionSet:
    total = NOTHING
    for region in regions:
        total |= region
    return total


class Bounds(NamedTuple):
    """A set of connections that is not known exactly. It holds all of `sure`, and nothing outside `possible`."""

    sure: ConnectionSet
    possible: ConnectionSet

    def choose(self, inside: "Bounds", outside: "Bounds") -> "Bounds":
        """The set that is like `inside` within this one, and like `outside` elsewhere."""
        sure = (self.sure & inside.sure) | (outside.sure - self.possible) | (inside.sure & outside.sure)
        return Bounds(sure, (self.possible & inside.possible) | (outside.possible - self.sure))

    def intersection(self, other: "Bounds") -> "Bounds":
        return Bounds(self.sure & other.sure, self.possible & other.possible)
