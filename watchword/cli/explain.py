"""`watchword explain`."""

import sys

import click

from policy.decide import Decision, decide_both, is_silent
from policy.flow import Endpoint, Flow
from policy.ports import Protocol
from watchword.cli import options
from watchword.cli.origin import Origin, with_origin
from watchword.cli.output import print_json, print_table
from watchword.ends import flow_between, parse_port, parse_protocol


@click.command()
@click.argument("source", metavar="FROM")
@click.argument("destination", metavar="TO")
@click.argument("port", metavar="PORT[/PROTOCOL]")
@with_origin
@options.output
def explain(source: str, destination: str, port: str, origin: Origin, output: str) -> None:
    """Say whether a connection is allowed, and why.

    FROM and TO are each NAMESPACE/POD, a node's name or an address. The protocol is TCP (the default), UDP or SCTP.
    Nodes and addresses that the manifests lack are made up, as in the lab.

    \b
    Examples:
      watchword explain -f examples/shop shop/api shop/db 5432
      watchword explain -f examples/shop 203.0.113.9 shop/web 53/UDP -o json
    """
    number, slash, protocol_name = port.partition("/")
    protocol = parse_protocol(protocol_name) if slash else Protocol.TCP
    cluster = origin.snapshot().cluster
    flow = flow_between(cluster, source, destination, protocol, parse_port(number))
    decision = decide_both(cluster, flow)
    if output == "json":
        print_json(_as_json(flow, decision))
    else:
        _print(flow, decision)
    sys.exit(0 if decision.allowed else 1)


def _as_json(flow: Flow, decision: Decision) -> dict[str, object]:
    return {
        "verdict": decision.decisive[1].verdict,
        "mtls": flow.mtls,
        "protocol": flow.protocol,
        "port": flow.port,
        "from": flow.source.fields(),
        "to": flow.destination.fields(),
        "egress": decision.egress.fields(),
        "ingress": decision.ingress.fields(),
    }


def _print(flow: Flow, decision: Decision) -> None:
    direction, answer = decision.decisive
    if decision.allowed:
        how = "under mTLS" if flow.mtls else "without mTLS"
    else:
        refused = flow.protocol is Protocol.TCP and not is_silent(answer, flow, direction)
        how = f"{'refused' if refused else 'dropped silently'} on {direction}"
    verdict = click.style(answer.verdict, fg="green" if decision.allowed else "red", bold=True)
    click.echo(f"{verdict}: {_name(flow.source)} -> {_name(flow.destination)} {flow.port}/{flow.protocol}, {how}\n")
    sides = (("egress", flow.source, decision.egress), ("ingress", flow.destination, decision.ingress))
    print_table(
        ("DIRECTION", "ADDRESS", "IDENTITY", "VERDICT", "STEP", "POLICY", "RULE"),
        (
            (
                name,
                end.address,
                end.identity,
                each.verdict,
                each.step,
                each.policy and f"{each.policy.kind} {each.policy}",
                each.rule,
            )
            for name, end, each in sides
        ),
    )


def _name(end: Endpoint) -> str:
    owner = end.pod or end.node
    return str(owner.ref if owner else end.address)
