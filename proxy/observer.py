"""Logging what the node table would have dropped, while it only observes."""

import struct
from contextlib import closing, suppress
from ipaddress import ip_address
from typing import NoReturn

import trio

from kernel.nflog import PacketLog
from policy.decide import decide
from policy.flow import Direction, Flow
from policy.nftables.order import OBSERVED_GROUP
from policy.nftables.syntax import PROTOCOLS_BY_NUMBER
from proxy.connection_log import log_observation
from proxy.view import View

_COPIED_BYTES, _BUFFER_BYTES, _PACKETS_PER_TURN = 128, 1 << 20, 16


async def log_observations(view: View) -> NoReturn:
    with closing(PacketLog.open(OBSERVED_GROUP, _COPIED_BYTES, _BUFFER_BYTES)) as packets:
        while True:
            await trio.lowlevel.wait_readable(packets)
            for packet in packets.read(_PACKETS_PER_TURN):
                with suppress(struct.error):
                    _log(view, packet.data)


def _log(view: View, data: bytes) -> None:
    if data[0] >> 4 == 4:
        (number, source, destination), start = struct.unpack_from("!9xB2x4s4s", data), (data[0] & 0xF) * 4
    else:
        (number, source, destination), start = struct.unpack_from("!6xBx16s16s", data), 40
    protocol = PROTOCOLS_BY_NUMBER.get(number)
    source_port, port = struct.unpack_from("!HH", data, start) if protocol else (0, 0)
    flow = Flow.new(
        view.cluster.endpoint(ip_address(source)), view.cluster.endpoint(ip_address(destination)), protocol, port
    )
    if flow.mtls:
        return  # the proxies log these, once for each connection and not just for each tunnel
    for direction in (Direction.EGRESS, Direction.INGRESS):
        if view.is_local(flow.subject(direction)) and not (answer := decide(view.cluster, flow, direction)).allowed:
            log_observation(flow, source_port, direction, answer)
            return
