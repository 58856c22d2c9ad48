"""DNS names as the offline commands see them. Nothing is looked up, so the address of a name is not known.

A wildcard serves as its own example. Taken as a name, `*.example.com` matches the same rules as does any name below
example.com that no narrower rule has.
"""

from collections.abc import Iterable, Iterator, Sequence
from ipaddress import ip_network
from itertools import chain

from policy.addresses import Address, AddressSet
from policy.cluster import Cluster
from policy.learnt_names import NEVER_NAMED
from policy.peers import DomainName
from policy.readers.field import Field
from policy.readers.values import read_domain_name
from policy.rules import Policy, Rule
from watchword.analysis.ranges import named_by, split


def _networks(*cidrs: str) -> AddressSet:
    return AddressSet.of(map(ip_network, cidrs))


EVERY_ADDRESS = _networks("0.0.0.0/0", "::/0")
_PUBLIC = _networks("0.0.0.0/0", "2000::/3") - _networks(
    "10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16"
)
# These are preferred as examples, since they are set aside for documentation and so are no real host's.
_EXAMPLES = _networks("192.0.2.1/32", "198.51.100.1/32", "203.0.113.1/32", "2001:db8::1/128")


def parse_domain_name(text: str) -> str | None:
    """The name or wildcard as a rule holds it, or None if no rule could have it."""
    field = Field(text)
    peer = read_domain_name(field)
    return None if field.problems else peer.pattern


def patterns_in(rules: Iterable[Rule]) -> list[str]:
    """The names and wildcards that these rules allow, in order."""
    return sorted({peer.pattern for rule in rules for peer in rule.peers if isinstance(peer, DomainName)})


def egress_rules_in(cluster: Cluster) -> list[Rule]:
    return [rule for policy in cluster.every(Policy) for rule in policy.egress]


class NameableAddresses:
    """The addresses that a name can stand for, in all these states of a cluster."""

    def __init__(self, *clusters: Cluster) -> None:
        self._clusters = clusters
        self._reserved = NEVER_NAMED
        for cluster in clusters:
            self._reserved |= cluster.pod_networks | cluster.federation.networks | cluster.frontends.service_networks()

    def ranges(self, rules: Sequence[Rule], within: AddressSet = EVERY_ADDRESS) -> Iterator[tuple[AddressSet, Address]]:
        """Each range that the rules treat alike, with an example. One that a name never stands for is left out."""
        for part in split(within, (named for cluster in self._clusters for named in named_by(rules, cluster))):
            free = part - self._reserved
            candidates = chain((address for address in _EXAMPLES.members() if address in free), free.members())
            example = next(filter(self._can_be_named, candidates), None)
            if example:
                yield part, example

    def usual(self, rules: Sequence[Rule]) -> tuple[Address, ...]:
        """For each IP version, an address that the rules treat as they do most of the internet."""
        by_size = sorted(self.ranges(rules, _PUBLIC), key=lambda found: (found[1].version, found[0].size))
        return tuple({example.version: example for _, example in by_size}.values())

    def _can_be_named(self, address: Address) -> bool:
        return all(cluster.named(cluster.endpoint(address), ("any.example",)).names for cluster in self._clusters)
