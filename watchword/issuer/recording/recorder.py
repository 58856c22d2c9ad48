"""Turns the nodes' reports into the lasting record. The issuer's leader does this in rounds.

A round takes the batches that have not been acknowledged, and then:

1. checks each flow, and sorts the flows by the record that they go in;
2. writes each of those records once, with the namespaces taking turns;
3. adds whatever found no room, or was refused, to its namespace's coverage;
4. acknowledges each report whose flows are now all in a record or counted as left out.

Nothing is lost if the leader stops part way, since an agent keeps a batch until it is acknowledged. Nothing is counted
twice either. Each record and each coverage lists the last batch of each report that it counts, and that list is written
together with the counts. So the next leader skips a batch in just those objects that have it.

Writes are paced, so a round lasts as long as it needs to. The longer it lasts, the more reports the next round merges
into each write.
"""

from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from itertools import chain, zip_longest
from typing import Any, NoReturn

import structlog
import trio

from policy.objects import Ref
from watchword.issuer.recording.coverage import CoveragePublisher, read_coverage
from watchword.issuer.recording.events import DenialEvents
from watchword.issuer.recording.placements import Placements
from watchword.issuer.recording.privacy import RecordId, split
from watchword.issuer.recording.records import RecordStore
from watchword.issuer.recording.reports import WATCHED_REPORTS, Addition, Inbox, Loss, NodeReport, read_report
from watchword.issuer.recording.settings import RecordSettings
from watchword.issuer.recording.writer import Writer, WriteResult
from watchword.kube import names
from watchword.kube.api import Api, ApiError, Json
from watchword.kube.resources import FLOW_REPORTS, NAMESPACE_REPORTS, NAMESPACES
from watchword.kube.watch import Watch
from watchword.observability.flow_record import RecordedFlow
from watchword.observability.repeats import RepeatFilter

_MAX_FLOWS_PER_ROUND = 50_000  # this bounds the leader's memory. The reports that do not fit go first in the next round
_REPORTS_PER_PAGE = 50
# The records are listed again this often, to notice those that someone else has deleted.
_RELOAD_SECONDS = 3600
# A record is rewritten only to expire a flow once that is this much overdue, so that one write expires many.
_EXPIRY_SLACK = timedelta(hours=1)
_MAX_EXPIRIES_PER_ROUND = 250

log = structlog.get_logger()


class _Round:
    """The work that one round has found."""

    def __init__(self) -> None:
        self.now = datetime.now(UTC).replace(microsecond=0)
        self.reports: list[NodeReport] = []
        self.additions: defaultdict[RecordId, list[Addition]] = defaultdict(list)
        self.losses: list[Loss] = []
        self.held_back: set[str] = set()  # the IDs of the reports that the next round must read again


class Recorder:
    """Serves one term of one leader. All that the next leader needs is in the API server."""

    def __init__(
        self, api: Api, system_namespace: str, trust_domain: str, settings: RecordSettings, placements: Placements
    ) -> None:
        self._api = api
        self._system_namespace = system_namespace
        self._trust_domain = trust_domain
        self._settings = settings
        self._placements = placements
        self._namespaces: set[str] = set()  # but for those that are being deleted
        self._inbox = Inbox()
        self._writer = Writer()
        self._events = DenialEvents(api, placements, self._namespaces)
        self._records = RecordStore(api, self._writer, self._inbox, settings, self._note_merge)
        self._coverage = CoveragePublisher(api, self._writer, self._inbox, settings)
        self._reload_at = 0.0

    async def run(self) -> None:
        api, own_name = self._api, f"metadata.name={names.NAMESPACE_REPORT}"
        watches: list[Watch[Any]] = [
            Watch(api, NAMESPACES, _is_active, self._update_namespaces, news_only=True),
            Watch(api, NAMESPACE_REPORTS, read_coverage, self._coverage.update, selector=own_name),
        ]
        if self._settings.enabled:
            watches.append(Watch(api, WATCHED_REPORTS, read_report, self._inbox.update, page_size=_REPORTS_PER_PAGE))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._events.run)
            for watch in watches:
                nursery.start_soon(watch.run)
            for watch in watches:
                await watch.synced.wait()
            await self._run_rounds(watches)

    def _update_namespaces(self, changes: dict[Ref, bool | None]) -> None:
        for ref, is_active in changes.items():
            if is_active:
                self._namespaces.add(ref.name)
            else:
                self._namespaces.discard(ref.name)

    def _note_merge(self, record_id: RecordId, before: list[RecordedFlow], after: list[RecordedFlow]) -> None:
        if self._settings.events:
            self._events.note_merge(record_id, before, after)

    async def _run_rounds(self, watches: list[Watch[Any]]) -> NoReturn:
        repeats = RepeatFilter()
        while True:
            next_round = trio.current_time() + self._settings.interval.total_seconds()
            try:
                if not any(watch.stale for watch in watches):
                    await self._run_round()
                    repeats.reset()
            except ApiError as error:
                if repeats.is_new(error.status):
                    log.warning("flow record held up", reason=str(error))
            await trio.sleep_until(next_round)

    async def _run_round(self) -> None:
        if trio.current_time() >= self._reload_at:
            await self._records.load()
            self._reload_at = trio.current_time() + _RELOAD_SECONDS
        work = await self._read_reports()
        await self._write_records(work)
        await self._publish_coverage(work)
        for report in work.reports:
            if report.id not in work.held_back:
                await self._acknowledge(report)
        cutoff = work.now - self._settings.retention
        for record_id in self._records.with_flows_before(cutoff - _EXPIRY_SLACK)[:_MAX_EXPIRIES_PER_ROUND]:
            await self._records.expire(record_id, cutoff)
        self._writer.log_failures()

    async def _read_reports(self) -> _Round:
        work, flows = _Round(), 0
        for report in self._inbox.pending():
            # With an old view of the pods, honest flows would be refused. The agents keep them meanwhile.
            if flows >= _MAX_FLOWS_PER_ROUND or not self._placements.is_current():
                break
            await trio.lowlevel.checkpoint()  # the lease and the signing of certificates share this loop
            self._read_report(report, work)
            flows += report.flows
        return work

    def _read_report(self, report: NodeReport, work: _Round) -> None:
        work.reports.append(report)
        subjects, refusals = self._placements.subjects(report.node), []
        for entry in report.read(subjects, work.now, self._settings.retention, after=self._inbox.recorded(report)):
            if isinstance(entry, Loss):
                work.losses.append(entry)
                refusals += [entry.refusal] if entry.refusal else []
                continue
            for record_id, flow in split(entry.flow, self._system_namespace, self._trust_domain):
                if record_id.stored_in in self._namespaces:  # a namespace's records are deleted with it
                    work.additions[record_id].append(Addition(entry.batch, flow))
        if refusals:
            log.warning("reported flows refused", node=report.node, flows=len(refusals), reason=refusals[0])

    async def _write_records(self, work: _Round) -> None:
        for record_id in _by_turns(work.additions):
            await trio.lowlevel.checkpoint()
            additions = work.additions[record_id]
            outcome, unwritten = await self._records.add(record_id, additions, len(self._namespaces), work.now)
            if outcome is WriteResult.RETRY:
                work.held_back.update(addition.batch.report for addition in unwritten)
            else:
                # What only the administrators' record lacks is counted where only they read it.
                work.losses += [Loss(batch, record_id.stored_in, max(flow.count, 1)) for batch, flow in unwritten]

    async def _publish_coverage(self, work: _Round) -> None:
        losses: dict[str, list[Loss]] = {namespace: [] for namespace in (self._system_namespace, *self._namespaces)}
        for loss in work.losses:
            if loss.batch.report not in work.held_back:
                losses.get(loss.namespace, losses[self._system_namespace]).append(loss)
        # Watchword's own namespace comes last, and takes the losses that could not be published in another.
        for namespace, own in reversed(losses.items()):
            await trio.lowlevel.checkpoint()
            outcome = await self._coverage.publish(namespace, own, work.now)
            if outcome is WriteResult.RETRY:
                work.held_back.update(loss.batch.report for loss in own)
            elif outcome is WriteResult.GIVEN_UP and namespace != self._system_namespace:
                losses[self._system_namespace] += own

    async def _acknowledge(self, report: NodeReport) -> None:
        async def write() -> None:
            await self._writer.wait_for_turn(report.size)  # etcd stores the whole report again
            status = {"recorded": report.last_sequence, "workloads": self._placements.to_save(report.node)}
            await self._api.merge(f"{FLOW_REPORTS.path(name=report.node)}/status", {"status": status})
            self._inbox.acknowledge(report)

        await self._writer.attempt(Ref(FLOW_REPORTS.kind, "", report.node), write)


def _is_active(namespace: Json) -> bool:
    return "deletionTimestamp" not in namespace["metadata"]


def _by_turns(record_ids: Iterable[RecordId]) -> list[RecordId]:
    """One record of each namespace, then a second of each, and so on."""
    by_namespace: defaultdict[str, list[RecordId]] = defaultdict(list)
    for record_id in record_ids:
        by_namespace[record_id.namespace].append(record_id)
    return [record_id for record_id in chain(*zip_longest(*by_namespace.values())) if record_id]
