"""Chooses the policies that allow each group of pods what the other engines surely allow it, and no more.

There are three scopes: the cluster, a namespace and a ServiceAccount. A scope's policy is written for the pods that no
narrower scope has, but it applies to those of the narrower scopes too. So:

- A namespace that the cluster's policy does not suit is left out of that policy.
- A namespace's Denies leave out whatever one of its accounts is allowed. Its isolation denies that to the other pods.
- An account gets a Deny for whatever its namespace is allowed and it is not.

An Admin-tier Allow beats a tenant's Deny and isolation, so what it would wrongly open gets a cluster-scoped Deny. An
identity Allow beats a Baseline Deny and the annotation Closed, so no Allow is written for what those deny. It also
beats Watchword's own default denies, so an Allow opens those only as far as an Allow of the original's does.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from policy.flow import Direction
from watchword.analysis.importer.clauses import Clause, ClauseFinder
from watchword.analysis.importer.engines.kubernetes import NativeChains
from watchword.analysis.importer.evaluation import AppliedRule, Evaluation, Evaluator
from watchword.analysis.importer.model import ForeignRule, RuleChain, RuleEffect
from watchword.analysis.importer.peer_classes import PeerClasses, SubjectGroup
from watchword.analysis.importer.regions import ALL_SLOTS, NOTHING, PORTLESS, Bounds, ConnectionSet, union
from watchword.analysis.importer.report import ImportReport


class PlannedRule(NamedTuple):
    """One rule to write. It has no `origin` if it follows from what the original's rules leave unsaid."""

    effect: RuleEffect
    clause: Clause
    origin: ForeignRule | None = None


@dataclass
class Plan:
    """What to write for one scope in one direction. The regions include what it inherits from wider scopes."""

    group: SubjectGroup
    direction: Direction
    applied: Sequence[AppliedRule]  # the original's rules for this scope
    rules: list[PlannedRule] = field(default_factory=list)
    commented_out: list[PlannedRule] = field(default_factory=list)
    guards: list[PlannedRule] = field(default_factory=list)  # Denies that must be in a ClusterIdentityPolicy
    isolates: bool = False  # it is this scope's own policy that isolates
    isolated_by: list[ForeignRule] = field(default_factory=list)
    excepted: list[str] = field(default_factory=list)  # the namespaces that the cluster's policy leaves out
    isolated: bool = False
    allowed: ConnectionSet = NOTHING
    denied: ConnectionSet = NOTHING
    guarded: ConnectionSet = NOTHING  # the part of `denied` that no Admin Allow can open


class Planner:
    """Plans one direction, and tells `report` what the plans lack."""

    def __init__(
        self,
        chains: Sequence[RuleChain],
        native: NativeChains,
        classes: PeerClasses,
        direction: Direction,
        report: ImportReport,
    ) -> None:
        self._classes, self._direction, self._report = classes, direction, report
        self._finder = ClauseFinder(classes)
        self._everything = ConnectionSet.of(ALL_SLOTS, classes.everyone)
        self._portless = ConnectionSet.of(PORTLESS, classes.everyone)
        self._engines = Evaluator(chains, classes, direction)
        self._admin, self._baseline, self._openable, self._verdict, self._defaults = (
            Evaluator([chain], classes, direction) for chain in native
        )

    def plans(self, existing: set[str]) -> Iterator[Plan]:
        """`existing` holds the namespaces that exist. No policy is written for others where the cluster's will do."""
        everywhere, *groups = self._classes.groups
        default = self._engines.evaluate(everywhere)
        cluster = self._plan(everywhere, default, None)
        yield cluster
        for namespace, members in itertools.groupby(groups, lambda group: group.namespace or ""):
            evaluations = [(group, self._engines.evaluate(group)) for group in members]
            suits = all(self._suits(cluster, *evaluated) for evaluated in evaluations)
            if not suits:
                cluster.excepted.append(namespace)
            elif namespace not in existing and all(_same(default, other) for _, other in evaluations):
                continue
            rest, *accounts = evaluations
            spared = union(evaluation.allowed.sure for _, evaluation in accounts)
            plan = self._plan(*rest, cluster if suits else None, spared)
            yield plan
            yield from (self._plan(*account, plan) for account in accounts)

    def rules_with_names(self, group: SubjectGroup) -> list[ForeignRule]:
        return [applied.rule for applied in self._engines.evaluate(group).rules if applied.rule.names]

    def supposing(self, group: SubjectGroup, rule: ForeignRule) -> tuple[Evaluation, Bounds, ConnectionSet]:
        """If a rule's DNS names were at every address: the evaluation, what may be opened, and what is overridden."""
        evaluation = self._engines.evaluate(group, rule)
        return evaluation, self._may_open(group, evaluation), self._overridden(group, evaluation)

    def _suits(self, cluster: Plan, group: SubjectGroup, evaluation: Evaluation) -> bool:
        allowed = evaluation.allowed.sure
        if cluster.denied & allowed or (cluster.isolated and not evaluation.having(RuleEffect.ISOLATE)):
            return False
        opened = cluster.allowed - cluster.denied
        return not (opened and opened - (allowed & self._may_open(group, evaluation).sure))

    def _may_open(self, group: SubjectGroup, evaluation: Evaluation) -> Bounds:
        """What an Allow may open: what is not closed, and what a default deny closes but the original allows."""
        sure, possible = self._defaults.evaluate(group).allowed
        for applied in evaluation.having(RuleEffect.ALLOW):
            sure, possible = sure | applied.matched.sure, possible | applied.matched.possible
        return self._openable.evaluate(group).allowed.intersection(Bounds(sure, possible))

    def _plan(
        self, group: SubjectGroup, evaluation: Evaluation, wider: Plan | None, spared: ConnectionSet = NOTHING
    ) -> Plan:
        plan = Plan(group, self._direction, evaluation.rules)
        if wider:
            plan.allowed, plan.denied, plan.guarded = wider.allowed, wider.denied, wider.guarded
            # A cluster's `defaultDeny` gives way to a NetworkPolicy's Allow, so each namespace is isolated again.
            plan.isolated = wider.isolated and group.account is not None
        if not (evaluation.rules or plan.isolated or plan.allowed or plan.denied):
            return plan
        allowed = evaluation.allowed.sure
        forbidden = self._everything - allowed
        openable = self._may_open(group, evaluation)

        for applied in evaluation.having(RuleEffect.DENY):
            self._deny(plan, applied.matched.possible & forbidden - spared, applied.rule)
        excess = plan.allowed - (allowed & openable.sure)
        self._deny(plan, excess, None, fully=True)
        self._guard(plan, forbidden)

        isolations = evaluation.having(RuleEffect.ISOLATE)
        if not plan.isolated and (isolations or forbidden - plan.denied):
            plan.isolated = plan.isolates = True
            plan.isolated_by = [applied.rule for applied in isolations if not applied.rule.native]
        if plan.isolated:
            limit = allowed & openable.sure
            for applied in evaluation.having(RuleEffect.ALLOW):
                self._allow(plan, applied.matched.sure & limit, applied.rule)
            self._allow(plan, limit, None)

        written = (plan.allowed if plan.isolated else self._everything) - plan.denied
        # A Deny that only keeps a default deny closed also beats the user's own Allows, so it counts as a loss.
        wanted = openable.possible | (plan.denied & self._openable.evaluate(group).allowed.possible)
        lost = (evaluation.allowed.possible & wanted) - written
        # No rule can name ICMP alone, so isolation often closes it. Unless a rule allowed it, that gets only a note.
        unnamed = self._portless - union(applied.matched.possible for applied in evaluation.having(RuleEffect.ALLOW))
        if lost & unnamed:
            self._report.without_icmp[str(group)] = None
        lost -= unnamed
        inherited = wider.applied if wider else ()
        self._report.note(group, evaluation, inherited, lost, self._overridden(group, evaluation))
        for applied in evaluation.having(RuleEffect.ALLOW):
            self._comment_out(plan, applied, wider, lost - plan.denied)
        return plan

    def _deny(self, plan: Plan, region: ConnectionSet, origin: ForeignRule | None, *, fully: bool = False) -> None:
        for clause in self._denying(region, plan.denied, fully=fully):
            plan.rules.append(PlannedRule(RuleEffect.DENY, clause, origin))
            plan.denied |= clause.region

    def _denying(self, region: ConnectionSet, denied: ConnectionSet, *, fully: bool) -> list[Clause]:
        clauses = self._finder.within(region, region - denied)
        if fully:
            clauses += self._finder.around(region - denied - union(clause.region for clause in clauses))
        return clauses

    def _guard(self, plan: Plan, forbidden: ConnectionSet) -> None:
        """Deny what Kubernetes' own policies allow at a step before the one at which this plan denies it."""
        for evaluator in (self._admin,) if plan.group.namespace else (self._admin, self._baseline):
            for applied in evaluator.evaluate(plan.group).having(RuleEffect.ALLOW):
                for clause in self._denying(applied.matched.possible & forbidden, plan.guarded, fully=True):
                    plan.guards.append(PlannedRule(RuleEffect.DENY, clause, applied.rule))
                    plan.guarded |= clause.region
        plan.denied |= plan.guarded

    def _allow(self, plan: Plan, region: ConnectionSet, origin: ForeignRule | None) -> None:
        for clause in self._finder.within(region, region - plan.allowed - plan.denied):
            plan.rules.append(PlannedRule(RuleEffect.ALLOW, clause, origin))
            plan.allowed |= clause.region

    def _comment_out(self, plan: Plan, applied: AppliedRule, wider: Plan | None, lost: ConnectionSet) -> None:
        """Show the Allow that would let all of a rule's connections through, unless a wider scope shows it."""
        if wider and wider.group.namespace and any(shown.origin is applied.rule for shown in wider.commented_out):
            return
        sure, possible = applied.matched
        clauses = self._finder.within(possible - sure, lost)
        plan.commented_out += (PlannedRule(RuleEffect.ALLOW, clause, applied.rule) for clause in clauses)

    def _overridden(self, group: SubjectGroup, evaluation: Evaluation) -> ConnectionSet:
        """What an engine allows in spite of Kubernetes' own policies, and Watchword will deny because of them."""
        if not any(applied.merges_native for applied in evaluation.rules):
            return NOTHING
        return evaluation.allowed.sure - self._verdict.evaluate(group).allowed.sure


def _same(one: Evaluation, other: Evaluation) -> bool:
    return not any(a - b or b - a for a, b in zip(one.allowed, other.allowed, strict=True))
