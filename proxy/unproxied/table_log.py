"""Logging the denials and audit findings of the node table and the pod tables, in the same format as the proxy's.

The flows that they allow come here too, but are only counted for the flow record.

The table copies such packets to an NFLOG group. Their prefix says what it did and in which direction, but not why. So
each flow is decided again here, to name the step and the rule.
"""

import struct
from contextlib import ExitStack, closing, suppress
from ipaddress import ip_address
from typing import NoReturn

import structlog
import trio
from msgspec.structs import replace

from kernel.conntrack import Conntrack
from kernel.nflog import LoggedPacket, PacketLog
from kernel.packets import parse_ip_header
from kernel.routing import is_local_address
from policy.ambient import is_link, should_be_hbone
from policy.decide import decide, is_refused
from policy.flow import Direction, Flow
from policy.frontend_decision import Dialled, decide_frontend
from policy.nftables.flow_log import ALLOWED_GROUP, FLOW_LOG_GROUP, LogReason, is_translated, read_prefix
from policy.nftables.syntax import PROTOCOLS_BY_NUMBER
from proxy.capture.dial import is_tunnel_port
from proxy.connection_log import LoggedDecision, log_observation, log_tunnel_failure
from proxy.node_context import NodeContext
from proxy.sandbox import Sandbox
from proxy.unproxied.allowed import FlowRoute, count_allowed
from proxy.unproxied.routes import flow_behind, route_of_translated, route_via

# A packet to an unknown address may be sent again, so up to a jumbo frame of each is copied.
_COPIED_BYTES, _BUFFER_BYTES, _PACKETS_PER_TURN = 9216, 1 << 21, 4
_RETRY_INTERVAL = 1.0
_ALLOWED_DELAY = 0.05  # nothing waits for allowed packets, so the agent wakes once for many
_NOT_HBONE = (
    "TCP with an ambient pod must be HBONE: check that ztunnel has that pod, and that an enrolled server has the label"
    " networking.istio.io/tunnel=http"
)

log = structlog.get_logger()


async def log_table_flows(view: NodeContext) -> NoReturn:
    """Log a line for each denied or audited packet that the node table reports, until cancelled."""
    await _read_group(view, FLOW_LOG_GROUP, delay=0)


async def count_table_flows(context: NodeContext) -> NoReturn:
    """Count each allowed packet that the node table reports, until cancelled."""
    await _read_group(context, ALLOWED_GROUP, _ALLOWED_DELAY)


async def _read_group(context: NodeContext, group: int, delay: float) -> NoReturn:
    packets, conntrack = await _open_log(context, group)
    with closing(packets), closing(conntrack):
        while True:
            await trio.lowlevel.wait_readable(packets)
            await trio.sleep(delay)
            while copies := packets.read(_PACKETS_PER_TURN):
                for packet in copies:
                    # It may be truncated or from another program's rule, and the agent may be out of descriptors.
                    with suppress(struct.error, ValueError, OSError):
                        _log_packet(context, packet, conntrack)
                await trio.lowlevel.checkpoint()


async def _open_log(context: NodeContext, group: int) -> tuple[PacketLog, Conntrack]:
    """Only one socket can bind a group, so keep trying until whoever has it lets go."""
    while True:
        try:
            with ExitStack() as on_failure:
                packets = on_failure.enter_context(closing(PacketLog.open(group, _COPIED_BYTES, _BUFFER_BYTES)))
                conntrack = Conntrack()
                on_failure.pop_all()
                context.unbound_log_groups.pop(group, None)
                return packets, conntrack
        except OSError as error:
            reason = f"NFLOG group {group} cannot be read, and another program may be using it: {error}"
            if group not in context.unbound_log_groups:
                log.warning("node table not logged", reason=reason)
            context.unbound_log_groups[group] = reason
        await trio.sleep(_RETRY_INTERVAL)


def _log_packet(context: NodeContext, packet: LoggedPacket, conntrack: Conntrack) -> None:
    prefix = packet.prefix.rstrip(b"\0").decode()
    reason, direction = read_prefix(prefix)
    flow, source_port = _read_flow(context, packet)
    if reason is LogReason.UNKNOWN_ADDRESS:
        context.answer_unknown_address(context.with_names(flow), packet)
        return
    # The output hook has the node's own packets, and also those that IPVS sends on for its clients.
    from_node = packet.outgoing and context.cluster.kubelet_only and is_local_address(flow.source.address)
    if from_node:
        flow = Flow.new(context.own_node(flow.source.address.version), flow.destination, flow.protocol, flow.port)
    # A packet that is let through meets the pod's table as well, and is logged for that one.
    passes = reason is not LogReason.DENIED or context.observing
    if from_node or not (passes and flow.subject(direction).address in context.with_pod_tables):
        route = FlowRoute()
        if is_translated(prefix):
            route = route_of_translated(context.cluster, conntrack, flow, source_port)
        _log_flow(context, flow, source_port, reason, direction, route)


def log_pod_table_packet(
    context: NodeContext, sandbox: Sandbox, packet: LoggedPacket, reason: LogReason, direction: Direction
) -> None:
    """Log a packet that a pod table has reported. The pod is its subject, whichever address it has used."""
    flow, source_port = _read_flow(context, packet)
    peer = flow.peer(direction)
    subject = context.cluster.endpoint(sandbox.address_like(peer.address))
    source, destination = (peer, subject) if direction is Direction.INGRESS else (subject, peer)
    flow = Flow.new(source, destination, flow.protocol, flow.port)
    if reason is LogReason.UNKNOWN_ADDRESS:
        # A pod with NET_ADMIN can report any packet with any prefix, so it must be the source of what is sent again.
        if direction is Direction.EGRESS and sandbox.pod and subject.pod and subject.pod.ref == sandbox.pod.ref:
            context.answer_unknown_address(context.with_names(flow), packet)
        return
    route = FlowRoute()
    if direction is Direction.EGRESS and flow.protocol and subject.pod:
        dialled = Dialled(peer.address, flow.protocol, flow.port)
        if reason is LogReason.ALLOWED:
            behind = flow_behind(context.cluster, subject, dialled)
        else:
            decision = decide_frontend(context.cluster, subject, dialled)
            behind = decision.flow if decision else None
        if behind:
            flow, route = behind, route_via(context.cluster, dialled)
    _log_flow(context, flow, source_port, reason, direction, route)


def _log_flow(
    context: NodeContext, flow: Flow, source_port: int, reason: LogReason, direction: Direction, route: FlowRoute
) -> None:
    if reason is LogReason.DENIED and should_be_hbone(flow, direction):
        log_tunnel_failure(flow.in_plaintext(), source_port, direction, _NOT_HBONE)
        return
    flow = context.with_names(flow) if direction is Direction.EGRESS else flow
    if reason is LogReason.ALLOWED:
        count_allowed(context, flow, direction, route)
        return
    answer = decide(context.cluster, flow, direction)
    # The cluster may have changed since the table saw the packet. An answer that does not fit what it did is no use.
    if answer.allowed != (reason is LogReason.AUDITED) or not context.is_local(flow.subject(direction)):
        return
    # Tunnels come from odd ports. Between two enrolled pods, a packet from an even one has bypassed the sender's proxy.
    bypassed = flow.mtls and not (is_tunnel_port(source_port) or is_link(context.cluster, flow))
    seen = replace(flow, mtls=False) if bypassed else None
    decision = LoggedDecision(context, flow, direction, answer, by="table", seen=seen)
    decision.maybe_translated, more = route.translated, {"service": route.service} if route.service else {}
    # The proxy logs the findings of mTLS flows itself, since it sees each connection and the table sees only tunnels.
    if answer.allowed:
        if decision.has_audit_finding and not flow.mtls:
            decision.log(source_port, "direct", **more)
    elif not context.observing:
        decision.log(source_port, "refused" if is_refused(answer, flow, direction) else "silent", **more)
    elif not flow.mtls:
        log_observation(flow, source_port, direction, answer)


def _read_flow(context: NodeContext, packet: LoggedPacket) -> tuple[Flow, int]:
    """Return a packet's flow and its source port."""
    header, endpoint = parse_ip_header(packet.data), context.cluster.endpoint
    protocol = PROTOCOLS_BY_NUMBER.get(header.protocol)
    source_port, port = struct.unpack_from("!HH", packet.data, header.length) if protocol else (0, 0)
    source, destination = endpoint(ip_address(header.source)), endpoint(ip_address(header.destination))
    return Flow.new(source, destination, protocol, port), source_port
