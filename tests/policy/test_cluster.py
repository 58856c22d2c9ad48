import random
from ipaddress import ip_address

import pytest

from policy.cluster import Cluster, policies_of
from policy.decide import decide_both
from policy.events import Change, Deleted
from policy.nftables.compiler import Compiler
from policy.nftables.node_facts import NodeFacts
from policy.objects import Pod
from policy.ports import Protocol
from tests import manifests as m
from tests.random_clusters import RandomCluster
from watchword.analysis.ends.resolver import flow_between
from watchword.analysis.placement import manifest_of

ADDRESS = ip_address("10.244.1.5")


def read(document, **metadata):
    return manifest_of(document | {"metadata": document["metadata"] | metadata}).object


@pytest.mark.parametrize("seed", range(10))
def test_a_cluster_built_from_events_in_any_order_decides_like_a_fresh_one(seed):
    world, rng, cluster, before = RandomCluster(seed), random.Random(seed), Cluster(), {}
    for _ in range(6):
        world.change(8)
        now = {each.ref: each for each in map(read, world.documents)}
        events = [*now.values(), *(Deleted(ref) for ref in before if ref not in now)]
        for event in rng.sample(events, len(events)):
            cluster.apply(event)
        before, fresh = now, Cluster(now.values())
        assert cluster.pod_networks == fresh.pod_networks
        for source, destination, protocol, port in world.connections(60):
            flow = flow_between(cluster, source, destination, Protocol(protocol), port)
            assert flow == flow_between(fresh, source, destination, Protocol(protocol), port)
            assert decide_both(cluster, flow) == decide_both(fresh, flow)


def test_an_address_belongs_to_its_newest_live_pod():
    old = read(m.pod("a/old", "n", str(ADDRESS)), creationTimestamp="2026-01-01T00:00:00Z")
    new = read(m.pod("a/new", "n", str(ADDRESS)), creationTimestamp="2026-01-02T00:00:00Z")
    cluster = Cluster([read(m.node("n", networks=["10.244.1.0/24"]))])
    assert cluster.apply(old).vacated == set()
    assert cluster.apply(new).vacated == {ADDRESS}
    assert cluster.apply(Deleted(old.ref)).vacated == set()
    assert cluster.endpoint(ADDRESS).pod == new
    assert cluster.apply(read(m.pod("a/new", "n", str(ADDRESS), tier="x"))).vacated == set()
    assert cluster.apply(read(m.pod("a/new", "n", str(ADDRESS), phase="Failed"))).vacated == {ADDRESS}
    assert cluster.endpoint(ADDRESS).unowned


def test_a_pod_outside_every_declared_network_still_counts_as_in_the_pod_networks():
    stray = read(m.pod("a/stray", "n", str(ADDRESS)))
    cluster = Cluster([read(m.pod("a/host", "n", "172.18.0.2", host=True))])
    assert ADDRESS not in cluster.pod_networks
    cluster.apply(stray)
    assert cluster.pod_networks.ranges(4) == [(ADDRESS, ADDRESS)]
    cluster.apply(Deleted(stray.ref))
    assert ADDRESS not in cluster.pod_networks


def test_the_kernel_hears_only_of_the_difference():
    policies = [
        m.identity_policy("a/p", ingress=[m.ingress("Deny", {"namespace": "b"})]),
        m.network_policy("a/p", ingress=[{"from": [{"namespaceSelector": {}, "podSelector": m.apps("web")}]}]),
    ]
    cluster = Cluster(map(read, [*policies, m.pod("a/db", "here", "10.0.0.1"), m.pod("b/web", "there", "10.0.1.1")]))
    compiler, facts = Compiler(cluster), NodeFacts("here")
    assert compiler.update(facts, Change())

    def commands(document):
        return compiler.update(facts, cluster.apply(read(document)))

    assert commands(m.pod("b/web", "there", "10.0.1.1", version="2")) == []
    assert commands(m.pod("a/db", "here", "10.0.0.1", version="2")) == []
    assert commands(m.network_policy("elsewhere/p")) == []
    [command] = commands(m.pod("b/web", "there", "10.0.1.1", app="other"))
    assert command.startswith("delete element inet watchword peers4_")
    assert command.endswith("{ 10.0.1.1 }")


@pytest.mark.parametrize("network", ["10.244.1.4/31", "10.244.0.0/16"], ids=["smaller than the cluster", "larger"])
def test_a_pod_becomes_a_stray_when_its_node_goes_and_stops_being_one_when_it_is_back(network):
    node = read(m.node("n", networks=[network]))
    others = (read(m.pod(f"a/p{number}", "o", f"10.1.0.{number}")) for number in range(3))
    cluster = Cluster([node, read(m.pod("a/p", "n", str(ADDRESS))), *others])
    before = cluster.pod_networks
    cluster.apply(Deleted(node.ref))
    assert cluster.pod_networks.ranges(4)[1:] == [(ADDRESS, ADDRESS)]
    cluster.apply(node)
    assert cluster.pod_networks == before


def test_a_slice_changes_only_the_endpoints_that_differ():
    cluster = Cluster([read(m.endpoint_slice("a/s", ["10.0.0.1", "10.0.0.2"], 80))])
    change = cluster.apply(read(m.endpoint_slice("a/s", ["10.0.0.1", "10.0.0.3"], 80)))
    assert sorted(map(str, change.addresses)) == ["10.0.0.2", "10.0.0.3"]
    change = cluster.apply(read(m.endpoint_slice("a/s", ["10.0.0.1", "10.0.0.3"], 81)))
    assert sorted(map(str, change.addresses)) == ["10.0.0.1", "10.0.0.3"]


@pytest.mark.parametrize(
    "labels",
    [{"kubernetes.io/os": "windows"}, {"eks.amazonaws.com/compute-type": "fargate"}, {"type": "virtual-kubelet"}],
)
def test_a_pod_is_not_enrolled_while_its_node_can_run_no_agent(labels):
    linux = m.node("n", **{"kubernetes.io/os": "linux"})
    cluster = Cluster(map(read, [m.namespace("shop", "enforce"), m.pod("shop/web", "n", str(ADDRESS)), linux]))
    assert cluster.endpoint(ADDRESS).enrolled
    for node, enrolled in ((m.node("n", **labels), False), (linux, True)):
        assert ADDRESS in cluster.apply(read(node)).addresses
        assert cluster.endpoint(ADDRESS).enrolled == enrolled


def test_pods_that_the_same_policies_select_share_one_list_of_them():
    pods = [m.pod(f"shop/{name}", app=app) for name, app in (("a", "web"), ("b", "web"), ("c", "db"))]
    cluster = m.cluster_of(m.namespace("shop"), *pods, m.network_policy("shop/in", "web"))

    def tiers(name):
        return cluster.policies_for(cluster.endpoint(cluster.get(Pod, "shop", name).addresses[0]))

    before = tiers("a")
    assert tiers("b") is before
    assert (len(list(policies_of(before))), list(policies_of(tiers("c")))) == (1, [])
    cluster.apply_all([changed := read(m.network_policy("shop/in", "web", ingress=[{}]))])
    assert list(policies_of(tiers("b"))) == [changed] != list(policies_of(before))
