"""Runs chains of rules for one group of pods, against every peer and port at once."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from policy import spans
from policy.flow import Direction
from policy.ports import PortRange, Protocol, resolve
from policy.spans import Spans
from watchword.analysis.importer.model import Candidate, ForeignRule, RuleChain, RuleEffect, Truth
from watchword.analysis.importer.peer_classes import PeerClasses, SubjectGroup
from watchword.analysis.importer.regions import ALL_SLOTS, NOTHING, Bounds, ConnectionSet, common, slots_of


class AppliedRule(NamedTuple):
    """A rule that may select some pod of a group, with the connections that it matches for all of them."""

    rule: ForeignRule
    matched: Bounds
    selects: Truth  # MAYBE if it selects only some of the pods, or if that is not known
    merges_native: bool


class Evaluation(NamedTuple):
    """What some chains allow a group of pods, and the rules that had a part in that."""

    allowed: Bounds
    rules: Sequence[AppliedRule]

    def having(self, *effects: RuleEffect) -> list[AppliedRule]:
        return [applied for applied in self.rules if applied.rule.effect in effects]


class Evaluator:
    """Evaluates some chains in one direction."""

    def __init__(self, chains: Sequence[RuleChain], classes: PeerClasses, direction: Direction) -> None:
        self._chains, self._classes, self._direction = chains, classes, direction
        everything = ConnectionSet.of(ALL_SLOTS, classes.everyone)
        self._everything = Bounds(everything, everything)
        self._egress_ports: dict[ForeignRule, Bounds] = {}
        # The rules by their subject's namespace, each after its position: its chain, its tier, and its place in that.
        self._rules = defaultdict[str | None, list[tuple[tuple[int, int, int], ForeignRule]]](list)
        for chain_number, chain in enumerate(chains):
            for tier_number, tier in enumerate(chain.tiers):
                for number, rule in enumerate(tier):
                    if rule.direction is direction:
                        self._rules[rule.namespace].append(((chain_number, tier_number, number), rule))

    def evaluate(self, group: SubjectGroup, supposed: ForeignRule | None = None) -> Evaluation:
        """A rule with DNS names matches nothing, except that the `supposed` one matches all its peers."""
        chains = defaultdict[int, dict[int, list[AppliedRule]]](dict)
        candidates = self._rules[None] + (self._rules[group.namespace] if group.namespace else [])
        for (chain, tier, _), rule in sorted(candidates, key=lambda entry: entry[0]):
            answers = [rule.subject(pod) for pod in group.pods]
            if any(answers):
                selects = max(min(answers), Truth.MAYBE)
                matched = self._matched(rule, [pod for pod, answer in zip(group.pods, answers, strict=True) if answer])
                if rule.names and rule is not supposed:
                    matched = Bounds(NOTHING, NOTHING)
                elif rule.doubt or selects is Truth.MAYBE or (rule.names and not rule.learns_names_of(group.pods)):
                    matched = Bounds(NOTHING, matched.possible)
                applied = AppliedRule(rule, matched, selects, self._chains[chain].merges_native)
                chains[chain].setdefault(tier, []).append(applied)

        allowed, used = self._everything, []
        for chain, tiers in chains.items():
            rules = [applied for tier_rules in tiers.values() for applied in tier_rules]
            # Where an engine has only Kubernetes' own policies to go by, there is nothing to import.
            if not (self._chains[chain].merges_native and all(applied.rule.native for applied in rules)):
                allowed = allowed.intersection(self._run(list(tiers.values())))
                used += rules
        return Evaluation(allowed, used)

    def _run(self, tiers: list[list[AppliedRule]]) -> Bounds:
        """Go backwards, so that each rule overrides what the later ones allow."""
        allowed = self._everything
        for tier in reversed(tiers):
            outcomes = {
                RuleEffect.ALLOW: self._everything,
                RuleEffect.EXEMPT: self._everything,
                RuleEffect.PASS: allowed,
            }
            for applied in reversed(tier):
                allowed = applied.matched.choose(outcomes.get(applied.rule.effect, Bounds(NOTHING, NOTHING)), allowed)
        return allowed

    def _matched(self, rule: ForeignRule, subjects: Sequence[Candidate]) -> Bounds:
        sure, possible = self._classes.masks(rule.peers)
        if not rule.named_ports or self._direction is Direction.INGRESS:
            sure_slots, possible_slots = _slots(rule, subjects)
            return Bounds(ConnectionSet.of(sure_slots, sure), ConnectionSet.of(possible_slots, possible))
        if rule not in self._egress_ports:  # the names are the peer's
            matched = Bounds(ConnectionSet.of(rule.slots, sure), ConnectionSet.of(rule.slots, possible))
            for mask, (_, members) in self._classes.among(possible):
                sure_slots, possible_slots = _slots(rule, [member.pod for member in members if member.pod])
                matched = Bounds(
                    matched.sure | ConnectionSet.of(sure_slots, mask & sure),
                    matched.possible | ConnectionSet.of(possible_slots, mask),
                )
            self._egress_ports[rule] = matched
        return self._egress_ports[rule]


def _slots(rule: ForeignRule, servers: Sequence[Candidate]) -> tuple[Spans, Spans]:
    """The slots that a rule matches on all of these pods, and those that it may match on some."""
    if not (rule.named_ports and servers):
        return rule.slots, rule.slots
    sure, possible = ALL_SLOTS, rule.slots
    for pod in servers:
        own = slots_of(resolve(rule.named_ports, pod.ports or ()))
        sure = common(sure, own)
        if pod.ports is None:
            own = slots_of(PortRange(p) for named in rule.named_ports for p in Protocol if named.protocol in (None, p))
        possible = spans.merge(possible + own)
    return spans.merge(sure + rule.slots), possible
