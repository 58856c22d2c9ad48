"""Whether a node's report on its agent can be believed.

A node writes its own report, and may have been taken over. So a report is decoded strictly, cut to a bounded size and
made printable, and one that cannot be read affects only its own node.
"""

from datetime import datetime

import msgspec
from msgspec import Struct

from watchword.kube import names
from watchword.kube.api import Json
from watchword.kube.trust import HEARTBEAT, AgentReport
from watchword.observability.condition import Condition, HealthIssue

_STALE_AFTER = 2.5 * HEARTBEAT


class NoReport(Struct, frozen=True):
    """Why there is no usable report from a node's agent."""

    concern: HealthIssue
    detail: str = ""


def is_ready(pod: Json) -> bool:
    conditions = pod["status"].get("conditions", ())
    return any(condition["type"] == "Ready" and condition["status"] == "True" for condition in conditions)


def describe_pod(pod: Json) -> str:
    """Such as "pod NAME is CrashLoopBackOff". If no container is waiting, it gives the pod's phase."""
    containers = pod["status"].get("containerStatuses", ())
    waiting = (container["state"].get("waiting", {}).get("reason") for container in containers)
    return f"pod {pod['metadata']['name']} is {next(filter(None, waiting), pod['status'].get('phase'))}"


def agent_state(pods: list[Json], report: AgentReport | None, now: datetime) -> Condition | NoReport:
    """The condition that a node reports, if its agent's pods and the report's age bear it out."""
    if not pods:
        cure = f"run kubectl describe daemonset {names.AGENT} in Watchword's namespace, and check the node's taints"
        return NoReport(HealthIssue("the node has no agent", cure))
    state = ", ".join(map(describe_pod, pods))
    check_pod = "check that the node is up, and run kubectl describe and kubectl logs on the agent's pod"
    if report is None:
        return NoReport(HealthIssue("the agent has not reported", check_pod), state)
    if abs(now - report.time) > _STALE_AFTER:
        cure = f"{check_pod}; if both are healthy, compare the node's clock with this machine's"
        return NoReport(
            HealthIssue("the agent's report is stale", cure), f"it is from {report.time:%FT%TZ}, and {state}"
        )
    try:
        condition = msgspec.json.decode(report.condition, type=Condition).abridged()
    except (ValueError, RecursionError):
        cure = "use the same version of the watchword command as the agents run"
        return NoReport(HealthIssue("the agent's report cannot be read", cure))
    # If an agent dies, the kubelet notices long before its last report is stale.
    if condition.ready and not any(map(is_ready, pods)):
        return NoReport(HealthIssue("the agent's pod is not ready", check_pod), state)
    return condition
