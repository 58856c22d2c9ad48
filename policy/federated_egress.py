"""Egress to a federated address, before its server has shown who it is.

The cluster knows which trust domains live at such an address, but only the TLS handshake tells the server's identity.
Until then, all that can be asked is whether some server there would be allowed. The proxy asks that before it dials,
and decides again with the real identity afterwards. The node table, which never sees the identity or the true port,
asks at which addresses some server would be allowed on some port.

A pod's rules can tell only a few identities, ports and addresses apart. So these functions put one example of each to
`decide`, and need not restate its order.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise

from identity.spiffe import SpiffeID
from policy import spans
from policy.addresses import Address, AddressSet
from policy.cluster import Cluster, policies_of
from policy.decide import Answer, decide
from policy.flow import Direction, Endpoint, Flow
from policy.peers import Identity, LocalIdentities, Networks, Peer, ServiceEndpoints
from policy.ports import MAX_PORT, PortRange, Protocol, resolve
from policy.rules import Rule


def decide_before_handshake(
    cluster: Cluster, flow: Flow, direction: Direction, *, audit: bool = False, observe: bool = False
) -> Answer:
    """Like `decide`, but gives the best case for egress to a federated server whose identity is not known yet."""
    if flow.mtls and flow.destination.federated and not flow.destination.identity and direction is Direction.EGRESS:
        return best_case_answer(cluster, flow, audit=audit, observe=observe)
    return decide(cluster, flow, direction, audit=audit, observe=observe)


def best_case_answer(cluster: Cluster, flow: Flow, *, audit: bool = False, observe: bool = False) -> Answer:
    """Allow if any server at the federated destination would be. Otherwise, answer for a server that no rule names."""
    unnamed = [SpiffeID(bundle.trust_domain) for bundle in cluster.federation.bundles_at(flow.destination.address)]
    domains = {server.trust_domain for server in unnamed}
    named = _named_servers(cluster, flow.source)
    answers = (
        decide(cluster, flow.proved(Direction.EGRESS, server), Direction.EGRESS, audit=audit, observe=observe)
        for server in (*unnamed, *(server for server in named if server.trust_domain in domains))
    )
    first = next(answers)
    return first if first.allowed else next((answer for answer in answers if answer.allowed), first)


def reachable(cluster: Cluster, source: Endpoint) -> AddressSet:
    """The federated addresses at which a pod may reach some server on some port."""
    runs = pairwise(sorted(_address_bounds(cluster, source)))
    address = type(source.address)
    found = spans.merge((first, after - 1) for first, after in runs if may_reach(cluster, source, address(first)))
    return AddressSet(v4=found) if source.address.version == 4 else AddressSet(v6=found)


def may_reach(cluster: Cluster, source: Endpoint, address: Address) -> bool:
    """Whether the address is federated, and a pod may reach some server there on some port."""
    if address not in cluster.federation.networks:
        return False
    ranges = [ports for rule in egress_rules(cluster, source) for ports in resolve(rule.ports or (), ())]
    services = (peer.service for peer in _peers(cluster, source) if isinstance(peer, ServiceEndpoints))
    ranges += (ports for service in services for ports in cluster.service_ports(service, address))
    flows = (Flow.new(source, cluster.endpoint(address), Protocol.TCP, port) for port in first_ports(ranges))
    return any(best_case_answer(cluster, flow).allowed for flow in flows)


def _named_servers(cluster: Cluster, source: Endpoint) -> Iterator[SpiffeID]:
    for peer in _peers(cluster, source):
        if isinstance(peer, Identity):
            yield peer.id
        elif isinstance(peer, LocalIdentities):
            yield peer.example(cluster.trust_domain)


def first_ports(ranges: Iterable[PortRange]) -> set[int]:
    """The first port of each run of TCP ports that the ranges do not tell apart."""
    bounds = {port for ports in ranges if ports.protocol is Protocol.TCP for port in (ports.first, ports.last + 1)}
    return {1, *(port for port in bounds if 1 <= port <= MAX_PORT)}


def _address_bounds(cluster: Cluster, source: Endpoint) -> set[int]:
    """The addresses, as integers, at which a trust domain's or a peer's addresses begin or stop."""
    sets = [domain.networks for domain in cluster.federation.domains]
    for peer in _peers(cluster, source):
        if isinstance(peer, Networks):
            sets.append(peer.addresses)
        elif isinstance(peer, ServiceEndpoints):
            sets += (AddressSet.of([address]) for address in cluster.endpoints_of(peer.service))
    ranges = (span for addresses in sets for span in addresses.ranges(source.address.version))
    return {bound for first, last in ranges for bound in (int(first), int(last) + 1)}


def egress_rules(cluster: Cluster, source: Endpoint) -> Iterator[Rule]:
    """The egress rules of every policy that selects a pod, including those in mode Audit."""
    return (rule for policy in policies_of(cluster.policies_for(source)) for rule in policy.egress)


def _peers(cluster: Cluster, source: Endpoint) -> Iterator[Peer]:
    return (peer for rule in egress_rules(cluster, source) for peer in (*rule.peers, *rule.exceptions))
