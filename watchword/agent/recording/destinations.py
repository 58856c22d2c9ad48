"""Where a node's report is kept, and how one round reads and writes it."""

from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec

from watchword.errors import WatchwordError
from watchword.observability.flow_record import FlowBatch, FlowReport

BATCHES_FILE_NAME = "flows-reported.jsonl"

_MAX_FILE_BYTES = 4 << 20


class StoredReport(NamedTuple):
    """A report as its destination has it."""

    report: FlowReport | None  # None if there is none yet
    recorded: int = 0


class ReportForbiddenError(WatchwordError):
    """The cluster lacks the report's kind, or this agent lacks the permission."""


class ReportRejectedError(WatchwordError):
    """The destination would refuse this content however often it was sent."""


class ReportChangedError(WatchwordError):
    """The report has changed since it was read, as when the leader has just recorded a batch."""


class Destination(Protocol):
    """Both methods raise WatchwordError or OSError if they fail. A `write` follows a `read`."""

    async def read(self) -> StoredReport: ...

    async def write(self, report: FlowReport) -> None: ...


class FileDestination:
    """For an agent with no cluster. Each batch becomes a line of a file, and counts as recorded at once.

    A file that has grown large is renamed to end in `.1`, in place of the last such one.
    """

    def __init__(self, directory: Path) -> None:
        self._path = directory / BATCHES_FILE_NAME
        self._recorded: int | None = None

    async def read(self) -> StoredReport:
        if self._recorded is None:
            self._recorded = max((batch.sequence for batch in read_batches(self._path)), default=0)
        return StoredReport(FlowReport(), self._recorded)

    async def write(self, report: FlowReport) -> None:
        if self._path.exists() and self._path.stat().st_size > _MAX_FILE_BYTES:
            self._path.replace(f"{self._path}.1")
        self._path.touch(0o600)
        with self._path.open("ab") as file:
            file.write(msgspec.json.Encoder().encode_lines(report.batches))
        self._recorded = report.batches[-1].sequence


def read_batches(path: Path) -> list[FlowBatch]:
    """The batches in a `FileDestination`'s file. A line that is not whole is skipped."""
    batches = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            batches.append(msgspec.json.decode(line, type=FlowBatch))
        except msgspec.DecodeError:
            continue
    return batches
