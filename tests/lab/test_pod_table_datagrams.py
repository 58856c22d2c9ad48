"""What a pod table makes of datagrams: denied ones, the self-test's probes, and ICMP errors."""

import socket
import struct
from contextlib import suppress

import pytest

from policy.nftables.probes import PROBE_BYTES, PROBE_MAGIC, PROBE_PORT
from tests import manifests as m
from tests.lab.pod_tables import NEIGHBOUR, ONLY_CLIENT, ONLY_SERVER, STRANGER, datagram_arrives, shop
from tests.lab.site import (
    CLIENT,
    PATIENCE,
    SERVER,
    arrives,
    eventually,
    two_pods,
    udp,
)
from tests.lab.test_datapaths import NODES


@pytest.fixture
def site(new_site):
    return new_site(datapath="redirect")


@pytest.mark.parametrize("mesh", [None, "audit"])
def test_a_denied_datagram_stays_in_the_pod_when_it_cannot_be_routed_to_loopback(site, mesh):
    def reaches(pod):
        with suppress(PermissionError):
            return arrives(udp(site, pod, 8080), sender, (str(site.address(pod, 4)), 8080))
        return False

    site.apply(*shop(mesh), ONLY_SERVER)
    assert datagram_arrives(site, CLIENT, SERVER)
    assert not datagram_arrives(site, CLIENT, NEIGHBOUR)
    sender = udp(site, CLIENT)
    site.run(CLIENT, "ip", "rule", "add", "priority", "1", "lookup", "main")
    assert (reaches(SERVER), reaches(NEIGHBOUR)) == (True, False)


def test_a_denied_datagram_opens_no_way_back_and_closes_none(site):
    isolated = m.network_policy("shop/all", "client", policyTypes=["Ingress", "Egress"])
    site.apply(*shop(), isolated)
    own, far = udp(site, CLIENT, 7946), udp(site, SERVER, 7946)
    there, back = ((str(site.address(pod, 4)), 7946) for pod in (SERVER, CLIENT))
    assert not arrives(far, own, there)
    assert not arrives(own, far, back)

    site.apply(*shop(), m.network_policy("shop/all", "client", policyTypes=["Ingress", "Egress"], ingress=[{}]))
    assert not arrives(far, own, there)
    assert arrives(own, far, back)
    assert arrives(far, own, there)  # it is a reply now
    site.apply(*shop(), isolated)
    assert not arrives(far, own, there)
    assert not arrives(own, far, back)


def test_the_next_pod_at_an_address_inherits_no_flow_that_was_opened_in_an_unrestricted_direction(site):
    isolated = m.network_policy("shop/in", "client", policyTypes=["Ingress"])
    rest, address = [*NODES, m.namespace("shop"), m.pod(CLIENT, "node-a"), isolated], "10.244.2.77"
    site.apply(*rest, m.pod(SERVER, "node-b", address))
    own, far, back = udp(site, CLIENT, 4000), udp(site, SERVER, 53), (str(site.address(CLIENT, 4)), 4000)
    assert arrives(far, own, (address, 53))
    assert arrives(own, far, back)
    site.apply(*rest)
    site.apply(*rest, m.pod(STRANGER, "node-b", address))
    assert not arrives(own, udp(site, STRANGER, 53), back)


def test_a_probe_that_reached_an_unrestricted_pod_is_no_finding_of_a_later_audit(site):
    site.apply(*two_pods(None))
    receiver, server = udp(site, SERVER, 8080), str(site.address(SERVER, 4))
    udp(site, CLIENT).sendto(PROBE_MAGIC.ljust(PROBE_BYTES), (server, 8081))
    assert arrives(receiver, udp(site, CLIENT), (server, 8080))
    site.apply(*two_pods("audit"))
    found = eventually(lambda: site.logs("connection", outcome="open"))
    assert {line["destination"]["port"] for line in found} == {8080}


@pytest.mark.parametrize("port", [8080, PROBE_PORT])
def test_a_flow_that_began_like_a_probe_is_cut_like_any_other(site, port):
    site.apply(*shop())
    server, client, address = udp(site, SERVER, port), udp(site, STRANGER), (str(site.address(SERVER, 4)), port)
    client.sendto(PROBE_MAGIC.ljust(PROBE_BYTES), address)
    server.settimeout(PATIENCE)
    back = server.recvfrom(100)[1]
    assert arrives(client, server, back)
    site.apply(*shop(), ONLY_CLIENT)
    assert eventually(lambda: site.logs("connection", outcome="cut"))[0]["destination"]["port"] == port
    assert not arrives(server, client, address)
    assert not arrives(client, server, back)


def test_an_icmp_error_about_no_known_flow_is_not_logged_as_a_flow(site):
    """Cilium passes such errors on for a Service, with the endpoint's address in the packet that they quote."""

    def send(kind, body):
        message = struct.pack("!BB6x", *kind) + body
        checksum = (-int.from_bytes(message) % 0xFFFF).to_bytes(2)
        with site.socket(STRANGER, 4, socket.SOCK_RAW, socket.IPPROTO_ICMP) as sock:
            sock.sendto(message[:2] + checksum + message[4:], (str(server), 0))

    def denied():
        return [line["protocol"] for line in site.logs("connection", verdict="deny")]

    port_unreachable, echo_request = (3, 3), (8, 0)
    site.apply(*shop(), ONLY_CLIENT)
    server, stranger = site.address(SERVER, 4), site.address(STRANGER, 4)
    quoted = struct.pack("!BxH4xBB2x4s4sHH4x", 0x45, 28, 64, socket.IPPROTO_UDP, server.packed, stranger.packed, 7, 7)
    send(port_unreachable, quoted)
    assert not datagram_arrives(site, STRANGER, SERVER)
    assert eventually(denied) == ["UDP"]
    send(echo_request, b"")
    eventually(lambda: len(denied()) == 2)
