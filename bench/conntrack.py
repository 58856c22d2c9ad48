"""Connection tracking in a lab. Every real node pays for it, because kube-proxy needs it."""

import os
import socket
import struct

from kernel import netlink
from watchword.lab.client import Lab

# The kernel tracks connections only while some rule needs that. These two stand for kube-proxy's, and change no load.
RULES = """
table ip bench_kube_proxy {
    chain translate {
        type nat hook prerouting priority dstnat;
        ip daddr 10.96.0.1 tcp dport 443 dnat to 172.18.0.2:6443
    }
    chain forward {
        type filter hook forward priority filter;
        ct state invalid counter
    }
}
"""

_HEADER = struct.Struct("=IHHII")
_DELETE = 0x0102  # IPCTNL_MSG_CT_DELETE, which deletes every entry if it names none
_REQUEST_AND_ACKNOWLEDGE = 0x5


def flush(lab: Lab, target: str) -> None:
    """Forget every tracked connection of a pod or node."""
    body = netlink.netfilter_header(socket.AF_UNSPEC)
    with lab.open_socket(target, socket.AF_NETLINK, socket.SOCK_RAW, netlink.NETFILTER) as sock:
        sock.send(_HEADER.pack(_HEADER.size + len(body), _DELETE, _REQUEST_AND_ACKNOWLEDGE, 0, 0) + body)
        [(_, reply)] = netlink.messages(sock.recv(netlink.MAX_DATAGRAM))
    if code := -struct.unpack_from("=i", reply)[0]:
        raise OSError(code, os.strerror(code))
