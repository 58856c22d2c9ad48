"""Writes needed rules as IdentityPolicies.

The YAML is written by hand, since no library both writes comments and quotes strings as kubectl's parser needs.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from ipaddress import ip_network
from itertools import groupby, product
from typing import NamedTuple, TypeVar

from policy import spans
from policy.flow import Direction
from policy.ports import PortRange, Protocol
from policy.readers.network_policy import PEERS_KEY
from watchword.analysis.flows.needed_rules import NeededRule, Omission, PeerKind, SuggestedPeer
from watchword.analysis.flows.record import LoggedAccount
from watchword.errors import printable

Item = TypeVar("Item")

_MAX_LIST_LENGTH, _MAX_RULE_NAME_LENGTH = 100, 100  # the CRD's limits
# In characters. `kubectl apply` keeps a copy of the object in an annotation, and annotations hold only 256 KiB.
_MAX_POLICY_SIZE = 100_000
_MAX_OMISSIONS = 50  # that are listed under one reason
# Text that every YAML parser reads as a string, with no quotes.
_PLAIN = re.compile(r"(?!(y|n|yes|no|on|off|true|false|null)$)[a-z][a-z0-9.-]*")


class DraftRule(NamedTuple):
    """One Allow rule of a suggested policy. Each of its `doubts` becomes a REVIEW comment."""

    direction: Direction
    peers: Sequence[SuggestedPeer]
    ports: Sequence[PortRange]
    plaintext: bool
    doubts: Sequence[str]

    def lines(self) -> Iterator[str]:
        key, first = PEERS_KEY[self.direction], self.peers[0]
        name = {PeerKind.FOREIGN: "foreign", PeerKind.ADDRESS: "addresses"}.get(first.kind, first.value)
        name = "-".join((key, *name) if isinstance(name, LoggedAccount) else (key, *name.split("/")))
        yield from (f"  # REVIEW: {doubt}." for doubt in self.doubts)
        yield f"  - name: {_text(name[:_MAX_RULE_NAME_LENGTH])}"
        yield "    action: Allow"
        yield from _list(key, [_peer(peer) for peer in self.peers])
        if self.ports[0].first:  # a Service needs none, since it stands for its target ports
            yield from _list("ports", [_port(port) for port in self.ports])
        if self.plaintext:
            yield "    allowPlaintext: true"


class DraftPolicy(NamedTuple):
    """One suggested IdentityPolicy. If the subject has no name, it is for the whole namespace."""

    subject: LoggedAccount
    rules: Sequence[DraftRule]

    def yaml(self) -> str:
        """The policy's manifest, whose name ends in a hash of its rules.

        A later suggestion with other rules therefore gets another name, and applying it takes no rule away.
        """
        spec = [f"  subject: {{serviceAccounts: [{_text(self.subject.name)}]}}"] if self.subject.name else []
        for direction, rules in groupby(self.rules, lambda rule: rule.direction):
            spec += [f"  {direction}:", *(line for rule in rules for line in rule.lines())]
        digest = hashlib.sha256("\n".join(line for line in spec if not line.startswith("  #")).encode()).hexdigest()
        name = f"{self.subject.name[:200].rstrip('.-') or 'dns'}-{digest[:8]}"
        head = [
            "apiVersion: watchword.dev/v1alpha1",
            "kind: IdentityPolicy",
            f"metadata: {{name: {_text(name)}, namespace: {_text(self.subject.namespace)}}}",
        ]
        return "\n".join((*head, "spec:", *spec))


def draft(doubts: dict[NeededRule, set[str]]) -> list[DraftPolicy]:
    """One policy for each ServiceAccount, and one for each namespace's DNS. A policy that is too large is split."""
    return [
        DraftPolicy(subject, rules)
        for subject, needs in groupby(sorted(doubts), lambda need: need.subject)
        for rules in _packed(_rules({need: doubts[need] for need in needs}))
    ]


def as_comments(omissions: Iterable[Omission]) -> Iterator[str]:
    """List the flows that got no rule, under their reasons. `omissions` must be sorted."""
    for reason, alike in groupby(omissions, lambda omission: omission.reason):
        flows = [omission.flow for omission in alike]
        yield f"# Left out: {printable(reason)}"
        yield from (f"#   {printable(flow)}" for flow in flows[:_MAX_OMISSIONS])
        rest = flows[_MAX_OMISSIONS:]
        if rest:
            yield f"#   and {len(rest):,} more"


def _rules(doubts: dict[NeededRule, set[str]]) -> Iterator[DraftRule]:
    """Merge one subject's needs into rules.

    Each peer's ports go into one rule. Only addresses share a rule, and only if they need the very same ports, since a
    rule admits each of its peers on each of its ports.
    """
    needs_of: dict[tuple[Direction, SuggestedPeer, bool, tuple[str, ...]], list[NeededRule]] = defaultdict(list)
    for need, need_doubts in doubts.items():
        needs_of[need.direction, need.peer, need.plaintext, tuple(sorted(need_doubts))].append(need)
    peers_of: dict[
        tuple[Direction, SuggestedPeer | None, tuple[PortRange, ...], bool, tuple[str, ...]], list[SuggestedPeer]
    ] = {}
    for (direction, peer, plaintext, remarks), needs in needs_of.items():
        alone = None if peer.kind is PeerKind.ADDRESS else peer  # in the key, it keeps any other peer out of the rule
        peers_of.setdefault((direction, alone, _ranges(needs), plaintext, remarks), []).append(peer)
    for (direction, _, ports, plaintext, remarks), peers in peers_of.items():
        for some_peers, some_ports in product(_chunks(peers), _chunks(ports)):
            yield DraftRule(direction, some_peers, some_ports, plaintext, remarks)


def _ranges(needs: Sequence[NeededRule]) -> tuple[PortRange, ...]:
    return tuple(
        PortRange(protocol, first, last)
        for protocol in Protocol
        for first, last in spans.merge((need.port, need.port) for need in needs if need.protocol is protocol)
    )


def _chunks(items: Sequence[Item]) -> list[Sequence[Item]]:
    return [items[start : start + _MAX_LIST_LENGTH] for start in range(0, len(items), _MAX_LIST_LENGTH)]


def _packed(rules: Iterable[DraftRule]) -> Iterator[list[DraftRule]]:
    """Divide the rules among as many policies as the limits on one demand."""
    packed: list[DraftRule] = []
    size = 0
    for rule in rules:
        rule_size = sum(map(len, rule.lines()))
        if len(packed) == _MAX_LIST_LENGTH or size + rule_size > _MAX_POLICY_SIZE:
            yield packed
            packed, size = [], 0
        packed.append(rule)
        size += rule_size
    yield packed


def _list(key: str, entries: Sequence[str]) -> list[str]:
    return (
        [f"    {key}: [{entries[0]}]"]
        if len(entries) == 1
        else [f"    {key}:", *(f"    - {entry}" for entry in entries)]
    )


def _peer(peer: SuggestedPeer) -> str:
    match peer:
        case (_, LoggedAccount(namespace, name)):
            return f"{{serviceAccount: {{namespace: {_text(namespace)}, name: {_text(name)}}}}}"
        case (PeerKind.FOREIGN, str(identity)):
            return f"{{spiffeID: {_text(identity)}}}"
        case (PeerKind.SERVICE, str(service)):
            namespace, name = service.split("/")
            return f"{{service: {{namespace: {_text(namespace)}, name: {_text(name)}}}}}"
        case (PeerKind.DOMAIN_NAME, str(name)):
            return f"{{domainName: {_text(name)}}}"
        case (PeerKind.ADDRESS, str(address)):
            return f"{{cidr: {_text(str(ip_network(address)))}}}"
        case _:
            return "{group: Nodes}"


def _port(port: PortRange) -> str:
    end = f", endPort: {port.last}" if port.last > port.first else ""
    return f"{{protocol: {port.protocol}, port: {port.first}{end}}}"


def _text(text: str) -> str:
    """A YAML string, quoted unless that is safe to omit. kubectl reads a bare `y` as true, and `1e3` as a number."""
    return text if _PLAIN.fullmatch(text) else json.dumps(text)
