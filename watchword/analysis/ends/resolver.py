"""Turns the two ends that a user names, such as `shop/deploy/web` and `shop/svc/api`, into flows to decide.

`decide` takes one flow: one address to another, on one port. An end usually stands for several hosts: a workload for
its pods, a Service for its backends, and a foreign identity for an example address in each range that rules tell apart.
`EndResolver.connections` gets from the one to the other in four stages:

1. Find the hosts of each end. The text is tried as an IP address, a SPIFFE ID, a node, and then as a pod, a Service or
   a workload. If it is none of those, it may be a DNS name, which only a server can have.
2. Find each server's own port. A Service's port maps to its target port, and a named port can differ from pod to pod.
3. Pair each client with each server, on an IP version that both have. A federated address gives one connection for each
   identity that may answer there.
4. If the client dialled a frontend, such as a node port or a load balancer, repeat each connection for every way into
   the cluster. entry_nodes.py explains these.

After the last stage, the two directions may see different flows, and between two ambient pods they see another port. So
decide a Connection with its `decision` method, and not with `decide_both` on its `flow`.

Nothing here decides policy. An end that does not exist, or that no packet could reach, raises WatchwordError.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from identity.spiffe import SpiffeID
from policy.addresses import Address, AddressSet, parse_address
from policy.cluster import Cluster
from policy.decide import Answer, Decision
from policy.flow import Direction, Endpoint, Flow
from policy.objects import Node, Pod, Ref, Service
from policy.ports import NamedPort, Port, PortRange, Protocol, resolve
from policy.readers.controllers import CONTROLLER_KINDS
from policy.readers.field import closest, one_of, quote
from policy.workload_names import short_kind
from watchword.analysis.ambient_paths import AmbientPath, ambient_path, as_decided, enforced_answer
from watchword.analysis.domain_names import NameableAddresses, egress_rules_in
from watchword.analysis.ends.dns_names import names_within, parse_name_end
from watchword.analysis.ends.ports import service_port
from watchword.analysis.ends.spiffe_ids import foreign_ranges, parse_spiffe_end
from watchword.analysis.entry_nodes import EntryPath, EntryResolver, Frontend
from watchword.analysis.foreign_identities import flow_of, lacks_server, possible_servers, shared_networks
from watchword.analysis.workloads import Workload
from watchword.errors import WatchwordError

_USUAL_KINDS = ("Pod", "Service", *CONTROLLER_KINDS, "ServiceAccount")
_ABBREVIATIONS = {"po": "Pod", "cj": "CronJob", "svc": "Service", "ro": "Rollout"}


class ResolvedEnd(NamedTuple):
    """One of the pods, nodes or addresses that an end stands for."""

    name: str  # as output shows it. A pod has its workload's name, unless the user named the pod itself
    addresses: tuple[Address, ...]
    pod: Pod | None = None
    identity: SpiffeID | None = None  # set only for a foreign identity
    among: AddressSet | None = None  # for a foreign identity, the range of addresses that `addresses` is an example of
    domain_name: str | None = None  # the DNS name or wildcard under which a client looks it up
    made_up: bool = False  # only its DNS name was given, and `addresses` are examples


class Connection(NamedTuple):
    """One client's connection to one server. `source` and `destination` are their names, as output shows them."""

    source: str
    destination: str
    flow: Flow  # what ingress policy sees
    service: Ref | None = None  # the Service that the client dialled, if any
    among: AddressSet | None = None  # if an end is a foreign identity, the addresses that it stands for
    any_server: bool = False  # the user gave a federated address, and this is one identity that may answer there
    entry: EntryPath | None = None  # set if a node translates the connection, as at a node port
    ambient: AmbientPath | None = None  # set if Istio's ambient mesh bears on it
    domain_name: str | None = None  # the DNS name that the user gave. The flow has it only if it can open the address
    made_up: bool = False  # the server's address is an example, since the user gave only its DNS name

    @property
    def sent(self) -> Flow:
        """The flow that egress policy sees. Its source is always the client itself."""
        return self.entry.sent if self.entry else self.flow

    def seen_on(self, direction: Direction) -> Flow:
        return as_decided(self.sent if direction is Direction.EGRESS else self.flow, self.ambient)

    def answer(self, cluster: Cluster, direction: Direction, *, audit: bool = False) -> Answer:
        return enforced_answer(cluster, self.seen_on(direction), direction, self.ambient, audit=audit)

    def decision(self, cluster: Cluster, *, audit: bool = False) -> Decision:
        """Decide each direction on the flow that it sees."""
        sides = (Direction.EGRESS, Direction.INGRESS)
        return Decision(*(self.answer(cluster, side, audit=audit) for side in sides))


class EndResolver:
    """Looks up the ends that users name in one cluster. `namespace` is for names that do not give one."""

    def __init__(
        self,
        cluster: Cluster,
        workloads: Sequence[Workload] = (),
        namespace: str = "default",
        exposed_services: Collection[Ref] = (),
    ) -> None:
        self._exposed_services = exposed_services
        self._entries = EntryResolver(cluster)
        self._cluster = cluster
        self._workloads = {workload.ref: workload for workload in workloads}
        self._namespace = namespace

    def names(self) -> list[str]:
        """The full name of every workload, Service and node, for completion and for suggestions."""
        services = (f"{service.ref.namespace}/svc/{service.ref.name}" for service in self._cluster.every(Service))
        nodes = (node.ref.name for node in self._cluster.every(Node))
        return [*(workload.name for workload in self._workloads.values()), *services, *nodes]

    def hosts(self, end: str) -> list[ResolvedEnd]:
        """The hosts that an end stands for, of which there is at least one. A Service stands for its backends."""
        found = self._find(end)
        return self._backends(found) if isinstance(found, Service) else found

    def clients(self, end: str) -> list[ResolvedEnd]:
        """Like `hosts`, for an end that opens connections."""
        hosts = self.hosts(end)
        if hosts[0].domain_name:
            raise WatchwordError(
                f"{quote(end)} is a DNS name, which only a server can have; write the client's address"
            )
        return hosts

    def is_opened_by_name(self, host: ResolvedEnd) -> bool:
        """Whether the host has a DNS name, at an address that a name can open."""
        return host.domain_name is not None and bool(self._endpoint(host, host.addresses[0]).names)

    def addresses(self, end: str) -> tuple[Address, ...]:
        """The address itself if the end is written as one, and otherwise the addresses of its first host."""
        with suppress(ValueError):
            return (parse_address(end),)
        host = self.hosts(end)[0]
        if host.made_up:
            raise WatchwordError(f"there is no workload, Service or node {quote(end)}, and a DNS name is not looked up")
        return host.addresses

    def connections(
        self, source: str, destination: str, port: int | str, protocol: Protocol | None
    ) -> list[Connection]:
        """The connections from each host of one end to each of the other. No protocol means the port's own, or TCP."""
        sources, found = self.clients(source), self._find(destination)

        # If the client dials a frontend, such as a node port, go on with the Service or the pod behind it.
        frontend = self._frontend(sources[0], found, port, protocol)
        if frontend:
            found = frontend.target if isinstance(frontend.target, Service) else [self._single_pod(frontend.target)]
            port, protocol = frontend.target_port, frontend.protocol
            sources = _able_to_dial(sources, frontend, source, destination)

        # Find each server, with its own port.
        targets = self._servers(found, destination, port, protocol)
        service = found.ref if isinstance(found, Service) else None
        if sources[0].identity and targets[0][0].identity:
            raise WatchwordError("both ends are foreign, so this cluster's policies do not apply; name one of its pods")

        # Pair each client with each server. A replica can always reach itself, which says nothing of how it reaches
        # the others, so that pair is kept only if there is no other.
        pairs = [(client, server, target) for client in sources for server, target in targets]
        # A local identity may be both here and in another cluster. There, only its connections with pods here count.
        pairs = [pair for pair in pairs if _concerns_this_cluster(*pair[:2])] or pairs
        pairs = [pair for pair in pairs if pair[0].addresses != pair[1].addresses] or pairs
        connections: list[Connection] = []
        for client, server, target in pairs:
            flow = self._flow(client, server, target)
            if flow:
                connection = Connection(client.name, server.name, flow, service, client.among or server.among)
                connection = connection._replace(domain_name=server.domain_name, made_up=server.made_up)
                connections += self._for_each_server(connection)
        if not connections:
            versions = sources[0].addresses[0].version, targets[0][0].addresses[0].version
            raise WatchwordError(f"{source} has only IPv{versions[0]} and {destination} only IPv{versions[1]}")
        if frontend:
            connections = self._translated(connections, frontend)
        return [connection._replace(ambient=self._ambient_path(connection)) for connection in connections]

    def _servers(
        self, found: list[ResolvedEnd] | Service, name: str, port: int | str, protocol: Protocol | None
    ) -> list[tuple[ResolvedEnd, PortRange]]:
        if isinstance(found, Service):
            targets = list(self._service_targets(found, port, protocol))
        else:
            targets = [(host, target) for host in found for target in _ports_of(host, port, protocol)]
        if not targets:
            raise WatchwordError(f"no pod of {name} declares the port that {quote(port)} stands for")
        return targets

    def _ambient_path(self, connection: Connection) -> AmbientPath | None:
        """Each direction's table drops the plaintext that it sees, so after a translation either flow can fail."""
        flows, translated = (connection.sent, connection.flow), connection.entry is not None
        return next(filter(None, (ambient_path(self._cluster, flow, translated=translated) for flow in flows)), None)

    def _frontend(
        self, client: ResolvedEnd, found: list[ResolvedEnd] | Service, port: int | str, protocol: Protocol | None
    ) -> Frontend | None:
        """The frontend that the client dials, or None if it reaches the server directly or by a cluster IP.

        A Service's name means its cluster IP to a client inside the cluster, and any way into it to a client outside.
        """
        if isinstance(found, Service):
            end = self._cluster.endpoint(client.addresses[0])
            from_outside = not (end.pod or end.of_a_node or end.unowned or client.identity)
            return Frontend(found, port, protocol) if from_outside and found.ref in self._exposed_services else None
        if len(found) > 1 or found[0].pod or found[0].identity or found[0].made_up:
            return None
        return self._entries.frontend_at(found[0].addresses, port, protocol)

    def _translated(self, direct: list[Connection], frontend: Frontend) -> list[Connection]:
        """Repeat each direct connection for every way through the frontend.

        The exception is a client that has mTLS with any of the backends. Its proxy picks the backend itself, so no node
        translates its connections. ztunnel does that only for cluster IPs.
        """
        flows = (connection.flow for connection in direct)
        proxied = {flow.source.address for flow in flows if flow.mtls and not flow.source.ambient}
        connections = [connection for connection in direct if connection.flow.source.address in proxied] + [
            connection._replace(flow=flow, entry=entry)
            for connection in direct
            if connection.flow.source.address not in proxied
            for flow, entry in self._entries.through(frontend, connection.flow)
        ]
        if not connections:
            where = frontend.node.ref.name if frontend.node else "no node"
            raise WatchwordError(
                f"kube-proxy drops this, whatever policy says: Service {frontend.target.ref} has"
                f" externalTrafficPolicy: Local, and {where} runs {'none' if frontend.node else 'any'} of its backends"
            )
        return connections

    def _flow(self, source: ResolvedEnd, destination: ResolvedEnd, port: PortRange) -> Flow | None:
        """The flow on the first of the source's IP versions that the destination has too. None if they share none."""
        for first in source.addresses:
            for second in destination.addresses:
                if first.version == second.version:
                    ends = self._endpoint(source, first), self._endpoint(destination, second)
                    return flow_of(*ends, port.protocol, port.first)
        return None

    def _endpoint(self, host: ResolvedEnd, address: Address) -> Endpoint:
        end = self._cluster.endpoint(address)
        if host.domain_name:
            return self._cluster.named(end, (host.domain_name,))
        return replace(end, identity=host.identity) if host.identity else end

    def _for_each_server(self, connection: Connection) -> list[Connection]:
        """For a federated address, a connection for each identity that may answer. Any other stays as it is."""
        flow = connection.flow
        if not lacks_server(flow):
            return [connection]
        servers = possible_servers(self._cluster, flow)
        return [connection._replace(flow=flow.proved(Direction.EGRESS, server), any_server=True) for server in servers]

    def _find(self, end: str) -> list[ResolvedEnd] | Service:
        with suppress(ValueError):
            return self._at(parse_address(end))
        if end.lower().startswith("spiffe:"):
            return self._with_identity(*parse_spiffe_end(end))
        node = self._cluster.get(Node, "", end.removeprefix("node/"))
        if node:
            return [ResolvedEnd(node.ref.name, node.addresses)]
        for ref in self._candidate_refs(end):
            if ref.kind == "Pod" and (pod := self._cluster.get(Pod, ref.namespace, ref.name)):
                return [self._single_pod(pod)]
            if ref.kind == "Service" and (service := self._cluster.get(Service, ref.namespace, ref.name)):
                return service
            if (workload := self._workloads.get(ref)) and (hosts := self._hosts_of(workload)):
                return hosts
            if ref.kind == "ServiceAccount" and (hosts := self._hosts_of_account(ref)):
                return hosts
        named = parse_name_end(self._cluster, end)
        if named:
            return self._with_name(*named)
        raise WatchwordError(f"there is no workload, Service or node {quote(end)}; {self._advice(end)}")

    def _with_name(self, name: str, pinned: Address | None) -> list[ResolvedEnd] | Service:
        """A host for each name that a DNS name or wildcard stands for, at the `pinned` address or at a public one."""
        names = names_within(self._cluster, name)
        if pinned is None:
            return [ResolvedEnd(each, self._public_addresses, domain_name=each, made_up=True) for each in names]
        found = self._at(pinned)
        if isinstance(found, Service):
            return found
        return [found[0]._replace(name=f"{each}@{pinned}", domain_name=each) for each in names]

    @cached_property
    def _public_addresses(self) -> tuple[Address, ...]:
        addresses = NameableAddresses(self._cluster).usual(egress_rules_in(self._cluster))
        if not addresses:
            raise WatchwordError("every public address is a pod's, a Service's or federated; write NAME@ADDRESS")
        return addresses

    def _with_identity(self, identity: SpiffeID, pinned: Address | None) -> list[ResolvedEnd]:
        """The pods that have an identity, and then an example host in each range of its TrustDomain's networks."""
        if identity.trust_domain != self._cluster.trust_domain:
            return self._in_federated_networks(identity, pinned)
        hosts = [
            host._replace(addresses=(pinned,)) if pinned else host
            for workload in self._workloads.values()
            for host in self._hosts_of(workload)
            if self._cluster.endpoint(host.addresses[0]).identity == identity and pinned in (None, *host.addresses)
        ]
        elsewhere = shared_networks(self._cluster)
        if pinned in elsewhere if pinned else elsewhere.size:
            hosts += self._in_federated_networks(identity, pinned)
        if not hosts:
            where = f" at {pinned}" if pinned else ""
            raise WatchwordError(f"no pod{where} is {identity}; a pod's path is /ns/NAMESPACE/sa/SERVICE_ACCOUNT")
        return hosts

    def _in_federated_networks(self, identity: SpiffeID, pinned: Address | None) -> list[ResolvedEnd]:
        name = f"{identity}@{pinned}" if pinned else str(identity)
        ranges = foreign_ranges(self._cluster, identity.trust_domain, pinned)
        return [ResolvedEnd(name, (example,), None, identity, among) for among, example in ranges]

    def _candidate_refs(self, end: str) -> Iterator[Ref]:
        """The objects that the text may name. NAMESPACE/POD comes before KIND/NAME, as a namespace may be `jobs`."""
        match end.split("/"):
            case [name]:
                yield Ref("Pod", self._namespace, name)
            case [first, name]:
                yield Ref("Pod", first, name)
                kind = self._kind(first)
                if kind:
                    yield Ref(kind, self._namespace, name)
            case [namespace, spelling, name]:
                kind = self._kind(spelling)
                if kind is None:
                    kinds = dict.fromkeys("svc" if each == "Service" else short_kind(each) for each in self._kinds)
                    raise WatchwordError(f"{quote(spelling)} is not a known kind; write {one_of(kinds)}")
                yield Ref(kind, namespace, name)

    @cached_property
    def _kinds(self) -> list[str]:
        return list(dict.fromkeys((*_USUAL_KINDS, *(ref.kind for ref in self._workloads))))

    def _kind(self, spelling: str) -> str | None:
        """The kind that is meant by one of kubectl's spellings, such as `deploy` or `deployments.apps`."""
        kinds = _ABBREVIATIONS | {
            each: kind for kind in self._kinds for each in (short_kind(kind), kind.lower(), f"{kind.lower()}s")
        }
        return kinds.get(spelling.lower()) or kinds.get(spelling.lower().partition(".")[0])

    def _hosts_of_account(self, account: Ref) -> list[ResolvedEnd]:
        workloads = (workload for ref, workload in self._workloads.items() if ref.namespace == account.namespace)
        hosts = (host for workload in workloads for host in self._hosts_of(workload))
        own = (host for host in hosts if host.pod and host.pod.service_account == account.name)
        return [host for host in own if host.pod and not host.pod.host_network]  # which has no identity

    def _advice(self, end: str) -> str:
        names = self.names()
        namesakes = [name for name in names if name.rpartition("/")[2] == end.rpartition("/")[2]]
        meant = closest(end, namesakes, 0) or closest(end, names)
        if meant:
            return f"did you mean {meant}?"
        return (
            "write NAMESPACE/deploy/NAME, NAMESPACE/svc/NAME, NAMESPACE/POD, a node, an IP address or a SPIFFE ID,"
            " or a DNS name for a server"
        )

    def _at(self, address: Address) -> list[ResolvedEnd] | Service:
        """The pod or node that has this address, or the Service whose cluster IP it is, or an outside host."""
        end = self._cluster.endpoint(address)
        owner = end.pod or end.node
        if owner is None and address in self._services_at:
            return self._services_at[address]
        return [ResolvedEnd(str(owner.ref if owner else address), (address,), end.pod)]

    @cached_property
    def _services_at(self) -> dict[Address, Service]:
        return {address: service for service in self._cluster.every(Service) for address in service.cluster_addresses}

    def _single_pod(self, pod: Pod) -> ResolvedEnd:
        if pod.finished:
            raise WatchwordError(f"pod {pod.ref} has finished, and owns no address")
        new_owner = self._address_taken_by(pod)
        if new_owner:
            raise WatchwordError(f"the address of pod {pod.ref} belongs to pod {new_owner.ref}")
        return ResolvedEnd(str(pod.ref), pod.addresses, pod)

    def _hosts_of(self, workload: Workload) -> list[ResolvedEnd]:
        return [
            ResolvedEnd(workload.name, pod.addresses, pod) for pod in workload.pods if not self._address_taken_by(pod)
        ]

    def _address_taken_by(self, pod: Pod) -> Pod | None:
        """The other pod that owns this pod's address, if it has been reused."""
        owners = (self._cluster.endpoint(address).pod for address in pod.addresses if not pod.host_network)
        return next((owner for owner in owners if owner and owner != pod), None)

    def _backends(self, service: Service) -> list[ResolvedEnd]:
        selector = service.selector
        if selector is None:
            addresses = (
                address
                for endpoint_slice in self._cluster.slices_of(service.ref)
                for address in endpoint_slice.addresses
            )
            found = [ResolvedEnd(str(address), (address,)) for address in dict.fromkeys(addresses)]
            why = "it has no selector and no EndpointSlice, so write the address that it leads to"
        else:
            workloads = (
                workload for ref, workload in self._workloads.items() if ref.namespace == service.ref.namespace
            )
            hosts = (host for workload in workloads for host in self._hosts_of(workload))
            found = [host for host in hosts if host.pod and selector.matches(host.pod.labels)]
            why = "its selector matches no pod"
        if not found:
            raise WatchwordError(f"Service {service.ref} has no backend: {why}")
        return found

    def _service_targets(
        self, service: Service, port: int | str, protocol: Protocol | None
    ) -> Iterator[tuple[ResolvedEnd, PortRange]]:
        """Each backend of the Service, with the port to which the Service's `port` leads on it."""
        backends = self._backends(service)
        if not service.ports:  # it is headless, and its clients dial the pods themselves
            yield from ((host, target) for host in backends for target in _ports_of(host, port, protocol))
            return
        dialled = service_port(service, port, protocol)
        if service.selector:
            yield from ((host, target) for host in backends for target in _resolve(dialled.target, host))
            return
        for endpoints in self._cluster.slices_of(service.ref):
            for declared in endpoints.ports:
                if (declared.name, declared.protocol) == (dialled.name, dialled.protocol):
                    target = PortRange(dialled.protocol, declared.number, declared.number)
                    yield from ((host, target) for host in backends if host.addresses[0] in endpoints.addresses)


def _concerns_this_cluster(client: ResolvedEnd, server: ResolvedEnd) -> bool:
    return bool(client.pod or server.pod) or not (client.identity or server.identity)


def _able_to_dial(clients: list[ResolvedEnd], frontend: Frontend, source: str, destination: str) -> list[ResolvedEnd]:
    """The clients that can reach the frontend, each with only the addresses from which it can."""
    if not frontend.addresses:
        return clients
    if clients[0].identity:
        raise WatchwordError(
            f"a foreign identity is proved only at a pod's own address, and not at {destination};"
            " name the pods, or write the client's address alone"
        )
    versions = {address.version for address in frontend.addresses}
    clients = [
        client._replace(addresses=tuple(address for address in client.addresses if address.version in versions))
        for client in clients
        if not client.identity
    ]
    clients = [client for client in clients if client.addresses]
    if not clients:
        raise WatchwordError(f"{source} has no IPv{min(versions)} address, and {destination} has no other kind")
    service = frontend.target
    if isinstance(service, Service) and frontend.addresses[0] in service.balancer_addresses:
        ranges = service.balancer_sources
        clients = [client for client in clients if ranges is None or client.addresses[0] in ranges]
        if not clients:
            raise WatchwordError(
                f"kube-proxy drops this, whatever policy says: {source} is not in the loadBalancerSourceRanges of"
                f" Service {service.ref}"
            )
    return clients


def _ports_of(host: ResolvedEnd, port: int | str, protocol: Protocol | None) -> list[PortRange]:
    if isinstance(port, int):
        return [PortRange(protocol or Protocol.TCP, port, port)]
    return _resolve(NamedPort(port, protocol), host)


def _resolve(port: Port, host: ResolvedEnd) -> list[PortRange]:
    return resolve([port], host.pod.ports if host.pod else ())[:1]


def flow_between(cluster: Cluster, source: str, destination: str, protocol: Protocol, port: int) -> Flow:
    """The flow between two ends that are each one pod, node or address."""
    return EndResolver(cluster).connections(source, destination, port, protocol)[0].flow


def addresses_of(cluster: Cluster, end: str) -> tuple[Address, ...]:
    """The addresses of an end that is one pod, node or address."""
    return EndResolver(cluster).addresses(end)
