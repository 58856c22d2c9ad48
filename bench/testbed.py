"""A client pod on one node, and a server pod that runs the standard servers on another."""

import fcntl
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Self

from bench import conntrack, processes, programs
from bench.errors import BenchError
from bench.layouts import (
    CLIENT,
    CLIENT_NODE,
    NODES,
    SERVER,
    SERVER_ADDRESS,
    SERVER_NODE,
    SERVICE_ADDRESS,
    Labs,
    Layout,
    Port,
    server_pods,
    unmeshed,
)
from bench.nginx import Counters, Nginx
from kernel import libc
from kernel.netns import NetworkNamespace
from watchword.lab.client import Lab
from watchword.lab.isolation import end_processes_in

_START_TIMEOUT = 10
_POLL_INTERVAL = 0.01
_SIOCGSKNS = 0x894C  # opens the network namespace of a socket
_LISTENING = "0A"  # in /proc/net/tcp
_SERVICE_TABLE = " lab_services"  # where the lab does what kube-proxy would
_POD_SYSCTLS = {
    # One pair of addresses opens thousands of connections a second. With TIME_WAIT, that would measure the search for
    # a free port, and each sample would depend on the minute before it.
    "ipv4/tcp_max_tw_buckets": 0,
}

Process = subprocess.Popen[str]


class Testbed:
    """The pods and nodes of one contender. With the Service, each of the server's replicas runs an nginx too."""

    def __init__(self, labs: Labs, directory: Path, *, with_service: bool) -> None:
        self.directory = directory
        self.with_service = with_service
        self.servers = server_pods(with_service)
        self.pods = [CLIENT, *self.servers]
        self.host = SERVICE_ADDRESS if with_service else SERVER_ADDRESS  # what the client wants to reach
        self._labs = labs | {CLIENT: labs[CLIENT_NODE]} | dict.fromkeys(self.servers, labs[SERVER_NODE])
        self._nginxes: list[Nginx] = []
        self._nginx_pids: list[int] = []

    @classmethod
    @contextmanager
    def started(cls, layout: Layout, *, with_service: bool = False) -> Iterator[Self]:
        """If it is unmeshed, nothing of Watchword is left in it: no capture, no node table and no agent."""
        with ExitStack() as stack:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="watchword-bench-")))
            self = cls(stack.enter_context(layout(with_service)), directory, with_service=with_service)
            self._prepare(meshed=layout is not unmeshed)
            self._start_servers(stack)
            yield self

    def counters_by_pod(self) -> list[Counters]:
        return [nginx.counters() for nginx in self._nginxes]

    def counters(self) -> Counters:
        """What nginx has served, in all the server pods together."""
        return Counters(*map(sum, zip(*self.counters_by_pod(), strict=True)))

    def tunnels_accepted(self) -> int:
        """A running count of the connections that the server pods accepted, less those that a proxy dialled there."""
        total = 0
        for pid in self._nginx_pids:
            lines = Path(f"/proc/{pid}/net/snmp").read_text().splitlines()
            names, values = (line.split() for line in lines if line.startswith("Tcp:"))
            counters = dict(zip(names, values, strict=True))
            total += int(counters["PassiveOpens"]) - int(counters["ActiveOpens"])
        return total

    def tracked_connections(self, node: str) -> int:
        return int(self.run(node, ["cat", "/proc/sys/net/netfilter/nf_conntrack_count"]))

    def forget_connections(self) -> None:
        """Tracked connections last for minutes. They would slow the next sample, or free memory in the middle of it."""
        for target in (*NODES, *self.pods):
            conntrack.flush(self.lab_of(target), target)

    def lab_of(self, target: str) -> Lab:
        return self._labs[target]

    @contextmanager
    def running(self, target: str, command: list[str], variables: Mapping[str, str] = {}) -> Iterator[Process]:
        """A program in a pod or node, with pipes to and from it. It ends with the block."""

        def move_in() -> None:
            self.lab_of(target).enter(target)
            libc.die_with_parent()

        with subprocess.Popen(
            command,
            env={**programs.environment(), **variables},
            preexec_fn=move_in,
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    @contextmanager
    def serving(
        self, target: str, command: list[str], ports: Collection[int], variables: Mapping[str, str] = {}
    ) -> Iterator[Process]:
        """A program that has begun to listen. It logs to a file, since a pipe that nobody reads would stall it."""
        log = self.log_path(target, command)
        with self.running(target, ["sh", "-c", 'exec "$@" >"$0" 2>&1', str(log), *command], variables) as process:
            deadline = time.monotonic() + _START_TIMEOUT
            while process.poll() is not None or not _listening_ports(process.pid).issuperset(ports):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise BenchError(f"{command[0]} did not start:\n{log.read_text()}")
                time.sleep(_POLL_INTERVAL)
            yield process
            if process.poll() is not None:
                raise BenchError(f"{command[0]} ended early:\n{log.read_text()}")

    def log_path(self, target: str, command: list[str]) -> Path:
        """Where `serving` keeps this command's output."""
        return self.directory / f"{Path(command[0]).name}-{Path(target).name}.log"

    def run(self, target: str, command: list[str], timeout: float = _START_TIMEOUT) -> str:
        with self.running(target, command) as process:
            return output_of(process, timeout)

    def connect(self, host: str, port: int) -> socket.socket:
        """From the client pod."""
        sock = self.lab_of(CLIENT).open_socket(CLIENT, socket.AF_INET, socket.SOCK_STREAM)
        sock.settimeout(_START_TIMEOUT)
        sock.connect((host, port))
        return sock

    def open_namespace(self, target: str) -> NetworkNamespace:
        """The network namespace of a pod or node, which the caller must close."""
        return open_namespace(self.lab_of(target), target)

    def processes_on(self, node: str) -> set[int]:
        with closing(self.open_namespace(node)) as namespace:
            return processes.in_network_namespace(namespace.inode)

    def clear_node(self, node: str) -> None:
        """Stop the node's agent, and end whatever outlives it.

        The next agent would adopt a relay that was left running. That relay would be neither fresh nor its descendant.
        """
        self.lab_of(node).stop_agent(node)
        deadline = time.monotonic() + _START_TIMEOUT
        while left := self.processes_on(node):
            if time.monotonic() > deadline:
                raise BenchError(f"the processes {sorted(left)} on {node} did not end")
            with closing(self.open_namespace(node)) as namespace:
                end_processes_in([namespace], spared=())
            time.sleep(_POLL_INTERVAL)

    def _prepare(self, *, meshed: bool) -> None:
        for node in NODES:
            self.clear_node(node)
            if not meshed:
                tables = self.run(node, ["nft", "list tables"]).splitlines()
                for table in (table for table in tables if not table.endswith(_SERVICE_TABLE)):
                    self.run(node, ["nft", f"delete {table}"])
            self.run(node, ["nft", conntrack.RULES])
        for pod in self.pods:
            for name, value in _POD_SYSCTLS.items():
                self.run(pod, ["sh", "-c", f"echo {value} >/proc/sys/net/{name}"])

    def _start_servers(self, stack: ExitStack) -> None:
        for pod in self.servers:
            directory = self.directory / Path(pod).name
            directory.mkdir()
            nginx = Nginx(directory, Port.HTTP)
            self._nginxes.append(nginx)
            self._nginx_pids.append(stack.enter_context(self.serving(pod, nginx.command, [Port.HTTP])).pid)
        for port, command in {
            Port.IPERF: ["iperf3", "--server", f"--port={Port.IPERF}"],
            Port.SOCKPERF: ["sockperf", "server", "--tcp", f"--port={Port.SOCKPERF}"],
            Port.ECHO: programs.own("echo", "serve", Port.ECHO),
        }.items():
            stack.enter_context(self.serving(SERVER, command, [port]))


def open_namespace(lab: Lab, target: str) -> NetworkNamespace:
    with lab.open_socket(target, socket.AF_INET, socket.SOCK_DGRAM) as sock:
        descriptor = fcntl.ioctl(sock, _SIOCGSKNS)
    try:
        return NetworkNamespace(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


def output_of(process: Process, timeout: float) -> str:
    """Raises unless the program succeeds in time."""
    try:
        output, _ = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        raise BenchError(f"{process.args!s} did not finish in {timeout:g} s") from None
    if process.returncode:
        raise BenchError(f"{process.args!s} ended with status {process.returncode}:\n{output}")
    return output


def _listening_ports(pid: int) -> set[int]:
    """In the process's network namespace."""
    try:
        tables = [each.read_text() for each in Path(f"/proc/{pid}/net").glob("tcp*")]
    except OSError:  # it has just ended
        return set()
    rows = (line.split() for table in tables for line in table.splitlines()[1:])
    return {int(local.partition(":")[2], 16) for _, local, _, state, *_ in rows if state == _LISTENING}
