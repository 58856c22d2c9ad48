"""Marks the connections that `watchword diff` closes by whether they are really in use."""

from collections.abc import Iterable
from typing import NamedTuple

from watchword.analysis.flows.period import timestamp
from watchword.analysis.matrix.changes import Effect, VerdictChange
from watchword.analysis.matrix.grid import Block, PairResult, PortResult, Value
from watchword.analysis.matrix.ports import PortSet
from watchword.analysis.matrix.usage import RecordedUse, Use, UseState
from watchword.analysis.tenants.matrix import UncertainPair
from watchword.analysis.tenants.usage import uses_that_may_close

HIDDEN_SERVERS = "the use of connections to servers that you may not read is not known; see `watchword flows`"
HEADER = ("FROM", "TO", "PORT", "COUNT", "LAST SEEN")

_LABELS = {UseState.USED: "yes", UseState.NOT_SEEN: "not seen", UseState.UNKNOWN: "unknown"}


class UseMarks(NamedTuple):
    """What is known of the use of closed connections. With no `usage`, nothing is."""

    usage: RecordedUse | None

    def label(self, block: Block[Value], ports: PortSet) -> str:
        """The cell of the column IN USE."""
        return _LABELS[self._state(block, ports)]

    def fields(self, block: Block[PortResult[VerdictChange]]) -> dict[str, object]:
        """The field `use` of one change, as JSON output shows it."""
        change, ports, _ = block.value
        if change.effect is not Effect.CLOSES:
            return {"use": None}
        return {
            "use": {"state": self._state(block, ports), "flows": [use.fields() for use in self._uses(block, ports)]}
        }

    def rows(self, results: Iterable[Block[PairResult[VerdictChange]]]) -> list[tuple[str, ...]]:
        """A row under HEADER for each closed connection that is in use, the latest first."""
        uses = {
            use
            for block in results
            for change, ports, _ in block.value
            if change.effect is Effect.CLOSES
            for use in self._uses(block, ports)
        }
        return [row_of(use) for use in sorted(uses, key=Use.order)]

    def uncertain_uses(self, pairs: Iterable[UncertainPair]) -> list[Use]:
        return uses_that_may_close(self.usage, pairs) if self.usage else []

    def _state(self, block: Block[Value], ports: PortSet) -> UseState:
        return self.usage.state(block.sources, block.destinations, ports) if self.usage else UseState.UNKNOWN

    def _uses(self, block: Block[Value], ports: PortSet) -> list[Use]:
        return self.usage.between(block.sources, block.destinations, ports) if self.usage else []


def closes_any(results: Iterable[Block[PairResult[VerdictChange]]]) -> bool:
    return any(part.about.effect is Effect.CLOSES for block in results for part in block.value)


def row_of(use: Use) -> tuple[str, ...]:
    return use.source.name, use.destination.name, f"{use.port}/{use.protocol}", _count(use), timestamp(use.last_seen)


def _count(use: Use) -> str:
    return f"{'>=' if use.sampled else ''}{use.connections:,}" if use.connections else "open"
