"""What `explain`, `matrix` and `diff` cost on a large repository of manifests, and how that grows with its size."""

import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from bench.errors import BenchError

_SMALL, _LARGE = 300, 3000  # Deployments
_PER_NAMESPACE, _RUNS = 10, 3
_MOST_GROWTH = 12
_MOST_SECONDS = {"explain": 5, "diff": 20}  # on the large repository

Figures = dict[str, dict[int, float]]  # seconds of CPU, by command and by number of Deployments


def measure() -> Figures:
    result: Figures = {}
    for size in (_SMALL, _LARGE):
        with tempfile.TemporaryDirectory() as directory:
            old, new = Path(directory, "old"), Path(directory, "new")
            write_repository(old, size)
            write_repository(new, size, opened=True)
            # Each with its exit status, so that a command which has failed early does not count as fast.
            commands = {
                "explain": (["-f", old, "team-0/deploy/app-0", "team-0/deploy/app-1", "8080"], 0),
                "matrix": (["-f", old], 0),
                "diff": (["-f", old, "--to", new], 1),
            }
            for name, (arguments, status) in commands.items():
                runs = [_cpu_seconds([name, *map(str, arguments)], status) for _ in range(_RUNS)]
                result.setdefault(name, {})[size] = statistics.median(runs)
    return result


def table(result: Figures) -> str:
    rows = [["command", f"{_SMALL:,} Deployments", f"{_LARGE:,} Deployments", "growth", "target"], ["---"] * 5]
    for name, seconds in result.items():
        growth, most = seconds[_LARGE] / seconds[_SMALL], _MOST_SECONDS.get(name)
        is_met = growth <= _MOST_GROWTH and (most is None or seconds[_LARGE] <= most)
        target = f"≤ {_MOST_GROWTH} times{f' and ≤ {most} s' if most else ''}, {'met' if is_met else 'missed'}"
        rows.append([f"`{name}`", f"{seconds[_SMALL]:.1f} s", f"{seconds[_LARGE]:.1f} s", f"{growth:.1f}", target])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def write_repository(directory: Path, deployments: int, *, opened: bool = False) -> None:
    """One file for each namespace. With `opened`, one rule of the first has one more port."""
    directory.mkdir()
    for team in range(deployments // _PER_NAMESPACE):
        documents = _namespace(team, [8080, 9090] if opened and team == 0 else [8080])
        (directory / f"team-{team}.yaml").write_text(yaml.safe_dump_all(documents))


def _namespace(team: int, first_ports: list[int]) -> Iterator[dict[str, Any]]:
    """A chain of workloads, each of which may call the next. The last may call the next namespace's first."""
    namespace = f"team-{team}"

    def manifest(version: str, kind: str, name: str, **sections: object) -> dict[str, Any]:
        return {"apiVersion": version, "kind": kind, "metadata": {"name": name, "namespace": namespace}, **sections}

    labels = {"watchword.dev/mesh": "enforce"}
    yield {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace, "labels": labels}}
    for number in range(_PER_NAMESPACE):
        name, caller = f"app-{number}", f"app-{(number - 1) % _PER_NAMESPACE}"
        container = {"name": name, "image": f"example/{name}:1", "ports": [{"name": "http", "containerPort": 8080}]}
        pod = {"metadata": {"labels": {"app": name}}, "spec": {"serviceAccountName": name, "containers": [container]}}
        selector = {"matchLabels": {"app": name}}
        yield manifest("v1", "ServiceAccount", name)
        yield manifest("apps/v1", "Deployment", name, spec={"replicas": 2, "selector": selector, "template": pod})
        service = {"selector": {"app": name}, "ports": [{"port": 80, "targetPort": "http"}]}
        yield manifest("v1", "Service", name, spec=service)
        if number % 2:
            rule = {"from": [{"podSelector": {"matchLabels": {"app": caller}}}], "ports": [{"port": 8080}]}
            policy = {"podSelector": selector, "ingress": [rule]}
            yield manifest("networking.k8s.io/v1", "NetworkPolicy", name, spec=policy)
        else:
            account = {"namespace": namespace if number else f"team-{max(team - 1, 0)}", "name": caller}
            ports = [{"port": port} for port in ([8080] if number else first_ports)]
            allow = {"action": "Allow", "from": [{"serviceAccount": account}], "ports": ports}
            identities = {"subject": {"serviceAccounts": [name]}, "ingress": [allow]}
            yield manifest("watchword.dev/v1alpha1", "IdentityPolicy", name, spec=identities)


def _cpu_seconds(arguments: list[str], expected_status: int) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    run = subprocess.run([sys.executable, "-m", "watchword", *arguments], capture_output=True, text=True, check=False)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if run.returncode != expected_status or not run.stdout:
        raise BenchError(f"watchword {arguments[0]} exited with {run.returncode}: {run.stderr}")
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
