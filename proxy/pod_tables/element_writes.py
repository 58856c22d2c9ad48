"""Changing the elements of many pod tables' sets, on several cores.

An event for a peer of every pod takes a transaction in each table. Each costs the kernel about 40 µs, and those of
different network namespaces can run side by side.
"""

import functools
import os
import select
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from kernel.nftables import ElementWriter, NftablesError, encode_change
from policy.nftables.layout import unqualified
from policy.nftables.pod_layout import POD_TABLE
from policy.nftables.set_membership import ElementChanges

_CORES = sorted(os.sched_getaffinity(0))
# More threads would only queue for the GIL, and for fewer writes a thread costs more than it saves.
_MAX_THREADS, _MIN_WRITES_PER_THREAD = min(len(_CORES), 4), 16
_free_core_groups = [_CORES[first::_MAX_THREADS] for first in range(_MAX_THREADS)]


def _pin_to_core_group() -> None:
    """Keep this thread off the other writers' cores. The kernel may otherwise leave them all on one core."""
    with suppress(OSError):  # the container has lost those cores meanwhile
        os.sched_setaffinity(0, _free_core_groups.pop())


_writers = ThreadPoolExecutor(_MAX_THREADS, initializer=_pin_to_core_group)


def write_elements(writes: Sequence[tuple[ElementWriter, ElementChanges]]) -> set[ElementWriter]:
    """Make each writer's changes as one transaction. Returns the writers whose changes were refused.

    This blocks the event loop on purpose. Each write releases the GIL, and would queue behind other tasks.
    """
    threads = min(_MAX_THREADS, len(writes) // _MIN_WRITES_PER_THREAD)
    encode = functools.cache(_encode)  # many tables tend to have the very same changes
    # The threads share this iterator, so one whose core is busy does fewer.
    remaining = iter([(writer, encode(changes)) for writer, changes in writes])
    results = _writers.map(_send, [remaining] * threads) if threads > 1 else [_send(remaining)]
    unsent = set[ElementWriter]().union(*results)
    return unsent | _refused([writer for writer, _ in writes if writer not in unsent])


def _encode(changes: ElementChanges) -> bytes:
    return encode_change(POD_TABLE, unqualified(changes.gone), unqualified(changes.come))


def _send(writes: Iterable[tuple[ElementWriter, bytes]]) -> set[ElementWriter]:
    """Returns the writers that could not send."""
    unsent = set()
    for writer, transaction in writes:
        try:
            writer.send(transaction)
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
