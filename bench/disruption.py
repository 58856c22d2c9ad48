"""What a connection feels of trouble nearby: a neighbour that floods the agents, and a hand-over."""

import socket
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

from bench.agents import agents
from bench.errors import BenchError
from bench.holder import exchange
from bench.layouts import CLIENT, NODES, SERVER_ADDRESS, Port, meshed
from bench.testbed import Testbed

_FLOOD, _FLOOD_AT_ONCE = 20_000, 256
_QUIET_SECONDS, _PROBE_INTERVAL = 3, 0.01
_SLOWDOWN_TARGET = 3
_CONNECTIONS, _BUSY, _HAND_OVERS = 1000, 64, 10
_PAUSE_TARGET = 250
_LONGEST_LOAD, _MOST_PROBES = 120, 8000

_NEIGHBOUR, _ITS_SERVER, _ITS_ADDRESS = "quiet/client", "quiet/server", "10.244.2.11"


def _pod(name: str, node: str, address: str) -> dict[str, Any]:
    spec = {"nodeName": node, "serviceAccountName": name, "containers": [{"name": "main"}]}
    status = {"phase": "Running", "podIPs": [{"ip": address}]}
    metadata = {"namespace": "quiet", "name": name}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec, "status": status}


_NEIGHBOURS = [
    {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "quiet", "labels": {"watchword.dev/mesh": "audit"}}},
    _pod("client", NODES[0], "10.244.1.11"),
    _pod("server", NODES[1], _ITS_ADDRESS),
]


def measure() -> dict[str, float]:
    """Times are in milliseconds."""
    with Testbed.started(meshed) as testbed, agents(testbed, cold=False):
        lab = testbed.lab_of(CLIENT)
        lab.apply([*lab.describe().documents, *_NEIGHBOURS])
        return _neighbour(testbed) | _hand_overs(testbed)


def table(result: dict[str, float]) -> str:
    slowdown, pause = result["flooded_connect"] / result["quiet_connect"], result["longest_pause"]
    rows = [
        ("a neighbour's median connect, at rest", f"{result['quiet_connect']:.2f} ms", ""),
        (
            f"the same while one pod makes {_FLOOD:,} connects, {result['flood_rate']:,.0f} a second",
            f"{result['flooded_connect']:.2f} ms, {slowdown:.1f} times as long",
            _verdict(slowdown, _SLOWDOWN_TARGET, "times"),
        ),
        ("its 99th percentile meanwhile", f"{result['flooded_connect_p99']:.1f} ms", ""),
        (
            f"the longest pause in {_HAND_OVERS} hand-overs at each end, of {_CONNECTIONS:,} connections",
            f"{pause:.0f} ms",
            _verdict(pause, _PAUSE_TARGET, "ms"),
        ),
        ("the longest connect meanwhile", f"{result['longest_connect']:.0f} ms", ""),
    ]
    return "\n".join(["| measure | figure | target |", "|---|---|---|", *(f"| {' | '.join(row)} |" for row in rows)])


def _verdict(figure: float, target: float, unit: str) -> str:
    return f"≤ {target} {unit}, {'met' if figure <= target else 'missed'}"


def _neighbour(testbed: Testbed) -> dict[str, float]:
    def accepted() -> int:
        return testbed.counters().accepted_connections

    with _connect_probe(testbed) as connect:
        with _repeating(connect) as quiet:
            time.sleep(_QUIET_SECONDS)
        start, before = time.monotonic(), accepted()
        with _wrk(testbed, _FLOOD_AT_ONCE, "--header=Connection: close"), _repeating(connect) as flooded:
            while accepted() < before + _FLOOD:
                if time.monotonic() > start + _LONGEST_LOAD:
                    raise BenchError(f"the flood made only {accepted() - before} connections")
                time.sleep(0.1)
            rate = (accepted() - before) / (time.monotonic() - start)
    return {
        "quiet_connect": statistics.median(quiet),
        "flooded_connect": statistics.median(flooded),
        "flooded_connect_p99": statistics.quantiles(flooded, n=100)[-1],
        "flood_rate": rate,
    }


def _hand_overs(testbed: Testbed) -> dict[str, float]:
    with ExitStack() as stack:
        held = [stack.enter_context(testbed.connect(SERVER_ADDRESS, Port.HTTP)) for _ in range(_CONNECTIONS - _BUSY)]
        for sock in held:
            exchange(sock)
        connect = stack.enter_context(_connect_probe(testbed))
        with (
            _wrk(testbed, _BUSY),
            _repeating(lambda: _timed(exchange, held[0])) as trips,
            _repeating(connect) as connects,
        ):
            for node in NODES * _HAND_OVERS:
                testbed.lab_of(node).restart_agent(node)
        for sock in held:
            exchange(sock)
    return {"longest_pause": max(trips) + 1000 * _PROBE_INTERVAL, "longest_connect": max(connects)}


@contextmanager
def _connect_probe(testbed: Testbed) -> Iterator[Callable[[], float]]:
    """Between the two neighbours, through the same two agents as the load."""
    with testbed.lab_of(CLIENT).open_socket(_ITS_SERVER, socket.AF_INET, socket.SOCK_STREAM) as listener:
        listener.bind(("", 0))
        listener.listen()
        listener.settimeout(_LONGEST_LOAD)
        target = _ITS_ADDRESS, listener.getsockname()[1]
        with ExitStack() as stack:  # made beforehand, since the lab makes no socket while it restarts an agent
            spare = [
                stack.enter_context(testbed.lab_of(CLIENT).open_socket(_NEIGHBOUR, socket.AF_INET, socket.SOCK_STREAM))
                for _ in range(_MOST_PROBES)
            ]

            def connect() -> float:
                if not spare:
                    raise BenchError("the probe has run out of sockets")
                with spare.pop() as client:
                    took = _timed(client.connect, target)
                    listener.accept()[0].close()
                return took

            yield connect


@contextmanager
def _wrk(testbed: Testbed, connections: int, *options: str) -> Iterator[None]:
    command = ["wrk", "--threads=1", f"--duration={_LONGEST_LOAD}", f"--connections={connections}", *options]
    with testbed.running(CLIENT, [*command, f"http://{SERVER_ADDRESS}:{Port.HTTP}/"]) as wrk:
        yield
        if wrk.poll() is not None:
            raise BenchError("wrk ended early")


@contextmanager
def _repeating(probe: Callable[[], float]) -> Iterator[list[float]]:
    """The list fills while the block runs."""
    times: list[float] = []
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(_PROBE_INTERVAL):
            times.append(probe())

    with ThreadPoolExecutor(1) as thread:
        probing = thread.submit(repeat)
        try:
            yield times
        finally:
            stop.set()
    probing.result()


def _timed(action: Callable[[Any], None], argument: object) -> float:
    start = time.perf_counter()
    action(argument)
    return 1000 * (time.perf_counter() - start)
