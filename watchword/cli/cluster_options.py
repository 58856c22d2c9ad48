"""Where a command reads its cluster from: the files of -f, or else the API server."""

import atexit
import gc
from collections.abc import Callable, Iterable
from functools import wraps
from typing import TYPE_CHECKING, Any, NamedTuple

import click
from click.core import ParameterSource

from watchword.analysis.snapshot import Snapshot
from watchword.analysis.tenants.snapshot import TenantSnapshot
from watchword.cli import options
from watchword.cli.output import print_findings, print_warnings
from watchword.cli.strict import with_strict
from watchword.errors import WatchwordError
from watchword.sources.files import FileFinding, Manifests
from watchword.sources.installation import Installation

if TYPE_CHECKING:
    from watchword.sources.listing import Listing


_COLLECTION_THRESHOLD = 1_000_000  # new objects


class ClusterOptions(NamedTuple):
    """The options shared by the commands that reason about policy: check, explain, verify, matrix and diff.

    The modules that talk to the API server are imported late, since `kubernetes` is slow to import.
    """

    files: tuple[str, ...]
    namespace: str
    trust_domain: str
    kubeconfig: str | None = None
    context: str | None = None
    system_namespace: str = "watchword"
    node_traffic: str = "all"
    # The fields that were given on the command line. These override the cluster's own settings, and defaults do not.
    stated: frozenset[str] = frozenset()
    exclude: tuple[str, ...] = ()

    @classmethod
    def of(cls, context: click.Context) -> "ClusterOptions":
        """Collect the options from a parsed command line.

        Without -n, the namespace is that of the kubeconfig context. The kubeconfig is not read if files are named,
        either with -f or in the command's argument `paths`.
        """
        given = {name: value for name in cls._fields if (value := context.params.get(name)) is not None}
        stated = frozenset(name for name in given if context.get_parameter_source(name) is ParameterSource.COMMANDLINE)
        parsed = cls((), "default", Installation().trust_domain, stated=stated)._replace(**given)
        if parsed.files or context.params.get("paths") or "namespace" in stated:
            return parsed
        from watchword.kube.contexts import namespace_of

        return parsed._replace(namespace=namespace_of(parsed.kubeconfig, parsed.context))

    def snapshot(self) -> Snapshot:
        """Read the files or the cluster, and print what is wrong with them. An error in a file raises."""
        if self.files:
            manifests = self.read(self.files, self.installation())
            print_warnings(manifests)
            return Snapshot(manifests.checked(), self.installation(), left_out=manifests.left_out)
        listing = self.listing()
        left_out = [*listing.unlisted, *self.other_engines_policies()]
        snapshot = Snapshot(listing.manifests, self.installation(listing), left_out=left_out)
        listing.add_refusals(snapshot.cluster)
        print_findings([*left_out, *(finding for finding in listing.findings if not finding.warning)])
        return snapshot

    def readable_snapshot(self, namespaces: Iterable[str] = ()) -> Snapshot:
        """Like `snapshot`, but a user who may not list across the cluster gets a TenantSnapshot.

        That holds the command's own namespace and these others, as far as the user may read them.
        """
        try:
            return self.snapshot()
        except WatchwordError as error:
            snapshot = self.tenant_snapshot(error, namespaces)
        snapshot.left_out = [*snapshot.left_out, *self.other_engines_policies()]
        findings = (finding for facts in snapshot.namespaces.values() for finding in facts.findings)
        print_findings([*snapshot.left_out, *(finding for finding in findings if not finding.warning)])
        return snapshot

    def tenant_snapshot(self, error: WatchwordError, namespaces: Iterable[str] = ()) -> TenantSnapshot:
        """Read single namespaces, if the `error` of a wider read was for lack of permission. Otherwise raise it."""
        if self.files:
            raise error
        from watchword.kube.api import Api, ApiError
        from watchword.sources.namespace_listing import is_forbidden, read_namespaces

        if not (isinstance(error, ApiError) and is_forbidden(error)):
            raise error
        wanted = [self.namespace, *namespaces]
        # Whoever chose no namespace has asked about the cluster. An answer about `default` must not pass for that.
        if wanted == ["default"] and "namespace" not in self.stated:
            raise ApiError(f"{error}; to read just one namespace, name it with -n", error.status)
        facts = read_namespaces(Api(self.kubeconfig, self.context), wanted, error)
        snapshot = TenantSnapshot(facts, self.installation())
        settled = self._overridden(snapshot.installation)
        return snapshot if settled == snapshot.installation else snapshot.with_installation(settled)

    def read(
        self,
        paths: Iterable[str],
        installation: Installation | None = None,
        set_aside: Callable[[object], bool] | None = None,
    ) -> Manifests:
        """Read files as a repository holds them, with other files beside them."""
        return Manifests(paths, self.namespace, installation, set_aside, exclude=self.exclude, skip_neighbours=True)

    def other_engines_policies(self) -> list[FileFinding]:
        """A warning for each kind of them that the cluster has, and for each kind that is in an unknown API version."""
        from watchword.kube.api import Api
        from watchword.sources.other_engines import other_engines_policies

        return list(other_engines_policies(Api(self.kubeconfig, self.context)))

    def listing(self) -> "Listing":
        """Fetch from the API server every object that bears on policy."""
        from watchword.kube.api import Api
        from watchword.sources.listing import Listing

        return Listing(Api(self.kubeconfig, self.context))

    def installation(self, listing: "Listing | None" = None) -> Installation:
        """Watchword's settings: those of the agents in `listing`, overridden by the options that were stated."""
        from_options = Installation(self.trust_domain, kubelet_only=self.node_traffic == "kubelet")
        if listing is None:
            return from_options
        from_cluster = listing.installation(self.system_namespace)
        if from_cluster is None:
            message = "holds no Watchword agents, so default settings are assumed; see --system-namespace"
            print_findings([FileFinding(f"Namespace {self.system_namespace}", None, None, message, warning=True)])
            return from_options
        return self._overridden(from_cluster)

    def _overridden(self, from_cluster: Installation) -> Installation:
        from_options = self.installation()
        return from_cluster._replace(
            trust_domain=(from_options if "trust_domain" in self.stated else from_cluster).trust_domain,
            kubelet_only=(from_options if "node_traffic" in self.stated else from_cluster).kubelet_only,
        )


def with_cluster_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options of ClusterOptions to a command, which receives them as `origin`. Add --strict too."""

    @options.files(required=False)
    @options.exclude
    @click.option(
        "-n",
        "--namespace",
        type=options.name,
        help="The namespace of names and manifests that do not give one. The default is that of the kubeconfig"
        " context, or with -f, `default`.",
    )
    @options.kubeconfig
    @options.context
    @options.system_namespace
    @options.trust_domain
    @options.node_traffic
    @with_strict
    @wraps(command)
    def run(**arguments: Any) -> None:
        # Reading a cluster makes little garbage, and each collection walks all that has been read. So would the one
        # that Python makes as it exits.
        gc.set_threshold(_COLLECTION_THRESHOLD)
        atexit.register(gc.freeze)
        others = {name: value for name, value in arguments.items() if name not in ClusterOptions._fields}
        command(origin=ClusterOptions.of(click.get_current_context()), **others)

    return run
