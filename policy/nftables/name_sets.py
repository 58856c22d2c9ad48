"""Works out which elements enter and leave the sets of the addresses that pods have looked up."""

from collections.abc import Iterable, Mapping

from policy.addresses import Address
from policy.cluster import Cluster
from policy.events import Change
from policy.nftables.layout import QualifiedName
from policy.nftables.members import LookedUp, MemberSet
from policy.nftables.set_membership import ElementChanges


class NameSets:
    """Follows one table's `LookedUp` sets. It must be told of every change."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._sets: Mapping[QualifiedName, MemberSet] = {}
        self._elements: dict[QualifiedName, set[Address]] = {}

    def __bool__(self) -> bool:
        return bool(self._elements)

    def update(self, sets: Mapping[QualifiedName, MemberSet], change: Change, into: ElementChanges) -> ElementChanges:
        """Add the changes since the last call to `into`. A new set is taken to be empty."""
        is_new_layout = sets is not self._sets
        if is_new_layout:
            wanted = (name for name, members in sets.items() if isinstance(members.criterion, LookedUp))
            self._sets, self._elements = sets, {name: self._elements.get(name, set()) for name in wanted}
        changed = change.addresses | change.looked_up if self._elements else set()
        for name, elements in self._elements.items():
            criterion = sets[name].criterion
            assert isinstance(criterion, LookedUp)
            # A new layout also follows a change in the networks that no name stands for.
            due = elements.union(self._cluster.learnt_names.addresses(criterion.pod)) if is_new_layout else changed
            members = set(self._members(criterion, (each for each in due if each.version == sets[name].family.version)))
            gone, come = (elements & due) - members, members - elements
            elements -= gone
            elements |= come
            if gone or come:
                into.gone[name] += map(str, gone)
                into.come[name] += map(str, come)
        return into

    def _members(self, criterion: LookedUp, addresses: Iterable[Address]) -> Iterable[Address]:
        cluster = self._cluster
        for address in addresses:
            if names := cluster.learnt_names.names(criterion.pod, address):
                end = cluster.named(cluster.endpoint(address), names)
                if any(peer.matches(end) for peer in criterion.names):
                    yield address
