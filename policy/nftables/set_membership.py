"""Works out which elements enter and leave the member sets when the cluster changes.

A rule's peers become a set of addresses (see policy.nftables.members). Testing every pod against every set, or keeping
a copy of every set to compare with, would cost too much in a large cluster. Three things avoid it.

- Addresses are grouped into cohorts: those of one namespace and IP version that no selector can tell apart, such as a
  Deployment's replicas. A set's criterion is tested on one sample of a cohort, and the result holds for all of it.
- Most sets select from few namespaces. The others are ruled out once for a whole namespace (candidate_sets.py).
- What a set holds is never stored, since it follows from the cohorts. When an address changes, it moves from one cohort
  to another. It leaves the sets that only the old cohort is in, and enters those that only the new one is in.

A cohort never changes. Its sample is an immutable Endpoint, and still says which sets the cohort's addresses were put
in after the sample's own pod has changed or gone. A relabelled pod, or every pod of a relabelled namespace, moves to
another cohort. A set never changes either: it is named for its criterion, so an edited selector makes a new set, which
is filled from all the cohorts.

The set for a `service` peer is the exception. An address is a Service's endpoint by EndpointSlices as well as by
labels, so cohorts do not help. Those sets are stored, and each changed address is looked up again.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from policy.addresses import Address
from policy.cluster import Cluster
from policy.flow import Endpoint
from policy.nftables.candidate_sets import CandidateSets, Memberships, memberships_among
from policy.nftables.layout import QualifiedName
from policy.nftables.members import MemberSet, equivalence_key, port_suffixes
from policy.objects import Ref
from policy.peers import ServiceEndpoints

_Sets = Mapping[QualifiedName, MemberSet]


class ElementChanges:
    """The elements to remove from each set (`gone`) and to add to it (`come`), in nftables syntax."""

    def __init__(self) -> None:
        self.gone: dict[QualifiedName, list[str]] = defaultdict(list)
        self.come: dict[QualifiedName, list[str]] = defaultdict(list)

    def count(self) -> int:
        return sum(map(len, (*self.gone.values(), *self.come.values())))


class SetMembership:
    """Follows the member sets of one node's table. It must be told of every address that changes in the cluster."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._sets: _Sets = {}
        self._candidates = CandidateSets({})
        self._cohorts = _Cohorts(cluster)
        self._service_suffixes: dict[QualifiedName, dict[Address, set[str]]] = {}

    def update(self, sets: Mapping[QualifiedName, MemberSet], changed: Collection[Address]) -> ElementChanges:
        """Return the changes since the last call, given the sets that are wanted and the addresses that have changed.

        A set that was not in the last call is taken to be empty. One that is left out gets no changes, since the caller
        deletes it whole.
        """
        kept, new = self._candidates, CandidateSets({})
        if sets is not self._sets:  # most events leave the layout as it is
            kept = CandidateSets({name: members for name, members in sets.items() if name in self._sets})
            new = CandidateSets({name: members for name, members in sets.items() if name not in self._sets})
            self._sets, self._candidates = sets, CandidateSets(sets)
        changes = ElementChanges()
        self._move_addresses(kept, changed, changes)
        if new.by_version:
            self._fill(new, changes)
        self._update_services(kept.of_services, new.of_services, changed, changes)
        return changes

    def _move_addresses(self, sets: CandidateSets, changed: Collection[Address], changes: ElementChanges) -> None:
        for (old, new), addresses in self._cohorts.move(changed).items():
            before, after = (sets.memberships(cohort.sample) if cohort else set() for cohort in (old, new))
            _append_elements(before - after, addresses, changes.gone)
            _append_elements(after - before, addresses, changes.come)

    def _fill(self, sets: CandidateSets, changes: ElementChanges) -> None:
        for cohorts in self._cohorts.by_namespace.values():
            candidates = sets.candidates(next(iter(cohorts.values())).sample)
            for cohort in cohorts.values() if candidates else ():
                _append_elements(memberships_among(candidates, cohort.sample), cohort.addresses, changes.come)

    def _update_services(self, kept: _Sets, new: _Sets, changed: Collection[Address], changes: ElementChanges) -> None:
        earlier, self._service_suffixes = self._service_suffixes, {}
        changed_in: dict[str, list[Address]] = defaultdict(list)
        for address in changed if earlier else ():
            for namespace in self._cluster.namespaces_at(address):
                changed_in[namespace].append(address)
        for name, members in (*kept.items(), *new.items()):
            if isinstance(members.criterion, ServiceEndpoints):
                service = members.criterion.service
                stored = self._service_suffixes[name] = earlier.get(name, {})
                if name in new:
                    to_check = set(self._cluster.endpoints_of(service))
                else:  # those that may have left, and those that may have entered
                    to_check = (stored.keys() & changed).union(changed_in[service.namespace])
                addresses = (address for address in to_check if address.version == members.family.version)
                self._update_service(name, service, addresses, changes)

    def _update_service(
        self, name: QualifiedName, service: Ref, addresses: Iterable[Address], changes: ElementChanges
    ) -> None:
        stored = self._service_suffixes[name]
        for address in addresses:
            before, after = stored.pop(address, set()), port_suffixes(self._cluster.service_ports(service, address))
            if after:
                stored[address] = after
            changes.gone[name] += (f"{address}{suffix}" for suffix in before - after)
            changes.come[name] += (f"{address}{suffix}" for suffix in after - before)


class _NamespaceKey(NamedTuple):
    version: int  # of IP
    namespace: str | None  # None stands for the nodes


class _Cohort:
    """The addresses of one namespace and IP version whose endpoints have the same `equivalence_key`."""

    __slots__ = ("addresses", "key", "namespace", "sample")

    def __init__(self, namespace: _NamespaceKey, key: tuple[object, ...], sample: Endpoint) -> None:
        self.namespace = namespace
        self.key = key
        self.sample = sample  # the first member, as it was then
        self.addresses: set[Address] = set()


class _Cohorts:
    """Every address that a pod or a node owns, each in its cohort."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._by_address: dict[Address, _Cohort] = {}
        self.by_namespace: dict[_NamespaceKey, dict[tuple[object, ...], _Cohort]] = {}
        for address in cluster.owned_addresses():
            self._enter(address)

    def move(self, addresses: Iterable[Address]) -> dict[tuple[_Cohort | None, _Cohort | None], list[Address]]:
        """Put each address in the cohort where it belongs. Returns those that moved, by their old and new cohorts.

        An address with no owner is in no cohort, which shows as None.
        """
        moves = defaultdict(list)
        for address in addresses:
            old, new = self._by_address.pop(address, None), self._enter(address)
            if old is not new:
                moves[old, new].append(address)
                if old:
                    self._leave(old, address)
        return moves

    def _enter(self, address: Address) -> _Cohort | None:
        end = self._cluster.endpoint(address)
        if end.pod is None and not end.of_a_node:
            return None
        namespace = _NamespaceKey(address.version, end.pod.ref.namespace if end.pod else None)
        key = equivalence_key(end)
        cohorts = self.by_namespace.setdefault(namespace, {})
        cohort = cohorts.get(key)
        if cohort is None:
            cohort = cohorts[key] = _Cohort(namespace, key, end)
        cohort.addresses.add(address)
        self._by_address[address] = cohort
        return cohort

    def _leave(self, cohort: _Cohort, address: Address) -> None:
        cohort.addresses.remove(address)
        if not cohort.addresses:
            del self.by_namespace[cohort.namespace][cohort.key]
            if not self.by_namespace[cohort.namespace]:
                del self.by_namespace[cohort.namespace]


def _append_elements(
    memberships: Memberships, addresses: Iterable[Address], elements: dict[QualifiedName, list[str]]
) -> None:
    texts = list(map(str, addresses)) if memberships else []
    for name, suffix in memberships:
        elements[name] += [text + suffix for text in texts] if suffix else texts
