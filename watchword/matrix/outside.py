"""The world outside a cluster, in the ranges of addresses that its rules tell apart."""

from collections.abc import Iterator, Sequence
from ipaddress import ip_network, summarize_address_range

from policy.addresses import Address, AddressSet, Network
from policy.peers import Networks, ServiceEndpoints
from watchword.matrix.judge import Judge

_WORLD = {4: ip_network("0.0.0.0/0"), 6: ip_network("::/0")}


def outside_ranges(judges: Sequence[Judge], version: int) -> Iterator[tuple[AddressSet, Address]]:
    """Each range, and an address in it that no pod or node has. A range that has no such address is left out."""
    owned = AddressSet.of(address for judge in judges for address in judge.cluster.owned_addresses())
    parts = [AddressSet.of([_WORLD[version]])]
    for named in dict.fromkeys(each for judge in judges for each in _named_by(judge)):
        outsides = ((part, part - named) for part in parts)
        parts = [piece for part, outside in outsides for piece in (outside, part - outside) if piece.size]
    for part in sorted(parts, key=lambda each: each.ranges(version)):
        if example := next((part - owned).members(), None):
            yield part, example


def networks_of(addresses: AddressSet) -> list[Network]:
    ranges = (each for version in _WORLD for each in addresses.ranges(version))
    return [network for first, last in ranges for network in summarize_address_range(first, last)]


def describe(addresses: AddressSet) -> str:
    """As networks, or as a network with exceptions if that is shorter."""
    families = (AddressSet(v4=addresses.v4), AddressSet(v6=addresses.v6))
    return ", ".join(_describe_family(family) for family in families if family.size)


def _describe_family(addresses: AddressSet) -> str:
    networks = networks_of(addresses)
    hull = networks[0]
    while networks[-1][-1] not in hull:
        hull = hull.supernet()
    holes = networks_of(AddressSet.of([hull]) - addresses)
    if holes and len(holes) + 1 < len(networks):
        return f"{hull} (except {', '.join(map(str, holes))})"
    return ", ".join(map(str, networks))


def _named_by(judge: Judge) -> Iterator[AddressSet]:
    """A rule treats all its networks alike, so a long list of them makes one range and not many."""
    for peers in dict.fromkeys(peers for rule in judge.rules for peers in (rule.peers, rule.exceptions)):
        yield AddressSet.union(peer.addresses for peer in peers if isinstance(peer, Networks))
        for service in (peer.service for peer in peers if isinstance(peer, ServiceEndpoints)):
            ends = map(judge.cluster.endpoint, judge.cluster.endpoints_of(service))
            yield from (AddressSet.of([end.address]) for end in ends if not (end.pod or end.node))
