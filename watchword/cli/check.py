"""`watchword check`."""

import sys

import click

from watchword.cli import options
from watchword.cli.output import count, print_findings, print_json
from watchword.errors import printable
from watchword.sources.files import Finding, Manifests


@click.command()
@click.argument("paths", nargs=-1, metavar="PATH...")
@options.files(required=False)
@options.namespace
@options.output
def check(paths: tuple[str, ...], files: tuple[str, ...], namespace: str, output: str) -> None:
    """Validate manifests.

    Reports every error with its file, line and field. Kinds that have no bearing on policy are skipped.

    \b
    Examples:
      watchword check policies/
      helm template ./chart | watchword check -n shop -
    """
    if not (paths or files):
        raise click.UsageError("Name a file, a folder, or - for standard input.")
    manifests = Manifests([*paths, *files], namespace)
    errors, warnings = manifests.errors, manifests.warnings
    if output == "json":
        totals = {
            "valid": not errors,
            "files": manifests.files,
            "objects": len(manifests),
            "skipped": manifests.skipped,
        }
        print_json(totals | {"errors": list(map(_as_json, errors)), "warnings": list(map(_as_json, warnings))})
    else:
        print_findings(manifests.findings)
        summary = f"{count(len(manifests), 'object')} in {count(manifests.files, 'file')}"
        summary += f": {count(len(errors), 'error')}, {count(len(warnings), 'warning')}"
        if manifests.skipped:
            summary += f" (skipped: {', '.join(f'{n} {kind}' for kind, n in sorted(manifests.skipped.items()))})"
        click.echo(printable(summary))
    sys.exit(2 if errors else 0)


def _as_json(finding: Finding) -> dict[str, object]:
    return {"file": finding.file, "line": finding.line, "field": finding.field, "message": finding.message}
