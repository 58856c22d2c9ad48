"""Tables that may run to many thousands of rows."""

from collections.abc import Iterable, Sequence

import click

from watchword.cli.output import print_table
from watchword.errors import printable

# Fitting a table to the terminal takes most of a millisecond for each row.
_MOST_FITTED = 200
_GUTTER = "   "


def print_long_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    if len(cells) <= _MOST_FITTED:
        print_table(header, cells)
        return
    widths = [max(map(len, column)) for column in zip(header, *cells, strict=True)]
    title, *lines = (_GUTTER.join(map(str.ljust, row, widths)) for row in (header, *cells))
    click.echo("\n".join(line.rstrip() for line in (title, "─" * len(title), *lines)))
