"""Answering the packets that a pod table copies to the agent: first contacts, denials and audited flows.

At a first contact the table has dropped the packet, since it does not know the peer. The agent adds the peer and sends
the packet again, and the table then decides it like any other. So the agent never lets anything through by itself.
A further word in the log's prefix says why a packet must not be sent again: it is `translated`, or `decided` already.

An outgoing packet is sent again from a raw socket in the pod, with the mark that it had. An incoming one is put on the
pod's link from the node's end, so that it meets capture and the pod's own firewall exactly as it would have.
"""

import socket
import struct
from collections.abc import Callable
from contextlib import closing, suppress
from typing import NoReturn

import structlog
import trio

from kernel.inet import address_from, text_of
from kernel.nflog import LoggedPacket, PacketLog
from kernel.packets import IpHeader, parse_ip_header, with_checksum
from kernel.udp import shared_link_sender
from policy.flow import Direction
from policy.frontend_decision import Dialled
from policy.nftables.flow_log import FLOW_LOG_GROUP, LogReason
from policy.nftables.peer_index import PeerKey
from policy.nftables.pod_layout import FIRST_CONTACT
from policy.nftables.syntax import PROTOCOLS_BY_NUMBER
from proxy.node_context import NodeContext
from proxy.pod_tables.table import PodTable
from proxy.unproxied.table_log import log_pod_table_packet

# A packet that is longer than a jumbo frame could not be sent again anyway.
_COPIED_BYTES, _BUFFER_BYTES, _PACKETS_PER_TURN = 9216, 1 << 19, 4
_RETRY_INTERVAL, _HAND_OVER_ALLOWANCE = 0.1, 1.0
_LOSS_REPORT_INTERVAL = 10.0

log = structlog.get_logger()


async def answer_packets(context: NodeContext, table: PodTable, may_grow: Callable[[], bool]) -> NoReturn:
    """Answer one pod table's packets until cancelled. `may_grow` is asked before each first contact."""
    with closing(await _open_log(table)) as packets:
        reported, next_report = 0, 0.0
        while True:
            await trio.lowlevel.wait_readable(packets)
            if trio.current_time() >= next_report and (lost := packets.count_lost()) != reported:
                _log_loss(table, lost - reported)
                reported, next_report = lost, trio.current_time() + _LOSS_REPORT_INTERVAL
            for packet in packets.read(_PACKETS_PER_TURN):
                # It may be truncated or from the pod's own rule, or its route or link may have gone.
                with suppress(struct.error, ValueError, OSError):
                    reason, direction, *why_not_resent = packet.prefix.rstrip(b"\0").decode().split()
                    if reason != FIRST_CONTACT:
                        log_pod_table_packet(context, table.sandbox, packet, LogReason(reason), Direction(direction))
                    elif may_grow():
                        await _meet(context, table, packet, Direction(direction), resend=not why_not_resent)


def _log_loss(table: PodTable, count: int) -> None:
    log.warning(
        "pod table packets lost",
        pod=str(table.sandbox.pod.ref) if table.sandbox.pod else None,
        packets=count,
        reason="they came faster than the agent read them",
        outcome="first packets to new peers were dropped, or flows were not logged",
    )


async def _open_log(table: PodTable) -> PacketLog:
    """Only one socket can bind a group, and during a hand-over the previous agent may still have it."""
    began = trio.current_time()
    while True:
        try:
            with table.sandbox.namespace.entered():
                packets, table.log_error = PacketLog.open(FLOW_LOG_GROUP, _COPIED_BYTES, _BUFFER_BYTES), None
                return packets
        except OSError as error:
            if trio.current_time() > began + _HAND_OVER_ALLOWANCE:
                table.log_error = f"NFLOG group {FLOW_LOG_GROUP} cannot be bound in the pod: {error.strerror}"
        await trio.sleep(_RETRY_INTERVAL)


async def _meet(
    context: NodeContext, table: PodTable, packet: LoggedPacket, direction: Direction, *, resend: bool
) -> None:
    """Add a new peer to the table, and send its packet again."""
    header = parse_ip_header(packet.data)
    address = address_from(header.source if direction is Direction.INGRESS else header.destination)
    peers: list[PeerKey] = [address]
    protocol = PROTOCOLS_BY_NUMBER.get(header.protocol)
    if protocol and direction is Direction.EGRESS:
        peers.append(Dialled(address, protocol, *struct.unpack_from("!2xH", packet.data, header.length)))
    has_grown = await table.change(lambda compiler: compiler.meet(peers))

    if context.observing:  # the table has let the packet pass undecided, so nothing has been logged for it
        log_pod_table_packet(context, table.sandbox, packet, LogReason.DENIED, direction)
    # If the table still took the packet for a first contact, it would come straight back, again and again.
    elif resend and table.compiler is not None and (has_grown or table.compiler.knows_all(peers)):
        with suppress(ValueError, OSError):
            _send_again(table, packet, header, direction)


def _send_again(table: PodTable, packet: LoggedPacket, header: IpHeader, direction: Direction) -> None:
    data = with_checksum(packet.data)
    if direction is Direction.INGRESS:
        shared_link_sender().send_packet(data, table.sandbox.interface, packet.link_header[:6])
        return
    raw = table.raw_socket(header.version)
    raw.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, packet.mark)
    raw.sendto(data, socket.MSG_DONTWAIT, (text_of(address_from(header.destination)), 0))
