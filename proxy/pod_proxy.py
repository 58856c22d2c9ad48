"""The proxy of one captured pod: its parts, its tasks, and its life from start to stop.

`SynHolder` reads the pod's held SYNs, and runs `Outbound.handle` or `Inbound.handle` for each. Those ask the pod's two
`Authorizer`s, and give the connections that they set up to a tunnel, an HBONE link or the plaintext relay.

An open connection can be cut in two ways from here. `review` runs at once after each change in the cluster, and cuts
what policy now denies: authorizer.py follows that step by step. Housekeeping runs every second, and cuts the tunnels
whose root has left the cluster's trust bundle.

A proxy is in one of these states:

    serving     after `start` or `resume`
    suspended   for a hand-over, after `settle`, `stop_work` and `suspend`. `resume` or `retire` follows
    draining    the pod has been un-enrolled, or another agent has it. Open connections go on, and idle tunnels close
    stopped     after `stop`, which resets whatever is still open
"""

import itertools
import math
import random
from contextlib import nullcontext

import trio

from identity.keyring import Keyring
from policy.events import Change
from policy.flow import Direction, Flow
from policy.objects import Pod
from proxy.authorizer import Authorizer
from proxy.balancer import Balancer
from proxy.capture.dial import Dialler
from proxy.capture.hold import SynHolder
from proxy.capture.marks import ALL_MARKS
from proxy.capture.pod import Capture
from proxy.fairness import NodeBudget, PodBudget
from proxy.half_closed import keep_half_closed
from proxy.handover_state import PodState
from proxy.hbone.client import HboneOutbound
from proxy.hbone.links import HboneLinks
from proxy.hbone.server import HboneInbound
from proxy.inbound import Inbound
from proxy.links.hbone import RelayedHboneInbound, RelayedHboneOutbound
from proxy.links.pod_links import PodLinks
from proxy.links.service import RelayService
from proxy.node_context import NodeContext
from proxy.outbound import Outbound
from proxy.pod_handover import PodHandOver
from proxy.relay.interface import Relay
from proxy.relay.plaintext import PlaintextRelay
from proxy.tunnels.deadlines import Deadlines
from proxy.tunnels.tunnel import ClientTunnel, Tunnels

_HOUSEKEEPING_INTERVAL = 1.0
# Each pod's housekeeping runs in one of this many slots of the interval, so that not all stall the event loop at once.
_HOUSEKEEPING_SLOTS = 10
_ROUNDS_PER_DEADLINE_SWEEP = 5
_PULL_TIME = 10.0


class PodProxy:
    """Everything that the proxy has and runs for one captured pod."""

    def __init__(
        self,
        pod: Pod,
        capture: Capture,
        view: NodeContext,
        keyring: Keyring,
        relay: Relay,
        commons: NodeBudget,
        service: RelayService | None = None,
    ) -> None:
        context, node_budget = view, commons
        self.pod = pod
        self.capture = capture
        self._context = context
        self._keyring = keyring
        self._budgets = {direction: PodBudget(node_budget) for direction in Direction}
        self._authorizers = {direction: Authorizer(context, pod, direction) for direction in Direction}
        self._balancer = Balancer(context)

        # What carries open connections: the relay process, or else one of the three in this process.
        self.tunnels = Tunnels(relay, self._budgets, context.meter)
        self.links = HboneLinks(context, keyring, node_budget)
        self._plaintext = PlaintextRelay(self._budgets[Direction.EGRESS].count)
        self.relayed: PodLinks | None = None
        if service:
            budgets, count = {False: self._budgets, True: self.links.shares}, self.tunnels.add_traffic
            self.relayed = PodLinks(service, context, keyring, pod, capture, self._authorizers, budgets, count)

        # What sets new connections up.
        dialler = Dialler(capture)
        egress, ingress = self._authorizers[Direction.EGRESS], self._authorizers[Direction.INGRESS]
        if self.relayed:
            hbone_outbound: HboneOutbound = RelayedHboneOutbound(egress, dialler, self.links, self.relayed)
            hbone_inbound: HboneInbound = RelayedHboneInbound(context, ingress, dialler, self.links, self.relayed)
        else:
            hbone_outbound = HboneOutbound(egress, dialler, self.links)
            hbone_inbound = HboneInbound(context, ingress, dialler, self.links)
        self._outbound = Outbound(
            context,
            keyring,
            egress,
            dialler,
            self.tunnels,
            self._plaintext,
            self._balancer,
            hbone_outbound,
            self.relayed,
        )
        self._inbound = Inbound(context, keyring, ingress, dialler, self.tunnels, hbone_inbound, self.relayed)
        self._holder = SynHolder(capture, self._outbound.handle, self._inbound.handle, node_budget, context.meter)

        self._handover = PodHandOver(
            context=context,
            keyring=keyring,
            authorizers=self._authorizers,
            holder=self._holder,
            balancer=self._balancer,
            outbound=self._outbound,
            inbound=self._inbound,
            tunnels=self.tunnels,
            plaintext=self._plaintext,
        )
        self._housekeeping_scope: trio.CancelScope | None = None  # None until the proxy has started
        self._work_scope = trio.CancelScope()
        self._work_running = trio.Lock()  # held by `_work`, so that `stop_work` can wait for it to end
        self._retired = False
        self._keeps_links_until = -math.inf

    @property
    def draining(self) -> bool:
        """Whether the proxy only finishes what is open, because the pod is un-enrolled or another agent has it."""
        return self._retired or (self.capture.rules is not None and not self.capture.rules.holding)

    @property
    def drained(self) -> bool:
        """Whether the proxy is draining and has nothing left, so that it can stop without breaking a connection."""
        busy = self._holder.tasks or self._plaintext.live or self.tunnel_count()
        return self.draining and not (busy or self.capture.has_proxied_sockets())

    def tunnel_count(self) -> int:
        """How many tunnels and HBONE links are open. Each plaintext connection in the relay process counts as one."""
        relayed = len(self.relayed.live) + len(self.relayed.plaintext.live) if self.relayed else 0
        return len(self.tunnels.live) + len(self.links.live) + relayed

    def has_connections(self) -> bool:
        """Whether any is being carried, in this process or in the relay's."""
        relayed = self.relayed and (self.relayed.plaintext.live or any(link.connections for link in self.relayed.live))
        return bool(relayed or self.links.live or self._plaintext.live or any(each.busy for each in self.tunnels.live))

    def start(self, nursery: trio.Nursery) -> None:
        """Start serving the pod's held SYNs. A second call does nothing."""
        if self._housekeeping_scope is None:
            self._start_housekeeping(nursery)
            nursery.start_soon(self._work, self._work_scope)

    def review(self, change: Change) -> None:
        """After a change in the cluster, drop what was cached, and cut the open connections that must not go on."""
        self._balancer.forget()
        if change.policies:  # this covers the federated trust domains too
            self.links.review()
            if self.relayed:
                self.relayed.review_trust()
        for authorizer in self._authorizers.values():
            authorizer.review(change)

    def carried_flows(self) -> list[tuple[Flow, Direction]]:
        """The flows that have a connection open in a tunnel or on a link. One may come more than once."""
        guards = ((guard, direction) for direction, each in self._authorizers.items() for guard in each.guards.active())
        return [(guard.flow, direction) for guard, direction in guards if guard.is_carrying]

    async def stop(self) -> None:
        """Reset what is still open, and close the proxy's sockets in the pod. The pod's capture rules stay."""
        if self._housekeeping_scope:
            self._housekeeping_scope.cancel()
        await self.stop_work()
        self._reset_connections()
        self.capture.close()
        for budget in (*self._budgets.values(), *self.links.shares.values()):
            budget.close()

    async def settle(self) -> None:
        """Stop reading new SYNs, and give the connections that are being set up a moment to finish."""
        await self._holder.settle()

    async def stop_work(self) -> None:
        """Stop `_work`, and wait until it has. Tunnels and links go on carrying, but tunnels' requests are deferred."""
        self._work_scope.cancel()
        async with self._work_running:
            pass

    def suspend(self, *, with_tunnels: bool) -> PodState:
        """After `stop_work`, give up everything that can go on in another process."""
        return self._handover.export(self.pod, self.capture, with_tunnels=with_tunnels)

    async def resume(self, estate: PodState, nursery: trio.Nursery) -> None:
        """Go on from where this proxy, or another agent's, was suspended. Every tunnel is decided again."""
        if self._housekeeping_scope is None:
            self._start_housekeeping(nursery)
        self._work_scope = trio.CancelScope()
        self._handover.import_before_start(estate)
        await nursery.start(self._work, self._work_scope)
        self._handover.import_connections(estate)

    def retire(self, *, links_move: bool = False) -> None:
        """Drain, because another agent has the pod. Tunnels and links that stay here end with their connections.

        With `links_move`, that agent's relay is about to pull the links of this one's, so they are left as they are.
        """
        self._retired = True
        if links_move:
            self._keeps_links_until = trio.current_time() + _PULL_TIME
        elif self.relayed:
            self.relayed.drain()
        self._inbound.retire()
        self.links.drain()
        self.tunnels.close_idle()

    async def _work(
        self, scope: trio.CancelScope, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        """Run the tasks that a hand-over must stop: those that set connections up, and the plaintext relay."""
        with scope:
            attached = self.relayed.attached(self._holder) if self.relayed else nullcontext()
            async with self._work_running, attached as forwarded, trio.open_nursery() as nursery:
                await nursery.start(self._plaintext.run)
                await nursery.start(self._inbound.run)
                nursery.start_soon(
                    keep_half_closed, self._context, self.capture.namespace, lambda entry: entry.mark in ALL_MARKS
                )
                task_status.started()
                await self._holder.run(forwarded)

    def _start_housekeeping(self, nursery: trio.Nursery) -> None:
        self.links.nursery = nursery  # not the nursery of `_work`, since links must outlast a hand-over
        self._housekeeping_scope = trio.CancelScope()
        nursery.start_soon(self._housekeep, self._housekeeping_scope)

    async def _housekeep(self, scope: trio.CancelScope) -> None:
        deadlines = Deadlines()
        with scope:
            await trio.sleep(_HOUSEKEEPING_INTERVAL * random.randint(1, _HOUSEKEEPING_SLOTS) / _HOUSEKEEPING_SLOTS)
            for round_number in itertools.count():
                self._outbound.pool.prune(self._is_worth_keeping)
                self._cut_untrusted()
                if self.draining:
                    self.links.drain()
                if self.relayed:
                    self.relayed.housekeep(draining=self.draining and trio.current_time() > self._keeps_links_until)
                self.links.housekeep()
                # Idle tunnels count against the pod's quota, so they make way when something has been refused.
                if self._retired or any(budget.ran_short for budget in self._budgets.values()):
                    self.tunnels.close_idle()
                    for budget in self._budgets.values():
                        budget.ran_short = False
                if round_number % _ROUNDS_PER_DEADLINE_SWEEP == 0:
                    deadlines.sweep(self.tunnels.live)
                await trio.sleep(_HOUSEKEEPING_INTERVAL)

    def _is_worth_keeping(self, tunnel: ClientTunnel) -> bool:
        """Whether a new connection could still use this idle tunnel."""
        dialled = tunnel.flow.destination
        current = self._context.cluster.endpoint(dialled.address)
        same_peer = current.enrolled and current.has_owner_of(dialled)
        return same_peer and self._keyring.trusts(tunnel.peer_root) and not self.draining

    def _cut_untrusted(self) -> None:
        """Cut the tunnels whose root has left the trust bundle. There are few roots, so those are checked first."""
        if not all(map(self._keyring.honours, self.tunnels.peer_roots)):
            for authorizer in self._authorizers.values():
                authorizer.revoke_untrusted(self._keyring.honours)
            self.tunnels.peer_roots = {tunnel.peer_root for tunnel in self.tunnels.live}

    def _reset_connections(self) -> None:
        self.tunnels.close_idle()
        self.tunnels.abort_all()
        self.links.abort()
        if self.relayed:
            self.relayed.reset()
        for sockets in self._plaintext.take_all():
            for side in sockets:
                side.socket.close()
