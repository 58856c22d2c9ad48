"""The kernel and the proxy against `decide`, on random clusters under random changes."""

import json
import os

import pytest

from policy.decide import decide_both
from policy.ports import Protocol
from tests.platforms import ALL_PLATFORMS
from tests.random_clusters import NODES, RandomCluster
from watchword.analysis.ends.resolver import flow_between
from watchword.lab.protocol import Datapath
from watchword.verify.expectations import Expectation
from watchword.verify.live import probe

# For a longer search: WATCHWORD_SEEDS=100-150 pytest tests/lab/test_random_clusters.py
FIRST_SEED, LAST_SEED = map(int, os.environ.get("WATCHWORD_SEEDS", "1-4" if ALL_PLATFORMS else "3-4").split("-"))
# The seeds take these in turn, unless WATCHWORD_DATAPATH names one for them all.
DATAPATHS = (Datapath.BRIDGE, Datapath.ROUTED, Datapath.OVERLAY, Datapath.REDIRECT)


def tables(site, node):
    """The node's rules and sets, without handles or the order of what has no order."""
    return lasting_parts(site.run(node, "nft", "-j", "list", "ruleset"))


def delete_tables(site, node):
    """Delete Watchword's tables from a node, and leave those that make the lab's datapath."""
    listed = site.run(node, "nft", "list", "tables").splitlines()
    site.run(node, "nft", "-f", "-", stdin="".join(f"delete {table}\n" for table in listed if "watchword" in table))


def can_carry(datapath, flow):
    """Whether a flow's packets arrive with the addresses that `decide` is told."""
    source, destination = flow.source, flow.destination
    # A node of an overlay sends to other nodes' pods from its tunnel's address, which an address rule tells apart.
    if datapath == Datapath.OVERLAY and source.node and destination.pod:
        return destination.pod.node == source.node.ref.name
    # On a bridge, pods look for an address of their own network there, and the lab's outside hosts are not.
    bridged = datapath in (Datapath.BRIDGE, Datapath.OVERLAY)
    return not (bridged and "10.244.1.200" in (str(source.address), str(destination.address)))


def lasting_parts(ruleset):
    found = {}
    for item in json.loads(ruleset)["nftables"]:
        [(kind, body)] = item.items()
        if body.get("table") != "watchword":
            continue
        body.pop("handle", None)
        if "timeout" in body:  # its elements are the flows and probes that were seen lately
            body.pop("elem", None)
        if "elem" in body:
            body["elem"].sort(key=json.dumps)
        found.setdefault((kind, body.get("family"), body.get("name") or body.get("chain")), []).append(body)
    return found


@pytest.mark.parametrize("seed", range(FIRST_SEED, LAST_SEED + 1))
def test_packets_agree_with_decide_and_the_table_with_a_fresh_one(new_site, seed):
    datapath = os.environ.get("WATCHWORD_DATAPATH") or DATAPATHS[seed % len(DATAPATHS)]
    site, world = new_site(datapath=datapath), RandomCluster(seed)
    verdicts = set()
    for _ in range(3):
        for changes in (1, 1, 2, 12):
            world.change(changes)
            site.apply(*world.documents)
        expectations = []
        for source, destination, protocol, port in world.connections(250):
            flow = flow_between(site.cluster, source, destination, Protocol(protocol), port)
            if can_carry(datapath, flow):
                allowed = decide_both(site.cluster, flow).allowed
                expectations.append(Expectation(0, source, destination, flow, allowed, flow.mtls))
        results = probe(site.lab, site.cluster, expectations)
        wrong = [
            (*r.expectation[1:3], r.expectation.flow.protocol, r.expectation.flow.port, r.found, r.decision)
            for r in results
            if not r.matches
        ]
        assert wrong == []
        verdicts |= {result.expectation.allowed for result in results}
    assert verdicts == {True, False}

    for node in NODES:
        incremental = tables(site, node)
        assert ("chain", "inet", "to_pod") in incremental
        site.lab.stop_agent(node)
        delete_tables(site, node)
        site.lab.start_agent(node)
        assert tables(site, node) == incremental

    # An agent that starts on a table of another state must end with the same as one that starts on none.
    site.lab.stop_agent("node-a")
    world.change(20)
    site.apply(*world.documents)
    taken_over = tables(site, "node-a")
    site.lab.stop_agent("node-a")
    delete_tables(site, "node-a")
    site.lab.start_agent("node-a")
    assert tables(site, "node-a") == taken_over
