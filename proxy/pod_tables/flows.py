"""Listing the open flows of a pod that has a table.

Where a CNI bypasses the node's netfilter, the node's conntrack table is empty, so the pod's own is used. A TCP
connection that is older than the pod table may have no entry there, or one that has the client and the server the wrong
way round. Those are found by their sockets.
"""

import socket
from collections.abc import Container, Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple

from kernel.conntrack import Conntrack, ConntrackEntry, TcpState
from kernel.inet import Address, FourTuple
from kernel.routing import local_addresses
from kernel.sockdiag import TcpSocket, TcpSockets
from policy.federation import HBONE_PORT
from policy.flow import Direction
from policy.frontend_decision import Dialled
from policy.nftables.hooks import CUT_LABEL
from policy.nftables.pod_layout import (
    DECIDED_LABEL,
    DISCARD_MARK,
    INTERNAL_LABEL,
    REVERSED_MARK,
    PodConnection,
)
from policy.nftables.syntax import PROTOCOLS_BY_NUMBER
from proxy.background import BackgroundPause
from proxy.capture import ztunnel
from proxy.capture.marks import Mark
from proxy.namespace_thread import run_in_namespace
from proxy.node_context import NodeContext
from proxy.sandbox import Sandbox
from proxy.unproxied.sockets import belongs_to_application, with_roles

_TUNNEL_MARKS = (Mark.PROXY, Mark.INBOUND)
# These entries are not flows with a peer: the application's connections with its proxy, and denied packets.
_LOCAL_MARKS = (Mark.OUTBOUND, Mark.INNER, ztunnel.INNER_MARK, DISCARD_MARK)


class PodFlow(NamedTuple):
    """An open flow between a pod and a peer."""

    direction: Direction
    protocol: int
    ends: FourTuple  # from the client to the server, as they are outside the pod's own NAT
    entry: ConntrackEntry | None
    is_tunnel: bool
    is_applications_on_hbone_port: bool = False

    @property
    def peer(self) -> Address:
        return self.ends.source if self.direction is Direction.INGRESS else self.ends.destination

    @property
    def dialled(self) -> Dialled | None:
        protocol = PROTOCOLS_BY_NUMBER.get(self.protocol)
        outgoing = protocol and self.direction is Direction.EGRESS
        return Dialled(self.peer, protocol, self.ends.destination_port) if protocol and outgoing else None

    @property
    def connection(self) -> PodConnection | None:
        """None unless it is TCP."""
        ends = self.ends if self.direction is Direction.INGRESS else self.ends.reversed()
        is_tcp = self.protocol == socket.IPPROTO_TCP
        return PodConnection(ends.source, ends.source_port, ends.destination_port) if is_tcp else None

    @property
    def is_cut(self) -> bool:
        return self.entry is not None and self.entry.has_label(CUT_LABEL)


async def list_flows(context: NodeContext, sandbox: Sandbox) -> list[PodFlow]:
    return await run_in_namespace(sandbox.namespace, partial(_list_flows, sandbox, context.background_pause))


def _list_flows(sandbox: Sandbox, pause: BackgroundPause) -> list[PodFlow]:
    """Call it inside the pod."""
    own = local_addresses().keys()
    with closing(Conntrack(pause.block)) as conntrack:
        entries = list(conntrack.entries())
        pause.block()
        flows = [flow for entry in filter(_is_open, entries) if (flow := _flow_of(entry, sandbox.addresses, own))]
        flows += _connections_by_socket(sandbox, conntrack, entries, own)
    return list(map(_with_hbone_owner, flows))


def _with_hbone_owner(flow: PodFlow) -> PodFlow:
    """Look up whose socket a flow on the HBONE port has. Call it inside the pod."""
    if flow.is_tunnel or (flow.protocol, flow.ends.destination_port) != (socket.IPPROTO_TCP, HBONE_PORT):
        return flow
    with closing(TcpSockets()) as sockets:
        found = sockets.find(flow.ends if flow.direction is Direction.EGRESS else flow.ends.reversed())
    return flow._replace(is_applications_on_hbone_port=ztunnel.is_applications(found))


def _flow_of(entry: ConntrackEntry, addresses: Container[Address], own: Container[Address]) -> PodFlow | None:
    first, answer = (entry.reply, entry.original) if entry.mark == REVERSED_MARK else (entry.original, entry.reply)
    if _stays_in_pod(entry, own):
        return None
    # Any other entry is older than the table. For UDP it is all there is to go by.
    if not saw_first_packet(entry) and (
        entry.tcp_state is not None or not (first.source in addresses or first.destination in addresses)
    ):
        return None
    is_tunnel = entry.mark in _TUNNEL_MARKS
    if first.destination in own and first.source not in own:
        return PodFlow(Direction.INGRESS, entry.protocol, first, entry, is_tunnel)
    ends = first._replace(destination=answer.source, destination_port=answer.source_port or first.destination_port)
    return PodFlow(Direction.EGRESS, entry.protocol, ends, entry, is_tunnel)


def _connections_by_socket(
    sandbox: Sandbox, conntrack: Conntrack, entries: list[ConntrackEntry], own: Container[Address]
) -> Iterator[PodFlow]:
    """The application's TCP connections that conntrack takes for closed, or whose SYN no table has seen."""
    by_ends: dict[FourTuple, ConntrackEntry] = {}
    closed: dict[FourTuple, ConntrackEntry] = {}
    for each in entries:
        if each.tcp_state is not None:
            (by_ends if _is_open(each) else closed).update(dict.fromkeys((each.original, each.reply), each))

    def is_older(sock: TcpSocket) -> bool:
        if not belongs_to_application(sock, sandbox.addresses) or sock.ends.destination in own:
            return False
        # It may have opened since the entries were listed.
        if sock.ends not in by_ends and (late := conntrack.find(socket.IPPROTO_TCP, sock.ends)) and _is_open(late):
            by_ends[sock.ends] = late
        entry = by_ends.get(sock.ends)
        return not (entry and (saw_first_packet(entry) or _stays_in_pod(entry, own)))

    with closing(TcpSockets()) as sockets:
        older = list(filter(is_older, sockets.connected()))
        # Most pods have none, which saves the slow search for their listeners.
        found = with_roles(older, sockets, sandbox.addresses, sandbox.namespace.ephemeral_ports()) if older else ()
    for connection in found:
        # A closed entry still says which end is the client, which a socket's port only suggests.
        entry, closed_entry = by_ends.get(connection.socket.ends), closed.get(connection.socket.ends)
        if closed_entry and not entry and (flow := _flow_of(closed_entry, sandbox.addresses, own)):
            yield flow
        else:
            direction = Direction.INGRESS if connection.is_server else Direction.EGRESS
            yield PodFlow(direction, socket.IPPROTO_TCP, connection.client_to_server, entry, is_tunnel=False)


def _is_open(entry: ConntrackEntry) -> bool:
    return entry.tcp_state not in (TcpState.TIME_WAIT, TcpState.CLOSED)


def saw_first_packet(entry: ConntrackEntry) -> bool:
    return entry.has_label(DECIDED_LABEL) or entry.mark in (Mark.DIRECT, *_TUNNEL_MARKS)


def _stays_in_pod(entry: ConntrackEntry, own: Container[Address]) -> bool:
    """Whether it is between the pod and itself, its proxy or a container in it.

    A container's flow with the outside has both labels.
    """
    with_container = entry.has_label(INTERNAL_LABEL) and not entry.has_label(DECIDED_LABEL)
    return with_container or entry.mark in _LOCAL_MARKS or (entry.original.source in own and entry.reply.source in own)
