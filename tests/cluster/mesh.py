"""Watchword on a real cluster, with the lab tests' ways of opening sockets in pods."""

import json
import subprocess
import sys
from contextlib import contextmanager, suppress
from glob import glob
from ipaddress import ip_address
from pathlib import Path

from tests import manifests as m
from tests.cluster.harness.cluster import BUSYBOX
from tests.lab.site import PROGRAMS, Site, eventually

CHART = m.ROOT / "deploy/chart"
RELEASE = ("watchword", CHART, "-n", "watchword")
VALUES = ("--set", "image=localhost/watchword:dev", "--set", "podNetworks={10.244.0.0/16}")
SLOW = 120  # for whatever waits on a kubelet or a controller


def pod(name, node, command=None, app=None, **container):
    """A pod with a ServiceAccount of its own name. Unless given a command, it does nothing."""
    short = name.partition("/")[2]
    container |= {"name": "main", "image": BUSYBOX} | ({"command": ["sh", "-c", command]} if command else {})
    spec = {
        "nodeName": node,
        "serviceAccountName": short,
        "terminationGracePeriodSeconds": 0,
        "containers": [container],
    }
    return m.document("v1", "ServiceAccount", name), m.document("v1", "Pod", name, {"app": app or short}, spec=spec)


class Mesh(Site):
    def __init__(self, kubernetes):
        super().__init__(self)
        self.kubernetes = kubernetes
        self.kubectl = kubernetes.kubectl
        self._places = {
            name: (kubernetes.namespace(name), ip_address(f"10.99.0.{11 + number}"))
            for number, name in enumerate(kubernetes.nodes)
        }

    def install(self, *values):
        options = "--create-namespace", "--wait", "--timeout", f"{SLOW}s"
        self.kubernetes.helm("install", *RELEASE, *VALUES, *values, *options)

    def watchword(self, *arguments, stdin=None, check=True):
        """The command, as the cluster's administrator would run it."""
        return self.kubernetes.on("cp", sys.executable, "-m", "watchword", *arguments, stdin=stdin, check=check)

    def roots(self):
        return self.kubernetes.get("configmap", "-n", "watchword", "watchword-trust-bundle")["data"]["ca.crt"]

    def add_outside_host(self, address):
        """Beside the API server, which is the nodes' router."""
        self.kubernetes.on("cp", "ip", "address", "replace", address, "dev", "lo")
        self._places[address] = self.kubernetes.namespace("cp"), ip_address(address)

    def open_socket(self, target, *arguments):
        return self._place(target)[0].socket(*arguments)

    def address(self, target, version=None):
        return ip_address(target) if target[0].isdigit() else self._place(target)[1]

    def is_open(self, source, destination, port):
        """A quick look, to wait on. Its connections are never accepted, so use the port for nothing else."""
        self.listen(destination, port)
        return self.dial(source, destination, port, 0.3) == "connected"

    def start(self, namespace, mesh, *documents):
        """Make a namespace with these objects, and wait for its pods to run."""
        self.kubernetes.apply(m.namespace(namespace, mesh), *documents)
        self.wait_for_pods(namespace)

    def wait_for_pods(self, namespace):
        def running():
            return all(each["status"]["phase"] == "Running" for each in self.pods(namespace))

        eventually(running, SLOW)

    def wait_for_record(self, namespace):
        """Wait until the issuer has said what period the namespace's flow record covers. Until then, `flows` warns."""
        eventually(lambda: "coverage" in str(self.kubernetes.get("namespacereports", "-n", namespace)["items"]), SLOW)

    def pods(self, namespace):
        return self.kubernetes.get("pods", "-n", namespace)["items"]

    def restarts(self, namespace):
        return sum(each["restartCount"] for pod in self.pods(namespace) for each in pod["status"]["containerStatuses"])

    def enrol(self, namespace, mesh):
        self.kubectl("label", "--overwrite", "namespace", namespace, f"watchword.dev/mesh={mesh}")

    def cluster_ip(self, service):
        namespace, _, name = service.partition("/")
        return self.kubernetes.get("service", "-n", namespace, name)["spec"]["clusterIP"]

    def own_pod(self, node, program):
        [name] = [
            each["metadata"]["name"]
            for each in self.pods("watchword")
            if each["spec"]["nodeName"] == node and each["metadata"]["name"].startswith(f"watchword-{program}")
        ]
        return name

    def logs(self, event=None, **fields):
        """Of every agent, relay and issuer."""
        texts = []
        # The kubelet removes a deleted pod's logs at any moment. `Path.glob` would then raise, and `glob` does not.
        for name in glob(f"{self.kubernetes.directory}/*/var/log/pods/watchword_*/*/*.log"):  # noqa: PTH207
            with suppress(FileNotFoundError):
                texts += (line.split(" ", 3)[3] for line in Path(name).read_text().split("\n")[:-1])
        lines = (json.loads(text) if text.startswith("{") else {"event": "not JSON", "text": text} for text in texts)
        return [each for each in lines if event in (None, each["event"]) and fields.items() <= each.items()]

    def signal(self, node, program, name):
        """The node has its own process numbers, so only this cluster's processes can match."""
        self.kubernetes.on(node, "pkill", f"-{name}", "-f", f"^[^ ]*python.*watchword {program} ")

    def relays(self, node):
        """The process numbers of the node's relays."""
        return self.kubernetes.on(node, "pgrep", "-x", "watchword-relay", check=False).stdout.split()

    @contextmanager
    def agent_frozen(self, node):
        self.signal(node, "agent", "STOP")
        try:
            yield
        finally:
            self.signal(node, "agent", "CONT")

    def in_pod(self, name, *command):
        namespace = self._place(name)[0]
        with namespace.entered():
            return subprocess.run(command, text=True, capture_output=True, check=True, env=PROGRAMS).stdout

    def _place(self, target):
        if target not in self._places:
            namespace, _, name = target.partition("/")
            address = self.kubernetes.get("pod", "-n", namespace, name)["status"]["podIP"]
            self._places[target] = self.kubernetes.pod_namespace(target), ip_address(address)
        return self._places[target]
