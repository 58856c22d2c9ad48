"""The formats of the objects through which the issuer, the agents and the bundle server talk.

The issuer publishes the trust bundle in a ConfigMap. Each agent reports in a Lease which bundle it uses, so that the
issuer knows when a rotation may go on. The report also carries the agent's condition, for `watchword status`. The
bundle server likewise records in a ConfigMap which roots each partner has fetched.
"""

import hashlib
import re
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import NamedTuple, Self

from cryptography import x509

from identity.bundle import TrustBundle
from identity.bundle_endpoint import fingerprint
from identity.bundle_text import to_pem
from identity.spiffe import check_trust_domain
from watchword.kube.api import Json

_ROOTS, _RETIRED, _SIGNING = "ca.crt", "retired.crt", "signing.crt"
_TRUST_DOMAIN, _SEQUENCE = "trustDomain", "sequence"
_BUNDLE, _RENEWED, _CONDITION = "watchword.dev/bundle", "watchword.dev/renewed", "watchword.dev/condition"

# An agent reports at least this often. That shows the issuer that the agent still works, and so must be waited for in
# a rotation, even if its kubelet has died and its Node looks dead.
HEARTBEAT = timedelta(minutes=1)


def from_pem(text: str) -> tuple[x509.Certificate, ...]:
    return tuple(x509.load_pem_x509_certificates(text.encode())) if text else ()


def write_bundle(bundle: TrustBundle) -> dict[str, str]:
    """The bundle as the data of a ConfigMap."""
    signing = [bundle.signing] if bundle.signing else []
    return {_ROOTS: to_pem(bundle.roots), _RETIRED: to_pem(bundle.retired), _SIGNING: to_pem(signing)}


def read_bundle(trust_domain: str, config_map: Json) -> TrustBundle:
    """Read the bundle from its ConfigMap. Raises ValueError if it is empty or malformed."""
    data = config_map.get("data") or {}
    roots, retired, signing = (from_pem(data.get(key, "")) for key in (_ROOTS, _RETIRED, _SIGNING))
    if not roots:
        raise ValueError(f"{_ROOTS} holds no PEM certificate")
    return TrustBundle(trust_domain, roots, retired, next((root for root in signing if root in roots), None))


def publication(bundle: TrustBundle, published: Json | None, now: datetime) -> dict[str, str]:
    """The data that the issuer publishes: the bundle, and the name and sequence number that other trust domains need.

    The sequence number rises whenever the trusted or retired roots differ from those in `published`. It is taken from
    the clock, so it rises even if the ConfigMap with the last one was lost.
    """
    data, before = write_bundle(bundle), (published or {}).get("data") or {}
    sequence = _sequence_in(before)
    if not sequence or any(before.get(key, "") != data[key] for key in (_ROOTS, _RETIRED)):
        sequence = max(sequence + 1, int(now.timestamp()))
    return data | {_TRUST_DOMAIN: bundle.trust_domain, _SEQUENCE: str(sequence)}


def read_publication(config_map: Json) -> tuple[TrustBundle, int]:
    """Read the bundle and its sequence number. Raises ValueError if either is missing or malformed."""
    data = config_map.get("data") or {}
    sequence = _sequence_in(data)
    if not sequence:
        raise ValueError("it has no sequence, so the issuer is older than this command")
    return read_bundle(check_trust_domain(data.get(_TRUST_DOMAIN, "")), config_map), sequence


def _sequence_in(data: dict[str, str]) -> int:
    text = data.get(_SEQUENCE, "")
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else 0


def fetch_record(roots: Iterable[x509.Certificate]) -> str:
    """The record of one partner's last fetch, which is stored under its name."""
    return " ".join(map(fingerprint, roots))


def has_fetched(config_map: Json, partner: str, root: x509.Certificate) -> bool:
    return fingerprint(root) in str((config_map.get("data") or {}).get(partner, "")).split()


def digest_of(bundle: TrustBundle) -> str:
    return hashlib.sha256("\0".join(write_bundle(bundle).values()).encode()).hexdigest()


class AgentReport(NamedTuple):
    """What an agent says about itself. It is stored in a Lease that only the agent of that node can write."""

    bundle: str  # the digest of the trust bundle that the agent uses
    renewed: bool  # whether every certificate in use is from that bundle's signing root
    time: datetime
    condition: str = ""  # the agent's `Condition` as JSON, which the issuer never reads

    def to_lease(self, metadata: Json) -> Json:
        annotations = {_BUNDLE: self.bundle, _RENEWED: str(self.renewed).lower(), _CONDITION: self.condition}
        return {"metadata": metadata | {"annotations": annotations}, "spec": {"renewTime": f"{self.time:%FT%T.%fZ}"}}

    @classmethod
    def from_lease(cls, lease: Json) -> Self | None:
        """Returns None if the Lease holds no valid report."""
        try:
            annotations = lease["metadata"]["annotations"]
            time = datetime.fromisoformat(lease["spec"]["renewTime"])
            return cls(annotations[_BUNDLE], annotations[_RENEWED] == "true", time, annotations.get(_CONDITION, ""))
        except (KeyError, TypeError, ValueError):
            return None
