"""Keeping an unexpected error in a side task from ending the service that runs it."""

from collections.abc import Awaitable, Callable
from typing import NoReturn

import structlog
import trio

RESTART_DELAY = 30.0

log = structlog.get_logger()


async def keep_running(
    work: Callable[[], Awaitable[object]], event: str, on_fault: Callable[[], None] = lambda: None
) -> NoReturn:
    """Start `work` again a while after it ends. An exception is logged as `event`, and does not reach the caller."""
    while True:
        try:
            await work()
        except Exception:
            log.exception(event, effect=f"it starts again in {RESTART_DELAY:.0f} s")
            on_fault()
        await trio.sleep(RESTART_DELAY)
