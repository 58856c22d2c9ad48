"""Telling the issuer how far this node has followed a change of root."""

from datetime import UTC, datetime
from typing import NoReturn

import structlog
import trio

from identity.keyring import Keyring
from identity.signer import Signer
from watchword.kube import names
from watchword.kube.api import Api, ApiError, Json
from watchword.kube.resources import LEASES, SELF_REVIEWS
from watchword.kube.trust import Report, digest_of

_CHECK_INTERVAL = 0.25
_RETRY_INTERVAL = 2.0
# So that the issuer waits for a working agent even if its kubelet has died.
_HEARTBEAT = 60.0
_NODE_UID_OF_TOKEN = "authentication.kubernetes.io/node-uid"

log = structlog.get_logger()


class Reporter:
    def __init__(self, api: Api, namespace: str, node: str, signer: Signer) -> None:
        self._api = api
        self._namespace = namespace
        self._node = node
        self._signer = signer
        self._metadata: Json | None = None

    async def run(self, keyring: Keyring) -> NoReturn:
        reported, next_heartbeat, complaint = None, 0.0, None
        while True:
            bundle, renewed = self._signer.bundle, keyring.is_renewed
            if bundle.roots and (reported != (bundle, renewed) or trio.current_time() >= next_heartbeat):
                try:
                    await self._send(Report(digest_of(bundle), renewed, datetime.now(UTC)))
                    reported, next_heartbeat, complaint = (bundle, renewed), trio.current_time() + _HEARTBEAT, None
                except ApiError as error:
                    reported = None  # it may have been written all the same
                    if complaint != (complaint := error.status):
                        log.warning("trust not reported", reason=str(error))
                    await trio.sleep(_RETRY_INTERVAL)
            await trio.sleep(_CHECK_INTERVAL)

    async def _send(self, report: Report) -> None:
        self._metadata = self._metadata or await self._describe_lease()
        lease = {"apiVersion": LEASES.api_version, "kind": LEASES.kind} | report.to_lease(self._metadata)
        path = LEASES.path(self._namespace, self._metadata["name"])
        await self._api.call("PATCH", path, lease, fieldManager="watchword", force="true")

    async def _describe_lease(self) -> Json:
        """The Node owns it, so that it goes when the node does."""
        question = {"apiVersion": SELF_REVIEWS.api_version, "kind": SELF_REVIEWS.kind}
        user = (await self._api.call("POST", SELF_REVIEWS.path(), question))["status"]["userInfo"]
        uids = user.get("extra", {}).get(_NODE_UID_OF_TOKEN, ())
        owners = [{"apiVersion": "v1", "kind": "Node", "name": self._node, "uid": uid} for uid in uids]
        return {"name": names.REPORT_PREFIX + self._node, "ownerReferences": owners}
