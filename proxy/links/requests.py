"""Deciding a request on a link that no grant covers.

The status is 400 if the request is malformed, 401 if policy denies it, and 503 if the pod is at a quota. If it is
admitted, the relay dials the application and answers.
"""

from http import HTTPStatus

from kernel.inet import host_and_port
from policy.cluster import Cluster
from policy.flow import Direction
from proxy.authorizer import Authorizer
from proxy.connection_log import log_tunnel_failure
from proxy.hbone.target import RequestError, requested_port
from proxy.links import messages
from proxy.links.link import Link
from proxy.relay.frames import ConnectResult


def serve_request(
    link: Link, asked: messages.Asked, cluster: Cluster, authorizer: Authorizer, *, is_usable: bool
) -> None:
    """Answer a request. `is_usable` says whether the link's certificates are still good for a new connection."""
    source_port = asked.request.source_port or link.note.source_port
    try:
        port = _port_of(asked.request, link, cluster)
    except RequestError as error:
        log_tunnel_failure(link.flow, source_port, Direction.INGRESS, error)
        link.refuse(asked.stream, error.status)
        return

    decision = link.authorize(port)
    if decision is None or not is_usable:
        link.turn_away(asked.stream)
    elif not decision.answer.allowed:
        silent = authorizer.deny(decision, source_port) is ConnectResult.SILENT
        link.refuse(asked.stream, HTTPStatus.UNAUTHORIZED, silent=silent)
    elif link.connections and (shortage := link.budget.shortage(link.peer.address)):
        log_tunnel_failure(decision.flow, source_port, Direction.INGRESS, shortage)
        authorizer.log(decision, source_port, ConnectResult.REFUSED, peer_serial=link.note.peer_serial, limit=shortage)
        link.refuse(asked.stream, HTTPStatus.SERVICE_UNAVAILABLE)
    else:
        link.admit(asked.stream, decision)


def _port_of(request: messages.Request, link: Link, cluster: Cluster) -> int:
    """Raises RequestError. A tunnel serves only its own port, since that is the one that other firewalls have seen."""
    server = link.flow.destination.address
    if link.is_hbone:
        headers = {b":method": b"CONNECT" if request.is_connect else b"", b":authority": request.authority.encode()}
        return requested_port(headers, cluster, cluster.endpoint(server))
    if not request.is_connect or request.authority != host_and_port(server, link.flow.port):
        raise RequestError(HTTPStatus.BAD_REQUEST, "the request is not a CONNECT to the tunnel's own address and port")
    return link.flow.port
