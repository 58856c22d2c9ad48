"""Reading a text file, however an editor or a shell saved it."""

import json
import sys
from pathlib import Path

STANDARD_INPUT = "-"
MAX_FILE_BYTES = 32 << 20


class UnreadableError(Exception):
    """A file cannot be read or parsed. The message is written to follow the file's name, which the caller adds."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


def display_name(path: str) -> str:
    return "<stdin>" if path == STANDARD_INPUT else path


def read_text(path: str, errors: str = "strict") -> str:
    """Read a file, or standard input for "-", and make every line end in a plain newline. Raises UnreadableError.

    `errors` is as for `bytes.decode`.
    """
    try:
        if path == STANDARD_INPUT:
            data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
        else:
            with Path(path).open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UnreadableError(f"cannot be read: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise UnreadableError(f"is larger than {MAX_FILE_BYTES >> 20} MiB; split it")
    text = _decode(data, errors).replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Joining files with `cat` leaves their byte order marks at the start of lines. DOS ends a file with Ctrl-Z.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")


def _decode(data: bytes, errors: str) -> str:
    encoding = json.detect_encoding(data).removesuffix("-sig")  # UTF-8, -16 or -32, with or without a byte order mark
    try:
        return data.decode(encoding, errors)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise UnreadableError(f"is not {encoding.upper()} text; save the file as UTF-8", line) from None
