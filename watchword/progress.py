"""Shows how far long work has got."""

import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

Item = TypeVar("Item")

_QUIET_SECONDS = 1.0


def with_progress(items: Iterable[Item], doing: str) -> Iterator[Item]:
    """Yield the items. Once that has taken a second, a terminal gets a progress bar, which goes at the end."""
    rest, show_at = iter(items), time.monotonic() + _QUIET_SECONDS
    for done, item in enumerate(rest, 1):
        yield item
        if time.monotonic() >= show_at and sys.stderr.isatty():
            # Imported here, so that an agent which reads files does not load them.
            from rich.console import Console
            from rich.progress import track

            total = len(items) if isinstance(items, Sized) else None
            yield from track(rest, doing, total, done, console=Console(stderr=True), transient=True)
