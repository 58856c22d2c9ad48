"""`watchword import`."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import click

from policy.addresses import Network
from policy.objects import Ref
from policy.readers.field import FieldPath
from watchword.analysis.importer.engines.linkerd_clients import ACCESS_POLICIES
from watchword.analysis.importer.translation import ImportOptions, translate
from watchword.cli import options
from watchword.cli.cluster_options import ClusterOptions
from watchword.cli.output import count, note, print_findings, print_skipped_files
from watchword.cli.strict import with_strict
from watchword.sources.files import FileFinding, Manifest
from watchword.sources.foreign import ForeignObject, foreign_objects
from watchword.sources.foreign_kinds import is_foreign
from watchword.sources.installation import Installation


class _Input(NamedTuple):
    manifests: Sequence[Manifest]
    foreign: Sequence[ForeignObject]
    locate: Callable[[Ref, FieldPath, str], FileFinding]
    installation: Installation
    unread: Sequence[
        FileFinding
    ]  # what the files leave out, a cluster's bad objects, and the kinds that may not be listed
    absent: str  # says which kinds were skipped, or are not installed


@click.command("import")
@options.files(required=False)
@options.exclude
@click.option(
    "-n",
    "--namespace",
    type=options.name,
    help="The namespace of manifests that do not give one. The default is `default`. A cluster is always read whole.",
)
@click.option("--audit", is_flag=True, help="Write the policies with mode: Audit, in which they only log.")
@click.option(
    "--istio-root-namespace",
    type=options.name,
    metavar="NAME",
    help="The namespace whose Istio policies apply to the whole mesh. The default is that of Istio's mesh config, if"
    " the input has one, or else istio-system.",
)
@click.option(
    "--linkerd-default-policy",
    type=click.Choice(ACCESS_POLICIES),
    metavar="POLICY",
    help="Linkerd's default inbound policy, such as deny or cluster-authenticated. The default is that of the ConfigMap"
    " linkerd-config, if the input has it, or else all-unauthenticated.",
)
@options.networks(
    "--pod-network",
    "A CIDR from which pods get their addresses, for rules that name addresses. Repeat it for each one. The default is"
    " what the input declares, or else every private network.",
)
@options.kubeconfig
@options.context
@options.system_namespace
@options.trust_domain
@with_strict
def import_(pod_networks: tuple[Network, ...], audit: bool, **given: Any) -> None:
    """Translate Istio's, Linkerd's, Calico's and Cilium's policies into Watchword's.

    It reads the manifests of -f, or else the cluster, and prints IdentityPolicies and ClusterIdentityPolicies. Give it
    the workloads too, since a label selector becomes the ServiceAccounts of the pods that it matches.

    The policies never allow more than the originals. Where a rule has no exact equivalent, an Allow is left out or
    commented out, and a Deny is widened. Each such rule is reported on standard error and in a comment, and the exit
    status is then 1.

    \b
    Examples:
      watchword import -f manifests/ > policies.yaml
      watchword import --audit --context staging > policies.yaml
    """
    origin = ClusterOptions.of(click.get_current_context())
    read = _read_files(origin) if origin.files else _read_cluster(origin)
    settings = ImportOptions(
        read.installation.trust_domain,
        pod_networks or read.installation.pod_networks,
        audit,
        given["istio_root_namespace"],
        given["linkerd_default_policy"],
    )
    translation = translate(read.manifests, read.foreign, read.locate, settings)
    translation = translation._replace(inexact=[*read.unread, *translation.inexact])

    click.echo(translation.text(), nl=False)
    for remark in (*translation.remarks, *filter(None, [read.absent])):
        note(remark)
    print_findings(translation.inexact)
    engines = Counter(found.engine for found in read.foreign)
    sources = ", ".join(f"{count(number, 'object')} of {engine}'s" for engine, number in engines.items())
    summary = (
        f"{count(len(translation.policies), 'policy', 'policies')} from {sources or 'no object of another engine'}"
    )
    click.echo(f"{summary}: {count(len(translation.inexact), 'warning') if translation.inexact else 'exact'}", err=True)
    sys.exit(1 if translation.inexact else 0)


def _read_files(origin: ClusterOptions) -> _Input:
    manifests = origin.read(origin.files, origin.installation(), set_aside=is_foreign)
    left_out = set(() if manifests.errors else manifests.left_out)  # those are printed with the translation
    print_findings(finding for finding in manifests.warnings if finding not in left_out)
    print_skipped_files(manifests.skipped_files)
    checked = manifests.checked()
    skipped = ", ".join(f"{number} {kind}" for kind, number in sorted(manifests.skipped.items()))
    foreign = foreign_objects(manifests.others, origin.namespace)
    return _Input(
        checked,
        foreign,
        manifests.warning_at,
        origin.installation(),
        manifests.left_out,
        skipped and f"Skipped: {skipped}.",
    )


def _read_cluster(origin: ClusterOptions) -> _Input:
    # These are imported late, since `kubernetes` is slow to import.
    from watchword.kube.api import Api
    from watchword.sources.foreign_listing import ForeignListing

    listing, foreign = origin.listing(), ForeignListing(Api(origin.kubeconfig, origin.context))
    unread = [*listing.unlisted, *(finding for finding in listing.findings if not finding.warning)]
    for kind in foreign.forbidden:
        if kind.kind == "ConfigMap":
            name, message = kind.plural, f"may not be listed, so {kind.engine}'s default settings are assumed"
        else:
            name, message = str(kind), f"may not be listed, so the import may allow what {kind.engine} denies"
        unread.append(FileFinding(name, None, None, message, warning=True))
    absent = ", ".join(map(str, foreign.absent))
    installation = origin.installation(listing)
    return _Input(
        listing.manifests,
        foreign.objects,
        listing.warning_at,
        installation,
        unread,
        absent and f"Not installed: {absent}.",
    )
