"""`watchword check`."""

import sys
from collections.abc import Iterator
from ipaddress import ip_address
from typing import TYPE_CHECKING

import click

from policy.addresses import Address
from policy.objects import Ref
from policy.resolvers import DnsSettings
from watchword.analysis.lint.context import LintContext, LintWarning
from watchword.analysis.lint.dead_rules import dead_rules
from watchword.analysis.lint.dns import cut_off_dns
from watchword.analysis.lint.hbone_port import blocked_hbone_port
from watchword.analysis.lint.names import expired_roots, unresolved_names
from watchword.analysis.lint.other_meshes import (
    namespaces_of_other_meshes,
    pods_of_two_meshes,
    servers_on_hbone_port,
    shared_trust_domain,
)
from watchword.analysis.lint.resolvers import unusable_resolvers
from watchword.analysis.lint.snat import defeated_by_snat
from watchword.analysis.snapshot import Snapshot
from watchword.analysis.tenants.lint import own_warnings, skipped_checks
from watchword.analysis.tenants.snapshot import TenantSnapshot
from watchword.cli import options
from watchword.cli.cluster_options import ClusterOptions, with_cluster_options
from watchword.cli.output import count, count_warnings, print_findings, print_json, print_skipped_files
from watchword.cli.sarif import sarif_log
from watchword.errors import WatchwordError, printable
from watchword.sources.installation import Installation

if TYPE_CHECKING:
    from watchword.sources.listing import Listing

_CHECKS = (
    *(unresolved_names, dead_rules, cut_off_dns, unusable_resolvers, defeated_by_snat, expired_roots),
    *(shared_trust_domain, namespaces_of_other_meshes, pods_of_two_meshes, servers_on_hbone_port, blocked_hbone_port),
)


@click.command()
@click.argument("paths", nargs=-1, type=options.PATH, metavar="[PATH]...")
@with_cluster_options
@click.option(
    "--dns-service",
    "dns_services",
    type=options.service,
    metavar="NAMESPACE/NAME",
    multiple=True,
    help="A Service whose DNS answers the agents trust, in place of their own setting or the default. May be repeated.",
)
@click.option(
    "--dns-resolver",
    "dns_resolvers",
    type=ip_address,
    metavar="IP",
    multiple=True,
    help="The address of a resolver that the agents trust, in place of their own setting or the default. May be"
    " repeated.",
)
@options.formats("table", "json", "sarif", help_text="sarif is for code scanning, such as GitHub's.")
def check(
    paths: tuple[str, ...],
    origin: ClusterOptions,
    output: str,
    dns_services: tuple[Ref, ...] = (),
    dns_resolvers: tuple[Address, ...] = (),
) -> None:
    """Validate manifests, or the policies in a cluster.

    Each PATH is a manifest file, a folder of them, or - for standard input. With no PATH and no -f, the cluster is
    checked, or only your namespace if you may read no more. Kinds of object that have no bearing on policy are skipped.

    Every error is reported with its file, line and field, and makes the exit status 2. Warnings leave it at 0, unless
    you give --strict. They are given for whatever was left out, names that match nothing, rules that can never take
    effect, egress isolation that cuts off DNS, DNS names that no trusted resolver can answer, address rules that
    kube-proxy's SNAT defeats, and a TrustDomain's expired roots. Beside another mesh, they are also given for policies
    that block port 15008 between Istio's ambient pods, and for pods that are not in the mesh you expect.

    \b
    Examples:
      watchword check policies/
      helm template ./chart | watchword check -n shop -
      watchword check --strict -o sarif manifests/ >watchword.sarif
      watchword check --context staging
    """

    def with_resolvers(installation: Installation) -> Installation:
        stated = dns_services or dns_resolvers
        return installation._replace(dns=DnsSettings(dns_services, dns_resolvers)) if stated else installation

    skipped: dict[str, int] = {}
    skipped_files: list[str] = []
    namespace = None  # set if no more could be read
    if paths or origin.files:
        manifests = origin.read([*paths, *origin.files], origin.installation())
        left_out, skipped_files = manifests.left_out, manifests.skipped_files
        findings, objects, files, skipped = manifests.findings, len(manifests), manifests.files, manifests.skipped
        # An object with an error is left out, and lint would then warn falsely that it does not exist.
        if not manifests.errors:
            context = LintContext(Snapshot(manifests.checked(), with_resolvers(origin.installation())))
            added = (manifests.warning_at(*warning) for warning in _lint(context))
            findings += sorted(added, key=lambda finding: (finding.file, finding.line))
    elif isinstance(listing := _list(origin), TenantSnapshot):
        snapshot = listing.with_installation(with_resolvers(listing.installation))
        [facts] = snapshot.namespaces.values()
        left_out = [*snapshot.left_out, *skipped_checks(snapshot), *origin.other_engines_policies()]
        findings = [*left_out, *facts.findings, *own_warnings(snapshot, _CHECKS)]
        objects, files, namespace = len(facts.manifests), 0, facts.name
    else:
        context = LintContext(Snapshot(listing.manifests, with_resolvers(origin.installation(listing))), whole=True)
        listing.add_refusals(context.cluster)
        left_out = [*listing.unlisted, *origin.other_engines_policies()]
        findings = left_out + listing.findings + [listing.warning_at(*warning) for warning in _lint(context)]
        objects, files = len(listing.manifests), 0

    errors, warnings = ([finding for finding in findings if finding.warning is kind] for kind in (False, True))
    if output == "json":
        totals = {"valid": not errors, "files": files, "objects": objects, "skipped": skipped}
        listed = {"errors": errors, "warnings": warnings, "leftOut": left_out}
        fields = {key: [finding.fields() for finding in found] for key, found in listed.items()}
        print_json(totals | fields | {"skippedFiles": skipped_files} | ({"namespace": namespace} if namespace else {}))
        count_warnings(len(warnings))
    elif output == "sarif":
        print_json(sarif_log(findings, left_out))
        count_warnings(len(warnings))
    else:
        print_findings(findings)
        print_skipped_files(skipped_files)
        where = f"namespace {namespace}" if namespace else "the cluster"
        summary = f"{count(objects, 'object')} in {count(files, 'file') if paths or origin.files else where}"
        summary += f": {count(len(errors), 'error')}, {count(len(warnings), 'warning')}"
        if skipped:
            summary += f" (skipped: {', '.join(f'{n} {kind}' for kind, n in sorted(skipped.items()))})"
        click.echo(printable(summary))
    sys.exit(2 if errors else 0)


def _list(origin: ClusterOptions) -> "Listing | TenantSnapshot":
    """The whole cluster, or only the command's namespace if the user may read no more."""
    try:
        return origin.listing()
    except WatchwordError as error:
        return origin.tenant_snapshot(error)


def _lint(context: LintContext) -> Iterator[LintWarning]:
    for find in _CHECKS:
        yield from find(context)
