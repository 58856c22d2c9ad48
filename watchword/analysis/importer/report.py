"""Names each rule that the import does not reproduce exactly, and says why."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from watchword.analysis.importer.evaluation import AppliedRule, Evaluation
from watchword.analysis.importer.model import ForeignRule, RuleEffect, Truth
from watchword.analysis.importer.peer_classes import PeerClasses, SubjectGroup
from watchword.analysis.importer.regions import ConnectionSet
from watchword.sources.files import FileFinding
from watchword.wording import some_of

_CONSEQUENCES = {
    RuleEffect.ALLOW: "so the Allow is left out",
    RuleEffect.DENY: "so the Deny is widened",
    RuleEffect.ISOLATE: "so the isolation is widened",
    RuleEffect.PASS: "so the stricter outcome is taken",
    RuleEffect.EXEMPT: "so the stricter outcome is taken",
}
# Each of these is completed with a list of names.
_SOME_SUBJECTS = "selects only some of the pods of {}"
_UNKNOWN_SUBJECTS = "may select pods that the input does not describe, in {}"
_UNSEEN_LOOKUPS = "has DNS names, which open nothing until some policy has rules.dns for all the pods of {}"
_SOME_PEERS = "matches only some of the pods of {}"
_UNKNOWN_PEERS = "may or may not match {}"
_UNKNOWN_PORTS = "names a port that may differ among the pods, for {}"
_OVERRIDDEN = "lets through connections of {} that Kubernetes' own policies deny, and Watchword enforces those too"
_NOT_EXPRESSIBLE = "cannot be written exactly for {}, where the import allows less"


class ImportReport:
    """Collects the causes for each rule, over all groups of pods."""

    def __init__(self, classes: PeerClasses, rules: Iterable[ForeignRule]) -> None:
        self.without_icmp: dict[
            str, None
        ] = {}  # the groups for which the original leaves ICMP open, and the import not
        self._classes = classes
        # By rule and then by cause, the names to complete the cause with.
        self._causes = defaultdict[ForeignRule, dict[str, dict[str, None]]](dict)
        self._causes.update({rule: {} for rule in rules if rule.doubt})

    def note(
        self,
        group: SubjectGroup,
        evaluation: Evaluation,
        inherited: Sequence[AppliedRule],
        lost: ConnectionSet,
        overridden: ConnectionSet,
    ) -> None:
        """Blame the rules for `lost`, which the original may allow this group and the import does not.

        `inherited` are the rules of the next wider scope, whose policy applies to this group too.
        """
        for applied in evaluation.having(RuleEffect.ALLOW, RuleEffect.PASS):
            if applied.merges_native and not applied.rule.native and applied.matched.possible & overridden:
                self._add(applied.rule, _OVERRIDDEN, str(group))
        if not lost:
            return
        unexplained = lost
        for applied in evaluation.rules:
            uncertain = (applied.matched.possible - applied.matched.sure) & lost
            if uncertain:
                unexplained -= uncertain
                self._explain(group, applied, uncertain)
        if unexplained:
            suspects = [*evaluation.rules, *inherited]
            involved = [applied for applied in suspects if applied.matched.possible & unexplained]
            for applied in involved or suspects:
                self._add(applied.rule, _NOT_EXPRESSIBLE, str(group))

    def findings(self, rule: ForeignRule | None = None) -> list[FileFinding]:
        """The findings for one rule, or for all."""
        rules = [rule] if rule else list(self._causes)
        return list(dict.fromkeys(found for blamed in rules for found in self._findings(blamed)))

    def _findings(self, rule: ForeignRule) -> Iterator[FileFinding]:
        consequence = _CONSEQUENCES[rule.effect]
        if rule.doubt:
            yield rule.place.finding(f"{rule.doubt}, {consequence}")
        for cause, names in self._causes.get(rule, {}).items():
            ending = "" if cause in (_OVERRIDDEN, _NOT_EXPRESSIBLE) else f", {consequence} there"
            yield rule.place.finding(cause.format(some_of(list(names))) + ending)

    def _explain(self, group: SubjectGroup, applied: AppliedRule, uncertain: ConnectionSet) -> None:
        rule = applied.rule
        if rule.doubt:
            return
        if applied.selects is Truth.MAYBE:
            is_known = Truth.MAYBE not in map(rule.subject, group.pods)
            self._add(rule, _SOME_SUBJECTS if is_known else _UNKNOWN_SUBJECTS, str(group))
            return
        if not rule.learns_names_of(group.pods):
            self._add(rule, _UNSEEN_LOOKUPS, str(group))
            return
        sure, _ = self._classes.masks(rule.peers)
        doubtful = 0
        for _, mask in uncertain.steps():
            doubtful |= mask & ~sure
        for _, (description, members) in self._classes.among(doubtful):
            self._add(rule, _UNKNOWN_PEERS if Truth.MAYBE in map(rule.peers, members) else _SOME_PEERS, description)
        if not doubtful:
            self._add(rule, _UNKNOWN_PORTS, str(group))

    def _add(self, rule: ForeignRule, cause: str, name: str) -> None:
        self._causes[rule].setdefault(cause, {})[name] = None
