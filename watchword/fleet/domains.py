"""The foreign trust domains, as `watchword status` shows them."""

from datetime import datetime
from typing import Self

from msgspec import Struct

from identity.bundle import TrustBundle
from policy.objects import TrustDomain
from policy.readers.document import read_document
from watchword.analysis.ranges import networks_of
from watchword.kube import names
from watchword.kube.api import Json
from watchword.wording import expiry_notice


class Partner(Struct, frozen=True, rename="camel"):
    """A summary of one TrustDomain. Its fields are those of `trustDomains` in `watchword status -o json`."""

    name: str
    networks: list[str]
    accepted: bool | None  # None if no issuer has written the Accepted condition
    message: str  # of the Accepted condition
    valid_roots: int
    root_expiry: datetime | None  # when the last of its roots expires
    expired: str | None  # a sentence on the roots that have expired, if any have
    fetch_problem: str | None = None  # why the last poll of its bundle endpoint failed, and since when polls have
    label_problem: str | None = None  # which pods lack Istio's tunnel label, or keep it, and why

    @classmethod
    def of(cls, document: Json, now: datetime) -> Self:
        name, domain = document["metadata"]["name"], read_document(document).object
        bundle, networks = TrustBundle(name, ()), []
        if isinstance(domain, TrustDomain):
            bundle, networks = domain.bundle, list(map(str, networks_of(domain.networks)))
        accepted = _condition(document, "Accepted")
        return cls(
            name,
            networks,
            accepted=accepted.get("status") == "True" if accepted else None,
            message=accepted.get("message", ""),
            valid_roots=len(bundle.roots) - len(bundle.expired(now)),
            root_expiry=max((root.not_valid_after_utc for root in bundle.roots), default=None),
            expired=expiry_notice(bundle, now),
            fetch_problem=_problem(_condition(document, names.BUNDLE_FETCHED)),
            label_problem=_problem(_condition(document, names.PODS_LABELLED)),
        )


def _condition(document: Json, kind: str) -> Json:
    conditions = (document.get("status") or {}).get("conditions") or ()
    return next((condition for condition in conditions if condition.get("type") == kind), {})


def _problem(condition: Json) -> str | None:
    if condition.get("status") != "False":
        return None
    return f"{condition.get('message')} (failing since {condition.get('lastTransitionTime')})"
