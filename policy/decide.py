"""The decision order. The nftables compiler is its only other statement, and is tested against this one."""

from collections.abc import Sequence
from enum import StrEnum

from msgspec import Struct

from policy.cluster import Cluster
from policy.flow import Direction, Flow
from policy.matching import rule_matches
from policy.objects import Mesh, Ref
from policy.rules import Action, Policy, Rule, Tier


class Step(StrEnum):
    SELF = "self"
    NODE = "node"
    ADMIN = "admin"
    NETWORK_POLICY = "network-policy"
    CLUSTER_IDENTITY = "cluster-identity"
    IDENTITY = "identity"
    ANNOTATION = "annotation"
    BASELINE = "baseline"
    DEFAULT = "default"


_STEP_OF_TIER = {
    Tier.ADMIN: Step.ADMIN,
    Tier.NETWORK: Step.NETWORK_POLICY,
    Tier.CLUSTER_IDENTITY: Step.CLUSTER_IDENTITY,
    Tier.IDENTITY: Step.IDENTITY,
    Tier.ANNOTATION: Step.ANNOTATION,
    Tier.BASELINE: Step.BASELINE,
}
# Upstream's conformance tests fail a denial that is answered.
_SILENT_STEPS = (Step.ADMIN, Step.NETWORK_POLICY, Step.BASELINE)


class Answer(Struct, frozen=True):
    """The verdict for one direction, and who gave it."""

    allowed: bool
    step: Step
    policy: Ref | None = None
    rule: str | None = None

    @property
    def verdict(self) -> str:
        return "allow" if self.allowed else "deny"

    def fields(self) -> dict[str, str | None]:
        """As logs and JSON output show it."""
        return {
            "verdict": self.verdict,
            "step": self.step.value,
            "kind": self.policy.kind if self.policy else None,
            "policy": str(self.policy) if self.policy else None,
            "rule": self.rule,
        }


class Decision(Struct, frozen=True):
    egress: Answer
    ingress: Answer

    @property
    def allowed(self) -> bool:
        return self.egress.allowed and self.ingress.allowed

    @property
    def decisive(self) -> tuple[Direction, Answer]:
        """The side that has the last word: the first to deny, else the receiver."""
        return (Direction.INGRESS, self.ingress) if self.egress.allowed else (Direction.EGRESS, self.egress)


def decide_both(cluster: Cluster, flow: Flow) -> Decision:
    """A connection needs the sender's egress and the receiver's ingress."""
    return Decision(decide(cluster, flow, Direction.EGRESS), decide(cluster, flow, Direction.INGRESS))


def decide(cluster: Cluster, flow: Flow, direction: Direction, *, audit: bool = False, observe: bool = False) -> Answer:
    """Decide one direction.

    With `audit`, as if everything that is being audited were enforced. With `observe`, as if steps 1, 2 and 10 never
    denied, which is what the proxy enforces while the node table only observes.
    """
    subject, peer = flow.subject(direction), flow.peer(direction)
    ingress = direction is Direction.INGRESS
    if subject.pod is None:
        return Answer(True, Step.DEFAULT)
    if subject.has_owner_of(peer):
        return Answer(True, Step.SELF)
    from_own_node = ingress and peer.node is not None and peer.node.ref.name == subject.pod.node
    if from_own_node and not cluster.kubelet_only:  # the kubelet itself is never asked about
        return Answer(True, Step.NODE)

    ask = _Question(cluster, flow, direction, audit)

    def heeded(answer: Answer | None) -> Answer | None:
        return None if (observe or from_own_node) and answer and not answer.allowed else answer

    admin = heeded(ask.first_match(Tier.ADMIN))
    if admin and not admin.allowed:  # 1
        return admin
    network_allow = None if admin else ask.any_match(Tier.NETWORK, Action.ALLOW)
    if not (admin or network_allow) and (isolated := heeded(ask.isolation(Tier.NETWORK))):  # 2
        return isolated
    denied_by_default = ingress and subject.mesh >= (Mesh.AUDIT if audit else Mesh.ENFORCE)
    return (
        ask.any_match(Tier.CLUSTER_IDENTITY, Action.DENY)  # 3
        or admin  # 4
        or ask.any_match(Tier.IDENTITY, Action.DENY)  # 5
        or ask.any_match(Tier.IDENTITY, Action.ALLOW)  # 6
        or ask.any_match(Tier.CLUSTER_IDENTITY, Action.ALLOW)  # 6
        or ask.isolation(Tier.IDENTITY)  # 7
        or network_allow  # 8
        or ask.first_match(Tier.ANNOTATION)  # 9
        or heeded(ask.first_match(Tier.BASELINE))  # 10
        or ask.isolation(Tier.CLUSTER_IDENTITY, Step.DEFAULT)  # 11
        or Answer(not denied_by_default, Step.DEFAULT)  # 11
    )


def is_silent(denial: Answer, flow: Flow, direction: Direction) -> bool:
    """Whether a denied TCP SYN goes unanswered, and is not refused. A pod that is not known yet must get to retry."""
    return denial.step in _SILENT_STEPS or flow.peer(direction).unowned


class _Question:
    """One direction of one flow, to put to each tier."""

    def __init__(self, cluster: Cluster, flow: Flow, direction: Direction, audit: bool) -> None:
        self._cluster = cluster
        self._flow = flow
        self._direction = direction
        self._audit = audit
        self._tiers = cluster.policies_for(flow.subject(direction))

    def first_match(self, tier: Tier) -> Answer | None:
        return self.any_match(tier, None)

    def any_match(self, tier: Tier, action: Action | None) -> Answer | None:
        for policy in self._policies(tier):
            for rule in policy.rules(self._direction):
                if action in (None, rule.action) and rule_matches(rule, self._cluster, self._flow, self._direction):
                    return None if rule.action is Action.PASS else _answer(policy, rule)
        return None

    def isolation(self, tier: Tier, step: Step | None = None) -> Answer | None:
        for policy in self._policies(tier):
            if self._direction in policy.isolates:
                return Answer(False, step or _STEP_OF_TIER[tier], policy.ref)
        return None

    def _policies(self, tier: Tier) -> Sequence[Policy]:
        policies = self._tiers[tier]
        return policies if self._audit or not policies else [each for each in policies if not each.audit_only]


def _answer(policy: Policy, rule: Rule) -> Answer:
    return Answer(rule.action is Action.ALLOW, _STEP_OF_TIER[policy.tier], policy.ref, rule.name)
