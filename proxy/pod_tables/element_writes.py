"""Changing the elements of many pod tables' sets, on several cores.

An event for a peer of every pod takes a transaction in each table. Each costs the kernel about 50 µs, and those of
different network namespaces can run side by side.
"""

import os
import select
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from kernel.nftables import ElementWriter, NftablesError
from policy.nftables.layout import unqualified
from policy.nftables.set_membership import ElementChanges

# More threads would only queue for the GIL, and for fewer writes a thread costs more than it saves.
_MAX_THREADS, _MIN_WRITES_PER_THREAD = min(len(os.sched_getaffinity(0)), 4), 16
_helpers = ThreadPoolExecutor(_MAX_THREADS)

_Write = tuple[ElementWriter, ElementChanges]


def write_elements(writes: Sequence[_Write]) -> set[ElementWriter]:
    """Make each writer's changes as one transaction. Returns the writers whose changes were refused.

    This blocks the event loop on purpose. Each write releases the GIL, and would queue behind other tasks.
    """
    threads = min(_MAX_THREADS, len(writes) // _MIN_WRITES_PER_THREAD)
    remaining = iter(writes)  # the threads share it, so one whose core is busy does fewer
    helpers = [_helpers.submit(_send, remaining) for _ in range(threads - 1)]
    unsent = _send(remaining).union(*(helper.result() for helper in helpers))
    return unsent | _refused([writer for writer, _ in writes if writer not in unsent])


def _send(writes: Iterable[_Write]) -> set[ElementWriter]:
    """Returns the writers that could not send."""
    unsent = set()
    for writer, changes in writes:
        try:
            writer.send(unqualified(changes.gone), unqualified(changes.come))
        except OSError:
            unsent.add(writer)
    return unsent


def _refused(writers: Iterable[ElementWriter]) -> set[ElementWriter]:
    """Those that the kernel has answered, which it does only to refuse. One system call asks them all."""
    by_descriptor, poll = {writer.fileno(): writer for writer in writers}, select.poll()
    for descriptor in by_descriptor:
        poll.register(descriptor, select.POLLIN)
    refused = {by_descriptor[descriptor] for descriptor, _ in poll.poll(0)}
    for writer in refused:
        with suppress(OSError, NftablesError):  # it reads the answers, so that none is taken for the next change's
            writer.check()
    return refused
