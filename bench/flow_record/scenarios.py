"""Plays the agents of 1,000 nodes, and checks that every connection that they report is recorded or counted."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime

import msgspec

from bench.errors import BenchError
from bench.flow_record import population
from bench.flow_record.control_plane import ConflictError, ControlPlane, control_plane
from watchword.agent.recording.schedule import INTERVAL, FlowSchedule
from watchword.kube.api import Json
from watchword.kube.resources import (
    FLOW_RECORDS,
    FLOW_REPORTS,
    NAMESPACE_REPORTS,
    NAMESPACES,
    PODS,
    SERVICE_ACCOUNTS,
    Resource,
)
from watchword.observability.flow_record import FlowReport, RecordedFlow

_THREADS = 4
_IDLE_SECONDS, _STEADY_SECONDS, _SCAN_SECONDS = 3, 12, 6
_QUIET_SECONDS = 22.5 * INTERVAL.total_seconds()  # the mean time between the reports of a node that has no news
SCANNED_NODES, SCANNED_PORTS = 100, 100
_DRAIN_TIMEOUT, _POLL_INTERVAL, _SETTLE_SECONDS = 600, 1.0, 3.0


class _Agents:
    """The real agent's tally and batches for each node, with the same two requests for each report."""

    def __init__(self, server: ControlPlane) -> None:
        self._server = server
        self._schedules: defaultdict[int, FlowSchedule] = defaultdict(lambda: FlowSchedule(datetime.now(UTC)))
        self._last_written: dict[int, int] = {}  # each node's last sequence, in the order of the writes
        self.connections = 0  # that were reported, in a flow or as left out

    def count(self, flows: Iterable[tuple[int, RecordedFlow]]) -> None:
        for node, flow in flows:
            self._schedules[node].tally.add(flow)

    def report(self, nodes: Iterable[int], interval: float) -> None:
        """Write these nodes' reports, one in each interval."""
        began = time.monotonic()
        with ThreadPoolExecutor(_THREADS) as threads:
            rounds = []
            for turn, node in enumerate(nodes, 1):
                rounds.append(threads.submit(self._report, node))
                time.sleep(max(0, began + turn * interval - time.monotonic()))
        self.connections += sum(each.result() for each in rounds)

    def wait_until_recorded(self) -> None:
        """This asks for only the last few reports, so that it adds little to what is measured."""
        deadline = time.monotonic() + _DRAIN_TIMEOUT
        for node, sequence in list(self._last_written.items())[-_THREADS:]:
            while self._read(node).get("status", {}).get("recorded", 0) < sequence:
                if time.monotonic() > deadline:
                    raise BenchError("the issuer has not recorded the reports")
                time.sleep(_POLL_INTERVAL)

    def _read(self, node: int) -> Json:
        name = population.node_name(node)
        return self._server.call("GET", FLOW_REPORTS.path(name=name), as_agent_of=name) or {}

    def _report(self, node: int) -> int:
        """Returns the number of connections that were new in it."""
        name, before = population.node_name(node), self._last_written.pop(node, 0)
        while True:
            found = self._read(node)
            stored = msgspec.convert(found["spec"], FlowReport) if found else None
            recorded = found.get("status", {}).get("recorded", 0)
            report = self._schedules[node].next_report(datetime.now(UTC), stored, recorded)
            assert report is not None
            body = {"apiVersion": FLOW_REPORTS.api_version, "kind": FLOW_REPORTS.kind, "spec": report}
            body["metadata"] = found.get("metadata", {"name": name})
            method, path = ("PUT", FLOW_REPORTS.path(name=name)) if found else ("POST", FLOW_REPORTS.path())
            with suppress(ConflictError):
                self._server.call(method, path, body, as_agent_of=name)
                break
        self._last_written[node] = report.batches[-1].sequence
        new = [batch for batch in report.batches if batch.sequence > before]
        return sum(sum(flow.count for flow in batch.flows) + sum(batch.left_out.values()) for batch in new)


def measure() -> Json:
    """By scenario: the rates for each second, and what is stored at its end."""
    with control_plane() as server:
        _populate(server)
        agents, result = _Agents(server), {}

        def run(name: str, nodes: range, interval: float, rest: float = 0) -> None:
            before = server.totals()
            agents.report(nodes, interval)
            reported = time.monotonic()
            agents.wait_until_recorded()
            lag = time.monotonic() - reported if nodes else None
            time.sleep(rest)
            result[name] = _rates(before._asdict(), server.totals()._asdict()) | {"lag": lag}
            result[name] |= _stored(server, agents.connections)

        run("idle", range(0), 0, rest=_IDLE_SECONDS)

        everyone = range(population.NODES)
        agents.count((node, flow) for node in everyone for flow in population.usual_flows(node, 60))
        run("news", everyone, INTERVAL.total_seconds() / population.NODES)

        interval = _QUIET_SECONDS / population.NODES
        due = everyone[: round(_STEADY_SECONDS / interval)]
        agents.count((node, flow) for node in due for flow in population.usual_flows(node, 1350))
        run("steady", due, interval)

        agents.count(population.scan_flows(SCANNED_NODES, SCANNED_PORTS))
        run("scan", range(SCANNED_NODES), _SCAN_SECONDS / SCANNED_NODES)
        return result


def _populate(server: ControlPlane) -> None:
    for namespace in map(population.namespace_name, range(population.NAMESPACES)):
        server.call("POST", NAMESPACES.path(), {"metadata": {"name": namespace}})
        server.call("POST", SERVICE_ACCOUNTS.path(namespace), {"metadata": {"name": "default"}})
    server.start_issuer()
    pods = [population.pod(each, node) for node in range(population.NODES) for each in population.workloads_on(node)]
    with ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(lambda pod: server.call("POST", PODS.path(pod["metadata"]["namespace"]), pod), pods))
    deadline, earlier = time.monotonic() + _DRAIN_TIMEOUT, None
    while True:  # until every namespace has its coverage, and the issuer has nothing more to say of the new pods
        reports = _list(server, NAMESPACE_REPORTS)
        if reports == earlier and sum("coverage" in each["spec"] for each in reports) > population.NAMESPACES:
            return
        if time.monotonic() > deadline:
            raise BenchError("the issuer has not started to record")
        earlier = reports
        time.sleep(_SETTLE_SECONDS)


def _rates(before: Mapping[str, float], after: Mapping[str, float]) -> Json:
    seconds = after["time"] - before["time"]
    return {name: (after[name] - before[name]) / seconds for name in before if name != "time"} | {"seconds": seconds}


def _stored(server: ControlPlane, reported: int) -> Json:
    records, reports = _list(server, FLOW_RECORDS), _list(server, FLOW_REPORTS)
    own = [each["spec"] for each in records if each["spec"]["namespace"] == each["metadata"]["namespace"]]
    coverages = [each["spec"].get("coverage", {}) for each in _list(server, NAMESPACE_REPORTS)]
    recorded = sum(flow["count"] for record in own for flow in record.get("flows", ()))
    left_out = sum(each.get("leftOut", 0) for each in (*own, *coverages))
    if recorded + left_out != reported or any(each.get("refused") for each in coverages):
        raise BenchError(f"{reported} connections were reported, {recorded} recorded and {left_out} left out")
    return {
        "records": len(records),
        "record_bytes": len(msgspec.json.encode(records)),
        "report_bytes": len(msgspec.json.encode(reports)),
        "left_out": left_out,
        "issuer_memory": server.issuer_memory(),
    }


def _list(server: ControlPlane, resource: Resource) -> list[Json]:
    return list((server.call("GET", resource.path()) or {})["items"])
