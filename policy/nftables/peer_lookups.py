"""What the cluster says of a pod table's peers, cached so that one event is worked out once for all the tables."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from policy.addresses import Address
from policy.cluster import Cluster
from policy.frontend_decision import Dialled, Translation, translation_of
from policy.nftables.candidate_sets import CandidateSets
from policy.nftables.layout import QualifiedName
from policy.nftables.members import port_suffixes
from policy.nftables.pod_layout import POD_TABLE, known_set
from policy.nftables.set_membership import ElementChanges
from policy.nftables.syntax import FAMILIES
from policy.peers import ServiceEndpoints

# By IP version, the set of the addresses in the pod networks that a table has had its first contact with.
KNOWN_SETS = {version: QualifiedName(POD_TABLE, known_set(version)) for version in FAMILIES}


class Element(Struct, frozen=True, gc=False, cache_hash=True):
    """One element of one set, in nftables syntax. A node has very many, so the garbage collector skips them."""

    set: QualifiedName
    text: str


Replacement = tuple[tuple[Element, ...], tuple[Element, ...]]  # one peer's elements in one table, before and after


def changes_for(replacements: Iterable[Replacement]) -> ElementChanges:
    """The elements that a table must lose and gain for these replacements."""
    changes = ElementChanges()
    for before, after in replacements:
        for elements, others, into in (before, after, changes.gone), (after, before, changes.come):
            for element in elements:
                if element not in others:
                    into[element.set].append(element.text)
    return changes


class AddressElements(NamedTuple):
    """The elements that one address has in a pod table, if the table has their sets."""

    known: Element  # in one of KNOWN_SETS
    members: list[Element]


class PeerLookups:
    """The lookups of one node's pod tables. It must not be used after the cluster has changed."""

    def __init__(self, cluster: Cluster, node: str, sets: CandidateSets) -> None:
        """`sets` must have all the member sets of each table that uses this. A set has the same name in every table."""
        self._cluster = cluster
        self._node = node
        self._sets = sets
        self._addresses: dict[Address, AddressElements] = {}
        self._translations: dict[Dialled, Translation | None] = {}
        self._has_unready: dict[Dialled, bool] = {}
        # Most tables make the same change. They get the same object, which must therefore be left as it is.
        self.shared_changes_for = functools.cache(changes_for)

    def address(self, address: Address) -> AddressElements:
        found = self._addresses.get(address)
        if found is None:
            found = self._addresses[address] = self._look_up(address)
        return found

    def translation(self, dialled: Dialled) -> Translation | None:
        if dialled not in self._translations:
            self._translations[dialled] = translation_of(self._cluster, self._node, dialled)
        return self._translations[dialled]

    def has_unready_endpoints(self, dialled: Dialled) -> bool:
        """Whether a frontend may have an endpoint that gets no new flows, but keeps its open ones."""
        if dialled not in self._has_unready:
            translation = self.translation(dialled)
            backends = (backend for each in translation.slices for backend in each.backends) if translation else ()
            self._has_unready[dialled] = not all(backend.ready or backend.serving for backend in backends)
        return self._has_unready[dialled]

    def _look_up(self, address: Address) -> AddressElements:
        memberships = self._sets.memberships(self._cluster.endpoint(address))
        namespaces = self._cluster.namespaces_at(address) if self._sets.of_services else ()
        for name, members in self._sets.of_services.items():
            assert isinstance(members.criterion, ServiceEndpoints)
            if members.criterion.service.namespace in namespaces and members.family.version == address.version:
                ports = self._cluster.service_ports(members.criterion.service, address)
                memberships.update((name, suffix) for suffix in port_suffixes(ports))
        text = str(address)
        elements = [Element(name, text + suffix) for name, suffix in memberships]
        return AddressElements(Element(KNOWN_SETS[address.version], text), elements)
