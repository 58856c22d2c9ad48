"""What `status` and the log say of pod tables."""

from contextlib import closing
from ipaddress import ip_address

import pytest

from kernel.nflog import PacketLog
from policy.nftables.flow_log import FLOW_LOG_GROUP
from tests import manifests as m
from tests.lab.other_agents import start_patched_agent
from tests.lab.pod_tables import ONLY_SERVER, STRANGER, shop
from tests.lab.site import CLIENT, SERVER, eventually, is_cut, two_pods, udp
from tests.lab.test_repair import agents_frozen
from tests.lab.test_status import cases, status
from tests.lab.wiring import condition, namespace_of


@pytest.fixture
def site(new_site):
    return new_site(datapath="redirect")


def test_status_names_what_enforces_and_the_pods_that_could_get_round_their_table(new_site):
    def pod(name, **security_context):
        document = m.pod(name, "node-a")
        document["metadata"]["annotations"] = {"k8s.v1.cni.cncf.io/networks": "storage"}
        document["spec"]["containers"][0]["securityContext"] = security_context
        return document

    site = new_site(datapath="routed")
    site.apply(
        *two_pods(None),
        pod("shop/default"),
        pod("shop/admin", capabilities={"drop": ["ALL"], "add": ["NET_ADMIN"]}),
        pod("shop/privileged", privileged=True, capabilities={"drop": ["ALL"]}),
        pod("shop/restricted", capabilities={"drop": ["ALL"]}),
    )
    assert cases(site, "get round their own pod table") == [
        "node-a: shop/admin: NET_ADMIN",
        "node-a: shop/default: NET_RAW",
        "node-a: shop/privileged: NET_ADMIN, NET_RAW",
    ]
    rows = status(site).stdout.splitlines()[2:4]
    assert [row.rpartition("  ")[2] for row in map(str.strip, rows)] == ["node table + 4 pod tables", "node table"]


def test_status_says_when_a_table_cannot_meet_new_peers_and_then_recovers(site):
    site.apply(*shop(), m.network_policy("shop/in", "server", ingress=[{"from": [{"podSelector": {}}]}]))
    site.lab.stop_agent("node-b")
    with namespace_of(site, SERVER).entered():
        squatter = PacketLog.open(FLOW_LOG_GROUP, 64, 4096)
    with closing(squatter):
        site.lab.start_agent("node-b")
        [case] = eventually(lambda: cases(site, "do not work in full"))
        assert case.startswith(f"node-b: {SERVER}: new peers are blocked")
        assert site.is_silent(STRANGER)
    eventually(lambda: not condition(site, "node-b").impaired_pod_tables.total)
    assert site.works(STRANGER)


def test_status_says_when_flows_cannot_be_reviewed_or_the_peer_limit_blocks_a_pod(site, tmp_path):
    def impairments():
        return condition(site, "node-a").impaired_pod_tables.entries.get(CLIENT, "")

    site.apply(*shop(), ONLY_SERVER)
    fault = tmp_path / "fault"
    patch = (
        "import os; from proxy.pod_tables import flows, peer_limit\n"
        "listing = flows._list_flows\n"
        f"flows._list_flows = lambda *given: os.close(-1) if os.path.exists({str(fault)!r}) else listing(*given)\n"
        "peer_limit.MAX_PEERS = 10"
    )
    start_patched_agent(site, "node-a", patch)
    ends = site.connect(version=4)
    assert not impairments()

    site.expect_error("pod flows not reviewed")
    fault.touch()
    elsewhere = [{"to": [{"podSelector": m.apps("neighbour")}]}]
    site.apply(*shop(), m.network_policy("shop/out", "client", policyTypes=["Egress"], egress=elsewhere))
    assert "denied connections may stay open" in eventually(impairments)
    scanner = udp(site, CLIENT)
    for number in range(30):  # no peer can be forgotten while the flows cannot be listed
        scanner.sendto(b"scan", (str(ip_address("10.244.2.50") + number), 9))
    eventually(lambda: "too many" in impairments())

    fault.unlink()
    eventually(lambda: "may stay open" not in impairments())
    assert is_cut(ends[0])


def test_first_packets_that_overflow_the_agents_queue_are_counted_in_the_log(site):
    site.apply(*shop(), ONLY_SERVER)
    assert site.works()
    assert not site.logs("pod table packets lost")

    scanner = udp(site, CLIENT)
    with agents_frozen(site, "node-a"):
        for _ in range(1500):
            scanner.sendto(bytes(1000), ("10.244.2.50", 9))
    [line] = eventually(lambda: site.logs("pod table packets lost", pod=CLIENT))
    assert 0 < line["packets"] < 1500
    assert site.works()
