"""What `explain` says about the part that another mesh has in a connection."""

from collections.abc import Iterator

from policy.federation import HBONE_PORT
from policy.flow import Endpoint
from policy.objects import Mesh
from policy.ports import Protocol
from watchword.analysis.ambient_paths import AmbientPath, has_ztunnel
from watchword.analysis.ends.resolver import Connection

_TUNNEL_LABEL = "networking.istio.io/tunnel"
_NOTES = {
    AmbientPath.HBONE: "HBONE: one end is an ambient pod, so the enrolled end's agent decides both directions",
    AmbientPath.ZTUNNEL: f"Ambient: ztunnel sends all TCP between these pods to port {HBONE_PORT}, so policy decides"
    " that port and no other, by address",
    AmbientPath.RESERVED_PORT: f"Reserved: while a TrustDomain covers ambient pods, port {HBONE_PORT} is kept for"
    " HBONE; serve on another port",
    AmbientPath.NO_ROOT: "No root: the TrustDomain that covers ambient pods has no trusted root, so HBONE fails",
    AmbientPath.OPTED_OUT: "Opted out: a pod has istio.io/dataplane-mode: none and so no ztunnel, but its Namespace's"
    " labels demand HBONE; remove that label, or move the pod",
    AmbientPath.TRANSLATED: "Plaintext: ztunnel uses no HBONE for a node port, a host port or a load balancer, so the"
    " tables drop this; dial the Service's cluster IP",
}


def ambient_notes(connection: Connection) -> Iterator[str]:
    client, server = connection.sent.source, connection.flow.destination
    for name, end in {connection.source: client, connection.destination: server}.items():
        if end.other_mesh and end.mesh is not Mesh.DISABLED:
            yield f"Not enrolled: the Namespace of {name} gives its pods to {end.other_mesh}"
    if connection.ambient:
        yield _NOTES[connection.ambient]
    elif connection.flow.protocol is Protocol.TCP and (_is_uncovered(client, server) or _is_uncovered(server, client)):
        yield "Not covered: the ambient pod has mTLS with enrolled ones only under a TrustDomain with ambient: true"
    if connection.ambient is AmbientPath.HBONE and _lacks_tunnel_label(server):
        yield f"Tunnel label: the server needs {_TUNNEL_LABEL}: http, or ztunnel sends plaintext, which is dropped"


def _is_uncovered(end: Endpoint, other: Endpoint) -> bool:
    return has_ztunnel(end) and not end.ambient and other.enrolled


def _lacks_tunnel_label(server: Endpoint) -> bool:
    return server.enrolled and server.pod is not None and server.pod.labels.get(_TUNNEL_LABEL) != "http"
