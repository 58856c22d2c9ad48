"""Keeps the kernel's tables equal to the compiler's. Packets see each change take effect in one transaction.

There are three ways to write, from the cheapest to the dearest:

- If only elements of member sets change, as when pods come and go on other nodes, they go straight over netlink.
- Any other difference is a script for libnftables.
- The tables are written whole when their content is unknown: at the start, after a failed write, and after `forget`.

In a large cluster a whole table has a million elements, and libnftables would take 400 bytes for each. So the member
sets are filled first, over netlink and in many transactions, while no rule refers to them. One script then replaces
all the rules. Until that moment the old rules stay in force, so there is never a gap in enforcement.

Sets are named for their content, so the old rules, perhaps an earlier agent's, usually refer to sets of the very names
that are needed. Then the switch is made twice: to copies named `*_interim`, which frees the names, and back again.
"""

import weakref
from collections.abc import Callable, Iterator
from functools import cached_property, partial

from kernel import nftables
from policy.cluster import Cluster
from policy.events import Change
from policy.nftables.compiler import Compiler, Contents, commands_between, element_commands
from policy.nftables.layout import NODE_TABLES, TABLE, Layout, QualifiedName, unqualified
from policy.nftables.node_facts import NodeFacts
from policy.nftables.set_membership import ElementChanges

_INTERIM = "_interim"


class Programmer:
    """Writes the node's tables, in the calling thread's network namespace. They stay when the process ends."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._compiler: Compiler | None = None  # None while what the kernel holds is unknown

    @property
    def knows_tables(self) -> bool:
        return self._compiler is not None

    def forget(self) -> None:
        """Make the next write a whole one. Call it when someone else has changed the tables."""
        self._compiler = None

    def prepare(self, host: NodeFacts, change: Change) -> Callable[[], None]:
        """Work out what to write, and return a function that writes it. Both block.

        Only this call reads the cluster, which must not change meanwhile. If either raises, a complete table stays in
        force, and the next write is a whole one.
        """
        compiler, self._compiler = self._compiler, None
        elements = self._elements  # opened at the first write, so that no later change waits for a descriptor
        if compiler:
            write = _prepare_update(compiler, host, change, elements)
        else:
            compiler = Compiler(self._cluster)
            contents = compiler.start(host)
            write = partial(_install, compiler.layout, contents)

        def commit() -> None:
            write()
            self._compiler = compiler

        return commit

    def prepare_names(self, change: Change) -> Callable[[], None] | None:
        """Like `prepare`, for looked-up addresses alone, which is quick. None if there is nothing to write.

        Call it only while `knows_tables` holds.
        """
        assert self._compiler is not None
        changes, elements = self._compiler.follow_names(change), self._elements
        if not changes.count():
            return None

        def commit() -> None:
            try:
                _change_elements(elements, changes)
            except BaseException:
                self.forget()
                raise

        return commit

    @cached_property
    def _elements(self) -> nftables.ElementWriter:
        writer = nftables.ElementWriter(TABLE)
        weakref.finalize(self, writer.close)
        return writer


def _prepare_update(
    compiler: Compiler, facts: NodeFacts, change: Change, elements: nftables.ElementWriter
) -> Callable[[], None]:
    old = compiler.layout
    changes = compiler.follow(facts, change)
    if compiler.layout is old:
        return partial(_change_elements, elements, changes)
    return partial(nftables.run_commands, compiler.commands_since(old, changes))


def _change_elements(writer: nftables.ElementWriter, changes: ElementChanges) -> None:
    if changes.count() <= nftables.MAX_CHANGED_ELEMENTS:
        writer.change(unqualified(changes.gone), unqualified(changes.come))
    else:
        nftables.run_commands(element_commands(changes))


def _install(layout: Layout, contents: Contents) -> None:
    """Replace whatever the kernel holds with this layout."""
    try:
        _declare_sets(layout)
    except nftables.NftablesError:  # the rules in force use sets of these names
        interim = layout.with_members_renamed(_INTERIM)
        _declare_sets(interim)
        _fill_and_switch(interim, {name.plus(_INTERIM): elements for name, elements in contents.items()})
        _declare_sets(layout)
    _fill_and_switch(layout, contents)


def _declare_sets(layout: Layout) -> None:
    """Create the member sets, empty, in place of any of the same names. The kernel refuses if a rule refers to one."""
    existing = {QualifiedName(declared.table, declared.name) for declared in nftables.declarations("set")}
    nftables.run_commands(
        [
            f"add table {TABLE}",
            *(f"delete set {name}" for name in layout.members if name in existing),
            *(f"add set {name} {{ type {members.type}; }}" for name, members in layout.members.items()),
        ]
    )


def _fill_and_switch(layout: Layout, contents: Contents) -> None:
    nftables.fill(TABLE, unqualified(contents))
    nftables.run_commands([*_clear(layout), *commands_between(Layout(), layout)])


def _clear(wanted: Layout) -> Iterator[str]:
    """The commands that remove every rule and static element, and whatever `wanted` has no use for.

    Base chains are emptied but stay hooked, so that no packet slips between an old one and a new one.
    """
    declarations = nftables.declarations("map", "set", "chain")
    existing = [declared for declared in declarations if declared.table in NODE_TABLES]
    for table in sorted({declared.table for declared in existing}):
        yield f"flush table {table}" if table in wanted.tables else f"delete table {table}"
    for declared in existing:
        name = QualifiedName(declared.table, declared.name)
        if declared.table not in wanted.tables:
            continue
        if name in wanted.listed:
            if not wanted.listed[name].is_lasting:
                yield f"flush {declared.kind} {name}"
        elif name not in wanted.chains and name not in wanted.members:
            yield f"delete {'chain' if declared.kind == 'chain' else 'set'} {name}"
