"""A pod with NET_ADMIN can send to any netlink socket in its namespace, and the agent has several there."""

import socket
import struct
from contextlib import closing, suppress
from pathlib import Path

import pytest

from kernel import netlink
from kernel.conntrack import Conntrack
from kernel.netns import NetworkNamespace
from kernel.nflog import PacketLog
from kernel.notices import ChangeListener
from tests import manifests as m
from tests.lab.site import CLIENT, two_pods
from tests.lab.wiring import namespace_of

NFTABLES_GROUP = 1 << 6
# It passes for a logged packet and for a notice about one of Watchword's tables, and has no attribute of either.
MALFORMED = struct.pack("=IHHII", 16, 0x400, 0, 0, 0) + struct.pack("=II", 16, 0) + b"watchwor"


def send_to_all(namespace):
    """Send to each netfilter socket of the namespace by its port, as far as the kernel allows."""
    with namespace.entered():
        rows = [row.split() for row in Path("/proc/thread-self/net/netlink").read_text().splitlines()[1:]]
    ports = [int(port) for _, protocol, port, *_ in rows if int(protocol) == netlink.NETFILTER and int(port)]
    assert ports
    with namespace.socket(socket.AF_NETLINK, socket.SOCK_RAW, netlink.NETFILTER) as sock:
        for port in ports:
            with suppress(ConnectionRefusedError):
                sock.sendto(MALFORMED, (port, 0))


@pytest.fixture
def namespace():
    with closing(NetworkNamespace.create()) as namespace, namespace.entered():
        yield namespace


@pytest.mark.parametrize("mesh", ["disabled", "audit"])
def test_a_pod_cannot_stop_its_agent(new_site, mesh):
    site = new_site(datapath="redirect")
    site.apply(*two_pods(mesh), m.network_policy("shop/open", ingress=[{}]))
    assert site.works()
    send_to_all(namespace_of(site, CLIENT))
    site.apply(*two_pods(mesh), m.network_policy("shop/closed"))
    assert site.is_silent()


def test_conntrack_is_answered_only_by_the_kernel(namespace):
    with closing(Conntrack()) as conntrack:
        assert conntrack.count() == 0
        send_to_all(namespace)
        assert list(conntrack.entries()) == []


def test_what_came_before_the_first_request_is_no_answer(namespace):
    with closing(netlink.Netlink(netlink.NETFILTER)) as link:
        link.socket.bind((0, 0))
        send_to_all(namespace)
        [statistics] = link.call(0x105, netlink.netfilter_header(socket.AF_UNSPEC))
        assert netlink.netfilter_attributes(statistics)


def test_a_log_that_an_earlier_agent_opened_has_only_the_kernels_packets(namespace):
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, netlink.NETFILTER) as unconnected:
        unconnected.bind((0, 0))
        send_to_all(namespace)
        packets = PacketLog(unconnected)
        assert packets.read(4) == []
        send_to_all(namespace)
        assert packets.is_empty()  # the relay reads this socket too, and passes on what it finds


def test_only_the_kernel_announces_a_change(namespace):
    with closing(ChangeListener.of_tables("inet watchword")) as listener:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, netlink.NETFILTER) as sock:
            sock.sendto(MALFORMED, (0, NFTABLES_GROUP))
        assert not listener.take()
