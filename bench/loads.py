"""The loads. Each runs once through fresh proxies, and returns its figures by the names in `figures`."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from bench.errors import BenchError
from bench.limits import IDLE_CONNECTIONS
from bench.nginx import Counters
from bench.outputs import read_iperf, read_sockperf, read_wrk
from bench.proxies import Proxies
from bench.testbed import CLIENT, Port, output_of

Sample = dict[str, float]

REQUEST_CONNECTIONS = 64
CONNECTS_AT_ONCE = 16
COLD_CONNECTIONS = 1000

_GRACE = 30  # for a tool to finish, beyond the time that it was given
_WARM_UP = 0.6  # of the one extra second for which wrk runs
_SETTLING = 0.5
_ROOT = Path(__file__).parent.parent


def bulk(proxies: Proxies, seconds: int) -> Sample:
    command = ["iperf3", f"--client={proxies.host}", f"--port={Port.IPERF}", f"--time={seconds}", "--json"]
    before = proxies.cpu_seconds()
    transfer = read_iperf(proxies.testbed.run(CLIENT, command, seconds + _GRACE))
    cpu = proxies.cpu_seconds() - before
    gigabytes = transfer.received_bytes / 1e9
    return {"throughput": 8 * gigabytes / transfer.seconds, "cpu_per_byte": cpu / gigabytes}


def ping_pong(proxies: Proxies, seconds: int) -> Sample:
    command = ["sockperf", "ping-pong", "--tcp", f"--ip={proxies.host}", f"--port={Port.SOCKPERF}"]
    command += [f"--time={seconds}", "--msg-size=64", "--full-rtt"]
    trips = read_sockperf(proxies.testbed.run(CLIENT, command, seconds + _GRACE))
    return {"latency": trips.p50, "latency_p99": trips.p99}


def requests(proxies: Proxies, seconds: int) -> Sample:
    start, end = _steady_wrk(proxies, seconds, f"--connections={REQUEST_CONNECTIONS}")
    # wrk says nothing of a connect() that never returns.
    if end.nginx.open_connections < REQUEST_CONNECTIONS:
        raise BenchError(f"only {end.nginx.open_connections} of wrk's {REQUEST_CONNECTIONS} connections were open")
    count = end.nginx.requests - start.nginx.requests
    return {"requests": count / (end.time - start.time), "cpu_per_request": 1e6 * (end.cpu - start.cpu) / count}


def warm_connections(proxies: Proxies, seconds: int) -> Sample:
    handshakes, accepted = proxies.full_handshakes(), proxies.testbed.nginx.counters().accepted_connections
    start, end = _steady_wrk(proxies, seconds, f"--connections={CONNECTS_AT_ONCE}", "--header=Connection: close")
    handshakes, accepted = proxies.full_handshakes() - handshakes, end.nginx.accepted_connections - accepted
    if handshakes > accepted / 2:
        raise BenchError(f"the proxies were not warm: {accepted} connections took {handshakes} full handshakes")
    count = end.nginx.accepted_connections - start.nginx.accepted_connections
    return {"connections": count / (end.time - start.time), "cpu_per_connection": 1e6 * (end.cpu - start.cpu) / count}


def cold_connections(proxies: Proxies, _: int) -> Sample:
    handshakes, cpu = proxies.full_handshakes(), proxies.cpu_seconds()
    with _held(proxies, COLD_CONNECTIONS) as seconds:
        cpu, handshakes = proxies.cpu_seconds() - cpu, proxies.full_handshakes() - handshakes
    # The look at the wire may have left one tunnel behind.
    if proxies.pids and handshakes < COLD_CONNECTIONS // proxies.connections_per_handshake - 1:
        raise BenchError(f"the proxies were not cold: {COLD_CONNECTIONS} connections took {handshakes} full handshakes")
    return {"cold_connections": COLD_CONNECTIONS / seconds, "cpu_per_cold_connection": 1e6 * cpu / COLD_CONNECTIONS}


def idle_connections(proxies: Proxies, _: int) -> Sample:
    before = proxies.resident_bytes()
    with _held(proxies, IDLE_CONNECTIONS):
        time.sleep(_SETTLING)
        growth = proxies.resident_bytes() - before
    return {"idle_memory": growth / 1024 / IDLE_CONNECTIONS, "base_memory": before / 2**20}


class Load(NamedTuple):
    run: Callable[[Proxies, int], Sample]
    measures: tuple[str, ...]  # the values of --only that ask for it
    cold: bool = False
    most_rounds: int = sys.maxsize
    needs_proxies: bool = False


LOADS = (
    Load(bulk, ("throughput", "cpu_per_byte")),
    Load(ping_pong, ("added_latency",)),
    Load(requests, ("requests",)),
    Load(warm_connections, ("connections",)),
    Load(cold_connections, ("connections",), cold=True),
    # It is by far the slowest, and it repeats to three digits.
    Load(idle_connections, ("idle_memory",), cold=True, most_rounds=1, needs_proxies=True),
)


class _Reading(NamedTuple):
    nginx: Counters
    cpu: float
    time: float


def _steady_wrk(proxies: Proxies, seconds: int, *options: str) -> tuple[_Reading, _Reading]:
    """Readings from within a run of wrk. Its own totals would include the first handshakes."""
    command = ["wrk", "--threads=1", f"--duration={seconds + 1}", *options, f"http://{proxies.host}:{Port.HTTP}/"]

    def after(delay: float) -> _Reading:
        time.sleep(delay)
        return _Reading(proxies.testbed.nginx.counters(), proxies.cpu_seconds(), time.perf_counter())

    with proxies.testbed.running(CLIENT, command) as wrk:
        start, end = after(_WARM_UP), after(seconds)
        answered = read_wrk(output_of(wrk, _GRACE))
    served = end.nginx.requests - start.nginx.requests
    if not 1 < served <= answered:  # one of them is the reading's own
        raise BenchError(f"nginx served {served} requests during a run in which wrk got {answered} answers")
    return start, end


@contextmanager
def _held(proxies: Proxies, count: int) -> Iterator[float]:
    """Holds connections open for the block, which gets the seconds that opening them took."""
    command = [sys.executable, "-m", "bench.holder", *map(str, (proxies.host, Port.HTTP, count, CONNECTS_AT_ONCE))]
    # Python must not find the libraries that were fetched for the other programs.
    with proxies.testbed.running(CLIENT, command, {"PYTHONPATH": str(_ROOT), "LD_LIBRARY_PATH": ""}) as holder:
        assert holder.stdout is not None
        first_line = holder.stdout.readline()
        try:
            seconds = float(first_line)
        except ValueError:
            raise BenchError(f"the connections could not be opened:\n{first_line}{holder.stdout.read()}") from None
        yield seconds
        output_of(holder, _GRACE)
