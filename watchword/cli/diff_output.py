"""Prints the result of `watchword diff`, for a terminal or for a pull request."""

from collections.abc import Sequence
from typing import NamedTuple

import click

from watchword.cli import markdown
from watchword.cli.output import print_table
from watchword.errors import printable
from watchword.sources.files import FileFinding
from watchword.wording import some_of


class DiffSummary(NamedTuple):
    """What a diff has found, in words."""

    added: Sequence[str]  # the names of ends
    removed: Sequence[str]
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    remarks: Sequence[str]  # sentences of our own, which hold no user's text


def print_text(summary: DiffSummary, left_out: Sequence[FileFinding]) -> None:
    """The warnings about what was left out have been printed already."""
    for title, names in _changed_ends(summary):
        click.echo(f"{title}: {printable(', '.join(names))}\n")
    if summary.rows:
        print_table(summary.header, summary.rows)
    click.echo("" if summary.rows else _no_changes(left_out))
    for remark in summary.remarks:
        click.echo(remark)
    if left_out:
        places = some_of(list(dict.fromkeys(finding.place for finding in left_out)))
        click.echo(printable(f"This may be incomplete, since something was left out; see the warnings on {places}."))


def print_markdown(summary: DiffSummary, left_out: Sequence[FileFinding]) -> None:
    """A reviewer sees only this page, so it lists what was left out, and does so first."""
    parts = ["### Connection changes"]
    if left_out:
        parts.append("**This may be incomplete, since something was left out:**")
        parts.append(markdown.bullets(map(str, left_out)))
    if not summary.rows:
        parts.append(_no_changes(left_out))
    parts += summary.remarks
    if summary.rows:
        parts.append(markdown.table([title.capitalize() for title in summary.header], summary.rows))
    for title, names in _changed_ends(summary):
        parts += f"{title}:", markdown.bullets(names)
    click.echo("\n\n".join(parts))


def _changed_ends(summary: DiffSummary) -> list[tuple[str, Sequence[str]]]:
    return [(title, names) for title, names in (("Added", summary.added), ("Removed", summary.removed)) if names]


def _no_changes(left_out: Sequence[FileFinding]) -> str:
    return "No connection changes in what was read." if left_out else "No connection changes."
