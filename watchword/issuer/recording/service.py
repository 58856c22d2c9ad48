"""Runs the recorder within an issuer, in such a way that no fault of it reaches the signing of certificates."""

from collections.abc import Awaitable, Callable
from typing import NoReturn

import structlog
import trio

from watchword.issuer.recording.placements import Placements
from watchword.issuer.recording.recorder import Recorder
from watchword.issuer.recording.settings import RecordSettings
from watchword.kube.api import Api

RESTART_DELAY = 30.0

log = structlog.get_logger()


class RecordingService:
    """Its watches are no part of the issuer's readiness, and it starts again after any exception."""

    def __init__(self, api: Api, system_namespace: str, trust_domain: str, settings: RecordSettings) -> None:
        self._api = api
        self._system_namespace = system_namespace
        self._trust_domain = trust_domain
        self._settings = settings
        self._placements = Placements()

    async def follow_pods(self) -> None:
        """Run this in every replica, so that one that takes over knows the pods that have lately gone."""
        if self._settings.enabled:
            await _keep_running(lambda: self._placements.follow(self._api))

    async def lead(self) -> NoReturn:
        await _keep_running(self._record)

    async def _record(self) -> None:
        await Recorder(self._api, self._system_namespace, self._trust_domain, self._settings, self._placements).run()


async def _keep_running(work: Callable[[], Awaitable[object]]) -> NoReturn:
    while True:
        try:
            await work()
        except Exception:
            log.exception("flow record failed", effect=f"it starts again in {RESTART_DELAY:.0f} s")
        await trio.sleep(RESTART_DELAY)
