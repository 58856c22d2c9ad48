"""A federated client dials an enrolled pod."""

import ssl

import pytest
from h2 import events
from h2.errors import ErrorCodes
from hyperframe.frame import HeadersFrame, SettingsFrame

from tests import manifests as m
from tests.lab.federation.partner import ABROAD, BILLING, Partner, Peer
from tests.lab.site import SERVER, abort, eventually, is_cut, leaked, read, read_to_end, talks, two_pods

ALLOW = m.identity_policy("shop/partner", ingress=[m.ingress("Allow", {"spiffeID": BILLING}, name="billing")])


@pytest.fixture
def partner(site):
    partner = Partner()
    site.apply(*two_pods("enforce"), partner.domain(), ALLOW)
    return partner


def at(site, port=8080):
    return f"{site.address(SERVER)}:{port}"


def connect(site, peer, port=8080, authority=None):
    site.listen(SERVER, port)
    stream = peer.ask(authority or at(site, port))
    assert peer.status(stream) == 200
    return stream, site.accept(SERVER, port)


def test_a_stream_behaves_as_its_tcp_connection_would(site, partner):
    tap, peer = site.tap(), Peer.dial(site, partner.leaf(BILLING))
    assert peer.tls.getpeercert()["subjectAltName"] == (("URI", "spiffe://cluster.local/ns/shop/sa/server"),)
    stream, server = connect(site, peer)
    assert server.getpeername()[0] == ABROAD
    assert peer.talks(stream, server)
    assert not leaked(tap)
    [line] = site.logs("connection")
    assert (line["source"]["identity"], line["destination"]["port"], line["rule"]) == (BILLING, 8080, "billing")

    peer.send(stream, b"last", end=True)
    assert read_to_end(server) == b"last"
    server.sendall(b"after the half-close")
    server.close()
    assert peer.expect(events.DataReceived, stream).data == b"after the half-close"
    peer.expect(events.StreamEnded, stream)

    stream, server = connect(site, peer)
    abort(server)
    assert peer.expect(events.StreamReset, stream).error_code == ErrorCodes.CONNECT_ERROR
    for code in (ErrorCodes.CONNECT_ERROR, ErrorCodes.CANCEL):  # with no END_STREAM, neither is a clean end
        stream, server = connect(site, peer)
        peer.http2.reset_stream(stream, code)
        peer.flush()
        assert is_cut(server)
    stream, server = connect(site, peer)
    abort(peer.tls)
    assert is_cut(server)


def test_each_bad_request_gets_ztunnels_status_and_its_own_line(site, partner):
    service = m.service("shop/web", {"app": "server"}, [{"port": 80, "targetPort": 8080}])
    only_some = m.network_policy("shop/ports", "server", ingress=[{"ports": [{"port": 8080}, {"port": 8089}]}])
    site.apply(*two_pods("enforce"), partner.domain(), ALLOW, service, only_some)
    site.listen("shop/client", 8080)
    site.listen(SERVER, 9090)
    peer = Peer.dial(site, partner.leaf(BILLING))
    assert peer.talks(*connect(site, peer))
    assert peer.talks(*connect(site, peer, authority="web.shop.svc.cluster.local:80"))

    for authority, status, reason in (
        (f"{site.address('shop/client')}:8080", 400, "not to the address that was dialled"),
        (str(site.address(SERVER)), 400, "not HOST:PORT"),
        (at(site, 65536), 400, "not HOST:PORT"),
        (at(site, 15008), 503, "the proxy's own port"),
        ("other.shop.svc.cluster.local:80", 503, "not a Service of the pod"),
    ):
        assert peer.status(peer.ask(authority)) == status
        assert reason in site.logs("tunnel failed")[-1]["reason"]
    peer.http2.send_headers(101, [(":method", "GET"), (":scheme", "https"), (":authority", at(site)), (":path", "/")])
    peer.flush()
    assert peer.status(101) == 400

    assert peer.status(peer.ask(at(site, 8089))) == 503
    assert peer.status(peer.ask(at(site, 9090))) == 401
    denial = site.logs("connection")[-1]
    assert (denial["step"], denial["policy"], denial["destination"]["port"]) == ("network-policy", "shop/ports", 9090)

    stranger = Peer.dial(site, partner.leaf("spiffe://partner.example/other"))
    site.apply(*two_pods("enforce"), partner.domain(), ALLOW)
    assert stranger.status(stranger.ask(at(site, 9090))) == 401
    assert site.is_refused(ABROAD, port=9090)  # an address alone is no identity
    assert peer.talks(*connect(site, peer, 9090))


def test_each_certificate_that_proves_nothing_is_refused_with_its_own_line(site, partner):
    third = Partner("third.example")
    anyone = m.identity_policy("shop/anyone", ingress=[m.ingress("Allow", m.ANYONE)])
    site.apply(*two_pods("enforce"), partner.domain(), third.domain(), anyone)
    for leaf in (partner.leaf(BILLING), third.leaf("spiffe://third.example/a")):
        peer = Peer.dial(site, leaf)
        assert peer.talks(*connect(site, peer))

    refusals = (
        (partner.leaf("spiffe://cluster.local/ns/shop/sa/client"), "sa/client, and its root vouches only for partner"),
        (partner.leaf("spiffe://third.example/a"), "third.example/a, and its root vouches only for partner.example"),
        (partner.leaf(BILLING, "spiffe://partner.example/other"), "has 2 URI names"),
        (partner.leaf(BILLING, is_ca=True), "is a signing certificate"),
        (Partner().leaf(BILLING), "no trusted root signed it"),
    )
    for number, (leaf, reason) in enumerate(refusals):
        with pytest.raises((ssl.SSLError, ConnectionError, EOFError)):
            connect(site, Peer.dial(site, leaf))
        [line] = eventually(lambda number=number: site.logs("tunnel failed")[number:])
        assert reason in line["reason"]
    assert len(site.logs("connection")) == 2


def test_the_port_is_open_only_to_a_domains_networks_and_only_while_it_exists(site):
    partner, closed = Partner(), m.network_policy("shop/closed", "server", ingress=[{"ports": [{"port": 8080}]}])
    site.apply(*two_pods())
    assert site.dial(ABROAD, SERVER, 15008) == "refused"
    site.apply(*two_pods(), closed, partner.domain())
    peer = Peer.dial(site, partner.leaf(BILLING))
    _, server = connect(site, peer)
    assert site.is_silent("203.0.113.9", port=15008)
    plain = site.connect(ABROAD)

    site.apply(*two_pods(), closed)
    assert is_cut(server)
    assert peer.is_over()
    assert site.logs("connection cut")[0]["reason"] == "the peer's trust domain is gone"
    assert talks(*plain)
    assert site.is_silent(ABROAD, port=15008)


def test_a_changed_bundle_and_a_changed_policy_take_effect_on_open_links(site, partner):
    successor, state = Partner(), [*two_pods("enforce"), ALLOW]
    old = Peer.dial(site, partner.leaf(BILLING))
    lasting = connect(site, old)
    site.apply(*state, partner.domain(bundle=f"{successor.pem}# retired\n{partner.pem}"))
    old.expect(events.ConnectionTerminated)
    assert old.expect(events.StreamReset, old.ask(at(site))).error_code == ErrorCodes.REFUSED_STREAM
    assert old.talks(*lasting)
    new = Peer.dial(site, successor.leaf(BILLING))
    denied, spared = connect(site, new, 8081), connect(site, new)

    deny = m.identity_policy("shop/no", ingress=[m.ingress("Deny", m.ANYONE, ports=[{"port": 8081}])])
    site.apply(*state, successor.domain(), deny)
    assert is_cut(lasting[1])
    assert is_cut(denied[1])
    assert new.expect(events.StreamReset, denied[0]).error_code == ErrorCodes.CONNECT_ERROR
    assert new.talks(*spared)
    assert site.logs("connection cut")[0]["reason"] == "the peer's root is no longer trusted"
    assert site.logs("connection", outcome="cut")[0]["policy"] == "shop/no"


def test_a_link_is_handed_over_and_drains_only_if_the_next_agent_has_no_relay_process(site, partner):
    peer = Peer.dial(site, partner.leaf(BILLING))
    lasting = connect(site, peer)
    for kill in (False, True):
        site.lab.restart_agent("node-b", kill=kill)
        assert peer.talks(*lasting)
        lasting = connect(site, peer)
    assert [line["connections"] for line in site.logs("links adopted")] == [1, 2]

    site.lab.restart_agent("node-b", relay="python")
    assert peer.expect(events.ConnectionTerminated).error_code == ErrorCodes.NO_ERROR
    assert peer.expect(events.ConnectionTerminated).last_stream_id == lasting[0]
    assert peer.talks(*lasting)
    fresh = Peer.dial(site, partner.leaf(BILLING))
    in_python = connect(site, fresh)
    site.lab.restart_agent("node-b")
    assert fresh.expect(events.ConnectionTerminated).error_code == ErrorCodes.NO_ERROR
    assert fresh.expect(events.ConnectionTerminated).last_stream_id == in_python[0]
    assert fresh.talks(*in_python)
    assert peer.talks(*lasting)
    site.apply(*two_pods("enforce"), partner.domain())  # the old agents still enforce
    for link, (stream, _) in ((peer, lasting), (fresh, in_python)):
        assert link.expect(events.StreamReset, stream).error_code == ErrorCodes.CONNECT_ERROR


def test_emptying_a_trust_domains_bundle_cuts_its_connections(site, partner):
    _, server = connect(site, Peer.dial(site, partner.leaf(BILLING)))
    site.apply(*two_pods("enforce"), partner.domain(bundle='{"keys": []}'), ALLOW)
    assert is_cut(server)


def test_a_stalled_reader_holds_up_only_its_own_stream(site, partner):
    peer = Peer.dial(site, partner.leaf(BILLING))
    (stalled, reader), live = connect(site, peer), connect(site, peer)
    granted = []
    while granted[-10:] != [0] * 10:
        assert peer.talks(*live)
        granted.append(room := peer.http2.local_flow_control_window(stalled))
        assert sum(granted) < 16 << 20
        for start in range(0, room, 1 << 16):
            peer.send(stalled, bytes(min(room - start, 1 << 16)))
    assert len(read(reader, sum(granted))) == sum(granted) > 1 << 16
    eventually(lambda: peer.talks(*live) and peer.http2.local_flow_control_window(stalled))


def too_many_streams(site, peer):
    peer.http2.remote_settings.max_concurrent_streams = 1000
    peer.http2.remote_settings.acknowledge()
    for _ in range(201):
        peer.ask(at(site))


def too_long_a_header(site, peer):
    peer.tls.sendall(HeadersFrame(101, data=bytes(100_000), flags=["END_HEADERS"]).serialize())


def an_endless_frame(site, peer):
    peer.tls.sendall(b"\xff\xff\xff\0\0\0\0\0\1" + bytes(200_000))


def an_endless_header(site, peer):
    peer.tls.sendall(HeadersFrame(101, data=bytes(100_000)).serialize())


def endless_settings(site, peer):
    peer.http2._settings_frames -= 101  # or the acknowledgements would break this end's own limit
    peer.tls.sendall(SettingsFrame(settings=dict.fromkeys(range(100, 200), 1)).serialize() * 101)


def rapid_resets(site, peer):
    for stream in range(101, 3001, 2):
        peer.http2.send_headers(stream, [(":method", "CONNECT"), (":authority", at(site))])
        peer.http2.reset_stream(stream, ErrorCodes.CANCEL)
    peer.flush()


# Each with the reason that the native relay logs, and the one that Python does.
EXCESSES = (
    (too_long_a_header, "a frame is too long", "DenialOfService"),
    (an_endless_frame, "a frame is too long", "DenialOfService"),
    (an_endless_header, "a frame is too long", "DenialOfService"),
    (endless_settings, "too many SETTINGS frames", "DenialOfService"),
    (rapid_resets, "cancels more than", "cancels more than"),
    (too_many_streams, "too many streams", "TooMany"),
)


@pytest.mark.parametrize("relay", ["native", "python"])
def test_a_peer_beyond_a_limit_loses_its_link_and_no_one_elses(new_site, relay):
    site, partner = new_site(relays=[relay] * 2), Partner()
    site.apply(*two_pods("enforce"), partner.domain(), ALLOW)
    honest = Peer.dial(site, partner.leaf(BILLING))
    lasting = connect(site, honest, 8081)
    for number, (excess, native_reason, python_reason) in enumerate(EXCESSES):
        reason = native_reason if relay == "native" else python_reason
        peer = Peer.dial(site, partner.leaf(BILLING))
        assert peer.talks(*connect(site, peer))
        excess(site, peer)
        assert peer.expect(events.ConnectionTerminated).error_code != ErrorCodes.NO_ERROR
        assert peer.is_over()
        peer.tls.close()
        assert reason in eventually(lambda number=number: site.logs("tunnel failed")[number:])[0]["reason"]
        assert honest.talks(*lasting)
        site.listen(SERVER, 8080).close()


def test_hosts_that_stall_their_handshakes_take_none_from_the_cluster(new_site):
    site = new_site(arguments=["--max-handshakes=4"])
    site.apply(*two_pods(), Partner().domain())
    for host in range(10, 16):
        site.socket(f"198.51.100.{host}").connect((str(site.address(SERVER)), 15008))
    assert site.works()
    assert site.logs("tunnel failed") == []  # so it did not wait for theirs to time out


def test_plaintext_to_port_15008_from_before_the_domain_is_cut_like_any_other(site):
    site.apply(*two_pods())
    ends, state = site.connect(ABROAD, port=15008), [*two_pods(), Partner().domain()]
    site.apply(*state)
    assert talks(*ends)
    site.apply(*state, m.network_policy("shop/closed", "server"))
    assert is_cut(ends[1])
