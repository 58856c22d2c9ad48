"""Watchword as a contender: the two nodes' agents."""

import json
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench import processes
from bench.errors import BenchError
from bench.layouts import NODES
from bench.proxies import Proxies
from bench.testbed import Testbed
from kernel.unix import peer_of
from watchword.agent.protocol import SOCKET_NAME, Call, Reply, Status


@contextmanager
def agents(testbed: Testbed, *, cold: bool) -> Iterator[Proxies]:
    """They never resume a session, so they need no other settings to be cold."""
    labs = {node: testbed.lab_of(node) for node in NODES}
    for node, lab in labs.items():
        lab.log_path(node).write_bytes(b"")
        lab.start_agent(node)
    directories = [Path(lab.describe().agent_directories[node]) for node, lab in labs.items()]
    statuses = [Call(directory, Status()).wait() for directory in directories]
    if not all(status.captured for status in statuses):
        raise BenchError("an agent has not captured its pod")
    pids = tuple(map(agent_pid, directories))
    _require_all_counted(testbed, pids)
    yield Proxies(testbed, testbed.host, pids, testbed.tunnels_accepted, _facts(statuses[0]))
    for node, lab in labs.items():
        require_no_error(lab.log_path(node))
    for node in NODES:
        testbed.clear_node(node)


def _facts(status: Reply) -> dict[str, str]:
    """What the result records of an agent."""
    return {"relay": str(status.relay)}


def agent_pid(directory: Path) -> int:
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect(str(directory / SOCKET_NAME))
        return peer_of(sock).pid


def _require_all_counted(testbed: Testbed, agent_pids: tuple[int, ...]) -> None:
    """A relay that had left its agent's process tree would seem to cost nothing."""
    running = {pid for node in NODES for pid in testbed.processes_on(node)}
    if strays := running.difference(processes.with_descendants(agent_pids)):
        raise BenchError(f"the processes {sorted(strays)} run on the nodes, but descend from no agent")


def require_no_error(log: Path) -> None:
    for line in log.read_text().split("\n")[:-1]:
        if not line.startswith("{") or json.loads(line)["level"] == "error":
            raise BenchError(f"an agent logged an error: {line}")
