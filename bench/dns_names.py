"""What egress by DNS name costs: a look-up, many answers at once, and the first connect to each new address.

Every pod that asks is on one node. All have a rule with a name but the baseline, which has a `cidr`, so that the agent
does not watch it. dnsmasq makes up its answers from the names, and no address comes twice.
"""

import select
import signal
import socket
import statistics
import struct
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any, NamedTuple

import dns.message

from bench import dnsmasq, outside, processes
from bench.agents import agent_pid, require_no_error
from bench.echo import at_rate
from bench.errors import BenchError
from bench.layouts import CLIENT_NODE, NODES, SERVER_NODE, TRUST_DOMAIN
from bench.testbed import Testbed
from watchword.lab.client import Lab
from watchword.lab.protocol import Datapath, LabOptions

_DATAPATHS = {"node table": Datapath.ROUTED, "pod tables": Datapath.REDIRECT}
_LOOK_UP_RATE, _LOOK_UP_BLOCKS, _BLOCK_SECONDS, _ADDED_TARGET = 250, 4, 0.5, 0.5
_ANSWER_RATE, _ANSWER_SECONDS = 2000, 10
_ROUNDS, _BASELINE_ROUNDS, _MAX_BAD_ROUNDS = 10_000, 2000, 20
_TIMEOUT = 5.0  # long enough for a SYN to be sent again

_DOMAIN, _PORT = "bench.example", 443
_RESOLVER, _RESOLVER_ADDRESS = "kube-system/dns", "10.96.0.10"
_BY_NAME, _BY_CIDR = "named/client", "listed/client"
# An agent keeps a limited number of addresses for a pod, so the many answers are shared among several.
_BUSY_PODS = [f"named/busy-{number}" for number in range(10)]

Figures = dict[str, float]  # times are in milliseconds, and CPU is the client node's agent's


def measure() -> dict[str, Figures]:
    result = {}
    for title, datapath in _DATAPATHS.items():
        with _started(datapath) as rig:
            result[title] = _look_ups(rig) | _first_connects(rig) | _many_answers(rig)
    return result


def table(result: dict[str, Figures]) -> str:
    def row(title: str, cell: str, target: str = "", is_met: bool = True) -> list[str]:
        verdict = target and f"{target}, {'met' if is_met else 'missed'}"
        return [title, *(cell.format_map(figures) for figures in result.values()), verdict]

    def worst(name: str) -> float:
        return max(figures[name] for figures in result.values())

    rows = [
        ["measure", *result, "target"],
        ["---"] * (len(result) + 2),
        row("a look-up with no such rule, p50", "{look_up:.2f} ms"),
        row(
            "added to a look-up: p50 / p99",
            "{added_look_up:.2f} / {added_look_up_p99:.2f} ms",
            f"p50 ≤ {_ADDED_TARGET} ms",
            worst("added_look_up") <= _ADDED_TARGET,
        ),
        row(
            f"first connects that failed / sent a second SYN, of {_ROUNDS:,}",
            "{failed:.0f} / {retransmitted:.0f}",
            "none",
            worst("failed") == worst("retransmitted") == 0,
        ),
        row(
            "added to a first connect: p50 / p99 / max",
            "{added_connect:.1f} / {added_connect_p99:.1f} / {added_connect_max:.0f} ms",
        ),
        row("the agent's CPU for a look-up and its first connect", "{cpu_per_round:.2f} ms"),
        row(
            f"answers that were not learnt, of {_ANSWER_RATE * _ANSWER_SECONDS:,}",
            "{lost:,.0f}, at {answer_rate:,.0f} a second",
            f"none, at {_ANSWER_RATE:,}",
            worst("lost") == 0 and all(each["answer_rate"] >= 0.99 * _ANSWER_RATE for each in result.values()),
        ),
        row("from the last of them until every pod has connected", "{catching_up:,.0f} ms"),
        row("the agent's CPU meanwhile", "{answer_cores:.2f} cores"),
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)


class _Question(NamedTuple):
    query: bytes
    address: IPv4Address  # the answer that it must get


class _Connect(NamedTuple):
    took: float
    failed: bool
    retransmitted: bool


class _Rig:
    """The lab, with its resolver running and an outside host listening."""

    def __init__(self, lab: Lab, stack: ExitStack) -> None:
        self.lab = lab
        self._stack = stack
        self._unused = outside.NETWORK.hosts()
        self._agent = agent_pid(Path(lab.describe().agent_directories[CLIENT_NODE]))
        self._listener = self.open_socket(outside.HOSTS[4], socket.SOCK_STREAM)
        self._listener.bind(("", _PORT))
        self._listener.listen()

    def open_socket(self, target: str, kind: int = socket.SOCK_DGRAM) -> socket.socket:
        sock = self._stack.enter_context(self.lab.open_socket(target, socket.AF_INET, kind))
        sock.settimeout(_TIMEOUT)
        return sock

    def agent_cpu(self) -> float:
        return 1000 * processes.cpu_seconds(self._agent)

    def new_question(self) -> _Question:
        address = next(self._unused)
        name = f"ip-{str(address).replace('.', '-')}.{_DOMAIN}"
        return _Question(dns.message.make_query(name, "A").to_wire(), address)

    def connect(self, pod: str, question: _Question, asker: socket.socket | None = None) -> _Connect:
        """With an `asker`, the look-up comes first, and nothing comes between its answer and the connect."""
        with self.lab.open_socket(pod, socket.AF_INET, socket.SOCK_STREAM) as client:
            client.settimeout(_TIMEOUT)
            target = str(question.address), _PORT
            if asker:
                _look_up(asker, question)
            start = time.perf_counter()
            error = client.connect_ex(target)
            took = 1000 * (time.perf_counter() - start)
            if not error:
                self._listener.accept()[0].close()
            # This is tcpi_total_retrans.
            [again] = struct.unpack_from("100xI", client.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 104))
        return _Connect(took, error != 0, again != 0)


def _look_up(asker: socket.socket, question: _Question) -> float:
    start = time.perf_counter()
    asker.sendto(question.query, (_RESOLVER_ADDRESS, 53))
    answer = asker.recv(512)
    took = 1000 * (time.perf_counter() - start)
    if not answer.endswith(question.address.packed):
        raise BenchError(f"dnsmasq's answer does not give {question.address}")
    return took


def _look_ups(rig: _Rig) -> Figures:
    """The two pods take turns in blocks, so that the agent's work for one does not slow the other."""

    def block(asker: socket.socket) -> list[float]:
        return at_rate(lambda: _look_up(asker, rig.new_question()), _LOOK_UP_RATE, _BLOCK_SECONDS)

    askers = rig.open_socket(_BY_CIDR), rig.open_socket(_BY_NAME)
    baseline: list[float] = []
    watched: list[float] = []
    for _ in range(_LOOK_UP_BLOCKS):
        baseline += block(askers[0])
        watched += block(askers[1])
    return {"look_up": statistics.median(baseline)} | _added("added_look_up", watched, baseline)


def _first_connects(rig: _Rig) -> Figures:
    def rounds(pod: str, count: int) -> list[_Connect]:
        asker, connects, bad = rig.open_socket(pod), [], 0
        for _ in range(count):
            connects.append(rig.connect(pod, rig.new_question(), asker))
            bad += connects[-1].failed or connects[-1].retransmitted
            if bad > _MAX_BAD_ROUNDS:
                raise BenchError(f"{bad} of {pod}'s first {len(connects)} connects failed or sent a second SYN")
        return connects

    if not rig.connect(_BY_NAME, rig.new_question()).failed:
        raise BenchError("a pod has reached an address that it had not looked up")
    baseline = rounds(_BY_CIDR, _BASELINE_ROUNDS)
    if any(connect.failed or connect.retransmitted for connect in baseline):
        raise BenchError("a connect failed or sent a second SYN, with no name involved")
    before = rig.agent_cpu()
    connects = rounds(_BY_NAME, _ROUNDS)
    return {
        "cpu_per_round": (rig.agent_cpu() - before) / _ROUNDS,
        "failed": sum(connect.failed for connect in connects),
        "retransmitted": sum(connect.retransmitted for connect in connects),
    } | _added("added_connect", [connect.took for connect in connects], [connect.took for connect in baseline])


def _many_answers(rig: _Rig) -> Figures:
    """This ends the agent, so that only what is in the kernel by then counts as learnt."""
    askers = {pod: rig.open_socket(pod) for pod in _BUSY_PODS}
    asked = [(pod, rig.new_question()) for _ in range(_ANSWER_RATE * _ANSWER_SECONDS // len(askers)) for pod in askers]
    start, before = time.perf_counter(), rig.agent_cpu()
    for number, (pod, question) in enumerate(asked):
        if (early := start + number / _ANSWER_RATE - time.perf_counter()) > 0:
            time.sleep(early)
        _look_up(askers[pod], question)
    end, cpu = time.perf_counter(), rig.agent_cpu() - before
    for pod, question in dict(asked).items():  # each pod's last
        rig.connect(pod, question)
    catching_up = time.perf_counter() - end
    rig.lab.stop_agent(CLIENT_NODE, signal.SIGKILL)

    if _reachable(rig, askers, [(_BUSY_PODS[0], asked[1][1])]):
        raise BenchError("a pod has reached an address that only another had looked up")
    return {
        "answer_rate": len(asked) / (end - start),
        "answer_cores": cpu / 1000 / (end - start),
        "catching_up": 1000 * catching_up,
        "lost": len(asked) - _reachable(rig, askers, asked),
    }


def _reachable(rig: _Rig, senders: dict[str, socket.socket], asked: list[tuple[str, _Question]]) -> int:
    """At how many of these addresses a datagram from the pod arrives."""
    arrived = set()
    with rig.open_socket(outside.HOSTS[4]) as receiver:
        receiver.bind(("", _PORT))
        for pod, question in asked:
            with suppress(PermissionError):  # a pod table has dropped it
                senders[pod].sendto(question.address.packed, (str(question.address), _PORT))
            while select.select([receiver], [], [], 0)[0]:
                arrived.add(receiver.recv(4))
        while select.select([receiver], [], [], 0.2)[0]:
            arrived.add(receiver.recv(4))
    return len(arrived)


def _added(name: str, times: list[float], baseline: list[float]) -> Figures:
    with_names, without = (statistics.quantiles(each, n=100) for each in (times, baseline))
    return {
        name: with_names[49] - without[49],
        f"{name}_p99": with_names[98] - without[98],
        f"{name}_max": max(times) - without[49],
    }


@contextmanager
def _started(datapath: Datapath) -> Iterator[_Rig]:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="watchword-bench-")))
        lab = stack.enter_context(Lab.temporary(LabOptions(TRUST_DOMAIN, 3600, datapath=datapath)))
        lab.apply(_documents())
        outside.route_to_host(lab)
        testbed = Testbed(dict.fromkeys((*NODES, _RESOLVER), lab), directory, with_service=False)
        resolver = dnsmasq.command(f"--synth-domain={_DOMAIN},{outside.NETWORK},ip-", "--local-ttl=30")
        stack.enter_context(testbed.serving(_RESOLVER, resolver, [53]))
        yield _Rig(lab, stack)
        for node in NODES:
            require_no_error(lab.log_path(node))


def _documents() -> list[dict[str, Any]]:
    def document(kind: str, name: str, spec: dict[str, Any], version: str = "v1") -> dict[str, Any]:
        namespace, _, name = name.partition("/")
        metadata = {"namespace": namespace, "name": name, "labels": {"app": name}}
        return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}

    def pod(name: str, node: str) -> dict[str, Any]:
        return document("Pod", name, {"nodeName": node, "containers": [{"name": "main"}]})

    def policy(name: str, peer: dict[str, str]) -> dict[str, Any]:
        to_dns = {"action": "Allow", "to": [{"service": {"namespace": "kube-system", "name": "kube-dns"}}]}
        spec = {"isolate": ["Egress"], "egress": [to_dns, {"action": "Allow", "to": [peer]}]}
        return document("IdentityPolicy", name, spec, "watchword.dev/v1alpha1")

    service = {"clusterIP": _RESOLVER_ADDRESS, "selector": {"app": "dns"}, "ports": [{"port": 53, "protocol": "UDP"}]}
    return [
        *(pod(name, CLIENT_NODE) for name in (_BY_NAME, _BY_CIDR, *_BUSY_PODS)),
        pod(_RESOLVER, SERVER_NODE),
        document("Service", "kube-system/kube-dns", service),
        policy(_BY_NAME, {"domainName": f"*.{_DOMAIN}"}),
        policy(_BY_CIDR, {"cidr": str(outside.NETWORK)}),
    ]
