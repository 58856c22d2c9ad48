"""docs/adoption.md, by its own commands; and what else `watchword flows` does only on a cluster."""

import json
import re
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor

from tests import manifests as m
from tests.cluster.harness.cluster import BUSYBOX
from tests.cluster.mesh import SLOW
from tests.cluster.operation.outside_world import outside_world, use_the_resolver
from tests.cluster.operation.steps import allow, pair
from tests.lab.site import eventually, talks, udp
from tests.platforms import ALL_PLATFORMS


class Guide:
    """Types the guide's commands in their order. Each must end as the guide says, and print what it shows."""

    def __init__(self, mesh, folder):
        blocks = re.findall(r"```console\n(.*?)```", (m.ROOT / "docs/adoption.md").read_text(), re.DOTALL)
        self.remaining = re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", "".join(blocks), re.MULTILINE)
        self.unshown = []  # rows that the guide tells of in words, since they come only now and then
        self._mesh = mesh
        self._setup = f"""
            set -o pipefail; exec 2>&1; cd {shlex.quote(str(folder))}; export KUBECACHEDIR=$PWD/cache
            watchword() {{ PYTHONPATH={shlex.quote(str(m.ROOT))} {shlex.quote(sys.executable)} -m watchword "$@"; }}
        """
        (folder / "examples").symlink_to(m.ROOT / "examples")

    def type(self, command):
        return self._mesh.kubernetes.on("cp", "bash", "-c", self._setup + command, check=False)

    def follow_through(self, words):
        """Up to the next command that has these words. Returns that command, and its output."""
        while True:
            command, shown = self.remaining.pop(0)
            result = self.type(command)
            print(f"$ {command}\n{result.stdout}")
            assert result.returncode == command.endswith("# exits 1")
            if shown:
                printed, (start, more, _) = steady(result.stdout), steady(shown).partition(" ...")
                for row in self.unshown:
                    printed = printed.replace(f"{row} ", "")
                assert (printed[: len(start)] if more else printed) == start
            if words in command:
                return command, result.stdout


def steady(output):
    """Without what differs from run to run: periods, counts, times, addresses, and so the columns' widths."""
    varying = r"^note: .*|(>=)?\d+ +\d+[sm]\b|\d+(?= ok)|10\.96\.[\d.]+| \(203\.0\.113\.\d+(, \+\d+)?\)|─+"
    return " ".join(re.sub(varying, "", output, flags=re.MULTILINE).split())


def test_the_guide_reaches_enforce_with_no_failed_request_and_the_intruder_is_refused(mesh, tmp_path):
    for node in mesh.kubernetes.nodes:
        mesh.kubernetes.on(node, "ctr", "-n", "k8s.io", "images", "tag", BUSYBOX, "docker.io/library/busybox:1.37")
    guide = Guide(mesh, tmp_path)

    def requests():
        return mesh.kubectl("logs", "-n", "store", "deployment/shopper").stdout.split()

    def shopper_goes_on():
        before = len(requests())
        eventually(lambda: len(requests()) > before + 3, SLOW)

    def received():
        lines = mesh.logs("connection", direction="ingress")
        return [each for each in lines if each["destination"]["pod"].startswith("store/")]

    guide.follow_through("wait")
    mesh.wait_for_pods("store")
    mesh.wait_for_record("store")
    shopper_goes_on()
    intrusion, _ = guide.follow_through("exec intruder")

    guide.follow_through("mesh=audit")
    eventually(lambda: len({each["destination"]["identity"] for each in received()}) == 4, SLOW)
    shopper_goes_on()
    # A request that was under way when the label came is rightly logged as plaintext. No later one may be.
    for line in received():
        if line["protocol"] == "TCP" and not line["mtls"]:
            assert line.get("predates_enrolment"), line
            source, target = (line[end]["identity"].partition("/ns/")[2] for end in ("source", "destination"))
            port = line["destination"]["port"]
            guide.unshown.append(f"{source} {target} {port}/TCP no ingress would be denied default")
    guide.follow_through("watchword flows")

    _, changes = guide.follow_through("watchword diff")
    assert re.search(r"closes +store/deploy/api +store/deploy/db +all but 5984/TCP", changes)
    guide.follow_through("kubectl apply")
    eventually(lambda: len({each["policy"] for each in received()} - {None}) == 3, SLOW)
    assert guide.type(intrusion).stdout == "12 apples\n"  # neither mTLS nor the Allows keep it out

    guide.follow_through("mesh=enforce")
    eventually(lambda: guide.type(intrusion).returncode, SLOW)
    [collector] = [each["metadata"]["name"] for each in mesh.pods("store") if "logs-" in each["metadata"]["name"]]
    syslog = udp(mesh, f"store/{collector}", 5514)
    assert b"sold" in syslog.recv(1000)
    shopper_goes_on()
    guide.follow_through("watchword explain")
    guide.follow_through("logs deployment/shopper")
    assert set(requests()) == {"ok"}
    assert "egress.yaml" in guide.remaining[0][0]
    if ALL_PLATFORMS:
        close_egress(mesh, guide)
        shopper_goes_on()
        assert set(requests()) == {"ok"}
        assert guide.remaining == []
    mesh.kubectl("delete", "namespace", "store", "--wait=false")


def close_egress(mesh, guide):
    """The rest of the guide, while example.com gets a new address every second."""

    def payments():
        return mesh.kubectl("logs", "-n", "store", "deployment/checkout").stdout.split()

    def checkout_goes_on():
        before = len(payments())
        eventually(lambda: len(payments()) > before + 2, SLOW)

    def sent():
        return [
            each for each in mesh.logs("connection", direction="egress") if each["source"]["pod"].startswith("store/")
        ]

    with outside_world(mesh, "example.com", "kubernetes.io"):
        guide.follow_through("egress.yaml")
        eventually(sent, SLOW)
        guide.follow_through("checkout.yaml")
        use_the_resolver(mesh, "store", "deployment/checkout")
        checkout_goes_on()
        eventually(lambda: any(each["destination"]["port"] == 5514 for each in sent()), SLOW)
        guide.follow_through("watchword flows")

        guide.follow_through("kubectl apply")
        checkout_goes_on()
        stray = next(command for command, _ in guide.remaining if "kubernetes.io" in command)
        assert guide.type(stray).stdout == "paid\n"

        guide.follow_through("Enforce")
        eventually(lambda: guide.type(stray).returncode, SLOW)
        checkout_goes_on()
        guide.follow_through("logs deployment/checkout")
        assert set(payments()) == {"ok"}
        enforced = [each for each in sent() if each["destination"].get("name") == "example.com"][-3:]
        assert len({each["destination"]["address"] for each in enforced}) == 3


def test_deleting_an_agents_pod_loses_no_connection_and_following_goes_on_with_no_repeat(mesh, tmp_path):
    client, server = pair(mesh, "followed", "enforce", allow("followed", "client", ports=[{"port": 7000}]))
    printed, pid = tmp_path / "printed", tmp_path / "pid"
    printed.touch()
    script = f'echo $$ >{pid}; exec env --default-signal=INT "$@" >{printed}'
    command = sys.executable, "-m", "watchword", "flows", "--follow", "-n", "followed", "--node", "b", "-o", "json"

    def lines():
        return [json.loads(line) for line in printed.read_text().split("\n")[:-1]]

    def ports():
        return [line["destination"]["port"] for line in lines()]

    assert mesh.is_refused(client, server, 7001)
    with ThreadPoolExecutor() as threads:
        following = threads.submit(mesh.kubernetes.on, "cp", "sh", "-c", script, "-", *command, check=False)
        try:
            eventually(lambda: ports() or following.done(), SLOW)
            assert mesh.is_refused("a", server, 7002)
            eventually(lambda: 7002 in ports(), SLOW)
            stream = mesh.connect(client, server, 7000)
            eventually(lambda: 7000 in ports(), SLOW)
            mesh.kubectl("delete", "pod", "-n", "watchword", mesh.own_pod("b", "agent"))
            mesh.kubectl("rollout", "status", "-n", "watchword", "daemonset/watchword-agent")
            assert talks(*stream)
            assert len(mesh.relays("b")) == 1
            assert mesh.is_refused(client, server, 7003)
            eventually(lambda: 7003 in ports(), SLOW)
        finally:
            mesh.kubernetes.on("cp", "kill", "-INT", pid.read_text().strip(), check=False)
    assert ports() == [7001, 7002, 7000, 7003]
    assert lines()[1]["source"]["node"] == "a"
    assert (following.result().returncode, following.result().stderr) == (130, "")


def test_a_log_that_cannot_be_read_is_named_and_no_other(mesh):
    closed = (
        "table ip closed { chain in { type filter hook input priority 0; tcp dport 10250 reject with tcp reset; }; }"
    )
    mesh.kubernetes.on("a", "nft", "-f", "-", stdin=closed)
    try:
        result = mesh.watchword("flows", check=False)
    finally:
        mesh.kubernetes.on("a", "nft", "delete", "table", "ip", "closed")
    assert result.returncode == 1
    assert "the log of node a cannot be read" in result.stderr
    assert "node b" not in result.stderr


def test_without_permission_to_read_logs_there_is_one_sentence(mesh):
    result = mesh.watchword("flows", "--kubeconfig", mesh.kubernetes.directory / "pki/kube-scheduler.conf", check=False)
    [sentence] = result.stderr.splitlines()
    assert (result.returncode, "pods/log" in sentence) == (2, True)
