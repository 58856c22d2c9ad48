"""What becomes of a connection on a `watchword/2` tunnel when its reader stalls, or its sender goes."""

import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import manifests as m
from tests.lab.overload import drop_at
from tests.lab.site import CLIENT, PATIENCE, SERVER, abort, eventually, read, read_to_end, talks, two_pods
from tests.lab.traffic import fill, filling, kept_busy_and_stalled, unacknowledged

PEER_TIMEOUT = 5
BEYOND_A_SOCKET = 130_000  # more bytes than a reader's own socket takes, and no more than the relays always do


def is_reset_within(end, seconds):
    """Without reading what it has been sent."""
    poll = select.poll()
    poll.register(end, select.POLLERR)
    return bool(poll.poll(1000 * max(seconds, 0)))


def assert_arrives_before_a_reset(reader, count):
    assert read(reader, count) == filling(count)
    with pytest.raises(ConnectionResetError):
        read_to_end(reader)


def test_acknowledged_bytes_outlast_their_senders_reset_and_its_pod_but_not_a_cut(site):
    site.apply(*two_pods())
    for sender, reader in (site.connect(), site.connect()[::-1]):
        acknowledged = fill(sender) - unacknowledged(sender)
        abort(sender)
        assert not is_reset_within(reader, 0.6)
        assert_arrives_before_a_reset(reader, acknowledged)

    for direction, rule in (("ingress", m.ingress), ("egress", m.egress)):
        ends = site.connect()
        fill(ends[1])
        assert not is_reset_within(ends[0], 0)
        site.apply(*two_pods(), m.identity_policy("shop/deny", **{direction: [rule("Deny", m.ANYONE)]}))
        assert all(is_reset_within(end, 1) for end in ends)
        site.apply(*two_pods())

    for leaver in (SERVER, CLIENT):
        port = 8081 if leaver == SERVER else 8082  # the listener of a pod that has gone is of no use
        unfinished, finished = (site.connect(port=port)[:: -1 if leaver == SERVER else 1] for _ in range(2))
        acknowledged = fill(unfinished[0]) - unacknowledged(unfinished[0])
        finished[0].sendall(filling(BEYOND_A_SOCKET))
        finished[0].shutdown(socket.SHUT_WR)
        eventually(lambda sender=finished[0]: not unacknowledged(sender))
        site.apply(*(each for each in two_pods() if f"shop/{each['metadata']['name']}" != leaver))
        assert read_to_end(finished[1]) == filling(BEYOND_A_SOCKET)
        assert_arrives_before_a_reset(unfinished[1], acknowledged)
        site.apply(*two_pods())


def test_a_connection_to_a_services_unenrolled_endpoint_outlives_the_agent_and_ends_in_the_same_ways(site):
    endpoints = m.endpoint_slice("shop/mixed", ["10.244.2.8", "10.244.2.9"], 8080)
    state = [
        *two_pods()[:-1],
        m.pod(SERVER, "node-b", "10.244.2.8"),
        m.pod("plain/server", "node-b", "10.244.2.9"),
        m.service("shop/mixed", None, [{"port": 80}], clusterIP="10.96.0.9"),
        endpoints,
    ]
    site.apply(*state)
    listeners = [site.listen(pod, 8080) for pod in (SERVER, "plain/server")]

    def connect():
        for _ in range(50):
            client = site.socket(CLIENT)
            client.connect(("10.96.0.9", 80))
            if select.select(listeners, [], [], PATIENCE)[0] == listeners[1:]:
                return client, site.accept("plain/server", 8080)
            site.accept(SERVER, 8080)
        raise AssertionError("the unenrolled endpoint was never picked")

    with kept_busy_and_stalled(connect):
        site.lab.restart_agent("node-a", kill=True)

    for sender, reader in (connect(), connect()[::-1]):
        acknowledged = fill(sender) - unacknowledged(sender)
        abort(sender)
        assert_arrives_before_a_reset(reader, acknowledged)

    ends = connect()
    fill(ends[1])
    assert not is_reset_within(ends[0], 0.6)
    site.apply(*state, m.identity_policy("shop/deny", egress=[m.egress("Deny", m.ANYONE)]))
    assert all(is_reset_within(end, 2) for end in ends)

    site.apply(*state)
    sender, reader = connect()
    acknowledged = fill(sender) - unacknowledged(sender)
    with ThreadPoolExecutor(1) as thread:
        removal = thread.submit(site.apply, *(each for each in state if each["metadata"]["name"] != "client"))
        with pytest.raises(TimeoutError):
            removal.result(1)
        assert_arrives_before_a_reset(reader, acknowledged)
        removal.result()


def test_a_dark_peer_is_noticed_in_time_and_a_stalled_reader_is_not_cut(new_site):
    site = new_site(arguments=[f"--peer-timeout={PEER_TIMEOUT}s"])
    site.apply(*two_pods())
    idle, asking, slow, quiet = (site.connect(port=port) for port in (8080, 8081, 8082, 8083))
    sent = fill(slow[0])
    drop_at(site, "node-b", "tcp dport { 8080, 8081 }")
    deadline = time.monotonic() + PEER_TIMEOUT + 0.5  # for a busy machine
    asking[0].sendall(b"query")
    assert all(is_reset_within(end, deadline - time.monotonic()) for end in (*idle, *asking))
    assert not is_reset_within(slow[0], deadline - time.monotonic())
    assert read(slow[1], sent) == filling(sent)
    assert talks(*slow)
    assert talks(*quiet)


def test_stalled_readers_hold_at_most_twice_what_they_would_with_no_mesh(site):
    site.apply(*two_pods(), m.pod("plain/client", "node-a"), m.pod("plain/server", "node-b"))

    def held(client, server):
        """Every byte that a sender has got rid of is in a socket's queue, or in a relay."""
        senders = [site.connect(client, server)[number % 2] for number in range(8)]
        with ThreadPoolExecutor(len(senders)) as threads:
            return sum(threads.map(fill, senders))

    assert held(CLIENT, SERVER) <= 2 * held("plain/client", "plain/server")
