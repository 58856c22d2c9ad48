"""Reads IdentityPolicy and ClusterIdentityPolicy."""

from identity.spiffe import InvalidSpiffeIDError, SpiffeID, check_trust_domain
from policy import spans
from policy.addresses import AddressSet
from policy.flow import Direction
from policy.objects import Ref
from policy.peers import (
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
from policy.ports import NamedPort, Port, PortRange
from policy.readers.fail_closed import fail_closed
from policy.readers.field import Field, one_of, quote
from policy.readers.network_policy import PEERS_KEY, read_directions
from policy.readers.values import (
    ONLY_FOR_EGRESS_ALLOW,
    read_domain_name,
    read_name,
    read_networks,
    read_port,
    read_rule_name,
)
from policy.rules import Action, Policy, Rule, Subject, Tier

_ACTIONS = {"Allow": Action.ALLOW, "Deny": Action.DENY}
_AUDITS = {"Enforce": False, "Audit": True}
_GROUPS: dict[str, Peer] = {"Nodes": Nodes()} | {group.value: group for group in Group}
_EXCEPTIONS_KEY = {Direction.INGRESS: "exceptFrom", Direction.EGRESS: "exceptTo"}
_PEER_KEYS = ("serviceAccount", "namespace", "spiffeID", "trustDomain", "service", "cidr", "domainName", "group")


def read_identity_policy(ref: Ref, document: Field) -> Policy:
    spec = _read_spec(document, "isolate")
    advice = "name ServiceAccounts, or leave subject out to mean the whole namespace"
    subject = _not_null(spec["subject"], advice).mapping("serviceAccounts")
    accounts = tuple(
        LocalIdentities(ref.namespace, read_name(name)) for name in _list(subject["serviceAccounts"], advice)
    )
    selected = Subject(accounts or (LocalIdentities(ref.namespace),))
    return _read_policy(ref, spec, Tier.IDENTITY, selected, read_directions(spec["isolate"]))


def read_cluster_identity_policy(ref: Ref, document: Field) -> Policy:
    spec = _read_spec(document, "defaultDeny")
    subject = _read_cluster_subject(spec["subject"].required("namespaces, serviceAccounts or allNamespaces: true"))
    return _read_policy(ref, spec, Tier.CLUSTER_IDENTITY, subject, read_directions(spec["defaultDeny"]))


def _read_spec(document: Field, own_key: str) -> Field:
    return document["spec"].required("a subject and rules").mapping("subject", "mode", own_key, "ingress", "egress")


def _read_policy(ref: Ref, spec: Field, tier: Tier, subject: Subject, isolates: tuple[Direction, ...]) -> Policy:
    ingress, egress = (
        tuple(_read_rule(rule, direction) for rule in spec[direction].items()) for direction in Direction
    )
    audit_only = spec["mode"].choice(_AUDITS, False)
    return Policy(ref, tier, subject, ingress, egress, isolates=isolates, audit_only=audit_only)


def _read_cluster_subject(field: Field) -> Subject:
    field.mapping("namespaces", "serviceAccounts", "allNamespaces", "exceptNamespaces")
    key = field.chosen("namespaces", "serviceAccounts", "allNamespaces")
    excepted = field["exceptNamespaces"]
    if key and key != "allNamespaces" and excepted.present:
        excepted.error("goes only with allNamespaces: true; remove it")
    match key:
        case "namespaces":
            return Subject(tuple(LocalIdentities(read_name(name)) for name in _list(field[key], "name at least one")))
        case "serviceAccounts":
            entries = _list(field[key], "name at least one")
            return Subject(tuple(LocalIdentities(*_read_namespaced_name(entry)) for entry in entries))
        case "allNamespaces":
            if field[key].value is not True:
                field[key].error(f"is {quote(field[key].value)}; write true, or name namespaces instead")
            return Subject((Pods(),), tuple(map(read_name, _list(excepted, "name at least one, or leave it out"))))
    return Subject(())


def _read_rule(field: Field, direction: Direction) -> Rule:
    peers_key, exceptions_key = PEERS_KEY[direction], _EXCEPTIONS_KEY[direction]
    field.mapping("name", "action", peers_key, exceptions_key, "ports", "allowPlaintext")
    action = field["action"].required(one_of(_ACTIONS)).choice(_ACTIONS, Action.DENY)
    admits = action is Action.ALLOW and direction is Direction.INGRESS
    plaintext = field["allowPlaintext"].boolean()
    if plaintext and not admits:
        field["allowPlaintext"].error("goes only with an ingress Allow rule; remove it")

    advice = "name a peer, or write [{group: Anyone}]"
    peers = field[peers_key].required("a list of peers, such as [{namespace: shop}]").items(if_empty=advice)
    exceptions = _list(field[exceptions_key], "name a peer, or leave it out")
    ports = _list(field["ports"], "name a port, or leave it out to mean every port")
    allows_egress = action is Action.ALLOW and direction is Direction.EGRESS
    for entry in exceptions if allows_egress else (*peers, *exceptions):
        if entry["domainName"].present:
            entry["domainName"].error(ONLY_FOR_EGRESS_ALLOW)
    rule = Rule(
        name=read_rule_name(field),
        action=action,
        peers=_read_peers(peers, direction),
        ports=tuple(port for entry in ports for port in _read_ports(entry)) or None,
        exceptions=_read_peers(exceptions, direction),
        demands_certificate=admits and not plaintext,
    )
    return fail_closed(rule) if field.failed else rule


def _read_peers(entries: list[Field], direction: Direction) -> tuple[Peer, ...]:
    peers = []
    for entry in entries:
        key = entry.only_key(*_PEER_KEYS)
        if key:
            try:
                peers.append(_read_peer(key, entry[key], direction))
            except InvalidSpiffeIDError as error:
                entry[key].error(f"is {quote(entry[key].value)}; {error}")
    return tuple(peers)


def _read_peer(key: str, field: Field, direction: Direction) -> Peer:
    match key:
        case "serviceAccount":
            return LocalIdentities(*_read_namespaced_name(field))
        case "namespace":
            return LocalIdentities(read_name(field))
        case "spiffeID":
            identity = SpiffeID.parse(field.text("spiffe://stand/in"))
            if not identity.path:
                field.error(f"names no workload; add a path, or write trustDomain: {identity.trust_domain}")
            return Identity(identity)
        case "trustDomain":
            return TrustDomainPeer(check_trust_domain(field.text("stand.in")))
        case "service":
            if direction is Direction.INGRESS:
                field.error("is a peer for egress rules only; name the callers by serviceAccount or namespace")
            return ServiceEndpoints(Ref("Service", *_read_namespaced_name(field)))
        case "domainName":
            return read_domain_name(field)
        case "cidr":
            return Networks(AddressSet.of(read_networks([field])), anonymous_only=True)
        case _:
            return field.choice(_GROUPS, Group.ANYONE)


def _read_namespaced_name(field: Field) -> tuple[str, str]:
    field.mapping("namespace", "name")
    return read_name(field["namespace"].required("its namespace")), read_name(field["name"].required("its name"))


def _read_ports(entry: Field) -> list[Port]:
    """One entry of `ports`. Its `except` may split a range into several."""
    port = read_port(entry.mapping("protocol", "port", "endPort", "except"))
    _not_null(entry["port"], "name a port, or leave it out to mean all of the protocol")
    excepted = _list(entry["except"], "name a port, or leave it out")
    if isinstance(port, NamedPort):
        if excepted:
            entry["except"].error("cannot go with a named port; write port and endPort as numbers")
        return [port]
    if entry.failed:
        return []
    holes = [hole.integer(max(port.first, 1), port.last, "a port of the range,") for hole in excepted]
    remaining = spans.subtract([(port.first, port.last)], [(hole, hole) for hole in holes])
    if not remaining and not entry.failed:
        entry["except"].error("leaves no port; remove the whole entry")
    return [PortRange(port.protocol, first, last) for first, last in remaining]


def _list(field: Field, advice: str) -> list[Field]:
    """The entries of a list that may be left out, but may not be empty or null."""
    return _not_null(field, advice).items(if_empty=advice)


def _not_null(field: Field, advice: str) -> Field:
    """Refuse a key with no value. Like an empty list, it could be meant as "all" or as "none"."""
    if field.null:
        field.error(f"has no value; {advice}")
    return field
