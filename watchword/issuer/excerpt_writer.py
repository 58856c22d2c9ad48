"""Keeps the excerpt in each namespace's NamespaceReport up to date, and says so in a Lease.

Each round works out every excerpt afresh, writes some of those that differ from what is stored, and renews the Lease.
The Lease lists the namespaces that are still waiting. It is not renewed while a watch is held up, so that tenants are
never told that an old excerpt is current.

Nothing depends on this but tenants' commands. So its watches have no say in the issuer's readiness, the work is done in
a thread, and any fault is logged and followed by a fresh start.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any, NoReturn

import msgspec
import structlog
import trio

from policy.events import Deleted, Event, Object
from policy.objects import Ref
from watchword.issuer.excerpts import Excerpter
from watchword.kube import names, shapes
from watchword.kube.api import Api, ApiError, Json
from watchword.kube.excerpt import HEARTBEAT_INTERVAL, HEARTBEAT_LEASE, ExcerptHeartbeat
from watchword.kube.resources import (
    CLUSTER_VIEW,
    DAEMON_SETS,
    LEASES,
    NAMESPACE_REPORTS,
    NAMESPACES,
    PODS,
    Resource,
)
from watchword.kube.trust import AgentReport
from watchword.kube.watch import Watch
from watchword.observability.agent_state import NoReport, agent_state
from watchword.observability.condition import Condition
from watchword.observability.faults import keep_running
from watchword.observability.repeats import RepeatFilter
from watchword.sources.kubernetes import KubernetesSource
from watchword.sources.listing import installation_in

_FIELD_MANAGER = "watchword-excerpt"
# Tenants read these kinds for themselves, and no excerpt depends on them.
_NOT_NEEDED = ("NetworkPolicy", "IdentityPolicy", "ServiceAccount", "AddressClaim")
_WRITE_INTERVAL = 0.1  # the cap on the rate of writes, for the whole cluster
_MAX_WRITES = 100  # in one round, so that the Lease is renewed in good time
_MIN_ROUND_INTERVAL = 2.0
# After working out the excerpts, rest this many times as long as that took, so that a large cluster costs little CPU.
_REST_PER_SECOND_OF_WORK, _MAX_REST = 20, 30.0

log = structlog.get_logger()


async def write_excerpts(api: Api, system_namespace: str, *, with_pod_pools: bool) -> NoReturn:
    """Run an ExcerptWriter. No fault in it reaches the caller, and tenants are told if their reports grow stale."""
    await keep_running(
        lambda: ExcerptWriter(api, system_namespace, with_pod_pools=with_pod_pools).run(), "namespace reports failed"
    )


class ExcerptWriter:
    """Watches what the excerpts are made from, and writes those that have changed."""

    def __init__(self, api: Api, system_namespace: str, *, with_pod_pools: bool) -> None:
        self._api, self._namespace = api, system_namespace
        resources = [resource for resource in CLUSTER_VIEW if resource.kind not in _NOT_NEEDED]
        self._source = KubernetesSource(api, with_pod_pools=with_pod_pools, resources=resources)
        self._excerpter = Excerpter(system_namespace)
        self._listed = trio.Event()
        self._changed = trio.Event()
        self._watches: list[Watch[Any]] = []
        self._objects: dict[Ref, Object] = {}
        self._uids = self._mirror(NAMESPACES, lambda found: found["metadata"]["uid"])
        self._stored = self._mirror(NAMESPACE_REPORTS, lambda found: _digest((found.get("spec") or {}).get("excerpt")))
        self._agents = self._mirror(DAEMON_SETS, dict, system_namespace, f"metadata.name={names.AGENT}")
        self._own_pods = self._mirror(PODS._replace(shape=shapes.FullShape), dict, system_namespace)
        self._leases = self._mirror(LEASES, AgentReport.from_lease, system_namespace)
        self._tried_at: dict[str, float] = {}  # when a write was last tried, for each namespace
        self._failed: set[str] = set()  # the namespaces whose last write failed
        self._vouched: tuple[float, tuple[str, ...]] = -math.inf, ()  # the last heartbeat's time and exceptions
        self._failures = RepeatFilter()

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._source.run, self._apply)
            for watch in self._watches:
                nursery.start_soon(watch.run)
            for event in (self._listed, *(watch.synced for watch in self._watches)):
                await event.wait()
            while True:
                self._changed = trio.Event()
                rest = await self._round() if self._is_current() else 0
                await trio.sleep(max(_MIN_ROUND_INTERVAL, rest))
                with trio.move_on_after(HEARTBEAT_INTERVAL.total_seconds() / 2):
                    await self._changed.wait()

    def _mirror(
        self, resource: Resource, read: Callable[[Json], Any], namespace: str = "", selector: str = ""
    ) -> dict[Ref, Any]:
        """A dict that a watch will keep up to date."""
        mirror: dict[Ref, Any] = {}

        def on_changes(changes: dict[Ref, Any]) -> None:
            for ref, value in changes.items():
                if value is None:
                    mirror.pop(ref, None)
                else:
                    mirror[ref] = value
                if value is not None or resource is not LEASES:  # the other Leases are renewed every few seconds
                    self._changed.set()

        self._watches.append(Watch(self._api, resource, read, on_changes, namespace, selector, news_only=True))
        return mirror

    def _apply(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, Deleted):
                self._objects.pop(event.ref, None)
            else:
                self._objects[event.ref] = event
        self._listed.set()
        self._changed.set()

    def _is_current(self) -> bool:
        return bool(self._agents) and not (self._source.stale_kinds or any(watch.stale for watch in self._watches))

    async def _round(self) -> float:
        """Write what has changed, and renew the Lease. Returns the seconds to rest before the next round."""
        now, began = datetime.now(UTC), trio.current_time()
        [agents] = self._agents.values()
        objects, state_of = list(self._objects.values()), self._agent_states(now)

        def work_out() -> dict[str, tuple[object, bytes]]:
            excerpts = self._excerpter.excerpts(objects, installation_in(agents), state_of)
            return {name: (excerpt, _digest(excerpt)) for name, excerpt in excerpts.items()}

        wanted = await trio.to_thread.run_sync(work_out, abandon_on_cancel=True)
        rest = min(_REST_PER_SECOND_OF_WORK * (trio.current_time() - began), _MAX_REST)
        self._tried_at = {name: time for name, time in self._tried_at.items() if name in wanted}
        self._failed &= wanted.keys()

        outdated = {name for name, (_, digest) in wanted.items() if self._stored.get(_report_of(name)) != digest}
        # The longest wait goes first, so that no namespace can keep the others from their turn.
        due = sorted(filter(self._is_due, outdated), key=lambda name: (self._tried_at.get(name, -math.inf), name))
        for name in due[:_MAX_WRITES]:
            if await self._write(name, wanted[name][0]):
                outdated.remove(name)
            await trio.sleep(_WRITE_INTERVAL)
        if due[_MAX_WRITES:]:
            rest = 0  # the writes have taken long enough
            self._changed.set()
        await self._vouch(now, tuple(sorted(self._uids.get(Ref("Namespace", "", name), "") for name in outdated)))
        return rest

    def _agent_states(self, now: datetime) -> Callable[[str], Condition | NoReport]:
        """A function from a node's name to its agent's present state. Another thread may call it."""
        labels = {tuple(label.split("=")) for label in names.AGENT_SELECTOR.split(",")}
        pods = defaultdict(list)
        for pod in self._own_pods.values():
            if labels <= pod["metadata"].get("labels", {}).items():
                pods[pod["spec"].get("nodeName")].append(pod)
        reports = {ref.name: report for ref, report in self._leases.items()}
        return lambda node: agent_state(pods[node], reports.get(names.REPORT_PREFIX + node), now)

    def _is_due(self, namespace: str) -> bool:
        waited = trio.current_time() - self._tried_at.get(namespace, -math.inf)
        return namespace not in self._failed or waited >= HEARTBEAT_INTERVAL.total_seconds()

    async def _write(self, namespace: str, excerpt: object) -> bool:
        self._tried_at[namespace] = trio.current_time()
        report = {"metadata": {"name": names.NAMESPACE_REPORT}, "spec": {"excerpt": msgspec.to_builtins(excerpt)}}
        written = await self._send(NAMESPACE_REPORTS, namespace, names.NAMESPACE_REPORT, report)
        (self._failed.discard if written else self._failed.add)(namespace)
        return written

    async def _vouch(self, time: datetime, outdated: tuple[str, ...]) -> None:
        last_time, last_outdated = self._vouched
        is_due = outdated != last_outdated or trio.current_time() - last_time >= HEARTBEAT_INTERVAL.total_seconds()
        if is_due and await self._send(
            LEASES, self._namespace, HEARTBEAT_LEASE, ExcerptHeartbeat(time, outdated).to_lease()
        ):
            self._vouched = trio.current_time(), outdated

    async def _send(self, resource: Resource, namespace: str, name: str, body: Json) -> bool:
        body = {"apiVersion": resource.api_version, "kind": resource.kind, **body}
        try:
            await self._api.call(
                "PATCH", resource.path(namespace, name), body, fieldManager=_FIELD_MANAGER, force="true"
            )
        except ApiError as error:
            is_going = error.status == HTTPStatus.NOT_FOUND or "being terminated" in str(error)
            if not is_going and self._failures.is_new((resource.kind, error.status)):
                log.warning("namespace report not written", namespace=namespace, reason=str(error))
            return False
        return True


def _report_of(namespace: str) -> Ref:
    return Ref(NAMESPACE_REPORTS.kind, namespace, names.NAMESPACE_REPORT)


def _digest(excerpt: object) -> bytes:
    """The same for an Excerpt and for the JSON that it is stored as."""
    return hashlib.sha256(msgspec.json.encode(msgspec.to_builtins(excerpt), order="sorted")).digest()
