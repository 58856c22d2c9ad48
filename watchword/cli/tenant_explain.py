"""What `watchword explain` prints for a tenant, when the answer rests on something that they may not read."""

from collections.abc import Iterator, Sequence

import click

from policy.decide import Answer
from policy.flow import Direction, Endpoint
from watchword.analysis.tenants.cases import TenantOutcome, own_direction, verdict_of
from watchword.analysis.tenants.hidden_ends import Owner
from watchword.analysis.tenants.snapshot import TenantSnapshot
from watchword.analysis.tenants.verdicts import End, PossibleAnswers, Sides, TenantVerdict
from watchword.cli.output import print_table
from watchword.errors import printable

_COLOURS = {TenantVerdict.ALLOW: "green", TenantVerdict.DENY: "red", TenantVerdict.UNKNOWN: "yellow"}
_NO_ANSWER = {"verdict": None, "step": None, "kind": None, "policy": None, "rule": None}


def outcomes_as_json(snapshot: TenantSnapshot, outcomes: Sequence[TenantOutcome]) -> dict[str, object]:
    listed = [_as_json(snapshot, outcome) for outcome in outcomes]
    return listed[0] | {"verdict": verdict_of(outcomes), "outcomes": listed}


def print_outcomes(snapshot: TenantSnapshot, outcomes: Sequence[TenantOutcome]) -> None:
    if len({outcome.sides.verdict for outcome in outcomes}) > 1:
        click.secho(f"The pods disagree, so the verdict on them all is {verdict_of(outcomes)}.\n", bold=True)
    for outcome in outcomes:
        if outcome is not outcomes[0]:
            click.echo()
        case, verdict = outcome.cases[0], outcome.sides.verdict
        route = printable(f"{case.source_name} -> {case.destination_name} {case.port}/{case.protocol}")
        click.echo(f"{click.style(verdict, fg=_COLOURS[verdict], bold=True)}: {route}\n")
        print_table(("DIRECTION", "VERDICT", "STEP", "POLICY", "RULE"), _rows(outcome.sides))
        click.echo()
        for note in _unknowns(snapshot, outcome):
            click.echo(printable(f"Unknown: {note}"))
        if outcome.audit != outcome.sides:
            click.echo(f"Audit: once enforced, {_in_words(outcome.audit)}")


def _rows(sides: Sides) -> Iterator[tuple[object, ...]]:
    """A row for each possible answer. Below an unknown verdict, each says what it may be."""
    for direction, side in sides._asdict().items():
        is_unknown = side.verdict is TenantVerdict.UNKNOWN
        if is_unknown:
            yield direction, side.verdict, None, None, None
        for number, answer in enumerate(side.in_order()):
            verdict = f"may {answer.verdict}" if is_unknown else f"or {answer.verdict}" if number else answer.verdict
            yield "" if is_unknown or number else direction, verdict, answer.step, _policy(answer), answer.rule


def _policy(answer: Answer) -> str | None:
    return f"{answer.policy.kind} {answer.policy}" if answer.policy else None


def _in_words(sides: Sides) -> str:
    return f"{sides.verdict} (egress {sides.egress.verdict}, ingress {sides.ingress.verdict})"


def _unknowns(snapshot: TenantSnapshot, outcome: TenantOutcome) -> Iterator[str]:
    """What the unknown verdicts depend on, and what the user can do about it."""
    case, sides = outcome.cases[0], outcome.sides
    if snapshot.doubts:
        yield "the cluster-wide policies and the settings, which may differ from those used here; see the warning"
        return
    ends = {Direction.EGRESS: case.source, Direction.INGRESS: case.destination}
    for (direction, end), side in zip(ends.items(), sides, strict=True):
        if side.verdict is not TenantVerdict.UNKNOWN:
            continue
        if not isinstance(end, Endpoint):
            yield f"the {direction} policies of {end.name}, which you may not read"
        elif case.snat and direction is Direction.INGRESS:
            yield "the node that the client enters by, since policy may see that node in its place (SNAT)"
        elif any(isinstance(each, Endpoint) and snapshot.is_made_up(each) for each in ends.values()):
            yield f"which rule decides the {direction}; that may depend on where a pod runs that has not started yet"
        elif own_direction(case) is direction:
            yield f"which rule decides the {direction}; {_advice(outcome)}"
        else:
            yield f"whether the {direction} rules that name something in another namespace match this peer"


def _advice(outcome: TenantOutcome) -> str:
    hidden = outcome.cases[0].hidden[0]
    narrower = "to narrow it down, name the pods as NAMESPACE/sa/SERVICE_ACCOUNT"
    if hidden.translated:
        return f"that depends on the pods and the port that {hidden.name} leads to; {narrower}, and give their own port"
    if hidden.owner is Owner.NODE:
        return "that depends on the node's labels and addresses"
    if hidden.service_account:
        return "that depends on the other pods' labels, addresses or enrolment, or on a withheld rule"
    return f"that depends on what {hidden.name} is: a hostNetwork pod would count as its node; {narrower}"


def _as_json(snapshot: TenantSnapshot, outcome: TenantOutcome) -> dict[str, object]:
    case = outcome.cases[0]
    return {
        **_sides_as_json(outcome.sides),
        "protocol": case.protocol,
        "port": case.port,
        "from": _end_as_json(case.source),
        "to": _end_as_json(case.destination),
        "ends": {"from": case.source_name, "to": case.destination_name},
        "audit": _sides_as_json(outcome.audit),
        "unknown": list(_unknowns(snapshot, outcome)),
    }


def _sides_as_json(sides: Sides) -> dict[str, object]:
    return {"verdict": sides.verdict, "egress": _side_as_json(sides.egress), "ingress": _side_as_json(sides.ingress)}


def _side_as_json(side: PossibleAnswers) -> dict[str, object]:
    """The step, policy and rule are given only if they are certain."""
    possible = [answer.fields() for answer in side.in_order()]
    certain = possible[0] if len(possible) == 1 and not side.incomplete else _NO_ANSWER
    return {**certain, "verdict": side.verdict, "possible": possible}


def _end_as_json(end: End) -> dict[str, object]:
    if isinstance(end, Endpoint):
        return end.fields()
    return {"address": end.address and str(end.address), "pod": None, "identity": None, "hidden": True}
