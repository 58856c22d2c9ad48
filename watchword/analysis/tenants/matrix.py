"""A tenant's matrix, in two parts: the pairs whose verdict is certain, and what can be said of the rest.

The first part is an ordinary matrix, less the ends and pairs about which the snapshot may be wrong. In the second, a
few hidden ends stand for all that a workload's rules can tell apart: each ServiceAccount and namespace that they name,
every other namespace, the nodes, and the other addresses in the cluster's networks.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from policy.addresses import AddressSet
from policy.flow import Direction
from policy.objects import NAMESPACE_NAME_LABEL, NO_ACCOUNT
from policy.peers import Identity, LocalIdentities, Peer, Pods, ServiceEndpoints
from policy.rules import Policy, Rule
from watchword.analysis.foreign_identities import shared_networks
from watchword.analysis.matrix.ends import EndKind, MatrixEnd
from watchword.analysis.matrix.evaluator import MatrixEvaluator
from watchword.analysis.matrix.grid import Block, Value
from watchword.analysis.matrix.ports import EVERY_PORT, PortSet
from watchword.analysis.matrix.selection import select
from watchword.analysis.ranges import describe
from watchword.analysis.tenants.cases import TenantResolver
from watchword.analysis.tenants.hidden_ends import UNNAMED, HiddenEnd, Owner
from watchword.analysis.tenants.matching import may_match_pods_of, splits_pod_networks
from watchword.analysis.tenants.pairs import PairEvaluator, Row, Verdicts
from watchword.analysis.tenants.snapshot import TenantSnapshot
from watchword.analysis.tenants.verdicts import TenantVerdict
from watchword.sources.excerpts import WITHHELD_PODS


class UncertainPair(NamedTuple):
    """What is known of the connections between two ends on some ports, in each state of the cluster."""

    source: Row
    destination: Row
    ports: PortSet
    states: tuple[Verdicts, ...]

    @property
    def is_unknown(self) -> bool:
        return any(TenantVerdict.UNKNOWN in verdicts for verdicts in self.states)

    @property
    def changes(self) -> bool:
        return len(set(self.states)) > 1

    @property
    def may_close(self) -> bool:
        """Whether a change leaves some side that was not sure to deny it less sure to allow it."""
        sides = zip(self.states[0], self.states[-1], strict=True)
        return any(old != new and old != TenantVerdict.DENY and new != TenantVerdict.ALLOW for old, new in sides)


class TenantMatrix:
    """Splits a matrix into its two parts. It takes the evaluator of each state of the cluster, the old one first."""

    def __init__(self, all_ends: Sequence[MatrixEnd], *evaluators: MatrixEvaluator) -> None:
        self._evaluators = evaluators
        self._snapshots = [each.snapshot for each in evaluators if isinstance(each.snapshot, TenantSnapshot)]
        self.snapshot = self._snapshots[-1]
        self.ends = list(filter(None, map(self._known_part, all_ends)))
        self._workloads = [end for end in self.ends if end.kind is EndKind.WORKLOAD]
        self._states = [
            PairEvaluator(snapshot, state, evaluators[state].enforce) for state, snapshot in enumerate(self._snapshots)
        ]

    def select(
        self, source_names: Sequence[str], destination_names: Sequence[str], namespace: str, shown: set[MatrixEnd]
    ) -> tuple[list[MatrixEnd], list[MatrixEnd], list[UncertainPair]]:
        """The known ends that --from and --to name, and the uncertain pairs that have one of the `shown` workloads."""
        resolver = TenantResolver(self.snapshot, namespace)
        named = self._named(source_names, resolver, as_clients=True), self._named(destination_names, resolver)
        sources, destinations = ([end for end in self.ends if rows is None or end in rows] for rows in named)
        pairs = [pair for pair in self.uncertain(*named) if pair.source in shown or pair.destination in shown]
        return sources, destinations, pairs

    def certain(self, blocks: Iterable[Block[Value]]) -> list[Block[Value]]:
        """The blocks without the pairs of workloads whose verdicts depend on something that is not known."""
        if not self._uncertain_clients:
            return list(blocks)
        kept: list[Block[Value]] = []
        for block in blocks:
            by_sources = defaultdict(list)
            for destination in block.destinations:
                by_sources[block.sources - self._uncertain_clients.get(destination, set())].append(destination)
            kept += (Block(sources, frozenset(ends), block.value) for sources, ends in by_sources.items() if sources)
        return kept

    def uncertain(
        self, sources: Sequence[Row] | None = None, destinations: Sequence[Row] | None = None
    ) -> list[UncertainPair]:
        """The other pairs, with the ports on which they are not sure to be denied in every state."""
        found: list[UncertainPair] = []
        for source, destination in self._pairs(sources, destinations):
            parts: dict[tuple[Verdicts, ...], PortSet] = {(): EVERY_PORT}
            for state in self._states:
                verdicts = state.verdicts(source, destination)
                crossed = (
                    ((*seen, now), ports & own) for seen, ports in parts.items() for now, own in verdicts.items()
                )
                parts = {states: ports for states, ports in crossed if ports}
            found += (
                UncertainPair(source, destination, ports, states)
                for states, ports in parts.items()
                if not all(TenantVerdict.DENY in each for each in states)
            )
        return found

    def may_hide_changes(self, pairs: Iterable[UncertainPair]) -> bool:
        """Whether a connection may differ between the two states, besides those in the certain part.

        None can if only policies differ, and each workload whose rules differ keeps the same certain verdicts.
        """
        before, after = ({found.ref: found for found, _ in snapshot.given} for snapshot in self._snapshots)
        differing = [after.get(ref) or before[ref] for ref in {*before, *after} if before.get(ref) != after.get(ref)]
        enforces_more = self._evaluators[0].enforce != self._evaluators[1].enforce
        if self.snapshot.doubts:
            return True
        if not all(isinstance(found, Policy) for found in differing):
            return True  # the other namespaces' policies may treat a changed pod or Service differently
        for pair in pairs:
            if pair.changes or (enforces_more and pair.is_unknown):
                return True
            for side, end in enumerate((pair.source, pair.destination)):
                direction = (Direction.EGRESS, Direction.INGRESS)[side]
                if isinstance(end, MatrixEnd) and pair.states[0][side] is TenantVerdict.UNKNOWN:
                    old, new = (state.policies(end, direction) for state in self._states)
                    if old != new:
                        return True
        return False

    @cached_property
    def _hidden_addresses(self) -> AddressSet:
        snapshot = self.snapshot
        peers = (peer for evaluator in self._evaluators for peer in _peers_of(evaluator.rules))
        services = (peer.service for peer in peers if isinstance(peer, ServiceEndpoints))
        names_unreadable = any(service.namespace not in snapshot.namespaces for service in services)
        return snapshot.cluster_networks | (snapshot.endpoint_networks if names_unreadable else AddressSet())

    def _known_part(self, end: MatrixEnd) -> MatrixEnd | None:
        if end.kind in (EndKind.WORKLOAD, EndKind.NAME):
            return end
        # A foreign identity in the local trust domain may be one that is withheld.
        if end.kind is EndKind.NODE or (
            end.identity and end.identity.trust_domain == self.snapshot.cluster.trust_domain
        ):
            return None
        rest = end.addresses - self._hidden_addresses
        if end.kind is EndKind.FOREIGN:
            return end if rest == end.addresses else None
        return dataclasses.replace(end, name=describe(rest), addresses=rest) if rest.size else None

    @cached_property
    def _general_ends(self) -> dict[str, HiddenEnd]:
        """The hidden ends that every workload is tried against, by the name that selects each."""
        # As in any matrix, a node's way to its own pods is left out, unless policy can close it.
        node = None if self.snapshot.cluster.kubelet_only else UNNAMED
        ends = {
            "*/*": HiddenEnd("(other namespaces)", self._pod_owner, UNNAMED, NO_ACCOUNT),
            "nodes": HiddenEnd("nodes", Owner.NODE, node=node),
        }
        if self._hidden_addresses.size:
            ends["outside"] = HiddenEnd("(other addresses of the cluster)", Owner.OTHER)
        return ends

    @property
    def _pod_owner(self) -> Owner:
        return Owner.POD | Owner.OTHER if shared_networks(self.snapshot.cluster).size else Owner.POD

    def _named(self, names: Sequence[str], resolver: TenantResolver, *, as_clients: bool = False) -> list[Row] | None:
        """None if there are no names, which means every end."""
        found: list[Row] = []
        for name in names:
            hidden = self._hidden_by(name, resolver)
            found += hidden
            if not hidden or name in ("*/*", "outside"):
                found += select(self.ends, [name], resolver, as_clients=as_clients)
        return found if names else None

    def _hidden_by(self, name: str, resolver: TenantResolver) -> list[HiddenEnd]:
        if name == "*/*":
            return [self._general_ends[name]._replace(namespace=None, service_account=None)]
        if name in self._general_ends:
            return [self._general_ends[name]]
        namespace, _, rest = name.partition("/")
        if rest == "*":
            return [] if namespace in self.snapshot.namespaces else [HiddenEnd(name, self._pod_owner, namespace)]
        if name.endswith("/*") or any(end.name == name for end in self.ends):
            return []
        hidden = resolver.hidden(name)
        return [hidden] if hidden else []

    def _pairs(self, sources: Sequence[Row] | None, destinations: Sequence[Row] | None) -> Iterator[tuple[Row, Row]]:
        def hidden_peers(end: MatrixEnd, direction: Direction, named: Sequence[Row] | None) -> list[HiddenEnd]:
            if named is None:
                return [*self._named_by(end, direction), *self._general_ends.values()]
            return [peer for peer in named if isinstance(peer, HiddenEnd)]

        for end in self._workloads:
            if destinations is None or end in destinations:
                yield from ((peer, end) for peer in hidden_peers(end, Direction.INGRESS, sources))
                clients = self._uncertain_clients.get(end, set()) - (set() if end.replicated else {end})
                candidates = self._workloads if sources is None else sources
                yield from ((client, end) for client in (candidates if clients else ()) if client in clients)
        for end in self._workloads:
            if sources is None or end in sources:
                yield from ((end, peer) for peer in hidden_peers(end, Direction.EGRESS, destinations))

    def _named_by(self, end: MatrixEnd, direction: Direction) -> list[HiddenEnd]:
        """An end for each unreadable ServiceAccount and namespace that the workload's rules name."""
        trust_domain = self.snapshot.cluster.trust_domain
        rules = (rule for state in self._states for rule in state.rules(end, direction))
        named = {pair for peer in _peers_of(rules) if peer != WITHHELD_PODS for pair in _names_in(peer, trust_domain)}
        ends = []
        for namespace, account in sorted(named):
            if namespace not in self.snapshot.namespaces:
                name = f"{namespace}/sa/{account}" if account else f"{namespace}/*"
                if not account and any(other == namespace and own for other, own in named):
                    name += " (other ServiceAccounts)"
                ends.append(HiddenEnd(name, self._pod_owner, namespace, account or NO_ACCOUNT))
        return ends

    @cached_property
    def _uncertain_clients(self) -> dict[MatrixEnd, set[MatrixEnd]]:
        """For each workload, those whose connections to it are not certain.

        That depends only on a peer's namespace, and on whether its address is made up.
        """
        alike = defaultdict(list)
        for end in self._workloads:
            alike[end.namespace or "", any(state.is_made_up(end) for state in self._states)].append(end)
        found = defaultdict[MatrixEnd, set[MatrixEnd]](set)
        for end in self._workloads:
            for (namespace, is_made_up), peers in alike.items():
                if self._may_match(end, Direction.INGRESS, namespace, is_made_up):
                    found[end].update(peers)
                if self._may_match(end, Direction.EGRESS, namespace, is_made_up):
                    for peer in peers:
                        found[peer].add(end)
        return dict(found)

    def _may_match(self, end: MatrixEnd, direction: Direction, namespace: str, is_made_up: bool) -> bool:
        peers = (peer for state in self._states for peer in _peers_of(state.rules(end, direction)))
        return any(
            may_match_pods_of(self.snapshot, peer, end.namespace or "", namespace)
            or (is_made_up and splits_pod_networks(self.snapshot, peer))
            for peer in peers
        )


def _peers_of(rules: Iterable[Rule]) -> Iterator[Peer]:
    return (peer for rule in rules for peer in (*rule.peers, *rule.exceptions))


def _names_in(peer: Peer, trust_domain: str) -> Iterator[tuple[str, str]]:
    """Each namespace that a peer names, with an empty ServiceAccount, and again with any that it names there."""
    match peer:
        case Identity(identity) if identity.trust_domain == trust_domain and identity.service_account:
            yield from _names_in(LocalIdentities(*identity.service_account), trust_domain)
        case LocalIdentities(namespace, account):
            yield namespace, ""
            yield namespace, account or ""
        case Pods(_, namespaces, _):
            by_name = (each for each in namespaces.requirements if each.key == NAMESPACE_NAME_LABEL)
            yield from ((namespace, "") for requirement in by_name for namespace in requirement.values)
