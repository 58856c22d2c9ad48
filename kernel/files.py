"""Replacing a file so that no reader sees it half written."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block ends with no error. It is not synced to disk."""
    draft = path.with_suffix(".new")
    try:
        draft.touch(mode)
        with draft.open("wb") as file:
            yield file
        draft.replace(path)
    finally:  # or it would keep a full folder full
        draft.unlink(missing_ok=True)
