"""Saying in each policy's status whether it is accepted, and whether what it names exists."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple, TypeVar

import structlog
import trio

from policy.objects import Ref
from policy.peers import LocalIdentities, ServiceEndpoints
from policy.readers.document import Reading, read_document
from policy.readers.field import spell
from policy.rules import Policy, ties
from watchword.kube import shapes
from watchword.kube.api import Api, ApiError, Json
from watchword.kube.resources import POLICIES_WITH_STATUS, SERVICE_ACCOUNTS, SERVICES, Resource
from watchword.kube.watch import Watch

Value = TypeVar("Value")

_RESOURCES = {resource.kind: resource for resource in POLICIES_WITH_STATUS}
_PAUSE = 0.2  # lets a burst of changes make one round
_RETRY_INTERVAL = 5.0
_LONGEST_MESSAGE = 4000

log = structlog.get_logger()


class _Condition(NamedTuple):
    type: str
    status: str
    reason: str
    message: str


class StatusWriter:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._policies: dict[Ref, tuple[Json, Reading]] = {}
        self._existing: dict[Ref, bool] = {}
        self._changed = trio.Event()

    async def run(self) -> None:
        watches = [
            *(
                self._watch(each, lambda found: (found, read_document(found)), self._policies)
                for each in POLICIES_WITH_STATUS
            ),
            *(
                self._watch(each._replace(shape=shapes.Bare), bool, self._existing)
                for each in (SERVICE_ACCOUNTS, SERVICES)
            ),
        ]
        async with trio.open_nursery() as nursery:
            for watch in watches:
                nursery.start_soon(watch.run)
            for watch in watches:
                await watch.synced.wait()
            while True:
                self._changed = trio.Event()
                await self._write_all()
                with trio.move_on_after(_RETRY_INTERVAL):
                    await self._changed.wait()
                await trio.sleep(_PAUSE)

    def _watch(self, resource: Resource, read: Callable[[Json], Value], into: dict[Ref, Value]) -> Watch[Any]:
        def take(changes: dict[Ref, Value | None]) -> None:
            for ref, value in changes.items():
                if value is None:
                    into.pop(ref, None)
                else:
                    into[ref] = value
            self._changed.set()

        return Watch(self._api, resource, read, take)

    async def _write_all(self) -> None:
        policies = self._policies.copy()
        losers = ties(reading.object for _, reading in policies.values() if isinstance(reading.object, Policy))
        for ref, (document, reading) in policies.items():
            try:
                await self._write(ref, document, list(self._conditions(ref, reading, losers.get(ref))))
            except ApiError as error:
                log.warning("status not written", kind=ref.kind, name=str(ref), reason=str(error))

    def _conditions(self, ref: Ref, reading: Reading, tied_with: Ref | None) -> Iterator[_Condition]:
        own = _RESOURCES[ref.kind].api_version.startswith("watchword.dev/")
        # Other implementations write to upstream's kinds too.
        accepted = "Accepted" if own else "watchword.dev/Accepted"
        notes = [f"{spell(problem.path)}: {problem.message}" for problem in reading.problems]
        notes += [f"its priority ties with {tied_with.kind} {tied_with}, which goes first by name"] if tied_with else []
        if not isinstance(reading.object, Policy):
            yield _Condition(
                accepted, "False", "Unreadable", _join("Its last good version, if any, stays in force", *notes)
            )
        elif not all(problem.warning for problem in reading.problems):
            yield _Condition(accepted, "False", "FailedClosed", _join("Its bad rules fail closed", *notes))
        else:
            yield _Condition(accepted, "True", "Warnings" if notes else "Valid", _join(*notes))
        if own and isinstance(reading.object, Policy):
            missing = sorted(_references(reading.object) - self._existing.keys())
            message = _join(*(f"there is no {each.kind} {each}" for each in missing))
            yield _Condition("ReferencesResolved", str(not missing), "NotFound" if missing else "Found", message)

    async def _write(self, ref: Ref, document: Json, wanted: list[_Condition]) -> None:
        written = {each["type"]: each for each in (document.get("status") or {}).get("conditions") or ()}
        conditions = []
        for condition in wanted:
            before = written.get(condition.type, {})
            since = (
                before["lastTransitionTime"]
                if before.get("status") == condition.status
                else f"{datetime.now(UTC):%FT%TZ}"
            )
            generation = document["metadata"]["generation"]
            conditions.append(condition._asdict() | {"observedGeneration": generation, "lastTransitionTime": since})
        if any(written.get(each["type"]) != each for each in conditions):
            patch = {key: document[key] for key in ("apiVersion", "kind")}
            patch |= {"metadata": {"name": ref.name}, "status": {"conditions": conditions}}
            path = f"{_RESOURCES[ref.kind].path(ref.namespace, ref.name)}/status"
            await self._api.call("PATCH", path, patch, fieldManager="watchword", force="true")


def _references(policy: Policy) -> set[Ref]:
    peers = (peer for rule in (*policy.ingress, *policy.egress) for peer in (*rule.peers, *rule.exceptions))
    named = set()
    for each in (*policy.subject.any_of, *peers):
        if isinstance(each, ServiceEndpoints):
            named.add(each.service)
        elif isinstance(each, LocalIdentities) and each.service_account:
            named.add(Ref("ServiceAccount", each.namespace, each.service_account))
    return named


def _join(*sentences: str) -> str:
    return ". ".join(sentences)[:_LONGEST_MESSAGE]
