"""Writes plans as manifests, with comments that say where each rule came from."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from policy.flow import Direction
from policy.ports import MAX_PORT, PortRange
from policy.readers.network_policy import PEERS_KEY
from watchword.analysis.importer.clauses import MAX_LIST_LENGTH
from watchword.analysis.importer.inventory import IMPORTED_LABEL
from watchword.analysis.importer.model import ForeignRule, RuleEffect
from watchword.analysis.importer.peer_classes import PLAINTEXT, SubjectGroup, WrittenPeer
from watchword.analysis.importer.planner import Plan, PlannedRule
from watchword.analysis.importer.regions import ALL_SLOTS, TCP, common, ranges_of
from watchword.analysis.importer.report import ImportReport
from watchword.errors import WatchwordError, printable

Item = TypeVar("Item")

_MAX_RULE_NAME_LENGTH, _MAX_STEM_LENGTH, _MAX_NAMESPACES = 100, 200, 1000
# In characters. `kubectl apply` keeps a copy of the object in an annotation, and annotations hold only 256 KiB.
_MAX_POLICY_SIZE = 100_000
# Text that every YAML parser reads as a string, with no quotes.
_PLAIN = re.compile(r"(?!(y|n|yes|no|on|off|true|false|null)$)[a-z][a-z0-9.-]*")
_BY_IDENTITY = ("serviceAccount", "namespace", "spiffeID", "trustDomain")
_UNSAID = {
    RuleEffect.ALLOW: ("unrestricted", "The original does not restrict these connections, and isolation would."),
    RuleEffect.DENY: ("not-allowed", "The original does not allow these connections here, and a wider policy would."),
}


class _Entry(NamedTuple):
    """The lines of one rule, and its direction."""

    direction: Direction
    lines: list[str]


def comment(text: object) -> str:
    """Line breaks and other control characters are escaped, so that the text cannot leave the comment."""
    return f"# {printable(str(text))}"


class PolicyWriter:
    """Writes the policies of each scope. Their names are the same in every import, so that one replaces the last."""

    def __init__(self, report: ImportReport, *, audit: bool) -> None:
        self._report, self._audit = report, audit

    def policies(self, plans: Sequence[Plan]) -> Iterator[str]:
        by_scope: dict[tuple[str, str], list[Plan]] = {}
        for plan in plans:
            by_scope.setdefault((plan.group.namespace or "", plan.group.account or ""), []).append(plan)
        for (namespace, account), own in sorted(by_scope.items()):
            if namespace:
                subject = [f"subject: {{serviceAccounts: [{_text(account)}]}}"] if account else []
                head = subject + self._isolation("isolate", own)
                yield from self._documents(namespace, f"-{account}" if account else "", head, own, "rules")
                name = f".{namespace}.{account}" if account else f".{namespace}"
                yield from self._documents("", name, [_cluster_subject(own[0].group)], own, "guards")
            else:
                for plan in own:
                    head = [_all_namespaces(plan.excepted), *self._isolation("defaultDeny", [plan])]
                    yield from self._documents("", f"-{plan.direction}", head, [plan], "guards", "rules")

    def _isolation(self, key: str, plans: Sequence[Plan]) -> list[str]:
        isolating = [plan for plan in plans if plan.isolates]
        origins = (
            line for plan in isolating for rule in plan.isolated_by for line in self._origin(rule, "Isolated by")
        )
        directions = ", ".join(plan.direction.title() for plan in isolating)
        return [*dict.fromkeys(origins), f"{key}: [{directions}]"] if isolating else []

    def _documents(self, namespace: str, suffix: str, head: list[str], plans: list[Plan], *kinds: str) -> Iterator[str]:
        """One policy with the rules in these fields of the plans. It is split if it is too large."""
        entries = [
            _Entry(plan.direction, lines)
            for plan in plans
            for kind in kinds
            for planned in getattr(plan, kind)
            for lines in self._rules(planned, plan.direction, is_guard=kind == "guards")
        ]
        is_own = "rules" in kinds
        shown = [
            _Entry(plan.direction, [line if line.startswith("#") else f"# {line}" for line in lines])
            for plan in plans
            for planned in (plan.commented_out if is_own else ())
            for lines in self._rules(planned, plan.direction, is_guard=False)
        ]
        if not (entries or shown or (is_own and any(plan.isolates for plan in plans))):
            return
        if len(suffix) > _MAX_STEM_LENGTH:
            suffix = f"{suffix[:_MAX_STEM_LENGTH].rstrip('.-')}-{hashlib.sha256(suffix.encode()).hexdigest()[:8]}"
        for number, part in enumerate(_packed(entries), 1):
            spec = [*head, f"mode: {'Audit' if self._audit else 'Enforce'}"]
            for direction in Direction:
                every = (*part, *shown) if number == 1 else part
                lines = [line for entry in every if entry.direction is direction for line in entry.lines]
                is_empty = all(line.startswith("#") for line in lines)
                spec += [f"{'# ' * is_empty}{direction}:", *lines] if lines else []
            yield "\n".join(
                [
                    "apiVersion: watchword.dev/v1alpha1",
                    f"kind: {'' if namespace else 'Cluster'}IdentityPolicy",
                    "metadata:",
                    f"  name: {_text(f'imported{number}{suffix}' if number > 1 else f'imported{suffix}')}",
                    *([f"  namespace: {_text(namespace)}"] if namespace else []),
                    f'  labels: {{{IMPORTED_LABEL}: "true"}}',
                    "spec:",
                    *(f"  {line}" for line in spec),
                ]
            )

    def _origin(self, rule: ForeignRule, verb: str) -> list[str]:
        ref, found = rule.place.ref, rule.place.finding("")
        place = f"{found.file}:{found.line}, " if found.line else ""
        reasons = (comment(f"INEXACT: it {finding.message}.") for finding in self._report.findings(rule))
        return [comment(f"{verb} {ref.kind} {ref} ({place}{found.field or 'spec'})."), *reasons]

    def _rules(self, planned: PlannedRule, direction: Direction, *, is_guard: bool) -> Iterator[list[str]]:
        effect, clause, origin = planned
        if origin:
            name = printable(origin.place.ref.name)[:_MAX_RULE_NAME_LENGTH]
            remarks = self._origin(origin, "The original denies these, in spite of" if is_guard else "From")
        else:
            name, remarks = _UNSAID[effect][0], [comment(_UNSAID[effect][1])]
        key = PEERS_KEY[direction]
        ports = [] if clause.slots == ALL_SLOTS else [_port(port) for port in ranges_of(clause.slots)]
        admits = effect is RuleEffect.ALLOW and direction is Direction.INGRESS and common(clause.slots, TCP)
        # An Allow demands a certificate only at an enrolled pod, so a rule for mTLS alone excepts Plaintext.
        in_plaintext = PLAINTEXT not in clause.exceptions and any(peer.key in _BY_IDENTITY for peer in clause.peers)
        for peers, some_ports in itertools.product(_chunks(clause.peers), _chunks(ports) or [[]]):
            yield [
                *remarks,
                f"- name: {_text(name)}",
                f"  action: {effect.name.title()}",
                *_list(key, [_peer(peer) for peer in peers]),
                *_list(f"except{key.title()}", [_peer(peer) for peer in clause.exceptions]),
                *_list("ports", some_ports),
                *(["  allowPlaintext: true"] if admits and in_plaintext else []),
            ]


def _cluster_subject(group: SubjectGroup) -> str:
    namespace = _text(group.namespace or "")
    if group.account:
        return f"subject: {{serviceAccounts: [{{namespace: {namespace}, name: {_text(group.account)}}}]}}"
    return f"subject: {{namespaces: [{namespace}]}}"


def _all_namespaces(excepted: Sequence[str]) -> str:
    if len(excepted) > _MAX_NAMESPACES:
        raise WatchwordError(f"over {_MAX_NAMESPACES:,} namespaces differ from the cluster-wide policy; import fewer")
    exceptions = f", exceptNamespaces: [{', '.join(map(_text, excepted))}]" if excepted else ""
    return f"subject: {{allNamespaces: true{exceptions}}}"


def _packed(entries: Sequence[_Entry]) -> Iterator[list[_Entry]]:
    """Divide the rules among as many policies as the limits on one demand."""
    packed: list[_Entry] = []
    size = 0
    for entry in entries:
        own_size = sum(len(line) for line in entry.lines if not line.startswith("#"))
        if len(packed) == MAX_LIST_LENGTH or size + own_size > _MAX_POLICY_SIZE:
            yield packed
            packed, size = [], 0
        packed.append(entry)
        size += own_size
    yield packed


def _chunks(items: Sequence[Item]) -> list[Sequence[Item]]:
    return [items[start : start + MAX_LIST_LENGTH] for start in range(0, len(items), MAX_LIST_LENGTH)]


def _list(key: str, entries: Sequence[str]) -> list[str]:
    if len(entries) > 1:
        return [f"  {key}:", *(f"  - {entry}" for entry in entries)]
    return [f"  {key}: [{entry}]" for entry in entries]


def _peer(peer: WrittenPeer) -> str:
    match peer:
        case ("serviceAccount", (namespace, name)):
            return f"{{serviceAccount: {{namespace: {_text(namespace)}, name: {_text(name)}}}}}"
        case ("group", (name,)):
            return f"{{group: {name}}}"
    return f"{{{peer.key}: {_text(peer.values[0])}}}"


def _port(port: PortRange) -> str:
    if (port.first, port.last) == (1, MAX_PORT):
        return f"{{protocol: {port.protocol}}}"
    end = f", endPort: {port.last}" if port.last > port.first else ""
    return f"{{protocol: {port.protocol}, port: {port.first}{end}}}"


def _text(text: str) -> str:
    """A YAML string, quoted unless that is safe to omit. kubectl reads a bare `y` as true, and `1e3` as a number."""
    return text if _PLAIN.fullmatch(text) else json.dumps(text, ensure_ascii=False)
