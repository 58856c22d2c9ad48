"""The table that is built by differences, against one that asks every criterion about every address."""

import random
import re
from collections import defaultdict

import pytest

from policy.cluster import Cluster
from policy.events import Change, Deleted
from policy.nftables.compiler import Compiler
from policy.nftables.members import LookedUp, port_suffixes, suffixes
from policy.nftables.node_facts import NodeFacts
from policy.peers import ServiceEndpoints
from tests import manifests as m
from tests.random_clusters import RandomCluster
from watchword.analysis.placement import manifest_of


class Sets:
    """As strict as the kernel about an element that is missing, and stricter about one that is there already."""

    def __init__(self):
        self.elements = defaultdict(set)

    def run(self, commands):
        for command in commands:
            if found := re.fullmatch(r"(add|delete) element inet watchword (\w+) \{ (.*) \}", command):
                held = self.elements[found[2]]
                for element in found[3].split(", ") if re.match("peers|pods|nodes|enrolled", found[2]) else ():
                    assert (element in held) == (found[1] == "delete"), command
                    held ^= {element}
            elif command.startswith("delete set"):
                self.elements.pop(command.split()[-1], None)

    @property
    def filled(self):
        return {name: held for name, held in self.elements.items() if held}


def slowly(cluster, layout):
    found = defaultdict(set)
    for name, members in layout.members.items():
        for address in (each for each in cluster.addresses() if each.version == members.family.version):
            if isinstance(members.criterion, ServiceEndpoints):
                endings = port_suffixes(cluster.service_ports(members.criterion.service, address))
            elif isinstance(members.criterion, LookedUp):
                endings = ()  # no pod has looked anything up
            else:
                endings = suffixes(members.criterion, cluster.endpoint(address))
            for ending in endings:
                found[name.name].add(f"{address}{ending}")
    return found


def replicas(documents):
    """Two more of each pod on another node, which share its cohort until one of the three changes."""
    for number, each in enumerate(each for each in documents if each["kind"] == "Pod"):
        for copy in (1, 2):
            yield each | {
                "metadata": each["metadata"] | {"name": f"{each['metadata']['name']}-{copy}"},
                "spec": each["spec"] | {"nodeName": "node-b"},
                "status": each["status"] | {"podIPs": [{"ip": f"10.244.2.{100 + 2 * number + copy}"}]},
            }


@pytest.mark.parametrize("seed", range(8))
def test_sets_and_chains_built_by_differences_equal_fresh_ones(seed):
    world, rng, cluster, before = RandomCluster(seed), random.Random(seed), Cluster(), {}
    compiler, facts, sets, states = Compiler(cluster), NodeFacts("node-a"), Sets(), []
    for _ in range(12):
        world.change(rng.choice((1, 2, 10)))
        documents = [*world.documents, *(each for each in replicas(world.documents) if rng.random() < 0.9)]
        now = {each.ref: each for each in (manifest_of(document).object for document in documents)}
        events = [*now.values(), *(Deleted(ref) for ref in before if ref not in now)]
        sets.run(compiler.update(facts, cluster.apply_all(rng.sample(events, len(events)))))

        before, fresh = now, Compiler(Cluster(now.values()))
        fresh.update(facts, Change())
        assert vars(compiler.layout) == vars(fresh.layout)
        assert sets.filled == slowly(Cluster(now.values()), fresh.layout)
        states.append(repr(sets.filled))
    assert len(set(states)) > 3


def test_a_relabelled_namespace_takes_all_its_pods_along():
    peers = [{"from": [{"namespaceSelector": m.apps("trusted")}]}]
    pods = [m.pod(f"b/web{number}", "there", f"10.0.1.{number}", account="web", app="web") for number in (1, 2)]
    documents = [m.network_policy("a/p", ingress=peers), m.pod("a/db", "here", "10.0.0.1"), *pods]
    cluster = Cluster(manifest_of(each).object for each in documents)
    compiler, sets = Compiler(cluster), Sets()
    for app, members in (("other", []), ("trusted", [{"10.0.1.1", "10.0.1.2"}]), ("other", [])):
        sets.run(compiler.update(NodeFacts("here"), cluster.apply(manifest_of(m.namespace("b", app=app)).object)))
        assert list(sets.filled.values()) == members
