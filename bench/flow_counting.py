"""What counting flows for the record costs a node. Run it with `python -m bench.flow_counting`.

Two labs differ only in `--no-flow-record`. They take turns, so that the machine's drift affects both alike.
"""

import socket
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from bench import processes
from bench.agents import agent_pid, require_no_error
from bench.layouts import CLIENT_NODE, NODES, SERVER_NODE, TRUST_DOMAIN
from watchword.lab.client import Lab
from watchword.lab.protocol import Datapath, LabOptions

_DATAPATHS = {"node table": Datapath.ROUTED, "pod tables": Datapath.REDIRECT}
_ROUNDS = 5
_SENDERS = [f"plain/client-{number}" for number in range(10)]
_PORTS_PER_SENDER = 25  # in each round, which the tables' rate limits let through in full
_REPEATS, _CONNECTIONS = 500, 1000
_SETTLING_TIME = 1.5  # by then the agent has put every count in its tally
_SERVERS = {"plain/server": "10.244.2.10", "mesh/server": "10.244.2.11"}


class _Rig:
    """One lab. Each measure is in microseconds, and CPU is that of the client node's agent."""

    def __init__(self, datapath: Datapath, flag: str, stack: ExitStack) -> None:
        options = LabOptions(TRUST_DOMAIN, 3600, agent_arguments=(flag,), datapath=datapath)
        self.lab = stack.enter_context(Lab.temporary(options))
        self.lab.apply(_documents())
        self.agent = agent_pid(Path(self.lab.describe().agent_directories[CLIENT_NODE]))
        self._senders = [stack.enter_context(self._socket(name, socket.SOCK_DGRAM)) for name in _SENDERS]
        self._receiver = stack.enter_context(self._socket("plain/server", socket.SOCK_DGRAM))
        self._receiver.bind(("", 53))
        self._listener = stack.enter_context(self._socket("mesh/server", socket.SOCK_STREAM))
        self._listener.bind(("", 80))
        self._listener.listen()
        self._ports = iter(range(1000, 30_000))

    def first_packet(self) -> float:
        """The kernel's time for a new flow between known ends. One `sendto` takes the packet through both nodes."""
        times = []
        for _ in range(_REPEATS):
            with self._socket(_SENDERS[0], socket.SOCK_DGRAM) as sender:
                sender.bind(("", next(self._ports)))
                began = time.perf_counter()
                sender.sendto(b"x", (_SERVERS["plain/server"], 53))
                times.append(time.perf_counter() - began)
                self._receiver.recv(1)
        return 1e6 * statistics.median(times)

    def copied_flow(self) -> float:
        """The agent's CPU for a flow to a port that is new, and that a table therefore copies to it."""

        def send() -> None:
            for port in [next(self._ports) for _ in range(_PORTS_PER_SENDER)]:
                for sender in self._senders:
                    sender.sendto(b"x", (_SERVERS["plain/server"], port))

        return self._agent_cpu(send) / (_PORTS_PER_SENDER * len(_SENDERS))

    def proxied_connection(self) -> float:
        def connect() -> None:
            for _ in range(_CONNECTIONS):
                with self._socket("mesh/client", socket.SOCK_STREAM) as client:
                    client.connect((_SERVERS["mesh/server"], 80))
                    self._listener.accept()[0].close()

        return self._agent_cpu(connect) / _CONNECTIONS

    def _agent_cpu(self, work: Callable[[], None]) -> float:
        before = processes.cpu_seconds(self.agent)
        work()
        time.sleep(_SETTLING_TIME)
        return 1e6 * (processes.cpu_seconds(self.agent) - before)

    def _socket(self, pod: str, kind: int) -> socket.socket:
        sock = self.lab.open_socket(pod, socket.AF_INET, kind)
        sock.settimeout(5)
        return sock


def _documents() -> list[dict[str, Any]]:
    def pod(name: str, node: str) -> dict[str, Any]:
        metadata = dict(zip(("namespace", "name"), name.split("/"), strict=True))
        spec = {"nodeName": node, "containers": [{"name": "main"}]}
        status = {"podIPs": [{"ip": _SERVERS[name]}]} if name in _SERVERS else {}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec, "status": status}

    def node(name: str, number: int) -> dict[str, Any]:
        spec = {"podCIDRs": [f"10.244.{number}.0/24"]}
        return {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "spec": spec}

    enrolled = {"name": "mesh", "labels": {"watchword.dev/mesh": "audit"}}
    return [
        *(node(name, number) for number, name in enumerate(NODES, 1)),
        {"apiVersion": "v1", "kind": "Namespace", "metadata": enrolled},
        *(pod(name, CLIENT_NODE) for name in (*_SENDERS, "mesh/client")),
        *(pod(name, SERVER_NODE) for name in _SERVERS),
    ]


def main() -> None:
    measures: dict[str, Callable[[_Rig], float]] = {
        "the agent's memory at the start, MiB": lambda rig: processes.resident_bytes(rig.agent) / (1 << 20),
        "a new flow's first packet, µs": _Rig.first_packet,
        "the agent's CPU for a copied flow, µs": _Rig.copied_flow,
        "the agent's CPU for a proxied connection, µs": _Rig.proxied_connection,
    }
    print("| datapath | measure | not recording | recording |\n|---|---|---|---|")
    for title, datapath in _DATAPATHS.items():
        with ExitStack() as stack:
            rigs = [_Rig(datapath, flag, stack) for flag in ("--no-flow-record", "--flow-record")]
            time.sleep(_SETTLING_TIME)
            for name, measure in measures.items():
                rounds = [[measure(rig) for rig in rigs] for _ in range(_ROUNDS)]
                off, on = map(statistics.median, zip(*rounds, strict=True))
                print(f"| {title} | {name} | {off:.1f} | {on:.1f} |", flush=True)
            for rig in rigs:
                for node in NODES:
                    require_no_error(rig.lab.log_path(node))


if __name__ == "__main__":
    main()
