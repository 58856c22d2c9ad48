"""The format of what the issuer tells a namespace's tenants about the rest of the cluster.

A tenant may read only their own namespace, but its verdicts also depend on the installation's settings and on
cluster-wide policies. So the issuer's leader writes an Excerpt of those to `spec.excerpt` of each NamespaceReport.

An excerpt is written only when it changes, so its age says nothing. Instead the leader renews one Lease, which everyone
may read, for as long as it keeps the excerpts up to date.
"""

from datetime import datetime, timedelta
from typing import Any, Literal, NamedTuple, Self

from msgspec import Struct

from policy.flow import Direction
from policy.ports import Protocol
from policy.selectors import EVERYTHING, Selector

HEARTBEAT_LEASE = "watchword-namespace-reports"
HEARTBEAT_INTERVAL = timedelta(seconds=20)
STALE_AFTER = timedelta(seconds=90)  # long enough for another replica to take over and list the cluster
WITHHELD = "(withheld)"  # in place of the name of a policy or rule that is only about other namespaces

_OUTDATED, _ALL = "watchword.dev/outdated", "*"
_MAX_OUTDATED = 500


class _Part(Struct, frozen=True, omit_defaults=True, rename="camel", forbid_unknown_fields=True):
    """A later version's field could change a verdict. So an excerpt with an unknown one counts as unreadable."""


class PeerExcerpt(_Part, frozen=True):
    """A peer of a rule, or a selection of a subject. `pods` and `serviceAccount` are of the report's own namespace."""

    kind: Literal[
        "pods",
        "allPods",
        "serviceAccount",  # with no name, every one
        "service",  # named as NAMESPACE/NAME
        "identity",
        "trustDomain",
        "networks",
        "cidr",  # like `networks`, for peers that have no identity
        "domainName",
        "group",
        "nodes",
        "listedNodes",
        "withheldPods",
        "withheldService",
        "withheldNodes",
    ]
    name: str = ""
    selector: Selector = EVERYTHING
    networks: tuple[str, ...] = ()


class PortExcerpt(_Part, frozen=True):
    """A range of ports, or a named port."""

    protocol: Protocol | None = None
    first: int = 0
    last: int = 0
    name: str = ""


class RuleExcerpt(_Part, frozen=True):
    """A rule, with a withheld peer in place of those that name something outside the namespace."""

    name: str
    action: Literal["allow", "deny", "pass"]
    peers: tuple[PeerExcerpt, ...] = ()
    ports: tuple[PortExcerpt, ...] | None = None
    exceptions: tuple[PeerExcerpt, ...] = ()
    demands_certificate: bool = False


class PolicyExcerpt(_Part, frozen=True):
    """A cluster-wide policy, as far as it applies to the namespace's pods."""

    kind: str
    name: str
    tier: Literal["admin", "cluster_identity", "baseline"]
    subject: tuple[PeerExcerpt, ...]
    ingress: tuple[RuleExcerpt, ...] = ()
    egress: tuple[RuleExcerpt, ...] = ()
    isolates: tuple[Direction, ...] = ()
    audit_only: bool = False


class DomainExcerpt(_Part, frozen=True):
    """A TrustDomain, as it is in force."""

    name: str
    networks: tuple[str, ...] = ()
    ambient: bool = False
    root: str = ""  # one of its trusted roots as PEM, if it has any


class SettingsExcerpt(_Part, frozen=True):
    """What is the same for every namespace.

    The three lists of networks are rounded outwards. They say where an address may be, and never where it is.
    """

    system_namespace: str
    trust_domain: str
    kubelet_only: bool = False
    shared_trust_domain: bool = False
    unenrolled_runtime_classes: tuple[str, ...] = ()
    dns_services: tuple[str, ...] = ()
    dns_resolvers: tuple[str, ...] = ()
    trust_domains: tuple[DomainExcerpt, ...] = ()
    pod_networks: tuple[str, ...] = ()  # pods, and the addresses that nodes claim
    frontend_networks: tuple[str, ...] = ()  # nodes, Services and load balancers, which may translate a connection
    endpoint_networks: tuple[str, ...] = ()  # the endpoints of Services


class NodeExcerpt(_Part, frozen=True):
    """What is wrong on a node that runs some of the namespace's pods. A node with nothing wrong has none."""

    name: str
    agentless: bool = False  # it can run no agent
    problem: str = ""  # why its agent has no usable report
    flags: tuple[str, ...] = ()  # of unready, observing, stale, behind, cni_config_rewritten and warnings
    pods: dict[str, dict[str, str]] = {}  # by the field of the agent's Condition, the namespace's own entries in it
    truncated: tuple[str, ...] = ()  # the fields in which the agent had no room to name every pod


class Excerpt(_Part, frozen=True):
    """All that one namespace is told."""

    settings: SettingsExcerpt
    namespace_labels: dict[str, str] = {}  # those for which `policies` were chosen
    policies: tuple[PolicyExcerpt, ...] | None = ()  # in the order in which they apply. None: there was no room
    backs_other_services: bool = False  # a Service of another namespace has one of this one's pods as an endpoint
    nodes: tuple[NodeExcerpt, ...] = ()


class ExcerptHeartbeat(NamedTuple):
    """The leader's word that the excerpts were up to date at some time, except for some namespaces'."""

    time: datetime
    outdated: tuple[str, ...] = ()  # the UIDs of those namespaces, which mean nothing to any other tenant

    def vouches_for(self, namespace_uid: str) -> bool:
        return {namespace_uid, _ALL}.isdisjoint(self.outdated)

    def to_lease(self) -> dict[str, Any]:
        outdated = " ".join(self.outdated) if len(self.outdated) <= _MAX_OUTDATED else _ALL
        metadata = {"name": HEARTBEAT_LEASE, "annotations": {_OUTDATED: outdated}}
        return {"metadata": metadata, "spec": {"renewTime": f"{self.time:%FT%T.%fZ}"}}

    @classmethod
    def from_lease(cls, lease: dict[str, Any]) -> Self | None:
        """Returns None if the Lease holds no heartbeat."""
        try:
            outdated = lease["metadata"]["annotations"][_OUTDATED].split()
            return cls(datetime.fromisoformat(lease["spec"]["renewTime"]), tuple(outdated))
        except (KeyError, TypeError, ValueError):
            return None
