"""The file in which an agent keeps the learnt names for the next one, whether it hands over or crashes.

Each line is one JSON array, and is appended as its answer is read. Now and then the file is replaced by one that has
only what is still known. It is in the run folder, so it does not outlast the node's pods.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec import Struct

from kernel.files import replacing
from policy.addresses import parse_address

FILE_NAME = "learnt-names.jsonl"

_MIN_REWRITE_BYTES = 1 << 20


class Entry(Struct, array_like=True):
    """A field may be added at the end, with a default, and none may change."""

    pod: str  # tells a pod and its sandbox from any other
    names: tuple[str, ...]
    addresses: list[str]
    expiry: float


class Journal:
    """Only the agent that is in charge of the node may write. Writing raises OSError."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None
        self._rewritten_bytes = 0

    @property
    def is_open(self) -> bool:
        return self._file is not None

    @property
    def is_overgrown(self) -> bool:
        return self._file is not None and self._file.tell() > _MIN_REWRITE_BYTES + 4 * self._rewritten_bytes

    def read(self) -> Iterator[Entry]:
        """A line that cannot be read, as when a crash has cut it short, is skipped. That opens nothing."""
        with suppress(FileNotFoundError), self._path.open("rb") as lines:
            for line in lines:
                with suppress(ValueError, RecursionError, msgspec.DecodeError):
                    entry = msgspec.json.decode(line, type=Entry)
                    for address in entry.addresses:
                        parse_address(address)  # one that nftables refuses would fail every write of the table
                    yield entry

    def rewrite(self, entries: Iterable[Entry]) -> None:
        """Replace the file, and keep it open for `append`."""
        self.close()
        text = msgspec.json.Encoder().encode_lines(entries)
        with replacing(self._path, 0o600) as file:
            file.write(text)
        self._file, self._rewritten_bytes = self._path.open("ab", buffering=0), len(text)

    def append(self, entry: Entry) -> None:
        if self._file:
            self._file.write(msgspec.json.encode(entry) + b"\n")

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None
