"""The soak's cluster. In the enrolled namespace, only the ServiceAccount `client` may connect to anything."""

from enum import Enum
from typing import Any, NamedTuple

Document = dict[str, Any]

NODES = ("node-a", "node-b", "node-c")
*RESTARTED_NODES, STEADY_NODE = NODES  # the last one's agent and relay are never replaced, so that a leak adds up
TRUST_DOMAIN = "cluster.local"
PORT = 8080
LEAF_SECONDS = 30


class Pod(NamedTuple):
    namespace: str
    role: str
    node: str
    address: str

    @property
    def name(self) -> str:
        return f"{self.role}-{self.node}"

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class Route(NamedTuple):
    source: Pod
    destination: Pod

    def __str__(self) -> str:
        return f"{self.source} -> {self.destination}"


def _on_each_node(namespace: str, role: str, host: int) -> list[Pod]:
    return [Pod(namespace, role, node, f"10.244.{number}.{host}") for number, node in enumerate(NODES, 1)]


CLIENTS = _on_each_node("mesh", "client", 10)
SERVERS = _on_each_node("mesh", "server", 11)
STRANGERS = _on_each_node("mesh", "stranger", 12)
VISITORS = _on_each_node("mesh", "visitor", 13)  # replaced by pods of either identity, at the same address
GUESTS = _on_each_node("mesh", "guest", 14)  # let in and shut out by policy
OUTSIDERS = _on_each_node("plain", "outsider", 15)  # not enrolled

ALLOWED = [Route(source, destination) for source in CLIENTS for destination in SERVERS]
DENIED = [Route(source, destination) for source in (*STRANGERS, OUTSIDERS[0]) for destination in SERVERS]
UNENROLLED = Route(OUTSIDERS[0], OUTSIDERS[1])


class GuestPolicy(Enum):
    ALLOW = "an Allow rule"
    NOTHING = "the default deny"
    DENY = "a Deny rule"
    NETWORK_POLICY = "a NetworkPolicy"


class Cluster:
    """What changes during a run."""

    def __init__(self) -> None:
        self.admits_anyone = False
        self.guest_policy = GuestPolicy.NOTHING
        self._visitors = dict.fromkeys(VISITORS, ("stranger", 0))

    def replace_visitor(self, visitor: Pod, account: str) -> None:
        self._visitors[visitor] = account, self._visitors[visitor][1] + 1

    def documents(self) -> list[Document]:
        lasting = (*CLIENTS, *SERVERS, *STRANGERS, *GUESTS, *OUTSIDERS)
        return [
            *(_node(name, number) for number, name in enumerate(NODES, 1)),
            _document("v1", "Namespace", {"name": "mesh", "labels": {"watchword.dev/mesh": "enforce"}}),
            _document("v1", "Namespace", {"name": "plain"}),
            *(_pod(pod, pod.role, 0) for pod in lasting),
            *(_pod(pod, account, generation) for pod, (account, generation) in self._visitors.items()),
            *self._policies(),
        ]

    def _policies(self) -> list[Document]:
        policies = [_identity_policy("clients", "Allow", _account("client"))]
        if self.admits_anyone:
            policies.append(_identity_policy("anyone", "Allow", {"group": "Anyone"}))
        if self.guest_policy is not GuestPolicy.NOTHING:
            policies.append(_identity_policy("guests", "Allow", _account("guest")))
        if self.guest_policy is GuestPolicy.DENY:
            policies.append(_identity_policy("no-guests", "Deny", _account("guest")))
        if self.guest_policy is GuestPolicy.NETWORK_POLICY:
            metadata = {"namespace": "mesh", "name": "no-guests"}
            spec = {"podSelector": {"matchLabels": {"role": "guest"}}, "policyTypes": ["Egress"]}
            policies.append(_document("networking.k8s.io/v1", "NetworkPolicy", metadata, spec=spec))
        return policies


def _document(version: str, kind: str, metadata: Document, **sections: Document) -> Document:
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **sections}


def _node(name: str, number: int) -> Document:
    status = {"addresses": [{"type": "InternalIP", "address": f"172.18.0.{number + 1}"}]}
    return _document("v1", "Node", {"name": name}, spec={"podCIDRs": [f"10.244.{number}.0/24"]}, status=status)


def _pod(pod: Pod, account: str, generation: int) -> Document:
    uid = f"{pod.name}-{generation}"
    metadata = {"namespace": pod.namespace, "name": pod.name, "uid": uid, "labels": {"role": pod.role}}
    spec = {"serviceAccountName": account, "nodeName": pod.node, "containers": [{"name": "main"}]}
    return _document("v1", "Pod", metadata, spec=spec, status={"phase": "Running", "podIPs": [{"ip": pod.address}]})


def _account(name: str) -> Document:
    return {"serviceAccount": {"namespace": "mesh", "name": name}}


def _identity_policy(name: str, action: str, peer: Document) -> Document:
    spec = {"ingress": [{"action": action, "from": [peer]}]}
    return _document("watchword.dev/v1alpha1", "IdentityPolicy", {"namespace": "mesh", "name": name}, spec=spec)
