"""Answering the certificate requests that name Watchword's signer."""

import base64
from collections.abc import Collection
from datetime import timedelta
from http import HTTPStatus

import structlog
import trio

from identity.authority import CertificateAuthority
from identity.bundle_text import to_pem
from identity.svid import CertificateError
from policy.objects import Ref
from watchword.issuer.ca_controller import CaController
from watchword.issuer.review import RefusalError, review
from watchword.issuer.staleness import Staleness
from watchword.kube import names
from watchword.kube.api import Api, ApiError, Json
from watchword.kube.resources import SIGNING_REQUESTS
from watchword.kube.watch import Watch

_MAX_CONCURRENT_REQUESTS = 8
_RETRY_INTERVAL = 1.0
# An agent keeps waiting for the same request, so even a request that raised an unexpected exception is tried again.
_RETRY_DELAY_AFTER_BUG = 30.0

log = structlog.get_logger()


class SigningController:
    """Approves and signs each pending request that passes `review`, and denies the others.

    `custodian` is the controller that holds the CA. While it has none, requests wait.
    """

    def __init__(
        self,
        api: Api,
        custodian: CaController,
        system_namespace: str,
        lifetime: timedelta,
        staleness: Staleness | None = None,
        unenrolled_runtime_classes: Collection[str] = (),
        with_bundle_server: bool = False,
    ) -> None:
        self._with_bundle_server = with_bundle_server
        self._staleness = staleness or Staleness()
        self._unenrolled_runtime_classes = unenrolled_runtime_classes
        self._api = api
        self._ca_controller = custodian
        self._system_namespace = system_namespace
        self._lifetime = lifetime
        self._limiter = trio.CapacityLimiter(_MAX_CONCURRENT_REQUESTS)

    async def answer_requests(self) -> None:
        in_progress: set[Ref] = set()

        async def handle(ref: Ref) -> None:
            await self._answer_with_retries(ref.name)
            in_progress.remove(ref)

        def on_changes(changes: dict[Ref, bool | None]) -> None:
            for ref in [ref for ref, pending in changes.items() if pending and ref not in in_progress]:
                in_progress.add(ref)
                nursery.start_soon(handle, ref)

        watch = Watch(self._api, SIGNING_REQUESTS, _is_pending, on_changes, selector=f"spec.signerName={names.SIGNER}")
        with self._staleness.tracking([watch]):
            async with trio.open_nursery() as nursery:
                await watch.run()

    async def _answer_with_retries(self, name: str) -> None:
        while True:
            try:
                async with self._limiter:
                    authority = self._ca_controller.authority
                    if authority:
                        return await self._answer(name, authority)
            except (ApiError, CertificateError) as error:
                if isinstance(error, ApiError) and error.status == HTTPStatus.NOT_FOUND:
                    return None
                log.warning("request not answered yet", request=name, reason=str(error))
            except Exception:  # otherwise one bad request would crash each new leader in turn
                log.exception("request not answered", request=name)
                await trio.sleep(_RETRY_DELAY_AFTER_BUG)
            await trio.sleep(_RETRY_INTERVAL)

    async def _answer(self, name: str, authority: CertificateAuthority) -> None:
        request = await self._api.call("GET", SIGNING_REQUESTS.path(name=name))
        if not _is_pending(request):
            return
        # A request that someone else has approved is reviewed like any other. But Kubernetes does not allow Denied
        # beside Approved, so its refusal is recorded as Failed.
        approved = "Approved" in _conditions(request)
        try:
            grant = await review(
                self._api,
                request["spec"],
                self._system_namespace,
                authority.bundle.trust_domain,
                self._unenrolled_runtime_classes,
                self._with_bundle_server,
            )
        except RefusalError as refusal:
            await self._add_condition(request, "Failed" if approved else "Denied", refusal.reason, str(refusal))
            log.warning("request refused", request=name, requester=request["spec"].get("username"), reason=str(refusal))
            return
        requested_lifetime = timedelta(
            seconds=request["spec"].get("expirationSeconds") or self._lifetime.total_seconds()
        )
        leaf = authority.issue(grant.identity, grant.key, min(requested_lifetime, self._lifetime))
        if not approved:
            request = await self._add_condition(
                request, "Approved", "PodOnNode", f"{grant.identity} runs on {grant.node}"
            )
        chain = to_pem([leaf, *authority.intermediates]).encode()
        request["status"]["certificate"] = base64.b64encode(chain).decode()
        await self._api.call("PUT", f"{SIGNING_REQUESTS.path(name=name)}/status", request)
        log.info("certificate signed", identity=str(grant.identity), node=grant.node, serial=f"{leaf.serial_number:x}")

    async def _add_condition(self, request: Json, kind: str, reason: str, message: str) -> Json:
        condition = {"type": kind, "status": "True", "reason": reason, "message": message}
        request.setdefault("status", {}).setdefault("conditions", []).append(condition)
        path = SIGNING_REQUESTS.path(name=request["metadata"]["name"])
        return await self._api.call("PUT", f"{path}/{'status' if kind == 'Failed' else 'approval'}", request)


def _is_pending(request: Json) -> bool:
    return "certificate" not in request.get("status", {}) and _conditions(request).isdisjoint({"Denied", "Failed"})


def _conditions(request: Json) -> set[str]:
    return {condition["type"] for condition in request.get("status", {}).get("conditions", ())}
