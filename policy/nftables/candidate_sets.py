"""Finding which of many member sets an endpoint is in, without testing them all.

Most sets select from few namespaces. So the others are ruled out once for a whole namespace, and that is cached.
"""

from collections.abc import Mapping

from policy.flow import Endpoint
from policy.nftables.layout import QualifiedName
from policy.nftables.members import ByEquivalence, LookedUp, MemberSet, may_match_namespace, suffixes
from policy.peers import ServiceEndpoints

_Candidates = list[tuple[QualifiedName, ByEquivalence]]
# The sets that an address is in, each with the suffix that follows the address in the element.
Memberships = set[tuple[QualifiedName, str]]

_MAX_CACHED_NAMESPACES = 1000


class CandidateSets:
    """Sorts some member sets by how their elements are found, and caches those that may select from each namespace."""

    def __init__(self, sets: Mapping[QualifiedName, MemberSet]) -> None:
        self.by_version: dict[int, _Candidates] = {}  # those that go by the endpoint alone, by IP version
        self.of_services: dict[QualifiedName, MemberSet] = {}
        for name, members in sets.items():
            if isinstance(members.criterion, ServiceEndpoints):
                self.of_services[name] = members
            elif not isinstance(members.criterion, LookedUp):
                self.by_version.setdefault(members.family.version, []).append((name, members.criterion))
        self._cached: dict[tuple[object, ...], _Candidates] = {}

    def candidates(self, sample: Endpoint) -> _Candidates:
        """The sets that may have an address of the same namespace and IP version as `sample`."""
        version, namespace = sample.address.version, sample.pod.ref.namespace if sample.pod else None
        # The labels are part of the key: an endpoint from before its namespace was relabelled has the old ones.
        key = version, namespace, *sample.namespace_labels.items()
        if key not in self._cached:
            if len(self._cached) >= _MAX_CACHED_NAMESPACES:  # namespaces come and go
                self._cached.clear()
            sets = self.by_version.get(version, ())
            self._cached[key] = [candidate for candidate in sets if may_match_namespace(candidate[1], sample)]
        return self._cached[key]

    def memberships(self, end: Endpoint) -> Memberships:
        """This leaves out the sets in `of_services`."""
        return memberships_among(self.candidates(end), end)


def memberships_among(candidates: _Candidates, end: Endpoint) -> Memberships:
    return {(name, suffix) for name, criterion in candidates for suffix in suffixes(criterion, end)}
