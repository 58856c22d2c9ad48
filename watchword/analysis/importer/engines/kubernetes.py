"""Kubernetes' own policies and the access annotations, as the importer's rules.

They are not imported, since Watchword enforces them as they are. But Calico and Cilium merge them with their own, and
they bear on what an imported rule opens.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from policy.access_annotations import access_policy
from policy.flow import Direction
from policy.objects import Mesh, Namespace, Ref, Service, ServiceAccount
from policy.peers import DomainName, Group, LocalIdentities, Networks, Nodes, Peer, Pods
from policy.readers.field import FieldPath
from policy.rules import Action, Policy, Subject, Tier
from watchword.analysis.importer.engines.fields import split_ports
from watchword.analysis.importer.inventory import Inventory
from watchword.analysis.importer.labels import Holder, LabelKey, LabelTests, namespace_key
from watchword.analysis.importer.model import (
    Counterpart,
    ForeignRule,
    PeerTest,
    Place,
    PodTest,
    RuleChain,
    RuleEffect,
    Truth,
    all_of,
    always,
    any_of,
    negation,
    perhaps,
    pods_that,
)
from watchword.analysis.importer.regions import ALL_SLOTS
from watchword.sources.files import FileFinding

_EFFECTS = {Action.ALLOW: RuleEffect.ALLOW, Action.DENY: RuleEffect.DENY, Action.PASS: RuleEffect.PASS}


class NativeChains(NamedTuple):
    """What the planner asks of Kubernetes' own policies."""

    admin: RuleChain
    baseline: RuleChain
    openable: RuleChain  # allows a connection unless it is denied at a step that an identity Allow comes before
    verdict: RuleChain  # allows what Watchword would with no identity policy
    defaults: RuleChain  # like `openable`, but it also denies what `enforce`, `defaultDeny` or `isolate` closes


def is_outside(peer: Counterpart) -> Truth:
    """Whether a peer is neither a pod nor a node."""
    return Truth.of(not (peer.pod or peer.node))


class NativePolicies:
    """The policies of the input that Watchword enforces, other than its own kinds."""

    def __init__(self, inventory: Inventory, locate: Callable[[Ref, FieldPath, str], FileFinding]) -> None:
        self._inventory, self._locate = inventory, locate
        annotated = (found for found in inventory.objects.values() if isinstance(found, Namespace | Service))
        policies = (*inventory.objects.values(), *map(access_policy, annotated))
        self._policies = sorted(
            (found for found in policies if isinstance(found, Policy)), key=lambda p: (p.rank, p.ref)
        )
        self._pods = functools.cache(self._select)

    def rules(self, tier: Tier, *, blocks_match: PeerTest = always) -> list[ForeignRule]:
        """A tier's rules in order, and then its isolation. `blocks_match` limits the peers that a CIDR can match."""
        policies = [policy for policy in self._policies if policy.tier is tier]
        rules = [rule for policy in policies for rule in self._rules(policy, blocks_match)]
        return rules + [
            self._rule(policy, ("spec",), RuleEffect.ISOLATE, d) for policy in policies for d in policy.isolates
        ]

    def chains(self) -> NativeChains:
        admin, network, annotation, baseline = (
            self.rules(tier) for tier in (Tier.ADMIN, Tier.NETWORK, Tier.ANNOTATION, Tier.BASELINE)
        )
        # What these two tiers decide stays decided, whatever identity Allows there are.
        settled = [
            [rule if rule.effect is RuleEffect.PASS else replace(rule, effect=RuleEffect.EXEMPT) for rule in tier]
            for tier in (admin, [rule for rule in network if rule.effect is RuleEffect.ISOLATE])
        ]
        isolate, default_deny = map(self._isolations, (Tier.IDENTITY, Tier.CLUSTER_IDENTITY))
        return NativeChains(
            RuleChain([admin]),
            RuleChain([baseline]),
            RuleChain([*settled, annotation, baseline] if annotation or baseline else []),
            RuleChain([admin, network, annotation, baseline]),
            RuleChain([settled[0], isolate, settled[1], annotation, baseline, default_deny]),
        )

    def _isolations(self, tier: Tier) -> list[ForeignRule]:
        """The isolation by one of Watchword's own kinds. The label `enforce` acts like a `defaultDeny`."""
        policies = self._inventory.own_policies()
        for ref, found in self._inventory.objects.items():
            if isinstance(found, Namespace | ServiceAccount) and found.mesh is Mesh.ENFORCE:
                labelled = LocalIdentities(ref.namespace, ref.name) if ref.namespace else LocalIdentities(ref.name)
                policies.append(Policy(ref, Tier.CLUSTER_IDENTITY, Subject((labelled,)), isolates=(Direction.INGRESS,)))
        return [
            self._rule(policy, (), RuleEffect.ISOLATE, direction)
            for policy in policies
            if policy.tier is tier and not policy.audit_only
            for direction in policy.isolates
        ]

    def _rules(self, policy: Policy, blocks_match: PeerTest) -> Iterator[ForeignRule]:
        for direction in Direction:
            for index, rule in enumerate(policy.rules(direction)):
                path = ("metadata",) if policy.tier is Tier.ANNOTATION else ("spec", direction.value, index)
                slots, named = (ALL_SLOTS, ()) if rule.ports is None else split_ports(rule.ports)
                peers = any_of(self._peer(peer, blocks_match) for peer in rule.peers)
                bare = self._rule(policy, path, _EFFECTS[rule.action], direction)
                yield replace(bare, peers=peers, slots=slots, named_ports=named)

    def _rule(self, policy: Policy, path: FieldPath, effect: RuleEffect, direction: Direction) -> ForeignRule:
        selections = policy.subject.any_of
        namespace = selections[0].namespace if len(selections) == 1 else None
        place = Place(policy.ref, path, functools.partial(self._locate, policy.ref))
        excepted = (negation(self._pods(Pods(name))) for name in policy.subject.except_namespaces)
        subject = all_of([any_of(map(self._pods, selections)), *excepted])
        return ForeignRule(place, effect, namespace, subject, direction=direction, native=True)

    def _peer(self, peer: Peer, blocks_match: PeerTest) -> PeerTest:
        match peer:
            case Pods():
                return pods_that(self._pods(peer))
            case Nodes(selector):
                answer = Truth.MAYBE if selector.requirements else Truth.YES
                return lambda other: answer if other.node else Truth.NO
            case Networks(addresses):
                return all_of([blocks_match, self._inventory.within(addresses)])
            case DomainName():
                return all_of([is_outside, perhaps])
        return always if peer is Group.ANYONE else perhaps

    def _select(self, pods: Pods | LocalIdentities) -> PodTest:
        tests = LabelTests()
        within = [tests.in_namespace(pods.namespace)] if pods.namespace else []
        if isinstance(pods, Pods):
            within += (tests.of_selector(pods.namespaces, namespace_key), tests.of_selector(pods.pods))
        elif pods.service_account:
            within.append(tests.is_in(LabelKey(Holder.ACCOUNT_NAME), [pods.service_account]))
        return self._inventory.selecting(all_of(within), tests)
