"""Cuts the cluster-wide policies down to what one namespace may know of them.

A namespace is told only of the policies whose subject covers it. In their rules, whatever names or selects something in
another namespace, or picks out some nodes, becomes a withheld peer. That says what sort of end the rule may match, and
no more. A rule with only such peers loses its name too, and so does a policy with only such rules, since names often
say whom they are about. watchword.sources.excerpts reads the result back.
"""

from collections.abc import Collection, Iterable, Iterator
from ipaddress import summarize_address_range
from typing import Any

from msgspec.structs import replace

from policy.addresses import AddressSet
from policy.objects import NAMESPACE_NAME_LABEL, Namespace, Ref
from policy.peers import (
    DomainName,
    Group,
    Identity,
    LocalIdentities,
    Networks,
    Nodes,
    Peer,
    Pods,
    ServiceEndpoints,
    TrustDomainPeer,
)
from policy.ports import NamedPort, Port
from policy.rules import Policy, Rule
from policy.selectors import Operator, Requirement
from watchword.kube.excerpt import WITHHELD, PeerExcerpt, PolicyExcerpt, PortExcerpt, RuleExcerpt

_WITHHELD_PODS = PeerExcerpt("withheldPods")
_WITHHELD_SERVICE = PeerExcerpt("withheldService")
_WITHHELD_NODES = PeerExcerpt("withheldNodes")
_WITHHELD_PEERS = {_WITHHELD_PODS, _WITHHELD_SERVICE, _WITHHELD_NODES}


class PolicyCutter:
    """Cuts policies for one namespace. The `public_services`, such as the cluster's DNS, need not be withheld."""

    def __init__(self, namespace: Namespace, trust_domain: str, public_services: Collection[Ref]) -> None:
        self._name, self._labels = namespace.ref.name, namespace.labels
        self._trust_domain = trust_domain
        self._public_services = public_services

    def cut(self, policies: Iterable[Policy]) -> tuple[PolicyExcerpt, ...]:
        """The excerpts of those that cover the namespace, in order of rank."""
        return tuple(filter(None, map(self._policy, sorted(policies, key=lambda policy: policy.rank))))

    def _policy(self, policy: Policy) -> PolicyExcerpt | None:
        subject = tuple(peer for peer in self._peers(policy.subject.any_of) if peer not in _WITHHELD_PEERS)
        if not subject or self._name in policy.subject.except_namespaces:
            return None
        ingress, egress = (tuple(map(self._rule, rules)) for rules in (policy.ingress, policy.egress))
        tier: Any = policy.tier.name.lower()
        excerpt = PolicyExcerpt(
            policy.ref.kind, policy.ref.name, tier, subject, ingress, egress, policy.isolates, policy.audit_only
        )
        is_about_others = not policy.isolates and all(map(_is_about_others, (*ingress, *egress)))
        return replace(excerpt, name=WITHHELD) if is_about_others else excerpt

    def _rule(self, rule: Rule) -> RuleExcerpt:
        action: Any = rule.action.name.lower()
        ports = None if rule.ports is None else tuple(map(_port, rule.ports))
        peers, exceptions = self._peers(rule.peers), self._peers(rule.exceptions)
        excerpt = RuleExcerpt(rule.name, action, peers, ports, exceptions, rule.demands_certificate)
        return replace(excerpt, name=WITHHELD) if _is_about_others(excerpt) else excerpt

    def _peers(self, peers: Iterable[Peer]) -> tuple[PeerExcerpt, ...]:
        return tuple(dict.fromkeys(part for peer in peers for part in self._parts(peer)))

    def _parts(self, peer: Peer) -> Iterator[PeerExcerpt]:
        """The peer as the namespace is told of it. One that selects pods both here and elsewhere has two parts."""
        match peer:
            case Pods() if peer == Pods():
                yield PeerExcerpt("allPods")
            case Pods(namespace, namespaces, pods):
                if namespace in (None, self._name) and namespaces.matches(self._labels):
                    yield PeerExcerpt("pods", selector=pods)
                if Requirement(NAMESPACE_NAME_LABEL, Operator.IN, (self._name,)) not in namespaces.requirements:
                    yield _WITHHELD_PODS
            case LocalIdentities(namespace, account):
                yield PeerExcerpt("serviceAccount", account or "") if namespace == self._name else _WITHHELD_PODS
            case Identity(identity):
                namespace, _ = identity.service_account or ("", "")
                is_others = identity.trust_domain == self._trust_domain and namespace != self._name
                yield _WITHHELD_PODS if is_others else PeerExcerpt("identity", str(identity))
            case ServiceEndpoints(service):
                may_know = service.namespace == self._name or service in self._public_services
                yield PeerExcerpt("service", str(service)) if may_know else _WITHHELD_SERVICE
            case Nodes(selector, listed_only):
                yield (
                    _WITHHELD_NODES if selector.requirements else PeerExcerpt("listedNodes" if listed_only else "nodes")
                )
            case Networks(addresses, anonymous_only):
                yield PeerExcerpt("cidr" if anonymous_only else "networks", networks=cidrs_of(addresses))
            case TrustDomainPeer(name):
                yield PeerExcerpt("trustDomain", name)
            case DomainName(pattern):
                yield PeerExcerpt("domainName", pattern)
            case Group():
                yield PeerExcerpt("group", peer.value)


def cidrs_of(addresses: AddressSet) -> tuple[str, ...]:
    ranges = (bounds for version in (4, 6) for bounds in addresses.ranges(version))
    return tuple(str(network) for first, last in ranges for network in summarize_address_range(first, last))


def _is_about_others(rule: RuleExcerpt) -> bool:
    return _WITHHELD_PEERS.issuperset(rule.peers)


def _port(port: Port) -> PortExcerpt:
    if isinstance(port, NamedPort):
        return PortExcerpt(port.protocol, name=port.name)
    return PortExcerpt(port.protocol, port.first, port.last)
