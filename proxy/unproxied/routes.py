"""Finding the Service by way of which a flow has gone, when no proxy has seen its client dial."""

import random
from contextlib import suppress

from kernel.conntrack import Conntrack
from kernel.inet import FourTuple
from policy.cluster import Cluster
from policy.flow import Endpoint, Flow
from policy.frontend_decision import Dialled, endpoints_behind, translation_of
from policy.frontends import ServiceTarget
from policy.nftables.syntax import PROTOCOL_NUMBERS
from policy.objects import Ref, Service
from proxy.unproxied.allowed import FlowRoute


def route_via(cluster: Cluster, dialled: Dialled) -> FlowRoute:
    """The route of a flow that was translated from this address and port."""
    target = cluster.frontends.target(cluster.endpoint(dialled.address), dialled.port, dialled.protocol)
    return FlowRoute(True, _spell(target.service.ref, target.port.number) if isinstance(target, ServiceTarget) else "")


def route_of_translated(cluster: Cluster, conntrack: Conntrack, flow: Flow, source_port: int) -> FlowRoute:
    """The route of a packet that the node has translated.

    Conntrack knows what was dialled, but it keeps no entry for a denied packet, and one whose source is translated too
    cannot be found. The Service is then known only if just one leads to that endpoint.
    """
    if flow.protocol is None:
        return FlowRoute(translated=True)
    reply = FourTuple(flow.destination.address, flow.port, flow.source.address, source_port)
    with suppress(OSError):
        if entry := conntrack.find(PROTOCOL_NUMBERS[flow.protocol], reply):
            dialled = Dialled(entry.original.destination, flow.protocol, entry.original.destination_port)
            return FlowRoute() if entry.original == reply.reversed() else route_via(cluster, dialled)
    services = _services_leading_to(cluster, flow)
    return FlowRoute(True, services.pop() if len(services) == 1 else "")


def flow_behind(cluster: Cluster, source: Endpoint, dialled: Dialled) -> Flow | None:
    """The flow to one of a frontend's endpoints, picked at random. A pod table cannot see which one the CNI picks."""
    assert source.pod is not None
    translation = translation_of(cluster, source.pod.node, dialled)
    behind = endpoints_behind(translation, source.pod.node, dialled.address.version) if translation else []
    if not behind:
        return None
    address, port = random.choice(behind)
    return Flow.new(source, cluster.endpoint(address), dialled.protocol, port)


def _services_leading_to(cluster: Cluster, flow: Flow) -> set[str]:
    found = set()
    for endpoints in cluster.slices_at(flow.destination.address):
        service = cluster.get(Service, endpoints.service.namespace, endpoints.service.name)
        names = {port.name for port in endpoints.ports if (port.protocol, port.number) == (flow.protocol, flow.port)}
        if service and service.cluster_addresses:
            found |= {_spell(service.ref, port.number) for port in service.ports if port.name in names}
    return found


def _spell(service: Ref, port: int) -> str:
    return f"{service.namespace}/svc/{service.name}:{port}"
