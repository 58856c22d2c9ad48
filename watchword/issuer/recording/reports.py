"""The nodes' FlowReports: which batches are still to be recorded, what may be believed of them, and acknowledging."""

import zlib
from collections.abc import Collection, Iterator
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from policy.objects import Ref
from watchword.issuer.recording.placements import subject_name
from watchword.issuer.recording.validation import MAX_REPORTED_COUNT, InvalidFlowError, checked
from watchword.kube import shapes
from watchword.kube.api import Json
from watchword.kube.decoding import decode
from watchword.kube.resources import FLOW_REPORTS
from watchword.observability.flow_record import RecordedFlow

_ID_LENGTH = 12  # the last group of a UID, which is 48 random bits


class _ReportShape(shapes.MetadataShape, total=False):
    spec: Raw
    status: Any


# Watching this leaves each report's flows undecoded until a round takes them.
WATCHED_REPORTS = FLOW_REPORTS._replace(shape=_ReportShape)


class _Batch(Struct, rename="camel"):
    """A FlowBatch whose flows are decoded one by one, so that a bad one does not spoil the rest."""

    sequence: int
    flows: list[Raw] = []
    left_out: dict[str, int] = {}


class _Spec(Struct):
    batches: list[_Batch] = []


class _ClaimedSubject(Struct):
    namespace: str = ""


class _ClaimedKey(Struct):
    subject: _ClaimedSubject


class _ClaimedFlow(Struct):
    """What is read of a refused flow, to count it. The CRD's schema ensures that much."""

    key: _ClaimedKey
    count: int


class BatchId(NamedTuple):
    """Names one batch. A report is named by its UID, which tells a tenant nothing, and is new if its node is."""

    report: str
    sequence: int


class Loss(NamedTuple):
    """Connections of one namespace that will be in no record."""

    batch: BatchId
    namespace: str
    connections: int
    refusal: str = ""  # why the report was not believed, if that is the cause


class Addition(NamedTuple):
    """A flow that is to be added to a record."""

    batch: BatchId
    flow: RecordedFlow


class NodeReport(NamedTuple):
    """One FlowReport, as it was last seen."""

    node: str
    id: str
    sequences: tuple[int, ...]
    recorded: int
    saved_subjects: list[str]  # the workloads that an earlier round knew the node to have. Only the issuer writes them
    flows: int
    size: int  # in bytes
    packed: bytes  # its spec, compressed

    @property
    def last_sequence(self) -> int:
        return max(self.sequences, default=0)

    def read(
        self, subjects: Collection[str], now: datetime, retention: timedelta, after: int
    ) -> Iterator[Addition | Loss]:
        """Check the batches that follow the sequence `after`. `subjects` are the workloads that the node has had."""
        allowed = {*subjects, *self.saved_subjects}
        for batch in decode(zlib.decompress(self.packed), _Spec).batches:
            if batch.sequence <= after:
                continue
            batch_id = BatchId(self.id, batch.sequence)
            for namespace, count in batch.left_out.items():
                if count > 0:
                    yield Loss(batch_id, namespace, min(count, MAX_REPORTED_COUNT))
            for raw in batch.flows:
                try:
                    yield Addition(batch_id, checked(_own_flow(raw, allowed), now, retention))
                except InvalidFlowError as error:
                    yield _refused(batch_id, raw, str(error))


def read_report(document: Json) -> NodeReport:
    metadata, status = document["metadata"], document.get("status") or {}
    spec = bytes(document.get("spec", b"{}"))
    try:
        batches = decode(spec, _Spec).batches
    except msgspec.DecodeError:  # the CRD's schema rules this out. Raising would make the watch list every report again
        batches = []
    return NodeReport(
        node=metadata["name"],
        id=metadata["uid"][-_ID_LENGTH:],
        sequences=tuple(batch.sequence for batch in batches),
        recorded=status.get("recorded", 0),
        saved_subjects=status.get("workloads", []),
        flows=sum(len(batch.flows) for batch in batches),
        size=len(spec),
        packed=zlib.compress(spec, 1),
    )


def _own_flow(raw: Raw, subjects: Collection[str]) -> RecordedFlow:
    try:
        flow = decode(raw, RecordedFlow)
    except msgspec.DecodeError:
        raise InvalidFlowError("a flow cannot be read") from None
    subject = flow.key.subject
    # With a slash in the namespace, `shop/deploy` and `web` would be written like `shop` and `deploy/web`.
    if subject_name(subject) not in subjects or "/" in subject.namespace:
        raise InvalidFlowError("a flow is that of a workload with no pod on the node")
    return flow


def _refused(batch: BatchId, raw: Raw, reason: str) -> Loss:
    try:
        claimed = decode(raw, _ClaimedFlow)
    except msgspec.DecodeError:
        return Loss(batch, "", 1, reason)
    return Loss(batch, claimed.key.subject.namespace, min(max(claimed.count, 1), MAX_REPORTED_COUNT), reason)


class Inbox:
    """The latest report of each node, and how far each has been acknowledged."""

    def __init__(self) -> None:
        self._reports: dict[str, NodeReport] = {}  # by node. The one that was acknowledged longest ago comes first
        self._nodes: dict[str, str] = {}  # by the ID of the report
        # This leader's last acknowledgement to each node. The watch shows it only a little later.
        self._acknowledged: dict[str, BatchId] = {}

    def update(self, changes: dict[Ref, NodeReport | None]) -> None:
        for ref, report in changes.items():
            if earlier := self._reports.get(ref.name):
                del self._nodes[earlier.id]
            if report:
                self._reports[ref.name], self._nodes[report.id] = report, ref.name
            else:
                self._reports.pop(ref.name, None)

    def pending(self) -> list[NodeReport]:
        """The reports that await an acknowledgement."""
        return [
            report
            for report in self._reports.values()
            if report.last_sequence > report.recorded
            and self._acknowledged.get(report.node) != (report.id, report.last_sequence)
        ]

    def recorded(self, report: NodeReport) -> int:
        """The sequence up to which the report's batches are in the records.

        If a report is deleted, its agent writes the batches again in a new one, which has no status.
        """
        last = self._acknowledged.get(report.node)
        return max(report.recorded, last.sequence if last and last.sequence in report.sequences else 0)

    def acknowledge(self, report: NodeReport) -> None:
        """Call once `status.recorded` has been set to the report's last sequence."""
        self._acknowledged[report.node] = BatchId(report.id, report.last_sequence)
        if latest := self._reports.pop(report.node, None):
            self._reports[report.node] = latest

    def advance(self, merged: dict[str, int], batches: Collection[BatchId]) -> dict[str, int]:
        """An object's `status.merged`, once it counts these batches too. Acknowledged ones need no entry any more."""
        latest = {BatchId(*entry) for entry in merged.items()}.union(batches)
        return dict(sorted(batch for batch in latest if self._may_be_read_again(batch)))

    def _may_be_read_again(self, batch: BatchId) -> bool:
        node = self._nodes.get(batch.report)
        return node is not None and batch.sequence > self._reports[node].recorded


def is_merged(batch: BatchId, merged: dict[str, int]) -> bool:
    """Whether an object with this `status.merged` counts the batch already."""
    return batch.sequence <= merged.get(batch.report, 0)
