"""The recorder's tasks, with real files: a hand-over, a crash, and a destination that fails."""

import random
import shutil
from datetime import timedelta
from functools import partial

import pytest
import trio
from structlog.testing import capture_logs

from policy.decide import decide
from policy.flow import Direction
from policy.ports import Protocol
from proxy.connection_log import LoggedDecision
from proxy.node_context import NodeContext
from tests import manifests as m
from tests.watchword.agent.recording.flows import START
from watchword.agent.ownership import OwnerTask
from watchword.agent.recording import recorder, state_file
from watchword.agent.recording.destinations import (
    BATCHES_FILE_NAME,
    FileDestination,
    ReportForbiddenError,
    read_batches,
)
from watchword.agent.recording.state_file import STATE_FILE_NAME
from watchword.analysis.ends.resolver import flow_between
from watchword.errors import WatchwordError

UNTIL_REPORTED = 31 * 60  # more than the longest time between two reports


@pytest.fixture(autouse=True)
def _wall_clock_follows_trios(monkeypatch):
    monkeypatch.setattr(recorder, "_now", lambda: START + timedelta(seconds=trio.current_time()))


@pytest.fixture(autouse=True)
def _reports_come_at_fixed_times(monkeypatch):
    """With this seed, the first report is due after 9 s. An earlier one would leave a test's save nothing to write."""
    monkeypatch.setattr(random, "Random", partial(random.Random, 0))


class Agent:
    def __init__(self, directory, nursery, destination=None):
        cluster = m.cluster_of(m.node("a"), m.pod("shop/web", "a"), m.pod("shop/db", "a"))
        context = NodeContext(cluster, "a", observing=False, is_stale=lambda: False)
        destination = destination or FileDestination(directory)
        self.recorder = recorder.FlowRecorder(
            context, directory, destination, timedelta(minutes=1), self._no_open_flows, is_leaving=lambda: False
        )
        self._context = context
        self._decision = self._decide(5432)
        self.process, self.in_charge = OwnerTask(self.recorder.collect), OwnerTask(self.recorder.report)
        self.process.start(nursery)

    async def connect(self, times):
        for _ in range(times):
            self._decision.record("connected")
            await trio.sleep(0.3)

    def count(self, port):
        self._decide(port).record("connected")

    def _decide(self, port):
        cluster = self._context.cluster
        flow = flow_between(cluster, "shop/web", "shop/db", Protocol.TCP, port)
        return LoggedDecision(self._context, flow, Direction.EGRESS, decide(cluster, flow, Direction.EGRESS))

    async def _no_open_flows(self):
        return []


def reported(directory):
    return sum(flow.count for batch in read_batches(directory / BATCHES_FILE_NAME) for flow in batch.flows)


async def test_two_agents_that_overlap_report_each_connection_once(tmp_path, nursery, autojump_clock):
    old, new = Agent(tmp_path, nursery), Agent(tmp_path, nursery)
    old.in_charge.start(nursery)
    await old.connect(300)
    await old.in_charge.stop()  # a hand-over that fails
    await old.connect(10)
    old.in_charge.start(nursery)
    await old.connect(10)
    await old.in_charge.stop()
    await old.connect(10)
    await new.connect(10)
    new.in_charge.start(nursery)
    await new.connect(10)
    await old.connect(10)
    await old.process.stop()
    await trio.sleep(UNTIL_REPORTED)
    assert reported(tmp_path) == 360
    assert {path.name for path in tmp_path.iterdir()} == {BATCHES_FILE_NAME, STATE_FILE_NAME}


async def test_a_crash_loses_at_most_three_seconds(tmp_path, nursery, autojump_clock):
    before, after = tmp_path / "before", tmp_path / "after"
    before.mkdir()
    crashing = Agent(before, nursery)
    crashing.in_charge.start(nursery)
    await crashing.connect(500)
    shutil.copytree(before, after)
    assert reported(after) < 300
    Agent(after, nursery).in_charge.start(nursery)
    await trio.sleep(UNTIL_REPORTED)
    assert 490 <= reported(after) <= 500


async def test_a_damaged_state_file_is_reported_and_replaced(tmp_path, nursery, autojump_clock):
    (tmp_path / STATE_FILE_NAME).write_text('{"sequence": ')
    with capture_logs() as lines:
        agent = Agent(tmp_path, nursery)
        agent.in_charge.start(nursery)
        await agent.connect(5)
        await trio.sleep(UNTIL_REPORTED)
    assert ([line["event"] for line in lines], reported(tmp_path)) == (["flows lost"], 5)


@pytest.mark.parametrize(("error", "is_shown_at_once"), [(ReportForbiddenError, True), (WatchwordError, False)])
async def test_a_failing_destination_is_logged_once_and_gets_everything_later(
    tmp_path, nursery, autojump_clock, error, is_shown_at_once
):
    class Failing(FileDestination):
        is_failing = True

        async def write(self, report):
            if self.is_failing:
                raise error("no")
            await super().write(report)

    destination = Failing(tmp_path)
    with capture_logs() as lines:
        agent = Agent(tmp_path, nursery, destination)
        agent.in_charge.start(nursery)
        await agent.connect(400)
        assert bool(agent.recorder.concern()) == is_shown_at_once
        await trio.sleep(UNTIL_REPORTED)
    assert [line["event"] for line in lines] == ["flow report not written"]
    assert "not being recorded: no" in agent.recorder.concern().problem
    destination.is_failing = False
    await trio.sleep(UNTIL_REPORTED)
    assert (agent.recorder.concern(), reported(tmp_path)) == (None, 400)


@pytest.mark.parametrize("failing", ["recorded_flow", "FlowSchedule.is_due"])
async def test_an_unexpected_error_is_shown_and_does_not_reach_the_agent(
    tmp_path, nursery, autojump_clock, monkeypatch, failing
):
    agent = Agent(tmp_path, nursery)
    agent.in_charge.start(nursery)
    with capture_logs() as lines, monkeypatch.context() as patch:
        patch.setattr(f"{recorder.__name__}.{failing}", lambda *_: 1 / 0)
        await agent.connect(1)
        await trio.sleep(10)
    assert [line["event"] for line in lines] == ["flow record failed"]
    assert "may be missing from the record" in agent.recorder.concern().problem
    await trio.sleep(UNTIL_REPORTED)
    before = reported(tmp_path)
    await agent.connect(5)
    await trio.sleep(UNTIL_REPORTED)
    assert (agent.recorder.concern(), reported(tmp_path)) == (None, before + 5)


async def test_an_error_in_reading_the_node_table_does_not_reach_the_agent(
    tmp_path, nursery, autojump_clock, monkeypatch
):
    monkeypatch.setattr(recorder, "count_table_flows", lambda _: 1 / 0)
    agent = Agent(tmp_path, nursery)
    with capture_logs() as lines:
        nursery.start_soon(agent.recorder.read_node_table)
        await trio.sleep(45)
    assert [line["event"] for line in lines] == ["flow record failed"] * 2
    assert "may be missing from the record" in agent.recorder.concern().problem


async def test_an_error_during_a_hand_over_loses_only_the_counts_in_hand(
    tmp_path, nursery, autojump_clock, monkeypatch
):
    old = Agent(tmp_path, nursery)
    old.in_charge.start(nursery)
    await trio.sleep(0.5)
    old.count(1)
    await trio.sleep(1)  # it is in the tally, and not saved yet
    old.count(2)
    with monkeypatch.context() as patch:
        patch.setattr(recorder, "recorded_flow", lambda *_: 1 / 0)
        await old.in_charge.stop()
    Agent(tmp_path, nursery).in_charge.start(nursery)
    await old.connect(5)
    await trio.sleep(UNTIL_REPORTED)
    assert reported(tmp_path) == 6


async def test_a_long_save_lets_other_tasks_run_and_a_hand_over_during_it_loses_nothing(
    tmp_path, nursery, autojump_clock, monkeypatch
):
    monkeypatch.setattr(state_file, "_FLOWS_PER_STEP", 1)
    old, draft = Agent(tmp_path, nursery), (tmp_path / STATE_FILE_NAME).with_suffix(".new")
    old.in_charge.start(nursery)
    await trio.sleep(0.5)
    for port in range(1, 16):
        old.count(port)
    with trio.fail_after(5):
        await trio.sleep(0.5)
        while not draft.exists():
            autojump_clock.jump(0.01)
            await trio.lowlevel.checkpoint()
    await old.in_charge.stop()
    assert not draft.exists()
    Agent(tmp_path, nursery).in_charge.start(nursery)
    await trio.sleep(UNTIL_REPORTED)
    assert reported(tmp_path) == 15
