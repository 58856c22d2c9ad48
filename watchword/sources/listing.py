"""A cluster's objects, listed once from its API server."""

from collections.abc import Iterator
from http import HTTPStatus
from ipaddress import ip_address, ip_network
from itertools import pairwise

import trio

from identity.spiffe import DEFAULT_TRUST_DOMAIN, check_trust_domain
from policy.cluster import Cluster
from policy.objects import Ref
from policy.readers.field import Field, FieldPath, spell
from policy.resolvers import DnsSettings
from policy.rules import Policy
from watchword.errors import WatchwordError
from watchword.kube.api import Api, ApiError, Json
from watchword.kube.names import AGENT
from watchword.kube.resources import CLUSTER_VIEW, CONTROLLERS, POD_POOLS, Resource
from watchword.sources.files import FileFinding, Manifest, read_manifest, tie_warnings
from watchword.sources.installation import Installation
from watchword.sources.refusals import refusals


class Listing:
    """The counterpart of `Manifests` for a live cluster. It lists every object when it is constructed.

    Unlike a bad file, a bad object does not stop the rest from being used. As in the agent, it is reported, and its bad
    parts fail closed.
    """

    def __init__(self, api: Api) -> None:
        self.manifests: list[Manifest] = []
        self.findings: list[FileFinding] = []
        self.unlisted: list[FileFinding] = []  # a warning for each kind that may not be listed, and is done without
        for resource in (*CLUSTER_VIEW, *CONTROLLERS, *POD_POOLS):
            for item in self._list(api, resource):
                self._read(item | {"apiVersion": resource.api_version, "kind": resource.kind})
        policies = (found for found, _ in self.manifests if isinstance(found, Policy))
        self.findings += (self.warning_at(*tie) for tie in tie_warnings(policies))

    def add_refusals(self, cluster: Cluster) -> None:
        """Add an error for each listed TrustDomain that `cluster` refuses."""
        self.findings += (_finding(*refusal, warning=False) for refusal in refusals(cluster, self.manifests))

    def warning_at(self, ref: Ref, path: FieldPath, message: str) -> FileFinding:
        return _finding(ref, path, message, warning=True)

    def installation(self, system_namespace: str) -> Installation | None:
        """Read the agents' settings from the arguments in their DaemonSet. Returns None if there is no DaemonSet."""
        agents = Ref("DaemonSet", system_namespace, AGENT)
        for found, document in self.manifests:
            if found.ref == agents:
                try:
                    return installation_in(document)
                except ValueError as error:
                    raise WatchwordError(f"DaemonSet {agents} has a bad argument: {error}") from None
        return None

    def _list(self, api: Api, resource: Resource) -> list[Json]:
        try:
            return trio.run(api.every, resource)
        except ApiError as error:
            if not (resource.dispensable and error.status == HTTPStatus.FORBIDDEN):
                raise
        if resource not in POD_POOLS:  # most clusters have none of those, and they allow nothing
            message = "may not be listed, so the verdicts that depend on them may be wrong"
            self.unlisted.append(FileFinding(resource.plural, None, None, message, warning=True))
        return []

    def _read(self, document: Json) -> None:
        found, problems = read_manifest(document)
        ref = Ref(document["kind"], document["metadata"].get("namespace", ""), document["metadata"]["name"])
        self.findings += (_finding(ref, problem.path, problem.message, warning=problem.warning) for problem in problems)
        if found:
            self.manifests.append(Manifest(found, document))


def _finding(ref: Ref, path: FieldPath, message: str, *, warning: bool) -> FileFinding:
    return FileFinding(f"{ref.kind} {ref}", None, spell(path) or None, message, warning)


def _arguments(daemon_set: Json) -> Iterator[str]:
    """Yield the arguments of every container, with `--flag=value` split in two."""
    for container in Field(daemon_set)["spec"]["template"]["spec"]["containers"].items():
        for argument in container["args"].items():
            yield from argument.text().split("=", 1)


def installation_in(daemon_set: Json) -> Installation:
    """The settings of the agents in this DaemonSet. Raises ValueError if an argument is bad."""
    arguments = list(_arguments(daemon_set))

    def values(flag: str) -> list[str]:
        return [value for name, value in pairwise(arguments) if name == flag]

    services = tuple(Ref("Service", *text.partition("/")[::2]) for text in values("--dns-service"))
    resolvers = tuple(map(ip_address, values("--dns-resolver")))
    return Installation(
        check_trust_domain([DEFAULT_TRUST_DOMAIN, *values("--trust-domain")][-1]),
        tuple(map(ip_network, values("--pod-network"))),
        tuple(map(ip_network, values("--service-network"))),
        kubelet_only="kubelet" in values("--node-traffic"),
        unenrolled_runtime_classes=tuple(values("--unenrolled-runtime-class")),
        node_networks=tuple(map(ip_network, values("--node-network"))),
        shared_trust_domain="--shared-trust-domain" in arguments,
        dns=DnsSettings(services, resolvers) if services or resolvers else DnsSettings(),
    )
