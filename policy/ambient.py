"""HBONE links between this cluster's pods, as a table sees them: TCP to port 15008, with the true ports hidden inside.

The proxy at the enrolled end decides each connection on such a link. But a tenant can make any unenrolled pod count as
ambient, and a pod can get round its own proxy. So a table admits a link only where policy allows some TCP port.
"""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from policy.addresses import AddressSet, parse_address
from policy.cluster import Cluster, policies_of
from policy.decide import Answer, decide
from policy.federated_egress import first_ports
from policy.federation import HBONE_PORT
from policy.flow import Direction, Endpoint, Flow
from policy.objects import Mesh
from policy.peers import Group, Peer, Pods, ServiceEndpoints
from policy.ports import MAX_PORT, NamedPort, Port, Protocol, resolve
from policy.rules import Action, Policy, Rule
from policy.selectors import Operator, Requirement, Selector

# Istio's gateways, waypoints and sidecars all get this label. They send HBONE to a pod that has the tunnel label, so an
# enrolled pod takes it from them. That gives a tenant who sets the label no more than the annotation would.
ISTIO_PROXIES = Pods(pods=Selector((Requirement("service.istio.io/canonical-name", Operator.EXISTS),)))
# istio-cni gives the kubelet's probes of an ambient pod these sources, by which its rules in the pod know them.
PROBE_SOURCES = AddressSet.of(map(parse_address, ("169.254.7.127", "fd16:9254:7127:1337:ffff:ffff:ffff:ffff")))


def may_speak_hbone(cluster: Cluster, end: Endpoint) -> bool:
    """Whether the proxy takes HBONE from this pod.

    That includes an enrolled pod, since ztunnel goes on carrying its older connections when it moves from Istio's mesh
    to ours. Its certificate must then be under the cluster's own roots.
    """
    return cluster.federation.ambient is not None and (end.ambient or end.enrolled or ISTIO_PROXIES.matches(end))


def is_link(cluster: Cluster, flow: Flow) -> bool:
    """Whether a flow on the wire is an HBONE link between two pods, of which at least one is enrolled."""
    if (flow.protocol, flow.port) != (Protocol.TCP, HBONE_PORT) or flow.source.has_owner_of(flow.destination):
        return False
    return flow.via_ztunnel or (flow.destination.enrolled and may_speak_hbone(cluster, flow.source))


def should_be_hbone(flow: Flow, direction: Direction) -> bool:
    """Whether a table drops the flow whatever policy says, as plaintext with an ambient pod."""
    both_ambient = flow.source.ambient and flow.destination.ambient
    needs_link = flow.via_ztunnel or (both_ambient and flow.subject(direction).mesh is not Mesh.DISABLED)
    return needs_link and flow.protocol is Protocol.TCP and flow.port != HBONE_PORT


def decide_link(cluster: Cluster, link: Flow, direction: Direction) -> Answer:
    """Allow a link if some connection on it would be allowed."""
    server, tiers = link.destination, cluster.policies_for(link.subject(direction))
    assert server.pod is not None
    ranges = []
    for rule in (rule for policy in policies_of(tiers) for rule in policy.rules(direction)):
        ranges += resolve(rule.ports or (), server.pod.ports)
        services = (peer.service for peer in (*rule.peers, *rule.exceptions) if isinstance(peer, ServiceEndpoints))
        ranges += (ports for service in services for ports in cluster.service_ports(service, server.address))
    flows = (replace(link, port=port, mtls=True) for port in sorted(first_ports(ranges)))
    answers = (decide(cluster, flow, direction) for flow in flows)
    return max(answers, key=lambda answer: answer.allowed)


def for_links(tier: Iterable[Policy], direction: Direction) -> list[Policy]:
    """One tier's policies with no ports in one direction's rules, so that a table can apply them to links.

    Policies that are widened like this allow a peer wherever the originals allow it some TCP port under mTLS.
    """
    passed: list[Peer] = []
    return [replace(each, **{direction.value: tuple(_for_links(each.rules(direction), passed))}) for each in tier]


def _for_links(rules: Iterable[Rule], passed: list[Peer]) -> Iterator[Rule]:
    """`passed` collects the peers that the tier passes on some ports only.

    A later rule may still allow such a peer on the other ports, but none can deny it on all.
    """
    for rule in rules:
        ports = [port for port in rule.ports or () if port.protocol in (None, Protocol.TCP)]
        if rule.ports is not None and not ports:
            continue
        peers, exceptions = _without_plaintext(rule.peers), _without_plaintext(rule.exceptions)
        on_all_ports = rule.ports is None or any(map(_is_every_port, ports))
        if rule.action is Action.DENY:
            if on_all_ports:
                exceptions = (*_with_services_widened(exceptions), *passed)
                yield Rule(rule.name, Action.DENY, _without_services(peers), None, exceptions)
        elif rule.action is Action.PASS and not on_all_ports:
            passed += peers
        else:
            yield Rule(rule.name, rule.action, _with_services_widened(peers), None, _without_services(exceptions))


def _is_every_port(port: Port) -> bool:
    return not isinstance(port, NamedPort) and port.first <= 1 and port.last == MAX_PORT


def _without_plaintext(peers: tuple[Peer, ...]) -> tuple[Peer, ...]:
    return tuple(peer for peer in peers if peer is not Group.PLAINTEXT)


def _without_services(peers: tuple[Peer, ...]) -> tuple[Peer, ...]:
    """A Service stands for its endpoints on some ports only."""
    return tuple(peer for peer in peers if not isinstance(peer, ServiceEndpoints))


def _with_services_widened(peers: tuple[Peer, ...]) -> tuple[Peer, ...]:
    return tuple(Pods(peer.service.namespace) if isinstance(peer, ServiceEndpoints) else peer for peer in peers)
