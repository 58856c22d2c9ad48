"""What an application sees of a proxied connection: nothing."""

import os
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from tests import manifests as m
from tests.lab.site import (
    CLIENT,
    SERVER,
    SILENCE,
    abort,
    eventually,
    is_cut,
    read,
    read_to_end,
    resident_bytes,
    talks,
    two_pods,
)
from tests.lab.traffic import fill, meanwhile
from tests.platforms import every_platform


@pytest.fixture(params=["native", pytest.param("python", marks=every_platform)])
def mesh(new_site, request):
    site = new_site(relays=[request.param] * 2)
    site.apply(*two_pods(), m.pod("plain/client", "node-a"))
    return site


@pytest.mark.parametrize(
    ("client_node", "relays"),
    [("node-b", ["auto", "auto"]), ("node-a", ["native", "python"]), ("node-a", ["python", "native"])],
)
def test_bytes_arrive_whole_and_encrypted_from_the_real_address(new_site, client_node, relays):
    site = new_site(relays=relays)
    site.apply(*two_pods(client_node=client_node))
    assert [site.status(node).relay for node in ("node-a", "node-b")] == [
        each.replace("auto", "native") for each in relays
    ]
    tap = site.tap()
    client, server = site.connect()
    assert server.getpeername()[0] == str(site.address(CLIENT))
    assert client.getpeername() == server.getsockname()
    assert talks(client, server, b"a secret")
    seen = list(tap.packets())
    assert any(packet.is_tls and packet.port == 8080 for packet in seen)
    assert not any(b"a secret" in packet.payload for packet in seen)

    up, down = os.urandom(20 << 20), os.urandom(20 << 20)
    with ThreadPoolExecutor(4) as threads:
        threads.submit(client.sendall, up)
        threads.submit(server.sendall, down)
        received = [threads.submit(read, end, len(up)) for end in (server, client)]
    assert [each.result() for each in received] == [up, down]
    client.sendall(b"more")
    counted = lambda: {(each.sent_bytes, each.received_bytes) for each in site.status("node-b").captured}  # noqa: E731
    eventually(lambda: (len(down) + 8, len(up) + 12) in counted())


def test_an_abort_arrives_as_a_reset(mesh):
    for aborter in ["server", "client"] * 10:  # on a fresh tunnel, then on reused ones
        ends = mesh.connect()
        leaver, stayer = ends if aborter == "client" else ends[::-1]
        leaver.sendall(b"half a reply")
        abort(leaver)
        assert read(stayer, 12) == b"half a reply"
        with pytest.raises(ConnectionResetError):
            stayer.recv(1)
    client, server = mesh.connect()
    server.close()
    assert client.recv(1) == b""


def test_an_abort_during_an_upload_is_never_a_clean_end(mesh):
    def upload(client):
        with suppress(ConnectionError):
            for _ in range(10_000):
                client.sendall(bytes(65536))
            return "everything was taken"
        return "reset"

    for _ in range(5):
        client, server = mesh.connect()
        with ThreadPoolExecutor(1) as threads:
            uploading = threads.submit(upload, client)
            read(server, 100_000)
            server.sendall(b"too large")
            server.close()  # with unread bytes, which makes it a reset
        assert uploading.result() == "reset"
        assert client.recv(100) == b"too large"
    assert mesh.works()


def test_a_reply_long_after_a_half_close_arrives(site):
    site.apply(*two_pods(None), m.pod("plain/client", "node-a"))
    for target in (CLIENT, SERVER, "node-a", "node-b"):
        for state in ("close_wait", "fin_wait"):
            site.sysctl(target, f"netfilter/nf_conntrack_tcp_timeout_{state}", 1)
    # If conntrack forgot the flow, the reply would count as the server's own egress, and be denied.
    no_egress = m.network_policy("shop/no-egress", "server", policyTypes=["Egress"])
    site.apply(*two_pods(), m.pod("plain/client", "node-a"), no_egress)
    connections = [site.connect(source) for source in (CLIENT, "plain/client", "203.0.113.9")]
    for client, server in connections:
        client.sendall(b"request")
        client.shutdown(socket.SHUT_WR)
        assert read_to_end(server) == b"request"
    time.sleep(2.5)  # the passing of time is what is tested
    for client, server in connections:
        reply = os.urandom(50_000)
        server.sendall(reply)
        server.close()
        assert read_to_end(client) == reply


def test_connect_fails_in_the_right_manner_on_fresh_and_reused_tunnels(mesh):
    base = [*two_pods(), m.pod("plain/client", "node-a")]
    for source in (CLIENT, CLIENT, "plain/client", "203.0.113.9"):
        assert mesh.dial(source, SERVER, 8080) == "refused"  # nothing listens
    denials = [
        (m.identity_policy("shop/in", isolate=["Ingress"]), mesh.is_refused),
        (m.identity_policy("shop/out", isolate=["Egress"]), mesh.is_refused),
        (m.network_policy("shop/in"), mesh.is_silent),
        (m.network_policy("shop/out", policyTypes=["Egress"]), mesh.is_silent),
        (m.admin_policy("in", ingress=[m.ingress("Deny", {"namespaces": {}})]), mesh.is_silent),
        (m.baseline_policy(ingress=[m.ingress("Deny", {"namespaces": {}})]), mesh.is_silent),
    ]
    for policy, is_denied in denials:
        mesh.apply(*base)
        assert mesh.works()  # the control, which also leaves a tunnel to reuse
        mesh.apply(*base, policy)
        with ThreadPoolExecutor(2) as threads:
            denied = [threads.submit(is_denied, port=port) for port in (8080, 8081)]  # the second has no tunnel
        assert [each.result() for each in denied] == [True, True], policy
    for port in (8080, 8081):
        listener = mesh.listen(SERVER, port)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_an_unreachable_pod_is_reported_as_such(mesh):
    assert mesh.works(port=8081)
    mesh.run("node-b", "ip", "route", "replace", "unreachable", str(mesh.address(SERVER)))
    with pytest.raises(OSError, match="No route to host"):
        mesh.connect()


def test_a_server_may_speak_first(mesh):
    for source in (CLIENT, "plain/client", "203.0.113.9", "node-b"):
        client, server = mesh.connect(source)
        server.sendall(b"220 ready\r\n")
        assert read(client, 11) == b"220 ready\r\n"


def test_an_urgent_byte_a_low_source_port_and_a_reset_at_once_pass_as_with_no_mesh(site):
    site.apply(*two_pods(), m.pod("plain/client", "node-a"), m.pod("plain/server", "node-b"))
    for pods in (("plain/client", "plain/server"), (CLIENT, SERVER)):
        for sender, reader in (site.connect(*pods), site.connect(*pods)[::-1]):
            reader.setsockopt(socket.SOL_SOCKET, socket.SO_OOBINLINE, 1)
            sender.sendall(b"ab")
            sender.send(b"!", socket.MSG_OOB)
            sender.sendall(b"cd")
            assert read(reader, 5) == b"ab!cd"

        for port in (700, 701, 1023):
            client, server = site.connect(*pods, source_port=port)
            assert server.getpeername() == client.getsockname()
            assert talks(client, server)

        def turn_away(listener, count):
            for _ in range(count):
                server, _ = listener.accept()
                server.sendall(b"too many clients")
                abort(server)

        with ThreadPoolExecutor(1) as thread:
            thread.submit(turn_away, site.listen(pods[1], 8081), 200)
            for _ in range(200):
                with site.socket(pods[0]) as client:
                    # With no mesh too, the reset may come before connect() returns.
                    with suppress(ConnectionResetError):
                        client.connect((str(site.address(pods[1])), 8081))
                    assert read(client, 16) == b"too many clients"


def test_stalled_streams_stall_no_other_and_take_no_memory(mesh):
    assert mesh.works()
    agents = mesh.proxy_pids()
    before = sum(map(resident_bytes, agents))
    stalled = [mesh.connect() for _ in range(8)]
    with ThreadPoolExecutor(8) as threads:
        sent = list(threads.map(fill, (client for client, _ in stalled)))
    assert mesh.works()
    assert sum(map(resident_bytes, agents)) - before < 24 << 20
    for (client, server), count in zip(stalled, sent, strict=True):
        client.close()
        assert len(read_to_end(server)) == count


def test_the_backlog_of_a_connection_that_both_ends_have_closed_holds_up_no_other(mesh):
    client, server = mesh.connect()
    server.shutdown(socket.SHUT_WR)
    assert client.recv(1) == b""
    sent = fill(client)
    client.close()
    assert mesh.works()
    assert len(read_to_end(server)) == sent


def test_the_proxy_takes_no_port_from_the_application_and_answers_on_none(site):
    site.apply(*two_pods(None))
    usual = (15001, 15006, 15008)
    for port in usual:
        site.listen(SERVER, port)
    site.apply(*two_pods(), m.pod("plain/client", "node-a"))
    assert all(site.works(port=port) for port in usual)

    [own_port] = map(int, re.findall(r"127\.0\.0\.1:(\d+)", site.run(SERVER, "ss", "-Hltn")))
    for source in (CLIENT, "plain/client", "203.0.113.9"):
        assert site.dial(source, SERVER, own_port) == "refused"
    inside = site.socket(SERVER)
    with pytest.raises(ConnectionResetError):  # noqa: PT012 (the reset may come before connect() returns)
        inside.connect(("127.0.0.1", own_port))
        inside.recv(1)

    same_port = site.socket(SERVER)
    same_port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    same_port.bind((str(site.address(SERVER)), own_port))
    same_port.listen()
    assert site.dial(CLIENT, SERVER, own_port) == "connected"
    assert same_port.accept()[1][0] == str(site.address(CLIENT))
    assert len(site.logs("connection")) < 20


def test_a_server_can_bind_its_port_again_while_tunnels_to_it_are_idle(mesh):
    assert mesh.works()
    mesh.listen(SERVER, 8080).close()
    assert mesh.dial(CLIENT, SERVER, 8080) == "refused"
    assert mesh.works()


def test_connections_reuse_tunnels(mesh):
    tap = mesh.tap()
    assert all(mesh.works() for _ in range(100))
    tunnels = {packet.source_port for packet in tap.packets() if packet.port == 8080 and packet.is_tls}
    assert 1 <= len(tunnels) <= (1 if mesh.status("node-a").relay == "native" else 10)


def test_a_bulk_stream_makes_the_next_connection_take_another_tunnel(site):
    site.apply(*two_pods())
    client, server = site.connect()
    assert talks(*site.connect())
    assert site.tunnels(CLIENT, SERVER) == 1
    block, room = bytes(1 << 20), bytearray(1 << 20)

    def stream():
        with ThreadPoolExecutor(1) as thread:
            thread.submit(lambda: [client.sendall(block) for _ in range(16)])
            left = 16 * len(block)
            while left and (count := server.recv_into(room)):
                left -= count
        return left == 0

    with meanwhile(stream):
        eventually(lambda: site.works() and site.tunnels(CLIENT, SERVER) > 1)
        assert all(site.works() for _ in range(20))
        assert site.tunnels(CLIENT, SERVER) == 2


def test_a_burst_of_connects_all_succeed(mesh):
    mesh.listen(SERVER, 8080)
    clients = [mesh.socket(CLIENT) for _ in range(300)]
    for client in clients:
        client.setblocking(False)
        client.connect_ex((str(mesh.address(SERVER)), 8080))
        client.settimeout(30)
    for number, client in enumerate(clients):
        client.sendall(b"%03d" % number)
    assert sorted(int(read(mesh.accept(SERVER, 8080), 3)) for _ in clients) == list(range(300))


def test_policy_still_changes_in_an_agent_with_thousands_of_descriptors(new_site):
    site = new_site(relays=["python", "native"])  # an agent has the descriptors only of `watchword/1` tunnels
    site.apply(*two_pods())
    connections = [site.connect() for _ in range(600)]
    site.apply(*two_pods(), m.network_policy("shop/closed"))
    assert all(is_cut(end) for ends in connections for end in ends)


def test_descriptors_return_to_their_baseline(mesh):
    def descriptors():
        return sum(len(list(Path(f"/proc/{pid}/fd").iterdir())) for pid in agents)

    agents = mesh.proxy_pids()
    mesh.apply(*two_pods())
    baseline = descriptors()
    connections = [mesh.connect() for _ in range(50)]
    assert descriptors() > baseline + 90  # two for each, less any that the baseline had only for a moment
    for client, server in connections:
        server.close()
        abort(client)
    mesh.apply(*two_pods()[:-1], m.pod(SERVER, "node-b", account="other"))
    eventually(lambda: descriptors() <= baseline)


def test_fast_open_data_is_not_lost(mesh):
    mesh.sysctl(CLIENT, "ipv4/tcp_fastopen", 5)  # put data in the SYN even with no cookie
    mesh.listen(SERVER, 8080)
    client = mesh.socket(CLIENT)
    client.settimeout(None)
    request = os.urandom(900)
    client.sendto(request, socket.MSG_FASTOPEN, (str(mesh.address(SERVER)), 8080))
    assert read(mesh.accept(SERVER, 8080), 900) == request


def test_a_dual_stack_socket_can_dial_ipv4(site):
    site.apply(m.namespace("shop", "audit"), m.pod(CLIENT, "node-a", "10.1.0.5", "fd01::5"), m.pod(SERVER, "node-b"))
    site.listen(SERVER, 8080, 4)
    client = site.socket(CLIENT, 6)
    client.connect((f"::ffff:{site.address(SERVER, 4)}", 8080))
    assert talks(client, site.accept(SERVER, 8080, 4))


def test_a_stream_outlives_its_certificates_and_new_ones_use_their_successors(new_site):
    site = new_site(certificate_seconds=4)
    site.apply(*two_pods())
    busy, idle = site.connect(), site.connect()

    def three_generations():
        assert talks(*busy)
        assert site.works()
        return len({line["peer_serial"] for line in site.logs("connection", direction="ingress")}) >= 3

    eventually(three_generations)
    assert talks(*idle)
    assert site.logs("tunnel failed") == []


@pytest.mark.parametrize("node", ["node-a", pytest.param("node-b", marks=every_platform)])
def test_a_killed_agent_resets_its_watchword_1_tunnels_and_connects_wait_for_the_next(new_site, node):
    mesh = new_site(relays=["python", "native"])
    mesh.apply(*two_pods())
    ends = mesh.connect()
    assert talks(*ends)
    tap = mesh.tap()
    mesh.lab.stop_agent(node, signal.SIGKILL)
    for end in ends:
        with pytest.raises(ConnectionResetError):
            end.recv(1)

    waiting = mesh.socket(CLIENT)
    with ThreadPoolExecutor(1) as threads:
        connecting = threads.submit(waiting.connect, (str(mesh.address(SERVER)), 8080))
        with pytest.raises(TimeoutError):
            connecting.result(SILENCE)
        assert mesh.works("node-b")  # as the kubelet's probes do
        assert mesh.works("203.0.113.9")
        assert mesh.works(CLIENT, "203.0.113.9")
        mesh.lab.start_agent(node)
        connecting.result()
    assert talks(waiting, mesh.accept(SERVER, 8080), b"a secret")
    assert not any(b"a secret" in packet.payload for packet in tap.packets())


@pytest.mark.parametrize("version", [4, 6])
def test_sockets_may_be_bound_to_the_pods_interface(site, version):
    site.apply(m.namespace("shop", "audit"), m.pod(CLIENT, "node-a", "10.1.0.5", "fd01::5"), m.pod(SERVER, "node-b"))
    tap, listener, client = site.tap(), site.socket(SERVER, version), site.socket(CLIENT, version)
    for sock in (listener, client):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"eth0")
    listener.bind(("", 8080))
    listener.listen()
    client.connect((str(site.address(SERVER, version)), 8080))
    with listener.accept()[0] as server:
        assert talks(client, server, b"a secret")
    assert not any(b"a secret" in packet.payload for packet in tap.packets())
