"""One node: an agent and its relay, 110 pods in network namespaces, and the feeder that tells it of the cluster."""

import itertools
import json
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from bench import processes
from bench.scale.feeder import Feeder
from bench.scale.manifests import Json, everything_but_policies
from bench.scale.policies import policies
from bench.scale.population import HERE, LOCAL_PODS, POD_NETWORK, Pod, Population
from kernel.netns import NetworkNamespace
from watchword.agent.protocol import Call, Status
from watchword.lab.agent_process import LOG_NAME, AgentProcess
from watchword.lab.network import Fabric

_PATIENCE = 300
_POLL_INTERVAL = 0.05


@dataclass
class Rig:
    population: Population
    feeder: Feeder
    agent: AgentProcess
    node: NetworkNamespace
    namespaces: dict[Pod, NetworkNamespace]
    started: float = 0  # when the agent was launched, by the wall clock

    def restart(self) -> None:
        """Kill the agent, if there is one, and return once a new one is at work."""
        self.agent.stop(signal.SIGKILL)
        self.feeder.forget_watches()
        (self.agent.directory / LOG_NAME).write_bytes(b"")
        self.started = time.time()
        self.agent.start()
        _wait_until_ready(self)

    def seconds_to_ready(self) -> float:
        """From the launch until the agent was ready and had every certificate."""
        return float(max(self.log("ready")[0]["time"], self.log("certificate issued")[-1]["time"]))

    def log(self, event: str) -> list[Json]:
        """The agent's lines of one kind, with their times in seconds since its launch."""
        lines = (self.agent.directory / LOG_NAME).read_text().split("\n")[:-1]
        found = [each for line in lines if event in line and (each := json.loads(line))["event"] == event]
        return [each | {"time": datetime.fromisoformat(each["time"]).timestamp() - self.started} for each in found]

    def memory(self) -> dict[str, int]:
        """The sum for the agent and its relay, in bytes, shared libraries included."""
        sizes = [_sizes(pid) for pid in self._pids()]
        return {name: sum(each[key] for each in sizes) for name, key in (("resident", "VmRSS"), ("peak", "VmHWM"))}

    def wait_until_idle(self) -> None:
        """Until the agent and its relay have used under a tenth of a core for a quarter of a second."""
        for _ in range(4 * _PATIENCE):
            before = self._cpu_seconds()
            time.sleep(0.25)
            if self._cpu_seconds() - before < 0.025:
                return
        raise TimeoutError("the agent does not come to rest")

    def _cpu_seconds(self) -> float:
        return sum(map(processes.cpu_seconds, self._pids()))

    def _pids(self) -> list[int]:
        if self.agent.pid is None:
            raise RuntimeError(self.agent.explain("the agent has ended"))
        return processes.with_descendants([self.agent.pid])


@contextmanager
def running(
    size: int,
    *,
    with_policies: bool = True,
    local_pods: int = LOCAL_PODS,
    more_objects: Iterable[Json] = (),
    pod_tables: str = "auto",
) -> Iterator[Rig]:
    """The agent starts with its pods already running, and no rule on the node or in any of them."""
    population = Population(size, local_pods)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="watchword-scale-")))
        node, namespaces = _wire(population, directory / "netns", stack)
        with node.entered():
            documents = itertools.chain(
                everything_but_policies(population), policies() if with_policies else (), more_objects
            )
            feeder = Feeder(documents, directory)
        feeder.start()
        stack.callback(feeder.close)
        options = {"kubeconfig": feeder.kubeconfig, "netns-dir": directory / "netns", "pod-network": POD_NETWORK}
        options["pod-tables"] = pod_tables
        agent = AgentProcess(HERE.name, node, directory / "run", [f"--{key}={value}" for key, value in options.items()])
        stack.callback(agent.stop, signal.SIGKILL)
        rig = Rig(population, feeder, agent, node, namespaces)
        rig.restart()
        yield rig


def nft(namespace: NetworkNamespace, *arguments: str) -> bytes:
    with namespace.entered():
        return subprocess.run(["nft", *arguments], check=True, stdout=subprocess.PIPE).stdout


def _sizes(pid: int) -> dict[str, int]:
    """The sizes in a process's status, in bytes."""
    fields = (line.split() for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith("Vm"))
    return {name.removesuffix(":"): int(kibibytes) * 1024 for name, kibibytes, _ in fields}


def _wire(
    population: Population, links: Path, stack: ExitStack
) -> tuple[NetworkNamespace, dict[Pod, NetworkNamespace]]:
    fabric = Fabric(bridged=False)
    stack.enter_context(closing(fabric.namespace))
    node = fabric.add_host((HERE.address,), is_node=True)
    hosts = fabric.add_pods(node, [], [(pod.address,) for pod in population.local])
    for host in (node, *hosts):
        stack.enter_context(closing(host.namespace))
    links.mkdir()
    for host in hosts:
        (links / host.uplink).symlink_to(host.namespace.path)
    return node.namespace, {pod: host.namespace for pod, host in zip(population.local, hosts, strict=True)}


def _wait_until_ready(rig: Rig) -> None:
    enrolled = sum(pod.workload.namespace.enrolled for pod in rig.population.local)
    while not (rig.log("ready") and len(rig.log("certificate issued")) >= enrolled):
        if rig.agent.pid is None or rig.log("not ready") or time.time() > rig.started + _PATIENCE:
            raise RuntimeError(rig.agent.explain(f"the agent did not get ready: {rig.log('not ready')}"))
        time.sleep(_POLL_INTERVAL)
    rig.feeder.wait_until_watched()
    if len(Call(rig.agent.directory, Status()).wait().captured) != enrolled or rig.log("bad object"):
        raise RuntimeError("the agent has not taken in the whole cluster")
    rig.wait_until_idle()
