"""The faults, and their schedule. One that opens no window may make nothing fail."""

import os
import random
import signal
from contextlib import suppress
from functools import partial

import trio

from soak import cluster
from soak.cluster import ALLOWED, LEAF_SECONDS, Cluster, GuestPolicy, Route
from soak.ledger import Harm, Ledger
from soak.processes import agent_pid, is_ready, relay_pids
from soak.roots import Roots
from soak.traffic import Traffic
from watchword.errors import WatchwordError
from watchword.lab.client import Lab

_REST = (1.0, 3.0)  # between two faults
_PARTITION = (2.0, 8.0)
_STALL = (4.0, 10.0)
_RECOVERY = 5.0  # from the end of an overload's cause until connects work again
_PROOF_OF_RECOVERY = 3.0  # for which the impatient client then goes on, and must be served
_BRIEF_OUTAGE = 5.0
# A leaf is renewed at 45 to 55% of its life. The odd seconds are for rounding, and for the keyring to look.
_LEAST_LEAF_LEFT = 0.45 * LEAF_SECONDS - 1.5
_ALL_LEAVES_RENEWED = 0.55 * LEAF_SECONDS + 2
_SIGNER_RETRIED = 9.0  # the keyring tries again at least every 8 s
_CA_NOTICED = 2.0
_RELAY_REPLACED, _POLL_INTERVAL = 10.0, 0.1
_CUT_TIME = 1.0  # from a denial to the end of the connections that it covers


class Faults:
    def __init__(self, lab: Lab, ledger: Ledger, traffic: Traffic, seed: int) -> None:
        self._lab = lab
        self._ledger = ledger
        self._traffic = traffic
        self._random = random.Random(seed)
        self._roots = Roots()
        self.cluster = Cluster()

    async def set_up(self) -> None:
        await self._publish_roots()
        await self.apply()

    async def apply(self) -> None:
        await trio.to_thread.run_sync(self._lab.apply, self.cluster.documents())

    async def end_relay(self, node: str) -> None:
        """Kill the node's relay, and wait until its agent has started another."""
        killed = await trio.to_thread.run_sync(relay_pids, self._lab, node)
        for pid in killed:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

        def is_replaced() -> bool:
            return bool(relay_pids(self._lab, node) - killed) and is_ready(self._lab, node)

        with trio.move_on_after(_RELAY_REPLACED):
            while not await trio.to_thread.run_sync(is_replaced):  # noqa: ASYNC110 (no event crosses processes)
                await trio.sleep(_POLL_INTERVAL)
            return
        raise WatchwordError(f"the agent of {node} has not replaced its killed relay")

    async def inflict(self, seconds: float) -> None:
        """Deal from a shuffled deck, so that every fault comes up in each round of about four minutes."""
        deck = [
            *[self._hand_over, self._replace_pod, self._change_policy] * 5,
            *[self._kill_agent, self._partition, self._overload] * 2,
            self._kill_relay,
            self._rotate_root,
            self._stop_signer_briefly,
            self._stop_signer_until_leaves_expire,
        ]
        end = trio.current_time() + seconds
        while True:
            for fault in self._random.sample(deck, len(deck)):
                await trio.sleep(self._random.uniform(*_REST))
                if trio.current_time() > end:
                    return
                await fault()

    async def _hand_over(self) -> None:
        node = self._random.choice(cluster.RESTARTED_NODES)
        self._announce("hand-over", node)
        await trio.to_thread.run_sync(self._lab.restart_agent, node)

    async def _kill_agent(self) -> None:
        node = self._random.choice(cluster.RESTARTED_NODES)
        self._announce("agent killed", node)
        await trio.to_thread.run_sync(partial(self._lab.restart_agent, node, kill=True))

    async def _kill_relay(self) -> None:
        node = self._random.choice(cluster.RESTARTED_NODES)
        self._announce("relay killed", node)
        routes = [each for each in ALLOWED if node in (each.source.node, each.destination.node)]
        with self._ledger.window("relay killed", Harm.CONNECTIONS, routes):
            await self.end_relay(node)

    async def _partition(self) -> None:
        node, seconds = self._random.choice(cluster.NODES), self._random.uniform(*_PARTITION)
        self._announce("partition", f"{node} for {seconds:.1f} s")
        routes = [each for each in ALLOWED if (each.source.node == node) != (each.destination.node == node)]
        with self._ledger.window("partition", Harm.STEPS, routes):
            await self._cut_off(node, seconds)

    async def _overload(self) -> None:
        """An impatient client keeps connecting while one of its two agents is stalled, or the two are cut off."""
        # The node whose growth is measured is left out, since a burst of open connections would look like a leak.
        nodes = {*cluster.RESTARTED_NODES}
        route = self._random.choice([each for each in ALLOWED if {each.source.node, each.destination.node} == nodes])
        client, server, seconds = route.source.node, route.destination.node, self._random.uniform(*_STALL)
        node, cause, how = self._random.choice(
            [(server, self._stall, "stalled"), (client, self._stall, "stalled"), (server, self._cut_off, "cut off")]
        )
        self._announce("overload", f"{route}, with {node} {how} for {seconds:.1f} s")
        routes = [each for each in ALLOWED if node in (each.source.node, each.destination.node)]
        harm = Harm.CONNECTS if how == "stalled" else Harm.STEPS  # open connections do not need the agent
        enough = trio.Event()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._traffic.keep_retrying, route, enough)
            with self._ledger.window("overload", harm, routes):
                await cause(node, seconds)
            with self._ledger.window("recovery", Harm.CONNECTS, [route]):
                await trio.sleep(_RECOVERY)
            await trio.sleep(_PROOF_OF_RECOVERY)
            enough.set()

    async def _stall(self, node: str, seconds: float) -> None:
        agent = await trio.to_thread.run_sync(agent_pid, self._lab, node)
        os.kill(agent, signal.SIGSTOP)
        try:
            await trio.sleep(seconds)
        finally:
            os.kill(agent, signal.SIGCONT)

    async def _cut_off(self, node: str, seconds: float) -> None:
        await trio.to_thread.run_sync(self._lab.partition, node)
        await trio.sleep(seconds)
        await trio.to_thread.run_sync(self._lab.partition)

    async def _stop_signer_briefly(self) -> None:
        self._announce("brief signer outage", f"{_BRIEF_OUTAGE:.0f} s")
        await trio.to_thread.run_sync(self._lab.replace_authority, b"")
        await trio.sleep(_BRIEF_OUTAGE)
        await self._publish_roots()
        await trio.sleep(_SIGNER_RETRIED)

    async def _stop_signer_until_leaves_expire(self) -> None:
        self._announce("long signer outage", f"{LEAF_SECONDS} s")
        await trio.to_thread.run_sync(self._lab.replace_authority, b"")
        await trio.sleep(_LEAST_LEAF_LEFT)
        with self._ledger.window("long signer outage", Harm.CONNECTS, ALLOWED):
            await trio.sleep(LEAF_SECONDS - _LEAST_LEAF_LEFT)
            await self._publish_roots()
            await trio.sleep(_SIGNER_RETRIED)

    async def _rotate_root(self) -> None:
        self._announce("root rotation", "trust the new root")
        self._roots.trust_another()
        await self._publish_roots()
        await trio.sleep(_CA_NOTICED)
        self._ledger.say("  sign with the new root")
        self._roots.sign_with_the_other()
        await self._publish_roots()
        renewed_at = trio.current_time() + _ALL_LEAVES_RENEWED
        await self._hand_over()  # while leaves of both roots are about
        await trio.sleep_until(renewed_at)
        self._ledger.say("  retire the old root")
        self._roots.retire_the_other()
        await self._publish_roots()

    async def _replace_pod(self) -> None:
        """The new pod has the old one's address, and must inherit neither its rights nor its tunnels."""
        visitor, account = self._random.choice(cluster.VISITORS), self._random.choice(("client", "stranger"))
        self._announce("pod replacement", f"{visitor} as {account}")
        self.cluster.replace_visitor(visitor, account)
        await self.apply()
        if account == "client":
            self._traffic.barred.discard(visitor.address)
        else:
            self._traffic.barred.add(visitor.address)
        probe = self._traffic.converse if account == "client" else self._traffic.trespass
        async with trio.open_nursery() as serving:
            await serving.start(self._traffic.serve, visitor)
            async with trio.open_nursery() as probes:
                for client, server in zip(cluster.CLIENTS, cluster.SERVERS, strict=True):
                    probes.start_soon(probe, Route(visitor, server))
                    probes.start_soon(self._traffic.converse, Route(client, visitor))
            serving.cancel_scope.cancel()

    async def _change_policy(self) -> None:
        route = Route(self._random.choice(cluster.GUESTS), self._random.choice(cluster.SERVERS))
        denial = self._random.choice([each for each in GuestPolicy if each is not GuestPolicy.ALLOW])
        self._announce("policy change", f"{route} is allowed, then stopped by {denial.value}")

        async def revoke() -> None:
            self.cluster.guest_policy = denial
            await self.apply()
            self._traffic.barred.add(route.source.address)
            probes.start_soon(self._traffic.trespass, route)
            await trio.sleep(_CUT_TIME)

        self._traffic.barred.discard(route.source.address)
        self.cluster.guest_policy = GuestPolicy.ALLOW
        await self.apply()
        async with trio.open_nursery() as probes:
            await self._traffic.outstay(route, revoke)

    async def _publish_roots(self) -> None:
        await trio.to_thread.run_sync(self._lab.replace_authority, self._roots.to_pem())

    def _announce(self, fault: str, detail: str) -> None:
        self._ledger.work[f"faults: {fault}"] += 1
        self._ledger.say(f"{fault}: {detail}")
