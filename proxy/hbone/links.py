"""One pod's HBONE links: their handshakes, their tasks, and how long each may go on.

A link is drained, so that its open streams can finish, when it has been idle or has sent too much, when a certificate
has been renewed or has expired, or when its peer's root has been retired. It is aborted, which cuts its streams, when
that root or the whole trust domain is no longer trusted. Policy applies to each stream, and never to a link.
"""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

import structlog
import trio

from identity.bundle import TrustBundle
from identity.keyring import Keyring
from identity.svid import CertificateError
from identity.tls import HandshakeFailure, Session
from kernel.inet import Address
from policy.flow import Direction, Flow
from proxy.connection_log import log_cut, log_tunnel_failure
from proxy.fairness import NodeBudget, PodBudget
from proxy.guards import ConnectionGuard
from proxy.hbone import limits
from proxy.hbone.http2 import ALPN
from proxy.hbone.link import HboneLink
from proxy.hbone.peers import expected_peer, peer_bundle
from proxy.hbone.stream import HboneStream
from proxy.hbone.window import WindowBudget
from proxy.node_context import NodeContext
from proxy.sockets import Socket
from proxy.tunnels.handshake import HandshakeError, secure, session_with

_IDLE_TIMEOUTS = {Direction.EGRESS: limits.CLIENT_IDLE_TIMEOUT, Direction.INGRESS: limits.SERVER_IDLE_TIMEOUT}

log = structlog.get_logger()


class HboneLinks:
    """The links of one pod, in both directions.

    A link cannot move to another process, so its tasks outlast a hand-over, and end when it has drained.
    """

    def __init__(self, view: NodeContext, keyring: Keyring, commons: NodeBudget) -> None:
        self._context = view
        self._keyring = keyring
        # Links have budgets of their own, so that hosts outside the cluster cannot use up those of the tunnels.
        self.shares = {direction: PodBudget(commons) for direction in Direction}
        self._window_budget = WindowBudget()
        self._dialled: dict[Address, list[HboneLink]] = {}  # the outbound links, by their server
        self.live: dict[HboneLink, int] = {}  # each with its source port for the log, which is 0 for an outbound link
        self.nursery: trio.Nursery | None = None

    async def establish(
        self,
        wire: Socket,
        flow: Flow,
        asked: Callable[[HboneLink, HboneStream], None] | None = None,
        source_port: int = 0,
    ) -> HboneLink:
        """Do the TLS handshake on a connected socket, and start the link's task. Raises HandshakeError.

        With `asked`, which is called for each request, this end is the server. Without, it is the client.
        """
        direction = Direction.INGRESS if asked else Direction.EGRESS
        budget, peer = self.shares[direction], flow.peer(direction).address
        session, unread = await self.shake_hands(wire, flow, direction)
        link = HboneLink(Socket(wire.unwrapped()), session, flow, self._window_budget, asked)
        self.live[link] = source_port
        budget.count(1, peer)
        self._review(link)  # the trust bundle may have changed during the handshake
        self.start(self._run, link, unread)
        if not asked:
            self._dialled.setdefault(peer, []).append(link)
            await link.greeted.wait()  # in TLS 1.3, only now does a client learn that its certificate was refused
            if link.failure:
                raise HandshakeError(link.failure, link.failure.cause)
        return link

    async def shake_hands(self, wire: Socket, flow: Flow, direction: Direction) -> tuple[Session, bytes]:
        """Verify the peer. Returns the session, and the bytes that followed its handshake."""
        peer = expected_peer(self._context.cluster, self._keyring, flow.peer(direction))
        is_server = direction is Direction.INGRESS
        session = session_with(self._keyring, flow.subject(direction), peer, ALPN, server=is_server)
        return session, await secure(wire, session, self.shares[direction])

    def with_room(self, server: Address) -> HboneLink | None:
        """An outbound link to this server that can take another stream, if there is one."""
        ready = (link for link in self._dialled.get(server, ()) if link.greeted.is_set() and link.has_room)
        return next(filter(self.admits_streams, ready), None)

    def admits_streams(self, link: HboneLink) -> bool:
        """Whether a link is good for a new connection: unexpired, under a current root, and with the same peer."""
        bundle, peer = self._peer_bundle(link), self._context.cluster.endpoint(link.peer_address)
        is_trusted = bundle is not None and link.peer_root in bundle.roots and datetime.now(UTC) < link.expiry
        return is_trusted and peer.is_same_peer(link.flow.peer(link.direction))

    def guard(self, link: HboneLink, stream: HboneStream, watch: ConnectionGuard) -> None:
        """Until a stream is closed, count it against the pod's quota, and abort it if the guard `watch` is revoked."""
        budget, peer = self.shares[link.direction], link.peer_address

        def on_close() -> None:
            watch.release()
            budget.count(-1, peer)

        budget.count(1, peer)
        stream.when_over = on_close
        watch.on_revoke(stream.abort)

    def start(self, task: Callable[..., Awaitable[None]], *arguments: object) -> None:
        """Run a task for a link or a stream. If it raises, that is logged and goes no further."""

        async def run_and_log_errors() -> None:
            try:
                await task(*arguments)
            except Exception:
                log.exception("connection failed")  # one connection's fault must not end the others

        assert self.nursery is not None
        self.nursery.start_soon(run_and_log_errors)

    def review(self) -> None:
        """Abort or drain the links whose peer's root has changed status. Call at once if a trust domain may have."""
        for link in self.live:
            self._review(link)

    def housekeep(self) -> None:
        """End the links that are idle or worn out, and advance those that are draining. Call about once a second."""
        for link in self.live:
            self._review(link)
            idle_for = 0 if link.streams else trio.current_time() - link.quiet_since
            idle_timeout = 0 if self.shares[link.direction].ran_short else _IDLE_TIMEOUTS[link.direction]
            sent_too_much = link.sent_bytes > limits.MAX_SENT_BYTES
            if idle_for > limits.GREETING_TIMEOUT and not link.greeted.is_set():
                link.abort()
            elif idle_for > idle_timeout or sent_too_much or self._has_outdated_certificates(link):
                link.drain()
            link.tick()
        for budget in self.shares.values():
            budget.ran_short = False

    def drain(self) -> None:
        for link in self.live:
            link.drain()

    def abort(self) -> None:
        for link in self.live:
            link.abort()

    def _review(self, link: HboneLink) -> None:
        bundle = self._peer_bundle(link)
        if bundle is None or link.peer_root not in (*bundle.roots, *bundle.retired):
            if link.streams:
                reason = "the peer's root is no longer trusted" if bundle else "the peer's trust domain is gone"
                log_cut(link.flow, self.live[link], link.direction, reason)
            link.abort()
        elif link.peer_root not in bundle.roots:
            link.drain()

    def _peer_bundle(self, link: HboneLink) -> TrustBundle | None:
        return peer_bundle(self._context.cluster, self._keyring, link.flow.peer(link.direction))

    def _has_outdated_certificates(self, link: HboneLink) -> bool:
        """Whether our own certificate has been renewed since the handshake, or the link's are good for nothing new.

        After a renewal the peer may drop our old root, and by then no new connection should depend on it.
        """
        identity = link.flow.subject(link.direction).identity
        assert identity is not None
        try:
            return self._keyring.credentials(identity).leaf != link.own_leaf or not self.admits_streams(link)
        except CertificateError:
            return True

    async def _run(self, link: HboneLink, unread: bytes) -> None:
        peer = link.peer_address
        try:
            await link.run(unread)
        finally:
            source_port = self.live.pop(link)
            self.shares[link.direction].count(-1, peer)
            if link.direction is Direction.EGRESS:
                self._dialled[peer].remove(link)
                if not self._dialled[peer]:
                    del self._dialled[peer]
        if link.failure and link.failure.cause is HandshakeFailure.PROTOCOL:
            log_tunnel_failure(link.flow, source_port, link.direction, link.failure)
