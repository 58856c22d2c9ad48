"""Leader election through a Kubernetes Lease. The issuer's replicas use it, so that only one of them works at a time.

Every replica reads the Lease once a second. It writes its own name there if the Lease is free, has expired or is its
own already. The write carries the resourceVersion that was read, so if two replicas race, only one succeeds.

Two rules keep the terms of two leaders from overlapping:

- A replica counts another's Lease as expired only when it has itself seen no change for the Lease's whole duration.
  It never reads the times in the Lease, so the replicas' clocks need not agree.
- The leader stops its work once two thirds of the duration have passed since the start of its last successful renewal.
  It also stops as soon as it reads another holder's name.

The duration is not fixed. The leader sets it to a multiple of its slowest recent renewal, from 6 to 60 seconds. So a
healthy leader that dies is replaced quickly, while one that is short of CPU, or has a slow API server, keeps the lead.
A term's first few renewals ask for at least 20 seconds, since a new leader is busy listing the cluster.

A leader that shuts down clears its name, so that the next one need not wait for the Lease to expire.
"""

from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import NoReturn

import structlog
import trio

from watchword.kube.api import Api, ApiError, Json
from watchword.kube.resources import LEASES

_POLL_INTERVAL = 1.0
# The Lease's duration, as a multiple of the slowest of the remembered renewals.
_RENEWALS_PER_DURATION = 6
_RENEWALS_REMEMBERED = 120
_MIN_DURATION, _MAX_DURATION = 6, 60
_FIRST_RENEWALS, _MIN_FIRST_DURATION = 5, 20
# A leader that has not renewed for this fraction of the duration stops, well before another may start.
_RENEWAL_DEADLINE = 2 / 3

log = structlog.get_logger()


class Lease:
    """Elects one leader among the holders that share a Lease's name."""

    def __init__(self, api: Api, namespace: str, name: str, holder: str) -> None:
        self._api = api
        self._namespace = namespace
        self._name = name
        self._holder = holder
        self._observed: Json | None = None  # the Lease as it was last read or written
        self._observed_at = 0.0  # when a read last found it changed
        self._renewal_times = deque([_POLL_INTERVAL], _RENEWALS_REMEMBERED)  # in seconds, including the pause before
        self._term = trio.CancelScope()  # this holder leads until it is cancelled or its deadline passes
        self._renewals = 0  # in this term
        self.reachable = False  # whether the API server answered the last attempt

    async def lead(self, work: Callable[[], Awaitable[object]]) -> NoReturn:
        """Start `work` each time that this holder becomes the leader, and cancel it when the term ends."""
        try:
            while True:
                self._term, self._renewals = trio.CancelScope(), 0
                if await self._acquire_or_renew():
                    log.info("leading")
                    async with trio.open_nursery() as nursery:
                        nursery.start_soon(work)
                        await self._renew_while_possible()
                        nursery.cancel_scope.cancel()
                    log.warning("no longer leading")
                await trio.sleep(_POLL_INTERVAL)
        finally:
            with trio.move_on_after(_POLL_INTERVAL, shield=True), suppress(ApiError):
                if self._observed and self._observed["spec"].get("holderIdentity") == self._holder:
                    await self._write(self._observed, holder="")

    async def _renew_while_possible(self) -> None:
        with self._term:
            while True:
                await trio.sleep(_POLL_INTERVAL)
                await self._acquire_or_renew()

    async def _acquire_or_renew(self) -> bool:
        """Try once to take or keep the Lease, and move the term's deadline. Returns whether the write succeeded."""
        started = trio.current_time()
        try:
            lease = await self._api.find(LEASES.path(self._namespace, self._name))
            self.reachable = True
            if lease != self._observed:
                self._observed, self._observed_at = lease, trio.current_time()
            if lease and self._is_held_by_another(lease["spec"]):
                self._term.cancel()
                return False
            duration = _clamp_duration(_RENEWALS_PER_DURATION * max(self._renewal_times))
            if self._renewals < _FIRST_RENEWALS:
                duration = max(duration, _MIN_FIRST_DURATION)
            deadline = started + duration * _RENEWAL_DEADLINE
            # A write can take effect even if its answer is lost. So an earlier deadline applies before the write is
            # sent, and a later one only once the write has succeeded.
            self._term.deadline = min(self._term.deadline, deadline)
            self._observed = await self._write(lease, self._holder, duration)
        except ApiError as error:
            if self.reachable and not error.is_conflict:
                log.warning("the lease cannot be used", reason=str(error))
            self.reachable = error.is_conflict
            return False
        finally:
            if self.reachable:  # an outage says nothing of how long a renewal takes
                self._renewal_times.append(_POLL_INTERVAL + trio.current_time() - started)
        self._term.deadline = deadline
        self._renewals += 1
        return True

    def _is_held_by_another(self, spec: Json) -> bool:
        expires = self._observed_at + _clamp_duration(spec.get("leaseDurationSeconds", 0))
        return spec.get("holderIdentity") not in (None, "", self._holder) and trio.current_time() < expires

    async def _write(self, lease: Json | None, holder: str, duration: int = _MIN_DURATION) -> Json:
        """Create or update the Lease. This fails with a conflict if someone has written it since `lease` was read."""
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": holder, "leaseDurationSeconds": duration, "renewTime": now}
        if lease is None:
            return await self._api.call(
                "POST", LEASES.path(self._namespace), {"metadata": {"name": self._name}, "spec": spec}
            )
        return await self._api.call("PUT", LEASES.path(self._namespace, self._name), lease | {"spec": spec})


def _clamp_duration(duration: float) -> int:
    return min(max(int(duration), _MIN_DURATION), _MAX_DURATION)
