"""The one rule model into which every policy API is read."""

from collections.abc import Iterable
from enum import Enum, auto

from msgspec import Struct

from policy.flow import Direction, Endpoint
from policy.objects import Ref
from policy.peers import LocalIdentities, Peer, Pods
from policy.ports import Port


class Tier(Enum):
    ADMIN = auto()
    NETWORK = auto()
    CLUSTER_IDENTITY = auto()
    IDENTITY = auto()
    ANNOTATION = auto()
    BASELINE = auto()


class Action(Enum):
    ALLOW = auto()
    DENY = auto()
    PASS = auto()  # leave this tier with no answer


class Rule(Struct, frozen=True):
    name: str
    action: Action
    peers: tuple[Peer, ...]
    ports: tuple[Port, ...] | None = None  # None: every port of every protocol
    exceptions: tuple[Peer, ...] = ()
    # On TCP into an enrolled pod, peers that are named by identity count only if they show a certificate.
    demands_certificate: bool = False


class Subject(Struct, frozen=True):
    any_of: tuple[Pods | LocalIdentities, ...]
    except_namespaces: tuple[str, ...] = ()

    def matches(self, end: Endpoint) -> bool:
        return (
            end.pod is not None
            and end.pod.ref.namespace not in self.except_namespaces
            and any(each.matches(end) for each in self.any_of)
        )


class Policy(Struct, frozen=True):
    ref: Ref
    tier: Tier
    subject: Subject
    ingress: tuple[Rule, ...] = ()
    egress: tuple[Rule, ...] = ()
    priority: int = 0
    # The directions in which what the policy's tier does not allow is denied. For a cluster identity policy this
    # is its default deny, which waits until every other step has had its turn.
    isolates: tuple[Direction, ...] = ()
    audit_only: bool = False

    @property
    def rank(self) -> tuple[int, str, str]:
        """The place within the tier. Ties go by name, so that all nodes agree."""
        return self.priority, self.ref.name, self.ref.kind

    def rules(self, direction: Direction) -> tuple[Rule, ...]:
        return self.ingress if direction is Direction.INGRESS else self.egress


def ties(policies: Iterable[Policy]) -> dict[Ref, Ref]:
    """Each policy that shares its tier and priority with one that goes before it, and that one."""
    winners: dict[tuple[Tier, int], Ref] = {}
    ordered = sorted((each for each in policies if each.tier in (Tier.ADMIN, Tier.BASELINE)), key=lambda p: p.rank)
    firsts = {each.ref: winners.setdefault((each.tier, each.priority), each.ref) for each in ordered}
    return {ref: first for ref, first in firsts.items() if first != ref}
