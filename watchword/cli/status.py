"""`watchword status`."""

from collections import defaultdict
from datetime import UTC, datetime

import click
import msgspec
import trio

from watchword.cli import options
from watchword.cli.cluster_options import ClusterOptions
from watchword.cli.findings import print_problems
from watchword.cli.output import count, print_json, print_table, rough_duration
from watchword.cli.tenant_status import show_namespace
from watchword.fleet import facts
from watchword.fleet.agents import NodeAgent
from watchword.fleet.diagnosis import Level, StatusFinding, diagnose
from watchword.fleet.domains import Partner
from watchword.fleet.quarantine import quarantines_in, why_unconfirmed
from watchword.kube.api import Api, ApiError, Json
from watchword.lab.client import Lab
from watchword.wording import some_of

_COLUMNS = (
    "NODE",
    "READY",
    "VERSION",
    "RELAY",
    "POLICY LAG",
    "ENROLLED",
    "FAILED",
    "PLAINTEXT",
    "LEAF LEFT",
    "ROOT LEFT",
    "ENFORCED BY",
)


@click.command()
@click.option(
    "--lab",
    metavar="[NAME]",
    is_flag=False,
    flag_value="default",
    help="Show a lab instead of the cluster. Without NAME, it is the lab `default`.",
)
@click.option(
    "-n",
    "--namespace",
    type=options.name,
    help="Your namespace, if you may not read the whole cluster. The default is that of the kubeconfig context.",
)
@options.kubeconfig
@options.context
@options.system_namespace
@options.output
def status(
    lab: str | None,
    kubeconfig: str | None,
    context: str | None,
    system_namespace: str,
    output: str,
    namespace: str | None = None,
) -> None:
    """Show each node's health, and how to fix what is wrong.

    The exit status is 1 if there is an error. Warnings leave it at 0, since they are about things that you may have
    intended.

    If you may read only your own namespace, it shows the health of that namespace's pods and of their nodes' agents.
    The exit status is then 3 if an error could have gone unseen.

    \b
    Examples:
      watchword status
      watchword status -o json | jq .findings
      watchword status --lab
    """
    if lab is None:
        try:
            cluster = trio.run(facts.from_cluster, Api(kubeconfig, context), system_namespace)
        except ApiError as error:
            snapshot = ClusterOptions.of(click.get_current_context()).tenant_snapshot(error)
            click.get_current_context().exit(show_namespace(snapshot, output))
    else:
        cluster = facts.from_lab(Lab(lab))
    now = datetime.now(UTC)
    findings, quarantines = diagnose(cluster, now), _quarantines(cluster)
    partners = [Partner.of(domain, now) for domain in cluster.trust_domains]
    healthy = all(finding.level is Level.WARNING for finding in findings)
    if output == "json":
        nodes = [
            {"name": agent.node, "ready": _is_ready(agent), "reported": agent.reported, "condition": agent.condition}
            for agent in cluster.agents
        ]
        report = {"healthy": healthy, "nodes": nodes, "quarantines": quarantines, "findings": findings}
        print_json(msgspec.to_builtins(report | {"trustDomains": partners}))
    else:
        _show(cluster.agents, partners, quarantines, findings, now)
    if not healthy:
        click.get_current_context().exit(1)


def _is_ready(agent: NodeAgent) -> bool:
    return agent.condition is not None and agent.condition.ready


def _quarantines(cluster: facts.ClusterFacts) -> list[Json]:
    """Each quarantined ServiceAccount, with the nodes that have confirmed that they enforce its policies."""
    return [
        {
            "serviceAccount": str(quarantine.account),
            "since": quarantine.since,
            "confirmed": [
                agent.node
                for agent in cluster.agents
                if quarantine.is_intact and not why_unconfirmed(agent, quarantine.stamps)
            ],
        }
        for quarantine in quarantines_in(cluster.policies)
    ]


def _show(
    agents: list[NodeAgent],
    partners: list[Partner],
    quarantines: list[Json],
    findings: list[StatusFinding],
    now: datetime,
) -> None:
    if agents:
        print_table(_COLUMNS, (_row(agent, now) for agent in agents))
        click.echo()
    if fallbacks := _kernel_fallbacks(agents):
        print_table(("KERNEL LACKS", "NODES", "INSTEAD"), fallbacks)
        click.echo()
    if partners:
        columns = "TRUST DOMAIN", "NETWORKS", "ACCEPTED", "VALID ROOTS", "ROOT LEFT"
        print_table(columns, (_partner_row(partner, now) for partner in partners))
        click.echo()
    if quarantines:
        rows = (
            (quarantine["serviceAccount"], quarantine["since"], f"{len(quarantine['confirmed'])}/{len(agents)}")
            for quarantine in quarantines
        )
        print_table(("IN QUARANTINE", "SINCE", "NODES"), rows)
        click.echo()
    print_problems(findings)
    errors = sum(finding.level is Level.ERROR for finding in findings)
    ready = f"{sum(map(_is_ready, agents)):,} of {count(len(agents), 'node')} ready"
    click.echo(f"{ready}, {count(errors, 'error')}, {count(len(findings) - errors, 'warning')}")


def _row(agent: NodeAgent, now: datetime) -> tuple[object, ...]:
    condition = agent.condition
    if condition is None:
        return agent.node, "unknown", *(None for _ in _COLUMNS[2:])
    return (
        agent.node,
        "yes" if condition.ready else "no",
        condition.version,
        condition.relay,
        f"{condition.policy_lag * 1000:.0f}ms" if condition.policy_lag < 1 else f"{condition.policy_lag:.1f}s",
        condition.enrolled_pods,
        condition.failed_pods.total + condition.uncovered_pods.total,
        condition.plaintext_connections,
        _time_left(condition.leaf_expiry, now),
        _time_left(condition.root_expiry, now),
        "node table" + (f" + {count(condition.pod_tables.total, 'pod table')}" if condition.pod_tables.total else ""),
    )


def _kernel_fallbacks(agents: list[NodeAgent]) -> list[tuple[str, str, str]]:
    nodes = defaultdict(list)
    for agent in agents:
        for fallback in agent.condition.kernel_fallbacks.entries.items() if agent.condition else ():
            nodes[fallback].append(agent.node)
    return [(option, some_of(names), instead) for (option, instead), names in sorted(nodes.items())]


def _partner_row(partner: Partner, now: datetime) -> tuple[object, ...]:
    accepted = {True: "yes", False: "no", None: None}[partner.accepted]
    return partner.name, some_of(partner.networks), accepted, partner.valid_roots, _time_left(partner.root_expiry, now)


def _time_left(expiry: datetime | None, now: datetime) -> str | None:
    if expiry is None:
        return None
    seconds = int((expiry - now).total_seconds())
    return rough_duration(seconds) if seconds > 0 else "none"
