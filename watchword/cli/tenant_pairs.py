"""How `watchword matrix` and `watchword diff` show a tenant the pairs whose verdict is not certain."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import click

from watchword.analysis.matrix.ports import PortSet
from watchword.analysis.tenants.matrix import UncertainPair
from watchword.analysis.tenants.pairs import Verdicts
from watchword.analysis.tenants.verdicts import TenantVerdict
from watchword.cli.output import print_table

DIFF_HEADER = ("CHANGE", "FROM", "TO", "PORTS", "EGRESS", "INGRESS")
_Group = tuple[list[str], list[str], PortSet, tuple[Verdicts, ...]]


def print_uncertain(pairs: Sequence[UncertainPair]) -> None:
    if pairs:
        click.echo("\nThese may be allowed too. Each has an end, or a rule, that you may not read:\n")
        groups = _grouped(pairs)
        rows = (row for sources, ends, ports, [now] in groups for row in _rows(sources, ends, str(ports), *now))
        print_table(DIFF_HEADER[1:], rows)


def diff_rows(pairs: Iterable[UncertainPair]) -> Iterator[list[object]]:
    for sources, destinations, ports, (before, after) in _grouped(pairs):
        sides = (old if old == new else f"{old} -> {new}" for old, new in zip(before, after, strict=True))
        rows = _rows(sources, destinations, str(ports), *sides)
        yield from ([_change(before, after) if row[2] else "", *row] for row in rows)


def matrix_entries(pairs: Iterable[UncertainPair]) -> list[dict[str, object]]:
    return [_entry(sources, ends, ports) | _named(verdicts) for sources, ends, ports, [verdicts] in _grouped(pairs)]


def diff_entries(pairs: Iterable[UncertainPair]) -> list[dict[str, object]]:
    return [
        _entry(sources, destinations, ports)
        | {"change": _change(before, after).replace(" ", "-"), "before": _named(before), "after": _named(after)}
        for sources, destinations, ports, (before, after) in _grouped(pairs)
    ]


def _entry(sources: list[str], destinations: list[str], ports: PortSet) -> dict[str, object]:
    spans = [{"protocol": span.protocol, "first": span.first, "last": span.last} for span in ports.ranges()]
    return {"from": sources, "to": destinations, "ports": spans}


def _named(verdicts: Verdicts) -> dict[str, object]:
    return {"egress": verdicts[0], "ingress": verdicts[1]}


def _change(before: Verdicts, after: Verdicts) -> str:
    def openness(verdicts: Verdicts) -> int:
        return -1 if TenantVerdict.DENY in verdicts else verdicts.count(TenantVerdict.ALLOW)

    return "may open" if openness(after) > openness(before) else "may close"


def _grouped(pairs: Iterable[UncertainPair]) -> list[_Group]:
    """Join the sources that have the same destination, and then the destinations that have the same sources."""
    sources = defaultdict(list)
    for pair in pairs:
        sources[pair.destination.name, pair.ports, pair.states].append(pair.source.name)
    destinations = defaultdict(list)
    for (destination, ports, states), names in sources.items():
        destinations[tuple(names), ports, states].append(destination)
    return [(list(names), ends, ports, states) for (names, ports, states), ends in destinations.items()]


def _rows(sources: list[str], destinations: list[str], *cells: object) -> Iterator[list[object]]:
    """One name of each list to a row. The other cells are only in the first."""
    for number in range(max(len(sources), len(destinations))):
        names = (listed[number] if number < len(listed) else "" for listed in (sources, destinations))
        yield [*names, *("" if number else cell for cell in cells)]
