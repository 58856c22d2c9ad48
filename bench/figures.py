"""What is reported, and the figures that are worked out from others."""

from typing import NamedTuple

NO_MESH, HAPROXY, ZTUNNEL, WATCHWORD, HBONE = "none", "haproxy", "ztunnel", "watchword", "hbone"
RIVALS = HAPROXY, ZTUNNEL
TITLES = {NO_MESH: "no mesh", HAPROXY: "HAProxy pair", ZTUNNEL: "ztunnel", WATCHWORD: "Watchword", HBONE: "HBONE"}

Samples = dict[str, dict[str, list[float]]]  # by figure and contender, one for each round


class Figure(NamedTuple):
    title: str
    unit: str
    higher_is_better: bool = False
    of_proxies: bool = False  # it has no meaning with no mesh
    is_compared: bool = True  # a ratio of two contenders' figures says something


FIGURES = {
    "throughput": Figure("Throughput", "Gbit/s", higher_is_better=True),
    "cpu_per_byte": Figure("CPU per byte", "s/GB", of_proxies=True),
    "latency": Figure("Round trip, p50", "µs"),
    "latency_p99": Figure("Round trip, p99", "µs"),
    "added_latency": Figure("Added latency, p50", "µs", of_proxies=True),
    "added_latency_p99": Figure("Added latency, p99", "µs", of_proxies=True),
    "paced_latency": Figure("Paced round trip, p50", "µs"),
    "paced_latency_p99": Figure("Paced round trip, p99", "µs"),
    "added_paced_latency": Figure("Added paced latency, p50", "µs", of_proxies=True),
    "added_paced_latency_p99": Figure("Added paced latency, p99", "µs", of_proxies=True),
    "cpu_per_paced_trip": Figure("CPU per paced round trip", "µs", of_proxies=True),
    "paced_rate": Figure("Paced round trips made", "per s", is_compared=False),
    "requests": Figure("Requests", "per s", higher_is_better=True),
    "cpu_per_request": Figure("CPU per request", "µs", of_proxies=True),
    "first_reply": Figure("Connect to first reply, p50", "µs"),
    "first_reply_p99": Figure("Connect to first reply, p99", "µs"),
    "connections": Figure("Warm connections", "per s", higher_is_better=True),
    "cpu_per_connection": Figure("CPU per warm connection", "µs", of_proxies=True),
    "service_connections": Figure("Warm connections to a Service", "per s", higher_is_better=True),
    "cpu_per_service_connection": Figure("CPU per connection to a Service", "µs", of_proxies=True),
    "cold_connections": Figure("Cold connections", "per s", higher_is_better=True),
    "cpu_per_cold_connection": Figure("CPU per cold connection", "µs", of_proxies=True),
    "cold_handshakes": Figure("Handshakes", "per 1,000 cold connections", of_proxies=True, is_compared=False),
    "idle_memory": Figure("Memory per idle connection", "KiB", of_proxies=True),
    "idle_slab": Figure("Kernel memory per idle connection", "KiB"),
    "added_idle_slab": Figure("Added kernel memory per idle connection", "KiB", of_proxies=True),
    "idle_memory_with_kernel": Figure("Memory per idle connection, with the kernel's", "KiB", of_proxies=True),
    "base_memory": Figure("Memory before load", "MiB", of_proxies=True),
    "node_memory": Figure("Memory before load, per node", "MiB", of_proxies=True),
}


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
