"""What the checks know about the cluster, and whether an object that they cannot find really does not exist.

A repository usually holds only part of a cluster. If it has any workload in a namespace, it is taken to have all of
that namespace's. Nothing is assumed about the other namespaces.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from policy.flow import Direction, Endpoint
from policy.objects import ACCESS_ANNOTATION, Namespace, Ref
from policy.peers import LocalIdentities, Pods
from policy.readers.field import FieldPath
from policy.rules import Policy, Rule, Tier
from watchword.analysis.foreign_identities import shared_networks
from watchword.analysis.lint.coverage import namespace_of
from watchword.analysis.snapshot import Snapshot

_ISOLATING_FIELD = {Tier.NETWORK: "policyTypes", Tier.IDENTITY: "isolate", Tier.CLUSTER_IDENTITY: "defaultDeny"}


class LintWarning(NamedTuple):
    """A warning about one field of one object."""

    ref: Ref
    path: FieldPath
    message: str


class PlacedRule(NamedTuple):
    """A rule and its place in its policy, so that a warning can point at it."""

    policy: Policy
    direction: Direction
    number: int  # its index in the policy's rules for that direction
    rule: Rule

    def warning(self, message: str, *path: str | int) -> LintWarning:
        """A warning about this rule, or about the field at `path` within it."""
        return LintWarning(self.policy.ref, ("spec", self.direction.value, self.number, *path), message)


class LintContext:
    """A snapshot, indexed for the checks. `policies` is sorted by rank."""

    def __init__(self, snapshot: Snapshot, *, whole: bool = False, listed: Collection[str] = ()) -> None:
        self.snapshot = snapshot
        self.cluster = cluster = snapshot.cluster
        self.policies = sorted(cluster.every(Policy), key=lambda policy: policy.rank)
        self.documents = {manifest.object.ref: manifest.document for manifest in snapshot.given}
        self.whole = whole  # the objects were listed from a cluster, so none is missing
        self.listed = listed  # only these namespaces were listed from a cluster, and nothing is known of the others
        # A TrustDomain with the local name has networks, so a peer that is named by identity may live there.
        self.shares_identities = shared_networks(cluster).size > 0
        self.namespaces = {ref.namespace for ref in self.documents if ref.namespace}
        self.namespaces |= {namespace.ref.name for namespace in cluster.every(Namespace)}
        self._pods = defaultdict[str, list[Endpoint]](list)
        for workload in snapshot.workloads:
            ends = (cluster.endpoint(pod.addresses[0]) for pod in workload.pods)
            self._pods[workload.ref.namespace] += (end for end in ends if end.pod)

    def knows(self, namespace: str | None) -> bool:
        """Whether all the workloads of a namespace are known. With None, whether those of every namespace are."""
        return self.whole or namespace in (self.listed or self._pods)

    def pods(self, selection: Pods | LocalIdentities) -> list[Endpoint]:
        """The known pods that the selection matches. hostNetwork pods count as their node, and are left out."""
        namespace = namespace_of(selection)
        by_namespace = self._pods.values() if namespace is None else [self._pods.get(namespace, [])]
        return [end for ends in by_namespace for end in ends if selection.matches(end)]

    def subjects(self, policy: Policy) -> list[Endpoint]:
        """The known pods that the policy applies to."""
        return [
            end for selection in policy.subject.any_of for end in self.pods(selection) if policy.subject.matches(end)
        ]

    def rules(self) -> Iterator[PlacedRule]:
        return (rule for policy in self.policies for rule in rules_of(policy))


def path_of(policy: Policy, direction: Direction, rule: str | None) -> FieldPath:
    """The field that gave an answer: the rule of this name, or else the field that isolates the pod."""
    if policy.tier is Tier.ANNOTATION:
        return "metadata", "annotations", ACCESS_ANNOTATION
    for placed in rules_of(policy):
        if (placed.direction, placed.rule.name) == (direction, rule):
            return "spec", direction.value, placed.number
    return "spec", _ISOLATING_FIELD.get(policy.tier, "")


def rules_of(policy: Policy) -> Iterator[PlacedRule]:
    """The policy's rules, except for those that match nothing because they are invalid. Its reader reports those."""
    for direction in Direction:
        for number, rule in enumerate(policy.rules(direction)):
            if rule.peers:
                yield PlacedRule(policy, direction, number, rule)
