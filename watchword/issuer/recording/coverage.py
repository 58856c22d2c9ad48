"""Publishing, in each namespace's NamespaceReport, the period that its records cover and what they lack."""

from datetime import datetime, timedelta
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from policy.objects import Ref
from watchword.issuer.recording.merging import total
from watchword.issuer.recording.reports import Inbox, Loss, is_merged
from watchword.issuer.recording.settings import RecordSettings
from watchword.issuer.recording.writer import Writer, WriteResult
from watchword.kube import names
from watchword.kube.api import Api, Json
from watchword.kube.resources import NAMESPACE_REPORTS
from watchword.observability.flow_record import Coverage

_FIELD_MANAGER = "watchword-flow-record"  # the rest of a NamespaceReport has another
_REFUSED_RETRY_INTERVAL = timedelta(minutes=10)


class PublishedCoverage(NamedTuple):
    """The recorder's part of a NamespaceReport."""

    version: str | None  # None if there is no such object
    coverage: Coverage | None
    merged: dict[str, int]
    size: int  # of the whole object, in bytes


_ABSENT = PublishedCoverage(None, None, {}, 0)


def read_coverage(document: Json) -> PublishedCoverage:
    try:
        coverage = msgspec.convert((document.get("spec") or {}).get("coverage"), Coverage)
    except msgspec.ValidationError:
        coverage = None
    merged, size = (document.get("status") or {}).get("merged", {}), len(msgspec.json.encode(document))
    return PublishedCoverage(document["metadata"]["resourceVersion"], coverage, merged, size)


class CoveragePublisher:
    """Writes a namespace's coverage only if it has changed."""

    def __init__(self, api: Api, writer: Writer, inbox: Inbox, settings: RecordSettings) -> None:
        self._api = api
        self._writer = writer
        self._inbox = inbox
        self._settings = settings
        self._published: dict[str, PublishedCoverage] = {}  # by namespace
        self._refused_at: dict[str, datetime] = {}
        self._since: datetime | None = None  # when recording began in this cluster

    def update(self, changes: dict[Ref, PublishedCoverage | None]) -> None:
        for ref, published in changes.items():
            if published:
                self._published[ref.namespace] = published
            else:
                self._published.pop(ref.namespace, None)

    async def publish(self, namespace: str, losses: list[Loss], now: datetime) -> WriteResult:
        """Bring a namespace's coverage up to date, and add the losses that it does not count yet."""
        refused_at = self._refused_at.get(namespace)
        if not losses and refused_at and now < refused_at + _REFUSED_RETRY_INTERVAL:
            return WriteResult.GIVEN_UP
        self._refused_at.pop(namespace, None)
        ref = Ref(NAMESPACE_REPORTS.kind, namespace, names.NAMESPACE_REPORT)
        outcome = await self._writer.attempt(ref, partial(self._write, ref, losses, now), partial(self._refresh, ref))
        if outcome is WriteResult.GIVEN_UP:
            self._refused_at[namespace] = now
        return outcome

    async def _write(self, ref: Ref, losses: list[Loss], now: datetime) -> None:
        published = self._published.get(ref.namespace, _ABSENT)
        losses = [loss for loss in losses if not is_merged(loss.batch, published.merged)]
        # With recording off, coverage is withdrawn. So its period starts afresh later, and never spans the gap.
        coverage = self._updated(published.coverage, losses, now) if self._settings.enabled else None
        if coverage == published.coverage:
            return
        body: Json = {
            "apiVersion": NAMESPACE_REPORTS.api_version,
            "kind": NAMESPACE_REPORTS.kind,
            "metadata": {"name": ref.name} | ({"resourceVersion": published.version} if published.version else {}),
            "spec": {"coverage": msgspec.to_builtins(coverage)} if coverage else {},
            "status": {"merged": self._inbox.advance(published.merged, {loss.batch for loss in losses})},
        }
        await self._writer.wait_for_turn(published.size)
        path = NAMESPACE_REPORTS.path(ref.namespace, ref.name)
        written = await self._api.call("PATCH", path, body, fieldManager=_FIELD_MANAGER, force="true")
        self.update({ref: read_coverage(written)})

    async def _refresh(self, ref: Ref) -> None:
        found = await self._api.find(NAMESPACE_REPORTS.path(ref.namespace, ref.name))
        self.update({ref: read_coverage(found) if found else None})

    def _updated(self, coverage: Coverage | None, losses: list[Loss], now: datetime) -> Coverage:
        coverage = self._with_retention(coverage, now) if coverage else self._first_coverage(now)
        if coverage.last_left_out and coverage.last_left_out < now - self._settings.retention:
            coverage = replace(coverage, left_out=0, refused=0, last_left_out=None)
        if not losses:
            return coverage
        return replace(
            coverage,
            left_out=total([coverage.left_out, *(loss.connections for loss in losses)]),
            refused=total([coverage.refused, *(loss.connections for loss in losses if loss.refusal)]),
            last_left_out=now,
        )

    def _first_coverage(self, now: datetime) -> Coverage:
        """A new namespace has had no flow that was missed, so its period starts when the others' does."""
        if self._since is None:
            others = [published.coverage for published in self._published.values() if published.coverage]
            self._since = max((self._with_retention(other, now).since for other in others), default=now)
        return Coverage(since=self._since, retention_days=self._settings.retention_days)

    def _with_retention(self, coverage: Coverage, now: datetime) -> Coverage:
        """A longer retention does not bring back what has expired."""
        days, since = self._settings.retention_days, coverage.since
        if days > coverage.retention_days:
            since = max(since, now - timedelta(days=coverage.retention_days))
        return replace(coverage, since=since, retention_days=days)
