"""Every answer that `decide` could give for a connection, whatever the truth about what a tenant may not read.

`decide` is run once for each example of a hidden end. Whenever it meets a rule that may match, it is run both ways. A
verdict is certain only if all the runs agree on it.
"""

from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import NamedTuple, Self

from policy.decide import Answer, Step, decide
from policy.flow import Direction, Endpoint, Flow
from policy.objects import Ref
from policy.ports import Protocol
from policy.rules import Rule
from watchword.analysis.ambient_paths import AmbientPath, ambient_path, as_decided
from watchword.analysis.foreign_identities import flow_of
from watchword.analysis.tenants.hidden_ends import HiddenEnd
from watchword.analysis.tenants.matching import Maybe, UncertainMatcher
from watchword.analysis.tenants.snapshot import TenantSnapshot

_MAX_RUNS = 5000  # for one flow. Beyond that, the answer is unknown

End = Endpoint | HiddenEnd


class TenantVerdict(StrEnum):
    """A verdict as a tenant gets it."""

    ALLOW = "allow"
    DENY = "deny"
    UNKNOWN = "unknown"


class PossibleAnswers(NamedTuple):
    """The answers that one direction may give."""

    answers: frozenset[Answer] = frozenset()
    incomplete: bool = False  # there may be others too, as when the policies that decide cannot be read

    @classmethod
    def union(cls, parts: Iterable[Self]) -> Self:
        parts = list(parts)
        return cls(frozenset().union(*(part.answers for part in parts)), any(part.incomplete for part in parts))

    @property
    def verdict(self) -> TenantVerdict:
        verdicts = {answer.verdict for answer in self.answers}
        return TenantVerdict.UNKNOWN if self.incomplete or len(verdicts) != 1 else TenantVerdict(*verdicts)

    def in_order(self) -> list[Answer]:
        """The denials first."""
        return sorted(self.answers, key=lambda answer: (answer.allowed, *map(str, answer.fields().values())))


_UNREADABLE = PossibleAnswers(incomplete=True)


class Sides(NamedTuple):
    """The possible answers of both directions."""

    egress: PossibleAnswers
    ingress: PossibleAnswers

    @property
    def verdict(self) -> TenantVerdict:
        verdicts = {self.egress.verdict, self.ingress.verdict}
        if TenantVerdict.DENY in verdicts:
            return TenantVerdict.DENY
        return TenantVerdict.UNKNOWN if TenantVerdict.UNKNOWN in verdicts else TenantVerdict.ALLOW

    def in_doubt(self) -> "Sides":
        """The same answers, as no more than possible."""
        return Sides(*(side._replace(incomplete=True) for side in self))


def sides_of(
    snapshot: TenantSnapshot, source: End, destination: End, protocol: Protocol, port: int, *, audit: bool = False
) -> Sides:
    """The possible answers for a connection, provided that the snapshot's excerpts are true."""
    if isinstance(source, Endpoint) and isinstance(destination, Endpoint):
        flow = flow_of(source, destination, protocol, port)
        return Sides(*(_answers(snapshot, flow, side, None, audit) for side in (Direction.EGRESS, Direction.INGRESS)))
    if isinstance(source, HiddenEnd) and isinstance(destination, Endpoint):
        hidden, own = source, Direction.INGRESS
        flows = [flow_of(end, destination, protocol, port) for end in source.examples(snapshot, destination)]
    elif isinstance(source, Endpoint) and isinstance(destination, HiddenEnd):
        hidden, own = destination, Direction.EGRESS
        flows = [flow_of(source, end, protocol, port) for end in destination.examples(snapshot, source)]
    else:
        return Sides(_UNREADABLE, _UNREADABLE)
    ours = PossibleAnswers.union(_answers(snapshot, flow, own, hidden, audit) for flow in flows)
    ours = ours._replace(incomplete=ours.incomplete or (hidden.may_be_own and flows[0].subject(own).pod is not None))
    # Only a pod has policies.
    theirs = _UNREADABLE if any(flow.peer(own).pod for flow in flows) else _only(Answer(True, Step.DEFAULT))
    return Sides(ours, theirs) if own is Direction.EGRESS else Sides(theirs, ours)


def _only(answer: Answer) -> PossibleAnswers:
    return PossibleAnswers(frozenset([answer]))


def _answers(
    snapshot: TenantSnapshot, flow: Flow, direction: Direction, hidden: HiddenEnd | None, audit: bool
) -> PossibleAnswers:
    cluster = snapshot.cluster
    path = ambient_path(cluster, flow)
    if hidden and path is AmbientPath.ZTUNNEL:
        hidden = hidden._replace(translated=False, service=None)  # the port that is decided is ztunnel's
    decided = as_decided(flow, path)
    runs = _runs(snapshot, decided, direction, UncertainMatcher(snapshot, decided, direction, hidden), audit)
    answers = [answer for answer, _ in zip(runs, range(_MAX_RUNS), strict=False)]
    found = set(answers)
    # Beside Istio, some connections fail whatever policy says. For a hidden pod, that depends on what is not known.
    has_pods = flow.source.pod is not None and flow.destination.pod is not None
    may_fail = hidden and has_pods and cluster.federation.ambient is not None and flow.protocol is Protocol.TCP
    if (may_fail or (path and path.fails)) and any(answer.allowed for answer in found):
        found.add(Answer(False, Step.DEFAULT, Ref("TrustDomain", "", cluster.trust_domain)))
    return PossibleAnswers(frozenset(found), incomplete=len(answers) == _MAX_RUNS)


def _runs(
    snapshot: TenantSnapshot, flow: Flow, direction: Direction, matcher: UncertainMatcher, audit: bool
) -> Iterator[Answer]:
    """The answer of `decide` for each way in which the rules that it meets may turn out."""
    matched: dict[int, Maybe] = {}  # by the rule's id, as two policies may have equal rules
    assumed: dict[int, bool] = {}
    pending = [assumed]

    def matches(rule: Rule, *_: object) -> bool:
        key = id(rule)
        if key not in matched:
            matched[key] = matcher.matches(rule)
        if matched[key] is None and key not in assumed:
            pending.append(assumed | {key: True})
            assumed[key] = False
        return assumed.get(key, bool(matched[key]))

    while pending:
        assumed = pending.pop()
        yield decide(snapshot.cluster, flow, direction, audit=audit, matches=matches)
