"""The relay opens repeat connections by itself, for as long as the agent's decision stands."""

import time
from collections import Counter
from contextlib import contextmanager, suppress

import pytest

from proxy import limits
from tests import manifests as m
from tests.lab.overload import stalled
from tests.lab.site import CLIENT, SERVER, SILENCE, eventually, leaked, talks, two_pods
from tests.lab.test_services import BASE, PORTS, WEB, call, service, spread, web
from tests.platforms import every_platform

GRANT_LIFETIME = 30


@contextmanager
def both_agents_stalled(site):
    with stalled(site, "node-a"), stalled(site, "node-b"):
        yield


def test_repeat_connections_share_a_tunnel_need_no_agent_and_stop_at_a_change(new_site):
    site = new_site(arguments=["--log-rate=10000"])
    site.apply(*two_pods())
    connections, tap = [site.connect()], site.tap()
    with both_agents_stalled(site):
        connections += [site.connect() for _ in range(100)]
        assert all(talks(*ends, b"a secret") for ends in connections)
        assert site.is_silent(port=8081)  # no grant covers another port
    assert not leaked(tap)
    assert site.tunnels(CLIENT, SERVER) == 1
    ports = sorted(client.getsockname()[1] for client, _ in connections)
    for direction in ("egress", "ingress"):
        lines = site.logs("connection", direction=direction, outcome="connected")
        assert sorted(line["source"]["port"] for line in lines) == ports

    for direction, rule in (("ingress", m.ingress), ("egress", m.egress)):
        site.apply(*two_pods(), m.identity_policy("shop/deny", **{direction: [rule("Deny", m.ANYONE)]}))
        with both_agents_stalled(site):
            assert site.dial(CLIENT, SERVER, 8080, 0.3) == "silent"
        assert site.is_refused()
        site.apply(*two_pods())
        assert site.works()
        with both_agents_stalled(site):
            assert site.works()

    lasting = site.connect()  # which keeps the tunnel open
    site.apply(*two_pods(None), m.service_account(CLIENT, "audit"))
    tap = site.tap()
    assert talks(*lasting, b"a secret")
    assert not leaked(tap)
    assert talks(*site.connect(), b"a secret")
    assert leaked(tap)


def test_the_relay_picks_evenly_among_a_services_endpoints_until_they_change(new_site):
    site = new_site(arguments=["--log-rate=10000"])
    site.apply(*BASE, *WEB, service())
    answered = Counter()

    def picks_with_no_agent():
        """The relay forgets a Service at each heartbeat, and one may come just before the agent stops."""
        answered.update(spread(site, 30))
        with both_agents_stalled(site), suppress(TimeoutError):
            answered[call(site, timeout=SILENCE)[0]] += 1
            return spread(site, 300)

    picks = eventually(picks_with_no_agent)
    assert all(55 < picks[name] < 145 for name in PORTS), picks
    for direction in ("egress", "ingress"):
        lines = site.logs("connection", direction=direction, outcome="connected")
        assert Counter(line["destination"]["pod"] for line in lines) == answered + picks

    unready = [*WEB[:2], web("shop/web-c", ready=False)]
    assert spread(site).keys() == PORTS.keys()
    site.apply(*BASE, *unready, service())
    assert spread(site).keys() == {"shop/web-a", "shop/web-b"}
    deny = m.identity_policy("shop/deny", egress=[m.egress("Deny", m.ANYONE)])
    site.apply(*BASE, *unready, service(), deny)
    with pytest.raises(ConnectionRefusedError):
        call(site)


@every_platform
def test_a_grant_lapses_at_either_end_when_its_agent_sends_no_heartbeat(site):
    """The first pair's client has the stalled agent, and the second pair's server."""
    site.apply(*two_pods(), m.pod("shop/other", "node-b"))
    pairs, unaffected = [(CLIENT, SERVER), (SERVER, CLIENT)], ("shop/other", SERVER)
    lasting = [site.connect(*pair) for pair in (*pairs, unaffected)]
    with stalled(site, "node-a"):
        lapsed_by = time.monotonic() + GRANT_LIFETIME
        time.sleep(GRANT_LIFETIME - limits.HEARTBEAT_INTERVAL - 3)  # the passing of time is what is tested
        assert all(site.works(*pair) for pair in pairs)
        time.sleep(lapsed_by - time.monotonic())
        # In this order, the request that waits for the stalled agent is withdrawn before that agent can admit it.
        assert all(site.is_silent(*pair) for pair in reversed(pairs))
        assert all(talks(*ends) for ends in lasting)
        with stalled(site, "node-b"):
            assert site.works(*unaffected)  # its heartbeats have kept a grant of the same age
    assert all(site.works(*pair) for pair in pairs)
