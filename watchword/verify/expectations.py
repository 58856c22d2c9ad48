"""Reads the table of expected verdicts: a header, and then a row for each source, destination and port."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from policy.cluster import Cluster
from policy.decide import Decision
from policy.flow import Direction, Flow
from policy.readers.field import closest, one_of, quote
from watchword.analysis.ambient_paths import AmbientPath, enforced_answer
from watchword.analysis.ends.ports import parse_port, parse_protocol
from watchword.analysis.ends.resolver import Connection, EndResolver
from watchword.analysis.explain.explanation import explanations_of
from watchword.errors import WatchwordError
from watchword.sources.files import BadFilesError, FileFinding
from watchword.sources.text import UnreadableError, display_name, read_text
from watchword.verify.table import rows_of

_REQUIRED = ("from", "to", "protocol", "port", "verdict")
_VERDICTS = {"allow": True, "deny": False}
_MTLS = {"yes": True, "no": False, "": None}

Value = TypeVar("Value")


class Expectation(NamedTuple):
    """One flow, and the verdict that a row of the table expects for it.

    A row's ends may stand for several pods. If policy treats those differently, the row has an expectation for each
    distinct outcome.
    """

    line: int
    source: str
    destination: str
    flow: Flow
    allowed: bool
    mtls: bool | None  # None: not stated
    sent: Flow | None = None  # what a pod's egress policy sees, if a node translates that into `flow`
    ambient: AmbientPath | None = None  # set if Istio's ambient mesh bears on the flow

    def decision(self, cluster: Cluster) -> Decision:
        egress = enforced_answer(cluster, self.sent or self.flow, Direction.EGRESS, self.ambient)
        return Decision(egress, enforced_answer(cluster, self.flow, Direction.INGRESS, self.ambient))

    @property
    def can_be_probed(self) -> bool:
        return self.why_not_probed is None

    @property
    def why_not_probed(self) -> str | None:
        if self.flow.mtls and (self.flow.source.federated or self.flow.destination.federated):
            return "a lab cannot play a foreign identity"  # It has no key of that trust domain.
        if self.flow.destination.names:
            return "a probe dials an address, and looks up no DNS name"
        if self.ambient and not (self.flow.source.enrolled and self.flow.destination.enrolled):
            return "a lab runs no ztunnel for an ambient pod"
        return "a probe dials the backend, so it cannot show a pod's way through a node" if self.sent else None


def read_expectations(path: str, cluster: Cluster, ends: EndResolver) -> list[Expectation]:
    """Read a table, and resolve its rows to flows. Raises BadFilesError with all its errors, not just the first."""
    file = display_name(path)
    errors: list[FileFinding] = []
    expectations = []
    try:
        # Excel saves CSV in the system's code page. Every cell that counts is ASCII, so only notes can be garbled.
        for line, cells in _records(read_text(path, errors="replace")):
            expectations += _Row(file, line, cells, errors).expectations(cluster, ends)
        if not (expectations or errors):
            raise UnreadableError("has no rows, so there is nothing to verify")
    except UnreadableError as error:
        errors.append(FileFinding(file, error.line, None, str(error)))
    if errors:
        raise BadFilesError(errors)
    return expectations


class _Row(NamedTuple):
    file: str
    line: int
    cells: dict[str, str]
    errors: list[FileFinding]

    def expectations(self, cluster: Cluster, ends: EndResolver) -> list[Expectation]:
        errors_before = len(self.errors)
        extra = self.cells.get("")
        if extra:
            self.errors.append(FileFinding(self.file, self.line, None, f"{quote(extra)} is in no column; remove it"))
        protocol, port = self._read("protocol", parse_protocol), self._read("port", parse_port)
        allowed = self._read("verdict", lambda text: _choose(text, _VERDICTS))
        mtls = self._read("mtls", lambda text: _choose(text, _MTLS))
        self._read("from", ends.clients)
        self._read("to", ends.hosts)
        if len(self.errors) > errors_before or protocol is None or port is None or allowed is None:
            return []
        source, destination = self.cells["from"], self.cells["to"]
        connections = self._read("to", lambda _: ends.connections(source, destination, port, protocol)) or ()
        if len(connections) > 1:
            connections = [outcome.connections[0] for outcome in explanations_of(cluster, connections)]
        return [
            Expectation(
                self.line,
                source,
                destination,
                connection.flow,
                allowed,
                mtls,
                _translated_egress(connection),
                connection.ambient,
            )
            for connection in connections
        ]

    def _read(self, column: str, parse: Callable[[str], Value]) -> Value | None:
        try:
            return parse(self.cells.get(column, ""))
        except WatchwordError as error:
            self.errors.append(FileFinding(self.file, self.line, column, str(error)))
            return None


def _translated_egress(connection: Connection) -> Flow | None:
    return connection.sent if connection.sent.source.pod and connection.sent != connection.flow else None


def _choose(text: str, options: dict[str, Value]) -> Value:
    if text.lower() not in options:
        raise WatchwordError(f"is {quote(text)}; write {one_of([word for word in options if word])}")
    return options[text.lower()]


def _records(text: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line number, and its cells by column. Cells under no column are joined under the empty name."""
    header: list[str] = []
    for number, cells in rows_of(text, _REQUIRED):
        if header:
            unnamed = [cell for index, cell in enumerate(cells) if cell and not "".join(header[index : index + 1])]
            yield number, dict(zip(header, cells, strict=False)) | {"": " ".join(unnamed)}
        else:
            header = _check_header([cell.lower() for cell in cells], number)


def _check_header(header: list[str], line: int) -> list[str]:
    named = [name for name in header if name]
    # Unknown columns are allowed, for the user's notes. A misspelt "mtls" is not: it would silently skip that check.
    typo = "mtls" not in named and closest("mtls", named)
    if typo or not set(_REQUIRED) <= set(named) or len(set(named)) < len(named):
        raise UnreadableError(f"the header must name the columns {', '.join(_REQUIRED)}, and may name mtls", line)
    return header
