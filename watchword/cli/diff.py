"""`watchword diff`."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import click

from policy.decide import Answer
from policy.federation import HBONE_PORT
from watchword.analysis.ambient_paths import AmbientPath
from watchword.analysis.matrix.changes import Effect, VerdictChange, changed
from watchword.analysis.matrix.ends import MatrixEnd, ends_of
from watchword.analysis.matrix.evaluator import MatrixEvaluator
from watchword.analysis.matrix.grid import Block, PairResult, count_pairs, evaluate_pairs, regroup
from watchword.analysis.matrix.ports import PortSet
from watchword.analysis.matrix.report import MatrixReport, spell_ports
from watchword.analysis.matrix.usage import Use
from watchword.analysis.named_accounts import accounts_without_pods, with_accounts
from watchword.analysis.snapshot import Snapshot
from watchword.analysis.tenants.matrix import TenantMatrix, UncertainPair
from watchword.analysis.tenants.snapshot import TenantSnapshot
from watchword.analysis.unseen_changes import unseen_changes
from watchword.cli import options
from watchword.cli.cluster_options import ClusterOptions, with_cluster_options
from watchword.cli.diff_output import DiffSummary, print_markdown, print_text
from watchword.cli.diff_use import HIDDEN_SERVERS, UseMarks, closes_any, row_of
from watchword.cli.output import UNKNOWN_STATUS, count, left_out_fields, print_findings, print_json, print_warnings
from watchword.cli.tenant_pairs import diff_entries, diff_rows
from watchword.cli.usage_input import check_standard_input, flows_option, read_use
from watchword.errors import WatchwordError

_EFFECT_LABELS = {
    Effect.OPENS: "opens",
    Effect.CLOSES: "closes",
    Effect.LOSES_MTLS: "loses mTLS",
    Effect.GAINS_MTLS: "gains mTLS",
}


@click.command()
@with_cluster_options
@click.option(
    "--to",
    "new_files",
    metavar="PATH",
    multiple=True,
    help="The new manifests: a file, a folder, or - for standard input. May be repeated.",
)
@click.option(
    "--overlay", is_flag=True, help="Apply the manifests of --to on top of those of -f, instead of replacing them."
)
@click.option(
    "--enforce",
    type=click.Choice(["new", "both"]),
    is_flag=False,
    flag_value="new",
    help="Treat namespaces and policies in audit mode as enforced, in the new state or in both. With no value, it"
    " means new.",
)
@flows_option
@options.formats("table", "json", "markdown", help_text="markdown is for a comment on a pull request.")
def diff(
    origin: ClusterOptions,
    new_files: tuple[str, ...],
    overlay: bool,
    enforce: str | None,
    output: str,
    flow_files: tuple[str, ...] = (),
) -> None:
    """List the connections that a change would open or close.

    Without -f, the cluster is the old state, and the manifests of --to are applied on top of it, as `kubectl diff`
    does. With -f, those files are the old state, and the files of --to are the whole new state. Nothing is changed in
    either case.

    A connection that closes is marked if it is really in use, by the cluster's flow record or by the files of --flows.

    The exit status is 1 if any connection opens, closes, or gains or loses mTLS. Whatever was left out and could
    change the answer gets a warning, and with --strict the status is then 2. If you may read only your own namespace,
    it is 3 if nothing is certain to change, but a connection with something that you may not read could.

    \b
    Examples:
      watchword diff -f main/manifests --to manifests
      watchword diff --strict -o markdown -f main.yaml --to pull-request.yaml
      watchword diff -f examples/shop --overlay --to one-more-policy.yaml
      watchword diff --to suggested.yaml --enforce
      watchword diff --enforce
    """
    if not new_files and enforce != "new":
        raise WatchwordError("there is nothing to compare; give --to NEW, or --enforce alone")
    if "-" in origin.files and "-" in new_files:
        raise WatchwordError("standard input can be only one of the two states; put the other in a file")
    check_standard_input(flow_files, *origin.files, *new_files)
    manifests = origin.read(new_files)
    print_warnings(manifests)
    applied = manifests.checked()
    old = origin.readable_snapshot(found.ref.namespace for found, _ in applied if found.ref.namespace)
    if origin.files and new_files and not overlay:
        new = Snapshot(applied, old.installation, previous=old.manifests)
    elif isinstance(old, TenantSnapshot):
        new = old.after(applied)
    else:
        new = old.with_applied(applied)
    # A new object can be refused because it conflicts with one of the old state, so check again with both.
    manifests.add_refusals(new.cluster)
    manifests.checked()
    has_workloads = bool(old.workloads or new.workloads)
    accounts = accounts_without_pods(old, new)
    old = with_accounts(old, accounts)
    new = with_accounts(new, accounts, earlier=old)

    before, after = MatrixEvaluator(old, enforce=enforce == "both"), MatrixEvaluator(new, enforce=enforce is not None)
    ends = ends_of(before, after)
    tenant = TenantMatrix(ends, before, after) if isinstance(old, TenantSnapshot) else None
    ends = tenant.ends if tenant else ends
    results = list(evaluate_pairs(ends, ends, changed))
    if not (has_workloads or count_pairs(results)):
        raise WatchwordError("neither state has a workload, so no connection can be compared; add their manifests")
    unseen = [*unseen_changes(old, new), *(finding for finding in new.left_out if finding not in old.left_out)]
    pairs: list[UncertainPair] = []
    uncertain: list[UncertainPair] = []
    is_unknown = False
    if tenant:
        results, pairs = tenant.certain(results), tenant.uncertain()
        uncertain, is_unknown = [pair for pair in pairs if pair.changes], tenant.may_hide_changes(pairs)
        unseen += [tenant.snapshot.limit()] if is_unknown else []
    print_findings(unseen)
    left_out = list(dict.fromkeys([*old.left_out, *manifests.left_out, *unseen]))
    use_matters = flow_files or closes_any(results) or any(pair.may_close for pair in uncertain)
    usage, remarks = read_use(origin, flow_files, ends, old, new) if use_matters else (None, [])
    marks, use_notes = UseMarks(usage), [remark.text for remark in remarks]
    if any(pair.may_close and not isinstance(pair.destination, MatrixEnd) for pair in uncertain):
        use_notes.append(HIDDEN_SERVERS)
    at_risk = marks.uncertain_uses(pairs)
    if output == "json":
        for_tenant = (
            {"uncertain": diff_entries(uncertain), "uncertainUse": list(map(Use.fields, at_risk))} if tenant else {}
        )
        print_json(_as_json(ends, results, marks) | for_tenant | {"useNotes": use_notes} | left_out_fields(left_out))
    else:
        summary = _summary(ends, results, marks, audits=after.audits)._replace(use_notes=use_notes)
        summary = summary._replace(uncertain=list(diff_rows(uncertain)), uncertain_use=list(map(row_of, at_risk)))
        (print_markdown if output == "markdown" else print_text)(summary, left_out)
    sys.exit(1 if count_pairs(results) else UNKNOWN_STATUS if is_unknown else 0)


def _as_json(
    ends: list[MatrixEnd], results: list[Block[PairResult[VerdictChange]]], marks: UseMarks
) -> dict[str, object]:
    return {
        "ends": [end.fields() for end in ends],
        "added": _missing_from(0, ends),
        "removed": _missing_from(1, ends),
        "changes": MatrixReport(ends).entries(regroup(results, iter), marks.fields),
    }


def _missing_from(state: int, ends: list[MatrixEnd]) -> list[str]:
    """The names of the ends that the old state (0) or the new state (1) does not have."""
    return [end.name for end in ends if not end.roles[state]]


class _Row(NamedTuple):
    effect: Effect
    cells: tuple[str | None, ...]
    ports: PortSet


def _summary(
    ends: list[MatrixEnd], results: list[Block[PairResult[VerdictChange]]], marks: UseMarks, *, audits: bool
) -> DiffSummary:
    report, blocks = MatrixReport(ends), regroup(results, _rows)
    rows, totals, remarks = [], [], []
    for effect, words in _EFFECT_LABELS.items():
        matching = [block for block in blocks if block.value.effect is effect]
        if marks.usage:
            matching = [_with_use(block, marks) for block in matching]
        if matching:
            rows += [[words if row[2] else "", *row] for row in report.rows(matching, lambda row: row.cells)]
            totals.append(f"{words}: {count_pairs(matching):,}")
    if rows:
        remarks.append(f"This changes {count(count_pairs(blocks), 'pair')} of ends ({', '.join(totals)}).")
        changes = (part.about for block in results for part in block.value)
        if any(AmbientPath.ZTUNNEL in (change.ambient_before, change.ambient_after) for change in changes):
            remarks.append(f"Between two ambient pods only port {HBONE_PORT} is decided, and the mTLS is Istio's own.")
    if audits:
        remarks.append("Audit mode denies nothing yet; add --enforce to see what enforcing it would change.")
    header = (
        "CHANGE",
        "FROM",
        "TO",
        "PORTS",
        "DIRECTION",
        "STEP",
        "POLICY",
        "RULE",
        *(["IN USE"] if marks.usage else []),
    )
    return DiffSummary(_missing_from(0, ends), _missing_from(1, ends), header, rows, remarks, marks.rows(results))


def _with_use(block: Block[_Row], marks: UseMarks) -> Block[_Row]:
    row = block.value
    label = marks.label(block, row.ports) if row.effect is Effect.CLOSES else None
    return block._replace(value=row._replace(cells=(*row.cells, label)))


def _rows(result: PairResult[VerdictChange]) -> Iterator[_Row]:
    """One row for all the ports that change in the same way and for the same cause."""
    merged = defaultdict[tuple[Effect, int | None, tuple[str | None, ...]], PortSet](PortSet)
    for change, ports, version in result:
        step, policy, rule = _cause(change)
        merged[change.effect, version, (change.direction, f"{step}{_ambient_remark(change)}", policy, rule)] |= ports
    for (effect, version, cause), ports in merged.items():
        yield _Row(effect, (spell_ports(ports, version), *cause), ports)


def _cause(change: VerdictChange) -> tuple[str | None, str | None, str | None]:
    """The step, policy and rule that decide in the new state. If no policy does, the old state's is named."""
    if change.after is None:
        return "removed" if change.before else "enrolment", None, None
    if change.after.policy is None and change.before and change.before.policy:
        return change.after.step, f"was {_policy(change.before)}", change.before.rule
    return change.after.step, _policy(change.after), change.after.rule


def _ambient_remark(change: VerdictChange) -> str:
    """What follows the step, if the ambient mesh has a part in the change."""
    if change.ambient_after is AmbientPath.ZTUNNEL:
        return f" (at {HBONE_PORT})"
    if change.ambient_after and change.ambient_after.fails:
        return f" ({change.ambient_after})"
    return f" (was at {HBONE_PORT})" if change.ambient_before is AmbientPath.ZTUNNEL else ""


def _policy(answer: Answer) -> str | None:
    return f"{answer.policy.kind} {answer.policy}" if answer.policy else None
