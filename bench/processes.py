"""What processes cost, and where they run, as /proc and the kernel's clocks tell it."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

# Fields of /proc/PID/stat, counted from the one after the name.
_PARENT, _REAPED_USER_TICKS, _REAPED_SYSTEM_TICKS = 1, 13, 14


def with_descendants(roots: Iterable[int]) -> list[int]:
    """These processes, their children, and so on."""
    children = defaultdict(list)
    for pid in _every_pid():
        with suppress(OSError):  # it has just ended
            children[int(_stat(pid)[_PARENT])].append(pid)
    found = list(roots)
    for pid in found:  # the list grows as it is read
        found += children[pid]
    return found


def in_network_namespace(inode: int) -> set[int]:
    found = set()
    for pid in _every_pid():
        with suppress(OSError):  # it has ended, or is another user's
            if Path(f"/proc/{pid}/ns/net").stat().st_ino == inode:
                found.add(pid)
    return found


def cpu_seconds(pid: int) -> float:
    """The user and system time of every thread, living or ended, and of the children that the process has reaped.

    The threads' time is the scheduler's own count in nanoseconds, which /proc/PID/task/*/schedstat also shows.
    """
    clock = ~pid << 3 | 2  # what clock_getcpuclockid(3) returns
    fields = _stat(pid)
    reaped_ticks = int(fields[_REAPED_USER_TICKS]) + int(fields[_REAPED_SYSTEM_TICKS])
    return time.clock_gettime(clock) + reaped_ticks / os.sysconf("SC_CLK_TCK")


def resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def _every_pid() -> list[int]:
    return [int(entry.name) for entry in Path("/proc").iterdir() if entry.name.isdigit()]


def _stat(pid: int) -> list[bytes]:
    """The fields after the name, which may itself hold spaces and brackets."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
