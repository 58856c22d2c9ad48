"""Finding the processes of a lab's node, by who answers at their sockets."""

from contextlib import suppress
from pathlib import Path

from kernel.unix import peer_of
from proxy.links.process import worker_sockets
from proxy.links.worker import connect
from watchword.agent.protocol import Call, Status
from watchword.lab.client import Lab


def agent_pid(lab: Lab, node: str) -> int:
    call = Call(_run_directory(lab, node), Status())
    call.wait()
    return call.agent_pid


def relay_pids(lab: Lab, node: str) -> set[int]:
    """There are two for a moment after an agent has been replaced."""
    pids = set()
    for path in worker_sockets(_run_directory(lab, node)):
        with suppress(OSError), connect(path) as sock:  # it has just exited
            pids.add(peer_of(sock).pid)
    return pids


def is_ready(lab: Lab, node: str) -> bool:
    return not Call(_run_directory(lab, node), Status()).reply().error


def _run_directory(lab: Lab, node: str) -> Path:
    return Path(lab.describe().agent_directories[node])
