"""The proxy of one node: which pods are captured, and in what order capture goes in and comes out.

To capture a pod is to put rules in its network namespace that hold its SYNs for the proxy. Each captured pod has a
`PodProxy`. The node table lets a captured pod's tunnels through and leaves their decision to the proxy. So the table
must never take a pod for captured when it is not, and capture must always cover at least what the table assumes.
The agent keeps that true by making each change in this order:

1. `capture_pods` adds capture. It puts rules into newly enrolled pods, proves that their traffic meets those rules,
   and widens the set of held addresses. It then records which pods the table may count as captured.
2. The agent writes the node table.
3. `serve` starts the new pods' proxies. Their SYNs have waited until now, so that no tunnel meets the older table.
4. `release_pods` takes capture away. It narrows the held addresses, lets un-enrolled pods drain, removes the rules
   of those that have drained, and stops the proxies of pods that have gone.

Policy does not wait for those steps: `review` applies each change in the cluster to the open connections at once.

In a hand-over, the old agent calls `suspend`, and then `retire` if the new one took over or `resume` if it did not.
The new agent calls `inherit`. If an agent stops with no hand-over, the rules stay in the pods, so their SYNs go
unanswered until the next agent starts, and nothing leaves in plaintext. The relay process goes on carrying the open
connections, and the next agent adopts them.
"""

from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import partial

import structlog
import trio
from msgspec.structs import replace

from identity.keyring import Keyring
from kernel.inet import Address
from kernel.netns import NetworkNamespace
from kernel.nftables import NftablesError
from policy.events import Change
from policy.flow import Endpoint
from policy.objects import Pod, Ref
from proxy.capture.pod import Capture, foreign_tables, remove_rules
from proxy.capture.proof import NOT_TESTED, prove
from proxy.capture.rules import HeldAddresses
from proxy.fairness import NodeBudget
from proxy.handover_state import PodState, name_of
from proxy.links.service import RelayService
from proxy.namespace_thread import run_in_namespace
from proxy.node_context import NodeContext
from proxy.pod_proxy import PodProxy
from proxy.relay.interface import Relay
from proxy.sandbox import Sandbox

# Pods are captured in parallel, since most of a capture's time is spent waiting for the kernel's grace periods.
_MAX_PARALLEL_CAPTURES = 16

log = structlog.get_logger()


class NodeProxy:
    """Captures and releases the node's pods, and hosts their proxies and the relay that they share."""

    def __init__(
        self,
        view: NodeContext,
        keyring: Keyring,
        relay: Relay,
        commons: NodeBudget,
        service: RelayService | None = None,
    ) -> None:
        """`service` is the relay process. With none, `relay` carries every tunnel, and Python the HBONE links."""
        self._context = view
        self._keyring = keyring
        self.relay = relay
        self.service = service
        self._budget = commons
        self._nursery: trio.Nursery | None = None
        self._cleaned: set[NetworkNamespace] = set()  # known to hold no rules of an earlier agent
        self._sandboxes: dict[NetworkNamespace, Sandbox] = {}  # of the enrolled pods that have their rules
        self.workloads: dict[NetworkNamespace, PodProxy] = {}  # every pod's proxy, including those that are draining
        self.failures: dict[Ref, str] = {}  # why a pod could not be captured or released

    @property
    def unsettled(self) -> bool:
        """Whether a failure needs retrying or a drain needs finishing. No event will prompt either."""
        return bool(self.failures) or any(proxy.draining for proxy in self.workloads.values())

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        """Host the pods' proxies. Cancelling this leaves their rules, and the relay process's links, as they are."""
        async with trio.open_nursery() as self._nursery:
            await self._nursery.start(self.relay.run)
            if self.service:
                await self._nursery.start(self.service.run)
            task_status.started()
            await trio.sleep_forever()

    def review(self, change: Change) -> None:
        """Apply a change in the cluster to every pod's open connections, and wake the held SYNs that wait for one.

        Call this after every change, with no await in between, or a connection could get an outdated decision.
        """
        self._context.strangers.review(change)
        if self.service:
            self.service.review(change)
        for proxy in self.workloads.values():
            proxy.review(change)
        self._context.announce_change()

    async def capture_pods(self, sandboxes: Collection[Sandbox], held: HeldAddresses) -> None:
        """Capture every enrolled pod, and set the context's `captured` and `unproven`. Call before writing the table.

        A pod that cannot be captured is left out, and listed in `failures`.
        """
        enrolled = [(sandbox, endpoint) for sandbox in sandboxes if (endpoint := self._enrolled_endpoint(sandbox))]
        earlier_failures, failures = self.failures, {}
        captured: list[Sandbox] = []
        slots = trio.Semaphore(_MAX_PARALLEL_CAPTURES)

        async def capture(sandbox: Sandbox) -> None:
            assert sandbox.pod is not None
            ref = sandbox.pod.ref
            try:
                async with slots:
                    await self._capture(sandbox, held)
            except (OSError, NftablesError) as error:
                failures[ref] = str(error)
                if earlier_failures.get(ref) != str(error):
                    log.error("pod not enrolled", pod=str(ref), reason=str(error))
            else:
                captured.append(sandbox)

        async with trio.open_nursery() as nursery:
            identities = {endpoint.identity for _, endpoint in enrolled if endpoint.identity}
            nursery.start_soon(self._keyring.hold, identities)
            for sandbox, _ in enrolled:
                if self._is_up_to_date(sandbox, held):
                    captured.append(sandbox)
                else:
                    nursery.start_soon(capture, sandbox)
        self.failures = failures
        self._sandboxes = {sandbox.namespace: sandbox for sandbox in captured}
        unproven = (sandbox for sandbox in captured if self.workloads[sandbox.namespace].capture.unproven)
        self._context.unproven = frozenset(address for sandbox in unproven for address in sandbox.addresses)
        with_rules = frozenset(address for sandbox in captured for address in sandbox.addresses)
        self._context.captured = with_rules - self._context.unproven
        await self._adopt_links(partial(self._drain_left_behind, sandboxes, held))

    def serve(self) -> None:
        """Start the proxies of newly captured pods. Call after writing the table."""
        assert self._nursery is not None
        for proxy in self.workloads.values():
            if proxy.capture.in_force:
                proxy.start(self._nursery)
        self._context.announce_change()

    async def release_pods(self, sandboxes: Collection[Sandbox], held: HeldAddresses) -> None:
        """Drain the pods that are no longer enrolled, and drop those that are gone. Call after writing the table."""
        live = {sandbox.namespace: sandbox for sandbox in sandboxes if sandbox.pod}
        self._cleaned &= live.keys()
        for namespace in self.workloads.keys() - live.keys():
            await self.workloads.pop(namespace).stop()
        for sandbox in live.values():
            assert sandbox.pod is not None
            try:
                await self._reduce_capture(sandbox, held)
            except (OSError, NftablesError) as error:
                self.failures.setdefault(sandbox.pod.ref, str(error))

    async def check(self, workload: PodProxy) -> bool:
        """Prove a pod's capture again, and look for NAT or firewall rules of the pod's own.

        Returns True if the pod's capture rules or the node table need updating. The caller must then run
        `capture_pods` and the steps after it.
        """
        capture = workload.capture
        sandbox = self._sandboxes.get(capture.namespace)
        if sandbox is None:
            return False
        await prove(sandbox, capture)
        await self._context.background_pause.wait()
        with suppress(OSError):  # the pod has gone
            try:
                tables = await run_in_namespace(capture.namespace, foreign_tables)
            except NftablesError as error:
                tables = [f"({error})"]  # so that the pod is still reported
            earlier_tables, capture.foreign_tables = capture.foreign_tables, tables
            if not set(tables) <= set(earlier_tables):
                _log_own_rules(workload)
        table_disagrees = bool(capture.unproven) != (sandbox.addresses[0] in self._context.unproven)
        return capture.outdated or table_disagrees

    async def repair(self, workload: PodProxy) -> None:
        """Restore a pod's capture, if someone has been found to have changed it."""
        if workload.capture.damage:
            damage = sorted(workload.capture.damage)
            reset = await trio.to_thread.run_sync(workload.capture.repair)
            log.warning("pod rules restored", pod=str(workload.pod.ref), changed=damage, connections_reset=reset)

    async def suspend(self, *, with_tunnels: bool) -> list[PodState]:
        """Stop, and give up what can go on in another process. `resume` or `retire` must follow."""
        proxies = [proxy for proxy in self.workloads.values() if proxy.capture.in_force]
        # Every pod settles before any stops, since one pod's connection may be waiting for another's answer.
        for step in (PodProxy.settle, PodProxy.stop_work):
            async with trio.open_nursery() as nursery:
                for proxy in proxies:
                    nursery.start_soon(step, proxy)
        return [proxy.suspend(with_tunnels=with_tunnels) for proxy in proxies]

    async def resume(self, estates: list[PodState]) -> None:
        """Give each pod's state to its proxy, and start that again."""
        assert self._nursery is not None
        by_inode = {namespace.inode: proxy for namespace, proxy in self.workloads.items()}
        async with trio.open_nursery() as nursery:
            for state in estates:
                nursery.start_soon(by_inode[state.network_namespace].resume, state, self._nursery)

    async def inherit(self, estates: list[PodState], sandboxes: Collection[Sandbox]) -> None:
        """Take over the pods that another agent has suspended. Its table and rules are in force, so nothing waits."""
        by_inode = {sandbox.namespace.inode: sandbox for sandbox in sandboxes}
        inherited, captured = [], set[Address]()
        for state in estates:
            sandbox = by_inode.get(state.network_namespace)
            try:
                if not (sandbox and sandbox.pod and name_of(sandbox.pod) == state.pod):
                    raise LookupError("it is not known to run on this node")
                capture = Capture(sandbox.namespace, sandbox.addresses, state.capture)
            except (OSError, LookupError) as error:
                log.warning("pod not taken over", pod=f"{state.pod.namespace}/{state.pod.name}", reason=str(error))
                state.close()
            else:
                self.workloads[sandbox.namespace] = self._new_proxy(sandbox.pod, capture)
                inherited.append(state)
                captured.update(sandbox.addresses if self._enrolled_endpoint(sandbox) else ())
        # No capture has been proven yet. That is safe: `capture_pods` proves each before any table is written.
        self._context.captured = frozenset(captured)
        await self._adopt_links()
        await self.resume(inherited)

    def retire(self, *, links_move: bool = False) -> None:
        """Drain what is left here, because another agent has taken over. With `links_move`, its relay takes ours."""
        for proxy in self.workloads.values():
            proxy.retire(links_move=links_move)
        if self.service and not links_move:
            self.service.retire()

    async def flush(self, namespace: NetworkNamespace) -> None:
        """Before a pod is removed, give its peers a moment to take the last bytes that it has sent."""
        proxy = self.workloads.get(namespace)
        if proxy and proxy.relayed:
            await proxy.relayed.flush()

    def tunnel_count(self) -> int:
        """How many tunnels and HBONE links are open."""
        return sum(proxy.tunnel_count() for proxy in self.workloads.values())

    async def _adopt_links(self, prepare: Callable[[int], Awaitable[None]] | None = None) -> None:
        """Take charge of the links that relays on this node have, if that has yet to be done.

        `prepare` is first called for each network namespace that has links and no proxy.
        """
        if not (self.service and self.service.must_adopt):
            return
        async with self.service.adopting() as links:
            orphaned = {listed.terms.pod for _, listed in links} - {namespace.inode for namespace in self.workloads}
            for inode in orphaned:
                if prepare:
                    await prepare(inode)
            by_inode = {namespace.inode: proxy.relayed for namespace, proxy in self.workloads.items()}
            for worker, listed in links:
                if (relayed := by_inode.get(listed.terms.pod)) and not worker.is_lost:
                    relayed.adopt(worker, listed)
        if links:
            log.info("links adopted", links=len(links), connections=sum(listed.connections for _, listed in links))

    async def _drain_left_behind(self, sandboxes: Collection[Sandbox], held: HeldAddresses, inode: int) -> None:
        """Give a proxy to a pod that was un-enrolled, and was still draining when the last agent stopped."""
        for sandbox in sandboxes:
            if sandbox.namespace.inode == inode and sandbox.pod and not self._enrolled_endpoint(sandbox):
                with suppress(OSError, NftablesError):  # its links are then reset
                    proxy = self._new_proxy(sandbox.pod, Capture(sandbox.namespace, sandbox.addresses))
                    self.workloads[sandbox.namespace] = proxy
                    await _apply_rules(proxy.capture, held, holding=False)

    def _new_proxy(self, pod: Pod, capture: Capture) -> PodProxy:
        capture.beside_ztunnel = self._is_beside_ztunnel(pod)
        return PodProxy(pod, capture, self._context, self._keyring, self.relay, self._budget, self.service)

    def _enrolled_endpoint(self, sandbox: Sandbox) -> Endpoint | None:
        """The pod as policy sees it, if it is enrolled and still owns its address."""
        endpoint = self._context.cluster.endpoint(sandbox.addresses[0])
        return endpoint if sandbox.pod and endpoint.pod == sandbox.pod and endpoint.enrolled else None

    def _is_up_to_date(self, sandbox: Sandbox, held: HeldAddresses) -> bool:
        """Whether this very pod is captured already, with the rules that it would be given."""
        proxy = self.workloads.get(sandbox.namespace)
        if not (proxy and sandbox.pod and proxy.capture.rules) or proxy.capture.beyond_repair:
            return False
        return (
            proxy.pod.instance == sandbox.pod.instance
            and proxy.capture.rules.holding
            and proxy.capture.rules.held == held
            and proxy.capture.beside_ztunnel == self._is_beside_ztunnel(sandbox.pod)
            and not proxy.capture.outdated
        )

    def _is_beside_ztunnel(self, pod: Pod) -> bool:
        """Istio writes its rules before its annotation, so a cluster that is known to have it does not wait."""
        return pod.istio_redirected or self._context.cluster.federation.ambient is not None

    async def _capture(self, sandbox: Sandbox, held: HeldAddresses) -> None:
        """Give one enrolled pod a proxy and rules, or update the rules that it has."""
        assert sandbox.pod is not None
        # An earlier proxy in the same network namespace has its sockets there, and must close them first.
        for namespace, earlier in list(self.workloads.items()):
            same = (namespace, earlier.pod.instance) == (sandbox.namespace, sandbox.pod.instance)
            if namespace.inode == sandbox.namespace.inode and not same:
                await self.workloads.pop(namespace).stop()

        proxy = self.workloads.get(sandbox.namespace)
        if proxy is None:
            self._budget.budget.require_room_for_pod()
            proxy = self._new_proxy(sandbox.pod, Capture(sandbox.namespace, sandbox.addresses))
            self.workloads[sandbox.namespace] = proxy
        proxy.capture.beside_ztunnel = self._is_beside_ztunnel(sandbox.pod)
        await self.repair(proxy)

        # The table in force may rely on the pod addresses that were held so far, so those stay until `release_pods`.
        earlier_rules = proxy.capture.rules
        widened = replace(held, pods=held.pods | earlier_rules.held.pods) if earlier_rules else held
        await _apply_rules(proxy.capture, widened, holding=True)

        if earlier_rules is None or not earlier_rules.holding:
            if sandbox.interface:
                proxy.capture.unproven = NOT_TESTED
                await prove(sandbox, proxy.capture)
            _log_enrolment(proxy)

    async def _reduce_capture(self, sandbox: Sandbox, held: HeldAddresses) -> None:
        """Hold no more of one pod's SYNs than it needs. Remove its rules once it is un-enrolled and has drained."""
        proxy = self.workloads.get(sandbox.namespace)
        enrolled = self._enrolled_endpoint(sandbox) is not None
        if sandbox.pod and proxy and proxy.capture.in_force:
            proxy.capture.beside_ztunnel = self._is_beside_ztunnel(sandbox.pod)
            if proxy.capture.beyond_repair and not enrolled:
                await self.repair(proxy)
            await _apply_rules(proxy.capture, held, holding=enrolled)
        if enrolled or (proxy and proxy.capture.rules and not proxy.drained):
            return

        # A pod with no proxy is cleaned too, once, since an earlier agent may have left rules in it.
        if proxy or sandbox.namespace not in self._cleaned:
            await trio.to_thread.run_sync(remove_rules, sandbox.namespace)
            self._cleaned.add(sandbox.namespace)
        if proxy:
            await self.workloads.pop(sandbox.namespace).stop()
            log.info("pod released", pod=str(proxy.pod.ref))


async def _apply_rules(capture: Capture, held: HeldAddresses, *, holding: bool) -> None:
    """Write a pod's capture rules, unless it has these already."""
    if capture.rules is None or capture.outdated or (capture.rules.held, capture.rules.holding) != (held, holding):
        await trio.to_thread.run_sync(partial(capture.apply, held, holding=holding))


def _log_enrolment(proxy: PodProxy) -> None:
    log.info("pod enrolled", pod=str(proxy.pod.ref), plaintext_connections=proxy.capture.plaintext_connections())
    if proxy.capture.foreign_tables:
        _log_own_rules(proxy)


def _log_own_rules(proxy: PodProxy) -> None:
    reason = "its own NAT or firewall rules also see proxied connections on loopback, and may misjudge them"
    if proxy.capture.rules and not proxy.capture.rules.may_edit_packets:
        reason += "; in a user namespace, containers behind its NAT get no TCP with pods or Services"
    log.warning("pod has its own rules", pod=str(proxy.pod.ref), tables=proxy.capture.foreign_tables, reason=reason)
