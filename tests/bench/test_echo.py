from itertools import pairwise

import pytest

from bench import echo


class Clock:
    """It moves only when something sleeps, so a client that spun would never finish."""

    now = 0.0

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


def test_trips_keep_their_pace_and_a_stall_is_not_made_up_in_a_burst(monkeypatch):
    clock, starts, durations = Clock(), [], [0.25, 0.5, 3.5, 0.25, 0.25]
    monkeypatch.setattr(echo, "time", clock)

    def trip():
        starts.append(clock.now)
        clock.sleep(durations[len(starts) - 1])
        return clock.now - starts[-1]

    assert echo.at_rate(trip, rate=1, seconds=7) == durations
    assert [later - earlier for earlier, later in pairwise(starts)] == pytest.approx([1, 1, 3.5, 1])
