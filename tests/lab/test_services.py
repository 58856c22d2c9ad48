"""Connections by way of Services and host ports."""

import select
import socket
from collections import Counter

import pytest

from policy.objects import Service
from tests import manifests as m
from tests.lab.site import CLIENT, PATIENCE, SILENCE, abort, read, read_to_end, talks, two_pods
from tests.lab.wiring import namespace_of

PORTS = {"shop/web-a": 8080, "shop/web-b": 8081, "shop/web-c": 8082}
BASE = [
    m.node("node-a", ["172.18.0.2"], ["10.244.1.0/24"], **{"topology.kubernetes.io/zone": "west"}),
    m.node("node-b", ["172.18.0.3"], ["10.244.2.0/24"], **{"topology.kubernetes.io/zone": "east"}),
    m.namespace("shop", "audit"),
    m.pod(CLIENT, "node-a"),
    m.pod("plain/client", "node-a"),
]
CLUSTER_IP = "10.96.0.50"


def web(name, *, ready=True, terminating=False, **more):
    """The first is on the client's node. Each gives the port named http another number."""
    pod = m.pod(
        name, "node-a" if name == "shop/web-a" else "node-b", app="web", ports=[("http", PORTS[name], "TCP")], **more
    )
    pod["status"]["conditions"] = [{"type": "Ready", "status": str(ready)}]
    pod["metadata"] |= {"deletionTimestamp": "2026-01-01T00:00:00Z"} if terminating else {}
    return pod


WEB = [web(name) for name in PORTS]


def service(**spec):
    ports = [{"port": 80, "targetPort": "http", "nodePort": 30080 if "type" in spec else None}]
    return m.service("shop/web", {"app": "web"}, ports, **{"clusterIP": CLUSTER_IP} | spec)


def call(site, address=CLUSTER_IP, port=80, source=CLIENT, timeout=PATIENCE):
    """The pod that answered, and the connection's two ends."""
    listeners = {site.listen(name, number): name for name, number in PORTS.items()}
    client = site.socket(source)
    client.settimeout(timeout)
    client.connect((str(address), port))
    [listener], _, _ = select.select(listeners, [], [], 15)
    return listeners[listener], client, site.accept(listeners[listener], PORTS[listeners[listener]])


def spread(site, count=60, **where):
    answered = Counter()
    for _ in range(count):
        name, client, server = call(site, **where)
        with client, server:
            assert talks(client, server, b"a secret")
        answered[name] += 1
    return answered


def readers_of(tap):
    """The ports to which the secret went in the clear."""
    return {packet.port for packet in tap.packets() if b"a secret" in packet.payload and packet.port < 30100}


@pytest.mark.parametrize("bridged", [False, True])
def test_every_address_of_a_service_spreads_over_its_endpoints_under_mtls(new_site, bridged):
    site = new_site(bridged=bridged)
    site.apply(*BASE, *WEB, service(type="LoadBalancer", externalIPs=["198.51.100.80"]))
    [balancer] = site.cluster.get(Service, "shop", "web").balancer_addresses
    tap = site.tap("node-a")
    for address, port in [
        (CLUSTER_IP, 80),
        (balancer, 80),
        ("198.51.100.80", 80),
        ("172.18.0.2", 30080),
        ("172.18.0.3", 30080),
    ]:
        assert spread(site, address=address, port=port).keys() == PORTS.keys()
    assert min(spread(site, 300).values()) > 55  # a fair third is 100, give or take 8
    assert readers_of(tap) == set()
    _, client, server = call(site)
    assert (client.getpeername(), server.getpeername()[0]) == ((CLUSTER_IP, 80), str(site.address(CLIENT)))

    for source, address in (("plain/client", CLUSTER_IP), ("203.0.113.9", balancer), ("node-a", CLUSTER_IP)):
        assert spread(site, source=source, address=address).keys() == PORTS.keys()
    assert 80 in readers_of(tap)


def test_policy_sees_the_endpoint_and_its_port(site):
    only_a = m.network_policy("shop/client", "client", egress=[{"ports": [{"port": 8080}]}])
    site.apply(
        *BASE, web("shop/web-a"), web("shop/web-b", ready=False), web("shop/web-c", ready=False), service(), only_a
    )
    assert spread(site, 3).keys() == {"shop/web-a"}
    site.apply(*BASE, web("shop/web-a", ready=False), *WEB[1:], service(), only_a)
    assert site.dial(CLIENT, CLUSTER_IP, 80, SILENCE) == "silent"
    site.apply(*BASE, *WEB, service(), m.identity_policy("shop/shut", isolate=["Ingress"]))
    assert site.dial(CLIENT, CLUSTER_IP, 80) == "refused"


def test_enrolled_and_unenrolled_endpoints_share_the_load(site):
    accounts = [m.service_account(name, "audit") for name in (CLIENT, "shop/web-b")]
    site.apply(*(each for each in BASE if each["kind"] != "Namespace"), *accounts, *WEB, service())
    tap = site.tap("node-a")
    assert spread(site).keys() == PORTS.keys()
    assert readers_of(tap) == {8080, 8082}

    plain = (ends for name, *ends in (call(site) for _ in range(100)) if name == "shop/web-c")
    client, server = next(plain)
    client.shutdown(socket.SHUT_WR)
    assert read_to_end(server) == b""
    server.sendall(b"late")
    server.close()
    assert read_to_end(client) == b"late"
    client, server = next(plain)
    server.sendall(b"half")
    abort(server)
    assert read(client, 4) == b"half"
    with pytest.raises(ConnectionResetError):
        client.recv(1)

    client, server = next(plain)
    site.apply(
        *(each for each in BASE if each["kind"] != "Namespace"),
        *accounts,
        *WEB,
        service(),
        m.network_policy("shop/deny"),
    )
    with pytest.raises(ConnectionResetError):
        client.recv(1)


@pytest.mark.parametrize(
    ("spec", "answering"),
    [
        ({"internalTrafficPolicy": "Local"}, {"shop/web-a"}),
        ({"trafficDistribution": "PreferClose"}, {"shop/web-a"}),
        ({"trafficDistribution": "PreferSameNode"}, {"shop/web-a"}),
    ],
)
def test_traffic_stays_close_when_asked(site, spec, answering):
    site.apply(*BASE, *WEB, service(**spec))
    assert spread(site, 20).keys() == spread(site, 20, source="plain/client").keys() == answering
    site.apply(*BASE, web("shop/web-a", ready=False), *WEB[1:], service(**spec))
    if "internalTrafficPolicy" in spec:
        assert site.dial(CLIENT, CLUSTER_IP, 80, SILENCE) == "silent"
    else:
        assert spread(site).keys() == {"shop/web-b", "shop/web-c"}


def test_a_local_external_policy_binds_outsiders_and_not_pods(site):
    site.apply(*BASE, *WEB, service(type="NodePort", externalTrafficPolicy="Local"))
    assert spread(site, address="172.18.0.2", port=30080).keys() == PORTS.keys()
    assert spread(site, 20, address="172.18.0.2", port=30080, source="203.0.113.9").keys() == {"shop/web-a"}
    assert call(site, "172.18.0.2", 30080, "203.0.113.9")[2].getpeername()[0] == "203.0.113.9"


def test_a_load_balancers_source_ranges_bind_pods_too(site):
    for ranges, outcome in ((["10.244.0.0/16"], "connected"), (["203.0.113.0/24"], "silent")):
        site.apply(*BASE, *WEB, service(type="LoadBalancer", loadBalancerSourceRanges=ranges))
        [balancer] = site.cluster.get(Service, "shop", "web").balancer_addresses
        for name, number in PORTS.items():
            site.listen(name, number)
        assert site.dial(CLIENT, str(balancer), 80, SILENCE) == outcome


def test_session_affinity_sticks_until_the_endpoint_goes(site):
    site.apply(*BASE, *WEB, service(sessionAffinity="ClientIP"))
    [first] = spread(site, 20)
    site.apply(*BASE, *(web(name, ready=name != first) for name in PORTS), service(sessionAffinity="ClientIP"))
    [second] = spread(site, 20)
    site.apply(*BASE, *WEB, service(sessionAffinity="ClientIP"))
    assert list(spread(site, 20)) == [second] != [first]


def test_terminating_endpoints_serve_only_when_no_other_can(site):
    leaving, unready = web("shop/web-a", terminating=True), web("shop/web-b", ready=False)
    site.apply(*BASE, leaving, unready, web("shop/web-c"), service())
    assert spread(site, 20).keys() == {"shop/web-c"}
    site.apply(*BASE, leaving, unready, web("shop/web-c", ready=False), service())
    assert spread(site, 20).keys() == {"shop/web-a"}
    site.apply(*BASE, *(web(name, ready=False) for name in PORTS), service())
    assert site.dial(CLIENT, CLUSTER_IP, 80) == "refused"


@pytest.mark.parametrize("mesh", [None, "enforce"])
@pytest.mark.parametrize("bridged", [False, True])
def test_a_pod_reaches_itself_through_its_service(new_site, mesh, bridged):
    site = new_site(bridged=bridged)
    others = [web(name, ready=False) for name in ("shop/web-b", "shop/web-c")]
    site.apply(*two_pods(mesh), WEB[0], *others, service(), m.network_policy("shop/deny"))
    assert spread(site, 3, source="shop/web-a").keys() == {"shop/web-a"}
    assert site.dial(CLIENT, CLUSTER_IP, 80, SILENCE) == "silent"


def test_a_neighbour_on_a_bridge_is_refused_from_the_address_that_it_dialled(new_site):
    site = new_site(bridged=True)
    one_node = [BASE[0], m.pod(CLIENT, "node-a"), WEB[0], service()]
    site.apply(*one_node)
    if namespace_of(site, "node-a").is_in_user_namespace():
        pytest.skip("in a user namespace the kernel forbids editing packets")
    site.listen("shop/web-a", 8080)
    assert site.dial(CLIENT, CLUSTER_IP, 80) == "connected"
    site.apply(*one_node, m.identity_policy("shop/shut", isolate=["Ingress"]))
    assert site.dial(CLIENT, CLUSTER_IP, 80) == "refused"


def test_a_host_port_and_a_headless_service(site):
    hosting = web("shop/web-b")
    hosting["spec"]["containers"][0]["ports"][0]["hostPort"] = 9000
    site.apply(*BASE, WEB[0], hosting, WEB[2], service(clusterIP="None"))
    tap = site.tap()
    assert spread(site, 3, address="172.18.0.3", port=9000).keys() == {"shop/web-b"}
    assert spread(site, 3, address=site.address("shop/web-c"), port=8082).keys() == {"shop/web-c"}
    assert readers_of(tap) == set()
    assert spread(site, 1, address="172.18.0.3", port=9000, source="203.0.113.9").keys() == {"shop/web-b"}
    assert 9000 in readers_of(tap)
    assert site.dial(CLIENT, "172.18.0.2", 9000) == "refused"


def test_a_service_cannot_claim_a_pods_address(site):
    site.apply(*BASE, *WEB, m.pod("shop/db", "node-b", "10.244.2.99"), service(externalIPs=["10.244.2.99"]))
    assert site.dial(CLIENT, "shop/db", 80, SILENCE) == "silent"  # the node translates it, and so it is dropped
    assert site.works(CLIENT, "shop/db", 81)


def test_an_ipv6_service(site):
    nodes = [m.node(name, networks=[f"fd00:{number}::/64"]) for number, name in enumerate(("node-a", "node-b"), 1)]
    site.apply(*nodes, *BASE[2:], *WEB, service(clusterIP=None))
    [address] = site.cluster.get(Service, "shop", "web").cluster_addresses
    tap = site.tap("node-a")
    assert spread(site, address=address).keys() == PORTS.keys()
    assert readers_of(tap) == set()
    assert spread(site, address=address, source="plain/client").keys() == PORTS.keys()


def test_a_host_port_or_a_headless_service_cannot_claim_an_outside_address(site):
    greedy = web("shop/web-b")
    greedy["spec"]["containers"][0]["ports"][0] |= {"hostPort": 80, "hostIP": "203.0.113.9"}
    site.apply(*BASE, greedy, service(clusterIP="None", externalIPs=["203.0.113.9"]))
    site.listen("shop/web-b", 8081)
    assert site.works(CLIENT, "203.0.113.9", 80)
