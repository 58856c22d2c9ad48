"""A tenant's verdicts on every port between two ends of a matrix, of which one may be hidden."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from msgspec.structs import replace

from policy.cluster import policies_of
from policy.flow import Direction, Endpoint
from policy.objects import Ref
from policy.rules import Rule
from watchword.analysis.matrix.ends import MatrixEnd
from watchword.analysis.matrix.evaluator import port_sets_of
from watchword.analysis.matrix.ports import EVERY_PORT, PortSet, partition
from watchword.analysis.tenants.hidden_ends import HiddenEnd
from watchword.analysis.tenants.snapshot import TenantSnapshot
from watchword.analysis.tenants.verdicts import End, PossibleAnswers, Sides, TenantVerdict, sides_of

Row = MatrixEnd | HiddenEnd
Verdicts = tuple[TenantVerdict, TenantVerdict]  # of egress and of ingress
_ABSENT = TenantVerdict.DENY, TenantVerdict.DENY  # of a pair that has no IP version in common, or that the state lacks


class PairEvaluator:
    """Evaluates pairs in one state of the cluster. `state` is its index in each end's `roles`."""

    def __init__(self, snapshot: TenantSnapshot, state: int, enforce: bool) -> None:
        self._snapshot, self._state, self._enforce = snapshot, state, enforce
        self._cache: dict[Hashable, dict[Verdicts, PortSet]] = {}
        self._pods: dict[MatrixEnd, list[Endpoint]] = {}  # the cache of `_pods_of`

    def verdicts(self, source: Row, destination: Row) -> dict[Verdicts, PortSet]:
        """The ports that get each pair of verdicts. Workloads that policy treats alike are evaluated only once."""
        key = self._cache_key(source), self._cache_key(destination)
        if key not in self._cache:
            self._cache[key] = self._evaluate(source, destination)
        return self._cache[key]

    def is_made_up(self, end: MatrixEnd) -> bool:
        """Whether some pod of the workload has a made-up address."""
        return any(map(self._snapshot.is_made_up, self._pods_of(end)))

    def rules(self, end: MatrixEnd, direction: Direction) -> list[Rule]:
        classes = (own for _, own in end.roles[self._state][:1])
        sides = (own.egress if direction is Direction.EGRESS else own.ingress for own in classes)
        return [rule for side in sides for rule in side.rules]

    def policies(self, end: MatrixEnd, direction: Direction) -> list[tuple[object, ...]]:
        """All that the workload's policies say about one direction."""
        tiers = (self._snapshot.cluster.policies_for(own.example) for _, own in end.roles[self._state][:1])
        return [
            (policy.tier, policy.audit_only, direction in policy.isolates, policy.rules(direction))
            for each in tiers
            for policy in policies_of(each)
            if policy.rules(direction) or direction in policy.isolates
        ]

    def _cache_key(self, end: Row) -> Hashable:
        return (end.roles[self._state], end.namespace, self.is_made_up(end)) if isinstance(end, MatrixEnd) else end

    def _pods_of(self, end: MatrixEnd) -> list[Endpoint]:
        """The endpoints of the workload's pods in this state, with the made-up ones last."""
        if end not in self._pods:
            owners = map(self._snapshot.cluster.endpoint, end.addresses.members() if end.roles[self._state] else ())
            refs = {Ref("Pod", end.namespace or "", name) for name in end.pods}
            own = (owner for owner in owners if owner.pod and owner.pod.ref in refs)
            self._pods[end] = sorted(own, key=self._snapshot.is_made_up)
        return self._pods[end]

    def _evaluate(self, source: Row, destination: Row) -> dict[Verdicts, PortSet]:
        clients, servers = self._endpoints(source, "client"), self._endpoints(destination, "server")
        pairs = [(clients[version], servers[version]) for version in clients.keys() & servers.keys()]
        if not pairs:
            return {_ABSENT: EVERY_PORT}
        own = (source, Direction.EGRESS), (destination, Direction.INGRESS)
        rules = [rule for end, side in own if isinstance(end, MatrixEnd) for rule in self.rules(end, side)]
        found = defaultdict[Verdicts, PortSet](PortSet)
        for ports in partition(frozenset(each for pair in pairs for each in self._port_sets(rules, *pair))):
            sample = ports.ranges()[0]
            by_version = (
                sides_of(self._snapshot, *pair, sample.protocol, sample.first, audit=self._enforce) for pair in pairs
            )
            sides = Sides(*map(PossibleAnswers.union, zip(*by_version, strict=True)))
            found[sides.egress.verdict, sides.ingress.verdict] |= ports
        return found

    def _port_sets(self, rules: list[Rule], client: End, server: End) -> Iterable[PortSet]:
        if isinstance(server, HiddenEnd):
            assert isinstance(client, Endpoint)
            # With no address, a rule that names a Service may match on any port, so any address serves here.
            server = Endpoint(server.address or client.address)
        return port_sets_of(rules, self._snapshot.cluster, server)

    def _endpoints(self, end: Row, uid: str) -> dict[int, End]:
        """The end in each IP version that it may have. Two replicas get different UIDs, so that neither is `self`."""
        if isinstance(end, HiddenEnd):
            return dict.fromkeys([end.address.version] if end.address else (4, 6), end)
        # A class's example may be a pod of another namespace than the end's, so the end's own pods go before it.
        found = {version: own.example for version, own in end.roles[self._state]}
        found |= {pod.address.version: pod for pod in self._pods_of(end)}
        return {version: replace(each, pod=each.pod and replace(each.pod, uid=uid)) for version, each in found.items()}
