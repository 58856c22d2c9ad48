"""How many more descriptors the proxy's connections may take, so that the agent keeps enough for its own work.

The limit on open files has three parts. Any connection may use the first. The second is a reserve for pods and clients
that have few connections. The last is the agent's own: it needs descriptors for a moment whenever it writes rules, cuts
flows, captures a pod, tests itself or answers a request.
"""

import errno
import math
import resource
import time

from kernel.descriptors import count_descriptors

PER_CONNECTION = 2

# The agent's own part is an eighth of the limit, within these bounds.
_MIN_FOR_AGENT, _MAX_FOR_AGENT = 96, 512
# The reserve is a quarter of the limit, up to this many.
_MAX_RESERVE = 512
# Capturing a pod takes up to twelve descriptors. It may use the agent's own part, as long as this many are free.
_MIN_FREE_FOR_NEW_POD = 80
# Counting descriptors is slow on older kernels, so the next count waits this many times as long as the last one took.
_COUNT_PAUSE_FACTOR = 50


class DescriptorBudget:
    """Counts what the process really has open, whoever opened it, and adds what connections have been promised."""

    def __init__(self) -> None:
        self.promised = 0  # descriptors that admitted connections have yet to open
        self.taken = 0  # open or promised at the last count, plus those of the connections admitted since
        self._next_count = -math.inf

    def note_admitted(self, connections: int) -> None:
        self.taken += connections * PER_CONNECTION

    def count_soon(self) -> None:
        """Have the next `has_room` count again, because many descriptors have just been closed."""
        self._next_count = -math.inf

    def has_room(self, *, in_reserve: bool) -> bool:
        """Whether there are descriptors for one more connection. With `in_reserve`, it may use the reserve."""
        return self.room(in_reserve=in_reserve) >= 1

    def room(self, *, in_reserve: bool) -> int:
        """How many more connections there are descriptors for."""
        limit = _open_file_limit()
        if time.monotonic() >= self._next_count:
            self._count(limit)
        kept = min(max(limit // 8, _MIN_FOR_AGENT), _MAX_FOR_AGENT)
        if not in_reserve:
            kept += min(limit // 4, _MAX_RESERVE)
        return (limit - kept - self.taken) // PER_CONNECTION

    def require_room_for_pod(self) -> None:
        """Raise OSError if capturing one more pod would leave the agent too few descriptors to do its work."""
        limit = _open_file_limit()
        self._count(limit)
        if limit - self.taken < _MIN_FREE_FOR_NEW_POD:
            raise OSError(errno.EMFILE, f"the agent is too near its limit of {limit} open files")

    def _count(self, limit: int) -> None:
        began = time.thread_time()
        try:
            self.taken = count_descriptors() + self.promised
        except OSError:  # listing the descriptors needs one too, so none is left
            self.taken = limit
        self._next_count = time.monotonic() + _COUNT_PAUSE_FACTOR * (time.thread_time() - began)


def _open_file_limit() -> int:
    """Read afresh each time, since an operator may change it while the agent runs."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
