"""`watchword flows`."""

import json
import sys
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

import click
import msgspec

from policy.ports import MAX_PORT, Protocol
from watchword.analysis.flows.lines import ENDED
from watchword.analysis.flows.period import Remark, timestamp
from watchword.analysis.flows.record import LogRecord
from watchword.analysis.flows.selection import Selection, end_test
from watchword.analysis.flows.summary import Row, Summary
from watchword.cli import options
from watchword.cli.flow_ends import EndPrinter
from watchword.cli.flow_input import FlowInput, print_remarks
from watchword.cli.output import print_json, print_table, rough_duration
from watchword.errors import printable
from watchword.sources.text import STANDARD_INPUT

# The wide format prints each row as it arrives, so its columns have fixed widths.
_WIDTHS = {"TIME": 20, "NODE": 12, "FROM": 32, "TO": 32, "PORT": 9, "MTLS": 4, "SIDE": 7, "VERDICT": 15, "WHY": 0}
_MARKS = {
    ">=": "marks a count that was sampled, so there were at least that many",
    "<=": "marks a count that includes connections from before --since, since the record keeps only totals",
    "~": "marks a count that was sampled, and includes connections from before --since",
}


def _filter(*names: str, help: str, **settings: Any) -> Callable[[options.Command], options.Command]:
    return click.option(*names, multiple=True, help=f"{help} May be repeated.", **settings)


@click.command()
@click.option(
    "-f",
    "--filename",
    "files",
    metavar="LOG",
    multiple=True,
    help="Read this log or saved record, or - for standard input, instead of the cluster. May be repeated.",
)
@click.option(
    "--follow",
    is_flag=True,
    help="Keep printing connections as they are made, including those from agents that start later.",
)
@click.option(
    "--since",
    type=options.duration,
    metavar="DURATION",
    help="Show only this much recent time, such as 10m, 24h or 7d. The default is all that is kept.",
)
@_filter(
    "-n",
    "--namespace",
    "namespaces",
    type=options.name,
    help="Show only connections with an end in this namespace. The default is all that you may read.",
)
@_filter("--from", "sources", type=end_test, metavar="END", help="Show only connections from this client.")
@_filter("--to", "destinations", type=end_test, metavar="END", help="Show only connections to this server.")
@_filter(
    "--port",
    "ports",
    type=click.IntRange(1, MAX_PORT),
    metavar="PORT",
    help="Show only connections to this port. Give the pod's port, not the Service's.",
)
@_filter("--protocol", "protocols", type=click.Choice(Protocol, case_sensitive=False), help="Show only this protocol.")
@_filter("--node", "nodes", type=options.name, help="Show only what this node's agent logged.")
@click.option(
    "--verdict",
    type=click.Choice(["allow", "deny"]),
    help="Show only connections with this verdict. It is the one that was enforced, not the audit's.",
)
@click.option(
    "--audit", is_flag=True, help="Show only connections whose verdict would change if audit mode were enforced."
)
@click.option("--plaintext", is_flag=True, help="Show only TCP connections that are not under mTLS.")
@click.option(
    "--ended",
    is_flag=True,
    help="Show the connections that have ended, with their bytes, duration and Service. It reads only the logs.",
)
@options.kubeconfig
@options.context
@options.system_namespace
@options.formats(
    "table",
    "wide",
    "json",
    "record",
    help_text="table sums up by ServiceAccount. wide and json give a log line to each side of each connection. record"
    " saves the lasting record, for -f. With --follow, table means wide.",
)
def flows(
    files: tuple[str, ...],
    follow: bool,
    since: timedelta | None,
    kubeconfig: str | None,
    context: str | None,
    system_namespace: str,
    output: str,
    ended: bool = False,
    **filters: Any,
) -> None:
    """Show the connections that were allowed and denied.

    The table comes from the cluster's lasting record, and from the agents' logs for what is too new to be in it. With
    access to only one namespace, you get its record alone. --follow, --node, -o wide and -o json read only the logs.
    With -f, logs or saved records are read from files.

    Standard error says what period is covered, and what is missing. The exit status is 1 if a node's log cannot be
    read.

    An END is NAMESPACE, NAMESPACE/POD, NAMESPACE/sa/SERVICE_ACCOUNT, a SPIFFE ID, a node's name, a DNS name, an IP
    address or a CIDR. In a name, * matches any text. A connection is shown if it passes every filter. A repeated filter
    matches any of its values.

    \b
    Examples:
      watchword flows -n shop --audit --since 1h
      watchword flows --follow --verdict deny --to 'shop/db-*'
      watchword flows -n shop -o json | watchword suggest -n shop -
      watchword flows -o record > october.json
      watchword lab logs node-a | watchword flows -f -
    """
    if follow and set(files) - {STANDARD_INPUT}:
        raise click.UsageError("To follow a file, pipe it in: tail -F FILE | watchword flows --follow -f -")
    selection = Selection(since=datetime.now(UTC) - since if since is not None else None, **filters)
    source = FlowInput(selection, system_namespace)
    if ended:
        if output not in ("table", "json") or (follow and output == "table") or selection.verdict or selection.audit:
            raise click.UsageError(
                "--ended prints a table or JSON, and only JSON with --follow. Its lines have no verdict to filter by."
            )
        source.gaps.event, ends = ENDED, EndPrinter(as_json=output == "json")
        if files:
            for record in source.read_files(files, logs_only="--ended"):
                ends.take(record)
        else:
            source.read_logs(kubeconfig, context, ends.take, follow=follow)
        ends.finish()
        print_remarks(source.remarks())
        source.gaps.sum_up()
        sys.exit(0 if source.complete else 1)
    if output == "record":
        if files or follow or selection != Selection(selection.namespaces):
            raise click.UsageError("-o record saves the cluster's record as it is, so only -n can narrow it.")
        source.fetch_record(kubeconfig, context)
        print_json(source.record.as_list(selection.namespaces))
        print_remarks(source.remarks())
        return
    # Only a log has a line for each connection, and says which node's agent saw it.
    logs_only = "--follow" if follow else "--node" if selection.nodes else "" if output == "table" else f"-o {output}"
    printer = _Printer("wide" if follow and output == "table" else output, selection.since, sort=not (follow or files))
    if files:
        for record in source.read_files(files, logs_only=logs_only):
            printer.take(record)
    elif logs_only:
        source.read_logs(kubeconfig, context, printer.take, follow=follow)
    else:
        source.read_cluster(kubeconfig, context, printer.take)
    printer.finish(has_record=bool(source.record))
    print_remarks([*source.remarks(), *printer.remarks()])
    source.gaps.sum_up()
    sys.exit(0 if source.complete else 1)


class _Printer:
    """Prints records in one format. A table waits for them all, and so do the others if they are to be sorted."""

    def __init__(self, output: str, since: datetime | None, *, sort: bool) -> None:
        self._output = output
        self._summary = Summary(since)
        self._to_sort: list[LogRecord] | None = [] if sort else None
        self._seen_any = False

    def take(self, record: LogRecord) -> None:
        if self._output == "wide" and not self._seen_any:
            _print_columns(*_WIDTHS)
        self._seen_any = True
        if self._output == "table":
            self._summary.add(record)
        elif self._to_sort is None:
            self._print(record)
        else:
            self._to_sort.append(record)

    def finish(self, *, has_record: bool) -> None:
        for record in sorted(self._to_sort or (), key=lambda record: record.time):
            self._print(record)
        if not self._seen_any:
            hint = "" if has_record else " Allowed ones are logged only for pods that are enrolled or audited."
            click.echo(f"No flows found.{hint}", err=True)
        elif self._output == "table":
            print_table(
                ("FROM", "TO", "PORT", "MTLS", "SIDE", "VERDICT", "WHY", "COUNT", "LAST SEEN"),
                (
                    (row.source, self._summary.destination_of(row), *_cells(row), self._count(row, count), _age(latest))
                    for row, count, latest in self._summary.rows()
                ),
            )

    def remarks(self) -> Iterator[Remark]:
        """What the marks in the table's counts mean."""
        shown = {self._mark(row) for row, count, _ in self._summary.rows() if count}
        yield from (Remark(f"{mark} {meaning}") for mark, meaning in _MARKS.items() if mark in shown)

    def _count(self, row: Row, count: int) -> str:
        return f"{self._mark(row)}{count:,}" if count else "open"  # its connections began before the record did

    def _mark(self, row: Row) -> str:
        if row in self._summary.began_earlier:
            return "~" if row in self._summary.sampled else "<="
        return ">=" if row in self._summary.sampled else ""

    def _print(self, record: LogRecord) -> None:
        if self._output == "json":
            fields = msgspec.to_builtins(record)
            click.echo(json.dumps({"time": fields["time"], "event": record.event} | fields, separators=(",", ":")))
        else:
            _print_columns(
                timestamp(record.time),
                record.node,
                record.source.name,
                record.destination.label,
                *_cells(Row.of(record)),
            )


def _cells(row: Row) -> tuple[str, ...]:
    verdict = f"{row.verdict} ({row.failure})" if row.failure else row.verdict
    return row.port, "yes" if row.mtls else "no", row.direction, verdict, row.reason


def _print_columns(*cells: str) -> None:
    click.echo("  ".join(printable(cell).ljust(width) for cell, width in zip(cells, _WIDTHS.values(), strict=True)))


def _age(time: datetime) -> str:
    return rough_duration(max(0, int((datetime.now(UTC) - time).total_seconds())))
