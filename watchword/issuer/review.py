"""Decides whether a CertificateSigningRequest may be signed.

The rule is that whoever takes over a node gets only the identities of the pods on that node. All agents share one
ServiceAccount, so it is not enough that an agent asks. `review` makes three checks, each with its reason for refusal:

1. NotTheAgent. The requester must be the agents' ServiceAccount, with a token that is bound to a node. The API server
   copies both facts from the token into the request, so a client cannot forge them.
2. BadRequest. The request must be signed by its own P-256 key, and must ask for one SPIFFE ID and nothing else.
3. NoSuchWorkload. That ID must be a ServiceAccount of this trust domain, and a live, enrolled pod on that node must run
   as it. Static pods, hostNetwork pods and pods of an unenrolled RuntimeClass do not count.

The third check asks the API server each time. A cache could lag behind the agent's own view and refuse a new pod, or
could remember a pod that has gone.

There is one other requester, where the cluster serves its bundle by https_spiffe. The bundle server's ServiceAccount,
with a token that is bound to a node, gets its own identity and no other.

Only the identity and the public key are taken from a request. The issuer builds the certificate from those, so nothing
else that a requester wrote can be copied into it.
"""

import base64
from collections.abc import Collection
from typing import NamedTuple

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec

from identity.spiffe import SpiffeID
from policy.objects import Mesh, Namespace, Pod, ServiceAccount
from policy.readers.document import read_document
from watchword.kube import names
from watchword.kube.api import Api, Json
from watchword.kube.resources import NAMESPACES, PODS, SERVICE_ACCOUNTS, Resource

# The API server fills this in from the requester's token, and overwrites what a client sends.
_NODE_NAME_KEY = "authentication.kubernetes.io/node-name"
_USAGES = {"digital signature", "client auth", "server auth"}


class RefusalError(Exception):
    """A request must not be signed. `reason` and the message go into its Denied or Failed condition."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Grant(NamedTuple):
    """An approved request: the identity and key to certify, and the node that asked."""

    identity: SpiffeID
    key: ec.EllipticCurvePublicKey
    node: str


async def review(
    api: Api,
    spec: Json,
    system_namespace: str,
    trust_domain: str,
    unenrolled_runtime_classes: Collection[str] = (),
    with_bundle_server: bool = False,
) -> Grant:
    """Check the spec of a request. Raises RefusalError, or ApiError if the review must be tried again."""
    from_server = with_bundle_server and spec.get("username") == _user_name(system_namespace, names.BUNDLE_SERVER)
    node = _node_of_token(spec) if from_server else _node_of_agent(spec, system_namespace)
    identity, key = _read_request(spec)
    if from_server:
        server = SpiffeID.of_service_account(trust_domain, system_namespace, names.BUNDLE_SERVER)
        if identity != server:
            raise RefusalError("NoSuchWorkload", f"the bundle server may have only {server}")
        return Grant(identity, key, node)
    account = identity.service_account
    if identity.trust_domain != trust_domain or account is None:
        raise RefusalError("NoSuchWorkload", f"{identity} is not a ServiceAccount of {trust_domain}")
    if not await _has_enrolled_pod(api, node, *account, unenrolled_runtime_classes):
        raise RefusalError("NoSuchWorkload", f"no live enrolled pod on node {node} is {identity}")
    return Grant(identity, key, node)


def _user_name(namespace: str, account: str) -> str:
    return f"system:serviceaccount:{namespace}:{account}"


def _node_of_agent(spec: Json, system_namespace: str) -> str:
    agent = _user_name(system_namespace, names.AGENT)
    if spec.get("username") != agent:
        raise RefusalError("NotTheAgent", f"only {agent} may ask, and this is from {spec.get('username')}")
    return _node_of_token(spec)


def _node_of_token(spec: Json) -> str:
    match spec.get("extra", {}).get(_NODE_NAME_KEY):
        case [str(node)] if node:
            return node
    raise RefusalError("NotTheAgent", "the token names no node, so it is not a running agent's")


def _read_request(spec: Json) -> tuple[SpiffeID, ec.EllipticCurvePublicKey]:
    try:
        request = x509.load_pem_x509_csr(base64.b64decode(spec["request"]))
        key, extensions = request.public_key(), [extension.value for extension in request.extensions]
        if not (isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256R1)):
            raise ValueError("its key is not P-256")
        if not request.is_signature_valid:
            raise ValueError("it is not signed by its own key")
        wants_authority = any(isinstance(value, x509.BasicConstraints) and value.ca for value in extensions)
        if wants_authority or not set(spec.get("usages", ())) <= _USAGES:
            raise ValueError("it asks for a CA certificate, or for a use other than TLS between workloads")
        match extensions:
            case [x509.SubjectAlternativeName() as asked] if len(asked) == 1 and not request.subject.rdns:
                if isinstance(asked[0], x509.UniformResourceIdentifier):
                    return SpiffeID.parse(asked[0].value), key
        raise ValueError("it must ask for one SPIFFE ID, and no subject, other name or extension")
    except Exception as error:  # the parser raises many kinds, and each means that the request is bad
        raise RefusalError("BadRequest", f"the request is refused: {error}") from None


async def _has_enrolled_pod(
    api: Api, node: str, namespace: str, account: str, unenrolled_classes: Collection[str]
) -> bool:
    """Whether a live, enrolled pod on this node runs as this ServiceAccount."""
    selector = f"spec.nodeName={node},spec.serviceAccountName={account}"
    listed = await api.call("GET", PODS.path(namespace), fieldSelector=selector)
    pods = (_read(PODS, item) for item in listed["items"])
    live = (pod for pod in pods if isinstance(pod, Pod) and not pod.finished)
    if all(pod.host_network or pod.static or pod.runtime_class in unenrolled_classes for pod in live):
        return False
    # The mesh label on either the Namespace or the ServiceAccount enrols the pod.
    for resource, path in (
        (NAMESPACES, NAMESPACES.path(name=namespace)),
        (SERVICE_ACCOUNTS, SERVICE_ACCOUNTS.path(namespace, account)),
    ):
        found = _read(resource, await api.find(path) or {})
        if isinstance(found, Namespace | ServiceAccount) and found.mesh is not Mesh.DISABLED:
            return True
    return False


def _read(resource: Resource, item: Json) -> object:
    fields = msgspec.convert(item, resource.shape)
    return read_document({"apiVersion": resource.api_version, "kind": resource.kind, **fields}).object
