"""A tunnel: mutual TLS between two pods, which carries one connection after another.

Python does the handshake, and then gives the socket and its keys to the relay, which moves the bytes. A `Tunnel` keeps
the books for one end. It gives commands through its `Channel`, and the relay calls back `asked`, `answered`, `idle`
and `ended`. No task waits on a tunnel meanwhile, which is why an open connection costs so little.

              ClientTunnel (the sender)              ServerTunnel (the receiver)
    start     `establish`, or `resume` after a hand-over, at both ends
    request   `guard`, then `open`, which waits      `asked`: `Inbound` decides, and dials the application
    answer    `answered` wakes `open`                `refuse`, or `guard` and `carry`
    relay     `carry`, or `idle` if it was refused
    finish    `idle`: back into the pool             `idle`: waits for the next request

These rules hold throughout:

- A tunnel is busy exactly while it has a guard for a connection, and `carry` aborts a tunnel that has none. So no byte
  moves without a decision that can be revoked.
- Revoking that guard aborts the whole tunnel. A tunnel has only one connection at a time, so no other is harmed.
- `close` and `abort` make `alive` false at once, but the tunnel stays counted until the relay calls `ended`, which is
  always its last call. Either way, an application that is still connected gets a reset.
- A tunnel whose certificates have expired finishes its connection, and opens no more.

docs/protocol.md describes the frames.
"""

import time
from collections.abc import Callable, Mapping
from typing import ClassVar

import trio
from cryptography import x509

from identity.tls import Session, TlsError
from kernel.inet import text_of
from policy.flow import Direction, Flow
from proxy.connection_log import Usage, log_cut, log_end
from proxy.fairness import PodBudget
from proxy.guards import ConnectionGuard
from proxy.handover_state import TunnelState, name_of
from proxy.meter import Meter, pair_labels
from proxy.relay.frames import LAST_CONNECTION, ConnectResult, TunnelError
from proxy.relay.interface import Channel, ExportedChannel, Relay, Traffic
from proxy.sockets import Socket
from proxy.tunnels.handshake import HandshakeError, secure

_OUTCOMES = {outcome.value: outcome for outcome in ConnectResult}
_NO_TRAFFIC = Traffic()


class Tunnels:
    """One pod's tunnels, from their handshakes until the relay has let go of them."""

    def __init__(self, relay: Relay, shares: Mapping[Direction, PodBudget], meter: Meter) -> None:
        self.relay = relay
        self.meter = meter
        self.shares = shares  # the pod's budget in each direction
        self.budget = shares[Direction.EGRESS].commons.budget
        self.live: set[Tunnel] = set()
        self.peer_roots: set[x509.Certificate] = set()  # of the live tunnels, and perhaps more
        self.past_traffic = Traffic()  # of the tunnels that have ended, and of those in the relay process

    def traffic(self) -> Traffic:
        """The application bytes that all the pod's tunnels have carried, including those that have ended."""
        total = self.past_traffic
        for tunnel in self.live:
            total = total.plus(tunnel.channel.traffic)
        return total

    def add_traffic(self, traffic: Traffic) -> None:
        """Count bytes that no live tunnel of this process accounts for."""
        self.past_traffic = self.past_traffic.plus(traffic)

    def update_meter(self) -> None:
        for tunnel in self.live:
            tunnel.update_meter()

    def retire(self, tunnel: "Tunnel") -> None:
        """Forget a tunnel that has ended, and keep the count of its bytes."""
        tunnel.update_meter()
        self.live.remove(tunnel)
        self.shares[tunnel.direction].count(-1, tunnel.flow.peer(tunnel.direction).address)
        self.add_traffic(tunnel.channel.traffic)

    def close_idle(self) -> None:
        for tunnel in list(self.live):
            if not tunnel.busy:
                tunnel.close()

    def abort_all(self) -> None:
        for tunnel in list(self.live):
            tunnel.abort()


class Tunnel:
    """What the two ends of a tunnel have in common. It is the `ChannelOwner` that the relay calls back."""

    __slots__ = (
        *("_connection_guard", "_counter", "_descriptor_reserved", "_expiry", "_metered", "_tunnels", "_usage"),
        *("alive", "channel", "flow", "peer_root", "peer_serial", "requests"),
    )

    direction: ClassVar[Direction]
    channel: Channel

    def __init__(self, tunnels: Tunnels, flow: Flow) -> None:
        self._tunnels = tunnels
        self._connection_guard: ConnectionGuard | None = None
        self._counter = tunnels.meter.pairs[pair_labels(flow, self.direction)]
        self._metered = _NO_TRAFFIC
        self._usage: Usage | None = None  # of the current connection. Its bytes are the channel's totals at its start
        self._descriptor_reserved = False
        self.flow = flow
        self.alive = False
        self.requests = 0

    async def establish(self, wire: Socket, session: Session) -> None:
        """Do the TLS handshake, and give the socket to the relay. After a HandshakeError it is still the caller's."""
        self.adopt(wire, session, await secure(wire, session, self._tunnels.shares[self.direction]))

    def adopt(self, wire: Socket, session: Session, unread: bytes) -> None:
        """The part of `establish` that follows the handshake."""
        self._expiry = session.expiry.timestamp()
        self.peer_root = session.peer_root
        self.peer_serial = f"{session.peer_leaf.serial_number:x}"
        try:
            self._begin(self._tunnels.relay.adopt(wire, session, unread, self))
        except TlsError as error:
            raise HandshakeError(error, error.cause) from None

    def resume(self, estate: TunnelState, peer_root: x509.Certificate, carried: ConnectionGuard | None) -> None:
        """Go on from what `export` returned. `carried` is the guard for its connection, if it has one."""
        state = estate
        self.requests, self._metered, self._usage = state.requests, Traffic(*state.metered), state.usage
        self._expiry, self.peer_root, self.peer_serial = state.expiry, peer_root, state.peer_serial
        try:
            self._begin(self._tunnels.relay.resume(ExportedChannel(state.state, state.wire, state.application), self))
        except ValueError as error:
            log_cut(self.flow, state.carried_port or 0, self.direction, str(error))
            self._release_guards()
        if carried:
            carried.mark_established()
            if not state.server:  # at the receiving end, the tunnel's own guard depends on the root
                carried.depend_on_root(peer_root)
            self.guard(carried)
            self._reserve_descriptor(False)

    def export(self, roots: list[x509.Certificate]) -> TunnelState | None:
        """End the tunnel in this process, and return its sockets and keys. None if it had ended already.

        `roots` must include the peer's root, which the result refers to by its index.
        """
        guard, flow = self._connection_guard, self.flow
        peer = name_of(flow.peer(self.direction).pod)
        if peer is None or not self.alive:
            return None
        usage, self._usage = self._usage, None  # exporting calls `ended`, though the connection goes on
        exported = self.channel.export()
        if exported is None:
            self._usage = usage
            return None
        return TunnelState(
            server=self.direction is Direction.INGRESS,
            source=text_of(flow.source.address),
            destination=text_of(flow.destination.address),
            port=flow.port,
            peer=peer,
            peer_root=roots.index(self.peer_root),
            peer_serial=self.peer_serial,
            expiry=self._expiry,
            state=exported.state,
            wire=exported.wire,
            application=exported.application,
            requests=self.requests,
            carried_port=guard.source_port if guard else None,
            metered=self._metered,
            usage=usage,
        )

    def update_meter(self) -> None:
        """Count the bytes carried since the last call. The relay's own totals run on through reuse and hand-overs."""
        traffic = self.channel.traffic
        if traffic > self._metered:  # a channel that has been exported reports zero
            self._counter.sent += traffic.sent - self._metered.sent
            self._counter.received += traffic.received - self._metered.received
            self._metered = traffic

    @property
    def expired(self) -> bool:
        """Whether either end's certificate has expired."""
        return self._expiry <= time.time()

    @property
    def busy(self) -> bool:
        """Whether the tunnel is carrying a connection, or setting one up."""
        return self._connection_guard is not None

    @property
    def awaits_answer(self) -> bool:
        return False

    def guard(self, watch: ConnectionGuard) -> None:
        """Hold this guard until the current connection is over. If it is revoked before then, abort the tunnel."""
        self._connection_guard = watch
        watch.on_revoke(self.abort)
        if not self.alive:
            self._release_connection_guard()

    def carry(self, application: Socket | None, usage: Usage | None = None) -> None:
        """Have the relay carry the current connection, which must be guarded. With no socket, the far side is reset."""
        if usage:
            self._usage, (usage.sent, usage.received) = usage, self.channel.traffic
        if self._connection_guard:
            self._connection_guard.mark_established()
            self._reserve_descriptor(False)
        else:
            self.abort()
        self.channel.carry(application)

    def close(self) -> None:
        """End an idle tunnel cleanly."""
        self._end(cleanly=True)

    def abort(self) -> None:
        """End the tunnel with a TCP reset. The applications at both ends, if there are any, get a reset too.

        The relay just closes the sockets: each has a linger time of zero (see proxy/sockets.py). The far end is not
        told why, so only the node that denies a connection logs its cut.
        """
        self._end(cleanly=False)

    def asked(self, source_port: int) -> None:
        self.abort()  # only the receiving end may be asked

    def answered(self, outcome: int) -> None:
        self.abort()  # only the sending end may be answered

    def idle(self) -> None:
        self._log_end()
        self._release_connection_guard()
        self._reserve_descriptor(self.alive)

    def ended(self, reason: str) -> None:
        self.alive = False
        self._log_end()
        self._release_guards()
        self._reserve_descriptor(False)
        self._tunnels.retire(self)

    def _begin(self, channel: Channel) -> None:
        self.channel, self.alive = channel, True
        self._tunnels.live.add(self)
        self._tunnels.shares[self.direction].count(1, self.flow.peer(self.direction).address)
        self._reserve_descriptor(True)
        self._tunnels.peer_roots.add(self.peer_root)

    def _log_end(self) -> None:
        usage, self._usage = self._usage, None
        if usage:
            total = self.channel.traffic
            usage.sent, usage.received = total.sent - usage.sent, total.received - usage.received
            log_end(self.flow, self.direction, usage)

    def _reserve_descriptor(self, reserved: bool) -> None:
        """Set a descriptor aside for the next application's socket, or stop doing so.

        A tunnel is reused without asking the budget for room, so it keeps one reserved while it has no application.
        """
        self._tunnels.budget.promised += reserved - self._descriptor_reserved
        self._descriptor_reserved = reserved

    def _release_guards(self) -> None:
        self._release_connection_guard()

    def _end(self, *, cleanly: bool) -> None:
        if self.alive:
            self.alive = False
            self.channel.end(cleanly=cleanly)

    def _release_connection_guard(self) -> None:
        if self._connection_guard:
            self._connection_guard.release()
            self._connection_guard = None


class ClientTunnel(Tunnel):
    """The sending end of a tunnel, which asks for connections. It calls `when_idle` whenever it can take another."""

    __slots__ = ("_answer", "_answered", "_when_idle")
    direction = Direction.EGRESS

    def __init__(self, tunnels: Tunnels, flow: Flow, when_idle: Callable[["ClientTunnel"], None]) -> None:
        super().__init__(tunnels, flow)
        self._when_idle = when_idle
        self._answered: trio.Event | None = None  # there is one while `open` is waiting
        self._answer: ConnectResult | str = ""  # a string says why the tunnel ended with no answer

    @property
    def reusable(self) -> bool:
        return self.alive and not self.expired and self.requests < LAST_CONNECTION

    @property
    def awaits_answer(self) -> bool:
        return self._answered is not None

    async def open(self, source_port: int) -> ConnectResult:
        """Ask for a connection. No application byte goes with the request, so a failed one is safe to repeat.

        After an error or a cancellation, the tunnel has ended.
        """
        if not self.alive:
            raise TunnelError("the tunnel has ended")
        self.requests += 1
        self._answered = answered = trio.Event()
        self.channel.open(source_port)
        try:
            await answered.wait()
        except BaseException:
            self.abort()
            raise
        if isinstance(self._answer, str):
            raise TunnelError(self._answer)
        return self._answer

    def answered(self, outcome: int) -> None:
        # An unknown outcome counts as a refusal, since a later version may have more reasons for saying no.
        self._reply(_OUTCOMES.get(outcome, ConnectResult.REFUSED))

    def idle(self) -> None:
        super().idle()
        if self.alive:
            self._when_idle(self)

    def ended(self, reason: str) -> None:
        super().ended(reason)
        self._reply(reason)

    def _reply(self, answer: ConnectResult | str) -> None:
        if self._answered is not None:
            self._answered.set()
            self._answered, self._answer = None, answer


class ServerTunnel(Tunnel):
    """The receiving end of a tunnel. It calls `when_asked` for each request, with the client application's port."""

    __slots__ = ("_tunnel_guard", "_when_asked", "when_ended")
    direction = Direction.INGRESS

    def __init__(
        self, tunnels: Tunnels, watch: ConnectionGuard, when_asked: Callable[["ServerTunnel", int], None]
    ) -> None:
        """`watch` guards the tunnel itself, even while it is idle. Each connection gets a further guard of its own."""
        super().__init__(tunnels, watch.flow)
        self._tunnel_guard = watch
        self._when_asked = when_asked
        self.when_ended: Callable[[], None] | None = None

    def export(self, roots: list[x509.Certificate]) -> TunnelState | None:
        state = super().export(roots)
        if state:
            state.tunnel_port = self._tunnel_guard.source_port
        return state

    def refuse(self, outcome: ConnectResult) -> None:
        """Answer the current request with a failure. The tunnel is then idle."""
        self._release_connection_guard()
        self.channel.refuse(outcome)

    def asked(self, source_port: int) -> None:
        if self.alive:
            self.requests += 1
            self._when_asked(self, source_port)

    def _begin(self, channel: Channel) -> None:
        super()._begin(channel)
        self._tunnel_guard.depend_on_root(self.peer_root)
        self._tunnel_guard.on_revoke(self.abort)

    def _release_guards(self) -> None:
        super()._release_guards()
        self._tunnel_guard.release()
        if self.when_ended:
            self.when_ended()
