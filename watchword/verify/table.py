"""Splits a table into cells, whether it was typed in an editor or saved by a spreadsheet."""

import csv
import re
from collections.abc import Collection, Iterator

from watchword.sources.text import UnreadableError

_DELIMITERS = "\t,;"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[\s,;]*', re.IGNORECASE)  # Excel's way to name the delimiter


def rows_of(text: str, columns: Collection[str]) -> Iterator[tuple[int, list[str]]]:
    """Yield the header and then each row, with the line on which it starts. Raises UnreadableError.

    The header is the first line that names all of `columns`. A title may come before it. Empty rows, and
    lines that start with #, are skipped.
    """
    lines = text.split("\n")
    stated = _SEPARATOR_LINE.fullmatch(lines[0])
    start, delimiter = _find_header(lines, stated[1] if stated else _DELIMITERS, columns)
    while start < len(lines):
        cells, length = ([], 1) if lines[start].lstrip().startswith("#") else _row_at(lines, start, delimiter)
        if "".join(cells).strip(" \t,;") and not cells[0].startswith("#"):
            yield start + 1, cells
        start += length


def _find_header(lines: list[str], delimiters: str, columns: Collection[str]) -> tuple[int, str | None]:
    """The header's index and delimiter. None stands for any run of spaces."""
    first = None
    for index, line in enumerate(lines):
        if line.lstrip().startswith("#") or not line.strip(" \t,;") or _SEPARATOR_LINE.fullmatch(line):
            continue
        first = index if first is None else first
        for delimiter in (*delimiters, None):
            cells = {cell.strip().strip('"').strip().lower() for cell in line.split(delimiter)}
            if cells.issuperset(columns):
                return index, delimiter
        # A row above the header must not pass for a title, since it would never be checked.
        if re.search(r"\b(tcp|udp|sctp)\b.*\b(allow|deny)\b|\b(allow|deny)\b.*\b(tcp|udp|sctp)\b", line, re.IGNORECASE):
            break
    return (len(lines) if first is None else first), None


def _row_at(lines: list[str], start: int, delimiter: str | None) -> tuple[list[str], int]:
    """The cells of the row that starts at this index, and its number of lines. A quoted cell may hold line breaks."""
    if delimiter is None:
        return lines[start].split(), 1
    rest = (f"{lines[index]}\n" for index in range(start, len(lines)))
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=delimiter != " ")
    try:
        cells = next(reader)
        if reader.line_num > 1:
            # A stray quote would swallow the rows below it, unchecked. Only the strict reader refuses that.
            own = [f"{line}\n" for line in lines[start : start + reader.line_num]]
            next(csv.reader(own, reader.dialect, strict=True))
    except csv.Error as error:
        raise UnreadableError(f"cannot be split into cells: {error}; check its quotes", start + 1) from None
    return [cell.strip() for cell in cells], reader.line_num
