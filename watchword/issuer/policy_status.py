"""Writes the conditions in the status of each policy and TrustDomain.

- Accepted says whether the object is valid. The issuer uses the same readers as the agents, so they agree.
- ReferencesResolved says whether the ServiceAccounts and Services that one of Watchword's own policies names exist.
- RootsValid says whether a TrustDomain has roots, and none has expired.

The conditions only inform users. The agents never read them.
"""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any, TypeVar

import structlog
import trio

from policy.events import Deleted, Object
from policy.objects import Ref, TrustDomain
from policy.peers import LocalIdentities, ServiceEndpoints
from policy.readers.document import ReadResult, read_document
from policy.readers.field import spell
from policy.rules import Policy, ties
from watchword.issuer.conditions import StatusCondition, apply_status, has_conditions, stamp
from watchword.issuer.staleness import Staleness
from watchword.kube import shapes
from watchword.kube.api import Api, ApiError, Json
from watchword.kube.resources import (
    NODES,
    POD_POOLS,
    POLICIES_WITH_STATUS,
    SERVICE_ACCOUNTS,
    SERVICE_CIDRS,
    SERVICES,
    TRUST_DOMAINS,
    Resource,
)
from watchword.kube.watch import Watch
from watchword.sources.installation import Installation
from watchword.wording import expiry_notice

Value = TypeVar("Value")

_RESOURCES = {resource.kind: resource for resource in (*POLICIES_WITH_STATUS, TRUST_DOMAINS)}
_BATCH_DELAY = 0.2  # so that one round of writes handles a burst of changes
_RETRY_INTERVAL = 5.0
_NO_TRUST = "None of its identities is trusted"
_LAST_GOOD = "Its last good version, if any, stays in force"

log = structlog.get_logger()


class StatusWriter:
    """Watches the policies, the TrustDomains and what they refer to, and patches each status that is out of date."""

    def __init__(self, api: Api, installation: Installation, staleness: Staleness | None = None) -> None:
        self._api = api
        self._staleness = staleness or Staleness()
        self._declaring = (NODES, SERVICE_CIDRS, *(() if installation.pod_networks else POD_POOLS))
        # This holds only the TrustDomains, and the objects of those kinds, whose networks they must not overlap.
        self._cluster = installation.cluster_of(())
        self._objects: dict[Ref, tuple[Json, ReadResult]] = {}  # those that get a status
        self._existing: dict[Ref, bool] = {}  # every ServiceAccount and Service
        self._changed = trio.Event()

    async def run(self) -> None:
        watches = [
            *(
                self._watch(resource, lambda found: (found, read_document(found)), self._objects)
                for resource in _RESOURCES.values()
            ),
            *(
                Watch(
                    self._api, resource, lambda found: read_document(found).object, self._update_cluster, news_only=True
                )
                for resource in self._declaring
            ),
            *(
                self._watch(resource._replace(shape=shapes.MetadataShape), bool, self._existing)
                for resource in (SERVICE_ACCOUNTS, SERVICES)
            ),
        ]
        with self._staleness.tracking(watches):
            async with trio.open_nursery() as nursery:
                for watch in watches:
                    nursery.start_soon(watch.run)
                for watch in watches:
                    await self._wait_for_listing(watch)
                while True:
                    self._changed = trio.Event()
                    await self._write_all()
                    with trio.move_on_after(_RETRY_INTERVAL):
                        await self._changed.wait()
                    await trio.sleep(_BATCH_DELAY)

    async def _wait_for_listing(self, watch: Watch[Any]) -> None:
        """Wait until the kind is listed or is reported as stale, so that one kind cannot hold up every status."""
        while not (watch.synced.is_set() or watch.kind in self._staleness.kinds):
            with trio.move_on_after(_BATCH_DELAY):
                await watch.synced.wait()

    def _watch(self, resource: Resource, read: Callable[[Json], Value], into: dict[Ref, Value]) -> Watch[Any]:
        """Make a watch that mirrors a kind in the dict `into`."""

        def on_changes(changes: dict[Ref, Value | None]) -> None:
            for ref, value in changes.items():
                if value is None:
                    into.pop(ref, None)
                else:
                    into[ref] = value
            self._changed.set()

        return Watch(self._api, resource, read, on_changes)

    def _update_cluster(self, changes: dict[Ref, Object | None]) -> None:
        if self._cluster.apply_all(found or Deleted(ref) for ref, found in changes.items()).policies:
            self._changed.set()

    async def _write_all(self) -> None:
        objects = self._objects.copy()
        losers = ties(reading.object for _, reading in objects.values() if isinstance(reading.object, Policy))
        domains = {ref: reading.object for ref, (_, reading) in objects.items() if ref.kind == TRUST_DOMAINS.kind}
        # Those of the cluster's TrustDomains that are not in `domains` are left as None, which deletes them.
        self._update_cluster(dict.fromkeys(domain.ref for domain in self._cluster.every(TrustDomain)) | domains)
        for ref, (document, reading) in objects.items():
            needed_kinds = (
                {ref.kind, *(resource.kind for resource in self._declaring)} if ref in domains else {ref.kind}
            )
            if not needed_kinds.isdisjoint(self._staleness.kinds):
                continue  # the conditions might be based on old data
            if ref in domains:
                conditions = domain_conditions(reading, self._cluster.federation.refusals.get(ref), datetime.now(UTC))
            else:
                conditions = self._conditions(ref, reading, losers.get(ref))
            try:
                await self._write(ref, document, list(conditions))
            except ApiError as error:
                log.warning("status not written", kind=ref.kind, name=str(ref), reason=str(error))

    def _conditions(self, ref: Ref, reading: ReadResult, tied_with: Ref | None) -> Iterator[StatusCondition]:
        own = _RESOURCES[ref.kind].api_version.startswith("watchword.dev/")
        # Other implementations write conditions to upstream's kinds too, so there ours has a prefix.
        accepted = "Accepted" if own else "watchword.dev/Accepted"
        notes = _notes(reading)
        notes += [f"its priority ties with {tied_with.kind} {tied_with}, which goes first by name"] if tied_with else []
        if not isinstance(reading.object, Policy):
            yield StatusCondition(accepted, "False", "Unreadable", _join(_LAST_GOOD, *notes))
        elif not all(problem.warning for problem in reading.problems):
            yield StatusCondition(accepted, "False", "FailedClosed", _join("Its bad rules fail closed", *notes))
        else:
            yield StatusCondition(accepted, "True", "Warnings" if notes else "Valid", _join(*notes))
        if own and isinstance(reading.object, Policy):
            yield self._references_condition(_references(reading.object))

    def _references_condition(self, references: set[Ref]) -> StatusCondition:
        stale = sorted({ref.kind for ref in references}.intersection(self._staleness.kinds))
        if stale:
            message = _join(*(f"the issuer's watch of {kind}s is held up" for kind in stale))
            return StatusCondition("ReferencesResolved", "Unknown", "Stale", message)
        missing = sorted(references - self._existing.keys())
        message = _join(*(f"there is no {ref.kind} {ref}" for ref in missing))
        return StatusCondition("ReferencesResolved", str(not missing), "NotFound" if missing else "Found", message)

    async def _write(self, ref: Ref, document: Json, wanted: list[StatusCondition]) -> None:
        """Patch the status, unless it has these conditions already."""
        conditions = stamp(document, wanted)
        if not has_conditions(document, conditions):
            await apply_status(self._api, _RESOURCES[ref.kind], document, "watchword", {"conditions": conditions})


def domain_conditions(reading: ReadResult, refusal: str | None, now: datetime) -> Iterator[StatusCondition]:
    """Yield a TrustDomain's conditions. `refusal` is the reason why the cluster refuses it, if it does."""
    domain, notes = reading.object, _notes(reading)
    if not isinstance(domain, TrustDomain):
        yield StatusCondition("Accepted", "False", "Unreadable", _join(_LAST_GOOD, *notes))
        yield StatusCondition("RootsValid", "Unknown", "Unreadable", "")
        return
    if refusal:
        yield StatusCondition("Accepted", "False", "Refused", _join(_NO_TRUST, refusal, *notes))
    elif not all(problem.warning for problem in reading.problems):
        yield StatusCondition("Accepted", "False", "FailedClosed", _join(_NO_TRUST, *notes))
    else:
        yield StatusCondition("Accepted", "True", "Warnings" if notes else "Valid", _join(*notes))
    notice = expiry_notice(domain.bundle, now)
    if notice:
        yield StatusCondition("RootsValid", "False", "Expired", notice)
    else:
        yield StatusCondition(
            "RootsValid", str(bool(domain.bundle.roots)), "Valid" if domain.bundle.roots else "NoRoot", ""
        )


def _notes(reading: ReadResult) -> list[str]:
    return [f"{spell(problem.path)}: {problem.message}" for problem in reading.problems]


def _references(policy: Policy) -> set[Ref]:
    peers = (peer for rule in (*policy.ingress, *policy.egress) for peer in (*rule.peers, *rule.exceptions))
    named = set()
    for peer in (*policy.subject.any_of, *peers):
        if isinstance(peer, ServiceEndpoints):
            named.add(peer.service)
        elif isinstance(peer, LocalIdentities) and peer.service_account:
            named.add(Ref("ServiceAccount", peer.namespace, peer.service_account))
    return named


def _join(*sentences: str) -> str:
    return ". ".join(sentences)
