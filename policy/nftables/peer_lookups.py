"""What the cluster says of a pod table's peers, cached so that one event is worked out once for all the tables."""

from collections.abc import Mapping

from msgspec import Struct

from policy.addresses import Address
from policy.cluster import Cluster
from policy.frontend_decision import Dialled, Translation, translation_of
from policy.nftables.layout import QualifiedName
from policy.nftables.members import LookedUp, MemberSet, Suffixes, port_suffixes, suffixes
from policy.peers import ServiceEndpoints


class Element(Struct, frozen=True, gc=False):
    """One element of one set, in nftables syntax. A node has very many, so the garbage collector skips them."""

    set: QualifiedName
    text: str


class AddressLookup:
    """The elements that one address has in each member set."""

    def __init__(self, cluster: Cluster, address: Address) -> None:
        self._cluster = cluster
        self._end = cluster.endpoint(address)
        self._tested: set[QualifiedName] = set()  # a set has the same name in every table
        self._elements: dict[QualifiedName, list[Element]] = {}  # only for the sets that the address is in, as few are
        self.text = str(address)

    def elements_in(self, sets: Mapping[QualifiedName, MemberSet]) -> list[Element]:
        names = set(sets)
        for name in names - self._tested:
            self._tested.add(name)
            if found := self._suffixes(sets[name]):
                self._elements[name] = [Element(name, self.text + suffix) for suffix in found]
        return [element for name in self._elements.keys() & names for element in self._elements[name]]

    def _suffixes(self, members: MemberSet) -> Suffixes:
        criterion, address = members.criterion, self._end.address
        if members.family.version != address.version or isinstance(criterion, LookedUp):
            return ()
        if isinstance(criterion, ServiceEndpoints):
            return port_suffixes(self._cluster.service_ports(criterion.service, address))
        return suffixes(criterion, self._end)


class PeerLookups:
    """The lookups of one node's pod tables. It must not be used after the cluster has changed."""

    def __init__(self, cluster: Cluster, node: str) -> None:
        self._cluster = cluster
        self._node = node
        self._addresses: dict[Address, AddressLookup] = {}
        self._translations: dict[Dialled, Translation | None] = {}
        self._has_unready: dict[Dialled, bool] = {}

    def address(self, address: Address) -> AddressLookup:
        found = self._addresses.get(address)
        if found is None:
            found = self._addresses[address] = AddressLookup(self._cluster, address)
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
