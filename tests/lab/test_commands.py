"""The lab and `verify --live` as a user runs them."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from policy.ports import Protocol
from tests import manifests as m
from tests.lab.site import CLIENT, PROGRAMS, SERVER, Site, eventually, talks, two_pods
from tests.platforms import every_platform
from watchword.analysis.ends.resolver import flow_between
from watchword.errors import WatchwordError
from watchword.lab.client import Lab
from watchword.verify.expectations import Expectation
from watchword.verify.live import probe

SHOP = m.ROOT / "examples/shop"
WATCHWORD = [sys.executable, "-P", "-m", "watchword"]
UPSTREAM_SAMPLE = [
    "anp-AdminNetworkPolicyEgressSCTP-01",
    "anp-AdminNetworkPolicyIngressNamedPort-01",
    "cnp-CNPAdminTierEgressNodePeers-01",
    "cnp-CNPBaselineTierEgressInlineCIDRPeers-04",
    "e2e-stacked-01",
    "analyzer-anp-anp_test_9",
    "recipe-08-allow-external-traffic",
]
CONNECT = "import socket; socket.create_connection(('10.244.2.10', 8080), 5)"
SERVE = "import socket, time; s = socket.create_server(('', 8080)); print('up', flush=True); time.sleep(120)"


def watchword(*arguments, stdin=""):
    return subprocess.run([*WATCHWORD, *map(str, arguments)], input=stdin, text=True, capture_output=True, env=PROGRAMS)


def machine_network():
    commands = (
        "ip -o link",
        "ip route show table all",
        "ip rule",
        "nft -s list ruleset",
        "ip netns",
        "cat /proc/sys/net/ipv4/ip_forward",
    )
    return [subprocess.run(each.split(), capture_output=True, env=PROGRAMS).stdout for each in commands]


@pytest.fixture
def names():
    names = [f"test-{os.getpid()}-{number}" for number in range(2)]
    yield names
    for name in names:
        watchword("lab", "down", "--name", name)


def test_a_lab_from_up_to_down(names):
    def lab(command, *arguments, stdin=""):
        return watchword("lab", command, "--name", names[0], *arguments, stdin=stdin)

    def web_reaches_api():
        return lab("exec", "shop/web", "--", sys.executable, "-c", CONNECT).returncode == 0

    before = machine_network()
    up = lab("up", "-f", SHOP, "-o", "json")
    assert {"name": "node-a", "addresses": ["172.18.0.2"]} in json.loads(up.stdout)["nodes"]
    assert "already up" in lab("up", "-f", SHOP).stderr
    assert watchword("lab", "--name", names[1], "up", "-f", SHOP / "workloads.yaml").returncode == 0

    result = lab("exec", "shop/db", "--", "sh", "-c", "cat; pwd >&2; exit 7", stdin="through")
    assert (result.returncode, result.stdout, result.stderr.strip()) == (7, "through", str(Path.cwd()))
    for target, address in (("shop/db", "10.244.1.11"), ("node-b", "172.18.0.3"), ("198.51.100.1", "198.51.100.1")):
        assert f"inet {address}/32" in lab("exec", target, "--", "ip", "address").stdout
    assert lab("exec", "shop/db", "--", "no-such-program").returncode == 127
    assert [lab("exec", target, "--", "true").returncode for target in ("shop/nobody", "127.0.0.1")] == [2, 2]

    command = [*WATCHWORD, "lab", "exec", "--name", names[0], "shop/api", "--", sys.executable, "-c", SERVE]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        assert server.stdout.readline() == b"up\n"
        assert web_reaches_api()
        assert json.loads(lab("logs", "node-b").stdout.splitlines()[-1])["rule"] == "web"
        assert lab("apply", "-f", SHOP / "workloads.yaml").returncode == 0
        assert not web_reaches_api()
        for bad in (m.network_policy("shop/p", ingres=[]), m.pod("shop/twin", "node-a", "10.244.1.10")):
            assert lab("apply", "-f", SHOP, "-f", "-", stdin=json.dumps(bad)).returncode == 2
            assert not web_reaches_api()
        assert lab("apply", "-f", SHOP).returncode == 0
        assert web_reaches_api()

        assert machine_network() == before
        assert lab("down").returncode == 0
        assert server.wait(15) == -signal.SIGKILL
    assert "is not up" in lab("logs", "node-a").stderr
    assert watchword("lab", "exec", "--name", names[1], "shop/web", "--", "true").returncode == 0


def test_agents_end_with_a_killed_supervisor_and_the_name_can_be_used_again(names):
    assert watchword("lab", "up", "--name", names[0], "-f", SHOP).returncode == 0
    site = Site(Lab(names[0]))
    agent = Path(f"/proc/{site.agent_pid('node-a')}")
    os.kill(int((agent / "stat").read_text().split()[3]), signal.SIGKILL)
    eventually(lambda: not (agent / "ns/net").exists())
    assert watchword("lab", "up", "--name", names[0], "-f", SHOP).returncode == 0


def test_an_agent_keeps_its_state_when_its_files_turn_bad(site):
    site.expect_error("manifests refused", node="node-b")
    site.apply(*two_pods("enforce"))
    (site.agent_directory("node-b").parent / "manifests.json").write_text("{")
    os.kill(site.agent_pid("node-b"), signal.SIGHUP)
    assert "not valid YAML" in eventually(lambda: site.logs("manifests refused"))[0]["reason"]
    assert site.is_refused()
    site.apply(*two_pods())
    assert site.works()


@pytest.mark.parametrize(
    ("own", "options"),
    [
        (True, ""),
        pytest.param(False, "", marks=every_platform),
        (False, "--mesh audit"),
        (True, "--datapath redirect"),
    ],
)
def test_a_sample_of_the_cases_is_right_live(own, options):
    folders = m.OWN_CASES if own else [m.shared("cases") / name for name in UPSTREAM_SAMPLE]
    result = watchword("verify", "--live", *options.split(), *folders)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"in {len(folders)} cases checked with real packets" in result.stdout


def test_live_verification_reports_what_the_packets_did(site):
    """The lab runs one state and the expectations follow another, so that each check must fail."""

    def found(running, believed, protocol=Protocol.TCP):
        site.apply(*running)
        cluster = m.cluster_of(*believed)
        flow = flow_between(cluster, CLIENT, SERVER, protocol, 80)
        allowed = m.decision(believed, CLIENT, SERVER).allowed
        [result] = probe(site.lab, cluster, [Expectation(0, CLIENT, SERVER, flow, allowed, None)])
        assert not result.matches
        return result.found

    silent = [*two_pods(), m.network_policy("shop/deny")]
    assert found(two_pods(None), two_pods()) == "allow, no mTLS"
    assert found(two_pods(), two_pods(None)) == "allow, mTLS"
    assert found(two_pods("enforce"), two_pods()) == "deny, refused"
    assert found(two_pods("enforce"), silent) == "deny, refused (the policies say: deny, silent)"
    assert {found(two_pods(), silent, protocol)[:5] for protocol in Protocol} == {"allow"}


def test_a_node_can_come_and_go(site):
    site.apply(*two_pods())
    ends = site.connect()
    site.apply(*two_pods(), m.node("node-c", networks=["10.9.0.0/24"]), m.pod("shop/third", "node-c"))
    assert site.works("shop/third")
    assert site.works(destination="shop/third")
    site.apply(*two_pods())
    assert talks(*ends)
    with pytest.raises(WatchwordError, match="no node node-c"):
        site.lab.log_path("node-c")


def test_the_demo_observes_all_six_things():
    result = subprocess.run([sys.executable, m.ROOT / "examples/demo.py"], text=True, capture_output=True)
    assert (result.returncode, result.stdout.count("\nok  ")) == (0, 6), result.stdout + result.stderr
