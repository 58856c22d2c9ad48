"""What the cluster says of a pod table's peers, cached so that one event is worked out once for all the tables."""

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
        self._elements: dict[str, list[Element]] = {}  # a set is named for its criterion, in every table alike
        self.text = str(address)

    def elements_in(self, name: QualifiedName, members: MemberSet) -> list[Element]:
        elements = self._elements.get(name.name)
        if elements is None:
            criterion = members.criterion
            if isinstance(criterion, ServiceEndpoints):
                found: Suffixes = port_suffixes(self._cluster.service_ports(criterion.service, self._end.address))
            else:
                found = () if isinstance(criterion, LookedUp) else suffixes(criterion, self._end)
            elements = self._elements[name.name] = []
            for suffix in found:
                elements.append(Element(name, self.text + suffix))
        return elements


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
