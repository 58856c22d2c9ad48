"""The ends that a user means by a name."""

from collections.abc import Sequence

from watchword.ends import Ends
from watchword.matrix.ends import End, Kind

_WHOLE_KINDS = {"*/*": Kind.WORKLOAD, "nodes": Kind.NODE, "outside": Kind.OUTSIDE}


def select(ends: Sequence[End], names: Sequence[str], known: Ends) -> list[End]:
    """Each name is one that a table shows, or one that `explain` takes. With no name, every end is meant."""
    meant = {end for name in names for end in _named(ends, name, known)}
    return [end for end in ends if end in meant or not names]


def _named(ends: Sequence[End], name: str, known: Ends) -> list[End]:
    if name in _WHOLE_KINDS:
        return [end for end in ends if end.kind is _WHOLE_KINDS[name]]
    if found := [end for end in ends if name in (end.name, end.namespace and f"{end.namespace}/*")]:
        return found
    addresses = (address for host in known.hosts(name) for address in host.addresses)
    # Outside ranges come last, and stand only for the addresses that no pod or node has.
    holders = (next((end for end in ends if each in end.addresses), None) for each in addresses)
    return [end for end in holders if end]
