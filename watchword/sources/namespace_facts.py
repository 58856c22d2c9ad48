"""What a tenant has read of one namespace, and whether its excerpt can be relied on."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from identity.svid import CertificateError
from policy.objects import Namespace
from watchword.kube.excerpt import STALE_AFTER, Excerpt, ExcerptHeartbeat
from watchword.sources.excerpts import addresses_in, installation_of, manifests_in
from watchword.sources.files import FileFinding, Manifest

_ASK = "ask the cluster's administrator to run watchword status"


class NamespaceFacts(NamedTuple):
    """One namespace's own objects, and what the issuer tells it about the rest of the cluster."""

    name: str
    manifests: Sequence[Manifest]  # with the Namespace itself
    excerpt: Excerpt | None = None
    doubt: str | None = None  # why the excerpt is missing, or may not be true now
    findings: Sequence[FileFinding] = ()  # what is wrong with the objects
    unlisted: Sequence[FileFinding] = ()

    @property
    def namespace(self) -> Namespace:
        return next(found for found, _ in self.manifests if isinstance(found, Namespace))

    def with_report(self, report: dict[str, Any] | None) -> "NamespaceFacts":
        """With the excerpt in this NamespaceReport. It is in doubt until `with_heartbeat` has been called too."""
        stored = ((report or {}).get("spec") or {}).get("excerpt")
        if stored is None:
            return self._replace(
                doubt=f"is missing, as it is for a few seconds in a new namespace; if that lasts, {_ASK}"
            )
        try:
            excerpt = msgspec.convert(stored, Excerpt)
            # The objects are made here only to find out now whether they can be.
            settings = excerpt.settings
            installation_of(settings).cluster_of(()), list(manifests_in(excerpt, self.name))
            addresses_in((*settings.pod_networks, *settings.frontend_networks, *settings.endpoint_networks))
        except (ValueError, CertificateError) as error:
            return self._replace(doubt=f"cannot be read ({error}); use the same version of watchword as the cluster")
        return self._replace(excerpt=excerpt, doubt=f"may be out of date, since no issuer vouches for it; {_ASK}")

    def with_heartbeat(self, heartbeat: ExcerptHeartbeat | None, now: datetime) -> "NamespaceFacts":
        if self.excerpt is None or heartbeat is None:
            return self
        document = next(document for found, document in self.manifests if isinstance(found, Namespace))
        doubt = None
        if abs(now - heartbeat.time) > STALE_AFTER:
            doubt = (
                f"may be out of date, since the issuer last checked it at {heartbeat.time:%FT%TZ}; compare this"
                f" machine's clock with the cluster's, or {_ASK}"
            )
        elif not heartbeat.vouches_for(document["metadata"].get("uid", "")):
            doubt = f"is out of date, and the issuer has yet to write it; if that lasts, {_ASK}"
        elif self.excerpt.namespace_labels != self.namespace.labels:
            doubt = "was written before the Namespace's labels changed; try again in a few seconds"
        elif self.excerpt.policies is None:
            doubt = "has no room for the cluster-wide policies that apply here"
        return self._replace(doubt=doubt)

    def doubts(self) -> list[FileFinding]:
        """The doubt as a warning, if there is one."""
        place = f"NamespaceReport {self.name}/watchword"
        return [FileFinding(place, None, None, self.doubt, warning=True)] if self.doubt else []
