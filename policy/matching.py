"""Whether one rule matches one flow. policy.nftables.matches says the same to the kernel."""

from policy.cluster import Cluster
from policy.flow import Direction, Flow
from policy.peers import ByIdentity, Group, LocalIdentities, Peer, ServiceEndpoints
from policy.ports import Protocol, covers, resolve
from policy.rules import Rule


def rule_matches(rule: Rule, cluster: Cluster, flow: Flow, direction: Direction) -> bool:
    if rule.ports is not None:
        declared = flow.destination.pod.ports if flow.destination.pod else ()
        if not covers(resolve(rule.ports, declared), flow.protocol, flow.port):
            return False
    peers = rule.peers
    if rule.demands_certificate and lacks_certificate(flow):
        peers = tuple(peer for peer in peers if not isinstance(peer, ByIdentity))
    return any(peer_matches(peer, cluster, flow, direction) for peer in peers) and not any(
        peer_matches(peer, cluster, flow, direction) for peer in rule.exceptions
    )


def lacks_certificate(flow: Flow) -> bool:
    """Whether the client opened TCP to an enrolled pod without showing a certificate."""
    return _is_plaintext(flow) and flow.destination.enrolled and not flow.predates_enrolment


def _is_plaintext(flow: Flow) -> bool:
    return flow.protocol is Protocol.TCP and not flow.mtls


def peer_matches(peer: Peer, cluster: Cluster, flow: Flow, direction: Direction) -> bool:
    end = flow.peer(direction)
    match peer:
        case Group.ANYONE:
            return True
        case Group.ANONYMOUS:
            return end.identity is None
        case Group.PLAINTEXT:
            return _is_plaintext(flow)
        case ServiceEndpoints(service):
            return covers(cluster.service_ports(service, end.address), flow.protocol, flow.port)
        case LocalIdentities() if end.federated and end.identity:
            return peer.names(end.identity, cluster.trust_domain)
        case _:
            return peer.matches(end)
