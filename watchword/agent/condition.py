"""How an agent is doing, as plain values. `examiner` produces them."""

from collections.abc import Mapping
from datetime import datetime
from typing import Self

from msgspec import Struct


class Concern(Struct, frozen=True):
    problem: str
    cure: str = ""  # empty if the problem's own words give it


class Listing(Struct, frozen=True):
    """Names, each with a remark. A report has room for only a few of them, but `total` counts all."""

    total: int = 0
    entries: dict[str, str] = {}

    @classmethod
    def of(cls, entries: Mapping[str, str]) -> Self:
        return cls(len(entries), dict(sorted(entries.items())))

    @property
    def omitted(self) -> int:
        return self.total - len(self.entries)


class Condition(Struct, frozen=True, kw_only=True, rename="camel"):
    """Agents and commands of different versions meet, so a field that is added needs a default."""

    node: str
    version: str
    relay: str
    observing: bool = False
    unready: Concern | None = None
    warnings: tuple[Concern, ...] = ()
    stale: bool = False  # news from the API server is known to be held up
    # Seconds from a change's arrival to the end of the pass that enforced it, or `backlog` if that is more.
    policy_lag: float = 0.0
    backlog: float = 0.0  # seconds for which the oldest change that is not enforced yet has waited
    enrolled_pods: int = 0
    failed_pods: Listing = Listing()  # enrolled, but not captured: why
    uncovered_pods: Listing = Listing()  # running, but their network namespace was not found: why
    pods_with_own_rules: Listing = Listing()  # their tables
    plaintext_connections: int = 0  # into enrolled pods, at the last count
    plaintext_pods: Listing = Listing()  # how many each has, and from whom
    identities_at_risk: Listing = Listing()  # with no certificate, or one that is overdue for renewal
    leaf_expiry: datetime | None = None  # the soonest
    root_expiry: datetime | None = None
    quarantines: Listing = Listing()  # the quarantine policies in force: the stamp of each

    @property
    def ready(self) -> bool:
        return self.unready is None
