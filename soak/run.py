"""One run: the controls, the load under faults, and the report."""

import json
from collections import Counter

import click
import trio

from soak import cluster
from soak.controls import run_controls
from soak.faults import Faults
from soak.growth import Gauge, Trend
from soak.ledger import Finding, Ledger
from soak.processes import agent_pid, relay_pids
from soak.traffic import Traffic
from soak.wire import LOOK_INTERVAL, watch_wire
from watchword.lab.client import Lab

_SAMPLE_INTERVAL = 1.0
_EFFECTS_OF_FAULTS = ("took over", "links adopted", "certificate issued", "CA changed")


async def soak(lab: Lab, ledger: Ledger, seconds: float, seed: int) -> list[Trend]:
    traffic = Traffic(lab, ledger)
    faults = Faults(lab, ledger, traffic, seed)
    await faults.set_up()
    async with trio.open_nursery() as background:
        for node in cluster.NODES:
            await background.start(watch_wire, lab, node, ledger)
        for server in cluster.SERVERS:
            await background.start(traffic.serve, server)
        for source in {route.source for route in (*cluster.ALLOWED, *cluster.DENIED)}:
            await background.start(traffic.stock_sockets, source)
        await run_controls(ledger, traffic, faults)

        [relay] = relay_pids(lab, cluster.STEADY_NODE)
        gauges, over = [Gauge("agent", agent_pid(lab, cluster.STEADY_NODE)), Gauge("relay", relay)], trio.Event()
        async with trio.open_nursery() as load:
            load.start_soon(traffic.flow, seed, over)
            load.start_soon(_keep_sampling, gauges, over)
            await faults.inflict(seconds)
            over.set()
        await trio.sleep(3 * LOOK_INTERVAL)
        background.cancel_scope.cancel()
    return [trend for gauge in gauges for trend in gauge.trends()]


def report(lab: Lab, ledger: Ledger, trends: list[Trend]) -> bool:
    """Returns whether the run has passed."""
    windows: Counter[str] = Counter()
    for window in ledger.windows:
        windows[window.fault] += round(window.end - window.start)
    sections = {
        "Done": [f"{name}: {count:,}" for name, count in sorted(ledger.work.items())],
        "Inside windows": [f"{fault}: {ledger.excused[fault]} failures in {span} s" for fault, span in windows.items()],
        "In the agents' logs": [f"{event}: {count:,}" for event, count in sorted(_notable_events(lab).items())],
        "Found": [f"{finding.value}: {ledger.findings[finding]}" for finding in Finding],
        f"On {cluster.STEADY_NODE}": list(map(str, trends)),
    }
    for title, lines in sections.items():
        click.echo("\n  ".join([f"\n{title}", *lines]))
    passed = not (ledger.findings.total() or any(trend.grows for trend in trends))
    click.echo("\nPassed." if passed else "\nFAILED.")
    return passed


async def _keep_sampling(gauges: list[Gauge], until: trio.Event) -> None:
    while not until.is_set():
        for gauge in gauges:
            gauge.sample()
        await trio.sleep(_SAMPLE_INTERVAL)


def _notable_events(lab: Lab) -> Counter[str]:
    """Errors, and the proof that the faults took effect."""
    events: Counter[str] = Counter()
    for node in cluster.NODES:
        with lab.log_path(node).open() as lines:
            for line in lines:
                try:
                    entry = json.loads(line)
                except ValueError:
                    events["lines that are not JSON"] += 1
                    continue
                if entry["level"] == "error" or entry["event"] in _EFFECTS_OF_FAULTS:
                    events[entry["event"]] += 1
    return events
