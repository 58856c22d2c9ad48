"""Reads Calico's NetworkPolicies and GlobalNetworkPolicies.

Calico goes through the tiers in order, and through each tier's policies and their rules. The first Allow or Deny
decides, and a Pass goes on to the next tier. If a tier has a policy for the pod and no rule matches, the tier's default
action applies, which is Deny unless it says Pass. Kubernetes' NetworkPolicies count as policies of the default tier.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from policy.flow import Direction
from policy.readers.field import Field, quote
from policy.readers.network_policy import read_directions
from policy.rules import Tier
from watchword.analysis.importer.engines.calico_rules import CalicoRuleReader
from watchword.analysis.importer.engines.calico_selectors import ACCOUNT_PREFIX, NAMESPACE_PREFIX, read_expression
from watchword.analysis.importer.engines.fields import of_kind, place_of
from watchword.analysis.importer.engines.kubernetes import NativePolicies
from watchword.analysis.importer.inventory import Inventory
from watchword.analysis.importer.labels import LabelTests
from watchword.analysis.importer.model import ForeignRule, PodTest, Reading, RuleChain, RuleEffect, all_of, always
from watchword.analysis.importer.regions import ALL_SLOTS
from watchword.sources.files import FileFinding
from watchword.sources.foreign import ForeignObject

_ACTIONS = {"Allow": RuleEffect.ALLOW, "Deny": RuleEffect.DENY, "Pass": RuleEffect.PASS, "Log": None}
_DEFAULT_ACTIONS = {"Deny": RuleEffect.ISOLATE, "Pass": RuleEffect.PASS}
_DEFAULT_TIER, _ADMIN_TIER = "default", "kube-admin"
_NETWORK_POLICY_ORDER = 1000
_KEYS = ("tier", "order", "selector", "serviceAccountSelector", "types", "ingress", "egress", "performanceHints")
_GLOBAL_KEYS = (*_KEYS, "namespaceSelector", "doNotTrack", "preDNAT", "applyOnForward")


class _Tier(NamedTuple):
    order: float
    default: RuleEffect


class _Policy(NamedTuple):
    """A policy's rules, and what it is sorted by. Calico's versions break a tie in `order` by different names."""

    order: float
    name: str
    former_name: str
    rules: list[ForeignRule]


_BUILT_IN_TIERS = {_ADMIN_TIER: _Tier(1000, RuleEffect.PASS), _DEFAULT_TIER: _Tier(1_000_000, RuleEffect.ISOLATE)}


def read_calico(objects: Sequence[ForeignObject], inventory: Inventory, native: NativePolicies) -> Reading:
    policies = of_kind(objects, "NetworkPolicy", "GlobalNetworkPolicy")
    if not policies:
        return Reading([], [], [])
    tiers = _BUILT_IN_TIERS | {found.ref.name: _read_tier(found) for found in of_kind(objects, "Tier")}
    reader = _PolicyReader(objects, inventory)
    by_tier = defaultdict[str, list[_Policy]](list)
    for found in policies:
        tier, ref = found.spec["tier"].text() or _DEFAULT_TIER, found.ref
        if tier not in tiers:
            found.spec["tier"].error(f"is {quote(tier)}, whose order is unknown; add that Tier to the input")
            continue
        former = f"{ref.namespace}/{tier}.{ref.name.removeprefix(f'{tier}.')}".removeprefix("/")
        name = f"{ref.name}/{ref.namespace}/{ref.kind}"
        by_tier[tier].append(_Policy(_read_order(found.spec), name, former, reader.rules(found)))
    for rule in native.rules(Tier.NETWORK):
        ref = rule.place.ref
        names = f"{ref.name}/{ref.namespace}/Kubernetes", f"{ref.namespace}/knp.default.{ref.name}"
        by_tier[_DEFAULT_TIER].append(_Policy(_NETWORK_POLICY_ORDER, *names, [rule]))
    by_tier[_ADMIN_TIER].append(_Policy(0, "", "", native.rules(Tier.ADMIN)))

    def chain(tie_break: Callable[[_Policy], str]) -> RuleChain:
        made = []
        for name in sorted(by_tier, key=lambda name: (tiers[name].order, name)):
            ranked = sorted(by_tier[name], key=lambda policy: (policy.order, tie_break(policy)))
            rules = [rule for policy in ranked for rule in policy.rules]
            ends = [replace(rule, effect=tiers[name].default) for rule in rules if rule.effect is RuleEffect.ISOLATE]
            made.append([*(_last_resort(rule) for rule in rules if rule.effect is not RuleEffect.ISOLATE), *ends])
        return RuleChain(made, merges_native=True)

    ties = [finding for tier in by_tier.values() for finding in _ties(tier, inventory)]
    chains = [chain(lambda policy: policy.name), *([chain(lambda policy: policy.former_name)] if ties else [])]
    return Reading(chains, reader.left_out + ties, [])


def _ties(policies: Sequence[_Policy], inventory: Inventory) -> Iterator[FileFinding]:
    """A finding for each Deny or Pass that a rule with another action comes before in only some versions of Calico."""
    pods = [*inventory.pods, *map(inventory.placeholder, inventory.existing)]
    for policy in policies:
        closing = [rule for rule in policy.rules if rule.effect in (RuleEffect.DENY, RuleEffect.PASS)]
        tied = [other for other in policies if other.order == policy.order] if closing else []
        moving = [other for other in tied if (other.name < policy.name) != (other.former_name < policy.former_name)]
        for rule in closing:
            selected = list(filter(rule.subject, pods)) if moving else []
            namespaces = {None, *(pod.namespace for pod in selected)}
            for rival in (rival for other in moving for rival in other.rules if rival.namespace in namespaces):
                differs = rival.direction is rule.direction and rival.effect not in (rule.effect, RuleEffect.ISOLATE)
                if differs and any(map(rival.subject, selected)):
                    ref = rival.place.ref
                    yield rule.place.finding(
                        f"has the order of {ref.kind} {ref}, and Calico's versions differ in which comes first, so the"
                        " stricter outcome is taken; give them different orders"
                    )
                    break


def _last_resort(rule: ForeignRule) -> ForeignRule:
    """A Deny of everything is how Calico's users isolate pods. As a Watchword Deny, no later Allow could open it."""
    is_total = rule.effect is RuleEffect.DENY and rule.peers is always and rule.slots == ALL_SLOTS
    return replace(rule, effect=RuleEffect.ISOLATE) if is_total else rule


def _read_tier(found: ForeignObject) -> _Tier:
    spec = found.spec.mapping("order", "defaultAction")
    return _Tier(_read_order(spec), spec["defaultAction"].choice(_DEFAULT_ACTIONS, RuleEffect.ISOLATE))


def _read_order(spec: Field) -> float:
    """With no order, it comes last."""
    order = spec["order"]
    if isinstance(order.value, int | float) and not isinstance(order.value, bool):
        return order.value
    if order.present:
        order.error(f"is {quote(order.value)}; write a number, without quotes")
    return math.inf


class _PolicyReader:
    def __init__(self, objects: Sequence[ForeignObject], inventory: Inventory) -> None:
        self.left_out: list[FileFinding] = []
        self._inventory = inventory
        self._rules = CalicoRuleReader(objects, inventory)

    def rules(self, found: ForeignObject) -> list[ForeignRule]:
        """A policy's rules, and an ISOLATE for each direction that it governs."""
        spec, namespace = found.spec.mapping(*(_KEYS if found.ref.namespace else _GLOBAL_KEYS)), found.ref.namespace
        for key in ("doNotTrack", "preDNAT"):
            if spec[key].boolean():
                self._leave_out(found, spec[key], "is for hosts, which Watchword does not police, so it is left out")
                return []
        subject, rules = self._subject(found), []
        for direction, doubt in _directions(found).items():
            bare = ForeignRule(
                place_of(found, spec), RuleEffect.ISOLATE, namespace or None, subject, direction=direction
            )
            for field in spec[direction].items():
                effect = field["action"].required("Allow, Deny, Pass or Log").choice(_ACTIONS, RuleEffect.DENY)
                if effect is None:
                    self._leave_out(found, field, "only logs, so it is left out")
                else:
                    rules.append(self._rules.read(field, replace(bare, place=place_of(found, field), effect=effect)))
            rules.append(replace(bare, doubt=doubt))
        return rules

    def _subject(self, found: ForeignObject) -> PodTest:
        tests, spec = LabelTests(), found.spec
        parts = [tests.in_namespace(found.ref.namespace)] if found.ref.namespace else []
        parts += (
            read_expression(spec[key], tests, prefix)
            for key, prefix in (
                ("selector", ""),
                ("namespaceSelector", NAMESPACE_PREFIX),
                ("serviceAccountSelector", ACCOUNT_PREFIX),
            )
        )
        if any(map(all_of(parts), self._rules.hosts)):
            self._leave_out(found, spec["selector"], "also selects HostEndpoints, which Watchword does not police")
        return self._inventory.selecting(all_of(parts), tests, self._rules.hosts)

    def _leave_out(self, found: ForeignObject, field: Field, message: str) -> None:
        self.left_out.append(found.finding(field.path, message))


def _directions(found: ForeignObject) -> dict[Direction, str]:
    """The directions that a policy governs, each with a doubt if that is not certain."""
    spec = found.spec
    listed = read_directions(spec["types"])
    if listed:
        return dict.fromkeys(listed, "")
    implied = [direction for direction in Direction if spec[direction].value] or [Direction.INGRESS]
    # Calico's API fills `types` in. Its agent takes an object that was written straight to the CRD to govern both.
    is_raw = found.root["apiVersion"].text().startswith("crd.")
    doubt = "has no types, so that Calico may apply it in both directions"
    return (dict.fromkeys(Direction, doubt) if is_raw else {}) | dict.fromkeys(implied, "")
