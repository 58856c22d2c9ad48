"""Writing a Kubernetes Event for each denial, within a limit for each source namespace and one for the cluster.

An Event's name follows from its message, and its count is the record's. So writing it twice, or from two leaders,
gives one Event with the right count. Events are only a convenience: one that cannot be written is dropped.
"""

import hashlib
from collections import Counter
from collections.abc import Container
from typing import NamedTuple, NoReturn

import structlog
import trio

from watchword.issuer.recording.denials import Denial, denials
from watchword.issuer.recording.placements import Placements
from watchword.issuer.recording.privacy import RecordId
from watchword.kube.api import Api, ApiError, Json
from watchword.kube.resources import EVENTS
from watchword.observability.flow_record import RecordedFlow
from watchword.observability.repeats import RepeatFilter

REASON = "ConnectionDenied"
# A source namespace may cause a burst of writes, and then one in each interval. The cluster has only an interval.
SOURCE_BURST, SOURCE_INTERVAL, CLUSTER_INTERVAL = 20, 10.0, 0.5
MAX_WAITING = 30  # for each source namespace
_COMPONENT = "watchword"
_MAX_EVENT_COUNT = 2**31 - 1
_LOG_INTERVAL = 60.0

log = structlog.get_logger()


class _Waiting(NamedTuple):
    denial: Denial
    is_new: bool  # it had not happened before, so it goes ahead of those that only have a higher count


class DenialEvents:
    """Queues the denials of each source namespace, and serves the queues in turn. `namespaces` are those that exist."""

    def __init__(self, api: Api, placements: Placements, namespaces: Container[str]) -> None:
        self._api = api
        self._placements = placements
        self._namespaces = namespaces
        self._queues: dict[str, dict[tuple[str, str], _Waiting]] = {}  # by source, then by namespace and message
        self._rested_at: dict[str, float] = {}  # by source, when it will have its whole burst again
        self._dropped: Counter[str] = Counter()  # by source
        self._has_work = trio.Event()
        self._repeats = RepeatFilter()

    def note_merge(self, record_id: RecordId, before: list[RecordedFlow], after: list[RecordedFlow]) -> None:
        """Queue the denials that have happened again, or for the first time."""
        if record_id.for_administrators:
            return
        earlier = denials(before)
        for message, denial in denials(after).items():
            if denial != earlier.get(message):
                self._enqueue(denial, message not in earlier)

    async def run(self) -> NoReturn:
        log_at = 0.0
        while True:
            if not self._queues:
                self._has_work = trio.Event()
                await self._has_work.wait()
            await trio.sleep(CLUSTER_INTERVAL)
            if denial := self._take_next():
                await self._write(denial)
            if self._dropped and trio.current_time() >= log_at:
                log.warning("denial events left out", by_source=dict(self._dropped.most_common(5)))
                self._dropped, log_at = Counter(), trio.current_time() + _LOG_INTERVAL

    def _enqueue(self, denial: Denial, is_new: bool) -> None:
        source = self._source(denial)
        queue, key = self._queues.setdefault(source, {}), (denial.subject.namespace, denial.message)
        queue[key] = _Waiting(denial, is_new or (key in queue and queue[key].is_new))
        if len(queue) > MAX_WAITING:
            del queue[min(queue, key=lambda waiting: queue[waiting].is_new)]  # the oldest repeat, or else the oldest
            self._dropped[source] += 1
        self._has_work.set()

    def _source(self, denial: Denial) -> str:
        """Whose limit an Event counts against. A node can make up a client's namespace, so that must exist."""
        client = denial.client_namespace
        return client if client in self._namespaces else f"outside {denial.subject.namespace}"

    def _take_next(self) -> Denial | None:
        now = trio.current_time()
        self._rested_at = {source: time for source, time in self._rested_at.items() if time > now}
        for source, queue in self._queues.items():
            rested_at = self._rested_at.get(source, now) + SOURCE_INTERVAL
            if rested_at > now + SOURCE_BURST * SOURCE_INTERVAL:
                continue
            self._rested_at[source] = rested_at
            waiting = queue.pop(max(queue, key=lambda waiting: queue[waiting].is_new))
            del self._queues[source]
            if queue:
                self._queues[source] = queue  # behind the other sources
            return waiting.denial
        return None

    async def _write(self, denial: Denial) -> None:
        event = self._event(denial)
        path = EVENTS.path(denial.subject.namespace, event["metadata"]["name"])
        try:
            await self._api.call("PATCH", path, event, fieldManager=_COMPONENT, force="true")
            self._repeats.reset()
        except ApiError as error:
            if self._repeats.is_new(error.status):
                log.warning("denial event not written", reason=str(error))

    def _event(self, denial: Denial) -> Json:
        subject = denial.subject
        pod = {"apiVersion": "v1", "kind": "Pod", "namespace": subject.namespace, "name": denial.pod}
        if uid := self._placements.uid_of(subject, denial.pod):  # `kubectl describe pod` finds Events by this
            pod["uid"] = uid
        return {
            "apiVersion": EVENTS.api_version,
            "kind": EVENTS.kind,
            "metadata": {"name": f"watchword-denied.{hashlib.sha256(denial.message.encode()).hexdigest()[:20]}"},
            "involvedObject": pod,
            "type": "Warning",
            "reason": REASON,
            "message": denial.message,
            "count": min(denial.connections, _MAX_EVENT_COUNT),
            "firstTimestamp": f"{denial.first_seen:%FT%TZ}",
            "lastTimestamp": f"{denial.last_seen:%FT%TZ}",
            "source": {"component": _COMPONENT},
            "reportingComponent": _COMPONENT,
        }
