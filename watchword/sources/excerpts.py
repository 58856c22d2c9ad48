"""Reads an Excerpt back into the objects that a Cluster holds.

A withheld peer becomes one of the three constants below. Each names something that cannot exist, so `decide` never
matches it. watchword.analysis.tenants knows them, and takes them as "may match".
"""

from collections.abc import Iterable, Iterator
from ipaddress import ip_address, ip_network
from typing import Any

from identity.bundle import TrustBundle
from identity.bundle_text import read_pem_bundle
from identity.spiffe import SpiffeID
from policy.addresses import AddressSet
from policy.objects import Ref, TrustDomain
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
from policy.ports import NamedPort, Port, PortRange, Protocol
from policy.resolvers import DnsSettings
from policy.rules import Action, Policy, Rule, Subject, Tier
from policy.selectors import Operator, Requirement, Selector
from watchword.kube.excerpt import WITHHELD, Excerpt, PeerExcerpt, PortExcerpt, RuleExcerpt, SettingsExcerpt
from watchword.sources.files import Manifest
from watchword.sources.installation import Installation

_NO_NAME = "_withheld"
WITHHELD_PODS = LocalIdentities(_NO_NAME)
WITHHELD_SERVICE = ServiceEndpoints(Ref("Service", _NO_NAME, _NO_NAME))
WITHHELD_NODES = Nodes(Selector((Requirement(_NO_NAME, Operator.EXISTS),)))

_CONSTANT_PEERS: dict[str, Peer] = {
    "allPods": Pods(),
    "nodes": Nodes(),
    "listedNodes": Nodes(listed_only=True),
    "withheldPods": WITHHELD_PODS,
    "withheldService": WITHHELD_SERVICE,
    "withheldNodes": WITHHELD_NODES,
}


class ExcerptRef(Ref, frozen=True):
    """Names a cluster-wide policy as one namespace is told of it.

    It has that namespace, since each gets a different excerpt of the same policy. It is shown without it.
    """

    def __str__(self) -> str:
        return WITHHELD if self.name.startswith(WITHHELD) else self.name


def installation_of(settings: SettingsExcerpt) -> Installation:
    return Installation(
        settings.trust_domain,
        kubelet_only=settings.kubelet_only,
        unenrolled_runtime_classes=settings.unenrolled_runtime_classes,
        shared_trust_domain=settings.shared_trust_domain,
        dns=DnsSettings(tuple(map(_service, settings.dns_services)), tuple(map(ip_address, settings.dns_resolvers))),
    )


def addresses_in(cidrs: Iterable[str]) -> AddressSet:
    return AddressSet.of(map(ip_network, cidrs))


def manifests_in(excerpt: Excerpt, namespace: str) -> Iterator[Manifest]:
    """The TrustDomains and the cluster-wide policies. A document has only an empty entry for each rule."""
    for domain in excerpt.settings.trust_domains:
        bundle = read_pem_bundle(domain.name, domain.root.encode()) if domain.root else TrustBundle(domain.name, ())
        ref = Ref("TrustDomain", "", domain.name)
        yield Manifest(TrustDomain(ref, bundle, addresses_in(domain.networks), domain.ambient), {})
    for rank, policy in enumerate(excerpt.policies or ()):
        ref = ExcerptRef(policy.kind, namespace, f"{WITHHELD} {rank}" if policy.name == WITHHELD else policy.name)
        selections = (_peer(selection, namespace) for selection in policy.subject)
        subject = Subject(tuple(each for each in selections if isinstance(each, Pods | LocalIdentities)))
        ingress, egress = (tuple(_rule(rule, namespace) for rule in rules) for rules in (policy.ingress, policy.egress))
        tier = Tier[policy.tier.upper()]
        document: dict[str, Any] = {"spec": {"ingress": [{}] * len(ingress), "egress": [{}] * len(egress)}}
        yield Manifest(Policy(ref, tier, subject, ingress, egress, rank, policy.isolates, policy.audit_only), document)


def _rule(rule: RuleExcerpt, namespace: str) -> Rule:
    peers, exceptions = (tuple(_peer(peer, namespace) for peer in listed) for listed in (rule.peers, rule.exceptions))
    ports = None if rule.ports is None else tuple(map(_port, rule.ports))
    return Rule(rule.name, Action[rule.action.upper()], peers, ports, exceptions, rule.demands_certificate)


def _peer(peer: PeerExcerpt, namespace: str) -> Peer:
    match peer.kind:
        case "pods":
            return Pods(namespace, pods=peer.selector)
        case "serviceAccount":
            return LocalIdentities(namespace, peer.name or None)
        case "service":
            return ServiceEndpoints(_service(peer.name))
        case "identity":
            return Identity(SpiffeID.parse(peer.name))
        case "trustDomain":
            return TrustDomainPeer(peer.name)
        case "networks" | "cidr":
            return Networks(addresses_in(peer.networks), anonymous_only=peer.kind == "cidr")
        case "domainName":
            return DomainName(peer.name)
        case "group":
            return Group(peer.name)
    return _CONSTANT_PEERS[peer.kind]


def _port(port: PortExcerpt) -> Port:
    if port.name:
        return NamedPort(port.name, port.protocol)
    return PortRange(Protocol(port.protocol or ""), port.first, port.last)


def _service(name: str) -> Ref:
    return Ref("Service", *name.partition("/")[::2])
