"""One pod's appetite, and a peer's silence, cost the others nothing."""

import itertools
import json
import resource
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests import manifests as m
from tests.lab.overload import drop_at, is_connected, pending_dials, start_connecting, stop_dropping
from tests.lab.site import CLIENT, SERVER, SILENCE, eventually, resident_bytes, talks, two_pods
from tests.platforms import every_platform

NEIGHBOUR, OTHER = "shop/neighbour", "shop/other"
PODS = [*two_pods(), m.pod(NEIGHBOUR, "node-a"), m.pod(OTHER, "node-b")]


def descriptors(pid):
    return len(list(Path(f"/proc/{pid}/fd").iterdir()))


def limit_descriptors(site, node, limit):
    """As in a cluster, the agent and its relay have the same limit."""
    for pid in (site.agent_pid(node), *site.relay_pids(node)):
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit, limit))


def cpu_seconds(pid):
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15])) / 100


def test_a_pod_at_its_limit_of_connections_is_refused_in_both_directions_until_it_closes_some(new_site):
    site = new_site(arguments=["--max-connections=8"])
    site.apply(*PODS, m.pod("shop/third", "node-a"))
    connections = [site.connect() for _ in range(6)]
    assert site.is_refused()
    assert "this client has 6" in site.logs("tunnel failed", direction="ingress")[0]["reason"]
    connections += [
        site.connect(NEIGHBOUR),
        site.connect("shop/third"),
        *(site.connect(CLIENT, OTHER) for _ in range(2)),
    ]
    assert site.is_refused(CLIENT, OTHER)
    assert "its limit of 8" in site.logs("connection", outcome="refused")[-1]["limit"]
    assert site.is_refused(OTHER, SERVER)
    assert "reached its limit of 8" in site.logs("tunnel failed", direction="ingress")[-1]["reason"]
    assert site.works(NEIGHBOUR, OTHER)
    assert site.works(SERVER, CLIENT)
    assert all(talks(*ends) for ends in connections)
    for end in (*connections[0], *connections[1]):
        end.close()
    eventually(lambda: not site.is_refused(CLIENT, OTHER, 8081))
    assert site.works(OTHER, SERVER)


def test_a_pod_that_wants_more_than_the_agent_has_descriptors_harms_no_other(new_site):
    site = new_site(arguments=["--log-rate=20"])
    site.apply(*PODS)
    site.listen(SERVER, 8080)
    agent = site.agent_pid("node-a")
    limit_descriptors(site, "node-a", 400)
    greedy = [start_connecting(site, CLIENT, SERVER, 8080) for _ in range(600)]
    eventually(lambda: site.logs("lines left out"))
    eventually(lambda: sum(map(is_connected, greedy)) > 50)
    assert all(site.works(NEIGHBOUR, OTHER) for _ in range(5))
    site.apply(*PODS, m.pod("shop/late", "node-a"))
    assert site.works("shop/late", OTHER)

    def is_at_rest():
        before = cpu_seconds(agent)
        time.sleep(0.5)  # what it does over time is what is tested
        return cpu_seconds(agent) - before < 0.1

    eventually(is_at_rest)
    assert 50 < sum(map(is_connected, greedy)) < 200
    assert site.works(CLIENT, OTHER, 8082)  # its other destinations are not shut out either
    lines = [each for each in site.logs("connection", direction="egress") if each["source"]["pod"] == CLIENT]
    like = {"event": "connection", "source": str(site.address(CLIENT)), "verdict": "allow"}
    assert len(lines) < 300
    eventually(
        lambda: sum(each["count"] for each in site.logs("lines left out", node="node-a", like=like)) == 601 - len(lines)
    )
    for client in greedy:
        client.close()
    site.listen(SERVER, 8080).close()
    eventually(lambda: not site.is_refused(CLIENT, OTHER, 8081))


def test_syns_beyond_the_limit_wait_for_their_retransmission(new_site):
    site = new_site(arguments=["--max-held-syns=3"])
    site.apply(*PODS)
    site.listen(SERVER, 8080)
    drop_at(site, "node-b", "tcp dport 8080")
    clients = [start_connecting(site, CLIENT, SERVER, 8080) for _ in range(5)]
    assert site.works(CLIENT, OTHER, 8081)
    assert site.works(NEIGHBOUR, OTHER, 8081)
    eventually(lambda: pending_dials(site, CLIENT, 8080) == len(clients) + 1)  # those that it holds share one dial
    stop_dropping(site, "node-b")
    eventually(lambda: all(map(is_connected, clients)))

    ports = range(9000, 9005)  # with a dial for each, the dials show how many are held
    drop_at(site, "node-b", "tcp dport 9000-9004")
    for port in ports:
        site.listen(SERVER, port)
    clients = [start_connecting(site, CLIENT, SERVER, port) for port in ports]
    eventually(lambda: pending_dials(site, CLIENT, *ports) == len(clients) + 3)
    stop_dropping(site, "node-b")
    eventually(lambda: all(map(is_connected, clients)))


@pytest.mark.parametrize("dead_ports", [[8080] * 60, range(9000, 9060)], ids=["one backend", "a scan"])
def test_connects_that_wait_for_dead_backends_leave_room_for_a_healthy_one(new_site, dead_ports):
    site = new_site(arguments=["--max-held-syns=40"])
    site.apply(*PODS)
    drop_at(site, "node-b", "tcp dport { 8080, 9000-9059 }")
    for port in dead_ports:
        start_connecting(site, CLIENT, SERVER, port)
    site.listen(SERVER, 8081)
    healthy = [start_connecting(site, CLIENT, SERVER, 8081) for _ in range(5)]
    eventually(lambda: all(map(is_connected, healthy)), patience=5)


def test_a_client_that_has_bound_every_odd_ephemeral_port_still_gets_tunnels(site):
    site.apply(*two_pods(None))
    site.sysctl(CLIENT, "ipv4/ip_local_port_range", "40000 40199")
    site.apply(*two_pods())
    bound = [site.socket(CLIENT) for _ in range(150)]
    for client in bound:
        client.bind(("", 0))
    free = set(range(40001, 40200, 2)) - {client.getsockname()[1] for client in bound}
    assert len(free) <= 1  # the proxy's listener has one
    site.listen(SERVER, 8080)
    for client in bound[:20]:
        client.connect((str(site.address(SERVER)), 8080))
        assert talks(client, site.accept(SERVER, 8080))
    assert site.logs("tunnel failed") == []


def test_a_pod_that_has_bound_every_odd_port_of_all_still_gets_tunnels(site):
    site.apply(*two_pods())
    hoarder = """if True:
        import contextlib, socket, sys
        sockets = [socket.socket() for _ in range(8192)]
        for sock, port in zip(sockets, range(int(sys.argv[1]), 65536, 2)):
            with contextlib.suppress(OSError):  # the proxy's listener has it
                sock.bind(("", port))
        print(flush=True)
        sys.stdin.read()"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with ExitStack() as stack:
        commands = [site.command(CLIENT, sys.executable, "-c", hoarder, str(low)) for low in range(1025, 65536, 16384)]
        hoarders = [stack.enter_context(subprocess.Popen(command, **pipes)) for command in commands]
        assert all(each.stdout.readline() for each in hoarders)
        assert all(talks(*site.connect()) for _ in range(3))
    assert site.logs("tunnel failed") == []


@pytest.mark.parametrize("servers_relay", ["native", pytest.param("python", marks=every_platform)])
def test_connections_leave_the_agent_its_reserve_whatever_else_it_has_open(new_site, servers_relay):
    """The relay's connections count as the agent's own, as those of `watchword/1` tunnels are."""
    site = new_site(relays=["native", servers_relay])
    pods = [f"shop/pod-{number}" for number in range(20)]
    site.apply(*two_pods(), *(m.pod(name, "node-a") for name in pods))
    agent, [relay] = site.agent_pid("node-a"), site.relay_pids("node-a")
    site.status("node-a")  # by its answer, the relay has every pod's sockets
    limit, relays_own = descriptors(agent) + 200, descriptors(relay)
    limit_descriptors(site, "node-a", limit)

    def left():
        return limit - descriptors(agent) - (descriptors(relay) - relays_own)

    site.listen(SERVER, 8080)

    def fill():
        opened = []
        with suppress(ConnectionRefusedError):
            for name in pods * 15:
                opened.append(site.connect(name))
        return opened

    connections = fill()
    eventually(lambda: 96 <= left() < 110)  # the agent's own work uses the reserve for moments
    # An idle tunnel has only one descriptor, and takes a second without asking when it is used again.
    for end in itertools.chain(*connections):
        end.close()
    eventually(lambda: len(site.logs("connection ended", direction="egress")) == len(connections))
    eventually(lambda: left() > 130)
    with suppress(ConnectionRefusedError):
        for name in pods:
            site.connect(name, port=8081)
    assert fill()
    eventually(lambda: left() >= 96)

    site.run("node-a", "nft", "flush", "ruleset")
    eventually(lambda: "watchword" in site.run("node-a", "nft", "list", "tables"))


def test_a_peer_that_stalls_its_handshakes_gets_a_part_of_them_and_only_for_a_while(new_site):
    site = new_site(arguments=["--max-handshakes=8"])
    site.apply(*PODS, m.pod("shop/honest", "node-b"))
    site.listen(SERVER, 8080)
    site.lab.stop_agent("node-a")  # or it would put the rules back
    site.run(CLIENT, "nft", "flush", "ruleset")
    stallers = [start_connecting(site, CLIENT, SERVER, 8080, 21001 + 2 * number) for number in range(20)]
    eventually(lambda: sum(map(is_connected, stallers)) >= 2)
    assert site.works("shop/honest")
    assert sum(map(is_connected, stallers)) == 2
    assert "took more than 5 s" in eventually(lambda: site.logs("tunnel failed"))[0]["reason"]
    site.lab.start_agent("node-a")


def test_descriptors_and_memory_come_back_after_idle_connections_that_closed_one_side_first(site):
    site.apply(*two_pods())
    agents = site.proxy_pids()
    baseline, memory = sum(map(descriptors, agents)), []
    for _ in range(4):
        connections = [site.connect() for _ in range(1000)]
        for _, server in connections:
            server.close()
        assert all(client.recv(1) == b"" for client, _ in connections)
        assert sum(map(descriptors, agents)) > baseline + 2000
        for client, _ in connections:
            client.close()
        eventually(lambda: sum(map(descriptors, agents)) <= baseline + 2 * 2)  # both ends of two idle tunnels
        memory.append(sum(map(resident_bytes, agents)))
        if memory[1:] and memory[-1] - memory[-2] < 1 << 20:
            break
    # A leak grows in every round. The allocators also take a step of a few MiB once, at a moment that varies.
    assert memory[-1] - memory[-2] < 1 << 20, memory


@pytest.mark.parametrize(("keepalive", "survives"), [(1, True), (60, False)])
def test_keepalives_hold_an_idle_flow_in_a_middlebox_past_its_certificates(new_site, keepalive, survives):
    site = new_site(arguments=[f"--keepalive-seconds={keepalive}"], certificate_seconds=4)
    site.apply(*two_pods())
    middlebox = """
        table ip middlebox {
            set flows { type inet_service; flags dynamic, timeout; timeout 2500ms; }
            chain forward {
                type filter hook forward priority -10;
                tcp dport 8080 tcp flags syn update @flows { tcp sport } accept
                tcp dport 8080 tcp sport @flows update @flows { tcp sport } accept
                tcp dport 8080 drop
            }
        }"""
    site.run("node-b", "nft", "-f", "-", stdin=middlebox)
    client, server = site.connect()
    assert talks(client, server)
    time.sleep(4.5)  # the passing of time is what is tested
    flows = json.loads(site.run("node-b", "nft", "-j", "list", "set", "ip", "middlebox", "flows"))["nftables"][1]["set"]
    assert ("elem" in flows) == survives
    assert len(site.logs("certificate issued")) > 2
    server.settimeout(SILENCE)
    if survives:
        assert talks(client, server)
    else:
        with pytest.raises(TimeoutError):
            talks(client, server)
