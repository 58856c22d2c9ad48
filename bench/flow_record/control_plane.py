"""A real API server with the chart installed, the issuer beside it, and what they have cost so far."""

import http.client
import json
import os
import socket
import ssl
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

import msgspec
import yaml
from prometheus_client.parser import text_string_to_metric_families

from bench import processes
from bench.errors import BenchError
from tests.cluster.harness.cluster import CONTROL_PLANE, Cluster
from watchword.kube.api import Json

_CHART = Path(__file__).parents[2] / "deploy/chart"
_SERVER, _ETCD = ("10.99.0.1", 6443), ("127.0.0.1", 2379)  # in the control plane's own network namespace
_RESOURCES = ("flowreports", "flowrecords", "namespacereports", "events")
_AGENT = "system:serviceaccount:watchword:watchword-agent"
_NODE_OF_TOKEN = "Impersonate-Extra-authentication.kubernetes.io%2fnode-name"


class Totals(NamedTuple):
    """Counters that only rise. The CPU times are in seconds."""

    time: float
    reads: float
    writes: float
    events: float  # those of the writes that are Events
    etcd_bytes: float  # of every key and value that etcd has been given
    server_cpu: float
    etcd_cpu: float
    issuer_cpu: float


class ControlPlane:
    """Each thread that uses it gets a connection of its own."""

    def __init__(self, cluster: Cluster, resources: ExitStack) -> None:
        self._cluster = cluster
        self._resources = resources
        self._namespace = cluster.namespace(CONTROL_PLANE)
        self._local = threading.local()
        self._tls = ssl.create_default_context(cafile=cluster.directory / "pki/ca.crt")
        self._tls.load_cert_chain(cluster.directory / "pki/admin.crt", cluster.directory / "pki/admin.key")
        self._issuer_pid = 0

    def call(self, method: str, path: str, body: object = None, *, as_agent_of: str = "") -> Json | None:
        """Returns None if the object does not exist. An agent's request meets the chart's roles and admission."""
        headers = {"Impersonate-User": _AGENT, _NODE_OF_TOKEN: as_agent_of} if as_agent_of else {}
        status, data = self._send(method, path, msgspec.json.encode(body) if body else None, headers)
        if status == HTTPStatus.NOT_FOUND and method == "GET":
            return None
        if status >= HTTPStatus.MULTIPLE_CHOICES:
            raise (ConflictError if status == HTTPStatus.CONFLICT else BenchError)(f"{method} {path}: {data[:300]!r}")
        return msgspec.json.decode(data, type=Json)

    def start_issuer(self) -> None:
        """With the chart's permissions, and the default settings."""
        directory = self._cluster.directory
        config = yaml.safe_load((directory / "pki/admin.conf").read_text())
        token = self._cluster.kubectl("create", "token", "-n", "watchword", "watchword-issuer").stdout
        config["users"][0]["user"] = {"token": token.strip()}
        (directory / "issuer.conf").write_text(json.dumps(config))
        command = [sys.executable, "-m", "watchword", "issuer", f"--kubeconfig={directory / 'issuer.conf'}"]
        environment = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
        with self._namespace.entered(), (directory / "log/issuer.log").open("w") as log:
            issuer = self._resources.enter_context(subprocess.Popen(command, stdout=log, env=environment))
        self._resources.callback(issuer.terminate)
        self._issuer_pid = issuer.pid

    def issuer_memory(self) -> int:
        return processes.resident_bytes(self._issuer_pid)

    def totals(self) -> Totals:
        with closing(http.client.HTTPConnection(*_ETCD)) as connection:
            connection.sock = self._connect(_ETCD)
            connection.request("GET", "/metrics")
            etcd = connection.getresponse().read()
        server = self._send("GET", "/metrics", None, {})[1]
        requests = [
            (labels["verb"] in ("GET", "LIST", "WATCH"), labels["resource"], count)
            for labels, count in _samples(server, "apiserver_request_total")
            if labels["resource"] in _RESOURCES
        ]
        return Totals(
            time=time.monotonic(),
            reads=sum(count for is_read, _, count in requests if is_read),
            writes=sum(count for is_read, _, count in requests if not is_read),
            events=sum(count for is_read, resource, count in requests if resource == "events" and not is_read),
            etcd_bytes=_value(etcd, "etcd_debugging_mvcc_total_put_size_in_bytes"),
            server_cpu=_value(server, "process_cpu_seconds_total"),
            etcd_cpu=_value(etcd, "process_cpu_seconds_total"),
            issuer_cpu=processes.cpu_seconds(self._issuer_pid),
        )

    def _send(self, method: str, path: str, body: bytes | None, headers: dict[str, str]) -> tuple[int, bytes]:
        if not hasattr(self._local, "connection"):
            connection = self._resources.enter_context(closing(http.client.HTTPConnection(*_SERVER)))
            connection.auto_open = False  # a new connection would start from the machine's own network
            connection.sock = self._tls.wrap_socket(self._connect(_SERVER), server_hostname=_SERVER[0])
            self._local.connection = connection
        self._local.connection.request(method, path, body, headers | {"Content-Type": "application/json"})
        response = self._local.connection.getresponse()
        return response.status, response.read()

    def _connect(self, address: tuple[str, int]) -> socket.socket:
        sock: socket.socket = self._namespace.socket(socket.AF_INET, socket.SOCK_STREAM)
        sock.settimeout(60)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.connect(address)
        return sock


class ConflictError(BenchError):
    """The object has changed since it was read."""


@contextmanager
def control_plane() -> Iterator[ControlPlane]:
    with Cluster(nodes=()) as cluster, ExitStack() as resources:
        cluster.helm("install", "watchword", _CHART, "-n", "watchword", "--create-namespace")
        cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
        cluster.stop_controller_manager()
        yield ControlPlane(cluster, resources)


def _samples(page: bytes, name: str) -> list[tuple[dict[str, str], float]]:
    """Only the metric's own lines are parsed, since the API server's page has tens of thousands."""
    lines = "".join(line for line in page.decode().splitlines(keepends=True) if line.startswith(name))
    return [(each.labels, each.value) for family in text_string_to_metric_families(lines) for each in family.samples]


def _value(page: bytes, name: str) -> float:
    [(_, value)] = _samples(page, name)
    return value
