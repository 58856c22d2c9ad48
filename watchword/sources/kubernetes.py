"""The API server as a stream of object events. While it is down there are none, so the last state stays enforced."""

import structlog
import trio

from policy.events import Deleted, Event
from policy.objects import Ref
from policy.readers.document import Reading, read_document
from policy.readers.field import spell
from watchword.errors import WatchwordError
from watchword.kube.api import Api
from watchword.kube.resources import CLUSTER_VIEW, PODS
from watchword.kube.watch import Watch
from watchword.sources.source import Sink

log = structlog.get_logger()


class KubernetesSource:
    complete = True

    def __init__(self, api: Api) -> None:
        self._watches = {resource: Watch(api, resource, read_document, self._report) for resource in CLUSTER_VIEW}
        self._early: list[Event] = []
        self._sink: Sink = self._early.extend

    @property
    def stale(self) -> bool:
        return not self._watches[PODS].current

    async def run(self, sink: Sink) -> None:
        async with trio.open_nursery() as nursery:
            for watch in self._watches.values():
                nursery.start_soon(watch.run)
            for watch in self._watches.values():
                await watch.synced.wait()
            self._sink = sink
            sink(self._early.copy())
            self._early.clear()

    async def reload(self) -> None:
        raise WatchwordError("this agent follows an API server, and has no files to read")

    def _report(self, changes: dict[Ref, Reading | None]) -> None:
        events: list[Event] = []
        for ref, reading in changes.items():
            if reading is None:
                events.append(Deleted(ref))
                continue
            if errors := [f"{spell(each.path)}: {each.message}" for each in reading.problems if not each.warning]:
                effect = "its bad parts fail closed" if reading.object else "its last good version, if any, stays"
                log.warning("bad object", kind=ref.kind, name=str(ref), errors=errors, effect=effect)
            if reading.object:
                events.append(reading.object)
        self._sink(events)
