"""Groups connections by their decision, and finds the details that `decide` does not report."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from identity.spiffe import SpiffeID
from policy.addresses import AddressSet
from policy.cluster import Cluster, policies_of
from policy.decide import Decision, decide, decide_both
from policy.flow import Direction, Flow
from policy.matching import rule_matches
from policy.objects import Ref
from policy.ports import Protocol
from policy.rules import Action, Rule
from watchword.analysis.ambient_paths import AmbientPath
from watchword.analysis.ends.resolver import Connection


class Allow(NamedTuple):
    """An Allow rule, and the policy that it is in."""

    policy: Ref
    rule: Rule

    def fields(self) -> dict[str, str]:
        return {"kind": self.policy.kind, "policy": str(self.policy), "rule": self.rule.name}


class Explanation(NamedTuple):
    """Connections between two workloads that all get the same decision. The first one is shown for them all."""

    connections: list[Connection]
    decision: Decision
    audit: Decision  # as it would be if everything in audit mode were enforced

    @property
    def flow(self) -> Flow:
        return self.connections[0].flow

    @property
    def ambient(self) -> AmbientPath | None:
        return self.connections[0].ambient

    @property
    def snat(self) -> bool:
        """Whether ingress policy sees a node in place of the client."""
        entry = self.connections[0].entry
        return entry is not None and entry.snat

    @property
    def entry_nodes(self) -> list[str]:
        """The nodes that translate the connections. Empty unless the client dials a frontend, such as a node port."""
        return sorted(
            {node.ref.name for connection in self.connections if connection.entry for node in connection.entry.nodes}
        )

    @property
    def proof(self) -> str:
        """How the peer's identity is known."""
        return "certificate" if self.flow.mtls else "address"

    @property
    def among(self) -> AddressSet:
        """If an end is a foreign identity, the addresses at which it gets this decision."""
        return AddressSet.union(connection.among for connection in self.connections if connection.among)

    @property
    def servers(self) -> list[SpiffeID]:
        """If the user gave only a federated address, the identities there that get this decision."""
        found = (connection.flow.destination.identity for connection in self.connections if connection.any_server)
        return list(dict.fromkeys(filter(None, found)))

    def merged(self) -> list[Connection]:
        """The connections, each widened to all the addresses in `among`, so that one remedy covers those too."""
        among = self.among
        return [connection._replace(among=among) if connection.among else connection for connection in self.connections]


def explanations_of(cluster: Cluster, connections: Iterable[Connection]) -> list[Explanation]:
    """Decide the connections, and group those that come out alike. Denied groups come first."""
    alike = defaultdict(list)
    for connection in connections:
        decisions = connection.decision(cluster), connection.decision(cluster, audit=True)
        snat = connection.entry and connection.entry.snat
        key = (
            *decisions,
            connection.source,
            connection.destination,
            connection.flow.port,
            connection.sent.port,
            connection.flow.mtls,
            snat,
            connection.ambient,
        )
        alike[key].append(connection)
    explanations = (Explanation(group, decision, audit) for (decision, audit, *_), group in alike.items())
    return sorted(explanations, key=lambda explanation: (explanation.decision.allowed, explanation.audit.allowed))


def overridden(cluster: Cluster, flow: Flow, direction: Direction) -> list[Allow]:
    """The Allow rules that match a flow which this direction denies anyway."""
    if decide(cluster, flow, direction).allowed:
        return []
    return [allow for allow in _allows(cluster, flow, direction) if rule_matches(allow.rule, cluster, flow, direction)]


def needing_certificate(cluster: Cluster, flow: Flow, direction: Direction) -> list[Allow]:
    """The Allow rules that would match if the client showed a certificate, for a flow that is denied.

    A flow that would be denied once audit mode is enforced counts as denied.
    """
    if all(decide(cluster, flow, direction, audit=audit).allowed for audit in (False, True)):
        return []
    return [
        allow
        for allow in _allows(cluster, flow, direction)
        if not rule_matches(allow.rule, cluster, flow, direction)
        and rule_matches(replace(allow.rule, demands_certificate=False), cluster, flow, direction)
    ]


def allowed_under_mtls(cluster: Cluster, flow: Flow) -> bool:
    """Whether a denied TCP flow between two pods would be allowed if they had mTLS, by being enrolled."""
    possible = flow.protocol is Protocol.TCP and flow.source.pod is not None and flow.destination.pod is not None
    return (
        possible and not decide_both(cluster, flow).allowed and decide_both(cluster, replace(flow, mtls=True)).allowed
    )


def _allows(cluster: Cluster, flow: Flow, direction: Direction) -> Iterator[Allow]:
    """The Allow rules for this direction in the subject's enforced policies."""
    for policy in policies_of(cluster.policies_for(flow.subject(direction))):
        if not policy.audit_only:
            yield from (Allow(policy.ref, rule) for rule in policy.rules(direction) if rule.action is Action.ALLOW)
