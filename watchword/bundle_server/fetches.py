"""Tells the issuer which roots each partner has fetched, so that a rotation can go on without the operator.

The record is a ConfigMap with a key for each partner. Any client can give any name, so only those of TrustDomains that
say `pollsOurBundle` are recorded, and the rate of writes is bounded.
"""

import math
from typing import NoReturn

import structlog
import trio

from policy.objects import Ref, TrustDomain
from policy.readers.document import read_document
from watchword.bundle_server.https import ServedBundle
from watchword.kube import names
from watchword.kube.api import Api, ApiError, Json
from watchword.kube.resources import CONFIG_MAPS, TRUST_DOMAINS
from watchword.kube.watch import Watch
from watchword.observability.repeats import RepeatFilter

_WRITE_INTERVAL = 1.0
# A record that has not changed is written again after this many seconds, in case another replica has overwritten it.
_REPEAT_AFTER = 60.0

log = structlog.get_logger()


class FetchRecorder:
    """`note` takes a fetch, and `run` writes them."""

    def __init__(self, api: Api, namespace: str) -> None:
        self._api = api
        self._path = CONFIG_MAPS.path(namespace, names.BUNDLE_FETCHES)
        self._last: dict[str, tuple[str | None, float]] = {}  # for each partner that polls: its record, and when
        self._unwritten: dict[str, str | None] = {}  # None removes a record

    def note(self, partner: str, bundle: ServedBundle) -> None:
        if partner not in self._last:
            return
        (before, noted_at), record, now = self._last[partner], bundle.record, trio.current_time()
        if record != before:
            log.info("bundle served", partner=partner, fingerprints=record)
        if record != before or now >= noted_at + _REPEAT_AFTER:
            self._last[partner], self._unwritten[partner] = (record, now), record

    async def run(self) -> NoReturn:
        repeats = RepeatFilter()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(Watch(self._api, TRUST_DOMAINS, _polls, self._update_partners, news_only=True).run)
            while True:
                await trio.sleep(_WRITE_INTERVAL)
                records, self._unwritten = self._unwritten, {}
                try:
                    if records:
                        await self._api.merge(self._path, {"data": records})
                    repeats.reset()
                except ApiError as error:
                    self._unwritten = records | self._unwritten
                    if repeats.is_new(str(error)):
                        log.warning("fetch not recorded", reason=str(error), effect="a rotation goes on waiting")

    def _update_partners(self, changes: dict[Ref, bool | None]) -> None:
        for ref, polls in changes.items():
            if polls:
                self._last[ref.name] = None, -math.inf
            elif self._last.pop(ref.name, None):
                self._unwritten[ref.name] = None


def _polls(document: Json) -> bool:
    domain = read_document(document).object
    return isinstance(domain, TrustDomain) and domain.polls_our_bundle
