"""The pods and policies that the tests of pod tables share."""

import socket

from tests import manifests as m
from tests.lab.site import (
    CLIENT,
    FROM_CLIENT,
    SERVER,
    arrives,
)
from tests.lab.test_datapaths import NODES

STRANGER, NEIGHBOUR = "shop/stranger", "shop/neighbour"
PODS = [m.pod(CLIENT, "node-a"), m.pod(STRANGER, "node-a"), m.pod(SERVER, "node-b"), m.pod(NEIGHBOUR, "node-b")]
ONLY_CLIENT = m.network_policy("shop/in", "server", ingress=FROM_CLIENT)
TO_SERVER = [{"to": [{"podSelector": m.apps("server")}]}]
ONLY_SERVER = m.network_policy("shop/out", "client", policyTypes=["Egress"], egress=TO_SERVER)


def shop(mesh=None):
    return [*NODES, m.namespace("shop", mesh), *PODS]


def datagram_arrives(site, source, destination, version=4, address=None, port=8080):
    """With the very first datagram of a new socket."""
    with site.socket(destination, version, socket.SOCK_DGRAM) as receiver:
        receiver.bind(("", 8080))
        sender = site.socket(source, version, socket.SOCK_DGRAM)
        return arrives(receiver, sender, (str(address or site.address(destination, version)), port))
