"""Whether a rule matches a flow, as far as a tenant can tell: True, False, or None for "maybe".

This is policy.matching for the cases in which something is not known: the peer is hidden or has a made-up address, the
port is translated, or the rule names something that is withheld or in an unreadable namespace.
"""

from collections.abc import Iterable

from policy.addresses import AddressSet
from policy.flow import Direction, Flow
from policy.matching import lacks_certificate, peer_matches
from policy.objects import NAMESPACE_NAME_LABEL, Ref
from policy.peers import ByIdentity, Identity, LocalIdentities, Networks, Peer, Pods, ServiceEndpoints
from policy.ports import MAX_PORT, NamedPort, Port, PortRange, covers, resolve
from policy.rules import Rule
from policy.selectors import Operator, Requirement
from watchword.analysis.domain_names import EVERY_ADDRESS
from watchword.analysis.tenants.hidden_ends import HiddenEnd
from watchword.analysis.tenants.snapshot import TenantSnapshot
from watchword.sources.excerpts import WITHHELD_NODES, WITHHELD_PODS, WITHHELD_SERVICE

Maybe = bool | None


class UncertainMatcher:
    """Matches rules against one direction of one flow. If its peer is only an example, `hidden` is what is known."""

    def __init__(self, snapshot: TenantSnapshot, flow: Flow, direction: Direction, hidden: HiddenEnd | None) -> None:
        self._snapshot, self._cluster = snapshot, snapshot.cluster
        self._flow, self._direction, self._hidden = flow, direction, hidden
        self._end = flow.peer(direction)

    def matches(self, rule: Rule) -> Maybe:
        on_port = True if rule.ports is None else _any(map(self._port, rule.ports))
        if on_port is False:
            return False
        peers = rule.peers
        if rule.demands_certificate and lacks_certificate(self._flow):
            peers = tuple(peer for peer in peers if not isinstance(peer, ByIdentity))
        excepted = _any(map(self.peer, rule.exceptions))
        return _all([on_port, _any(map(self.peer, peers)), None if excepted is None else not excepted])

    def peer(self, peer: Peer) -> Maybe:
        end, hidden = self._end, self._hidden
        subject = self._flow.subject(self._direction).pod
        if end.pod and subject and not hidden:
            is_uncertain = may_match_pods_of(self._snapshot, peer, subject.ref.namespace, end.pod.ref.namespace)
            is_uncertain |= self._snapshot.is_made_up(end) and splits_pod_networks(self._snapshot, peer)
            return None if is_uncertain else peer_matches(peer, self._cluster, self._flow, self._direction)
        if peer == WITHHELD_PODS:
            return None if end.identity and end.identity.trust_domain == self._cluster.trust_domain else False
        if peer == WITHHELD_NODES:
            return None if end.node else False
        match peer:
            case ServiceEndpoints(service):
                return self._service(service)
            case Networks() if hidden and hidden.address is None:
                return self._networks(peer)
            case Identity() | LocalIdentities() if hidden and end.federated and end.identity:
                return None
            case Identity(identity) if hidden and end.pod:
                account = identity.service_account if identity.trust_domain == self._cluster.trust_domain else None
                return self.peer(LocalIdentities(*account)) if account else False
            case LocalIdentities(namespace, account) if hidden and end.pod:
                is_named = True if account is None else _equal(hidden.service_account, account)
                return _all([self._is_in(hidden, [namespace]), is_named])
            case Pods(namespace, namespaces, pods) if hidden and end.pod:
                by_name = self._is_in(hidden, [namespace]) if namespace else True
                by_labels = (self._namespace_meets(hidden, requirement) for requirement in namespaces.requirements)
                return _all([by_name, *by_labels, None if pods.requirements else True])
        return peer_matches(peer, self._cluster, self._flow, self._direction)

    def _port(self, port: Port) -> Maybe:
        flow, hidden = self._flow, self._hidden if self._direction is Direction.EGRESS else None
        if port.protocol not in (None, flow.protocol):
            return False
        if hidden and isinstance(port, NamedPort):
            return None if flow.destination.pod else False
        if hidden and hidden.translated and isinstance(port, PortRange):
            return True if port.first <= 1 and port.last == MAX_PORT else None
        declared = flow.destination.pod.ports if flow.destination.pod else ()
        return covers(resolve([port], declared), flow.protocol, flow.port)

    def _service(self, service: Ref) -> Maybe:
        """Any Service can have any address as an endpoint, through an EndpointSlice that someone has written."""
        snapshot, end, hidden = self._snapshot, self._end, self._hidden
        if hidden and hidden.service == service:
            return True
        if service.namespace in snapshot.namespaces:
            if hidden and (hidden.address is None or hidden.translated):
                leads_elsewhere = any(not self._cluster.endpoint(at).pod for at in self._cluster.endpoints_of(service))
                return None if leads_elsewhere else False
            return covers(self._cluster.service_ports(service, end.address), self._flow.protocol, self._flow.port)
        return None if hidden or end.address in snapshot.endpoint_networks else False

    def _networks(self, peer: Networks) -> Maybe:
        """Whether the networks hold all of the addresses that the hidden peer may have, or none."""
        snapshot, end = self._snapshot, self._end
        if peer.anonymous_only and end.identity:
            return False
        possible = snapshot.pod_networks if end.pod else snapshot.cluster_networks if end.of_a_node else EVERY_ADDRESS
        possible = _of_version(possible, end.address.version)
        possible = possible if possible.size else _of_version(EVERY_ADDRESS, end.address.version)
        outside = (possible - peer.addresses).size
        return True if not outside else False if outside == possible.size else None

    def _is_in(self, hidden: HiddenEnd, namespaces: Iterable[str]) -> Maybe:
        if hidden.namespace:
            return hidden.namespace in namespaces
        return None if set(namespaces) - self._snapshot.namespaces.keys() else False

    def _namespace_meets(self, hidden: HiddenEnd, requirement: Requirement) -> Maybe:
        """Of an unreadable namespace's labels, only the one that holds its name is known."""
        if requirement.key != NAMESPACE_NAME_LABEL:
            return None
        if requirement.operator in (Operator.EXISTS, Operator.DOES_NOT_EXIST):
            return requirement.operator is Operator.EXISTS
        is_in = self._is_in(hidden, requirement.values)
        return None if is_in is None else is_in == (requirement.operator is Operator.IN)


def may_match_pods_of(snapshot: TenantSnapshot, peer: Peer, own_namespace: str, namespace: str) -> bool:
    """Whether a peer in the rules of one readable namespace may match pods of another, or the same, unbeknown to us."""
    if peer in (WITHHELD_PODS, WITHHELD_SERVICE) and namespace != own_namespace:
        return True
    is_unreadable_service = isinstance(peer, ServiceEndpoints) and peer.service.namespace not in snapshot.namespaces
    return is_unreadable_service and namespace in snapshot.backing_other_services


def splits_pod_networks(snapshot: TenantSnapshot, peer: Peer) -> bool:
    """Whether the peer matches some of the addresses that a pod may get, and not others of the same IP version."""
    if not isinstance(peer, Networks) or peer.anonymous_only:
        return False
    by_version = (_of_version(snapshot.pod_networks, version) for version in (4, 6))
    return any(0 < (possible - peer.addresses).size < possible.size for possible in by_version)


def _of_version(addresses: AddressSet, version: int) -> AddressSet:
    return AddressSet(v4=addresses.v4) if version == 4 else AddressSet(v6=addresses.v6)


def _equal(known: str | None, wanted: str) -> Maybe:
    return None if known is None else known == wanted


def _any(values: Iterable[Maybe]) -> Maybe:
    found = set(values)
    return True if True in found else None if None in found else False


def _all(values: Iterable[Maybe]) -> Maybe:
    found = set(values)
    return False if False in found else None if None in found else True
