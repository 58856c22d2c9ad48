"""What pod tables cost: one node with 250 pods in a cluster of 10,000, with pod tables on and off.

Times are in seconds and sizes in bytes.
"""

import multiprocessing
import os
import select
import socket
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from bench.scale import manifests
from bench.scale.commits import Commits
from bench.scale.manifests import Json
from bench.scale.population import Pod
from bench.scale.report import markdown_table
from bench.scale.request_rates import ping_pong_ratio, wrk_ratio
from bench.scale.rig import Rig, running
from bench.scale.trials import pod_events, spread, until_commits
from watchword.lab.isolation import leave_the_machine

CLUSTER_PODS, LOCAL_PODS, PEERS_OF_EACH = 10_000, 250, 20
_PORT, _DENIED_PORT, _FLOW_SECONDS = 7, 9, 3600
_ROUNDS, _EVENTS_PER_ROUND, _WATCHED_TABLES = 5, 200, 4
_ALL_PODS: list[Json] = [{"namespaces": {}}]
_ALLOW = {"action": "Allow", "ports": [{"portNumber": {"protocol": "UDP", "port": _PORT}}]}
_DENY = {"action": "Deny", "ports": [{"portNumber": {"protocol": "UDP", "port": _DENIED_PORT}}]}
_MARKED = {"pods": {"namespaceSelector": {}, "podSelector": {"matchLabels": {"marked": "true"}}}}
# Any two pods may exchange datagrams on one port and not on another. Every pod's table has a set of the marked pods.
_POLICY = manifests.document(
    "policy.networking.k8s.io/v1alpha1",
    "AdminNetworkPolicy",
    "datagrams",
    spec={
        "priority": 0,
        "subject": {"namespaces": {}},
        "ingress": [_ALLOW | {"from": _ALL_PODS}],
        "egress": [{"action": "Deny", "to": [_MARKED]}, _ALLOW | {"to": _ALL_PODS}, _DENY | {"to": _ALL_PODS}],
    },
)


def measure() -> Json:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), leave_the_machine) as isolated:
        return isolated.submit(_figures).result()


def table(result: Json) -> str:
    def milliseconds(name: str) -> str:
        return f"{1000 * result[name]['p50']:.1f} / {1000 * result[name]['p99']:.1f}"

    requests = " / ".join(f"{each['mean']:.3f} ± {each['error']:.3f}" for each in result["requests"].values())
    ping_pong = " / ".join(f"{each:.2f}" for each in result["ping_pong"].values())
    agent, kernel = (result["memory"][part] / (1 << 20) for part in ("agent", "kernel"))
    rows = [
        ("more memory, MiB: the agent's + the kernel's", f"{agent:.0f} + {kernel:.0f}", "≤ 64"),
        ("an event for a pod that no pod table knows: p50 / p99, ms", milliseconds("new_pod"), "≤ 25"),
        ("the same for a peer of one pod, to that pod's table", milliseconds("rare_peer"), "≤ 25"),
        ("the same for a peer of all 250, to the last tables", milliseconds("common_peer"), "≤ 25"),
        ("added to a pod's first datagram to a new peer: p50 / p99, ms", milliseconds("first_contact"), "≤ 2"),
        ("the same if the pod is new to that peer's table too", milliseconds("mutual_first_contact"), ""),
        ("cores that the hypervisor took away while those were timed", f"{result['stolen_cores']:.3f}", ""),
        ("wrk's requests per second ÷ those with no pod tables: enrolled / not", requests, "≥ 0.9"),
        ("the same for a bare ping-pong in one thread", ping_pong, ""),
    ]
    return markdown_table(["what", "figure", "target"], rows)


def _figures() -> Json:
    start = partial(running, CLUSTER_PODS, local_pods=LOCAL_PODS, more_objects=[_POLICY], pod_tables="off")
    with start() as on:
        on.restart()  # so that the agents with and without pod tables have both started on existing rules
        agent_before, kernel_before = on.memory()["resident"], _kernel_memory()
        on.agent.command.append("--pod-tables=on")
        on.restart()
        pods, (common, *others) = on.population.local, on.population.remote
        peers_of = {pod: others[number * PEERS_OF_EACH :][: PEERS_OF_EACH - 1] for number, pod in enumerate(pods)}
        # The flows stay tracked, so each event leaves the agent some to review while the next one arrives.
        for namespace in (on.node, *on.namespaces.values()):
            namespace.write_sysctl("netfilter/nf_conntrack_udp_timeout", _FLOW_SECONDS)
        for pod, peers in peers_of.items():
            _contact(on, pod, [common, *peers])
        on.wait_until_idle()
        began, stolen_before = time.monotonic(), _stolen_seconds()
        figures = {
            "memory": {"agent": on.memory()["resident"] - agent_before, "kernel": _kernel_memory() - kernel_before},
            "first_contact": _first_contacts(on, 2, mutual=False),
            "mutual_first_contact": _first_contacts(on, 3, mutual=True),
            "new_pod": pod_events(on, 2 * LOCAL_PODS),
            "rare_peer": spread(
                [wait for pod, peers in peers_of.items() for wait in _peer_events(on, peers[0], [pod])]
            ),
            "common_peer": _common_peer_events(on, common),
        }
        stolen = (_stolen_seconds() - stolen_before) / (time.monotonic() - began)
        # The second node starts only now. In one kernel, its agent's listeners would slow every transaction above.
        with start() as off:
            pairs = {"enrolled": on.population.enrolled_pair, "unenrolled": on.population.unenrolled_pair}
            return figures | {
                "stolen_cores": stolen,
                "requests": {name: wrk_ratio(on, off, pair) for name, pair in pairs.items()},
                "ping_pong": {name: ping_pong_ratio(on, off, pair) for name, pair in pairs.items()},
            }


def _kernel_memory() -> int:
    """The whole machine's, so nothing else may be going on."""
    time.sleep(2)  # for what the kernel frees later
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return sum(int(fields[name].split()[0]) << 10 for name in ("SUnreclaim", "Percpu", "VmallocUsed"))


def _stolen_seconds() -> float:
    """For how long, in all, a virtual machine's cores have had work and were not run."""
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")


def _contact(rig: Rig, pod: Pod, peers: list[Pod], port: int = _PORT) -> None:
    with rig.namespaces[pod].socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        for peer in peers:
            sock.sendto(b"", (str(peer.address), port))
    time.sleep(0.01)


def _first_contacts(rig: Rig, distance: int, *, mutual: bool) -> Json:
    """How much longer the first datagram between two pods takes than one of a later flow.

    Each pod sends to the one that is `distance` before it. Unless `mutual`, the receiver's table knows it already.
    """

    def delivery(sender: Pod, receiver: Pod) -> float:
        near, far = (rig.namespaces[pod].socket(socket.AF_INET, socket.SOCK_DGRAM) for pod in (sender, receiver))
        with near, far:
            far.bind((str(receiver.address), _PORT))
            far.settimeout(5)
            time.sleep(0.005)
            began = time.perf_counter()
            near.sendto(b"x", far.getsockname())
            far.recv(1)
            return time.perf_counter() - began

    pods = rig.population.local
    for pair in zip(pods[1:], pods, strict=False):  # so that ARP is not counted
        delivery(*pair)
    pairs = list(zip(pods[distance:], pods, strict=False))
    for sender, receiver in () if mutual else pairs:
        _contact(rig, receiver, [sender], _DENIED_PORT)  # this never leaves the receiver, so the sender learns nothing
    return spread([delivery(*pair) - delivery(*pair) for pair in pairs])


def _peer_events(rig: Rig, peer: Pod, observers: list[Pod], count: int = 2) -> list[float]:
    """The peer gains and loses a label, each until the kernel has announced the change in every observer's table.

    The node table is written before the pods' tables, so this includes it.
    """
    with ExitStack() as stack:
        commits = [stack.enter_context(closing(Commits(rig.namespaces[pod]))) for pod in observers]
        return [until_commits(rig, commits, document, "MODIFIED") for document in _relabelled(peer) * (count // 2)]


def _common_peer_events(rig: Rig, peer: Pod) -> Json:
    """Each round begins with a flow from every pod to the peer, which its first event cuts."""
    rig.wait_until_idle()
    observers, waits = _in_order_of_writing(rig, peer)[-_WATCHED_TABLES:], []
    for _ in range(_ROUNDS):
        for pod in rig.population.local:
            _contact(rig, pod, [peer])
        rig.wait_until_idle()
        waits += _peer_events(rig, peer, observers, _EVENTS_PER_ROUND)
        rig.wait_until_idle()
    return spread(waits)


def _in_order_of_writing(rig: Rig, peer: Pod) -> list[Pod]:
    """The pods, in the order in which their tables get an event for a peer of them all.

    Only the last few are watched in the timed events, since every listener slows every transaction.
    """
    with ExitStack() as stack, select.epoll() as announced:
        pods = {}
        for pod in rig.population.local:
            commits = stack.enter_context(closing(Commits(rig.namespaces[pod])))
            announced.register(commits, select.EPOLLIN)
            pods[commits.fileno()] = pod
        for document in _relabelled(peer):
            rig.feeder.tell("Pod", rig.feeder.store([document]))
            rig.wait_until_idle()
        in_order = [pods[descriptor] for descriptor, _ in announced.poll(0)]  # as they became readable
    if len(in_order) != len(pods):
        raise RuntimeError(f"an event for a peer of all {len(pods)} pods changed only {len(in_order)} tables")
    return in_order


def _relabelled(peer: Pod) -> tuple[Json, Json]:
    """The peer with the label that every table's policy denies, and without it again."""
    plain, marked = manifests.pod(peer), manifests.pod(peer)
    marked["metadata"]["labels"]["marked"] = "true"
    return marked, plain
