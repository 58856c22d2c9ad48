"""What is measured, and how. Times are in seconds and sizes in bytes."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing

from bench.scale import manifests
from bench.scale.commits import Commits
from bench.scale.manifests import Json
from bench.scale.population import Pod, Workload
from bench.scale.rig import Rig, nft
from bench.scale.traffic import Pair, probing
from kernel.netns import NetworkNamespace

BURST = 1000
_EVENT_INTERVAL = 0.03
_QUIET = 1.0
_CONNECTIONS_PER_TURN = 500


def bare_load(listing: bytes) -> float:
    """`nft -f` of a table's listing, into an empty namespace. It does not include the pods' own tables.

    No agent may be running: while anyone listens for notices, the kernel writes one for each element, in any namespace.
    """
    with tempfile.NamedTemporaryFile() as file, closing(NetworkNamespace.create()) as empty:
        file.write(listing)
        file.flush()
        began = time.perf_counter()
        nft(empty, "-f", file.name)
        return time.perf_counter() - began


def cold_start(rig: Rig) -> Json:
    """From launching the process until it is ready and has every certificate."""
    total = rig.seconds_to_ready()
    assert rig.feeder.first_request is not None
    imported, listed = rig.feeder.first_request - rig.started, rig.feeder.last_watch - rig.started
    phases = {"imports": imported, "list_and_decode": listed - imported, **rig.log("ready")[0]["seconds"]}
    return {
        "seconds": total,
        "phases": phases | {"other": total - sum(phases.values())},
    }


def restart(rig: Rig) -> Json:
    """The agent is killed, and another takes over the table and the captured pods that it left."""
    rig.restart()
    return {"seconds": rig.seconds_to_ready(), "phases": rig.log("ready")[0]["seconds"], "memory": rig.memory()}


def pod_events(rig: Rig, count: int) -> Json:
    """From writing a watch event to the kernel's announcing the commit. Pods start on other nodes, and then go.

    Each event comes 30 ms after the last one's commit.
    """
    pods = [manifests.pod(rig.population.newcomer()) for _ in range(count // 2)]
    with closing(Commits(rig.node)) as commits:
        return spread([until_commits(rig, [commits], pod, event) for event in ("ADDED", "DELETED") for pod in pods])


def policy_events(rig: Rig, count: int) -> Json:
    """The same for a new NetworkPolicy on a local pod, with a set of peers that the table does not have yet."""
    waits = []
    with closing(Commits(rig.node)) as commits:
        for pod in rig.population.local[-count:]:
            team = {"matchLabels": {"team": f"team-{pod.workload.namespace.team}"}}
            peer = {"namespaceSelector": team, "podSelector": {"matchLabels": {"tier": "data"}}}
            spec = {"podSelector": {}, "ingress": [{"from": [peer]}]}
            namespace = pod.workload.namespace.name
            policy = manifests.document("networking.k8s.io/v1", "NetworkPolicy", "new", namespace, spec=spec)
            waits += [until_commits(rig, [commits], policy, event) for event in ("ADDED", "DELETED")]
    return spread(waits)


def burst(rig: Rig) -> Json:
    """A thousand pods start at once."""
    lines = rig.feeder.store((manifests.pod(rig.population.newcomer()) for _ in range(BURST)), "ADDED")
    with closing(Commits(rig.node)) as commits:
        began = time.perf_counter()
        rig.feeder.tell("Pod", lines)
        times = [commits.next(), *commits.until_quiet(_QUIET)]
    return {"events": BURST, "transactions": len(times), "seconds": times[-1] - began}


def relabelling(rig: Rig) -> Json:
    """Pods that identity policies name, here and elsewhere, get a new value for a label that no selector reads.

    The control gives one of them a label that an AdminNetworkPolicy selects, which must be written.
    """
    named = {Workload.of(pod.workload.namespace.number, "frontend") for pod in rig.population.local}
    remote = list(itertools.islice((pod for pod in rig.population.remote if pod.workload in named), 10))
    pods: list[Pod] = [*rig.population.enrolled_pair, *remote]
    with closing(Commits(rig.node)) as commits:
        rig.feeder.tell("Pod", rig.feeder.store(manifests.pod(pod._replace(release="1.0.1")) for pod in pods))
        rig.wait_until_idle()
        written = commits.until_quiet(_QUIET / 2)
        control = manifests.pod(pods[-1])
        control["metadata"]["labels"]["quarantine"] = "true"
        rig.feeder.tell("Pod", rig.feeder.store([control]))
        written_for_control = [commits.next(), *commits.until_quiet(_QUIET / 2)]
    return {"pods": len(pods), "transactions": len(written), "control_transactions": len(written_for_control)}


def resync(rig: Rig) -> Json:
    """Every watch expires, and one pod in a hundred has been replaced meanwhile. Two enrolled pods keep talking."""
    population, feeder = rig.population, rig.feeder
    with probing(rig, population.enrolled_pair) as at_rest:
        time.sleep(2)
    replaced = population.remote[::100]
    feeder.store(map(manifests.pod, replaced), "DELETED")
    feeder.store(manifests.pod(population.newcomer()) for _ in replaced)
    with closing(Commits(rig.node)) as commits, probing(rig, population.enrolled_pair) as meanwhile:
        began = time.perf_counter()
        feeder.expire_watches()
        feeder.wait_until_watched()
        commits.next()
        seconds = time.perf_counter() - began
    return {
        "seconds": seconds,
        "at_rest": {name: spread(samples) for name, samples in at_rest.items()},
        "meanwhile": {name: spread(samples) for name, samples in meanwhile.items()},
    }


def connection_rates(with_policies: Rig, without: Rig, turns: int) -> Json:
    """Connect, accept and reset between two unenrolled pods of one node, so both directions are judged.

    The two nodes take turns. The ratio is the median of the turns' ratios.
    """
    with (
        closing(Pair.of(with_policies, with_policies.population.unenrolled_pair)) as policed,
        closing(Pair.of(without, without.population.unenrolled_pair)) as free,
    ):
        rates = [(policed.rate(_CONNECTIONS_PER_TURN), free.rate(_CONNECTIONS_PER_TURN)) for _ in range(turns)]
    return {
        "with_policies": statistics.median(each for each, _ in rates),
        "without": statistics.median(each for _, each in rates),
        "ratio": statistics.median(one / other for one, other in rates),
    }


def until_commits(rig: Rig, observers: Sequence[Commits], document: Json, event: str) -> float:
    line = rig.feeder.store([document], event)
    for commits in observers:
        commits.until_quiet(_EVENT_INTERVAL / len(observers))
    began = time.perf_counter()
    rig.feeder.tell(document["kind"], line)
    return max(commits.next() for commits in observers) - began


def spread(samples: Sequence[float]) -> Json:
    percentiles = statistics.quantiles(samples, n=100, method="inclusive")
    return {"count": len(samples), "p50": percentiles[49], "p99": percentiles[98], "max": max(samples)}
