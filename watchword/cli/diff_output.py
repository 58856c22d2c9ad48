"""Prints the result of `watchword diff`, for a terminal or for a pull request."""

from collections.abc import Sequence
from typing import NamedTuple

import click

from watchword.cli import diff_use, markdown, tenant_pairs
from watchword.cli.output import print_table
from watchword.errors import printable
from watchword.sources.files import FileFinding
from watchword.wording import some_of

_IN_USE = "These connections would close, and are in use:"
_UNCERTAIN_USE = "These connections may close, and are in use:"
_UNCERTAIN = "Your own policies' verdicts change for these, whose other side you may not read:"


class DiffSummary(NamedTuple):
    """What a diff has found, in words."""

    added: Sequence[str]  # the names of ends
    removed: Sequence[str]
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    remarks: Sequence[str]  # sentences of our own, which hold no user's text
    in_use: Sequence[Sequence[object]] = ()  # a row for each closed connection that is really in use
    use_notes: Sequence[str] = ()  # for which period that is known, or why it is not
    uncertain: Sequence[Sequence[object]] = ()  # for a tenant, a row for each change whose effect is not certain
    uncertain_use: Sequence[Sequence[object]] = ()  # a row for each of those that may close, and is in use


def print_text(summary: DiffSummary, left_out: Sequence[FileFinding]) -> None:
    """The warnings about what was left out have been printed already."""
    for title, names in _changed_ends(summary):
        click.echo(f"{title}: {printable(', '.join(names))}\n")
    if summary.rows:
        print_table(summary.header, summary.rows)
    click.echo("" if summary.rows else _no_changes(summary, left_out))
    for remark in summary.remarks:
        click.echo(remark)
    if summary.uncertain:
        click.echo(f"\n{_UNCERTAIN}")
        print_table(tenant_pairs.DIFF_HEADER, summary.uncertain)
        click.echo()
    for title, rows in _uses(summary):
        click.echo(f"\n{title}")
        print_table(diff_use.HEADER, rows)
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
        parts.append(_no_changes(summary, left_out))
    parts += summary.remarks
    for heading, rows in _uses(summary):
        parts += f"**{heading}**", markdown.table([title.capitalize() for title in diff_use.HEADER], rows)
    if _uses(summary):
        parts.append("All the changes:")
    if summary.rows:
        parts.append(markdown.table([title.capitalize() for title in summary.header], summary.rows))
    if summary.uncertain:
        parts += (
            _UNCERTAIN,
            markdown.table([title.capitalize() for title in tenant_pairs.DIFF_HEADER], summary.uncertain),
        )
    if summary.use_notes:
        parts.append(markdown.bullets(_use_notes(summary)))
    for title, names in _changed_ends(summary):
        parts += f"{title}:", markdown.bullets(names)
    click.echo("\n\n".join(parts))


def _uses(summary: DiffSummary) -> list[tuple[str, Sequence[Sequence[object]]]]:
    tables = (_IN_USE, summary.in_use), (_UNCERTAIN_USE, summary.uncertain_use)
    return [(title, rows) for title, rows in tables if rows]


def _use_notes(summary: DiffSummary) -> list[str]:
    return [f"{note[0].upper()}{note[1:]}." for note in summary.use_notes]


def _changed_ends(summary: DiffSummary) -> list[tuple[str, Sequence[str]]]:
    return [(title, names) for title, names in (("Added", summary.added), ("Removed", summary.removed)) if names]


def _no_changes(summary: DiffSummary, left_out: Sequence[FileFinding]) -> str:
    if summary.uncertain:
        return "No connection is certain to change."
    return "No connection changes in what was read." if left_out else "No connection changes."
