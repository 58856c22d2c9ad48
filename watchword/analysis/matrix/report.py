"""Turns blocks into the rows of a table, and into JSON."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from policy.addresses import AddressSet
from watchword.analysis.matrix.ends import EndKind, MatrixEnd
from watchword.analysis.matrix.grid import Block, PortResult, Value
from watchword.analysis.matrix.ports import PortSet
from watchword.analysis.ranges import describe

_WIDTH = 44  # of a column of names, unless one name is longer
_FEW = 3  # up to this many names are always listed, and never shortened to a whole with exceptions


class MatrixReport:
    """Orders blocks, and names their ends briefly, as in `shop/*` or `nodes (except node-a)`."""

    def __init__(self, ends: Sequence[MatrixEnd]) -> None:
        self._index = {end: index for index, end in enumerate(ends)}
        self._of_kind = {kind: {end for end in ends if end.kind is kind} for kind in EndKind}
        self._in_namespace = _by_namespace(ends)
        self._in_domain = defaultdict[str, set[MatrixEnd]](set)
        for end in ends:
            if end.identity:
                self._in_domain[end.identity.trust_domain].add(end)

    def rows(
        self, blocks: Iterable[Block[Value]], cells: Callable[[Value], Sequence[object]]
    ) -> Iterator[list[object]]:
        """Each block's sources, destinations and `cells`. A long list of names continues on further rows."""
        for block in self._in_order(blocks):
            columns: list[Sequence[object]] = [
                _wrapped(self._names(ends)) for ends in (block.sources, block.destinations)
            ]
            columns += ([cell] for cell in cells(block.value))
            yield from (list(row) for row in itertools.zip_longest(*columns, fillvalue=""))

    def entries(
        self,
        blocks: Iterable[Block[PortResult[Any]]],
        more: Callable[[Block[PortResult[Any]]], dict[str, object]] = lambda _: {},
    ) -> list[dict[str, object]]:
        """The blocks as JSON output shows them, with every end listed by name. `more` gives further fields."""
        return [
            {
                "from": [end.name for end in self._sorted(sources)],
                "to": [end.name for end in self._sorted(destinations)],
                "ports": [
                    {"protocol": span.protocol, "first": span.first, "last": span.last} for span in ports.ranges()
                ],
                "family": version and f"IPv{version}",
                **about.fields(),
                **more(Block(sources, destinations, PortResult(about, ports, version))),
            }
            for sources, destinations, (about, ports, version) in self._in_order(blocks)
        ]

    def _sorted(self, ends: Iterable[MatrixEnd]) -> list[MatrixEnd]:
        return sorted(ends, key=self._index.__getitem__)

    def _in_order(self, blocks: Iterable[Block[Value]]) -> list[Block[Value]]:
        index = self._index.__getitem__
        return sorted(blocks, key=lambda block: (min(map(index, block.destinations)), min(map(index, block.sources))))

    def _names(self, ends: frozenset[MatrixEnd]) -> list[str]:
        workloads, nodes, outside, foreign, domain_names = (ends & self._of_kind[kind] for kind in EndKind)
        names = self._workloads(workloads)
        names += _shortest_names(
            "nodes", nodes, self._of_kind[EndKind.NODE], lambda some: [end.name for end in self._sorted(some)]
        )
        if outside and outside == self._of_kind[EndKind.OUTSIDE]:
            names.append("outside")
        elif outside:
            names += describe(AddressSet.union(end.addresses for end in outside)).split(", ")
        return names + self._foreign(foreign) + [end.name for end in self._sorted(domain_names)]

    def _foreign(self, ends: frozenset[MatrixEnd]) -> list[str]:
        names = []
        for domain, every in self._in_domain.items():
            own = self._sorted(ends & every)
            names += [f"spiffe://{domain}/*"] if len(own) == len(every) else [end.name for end in own]
        return names

    def _workloads(self, ends: frozenset[MatrixEnd]) -> list[str]:
        def listed(some: Iterable[MatrixEnd]) -> list[str]:
            return [end.name for end in self._sorted(some)]

        def by_namespace(some: Iterable[MatrixEnd]) -> list[str]:
            groups = _by_namespace(self._sorted(some)).items()
            return [
                name
                for namespace, own in groups
                for name in _shortest_names(f"{namespace}/*", own, self._in_namespace[namespace], listed, least=2)
            ]

        if len(self._in_namespace) == 1:
            return by_namespace(ends)
        return _shortest_names("*/*", ends, self._of_kind[EndKind.WORKLOAD], by_namespace)


def spell_ports(ports: PortSet, version: int | None) -> str:
    return f"{ports} (IPv{version})" if version else str(ports)


def _shortest_names(
    whole: str,
    some: Iterable[MatrixEnd],
    every: set[MatrixEnd],
    names: Callable[[set[MatrixEnd]], list[str]],
    least: int = 1,
) -> list[str]:
    """Name `some` of the ends in `every`: one by one, or as `whole`, with its exceptions if that is shorter.

    The name `whole` is used by itself only if it stands for at least `least` ends.
    """
    some = set(some)
    if some == every and len(every) >= least:
        return [whole]
    listed = names(some)
    if len(listed) <= _FEW or len(some) * 2 < len(every):
        return listed
    missing = names(every - some)
    excepting = f"{whole} (except {', '.join(missing)})"
    if excepting.count("(") > 1 or len(excepting) >= len(", ".join(listed)):
        return listed
    return excepting.split(", ")


def _by_namespace(ends: Iterable[MatrixEnd]) -> dict[str, set[MatrixEnd]]:
    found = defaultdict[str, set[MatrixEnd]](set)
    for end in ends:
        if end.namespace:
            found[end.namespace].add(end)
    return found


def _wrapped(names: Sequence[str]) -> list[str]:
    lines = [names[0]]
    for name in names[1:]:
        if len(lines[-1]) + len(name) < _WIDTH:
            lines[-1] += f", {name}"
        else:
            lines[-1] += ","
            lines.append(name)
    return lines
