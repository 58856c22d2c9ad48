"""The tasks that take the proxy's counts, keep them safe on the node, and write the node's report.

During a hand-over two agents count connections, and each connection is counted by just one. Only the agent in charge
has a tally. It saves that before the other can take charge, and from then on leaves its counts in files.
"""

import math
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from itertools import islice
from pathlib import Path
from typing import NoReturn

import structlog
import trio

from proxy.flow_counter import FlowCounter
from proxy.node_context import NodeContext
from proxy.unproxied.table_log import count_table_flows
from watchword.agent.recording.destinations import (
    Destination,
    ReportChangedError,
    ReportForbiddenError,
    ReportRejectedError,
)
from watchword.agent.recording.keys import recorded_flow
from watchword.agent.recording.schedule import FlowSchedule
from watchword.agent.recording.state_file import StateFiles
from watchword.errors import WatchwordError
from watchword.observability.condition import HealthIssue
from watchword.observability.faults import RESTART_DELAY, keep_running
from watchword.observability.flow_record import RecordedFlow

_COLLECT_INTERVAL, _SAVE_INTERVAL = 1.0, 2.0
_COUNTERS_PER_TURN = 10  # a pod's first packet to a new peer waits for the turn to end
_OPEN_FLOW_INTERVALS = 60  # the open flows are listed once in this many of the report's intervals
_WRITE_ATTEMPTS = 3
_FAILURES_TO_REPORT = 3  # a short outage of the API server loses nothing, and shows in `status` anyway

log = structlog.get_logger()


class FlowRecorder:
    """Run `collect` for as long as the proxy runs, and the other two tasks while this agent is in charge."""

    def __init__(
        self,
        context: NodeContext,
        run_directory: Path,
        destination: Destination,
        interval: timedelta,
        list_open_flows: Callable[[], Awaitable[list[FlowCounter]]],
        is_leaving: Callable[[], bool],
    ) -> None:
        self._context = context
        self._counted = context.counted = deque[FlowCounter]()
        self._files = StateFiles(run_directory)
        self._destination = destination
        self._interval = interval
        self._list_open_flows = list_open_flows
        self._is_leaving = is_leaving
        self._schedule = FlowSchedule(_now(), interval)
        self._saving = trio.Lock()  # no batch is cut during a save, or the file could have its flows as unreported
        self._is_in_charge = self._has_restored = self._is_saved = False
        self._failed_rounds = 0  # in a row
        self._write_error: Exception | None = None
        self._save_error: str | None = None
        self._failed_until = -math.inf  # an unexpected error is shown until the task has run again for a while

    def concern(self) -> HealthIssue | None:
        if trio.current_time() < self._failed_until:
            return HealthIssue(
                "this node's flows may be missing from the record", "see `flow record failed` in the log"
            )
        if isinstance(self._write_error, ReportForbiddenError):
            cure = "upgrade the chart, which has the FlowReport's CRD and roles, or set flowRecord.enabled to false"
            return HealthIssue(f"this node's flows are not being recorded: {self._write_error}", cure)
        if self._failed_rounds >= _FAILURES_TO_REPORT:
            return HealthIssue(f"this node's flows are not being recorded: {self._write_error}")
        if self._save_error:
            return HealthIssue(
                f"the next agent will not get the flows that are yet to be reported: {self._save_error}",
                "make room in the agent's run folder",
            )
        return None

    async def collect(self) -> NoReturn:
        await self._keep_running(self._collect)

    async def read_node_table(self) -> NoReturn:
        await self._keep_running(lambda: count_table_flows(self._context))

    async def report(self) -> NoReturn:
        await self._keep_running(self._report)

    async def _keep_running(self, work: Callable[[], Awaitable[object]]) -> NoReturn:
        """Start a task again after any error, since a fault in the record must not stop the agent's enforcing."""
        await keep_running(work, "flow record failed", self._note_fault)

    def _note_fault(self) -> None:
        self._failed_until = trio.current_time() + 2 * RESTART_DELAY

    async def _collect(self) -> NoReturn:
        try:
            while True:
                await trio.sleep(_COLLECT_INTERVAL)
                while self._is_in_charge and len(self._counted) > _COUNTERS_PER_TURN:
                    self._take_counts(max(_COUNTERS_PER_TURN, len(self._counted) // 100))  # more, to catch up
                    await self._context.background_pause.wait()
                self._take_counts(len(self._counted))
        finally:
            self._take_counts(len(self._counted))

    async def _report(self) -> None:
        # After a hand-over that has failed, this agent still has the state that it saved for the other.
        if not self._has_restored and (state := self._files.load()):
            self._schedule.restore(state)
        self._is_in_charge = self._has_restored = True
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._keep_saved)
                nursery.start_soon(self._keep_reporting)
                nursery.start_soon(self._keep_open_flows_fresh)
        finally:
            try:
                self._take_counts(len(self._counted))
            finally:
                self._is_in_charge = False
                await self._save(at_once=True)  # with no checkpoint, so it runs to its end though this is cancelled

    def _take_counts(self, most: int) -> None:
        flows, now = [], _now()
        for counter in (self._counted.popleft() for _ in range(most)):
            count, counter.count = counter.count, 0
            if self._context.is_local(counter.flow.subject(counter.direction)):
                flows.append(recorded_flow(counter, count, now))
        if self._is_in_charge:
            self._add(flows)
        elif flows and not self._is_leaving():
            try:
                self._files.leave(flows)
            except OSError as error:
                log.warning("flows lost", reason=str(error))

    def _add(self, flows: list[RecordedFlow]) -> None:
        for flow in flows:
            self._schedule.tally.add(flow)
            self._is_saved = False

    async def _keep_saved(self) -> NoReturn:
        while True:
            self._add(list(self._files.take_left()))
            if not self._is_saved:
                async with self._saving:
                    await self._save()
            await trio.sleep(_SAVE_INTERVAL)

    async def _save(self, *, at_once: bool = False) -> None:
        """Unless `at_once`, other tasks get turns meanwhile, and what they add is left to the next save."""
        self._is_saved = True
        try:
            with closing(self._files.save_in_steps(self._schedule.state(_now()))) as steps:
                for _ in steps:
                    if not at_once:
                        await self._context.background_pause.wait()
            self._save_error = None
        except OSError as error:
            if self._save_error is None:
                log.warning("flows not saved", reason=str(error))
            self._is_saved, self._save_error = False, str(error)

    async def _keep_reporting(self) -> NoReturn:
        while True:
            await trio.sleep(min(_COLLECT_INTERVAL, self._interval.total_seconds() / 4))
            if self._schedule.is_due(_now()):
                self._schedule.start_round(_now())
                try:
                    await self._write_report()
                    self._schedule.finish_round()
                    self._failed_rounds, self._write_error = 0, None
                except (WatchwordError, OSError) as error:
                    if self._write_error is None:
                        log.warning("flow report not written", reason=str(error), outcome="trying again")
                    self._failed_rounds, self._write_error = self._failed_rounds + 1, error.with_traceback(None)

    async def _write_report(self) -> None:
        for attempts_left in reversed(range(_WRITE_ATTEMPTS)):
            stored = await self._destination.read()
            async with self._saving:
                report = self._schedule.next_report(_now(), *stored)
                await self._save()  # before the write, or after a crash the same flows would come in another batch too
            try:
                if report:
                    await self._destination.write(report)
                return
            except ReportRejectedError:
                async with self._saving:
                    self._schedule.abandon_batches(stored.report)
                    await self._save()
                raise
            except ReportChangedError:
                if not attempts_left:
                    raise

    async def _keep_open_flows_fresh(self) -> NoReturn:
        seconds = self._interval.total_seconds()
        await trio.sleep(seconds)
        while True:
            with suppress(OSError):  # the agent may be out of descriptors
                counters, now = await self._list_open_flows(), _now()
                flows = self._schedule.tally.as_begun(recorded_flow(counter, 0, now) for counter in counters)
                while some := list(islice(flows, _COUNTERS_PER_TURN)):
                    self._add(some)
                    await self._context.background_pause.wait()
            await trio.sleep(_OPEN_FLOW_INTERVALS * seconds)


def _now() -> datetime:
    return datetime.now(UTC)
