"""Finds the ends that `watchword matrix` is asked about with --from and --to."""

from collections.abc import Sequence

from watchword.analysis.ends.resolver import EndResolver, ResolvedEnd
from watchword.analysis.foreign_identities import stand_ins_for
from watchword.analysis.matrix.ends import EndKind, MatrixEnd

_KIND_NAMES = {"*/*": EndKind.WORKLOAD, "nodes": EndKind.NODE, "outside": EndKind.OUTSIDE, "foreign": EndKind.FOREIGN}


def select(ends: Sequence[MatrixEnd], names: Sequence[str], known: EndResolver) -> list[MatrixEnd]:
    """The ends with these names, as the matrix shows them or as `explain` takes them. No names means every end."""
    meant = {end for name in names for end in _named(ends, name, known)}
    return [end for end in ends if end in meant or not names]


def _named(ends: Sequence[MatrixEnd], name: str, known: EndResolver) -> list[MatrixEnd]:
    if name in _KIND_NAMES:
        return [end for end in ends if end.kind is _KIND_NAMES[name]]
    found = [end for end in ends if name in (end.name, _wildcard_of(end))]
    if found:
        return found
    return [end for host in known.hosts(name) for end in _holders(ends, host)]


def _wildcard_of(end: MatrixEnd) -> str | None:
    return f"spiffe://{end.identity.trust_domain}/*" if end.identity else end.namespace and f"{end.namespace}/*"


def _holders(ends: Sequence[MatrixEnd], host: ResolvedEnd) -> list[MatrixEnd]:
    """The ends that a host is in. A federated address stands for all who may be there, with a certificate or not."""
    identity = host.identity
    if identity:
        listed = {end.identity for end in ends}
        wanted = next((candidate for candidate in stand_ins_for(identity) if candidate in listed), identity)
        return [end for end in ends if end.identity == wanted and host.addresses[0] in end.addresses]
    found = []
    for address in host.addresses:
        # An outside range also contains the addresses of pods and nodes, but does not stand for them. Those ends come
        # first in the list, so if the first holder is not an outside range, it alone is meant.
        holders = [end for end in ends if address in end.addresses]
        found += holders if holders and holders[0].kind is EndKind.OUTSIDE else holders[:1]
    return found
