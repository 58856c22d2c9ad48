"""A new agent takes over from a running one."""

import os
import select
import signal
import socket
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from policy.objects import Service
from proxy.links.messages import FORMAT as LINK_FORMAT
from tests import manifests as m
from tests.lab.other_agents import start_patched_agent
from tests.lab.site import CLIENT, SERVER, abort, eventually, is_cut, leaked, read, read_to_end, talks, two_pods
from tests.lab.traffic import meanwhile
from tests.platforms import ALL_PLATFORMS
from watchword.agent.handover import messages
from watchword.agent.handover.channel import HandOverChannel, HandOverError
from watchword.errors import WatchwordError

NODES = ("node-a", "node-b")
NEAR = "shop/near"
MIXED_PODS = [*two_pods(), m.pod(NEAR, "node-b")]
NO_RELAY_PROCESS = "import proxy.relay.choice as choice; choice.choose_service = lambda *_: None"
ROUNDS = 10 if ALL_PLATFORMS else 3  # how often each end of a thousand connections is handed over


@pytest.fixture
def mesh(site):
    site.apply(*two_pods())
    return site


@pytest.fixture
def mixed(new_site):
    """The client's tunnels to the server are `watchword/1`, which node-b's agent carries. Its relay has `NEAR`'s."""
    site = new_site(relays=["python", "native"])
    site.apply(*MIXED_PODS)
    return site


def is_running(pid):
    with suppress(FileNotFoundError):
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    return False


def test_a_thousand_connections_survive_hand_overs_at_each_end_and_no_connect_fails(mesh):
    start_patched_agent(mesh, "node-b", NO_RELAY_PROCESS)
    connections = [mesh.connect() for _ in range(100)]  # each on a `watchword/1` tunnel of its own
    mesh.lab.restart_agent("node-b")
    connections += [mesh.connect() for _ in range(1000)]
    busy, bulk = connections[:500], connections[-1]
    spare = [mesh.socket(CLIENT) for _ in range(2000)]
    target = str(mesh.address(SERVER)), 8081
    listener = mesh.listen(SERVER, 8081)

    def chatter():
        messages = [os.urandom(100) for _ in busy]
        for (client, server), message in zip(busy, messages, strict=True):
            client.sendall(message)
            server.sendall(message[::-1])
        return all(
            (read(s, 100), read(c, 100)) == (sent, sent[::-1]) for (c, s), sent in zip(busy, messages, strict=True)
        )

    def stream():
        data = os.urandom(2 << 20)
        sending = threading.Thread(target=bulk[0].sendall, args=(data,))
        sending.start()
        arrived = read(bulk[1], len(data))
        sending.join()
        return arrived == data

    def connect():
        if not spare:
            return not threading.Event().wait(0.1)
        with spare.pop() as client:
            client.connect(target)
            with listener.accept()[0] as server:
                return talks(client, server) and not threading.Event().wait(0.02)

    agents = set()
    with meanwhile(chatter, stream, connect):
        for node in NODES * ROUNDS:
            agents.add(mesh.agent_pid(node))
            mesh.lab.restart_agent(node)
    assert len(agents) == 2 * ROUNDS
    waiting = select.poll()
    waiting.register(listener, select.POLLIN)
    assert not waiting.poll(0)  # the server has accepted no connection twice
    assert all(talks(*ends) for ends in connections)
    assert [line["tunnels"] for line in mesh.logs("handed over")] == [0, 100, *[100] * 2 * ROUNDS]
    assert [line["connections"] >= 1000 for line in mesh.logs("links adopted")] == [True] * 2 * ROUNDS
    assert len(mesh.logs("certificate issued")) == 2
    eventually(lambda: not any(map(is_running, agents)))


@pytest.mark.parametrize("protocol", ["watchword/2", "watchword/1"])
def test_adopted_connections_stay_encrypted_keep_their_manners_and_are_still_cut(mesh, protocol):
    if protocol == "watchword/1":
        start_patched_agent(mesh, "node-b", NO_RELAY_PROCESS)
    denied, spared, half_closed, aborted = (mesh.connect(port=port) for port in (8081, 8080, 8080, 8080))
    assert mesh.works(port=8082)  # which leaves an idle tunnel
    half_closed[0].shutdown(socket.SHUT_WR)
    tap = mesh.tap()
    for node in NODES:
        mesh.lab.restart_agent(node)
    assert talks(*denied, b"a secret")
    assert mesh.works(port=8082)
    packets = list(tap.packets())
    assert not any(b"a secret" in each.payload or each.payload.startswith(b"\x16\x03") for each in packets)
    assert any(each.port == 8082 and each.payload for each in packets)

    assert read_to_end(half_closed[1]) == b""
    half_closed[1].sendall(b"reply")
    half_closed[1].close()
    assert read_to_end(half_closed[0]) == b"reply"
    abort(aborted[1])
    assert is_cut(aborted[0])

    for direction, peers in (("ingress", "from"), ("egress", "to")):
        rule = {"action": "Deny", peers: [{"group": "Anyone"}], "ports": [{"port": 8081}]}
        mesh.apply(*two_pods(), m.identity_policy("shop/deny", **{direction: [rule]}))
        assert all(map(is_cut, denied))
        assert talks(*spared)
        if direction == "egress" or protocol == "watchword/1":  # the agents that run now would not dial another
            break
        mesh.apply(*two_pods())
        denied = mesh.connect(port=8081)
        for node in NODES:
            mesh.lab.restart_agent(node)


def test_a_draining_pod_and_a_connection_with_no_tunnel_are_handed_over_too(site):
    base = [
        *two_pods(),
        m.pod("plain/client", "node-a"),
        m.service("shop/self", {"app": "client"}, [{"port": 80, "targetPort": 8080}]),
    ]
    site.apply(*base)
    site.listen(CLIENT, 8080)
    hairpin = site.socket(CLIENT)
    hairpin.connect((str(site.cluster.every(Service)[0].addresses[0]), 80))
    ends, proxied = (hairpin, site.accept(CLIENT, 8080)), site.connect()
    hairpin.settimeout(0.3)
    stalled = 0
    with suppress(TimeoutError):
        while stalled < 256 << 20:
            stalled += hairpin.send(bytes(1 << 20))
    hairpin.settimeout(15)
    site.apply(m.namespace("shop"), *(each for each in base if each["kind"] != "Namespace"))
    tap = site.tap()
    for node in NODES:
        site.lab.restart_agent(node)
    assert read(ends[1], stalled) == bytes(stalled)
    assert talks(*ends)
    assert talks(*proxied, b"a secret")
    assert not leaked(tap)
    for end in (*ends, *proxied):
        end.close()
    eventually(lambda: not any(site.status(node).captured for node in NODES), 75)


@pytest.mark.parametrize(("old", "new"), [("python", "native"), ("native", "python")])
def test_tunnels_that_cannot_move_drain_under_policy(new_site, old, new):
    site = new_site(relays=[old, old])
    site.apply(*two_pods())
    kept, denied = site.connect(), site.connect(port=8081)
    assert site.works()
    agents = [site.agent_pid(node) for node in NODES]
    for node in NODES:
        site.lab.restart_agent(node, relay=new)
    assert site.status("node-b").relay == new
    assert talks(*kept)
    assert talks(*denied)
    assert site.works()

    rule = {"action": "Deny", "from": [{"group": "Anyone"}], "ports": [{"port": 8081}]}
    site.apply(*two_pods(), m.identity_policy("shop/deny", ingress=[rule]))
    os.kill(agents[1], signal.SIGHUP)  # the lab tells only the current agent of new files
    assert all(map(is_cut, denied))
    assert talks(*kept)
    assert all(map(is_running, agents))
    for end in kept:
        end.close()
    eventually(lambda: not any(map(is_running, agents)))


@contextmanager
def successor(site, node, formats=(messages.FORMAT,), born=float("inf")):
    """A new agent played by hand. It yields a function that receives, and one that sends."""
    with socket.socket(socket.AF_UNIX) as sock, ExitStack() as resources:
        sock.connect(str(site.agent_directory(node) / messages.SOCKET_NAME))
        link = HandOverChannel(sock)
        link.send(messages.Hello(formats, (1,), born, link_formats=(LINK_FORMAT,)), 15)
        yield lambda kind: link.receive(kind, 15, resources)[0], lambda message: link.send(message, 15)


def is_in_charge_again(site, node, failures=1):
    """The agent logs a failed hand-over a moment before its socket listens again."""
    with suppress(WatchwordError):
        return len(site.logs("hand-over failed")) >= failures and site.status(node)


def test_the_old_agent_goes_on_if_the_new_one_fails_before_the_commit(mixed):
    connections, old = [mixed.connect(), mixed.connect(NEAR)], mixed.agent_pid("node-b")
    for failures, last_step in enumerate(["hello", "offer", "ready", "estate", "hang", "nonsense"], 1):
        with successor(mixed, "node-b") as (receive, send):
            if last_step != "hello":
                receive(messages.Offer)
            if last_step not in ("hello", "offer"):
                send(messages.Ready())
            if last_step in ("estate", "hang", "nonsense"):
                pods = receive(messages.Transfer).pods
                assert sum(len(pod.tunnels) for pod in pods) == len(connections) / 2  # the relay keeps its links
                for client, _ in connections:
                    client.sendall(b"during the pause")
            if last_step == "nonsense":
                send(messages.Ready())
            if last_step in ("hang", "nonsense"):
                with pytest.raises(HandOverError, match="has gone"):
                    receive(messages.Commit)
        eventually(lambda failures=failures: is_in_charge_again(mixed, "node-b", failures))
        if last_step in ("estate", "hang", "nonsense"):
            assert [read(server, 16) for _, server in connections] == [b"during the pause"] * len(connections)
        connections += [mixed.connect(), mixed.connect(NEAR)]
        assert all(talks(*ends) for ends in connections), last_step
    mixed.apply(*MIXED_PODS, m.identity_policy("shop/closed", isolate=["Ingress"]))
    assert all(is_cut(end) for ends in connections for end in ends)
    assert mixed.agent_pid("node-b") == old


def test_a_successor_that_hangs_with_the_sockets_delays_no_cut(mixed):
    connections = [mixed.connect(), mixed.connect(NEAR)]
    with successor(mixed, "node-b") as (receive, send):
        receive(messages.Offer)
        send(messages.Ready())
        receive(messages.Transfer)
        eventually(lambda: is_in_charge_again(mixed, "node-b"))
        assert all(talks(*ends) for ends in connections)
        mixed.apply(*MIXED_PODS, m.identity_policy("shop/closed", isolate=["Ingress"]))
        assert all(is_cut(end) for ends in connections for end in ends)


def test_an_unready_agent_that_is_told_to_stop_waits_for_its_successor(new_site):
    site = new_site(bridged=True, arguments=["--take-over"])
    site.expect_error("not ready", reason="would bypass the node table")
    site.unready_agents.add("node-b")
    site.apply(*two_pods())
    ends = site.connect()
    site.sysctl("node-b", "bridge/bridge-nf-call-iptables", 0)
    site.run("node-b", "ip", "link", "set", "bridge0", "type", "bridge", "nf_call_iptables", "0")
    with pytest.raises(WatchwordError, match="would bypass"):
        site.apply(*two_pods())
    os.kill(site.agent_pid("node-b"), signal.SIGTERM)
    site.lab.restart_agent("node-b")
    assert talks(*ends)


def test_after_the_commit_the_old_agent_never_writes_again(mixed):
    ends, old = mixed.connect(), mixed.agent_pid("node-b")
    with successor(mixed, "node-b") as (receive, send):
        receive(messages.Offer)
        send(messages.Ready())
        receive(messages.Transfer)
        ends[1].sendall(b"never sealed")
        send(messages.Received())
        receive(messages.Commit)
    with pytest.raises(ConnectionResetError):
        ends[0].recv(100)
    eventually(lambda: not is_running(old))  # its successor has gone, so it makes way for a fresh start
    mixed.lab.restart_agent("node-b")
    assert mixed.works()


def test_a_successor_that_dies_after_the_commit_costs_no_connection_of_the_relay(mesh):
    ends, old = mesh.connect(), mesh.agent_pid("node-b")
    with successor(mesh, "node-b") as (receive, send):
        receive(messages.Offer)
        send(messages.Ready())
        receive(messages.Transfer)
        send(messages.Received())
        receive(messages.Commit)
    assert talks(*ends)
    mesh.lab.restart_agent("node-b")
    eventually(lambda: not is_running(old))
    assert talks(*ends)
    assert mesh.works()


def test_a_successor_that_is_older_or_reads_another_format_gets_nothing(mesh):
    ends = mesh.connect()
    for hello, reason in (({"formats": (2,)}, "in format 1"), ({"born": 0.0}, "the newer")):
        with successor(mesh, "node-b", **hello) as (receive, _), pytest.raises(HandOverError, match=reason):
            receive(messages.Offer)
        assert talks(*ends)
    assert (mesh.agent_directory("node-b") / messages.SOCKET_NAME).stat().st_mode & 0o077 == 0


def test_the_restart_command_hands_over_or_kills_the_agent_and_not_its_relay(mesh):
    ends = mesh.connect()
    for flags in ((), ("--kill",)):
        old = mesh.agent_pid("node-b")
        mesh.watchword("restart", "node-b", *flags)
        assert mesh.agent_pid("node-b") != old
        assert talks(*ends)
        assert len(mesh.logs("handed over")) == 1
    assert mesh.works()
