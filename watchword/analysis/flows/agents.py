"""Reads the agents' logs through the API server, as `kubectl logs` does.

Each agent has a task. If its container has restarted, the task reads the previous container's log first. When
following, it opens the log again whenever the stream ends, and a Bookmark drops the lines that then come twice.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from http import HTTPStatus
from typing import NamedTuple, NoReturn, Self

import trio

from watchword.analysis.flows.lines import LineReader, LogGaps
from watchword.analysis.flows.record import LogRecord
from watchword.errors import WatchwordError
from watchword.kube import names
from watchword.kube.api import Api, ApiError, Json
from watchword.kube.resources import PODS

_CONTAINER = "agent"
_MAX_CONCURRENT_READS = 16
_POLL_INTERVAL, _RETRY_INTERVAL = 3, 1
# A log that is quiet for this many seconds is opened again, since some kubelets lose their place when they rotate it.
_IDLE_TIMEOUT = 60
# An agent logs its first line this soon after it starts. A log that begins later has been rotated.
_FIRST_LINE_WITHIN = timedelta(minutes=1)


class _Agent(NamedTuple):
    name: str
    node: str
    addresses: tuple[str, ...]  # the agent is a hostNetwork pod, so these are its node's
    phase: str
    restarts: int
    started: datetime | None

    @classmethod
    def of(cls, pod: Json) -> Self:
        status = pod["status"]
        agent_status: Json = next(
            (container for container in status.get("containerStatuses", ()) if container["name"] == _CONTAINER), {}
        )
        started = agent_status.get("state", {}).get("running", {}).get("startedAt")
        return cls(
            pod["metadata"]["name"],
            pod["spec"]["nodeName"],
            tuple(pod_ip["ip"] for pod_ip in status.get("podIPs", ())),
            status["phase"],
            agent_status.get("restartCount", 0),
            datetime.fromisoformat(started) if started else None,
        )


class Bookmark:
    """How far a log has been read.

    The server can resume a log only from a whole second, and several lines may share a timestamp. So the bookmark keeps
    the latest time and the lines that had it, to recognise those that are sent again.
    """

    def __init__(self, time: datetime | None) -> None:
        self.time = time
        self._lines: set[str] = set()
        self._catching_up = True

    def resume(self) -> dict[str, str]:
        """Start a new stream. Returns the query parameters that make it begin at the bookmark."""
        self._catching_up = True
        return {"sinceTime": f"{self.time.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"} if self.time else {}

    def advance(self, line: str) -> bool:
        """Move past this line, and say whether it is new. After one new line, all are, even if the clock steps back."""
        time = _timestamp(line)
        if time is None:
            return True
        if self._catching_up and self.time and (time < self.time or line in self._lines):
            return False
        if time != self.time:
            self.time, self._lines = time, set()
        self._lines.add(line)
        self._catching_up = False
        return True


class AgentLogs:
    """Passes the agents' connection records to `take`. `complete` turns false if a log cannot be read."""

    def __init__(
        self,
        api: Api,
        namespace: str,
        nodes: Collection[str],
        since: datetime | None,
        take: Callable[[LogRecord], None],
        gaps: LogGaps,
    ) -> None:
        """`nodes` are the nodes whose logs are read. If it is empty, all are."""
        self._api = api
        self._namespace = namespace
        self._nodes = nodes
        self._since = since
        self._take = take
        self._gaps = gaps
        self._node_at: dict[str, str] = {}
        self._limiter = trio.CapacityLimiter(_MAX_CONCURRENT_READS)
        self.complete = True
        self.begins: dict[str, datetime] = {}  # by node, the time of the first line that can still be read
        self.reports_rotation = True  # whether to warn of lines that were rotated away

    def run(self, *, follow: bool) -> None:
        try:
            trio.run(self._run, follow)
        except BaseExceptionGroup as group:
            # Ctrl-C, a closed pipe or a lack of permission can hit several tasks at once. Reporting one is enough.
            raise group.exceptions[0] from None

    async def _run(self, follow: bool) -> None:
        agents = await self._list()
        unknown = set(self._nodes).difference(agent.node for agent in agents)
        if unknown:
            raise WatchwordError(f"no agent of namespace {self._namespace} runs on a node named {min(unknown)}")
        if not agents:
            raise WatchwordError(f"namespace {self._namespace} holds no Watchword agents; check --system-namespace")
        async with trio.open_nursery() as nursery:
            if follow:
                await self._follow_all(agents, nursery)
            for agent in agents:
                nursery.start_soon(self._read, agent)

    async def _list(self) -> list[_Agent]:
        pods = await self._api.items(PODS.path(self._namespace), labelSelector=names.AGENT_SELECTOR)
        agents = [_Agent.of(pod) for pod in pods if pod["spec"].get("nodeName")]
        self._node_at = {address: agent.node for agent in agents for address in agent.addresses}
        return [agent for agent in agents if not self._nodes or agent.node in self._nodes]

    async def _read(self, agent: _Agent) -> None:
        async with self._limiter:
            bookmark = Bookmark(self._since)
            if agent.restarts:
                await self._read_previous(agent, bookmark)
            try:
                await self._stream(agent, bookmark)
                await self._check_for_rotation(agent)
            except ApiError as error:
                self._report_failure(agent, error)

    async def _follow_all(self, agents: list[_Agent], nursery: trio.Nursery) -> NoReturn:
        """Follow each agent as it appears. A new one's log is read from its start, so polling loses nothing."""
        followed: set[str] = set()
        failing = False
        while True:
            for agent in agents:
                if agent.name not in followed and agent.phase != "Pending":
                    followed.add(agent.name)
                    nursery.start_soon(self._follow, agent)
            await trio.sleep(_POLL_INTERVAL)
            try:
                agents, failing = await self._list(), False
            except ApiError as error:
                if not failing:
                    self._gaps.say(f"{error}; still trying")
                failing = True

    async def _follow(self, agent: _Agent) -> None:
        """Follow one agent's log, across restarts of its container, until its pod ends or is deleted."""
        bookmark, restarts, reported = Bookmark(self._since), 0, False
        while True:
            if agent.restarts > restarts:
                restarts = agent.restarts
                await self._read_previous(agent, bookmark)
            try:
                await self._stream(agent, bookmark, follow="true")
                failure, reported = None, False
            except ApiError as error:
                failure = error
            if agent.phase in ("Succeeded", "Failed") and not failure:
                return
            await trio.sleep(_RETRY_INTERVAL)
            with suppress(ApiError):  # `_follow_all` reports an API server that cannot be reached
                pod = await self._api.find(PODS.path(self._namespace, agent.name))
                if pod is None:
                    return
                agent = _Agent.of(pod)
                if failure and not reported:  # the pod still exists, so the failure is worth a warning
                    reported = True
                    self._report_failure(agent, failure)

    async def _read_previous(self, agent: _Agent, bookmark: Bookmark) -> None:
        try:
            await self._stream(agent, bookmark, previous="true")
        except ApiError as error:
            self._report_failure(agent, error, " from before its agent's restart")

    async def _stream(self, agent: _Agent, bookmark: Bookmark, **query: str) -> None:
        """Read one stream of a log. If a followed one breaks after it has begun, just return: the caller resumes it."""
        reader, begun = LineReader(f"pod/{agent.name}", self._gaps), False

        def take(lines: list[bytes]) -> None:
            nonlocal begun
            begun = True
            for line in (raw.decode(errors="replace") for raw in lines):
                if bookmark.advance(line) and (record := reader.read(line)):
                    # The log does not say which addresses are nodes', but the agents' pods do.
                    for end in (record.source, record.destination):
                        end.node = end.node or (None if end.identity else self._node_at.get(end.address))
                    self._take(record)

        query |= {"container": _CONTAINER, "timestamps": "true", **bookmark.resume()}
        try:
            await self._api.stream(self._path(agent), take, _IDLE_TIMEOUT, **query)
        except ApiError:
            if not (begun and "follow" in query):
                raise

    async def _check_for_rotation(self, agent: _Agent) -> None:
        """Note where the log begins, and warn if wanted lines are lost: the kubelet serves only its newest file."""
        begins = await self._first_time(agent)
        if not begins:
            return
        if agent.started and begins > agent.started + _FIRST_LINE_WITHIN:
            if self.reports_rotation and (self._since is None or self._since < begins):
                self._gaps.say(f"node {agent.node} has rotated away its log from before {begins:%Y-%m-%d %H:%M:%S %Z}")
        elif agent.restarts:
            with suppress(ApiError):  # `_read_previous` has reported it
                begins = await self._first_time(agent, previous="true") or begins
        self.begins[agent.node] = min(begins, self.begins.get(agent.node, begins))  # a node has two during a hand-over

    async def _first_time(self, agent: _Agent, **query: str) -> datetime | None:
        query |= {"container": _CONTAINER, "timestamps": "true", "limitBytes": "64"}
        return _timestamp((await self._api.read(self._path(agent), **query)).decode(errors="replace"))

    def _report_failure(self, agent: _Agent, error: ApiError, part: str = "") -> None:
        """Warn that a log cannot be read. A lack of permission would affect every log, so it raises instead."""
        if error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise error
        self.complete = False
        self._gaps.say(f"the log of node {agent.node}{part} cannot be read: {error}")

    def _path(self, agent: _Agent) -> str:
        return f"{PODS.path(self._namespace, agent.name)}/log"


def _timestamp(line: str) -> datetime | None:
    with suppress(ValueError):
        return datetime.fromisoformat(line.partition(" ")[0]).astimezone(UTC)
    return None
