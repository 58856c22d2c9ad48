"""Finds rules that can never take effect.

A rule is reported if its exceptions cover all its peers, if other rules always decide first, if a NetworkPolicy denies
all that it allows, or if it names a port that no destination declares. The first two are proved from the selectors
alone. The last two are tried on the pods that are known.

In each function, `own` is the rule that is being checked.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from policy.decide import Step, decide
from policy.flow import Direction, Endpoint, Flow
from policy.peers import DomainName, LocalIdentities, Peer, Pods
from policy.ports import NamedPort, PortRange, Protocol, covers, resolve
from policy.readers.field import Field
from policy.readers.network_policy import PEERS_KEY
from policy.rules import Action, Tier
from policy.steps import FIRST_MATCH_TIERS, rules_before
from watchword.analysis.domain_names import NameableAddresses, patterns_in
from watchword.analysis.lint.context import LintContext, LintWarning, PlacedRule
from watchword.analysis.lint.coverage import (
    Selection,
    is_never_a_pod,
    namespace_of,
    peer_covers,
    peers_are_apart,
    ports_cover,
    subject_covers,
)
from watchword.wording import some_of


def dead_rules(survey: LintContext) -> Iterator[LintWarning]:
    rules = list(survey.rules())
    enforced = defaultdict[tuple[str, Direction], list[PlacedRule]](list)
    for rule in rules:
        if not rule.policy.audit_only:
            enforced[rule.policy.ref.namespace, rule.direction].append(rule)
    for rule in rules:
        # The rules that may override this one are the cluster-scoped ones, and those of its own namespace.
        namespaces = dict.fromkeys(("", rule.policy.ref.namespace))
        others = [other for namespace in namespaces for other in enforced[namespace, rule.direction]]
        warning = _excepted(rule) or _shadowed(survey, rule, others) or _closed_by_network_policy(survey, rule, others)
        if warning:
            yield warning
        yield from _undeclared_ports(survey, rule)


def _excepted(own: PlacedRule) -> LintWarning | None:
    """Warn if the rule's exceptions cover every one of its peers."""
    if all(any(peer_covers(exception, peer) for exception in own.rule.exceptions) for peer in own.rule.peers):
        key = f"except{PEERS_KEY[own.direction].title()}"
        return own.warning("leaves out every peer of the rule, which can never take effect", key)
    return None


def _shadowed(context: LintContext, own: PlacedRule, others: list[PlacedRule]) -> LintWarning | None:
    """Warn if, for each of the rule's peers, rules that decide first cover all of its ports."""
    before = [
        other for other in _deciding_first(own, others) if subject_covers(other.policy.subject, own.policy.subject)
    ]
    shadowing = []
    for peer in own.rule.peers:
        covering = [other for other in before if _always_matches(other, peer)]
        if context.shares_identities and isinstance(peer, LocalIdentities):
            # The peer also matches workloads of another cluster, which an admin rule's selectors do not.
            covering = [other for other in covering if not any(isinstance(wide, Pods) for wide in other.rule.peers)]
        if not ports_cover((other.rule.ports for other in covering), own.rule.ports):
            return None
        # Name one rule that covers all the ports, or else all the rules that cover them together.
        shadowing += [other for other in covering if ports_cover([other.rule.ports], own.rule.ports)][:1] or covering
    names = dict.fromkeys(
        f"rule {other.rule.name} of {other.policy.ref.kind} {other.policy.ref}" for other in shadowing
    )
    return own.warning(f"can never take effect: all that it matches is decided first by {some_of(list(names))}")


def _deciding_first(own: PlacedRule, others: Iterable[PlacedRule]) -> Iterator[PlacedRule]:
    """The rules that decide in place of this one where both match.

    Within a first-match tier, that is every earlier rule. Otherwise it is each rule that comes earlier in the order of
    steps and has the opposite action: to repeat a verdict in another tier is a safeguard, and not a mistake. An Admin
    rule that comes after an Admin Pass is left out, since the Pass may skip it.
    """
    # A Baseline rule is meant to be overridden by the other tiers, so only its own tier can shadow it.
    earlier_kinds = [] if own.policy.tier is Tier.BASELINE else rules_before(own.policy.tier, own.rule.action)
    admin_may_have_passed = False
    for other in others:
        tier, action = other.policy.tier, other.rule.action
        if tier is own.policy.tier and tier in FIRST_MATCH_TIERS:
            if (other.policy.rank, other.number) < (own.policy.rank, own.number):
                yield other
        elif tier is Tier.ADMIN and action is Action.PASS:
            admin_may_have_passed = True
        elif (tier, action) in earlier_kinds and action is not own.rule.action:  # noqa: SIM102
            if not (tier is Tier.ADMIN and admin_may_have_passed):
                yield other


def _always_matches(other: PlacedRule, peer: Peer) -> bool:
    """Whether the rule matches all that `peer` does, with none of it among the rule's exceptions."""
    return any(peer_covers(own_peer, peer) for own_peer in other.rule.peers) and all(
        peers_are_apart(exception, peer) for exception in other.rule.exceptions
    )


def _closed_by_network_policy(context: LintContext, own: PlacedRule, others: list[PlacedRule]) -> LintWarning | None:
    """Warn of an identity Allow if NetworkPolicies deny all that it allows, among the known pods.

    No identity rule can open what a NetworkPolicy has closed.
    """
    if own.policy.tier is not Tier.IDENTITY or own.rule.action is not Action.ALLOW:
        return None
    closing = set()
    if context.shares_identities:  # its peers may be in another cluster too, and an ipBlock may let those in
        return None
    pods = _known_pods(context, (peer for peer in own.rule.peers if not isinstance(peer, DomainName)))
    peers = [] if pods is None else pods + _named_ends(context, own, others)
    for subject in context.subjects(own.policy):
        for peer in peers:
            if peer.has_owner_of(subject):
                continue
            source, destination = (peer, subject) if own.direction is Direction.INGRESS else (subject, peer)
            for protocol, port in _ports_to_try(own, others, destination):
                answer = decide(context.cluster, Flow.new(source, destination, protocol, port), own.direction)
                if answer.allowed or answer.step is not Step.NETWORK_POLICY:
                    return None
                closing.add(f"NetworkPolicy {answer.policy}")
    message = f"has no effect: {some_of(sorted(closing))} closes all that it allows, and must allow it too"
    return own.warning(message) if closing else None


def _named_ends(context: LintContext, own: PlacedRule, others: list[PlacedRule]) -> list[Endpoint]:
    """An end with the rule's DNS names, in each range of addresses that the rules tell apart."""
    rules = [other.rule for other in others]
    own_names = [peer for peer in own.rule.peers if isinstance(peer, DomainName)]
    if not own_names:
        return []
    names = tuple(name for name in patterns_in([own.rule, *rules]) if any(n.matches_name(name) for n in own_names))
    return [Endpoint(example, names=names) for _, example in NameableAddresses(context.cluster).ranges(rules)]


def _ports_to_try(own: PlacedRule, others: list[PlacedRule], destination: Endpoint) -> set[tuple[Protocol, int]]:
    """The ports at which some rule's range begins. If any port of this rule is open, one of these is."""
    declared = destination.pod.ports if destination.pod else ()
    ranges = resolve(own.rule.ports or map(PortRange, Protocol), declared)
    other_ranges = resolve((port for other in others for port in other.rule.ports or ()), declared)
    return {(span.protocol, span.first) for span in ranges + other_ranges if covers(ranges, span.protocol, span.first)}


def _undeclared_ports(context: LintContext, own: PlacedRule) -> Iterator[LintWarning]:
    """Warn of each named port that no destination of the rule declares."""
    named = [port for port in own.rule.ports or () if isinstance(port, NamedPort)]
    if not named:
        return
    if own.direction is Direction.INGRESS:
        pods = _known_pods(context, own.policy.subject.any_of)
    else:
        pods = _known_pods(context, own.rule.peers)
    never_pods = own.direction is Direction.EGRESS and all(map(is_never_a_pod, own.rule.peers))
    field = Field(context.documents[own.policy.ref])["spec"][own.direction.value].items()[own.number]
    # Find each name in the manifest, for its line number. The policy APIs keep it under different keys.
    for entry in field["ports"].items() or field["protocols"].items():
        for written in (entry[key] for key in ("port", "namedPort", "destinationNamedPort")):
            ports = [port for port in named if port.name == written.value]
            if ports and never_pods:
                yield LintWarning(
                    own.policy.ref, written.path, "can never match: only pods name their ports; write a number"
                )
            elif ports and pods and not any(resolve(ports, end.pod.ports) for end in pods if end.pod):
                port = " ".join(filter(None, (ports[0].protocol, f"port named {written.value}")))
                yield LintWarning(
                    own.policy.ref, written.path, f"can never match: no destination pod declares a {port}"
                )


def _known_pods(context: LintContext, peers: Iterable[Peer]) -> list[Endpoint] | None:
    """The pods that the peers match. None if they may also match a pod that is not known, or something else."""
    found = []
    for peer in peers:
        if not (isinstance(peer, Selection) and context.knows(namespace_of(peer))):
            return None
        found += context.pods(peer)
    return found
