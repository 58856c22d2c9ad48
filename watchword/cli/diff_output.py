"""Prints the result of `watchword diff`, for a terminal or for a pull request."""

from collections.abc import Sequence
from typing import NamedTuple

import click

from watchword.cli import diff_use, markdown
from watchword.cli.output import print_table
from watchword.errors import printable
from watchword.sources.files import FileFinding
from watchword.wording import some_of

_IN_USE = "These connections would close, and are in use:"


class DiffSummary(NamedTuple):
    """What a diff has found, in words."""

    added: Sequence[str]  # the names of ends
    removed: Sequence[str]
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    remarks: Sequence[str]  # sentences of our own, which hold no user's text
    in_use: Sequence[Sequence[object]] = ()  # a row for each closed connection that is really in use
    use_notes: Sequence[str] = ()  # for which period that is known, or why it is not


def print_text(summary: DiffSummary, left_out: Sequence[FileFinding]) -> None:
    """The warnings about what was left out have been printed already."""
    for title, names in _changed_ends(summary):
        click.echo(f"{title}: {printable(', '.join(names))}\n")
    if summary.rows:
        print_table(summary.header, summary.rows)
    click.echo("" if summary.rows else _no_changes(left_out))
    for remark in summary.remarks:
        click.echo(remark)
    if summary.in_use:
        click.echo(f"\n{_IN_USE}")
        print_table(diff_use.HEADER, summary.in_use)
        click.echo()
    for sentence in _use_notes(summary):
        click.echo(printable(sentence))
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
    if summary.in_use:
        parts += f"**{_IN_USE}**", markdown.table([title.capitalize() for title in diff_use.HEADER], summary.in_use)
        parts.append("All the changes:")
    if summary.rows:
        parts.append(markdown.table([title.capitalize() for title in summary.header], summary.rows))
    if summary.use_notes:
        parts.append(markdown.bullets(_use_notes(summary)))
    for title, names in _changed_ends(summary):
        parts += f"{title}:", markdown.bullets(names)
    click.echo("\n\n".join(parts))


def _use_notes(summary: DiffSummary) -> list[str]:
    return [f"{note[0].upper()}{note[1:]}." for note in summary.use_notes]


def _changed_ends(summary: DiffSummary) -> list[tuple[str, Sequence[str]]]:
    return [(title, names) for title, names in (("Added", summary.added), ("Removed", summary.removed)) if names]


def _no_changes(left_out: Sequence[FileFinding]) -> str:
    return "No connection changes in what was read." if left_out else "No connection changes."
