"""Sums up log records into the rows of the table that `watchword flows` prints."""

from collections import Counter, defaultdict
from datetime import datetime
from typing import NamedTuple, Self

from policy.flow import Direction
from watchword.analysis.flows.record import LogRecord
from watchword.analysis.flows.recorded import SummedLine

DENIED_BY_DESTINATION = "denied by the destination"


class Row(NamedTuple):
    """What the records that are counted together have in common. An audit finding replaces the verdict."""

    source: str
    destination: str
    port: str
    mtls: bool
    direction: Direction
    verdict: str
    reason: str
    failure: str | None  # why a connection that this side allows was not made

    @classmethod
    def of(cls, line: LogRecord) -> Self:
        verdict, reason = (line.audit.finding, line.audit.reason) if line.audit else (line.verdict, line.reason)
        failure = None if line.went_through or line.verdict == "deny" else line.limit or line.outcome
        if line.denied_by_destination and not line.audit:
            verdict, reason, failure = "deny", DENIED_BY_DESTINATION, None
        source, destination = line.source.principal, line.destination.principal
        return cls(source, destination, line.port, line.mtls, line.direction, verdict, reason, failure)

    @property
    def path(self) -> tuple[str, str, str]:
        return self.source, self.destination, self.port

    @property
    def failures_for_sender(self) -> tuple[str | None, ...]:
        """For a receiver's row, the failures that the sender would log for the same connections."""
        return ("refused", "silent") if self.verdict in ("deny", "would be allowed") else (self.failure,)


class Summary:
    """Counts the records of each row, and keeps the time of the latest."""

    def __init__(self, since: datetime | None = None) -> None:
        """`since` is the start of the period that was asked for."""
        self._since = since
        self.sampled: set[Row] = set()  # there were more connections than its count
        self.began_earlier: set[Row] = set()  # its count includes connections from before `since`
        self._counts: Counter[Row] = Counter()
        self._latest: dict[Row, datetime] = {}
        self._addresses = defaultdict[Row, set[str]](set)  # of the rows whose destination is a DNS name
        self._latest_address: dict[Row, str] = {}

    def add(self, line: LogRecord) -> None:
        row = Row.of(line)
        self._counts[row] += line.count
        if isinstance(line, SummedLine):
            if line.sampled:
                self.sampled.add(row)
            if self._since and line.first_seen < self._since:
                self.began_earlier.add(row)
        self._latest[row] = max(line.time, self._latest.get(row, line.time))
        if line.destination.domain_name and line.destination.address:  # the record keeps only the name
            self._addresses[row].add(line.destination.address)
            if line.time == self._latest[row] or row not in self._latest_address:
                self._latest_address[row] = line.destination.address

    def destination_of(self, row: Row) -> str:
        """A DNS name has one row for all its addresses. It is shown with the latest, and the number of the others."""
        if row not in self._latest_address:
            return row.destination
        others = len(self._addresses[row]) - 1
        return f"{row.destination} ({self._latest_address[row]}{f', +{others:,}' if others else ''})"

    def rows(self) -> list[tuple[Row, int, datetime]]:
        """Each row, with its count and its latest time.

        Both agents log a connection, so the sender's row is left out unless it says something that the receiver's does
        not.
        """
        received = [row for row in self._counts if row.direction is Direction.INGRESS]
        implied = {(row.path, failure) for row in received for failure in (None, *row.failures_for_sender)}

        def is_implied(row: Row) -> bool:
            if row.reason == DENIED_BY_DESTINATION:
                return (row.path, "silent") in implied
            return row.verdict == "allow" and (row.path, row.failure) in implied

        return [
            (row, self._counts[row], self._latest[row])
            for row in sorted(self._counts, key=lambda row: (row.path, self._latest[row]))
            if row.direction is Direction.INGRESS or not is_implied(row)
        ]
