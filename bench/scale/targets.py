"""Running every trial, and holding the figures against their targets."""

import multiprocessing
import statistics
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

from bench.scale import trials
from bench.scale.manifests import Json
from bench.scale.rig import nft, running
from bench.scale.traffic import track_flows
from watchword.lab.isolation import leave_the_machine

SMALL_CLUSTER = 1000
TRACKED_FLOWS = 20_000  # on the node, in every trial after the cold start
_KIB, _MIB = 1 << 10, 1 << 20


def measure(quick: bool = False) -> Json:
    """`quick` takes clusters of 2,000 and 10,000 pods, which shows that the benchmark works and little else."""
    # The rigs are built by a process that has left the machine's network for good.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), leave_the_machine) as isolated:
        figures = isolated.submit(_figures, quick).result()
    return {"quick": quick, "targets": dict(_targets(figures)), **figures}


def _figures(quick: bool) -> Json:
    smaller, larger = (2000, 10_000) if quick else (10_000, 100_000)
    repeats = 1 if quick else 3
    with running(SMALL_CLUSTER) as rig:
        small_cluster = rig.memory()
    with running(smaller) as policed, running(smaller, with_policies=False) as free:
        rates = trials.connection_rates(policed, free, turns=20 * repeats)
    clusters = [_cluster(smaller, repeats, quick), _cluster(larger, min(repeats, 2), quick)]
    return {"small_cluster_memory": small_cluster, "connection_rates": rates, "clusters": clusters}


def _cluster(size: int, starts: int, quick: bool) -> Json:
    cold_starts = []
    for _ in range(starts - 1):
        with running(size) as rig:
            cold_starts.append(trials.cold_start(rig))
    with running(size) as rig:
        cold_starts.append(trials.cold_start(rig))
        listing = nft(rig.node, "list", "ruleset")
        track_flows(rig, TRACKED_FLOWS)
        figures = {
            "pods": size,
            "cold_start": sorted(cold_starts, key=lambda each: each["seconds"])[starts // 2],
            "memory": rig.memory(),
            "pod_event": trials.pod_events(rig, 40 if quick else 300),
            "policy_event": trials.policy_events(rig, 2 if quick else 10),
            "burst": trials.burst(rig),
            "relabelling": trials.relabelling(rig),
            "resync": trials.resync(rig),
            "memory_at_end": rig.memory(),
            "restart": trials.restart(rig),
        }
    bare_load = statistics.median(trials.bare_load(listing) for _ in range(3))
    return figures | {"table_bytes": len(listing), "bare_load": bare_load}


def _targets(figures: Json) -> Iterator[tuple[str, Json]]:
    smaller, larger = clusters = figures["clusters"]
    sizes = f"{larger['pods']:,} ÷ {smaller['pods']:,} pods"
    for name, each in (("smaller", smaller), ("larger", larger)):
        ratio = each["cold_start"]["seconds"] / each["bare_load"]
        yield f"cold_start_{name}", _at_most(5, ratio, f"cold start ÷ bare `nft -f`, {each['pods']:,} pods")
    growth = larger["cold_start"]["seconds"] / smaller["cold_start"]["seconds"]
    yield "cold_start_growth", _at_most(larger["pods"] / smaller["pods"], growth, f"cold start, {sizes}")

    events = larger["pod_event"]["p50"] / smaller["pod_event"]["p50"]
    yield "pod_event_growth", _at_most(2, events, f"a pod event reaching the kernel, p50, {sizes}")
    slowest = max(each["pod_event"]["p99"] for each in clusters)
    yield "pod_event_p99", _at_most(25, 1000 * slowest, "the same, p99 in the slower cluster, ms")
    batched = min(each["burst"]["events"] / each["burst"]["transactions"] for each in clusters)
    yield "burst", _at_least(10, batched, "events per transaction in a burst")
    written = sum(each["relabelling"]["transactions"] for each in clusters)
    yield "relabelling", _at_most(0, written, "transactions for relabelling pods that only identity policies concern")

    for name, moment, kind in (("memory", "after a resync", "resident"), ("peak_memory", "at its peak", "peak")):
        more = larger["memory_at_end"][kind] - smaller["memory_at_end"][kind]
        per_pod = more / (larger["pods"] - smaller["pods"]) / _KIB
        yield f"{name}_per_pod", _at_most(3, per_pod, f"memory for each further pod {moment}, KiB")
    small = figures["small_cluster_memory"]["resident"] / _MIB
    yield "small_cluster_memory", _at_most(120, small, f"memory with 110 local pods of {SMALL_CLUSTER:,}, MiB")

    rate = figures["connection_rates"]["ratio"]
    yield "connection_rate", _at_least(0.9, rate, "new unproxied connections per second, 1,000 policies ÷ none")
    for name, what in (("connect", "a connect"), ("round_trip", "a stream's round trip")):
        p99 = max(each["resync"]["meanwhile"][name]["p99"] for each in clusters)
        # A stall is taken to be what a person would notice, and half of TCP's shortest retransmission timeout.
        yield f"resync_{name}", _at_most(100, 1000 * p99, f"{what} during a resync, p99 in the slower cluster, ms")


def _at_most(target: float, figure: float, what: str) -> Json:
    return {"what": what, "figure": figure, "bound": "≤", "target": target, "met": figure <= target}


def _at_least(target: float, figure: float, what: str) -> Json:
    return {"what": what, "figure": figure, "bound": "≥", "target": target, "met": figure >= target}
