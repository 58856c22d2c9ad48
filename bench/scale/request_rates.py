"""The request rate between two pods of one node, as a ratio to that on another. The two nodes take turns."""

import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from bench import programs
from bench.errors import BenchError
from bench.loads import REQUEST_CONNECTIONS
from bench.nginx import Nginx
from bench.outputs import read_wrk
from bench.scale.population import HTTP_PORT, Pod
from bench.scale.rig import Rig
from bench.scale.traffic import Pair

_WRK_TURNS, _PING_PONG_TURNS, _ROUND_TRIPS_PER_TURN = 40, 40, 500
_START_ATTEMPTS, _POLL_INTERVAL = 500, 0.02


def wrk_ratio(rig: Rig, baseline: Rig, pods: Sequence[Pod]) -> float:
    """The load of the measure `requests`: wrk against nginx, for a second in each turn."""
    client, server = pods
    command = ["wrk", "--threads=1", "--duration=1", f"--connections={REQUEST_CONNECTIONS}"]
    command.append(f"http://{server.address}:{HTTP_PORT}/")

    def requests(node: Rig) -> int:
        with node.namespaces[client].entered():
            return read_wrk(subprocess.check_output(command, env=programs.environment(), text=True, timeout=30))

    with _nginx_in(rig, server), _nginx_in(baseline, server):
        return statistics.median(requests(rig) / requests(baseline) for _ in range(_WRK_TURNS))


def ping_pong_ratio(rig: Rig, baseline: Rig, pods: Sequence[Pod]) -> float:
    """1 KiB each way on one connection. With no application and no scheduler, a packet's cost weighs the most here."""

    def seconds(near: socket.socket, far: socket.socket) -> float:
        began = time.perf_counter()
        for sender, receiver in ((near, far), (far, near)) * _ROUND_TRIPS_PER_TURN:
            sender.sendall(bytes(1024))
            receiver.recv(1024, socket.MSG_WAITALL)
        return time.perf_counter() - began

    def connect(node: Rig) -> tuple[socket.socket, socket.socket]:
        with closing(Pair.of(node, pods)) as pair, pair.client.entered():
            return pair.connect()

    measured, compared = connect(rig), connect(baseline)
    return statistics.median(seconds(*compared) / seconds(*measured) for _ in range(_PING_PONG_TURNS))


@contextmanager
def _nginx_in(rig: Rig, pod: Pod) -> Iterator[None]:
    with tempfile.TemporaryDirectory(prefix="watchword-nginx-") as directory:
        nginx = Nginx(Path(directory), HTTP_PORT)
        with rig.namespaces[pod].entered():
            process = subprocess.Popen(nginx.command, env=programs.environment())
        with process:
            try:
                _wait_until_serving(nginx)
                yield
            finally:
                process.kill()


def _wait_until_serving(nginx: Nginx) -> None:
    for _ in range(_START_ATTEMPTS):
        with suppress(OSError):
            nginx.counters()
            return
        time.sleep(_POLL_INTERVAL)
    raise BenchError("nginx did not start")
