"""The loads. Each runs once through fresh proxies, and returns its figures by the names in `figures`."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from bench import programs
from bench.errors import BenchError
from bench.layouts import CLIENT, NODES, Port
from bench.limits import IDLE_CONNECTIONS
from bench.nginx import Counters
from bench.outputs import RoundTrips, read_iperf, read_sockperf, read_wrk
from bench.proxies import Proxies
from bench.testbed import Process, output_of

Sample = dict[str, float]

REQUEST_CONNECTIONS = 64
CONNECTS_AT_ONCE = 16
COLD_CONNECTIONS = 1000

_GRACE = 30  # for a tool to finish, beyond the time that it was given
_WARM_UP = 0.6  # of the one extra second for which wrk runs
_SETTLING = 7  # before memory is read; ztunnel's allocator keeps what was freed for 5 s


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


def paced(proxies: Proxies, seconds: int) -> Sample:
    trips, count, cpu = _echo_trips(proxies, "paced", seconds)
    return {
        "paced_latency": trips.p50,
        "paced_latency_p99": trips.p99,
        "cpu_per_paced_trip": 1e6 * cpu / count,
        "paced_rate": count / seconds,
    }


def first_reply(proxies: Proxies, seconds: int) -> Sample:
    trips, _, _ = _echo_trips(proxies, "connect", seconds)
    return {"first_reply": trips.p50, "first_reply_p99": trips.p99}


def requests(proxies: Proxies, seconds: int) -> Sample:
    start, end = _steady_wrk(proxies, seconds, f"--connections={REQUEST_CONNECTIONS}")
    # wrk says nothing of a connect() that never returns.
    if end.nginx.open_connections < REQUEST_CONNECTIONS:
        raise BenchError(f"only {end.nginx.open_connections} of wrk's {REQUEST_CONNECTIONS} connections were open")
    count = end.nginx.requests - start.nginx.requests
    return {"requests": count / (end.time - start.time), "cpu_per_request": 1e6 * (end.cpu - start.cpu) / count}


def warm_connections(proxies: Proxies, seconds: int) -> Sample:
    rate, cpu = _warm_rate_and_cpu(proxies, seconds)
    return {"connections": rate, "cpu_per_connection": cpu}


def service_connections(proxies: Proxies, seconds: int) -> Sample:
    before = proxies.testbed.counters_by_pod()
    rate, cpu = _warm_rate_and_cpu(proxies, seconds)
    after = proxies.testbed.counters_by_pod()
    if unused := sum(old.requests == new.requests for old, new in zip(before, after, strict=True)):
        raise BenchError(f"{unused} of the Service's {len(after)} pods got no request")
    return {"service_connections": rate, "cpu_per_service_connection": cpu}


def cold_connections(proxies: Proxies, _: int) -> Sample:
    handshakes, cpu = proxies.full_handshakes(), proxies.cpu_seconds()
    with _held(proxies, COLD_CONNECTIONS) as seconds:
        cpu, handshakes = proxies.cpu_seconds() - cpu, proxies.full_handshakes() - handshakes
    return {
        "cold_connections": COLD_CONNECTIONS / seconds,
        "cpu_per_cold_connection": 1e6 * cpu / COLD_CONNECTIONS,
        "cold_handshakes": handshakes,
    }


def idle_connections(proxies: Proxies, _: int) -> Sample:
    def settled_bytes() -> tuple[int, int]:
        time.sleep(_SETTLING)
        return proxies.resident_bytes(), _slab_bytes()

    base, base_slab = settled_bytes()
    with _held(proxies, IDLE_CONNECTIONS):
        resident, slab = settled_bytes()
    return {
        "idle_memory": (resident - base) / 1024 / IDLE_CONNECTIONS,
        "idle_slab": (slab - base_slab) / 1024 / IDLE_CONNECTIONS,
        "base_memory": base / 2**20,
        "node_memory": base / 2**20 / len(NODES),
    }


class Load(NamedTuple):
    run: Callable[[Proxies, int], Sample]
    measures: tuple[str, ...]  # the values of --only that ask for it
    cold: bool = False
    most_rounds: int = sys.maxsize
    with_service: bool = False


LOADS = (
    # It is by far the slowest, and the processes' figure repeats to three digits. It comes first, before the other
    # loads have left free room in the kernel's slabs.
    Load(idle_connections, ("idle_memory",), cold=True, most_rounds=1),
    Load(bulk, ("throughput", "cpu_per_byte")),
    Load(ping_pong, ("added_latency",)),
    Load(paced, ("paced",)),
    Load(requests, ("requests",)),
    Load(first_reply, ("first_reply",)),
    Load(warm_connections, ("connections", "warm_connections")),
    Load(service_connections, ("service_connections",), with_service=True),
    Load(cold_connections, ("connections", "cold_connections"), cold=True),
)


def _warm_rate_and_cpu(proxies: Proxies, seconds: int) -> tuple[float, float]:
    """Connections a second, of one request each, and the proxies' microseconds of CPU for each."""
    handshakes, accepted = proxies.full_handshakes(), proxies.testbed.counters().accepted_connections
    start, end = _steady_wrk(proxies, seconds, f"--connections={CONNECTS_AT_ONCE}", "--header=Connection: close")
    handshakes, accepted = proxies.full_handshakes() - handshakes, end.nginx.accepted_connections - accepted
    if handshakes > accepted / 2:
        raise BenchError(f"the proxies were not warm: {accepted} connections took {handshakes} full handshakes")
    count = end.nginx.accepted_connections - start.nginx.accepted_connections
    return count / (end.time - start.time), 1e6 * (end.cpu - start.cpu) / count


def _echo_trips(proxies: Proxies, mode: str, seconds: int) -> tuple[RoundTrips, int, float]:
    """Run a client of bench.echo. Returns its times, their number, and the proxies' seconds of CPU meanwhile."""
    with proxies.testbed.running(CLIENT, programs.own("echo", mode, proxies.host, Port.ECHO, seconds)) as client:
        assert client.stdin is not None
        _next_line(client, "\n")
        before = proxies.cpu_seconds()
        print(file=client.stdin, flush=True)
        line = _next_line(client, "[")
        cpu = proxies.cpu_seconds() - before
        output_of(client, _GRACE)
    times = sorted(json.loads(line))
    return RoundTrips(times[len(times) // 2], times[len(times) * 99 // 100]), len(times), cpu


def _next_line(process: Process, start: str) -> str:
    """Raises with all that the program says, unless its next line starts like this."""
    assert process.stdout is not None
    line: str = process.stdout.readline()
    if not line.startswith(start):
        raise BenchError(f"the client failed:\n{line}{process.stdout.read()}")
    return line


def _slab_bytes() -> int:
    """The whole machine's. Sockets, their files and tracked connections are all allocated there."""
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    return 1024 * int(fields["Slab:"])


class _Reading(NamedTuple):
    nginx: Counters
    cpu: float
    time: float


def _steady_wrk(proxies: Proxies, seconds: int, *options: str) -> tuple[_Reading, _Reading]:
    """Readings from within a run of wrk. Its own totals would include the first handshakes."""
    command = ["wrk", "--threads=1", f"--duration={seconds + 1}", *options, f"http://{proxies.host}:{Port.HTTP}/"]

    def after(delay: float) -> _Reading:
        time.sleep(delay)
        return _Reading(proxies.testbed.counters(), proxies.cpu_seconds(), time.perf_counter())

    with proxies.testbed.running(CLIENT, command) as wrk:
        start, end = after(_WARM_UP), after(seconds)
        answered = read_wrk(output_of(wrk, _GRACE))
    served = end.nginx.requests - start.nginx.requests
    if not 0 < served <= answered:
        raise BenchError(f"nginx served {served} requests during a run in which wrk got {answered} answers")
    return start, end


@contextmanager
def _held(proxies: Proxies, count: int) -> Iterator[float]:
    """Holds connections open for the block, which gets the seconds that opening them took."""
    command = programs.own("holder", proxies.host, Port.HTTP, count, CONNECTS_AT_ONCE)
    with proxies.testbed.running(CLIENT, command) as holder:
        assert holder.stdout is not None
        first_line = holder.stdout.readline()
        try:
            seconds = float(first_line)
        except ValueError:
            raise BenchError(f"the connections could not be opened:\n{first_line}{holder.stdout.read()}") from None
        yield seconds
        output_of(holder, _GRACE)
