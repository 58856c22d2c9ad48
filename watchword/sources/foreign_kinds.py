"""The kinds of the policy engines that `watchword import` reads."""

from enum import StrEnum
from typing import NamedTuple

from policy.readers.field import Field, closest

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
ISTIO_OPERATOR = ForeignKind(PolicyEngine.ISTIO, "IstioOperator", "istiooperators", ("install.istio.io/v1alpha1",))
_BY_NAME = {f"{kind.kind}.{group}": kind for kind in (*FOREIGN_KINDS, ISTIO_OPERATOR) for group in kind.groups}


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
