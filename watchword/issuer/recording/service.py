"""Runs the recorder within an issuer, in such a way that no fault of it reaches the signing of certificates."""

from typing import NoReturn

from watchword.issuer.recording.placements import Placements
from watchword.issuer.recording.recorder import Recorder
from watchword.issuer.recording.settings import RecordSettings
from watchword.kube.api import Api
from watchword.observability.faults import keep_running

_FAULT = "flow record failed"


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
            await keep_running(lambda: self._placements.follow(self._api), _FAULT)

    async def lead(self) -> NoReturn:
        await keep_running(self._record, _FAULT)

    async def _record(self) -> None:
        await Recorder(self._api, self._system_namespace, self._trust_domain, self._settings, self._placements).run()
