"""The controller of the CA. It makes the first root, publishes the trust bundle, and drives each rotation.

`identity.rotation` defines the steps of a rotation, and this module does their I/O. It works on four objects:

- The Secret with the wanted CA. The issuer makes and replaces this one, unless the user supplies their own.
- The Secret with the CA in force and the state of its rotation. `store` explains why there are two.
- The ConfigMap with the trust bundle, which the agents watch.
- The ConfigMap through which `watchword ca` reads the status and sends requests. See `ca_status`.

The leader reconciles them once a second. Each round reads them afresh, and then:

1. If the wanted CA differs from the one in force, it starts a rotation towards it, or revokes at once if asked to.
2. Otherwise, if the present bundle is published, it advances by one step, unless an agent has yet to report that
   bundle or another trust domain has yet to get the new root.
3. It stores the rotation, then signs with the stored CA, then publishes the bundle, and last writes the status.

A round takes all of its state from those objects, and a step is stored before anything acts on it. So a leader may die
at any point, and the next one carries on. Each write is conditional on the version that was read, so a leader that has
been replaced cannot overwrite the work of its successor.

If the wanted CA is missing or unusable, the CA in force goes on signing, and the status says what is wrong. It also
goes on signing while the API server cannot be reached.
"""

import math
from contextlib import suppress
from datetime import UTC, datetime
from typing import NoReturn

import structlog
import trio
from msgspec.structs import replace

from identity.authority import CertificateAuthority
from identity.rotation import (
    Rotation,
    RotationStep,
    advance,
    begin,
    confirm,
    is_due,
    partners_deadline,
    root_id,
    set_target,
)
from identity.svid import CertificateError
from watchword.issuer import ca_status
from watchword.issuer.ca_status import REQUEST_KEY, STATUS_KEY, CaStatus, RotationRequest
from watchword.issuer.pending_nodes import awaited_nodes
from watchword.issuer.pending_partners import PendingPartners
from watchword.issuer.staleness import REPORT_AFTER, Staleness
from watchword.issuer.store import CaStore
from watchword.kube import names
from watchword.kube.api import Api, ApiError, Json
from watchword.kube.resources import CONFIG_MAPS, SECRETS
from watchword.kube.trust import publication, read_bundle
from watchword.observability.repeats import RepeatFilter

_RECONCILE_INTERVAL = 1.0
_HEALTH_INTERVAL = 5.0

log = structlog.get_logger()


class CaController:
    """Every replica runs `check_health`. Only the leader runs `lead`."""

    def __init__(
        self, api: Api, store: CaStore, staleness: Staleness | None = None, partners: PendingPartners | None = None
    ) -> None:
        self._partners = partners or PendingPartners(api, store.namespace)
        self._staleness = staleness or Staleness()
        self._failing_since = math.inf  # when rounds began to fail with API errors, or infinity
        self._api = api
        self._store = store
        self.authority: CertificateAuthority | None = None  # the CA to sign with, only while leading
        self.healthy = False  # whether the last check that reached the API server found a usable CA

    @property
    def stale(self) -> bool:
        """Whether this leader has long been unable to read or store the CA, and so signs with the last that it saw."""
        return trio.current_time() - self._failing_since >= REPORT_AFTER

    async def check_health(self) -> NoReturn:
        """Keep `healthy` up to date, so that even a replica on standby is ready only if it could use the CA."""
        store, repeats = self._store, RepeatFilter()
        while True:
            try:
                stored = await store.find(SECRETS, names.ROTATION_SECRET)
                wanted = store.open_wanted(await store.find(SECRETS, store.wanted_name))
                self._set_target(store.open_rotation(stored) if stored else Rotation(wanted), wanted, RotationRequest())
                self.healthy = True
                repeats.reset()
            except (ApiError, CertificateError) as error:
                self.healthy = self.healthy and isinstance(error, ApiError)
                if repeats.is_new(str(error)):
                    log.warning("not ready", reason=str(error))
            await trio.sleep(_HEALTH_INTERVAL if self.healthy else _RECONCILE_INTERVAL)

    async def lead(self) -> NoReturn:
        """Reconcile the CA until cancelled."""
        repeats = RepeatFilter()
        problem = None
        try:
            while True:
                try:
                    problem = await self._reconcile()
                    self._failing_since = math.inf
                except ApiError as error:
                    self._failing_since = min(self._failing_since, trio.current_time())
                    if not error.is_conflict:  # a conflict only means that someone else wrote first
                        problem = str(error)
                if repeats.is_new(problem):
                    log.error("the CA cannot be loaded", reason=problem)
                await trio.sleep(_RECONCILE_INTERVAL)
        finally:
            self.authority = None  # another leader may revoke it
            self._failing_since = math.inf

    async def _reconcile(self) -> str | None:
        """Run one round, and write its status. Returns what is wrong with the CA, if anything."""
        store = self._store
        status_map = await store.find(CONFIG_MAPS, names.CA_STATUS)
        request = ca_status.read(status_map, REQUEST_KEY, RotationRequest)
        status = CaStatus(store.wanted_name, store.is_users_own, stale=self._staleness.kinds)
        try:
            status = await self._take_step(status, request or RotationRequest())
        except CertificateError as error:
            self.authority, status = None, replace(status, problem=str(error))
        except ApiError as error:
            if self.stale and status_map:  # or else the last status would go on saying that all is well
                problem = f"the issuer cannot follow changes to the CA: {error}"
                last = replace(ca_status.read(status_map, STATUS_KEY, CaStatus) or status, problem=problem)
                data = status_map.get("data", {}) | {STATUS_KEY: ca_status.write(last)}
                await store.put(CONFIG_MAPS, names.CA_STATUS, status_map, data)
            raise
        # Writing the status removes the request, unless a problem may have kept it from being carried out.
        pending = {REQUEST_KEY: ca_status.write(request)} if request and status.problem else {}
        await store.put(CONFIG_MAPS, names.CA_STATUS, status_map, {STATUS_KEY: ca_status.write(status)} | pending)
        return status.problem

    async def _take_step(self, status: CaStatus, request: RotationRequest) -> CaStatus:
        """Move the rotation on by at most one step, store it, and publish its bundle. Returns `status` filled in."""
        store, now = self._store, datetime.now(UTC)
        # The bundle is read before the rotation. If a new leader publishes after this read, our own write conflicts,
        # so we cannot replace its bundle with an older one.
        published = await store.find(CONFIG_MAPS, names.TRUST_BUNDLE)
        stored = await store.find(SECRETS, names.ROTATION_SECRET) or await self._store_first_ca(published)
        before = rotation = store.open_rotation(stored)
        self.authority = before.signer
        try:
            wanted = await self._wanted_ca(request, now)
            status = replace(status, wanted=_root_ids(wanted))
            rotation = self._set_target(rotation, wanted, request)
        except CertificateError as error:
            status = replace(status, problem=str(error))  # the CA in force goes on signing for as long as it is valid
        rotation = confirm(rotation, request.confirm)
        awaited: dict[str, str] = {}
        partners: dict[str, str | None] = {}
        # A new target is stored and published before the agents' reports are read. That way nothing that an agent has
        # written can delay a revocation.
        is_published = published is not None and published.get("data") == publication(rotation.bundle, published, now)
        if _is_same_step(rotation, before) and is_published:
            awaited, partners = await self._awaited_nodes(rotation, now), await self._partners.awaited(rotation)
            rotation = advance(rotation, awaiting=bool(awaited), now=now, federated=bool(partners))
            if partners and rotation.successor is None:
                log.warning("partners no longer awaited", reason="the old CA is about to expire", partners=[*partners])
        await store.save_rotation(stored, rotation)
        self.authority = rotation.signer
        await store.put(CONFIG_MAPS, names.TRUST_BUNDLE, published, publication(rotation.bundle, published, now))
        if not _is_same_step(rotation, before):
            revoked = sorted(rotation.revoked - before.revoked)
            log.info("root rotation", step=rotation.step.value, signing=root_id(rotation.signer.root), revoked=revoked)
            awaited, partners = await self._awaited_nodes(rotation, now), await self._partners.awaited(rotation)
        if partners:
            polling = {name: reason for name, reason in partners.items() if reason}
            deadline = f"{partners_deadline(rotation):%FT%TZ}"
            status = replace(status, partners=tuple(partners), polling=polling, deadline=deadline)
        roots, revoked = ca_status.describe_roots(rotation), sorted(rotation.revoked)
        return replace(status, step=rotation.step, roots=roots, revoked=tuple(revoked), awaited=awaited)

    async def _awaited_nodes(self, rotation: Rotation, now: datetime) -> dict[str, str]:
        if rotation.step is RotationStep.STEADY:
            return {}
        return await awaited_nodes(self._api, self._store.namespace, rotation, now)

    async def _store_first_ca(self, published: Json | None) -> Json:
        """Put a CA in force when none is stored, and return the Secret that holds it.

        If a bundle has been published already, the CA's root must be in it. Any other root would cut every connection.
        """
        store, bundle = self._store, None
        secret = await store.find(SECRETS, store.wanted_name)
        remedy = f"Restore the Secret, or delete ConfigMap {names.TRUST_BUNDLE} to start again and cut every connection"
        if secret is None and not store.is_users_own:
            if published:
                raise CertificateError(f"Secret {names.CA_SECRET} has gone, and agents still trust its root. {remedy}")
            secret = await self._make_root(None, "there was none")
        wanted = store.open_wanted(secret)
        with suppress(ValueError):
            bundle = read_bundle(store.trust_domain, published or {})
        try:
            return await store.save_rotation(None, begin(wanted, bundle))
        except CertificateError as error:
            problem = f"Secret {store.wanted_name} cannot be used as the CA: {error}"
            raise CertificateError(f"{problem}. {remedy}" if published else problem) from None

    async def _wanted_ca(self, request: RotationRequest, now: datetime) -> CertificateAuthority:
        """Load the wanted CA. If it is the issuer's own, first replace it if that was requested or is due."""
        store = self._store
        secret = await store.find(SECRETS, store.wanted_name)
        if not store.is_users_own:
            present = None
            with suppress(CertificateError):
                present = store.open_wanted(secret)
            if request.replace == _root_ids(present):
                secret = await self._make_root(secret, "it was asked for")
            elif present and is_due(present, now):
                secret = await self._make_root(secret, "the last one is near its end")
        return store.open_wanted(secret)

    async def _make_root(self, found: Json | None, reason: str) -> Json:
        secret = await self._store.save_new_root(found)
        log.info("root created", secret=names.CA_SECRET, reason=reason)
        return secret

    def _set_target(self, rotation: Rotation, wanted: CertificateAuthority, request: RotationRequest) -> Rotation:
        try:
            return set_target(rotation, wanted, request.revoke, datetime.now(UTC))
        except CertificateError as error:
            raise CertificateError(f"Secret {self._store.wanted_name} cannot be used as the CA: {error}") from None


def _is_same_step(one: Rotation, other: Rotation) -> bool:
    return one.step is other.step and one.bundle == other.bundle


def _root_ids(authority: CertificateAuthority | None) -> tuple[str, ...]:
    return tuple(map(root_id, authority.bundle.roots)) if authority else ()
