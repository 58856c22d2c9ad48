"""A tunnel: mutual TLS between two pods, which carries one connection after another.

The relay does the carrying. No task waits on a tunnel meanwhile, which is why an open connection costs so little.
"""

import time
from collections.abc import Callable

import trio
from cryptography import x509

from identity.tls import Session, TlsError
from policy.flow import Flow
from proxy.frames import LAST_CONNECTION, Outcome, TunnelError
from proxy.handshake import shake_hands
from proxy.relay.interface import Channel, Relay, Traffic
from proxy.sockets import Socket
from proxy.watch import Watch

_OUTCOMES = {outcome.value: outcome for outcome in Outcome}


class Tunnels:
    """One pod's tunnels, from their handshakes until the relay has let go of them."""

    def __init__(self, relay: Relay) -> None:
        self.relay = relay
        self.live: set[Tunnel] = set()
        self.peer_roots: set[x509.Certificate] = set()  # of the live tunnels, and perhaps more
        self._past_traffic = Traffic()

    def traffic(self) -> Traffic:
        total = self._past_traffic
        for tunnel in self.live:
            total = total.plus(tunnel.channel.traffic)
        return total

    def retire(self, tunnel: "Tunnel") -> None:
        self.live.remove(tunnel)
        self._past_traffic = self._past_traffic.plus(tunnel.channel.traffic)

    def abort_all(self) -> None:
        for tunnel in list(self.live):
            tunnel.abort()


class Tunnel:
    """What the two ends have in common. It is the owner of its channel."""

    __slots__ = ("_carried", "_expiry", "_tunnels", "alive", "channel", "flow", "peer_root", "peer_serial")

    channel: Channel

    def __init__(self, tunnels: Tunnels, flow: Flow) -> None:
        self._tunnels = tunnels
        self._carried: Watch | None = None
        self.flow = flow
        self.alive = False

    async def establish(self, wire: Socket, session: Session) -> None:
        """If this succeeds, the socket is the relay's."""
        unread = await shake_hands(wire, session)
        await trio.lowlevel.checkpoint_if_cancelled()
        self._expiry = session.expiry.timestamp()
        self.peer_root = session.peer_root
        self.peer_serial = f"{session.peer_leaf.serial_number:x}"
        try:
            self.channel = self._tunnels.relay.adopt(wire, session, unread, self)
        except TlsError as error:
            raise TunnelError(str(error)) from None
        self._tunnels.live.add(self)
        self._tunnels.peer_roots.add(self.peer_root)
        self.alive = True

    @property
    def expired(self) -> bool:
        return self._expiry <= time.time()

    def guard(self, watch: Watch) -> None:
        """Keep a watch on the current connection until that is over. If the watch ends first, so does the tunnel."""
        self._carried = watch
        watch.pass_to(self.abort)
        if not self.alive:
            self._unguard()

    def carry(self, application: Socket | None) -> None:
        """Relay the current connection, which must be guarded."""
        if self._carried:
            self._carried.established = True
        else:
            self.abort()
        self.channel.carry(application)

    def abort(self) -> None:
        self._end(cleanly=False)

    def asked(self, source_port: int) -> None:
        self.abort()

    def answered(self, outcome: int) -> None:
        self.abort()

    def idle(self) -> None:
        self._unguard()

    def ended(self, reason: str) -> None:
        self.alive = False
        self._unguard()
        self._tunnels.retire(self)

    def _end(self, *, cleanly: bool) -> None:
        if self.alive:
            self.alive = False
            self.channel.end(cleanly=cleanly)

    def _unguard(self) -> None:
        if self._carried:
            self._carried.release()
            self._carried = None


class ClientTunnel(Tunnel):
    __slots__ = ("_answer", "_asker", "_connections", "_when_idle")

    def __init__(self, tunnels: Tunnels, flow: Flow, when_idle: Callable[["ClientTunnel"], None]) -> None:
        super().__init__(tunnels, flow)
        self._when_idle = when_idle
        self._connections = 0
        self._asker: trio.Event | None = None
        self._answer: Outcome | str = ""

    @property
    def reusable(self) -> bool:
        return self.alive and not self.expired and self._connections < LAST_CONNECTION

    async def open(self, source_port: int) -> Outcome:
        """Ask for a connection. No application byte goes with the request, so a failed one is safe to repeat.

        After an error or a cancellation, the tunnel has ended.
        """
        if not self.alive:
            raise TunnelError("the tunnel has ended")
        self._connections += 1
        self._asker = asker = trio.Event()
        self.channel.open(source_port)
        try:
            await asker.wait()
        except BaseException:
            self.abort()
            raise
        if isinstance(self._answer, str):
            raise TunnelError(self._answer)
        return self._answer

    def close(self) -> None:
        self._end(cleanly=True)

    def answered(self, outcome: int) -> None:
        self._reply(_OUTCOMES.get(outcome, Outcome.REFUSED))  # a later version may have more reasons for saying no

    def idle(self) -> None:
        super().idle()
        if self.alive:
            self._when_idle(self)

    def ended(self, reason: str) -> None:
        super().ended(reason)
        self._reply(reason)

    def _reply(self, answer: Outcome | str) -> None:
        if self._asker is not None:
            self._asker.set()
            self._asker, self._answer = None, answer


class ServerTunnel(Tunnel):
    __slots__ = ("_watch", "_when_asked", "when_ended")

    def __init__(self, tunnels: Tunnels, watch: Watch, when_asked: Callable[["ServerTunnel", int], None]) -> None:
        """The watch is for the tunnel itself, whatever it carries."""
        super().__init__(tunnels, watch.flow)
        self._watch = watch
        self._when_asked = when_asked
        self.when_ended: Callable[[], None] | None = None

    async def establish(self, wire: Socket, session: Session) -> None:
        await super().establish(wire, session)
        self._watch.peer_root = self.peer_root
        self._watch.pass_to(self.abort)

    def refuse(self, outcome: Outcome) -> None:
        self._unguard()
        self.channel.refuse(outcome)

    def asked(self, source_port: int) -> None:
        if self.alive:
            self._when_asked(self, source_port)

    def ended(self, reason: str) -> None:
        super().ended(reason)
        self._watch.release()
        if self.when_ended:
            self.when_ended()
