"""The request rate between two pods of one node, as a ratio to that on another. The two nodes take turns."""

import math
import signal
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
from bench.scale.manifests import Json
from bench.scale.population import HTTP_PORT, Pod
from bench.scale.rig import Rig
from bench.scale.traffic import Pair

_WRK_ROUNDS, _TURNS_PER_ROUND, _TURN_SECONDS, _WARM_UP_SECONDS = 80, 10, 0.05, 0.25
_PING_PONG_TURNS, _ROUND_TRIPS_PER_TURN = 40, 500
_START_ATTEMPTS, _POLL_INTERVAL = 500, 0.02


def wrk_ratio(rig: Rig, baseline: Rig, pods: Sequence[Pod]) -> Json:
    """The load of the measure `requests`: wrk against nginx. Returns the mean of the rounds, and its standard error.

    The machine's speed drifts from second to second, so the turns are short. And one nginx can be a few percent faster
    than the next for as long as it lives, so each round has new processes.
    """
    ratios = []
    for number in range(_WRK_ROUNDS):
        nodes = (rig, baseline) if number % 2 else (baseline, rig)
        with _load_on(nodes[0], pods) as first, _load_on(nodes[1], pods) as second:
            for load in (first, second) * _TURNS_PER_ROUND:
                load.take_turn()
            ratios.append(first.rate() / second.rate() if nodes[0] is rig else second.rate() / first.rate())
    return {"mean": statistics.mean(ratios), "error": statistics.stdev(ratios) / math.sqrt(len(ratios))}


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


class _Load:
    """A wrk that is stopped between its turns, and the nginx that counts its requests."""

    def __init__(self, wrk: subprocess.Popen[str], nginx: Nginx) -> None:
        self._wrk, self._nginx, self._seconds = wrk, nginx, 0.0
        time.sleep(_WARM_UP_SECONDS)
        wrk.send_signal(signal.SIGSTOP)
        self._requests_before = nginx.counters().requests

    def take_turn(self) -> None:
        began = time.perf_counter()
        self._wrk.send_signal(signal.SIGCONT)
        time.sleep(_TURN_SECONDS)
        self._wrk.send_signal(signal.SIGSTOP)
        self._seconds += time.perf_counter() - began

    def rate(self) -> float:
        counters = self._nginx.counters()
        if counters.open_connections != REQUEST_CONNECTIONS or counters.accepted_connections > REQUEST_CONNECTIONS + 1:
            raise BenchError(f"wrk has not kept its {REQUEST_CONNECTIONS} connections: {counters}")
        return (counters.requests - self._requests_before) / self._seconds


@contextmanager
def _load_on(rig: Rig, pods: Sequence[Pod]) -> Iterator[_Load]:
    client, server = pods
    command = ["wrk", "--threads=1", "--duration=60", f"--connections={REQUEST_CONNECTIONS}"]
    command.append(f"http://{server.address}:{HTTP_PORT}/")
    with _nginx_in(rig, server) as nginx:
        with rig.namespaces[client].entered():
            wrk = subprocess.Popen(command, env=programs.environment(), text=True, stdout=subprocess.DEVNULL)
        with wrk:
            try:
                yield _Load(wrk, nginx)
            finally:
                wrk.kill()


@contextmanager
def _nginx_in(rig: Rig, pod: Pod) -> Iterator[Nginx]:
    with tempfile.TemporaryDirectory(prefix="watchword-nginx-") as directory:
        nginx = Nginx(Path(directory), HTTP_PORT)
        with rig.namespaces[pod].entered():
            process = subprocess.Popen(nginx.command, env=programs.environment())
        with process:
            try:
                _wait_until_serving(nginx)
                yield nginx
            finally:
                process.kill()


def _wait_until_serving(nginx: Nginx) -> None:
    for _ in range(_START_ATTEMPTS):
        with suppress(OSError):
            nginx.counters()
            return
        time.sleep(_POLL_INTERVAL)
    raise BenchError("nginx did not start")
