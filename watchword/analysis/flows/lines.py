"""Parses the lines of a log into connection records, whatever kubectl, a runtime or a collector wrapped them in."""

import codecs
import io
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from datetime import UTC, datetime
from itertools import chain, repeat
from pathlib import Path
from typing import IO, Annotated

import msgspec
from msgspec import Meta, Struct

from watchword.analysis.flows.record import EndRecord, LogRecord
from watchword.errors import WatchwordError
from watchword.sources.text import STANDARD_INPUT, display_name

MAX_LINE_LENGTH = 1 << 16  # a connection's line has about 600 characters
NOT_FLOWS = (
    "is not a flow log or a saved record; give what `watchword flows` prints with -o json or -o record, or an"
    " agent's log"
)

OPENED, ENDED = "connection", "connection ended"
_RECORD_TYPES = {OPENED: LogRecord, ENDED: EndRecord}  # by event

_MAX_REPORTS = 20  # damaged lines that are reported one by one, for each log
_MAX_REASON_LENGTH = 160
# What may come before a line's JSON: the pod and the time that `kubectl logs` adds with --prefix and --timestamps, and
# a container runtime's stream and flag. The flag P marks a partial line, which the next one continues.
_WRAPPING = re.compile(r"(?:\[\S+\] )?(?:\d{4}-\d\d-\d\dT\S+ )?(?:std(?:out|err) (?:F|(?P<part>P))(?: |$))?")

# How a saved copy of the lasting record begins, in YAML or JSON, and a log's line never does.
_MANIFEST_START = re.compile(r"""\s*(?:---|[{\[]\s*$|[{\[\s]*["']?(?:apiVersion|items|kind|metadata)["']?\s*:)""")
_MAX_RECORD_LENGTH = 1 << 28


class _Line(Struct):
    event: str | None = None
    time: object = None
    log: str | None = None  # Docker's files, and most collectors, put the line here


class _LeftOut(Struct):
    """The line by which an agent reports that its rate limit dropped `count` lines."""

    class Like(Struct):
        event: str

    node: str
    count: Annotated[int, Meta(gt=0, lt=1 << 53)]
    like: Like


class LogGaps:
    """Counts what the logs lack: lines that are damaged, by log, and lines that an agent's rate limit dropped, by node.

    `say` is called with each warning. A warning may quote a log, so it must be made printable before it is shown.
    `event` is that of the lines which are wanted. The others are passed over, and so are their gaps.
    """

    def __init__(self, say: Callable[[str], None]) -> None:
        self.say = say
        self.event = OPENED
        self.damaged: Counter[str] = Counter()
        self.left_out: Counter[str] = Counter()
        self.period: tuple[datetime, datetime] | None = None  # the times of the earliest line and the latest

    def note_time(self, time: datetime) -> None:
        first, last = self.period or (time, time)
        self.period = min(first, time), max(last, time)

    def note_damage(self, log: str, number: int, reason: str) -> None:
        self.damaged[log] += 1
        if self.damaged[log] <= _MAX_REPORTS:
            self.say(f"{log}:{number}: line skipped: {reason[:_MAX_REASON_LENGTH]}")

    def note_left_out(self, node: str, count: int) -> None:
        if node not in self.left_out:
            self.say(f"node {node} left connections out of its log; the chart's logRate sets how many it keeps")
        self.left_out[node] += count

    def sum_up(self) -> None:
        """Warn of the totals, once every log has been read."""
        for log, count in self.damaged.items():
            if count > _MAX_REPORTS:
                self.say(f"{log}: {count:,} lines skipped in all")
        if self.left_out:
            self.say(f"connections left out by the agents: {self.left_out.total():,}")


class LineReader:
    """Parses the lines of one log. They must come in order, since a runtime splits a long line into several."""

    def __init__(self, name: str, gaps: LogGaps) -> None:
        self._name = name
        self._gaps = gaps
        self._number = 0
        self._parts = ""
        self.understood = 0  # how many lines were well formed, whatever their event

    def read(self, line: str) -> LogRecord | None:
        """The line's record. None for another event, for a part of a line, and for a damaged line."""
        self._number += 1
        line = line.lstrip("\ufeff")
        wrapping = _WRAPPING.match(line)
        assert wrapping  # every part of the pattern is optional
        text, self._parts = self._parts + line[wrapping.end() :], ""
        if wrapping["part"]:
            self._parts = text[: MAX_LINE_LENGTH + 1]
        elif max(len(line), len(text)) > MAX_LINE_LENGTH:
            self._gaps.note_damage(self._name, self._number, f"it is longer than {MAX_LINE_LENGTH:,} characters")
        elif text.strip():
            try:
                record = self._decode(text)
            except msgspec.ValidationError as error:
                self._gaps.note_damage(self._name, self._number, str(error))
            except (msgspec.DecodeError, RecursionError):
                self._gaps.note_damage(self._name, self._number, "it is not a whole line of JSON")
            else:
                self.understood += 1
                return record
        return None

    def finish(self) -> None:
        if self._parts:
            self._gaps.note_damage(self._name, self._number, "the log ends in the middle of it")

    def _decode(self, text: str) -> LogRecord | None:
        line = msgspec.json.decode(text, type=_Line)
        if line.event is None and line.log is not None:
            text = line.log
            line = msgspec.json.decode(text, type=_Line)
        if line.event is None:
            raise msgspec.ValidationError("it names no event")
        with suppress(TypeError, ValueError, OverflowError):
            self._gaps.note_time(datetime.fromisoformat(line.time).astimezone(UTC))  # type: ignore[arg-type]
        if line.event == "lines left out":
            left_out = msgspec.json.decode(text, type=_LeftOut)
            if left_out.like.event == self._gaps.event:
                self._gaps.note_left_out(left_out.node, left_out.count)
        return msgspec.json.decode(text, type=_RECORD_TYPES[line.event]) if line.event == self._gaps.event else None


def read_files(
    paths: Iterable[str], gaps: LogGaps, take_manifests: Callable[[str, str], None] | None = None
) -> Iterator[LogRecord]:
    """Yield each record as it is read, so that this can follow a pipe, and read a log of any size.

    If a file holds manifests instead, `take_manifests` is called with its name and its text.
    """
    for path in dict.fromkeys(paths):
        yield from _read_file(path, gaps, take_manifests)


def is_saved_record(path: str) -> bool:
    """Whether `read_files` will find manifests in it. It is False for a pipe, which can be read only once."""
    with suppress(OSError):
        if path != STANDARD_INPUT and Path(path).is_file():
            with Path(path).open("rb") as file:
                return _starts_manifests(_first_line(_as_text(file))[1])
    return False


def _starts_manifests(line: str) -> bool:
    return bool(_MANIFEST_START.match(line)) and '"event"' not in line


def _read_file(path: str, gaps: LogGaps, take_manifests: Callable[[str, str], None] | None) -> Iterator[LogRecord]:
    name = display_name(path)
    reader = LineReader(name, gaps)
    try:
        with nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else Path(path).open("rb") as file:
            text = _as_text(file)
            blank, first = _first_line(text)
            if take_manifests and _starts_manifests(first):
                rest = text.read(_MAX_RECORD_LENGTH + 1)
                if len(rest) > _MAX_RECORD_LENGTH:
                    raise WatchwordError(
                        f"{name} is larger than {_MAX_RECORD_LENGTH >> 20} MiB; save each namespace apart"
                    )
                take_manifests(name, "\n" * blank + first + rest)
                return
            yield from filter(None, map(reader.read, chain(repeat("", blank), _lines_of(text, first))))
    except OSError as error:
        raise WatchwordError(f"{name} cannot be read: {error.strerror}") from None
    reader.finish()
    if gaps.damaged[name] and not reader.understood:
        raise WatchwordError(f"{name} {NOT_FLOWS}")


def _as_text(file: IO[bytes]) -> IO[str]:
    buffered = file if isinstance(file, io.BufferedReader) else io.BufferedReader(file)  # type: ignore[type-var]
    is_utf16 = buffered.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return io.TextIOWrapper(buffered, "utf-16" if is_utf16 else "utf-8-sig", errors="replace")


def _first_line(text: IO[str]) -> tuple[int, str]:
    """The number of blank lines and comments at the start, and the line after them."""
    blank = 0
    while (line := text.readline(MAX_LINE_LENGTH + 1)).lstrip()[:1] in ("", "#") and line.endswith("\n"):
        blank += 1
    return blank, line


def _lines_of(text: IO[str], line: str) -> Iterator[str]:
    """That line and the rest. One that is too long is cut to just over the limit, so that LineReader rejects it."""
    while line:
        rest = line
        while rest and not rest.endswith("\n"):
            rest = text.readline(MAX_LINE_LENGTH)
        yield line.removesuffix("\n")
        line = text.readline(MAX_LINE_LENGTH + 1)
