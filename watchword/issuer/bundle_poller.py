"""Polls the bundle endpoint of each TrustDomain that names one, and stores what it fetches in the object's status.

The agents watch TrustDomains already, so they get the bundle from there and dial nothing. The spec is never written,
so a GitOps tool sees no drift. `policy.readers.trust_domain` says when the stored bundle counts.

Each poll takes all of its state from the object, and its write is conditional on the version that it read. So a new
leader carries on from the last good bundle, and a replaced one cannot put an older bundle back. A poll that fails
changes only the condition BundleFetched. A poll that finds nothing new writes nothing.
"""

from contextlib import suppress
from datetime import UTC, datetime
from typing import NoReturn

import structlog
import trio
from cryptography import x509

from identity.bundle_endpoint import DEFAULT_REFRESH_HINT, EndpointReply
from identity.bundle_text import to_pem_bundle
from identity.rotation import root_id
from identity.spiffe import SpiffeID
from identity.svid import CertificateError
from policy.objects import Ref, TrustDomain
from policy.readers.document import read_document
from policy.readers.field import Field
from policy.readers.trust_domain import fetched_status, source_digest
from watchword.issuer.bundle_client import FetchError, fetch_bundle
from watchword.issuer.conditions import StatusCondition, apply_status, conditions_of, has_conditions, stamp
from watchword.issuer.staleness import Staleness
from watchword.kube import names
from watchword.kube.api import Api, ApiError, Json
from watchword.kube.resources import CONFIG_MAPS, TRUST_DOMAINS
from watchword.kube.trust import read_bundle
from watchword.kube.watch import Watch
from watchword.observability.repeats import RepeatFilter

_FIELD_MANAGER = "watchword-bundles"
# Until an endpoint has answered once, it has given no refresh hint. Retries start at this many seconds, and double.
_FIRST_RETRY_DELAY = 2.0
_CONFLICT_DELAY, _API_RETRY_DELAY = 0.5, 5.0

log = structlog.get_logger()


class BundlePoller:
    """Runs a task for each TrustDomain, and starts it afresh whenever the spec changes."""

    def __init__(self, api: Api, system_namespace: str, trust_domain: str, staleness: Staleness | None = None) -> None:
        self._api = api
        self._system_namespace = system_namespace
        self._trust_domain = trust_domain
        self._staleness = staleness or Staleness()

    async def run(self) -> NoReturn:
        tasks: dict[Ref, trio.CancelScope] = {}

        def on_changes(changes: dict[Ref, tuple[str, int] | None]) -> None:
            for ref, version in changes.items():
                if ref in tasks:
                    tasks.pop(ref).cancel()
                if version:
                    tasks[ref] = trio.CancelScope()
                    nursery.start_soon(self._follow, ref.name, tasks[ref])

        watch = Watch(self._api, TRUST_DOMAINS, _version_of_spec, on_changes, news_only=True)
        with self._staleness.tracking([watch]):
            async with trio.open_nursery() as nursery:
                await watch.run()

    async def _follow(self, name: str, scope: trio.CancelScope) -> None:
        repeats, first_retry_delay = RepeatFilter(), _FIRST_RETRY_DELAY
        with scope:
            while True:
                try:
                    delay = await self._poll(name, first_retry_delay)
                    first_retry_delay = min(2 * first_retry_delay, DEFAULT_REFRESH_HINT)
                    repeats.reset()
                except ApiError as error:
                    delay = _CONFLICT_DELAY if error.is_conflict else _API_RETRY_DELAY
                    if not error.is_conflict and repeats.is_new(str(error)):
                        log.warning("status not written", kind=TRUST_DOMAINS.kind, name=name, reason=str(error))
                except Exception:  # otherwise one partner's reply could crash each new leader in turn
                    log.exception("bundle not fetched", name=name)
                    delay = DEFAULT_REFRESH_HINT
                if delay is None:
                    return
                await trio.sleep(delay)

    async def _poll(self, name: str, first_retry_delay: float) -> float | None:
        """Returns the seconds until the next poll, or None if there is nothing to poll."""
        before, domain = await self._read(name)
        if domain is None:
            return None
        if domain.endpoint is None:
            if _stored(before) or names.BUNDLE_FETCHED in conditions_of(before):
                await apply_status(self._api, TRUST_DOMAINS, before, _FIELD_MANAGER, {})
            return None
        outcome: EndpointReply | FetchError
        try:
            outcome = await fetch_bundle(domain.endpoint, await self._roots_for(domain, domain.endpoint.identity))
        except FetchError as error:
            outcome = error
        # The object is read again, since the other controllers may well have written to it during a slow fetch.
        document, latest = await self._read(name)
        if latest != domain or _version_of_spec(document) != _version_of_spec(before):
            return _CONFLICT_DELAY
        fetched = await self._store(document, domain, outcome)
        return fetched.get("refreshSeconds") or first_retry_delay

    async def _read(self, name: str) -> tuple[Json, TrustDomain | None]:
        document = await self._api.find(TRUST_DOMAINS.path(name=name)) or {}
        domain = read_document(document).object
        return document, domain if isinstance(domain, TrustDomain) else None

    async def _roots_for(self, domain: TrustDomain, server: SpiffeID | None) -> tuple[x509.Certificate, ...]:
        """The latest roots of the trust domain that an https_spiffe server is in. It need not be the one it serves."""
        if server is None:
            return ()
        if server.trust_domain == domain.ref.name:
            return domain.bundle.roots
        if server.trust_domain == self._trust_domain:
            published = await self._api.find(CONFIG_MAPS.path(self._system_namespace, names.TRUST_BUNDLE))
            with suppress(ValueError):
                return read_bundle(self._trust_domain, published or {}).roots
            return ()
        document, other = await self._read(server.trust_domain)
        if other is None or conditions_of(document).get("Accepted", {}).get("status") != "True":
            message = f"there is no accepted TrustDomain {server.trust_domain}, whose roots must vouch for the server"
            raise FetchError("NotAuthenticated", message)
        return other.bundle.roots

    async def _store(self, document: Json, domain: TrustDomain, outcome: EndpointReply | FetchError) -> Json:
        """Write the outcome of a poll, and return the new `status.fetched`, which may be empty."""
        # What was fetched under an earlier spec is dropped, so that undoing the edit cannot bring it back.
        fetched = _stored(document) if fetched_status(Field(document)) else {}
        try:
            if isinstance(outcome, FetchError):
                raise outcome
            fetched = _updated(document, fetched, domain, outcome)
            condition = StatusCondition(names.BUNDLE_FETCHED, "True", "Fetched", "")
        except FetchError as error:
            condition = StatusCondition(names.BUNDLE_FETCHED, "False", error.reason, str(error))
        conditions = stamp(document, [condition])
        if fetched == _stored(document) and has_conditions(document, conditions):
            return fetched
        status = {"conditions": conditions, **({"fetched": fetched} if fetched else {})}
        await apply_status(self._api, TRUST_DOMAINS, document, _FIELD_MANAGER, status, if_unchanged=True)
        if isinstance(outcome, EndpointReply) and condition.status == "True":
            roots = list(map(root_id, outcome.roots))
            log.info("bundle fetched", name=domain.ref.name, sequence=outcome.sequence, roots=roots)
        else:
            effect = "the last good bundle stays in force"
            log.warning("bundle not fetched", name=domain.ref.name, reason=condition.message, effect=effect)
        return fetched


def _updated(document: Json, fetched: Json, domain: TrustDomain, reply: EndpointReply) -> Json:
    """`status.fetched` after a reply. The sequence number is text, since it may not fit the API server's integers."""
    sequence = int(fetched["sequence"]) if "sequence" in fetched else None
    try:
        bundle = reply.replacing(domain.bundle, sequence, datetime.now(UTC))
    except CertificateError as error:
        raise FetchError("BadReply", f"its reply is refused: {error}") from None
    changes: Json = {"source": source_digest(Field(document)), "bundle": to_pem_bundle(bundle)}
    changes |= {} if reply.sequence is None else {"sequence": str(reply.sequence)}
    return fetched | changes | {"refreshSeconds": reply.refresh_hint}


def _stored(document: Json) -> Json:
    return (document.get("status") or {}).get("fetched") or {}


def _version_of_spec(document: Json) -> tuple[str, int]:
    return document["metadata"]["uid"], document["metadata"]["generation"]
