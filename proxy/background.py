"""Letting a pass go ahead of the agent's background work.

Listing flows, reviewing them and saving them share the event loop and the GIL with the pass that brings an event to
the kernel. Each time that the pass waits or makes a system call, they would all get a turn.
"""

import math
import threading
import time

import trio

# Some of the work cuts denied flows. So a pause is short, and is followed by time in which no other can begin.
_MAX_PAUSE, _WORK_PER_SECOND_PAUSED = 0.025, 0.5
_TIME_TO_REACH_LOOP = 0.003  # for an event that a thread has read


class _Pause:
    """One pause, with an event and a deadline for tasks, and the same for threads."""

    def __init__(self) -> None:
        self.began = trio.current_time()
        self.ended, self.deadline = trio.Event(), self.began + _MAX_PAUSE
        self.ended_for_threads, self.deadline_for_threads = threading.Event(), time.monotonic() + _MAX_PAUSE


class BackgroundPause:
    """Lasts from an event's arrival until the tables have it. Background work calls `wait` or `block` between steps."""

    def __init__(self) -> None:
        self._pause: _Pause | None = None
        self._no_pause_until = -math.inf
        self._event_expected_by = -math.inf

    def expect_event(self) -> None:
        """Hold the work back for a moment, so that it does not delay `begin`. Any thread may call this.

        No pass need follow. A call soon after another does nothing, so the work loses at most a tenth of its time.
        """
        now = time.monotonic()
        if now > self._event_expected_by + _MAX_PAUSE:
            self._event_expected_by = now + _TIME_TO_REACH_LOOP

    def begin(self) -> None:
        """This does nothing during a pause, or too soon after one."""
        if self._pause is None and trio.current_time() >= self._no_pause_until:
            self._pause = _Pause()

    def end(self) -> None:
        if pause := self._pause:
            ended = min(trio.current_time(), pause.deadline)
            self._pause, self._no_pause_until = None, ended + _WORK_PER_SECOND_PAUSED * (ended - pause.began)
            pause.ended.set()
            pause.ended_for_threads.set()

    async def wait(self) -> None:
        """Other tasks get a turn even if there is no pause."""
        await trio.sleep(self._until_expected_event())
        if pause := self._pause:
            with trio.move_on_at(pause.deadline):
                await pause.ended.wait()

    def block(self) -> None:
        """The same for a worker thread.

        Even the shortest sleep gives up the core. Otherwise a thread that waits there for the GIL would keep missing
        it, since a listing releases it only during system calls.
        """
        time.sleep(self._until_expected_event())
        if pause := self._pause:
            pause.ended_for_threads.wait(pause.deadline_for_threads - time.monotonic())

    def _until_expected_event(self) -> float:
        return max(0, self._event_expected_by - time.monotonic())
