"""Reads one rule of an Istio AuthorizationPolicy."""

import functools
from collections.abc import Callable

from policy import spans
from policy.ports import PortRange, Protocol
from policy.readers.field import Field, quote
from policy.spans import Spans
from watchword.analysis.importer.engines.fields import read_address_set, read_number, unknown_keys
from watchword.analysis.importer.engines.istio_mesh import IstioIdentities, read_values
from watchword.analysis.importer.inventory import Inventory
from watchword.analysis.importer.model import PeerTest, all_of, always, any_of, negation
from watchword.analysis.importer.regions import TCP, common, slots_of
from watchword.wording import some_of

# The fields of a source that can be imported, by their key in `when`.
_SOURCE_FIELDS = {
    "source.principal": "principals",
    "source.namespace": "namespaces",
    "source.serviceAccount": "serviceAccounts",
    "source.trustDomain": "trustDomains",
    "source.ip": "ipBlocks",
}
# Only sidecars and waypoints check these. ztunnel treats them like HTTP conditions, or ignores them.
_NOT_IN_ZTUNNEL = ("source.serviceAccount", "source.trustDomain", "trustDomains")


def _negative(key: str) -> str:
    return f"not{key[0].upper()}{key[1:]}"


class IstioRule:
    """A rule matches if any of its sources does, and any of its operations, and all of its conditions."""

    def __init__(
        self, rule: Field, namespace: str, identities: IstioIdentities, inventory: Inventory, *, ambient: bool
    ) -> None:
        self._inventory = inventory
        self._unread = _NOT_IN_ZTUNNEL if ambient else ()
        self._readers: dict[str, Callable[[str], PeerTest]] = {
            "principals": identities.principal,
            "namespaces": identities.namespace,
            "serviceAccounts": functools.partial(identities.service_account, default_namespace=namespace),
            "trustDomains": identities.trust_domain,
        }
        self._unsupported = unknown_keys(rule, ("from", "to", "when"))
        self.named: list[PeerTest] = []  # a test for each principal or ServiceAccount that it names in full
        sources = [self._source(self._inner(entry, "source")) for entry in rule["from"].items()]
        operations = [self._operation(self._inner(entry, "operation")) for entry in rule["to"].items()]
        tests = [any_of(sources)] if sources else []
        self.slots = spans.merge(span for slots in operations for span in slots) if operations else TCP
        for condition in rule["when"].items():
            key = condition.mapping("key", "values", "notValues")["key"].required("the attribute to test").text()
            if not (condition["values"].value or condition["notValues"].value or condition.failed):
                condition.error("has no values, which Istio refuses; write values or notValues")
            if key in _SOURCE_FIELDS and key not in self._unread:
                tests += self._tests(_SOURCE_FIELDS[key], condition["values"], condition["notValues"])
            elif key == "destination.port":
                self.slots = common(self.slots, _ports(condition["values"], condition["notValues"]))
            else:
                self._unsupported.append(key)
        self.peers = all_of(tests) if tests else always

    @property
    def doubt(self) -> str:
        """Istio itself drops the whole of an ALLOW rule if it cannot check one part, and so does this."""
        names = [quote(name) for name in dict.fromkeys(self._unsupported)]
        return f"has a condition that Watchword cannot check ({some_of(names)})" if names else ""

    def _inner(self, entry: Field, key: str) -> Field:
        inner = entry.mapping(key)[key].mapping()
        if not (inner.value or entry.failed):
            entry.error(f"has no {key} or an empty one, which Istio refuses; fill it in or remove the entry")
        return inner

    def _source(self, source: Field) -> PeerTest:
        keys = [key for key in _SOURCE_FIELDS.values() if key not in self._unread]
        self._note_unsupported(source, *keys, *map(_negative, keys))
        return all_of(test for key in keys for test in self._tests(key, source[key], source[_negative(key)]))

    def _operation(self, operation: Field) -> Spans:
        self._note_unsupported(operation, "ports", "notPorts")
        return _ports(operation["ports"], operation["notPorts"])

    def _note_unsupported(self, field: Field, *known: str) -> None:
        self._unsupported += (key for key in unknown_keys(field, known) if field[key].value not in (None, []))
        if field.value and not any(entry.value for entry in field.entries().values()):
            field.error("has only empty lists, which Istio refuses; fill one in or remove the entry")

    def _tests(self, key: str, positive: Field, negative: Field) -> list[PeerTest]:
        tests = []
        for field in (positive, negative):
            values = read_values(field)
            if not values:
                continue
            if key == "ipBlocks":
                test = self._inventory.within(read_address_set(field.items()))
            else:
                by_value = {value: self._readers[key](value) for value in values}
                test = any_of(by_value.values())
                if field is positive and key in ("principals", "serviceAccounts"):
                    self.named += (named for value, named in by_value.items() if not value.endswith("*"))
            tests.append(test if field is positive else negation(test))
        return tests


def _ports(positive: Field, negative: Field) -> Spans:
    def slots(field: Field) -> Spans:
        return slots_of(PortRange(Protocol.TCP, number, number) for number in map(read_number, field.items()))

    return spans.subtract(slots(positive) or TCP, slots(negative))
