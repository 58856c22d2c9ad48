"""`watchword explain`."""

import sys
from collections.abc import Iterator

import click
from msgspec.structs import replace

from policy.addresses import Address
from policy.cluster import Cluster
from policy.decide import Answer, Step, decide_both, is_refused
from policy.federation import HBONE_PORT
from policy.flow import Direction, Endpoint
from policy.objects import Ref
from policy.ports import Protocol
from watchword.analysis.ambient_paths import AmbientPath
from watchword.analysis.ends.ports import parse_port, parse_protocol
from watchword.analysis.ends.resolver import EndResolver
from watchword.analysis.explain.ambient_notes import ambient_notes
from watchword.analysis.explain.explanation import (
    Explanation,
    allowed_under_mtls,
    explanations_of,
    needing_certificate,
    overridden,
)
from watchword.analysis.explain.remedy import Remedy, remedy_for
from watchword.analysis.foreign_identities import spell_identity
from watchword.analysis.named_accounts import accounts_among, accounts_without_pods, doubts_about, with_accounts
from watchword.analysis.ranges import describe, networks_of
from watchword.analysis.tenants.cases import (
    TenantCase,
    TenantResolver,
    namespaces_named_by,
    outcomes_of,
    own_remedy,
    verdict_of,
)
from watchword.analysis.tenants.snapshot import TenantSnapshot
from watchword.analysis.tenants.verdicts import TenantVerdict
from watchword.cli import options
from watchword.cli.cluster_options import ClusterOptions, with_cluster_options
from watchword.cli.completion import complete_end
from watchword.cli.output import UNKNOWN_STATUS, count, left_out_fields, print_findings, print_json, print_table
from watchword.cli.tenant_explain import outcomes_as_json, print_outcomes
from watchword.errors import printable
from watchword.sources.files import FileFinding
from watchword.sources.yaml_text import yaml_text
from watchword.wording import some_of

_DIRECTIONS = (Direction.EGRESS, Direction.INGRESS)


@click.command()
@click.argument("source", metavar="FROM", shell_complete=complete_end)
@click.argument("destination", metavar="TO", shell_complete=complete_end)
@click.argument("port", metavar="PORT[/PROTOCOL]")
@with_cluster_options
@options.output
def explain(source: str, destination: str, port: str, origin: ClusterOptions, output: str) -> None:
    """Say whether a connection is allowed, and why.

    If it is denied, the exit status is 1, and the command prints a policy that would allow it, or names the rule that
    must change. Without -f it reads the cluster. With -f, it makes up the pods, nodes and addresses that the manifests
    lack.

    If you may read only your own namespace, the verdict may be "unknown", and the exit status is then 3.

    \b
    FROM and TO are each one of:
      NAMESPACE/KIND/NAME    a workload or a Service; KIND is deploy, sts, ds, job, cronjob, svc, rollout and so on
      NAMESPACE/sa/NAME      the pods of a ServiceAccount
      NAMESPACE/POD          one pod
      NODE                   a node, by its name
      ADDRESS                whatever has that IP address
      SPIFFE_ID[@ADDRESS]    the workloads with that identity, or just the one at that address
      NAME[@ADDRESS]         for TO only: a DNS name or a *.wildcard, at a public address or at that one

    You may leave out NAMESPACE/ for the namespace of -n. PORT is a number or a name; for a Service, give the Service's
    port and not the target port. PROTOCOL is TCP, UDP or SCTP. The default is that of the named port or the Service's
    port, and otherwise TCP.

    A node port, a host port, a load balancer's address or an external IP stands for the pods behind it. The verdict can
    then depend on which node the client enters by, and each case is shown.

    \b
    Examples:
      watchword explain -n shop deploy/web svc/api 80
      watchword explain -f examples/shop shop/api shop/db 5432
      watchword explain -f examples/shop 203.0.113.9 shop/web 53/UDP -o json
      watchword explain -f examples/shop shop/api api.example.com 443
      watchword explain -f examples/federation spiffe://partner.example/billing shop/svc/api 80
    """
    number, slash, protocol = port.partition("/")
    wanted = parse_port(number), parse_protocol(protocol) if slash else None
    snapshot = origin.readable_snapshot(namespaces_named_by([source, destination]))
    accounts = accounts_among((source, destination), accounts_without_pods(snapshot))
    snapshot, doubts = with_accounts(snapshot, accounts), list(doubts_about(accounts, snapshot))
    print_findings(doubts)
    if isinstance(snapshot, TenantSnapshot):
        cases = TenantResolver(snapshot, origin.namespace).cases(source, destination, *wanted)
        if not all(case.is_fully_known(snapshot) for case in cases):
            sys.exit(_explain_to_tenant(snapshot, cases, doubts, output))
    cluster = snapshot.cluster
    resolver = EndResolver(cluster, snapshot.workloads, origin.namespace, snapshot.exposed_services)
    connections = resolver.connections(source, destination, *wanted)
    explanations = explanations_of(cluster, connections)
    merged = [connection for explanation in explanations for connection in explanation.merged()]
    remedy = None if explanations[0].decision.allowed else remedy_for(snapshot, merged)
    if output == "json":
        listed = [_as_json(cluster, explanation) for explanation in explanations]
        answer = listed[0] | {"outcomes": listed, "remedy": remedy and _remedy_as_json(remedy)}
        print_json(answer | left_out_fields([*snapshot.left_out, *doubts]))
    else:
        _print_all(cluster, explanations)
        if remedy and (remedy.policies or remedy.obstacles):
            _print_remedy(remedy)
    sys.exit(1 if remedy else 0)


def _explain_to_tenant(
    snapshot: TenantSnapshot, cases: list[TenantCase], doubts: list[FileFinding], output: str
) -> int:
    """Print what can be said of connections that the user cannot see all of, and return the exit status."""
    outcomes = outcomes_of(snapshot, cases)
    verdict = verdict_of(outcomes)
    remedy = None if verdict is TenantVerdict.ALLOW else own_remedy(snapshot, outcomes)
    limits = [snapshot.limit()] if verdict is TenantVerdict.UNKNOWN else []
    print_findings(limits)
    if output == "json":
        answer = outcomes_as_json(snapshot, outcomes) | {"remedy": remedy and _remedy_as_json(remedy)}
        print_json(answer | left_out_fields([*snapshot.left_out, *doubts, *limits]))
    else:
        print_outcomes(snapshot, outcomes)
        if remedy:
            _print_remedy(remedy, "To allow it as far as your own policies go, apply:")
    return {TenantVerdict.ALLOW: 0, TenantVerdict.DENY: 1}.get(verdict, UNKNOWN_STATUS)


def _as_json(cluster: Cluster, explanation: Explanation) -> dict[str, object]:
    flow, decision, audit = explanation.flow, explanation.decision, explanation.audit
    connection = explanation.connections[0]
    return {
        "verdict": decision.decisive[1].verdict,
        "mtls": flow.mtls,
        "proof": explanation.proof,
        "protocol": flow.protocol,
        "port": flow.port,
        "from": connection.sent.source.fields(),
        "to": flow.destination.fields(),
        "ends": {"from": connection.source, "to": connection.destination},
        "entry": _entry_as_json(explanation),
        "ambient": explanation.ambient,
        "allowedUnderMtls": _lacks_only_mtls(cluster, explanation),
        "addressMadeUp": connection.made_up,
        "pairs": len(explanation.connections),
        "networks": [str(network) for network in networks_of(explanation.among)],
        "servers": [spell_identity(server) for server in explanation.servers],
        "egress": decision.egress.fields(),
        "ingress": decision.ingress.fields(),
        "audit": {
            "verdict": audit.decisive[1].verdict,
            "egress": audit.egress.fields(),
            "ingress": audit.ingress.fields(),
        },
        **{
            key: [
                {"direction": side, **allow.fields()}
                for side in _DIRECTIONS
                for allow in find(cluster, connection.seen_on(side), side)
            ]
            for key, find in (("overridden", overridden), ("needsCertificate", needing_certificate))
        },
    }


def _entry_as_json(explanation: Explanation) -> dict[str, object] | None:
    entry = explanation.connections[0].entry
    if entry is None:
        return None
    return {
        "nodes": explanation.entry_nodes,
        "snat": entry.snat,
        "egressSees": {**entry.sent.destination.fields(), "port": entry.sent.port},
        "ingressSees": explanation.flow.source.fields(),
    }


def _lacks_only_mtls(cluster: Cluster, explanation: Explanation) -> bool:
    if explanation.decision.allowed:
        return False
    if explanation.ambient is AmbientPath.ZTUNNEL:  # once the pods are enrolled, the true port is decided too
        return decide_both(cluster, replace(explanation.flow, mtls=True)).allowed
    return explanation.ambient is None and allowed_under_mtls(cluster, explanation.flow)


def _remedy_as_json(remedy: Remedy) -> dict[str, object]:
    return {
        "policies": remedy.policies,
        "yaml": yaml_text(remedy.policies),
        "alsoCovers": remedy.also_covers,
        "mustChange": [{"direction": direction, **answer.fields()} for direction, answer in remedy.obstacles],
    }


def _print_all(cluster: Cluster, explanations: list[Explanation]) -> None:
    if explanations[0].decision.allowed != explanations[-1].decision.allowed:
        click.secho(f"{_disagreement(explanations)}\n", bold=True)
    for explanation in explanations:
        if explanation is not explanations[0]:
            click.echo()
        _print(explanation)
        click.echo()
        for note in _notes(cluster, explanation, one_of_many=len(explanations) > 1):
            click.echo(printable(note))


def _disagreement(explanations: list[Explanation]) -> str:
    """A headline that says why some of the connections are allowed and others are denied."""
    if any(explanation.connections[0].domain_name for explanation in explanations):
        by_verdict = {(each.connections[0].domain_name, each.decision.allowed) for each in explanations}
        if len(by_verdict) == len(dict(by_verdict)):
            return "It depends on the name."
    if any(explanation.servers for explanation in explanations):
        return "It depends on the identity that the server shows."
    if len({explanation.among for explanation in explanations}) > 1:
        return "It depends on the address of the foreign end."
    if _depends_on_entry(explanations):
        return "It depends on the node that the client enters by, and on whether the server runs there."
    denied = sum(len(explanation.connections) for explanation in explanations if not explanation.decision.allowed)
    pairs = count(sum(len(explanation.connections) for explanation in explanations), "pair")
    return f"The pods disagree: of {pairs}, the policies deny {denied}."


def _depends_on_entry(explanations: list[Explanation]) -> bool:
    """Whether one pair of ends gets both verdicts, or SNAT alone separates the allowed from the denied."""
    pairs: dict[bool, set[tuple[Address, Address]]] = {True: set(), False: set()}
    snat: dict[bool, set[bool]] = {True: set(), False: set()}
    for explanation in explanations:
        allowed = explanation.decision.allowed
        snat[allowed].add(explanation.snat)
        for connection in explanation.connections:
            pairs[allowed].add((connection.sent.source.address, connection.flow.destination.address))
    return bool(pairs[True] & pairs[False]) or snat[True].isdisjoint(snat[False])


def _how(explanation: Explanation) -> str:
    """The end of the headline: how the connection is carried, or how it is denied."""
    direction, answer = explanation.decision.decisive
    path = explanation.ambient
    if answer.allowed and path is AmbientPath.ZTUNNEL:
        return f"in Istio's tunnel to port {HBONE_PORT}"
    if answer.allowed:
        return "under mTLS" if explanation.flow.mtls else "without mTLS"
    if path is AmbientPath.ZTUNNEL:
        return f"blocked at port {HBONE_PORT} on {direction}"
    if path and not explanation.flow.source.enrolled:  # ztunnel, or a table that drops plaintext, answers the client
        return f"blocked on {direction}"
    refused = is_refused(answer, explanation.connections[0].seen_on(direction), direction)
    return f"{'refused' if refused else 'dropped silently'} on {direction}"


def _print(explanation: Explanation) -> None:
    connection, decision = explanation.connections[0], explanation.decision
    source, destination, flow, service, *_ = connection
    answer, how = decision.decisive[1], _how(explanation)
    verdict = click.style(answer.verdict, fg="green" if decision.allowed else "red", bold=True)
    route = f"{source} -> {destination} {flow.port}/{flow.protocol}" + (f" (Service {service})" if service else "")
    click.echo(f"{verdict}: {printable(route)}, {how}\n")
    sides = (("egress", connection.sent.source, decision.egress), ("ingress", flow.destination, decision.ingress))
    print_table(
        ("DIRECTION", "ADDRESS", "IDENTITY", "VERDICT", "STEP", "POLICY", "RULE"),
        (
            (
                name,
                end.names[0] if end.names and connection.made_up else end.address,
                end.identity and spell_identity(end.identity),
                side_answer.verdict,
                side_answer.step,
                side_answer.policy and _named(side_answer.policy),
                side_answer.rule,
            )
            for name, end, side_answer in sides
        ),
    )


def _notes(cluster: Cluster, explanation: Explanation, *, one_of_many: bool) -> Iterator[str]:
    flow = explanation.flow
    if one_of_many:
        pairs = [
            f"{_owner(connection.sent.source)} -> {_owner(connection.flow.destination)}"
            for connection in explanation.connections
        ]
        yield f"Pods: {some_of(list(dict.fromkeys(pairs)))}"
    yield from _entry_notes(explanation)
    yield from _name_notes(explanation)
    yield from _federation_notes(cluster, explanation)
    yield from ambient_notes(explanation.connections[0])
    yield f"Proof: {explanation.proof}"
    direction, audited = explanation.audit.decisive
    if audited.allowed == explanation.decision.allowed:
        yield f"Audit: {audited.verdict}, as now"
    else:
        would = "allowed" if audited.allowed else "denied"
        yield f"Audit: would be {would} once enforced, on {direction}, by {_decided_by(audited)}"
    if _lacks_only_mtls(cluster, explanation):
        yield "Under mTLS this would be allowed: enrol both ends"
    for side in _DIRECTIONS:
        flow = explanation.connections[0].seen_on(side)
        for policy, rule in overridden(cluster, flow, side):
            yield f"Overridden: {_named(policy)}, rule {rule.name}, allows this on {side}, but does not decide"
        for policy, rule in needing_certificate(cluster, flow, side):
            yield (
                f"No certificate: {_named(policy)}, rule {rule.name}, names this client, which is not enrolled;"
                " enrol it, or set allowPlaintext: true"
            )


def _entry_notes(explanation: Explanation) -> Iterator[str]:
    entry = explanation.connections[0].entry
    if entry is None:
        return
    nodes, seen = some_of(explanation.entry_nodes), explanation.flow.source
    if entry.snat:
        yield f"Entry: by {nodes}, to a server on another node"
        yield (
            f"SNAT: ingress policy sees {_owner(seen)} ({seen.address}) and not the client;"
            " externalTrafficPolicy: Local would keep the client's address"
        )
    else:
        yield f"Entry: by {nodes}; ingress policy sees the client's own address"
    if entry.sent.source.pod and entry.sent.destination != explanation.flow.destination:
        yield f"Egress policy sees port {entry.sent.port} of {_owner(entry.sent.destination)}, and not the server"


def _name_notes(explanation: Explanation) -> Iterator[str]:
    connection, egress = explanation.connections[0], explanation.decision.egress
    name = connection.domain_name
    if name is None:
        return
    if not explanation.flow.destination.names:
        yield "Name: it does not count, as no name opens an address of the cluster or a federated or reserved one"
        return
    yield "Name: it counts once the client has looked it up at a trusted resolver"
    if connection.made_up:
        yield f"Address: taken to be a public one that no rule singles out; for another, write {name}@ADDRESS"
    if not egress.allowed and egress.step is Step.NETWORK_POLICY:
        yield (
            "NetworkPolicy: it cannot allow a name; isolate egress with an IdentityPolicy instead, or allow the name in"
            " the Admin tier with domainNames"
        )


def _federation_notes(cluster: Cluster, explanation: Explanation) -> Iterator[str]:
    flow = explanation.flow
    if explanation.among.size:
        yield f"Foreign addresses: {describe(explanation.among)}"
        if not flow.mtls:
            why = (
                "the other end is no enrolled pod" if flow.protocol is Protocol.TCP else f"{flow.protocol} carries none"
            )
            yield f"Anonymous: only a certificate proves a foreign identity, and {why}"
    elif flow.source.federated and flow.destination.enrolled and flow.protocol is Protocol.TCP:
        yield f"Anonymous: this client has no certificate; for one that has, write SPIFFE_ID@{flow.source.address}"
    if explanation.servers:
        address = flow.destination.address
        yield f"Servers: {some_of([spell_identity(server) for server in explanation.servers])}"
        yield f"Federated: policy goes by the server's identity; to ask about one, write SPIFFE_ID@{address}"
        if not any(bundle.roots for bundle in cluster.federation.bundles_at(address)):
            yield "No root certificate is trusted for that address, so no connection is made, whatever policy says"


def _print_remedy(remedy: Remedy, heading: str = "To allow it, apply:") -> None:
    click.echo()
    for direction, answer in remedy.obstacles:
        why = f"{_decided_by(answer)} must change"
        if answer.policy and answer.policy.kind == "TrustDomain":
            why = "the cause is the one above, and not a policy"
        click.echo(printable(f"No added Allow opens the {direction}: {why}."))
    if remedy.policies:
        click.echo(f"{heading}\n")
        if remedy.also_covers:
            click.echo(printable(f"# This also covers {some_of(remedy.also_covers)}."))
        click.echo(yaml_text(remedy.policies), nl=False)


def _decided_by(answer: Answer) -> str:
    if answer.policy is None:
        return f"the step {answer.step}"
    return f"rule {answer.rule} of {_named(answer.policy)}" if answer.rule else _named(answer.policy)


def _named(policy: Ref) -> str:
    return f"{policy.kind} {policy}"


def _owner(end: Endpoint) -> str:
    """The name of the pod or node that has the endpoint's address, or else its DNS name or the address."""
    owner = end.pod or end.node
    return str(owner.ref if owner else end.names[0] if end.names else end.address)
