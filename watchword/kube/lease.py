"""Taking turns through a Lease."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import NoReturn

import structlog
import trio

from watchword.kube.api import Api, ApiError, Json
from watchword.kube.resources import LEASES

_DURATION = 6
_CHECK_INTERVAL = 1.0
# A leader that has not renewed for this long stops, well before another may start.
_RENEWAL_DEADLINE = 4

log = structlog.get_logger()


class Lease:
    def __init__(self, api: Api, namespace: str, name: str, holder: str) -> None:
        self._api = api
        self._namespace = namespace
        self._name = name
        self._holder = holder
        self._seen: Json | None = None
        self._seen_since = 0.0
        self.reachable = False

    async def lead(self, work: Callable[[], Awaitable[object]]) -> NoReturn:
        """Run the work whenever this holder has the lease."""
        try:
            while True:
                if await self._claim():
                    log.info("leading")
                    async with trio.open_nursery() as nursery:
                        nursery.start_soon(work)
                        await self._renew_while_possible()
                        nursery.cancel_scope.cancel()
                    log.warning("no longer leading")
                await trio.sleep(_CHECK_INTERVAL)
        finally:
            with trio.move_on_after(_CHECK_INTERVAL, shield=True), suppress(ApiError):
                if self._seen and self._seen["spec"].get("holderIdentity") == self._holder:
                    await self._write(self._seen, holder="")  # so that the next need not wait it out

    async def _renew_while_possible(self) -> None:
        with trio.move_on_after(_RENEWAL_DEADLINE) as scope:
            while True:
                await trio.sleep(_CHECK_INTERVAL)
                asked = trio.current_time()
                if await self._claim():
                    scope.deadline = asked + _RENEWAL_DEADLINE

    async def _claim(self) -> bool:
        try:
            lease = await self._api.find(LEASES.path(self._namespace, self._name))
            self.reachable = True
            # Expiry is judged by how long this process has seen no change, so clocks need not agree.
            if lease != self._seen:
                self._seen, self._seen_since = lease, trio.current_time()
            holder = lease["spec"].get("holderIdentity") if lease else None
            if holder and holder != self._holder and trio.current_time() < self._seen_since + _DURATION:
                return False
            self._seen = await self._write(lease, self._holder)
        except ApiError as error:
            if self.reachable and not error.is_conflict:
                log.warning("the lease cannot be used", reason=str(error))
            self.reachable = error.is_conflict
            return False
        return True

    async def _write(self, lease: Json | None, holder: str) -> Json:
        """The version in the lease that was read makes this fail if another has written since."""
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": holder, "leaseDurationSeconds": _DURATION, "renewTime": now}
        if lease is None:
            return await self._api.call(
                "POST", LEASES.path(self._namespace), {"metadata": {"name": self._name}, "spec": spec}
            )
        return await self._api.call("PUT", LEASES.path(self._namespace, self._name), lease | {"spec": spec})
