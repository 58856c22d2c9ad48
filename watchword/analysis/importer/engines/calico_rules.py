"""Reads what one rule of a Calico policy matches."""

from collections.abc import Sequence
from ipaddress import ip_network
from typing import NamedTuple

from msgspec.structs import replace

from policy import spans
from policy.addresses import AddressSet
from policy.flow import Direction
from policy.ports import MAX_PORT, NamedPort, Port, PortRange, Protocol
from policy.readers.field import Field, quote
from policy.readers.values import is_port_name, read_labels
from policy.selectors import EVERYTHING
from policy.spans import Spans
from watchword.analysis.importer.engines.calico_selectors import ACCOUNT_PREFIX, NAMESPACE_PREFIX, read_expression
from watchword.analysis.importer.engines.fields import (
    number_in,
    of_kind,
    read_address_set,
    split_ports,
    texts,
    unknown_keys,
)
from watchword.analysis.importer.inventory import Inventory
from watchword.analysis.importer.labels import Holder, LabelKey, LabelTests
from watchword.analysis.importer.model import (
    Candidate,
    Counterpart,
    ForeignRule,
    PeerTest,
    PodTest,
    Truth,
    all_of,
    always,
    any_of,
    negation,
    perhaps,
    pods_that,
)
from watchword.analysis.importer.regions import ALL_SLOTS, PORTLESS, common, slots_of
from watchword.sources.foreign import ForeignObject
from watchword.wording import some_of

_RULE_KEYS = ("action", "ipVersion", "protocol", "notProtocol", "source", "destination", "metadata")
_SELECTORS = ("selector", "namespaceSelector", "serviceAccounts", "notSelector")
_ENTITY_KEYS = (*_SELECTORS, "nets", "notNets", "services", "ports", "notPorts")
_PROTOCOLS = {"6": Protocol.TCP, "17": Protocol.UDP, "132": Protocol.SCTP} | {p.value: p for p in Protocol}
_OTHER_PROTOCOLS = ("ICMP", "ICMPV6", "UDPLITE")
_VERSIONS = {4: AddressSet.of([ip_network("0.0.0.0/0")]), 6: AddressSet.of([ip_network("::/0")])}


class _NetworkSet(NamedTuple):
    labelled: Candidate  # what a selector sees of it
    members: PeerTest


class CalicoRuleReader:
    """Reads rules. Their selectors match pods, and also the addresses of network sets and of HostEndpoints."""

    def __init__(self, objects: Sequence[ForeignObject], inventory: Inventory) -> None:
        self._inventory = inventory
        self.hosts = [self._labelled(found) for found in of_kind(objects, "HostEndpoint")]
        self._sets = [
            _NetworkSet(self._labelled(found), self._members(found))
            for found in of_kind(objects, "NetworkSet", "GlobalNetworkSet")
        ]

    def read(self, rule: Field, bare: ForeignRule) -> ForeignRule:
        """Narrow a rule that has only the policy's subject and a direction."""
        source, destination = rule["source"], rule["destination"]
        unsupported = unknown_keys(rule, _RULE_KEYS)
        unsupported += (key for entity in (source, destination) for key in unknown_keys(entity, _ENTITY_KEYS))
        unsupported += (f"source.{key}" for key in ("ports", "notPorts") if source[key].value)
        own, other = (destination, source) if bare.direction is Direction.INGRESS else (source, destination)
        own_test, peers = self._entity(own, bare.namespace), self._entity(other, bare.namespace)
        if rule["ipVersion"].present:
            networks = _VERSIONS.get(number_in(rule["ipVersion"].value) or 0)
            if networks is None:
                rule["ipVersion"].error(f"is {quote(rule['ipVersion'].value)}; write 4 or 6")
            peers = all_of([peers, self._inventory.within(networks or AddressSet())])

        slots, named = self._ports(rule, bare.namespace, unsupported)
        listed = some_of([quote(key) for key in unsupported])
        return replace(
            bare,
            subject=all_of([bare.subject, lambda pod: own_test(Counterpart(pod))]),
            peers=peers,
            slots=slots,
            named_ports=named,
            doubt=f"has a condition that Watchword cannot check ({listed})" if unsupported else "",
        )

    def _ports(self, rule: Field, namespace: str | None, unsupported: list[str]) -> tuple[Spans, tuple[NamedPort, ...]]:
        protocol, destination = _protocol(rule["protocol"]), rule["destination"]
        slots = ALL_SLOTS
        if rule["protocol"].present:
            slots = slots_of([PortRange(protocol)]) if protocol else PORTLESS
            unsupported += [] if protocol else ["protocol"]
        if excluded := _protocol(rule["notProtocol"]):
            slots = spans.subtract(slots, slots_of([PortRange(excluded)]))
        elif rule["notProtocol"].present and not protocol:
            unsupported.append("notProtocol")

        ports, named = split_ports(_read_ports(destination["ports"], protocol))
        holes, named_holes = split_ports(_read_ports(destination["notPorts"], protocol))
        if destination["services"].present:
            service = self._inventory.service(*_service_name(destination["services"], namespace))
            targets = [port for port in service.targets if protocol in (None, port.protocol)] if service else []
            if not (ports or named):
                ports, named = split_ports(targets) if service else (ALL_SLOTS, ())
                slots = slots if ports or named else ()
            elif service:
                unsupported.append("services with ports")
        if named_holes or (named and (holes or excluded)):
            unsupported.append("a named port with a negation")
        return spans.subtract(common(slots, ports) if ports or named else slots, holes), named

    def _entity(self, entity: Field, namespace: str | None) -> PeerTest:
        tests: list[PeerTest] = []
        if entity["nets"].value:
            tests.append(self._inventory.within(read_address_set(entity["nets"].items())))
        if entity["notNets"].value:
            # A rule with networks is only for their IP version.
            excluded = read_address_set(entity["notNets"].items())
            versions = AddressSet.union(_VERSIONS[version] for version in _VERSIONS if excluded.ranges(version))
            tests.append(self._inventory.within(versions - excluded))
        if entity["services"].present:
            name = _service_name(entity["services"], namespace)
            service = self._inventory.service(*name)
            selector = service.selector or EVERYTHING if service else None
            tests.append(pods_that(self._inventory.selected_by(selector, name[0])) if selector else perhaps)
        if any(entity[key].value for key in _SELECTORS):
            tests.append(self._selected(entity, namespace))
        return all_of(tests) if tests else always

    def _selected(self, entity: Field, namespace: str | None) -> PeerTest:
        """Any selector limits a namespaced rule to its own namespace, unless there is a namespaceSelector."""
        tests = LabelTests()
        parts = [read_expression(entity["selector"], tests)] if entity["selector"].value else []
        accounts = entity["serviceAccounts"].mapping("names", "selector")
        if accounts["selector"].value:
            parts.append(read_expression(accounts["selector"], tests, ACCOUNT_PREFIX))
        if accounts["names"].value:
            parts.append(tests.is_in(LabelKey(Holder.ACCOUNT_NAME), texts(accounts["names"])))
        if entity["namespaceSelector"].value:
            parts.append(read_expression(entity["namespaceSelector"], tests, NAMESPACE_PREFIX))
        elif namespace and (parts or entity["notSelector"].value):
            parts.append(tests.in_namespace(namespace))
        if not entity["notSelector"].value:
            return self._addresses_of(all_of(parts), tests) if parts else always

        # A selector stands for a set of addresses. So a negated one matches whatever is no endpoint at all, too.
        excluded = read_expression(entity["notSelector"], tests)
        inside = self._addresses_of(all_of(parts), tests) if parts else always
        by_address = all_of([inside, negation(self._addresses_of(excluded, tests))])

        def test(peer: Counterpart) -> Truth:
            # A pod that is not in the input may have the labels that would exclude it.
            is_unknown = peer.pod and excluded(peer.pod) is Truth.MAYBE
            return min(by_address(peer), Truth.MAYBE if is_unknown else Truth.YES)

        return test

    def _addresses_of(self, test: PodTest, tests: LabelTests) -> PeerTest:
        others = [*self.hosts, *(network_set.labelled for network_set in self._sets)]
        matches = [pods_that(self._inventory.selecting(test, tests, others))]
        for labelled, members in self._sets:
            if test(labelled):
                matches.append(members if test(labelled) is Truth.YES else all_of([members, perhaps]))
        if any(map(test, self.hosts)) or self._may_mean_a_missing_set(test, others):
            matches.append(_maybe_unless_a_pod)
        return any_of(matches)

    def _may_mean_a_missing_set(self, test: PodTest, others: Sequence[Candidate]) -> bool:
        """Whether a selector matches nothing in the input, and could match a network set that is not there."""
        if any(map(test, (*self._inventory.pods, *others))):
            return False
        namespaced = (self._inventory.placeholder(namespace, "") for namespace in self._inventory.existing)
        return Truth.MAYBE in map(test, (Candidate("", "", None, {}, {}), *namespaced))

    def _members(self, found: ForeignObject) -> PeerTest:
        """Calico Enterprise's sets can also hold domain names, which may stand for any outside address."""
        listed = self._inventory.within(read_address_set(found.spec["nets"].items()))
        return any_of([listed, _maybe_unless_a_pod]) if unknown_keys(found.spec, ["nets"]) else listed

    def _labelled(self, found: ForeignObject) -> Candidate:
        namespace = found.ref.namespace
        namespace_labels = self._inventory.placeholder(namespace).namespace_labels if namespace else {}
        return Candidate(namespace, "", read_labels(found.metadata["labels"]), namespace_labels, {})


def _maybe_unless_a_pod(peer: Counterpart) -> Truth:
    return Truth.NO if peer.pod else Truth.MAYBE


def _service_name(field: Field, namespace: str | None) -> tuple[str, str]:
    field.mapping("name", "namespace")
    return field["namespace"].text() or namespace or "", field["name"].required("the Service's name").text()


def _protocol(field: Field) -> Protocol | None:
    """None if it is absent, or has no ports."""
    name = str(field.value).upper()
    if field.present and not (name in _PROTOCOLS or name in _OTHER_PROTOCOLS or number_in(field.value)):
        field.error(f"is {quote(field.value)}; write TCP, UDP, SCTP, ICMP, ICMPv6, UDPLite or a number")
    return _PROTOCOLS.get(name)


def _read_ports(field: Field, protocol: Protocol | None) -> list[Port]:
    ports: list[Port] = []
    for item in field.items():
        first, _, last = str(item.value).partition(":")
        ends = number_in(first), number_in(last or first)
        if ends[0] is not None and ends[1] and ends[0] <= ends[1] <= MAX_PORT:
            if protocol is None:
                item.error("needs the rule's protocol to be TCP, UDP or SCTP; add that")
            ports.append(PortRange(protocol or Protocol.TCP, ends[0], ends[1]))
        elif isinstance(item.value, str) and is_port_name(item.value):
            ports.append(NamedPort(item.value, protocol))
        else:
            item.error(f"is {quote(item.value)}; write a port, a range such as 8000:8080, or a port's name")
    return ports
