"""The decision: whether policy allows one direction of one flow, and which step says so.

`decide` is a pure function of the cluster and the flow. The node table (policy.nftables.chains) is the only other
implementation of its order, and is tested against it with real packets. policy.steps describes the order as a table.
"""

from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct

from policy.cluster import Cluster
from policy.flow import Direction, Flow
from policy.matching import rule_matches
from policy.objects import Mesh, Ref
from policy.ports import Protocol
from policy.rules import Action, Policy, Rule, Tier
from policy.steps import SILENT_STEPS, STEP_OF_TIER
from policy.steps import Step as Step  # part of every answer, so it may be imported from here

Matcher = Callable[[Rule, Cluster, Flow, Direction], bool]


class Answer(Struct, frozen=True):
    """The verdict for one direction, with the step, policy and rule that gave it."""

    allowed: bool
    step: Step
    policy: Ref | None = None
    rule: str | None = None  # None if no rule matched, as when a policy denies by isolating the pod

    @property
    def verdict(self) -> str:
        return "allow" if self.allowed else "deny"

    def fields(self) -> dict[str, str | None]:
        """The answer as logs and JSON output show it."""
        return {
            "verdict": self.verdict,
            "step": self.step.value,
            "kind": self.policy.kind if self.policy else None,
            "policy": str(self.policy) if self.policy else None,
            "rule": self.rule,
        }


class Decision(Struct, frozen=True):
    """The answers for the sender's egress and the receiver's ingress. A connection needs both to allow it."""

    egress: Answer
    ingress: Answer

    @property
    def allowed(self) -> bool:
        return self.egress.allowed and self.ingress.allowed

    @property
    def decisive(self) -> tuple[Direction, Answer]:
        """The answer to report: egress if it denies, since the connection gets no further, and otherwise ingress."""
        return (Direction.INGRESS, self.ingress) if self.egress.allowed else (Direction.EGRESS, self.egress)


def decide_both(cluster: Cluster, flow: Flow) -> Decision:
    """Decide the sender's egress and the receiver's ingress."""
    return Decision(decide(cluster, flow, Direction.EGRESS), decide(cluster, flow, Direction.INGRESS))


def decide(
    cluster: Cluster,
    flow: Flow,
    direction: Direction,
    *,
    audit: bool = False,
    observe: bool = False,
    matches: Matcher = rule_matches,
) -> Answer:
    """Decide one direction of a flow. The first step that has an answer gives it.

    With `audit`, decide as if every policy in mode Audit, and the label `audit`, were enforced. With `observe`, ignore
    denials by `admin`, `network-policy` and `baseline`: that is what the proxy enforces while the node table only
    observes. Those denials are also ignored for a node's traffic to its own pods.

    `matches` is for a caller that knows only part of the cluster, and tries each way in which a rule could turn out.
    """
    subject, peer = flow.subject(direction), flow.peer(direction)
    ingress = direction is Direction.INGRESS
    if subject.pod is None:
        return Answer(True, Step.DEFAULT)
    if subject.has_owner_of(peer):
        return Answer(True, Step.SELF)
    from_own_node = ingress and peer.node is not None and peer.node.ref.name == subject.pod.node
    if from_own_node and not cluster.kubelet_only:  # the node table accepts the kubelet's traffic with no decision
        return Answer(True, Step.NODE)

    ask = _Question(cluster, flow, direction, audit, matches)

    def unless_ignored(answer: Answer | None) -> Answer | None:
        return None if (observe or from_own_node) and answer and not answer.allowed else answer

    admin = unless_ignored(ask.first_match(Tier.ADMIN))
    if admin and not admin.allowed:
        return admin
    # An Allow by the Admin tier or a NetworkPolicy lifts NetworkPolicy isolation here, but answers only further down.
    network_allow = None if admin else ask.any_match(Tier.NETWORK, Action.ALLOW)
    if not (admin or network_allow) and (isolated := unless_ignored(ask.isolation(Tier.NETWORK))):
        return isolated
    denied_by_default = ingress and subject.mesh >= (Mesh.AUDIT if audit else Mesh.ENFORCE)
    return (
        ask.any_match(Tier.CLUSTER_IDENTITY, Action.DENY)
        or admin
        or ask.any_match(Tier.IDENTITY, Action.DENY)
        or ask.any_match(Tier.IDENTITY, Action.ALLOW)
        or ask.any_match(Tier.CLUSTER_IDENTITY, Action.ALLOW)
        or ask.isolation(Tier.IDENTITY)
        or network_allow
        or ask.first_match(Tier.ANNOTATION)
        or unless_ignored(ask.first_match(Tier.BASELINE))
        or ask.isolation(Tier.CLUSTER_IDENTITY, Step.DEFAULT)  # a ClusterIdentityPolicy's `defaultDeny`
        or Answer(not denied_by_default, Step.DEFAULT)
    )


def is_refused(denial: Answer, flow: Flow, direction: Direction) -> bool:
    """Whether the client of a denied flow gets a TCP reset. Otherwise its packets are dropped, and it times out."""
    return flow.protocol is Protocol.TCP and not is_silent(denial, flow, direction)


def is_silent(denial: Answer, flow: Flow, direction: Direction) -> bool:
    """Whether a denied TCP SYN is dropped rather than refused. For a flow of any protocol, use `is_refused`.

    That depends on the step, except that a peer with no known owner is never refused. It is probably a new pod whose
    event has not arrived yet, and its retransmitted SYN may be allowed.
    """
    return denial.step in SILENT_STEPS or flow.peer(direction).unowned


def is_audited(mesh: Mesh, policies: Iterable[Policy], direction: Direction | None = None) -> bool:
    """Whether `decide` may answer otherwise with `audit`, for a pod with this label that these policies select.

    With no direction, whether anything about the pod is being audited.
    """
    audited = (policy for policy in policies if policy.audit_only)
    if direction is None:
        return mesh is Mesh.AUDIT or any(audited)
    by_label = mesh is Mesh.AUDIT and direction is Direction.INGRESS
    return by_label or any(policy.rules(direction) or direction in policy.isolates for policy in audited)


class _Question:
    """One direction of one flow, to put to the subject's policies, a tier at a time."""

    def __init__(self, cluster: Cluster, flow: Flow, direction: Direction, audit: bool, matches: Matcher) -> None:
        self._matches = matches
        self._cluster = cluster
        self._flow = flow
        self._direction = direction
        self._audit = audit
        self._tiers = cluster.policies_for(flow.subject(direction))

    def first_match(self, tier: Tier) -> Answer | None:
        """The answer of the tier's first matching rule. None if that rule is a Pass, or if no rule matches."""
        return self.any_match(tier, None)

    def any_match(self, tier: Tier, action: Action | None) -> Answer | None:
        for policy in self._policies(tier):
            for rule in policy.rules(self._direction):
                if action in (None, rule.action) and self._matches(rule, self._cluster, self._flow, self._direction):
                    return None if rule.action is Action.PASS else _answer(policy, rule)
        return None

    def isolation(self, tier: Tier, step: Step | None = None) -> Answer | None:
        """A denial, if a policy of the tier isolates the subject in this direction."""
        for policy in self._policies(tier):
            if self._direction in policy.isolates:
                return Answer(False, step or STEP_OF_TIER[tier], policy.ref)
        return None

    def _policies(self, tier: Tier) -> Sequence[Policy]:
        policies = self._tiers[tier]
        return policies if self._audit or not policies else [policy for policy in policies if not policy.audit_only]


def _answer(policy: Policy, rule: Rule) -> Answer:
    return Answer(rule.action is Action.ALLOW, STEP_OF_TIER[policy.tier], policy.ref, rule.name)
