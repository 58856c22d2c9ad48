"""Two linked labs and a sidecar's host, each a trust domain of its own."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import permutations

import pytest

from tests.lab.federation.parties import APP, STRANGER, LabParty, SidecarParty
from tests.lab.site import eventually, is_cut, leaked, read, sites, talks

SECRET = b"a secret"
PORT, LOOP_PORTS = 8080, range(9000, 9006)
MOST_TURNS = 5000


@pytest.fixture(scope="module")
def parties(tmp_path_factory):
    with sites() as start:
        east, west = LabParty(start, "east.example", "10.1.0.0/24"), LabParty(start, "west.example", "10.2.0.0/24")
        east.site.lab.link(west.site.lab)
        machine = SidecarParty(east.site, "machines.example", "198.51.100.7", tmp_path_factory.mktemp("sidecar"))
        publish([east, west, machine])
        yield east, west, machine
        assert machine.logs(level="error") == []


def publish(parties, **options):
    for party in parties:
        party.trust([each for each in parties if each is not party], **options)


def connect(client, server, port=PORT):
    return client.site.connect(client.target, server.target, port, far=server.site)


def test_each_talks_with_each_by_identity_and_never_in_the_clear(parties):
    east, west, _ = parties
    taps = [each.site.tap("node-a") for each in (east, west)]
    for client, server in permutations(parties, 2):
        assert talks(*connect(client, server), SECRET)
    assert not leaked(*taps)
    assert talks(*east.site.connect("203.0.113.1", STRANGER, far=west.site), SECRET)
    assert leaked(*taps)

    for party in parties:
        others = {each.identity for each in parties if each is not party}
        for direction, peer in (("ingress", "source"), ("egress", "destination")):
            lines = party.logs("connection", direction=direction, mtls=True, outcome="connected")
            assert {line[peer]["identity"] for line in lines} >= others


def test_both_parties_log_the_bytes_at_a_connections_end(parties):
    for size, (client, server) in enumerate(permutations(parties, 2), 70_000):
        near, far = connect(client, server)
        with near, far:
            near.sendall(bytes(size))
            assert len(read(far, size)) == size
        eventually(partial(client.logs, "connection ended", direction="egress", sent_bytes=size, received_bytes=0))
        eventually(partial(server.logs, "connection ended", direction="ingress", sent_bytes=0, received_bytes=size))


def test_a_workload_that_no_rule_names_is_refused_in_both_directions(parties):
    def outcomes():
        found = set()
        for party, lab in permutations(parties, 2):
            if lab.target == APP:
                ends = (party.site, party.target), (lab.site, STRANGER)
                for (near, source), (far, destination) in permutations(ends):
                    far.listen(destination, PORT + 1)
                    found.add(near.dial(source, str(far.address(destination)), PORT + 1))
        return found

    publish(parties, strangers=True)
    assert outcomes() == {"connected"}
    publish(parties)
    assert outcomes() == {"refused"}


@contextmanager
def traffic(routes):
    """A connect loop and an open stream on each route. The function given waits until all have had another turn."""
    turns, stopped = dict.fromkeys(routes, 0), threading.Event()

    def loop(route, port, stream):
        while not stopped.wait(0.02) and turns[route] < MOST_TURNS:
            client, server = connect(*route, port)
            with client, server:
                assert talks(client, server)
            assert talks(*stream)
            turns[route] += 1

    def goes_on():
        earlier = dict(turns)
        eventually(lambda: any(each.done() for each in loops) or all(turns[r] > earlier[r] + 1 for r in routes))

    streams = [connect(*route) for route in routes]
    with ThreadPoolExecutor(len(routes)) as threads:
        loops = [threads.submit(loop, *each) for each in zip(routes, LOOP_PORTS, streams, strict=True)]
        try:
            yield streams, goes_on
            ended_early = any(each.done() for each in loops)
        finally:
            stopped.set()
    for each in loops:
        each.result()
    assert not ended_early


def test_a_root_rotation_anywhere_fails_no_connection(parties):
    routes = list(permutations(parties, 2))
    with traffic(routes) as (streams, goes_on):
        for party in parties:
            for step in (party.roots.trust_another, party.roots.sign_with_the_other, party.roots.retire_the_other):
                step()
                publish(parties)
                party.renew()
                goes_on()

    # The open streams did rest on the old roots, and new connections do not.
    for party in parties:
        party.roots.forget_the_retired()
    publish(parties)
    assert all(is_cut(end) for stream in streams for end in stream)
    assert all(talks(*connect(*route)) for route in routes)
