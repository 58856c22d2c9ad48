"""HBONE against Go's standard library, as client and as server. The tests hold the applications' ends."""

import json
import os
import signal
import socket
import subprocess
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path

import pytest

from identity.authority import CertificateAuthority
from identity.bundle_text import to_pem
from tests import manifests as m
from tests.lab.federation.go import gateway_program
from tests.lab.site import PATIENCE, abort, eventually, is_cut, read, read_to_end, sites, talks
from tests.lab.traffic import fill, filling, kept_busy_and_stalled

POD, POD_ADDRESS, POD_ID = "shop/app", "10.244.1.10", "spiffe://cluster.local/ns/shop/sa/app"
HOST, HOST_ID = "198.51.100.7", "spiffe://istio.example/ns/mesh/sa/gateway"
PORT, CLOSED_PORT = 8080, 8081
ASKING_PORT, DENIED_PORT, GO_AWAY_PORT = 15001, 4010, 4020  # as in the gateway
CLUSTER = [
    m.namespace("shop", "enforce"),
    m.pod(POD, "node-a", POD_ADDRESS),
    m.identity_policy(
        "shop/gateway",
        isolate=["Ingress", "Egress"],
        ingress=[m.ingress("Allow", {"spiffeID": HOST_ID}, ports=[{"port": PORT, "endPort": CLOSED_PORT}])],
        egress=[m.egress("Allow", {"spiffeID": HOST_ID})],
    ),
]
BEYOND_EVERY_WINDOW = 20 << 20


class Gateway:
    def __init__(self, site, folder):
        self.site = site
        self._log, bundle = folder / "log", folder / "bundle.pem"
        bundle.write_text(
            to_pem([CertificateAuthority.from_pem(Path(site.lab.describe().authority).read_bytes()).root])
        )
        with self._log.open("w") as log:
            command = site.command(HOST, gateway_program(), HOST, HOST_ID, "cluster.local", bundle)
            process = site.resources.enter_context(subprocess.Popen(command, stdout=log))
        site.resources.callback(process.kill)
        root = eventually(self.reports)[0]["root"]
        self.objects = [*CLUSTER, m.trust_domain("istio.example", root, "198.51.100.0/24")]
        site.apply(*self.objects)

    def reports(self):
        return [json.loads(line) for line in self._log.read_text().split("\n")[:-1]]

    def ask(self, authority, method="CONNECT"):
        client = self.site.socket(HOST)
        client.connect((HOST, ASKING_PORT))
        client.sendall(f"{POD_ADDRESS} {method} {authority}\n".encode())
        return client, int(read(client, 3))

    def inbound(self):
        self.site.listen(POD, PORT)
        client, status = self.ask(f"{POD_ADDRESS}:{PORT}")
        assert status == 200
        return client, self.site.accept(POD, PORT)

    def outbound(self, port=PORT):
        return self.site.connect(POD, HOST, port)

    def last_link(self):
        return self.reports()[-1]["link"]


@pytest.fixture(scope="module")
def go(tmp_path_factory):
    with sites() as start:
        yield Gateway(start(), tmp_path_factory.mktemp("gateway"))


@pytest.fixture(params=["inbound", "outbound"])
def connect(request, go):
    return getattr(go, request.param)


def exchange(pairs, size):
    """Other random bytes in each direction of each connection, all at once."""
    ways = [(*ends, os.urandom(size)) for pair in pairs for ends in (pair, pair[::-1])]
    with ThreadPoolExecutor(2 * len(ways)) as threads:
        sent = [threads.submit(sender.sendall, data) for sender, _, data in ways]
        received = [threads.submit(read, receiver, size) for _, receiver, _ in ways]
    assert [sha256(each.result()).digest() for each in received] == [sha256(data).digest() for *_, data in ways]
    assert not any(each.exception() for each in sent)


def test_each_side_knows_the_other(go):
    assert talks(*go.inbound())
    assert go.reports()[-1]["peer"] == POD_ID
    client, server = go.outbound()
    assert talks(client, server)
    forwarded = f'for="{POD_ADDRESS}:{client.getsockname()[1]}"'
    assert go.reports()[-1].items() >= {"peer": POD_ID, "sni": "", "forwarded": forwarded}.items()
    for direction, peer in (("ingress", "source"), ("egress", "destination")):
        assert {line[peer]["identity"] for line in go.site.logs("connection", direction=direction)} == {HOST_ID}


def test_the_server_may_speak_first_and_the_client_may_half_close(connect):
    client, server = connect()
    server.sendall(b"220 ready")
    assert read(client, 9) == b"220 ready"
    client.sendall(b"all")
    client.shutdown(socket.SHUT_WR)
    assert read_to_end(server) == b"all"
    server.sendall(b"the answer")
    server.close()
    assert read_to_end(client) == b"the answer"


def test_a_pods_server_may_half_close(go):
    """Go's server has no way to."""
    client, server = go.inbound()
    server.shutdown(socket.SHUT_WR)
    assert read_to_end(client) == b""
    client.sendall(b"more")
    client.close()
    assert read_to_end(server) == b"more"


def test_a_reset_from_either_end_is_a_reset_of_that_stream_alone(connect):
    neighbours = connect()
    for one, other in (connect(), connect()[::-1]):
        assert talks(one, other)
        abort(one)
        with pytest.raises(ConnectionResetError):
            other.recv(1)
    assert talks(*neighbours)


def test_bulk_in_both_directions(connect):
    exchange([connect()], BEYOND_EVERY_WINDOW)


def three_on_one_link(go, connect):
    """After a bulk transfer, the relay may spread connections over four links."""
    by_link = defaultdict(list)
    for _ in range(9):
        ends = connect()
        by_link[go.last_link()].append(ends)
        if len(sharing := max(by_link.values(), key=len)) == 3:
            return sharing
    pytest.fail("no three connections share a link")


def test_a_slow_reader_stalls_only_its_own_stream(go, connect):
    live, one, other = three_on_one_link(go, connect)
    for sender, receiver in (one, other[::-1]):
        data, sent = memoryview(os.urandom(2 * BEYOND_EVERY_WINDOW)), 0
        sender.settimeout(0.3)
        with suppress(TimeoutError):
            while sent < len(data):
                sent += sender.send(data[sent:])
        assert sent < len(data)
        exchange([live], 2 << 20)
        sender.settimeout(PATIENCE)
        assert read(receiver, sent) == data[:sent]


def test_a_large_first_window_does_not_make_the_relay_hold_more_for_a_stalled_reader(go):
    client, server = go.outbound()
    sent = fill(client)
    relays_end = go.site.run(POD, "ss", "-Htn", f"dport = :{client.getsockname()[1]}")
    assert 0 < int(relays_end.split()[1]) <= 256 << 10  # the bytes in its receive queue
    assert read(server, sent) == filling(sent)


def test_gos_client_gets_each_status(go):
    go.site.listen(POD, DENIED_PORT)
    answers = {
        (f"{POD_ADDRESS}:{DENIED_PORT}", "CONNECT"): 401,
        (f"{POD_ADDRESS}:{CLOSED_PORT}", "CONNECT"): 503,
        (f"10.244.1.11:{PORT}", "CONNECT"): 400,
        (f"{POD_ADDRESS}:{PORT}", "POST"): 400,
    }
    assert {request: go.ask(*request)[1] for request in answers} == answers
    assert talks(*go.inbound())


def test_each_refusal_of_gos_server_refuses_the_connect(go):
    assert go.site.is_refused(POD, HOST, DENIED_PORT)
    assert go.site.dial(POD, HOST, CLOSED_PORT) == "refused"
    for status, port in (("401", DENIED_PORT), ("503", CLOSED_PORT)):
        [line] = eventually(partial(go.site.logs, "connection", status=status))
        assert line["destination"]["port"] == port
    assert talks(*go.outbound())


def test_after_gos_goaway_old_streams_go_on_and_new_ones_take_a_new_link(go):
    last, link = go.outbound(GO_AWAY_PORT), go.last_link()
    assert talks(*last)  # so the GOAWAY, which went before, has arrived
    assert talks(*go.outbound())
    assert go.last_link() != link
    assert talks(*last)


def test_likewise_after_ours_at_a_renewal_but_not_at_a_hand_over(go):
    old, link = go.inbound(), go.last_link()
    go.site.lab.restart_agent("node-a")
    assert talks(*old)
    assert talks(*go.inbound())
    assert go.last_link() == link
    go.site.lab.restart_agent("node-a", kill=True)  # the next agent has no key, so it gets a new certificate
    eventually(lambda: talks(*go.inbound()) and go.last_link() != link)
    assert talks(*old)


def test_streams_outlive_a_killed_agent_and_the_next_decides_them_again(go):
    denied, deny = go.outbound(CLOSED_PORT + 1), m.egress("Deny", m.ANYONE, ports=[{"port": CLOSED_PORT + 1}])
    with kept_busy_and_stalled(go.inbound), kept_busy_and_stalled(go.outbound):
        go.site.lab.stop_agent("node-a", signal.SIGKILL)
        assert talks(*denied)
        go.site.apply(*go.objects, m.identity_policy("shop/deny", egress=[deny]))  # which starts the next agent
        assert all(map(is_cut, denied))
    go.site.apply(*go.objects)


def test_more_streams_than_one_link_takes(go, connect):
    """This comes last, since the others count on there being one link each way."""
    before = len(go.reports())
    pairs = [connect() for _ in range(210)]
    assert 2 <= len({each["link"] for each in go.reports()[before:]}) <= 4
    exchange(pairs[::10], 100_000)
    assert all(talks(*pair, b"%d" % number) for number, pair in enumerate(pairs))
    for client, server in pairs:
        client.close()
        server.close()
