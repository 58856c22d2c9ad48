"""Letting a burst of connects to one peer share one dial, and so one handshake."""

from collections.abc import Awaitable, Callable, Hashable
from typing import TypeVar

import trio

from proxy.fairness import QuotaError
from proxy.relay.frames import TunnelError

Result = TypeVar("Result")


class _Dial:
    def __init__(self) -> None:
        self.over = trio.Event()
        self.error: Exception | None = None


class SharedDials:
    """The dials that one pod has in progress, by peer."""

    def __init__(self) -> None:
        self._running: dict[Hashable, _Dial] = {}

    async def dial_or_wait(self, peer: Hashable, dial: Callable[[], Awaitable[Result]]) -> Result | None:
        """Call `dial`, unless another task is dialling this peer. Then wait for that one, and return None.

        Its failure is raised here too. If each task had to fail in turn, the last would learn of it far too late.
        """
        # No variable here may still lead to the error once it is raised. With its traceback that would make a cycle,
        # which would keep the failed TLS session in memory until the next full garbage collection.
        if running := self._running.get(peer):
            await running.over.wait()
            try:
                if running.error:
                    raise running.error.with_traceback(None)
                return None
            finally:
                del running
        self._running[peer] = _Dial()
        try:
            return await dial()
        except (TunnelError, QuotaError) as error:
            self._running[peer].error = error
            raise
        finally:
            self._running.pop(peer).over.set()
