"""The tally's limits: a scan is folded, and takes no room from others."""

import random
from datetime import timedelta

import msgspec
import pytest

from tests.watchword.agent.recording.flows import START, end, flow
from watchword.agent.recording.tally import QUOTAS, FlowTally
from watchword.issuer.recording.privacy import is_redacted, split
from watchword.issuer.recording.validation import checked


def tally_of(flows):
    tally = FlowTally()
    for each in flows:
        tally.add(each)
    return tally


def test_flows_with_one_key_are_added_up():
    later, sampled = flow(at=START + timedelta(seconds=5), count=2), flow()
    later.pod, sampled.sampled = "web-2", True
    [total] = tally_of([later, sampled]).unreported()
    assert (total.count, total.first_seen, total.last_seen) == (3, START, START + timedelta(seconds=5))
    assert (total.pod, total.sampled) == ("web-2", True)


SCANS = {
    "ports": lambda: (flow("evil/scan", port=port, denied=True) for port in range(1, 20_001)),
    "addresses": lambda: (flow("evil/scan", f"198.18.{n // 250}.{n % 250}", 22, denied=True) for n in range(20_000)),
    "addresses and ports": lambda: (
        flow("evil/scan", f"198.18.0.{n % 200}", 1 + n // 200, denied=True) for n in range(20_000)
    ),
    "local pods": lambda: (
        flow("evil/scan", f"shop/app{n // 200}", 1 + n % 200, ingress=True, denied=True) for n in range(20_000)
    ),
    "from many workloads": lambda: (
        flow(f"evil/scan{n % 97}", f"shop/app{n // 200}", 1 + n % 200, ingress=True, denied=True) for n in range(20_000)
    ),
    "one pod from many workloads": lambda: (
        flow(f"evil/scan{n % 400}", "shop/app0", 1 + n // 400, ingress=True, denied=True) for n in range(20_000)
    ),
    "from the internet": lambda: (
        flow(f"198.18.{n // 250}.{n % 250}", "shop/app0", 1 + n % 999, ingress=True) for n in range(20_000)
    ),
}


@pytest.mark.parametrize("scan", SCANS)
def test_a_scan_is_counted_in_few_flows_and_leaves_room_for_other_pods(scan):
    tally = tally_of(SCANS[scan]())
    flows = tally.unreported()
    assert sum(each.count for each in flows) + tally.left_out.total() == 20_000
    assert len(flows) <= 2 * QUOTAS["namespace" if scan == "from many workloads" else "client"]
    assert not any(is_redacted(checked(each, START, timedelta(days=1)).key) for each in flows)

    others = [flow("shop/web", "shop/app0", ingress=True, denied=denied) for denied in (False, True)]
    others += [flow(f"shop/app{number}") for number in range(100)]
    keys = [each.key for each in others]
    for each in others:
        tally.add(each)
    assert [each.key for each in tally.unreported()[len(flows) :]] == keys


def test_a_scan_of_ports_keeps_its_peer_and_the_scanners_real_flows():
    tally = tally_of([*SCANS["ports"](), flow("evil/scan", port=443)])
    *_, folded, real = tally.unreported()
    assert (folded.key.peer, folded.key.port, folded.key.dialled) == (end("shop/db"), 0, "*")
    assert real.key == flow("evil/scan", port=443).key
    assert not tally.left_out


@pytest.mark.parametrize(
    ("host", "seen"), [("pay/svc/db", ("", "pay/svc/db:0")), ("*", ("", "*")), ("192.0.2.7", ("192.0.2.7", ""))]
)
def test_a_folded_flow_shows_its_namespace_only_an_address_that_it_has_dialled(host, seen):
    scan = (flow(server="192.0.2.7", port=n, dialled="*" if host == "*" else f"{host}:{n}") for n in range(1, 100))
    (_, own), *_ = split(tally_of(scan).unreported()[-1], "watchword", "cluster.local")
    assert (own.key.peer.address, own.key.dialled) == seen


def test_a_client_of_many_replicas_keeps_its_peer_and_port():
    flows = tally_of(flow(dialled=f"10.0.1.{number}:5432") for number in range(200)).unreported()
    assert {(each.key.peer, each.key.port) for each in flows} == {(end("shop/db"), 5432)}
    assert (len(flows), flows[-1].key.dialled) == (QUOTAS["pair"] + 1, "*:5432")


def test_the_node_has_a_limit_and_what_is_beyond_it_is_counted_by_namespace():
    tally = tally_of(flow(f"team{number % 50}/app{number}") for number in range(10_000))
    assert len(tally.unreported()) == 2 * QUOTAS["node"]
    assert (tally.left_out.total(), len(tally.left_out)) == (10_000 - 2 * QUOTAS["node"], 50)


def test_an_open_connection_that_finds_no_room_is_counted_as_left_out(monkeypatch):
    monkeypatch.setitem(QUOTAS, "node", 0)
    assert tally_of([flow(outcome="open", count=0)]).left_out == {"shop": 1}


def test_forgetting_frees_the_quotas_of_reported_flows_only():
    tally = tally_of(SCANS["ports"]())
    tally.forget(START + timedelta(hours=1))
    assert sum(each.count for each in tally.take(2000, 1 << 20)[0]) == 20_000
    tally.forget(START + timedelta(hours=1))
    tally.add(flow("evil/scan", port=30_000, denied=True))
    assert [each.key.port for each in tally.unreported()] == [30_000]


def test_new_denials_are_taken_first_and_the_rest_waits():
    tally = tally_of([flow(port=1)])
    tally.take(10, 1 << 20)
    for each in (flow(port=1), flow(port=2), flow(port=3, denied=True), flow(port=4, denied_by_destination=True)):
        tally.add(each)
    room = len(msgspec.json.encode([flow(port=3, denied=True), flow(port=4, denied_by_destination=True)])) + 10
    assert [each.key.port for each in tally.take(10, room)[0]] == [3, 4]
    assert tally.has_new_flows
    assert [each.key.port for each in tally.take(1, 1 << 20)[0]] == [2]
    assert (tally.has_new_flows, tally.is_empty) == (False, False)


def test_an_open_connection_refreshes_the_flow_that_it_began_as():
    tally = tally_of([flow(dialled="shop/svc/db:5432")])
    still_open = [flow(port=port, outcome="open", dialled="*", count=0) for port in (5432, 6379)]
    keys = [each.key for each in tally.as_begun(still_open)]
    assert keys == [flow(dialled="shop/svc/db:5432").key, still_open[1].key]


def test_no_connection_is_lost_whatever_comes():
    chance, tally, taken = random.Random(1), FlowTally(), 0
    for number in range(30_000):
        client, server = (f"n{chance.randrange(3)}/w{chance.randrange(40)}" for _ in range(2))
        tally.add(flow(client, server, chance.randrange(1, 30), ingress=number % 2, denied=not number % 3))
        if number % 5000 == 0:
            flows, left_out = tally.take(300, 1 << 16)
            taken += sum(each.count for each in flows) + sum(left_out.values())
    assert taken + sum(each.count for each in tally.unreported()) + tally.left_out.total() == 30_000
