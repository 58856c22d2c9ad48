"""Whether a process's descriptors and memory stay flat."""

import re
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

from watchword.errors import WatchwordError

# What counts as flat. Tunnels and connections come and go, and Python takes memory a mebibyte at a time.
_DESCRIPTOR_SLACK, _KIBIBYTE_SLACK = 8, 2048


class Trend(NamedTuple):
    name: str
    early: int
    late: int
    slack: int

    @property
    def grows(self) -> bool:
        return self.late - self.early > self.slack

    def __str__(self) -> str:
        verdict = "GROWS" if self.grows else "flat"
        return f"{self.name}: {self.early:,} -> {self.late:,}, {verdict} (up to {self.slack:+,} is flat)"


class Gauge:
    def __init__(self, program: str, pid: int) -> None:
        self._program = program
        self._process = Path(f"/proc/{pid}")
        self._descriptors: list[int] = []
        self._kibibytes: list[int] = []

    def sample(self) -> None:
        try:
            descriptors = len(list((self._process / "fd").iterdir()))
            sizes = re.findall(r"(?:RssAnon|VmSwap):\s*(\d+)", (self._process / "status").read_text())
        except OSError:
            sizes = []
        if not sizes:
            raise WatchwordError(f"the {self._program} that is never restarted has ended")
        self._descriptors.append(descriptors)
        self._kibibytes.append(sum(map(int, sizes)))

    def trends(self) -> list[Trend]:
        return [
            _trend(f"the {self._program}'s descriptors", self._descriptors, _DESCRIPTOR_SLACK),
            _trend(f"the {self._program}'s memory in KiB", self._kibibytes, _KIBIBYTE_SLACK),
        ]


def _trend(name: str, samples: list[int], slack: int) -> Trend:
    """The medians of the second quarter and the last. In the first, pools and caches fill."""
    quarter = len(samples) // 4
    return Trend(name, median_low(samples[quarter : 2 * quarter]), median_low(samples[-quarter:]), slack)
