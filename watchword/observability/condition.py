"""An agent's health, as plain values.

`watchword.agent.health` produces a `Condition`. The agent exports it as metrics, and writes it as JSON to its Lease,
from where `watchword status` reads it.
"""

from collections.abc import Mapping
from datetime import datetime
from itertools import islice
from typing import Annotated, Self

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from watchword.errors import printable

_MAX_TEXT_LENGTH = 300
_MAX_ENTRIES = 5
_MAX_KINDS = 20
_MAX_QUARANTINE_POLICIES = 200  # two for each ServiceAccount
# In seconds. This is longer than one pass of the reconciler takes in the largest cluster.
_MAX_HEALTHY_BACKLOG = 10.0

Count = Annotated[int, Meta(ge=0, le=1 << 32)]
Moment = Annotated[datetime, Meta(tz=True)]


class HealthIssue(Struct, frozen=True):
    """Something that is wrong, and what to do about it."""

    problem: str
    cure: str = ""  # empty if `problem` already says what to do

    def abridged(self) -> Self:
        return type(self)(_clip(self.problem), _clip(self.cure))


class NamedCount(Struct, frozen=True):
    """A count of things, such as pods, with their names and a remark on each.

    A report has room for only a few `entries`, but `total` always counts all of them.
    """

    total: Count = 0
    entries: dict[str, str] = {}

    @classmethod
    def of(cls, entries: Mapping[str, str]) -> Self:
        return cls(len(entries), dict(sorted(entries.items())))

    @property
    def omitted(self) -> int:
        return self.total - len(self.entries)

    def abridged(self, most: int = _MAX_ENTRIES) -> Self:
        return type(self)(self.total, {_clip(name): _clip(text) for name, text in islice(self.entries.items(), most)})


class Condition(Struct, frozen=True, kw_only=True, rename="camel"):
    """Everything that an agent reports about itself.

    A command may read the report of an older or newer agent. So never rename a field, and give a new one a default.
    """

    node: str
    version: str
    relay: str  # "native" or "python"
    observing: bool = False  # the node table only logs what it would deny
    unready: HealthIssue | None = None  # why the agent is not ready
    warnings: tuple[HealthIssue, ...] = ()
    stale: bool = False  # changes from the API server are known to be delayed, or cannot be read
    # Seconds from a change's arrival to the end of the pass that enforced it, or `backlog` if that is more.
    policy_lag: float = 0.0
    backlog: float = 0.0  # seconds for which the oldest change that is not enforced yet has waited
    enrolled_pods: Count = 0
    failed_pods: NamedCount = NamedCount()  # enrolled but not captured, with the reason
    uncovered_pods: NamedCount = NamedCount()  # running, but their network namespace was not found, with the reason
    pods_with_own_rules: NamedCount = NamedCount()  # with the names of their own nftables tables
    unclaimed_addresses: NamedCount = NamedCount()  # the node's own that other nodes do not know, with the reason
    plaintext_connections: Count = 0  # into enrolled pods, at the last count
    plaintext_pods: NamedCount = NamedCount()  # with how many such connections each has, and from whom
    identities_at_risk: NamedCount = NamedCount()  # with no certificate, or one that is overdue for renewal
    leaf_expiry: Moment | None = None  # when the first of the node's certificates expires
    root_expiry: Moment | None = None  # when the signing root expires
    # The quarantine policies in force, each with its stamp. None unless the reconciler's last pass succeeded.
    quarantines: NamedCount | None = None
    stale_kinds: tuple[str, ...] = ()  # the kinds whose changes are delayed
    bypassed_pods: NamedCount = NamedCount()  # with the paths on which their traffic goes round the node table
    untested_pods: NamedCount = NamedCount()  # with the paths that the self-test could not test, and why
    pods_with_other_interfaces: NamedCount = NamedCount()  # with those interfaces, which are not policed
    pods_started_without_plugin: NamedCount = NamedCount()  # with the time at which each started
    unenrolled_runtime_pods: NamedCount = NamedCount()  # with the RuntimeClass that keeps each out of the mesh
    cni_config_rewritten: bool = False  # another program keeps taking the CNI plugin out of the chain
    unreadable_kinds: tuple[str, ...] = ()  # the kinds that are served only in API versions that the agent cannot read
    kernel_fallbacks: NamedCount = NamedCount()  # the options that the kernel lacks, with what happens without each
    pod_tables: NamedCount = NamedCount()  # the pods that have a pod table, with the reason
    failed_pod_tables: NamedCount = NamedCount()  # the pods whose table could not be written, with the reason
    impaired_pod_tables: NamedCount = NamedCount()  # the pods whose table is in force, with what does not work
    # The pods whose table denies a whole Service because policy allows only some of its endpoints, with those Services.
    mixed_frontends: NamedCount = NamedCount()
    pods_with_network_capabilities: NamedCount = NamedCount()  # of those that have a pod table, with the capabilities
    other_mesh_pods: NamedCount = NamedCount()  # labelled for Watchword, with the mesh that has them instead
    pods_in_both_meshes: NamedCount = NamedCount()  # enrolled, with Istio's annotation

    @property
    def ready(self) -> bool:
        return self.unready is None

    @property
    def behind(self) -> bool:
        """Whether a change has waited too long to be enforced."""
        return self.backlog > _MAX_HEALTHY_BACKLOG

    def abridged(self) -> Self:
        """A copy that is safe to print, and whose size is bounded however much is wrong."""
        counts = {name: value for name, value in asdict(self).items() if isinstance(value, NamedCount)}
        counts.pop("quarantines", None)
        return replace(
            self,
            version=_clip(self.version),
            relay=_clip(self.relay),
            unready=self.unready and self.unready.abridged(),
            warnings=tuple(warning.abridged() for warning in self.warnings[:_MAX_ENTRIES]),
            quarantines=self.quarantines and self.quarantines.abridged(_MAX_QUARANTINE_POLICIES),
            stale_kinds=tuple(map(_clip, self.stale_kinds[:_MAX_KINDS])),
            unreadable_kinds=tuple(map(_clip, self.unreadable_kinds[:_MAX_KINDS])),
            **{name: count.abridged() for name, count in counts.items()},
        )


def _clip(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _MAX_TEXT_LENGTH else text[: _MAX_TEXT_LENGTH - 3] + "..."
