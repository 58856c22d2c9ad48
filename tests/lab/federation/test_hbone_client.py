"""An enrolled pod dials a federated address."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest
from h2 import events
from h2.errors import ErrorCodes

from policy.federation import HBONE_PORT
from proxy.capture.marks import Mark
from tests import manifests as m
from tests.lab.federation.partner import ABROAD, BILLING, Partner, Peer
from tests.lab.site import CLIENT, SERVER, SILENCE, abort, eventually, is_cut, leaked, read_to_end, talks, two_pods

ONLY_BILLING = m.identity_policy(
    "shop/out", isolate=["Egress"], egress=[m.egress("Allow", {"spiffeID": BILLING}, ports=[{"port": 8080}])]
)


@pytest.fixture
def partner(site):
    site.apply(*two_pods())
    site.listen(ABROAD, HBONE_PORT)
    return Partner()


@pytest.fixture
def dial(site):
    """Starts a connect(). Its result is the socket."""

    def connect(client, target):
        client.connect(target)
        return client

    with ThreadPoolExecutor() as threads:
        yield lambda port=8080, address=ABROAD, version=4: threads.submit(
            connect, site.socket(CLIENT, version), (address, port)
        )


def test_connect_succeeds_only_on_200_and_the_stream_behaves_as_tcp(site, partner, dial):
    claim = m.service("shop/thief", {"app": "server"}, [{"port": 8080}], externalIPs=[ABROAD])  # which draws nothing
    site.apply(*two_pods(), partner.domain(), ONLY_BILLING, claim)
    tap, calling = site.tap("node-a"), dial()
    peer = Peer.accept(site, partner.leaf(BILLING))
    assert peer.tls.getpeercert()["subjectAltName"] == (("URI", "spiffe://cluster.local/ns/shop/sa/client"),)
    request = peer.expect(events.RequestReceived)
    assert not calling.done()
    peer.http2.send_headers(request.stream_id, [(":status", "200")])
    peer.send(request.stream_id, b"banner")
    client = calling.result()
    assert client.recv(100) == b"banner"
    assert dict(request.headers) == {
        b":method": b"CONNECT",
        b":authority": f"{ABROAD}:8080".encode(),
        b"forwarded": 'for="{}:{}"'.format(*client.getsockname()).encode(),
    }
    assert peer.talks(request.stream_id, client)
    assert not leaked(tap)
    assert site.logs("connection")[0]["destination"]["identity"] == BILLING

    client.shutdown(socket.SHUT_WR)
    peer.expect(events.StreamEnded, request.stream_id)
    peer.send(request.stream_id, b"reply", end=True)
    assert read_to_end(client) == b"reply"

    for status in (401, 503):
        calling = dial()
        peer.answer(status)
        assert isinstance(calling.exception(), ConnectionRefusedError)

    calling, (stream, _) = dial(), peer.answer()
    abort(calling.result())
    assert peer.expect(events.StreamReset, stream).error_code == ErrorCodes.CONNECT_ERROR

    # A request that GOAWAY overtakes is made again on a new link, while the open one goes on.
    calling, (stream, _) = dial(), peer.answer()
    lasting, overtaken = calling.result(), dial()
    peer.expect(events.RequestReceived)
    peer.http2.go_away(stream)
    peer.flush()
    successor = Peer.accept(site, partner.leaf(BILLING))
    assert successor.talks(successor.answer()[0], overtaken.result())
    assert peer.talks(stream, lasting)
    site.apply(*two_pods(), ONLY_BILLING)
    assert is_cut(lasting)


def test_a_server_that_policy_or_the_bundle_refuses_is_sent_nothing(site, partner, dial):
    site.apply(*two_pods(), partner.domain(), ONLY_BILLING)
    calling = dial()
    impostor = Peer.accept(site, partner.leaf("spiffe://partner.example/other"))
    assert isinstance(calling.exception(), ConnectionRefusedError)
    [line] = site.logs("connection")
    assert (line["verdict"], line["destination"]["identity"]) == ("deny", "spiffe://partner.example/other")
    site.apply(*two_pods())
    assert impostor.is_over()
    assert impostor.http2.highest_inbound_stream_id == 0

    site.apply(*two_pods(), partner.domain(), ONLY_BILLING)
    calling = dial()
    with pytest.raises((ssl.SSLError, ConnectionError)):
        Peer.accept(site, partner.leaf("spiffe://cluster.local/ns/shop/sa/server"))
    assert "its root vouches only for partner" in eventually(lambda: site.logs("tunnel failed"))[0]["reason"]
    honest = Peer.accept(site, partner.leaf(BILLING))
    assert honest.talks(honest.answer()[0], calling.result())


def past_the_proxy(site, address, port):
    site.listen(address, port)
    with site.socket(CLIENT) as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, Mark.PROXY)
        client.settimeout(SILENCE)
        return client.connect_ex((address, port)) == 0


def test_the_ip_tiers_judge_the_true_port_and_the_table_opens_no_more_than_they_allow(site, partner, dial):
    near = {"to": [{"ipBlock": {"cidr": "198.51.100.0/28"}}], "ports": [{"port": 8080}]}
    narrow = m.network_policy("shop/out", "client", egress=[near])
    site.apply(*two_pods(), narrow)
    before = site.connect(CLIENT, ABROAD)
    site.apply(*two_pods(), narrow, partner.domain())
    calling, peer = dial(), Peer.accept(site, partner.leaf(BILLING))
    assert peer.talks(peer.answer()[0], calling.result())
    assert site.is_silent(CLIENT, ABROAD, 9090)
    assert site.logs("connection")[-1]["step"] == "network-policy"
    assert peer.http2.highest_inbound_stream_id == 1
    assert talks(*before)

    assert past_the_proxy(site, "198.51.100.8", HBONE_PORT)
    assert not past_the_proxy(site, "198.51.100.99", HBONE_PORT)
    assert not past_the_proxy(site, ABROAD, 8080)


def test_a_service_may_have_federated_endpoints_over_ipv6_too(site, dial):
    partner, abroad = Partner(), "2001:db8::7"
    nodes = [
        m.node("node-a", ["172.18.0.2", "fd00:172::2"], ["10.244.1.0/24", "fd00:1::/64"]),
        m.namespace("shop", "audit"),
    ]
    service = m.service("shop/billing", None, [{"port": 80}], clusterIP="10.96.0.9")
    by_service = m.identity_policy(
        "shop/out",
        isolate=["Egress"],
        egress=[m.egress("Allow", {"service": {"namespace": "shop", "name": "billing"}}, {"spiffeID": BILLING})],
    )
    domain = m.trust_domain(partner.name, partner.pem, "198.51.100.0/24", "2001:db8::/64")
    endpoints = m.endpoint_slice("shop/billing", [ABROAD], 8443)
    site.apply(*nodes, m.pod(CLIENT, "node-a"), m.pod(SERVER, "node-a"), domain, service, endpoints, by_service)
    for address, target, name, authority in (
        (ABROAD, (80, "10.96.0.9", 4), "spiffe://partner.example/other", f"{ABROAD}:8443"),
        (abroad, (81, abroad, 6), BILLING, f"[{abroad}]:81"),
    ):
        site.listen(address, HBONE_PORT)
        calling, peer = dial(*target), Peer.accept(site, partner.leaf(name), address)
        stream, headers = peer.answer()
        assert headers[b":authority"] == authority.encode()
        assert peer.talks(stream, calling.result())
