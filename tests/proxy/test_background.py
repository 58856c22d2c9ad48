"""How long a pass holds background work back."""

import threading
from types import SimpleNamespace

import pytest
import trio

from proxy import background
from proxy.background import BackgroundPause


async def run_passes(pause, seconds, count=1, task_status=trio.TASK_STATUS_IGNORED):
    for number in range(count):
        pause.begin()
        if number == 0:
            task_status.started()
        await trio.sleep(seconds)
        pause.end()


@pytest.mark.parametrize(("pass_takes", "work_waits"), [(0.01, 0.01), (5, 0.025)])
async def test_a_task_waits_for_a_short_pass_but_not_for_a_long_one(nursery, autojump_clock, pass_takes, work_waits):
    pause = BackgroundPause()
    await nursery.start(run_passes, pause, pass_takes)
    await pause.wait()
    assert trio.current_time() == work_waits


@pytest.mark.parametrize("pass_takes", [0.002, 0.025, 0.03])
async def test_passes_with_no_gap_leave_the_work_a_third_of_the_time(nursery, autojump_clock, pass_takes):
    pause, worked = BackgroundPause(), 0
    await nursery.start(run_passes, pause, pass_takes, 1000)
    while trio.current_time() < 0.5:
        await pause.wait()
        await trio.sleep(0.001)
        worked += 0.001
    assert 0.5 / 3 < worked < 0.4


async def test_a_thread_waits_for_the_pass(monkeypatch):
    monkeypatch.setattr(background, "_MAX_PAUSE", 60)
    pause = BackgroundPause()
    worker = threading.Thread(target=pause.block)
    pause.begin()
    worker.start()
    worker.join(0.1)
    assert worker.is_alive()
    pause.end()
    worker.join(15)
    assert not worker.is_alive()


async def test_a_thread_goes_on_if_the_pass_does_not_end():
    pause = BackgroundPause()
    pause.begin()
    with trio.fail_after(15):
        await trio.to_thread.run_sync(pause.block, abandon_on_cancel=True)


def test_a_stream_of_expected_events_holds_a_thread_back_for_little_of_the_time(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(background, "time", clock)
    pause, worked = BackgroundPause(), 0
    while clock.now < 1:
        pause.expect_event()
        pause.block()
        clock.sleep(0.001)
        worked += 0.001
    assert 0.85 < worked < 0.95
