"""The part of the lasting record that a command has read, from a cluster or from a saved copy.

It is made of two kinds of object. A FlowRecord has one workload's flows. A NamespaceReport says for which period the
records of its namespace speak.

A workload can have two FlowRecords. The one in its own namespace withholds the servers of other namespaces. The one in
Watchword's namespace has those flows whole, and replaces the withheld ones for a reader who has both.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
from msgspec import Struct

from policy.readers.values import is_usable_name
from watchword.analysis.flows.lines import NOT_FLOWS
from watchword.analysis.flows.recorded import SummedLine, in_utc, line_of
from watchword.errors import WatchwordError
from watchword.kube import names
from watchword.observability.flow_record import Coverage, FlowRecord, RecordedFlow
from watchword.sources.documents import parse
from watchword.sources.text import UnreadableError

API_VERSION, FLOW_RECORD, NAMESPACE_REPORT = "watchword.dev/v1alpha1", "FlowRecord", "NamespaceReport"

_MAX_RETENTION_DAYS = 3650
_MAX_REPORTS = 20  # damaged parts that are reported one by one
_MAX_REASON_LENGTH = 160


class _Metadata(Struct):
    name: str
    namespace: str


class _Object(Struct):
    kind: str
    metadata: _Metadata
    spec: dict[str, Any] = {}


class _Read(Struct):
    """One FlowRecord, with the flows that passed their checks."""

    stored: _Object
    record: FlowRecord  # with no flows
    lines: list[SummedLine]


class LastingRecord:
    """Collects FlowRecords and NamespaceReports. `say` is called with a warning for each part that is skipped."""

    def __init__(self, system_namespace: str, say: Callable[[str], None]) -> None:
        self._system_namespace = system_namespace
        self._say = say
        self._records: dict[tuple[str, str], _Read] = {}  # by the object's namespace and name
        self.coverage: dict[str, Coverage] = {}  # by namespace
        self.damaged = 0  # how many objects and flows were skipped
        self._damaged_records: set[tuple[str, str]] = set()  # the namespaces and workloads that lack a flow for that
        self._lacks_objects = False  # a whole object was skipped, which may have been about any workload
        self.read_at: datetime | None = None  # None for a saved copy
        self.only: tuple[str, ...] = ()  # the namespaces that were read, if the others may not be

    def __bool__(self) -> bool:
        return bool(self._records or self.coverage)

    def add_text(self, name: str, text: str) -> None:
        """Add a saved copy, as `kubectl get -o yaml`, `kubectl get -o json` or `watchword flows -o record` print it."""
        documents = _documents(name, text.replace("\n\ufeff", "\n").removesuffix("\x1a"))
        items = list(_items(documents))
        ours = [
            item for item in items if isinstance(item, dict) and item.get("kind") in (FLOW_RECORD, NAMESPACE_REPORT)
        ]
        if not ours and (items or not documents):
            raise WatchwordError(f"{name} {NOT_FLOWS}")
        if not items:
            self._say(f"{name} is an empty list, with no record in it")
        if len(ours) < len(items):
            self._say(f"{name}: objects that are no part of the record were skipped: {len(items) - len(ours):,}")
        for item in ours:
            self.add(item, f"{name}: ")

    def add(self, item: dict[str, Any], prefix: str = "") -> None:
        """Add one object. `prefix` goes before each warning."""
        what = f"{prefix}a {item['kind']}"
        try:
            stored = msgspec.convert(item, _Object)
            what = f"{prefix}{stored.kind} {stored.metadata.namespace}/{stored.metadata.name}"
            if stored.kind == FLOW_RECORD:
                self._add_record(stored, what)
            elif stored.metadata.name == names.NAMESPACE_REPORT and stored.spec.get("coverage"):
                self._add_coverage(stored.metadata.namespace, msgspec.convert(stored.spec["coverage"], Coverage))
        except (ValueError, msgspec.ValidationError) as error:
            self._lacks_objects = True
            self._skip(what, error)

    def flows(self) -> list[SummedLine]:
        whole = {_workload(read.record) for read in self._records.values() if self._is_whole(read)}
        return [
            line
            for read in self._records.values()
            for line in read.lines
            if not (line.peer.withheld and _workload(read.record) in whole)
        ]

    def until(self) -> datetime | None:
        """When the record ends. A saved copy does not say, so it is taken to end with its latest flow."""
        times = (line.time for read in self._records.values() for line in read.lines)
        return self.read_at or max(times, default=None)

    def starts(self) -> dict[str, datetime]:
        """By namespace, the time from which it has every flow. Older ones were never recorded, or are forgotten."""
        until = self.until() or datetime.now(UTC)
        return {
            namespace: max(coverage.since, until - timedelta(days=coverage.retention_days))
            for namespace, coverage in self.coverage.items()
        }

    def left_out(self, since: datetime | None = None) -> Counter[tuple[str, str]]:
        """The connections that are in no flow, by namespace and workload. The workload is empty if it is not known.

        With `since`, a total is dropped if nothing has been added to it since then.
        """
        totals: list[tuple[tuple[str, str], Coverage | FlowRecord]] = [
            *(((namespace, ""), coverage) for namespace, coverage in self.coverage.items()),
            *((_workload(read.record), read.record) for read in self._records.values()),
        ]
        found = Counter[tuple[str, str]]()  # a workload's two records may have lost the same connections
        for owner, total in totals:
            if not (since and total.last_left_out and total.last_left_out < since):
                found[owner] = max(found[owner], total.left_out)
        return +found

    def incomplete(self) -> set[tuple[str, str]]:
        """The namespaces and workloads whose flows are not all here. An empty workload means any of its namespace."""
        everywhere = {(namespace, "") for namespace in self.coverage if self._lacks_objects}
        return everywhere | self._damaged_records | self.left_out().keys()

    def as_list(self, namespaces: Collection[str] = ()) -> dict[str, object]:
        """A Kubernetes List of the objects that are about these namespaces, or about any. `add_text` reads it back."""
        objects = [
            _Object(NAMESPACE_REPORT, _Metadata(names.NAMESPACE_REPORT, namespace), {"coverage": coverage})
            for namespace, coverage in sorted(self.coverage.items())
            if not namespaces or namespace in namespaces
        ]
        objects += (
            read.stored
            for _, read in sorted(self._records.items())
            if not namespaces or read.record.namespace in namespaces
        )
        items = [{"apiVersion": API_VERSION} | msgspec.to_builtins(each) for each in objects]
        return {"apiVersion": "v1", "kind": "List", "items": items}

    def _add_record(self, stored: _Object, what: str) -> None:
        flows = msgspec.convert(stored.spec.get("flows") or [], list[object])
        record = msgspec.convert(stored.spec | {"flows": []}, FlowRecord)
        record.last_left_out = record.last_left_out and in_utc(record.last_left_out)
        # Whoever could write a record in one namespace must not get rules suggested for another.
        if stored.metadata.namespace not in (record.namespace, self._system_namespace):
            raise ValueError(
                f"it is about namespace {record.namespace}; if Watchword is in this one, give --system-namespace"
            )
        read = _Read(stored, record, [])
        for index, flow in enumerate(flows):
            try:
                line = line_of(msgspec.convert(flow, RecordedFlow))
                if line.subject.pod != "/".join(_workload(record)):
                    raise ValueError("its subject is not the record's workload")
                read.lines.append(line)
            except (ValueError, msgspec.ValidationError) as error:
                self._damaged_records.add(_workload(record))
                self._skip(f"{what}, flows[{index}]", error)
        self._keep(read)

    def _keep(self, read: _Read) -> None:
        """If two saved copies have the same flow, the later has counted the earlier's connections too."""
        key = read.stored.metadata.namespace, read.stored.metadata.name
        if key in self._records:
            lines = sorted((*self._records[key].lines, *read.lines), key=lambda line: (line.time, line.count))
            read.lines = list({_identity_of(line): line for line in lines}.values())
        self._records[key] = read

    def _add_coverage(self, namespace: str, coverage: Coverage) -> None:
        if not (is_usable_name(namespace) and 0 < coverage.retention_days <= _MAX_RETENTION_DAYS):
            raise ValueError("its namespace or its retentionDays is not valid")
        coverage.since = in_utc(coverage.since)
        coverage.last_left_out = coverage.last_left_out and in_utc(coverage.last_left_out)
        self.coverage[namespace] = coverage

    def _is_whole(self, read: _Read) -> bool:
        """Whether it is the second record of a workload, in Watchword's namespace."""
        return read.stored.metadata.namespace != read.record.namespace

    def _skip(self, what: str, error: Exception) -> None:
        self.damaged += 1
        if self.damaged <= _MAX_REPORTS:
            self._say(f"{what[:_MAX_REASON_LENGTH]} skipped: {str(error)[:_MAX_REASON_LENGTH]}")


def _workload(record: FlowRecord) -> tuple[str, str]:
    return record.namespace, record.workload


def _identity_of(line: SummedLine) -> bytes:
    """What stays the same in a flow while its connections are counted."""
    return msgspec.json.encode(msgspec.structs.replace(line, time=line.first_seen, connections=0, sampled=False))


def _documents(name: str, text: str) -> list[object]:
    try:
        return [msgspec.json.decode(text)]  # this is far quicker than YAML, and so has no limit on the number of values
    except (msgspec.DecodeError, RecursionError):
        pass
    try:
        return [document.value for document in parse(text)]
    except UnreadableError as error:
        place = f"{name}:{error.line}" if error.line else name
        raise WatchwordError(f"{place} is not a flow log, and as a saved record it {error}") from None


def _items(documents: Iterable[object]) -> Iterator[object]:
    """The objects, taken out of their Lists."""
    for document in documents:
        items = document.get("items") if isinstance(document, dict) else document
        yield from items if isinstance(items, list) else [document]
