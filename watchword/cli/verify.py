"""`watchword verify`."""

import sys
from collections.abc import Sequence

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from identity.authority import LEAF_LIFETIME
from policy.objects import Mesh
from watchword.cli import options
from watchword.cli.output import count, print_findings, print_json, print_table
from watchword.lab.client import Lab
from watchword.lab.protocol import Options
from watchword.sources.files import BadFilesError, Finding
from watchword.verify.case import EXPECTATIONS_NAME, Case, Result, case_folders, describe, verify_offline
from watchword.verify.live import verify_live


@click.command()
@click.argument("folders", nargs=-1, metavar="DIR...")
@options.files(required=False)
@click.option("--expect", metavar="FILE", help="The expected verdicts for the manifests of -f.")
@click.option("--live", is_flag=True, help="Use real packets in a lab; also check how a denial shows, and the wire.")
@click.option("--mesh", type=click.Choice(["audit", "enforce"]), help="Enrol every namespace first.")
@options.namespace
@options.trust_domain
@options.output
def verify(
    folders: tuple[str, ...],
    files: tuple[str, ...],
    expect: str | None,
    live: bool,
    mesh: str | None,
    namespace: str,
    trust_domain: str,
    output: str,
) -> None:
    """Check manifests against expected verdicts.

    Each DIR holds manifests and an expect.tsv, or holds folders that do. The table's columns are from, to, protocol,
    port, verdict (allow or deny) and, if wanted, mtls (yes or no).

    \b
    Examples:
      watchword verify examples/shop
      watchword verify --live --mesh audit tests/cases/*
      watchword verify -f policies/ -f pods.yaml --expect expect.tsv
    """
    if bool(files) != bool(expect) or not (folders or files):
        raise click.UsageError("Name one or more folders, or give both -f and --expect.")
    inputs: list[tuple[Sequence[str], str]] = [(files, expect)] if expect else []
    inputs += [([str(each)], str(each / EXPECTATIONS_NAME)) for folder in folders for each in case_folders(folder)]
    cases = _load(inputs, namespace, trust_domain, Mesh[mesh.upper()] if mesh else Mesh.DISABLED)

    results = _run_live(cases, trust_domain) if live else [verify_offline(case) for case in cases]
    mismatches = [(case, each) for case, own in zip(cases, results, strict=True) for each in own if not each.matches]
    rows = sum(map(len, results))
    if output == "json":
        print_json(
            {
                "live": live,
                "cases": len(cases),
                "rows": rows,
                "mismatches": [_as_json(*each) for each in mismatches],
            }
        )
    else:
        if mismatches:
            print_table(
                ("ROW", "FROM", "TO", "PORT", "EXPECTED", "FOUND", "DECIDED BY"),
                (_row(*each) for each in mismatches),
            )
        how = "with real packets" if live else "offline"
        found = count(len(mismatches), "mismatch", "mismatches")
        click.echo(f"{count(rows, 'row')} in {count(len(cases), 'case')} checked {how}: {found}")
    sys.exit(1 if mismatches else 0)


def _load(inputs: list[tuple[Sequence[str], str]], namespace: str, trust_domain: str, mesh: Mesh) -> list[Case]:
    cases = []
    errors: list[Finding] = []
    for paths, expectations in inputs:
        try:
            cases.append(Case.load(paths, expectations, namespace, trust_domain, mesh))
            print_findings(cases[-1].warnings)
        except BadFilesError as error:
            errors += error.errors
    if errors:
        raise BadFilesError(errors)
    return cases


def _run_live(cases: list[Case], trust_domain: str) -> list[list[Result]]:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with (
        Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress,
        Lab.temporary(Options(trust_domain, int(LEAF_LIFETIME.total_seconds()))) as lab,
    ):
        task = progress.add_task("probing", total=sum(len(case.expectations) for case in cases))
        return [verify_live(lab, case, lambda: progress.advance(task)) for case in cases]


def _row(case: Case, result: Result) -> tuple[object, ...]:
    expected = result.expectation
    direction, answer = result.decision.decisive
    reason = " ".join(str(part) for part in (f"{direction}:", answer.step, answer.policy, answer.rule) if part)
    port = f"{expected.flow.port}/{expected.flow.protocol}"
    wanted = describe(expected.allowed, expected.mtls)
    return (
        f"{case.name}:{expected.line}",
        expected.source,
        expected.destination,
        port,
        wanted,
        result.found,
        reason,
    )


def _as_json(case: Case, result: Result) -> dict[str, object]:
    expected = result.expectation
    return {
        "file": case.name,
        "line": expected.line,
        "from": expected.source,
        "to": expected.destination,
        "protocol": expected.flow.protocol,
        "port": expected.flow.port,
        "expected": describe(expected.allowed, expected.mtls),
        "found": result.found,
        "egress": result.decision.egress.fields(),
        "ingress": result.decision.ingress.fields(),
    }
