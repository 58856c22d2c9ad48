"""Changing the elements of many pod tables' sets, on several cores.

An event for a peer of every pod takes a transaction in each table. Each costs the kernel about 50 µs, and those of
different network namespaces can run side by side.
"""

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from kernel.nftables import ElementWriter, NftablesError
from policy.nftables.layout import unqualified
from policy.nftables.set_membership import ElementChanges

# More threads would only queue for the GIL, and for fewer writes a thread costs more than it saves.
_MAX_THREADS, _MIN_WRITES_PER_THREAD = min(len(os.sched_getaffinity(0)), 4), 16
_helpers = ThreadPoolExecutor(_MAX_THREADS)

_Write = tuple[ElementWriter, ElementChanges]


def write_elements(writes: Sequence[_Write]) -> set[ElementWriter]:
    """Make each writer's changes as one transaction. Returns the writers whose changes were refused.

    This blocks the event loop on purpose. Each write releases the GIL twice, and would queue behind other tasks.
    """
    threads = min(_MAX_THREADS, len(writes) // _MIN_WRITES_PER_THREAD)
    remaining = iter(writes)  # the threads share it, so one whose core is busy does fewer
    helpers = [_helpers.submit(_write, remaining) for _ in range(threads - 1)]
    return _write(remaining).union(*(helper.result() for helper in helpers))


def _write(writes: Iterable[_Write]) -> set[ElementWriter]:
    refused = set()
    for writer, changes in writes:
        try:
            writer.change(unqualified(changes.gone), unqualified(changes.come))
        except (OSError, NftablesError):
            refused.add(writer)
    return refused
