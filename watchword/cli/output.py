"""Printing tables, JSON and warnings."""

import json
import sys
from collections.abc import Iterable, Sequence

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from watchword.errors import printable
from watchword.sources.files import FileFinding, Manifests
from watchword.wording import some_of

UNKNOWN_STATUS = 3  # the exit status if the answer depends on something that the user may not read

_STYLES = {"allow": "green", "deny": "red"}
_UNLIMITED_WIDTH = 10_000
# Fitting a table to the terminal takes most of a millisecond for each row, so longer tables are printed plainly.
_MAX_FITTED_ROWS = 200
_GUTTER = "   "
_WARNINGS = "watchword.warnings"  # the key of their number in the click context
_UNITS = {"d": 86_400, "h": 3600, "m": 60}


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def left_out_fields(left_out: Iterable[FileFinding]) -> dict[str, object]:
    """The part of a command's JSON that names what it has left out."""
    return {"leftOut": [finding.fields() for finding in left_out]}


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table. None is shown as a dash, and control characters are spelt out."""
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    (_print_fitted if len(cells) <= _MAX_FITTED_ROWS else _print_plain)(header, cells)


def _print_plain(header: Sequence[str], cells: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *cells, strict=True)]
    title, *lines = (_GUTTER.join(map(str.ljust, row, widths)) for row in (header, *cells))
    click.echo("\n".join(line.rstrip() for line in (title, "─" * len(title), *lines)))


def _print_fitted(header: Sequence[str], cells: list[list[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in header:
        table.add_column(title, overflow="fold")
    for row in cells:
        # Text keeps rich from reading the brackets in a user's names as markup.
        table.add_row(*(Text(cell, _STYLES.get(cell, "")) for cell in row))
    Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH).print(table)


def print_findings(findings: Iterable[FileFinding]) -> None:
    for finding in findings:
        count_warnings(1)
        click.secho(str(finding), fg="yellow" if finding.warning else "red", err=True)


def print_warnings(manifests: Manifests) -> None:
    """Print the files' warnings, and name the files that were skipped. Errors are left for `checked` to raise."""
    print_findings(manifests.warnings)
    print_skipped_files(manifests.skipped_files)


def print_skipped_files(files: Sequence[str]) -> None:
    if files:
        note(f"skipped as excluded, or as no manifest: {some_of(files)}")


def count_warnings(number: int) -> None:
    """Add to the running command's warnings, for --strict. Those that are printed here are counted already."""
    context = click.get_current_context(silent=True)
    if context:
        context.meta[_WARNINGS] = warnings_given() + number


def warnings_given() -> int:
    number: int = click.get_current_context().meta.get(_WARNINGS, 0)
    return number


def note(sentence: str) -> None:
    click.echo(printable(f"note: {sentence}"), err=True)


def warn(sentence: str) -> None:
    count_warnings(1)
    click.secho(printable(f"warning: {sentence}"), fg="yellow", err=True)


def rough_duration(seconds: int) -> str:
    """The time in the largest unit of which it has at least two, such as 90m or 3d."""
    return next((f"{seconds // size}{unit}" for unit, size in _UNITS.items() if seconds >= 2 * size), f"{seconds}s")


def count(number: int, noun: str, plural: str | None = None) -> str:
    """A number with its noun, such as "1 rule" or "1,200 rules"."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
