"""Keeps the kernel's tables equal to the compiler's, one transaction at a time."""

from collections.abc import Callable, Iterator

from kernel import nftables
from policy.cluster import Cluster
from policy.events import Change
from policy.nftables.compiler import Compiler
from policy.nftables.host import Host
from policy.nftables.layout import BRIDGE_TABLE, TABLE, Layout, Name


class Programmer:
    """Works on the calling thread's network namespace. The tables outlive it."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._compiler: Compiler | None = None  # None while what the kernel holds is unknown

    def prepare(self, host: Host, change: Change) -> Callable[[], None]:
        """Blocks, and reads the cluster meanwhile. Returns what commits the transaction, which blocks too.

        If either raises, or the commit is never called, the old tables stand and the next transaction mends them.
        """
        compiler, self._compiler = self._compiler, None
        if compiler:
            commands = compiler.update(host, change)
        else:
            compiler = Compiler(self._cluster)
            commands = compiler.update(host, change)
            commands = [*_clear(compiler.layout), *commands]
        script = "\n".join(commands)

        def commit() -> None:
            if script:
                nftables.run(script)
            self._compiler = compiler

        return commit


def _clear(wanted: Layout) -> Iterator[str]:
    """Empty what an earlier agent left. Base chains stay hooked, so no packet slips between an old one and a new."""
    left = [each for each in nftables.declarations("map", "set", "chain") if each.table in (TABLE, BRIDGE_TABLE)]
    for table in sorted({each.table for each in left}):
        yield f"flush table {table}" if table in wanted.tables else f"delete table {table}"
    for each in left:
        name = Name(each.table, each.name)
        if each.table not in wanted.tables:
            continue
        if not any(name in kept for kept in (wanted.chains, wanted.listed, wanted.members)):
            yield f"delete {'chain' if each.kind == 'chain' else 'set'} {name}"
        elif each.kind != "chain":
            yield f"flush {each.kind} {name}"
