"""What is reported, and the arithmetic from samples to ratios."""

import statistics
from typing import NamedTuple

from bench.errors import BenchError

NO_MESH, HAPROXY, WATCHWORD, HBONE = "none", "haproxy", "watchword", "hbone"

Samples = dict[str, dict[str, list[float]]]  # by figure and contender, one for each round


class Target(NamedTuple):
    """For Watchword's figure divided by HAProxy's."""

    bound: float
    higher_is_better: bool

    def __str__(self) -> str:
        return f"{'≥' if self.higher_is_better else '≤'} {self.bound:g}"

    def is_met(self, ratio: float) -> bool:
        return ratio >= self.bound if self.higher_is_better else ratio <= self.bound


class Figure(NamedTuple):
    title: str
    unit: str
    target: Target | None = None
    of_proxies: bool = False  # it has no meaning with no mesh


FIGURES = {
    "throughput": Figure("Throughput", "Gbit/s", Target(1.3, higher_is_better=True)),
    "cpu_per_byte": Figure("CPU per byte", "s/GB", Target(0.75, higher_is_better=False), of_proxies=True),
    "latency": Figure("Round trip, p50", "µs"),
    "latency_p99": Figure("Round trip, p99", "µs"),
    "added_latency": Figure("Added latency, p50", "µs", Target(0.7, higher_is_better=False), of_proxies=True),
    "added_latency_p99": Figure("Added latency, p99", "µs", of_proxies=True),
    "paced_latency": Figure("Paced round trip, p50", "µs"),
    "paced_latency_p99": Figure("Paced round trip, p99", "µs"),
    "added_paced_latency": Figure("Added paced latency, p50", "µs", of_proxies=True),
    "added_paced_latency_p99": Figure("Added paced latency, p99", "µs", of_proxies=True),
    "cpu_per_paced_trip": Figure("CPU per paced round trip", "µs", of_proxies=True),
    "paced_rate": Figure("Paced round trips made", "per s"),
    "requests": Figure("Requests", "per s", Target(1.3, higher_is_better=True)),
    "cpu_per_request": Figure("CPU per request", "µs", of_proxies=True),
    "first_reply": Figure("Connect to first reply, p50", "µs"),
    "first_reply_p99": Figure("Connect to first reply, p99", "µs"),
    "connections": Figure("Warm connections", "per s", Target(2, higher_is_better=True)),
    "cpu_per_connection": Figure("CPU per warm connection", "µs", of_proxies=True),
    "service_connections": Figure("Warm connections to a Service", "per s"),
    "cpu_per_service_connection": Figure("CPU per connection to a Service", "µs", of_proxies=True),
    "cold_connections": Figure("Cold connections", "per s"),
    "cpu_per_cold_connection": Figure("CPU per cold connection", "µs", of_proxies=True),
    "cold_handshakes": Figure("Handshakes", "per 1,000 cold connections", of_proxies=True),
    "idle_memory": Figure("Memory per idle connection", "KiB", Target(0.25, higher_is_better=False), of_proxies=True),
    "idle_slab": Figure("Kernel memory per idle connection", "KiB"),
    "added_idle_slab": Figure("Added kernel memory per idle connection", "KiB", of_proxies=True),
    "idle_memory_with_kernel": Figure("Memory per idle connection, with the kernel's", "KiB", of_proxies=True),
    "base_memory": Figure("Memory before load", "MiB", of_proxies=True),
    "node_memory": Figure("Memory before load, per node", "MiB", of_proxies=True),
}
TARGETS = {name: figure.target for name, figure in FIGURES.items() if figure.target}
ADDED = ("added_latency", "added_latency_p99")


def completed(taken: Samples) -> Samples:
    """With what each contender adds to no mesh in the same round, and without the figures that mean nothing."""
    samples = dict(taken)
    for name in ("latency", "latency_p99", "paced_latency", "paced_latency_p99", "idle_slab"):
        if baseline := taken.get(name, {}).get(NO_MESH):
            samples[f"added_{name}"] = {
                contender: [own - bare for own, bare in zip(values, baseline, strict=True)]
                for contender, values in taken[name].items()
            }
    samples["idle_memory_with_kernel"] = {
        contender: [own + kernel for own, kernel in zip(taken["idle_memory"][contender], values, strict=True)]
        for contender, values in samples.get("added_idle_slab", {}).items()
    }
    meaningful = {
        name: {who: values for who, values in samples.get(name, {}).items() if who != NO_MESH or not figure.of_proxies}
        for name, figure in FIGURES.items()
    }
    return {name: by_contender for name, by_contender in meaningful.items() if by_contender}


def ratio(by_contender: dict[str, list[float]], contender: str = WATCHWORD, *, added: bool = False) -> float | None:
    """Of its median to HAProxy's. None if either contender did not run, or if noise has swamped a median.

    An `added` latency can truly be below zero, and its ratio is then 0. The relay's busy poll keeps the processors
    awake, while with no mesh each message waits for one to wake. That cannot save as much as HAProxy adds, since a
    round trip through HAProxy has twice as many further wake-ups. So a saving of that size is noise.
    """
    if not {contender, HAPROXY} <= by_contender.keys():
        return None
    ours, theirs = (statistics.median(by_contender[each]) for each in (contender, HAPROXY))
    return max(ours, 0) / theirs if theirs > 0 and ours > (-theirs if added else 0) else None


def ratios(samples: Samples, contender: str = WATCHWORD) -> dict[str, float]:
    """For each figure that has a target, and that both proxies have."""
    found = {}
    for name in (each for each in TARGETS if {contender, HAPROXY} <= samples.get(each, {}).keys()):
        if (value := ratio(samples[name], contender, added=name in ADDED)) is None:
            raise BenchError(f"{name} is not above zero, so the machine is too busy to measure: {samples[name]}")
        found[name] = value
    return found
