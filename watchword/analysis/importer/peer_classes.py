"""Divides all peers into the classes that Watchword's rules can tell apart, and gives each a bit in a mask.

The classes form a tree, in which a rule's peer names a whole branch:

    group: Anyone          its own class holds the trust domains that nothing names
      trustDomain          its own class holds the namespaces, or the foreign identities, that nothing names
        namespace          its own class holds the ServiceAccounts that nothing names
          serviceAccount
        spiffeID
    group: Anonymous       each range of addresses has two classes: nodes, and all others

Pods have two bits for a class, one for mTLS and one for plaintext.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from policy.addresses import AddressSet
from watchword.analysis.importer.inventory import ALL_ADDRESSES, Inventory
from watchword.analysis.importer.model import Candidate, Counterpart, PeerTest, Truth


class WrittenPeer(NamedTuple):
    """An entry of `from` or `to`. A `serviceAccount` has two values, and the others one."""

    key: str
    values: tuple[str, ...]


ANYONE, ANONYMOUS, NODES, PLAINTEXT = (
    WrittenPeer("group", (name,)) for name in ("Anyone", "Anonymous", "Nodes", "Plaintext")
)


class PeerClass(NamedTuple):
    """Peers that every rule of Watchword's treats alike."""

    description: str
    members: Sequence[Counterpart]


class Branch(NamedTuple):
    """A peer that a rule can name, with the narrower ones that it includes."""

    peer: WrittenPeer
    own: int  # the bits that belong to none of its children
    mask: int  # all its bits
    children: Sequence["Branch"]


class AddressRange(NamedTuple):
    """Addresses that no rule tells apart, with the bits of the nodes and of the others among them."""

    addresses: AddressSet
    nodes: int
    others: int


class SubjectGroup(NamedTuple):
    """The pods that get the same policies. With no `account`, a namespace's other pods. With neither, all others."""

    namespace: str | None
    account: str | None
    pods: Sequence[Candidate]

    def __str__(self) -> str:
        if self.account:
            return f"{self.namespace}/{self.account}"
        return f"other ServiceAccounts in {self.namespace}" if self.namespace else "other namespaces"


class PeerClasses:
    """The classes for an inventory. Build it once every rule has been read, so that all names have been mentioned."""

    def __init__(self, inventory: Inventory) -> None:
        self.classes: list[PeerClass] = []  # by bit
        self.groups = _subject_groups(inventory)
        domains = [self._local_domain(inventory.trust_domain), *self._foreign_domains(inventory)]
        unknown = self._add("other trust domains", [Counterpart(foreign=True, mtls=True)])
        self.identities = _branch(ANYONE, unknown, domains)
        self.ranges = [self._range(addresses) for addresses in _pieces(inventory.address_sets)]
        self.nodes = sum(piece.nodes for piece in self.ranges)
        self.anonymous = self.nodes + sum(piece.others for piece in self.ranges)
        self.everyone = (1 << len(self.classes)) - 1
        self.plaintext = sum(1 << bit for bit, (_, members) in enumerate(self.classes) if not members[0].mtls)
        self._masks: dict[PeerTest, tuple[int, int]] = {}

    def masks(self, test: PeerTest) -> tuple[int, int]:
        """The classes of which a test surely matches every member, and those of which it may match some."""
        if test not in self._masks:
            sure = possible = 0
            for bit, (_, members) in enumerate(self.classes):
                answers = [test(member) for member in members]
                if any(answers):
                    possible |= 1 << bit
                    sure |= (min(answers) is Truth.YES) << bit
            self._masks[test] = sure, possible
        return self._masks[test]

    def among(self, mask: int) -> Iterator[tuple[int, PeerClass]]:
        """The classes in a mask, each with its own mask."""
        while mask:
            lowest = mask & -mask
            yield lowest, self.classes[lowest.bit_length() - 1]
            mask ^= lowest

    def _add(self, description: str, members: Sequence[Counterpart]) -> int:
        self.classes.append(PeerClass(description, members))
        return 1 << (len(self.classes) - 1)

    def _add_pods(self, group: SubjectGroup) -> int:
        return sum(self._add(str(group), [Counterpart(pod, mtls=mtls) for pod in group.pods]) for mtls in (True, False))

    def _local_domain(self, name: str) -> Branch:
        cluster, *others = self.groups
        namespaces = []
        for namespace, (rest, *accounts) in itertools.groupby(others, lambda group: group.namespace or ""):
            named = ((WrittenPeer("serviceAccount", (namespace, group.account or "")), group) for group in accounts)
            children = [_branch(peer, self._add_pods(group)) for peer, group in named]
            namespaces.append(_branch(WrittenPeer("namespace", (namespace,)), self._add_pods(rest), children))
        return _branch(WrittenPeer("trustDomain", (name,)), self._add_pods(cluster), namespaces)

    def _foreign_domains(self, inventory: Inventory) -> Iterator[Branch]:
        for domain, networks in sorted(inventory.foreign_domains.items()):
            paths = sorted(named.path for named in inventory.foreign_identities if named.trust_domain == domain)
            branches = []
            for path in (None, *paths):
                peer = WrittenPeer(
                    "spiffeID" if path else "trustDomain", (f"spiffe://{domain}{path}" if path else domain,)
                )
                member = Counterpart(foreign=True, trust_domain=domain, path=path, addresses=networks, mtls=True)
                branches.append(_branch(peer, self._add(peer.values[0], [member])))
            yield _branch(branches[0].peer, branches[0].own, branches[1:])

    def _range(self, addresses: AddressSet) -> AddressRange:
        nodes = self._add("nodes", [Counterpart(addresses=addresses, node=True)])
        return AddressRange(addresses, nodes, self._add("outside addresses", [Counterpart(addresses=addresses)]))


def _branch(peer: WrittenPeer, own: int, children: Sequence[Branch] = ()) -> Branch:
    return Branch(peer, own, own + sum(child.mask for child in children), children)


def _subject_groups(inventory: Inventory) -> list[SubjectGroup]:
    """The cluster's other pods, and then for each namespace, its other pods followed by its ServiceAccounts."""
    accounts = inventory.accounts()
    pods = defaultdict[tuple[str | None, str | None], list[Candidate]](list)
    for pod in inventory.pods:  # no rule can name a static pod's account
        pods[pod.namespace, pod.account if pod.account in accounts[pod.namespace or ""] else None].append(pod)
    groups = [SubjectGroup(None, None, [inventory.placeholder(None)])]
    for namespace, names in accounts.items():
        groups.append(SubjectGroup(namespace, None, [inventory.placeholder(namespace), *pods[namespace, None]]))
        for name in names:
            members = pods[namespace, name] or [inventory.placeholder(namespace, name)]
            groups.append(SubjectGroup(namespace, name, members))
    return groups


def _pieces(address_sets: set[AddressSet]) -> Iterator[AddressSet]:
    """Cut all addresses into ranges, so that each lies wholly inside or outside each of these sets."""
    for version in ("v4", "v6"):
        spans = (span for addresses in (ALL_ADDRESSES, *address_sets) for span in getattr(addresses, version))
        edges = sorted({edge for first, last in spans for edge in (first, last + 1)})
        yield from (AddressSet(**{version: ((first, end - 1),)}) for first, end in itertools.pairwise(edges))
