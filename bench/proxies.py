"""A contender while it runs, and what its processes cost."""

import os
import time
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from bench.testbed import Testbed


class Proxies(Struct, frozen=True):
    testbed: Testbed
    host: str  # what the client dials to reach the server
    pids: tuple[int, ...] = ()  # none, with no mesh
    full_handshakes: Callable[[], int] = lambda: 0  # a running count
    facts: dict[str, str] = {}  # for the result
    connections_per_handshake: int = 1  # that are open at once

    def cpu_seconds(self) -> float:
        """User and system time of every thread, living or ended."""
        return sum(time.clock_gettime(_cpu_clock(pid)) for pid in self.pids)

    def resident_bytes(self) -> int:
        pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in self.pids)
        return pages * os.sysconf("SC_PAGESIZE")


def _cpu_clock(pid: int) -> int:
    """What clock_getcpuclockid(3) returns. It counts nanoseconds, where /proc counts ticks."""
    return ~pid << 3 | 2
