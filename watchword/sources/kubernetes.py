"""The API server as a stream of object events. While it is down there are none, so the last state stays enforced."""

from collections.abc import Sequence
from typing import NamedTuple

import structlog
import trio

from policy.events import Deleted, Event, Object
from policy.objects import Ref
from policy.readers.document import read_document
from policy.readers.fast_path import read_common_case
from policy.readers.field import spell
from watchword.errors import WatchwordError
from watchword.kube.api import Api, Json
from watchword.kube.resources import CLUSTER_VIEW, POD_POOLS, PODS, Resource
from watchword.kube.watch import Watch
from watchword.sources.source import Sink

log = structlog.get_logger()


class _BadObject(NamedTuple):
    """An object with errors. `object` is the form of it that fails closed, or None if it cannot be used at all."""

    object: Object | None
    errors: list[str]


class KubernetesSource:
    """A `Source` that watches every kind which can affect a decision."""

    complete = True

    def __init__(self, api: Api, *, with_pod_pools: bool = False, resources: Sequence[Resource] = CLUSTER_VIEW) -> None:
        """With `with_pod_pools`, it also watches the objects in which some CNIs say where pods live."""
        resources = (*resources, *(POD_POOLS if with_pod_pools else ()))
        self._watches = {resource: Watch(api, resource, _read, self._report, news_only=True) for resource in resources}
        # Events wait here until every kind has been listed, so that the agent never enforces part of a cluster.
        self._pending: list[Event] = []
        self._sink: Sink = self._pending.extend

    @property
    def stale(self) -> bool:
        return self._watches[PODS].stale

    @property
    def stale_kinds(self) -> Sequence[str]:
        return [resource.kind for resource, watch in self._watches.items() if watch.stale]

    @property
    def unreadable_kinds(self) -> Sequence[str]:
        return [resource.kind for resource, watch in self._watches.items() if watch.unreadable]

    async def run(self, sink: Sink) -> None:
        async with trio.open_nursery() as nursery:
            for watch in self._watches.values():
                nursery.start_soon(watch.run)
            for watch in self._watches.values():
                await watch.synced.wait()
            self._sink = sink
            sink(self._pending.copy())
            self._pending.clear()

    async def reload(self) -> None:
        raise WatchwordError("this agent follows an API server, and has no files to read")

    def _report(self, changes: dict[Ref, Object | _BadObject | None]) -> None:
        events: list[Event] = []
        for ref, found in changes.items():
            if not isinstance(found, _BadObject):
                events.append(found or Deleted(ref))
                continue
            effect = "its bad parts fail closed" if found.object else "its last good version, if any, stays"
            log.warning("bad object", kind=ref.kind, name=str(ref), errors=found.errors, effect=effect)
            if found.object:
                events.append(found.object)
        self._sink(events)


def _read(document: Json) -> Object | _BadObject:
    common = read_common_case(document)
    if common:
        return common
    found, problems = read_document(document)
    errors = [f"{spell(problem.path)}: {problem.message}" for problem in problems if not problem.warning]
    return found if found and not errors else _BadObject(found, errors)
