"""Reads CiliumNetworkPolicies and CiliumClusterwideNetworkPolicies.

A deny rule beats every allow rule. A pod is isolated in a direction once a policy has any rule for it, even a deny
rule, unless that policy turns `enableDefaultDeny` off. Kubernetes' NetworkPolicies add to the allow rules and isolate.
"""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from policy.flow import Direction
from policy.ports import NamedPort, Port, PortRange, Protocol
from policy.readers.field import Field, quote
from policy.readers.network_policy import PEERS_KEY
from policy.readers.values import is_port_name, read_selector
from policy.rules import Tier
from watchword.analysis.importer.engines import cilium_names
from watchword.analysis.importer.engines.cilium_peers import PEER_KINDS, CiliumPeerReader
from watchword.analysis.importer.engines.fields import number_in, place_of, read_number, split_ports, unknown_keys
from watchword.analysis.importer.engines.kubernetes import NativePolicies, is_outside
from watchword.analysis.importer.inventory import Inventory
from watchword.analysis.importer.model import (
    ForeignRule,
    PodTest,
    Reading,
    RuleChain,
    RuleEffect,
    all_of,
    always,
    any_of,
    negation,
)
from watchword.analysis.importer.regions import ALL_SLOTS, PORTLESS
from watchword.sources.foreign import ForeignObject
from watchword.wording import some_of

_KEYS = (
    *("endpointSelector", "nodeSelector", "ingress", "ingressDeny", "egress", "egressDeny", "enableDefaultDeny"),
    *("labels", "description", "log"),
)
_ORDER = (RuleEffect.DENY, RuleEffect.ALLOW, RuleEffect.ISOLATE)
_PROTOCOLS = {protocol.value: [protocol] for protocol in Protocol} | {"ANY": list(Protocol), "": list(Protocol)}


def read_cilium(objects: Sequence[ForeignObject], inventory: Inventory, native: NativePolicies) -> Reading:
    if not objects:
        return Reading([], [], [])
    rules: list[ForeignRule] = []
    left_out = []
    remarks: dict[str, None] = {}
    behind_dns_proxy: list[PodTest] = []
    for found in objects:
        specs = [spec for spec in (found.spec, *found.root["specs"].items()) if spec.present]
        if not specs:
            found.root.error("has neither spec nor specs; write one of them")
        for spec in specs:
            if spec.mapping(*_KEYS)["nodeSelector"].present:
                message = "selects nodes, which Watchword does not police, so the policy is left out"
                left_out.append(found.finding(spec["nodeSelector"].path, message))
            elif any(key.startswith("reserved:") for key in spec["endpointSelector"]["matchLabels"].entries()):
                message = "selects one of Cilium's own endpoints and no workload, so the policy is left out"
                left_out.append(found.finding(spec["endpointSelector"].path, message))
            else:
                own = list(_SpecReader(found, inventory, remarks).rules(spec))
                rules += own
                if own and cilium_names.uses_dns_proxy(spec):
                    behind_dns_proxy.append(own[0].subject)
    learns_names = any_of(behind_dns_proxy)
    rules = [replace(rule, learns_names=learns_names) if rule.names else rule for rule in rules]
    rules += native.rules(Tier.NETWORK, blocks_match=is_outside)
    rules.sort(key=lambda rule: _ORDER.index(rule.effect))
    return Reading([RuleChain([rules], merges_native=True)], left_out, list(remarks))


class _SpecReader:
    def __init__(self, found: ForeignObject, inventory: Inventory, remarks: dict[str, None]) -> None:
        self._found, self._remarks = found, remarks
        self._peers = CiliumPeerReader(inventory, found.ref.namespace)

    def rules(self, spec: Field) -> Iterator[ForeignRule]:
        selector = spec["endpointSelector"].required("a selector of pods, or {} for all")
        bare = ForeignRule(place_of(self._found, spec), RuleEffect.ISOLATE, self._found.ref.namespace or None)
        bare = replace(bare, subject=self._peers.subject(selector))
        for direction in Direction:
            isolation = replace(bare, direction=direction)
            entries = [(RuleEffect.ALLOW, rule) for rule in spec[direction].items()]
            entries += ((RuleEffect.DENY, rule) for rule in spec[f"{direction}Deny"].items())
            switch = spec["enableDefaultDeny"].mapping(*Direction)[direction]
            isolates = switch.boolean() if switch.present else bool(entries)
            for effect, rule in entries:
                for made in self._rule(rule, replace(isolation, place=place_of(self._found, rule), effect=effect)):
                    yield made
                    if made.effect is RuleEffect.ALLOW and made.doubt and not isolates and _checks_requests(rule):
                        yield replace(made, effect=RuleEffect.ISOLATE, names=())
            if isolates:
                doubt = "" if entries else f"has no {direction} rule, so that Cilium may not isolate the pods"
                yield replace(isolation, doubt=doubt)

    def _rule(self, rule: Field, bare: ForeignRule) -> Iterator[ForeignRule]:
        """A rule with ports and no peers matches every peer. One with neither, or an empty list, matches none."""
        prefix = PEERS_KEY[bare.direction]
        keys = {f"{prefix}{kind}": kind for kind in PEER_KINDS}
        unknown = unknown_keys(rule, (*keys, f"{prefix}Requires", "toPorts", "icmps"))
        if rule["authentication"]["mode"].value == "disabled":
            unknown.remove("authentication")
        yield from self._requirements(rule[f"{prefix}Requires"], bare)

        doubts = self._peers.doubts = []
        given = [key for key in keys if rule[key].present]
        by_name = given == ["toFQDNs"] and bare.effect is RuleEffect.ALLOW and bool(rule["toFQDNs"].value)
        read = (self._peers.peers(keys[key], rule[key], bare.direction) for key in given)
        peers = is_outside if by_name else any_of(read)
        has_ports = rule["toPorts"].value or rule["icmps"].value
        if unknown:
            doubts.append(f"has a condition that Watchword cannot check ({some_of(list(map(quote, unknown)))})")
        if not given:
            peers = always if has_ports or unknown else peers
        elif len(given) > 1:
            doubts.append(f"has both {given[0]} and {given[1]}, which Cilium may refuse")
        elif has_ports and not rule[given[0]].value:
            doubts.append(f"has an empty {given[0]}, which only some versions of Cilium take to mean no peer")
            peers = always
        matched = replace(bare, peers=peers, doubt=doubts[0] if doubts else "")

        if rule["icmps"].items():
            yield replace(matched, slots=PORTLESS, doubt="names ICMP, which Watchword's rules cannot")
        for part in self._by_name(rule["toFQDNs"], matched) if by_name else [matched]:
            for entry in rule["toPorts"].items():
                yield self._on_ports(entry, part)
            if not has_ports:
                yield part

    def _by_name(self, field: Field, rule: ForeignRule) -> list[ForeignRule]:
        """One rule for the names that are exact, and one for each that is not."""
        if cilium_names.has_any_depth(field):
            self._remarks[cilium_names.ANY_DEPTH_REMARK] = None
        by_doubt = cilium_names.read_names(field)
        return [replace(rule, names=names, doubt=rule.doubt or doubt) for doubt, names in by_doubt.items()]

    def _on_ports(self, entry: Field, rule: ForeignRule) -> ForeignRule:
        conditions = _conditions(entry)
        listed = some_of(list(map(quote, conditions)))
        doubt = f"has a condition that Watchword cannot check ({listed})" if conditions else ""
        if rule.effect is RuleEffect.ALLOW and cilium_names.has_only_dns_rules(entry):
            if conditions == ["rules"]:
                doubt = cilium_names.LIMITED_QUERIES
            elif not conditions:
                self._remarks[cilium_names.QUERIES_REMARK] = None
        ports = [_read_port(port) for port in entry["ports"].items()]
        slots, named = split_ports(port for read in ports for port in read)
        if not ports:
            slots, doubt = ALL_SLOTS, doubt or "has an entry of toPorts with no ports"
        elif not all(ports):
            slots, doubt = ALL_SLOTS, doubt or "names a protocol that Watchword's rules cannot"
        elif not named and slots == split_ports(map(PortRange, Protocol))[0]:
            # Port 0 of ANY is every protocol to Cilium. Only a Deny is widened to that.
            slots = ALL_SLOTS if rule.effect is RuleEffect.DENY else slots
        return replace(rule, slots=slots, named_ports=named, doubt=rule.doubt or doubt)

    def _requirements(self, field: Field, bare: ForeignRule) -> Iterator[ForeignRule]:
        """Older versions admit a peer of any rule only if it matches these selectors too. Newer ones refuse them."""
        if field.value:
            required = all_of(self._peers.endpoints(read_selector(item)) for item in field.items())
            doubt = f"has {field.path[-1]}, which narrows every other rule and is taken as a Deny of all other peers"
            yield replace(bare, effect=RuleEffect.DENY, peers=negation(required), doubt=doubt)


def _conditions(entry: Field) -> list[str]:
    """The keys of an entry of `toPorts` that let through less than its ports do."""
    known = ["ports", "rules"] if cilium_names.allows_every_query(entry) else ["ports"]
    return [key for key in unknown_keys(entry, known) if entry[key].value]


def _checks_requests(rule: Field) -> bool:
    """Whether Cilium drops what fails a condition of this rule, as it does even with no default deny."""
    on_ports = map(_conditions, rule["toPorts"].items())
    return any(on_ports) or rule["authentication"]["mode"].value not in (None, "disabled")


def _read_port(entry: Field) -> list[Port]:
    """Empty for a protocol that has no ports."""
    port, end = entry.mapping("port", "endPort", "protocol")["port"], entry["endPort"]
    protocols = _PROTOCOLS.get(entry["protocol"].text().upper(), [])
    if isinstance(port.value, str) and number_in(port.value) is None and is_port_name(port.value):
        return [NamedPort(port.value.lower(), protocol) for protocol in protocols]
    first = read_number(port, 0) if port.present else 0
    last = read_number(end, first) if end.value else first
    return [PortRange(protocol, first, last) if last else PortRange(protocol) for protocol in protocols]
