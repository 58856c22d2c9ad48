"""Where the time of a pass goes."""

import time


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._last = time.monotonic()

    def lap(self, phase: str) -> None:
        """The time since the last lap was spent on this."""
        before, self._last = self._last, time.monotonic()
        self.seconds[phase] = round(self._last - before, 3)
