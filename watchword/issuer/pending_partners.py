"""Which federated partners a rotation still waits for, before its new root may sign.

A partner is waited for until the operator confirms that it has the root. The exception is one whose TrustDomain says
`pollsOurBundle`. That one is done once the bundle server has handed it the new root, and three refresh hints have
passed since, so that it could pass the root on to its workloads. The SPIFFE standard advises publishing a root at least
that long before it signs.

Time alone never ends the wait. A partner that missed the new root could no longer authenticate an https_spiffe
endpoint, and so would never catch up. But the standard lets a server demand no credentials, so a partner merely names
itself. Someone who fetches the bundle in its name can thus reduce the wait to the standard's, and no further.
"""

from datetime import timedelta

import trio
from cryptography import x509

from identity.rotation import Rotation, partners_deadline
from policy.objects import TrustDomain
from policy.readers.document import read_document
from watchword.kube import names
from watchword.kube.api import Api
from watchword.kube.resources import CONFIG_MAPS, TRUST_DOMAINS
from watchword.kube.trust import has_fetched

HINTS_TO_WAIT = 3


class PendingPartners:
    """`refresh_hint` is that of the cluster's bundle server, or None if it has none."""

    def __init__(self, api: Api, namespace: str, refresh_hint: timedelta | None = None) -> None:
        self._api = api
        self._namespace = namespace
        self._refresh_hint = refresh_hint
        # When each partner was first seen to have each new root. A new leader lacks this, and so waits a little longer.
        self._fetched_at: dict[tuple[str, x509.Certificate], float] = {}

    async def awaited(self, rotation: Rotation) -> dict[str, str | None]:
        """The partners that may lack the new root. Each that polls has a reason, and any other has None.

        A TrustDomain that this cluster refuses counts too, because that domain may still trust this cluster.
        """
        if rotation.successor is None or partners_deadline(rotation) is None:
            self._fetched_at = {}
            return {}
        documents = await self._api.every(TRUST_DOMAINS)
        awaited: dict[str, str | None] = dict.fromkeys(sorted(document["metadata"]["name"] for document in documents))
        if self._refresh_hint is None:
            return awaited
        fetches = await self._api.find(CONFIG_MAPS.path(self._namespace, names.BUNDLE_FETCHES)) or {}
        domains = (read_document(document).object for document in documents)
        polling = [domain.ref.name for domain in domains if isinstance(domain, TrustDomain) and domain.polls_our_bundle]
        root, now = rotation.successor.root, trio.current_time()
        self._fetched_at = {
            (name, root): self._fetched_at.get((name, root), now)
            for name in polling
            if has_fetched(fetches, name, root)
        }
        delay = HINTS_TO_WAIT * self._refresh_hint.total_seconds()
        for name in polling:
            if (name, root) not in self._fetched_at:
                awaited[name] = f"it has not fetched the new root from a URL that ends in /?partner={name}"
            elif now < self._fetched_at[name, root] + delay:
                awaited[name] = f"it has fetched the new root, and gets {delay:g} s to pass it on"
            else:
                del awaited[name]
        return awaited
