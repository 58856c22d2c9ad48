"""Which agent is in charge of a node: taking charge, handing it to a newer agent, and leaving.

During an upgrade two agents run on one node, and only one may write its rules. That one holds the node lock
(node_lock.py). `NodeOwnership` is the one place that knows which of these states this agent is in:

    state          how it is entered                                     in_charge   runs owner tasks, writes rules
    waiting        another agent has the lock                            False       no
    in charge      it got the lock, free or by a hand-over               True        yes
    handing over   a newer agent has asked for the node (see handover/)  True        no
    retired        the hand-over was committed                           False       no
    leaving        `start_leaving`, on an uninstall or a `Leave` request True        until service.py has stopped them

A waiting agent follows the cluster and changes nothing. It asks for a hand-over once it is up to date, and keeps asking
until it succeeds or the lock comes free, as it does if the other agent dies.

If a hand-over fails before its commit, the old agent is in charge again, and restarts its owner tasks. It stays ready
throughout, since it still carries the node's connections.

An agent that is stopping or leaving refuses hand-overs. One lock orders the refusal with a hand-over in progress, so an
agent never removes rules from a node that it has handed over.
"""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import structlog
import trio

from identity.keyring import Keyring
from kernel.nftables import NftablesError
from proxy.node import NodeProxy
from watchword.agent.cleanup import remove_unmaintained_tables
from watchword.agent.handover.channel import HandOverError
from watchword.agent.handover.receiver import take_over
from watchword.agent.handover.sender import HandOverSender
from watchword.agent.node_lock import AgentRunningError, NodeLock, lock_node
from watchword.agent.reconciler import Reconciler
from watchword.agent.settings import AgentSettings
from watchword.errors import WatchwordError

_POLL_INTERVAL = 0.1
# Failed hand-overs are retried ever more slowly, since each attempt can pause the old agent's connections.
_MIN_RETRY_DELAY, _MAX_RETRY_DELAY = 0.5, 60.0

log = structlog.get_logger()


class OwnerTask:
    """A background task that only the agent in charge may run. It can be stopped and started again."""

    def __init__(self, work: Callable[[], Awaitable[object]]) -> None:
        self._work = work
        self._scope = trio.CancelScope()
        self._running = trio.Lock()

    def start(self, nursery: trio.Nursery) -> None:
        self._scope = trio.CancelScope()
        nursery.start_soon(self._run, self._scope)

    async def stop(self) -> None:
        """Cancel the task, and wait until it has ended."""
        self._scope.cancel()
        async with self._running:
            pass

    async def _run(self, scope: trio.CancelScope) -> None:
        with scope:
            async with self._running:
                await self._work()


class NodeOwnership:
    """Takes charge of the node and gives it up, and switches the reconciler's writes and the owner tasks to match.

    `duties` are the owner tasks. `is_informed` says whether this agent is up to date enough to take over.
    """

    def __init__(
        self,
        settings: AgentSettings,
        enforcer: Reconciler,
        proxy: NodeProxy,
        keyring: Keyring,
        duties: list[OwnerTask],
        is_informed: Callable[[], bool],
    ) -> None:
        self._run_directory = settings.run_directory
        self._netns_directory = settings.netns_directory
        self._drain_seconds = settings.drain_timeout.total_seconds()
        self._pod_start_time = _pod_start_time(settings.health_directory)
        self._reconciler = enforcer
        self._proxy = proxy
        self._keyring = keyring
        self._owner_tasks = duties
        self._is_up_to_date = is_informed
        self._hand_over_lock = trio.Lock()
        self._refuses_hand_overs = False
        self.in_charge = self.retired = self.leaving = False

    async def hold(self, held: NodeLock | None) -> None:
        """Run as the node's owner. If `held` is None, another agent has the lock, so first take over from it.

        After handing over to a newer agent, wait until that one exits. If this process ended sooner, the kubelet would
        restart it, beside the agent that has replaced it.
        """
        # The lock stays open when this is cancelled, since a worker thread may write rules until the process ends.
        self._node_lock = held or await self._take_over()
        async with trio.open_nursery() as self._nursery:
            self._take_charge()
            sender = HandOverSender(
                self._proxy,
                self._keyring,
                self._node_lock,
                self._pod_start_time,
                self._handing_over,
                self._drain_seconds,
            )
            new_agent = await sender.serve(self._run_directory)
            await self._remove_tables_except(new_agent.tables)
        while (lock := self._try_lock()) is None:  # noqa: ASYNC110 (a file lock cannot be awaited)
            await trio.sleep(_POLL_INTERVAL)
        lock.close()

    async def refuse_hand_overs(self) -> bool:
        """Wait for a hand-over in progress, and refuse all later ones. Returns whether the agent is still in charge."""
        async with self._hand_over_lock:
            self._refuses_hand_overs = True
            return self.in_charge

    async def start_leaving(self) -> None:
        """Note that this agent is taking its rules off the node. That cannot be undone."""
        await self.refuse_hand_overs()
        self.leaving = True

    async def _take_over(self) -> NodeLock:
        """Get the lock from the agent that has it: by a hand-over, or because that agent has exited."""
        log.info("waiting to take over")
        await self._reconciler.enforce()
        next_attempt, delay = 0.0, _MIN_RETRY_DELAY
        while (lock := self._try_lock()) is None:
            if trio.current_time() >= next_attempt and self._is_up_to_date():
                try:
                    return await take_over(
                        self._run_directory,
                        self._pod_start_time,
                        self._proxy,
                        self._keyring,
                        self._reconciler.read_sandboxes,
                    )
                except HandOverError as error:
                    log.warning("hand-over failed", reason=str(error), outcome=f"trying again in {delay:g} s")
                next_attempt, delay = trio.current_time() + delay, min(2 * delay, _MAX_RETRY_DELAY)
            await trio.sleep(_POLL_INTERVAL)
        await self._reconciler.read_sandboxes()
        return lock

    def _take_charge(self) -> None:
        self.in_charge = True
        self._reconciler.take_charge()
        for task in self._owner_tasks:
            task.start(self._nursery)

    @asynccontextmanager
    async def _handing_over(self) -> AsyncIterator[None]:
        """Stop changing the node. If the block raises, take charge again. Otherwise this agent has retired."""
        async with self._hand_over_lock:
            if self._refuses_hand_overs:
                raise HandOverError("this agent is leaving the node")
            await self._reconciler.wait_for_sweeps()  # while it still enforces, since a sweep can take seconds
            try:
                for task in self._owner_tasks:
                    await task.stop()
                await self._reconciler.stand_aside()
                yield
            except BaseException:
                self._take_charge()
                raise
            self.in_charge, self.retired = False, True

    async def _remove_tables_except(self, maintained: tuple[str, ...]) -> None:
        """After a rollback, the new agent would neither update nor remove a table that only this version knows."""
        with trio.CancelScope(shield=True):  # the kubelet stops this agent as soon as the new one is ready
            try:
                await trio.to_thread.run_sync(
                    remove_unmaintained_tables, self._run_directory, self._netns_directory, maintained
                )
            except (OSError, NftablesError, WatchwordError) as error:
                log.error("tables left behind", reason=str(error))

    def _try_lock(self) -> NodeLock | None:
        with suppress(AgentRunningError):
            return lock_node(self._run_directory)
        return None


def _pod_start_time(health_directory: Path | None) -> float:
    """When this agent's pod first ran, in seconds since boot. A hand-over never goes to an older pod.

    The time is kept in a file that outlives the container. Otherwise an old pod whose container restarts would look
    new, and would take the node back.
    """
    now = time.clock_gettime(time.CLOCK_BOOTTIME)  # unlike the wall clock, it cannot be set back
    if health_directory is None:
        return now
    file = health_directory / "born"
    with suppress(FileNotFoundError, ValueError):
        return float(file.read_text())
    file.write_text(str(now))
    return now
