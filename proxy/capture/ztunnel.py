"""The capture rules for a pod that Istio's ambient mesh captures as well.

A pod's own label can put it in that mesh, and nothing on a pod may take it out of ours. A pod is also in both while it
moves from one to the other. Istio's NAT rules would redirect the proxy's connections to ztunnel, so these rules exempt
them. New connections with the cluster are then the proxy's, and ztunnel goes on carrying those that it already has.
"""

from collections.abc import Iterable, Iterator

from kernel.sockdiag import TcpSocket
from policy.nftables.syntax import Family
from proxy.capture.marks import Mark

HOOKS = {"before_ztunnel": "type nat hook output priority -190;"}  # before Istio's, since the first to act wins

SOCKET_MARK = 0x539
# For this many seconds after a running pod is captured, ztunnel may still dial for connections that it has accepted.
# That allows for one retransmission of the SYN.
LAST_DIALS = 2.5
INNER_MARK = 0x111  # Istio's conntrack mark for ztunnel's connection to the application, which it routes to loopback
IS_INNER = f"ct mark & 0xfff == {INNER_MARK}"
NOT_A_LINK = "it is in plaintext, and the port is kept for HBONE"


def is_applications(found: TcpSocket | None) -> bool:
    """Whether there is a socket, and it is not a link's: neither ztunnel's nor the proxy's."""
    return found is not None and found.mark not in (SOCKET_MARK, Mark.PROXY)


def chains(families: Iterable[Family]) -> Iterator[tuple[str, list[str]]]:
    """Translate the destination of each SYN that has one of our marks to itself, which keeps other NAT from acting."""
    ours = ", ".join(map(str, Mark))
    yield "before_ztunnel", [
        f"meta mark {{ {ours} }} dnat {family.header} to {family.header} daddr" for family in families
    ]  # fmt: skip
