"""The packet marks by which the proxy and a pod's rules talk. They exist only inside the pod."""

from enum import IntEnum

from kernel.inet import FAMILIES
from kernel.routing import LoopbackRoute

ROUTING_TABLE = 5757


class Mark(IntEnum):
    PROXY = 0x5757_0001  # the proxy's tunnel sockets and listeners
    # A held SYN is released with one of these.
    DIRECT = 0x5757_0002
    REFUSE = 0x5757_0003
    UNREACHABLE = 0x5757_0004
    INBOUND = 0x5757_0005  # a tunnel, for the listener
    # These two are routed to the loopback interface, since they are plaintext and addressed to the far pod.
    OUTBOUND = 0x5757_0010  # the application's connection, for the listener
    INNER = 0x5757_0011  # the proxy's connection to the application, from the client's address


def loopback_route(version: int) -> LoopbackRoute:
    return LoopbackRoute(FAMILIES[version], mark=Mark.OUTBOUND, mask=0xFFFF_FFF0, table=ROUTING_TABLE, priority=57)
