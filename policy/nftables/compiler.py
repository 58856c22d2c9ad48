"""Turns changes in the cluster into the nftables commands that bring the node's tables up to date. It does no I/O.

The tables have two parts, which change at very different rates:

- The layout is the chains, and the small sets and maps that describe this node. It depends on policies and on local
  pods. When either changes, a new Layout is built and compared with the last one.
- The member sets hold the addresses of peers, from all over the cluster. The layout only declares them. Their elements
  change with every pod, and SetMembership works out which enter and leave.

So an event for another node's pod changes a few elements and no rule, and the work follows the size of the change.

The commands for one change form one transaction, and their order matters. New chains and sets are declared first, then
elements and rules change, and last comes the removal of whatever nothing refers to any more. Most chains and sets are
named for their content, so a changed one is simply a new one, and its users are pointed at it.

The compiler assumes that every command it has returned was applied. If one was not, start again with a new compiler.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from policy.addresses import Address
from policy.cluster import Cluster
from policy.events import Change
from policy.nftables.chain_cache import ChainCache
from policy.nftables.hooks import lay_out
from policy.nftables.layout import NETDEV_TABLE, TABLE, Layout, QualifiedName
from policy.nftables.name_sets import NameSets
from policy.nftables.node_facts import NodeFacts
from policy.nftables.set_membership import ElementChanges, SetMembership
from policy.nftables.syntax import FAMILIES, half_close_timeouts
from policy.objects import Node

Contents = Mapping[QualifiedName, Sequence[str]]  # the elements of each member set


class Compiler:
    """Remembers the tables that its commands so far have built. A new one assumes that there are none."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._facts: NodeFacts | None = None
        self._local: set[Address] = set()
        self._local_inputs: object = None  # what `_local` was worked out from
        self._chains = ChainCache(cluster)
        self._membership: SetMembership | None = None
        self._name_sets = NameSets(cluster)
        self.layout = Layout()

    def start(self, host: NodeFacts) -> Contents:
        """Build the first `layout`, and return the elements of its member sets.

        Call it in place of the first `update`, if you will write the whole table yourself.
        """
        return self.follow(host, Change()).come

    def update(self, host: NodeFacts, change: Change) -> list[str]:
        """Return the commands for one transaction. There are none if the change does not affect the tables."""
        old = self.layout
        return self.commands_since(old, self.follow(host, change))

    def commands_since(self, old: Layout, difference: ElementChanges) -> list[str]:
        """The commands for one call of `follow`, given the layout before that call and what it returned."""
        elements = element_commands(difference)
        return elements if self.layout is old else commands_between(old, self.layout, elements)

    def follow(self, host: NodeFacts, change: Change) -> ElementChanges:
        """Bring `layout` up to date, and return the elements that enter and leave its member sets.

        `layout` stays the same object if the change cannot have affected it.
        """
        local = self._local_addresses(host)
        touches_local = not (change.addresses.isdisjoint(local) and change.addresses.isdisjoint(self._local))
        # A Service's endpoints at federated addresses affect which of those addresses a pod's chains let it reach.
        federated = host.federated.size and any(address in host.federated for address in change.addresses)
        if change.policies or federated or host != self._facts or touches_local:
            self.layout = lay_out(self._cluster, host, self._chains)
        self._facts, self._local = host, local
        moved = change.addresses if self._membership else set()
        self._membership = self._membership or SetMembership(self._cluster)
        return self._name_sets.update(self.layout.members, change, self._membership.update(self.layout.members, moved))

    def follow_names(self, change: Change) -> ElementChanges:
        """Like `follow`, for the sets of looked-up addresses alone. The cluster may be ahead of `layout`."""
        return self._name_sets.update(self.layout.members, change, ElementChanges())

    def _local_addresses(self, facts: NodeFacts) -> set[Address]:
        """The addresses whose owners the layout depends on."""
        pods, node = tuple(self._cluster.pods_on(facts.node)), self._cluster.get(Node, "", facts.node)
        inputs, self._local_inputs = self._local_inputs, (pods, facts.links, node)
        if inputs == self._local_inputs:
            return self._local
        local = {address for pod in pods for address in pod.addresses}
        local.update(*(link.addresses for link in facts.links))
        if self._cluster.kubelet_only and node:
            local.update(node.addresses)
        return local


def element_commands(changes: ElementChanges) -> list[str]:
    return [
        command
        for name in sorted({*changes.gone, *changes.come})
        for command in _change_elements(name, changes.gone[name], changes.come[name])
    ]


def commands_between(old: Layout, new: Layout, elements: Iterable[str] = ()) -> list[str]:
    """The commands that turn one layout into another. `elements` are commands for the member sets, to go among them."""
    return [*_declare(old, new), *elements, *_update_static(old, new), *_update_rules(old, new), *_remove(old, new)]


def _declare(old: Layout, new: Layout) -> Iterator[str]:
    for table in sorted(new.tables - old.tables):
        yield f"add table {table}"
    if TABLE in new.tables - old.tables and new.sets_timeouts:
        for family in FAMILIES.values():
            yield f"add ct timeout {TABLE} {family.timeouts_name} {half_close_timeouts(family)}"
    for name, chain in new.chains.items():
        if name not in old.chains:
            definition = f" {{ type {chain.type} hook {chain.hook}; policy accept; }}" if chain.hook else ""
            yield f"add chain {name}{definition}"
    for name, members in new.members.items():
        if name not in old.members:
            yield f"add set {name} {{ type {members.type}; }}"
    for name, static in new.listed.items():
        if name not in old.listed:
            yield f"add {static.kind} {name} {{ type {static.type}; {static.options}}}"


def _update_static(old: Layout, new: Layout) -> Iterator[str]:
    for name, static in new.listed.items():
        before = old.listed[name].elements.items() if name in old.listed else set()
        after = static.elements.items()
        removed = [key for key, _ in before - after]
        added = [f"{key} : {value}" if value else key for key, value in after - before]
        yield from _change_elements(name, removed, added)


def _change_elements(name: QualifiedName, removed: list[str], added: list[str]) -> Iterator[str]:
    for verb, elements in (("delete", removed), ("add", added)):
        if elements:
            yield f"{verb} element {name} {{ {', '.join(elements)} }}"


def _update_rules(old: Layout, new: Layout) -> Iterator[str]:
    for name, chain in new.chains.items():
        if chain != old.chains.get(name):
            if name in old.chains:
                yield f"flush chain {name}"
            yield from (f"add rule {name} {rule}" for rule in chain.rules)


def _remove(old: Layout, new: Layout) -> Iterator[str]:
    chains = [name for name in old.chains if name not in new.chains and name.table in new.tables]
    # Some kernels delete a device's chains along with it. Adding one first makes its deletion succeed either way.
    yield from (f"add chain {name}" for name in chains if name.table == NETDEV_TABLE)
    # The kernel refuses to delete a chain or set that a rule refers to, so all these chains are emptied first.
    yield from (f"flush chain {name}" for name in chains)
    yield from (f"delete chain {name}" for name in chains)
    yield from (f"delete set {name}" for name in old.members if name not in new.members)
    yield from (f"delete set {name}" for name in old.listed if name not in new.listed and name.table in new.tables)
    yield from (f"delete table {table}" for table in old.tables - new.tables)
