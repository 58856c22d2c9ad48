"""Finds the policies that would allow a denied connection, or the rules that stand in their way.

A remedy is never guessed. Each policy is added to a copy of the cluster, and the connection is decided again. For each
direction that is denied:

1. If a NetworkPolicy isolates the pod, add a NetworkPolicy, since no identity rule can open that denial.
2. If it is still denied, and the table of steps says that an identity Allow lifts this denial, add an IdentityPolicy.
   Both kinds are needed when both kinds isolate the pod.
3. If it is denied even then, a Deny rule comes before any Allow that a namespace can write. That rule is an obstacle.
   The remedy then lists the obstacles and offers no policy, since none would be enough.
   So is the TrustDomain, if the connection must be HBONE and cannot be. So is a NetworkPolicy, if the server is known
   only by a DNS name, which it cannot allow.

The connections share one copy of the cluster, so a policy that is added for one replica serves the others too.

A remedy only adds. Each policy gets a name that is not taken, so that applying it replaces nothing, and it isolates no
pod that was not isolated before. It can still admit more than was asked for, such as another workload with the same
ServiceAccount, or every node after SNAT. `Remedy.also_covers` says so.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from policy.addresses import AddressSet
from policy.decide import Answer, Step, decide
from policy.flow import Direction, Endpoint
from policy.objects import Ref
from policy.peers import LocalIdentities, Networks, Peer, Pods
from policy.rules import Policy, Tier
from policy.steps import opened_by
from watchword.analysis.ambient_paths import AmbientPath
from watchword.analysis.ends.resolver import Connection
from watchword.analysis.explain.allow_policies import Document, identity_policy, network_policy
from watchword.analysis.placement import manifest_of
from watchword.analysis.ranges import describe
from watchword.analysis.snapshot import Snapshot


class Remedy(NamedTuple):
    """Either the policies to apply, or the rules that must change first."""

    policies: list[Document]
    obstacles: list[tuple[Direction, Answer]]  # denials that no added policy lifts. If there are any, no `policies`
    also_covers: list[str]  # who else the policies would match, in words


def remedy_for(snapshot: Snapshot, connections: Sequence[Connection]) -> Remedy:
    trial = _Trial(snapshot)
    obstacles: list[tuple[Direction, Answer]] = []
    addresses = set()
    for connection in connections:
        if connection.any_server:  # we do not know which identity is meant, and must not allow all that may be there
            continue
        addresses |= {connection.sent.source.address, connection.flow.destination.address}
        for direction in (Direction.EGRESS, Direction.INGRESS):
            answer = trial.open(connection, direction)
            if not answer.allowed:
                obstacles.append((direction, answer))
    if obstacles:
        return Remedy([], list(dict.fromkeys(obstacles)), [])
    others = [
        workload.name
        for workload in snapshot.workloads
        if addresses.isdisjoint(address for pod in workload.pods for address in pod.addresses)
        and trial.covers(snapshot.cluster.endpoint(workload.pods[0].addresses[0]))
    ]
    opened = trial.networks()
    if opened.size and any(connection.among for connection in connections):
        # The user asked about a foreign identity, but a rule by address admits everyone who is there.
        others.append(f"anyone at {describe(opened)}")
    if any(connection.flow.destination.names for connection in connections):
        others.append("any other name at the same addresses")
    if any(_is_hidden_by_snat(snapshot, connection) for connection in connections):
        others.append("every node, and any client that enters by another node than the server's")
    if any(_is_blocked_at_hbone_port(snapshot, connection) for connection in connections):
        others.insert(0, "every TCP port between these ambient pods")
    return Remedy(trial.documents, [], others)


def _is_blocked_at_hbone_port(snapshot: Snapshot, connection: Connection) -> bool:
    return connection.ambient is AmbientPath.ZTUNNEL and not connection.decision(snapshot.cluster).allowed


def _is_hidden_by_snat(snapshot: Snapshot, connection: Connection) -> bool:
    """Whether ingress is denied and policy sees only a node, so that a remedy must admit the nodes."""
    entry = connection.entry
    return entry is not None and entry.snat and not connection.decision(snapshot.cluster).ingress.allowed


class _Trial:
    """A copy of the cluster, to which policies are added until the connections are allowed."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.documents: list[Document] = []
        self._cluster = snapshot.new_cluster()
        self._policies = {policy.ref: policy for policy in self._cluster.every(Policy)}
        self._added: list[Policy] = []

    def open(self, connection: Connection, direction: Direction) -> Answer:
        """Add the policies that this direction needs, and return its answer with them in place."""
        seen = self._as_seen(connection, direction)
        answer = decide(self._cluster, seen.flow, direction)
        if not answer.allowed and answer.step is Step.NETWORK_POLICY and answer.policy and not connection.made_up:
            self._add(network_policy(seen, direction, self._policies[answer.policy]))
            answer = decide(self._cluster, seen.flow, direction)
        if not answer.allowed and Tier.IDENTITY in opened_by(answer.step, answer.rule):
            self._add(identity_policy(seen, direction))
        return connection.answer(self._cluster, direction)

    def _as_seen(self, connection: Connection, direction: Direction) -> Connection:
        """The connection with the ends and the port that a rule for this direction must name."""
        if connection.entry is None:
            return connection._replace(flow=connection.seen_on(direction))
        if direction is Direction.INGRESS:  # after SNAT the client may show as any node, so allow them all
            nodes = AddressSet.of(self._cluster.node_addresses())
            return connection._replace(among=nodes) if connection.entry.snat else connection
        to_a_backend = connection.sent.destination == connection.flow.destination
        return connection._replace(flow=connection.sent, service=connection.service if to_a_backend else None)

    def covers(self, end: Endpoint) -> bool:
        """Whether an added policy matches this pod, as its subject or as a peer."""
        return any(policy.subject.matches(end) for policy in self._added) or any(
            peer.matches(end) for peer in self._peers() if isinstance(peer, Pods | LocalIdentities)
        )

    def networks(self) -> AddressSet:
        """The addresses that the added policies allow by CIDR."""
        return AddressSet.union(peer.addresses for peer in self._peers() if isinstance(peer, Networks))

    def _peers(self) -> Iterator[Peer]:
        return (peer for policy in self._added for rule in (*policy.ingress, *policy.egress) for peer in rule.peers)

    def _add(self, document: Document) -> None:
        """Add the policy under a name that is not taken, so that applying it replaces nothing."""
        metadata = document["metadata"]
        refs = (Ref(document["kind"], metadata["namespace"], name) for name in _names_like(metadata["name"]))
        metadata["name"] = next(ref for ref in refs if ref not in self._policies).name
        policy = manifest_of(document).object
        assert isinstance(policy, Policy)
        self._cluster.apply(policy)
        self._policies[policy.ref] = policy
        self._added.append(policy)
        self.documents.append(document)


def _names_like(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name}-{number}" for number in itertools.count(2))
