"""Reads AdminNetworkPolicy, BaselineAdminNetworkPolicy, and ClusterNetworkPolicy, which succeeds both."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from policy.addresses import AddressSet
from policy.flow import Direction
from policy.objects import Ref
from policy.peers import Networks, Nodes, Peer, Pods
from policy.ports import MAX_PORT, NamedPort, Port, PortRange, Protocol
from policy.readers.fail_closed import fail_closed
from policy.readers.field import Field, one_of
from policy.readers.network_policy import PEERS_KEY
from policy.readers.values import (
    ONLY_FOR_EGRESS_ALLOW,
    read_domain_name,
    read_networks,
    read_port_name,
    read_port_number,
    read_protocol,
    read_rule_name,
    read_selector,
)
from policy.rules import Action, Policy, Rule, Subject, Tier

_LOWEST_PRIORITY = 1000  # a lower number goes first
_MAX_NETWORKS = 25
_POD_PEERS = ("namespaces", "pods")


class _Dialect(NamedTuple):
    """How the three kinds differ in writing the same thing."""

    actions: Mapping[str, Action]
    egress_peers: tuple[str, ...]
    ports_key: str
    read_port: Callable[[Field], Port | None]
    max_entries: int
    needs_namespace_selector: bool


def read_admin_network_policy(ref: Ref, document: Field) -> Policy:
    spec = _read_spec(document, "priority")
    return _read_policy(ref, spec, _ANP, Tier.ADMIN, _read_priority(spec))


def read_baseline_admin_network_policy(ref: Ref, document: Field) -> Policy:
    if ref.name != "default":
        document["metadata"]["name"].error("a cluster has only one BaselineAdminNetworkPolicy; write default")
    # Upstream does not order it against the Baseline tier of ClusterNetworkPolicy. It comes last.
    return _read_policy(ref, _read_spec(document), _BANP, Tier.BASELINE, _LOWEST_PRIORITY + 1)


def read_cluster_network_policy(ref: Ref, document: Field) -> Policy:
    spec = _read_spec(document, "tier", "priority")
    tiers = {"Admin": Tier.ADMIN, "Baseline": Tier.BASELINE}
    tier = spec["tier"].required(one_of(tiers)).choice(tiers, Tier.ADMIN)
    return _read_policy(ref, spec, _CNP, tier, _read_priority(spec))


def _read_spec(document: Field, *own_keys: str) -> Field:
    return document["spec"].required("a subject and rules").mapping(*own_keys, "subject", "ingress", "egress")


def _read_priority(spec: Field) -> int:
    return spec["priority"].required(f"a number from 0 to {_LOWEST_PRIORITY}").integer(0, _LOWEST_PRIORITY)


def _read_policy(ref: Ref, spec: Field, dialect: _Dialect, tier: Tier, priority: int) -> Policy:
    subject = spec["subject"].required("namespaces or pods")
    key = subject.only_key(*_POD_PEERS)
    selected = (_read_pods(subject, key, dialect),) if key else ()
    ingress, egress = (
        tuple(_read_rule(rule, direction, dialect) for rule in spec[direction].items(most=dialect.max_entries))
        for direction in Direction
    )
    return Policy(ref, tier, Subject(selected), ingress, egress, priority)


def _read_rule(field: Field, direction: Direction, dialect: _Dialect) -> Rule:
    field.mapping("name", "action", PEERS_KEY[direction], dialect.ports_key)
    action = field["action"].required(one_of(dialect.actions)).choice(dialect.actions, Action.DENY)

    known = _POD_PEERS if direction is Direction.INGRESS else dialect.egress_peers
    listed = field[PEERS_KEY[direction]].required("a list of peers")
    entries = listed.items(most=dialect.max_entries, if_empty="write at least one peer")
    by_entry = [_read_peers(entry, entry.only_key(*known), action, dialect) for entry in entries]
    peers = tuple(peer for each in by_entry for peer in each)

    listed = field[dialect.ports_key]
    entries = listed.items(most=dialect.max_entries, if_empty="leave it out to mean all traffic")
    ports = tuple(port for port in map(dialect.read_port, entries) if port)
    if any(isinstance(port, NamedPort) for port in ports) and not all(isinstance(peer, Pods) for peer in peers):
        listed.warn("the API server would refuse a named port in a rule with networks or nodes, or with domainNames")

    rule = Rule(read_rule_name(field), action, peers, ports or None)
    return fail_closed(rule) if field.failed or not all(by_entry) else rule


def _read_peers(field: Field, key: str | None, action: Action, dialect: _Dialect) -> list[Peer]:
    """The peers in one entry. There are none if it is bad, and its rule must fail closed."""
    match key:
        case "namespaces" | "pods":
            return [_read_pods(field, key, dialect)]
        case "nodes":
            return [Nodes(read_selector(field[key]), listed_only=True)]
        case "networks":
            entries = field[key].items(most=_MAX_NETWORKS, if_empty="write at least one CIDR")
            return [Networks(AddressSet.of(read_networks(entries)))]
        case "domainNames":
            if action is not Action.ALLOW:
                field[key].error(ONLY_FOR_EGRESS_ALLOW)
            return list(map(read_domain_name, field[key].items(most=_MAX_NETWORKS, if_empty="write at least one name")))
    return []


def _read_pods(field: Field, key: str, dialect: _Dialect) -> Pods:
    if key == "namespaces":
        return Pods(namespaces=read_selector(field[key]))
    pods = field[key].mapping("namespaceSelector", "podSelector")
    namespaces = pods["namespaceSelector"]
    if dialect.needs_namespace_selector:
        namespaces.required("{} for every namespace")
    return Pods(None, read_selector(namespaces), read_selector(pods["podSelector"].required("{} for every pod")))


def _read_anp_port(field: Field) -> Port | None:
    match key := field.only_key("portNumber", "portRange", "namedPort"):
        case "portNumber":
            entry = field[key].mapping("protocol", "port")
            number = read_port_number(entry["port"].required("a port"))
            return PortRange(read_protocol(entry["protocol"]), number, number)
        case "portRange":
            entry = field[key].mapping("protocol", "start", "end")
            return _read_range(entry, read_protocol(entry["protocol"]), min_width=0)
        case "namedPort":
            return NamedPort(read_port_name(field[key]), None)
    return None


def _read_cnp_port(field: Field) -> Port | None:
    key = field.only_key("tcp", "udp", "sctp", "destinationNamedPort")
    if key is None:
        return None
    if key == "destinationNamedPort":
        return NamedPort(read_port_name(field[key]), None)
    protocol = Protocol(key.upper())
    port = field[key].mapping("destinationPort")["destinationPort"].required("number or range")
    match port.only_key("number", "range"):
        case "number":
            number = read_port_number(port["number"])
            return PortRange(protocol, number, number)
        case "range":
            return _read_range(port["range"].mapping("start", "end"), protocol, min_width=1)
    return None


def _read_range(field: Field, protocol: Protocol, min_width: int) -> PortRange:
    """A range whose `end` is at least `min_width` above its `start`."""
    first = field["start"].required("the first port").integer(1, MAX_PORT - min_width, "a port")
    last = field["end"].required("the last port").integer(first + min_width, MAX_PORT, "a port")
    return PortRange(protocol, first, last)


_ANP = _Dialect(
    actions={"Allow": Action.ALLOW, "Deny": Action.DENY, "Pass": Action.PASS},
    egress_peers=(*_POD_PEERS, "networks", "nodes", "domainNames"),
    ports_key="ports",
    read_port=_read_anp_port,
    max_entries=100,
    needs_namespace_selector=True,
)
_BANP = _ANP._replace(
    actions={"Allow": Action.ALLOW, "Deny": Action.DENY},
    egress_peers=(*_POD_PEERS, "networks", "nodes"),
)
_CNP = _ANP._replace(
    actions={"Accept": Action.ALLOW, "Deny": Action.DENY, "Pass": Action.PASS},
    ports_key="protocols",
    read_port=_read_cnp_port,
    max_entries=25,
    needs_namespace_selector=False,
)
