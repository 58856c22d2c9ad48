"""One pod's table in the kernel: writing it whole, changing its elements, and removing it."""

import math
import re
import socket
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial

import trio

from kernel import nftables
from kernel.inet import FAMILIES
from kernel.notices import SharedTableListener
from kernel.routing import LoopbackRoute, local_addresses
from kernel.sockdiag import TcpSocket
from policy.nftables.compiler import commands_between, element_commands
from policy.nftables.layout import Layout, QualifiedName
from policy.nftables.pod_compiler import PodCompiler
from policy.nftables.pod_layout import DISCARD_MARK, POD_TABLE, PodConnection, PodTableInputs
from policy.nftables.set_membership import ElementChanges
from proxy.namespace_thread import run_in_namespace
from proxy.pod_tables.element_writes import write_elements
from proxy.sandbox import Sandbox

_OWN_NAME = re.compile("[a-z][a-z0-9_]*")
_REFUSAL_REPORTED_FOR = 60.0

_Compute = Callable[[PodCompiler], ElementChanges]


class PodTable:
    """The table of one sandbox. It stays in the pod when this object is closed, or the process ends."""

    def __init__(self, new_compiler: Callable[[], PodCompiler], sandbox: Sandbox, reason: str) -> None:
        self._new_compiler = new_compiler
        self._lock = trio.Lock()  # held while the compiler is ahead of the kernel
        self._raw_sockets: dict[int, socket.socket] = {}  # by IP version
        self.sandbox = sandbox
        self.reason = reason  # why the pod has a table
        self.compiler: PodCompiler | None = None  # None while what the kernel holds is unknown
        self.blocked: Mapping[PodConnection, TcpSocket] = {}  # the connections that are cut, but still have a socket
        self.log_error: str | None = None  # why the packets that the table copies to the agent cannot be read
        self.review_error: str | None = None  # why the last review of the pod's open flows failed
        self.last_refused_peer = -math.inf  # when the peer limit last kept it from meeting a peer
        with sandbox.namespace.entered():
            self._elements = nftables.ElementWriter(POD_TABLE)
            try:
                self._notices = SharedTableListener(sandbox.namespace, POD_TABLE, small=True)
            except OSError:
                self._elements.close()
                raise

    @property
    def inputs(self) -> PodTableInputs | None:
        """What the chains in the kernel were built from, or None while that is unknown."""
        return None if self.compiler is None else self.compiler.inputs

    @property
    def peer_count(self) -> int:
        return 0 if self.compiler is None else len(self.compiler)

    def impairments(self) -> Iterator[str]:
        """What does not work, though the rules are in force."""
        if self.log_error:
            yield f"new peers are blocked and denials are not logged, since {self.log_error}"
        if self.review_error:
            yield f"denied connections may stay open, since they cannot be reviewed: {self.review_error}"
        if trio.current_time() < self.last_refused_peer + _REFUSAL_REPORTED_FOR:
            yield "new peers are blocked, since the node's pod tables have too many with open flows"

    async def lay_out(self, inputs: PodTableInputs) -> None:
        """Bring the chains up to date, in one transaction. If that raises, the next call writes the table whole."""
        async with self._lock:
            known, self.compiler = self.compiler, None
            compiler = self._new_compiler() if known is None else known
            try:
                old = compiler.layout
                elements = element_commands(compiler.lay_out(inputs, self.blocked))
                commands = commands_between(old, compiler.layout, elements)
                with trio.CancelScope(shield=True):
                    write = partial(_write_whole, compiler.layout) if known is None else nftables.run_commands
                    await run_in_namespace(self.sandbox.namespace, partial(write, commands))
            except BaseException:
                compiler.close()
                raise
            self.compiler = compiler

    async def block(self, more: Mapping[PodConnection, TcpSocket], ended: Collection[PodConnection] = ()) -> None:
        """Block more connections, and forget those that have ended. If the kernel refuses, the table is out of step."""
        if more or ended:
            async with self._lock:
                self.blocked = {each: sock for each, sock in self.blocked.items() if each not in ended} | dict(more)
                if self.compiler is not None:
                    old = self.compiler.layout
                    self.compiler.block(self.blocked)
                    await self._write_script(commands_between(old, self.compiler.layout))

    async def written_inputs(self) -> PodTableInputs | None:
        """`inputs`, once any write that is in progress has ended."""
        async with self._lock:
            return self.inputs

    async def change(self, compute: _Compute) -> bool:
        """Apply the changes that `compute` asks of the compiler. Returns whether there were any.

        If the kernel refuses them, the table is out of step, and `compiler` is None until the next `lay_out`.
        """
        if self._lock.locked():
            await self._lock.acquire()
        else:
            self._lock.acquire_nowait()  # with no checkpoint, since a first packet waits for this
        try:
            changed, large = PodTable._write_small({self: compute})
            if large:
                await self._write_script(element_commands(large[self]))
            return bool(changed)
        finally:
            self._lock.release()

    @staticmethod
    async def change_many(computes: Mapping["PodTable", _Compute]) -> set["PodTable"]:
        """Like `change`, for many tables at once. Returns those that had changes.

        Most need no lock, since nothing else can run before they are written. The tables that are in use come last.
        """
        free = {table: compute for table, compute in computes.items() if not table._lock.locked()}
        changed, large = PodTable._write_small(free)
        with ExitStack() as locks:
            for table in large:
                table._lock.acquire_nowait()
                locks.callback(table._lock.release)
            for table, changes in large.items():
                await table._write_script(element_commands(changes))
        for table in computes.keys() - free.keys():
            if await table.change(computes[table]):
                changed.add(table)
        return changed

    @staticmethod
    def _write_small(
        computes: Mapping["PodTable", _Compute],
    ) -> tuple[set["PodTable"], dict["PodTable", ElementChanges]]:
        """Compute each table's changes. Returns the tables that have any, and the changes that need a script."""
        changed, small, large = set(), [], {}
        for table, compute in computes.items():
            if table.compiler is not None and (count := (changes := compute(table.compiler)).count()):
                changed.add(table)
                if count > nftables.MAX_CHANGED_ELEMENTS:
                    large[table] = changes
                else:
                    small.append((table._elements, changes))
        refused = write_elements(small)
        for table in changed if refused else ():
            if table._elements in refused:
                table._drop_compiler()
        return changed, large

    def is_damaged(self) -> bool:
        """Whether the table must be written whole, as after another process has changed it."""
        if self._lock.locked():
            return False
        if self._notices.take():
            self._drop_compiler()
        return self.compiler is None

    def raw_socket(self, version: int) -> socket.socket:
        """A socket that sends whole IP packets from the pod. It is kept, since making one slows a first contact."""
        if version not in self._raw_sockets:
            family = FAMILIES[version]
            self._raw_sockets[version] = self.sandbox.namespace.socket(family, socket.SOCK_RAW, socket.IPPROTO_RAW)
        return self._raw_sockets[version]

    def close(self) -> None:
        self._drop_compiler()
        for raw in self._raw_sockets.values():
            raw.close()
        self._elements.close()
        self._notices.close()

    async def _write_script(self, commands: list[str]) -> None:
        try:
            with trio.CancelScope(shield=True):
                await run_in_namespace(self.sandbox.namespace, partial(nftables.run_commands, commands))
        except (OSError, nftables.NftablesError):
            self._drop_compiler()

    def _drop_compiler(self) -> None:
        if self.compiler is not None:
            self.compiler.close()
            self.compiler = None


def has_table() -> bool:
    """Whether the calling thread's network namespace has a pod table."""
    return POD_TABLE in nftables.tables()


def remove_table() -> None:
    """Remove the pod table and its routes from the calling thread's network namespace, if it has one."""
    if has_table():
        nftables.delete_table(POD_TABLE)
        for route in _discard_routes():
            route.remove()


def _discard_routes() -> list[LoopbackRoute]:
    versions = {address.version for address in local_addresses()}
    return [
        LoopbackRoute(FAMILIES[version], DISCARD_MARK, 0xFFFF_FFFF, table=5758, priority=58) for version in versions
    ]


def _add_discard_routes() -> None:
    """Without these a denied packet is still dropped, but its sender gets an error."""
    for route in _discard_routes():
        with suppress(OSError):
            route.add()


def _write_whole(layout: Layout, commands: list[str]) -> None:
    _add_discard_routes()
    try:
        nftables.run_commands([*_clear(layout), *commands])
    except nftables.NftablesError:  # the pod has put something in the table that cannot be reused
        nftables.delete_table(POD_TABLE)
        nftables.run_commands(commands)


def _clear(wanted: Layout) -> Iterator[str]:
    """The commands that empty whatever table is there. Its base chains stay hooked, so no packet slips through."""
    yield f"add table {POD_TABLE}"
    yield f"flush table {POD_TABLE}"
    for kind, table, name in nftables.declarations("map", "set", "chain"):
        qualified = QualifiedName(table, name)
        if table != POD_TABLE or (kind == "chain" and qualified in wanted.chains):
            continue
        if not _OWN_NAME.fullmatch(name):  # the pod has chosen it, so it must not get into a script
            raise nftables.NftablesError("the table has a chain or set that is not Watchword's")
        kept = qualified in wanted.members or qualified in wanted.listed
        yield f"{'flush' if kept else 'delete'} {'chain' if kind == 'chain' else 'set'} {qualified}"
