"""Adds the Allows of DNS names to the egress plans.

A name is no class of peers, since it can have any outside address. So the plans are first made as if the rules with
names matched nothing. Then each such rule is tried as if it matched every outside address. It is written for the ports
on which every one of those is then either surely allowed, or stopped by a Deny of the plan.

No Deny can have a name, so a narrower scope cannot take back what a wider one allows. A rule is therefore written in a
wider scope only as far as it is right for all the scopes within that one.
"""

from collections import defaultdict
from collections.abc import Sequence

from policy import spans
from policy.spans import Spans
from watchword.analysis.importer.clauses import Clause
from watchword.analysis.importer.model import ForeignRule, RuleEffect
from watchword.analysis.importer.peer_classes import PeerClasses, SubjectGroup, WrittenPeer
from watchword.analysis.importer.planner import Plan, PlannedRule, Planner
from watchword.analysis.importer.regions import ALL_SLOTS, PORTLESS, ConnectionSet
from watchword.analysis.importer.report import ImportReport

_Scope = tuple[str | None, str | None]  # a group's namespace and account
_CLUSTER: _Scope = (None, None)


class NamePlanner:
    """`plans` are all of those that `planner` made."""

    def __init__(self, planner: Planner, plans: Sequence[Plan], classes: PeerClasses, report: ImportReport) -> None:
        self._planner, self._report, self._groups = planner, report, classes.groups
        self._outside = classes.anonymous - classes.nodes
        self._plans = {_scope(plan.group): plan for plan in plans}
        self._within = defaultdict[_Scope, list[SubjectGroup]](list)  # the groups that each scope's policy applies to
        for group in self._groups:
            for scope in self._scopes_around(group):
                self._within[scope].append(group)
        self._written: dict[tuple[_Scope, ForeignRule], Spans] = {}
        self._shown: set[tuple[_Scope, ForeignRule]] = set()

    def add_rules(self) -> None:
        for group in self._groups:  # wider scopes come first
            for rule in self._planner.rules_with_names(group):
                if not rule.doubt:  # such a rule is never written, and always reported
                    self._allow(group, rule)
                    self._note_loss(group, rule)
                if self._report.findings(rule):
                    self._comment_out(group, rule)

    def _allow(self, group: SubjectGroup, rule: ForeignRule) -> None:
        plan = self._plans.get(_scope(group))
        needed = plan and self._still_closed(group, rule) - plan.denied
        if not (plan and needed):
            return
        slots = rule.slots
        for member in self._within[_scope(group)]:
            slots = spans.subtract(slots, self._unsafe_slots(member, rule)) if slots else slots
        slots = slots if slots == ALL_SLOTS else spans.subtract(slots, PORTLESS)
        if ConnectionSet.of(slots, self._outside) & needed:
            plan.rules.append(_planned(rule, slots))
            self._written[_scope(group), rule] = slots

    def _unsafe_slots(self, group: SubjectGroup, rule: ForeignRule) -> Spans:
        """The ports on which an Allow of the rule's names could open more for this group than the original does."""
        evaluation, openable, _ = self._planner.supposing(group, rule)
        safe = (evaluation.allowed.sure & openable.sure) | self._plan_for(group).denied
        return spans.merge(span for span, mask in (self._region(rule) - safe).steps() if mask)

    def _still_closed(self, group: SubjectGroup, rule: ForeignRule) -> ConnectionSet:
        """The part of the rule that the group's policies do not allow so far."""
        plan, region = self._plan_for(group), self._region(rule)
        opened = plan.allowed if plan.isolated else region
        for scope in self._scopes_around(group):
            opened |= ConnectionSet.of(self._written.get((scope, rule), ()), self._outside)
        return region - (opened - plan.denied)

    def _note_loss(self, group: SubjectGroup, rule: ForeignRule) -> None:
        evaluation, openable, overridden = self._planner.supposing(group, rule)
        lost = evaluation.allowed.possible & openable.possible & self._still_closed(group, rule)
        own = evaluation._replace(rules=[applied for applied in evaluation.rules if applied.rule is rule])
        self._report.note(group, own, (), lost, overridden)

    def _comment_out(self, group: SubjectGroup, rule: ForeignRule) -> None:
        """Show the Allow that is left out, unless a wider scope shows it."""
        plan = self._plans.get(_scope(group))
        is_shown = any((scope, rule) in self._shown for scope in self._scopes_around(group))
        if plan and not is_shown and self._still_closed(group, rule) - plan.denied:
            plan.commented_out.append(_planned(rule, rule.slots))
            self._shown.add((_scope(group), rule))

    def _region(self, rule: ForeignRule) -> ConnectionSet:
        return ConnectionSet.of(rule.slots, self._outside)

    def _plan_for(self, group: SubjectGroup) -> Plan:
        """A namespace that does not exist has no plan of its own if the cluster's will do."""
        return self._plans.get(_scope(group)) or self._plans[_CLUSTER]

    def _scopes_around(self, group: SubjectGroup) -> set[_Scope]:
        """The scopes whose policies apply to a group, with its own."""
        is_excepted = group.namespace in self._plans[_CLUSTER].excepted
        return {_scope(group), (group.namespace, None), *([] if is_excepted else [_CLUSTER])}


def _scope(group: SubjectGroup) -> _Scope:
    return group.namespace, group.account


def _planned(rule: ForeignRule, slots: Spans) -> PlannedRule:
    peers = tuple(WrittenPeer("domainName", (name,)) for name in rule.names)
    return PlannedRule(RuleEffect.ALLOW, Clause(peers, (), slots, 0), rule)
