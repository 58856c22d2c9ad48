"""Writes the narrowest IdentityPolicy or NetworkPolicy that allows one direction of one connection."""

from ipaddress import ip_network
from typing import Any

from policy.flow import Direction, Endpoint
from policy.objects import NAMESPACE_NAME_LABEL, Pod
from policy.peers import Pods
from policy.ports import Protocol
from policy.readers.network_policy import PEERS_KEY
from policy.rules import Policy
from policy.selectors import EVERYTHING, Selector
from watchword.analysis.ends.resolver import Connection
from watchword.analysis.ranges import networks_of
from watchword.analysis.workloads import stable_labels

Document = dict[str, Any]

_MAX_PEERS = 100  # in one rule of an IdentityPolicy, as its CRD demands


def identity_policy(connection: Connection, direction: Direction) -> Document:
    """An IdentityPolicy for the subject's ServiceAccount that allows this one peer on this one port."""
    flow, subject = connection.flow, _subject(connection, direction)
    peer = flow.peer(direction)
    rule: Document = {
        "action": "Allow",
        PEERS_KEY[direction]: _identity_peers(connection, peer),
        "ports": _ports(connection),
    }
    if direction is Direction.EGRESS and connection.service and not peer.identity:
        # The backend has no identity to name, and its address may change, so name the Service.
        rule["to"] = [{"service": {"namespace": connection.service.namespace, "name": connection.service.name}}]
    plaintext = flow.protocol is Protocol.TCP and not flow.mtls
    if direction is Direction.INGRESS and peer.pod and flow.destination.enrolled and plaintext:
        rule["allowPlaintext"] = True
    # A static pod has no ServiceAccount that could be named.
    spec = {} if subject.static else {"subject": {"serviceAccounts": [subject.service_account]}}
    return _document(
        "watchword.dev/v1alpha1", "IdentityPolicy", connection, direction, spec | {direction.value: [rule]}
    )


def network_policy(connection: Connection, direction: Direction, isolating: Policy) -> Document:
    """A NetworkPolicy that allows this one peer on this one port.

    A NetworkPolicy isolates every pod that it selects. So this one selects only pods that `isolating` has isolated
    already, or it would cut the others off.
    """
    subject, peer = _subject(connection, direction), connection.flow.peer(direction)
    [isolated] = isolating.subject.any_of
    assert isinstance(isolated, Pods)
    if peer.pod is None:
        named: list[Document] = [{"ipBlock": {"cidr": cidr}} for cidr in _cidrs(connection, peer)]
    else:
        named = [{"podSelector": _selector(peer.pod)}]
        if peer.pod.ref.namespace != subject.ref.namespace:
            named[0]["namespaceSelector"] = {"matchLabels": {NAMESPACE_NAME_LABEL: peer.pod.ref.namespace}}
    spec = {
        "podSelector": _selector(subject, within=isolated.pods),
        "policyTypes": [direction.title()],
        direction.value: [{PEERS_KEY[direction]: named, "ports": _ports(connection)}],
    }
    return _document("networking.k8s.io/v1", "NetworkPolicy", connection, direction, spec)


def _document(version: str, kind: str, connection: Connection, direction: Direction, spec: Document) -> Document:
    source, destination = (_word(name) for name in (connection.source, connection.destination))
    name = f"{destination}-from-{source}" if direction is Direction.INGRESS else f"{source}-to-{destination}"
    namespace = _subject(connection, direction).ref.namespace
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name, "namespace": namespace}, "spec": spec}


def _word(end: str) -> str:
    """The last part of an end's name, in characters that a policy's name may have."""
    letters = (
        character if character.isalnum() else "-"
        for character in end.partition("@")[0].rpartition("/")[2][:100].lower()
    )
    return "".join(letters).strip("-") or "0"


def _subject(connection: Connection, direction: Direction) -> Pod:
    pod = connection.flow.subject(direction).pod
    assert pod is not None  # only a pod's egress or ingress is ever denied
    return pod


def _identity_peers(connection: Connection, peer: Endpoint) -> list[Document]:
    if peer.federated and peer.identity:
        return [{"spiffeID": str(peer.identity)}]
    if peer.names:
        return [{"domainName": peer.names[0]}]
    if peer.pod is None:
        return [{"group": "Nodes"}] if peer.of_a_node else [{"cidr": cidr} for cidr in _cidrs(connection, peer)]
    if peer.pod.static:
        return [{"namespace": peer.pod.ref.namespace}]
    return [{"serviceAccount": {"namespace": peer.pod.ref.namespace, "name": peer.pod.service_account}}]


def _cidrs(connection: Connection, peer: Endpoint) -> list[str]:
    """The networks that the peer stands for. If a rule cannot list so many, just the address that was decided on."""
    networks = networks_of(connection.among) if connection.among else []
    # Nodes are listed by address only in a NetworkPolicy, which has no limit on its peers.
    fits = len(networks) <= _MAX_PEERS or peer.node is not None
    return list(map(str, networks if networks and fits else [ip_network(peer.address)]))


def _ports(connection: Connection) -> list[Document]:
    return [{"protocol": str(connection.flow.protocol), "port": connection.flow.port}]


def _selector(pod: Pod, within: Selector = EVERYTHING) -> Document:
    """A selector for the pod's stable labels that matches no pod outside `within`."""
    labels = stable_labels(pod)
    expressions = [
        {"key": requirement.key, "operator": requirement.operator.value}
        | ({"values": list(requirement.values)} if requirement.values else {})
        for requirement in within.requirements
        if requirement.key not in labels
    ]
    return {key: value for key, value in (("matchLabels", labels), ("matchExpressions", expressions)) if value}
