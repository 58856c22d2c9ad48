"""How `watchword matrix` and `watchword diff` show a tenant the pairs whose verdict is not certain."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from watchword.analysis.matrix.ports import PortSet
from watchword.analysis.tenants.matrix import UncertainPair, Verdicts
from watchword.analysis.tenants.verdicts import TenantVerdict

MATRIX_HEADER = ("FROM", "TO", "PORTS", "EGRESS", "INGRESS")
_Group = tuple[list[str], list[str], PortSet, tuple[Verdicts, ...]]


def matrix_rows(pairs: Iterable[UncertainPair]) -> Iterator[list[object]]:
    for sources, destinations, ports, [verdicts] in _grouped(pairs):
        yield from _rows(sources, destinations, str(ports), *verdicts)


def diff_rows(pairs: Iterable[UncertainPair]) -> Iterator[list[object]]:
    """Rows for the table of `diff`. In place of a step, each has the tenant's own verdict before and after."""
    for sources, destinations, ports, (before, after) in _grouped(pairs):
        direction, old, new = _difference(before, after)
        rows = _rows(sources, destinations, str(ports), direction, f"was {old}, now {new}", None, None)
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


def _difference(before: Verdicts, after: Verdicts) -> tuple[str, TenantVerdict, TenantVerdict]:
    """The direction that changes. If both do, as for a new workload, it is the one that is better known."""
    changed = (side for side in (0, 1) if before[side] != after[side])
    side = min(changed, key=lambda side: TenantVerdict.UNKNOWN in (before[side], after[side]))
    return ("egress", "ingress")[side], before[side], after[side]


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
