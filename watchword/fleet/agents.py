"""The state of each node's agent, from its report and its pod."""

from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path

from msgspec import Struct

from policy.objects import can_run_agent
from policy.readers.core import FINISHED_PHASES
from watchword.agent.protocol import Call, Examine
from watchword.errors import WatchwordError
from watchword.kube import names
from watchword.kube.api import Api, Json
from watchword.kube.resources import DAEMON_SETS, LEASES, NODES, PODS
from watchword.kube.trust import AgentReport
from watchword.observability.agent_state import NoReport as NoReport
from watchword.observability.agent_state import agent_state
from watchword.observability.agent_state import describe_pod as describe_pod
from watchword.observability.agent_state import is_ready as is_ready
from watchword.observability.condition import Condition, HealthIssue

_LAB_TIMEOUT = 10


class NodeAgent(Struct, frozen=True):
    """What is known of one node's agent."""

    node: str
    word: Condition | NoReport  # what the agent reported, or why there is no usable report
    reported: datetime | None = None

    @property
    def condition(self) -> Condition | None:
        return self.word if isinstance(self.word, Condition) else None


class AgentList:
    """Fetches the state of every agent in a cluster, as often as it is asked."""

    def __init__(self, api: Api, namespace: str) -> None:
        self._api = api
        self._namespace = namespace
        self._nodes: list[str] | None = None  # listed only once, since Nodes are large
        self._unfit_nodes: list[str] = []  # no agent can run there, as on Windows, so none is expected
        self.agentless_nodes: list[str] = []  # the unfit ones, and those with no running agent at the last `fetch`

    async def why_not_installed(self) -> HealthIssue | None:
        if await self._api.find(DAEMON_SETS.path(self._namespace, names.AGENT)):
            return None
        problem = f"Watchword is not installed in namespace {self._namespace}"
        return HealthIssue(problem, "install the chart, or name its namespace with --system-namespace")

    async def fetch(self) -> list[NodeAgent]:
        """Return an entry for every node that should have an agent, whether or not it has one."""
        if self._nodes is None:
            listed = (node["metadata"] for node in await self._api.items(NODES.path()))
            labels = {node["name"]: node.get("labels", {}) for node in listed}
            self._nodes = sorted(name for name in labels if can_run_agent(labels[name]))
            self._unfit_nodes = sorted(labels.keys() - self._nodes)
        pods = defaultdict(list)
        for pod in await self._api.items(PODS.path(self._namespace), labelSelector=names.AGENT_SELECTOR):
            pods[pod["spec"].get("nodeName")].append(pod)
        served = {
            node for node, agents in pods.items() if any(pod["status"].get("phase") == "Running" for pod in agents)
        }
        # The label alone un-enrols a node's pods. A node that has set it on itself can still say that its agent runs.
        self.agentless_nodes = [*(node for node in self._nodes if node not in served), *self._unfit_nodes]
        leases = await self._api.items(LEASES.path(self._namespace))
        reports = {lease["metadata"]["name"]: AgentReport.from_lease(lease) for lease in leases}
        now = datetime.now(UTC)
        return [
            agent_from_report(node, pods[node], reports.get(names.REPORT_PREFIX + node), now) for node in self._nodes
        ]


def agent_from_report(node: str, pods: list[Json], report: AgentReport | None, now: datetime) -> NodeAgent:
    """Check a node's report against its agent's pods, of which there are two during an upgrade."""
    return NodeAgent(node, agent_state(pods, report, now), report.time if report else None)


def agent_from_socket(node: str, run_directory: Path) -> NodeAgent:
    """Ask an agent on this machine, such as one of a lab, through its control socket."""
    try:
        condition = Call(run_directory, Examine(), _LAB_TIMEOUT).wait().condition
    except WatchwordError as error:
        cure = "run watchword lab logs NODE to see why, then watchword lab restart NODE"
        return NodeAgent(node, NoReport(HealthIssue("the agent does not answer", cure), str(error)))
    assert condition is not None
    return NodeAgent(node, condition, datetime.now(UTC))


def needs_agent(pod: Json) -> bool:
    """Whether a pod is on the pod network now. One that is Pending may be, to run its init containers."""
    status = pod.get("status", {})
    is_live = status.get("phase") == "Running" or (status.get("podIPs") and status.get("phase") not in FINISHED_PHASES)
    return bool(is_live) and not pod["spec"].get("hostNetwork")
