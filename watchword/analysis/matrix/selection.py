"""Finds the ends that `watchword matrix` is asked about with --from and --to."""

from collections.abc import Sequence

from policy.peers import DomainName
from watchword.analysis.ends.resolver import EndResolver, ResolvedEnd
from watchword.analysis.foreign_identities import stand_ins_for
from watchword.analysis.matrix.ends import EndKind, MatrixEnd

_KIND_NAMES = {
    "*/*": (EndKind.WORKLOAD,),
    "nodes": (EndKind.NODE,),
    "outside": (EndKind.OUTSIDE, EndKind.NAME),
    "foreign": (EndKind.FOREIGN,),
}


def select(
    ends: Sequence[MatrixEnd], names: Sequence[str], known: EndResolver, *, as_clients: bool = False
) -> list[MatrixEnd]:
    """The ends with these names, as the matrix shows them or as `explain` takes them. No names means every end."""
    meant = {end for name in names for end in _named(ends, name, known, as_clients)}
    return [end for end in ends if end in meant or not names]


def _named(ends: Sequence[MatrixEnd], name: str, known: EndResolver, as_clients: bool) -> list[MatrixEnd]:
    if name in _KIND_NAMES:
        return [end for end in ends if end.kind in _KIND_NAMES[name]]
    found = [end for end in ends if name in (end.name, _wildcard_of(end))]
    if found and not (found[0].domain_name and "@" not in name):
        return found
    hosts = known.clients(name) if as_clients else known.hosts(name)
    found = [end for host in hosts for end in _holders(ends, host)]
    return found + [end for host in hosts if known.is_opened_by_name(host) for end in _ends_of_name(ends, host)]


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
        holders = [end for end in ends if address in end.addresses and not end.domain_name]
        found += holders if holders and holders[0].kind is EndKind.OUTSIDE else holders[:1]
    return found


def _ends_of_name(ends: Sequence[MatrixEnd], host: ResolvedEnd) -> list[MatrixEnd]:
    """The ends of the narrowest pattern that matches the host's DNS name."""
    name = host.domain_name or ""
    patterns = [end.domain_name for end in ends if end.domain_name and DomainName(end.domain_name).matches_name(name)]
    narrowest = max(patterns, key=lambda pattern: (pattern == name, len(pattern)), default="")
    own = [end for end in ends if end.domain_name == narrowest]
    return [end for end in own if host.made_up or host.addresses[0] in end.addresses]
