"""Turns the two ends that a tenant names into connections, and finds what can be said of each."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from policy.addresses import Address, parse_address
from policy.flow import Direction, Endpoint
from policy.objects import Ref, Service
from policy.ports import Protocol
from policy.readers.field import quote
from policy.readers.values import is_usable_name
from watchword.analysis.domain_names import parse_domain_name
from watchword.analysis.ends.resolver import Connection, EndResolver
from watchword.analysis.ends.spiffe_ids import parse_spiffe_end
from watchword.analysis.explain.remedy import Remedy, remedy_for
from watchword.analysis.foreign_identities import flow_of, shared_networks
from watchword.analysis.tenants.hidden_ends import HiddenEnd, Owner, hidden_at
from watchword.analysis.tenants.snapshot import TenantSnapshot
from watchword.analysis.tenants.verdicts import End, PossibleAnswers, Sides, TenantVerdict, sides_of
from watchword.errors import WatchwordError

_ANY_NODE = HiddenEnd("a node", Owner.NODE)


class TenantCase(NamedTuple):
    """One client's connection to one server."""

    source_name: str
    destination_name: str
    source: End
    destination: End
    protocol: Protocol
    port: int | str  # the server's, or the one that was dialled if the server's is not known
    snat: bool = False  # it may enter by a node that hides the client's address
    connection: Connection | None = None  # set if the snapshot knows both ends, and how one reaches the other

    @property
    def hidden(self) -> list[HiddenEnd]:
        return [end for end in (self.source, self.destination) if isinstance(end, HiddenEnd)]

    def sides(self, snapshot: TenantSnapshot, *, audit: bool = False) -> Sides:
        port = self.port if isinstance(self.port, int) else 0
        sides = sides_of(snapshot, self.source, self.destination, self.protocol, port, audit=audit)
        if self.snat:
            seen = sides_of(snapshot, _ANY_NODE, self.destination, self.protocol, port, audit=audit)
            sides = sides._replace(ingress=PossibleAnswers.union([sides.ingress, seen.ingress]))
        return sides.in_doubt() if snapshot.doubts else sides

    def is_fully_known(self, snapshot: TenantSnapshot) -> bool:
        """Whether the snapshot explains it just as an administrator's would."""
        if self.connection is None:
            return False
        for audit in (False, True):
            decision = self.connection.decision(snapshot.cluster, audit=audit)
            answers = decision.egress, decision.ingress
            if self.sides(snapshot, audit=audit) != tuple(PossibleAnswers(frozenset([each])) for each in answers):
                return False
        return True


class TenantOutcome(NamedTuple):
    """Cases between two workloads that come out alike. The first is shown for them all."""

    cases: list[TenantCase]
    sides: Sides
    audit: Sides  # as it would be if everything in audit mode were enforced


def outcomes_of(snapshot: TenantSnapshot, cases: Sequence[TenantCase]) -> list[TenantOutcome]:
    """Denied outcomes come first, and then unknown ones."""
    alike = defaultdict(list)
    for case in cases:
        key = case.source_name, case.destination_name, case.protocol, case.port
        alike[case.sides(snapshot), case.sides(snapshot, audit=True), key].append(case)
    order = [TenantVerdict.DENY, TenantVerdict.UNKNOWN, TenantVerdict.ALLOW]
    outcomes = (TenantOutcome(group, sides, audit) for (sides, audit, _), group in alike.items())
    return sorted(outcomes, key=lambda outcome: order.index(outcome.sides.verdict))


def verdict_of(outcomes: Sequence[TenantOutcome], *, audit: bool = False) -> TenantVerdict:
    """The verdict on them all, which is deny if any connection is denied.

    A case with a hidden end may not arise, since that end may lack the IP version. So it decides only with the others.
    """
    verdicts = [(outcome.audit if audit else outcome.sides).verdict for outcome in outcomes]
    for outcome, verdict in zip(outcomes, verdicts, strict=True):
        if verdict is TenantVerdict.DENY and not all(case.hidden for case in outcome.cases):
            return verdict
    return verdicts[0] if len(set(verdicts)) == 1 else TenantVerdict.UNKNOWN


def own_remedy(snapshot: TenantSnapshot, outcomes: Sequence[TenantOutcome]) -> Remedy | None:
    """The policies that would open the tenant's own side. None if nothing is needed, or no peer can be named."""
    connections, wider = [], []
    for case in (case for outcome in outcomes for case in outcome.cases):
        if case.connection:
            connections.append(case.connection)
        elif len(case.hidden) == 1 and case.hidden[0].service_account and isinstance(case.port, int):
            own = next(end for end in (case.source, case.destination) if isinstance(end, Endpoint))
            enrolled = next(case.hidden[0].examples(snapshot, own))
            source, destination = (own if end is own else enrolled for end in (case.source, case.destination))
            flow = flow_of(source, destination, case.protocol, case.port)
            connections.append(Connection(case.source_name, case.destination_name, flow))
            wider.append(f"every pod of namespace {case.hidden[0].namespace}, as far as NetworkPolicy goes")
    remedy = remedy_for(snapshot, connections)
    if any(policy["kind"] == "NetworkPolicy" for policy in remedy.policies):  # the peer's labels are not known
        remedy.also_covers.extend(dict.fromkeys(wider))
    return remedy if remedy.policies or remedy.obstacles else None


class TenantResolver(EndResolver):
    """An EndResolver that takes an end in an unreadable namespace on trust, and never says whether it exists."""

    def __init__(self, snapshot: TenantSnapshot, namespace: str) -> None:
        super().__init__(snapshot.cluster, snapshot.workloads, namespace, snapshot.exposed_services)
        self._snapshot = snapshot

    def hidden(self, end: str, *, dialled: bool = False) -> HiddenEnd | None:
        """What is known of an end, or None if it is for the snapshot to find. A server's end is `dialled`."""
        snapshot = self._snapshot
        if end.lower().startswith("spiffe:"):
            return self._hidden_identity(end)
        text, at, pinned = end.partition("@")
        with suppress(ValueError):
            found = hidden_at(snapshot, parse_address(pinned if at else end), dialled=dialled)
            return found._replace(name=end, domain_name=parse_domain_name(text)) if found and at else found
        if end.startswith("node/") or end in snapshot.node_addresses:
            node = end.removeprefix("node/")
            if dialled:
                return HiddenEnd(node, Owner.ANY, translated=True, may_be_own=snapshot.has_frontends)
            return HiddenEnd(node, Owner.NODE, node=node)
        match end.split("/"):
            case [namespace, spelling, name] if namespace not in snapshot.namespaces:
                return self._hidden_object(end, Ref(self._kind(spelling) or spelling, namespace, name), dialled)
        refs = list(self._candidate_refs(end)) if "/" in end else []
        if not refs or any(ref.namespace in snapshot.namespaces for ref in refs):
            return None
        return self._hidden_object(end, refs[-1], dialled)

    def cases(self, source: str, destination: str, port: int | str, protocol: Protocol | None) -> list[TenantCase]:
        """Like `connections`. For a hidden server, no protocol means TCP."""
        client, server = self.hidden(source), self.hidden(destination, dialled=True)
        if client and client.domain_name:
            raise WatchwordError(f"{quote(source)} is a DNS name, which only a server can have")
        if server:
            server = server._replace(translated=server.translated or isinstance(port, str))
            clients = [(client.name, client)] if client else list(self._clients_of(source, server.address))
            cases = [
                TenantCase(name, server.name, end, server, protocol or Protocol.TCP, port) for name, end in clients
            ]
        elif client:
            cases = list(self._from_hidden(client, destination, port, protocol))
        else:
            cases = list(map(self._case_of, self.connections(source, destination, port, protocol)))
        if not cases:
            raise WatchwordError(f"{source} and {destination} have no IP version in common")
        return cases

    def _hidden_identity(self, end: str) -> HiddenEnd | None:
        identity, pinned = parse_spiffe_end(end)
        namespace, account = identity.service_account or ("", "")
        elsewhere = shared_networks(self._cluster)
        if identity.trust_domain != self._cluster.trust_domain or (pinned and pinned in elsewhere):
            return None
        if not namespace or namespace in self._snapshot.namespaces:
            return None
        owner = Owner.POD | Owner.OTHER if elsewhere.size and not pinned else Owner.POD
        return HiddenEnd(end, owner, namespace, account, address=pinned)

    def _hidden_object(self, end: str, ref: Ref, dialled: bool) -> HiddenEnd:
        if not (is_usable_name(ref.namespace) and is_usable_name(ref.name)):
            raise WatchwordError(f"{quote(end)} is not a valid name; write lower-case letters, digits, '-' and '.'")
        if ref.kind == "ServiceAccount":
            return HiddenEnd(end, Owner.POD, ref.namespace, ref.name)
        if ref.kind != "Service":
            return HiddenEnd(end, Owner.POD | Owner.NODE, ref.namespace)
        may_be_own = bool(self._snapshot.backing_other_services)
        return HiddenEnd(end, Owner.ANY, service=ref if dialled else None, translated=dialled, may_be_own=may_be_own)

    def _clients_of(self, source: str, toward: Address | None) -> Iterator[tuple[str, End]]:
        for host in self.clients(source):
            for address in host.addresses:
                if toward is None or toward.version == address.version:
                    yield host.name, self._as_known(host.name, self._endpoint(host, address))

    def _from_hidden(
        self, client: HiddenEnd, destination: str, port: int | str, protocol: Protocol | None
    ) -> Iterator[TenantCase]:
        found = self._find(destination)
        snat = isinstance(found, Service) and Owner.OTHER in client.owner and self._has_snat(found.ref)
        for host, target in self._servers(found, destination, port, protocol):
            for address in host.addresses:
                if client.address is None or client.address.version == address.version:
                    server = self._as_known(host.name, self._endpoint(host, address))
                    yield TenantCase(client.name, host.name, client, server, target.protocol, target.first, snat)

    def _case_of(self, connection: Connection) -> TenantCase:
        flow = connection.flow
        source = self._as_known(connection.source, connection.sent.source)
        destination = self._as_known(connection.destination, flow.destination)
        is_known = isinstance(source, Endpoint) and isinstance(destination, Endpoint)
        snat = connection.entry is not None and connection.service is not None and self._has_snat(connection.service)
        exact = connection if is_known and not snat else None
        protocol = flow.protocol or Protocol.TCP
        return TenantCase(
            connection.source, connection.destination, source, destination, protocol, flow.port, snat, exact
        )

    def _has_snat(self, ref: Ref) -> bool:
        service = self._cluster.get(Service, ref.namespace, ref.name)
        return service is not None and ref in self._exposed_services and not service.externally_local

    def _as_known(self, name: str, end: Endpoint) -> End:
        """The endpoint of the host with this name, unless the snapshot may be wrong about what has its address."""
        if name in self._snapshot.unplaced_host_pods:
            return HiddenEnd(name, Owner.NODE)
        return end if end.pod or end.names else hidden_at(self._snapshot, end.address) or end


def own_direction(case: TenantCase) -> Direction | None:
    """The direction that the tenant's policies decide, if the case has one pod of theirs and one hidden end."""
    for direction, end in ((Direction.EGRESS, case.source), (Direction.INGRESS, case.destination)):
        if isinstance(end, Endpoint) and end.pod and case.hidden:
            return direction
    return None


def namespaces_named_by(ends: Iterable[str]) -> Iterator[str]:
    """The names that may be namespaces in these ends. It does no harm that `deploy` in `deploy/web` is among them."""
    for end in ends:
        match end.partition("@")[0].split("/"):
            case ["spiffe:", "", _, "ns", namespace, "sa", _] | [namespace, _] | [namespace, _, _] if is_usable_name(
                namespace
            ):
                yield namespace
