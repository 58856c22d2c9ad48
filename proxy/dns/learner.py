"""Learning the names that a node's pods look up, and forgetting them again.

A pod is watched if it has a rule with a DNS name, or if its egress is audited. All its answers are learnt, whether or
not a rule allows their names. So the log can name a denied address, and a new rule covers what was looked up before.

An agent watches from the moment that it has synced, even before it is in charge of the node. So no answer is missed in
a hand-over: the journal has the earlier ones.
"""

import functools
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from pathlib import Path
from typing import NoReturn

import structlog
import trio

from kernel.conntrack import Conntrack
from kernel.inet import Address, address_from, text_of
from kernel.port_tap import PortTap
from policy.addresses import AddressSet
from policy.cluster import policies_of
from policy.decide import is_audited
from policy.flow import Direction
from policy.nftables.syntax import PROTOCOLS_BY_NUMBER
from policy.objects import Ref
from policy.ports import Protocol
from policy.resolvers import DnsSettings
from proxy.dns.journal import FILE_NAME, Entry, Journal
from proxy.dns.watch import PodWatch, key_of
from proxy.node_context import NodeContext
from proxy.pod_tables.flows import list_flows
from proxy.sandbox import Sandbox

# For how long one pod's answers may keep the event loop from all else.
_SECONDS_PER_TURN, _SECONDS_TO_CATCH_UP = 0.002, 0.2
# The pause after answers that change nothing, or each repeated look-up would wake the agent. No connect waits for it.
_PAUSE_AFTER_REPEATS = 0.02
_TICK, _COLLECTION_INTERVAL = 0.5, 60.0

log = structlog.get_logger()


class NameLearner:
    """Fills the cluster's `learnt_names`. `on_change` must ask for a pass, which writes them to the tables."""

    def __init__(
        self, context: NodeContext, settings: DnsSettings, run_directory: Path, on_change: Callable[[], None]
    ) -> None:
        self._context = context
        self._settings = settings
        self._names = context.cluster.learnt_names
        self._on_change = on_change
        self._journal = Journal(run_directory / FILE_NAME)
        self._is_in_charge = False
        self._has_read_journal = False  # and has yet to drop the names in it that had been dropped before
        self._ports: set[int] = set()
        self._own_node = AddressSet()
        self._nursery: trio.Nursery | None = None
        self._is_trusted = functools.cache(self._check_resolver)  # for one turn, in which the cluster does not change
        self._contested: tuple[Address, Protocol, int] | None = None  # the last resolver that had an impostor
        self.watches: dict[Ref, PodWatch] = {}
        self.failures: dict[Ref, str] = {}  # the pods that cannot be watched, with the reason
        self.journal_error: str | None = None

    def impairments(self) -> dict[Ref, str]:
        """The pods that may be denied an address which they have looked up, with the reason."""
        if self._contested and (impostor := self._settings.impostor(self._context.cluster, *self._contested)):
            reason = f"Service {impostor} has the resolver's address {self._contested[0]} as an external IP"
            return dict.fromkeys(self.watches, reason)
        recent = (ref for ref, watch in self.watches.items() if watch.has_recent_loss)
        return dict.fromkeys(recent, "it looks names up faster than the agent reads the answers") | self.failures

    def select(self, sandboxes: Collection[Sandbox], own_node: AddressSet, *, in_charge: bool) -> None:
        """Watch the pods that need it, and no others. Call it before the tables are written."""
        wanted = {sandbox.pod.ref: sandbox for sandbox in sandboxes if sandbox.pod and self._needs_names(sandbox)}
        for ref, watch in list(self.watches.items()):
            if ref not in wanted or watch.key != key_of(wanted[ref]):
                self.watches.pop(ref).reading.cancel()
                self._names.forget(ref)
        ports, failures = self._settings.ports(self._context.cluster), {}
        for ref, sandbox in wanted.items():
            watch = self.watches.get(ref) or self.watches.setdefault(ref, PodWatch(sandbox, self._is_trusted))
            watch.sandbox = sandbox
            try:
                self._tap(watch, ports, inside=self._must_tap_inside(sandbox, in_charge))
            except OSError as error:
                failures[ref] = f"its link cannot be watched: {error}"
        for ref, reason in failures.items() - self.failures.items():
            log.error("look-ups not watched", pod=str(ref), reason=reason)
        self._ports, self.failures = ports, failures

        takes_charge = in_charge and not self._is_in_charge
        if takes_charge:
            self._read_journal()
            self._has_read_journal = True
        if takes_charge or own_node != self._own_node:  # the cluster does not know all of the node's addresses
            self._names.forget_within(own_node)
        self._is_in_charge, self._own_node = in_charge, own_node
        self._keep_journal()

    def catch_up(self, pod: Ref) -> None:
        """Learn every answer that a pod has had so far. Call it before deciding one of its packets.

        If that takes too long, the pod's watch `is_behind`, and it gets only its usual turns until it is not.
        """
        if (watch := self.watches.get(pod)) and watch.tap and not watch.is_behind:
            watch.is_behind = True  # until the tap is found empty
            self._learn(watch, _SECONDS_TO_CATCH_UP)

    async def catch_up_all(self) -> None:
        """Learn every pod's waiting answers. Call it before cutting flows, since an unread answer may allow one."""
        await trio.lowlevel.checkpoint()
        for watch in list(self.watches.values()):
            if watch.tap and not watch.tap.is_empty():
                self.catch_up(watch.ref)
                await trio.lowlevel.checkpoint()

    async def run(self, task_status: trio.TaskStatus[None]) -> NoReturn:
        async with trio.open_nursery() as self._nursery:
            task_status.started()
            collect_at = trio.current_time() + _COLLECTION_INTERVAL
            while True:
                await trio.sleep(_TICK if self.watches else _TICK * 4)
                has_read_journal, self._has_read_journal = self._has_read_journal, False
                is_due = has_read_journal or trio.current_time() > collect_at
                for watch in list(self.watches.values()):
                    if is_due or self._names.is_overgrown(watch.ref):
                        await self._drop_unused(watch)
                if is_due:
                    collect_at = trio.current_time() + _COLLECTION_INTERVAL
                if has_read_journal:
                    self._journal.close()  # so that it is written anew. Otherwise it could grow with each agent
                self._names.expire(time.time())
                self._keep_journal()
                if self._names.has_changes:
                    self._on_change()

    def _needs_names(self, sandbox: Sandbox) -> bool:
        cluster = self._context.cluster
        end = cluster.endpoint(sandbox.addresses[0])
        policies = list(policies_of(cluster.policies_for(end))) if end.pod else []
        return any(each.has_domain_names for each in policies) or is_audited(end.mesh, policies, Direction.EGRESS)

    def _must_tap_inside(self, sandbox: Sandbox, in_charge: bool) -> bool:
        """A CNI that goes round the node table may go round the node's end of the link too.

        But a pod with NET_ADMIN could forge what its own end receives. An agent learns which pods have a table only
        once it is in charge.
        """
        may_have_table = sandbox.addresses[0] in self._context.with_pod_tables or not in_charge
        return may_have_table and sandbox.pod is not None and "NET_ADMIN" not in sandbox.pod.capabilities

    def _tap(self, watch: PodWatch, ports: set[int], *, inside: bool) -> None:
        assert self._nursery is not None
        if watch.tap and watch.is_inside == inside:
            if ports != self._ports:
                watch.tap.watch(ports)
            return
        tap = watch.open_tap(ports, inside=inside)
        self.catch_up(watch.ref)  # from the earlier tap, so that nothing is missed in between
        if watch.is_behind:
            watch.note_loss()
        watch.reading.cancel()
        watch.tap, watch.is_inside, watch.is_behind, watch.reading = tap, inside, False, trio.CancelScope()
        self._nursery.start_soon(self._read, watch, tap, watch.reading)

    async def _read(self, watch: PodWatch, tap: PortTap, scope: trio.CancelScope) -> None:
        try:
            with scope:
                while True:
                    await trio.lowlevel.wait_readable(tap)
                    if self._learn(watch, _SECONDS_PER_TURN) and tap.is_empty() and not self._names.has_changes:
                        await trio.sleep(_PAUSE_AFTER_REPEATS)
        finally:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(tap.close)

    def _check_resolver(self, address: Address, protocol: int, port: int) -> bool:
        cluster, known = self._context.cluster, PROTOCOLS_BY_NUMBER.get(protocol)
        if known is None or not self._settings.trusts(cluster, address, known, port):
            return False
        if self._settings.impostor(cluster, address, known, port):
            self._contested = address, known, port
            return False
        return True

    def _learn(self, watch: PodWatch, seconds: float) -> bool:
        """Read a pod's waiting packets for one turn. Returns whether they had any answer with records."""
        # Imported here, so that an agent with no pod to watch does not load the DNS library.
        from proxy.dns.answers import read_answer

        self._is_trusted.cache_clear()
        seen = set()
        for message in watch.answers(seconds):
            if (without_id := message[2:]) in seen:
                continue
            seen.add(without_id)
            try:
                found = read_answer(message)
            except Exception:
                continue
            if found:
                now = time.time()
                expiry = now + self._settings.lifetime(found.ttl)
                addresses = [address for address in found.addresses if address not in self._own_node]
                for address in addresses:
                    self._names.add(watch.ref, address, found.names, expiry, now)
                self._append(Entry(watch.key, found.names, list(map(text_of, addresses)), expiry))
        if self._names.has_changes:
            self._on_change()
        return bool(seen)

    async def _drop_unused(self, watch: PodWatch) -> None:
        """Forget the expired names of the addresses with which the pod has no flow."""
        await trio.lowlevel.checkpoint()
        if expired := set(self._names.expired_addresses(watch.ref)):
            try:
                unused = expired - await self._peers_of(watch.sandbox)
            except OSError:  # the pod has gone, or it is tried again later
                unused = set()
            self._names.drop_expired(watch.ref, unused)

    async def _peers_of(self, sandbox: Sandbox) -> set[Address]:
        def list_on_node() -> set[Address]:
            with closing(Conntrack()) as conntrack:
                return {entry.reply.source for entry in conntrack.entries(sandbox.addresses)}

        if sandbox.addresses[0] in self._context.with_pod_tables:
            return {flow.peer for flow in await list_flows(self._context, sandbox)}
        return await trio.to_thread.run_sync(list_on_node)

    def _read_journal(self) -> None:
        pods, now = {watch.key: ref for ref, watch in self.watches.items()}, time.time()
        try:
            for entry in self._journal.read():
                for address in map(address_from, entry.addresses if entry.pod in pods else ()):
                    self._names.add(pods[entry.pod], address, entry.names, entry.expiry, now)
        except OSError as error:
            log.error("learnt names lost", reason=str(error))

    def _append(self, entry: Entry) -> None:
        try:
            self._journal.append(entry)
        except OSError:
            self._journal.close()  # `_keep_journal` writes it whole, or reports why it cannot

    def _keep_journal(self) -> None:
        """Have the file open and short while this agent is in charge and has pods to watch."""
        error = None
        if not (self._is_in_charge and self.watches):
            self._journal.close()
        elif not self._journal.is_open or self._journal.is_overgrown:
            try:
                self._journal.rewrite(self._entries())
            except OSError as failure:
                error = str(failure)
        self.journal_error = error

    def _entries(self) -> Iterator[Entry]:
        for watch in self.watches.values():
            for address, name, expiry in self._names.records(watch.ref):
                yield Entry(watch.key, (name,), [text_of(address)], expiry)
