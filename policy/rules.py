"""The one rule model into which every policy API is read."""

from collections.abc import Iterable
from enum import Enum, auto

from msgspec import Struct

from policy.flow import Direction, Endpoint
from policy.objects import Ref
from policy.peers import DomainName, LocalIdentities, Peer, Pods
from policy.ports import Port


class Tier(Enum):
    """The group of policies that a policy is evaluated with. policy.steps says when each tier is consulted."""

    ADMIN = auto()  # AdminNetworkPolicy, and ClusterNetworkPolicy with `tier: Admin`
    NETWORK = auto()  # NetworkPolicy
    CLUSTER_IDENTITY = auto()  # ClusterIdentityPolicy
    IDENTITY = auto()  # IdentityPolicy
    ANNOTATION = auto()  # Open or Closed, on a Namespace or a Service
    BASELINE = auto()  # ClusterNetworkPolicy with `tier: Baseline`, and BaselineAdminNetworkPolicy


class Action(Enum):
    """What a rule does with a flow that it matches."""

    ALLOW = auto()
    DENY = auto()
    PASS = auto()  # leave this tier with no answer


class Rule(Struct, frozen=True):
    """Matches a flow to one of its ports whose peer is one of its peers, and none of its exceptions."""

    name: str
    action: Action
    peers: tuple[Peer, ...]
    ports: tuple[Port, ...] | None = None  # None: every port of every protocol
    exceptions: tuple[Peer, ...] = ()
    # On TCP into an enrolled pod, peers that are named by identity count only if they show a certificate.
    demands_certificate: bool = False


class Subject(Struct, frozen=True):
    """The pods that a policy applies to."""

    any_of: tuple[Pods | LocalIdentities, ...]
    except_namespaces: tuple[str, ...] = ()

    def matches(self, end: Endpoint) -> bool:
        return (
            end.pod is not None
            and end.pod.ref.namespace not in self.except_namespaces
            and any(selection.matches(end) for selection in self.any_of)
        )


class Policy(Struct, frozen=True):
    """A policy of any kind. `ref` names the object that it was read from."""

    ref: Ref
    tier: Tier
    subject: Subject
    ingress: tuple[Rule, ...] = ()
    egress: tuple[Rule, ...] = ()
    priority: int = 0  # the lowest goes first
    # The directions in which the subject is denied whatever no rule allows: a NetworkPolicy's `policyTypes`, an
    # IdentityPolicy's `isolate`, or a ClusterIdentityPolicy's `defaultDeny`. Each takes effect at a different step.
    isolates: tuple[Direction, ...] = ()
    audit_only: bool = False  # `mode: Audit`

    @property
    def rank(self) -> tuple[int, str, str]:
        """The policy's place within its tier. Ties go by name, so that all nodes agree."""
        return self.priority, self.ref.name, self.ref.kind

    @property
    def has_domain_names(self) -> bool:
        return any(isinstance(peer, DomainName) for rule in self.egress for peer in rule.peers)

    def rules(self, direction: Direction) -> tuple[Rule, ...]:
        return self.ingress if direction is Direction.INGRESS else self.egress


def ties(policies: Iterable[Policy]) -> dict[Ref, Ref]:
    """Map each Admin or Baseline policy that loses a tie in priority to the policy that wins it."""
    winners: dict[tuple[Tier, int], Ref] = {}
    ranked = [policy for policy in policies if policy.tier in (Tier.ADMIN, Tier.BASELINE)]
    ranked.sort(key=lambda policy: policy.rank)
    firsts = {policy.ref: winners.setdefault((policy.tier, policy.priority), policy.ref) for policy in ranked}
    return {ref: first for ref, first in firsts.items() if first != ref}
