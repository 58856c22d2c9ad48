"""What `watchword status` prints for a tenant."""

from datetime import UTC, datetime

import click
import msgspec

from watchword.analysis.tenants.snapshot import TenantSnapshot
from watchword.cli.findings import print_problems
from watchword.cli.output import UNKNOWN_STATUS, count, print_json, print_table
from watchword.fleet.diagnosis import Level
from watchword.fleet.tenant_health import NodeSummary, health_of


def show_namespace(snapshot: TenantSnapshot, output: str) -> int:
    """Print the health of the snapshot's one namespace, and return the exit status."""
    [namespace] = snapshot.namespaces
    nodes, findings, complete = health_of(snapshot, datetime.now(UTC))
    errors = sum(finding.level is Level.ERROR for finding in findings)
    if output == "json":
        healthy = False if errors else complete or None
        print_json(
            msgspec.to_builtins({"healthy": healthy, "namespace": namespace, "nodes": nodes, "findings": findings})
        )
    else:
        if nodes:
            print_table(("NODE", "READY", "PODS", "ENROLLED", "FAILED"), map(_row, nodes))
            click.echo()
        print_problems(findings)
        ready = f"{sum(bool(node.ready) for node in nodes):,} of {count(len(nodes), 'node')} ready"
        click.echo(f"{ready}, {count(errors, 'error')}, {count(len(findings) - errors, 'warning')}")
        click.echo(
            f"This covers only the pods of namespace {namespace}{'' if complete else ', and may miss an error'}."
        )
    return 1 if errors else 0 if complete else UNKNOWN_STATUS


def _row(node: NodeSummary) -> tuple[object, ...]:
    return node.name, {True: "yes", False: "no", None: "unknown"}[node.ready], node.pods, node.enrolled, node.failed
