"""The objects of other policy engines, which only `watchword import` reads."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from policy.objects import Ref
from policy.readers.field import Field, FieldPath, closest, quote, spell
from policy.readers.values import read_name
from watchword.sources.documents import Document
from watchword.sources.files import FileFinding

_TYPO_SIMILARITY = 0.9  # how similar a kind with its group must be to a known one, to count as a typing mistake
LINKERD_CONFIG = "linkerd-config"


class PolicyEngine(StrEnum):
    """The projects whose policies can be imported."""

    ISTIO = "Istio"
    LINKERD = "Linkerd"
    CALICO = "Calico"
    CILIUM = "Cilium"


class ForeignKind(NamedTuple):
    """One kind of an engine. A cluster serves the same objects under each of `api_versions` that it has."""

    engine: PolicyEngine
    kind: str
    plural: str
    api_versions: tuple[str, ...]
    namespaced: bool = True

    @property
    def groups(self) -> list[str]:
        return list(dict.fromkeys(map(group_of, self.api_versions)))

    def __str__(self) -> str:
        return f"{self.plural}.{self.groups[0]}"


def group_of(api_version: str) -> str:
    return api_version.partition("/")[0]


def _versions(group: str, *versions: str) -> tuple[str, ...]:
    return tuple(f"{group}/{version}" for version in versions)


_ISTIO = _versions("security.istio.io", "v1", "v1beta1")
_LINKERD = _versions("policy.linkerd.io", "v1beta3", "v1beta2", "v1beta1", "v1alpha1")
_GATEWAY = _versions("gateway.networking.k8s.io", "v1", "v1beta1", "v1alpha2")
_CALICO = ("crd.projectcalico.org/v1", "projectcalico.org/v3")
FOREIGN_KINDS = (
    ForeignKind(PolicyEngine.ISTIO, "AuthorizationPolicy", "authorizationpolicies", _ISTIO),
    ForeignKind(PolicyEngine.ISTIO, "PeerAuthentication", "peerauthentications", _ISTIO),
    ForeignKind(PolicyEngine.LINKERD, "Server", "servers", _LINKERD),
    ForeignKind(PolicyEngine.LINKERD, "ServerAuthorization", "serverauthorizations", _LINKERD),
    ForeignKind(PolicyEngine.LINKERD, "AuthorizationPolicy", "authorizationpolicies", _LINKERD),
    ForeignKind(PolicyEngine.LINKERD, "MeshTLSAuthentication", "meshtlsauthentications", _LINKERD),
    ForeignKind(PolicyEngine.LINKERD, "NetworkAuthentication", "networkauthentications", _LINKERD),
    ForeignKind(PolicyEngine.LINKERD, "HTTPRoute", "httproutes", _LINKERD),
    ForeignKind(PolicyEngine.LINKERD, "HTTPRoute", "httproutes", _GATEWAY),
    ForeignKind(PolicyEngine.LINKERD, "GRPCRoute", "grpcroutes", _GATEWAY),
    ForeignKind(PolicyEngine.LINKERD, "EgressNetwork", "egressnetworks", _LINKERD),
    ForeignKind(
        PolicyEngine.ISTIO, "Sidecar", "sidecars", _versions("networking.istio.io", "v1", "v1beta1", "v1alpha3")
    ),
    ForeignKind(PolicyEngine.CALICO, "NetworkPolicy", "networkpolicies", _CALICO),
    ForeignKind(PolicyEngine.CALICO, "GlobalNetworkPolicy", "globalnetworkpolicies", _CALICO, namespaced=False),
    ForeignKind(PolicyEngine.CALICO, "NetworkSet", "networksets", _CALICO),
    ForeignKind(PolicyEngine.CALICO, "GlobalNetworkSet", "globalnetworksets", _CALICO, namespaced=False),
    ForeignKind(PolicyEngine.CALICO, "Tier", "tiers", _CALICO, namespaced=False),
    ForeignKind(PolicyEngine.CALICO, "HostEndpoint", "hostendpoints", _CALICO, namespaced=False),
    ForeignKind(PolicyEngine.CILIUM, "CiliumNetworkPolicy", "ciliumnetworkpolicies", ("cilium.io/v2",)),
    ForeignKind(
        PolicyEngine.CILIUM,
        "CiliumClusterwideNetworkPolicy",
        "ciliumclusterwidenetworkpolicies",
        ("cilium.io/v2",),
        False,
    ),
)
# These hold a mesh's settings, such as Istio's root namespace.
ISTIO_CONFIG_MAP = ForeignKind(PolicyEngine.ISTIO, "ConfigMap", "configmaps", ("v1",))
LINKERD_CONFIG_MAP = ForeignKind(PolicyEngine.LINKERD, "ConfigMap", "configmaps", ("v1",))
_ISTIO_OPERATOR = ForeignKind(PolicyEngine.ISTIO, "IstioOperator", "istiooperators", ("install.istio.io/v1alpha1",))
_BY_NAME = {f"{kind.kind}.{group}": kind for kind in (*FOREIGN_KINDS, _ISTIO_OPERATOR) for group in kind.groups}


class ForeignObject:
    """One object of another engine, as it was written. Reading its `root` records the problems that are met."""

    def __init__(self, kind: ForeignKind, file: str | None, document: Document, default_namespace: str) -> None:
        """`file` is None for an object that came from the API server."""
        self.engine = kind.engine
        self.root = Field(document.value)
        self.spec = self.root["spec"].mapping()
        self.metadata = self.root["metadata"].mapping()
        given = self.metadata["namespace"]
        namespace = read_name(given) if given.value not in (None, "") else default_namespace
        # The name reaches only messages, so any text will do. An IstioOperator needs none.
        name = self.metadata["name"]
        if kind is not _ISTIO_OPERATOR:
            self.root["metadata"].required("metadata with a name")
            name.required("the object's name")
        self.ref = Ref(kind.kind, namespace if kind.namespaced else "", name.text())
        self.created = self.metadata["creationTimestamp"].text()  # RFC 3339 in UTC, or empty
        self._file, self._document = file, document

    def finding(self, path: FieldPath, message: str, *, warning: bool = True) -> FileFinding:
        """A finding about a field: at its file and line, or for a cluster's object, under its kind and name."""
        if self._file is None:
            return FileFinding(f"{self.ref.kind} {self.ref}", None, spell(path) or None, message, warning)
        return FileFinding(self._file, self._document.line_of(path), spell(path) or None, message, warning)

    def errors(self) -> list[FileFinding]:
        """The errors that reading has found so far."""
        found = (problem for problem in dict.fromkeys(self.root.problems) if not problem.warning)
        return [self.finding(problem.path, problem.message, warning=False) for problem in found]


def is_foreign(value: object) -> bool:
    """Whether a document is another engine's object, or would be but for a typing mistake."""
    return kind_of(value) is not None


def kind_of(value: object) -> ForeignKind | None:
    match value:
        case {"kind": "ConfigMap", "metadata": {"name": str(name)}, "data": dict(data)}:
            if name.partition("-")[0] == "istio" and "mesh" in data:
                return ISTIO_CONFIG_MAP
            return LINKERD_CONFIG_MAP if name == LINKERD_CONFIG and "values" in data else None
        case {"kind": "HTTPRoute" | "GRPCRoute"} if not servers_of_route(Field(value)):
            return None
        case {"kind": str(kind), "apiVersion": str(version)} if "." in version:
            name = f"{kind}.{group_of(version)}"
            if name not in _BY_NAME:
                alike = [known for known, meant in _BY_NAME.items() if closest(kind, [meant.kind], _TYPO_SIMILARITY)]
                name = closest(name, alike, _TYPO_SIMILARITY) or name
            return _BY_NAME.get(name)
    return None


def servers_of_route(route: Field) -> list[Field]:
    """A route's parents that are Linkerd Servers. A route that has none has no bearing on policy."""
    return [parent for parent in route["spec"]["parentRefs"].items() if str(parent["kind"].value).lower() == "server"]


def foreign_objects(documents: Iterable[tuple[str | None, Document]], default_namespace: str) -> list[ForeignObject]:
    """Read the documents for which `is_foreign` holds, sorted by name. An object that is given twice is kept once."""
    found: dict[tuple[ForeignKind, Ref], ForeignObject] = {}
    faulty = []
    for file, document in documents:
        kind = kind_of(document.value)
        if kind is None:
            continue
        new = ForeignObject(kind, file, document, default_namespace)
        _check_type(new.root, kind)
        old = new if new.root.failed else found.setdefault((kind, new.ref), new)
        if _meaning(old) != _meaning(new):
            first = old.finding((), "")
            place = f"{first.file}:{first.line}" if first.line else first.file
            new.metadata["name"].error(f"{kind.kind} {new.ref} is defined differently at {place}; rename or remove one")
        if new.root.failed:
            faulty.append(new)
    return [found[key] for key in sorted(found)] + faulty


def _meaning(found: ForeignObject) -> list[object]:
    """The fields that bear on what an object does. Servers and network sets are selected by their labels."""
    dry_run = found.metadata["annotations"]["istio.io/dry-run"]
    fields = (found.spec, found.root["specs"], found.root["data"], found.metadata["labels"], dry_run)
    return [field.value or None for field in fields]


def _check_type(root: Field, kind: ForeignKind) -> None:
    if root["kind"].value != kind.kind:
        root["kind"].error(f"is {quote(root['kind'].value)}; write {kind.kind}")
    if group_of(root["apiVersion"].text()) not in kind.groups:
        root["apiVersion"].error(f"is {quote(root['apiVersion'].value)}; write {kind.api_versions[0]}")
    # A misspelt or wrongly indented `spec` would leave an empty policy, which means something else.
    if kind.kind != "ConfigMap":
        of_cilium = ("specs", "description") if kind.engine is PolicyEngine.CILIUM else ()
        root.mapping("apiVersion", "kind", "metadata", "spec", "status", *of_cilium)
