"""`watchword suggest`."""

import click

from policy.flow import Direction
from watchword.analysis.flows.needed_rules import LogFacts, SuggestOptions, rules_needed_by
from watchword.analysis.flows.policy_writer import as_comments, draft
from watchword.analysis.flows.selection import Selection
from watchword.cli import options
from watchword.cli.flow_input import FlowInput, print_remarks
from watchword.cli.output import count, warn
from watchword.cli.strict import with_strict


@click.command()
@click.argument("paths", nargs=-1, metavar="LOG...")
@click.option(
    "-f", "--filename", "files", metavar="LOG", multiple=True, help="Another way to give a LOG. May be repeated."
)
@click.option(
    "-n",
    "--namespace",
    "namespaces",
    type=options.name,
    multiple=True,
    help="Write policies only for this namespace. The default is all that you may read. May be repeated.",
)
@click.option(
    "--egress",
    is_flag=True,
    help="Also write egress rules for what an Audit policy would deny, and allow DNS for every pod. A server is"
    " allowed by its DNS name if the log has one.",
)
@click.option(
    "--include-denied",
    is_flag=True,
    help="Also write rules for connections that were denied, where an Allow rule can open them.",
)
@click.option(
    "--include-allowed", is_flag=True, help="Also write rules for connections that other policies already allow."
)
@options.kubeconfig
@options.context
@options.system_namespace
@with_strict
def suggest(
    paths: tuple[str, ...],
    files: tuple[str, ...],
    namespaces: tuple[str, ...],
    kubeconfig: str | None = None,
    context: str | None = None,
    system_namespace: str = "watchword",
    **flags: bool,
) -> None:
    """Write least-privilege IdentityPolicies from the flows that were seen.

    With no LOG, this reads the cluster's lasting record, as the table of `watchword flows` does. A LOG is a file, or -
    for standard input. It holds what `watchword flows` prints with -o json or -o record, or agents' own logs.

    The policies allow each connection that works today but would be denied once audit mode is enforced. They allow
    nothing else, apart from DNS with --egress. A comment that starts with REVIEW marks each rule that needs a closer
    look, and other comments list the connections that got no rule.

    Flows cannot tell a legitimate client from an intruder, so read the policies before you apply them.

    \b
    Examples:
      watchword suggest -n shop > policies.yaml
      watchword flows -n shop --since 1h -o json | watchword suggest -n shop -
      watchword suggest --egress monday.jsonl tuesday.jsonl
    """
    # Other namespaces' flows are read too, since they show where the DNS servers and the pod networks are.
    source, facts = FlowInput(Selection(), system_namespace, namespaces), LogFacts()
    if paths or files:
        for line in source.read_files((*paths, *files)):
            facts.add(line)
    else:
        source.read_cluster(kubeconfig, context, facts.add)
    record, gaps = source.record, source.gaps
    settings = SuggestOptions(namespaces or record.only, denied_egress=bool(record), **flags)
    needed = rules_needed_by(facts, settings)
    print_remarks(source.remarks())
    gaps.sum_up()
    drafts = draft(needed.doubts)

    missing = gaps.damaged.total() + gaps.left_out.total()
    if missing:
        click.echo(f"# REVIEW: the log lacks {count(missing, 'line')}, damaged or left out, so rules may be missing.")
    if record.damaged or any(not namespaces or name in namespaces for name, _ in record.incomplete()):
        click.echo("# REVIEW: parts of the record are damaged or were left out, so rules may be missing.")
    if not source.complete:
        click.echo("# REVIEW: a node's log could not be read, so rules may be missing.")
    for comment in as_comments(needed.omissions):
        click.echo(comment)
    for policy in drafts:
        click.echo(f"---\n{policy.yaml()}")

    rules = [rule for policy in drafts for rule in policy.rules]
    # A policy whose subject has no name is a namespace's DNS policy, which --egress writes whatever the log shows.
    from_the_log = [rule for policy in drafts if policy.subject.name for rule in policy.rules]
    if settings.egress and not any(rule.direction is Direction.EGRESS for rule in from_the_log):
        warn(
            "the log shows no egress that needs a rule, apart from DNS; to log all egress, apply an IdentityPolicy"
            " with mode: Audit and isolate: [Egress]"
        )
    if not (from_the_log or needed.omissions):
        warn("no flow needs a rule; label the namespace watchword.dev/mesh=audit, and let its traffic run")
    summary = f"{count(len(drafts), 'policy', 'policies')} with {count(len(rules), 'rule')}"
    to_review = sum(bool(rule.doubts) for rule in rules)
    click.echo(f"{summary}, {to_review:,} to review; {count(len(needed.omissions), 'flow')} left out", err=True)
