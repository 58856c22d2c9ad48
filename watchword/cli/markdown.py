"""Markdown for a pull request's comment or a job's summary.

Names and messages come from the pull request, so each goes in a code span. There, nothing is read as markup, and GitHub
makes no link, mention or emoji of it.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from watchword.errors import printable

# GitHub refuses a comment of more than 65,536 characters. A page has up to three lists and a table.
_MAX_TABLE_LENGTH, _MAX_LIST_LENGTH = 40_000, 6_000


def code(text: str) -> str:
    """A code span that shows the text as it is, but for control characters, which are spelt out."""
    text = printable(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{text}{padding}{fence}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A table whose cells are code spans. None is shown as a dash."""
    lines, hidden = _first([_line(map(_cell, row)) for row in rows], _MAX_TABLE_LENGTH)
    top = (_line(header), _line("---" for _ in header))
    return "\n".join((*top, *lines, *_remark(hidden, "row")))


def bullets(items: Iterable[str]) -> str:
    lines, hidden = _first([f"- {code(item)}" for item in items], _MAX_LIST_LENGTH)
    return "\n".join((*lines, *_remark(hidden, "item")))


def _cell(value: object) -> str:
    """A table is split at `|` before its spans are read, so that character needs an escape even within one."""
    if value is None:
        return "-"
    # A backslash of the text's own must not cancel that escape.
    return re.sub(r"(\\?)\|", lambda found: r"\ \|" if found[1] else r"\|", code(str(value))) if value != "" else ""


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _first(lines: list[str], room: int) -> tuple[list[str], int]:
    """The first lines that fit in `room` characters, and the number of the others."""
    for number, line in enumerate(lines):
        room -= len(line) + 1
        if room < 0:
            return lines[:number], len(lines) - number
    return lines, 0


def _remark(hidden: int, noun: str) -> Iterator[str]:
    if hidden:
        yield f"\n**There is no room for {hidden:,} more {noun}{'s' if hidden > 1 else ''}.** `-o json` lists them all."
