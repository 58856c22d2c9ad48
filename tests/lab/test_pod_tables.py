"""Policy inside the pods, on nodes whose CNI takes packets past the node table."""

import json
import os
import select
import signal
import socket
import sys
from ipaddress import ip_address

import pytest

from policy.nftables.pod_layout import POD_TABLE
from tests import manifests as m
from tests.lab.other_agents import agents_arguments, start_agent, start_patched_agent
from tests.lab.pod_tables import NEIGHBOUR, ONLY_CLIENT, ONLY_SERVER, PODS, STRANGER, datagram_arrives, shop
from tests.lab.site import (
    CLIENT,
    PATIENCE,
    SERVER,
    SILENCE,
    eventually,
    is_cut,
    leaked,
    talks,
    two_pods,
    udp,
)
from tests.lab.test_datapaths import NODES, OUTSIDE
from tests.lab.wiring import condition, namespace_of, new_namespace, nft, redirected, socket_in
from tests.release import checkout
from watchword.agent.protocol import Call, Leave
from watchword.lab.network import run_ip

BOTH_PROTOCOLS = [{"name": name.lower(), "protocol": name, "port": 80, "targetPort": 8080} for name in ("TCP", "UDP")]


@pytest.fixture
def site(new_site):
    return new_site(datapath="redirect")


def has_table(site, pod):
    return POD_TABLE in site.run(pod, "nft", "list", "tables")


def connects_at_once(site, source, destination, version=4):
    """Sooner than a lost SYN would be sent again."""
    site.listen(destination, 8080, version)
    if site.dial(source, destination, 8080, 0.9, version) != "connected":
        return False
    site.accept(destination, 8080, version).close()
    return True


@pytest.mark.parametrize("mesh", [None, "audit"])
def test_both_directions_are_enforced_and_a_first_contact_loses_nothing(site, mesh):
    site.apply(*shop(mesh), ONLY_CLIENT, ONLY_SERVER)
    tap = site.tap()
    assert connects_at_once(site, CLIENT, SERVER, 4)
    assert datagram_arrives(site, CLIENT, SERVER, 6)
    assert talks(*site.connect(version=6), b"a secret")
    assert leaked(tap) == (mesh is None)
    for version in (4, 6):
        assert site.works(STRANGER, NEIGHBOUR, version=version)
        for source, destination in (
            (STRANGER, SERVER),
            (NEIGHBOUR, SERVER),
            (OUTSIDE[version], SERVER),
            (CLIENT, STRANGER),
        ):
            site.listen(destination, 8080, version)
            assert site.dial(source, destination, 8080, 0.3, version) == "silent"
        assert not datagram_arrives(site, STRANGER, SERVER, version)
        assert not datagram_arrives(site, CLIENT, NEIGHBOUR, version)  # and `sendto` reports no error
    assert site.works("node-b", SERVER)
    assert {line["policy"] for line in site.logs("connection", verdict="deny")} == {"shop/in", "shop/out"}
    assert set(condition(site, "node-b").pod_tables.entries) == {SERVER, NEIGHBOUR}


@pytest.mark.parametrize("mesh", [None, "audit"])
def test_a_service_is_allowed_if_all_its_endpoints_are(site, mesh):
    def reaches(address):
        with site.socket(CLIENT, 4) as client:
            client.settimeout(0.9)
            return client.connect_ex((address, 80)) == 0

    services = [
        m.service("shop/server", {"app": "server"}, BOTH_PROTOCOLS, clusterIP="10.96.0.50"),
        m.service("shop/neighbour", {"app": "neighbour"}, BOTH_PROTOCOLS, clusterIP="10.96.0.51"),
    ]
    site.apply(*shop(mesh), *services, ONLY_SERVER)
    site.listen(SERVER, 8080, 4), site.listen(NEIGHBOUR, 8080, 4)
    assert (reaches("10.96.0.50"), reaches("10.96.0.51")) == (True, False)
    assert datagram_arrives(site, CLIENT, SERVER, address="10.96.0.50", port=80)
    assert not datagram_arrives(site, CLIENT, NEIGHBOUR, address="10.96.0.51", port=80)
    assert {line["destination"]["pod"] for line in site.logs("connection", verdict="deny")} == {NEIGHBOUR}

    # The Services change places, and the verdicts follow.
    services[0]["spec"]["selector"], services[1]["spec"]["selector"] = {"app": "neighbour"}, {"app": "server"}
    site.apply(*shop(mesh), *services, ONLY_SERVER)
    assert (reaches("10.96.0.50"), reaches("10.96.0.51")) == (False, True)


def test_a_service_with_allowed_and_denied_endpoints_is_denied_and_reported_unless_the_proxy_can_pick(site):
    both = [m.pod(SERVER, "node-b", tier="back"), m.pod(NEIGHBOUR, "node-b", tier="back")]
    service = m.service("shop/back", {"tier": "back"}, BOTH_PROTOCOLS, clusterIP="10.96.0.50")
    accounts = [m.service_account(CLIENT, "audit")]
    site.apply(*NODES, m.namespace("shop"), *accounts, m.pod(CLIENT, "node-a"), *both, service, ONLY_SERVER)
    site.listen(SERVER, 8080, 4)
    denied = site.listen(NEIGHBOUR, 8080, 4)

    def connects():
        with site.socket(CLIENT, 4) as client:
            client.settimeout(0.2)
            return client.connect_ex(("10.96.0.50", 80)) == 0

    eventually(connects)
    denied.setblocking(False)
    with pytest.raises(BlockingIOError):
        denied.accept()
    assert not datagram_arrives(site, CLIENT, SERVER, address="10.96.0.50", port=80)
    assert condition(site, "node-a").mixed_frontends.entries == {CLIENT: "10.96.0.50 80/UDP"}


def test_an_audit_reports_new_and_open_flows_once_and_denies_none(new_site):
    site = new_site(arguments=["--pod-tables=on"])  # so the node table sees the flows too
    site.apply(*two_pods(None))
    ends = site.connect()
    site.apply(*two_pods(None), m.identity_policy("shop/p", mode="Audit", ingress=[m.ingress("Deny", m.ANYONE)]))
    assert site.works(port=8081)
    assert talks(*ends)
    eventually(lambda: site.logs("connection", outcome="direct"))
    assert [(line["outcome"], line["audit"]["finding"]) for line in site.logs("connection")] == [
        ("open", "would be denied"),
        ("direct", "would be denied"),
    ]


def test_with_no_agent_known_peers_and_the_outside_go_on_and_strangers_wait(site):
    allowed = [{"from": [{"podSelector": {}}, {"ipBlock": {"cidr": "203.0.113.0/24"}}]}]
    site.apply(*shop(), m.network_policy("shop/in", "server", ingress=allowed))
    assert site.works(version=4)
    site.socket(OUTSIDE[4])
    site.lab.stop_agent("node-b")
    assert site.works(version=4)
    assert site.works(OUTSIDE[4], version=4)
    assert site.dial(STRANGER, SERVER, 8080, 0.3, 4) == "silent"
    site.lab.start_agent("node-b")
    assert site.works(STRANGER, version=4)


def test_a_hand_over_keeps_connections_and_verdicts_and_a_rollback_or_an_uninstall_removes_the_tables(site):
    site.apply(*shop(), ONLY_CLIENT)
    ends = site.connect(version=4)
    site.lab.restart_agent("node-b")
    assert talks(*ends)
    assert site.dial(STRANGER, SERVER, 8080, 0.3, 4) == "silent"
    assert connects_at_once(site, CLIENT, SERVER)
    # The new agent must find the flow, though it has never met its peer.
    site.apply(*NODES, m.namespace("shop"), m.pod(CLIENT, "node-a", app="other"), *PODS[1:], ONLY_CLIENT)
    assert all(map(is_cut, ends))

    Call(site.agent_directory("node-a"), Leave()).wait()
    site.unready_agents.add("node-a")
    assert not has_table(site, CLIENT)
    assert "5758" not in site.run(CLIENT, "ip", "rule")
    arguments = [word for word in agents_arguments(site, "node-b") if not word.startswith("--pod-tables")]
    start_agent(site, "node-b", checkout.python(), arguments)
    eventually(lambda: not has_table(site, SERVER))
    assert site.works(STRANGER, version=4)


def test_a_table_that_its_pod_deletes_is_put_back_and_what_got_in_meanwhile_is_cut(site):
    site.apply(*shop(), ONLY_CLIENT)
    agent = site.agent_pid("node-b")
    os.kill(agent, signal.SIGSTOP)
    try:
        nft(namespace_of(site, SERVER), f"delete table {POD_TABLE}")
        intruder = site.connect(STRANGER, version=4)
    finally:
        os.kill(agent, signal.SIGCONT)
    eventually(lambda: site.logs("connection", outcome="cut"))
    assert all(map(is_cut, intruder))
    assert site.dial(STRANGER, SERVER, 8080, 0.3, 4) == "silent"
    assert site.works(version=4)


def test_running_pods_get_a_table_once_a_bypass_begins_which_breaks_nothing_and_stays(new_site):
    site = new_site(datapath="routed")
    site.apply(*shop(), ONLY_SERVER, m.network_policy("shop/in", "client", policyTypes=["Ingress"]))
    assert not has_table(site, CLIENT)
    client, server = site.connect(version=4)
    with redirected(site, "node-a", (CLIENT, SERVER), (SERVER, CLIENT), (CLIENT, NEIGHBOUR), (NEIGHBOUR, CLIENT)):
        eventually(lambda: condition(site, "node-a").pod_tables.total == 2)
        eventually(lambda: has_table(site, CLIENT))
        server.sendall(b"the server speaks first")  # as a new flow, the client's table would deny this
        assert client.recv(100) == b"the server speaks first"
        site.listen(NEIGHBOUR, 8080, 4)
        assert site.dial(CLIENT, NEIGHBOUR, 8080, 0.3, 4) == "silent"
    site.lab.restart_agent("node-a", kill=True)
    assert condition(site, "node-a").pod_tables.total == 2
    site.apply(*shop(), m.network_policy("shop/out", "client", policyTypes=["Egress"]))
    assert is_cut(client)


def test_a_pod_gets_a_table_if_no_other_agent_answers_for_long(new_site):
    site = new_site(datapath="routed")
    site.unready_agents.add("node-b")
    site.apply(*two_pods(None))
    patch = (
        "from watchword.agent.selftest import runner\n"
        "runner._MAX_UNANSWERED, runner._MIN_INTERVAL, runner._TICK = 0.5, 0.1, 0.1"
    )
    start_patched_agent(site, "node-a", patch)
    assert not condition(site, "node-a").pod_tables.total
    site.lab.stop_agent("node-b")
    eventually(lambda: "no other node's agent answers" in condition(site, "node-a").pod_tables.entries.get(CLIENT, ""))


def test_a_second_interface_is_policed_and_a_nested_containers_bridge_is_not(new_site):
    def reaches(source, namespace, address):
        with socket_in(site, namespace) as listener, socket_in(site, source) as client:
            listener.bind((address, 0))
            listener.listen()
            client.settimeout(0.3)
            return client.connect_ex(listener.getsockname()) == 0

    site = new_site(datapath="routed")
    isolated = m.network_policy("shop/all", "client", policyTypes=["Ingress", "Egress"])
    site.apply(*two_pods(None), isolated)
    node, pod, container = namespace_of(site, "node-a"), namespace_of(site, CLIENT), new_namespace(site)
    far = new_namespace(site)
    run_ip(
        node,
        [
            f"link add side up type veth peer name uplink netns {far.path}",
            f"link add net1 link side netns {pod.path} type macvlan",
        ],
    )
    run_ip(far, ["link set uplink up", "address add 192.168.7.2/24 dev uplink"])
    run_ip(pod, ["link set net1 up", "address add 192.168.7.1/24 dev net1", "link add docker0 up type bridge"])
    run_ip(
        pod,
        [
            "address add 172.17.0.1/16 dev docker0",
            f"link add inner up master docker0 type veth peer name eth0 netns {container.path}",
        ],
    )
    run_ip(container, ["link set eth0 up", "address add 172.17.0.2/16 dev eth0"])
    eventually(lambda: "net1" in condition(site, "node-a").pod_tables.entries.get(CLIENT, ""))
    eventually(lambda: has_table(site, CLIENT))
    assert not has_table(site, SERVER)
    assert (reaches(far, pod, "192.168.7.1"), reaches(pod, far, "192.168.7.2")) == (False, False)
    eventually(lambda: reaches(container, pod, "172.17.0.1") and reaches(pod, container, "172.17.0.2"))
    site.apply(*two_pods(None))
    assert (reaches(far, pod, "192.168.7.1"), reaches(pod, far, "192.168.7.2")) == (True, True)


def test_a_scan_fills_the_table_only_up_to_its_limit_and_evicts_no_open_flow(site):
    site.apply(*shop(), ONLY_SERVER)
    patch = "from proxy.pod_tables import peer_limit; peer_limit.MAX_PEERS = 100"
    start_patched_agent(site, "node-a", patch)
    ends, scanner = site.connect(version=4), udp(site, CLIENT)
    first, *_, last = scanned = [str(ip_address("10.244.2.50") + number) for number in range(200)]

    def trimmed():
        # At twice its limit a table refuses new peers until it is trimmed, so the last address may need another try.
        scanner.sendto(b"scan", (last, 9))
        known = site.run(CLIENT, "nft", "list", "set", *POD_TABLE.split(), "known4").replace(",", " ").split()
        return last in known and sum(word.startswith("10.244.") for word in known) <= 100 and known

    for address in scanned:
        scanner.sendto(b"scan", (address, 9))
    known = eventually(trimmed)
    assert first not in known
    assert str(site.address(SERVER, 4)) in known
    assert talks(*ends)


def test_an_observing_agent_logs_a_first_contact_and_drops_nothing(new_site):
    site = new_site(datapath="redirect", observing=True)
    site.apply(*shop(), ONLY_CLIENT)
    for _ in range(2):
        assert connects_at_once(site, STRANGER, SERVER)
    assert site.works(version=4)
    eventually(lambda: len(site.logs("would be denied", policy="shop/in")) == 2)


def test_turning_pod_tables_off_removes_them(site):
    site.apply(*two_pods(None), ONLY_CLIENT)
    assert has_table(site, SERVER)
    start_agent(site, "node-b", [sys.executable], [*agents_arguments(site, "node-b"), "--pod-tables=off"])
    assert not has_table(site, SERVER)
    site.expect_error("node table bypassed", pod=SERVER)
    eventually(lambda: condition(site, "node-b").bypassed_pods.total)


def test_a_change_to_a_peer_of_many_pods_reaches_every_table(site):
    def apply(app):
        site.apply(*NODES, m.namespace("shop"), *pods, m.pod(SERVER, "node-b", app=app), ONLY_SERVER)

    def arriving(patience):
        with site.socket(SERVER, 4, socket.SOCK_DGRAM) as receiver:
            receiver.bind(("", 8080))
            for client in clients:
                site.socket(client, 4, socket.SOCK_DGRAM).sendto(client.encode(), (str(site.address(SERVER, 4)), 8080))
            found = set()
            while len(found) < len(clients) and select.select([receiver], [], [], patience)[0]:
                found.add(receiver.recv(100).decode())
            return found

    clients = {f"shop/client-{number}" for number in range(32)}  # enough for two threads to write their tables
    pods = [m.pod(client, "node-a", app="client") for client in clients]
    apply("server")
    assert arriving(PATIENCE) == clients
    apply("other")
    assert arriving(SILENCE) == set()
    apply("server")
    assert arriving(PATIENCE) == clients


def test_a_name_that_a_pod_has_chosen_does_not_keep_its_table_from_being_repaired(site):
    site.apply(*two_pods(None), ONLY_CLIENT)
    family, name = POD_TABLE.split()
    chain = {"family": family, "table": name, "name": 'a b\ninclude "/etc/hostname"'}
    commands = [{"flush": {"table": {"family": family, "name": name}}}, {"add": {"chain": chain}}]
    site.run(SERVER, "nft", "-j", "-f", "-", stdin=json.dumps({"nftables": commands}))
    eventually(lambda: "@known4" in (listed := site.run(SERVER, "nft", "list", "ruleset")) and "include" not in listed)
    assert site.is_silent(OUTSIDE[4])
    assert site.works()
