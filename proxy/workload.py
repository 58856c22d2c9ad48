"""The proxy of one captured pod."""

import trio

from identity.keyring import Keyring
from policy.flow import Direction, Endpoint
from policy.objects import Pod
from proxy.balancer import Balancer
from proxy.capture.dial import Dialler
from proxy.capture.hold import Holder
from proxy.capture.pod import Capture
from proxy.inbound import Inbound
from proxy.judge import Judge
from proxy.outbound import Outbound
from proxy.pool import Pool
from proxy.tunnel import ClientTunnel
from proxy.view import View

_PRUNE_INTERVAL = 1.0


class Workload:
    def __init__(self, pod: Pod, capture: Capture, view: View, keyring: Keyring) -> None:
        self.pod = pod
        self.capture = capture
        self._view = view
        self._keyring = keyring
        self._pool = Pool()
        self._judges = {direction: Judge(view, pod, direction) for direction in Direction}
        self._balancer = Balancer(view)
        dialler = Dialler(capture)
        outbound = Outbound(view, keyring, self._judges[Direction.EGRESS], dialler, self._pool, self._balancer)
        inbound = Inbound(view, keyring, self._judges[Direction.INGRESS], dialler)
        self._holder = Holder(capture, outbound.handle, inbound.handle)
        self._scope = trio.CancelScope()
        self._stopped: trio.Event | None = None

    @property
    def draining(self) -> bool:
        return self.capture.rules is not None and not self.capture.rules.holding

    @property
    def drained(self) -> bool:
        return self.draining and not self._holder.tasks and not self.capture.has_undelivered_bytes()

    def start(self, nursery: trio.Nursery) -> None:
        if self._stopped is None:
            self._stopped = trio.Event()
            nursery.start_soon(self._run, self._stopped)

    def review(self) -> None:
        self._balancer.forget()
        for judge in self._judges.values():
            judge.review()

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
                    nursery.start_soon(self._holder.run)
                    while True:
                        await trio.sleep(_PRUNE_INTERVAL)
                        self._pool.prune(self._is_wanted)
                        for judge in self._judges.values():
                            judge.end_untrusted(self._keyring.trusts)
        finally:
            self._pool.prune(lambda *_: False)
            stopped.set()

    def _is_wanted(self, destination: Endpoint, tunnel: ClientTunnel) -> bool:
        now = self._view.cluster.endpoint(destination.address)
        same_peer = now.enrolled and now.has_owner_of(destination) and self._keyring.trusts(tunnel.peer_root)
        return same_peer and not self.draining
