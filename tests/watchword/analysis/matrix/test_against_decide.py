"""The matrix and the difference against `decide`, asked about one connection at a time, on random clusters."""

import itertools
import json
import os
import random
from collections import defaultdict
from ipaddress import ip_address, ip_network
from pathlib import Path

import pytest
from msgspec.structs import replace

from policy.decide import Answer, Decision, Step, decide
from policy.flow import Direction, Flow
from policy.objects import Node, Pod, Ref
from policy.ports import Protocol
from tests.manifests import cluster_of
from tests.random_clusters import OUTSIDE, PORTS, RandomCluster, RandomMeshes
from watchword.analysis.matrix import senders

# For a longer search: WATCHWORD_SEEDS=1-200 pytest tests/watchword/analysis/matrix/test_against_decide.py
FIRST_SEED, LAST_SEED = map(int, os.environ.get("WATCHWORD_SEEDS", "1-8").split("-"))
SEEDS = range(FIRST_SEED, LAST_SEED + 1)
WORLDS = pytest.mark.parametrize("make", [RandomCluster, RandomMeshes])
HBONE_PORT = 15008
NOT_HBONE = Answer(False, Step.DEFAULT, Ref("TrustDomain", "", "cluster.local"))

EDGES = sorted({1, 3000, *(port + step for port in PORTS for step in (-1, 0, 1))} - {65536})
STRANGERS = (*OUTSIDE, "8.8.8.8", "203.0.113.8", "10.244.2.200", "10.244.9.9", "fd00:1::ffff", "2600::1")
PORTS_PER_PAIR = 8


def documents_of(world):
    """The pods of a namespace become one workload's replicas, which differ in all that policy can see."""
    owner = {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "mixed", "controller": True}
    return [
        document | {"metadata": document["metadata"] | {"ownerReferences": [owner]}}
        if document["kind"] == "Pod" and document["metadata"]["namespace"] == "red"
        else document
        for document in world.documents
    ]


def written(name, documents):
    Path(name).write_text(json.dumps(documents))
    return cluster_of(*documents)


def holders(cluster):
    """Each address of a pod or a node, and some others, under a name that lasts across a change."""
    found = {}
    for holder in (*cluster.every(Pod), *cluster.every(Node)):
        for address in holder.addresses:
            end = cluster.endpoint(address)
            if holder in (end.pod, end.node):
                found[str(holder.ref), address.version] = end
    return found | {
        (stranger, ip_address(stranger).version): cluster.endpoint(ip_address(stranger)) for stranger in STRANGERS
    }


def end_names(report):
    """The one end of the report that stands for each holder."""
    names = defaultdict(list)
    for end in report["ends"]:
        own = [f"{end['namespace']}/{pod}" for pod in end.get("pods", ())] or [end["name"]]
        networks = [ip_network(network) for network in end.get("networks", ())]
        for holder in [x for x in STRANGERS if any(ip_address(x) in net for net in networks)] if networks else own:
            names[holder].append(end["name"])
    assert all(len(found) == 1 for found in names.values())
    return {holder: found[0] for holder, found in names.items()}


def probes(keys, seed):
    chance = random.Random(seed)
    for (source, version), (destination, other_version) in itertools.permutations(keys, 2):
        if version == other_version and "/" in source + destination:
            for protocol, port in chance.sample(list(itertools.product(Protocol, EDGES)), PORTS_PER_PAIR):
                yield source, destination, version, protocol, port
            yield source, destination, version, Protocol.TCP, HBONE_PORT


def flow_of(ends, source, destination, version, protocol, port):
    """None for a node and its own pod, which the matrix leaves out."""
    sender, receiver = ends[source, version], ends[destination, version]
    if sender.node and sender.node.ref.name == receiver.pod.node:
        return None
    return Flow.new(sender, receiver, protocol, port)


def answer(cluster, flow, direction, audit=False):
    """`decide`, on the port that is on the wire, and then what the agents do to TCP beside ambient pods."""
    ends = flow.source, flow.destination
    if flow.protocol is not Protocol.TCP or not all(end.pod for end in ends):
        return decide(cluster, flow, direction, audit=audit)
    opted_out = [end.ambient and "none" in end.pod.labels.values() for end in ends]
    ztunnels = [not end.enrolled and (end.ambient or end.pod.istio_redirected) for end in ends]
    on_the_wire = replace(flow, port=HBONE_PORT) if all(ztunnels) and not any(opted_out) else flow
    if flow.mtls and flow.port == HBONE_PORT and cluster.federation.ambient:
        closed = direction is (Direction.EGRESS if flow.source.enrolled else Direction.INGRESS)
    else:
        labelled = all(end.ambient for end in ends) and flow.subject(direction).mesh and flow.port != HBONE_PORT
        closed = any(opted_out) and (flow.via_ztunnel or labelled)
    found = decide(cluster, on_the_wire, direction, audit=audit)
    return NOT_HBONE if closed and found.allowed else found


def decision(cluster, flow, audit):
    return Decision(*(answer(cluster, flow, direction, audit) for direction in (Direction.EGRESS, Direction.INGRESS)))


def covering(entries, names, source, destination, version, protocol, port):
    return [
        entry
        for entry in entries
        if names[source] in entry["from"]
        and names[destination] in entry["to"]
        and entry["family"] in (None, f"IPv{version}")
        and any(ports["protocol"] == protocol and ports["first"] <= port <= ports["last"] for ports in entry["ports"])
    ]


@pytest.mark.parametrize("seed", SEEDS)
@WORLDS
def test_the_matrix_lists_each_allowed_connection_once_and_no_other(watchword, make, seed):
    cluster, enforce = written("all.json", documents_of(make(seed))), seed % 3 == 0
    report = json.loads(watchword("matrix", "-f", "all.json", "-o", "json", *["--enforce"] * enforce).stdout)
    ends, names, verdicts = holders(cluster), end_names(report), set()
    for probe in probes(ends, seed):
        if flow := flow_of(ends, *probe):
            now, (direction, audited) = decision(cluster, flow, enforce), decision(cluster, flow, True).decisive
            audit = None if audited.allowed else {"direction": direction, **audited.fields()}
            expected = [(flow.mtls, now.egress.fields(), now.ingress.fields(), audit)] if now.allowed else []
            found = covering(report["connections"], names, *probe)
            assert [(e["mtls"], e["egress"], e["ingress"], e["audit"]) for e in found] == expected, probe
            verdicts.add(now.allowed)
    assert verdicts == {True, False}


@pytest.mark.parametrize("seed", SEEDS)
@WORLDS
def test_the_difference_lists_each_change_once_and_no_other(watchword, make, seed):
    world = make(seed)
    old = written("old.json", documents_of(world))
    world.change(15)
    new = written("new.json", documents_of(world))
    result = watchword("diff", "-f", "old.json", "--to", "new.json", "-o", "json")
    report, before, after = json.loads(result.stdout), holders(old), holders(new)
    names, effects = end_names(report), set()
    for probe in probes([key for key in before if key in after], seed):
        if (was := flow_of(before, *probe)) and (now := flow_of(after, *probe)):
            expected = {
                (False, False): [],
                (False, True): ["opens"],
                (True, False): ["closes"],
                (True, True): [] if was.mtls == now.mtls else ["gains-mtls" if now.mtls else "loses-mtls"],
            }[decision(old, was, False).allowed, decision(new, now, False).allowed]
            found = covering(report["changes"], names, *probe)
            assert [entry["change"] for entry in found] == expected, probe
            if expected in (["opens"], ["closes"]):
                direction = Direction(found[0]["direction"])
                assert found[0]["before"] == answer(old, was, direction).fields()
                assert found[0]["after"] == answer(new, now, direction).fields()
                assert found[0]["before"]["verdict"] != found[0]["after"]["verdict"]
            effects.update(expected)
    assert effects
    assert result.exit_code == 1


@pytest.mark.parametrize("seed", SEEDS[1::4])
@WORLDS
def test_the_answers_do_not_depend_on_which_peer_bits_count_as_rare(watchword, monkeypatch, make, seed):
    """In clusters this small every bit is rare, so the other tests never group senders by their common bits."""
    world = make(seed)
    written("old.json", documents_of(world))
    world.change(15)
    written("new.json", documents_of(world))

    def answers():
        commands = (["matrix"], ["diff", "--to", "new.json"])
        return [watchword(*command, "-f", "old.json", "-o", "json").stdout for command in commands]

    expected = answers()
    for most_holders in (0, 3):
        monkeypatch.setattr(senders, "_MOST_HOLDERS", most_holders)
        assert answers() == expected
