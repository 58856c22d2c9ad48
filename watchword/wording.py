"""Lists in sentences."""

from collections.abc import Sequence

_MOST_NAMED = 3


def some_of(names: Sequence[str]) -> str:
    others = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {others:,} more" if others > 0 else "")
