"""Keeps one pod table equal to the cluster, as nftables commands and changes of elements. It does no I/O.

The node table's sets hold every pod of the cluster, which would be far too much to copy into each pod. A pod table's
sets hold elements only for its *peers*:

- the addresses in the pod networks, and the frontends, that the pod has been in contact with (see `meet`);
- the nodes and Service endpoints outside the pod networks that its rules name. These are there from the start, so that
  traffic with the outside never waits for the agent.

Each peer's elements are stored, and the node's `PeerIndex` says which peers to `refresh` after an event.
Like `Compiler`, this assumes that everything it has returned was applied. If not, start again with a new one.
"""

from collections.abc import Collection, Container, Iterable, Iterator
from itertools import islice

from policy.addresses import Address
from policy.cluster import Cluster
from policy.decide import is_refused
from policy.events import Change
from policy.flow import Direction
from policy.frontend_decision import Dialled, decide_frontend
from policy.nftables.candidate_sets import CandidateSets
from policy.nftables.layout import Layout, QualifiedName
from policy.nftables.members import AddressClass, AnyPeer
from policy.nftables.name_sets import NameSets
from policy.nftables.peer_index import PeerIndex, PeerKey
from policy.nftables.peer_lookups import KNOWN_SETS, Element, PeerLookups, Replacement, changes_for
from policy.nftables.pod_layout import (
    POD_TABLE,
    FrontendVerdict,
    PodConnection,
    PodTableInputs,
    frontend_set,
    lay_out_pod,
)
from policy.nftables.set_membership import ElementChanges
from policy.nftables.syntax import FAMILIES, PROTOCOL_NUMBERS
from policy.peers import LocalIdentities, Pods, ServiceEndpoints

_FRONTEND_SETS = {
    (verdict, version): QualifiedName(POD_TABLE, frontend_set(verdict, version))
    for verdict in FrontendVerdict
    for version in FAMILIES
}


class PodCompiler:
    """Remembers one pod's layout and peers. A new one assumes that the table's sets are empty."""

    def __init__(self, cluster: Cluster, node: str, index: PeerIndex["PodCompiler"]) -> None:
        self._cluster = cluster
        self._node = node
        self._elements: dict[PeerKey, tuple[Element, ...]] = {}  # the oldest first
        self._index = index
        self.name_sets = NameSets(cluster)
        self._cutting: set[Dialled] = set()  # the frontends whose open flows `recheck_open_flows` last found denied
        self.inputs: PodTableInputs | None = None
        self.layout = Layout(POD_TABLE)
        self.mixed: set[Dialled] = set()  # the frontends that are denied because only some endpoints are allowed

    def __len__(self) -> int:
        return len(self._elements)

    def __contains__(self, peer: PeerKey) -> bool:
        return peer in self._elements

    def lay_out(self, inputs: PodTableInputs, blocked: Collection[PodConnection]) -> ElementChanges:
        """Build `layout` anew, and decide every peer again."""
        self.inputs = inputs
        self.block(blocked)
        self._index.note_sets(self, self.layout.members)
        changes = changes_for(self._decide([*self._elements, *self._named_outsiders()], self._own_lookups()))
        for name in changes.gone.keys() - self.layout.members.keys() - self.layout.listed.keys():
            del changes.gone[name]  # a set that has left the layout is deleted whole
        return self.name_sets.update(self.layout.members, Change(), changes)

    def block(self, connections: Collection[PodConnection]) -> None:
        """Build `layout` anew to block just these connections. That changes no peer's elements."""
        assert self.inputs is not None
        self.layout = lay_out_pod(self.inputs, connections)

    def follow_names(self, change: Change) -> ElementChanges:
        """Bring the sets of looked-up addresses up to date."""
        return self.name_sets.update(self.layout.members, change, ElementChanges())

    def refresh(self, peers: Iterable[PeerKey], lookups: PeerLookups) -> ElementChanges:
        """Decide these peers again. The result may be shared with other tables."""
        return lookups.shared_changes_for(tuple(self._decide(peers, lookups)))

    def recheck_open_flows(self, peers: Iterable[PeerKey], lookups: PeerLookups) -> bool:
        """Whether the open flows by way of any of these frontends are denied, or were until now. Call `refresh` first.

        Their verdict can change while the elements do not, since it counts other endpoints than a new flow's does.
        """
        assert self.inputs is not None
        subject, found = self.inputs.subject, False
        for peer in peers:
            if subject and isinstance(peer, Dialled) and peer in self:
                [element] = self._elements[peer]
                is_allowed = element.set == _FRONTEND_SETS[FrontendVerdict.ALLOWED, peer.address.version]
                is_settled = is_allowed and not lookups.has_unready_endpoints(peer)
                decision = None if is_settled else decide_frontend(self._cluster, subject, peer, is_open=True)
                is_denied = decision is not None and not decision.answer.allowed
                found |= is_denied or peer in self._cutting
                (self._cutting.add if is_denied else self._cutting.discard)(peer)
        return found

    def meet(self, peers: Iterable[PeerKey]) -> ElementChanges:
        """Add the peers for which the table would take a packet for a first contact. Others are ignored."""
        new = [peer for peer in peers if peer not in self and self._needs_first_contact(peer)]
        return changes_for(self._decide(new, self._own_lookups()) if new else ())

    def knows_all(self, peers: Iterable[PeerKey]) -> bool:
        """Whether the table would now decide a packet with these peers, which it has taken for a first contact."""
        needed = [peer for peer in peers if self._needs_first_contact(peer)]
        return bool(needed) and all(peer in self for peer in needed)

    def forget(self, count: int, in_use: Container[PeerKey]) -> ElementChanges:
        """Forget up to `count` peers, the oldest first. The table meets them again when it needs to."""
        idle = (peer for peer in self._elements if peer not in in_use and self._needs_first_contact(peer))
        return changes_for(self._replace(peer, ()) for peer in list(islice(idle, count)))

    def close(self) -> None:
        """Leave the index. The compiler must not be used afterwards."""
        self._index.note_sets(self, {})
        while self._elements:
            self._index.remove(self._elements.popitem()[0], self)

    def _own_lookups(self) -> PeerLookups:
        return PeerLookups(self._cluster, self._node, CandidateSets(self.layout.members))

    def _needs_first_contact(self, peer: PeerKey) -> bool:
        """Whether this is a peer of the kind that the table learns of only at first contact."""
        assert self.inputs is not None
        if not isinstance(peer, Dialled):
            return peer in self.inputs.held and KNOWN_SETS[peer.version] in self.layout.listed
        return _FRONTEND_SETS[FrontendVerdict.PLAIN, peer.address.version] in self.layout.listed and any(
            peer.address in addresses and (ports is None or any(first <= peer.port <= last for first, last in ports))
            for addresses, ports in self.inputs.frontends
        )

    def _named_outsiders(self) -> Iterator[Address]:
        """The addresses outside the pod networks that may be in a member set."""
        assert self.inputs is not None
        candidates: set[Address] = set()
        for members in self.layout.members.values():
            match members.criterion:
                case ServiceEndpoints(service=service):
                    candidates.update(self._cluster.endpoints_of(service))
                case AnyPeer(peers=peers) if not all(isinstance(peer, Pods | LocalIdentities) for peer in peers):
                    candidates.update(self._cluster.node_addresses(), self._cluster.claims.addresses())
        return (address for address in candidates if address not in self.inputs.held)

    def _decide(self, peers: Iterable[PeerKey], lookups: PeerLookups) -> Iterator[Replacement]:
        for peer in peers:
            if isinstance(peer, Dialled):
                yield self._replace(peer, self._frontend_elements(peer, lookups))
            else:
                yield self._replace(peer, self._address_elements(peer, lookups))

    def _replace(self, peer: PeerKey, elements: tuple[Element, ...]) -> Replacement:
        before = self._elements.get(peer, ())
        if elements:
            self._elements[peer] = elements
            if not before:
                self._index.add(peer, self)
        elif before:
            del self._elements[peer]
            self._index.remove(peer, self)
            if isinstance(peer, Dialled):
                self.mixed.discard(peer)
                self._cutting.discard(peer)
        return before, elements

    def _address_elements(self, address: Address, lookups: PeerLookups) -> tuple[Element, ...]:
        assert self.inputs is not None
        (known, members), sets = lookups.address(address), self.layout.members
        elements = [each for each in members if each.set in sets]
        if address in self.inputs.held:
            return (known, *elements) if known.set in self.layout.listed else ()
        # The chains look a peer up in the set of all nodes only if it is in the pod networks.
        return tuple(each for each in elements if sets[each.set].criterion is not AddressClass.NODE)

    def _frontend_elements(self, dialled: Dialled, lookups: PeerLookups) -> tuple[Element, ...]:
        assert self.inputs is not None
        if not (self.inputs.subject and self._needs_first_contact(dialled)):
            return ()
        version = dialled.address.version
        self._index.note_decided(dialled, lookups.translation(dialled))
        decision = decide_frontend(self._cluster, self.inputs.subject, dialled)
        (self.mixed.add if decision and decision.mixed else self.mixed.discard)(dialled)
        if decision is None:
            verdict = FrontendVerdict.PLAIN
        elif decision.answer.allowed:
            verdict = FrontendVerdict.DROPPED if decision.needs_mtls else FrontendVerdict.ALLOWED
        elif is_refused(decision.answer, decision.flow, Direction.EGRESS):
            verdict = FrontendVerdict.REFUSED
        else:
            verdict = FrontendVerdict.DROPPED
        text = f"{dialled.address} . {PROTOCOL_NUMBERS[dialled.protocol]} . {dialled.port}"
        return (Element(_FRONTEND_SETS[verdict, version], text),)
