"""What is amiss with a foreign trust domain's roots, as `check`, `status` and the issuer all say it."""

from datetime import datetime

from identity.bundle import TrustBundle
from watchword.wording import some_of


def expiry_notice(bundle: TrustBundle, now: datetime) -> str | None:
    if not (expired := bundle.expired(now)):
        return None
    times = some_of([f"{root.not_valid_after_utc:%FT%TZ}" for root in expired])
    if len(expired) == len(bundle.roots):
        return f"every root has expired, at {times}, so none of this domain's identities is trusted"
    return f"{len(expired)} of its {len(bundle.roots)} roots expired, at {times}"
