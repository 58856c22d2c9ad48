"""Checking, for as long as a pod is captured, that its capture still sees its traffic, and what rules it has added.

A sandboxed runtime rewires the pod's interface after the CNI plugins have run, and dockerd makes its NAT rules later
still. So each pod is checked whenever its links, addresses or traffic control change, and every few seconds besides.
"""

import random
from collections.abc import Callable
from contextlib import closing, suppress
from typing import NoReturn

import trio

from kernel.notices import ChangeListener
from proxy.node import NodeProxy
from proxy.node_context import NodeContext
from proxy.pod_proxy import PodProxy

# A pod with no changes is checked at this interval, or less often if the node would exceed this rate of checks.
_MIN_INTERVAL, _CHECKS_PER_SECOND = 2.0, 10
# A change is checked at once, and again after this long, since rules often follow a new link and send no notice.
_FOLLOW_UP = 0.5
# After this many changes in a row, each check first pauses, so that a pod cannot keep the agent busy.
_PROMPT_CHECKS, _PAUSE = 20, 0.25
_MAX_CONCURRENT_CHECKS = 4  # each takes a worker thread


class CaptureMonitor:
    """Checks each captured pod in a task of its own, and calls `on_change` when rules must be written again.

    Run it only while this agent is in charge.
    """

    def __init__(self, context: NodeContext, proxy: NodeProxy, on_change: Callable[[], None]) -> None:
        self._context = context
        self._proxy = proxy
        self._on_change = on_change
        self._check_slots = trio.Semaphore(_MAX_CONCURRENT_CHECKS)

    async def run(self) -> NoReturn:
        followed: dict[PodProxy, trio.CancelScope] = {}
        async with trio.open_nursery() as nursery:
            while True:
                current = set(self._proxy.workloads.values())
                for pod_proxy in followed.keys() - current:
                    followed.pop(pod_proxy).cancel()
                for pod_proxy in current - followed.keys():
                    followed[pod_proxy] = trio.CancelScope()
                    nursery.start_soon(self._follow, pod_proxy, followed[pod_proxy])
                await self._context.wait_for_change(_MIN_INTERVAL)

    async def _follow(self, pod_proxy: PodProxy, scope: trio.CancelScope) -> None:
        with scope:
            while True:
                with suppress(OSError):  # the pod has gone, or the agent is out of descriptors for a moment
                    await self._check_on_changes(pod_proxy)
                await trio.sleep(_MIN_INTERVAL)

    async def _check_on_changes(self, pod_proxy: PodProxy) -> NoReturn:
        with pod_proxy.capture.namespace.entered():
            notices = ChangeListener.of_links()
        with closing(notices):
            changes_in_a_row = 0
            while True:
                async with self._check_slots:
                    await self._context.background_pause.wait()
                    changed = await self._proxy.check(pod_proxy)
                    if changed:
                        self._on_change()
                with trio.move_on_after(_FOLLOW_UP if changed or changes_in_a_row else self._interval()):
                    await trio.sleep(_PAUSE if changes_in_a_row >= _PROMPT_CHECKS else 0)
                    await trio.lowlevel.wait_readable(notices)
                changes_in_a_row = changes_in_a_row + 1 if notices.take() else 0

    def _interval(self) -> float:
        """The time until a pod's next check. Jitter keeps pods that were captured together from staying in step."""
        return max(_MIN_INTERVAL, len(self._proxy.workloads) / _CHECKS_PER_SECOND) * random.uniform(0.75, 1.25)
