"""Tuning Python's garbage collector and threads for a process that holds a whole cluster, and must answer at once."""

import gc
import sys

from kernel import heap

# How long a worker thread, such as the compiler's, can keep the event loop waiting. Python's default is 5 ms.
_SWITCH_INTERVAL = 0.0005
# How many new objects start a collection. Each one stalls the event loop for some milliseconds.
_SETTLED_THRESHOLD = 3000


def prepare_to_load() -> None:
    """Collect seldom while the cluster loads. That makes little garbage, and each collection walks all that is read."""
    heap.use_one_arena()
    sys.setswitchinterval(_SWITCH_INTERVAL)
    gc.set_threshold(100_000)


def settle() -> None:
    """Call once the cluster is loaded. Later collections then skip it, since each one stalls the event loop."""
    gc.freeze()
    gc.set_threshold(_SETTLED_THRESHOLD)
    heap.trim()
