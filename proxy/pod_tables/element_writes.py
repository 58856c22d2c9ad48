"""Changing the elements of many pod tables' sets, on several cores.

An event for a peer of every pod takes a transaction in each table. Each costs the kernel about 50 µs, and those of
different network namespaces can run side by side.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import trio

from kernel import nftables
from kernel.netns import NetworkNamespace
from policy.nftables.compiler import element_commands
from policy.nftables.layout import unqualified
from policy.nftables.set_membership import ElementChanges
from proxy.namespace_thread import run_in_namespace

# More threads would only queue for the interpreter, and for fewer writes a thread costs more than it saves.
_MAX_THREADS, _MIN_WRITES_PER_THREAD = min(len(os.sched_getaffinity(0)), 4), 16
_helpers = ThreadPoolExecutor(_MAX_THREADS)


class ElementWrite(NamedTuple):
    """One transaction in one table."""

    writer: nftables.ElementWriter
    namespace: NetworkNamespace
    changes: ElementChanges
    on_failure: Callable[[], None]  # called on the event loop


async def write_elements(writes: Iterable[ElementWrite]) -> None:
    """Carry out every write, even if this is cancelled. It has a checkpoint only for a very large one."""
    small: list[ElementWrite] = []
    large: list[ElementWrite] = []
    for write in writes:
        (large if write.changes.count() > nftables.MAX_CHANGED_ELEMENTS else small).append(write)
    failed = _send_in_threads(small)
    for write in large:
        try:
            with trio.CancelScope(shield=True):
                await run_in_namespace(write.namespace, partial(nftables.run_commands, element_commands(write.changes)))
        except (OSError, nftables.NftablesError):
            failed.append(write)
    for write in failed:
        write.on_failure()


def _send_in_threads(writes: Sequence[ElementWrite]) -> list[ElementWrite]:
    """Returns those that failed. The threads share one iterator, so a thread whose core is busy does fewer.

    It blocks the event loop on purpose. Each write gives up the interpreter twice, and would queue behind other tasks.
    """
    threads, remaining = min(_MAX_THREADS, len(writes) // _MIN_WRITES_PER_THREAD), iter(writes)
    helpers = [_helpers.submit(_send, remaining) for _ in range(threads - 1)]
    return _send(remaining) + [write for helper in helpers for write in helper.result()]


def _send(writes: Iterable[ElementWrite]) -> list[ElementWrite]:
    """Returns those that failed."""
    failed = []
    for write in writes:
        try:
            write.writer.change(unqualified(write.changes.gone), unqualified(write.changes.come))
        except (OSError, nftables.NftablesError):
            failed.append(write)
    return failed
