"""`watchword matrix`."""

import sys
from collections import defaultdict
from collections.abc import Iterator

import click

from policy.federation import HBONE_PORT
from policy.ports import Protocol
from watchword.analysis.ambient_paths import AmbientPath
from watchword.analysis.ends.resolver import EndResolver
from watchword.analysis.matrix.connections import PairDecision, allowed
from watchword.analysis.matrix.ends import MatrixEnd, ends_of
from watchword.analysis.matrix.evaluator import MatrixEvaluator
from watchword.analysis.matrix.grid import Block, PairResult, count_pairs, evaluate_pairs, regroup
from watchword.analysis.matrix.page import render_page
from watchword.analysis.matrix.ports import PORTS_OF, PortSet
from watchword.analysis.matrix.report import MatrixReport, spell_ports
from watchword.analysis.matrix.selection import select
from watchword.analysis.named_accounts import accounts_without_pods, doubts_about, with_accounts
from watchword.analysis.tenants.cases import namespaces_named_by
from watchword.analysis.tenants.matrix import TenantMatrix, UncertainPair
from watchword.analysis.tenants.snapshot import TenantSnapshot
from watchword.cli import options
from watchword.cli.cluster_options import ClusterOptions, with_cluster_options
from watchword.cli.output import UNKNOWN_STATUS, count, left_out_fields, print_findings, print_json, print_table
from watchword.cli.tenant_pairs import matrix_entries, print_uncertain
from watchword.cli.usage_input import check_standard_input, flows_option, read_use
from watchword.errors import WatchwordError
from watchword.wording import some_of

_BY_ISTIO = "Istio"  # in the column MTLS


@click.command()
@with_cluster_options
@click.option(
    "--from",
    "source_names",
    metavar="END",
    multiple=True,
    help="Show only connections from this client. May be repeated.",
)
@click.option(
    "--to",
    "destination_names",
    metavar="END",
    multiple=True,
    help="Show only connections to this server. May be repeated.",
)
@click.option("--enforce", is_flag=True, help="Treat namespaces and policies in audit mode as enforced.")
@flows_option
@options.formats(
    "table",
    "json",
    "html",
    help_text="html is one interactive page that needs no network. It also shows what was used.",
)
def matrix(
    origin: ClusterOptions,
    source_names: tuple[str, ...],
    destination_names: tuple[str, ...],
    enforce: bool,
    output: str,
    flow_files: tuple[str, ...] = (),
) -> None:
    """Show who can reach whom, and on which ports.

    Each row also says whether the connection is under mTLS, and whether enforcing audit mode would deny it. With -n,
    only connections with an end in that namespace are shown. A pod can always reach itself, and a node its own pods, so
    those are not listed. A DNS name is listed for the workloads that have a rule for it. To others it is outside.

    If you may read only your own namespace, a second table has the connections that depend on something else. The exit
    status is then 3.

    \b
    An END is anything that `watchword explain` takes, or one of:
      NAMESPACE/*          every workload in a namespace
      */*                  every workload
      nodes                every node, and so the hostNetwork pods
      outside              every address that no pod or node has, and every DNS name
      spiffe://DOMAIN/*    every identity of a federated trust domain
      foreign              every identity of all federated trust domains

    \b
    Examples:
      watchword matrix -f examples/shop
      watchword matrix -n shop --enforce
      watchword matrix --from outside --to 'shop/*' -o json
      watchword matrix -o html >matrix.html
      watchword matrix -f manifests --flows october.json -o html >matrix.html
    """
    if flow_files and output != "html":
        raise click.UsageError("Only the page shows what was used; add -o html.")
    check_standard_input(flow_files, *origin.files)
    snapshot = origin.readable_snapshot(namespaces_named_by([*source_names, *destination_names]))
    accounts = accounts_without_pods(snapshot)
    evaluator = MatrixEvaluator(with_accounts(snapshot, accounts), enforce=enforce)
    ends = ends_of(evaluator)
    tenant = TenantMatrix(ends, evaluator) if isinstance(snapshot, TenantSnapshot) else None
    ends = tenant.ends if tenant else ends
    namespace = origin.namespace if "namespace" in origin.stated else None
    selected = {end for end in ends if end.namespace and namespace in (None, end.namespace)}
    if not (selected and snapshot.workloads):
        raise WatchwordError(f"{f'namespace {namespace} has' if namespace else 'there is'} no workload to show")
    uncertain: list[UncertainPair] = []
    if tenant:
        sources, destinations, uncertain = tenant.select(source_names, destination_names, origin.namespace, selected)
    else:
        resolver = EndResolver(evaluator.cluster, evaluator.snapshot.workloads, origin.namespace)
        sources = select(ends, source_names, resolver, as_clients=True)
        destinations = select(ends, destination_names, resolver)
    # The connections into the selected workloads, and then those from them to anything else.
    results = [
        *evaluate_pairs(sources, (end for end in destinations if end in selected), allowed),
        *evaluate_pairs(
            (end for end in sources if end in selected), (end for end in destinations if end not in selected), allowed
        ),
    ]
    results = tenant.certain(results) if tenant else results
    is_in_doubt = tenant is not None and bool(tenant.snapshot.doubts)
    is_unknown = is_in_doubt or any(pair.is_unknown for pair in uncertain)
    doubts = [*doubts_about(accounts, snapshot), *([tenant.snapshot.limit()] if tenant and is_unknown else ())]
    print_findings(doubts)
    left_out = [*snapshot.left_out, *doubts]
    if output == "html":
        limits = {
            "only with an end in": namespace,
            "only from": ", ".join(source_names),
            "only to": ", ".join(destination_names),
        }
        notes = [f"{words} {names}" for words, names in limits.items() if names]
        if left_out:
            notes.append(f"incomplete: see the warnings on {some_of([finding.place for finding in left_out])}")
        notes += ["without the uncertain connections, which -o table lists"] if uncertain else []
        notes += ["as if audit were enforced"] if enforce else []
        usage, remarks = read_use(origin, flow_files, ends, evaluator.snapshot)
        click.echo(render_page(ends, results, notes, usage, [remark.text for remark in remarks]))
    elif output == "json":
        connections = MatrixReport(ends).entries(regroup(results, iter))
        answer: dict[str, object] = {"connections": connections}
        if tenant:
            answer["uncertain"] = matrix_entries(uncertain)
        if is_in_doubt:
            answer = {"connections": [], "uncertain": [], "unconfirmed": answer}
        print_json({"ends": [end.fields() for end in ends]} | answer | left_out_fields(left_out))
    else:
        if is_in_doubt:
            click.secho("None of this is confirmed, since the cluster-wide policies may differ.\n", bold=True)
        _print(ends, results, "No connection is certain to be allowed." if is_unknown else "No connection is allowed.")
        print_uncertain(uncertain)
    sys.exit(UNKNOWN_STATUS if is_unknown else 0)


def _print(ends: list[MatrixEnd], results: list[Block[PairResult[PairDecision]]], if_none: str) -> None:
    blocks = regroup(results, _cells)
    if not blocks:
        click.echo(if_none)
        return
    print_table(("FROM", "TO", "PORTS", "MTLS", "AUDIT"), MatrixReport(ends).rows(blocks, tuple))
    audited = count_pairs(block for block in blocks if block.value[-1])
    finding = f" Enforcing what is audited would close ports between {audited:,} of them." if audited else ""
    click.echo(f"\n{count(count_pairs(blocks), 'pair')} of ends can connect.{finding}")
    if any(block.value[1] == _BY_ISTIO for block in blocks):
        click.echo(f"{_BY_ISTIO}: between two ambient pods only port {HBONE_PORT} is decided, and it carries all TCP.")


def _cells(result: PairResult[PairDecision]) -> Iterator[tuple[str, str, str | None]]:
    """The PORTS, MTLS and AUDIT cells of each row. Ports that differ only in the rule that allows them share one."""
    merged = defaultdict[tuple[int | None, bool], PortSet](PortSet)
    for decision, ports, version in result:
        merged[version, decision.audited.allowed] |= ports
    uses_mtls = any(part.about.mtls for part in result)
    by_istio = any(part.about.ambient is AmbientPath.ZTUNNEL for part in result)
    for (version, allowed_once_enforced), ports in merged.items():
        tcp = ports & PORTS_OF[Protocol.TCP]
        mtls = "no" if not (uses_mtls and tcp) else "yes" if tcp == ports else "TCP only"
        yield (
            spell_ports(ports, version),
            _BY_ISTIO if by_istio and tcp else mtls,
            None if allowed_once_enforced else "would deny",
        )
