"""`watchword verify`."""

import sys
from collections.abc import Iterator

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from identity.authority import LEAF_LIFETIME
from policy.federation import HBONE_PORT
from policy.flow import Endpoint
from policy.objects import Mesh
from watchword.analysis.ambient_paths import AmbientPath
from watchword.analysis.foreign_identities import spell_identity
from watchword.cli import options
from watchword.cli.cluster_options import ClusterOptions, with_cluster_options
from watchword.cli.output import count, left_out_fields, print_findings, print_json, print_table
from watchword.lab.client import Lab
from watchword.lab.protocol import Datapath, LabOptions
from watchword.sources.files import BadFilesError, FileFinding
from watchword.system.linux import require_linux
from watchword.verify.case import EXPECTATIONS_NAME, Case, Result, case_folders, describe, verify_offline
from watchword.verify.expectations import Expectation


@click.command()
@click.argument("paths", nargs=-1, type=options.PATH, metavar="[DIR]...")
@click.option(
    "--expect",
    type=options.PATH,
    metavar="FILE",
    help="A table of expected verdicts, to check against the manifests of -f, or else against the cluster.",
)
@click.option(
    "--live",
    is_flag=True,
    help="Send real packets through a temporary lab. This also checks whether each denial is refused or silent, and"
    " whether the traffic is encrypted. Needs Linux.",
)
@click.option(
    "--mesh",
    type=click.Choice(["audit", "enforce"]),
    help="Check as if every namespace had this value, or a stricter one, in its watchword.dev/mesh label.",
)
@options.datapath
@with_cluster_options
@options.output
def verify(
    paths: tuple[str, ...],
    expect: str | None,
    live: bool,
    mesh: str | None,
    origin: ClusterOptions,
    output: str,
    datapath: str | None = None,
) -> None:
    """Test policies against a table of expected verdicts.

    Each DIR holds manifests and a table named expect.tsv, or holds folders that do. The table's columns are from, to,
    protocol, port, verdict (allow or deny) and optionally mtls (yes or no). Write from, to and port as for `watchword
    explain`.

    A row must hold for every replica of a workload, and every backend of a Service. The exit status is 1 if a row does
    not.

    \b
    Examples:
      watchword verify examples
      watchword verify --live --mesh audit examples/shop
      watchword verify -f policies/ -f deployments/ --expect expect.tsv
      watchword verify --context staging --expect expect.tsv
    """
    if (origin.files and not expect) or not (paths or expect):
        raise click.UsageError("Name a folder with an expect.tsv, or give --expect to check -f or the cluster.")
    if expect and not origin.files and (live or paths):
        raise click.UsageError("With --live or a folder, --expect cannot check the cluster; give manifests with -f.")
    if datapath and not live:
        raise click.UsageError("--datapath needs --live, since the verdicts are the same on every datapath.")
    if live:
        require_linux("verify --live")
    inputs = [(origin, expect)] if expect else []
    folders = (folder for path in paths for folder in case_folders(path))
    inputs += [(origin._replace(files=(str(folder),)), str(folder / EXPECTATIONS_NAME)) for folder in folders]
    cases = _load(inputs, Mesh[mesh.upper()] if mesh else Mesh.DISABLED)

    results = (
        _run_live(cases, origin, Datapath(datapath or Datapath.ROUTED))
        if live
        else [verify_offline(case) for case in cases]
    )
    mismatches = [
        (case, result)
        for case, case_results in zip(cases, results, strict=True)
        for result in case_results
        if not result.matches
    ]
    rows = sum(case.rows for case in cases)
    unprobed = [(case.name, line) for case in cases for line in case.unprobed_lines] if live else []
    print_findings(doubt for case in cases for doubt in case.doubts)
    print_findings(dict.fromkeys(_not_probed(cases)) if live else ())
    if output == "json":
        print_json(
            {
                "live": live,
                "cases": len(cases),
                "rows": rows,
                "notProbed": [{"file": file, "line": line} for file, line in unprobed],
                "mismatches": [_as_json(*mismatch) for mismatch in mismatches],
                **left_out_fields(finding for case in cases for finding in (*case.left_out, *case.doubts)),
            }
        )
    else:
        if mismatches:
            print_table(
                ("ROW", "FROM", "TO", "PORT", "EXPECTED", "FOUND", "DECIDED BY"),
                (_row(*mismatch) for mismatch in mismatches),
            )
        how = "with real packets" if live else "offline"
        how += f", but {len(unprobed):,} of them only offline" if unprobed else ""
        found = count(len(mismatches), "mismatch", "mismatches")
        click.echo(f"{count(rows, 'row')} in {count(len(cases), 'case')} checked {how}: {found}")
    sys.exit(1 if mismatches else 0)


def _not_probed(cases: list[Case]) -> Iterator[FileFinding]:
    for case in cases:
        for expectation in case.expectations:
            reason = expectation.why_not_probed
            if reason:
                yield FileFinding(
                    case.name, expectation.line, None, f"was checked only offline: {reason}", warning=True
                )


def _load(inputs: list[tuple[ClusterOptions, str]], mesh: Mesh) -> list[Case]:
    """Load every case, and report the errors of all their files together."""
    cases = []
    errors: list[FileFinding] = []
    for cluster_options, table in inputs:
        try:
            cases.append(Case.load(cluster_options.snapshot(), table, cluster_options.namespace, mesh))
        except BadFilesError as error:
            errors += error.errors
    if errors:
        raise BadFilesError(errors)
    return cases


def _run_live(cases: list[Case], cluster_options: ClusterOptions, datapath: Datapath) -> list[list[Result]]:
    from watchword.verify.live import verify_live  # imported late, since the offline check must not need Linux

    arguments = ("--node-traffic=kubelet",) if cluster_options.installation().kubelet_only else ()
    seconds = int(LEAF_LIFETIME.total_seconds())
    settings = LabOptions(cluster_options.trust_domain, seconds, agent_arguments=arguments, datapath=datapath)
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with (
        Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress,
        Lab.temporary(settings) as lab,
    ):
        task = progress.add_task(
            "probing", total=sum(expectation.can_be_probed for case in cases for expectation in case.expectations)
        )
        return [verify_live(lab, case, lambda: progress.advance(task)) for case in cases]


def _row(case: Case, result: Result) -> tuple[object, ...]:
    expected = result.expectation
    direction, answer = result.decision.decisive
    reason = " ".join(str(part) for part in (f"{direction}:", answer.step, answer.policy, answer.rule) if part)
    if expected.ambient is AmbientPath.ZTUNNEL:
        reason += f" (at port {HBONE_PORT}, between two ambient pods)"
    elif expected.ambient and expected.ambient.fails:
        reason += f" ({expected.ambient}; see watchword explain)"
    port = f"{expected.flow.port}/{expected.flow.protocol}"
    wanted = describe(expected.allowed, expected.mtls)
    return (
        f"{case.name}:{expected.line}",
        _client(expected),
        _end(expected.destination, expected.flow.destination),
        port,
        wanted,
        result.found,
        reason,
    )


def _client(expected: Expectation) -> str:
    """The client as the row names it, followed by the node that ingress policy sees in its place after SNAT."""
    seen = expected.flow.source
    if seen.node and expected.source.removeprefix("node/") not in (seen.node.ref.name, str(seen.address)):
        return f"{expected.source} (seen as {seen.node.ref.name})"
    return _end(expected.source, seen)


def _end(written: str, end: Endpoint) -> str:
    """An end as the row names it. If that stands for several, add the pod, address or name that mismatched."""
    if end.names and written.startswith("*.") and not written.lower().startswith(end.names[0]):
        return f"{written} ({end.names[0]})"
    if end.federated and written.startswith("spiffe:"):
        return written if "@" in written else f"{written} ({end.address})"
    if end.federated and end.identity:
        return f"{written} ({spell_identity(end.identity)})"
    return f"{written} ({end.pod.ref.name})" if end.pod and written != str(end.pod.ref) else written


def _as_json(case: Case, result: Result) -> dict[str, object]:
    expected = result.expectation
    return {
        "file": case.name,
        "line": expected.line,
        "from": expected.source,
        "to": expected.destination,
        "pods": {"from": expected.flow.source.fields()["pod"], "to": expected.flow.destination.fields()["pod"]},
        "ends": {"from": expected.flow.source.fields(), "to": expected.flow.destination.fields()},
        "protocol": expected.flow.protocol,
        "port": expected.flow.port,
        "expected": describe(expected.allowed, expected.mtls),
        "found": result.found,
        "ambient": expected.ambient,
        "egress": result.decision.egress.fields(),
        "ingress": result.decision.ingress.fields(),
    }
