"""What `matrix`, `diff`, `verify` and `explain` say of DNS names, against `decide`, on random clusters."""

import itertools
import json
import os
import random
from ipaddress import ip_address, ip_network
from pathlib import Path

import pytest
from msgspec.structs import replace

from policy.decide import decide_both
from policy.flow import Flow
from policy.ports import Protocol
from tests.random_clusters import RandomNames
from tests.watchword.analysis.matrix.test_against_decide import EDGES, STRANGERS, documents_of, holders, written

# In the usual seeds, a name must make a difference. In those of a longer search, it may happen not to.
IS_USUAL = "WATCHWORD_SEEDS" not in os.environ
FIRST_SEED, LAST_SEED = map(int, os.environ.get("WATCHWORD_SEEDS", "1-2").split("-"))
SEEDS = range(FIRST_SEED, LAST_SEED + 1)
NAMES = ("example.org", "api.example.org", "x.example.org", "a.b.cdn.example.org", "other.example", "unknown.example")


def probes(clusters, seed):
    """Each is a pod, a name at an address, a protocol and a port, with its flow in each cluster."""
    chance, ends = random.Random(seed), [holders(cluster) for cluster in clusters]
    for (pod, version), name, address in itertools.product(ends[0], NAMES, map(ip_address, STRANGERS)):
        servers = [cluster.named(cluster.endpoint(address), (name,)) for cluster in clusters]
        exists = "/" in pod and version == address.version and all((pod, version) in state for state in ends)
        if exists and all(server.names for server in servers):
            for port in chance.sample(list(itertools.product(Protocol, EDGES)), 3):
                flows = [Flow.new(own[pod, version], to, *port) for own, to in zip(ends, servers, strict=True)]
                yield (pod, name, address, *port), flows


def said(report, key, pod, name, address, protocol, port):
    """The entries of the narrowest name's end, or None if it is not listed for this pod, and those of the address."""

    def holds(networks):
        return any(address in ip_network(network) for network in networks)

    def entries(server):
        return [
            entry
            for entry in report[key]
            if client in entry["from"] and server["name"] in entry["to"]
            if entry["family"] in (None, f"IPv{address.version}")
            if any(span["protocol"] == protocol and span["first"] <= port <= span["last"] for span in entry["ports"])
        ]

    ends = report["ends"]
    [client] = [end["name"] for end in ends if pod in (f"{end['namespace']}/{each}" for each in end.get("pods", ()))]
    [outside] = [end for end in ends if end["kind"] == "outside" and holds(end["networks"])]
    labels = name.split(".")
    for pattern in (name, *(".".join(["*", *labels[start:]]) for start in range(1, len(labels)))):
        for end in ends:
            if end.get("domainName") == pattern and client in end["clients"] and holds(end["at"] or [address]):
                return entries(end), True
    return entries(outside), False


@pytest.mark.parametrize("seed", SEEDS)
def test_the_matrix_lists_each_allowed_name(watchword, seed):
    cluster = written("all.json", documents_of(RandomNames(seed)))
    report, by_name = json.loads(watchword("matrix", "-f", "all.json", "-o", "json").stdout), 0
    for probe, [flow] in probes([cluster], seed):
        decision, (entries, is_listed) = decide_both(cluster, flow), said(report, "connections", *probe)
        assert [entry["egress"] for entry in entries] == [decision.egress.fields()] * decision.allowed, probe
        by_name += is_listed
    assert by_name or not IS_USUAL


@pytest.mark.parametrize("seed", SEEDS)
def test_the_difference_lists_each_name_that_opens_or_closes(watchword, seed):
    world = RandomNames(seed)
    old = written("old.json", documents_of(world))
    world.change(15)
    new = written("new.json", documents_of(world))
    report, by_name = json.loads(watchword("diff", "-f", "old.json", "--to", "new.json", "-o", "json").stdout), 0
    for probe, flows in probes([old, new], seed):
        before, after = (decide_both(*pair).allowed for pair in zip((old, new), flows, strict=True))
        entries, is_listed = said(report, "changes", *probe)
        assert [entry["change"] for entry in entries] == ["opens" if after else "closes"] * (before != after), probe
        by_name += is_listed and before != after
    assert by_name or not IS_USUAL


@pytest.mark.parametrize("seed", SEEDS)
def test_verify_and_explain_decide_a_name(watchword, seed):
    cluster = written("all.json", RandomNames(seed).documents)
    rows, by_name = ["from to protocol port verdict"], []
    for (pod, name, address, protocol, port), [flow] in probes([cluster], seed):
        allowed = decide_both(cluster, flow).allowed
        rows.append(f"{pod} {name}@{address} {protocol} {port} {'allow' if allowed else 'deny'}")
        if allowed != decide_both(cluster, replace(flow, destination=cluster.endpoint(address))).allowed:
            by_name.append((pod, name, protocol, port))
    Path("expect.tsv").write_text("\n".join(rows))
    result = watchword("verify", "-f", "all.json", "--expect", "expect.tsv")
    assert result.exit_code == 0, result.output
    assert by_name or not IS_USUAL

    for pod, name, protocol, port in random.Random(seed).sample(by_name, min(3, len(by_name))):
        found = json.loads(watchword("explain", "-f", "all.json", pod, name, f"{port}/{protocol}", "-o", "json").stdout)
        client, server = (cluster.endpoint(ip_address(found[end]["address"])) for end in ("from", "to"))
        decision = decide_both(cluster, Flow.new(client, cluster.named(server, (name,)), protocol, port))
        assert (found["to"]["name"], found["egress"]) == (name, decision.egress.fields())
