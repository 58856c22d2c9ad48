"""The proxy of one captured pod."""

import trio

from identity.keyring import Keyring
from policy.events import Change
from policy.flow import Direction
from policy.objects import Pod
from proxy.balancer import Balancer
from proxy.capture.dial import Dialler
from proxy.capture.hold import Holder
from proxy.capture.pod import Capture
from proxy.inbound import Inbound
from proxy.judge import Judge
from proxy.outbound import Outbound
from proxy.relay.interface import Relay
from proxy.tunnel import ClientTunnel, Tunnels
from proxy.view import View

_PRUNE_INTERVAL = 1.0


class Workload:
    def __init__(self, pod: Pod, capture: Capture, view: View, keyring: Keyring, relay: Relay) -> None:
        self.pod = pod
        self.capture = capture
        self._view = view
        self._keyring = keyring
        self.tunnels = Tunnels(relay)
        self._judges = {direction: Judge(view, pod, direction) for direction in Direction}
        self._balancer = Balancer(view)
        dialler = Dialler(capture)
        self._outbound = Outbound(view, keyring, self._judges[Direction.EGRESS], dialler, self.tunnels, self._balancer)
        self._inbound = Inbound(view, keyring, self._judges[Direction.INGRESS], dialler, self.tunnels)
        self._holder = Holder(capture, self._outbound.handle, self._inbound.handle)
        self._scope = trio.CancelScope()
        self._stopped: trio.Event | None = None

    @property
    def draining(self) -> bool:
        return self.capture.rules is not None and not self.capture.rules.holding

    @property
    def drained(self) -> bool:
        return self.draining and not (self._holder.tasks or self.tunnels.live or self.capture.has_undelivered_bytes())

    def start(self, nursery: trio.Nursery) -> None:
        if self._stopped is None:
            self._stopped = trio.Event()
            nursery.start_soon(self._run, self._stopped)

    def review(self, change: Change) -> None:
        self._balancer.forget()
        for judge in self._judges.values():
            judge.review(change)

    async def stop(self) -> None:
        """Reset what is still open, and let go of the pod. Its rules stay."""
        self._scope.cancel()
        if self._stopped is not None:
            await self._stopped.wait()
        self.capture.close()

    async def _run(self, stopped: trio.Event) -> None:
        try:
            with self._scope:
                async with trio.open_nursery() as nursery:
                    await nursery.start(self._inbound.run)
                    nursery.start_soon(self._holder.run)
                    while True:
                        await trio.sleep(_PRUNE_INTERVAL)
                        self._outbound.pool.prune(self._is_wanted)
                        self._end_untrusted()
        finally:
            self._outbound.pool.prune(lambda _: False)
            self.tunnels.abort_all()
            stopped.set()

    def _end_untrusted(self) -> None:
        if not all(map(self._keyring.trusts, self.tunnels.peer_roots)):
            for judge in self._judges.values():
                judge.end_untrusted(self._keyring.trusts)
            self.tunnels.peer_roots = {tunnel.peer_root for tunnel in self.tunnels.live}

    def _is_wanted(self, tunnel: ClientTunnel) -> bool:
        destination = tunnel.flow.destination
        now = self._view.cluster.endpoint(destination.address)
        same_peer = now.enrolled and now.has_owner_of(destination) and self._keyring.trusts(tunnel.peer_root)
        return same_peer and not self.draining
