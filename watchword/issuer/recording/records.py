"""The cluster's FlowRecords: a compressed copy of each, and changing one."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from http import HTTPStatus
from typing import NamedTuple

import msgspec
import structlog
import trio
from msgspec import Raw, Struct, field
from msgspec.structs import replace

from policy.objects import Ref
from watchword.issuer.recording.merging import client_sizes, combine, expire, fold, total, trim, trim_clients, usage_of
from watchword.issuer.recording.privacy import RecordId
from watchword.issuer.recording.quota import Quota, Room
from watchword.issuer.recording.reports import Addition, Inbox, is_merged
from watchword.issuer.recording.settings import RecordSettings
from watchword.issuer.recording.writer import Writer, WriteResult
from watchword.kube import shapes
from watchword.kube.api import Api, ApiError
from watchword.kube.decoding import decode
from watchword.kube.resources import FLOW_RECORDS
from watchword.observability.flow_record import FlowRecord, RecordedFlow, is_denied

_PAGE_SIZE = 50  # a record can have half a MiB
_NEVER = datetime.max.replace(tzinfo=UTC)

log = structlog.get_logger()


class _Status(Struct, rename="camel"):
    """The columns of `kubectl get`, and the batches that the record counts."""

    flows: int = 0
    allowed: int = 0
    denied: int = 0
    left_out: int = 0
    last_seen: datetime | None = None
    merged: dict[str, int] = {}


class _Document(Struct):
    metadata: shapes.Metadata
    spec: FlowRecord
    status: _Status = field(default_factory=_Status)


class _Named(Struct):
    metadata: shapes.Metadata


class _ListMetadata(Struct):
    next_page: str = field(default="", name="continue")


class _Page(Struct):
    metadata: _ListMetadata
    items: list[Raw] = []


class _Copy(NamedTuple):
    """One record, as it was last read or written."""

    id: RecordId
    packed: bytes  # its _Document, compressed
    usage: Room
    client_sizes: dict[str, int]
    oldest: datetime  # the earliest time in it that can expire


class RecordStore:
    """Each write names the version that it replaces. So a copy that is out of date only costs a conflict and a read.

    `on_merge` is given a record's flows before and after each addition, including those that found no room.
    """

    def __init__(
        self,
        api: Api,
        writer: Writer,
        inbox: Inbox,
        settings: RecordSettings,
        on_merge: Callable[[RecordId, list[RecordedFlow], list[RecordedFlow]], None],
    ) -> None:
        self._api = api
        self._writer = writer
        self._inbox = inbox
        self._settings = settings
        self._on_merge = on_merge
        self._copies: dict[Ref, _Copy] = {}
        self._unreadable: set[Ref] = set()  # written by hand or by a later version. They are left as they are
        self._quota = Quota(settings.max_mebibytes)

    async def load(self) -> None:
        """Read every record, in place of what is known."""
        self._copies, self._unreadable, self._quota = {}, set(), Quota(self._settings.max_mebibytes)
        query = {"limit": str(_PAGE_SIZE)}
        while True:
            page = decode(await self._api.read(FLOW_RECORDS.path(), **query), _Page)
            for item in page.items:
                await trio.lowlevel.checkpoint()
                self._read(item)
            if not page.metadata.next_page:
                return
            query["continue"] = page.metadata.next_page

    async def add(
        self, record_id: RecordId, additions: list[Addition], namespaces: int, now: datetime
    ) -> tuple[WriteResult, list[Addition]]:
        """Add the flows that the record does not count yet. Also returns those, if they were not written.

        `namespaces` is the number of namespaces that share the cluster's room.
        """
        ref = record_id.ref
        unwritten = additions
        before: list[RecordedFlow] = []
        after: list[RecordedFlow] = []

        async def write() -> None:
            nonlocal unwritten, before, after
            document = self._unpack(record_id)
            unwritten = [addition for addition in additions if not is_merged(addition.batch, document.status.merged)]
            record = expire(document.spec, now - self._settings.retention)
            before, after = record.flows, fold(combine([*record.flows, *(addition.flow for addition in unwritten)]))
            copy = self._copies.get(ref)
            room = self._quota.room(record_id.namespace, copy.usage if copy else Room(), namespaces)
            client_room = partial(self._quota.client_room, copy.client_sizes if copy else {})
            record = trim(trim_clients(replace(record, flows=after), client_room, now), room, now)
            has_room = copy or (room.records and record.flows)
            if unwritten and has_room and ref not in self._unreadable:
                merged = self._inbox.advance(document.status.merged, {addition.batch for addition in unwritten})
                await self._write(ref, _Document(document.metadata, record, _status_of(record, merged)))
                unwritten = []

        outcome = await self._writer.attempt(ref, write, partial(self._refresh, ref))
        if outcome is not WriteResult.RETRY:
            self._on_merge(record_id, before, after)
        return outcome, unwritten

    def with_flows_before(self, cutoff: datetime) -> list[RecordId]:
        return [copy.id for copy in self._copies.values() if copy.oldest < cutoff]

    async def expire(self, record_id: RecordId, cutoff: datetime) -> None:
        """Remove what is older than the cutoff from a record, and delete the record if that leaves nothing."""
        ref = record_id.ref

        async def write() -> None:
            if ref not in self._copies:
                return
            document = self._unpack(record_id)
            record, merged = expire(document.spec, cutoff), self._inbox.advance(document.status.merged, ())
            if record.flows or record.left_out or merged:
                await self._write(ref, _Document(document.metadata, record, _status_of(record, merged)))
                return
            await self._writer.wait_for_turn(0)
            options = {"preconditions": {"resourceVersion": document.metadata["resourceVersion"]}}
            await self._api.call("DELETE", FLOW_RECORDS.path(ref.namespace, ref.name), options)
            self._forget(ref)

        outcome = await self._writer.attempt(ref, write, partial(self._refresh, ref))
        if outcome is WriteResult.GIVEN_UP and ref in self._copies:  # it is tried again after the next `load`
            self._copies[ref] = self._copies[ref]._replace(oldest=_NEVER)

    def _unpack(self, record_id: RecordId) -> _Document:
        ref = record_id.ref
        if copy := self._copies.get(ref):
            return decode(zlib.decompress(copy.packed), _Document)
        empty = FlowRecord(namespace=record_id.namespace, workload=record_id.workload)
        return _Document({"name": ref.name, "namespace": ref.namespace}, empty)

    async def _write(self, ref: Ref, document: _Document) -> None:
        data = msgspec.json.encode(document)
        body = {"apiVersion": FLOW_RECORDS.api_version, "kind": FLOW_RECORDS.kind, **msgspec.json.decode(data)}
        await self._writer.wait_for_turn(len(data))
        if ref in self._copies:
            written = await self._api.call("PUT", FLOW_RECORDS.path(ref.namespace, ref.name), body)
        else:
            written = await self._api.call("POST", FLOW_RECORDS.path(ref.namespace), body)
        document.metadata["resourceVersion"] = written["metadata"]["resourceVersion"]
        self._remember(ref, document)

    async def _refresh(self, ref: Ref) -> None:
        try:
            self._read(await self._api.read(FLOW_RECORDS.path(ref.namespace, ref.name)))
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            self._forget(ref)

    def _read(self, data: bytes | Raw) -> None:
        metadata = decode(data, _Named).metadata
        ref = Ref(FLOW_RECORDS.kind, metadata["namespace"], metadata["name"])
        with suppress(msgspec.DecodeError):
            document = decode(data, _Document)
            if _id_of(document).ref == ref:
                self._remember(ref, document)
                return
        self._forget(ref)
        self._unreadable.add(ref)
        log.warning("flow record cannot be read", record=str(ref), effect="it is neither updated nor expired")

    def _remember(self, ref: Ref, document: _Document) -> None:
        self._forget(ref)
        record = document.spec
        oldest = min([record.last_left_out or _NEVER, *(flow.last_seen for flow in record.flows)])
        packed = zlib.compress(msgspec.json.encode(document), 1)
        copy = _Copy(_id_of(document), packed, usage_of(record.flows), client_sizes(record.flows), oldest)
        self._copies[ref] = copy
        self._quota.charge(record.namespace, copy.usage)
        self._quota.charge_clients(copy.client_sizes)

    def _forget(self, ref: Ref) -> None:
        if copy := self._copies.pop(ref, None):
            self._quota.charge(copy.id.namespace, copy.usage, times=-1)
            self._quota.charge_clients(copy.client_sizes, times=-1)


def _id_of(document: _Document) -> RecordId:
    return RecordId(document.spec.namespace, document.spec.workload, document.metadata["namespace"])


def _status_of(record: FlowRecord, merged: dict[str, int]) -> _Status:
    return _Status(
        flows=len(record.flows),
        allowed=total(flow.count for flow in record.flows if not is_denied(flow.key)),
        denied=total(flow.count for flow in record.flows if is_denied(flow.key)),
        left_out=record.left_out,
        last_seen=max((flow.last_seen for flow in record.flows), default=None),
        merged=merged,
    )
