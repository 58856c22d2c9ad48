"""One pod's links: adding them, choosing among them, and how long each may go on.

A link is drained, so that its open connections can finish, when its peer's root has been retired or its peer has gone.
An HBONE link is also drained when our own certificate has been renewed. It is reset, which cuts its connections, when
that root or the whole trust domain is no longer trusted. The relay itself drains a link that is idle or has expired.
"""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, closing

import msgspec
import trio
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from identity.bundle import TrustBundle
from identity.keyring import Keyring
from identity.spiffe import SpiffeID
from identity.svid import CertificateError, leaf_identity
from identity.tls import HandshakeFailure, Session, TlsError
from kernel.inet import Address, FourTuple, address_from, host_and_port, text_of
from kernel.nflog import PacketLog
from policy.backends import EligibleEndpoint
from policy.flow import Direction, Flow
from policy.objects import Pod
from policy.ports import Protocol
from proxy import limits
from proxy.authorizer import Authorizer
from proxy.capture.hold import SynHolder
from proxy.capture.pod import Capture
from proxy.connection_log import log_cut
from proxy.fairness import PodBudget
from proxy.handover_state import name_of
from proxy.hbone.http2 import ALPN as HBONE_ALPN
from proxy.hbone.peers import peer_bundle
from proxy.links import messages
from proxy.links.attachment import RelayAttachment
from proxy.links.link import Link, LinkNote, LinkOwner
from proxy.links.plaintext import RelayedPlaintext
from proxy.links.requests import serve_request
from proxy.links.service import RelayService
from proxy.links.worker import RelayWorker
from proxy.node_context import NodeContext
from proxy.relay.frames import TunnelError
from proxy.relay.interface import Traffic
from proxy.sockets import Socket
from proxy.tunnels.handshake import HandshakeError

# Bulk transfers to one peer are spread over this many links. The relay's pod.rs has the same number.
_MAX_BULK_LINKS = 4
# The relay picks among at most this many endpoints of a Service, which fit in one message.
_MAX_ROUTED_ENDPOINTS = 2048


class PodLinks:
    """The links of one pod, of both kinds and in both directions."""

    def __init__(
        self,
        service: RelayService,
        context: NodeContext,
        keyring: Keyring,
        pod: Pod,
        capture: Capture,
        authorizers: Mapping[Direction, Authorizer],
        budgets: Mapping[bool, Mapping[Direction, PodBudget]],
        count_traffic: Callable[[Traffic], None],
    ) -> None:
        """`budgets` has those of the HBONE links under True, and those of the tunnels under False."""
        self._service = service
        self._context = context
        self._keyring = keyring
        self._pod = pod
        self._capture = capture
        self._authorizers = authorizers
        self._count_traffic = count_traffic
        self._owners = {
            (is_hbone, direction): LinkOwner(
                authorizers[direction], budget, context.meter, self._on_request, self._on_report
            )
            for is_hbone, by_direction in budgets.items()
            for direction, budget in by_direction.items()
        }
        self._dialled: dict[Address, list[Link]] = {}  # the outbound links, by their server
        self._attachment: RelayAttachment | None = None
        self._reported = trio.lowlevel.ParkingLot()
        self.live: set[Link] = set()
        self.plaintext = RelayedPlaintext(
            service, context, capture.namespace.inode, budgets[False][Direction.EGRESS], self._reported.unpark_all
        )

    @asynccontextmanager
    async def attached(self, holder: SynHolder) -> AsyncIterator[PacketLog]:
        """Let the relay open the pod's connections. Yields the queue of the SYNs that it leaves to the holder."""
        with closing(RelayAttachment(self._capture, holder)) as self._attachment:
            self._service.keep_attached(self._capture.namespace.inode, self._attachment.attach)
            try:
                yield self._attachment.forwarded
            finally:
                attachment, self._attachment = self._attachment, None
                with trio.CancelScope(shield=True):
                    await self._service.detach(self._capture.namespace.inode)
                holder.keep_unanswered(attachment.forwarded)

    async def add(self, wire: Socket, session: Session, unread: bytes, flow: Flow, source_port: int = 0) -> None:
        """Give the relay a socket whose handshake is complete. A client also waits for the server's greeting.

        Raises TunnelError. In TLS 1.3, only that wait tells a client that its certificate was refused.
        """
        worker = self._service.worker_for(self._capture.namespace.inode)
        if worker is None:
            raise HandshakeError(self._service.problem or "the relay is not ready", HandshakeFailure.CLOSED)
        link = self._give_to(worker, wire, session, unread, flow, source_port)
        self._check_trust(link)  # a trust bundle may have changed during the handshake
        if link.direction is Direction.EGRESS:
            while not (link.status.greeted or link.status.failure or link.status.ended):
                await self._reported.park()
            if link.status.failure and not link.status.greeted:
                raise HandshakeError(link.status.failure.reason, HandshakeFailure(link.status.failure.cause))
            if not (link.status.capacity and self._admits_connections(link)) or link.draining:
                raise TunnelError("the new link to the peer accepts no streams")

    def adopt(self, worker: RelayWorker, listed: messages.Listed) -> None:
        """Take a link that an earlier agent has left, unless its pods have changed, and decide it again."""
        if listed.is_plain:
            self.plaintext.adopt(worker, listed)
            return
        terms, note = listed.terms, msgspec.msgpack.decode(listed.terms.note, type=LinkNote)
        direction = Direction.INGRESS if note.server else Direction.EGRESS
        own, peer = (self._context.cluster.endpoint(address_from(address)) for address in (terms.address, terms.peer))
        source, destination = (peer, own) if note.server else (own, peer)
        flow = Flow(source, destination, Protocol.TCP, note.port, mtls=True)
        if isinstance(note.peer, str):
            flow = flow.proved(direction, SpiffeID.parse(note.peer))
        peer_pod = note.hbone_pod if terms.is_hbone else note.peer
        has_same_peer = name_of(peer.pod) == peer_pod if peer_pod else peer.federated
        if not (has_same_peer and name_of(own.pod) == name_of(self._pod) == note.pod):
            if listed.connections:
                reason = "an end's pod is gone" if peer_pod else "the peer's trust domain is gone"
                log_cut(flow, note.source_port, direction, reason)
            return
        root = x509.load_der_x509_certificate(note.peer_root)
        link = self._new_link(worker, listed.link, flow, note, root, terms.expiry)
        link.decide_again(listed)
        self._check_trust(link)

    def choose(self, flow: Flow) -> Link | None:
        """The least loaded link that can take a connection of this outbound flow."""
        return min(self._usable(flow), key=lambda link: (link.status.busy, link.connections), default=None)

    def wants_another(self, flow: Flow) -> bool:
        """Whether a new connection should get a new link: none has room, or each of a few carries a bulk transfer."""
        usable = list(self._usable(flow))
        return len(usable) < _MAX_BULK_LINKS and all(link.status.busy for link in usable)

    def offer_route(self, ends: FourTuple, endpoints: Sequence[EligibleEndpoint]) -> None:
        """Let the relay pick among a Service's endpoints, once each has a grant, so that its picks are fair."""
        pod = self._capture.namespace.inode
        is_granted = (
            any(link.is_granted(port) for link in self._dialled.get(address, ())) for address, port in endpoints
        )
        if (
            0 < len(endpoints) <= _MAX_ROUTED_ENDPOINTS
            and all(is_granted)
            and (worker := self._service.worker_for(pod))
        ):
            dialled = host_and_port(ends.destination, ends.destination_port)
            route = messages.Route(pod, dialled, [host_and_port(*endpoint) for endpoint in endpoints])
            self._service.add_route(worker, ends.destination, route)

    def review_trust(self) -> None:
        """Reset or drain the links whose peer's root has changed status. Call at once if a trust domain may have."""
        for link in self.live:
            self._check_trust(link)

    def housekeep(self, *, draining: bool) -> None:
        """Drain the links that are of no more use, which all are if the pod is `draining`. Call about once a second."""
        if self._attachment:
            self._attachment.retry()
        for link in self.live:
            self._check_trust(link)
            # Idle links count against the pod's quota, so they make way when something has been refused.
            if draining or (link.budget.ran_short and not link.connections) or self._is_outdated(link):
                link.drain()

    def drain(self) -> None:
        for link in self.live:
            link.drain()

    def reset(self) -> None:
        for link in self.live:
            link.reset()
        self.plaintext.reset()

    async def flush(self) -> None:
        """The pod is being removed. Wait, within a limit, until the peers have all that its applications have sent."""
        if worker := self._service.worker_for(self._capture.namespace.inode):
            worker.send(messages.RemovePod(self._capture.namespace.inode))
            leaving = list(self.live)
            with trio.move_on_after(limits.PARTING_TIMEOUT):
                while self.plaintext.live or not self.live.isdisjoint(leaving):
                    await self._reported.park()

    def _give_to(
        self, worker: RelayWorker, wire: Socket, session: Session, unread: bytes, flow: Flow, source_port: int
    ) -> Link:
        direction = Direction.INGRESS if session.is_server else Direction.EGRESS
        peer_pod, own_pod = name_of(flow.peer(direction).pod), name_of(self._pod)  # a federated peer has no pod
        assert own_pod is not None
        identity, is_hbone = leaf_identity(session.peer_leaf), session.protocol == HBONE_ALPN
        flow = flow.proved(direction, identity) if is_hbone else flow
        root, expiry = session.peer_root, session.expiry.timestamp()
        note = LinkNote(
            session.is_server,
            own_pod,
            peer_pod if peer_pod and not is_hbone else str(identity),
            flow.port,
            source_port,
            root.public_bytes(Encoding.DER),
            f"{session.peer_leaf.serial_number:x}",
            f"{session.own_leaf.serial_number:x}",
            peer_pod if is_hbone else None,
        )
        try:
            keys = session.export_keys()
        except TlsError as error:
            raise HandshakeError(error, error.cause) from None

        link = self._new_link(worker, number := worker.free_link_id(), flow, note, root, expiry)
        # A dark peer is sent a PING after at most the first part of the timeout, and TCP gives up after the second.
        timeout = link.budget.commons.peer_timeout
        wire.give_up_after(0.6 * timeout)
        own, peer = (text_of(end.address) for end in (flow.subject(direction), link.peer))
        terms = messages.Terms(
            self._capture.namespace.inode, own, peer, link.is_hbone, expiry, 0.3 * timeout, msgspec.msgpack.encode(note)
        )
        adopt = messages.Adopt(number, terms, session.is_server, keys.suite, keys.sending, keys.receiving, unread)
        with closing(wire.unwrapped()) as raw:
            worker.send(adopt, [raw.fileno()])
        for secret in (keys.sending, keys.receiving):
            secret[:] = bytes(len(secret))
        return link

    def _new_link(
        self, worker: RelayWorker, number: int, flow: Flow, note: LinkNote, root: x509.Certificate, expiry: float
    ) -> Link:
        owner = self._owners[isinstance(note.peer, str), Direction.INGRESS if note.server else Direction.EGRESS]
        link = Link(worker, number, owner, flow, note, root, expiry)
        self.live.add(link)
        if not note.server:
            self._dialled.setdefault(link.peer.address, []).append(link)
        return link

    def _usable(self, flow: Flow) -> Iterator[Link]:
        server = flow.destination
        for link in self._dialled.get(server.address, ()):
            is_for_flow = link.is_hbone if server.federated or server.ambient else _is_tunnel_to(link, flow.port)
            if is_for_flow and server.is_same_peer(link.peer) and link.has_room and self._admits_connections(link):
                yield link

    def _on_request(self, link: Link, asked: messages.Asked) -> None:
        if self._attachment:  # otherwise the relay asks again when the pod is attached
            authorizer, is_usable = self._authorizers[Direction.INGRESS], self._admits_connections(link)
            serve_request(link, asked, self._context.cluster, authorizer, is_usable=is_usable)

    def _on_report(self, link: Link, report: messages.Report) -> None:
        self._count_traffic(Traffic(report.tally.sent, report.tally.received))
        self._reported.unpark_all()
        if report.status.ended:
            self.live.remove(link)
            if link.direction is Direction.EGRESS:
                self._dialled[link.peer.address].remove(link)
                if not self._dialled[link.peer.address]:
                    del self._dialled[link.peer.address]

    def _admits_connections(self, link: Link) -> bool:
        """Whether a link's certificates are good for a new connection: unexpired, and under a root that is current."""
        bundle = self._peer_bundle(link)
        return bundle is not None and link.peer_root in bundle.roots and not link.expired

    def _check_trust(self, link: Link) -> None:
        bundle = self._peer_bundle(link)
        if bundle is None:
            link.reset("the peer's trust domain is gone")
        elif not bundle.roots and bundle is self._keyring.bundle:
            return  # a starting agent has yet to read the cluster's own bundle
        elif link.peer_root not in (*bundle.roots, *bundle.retired):
            link.reset("the peer's root is no longer trusted")
        elif link.peer_root not in bundle.roots:
            link.drain()

    def _peer_bundle(self, link: Link) -> TrustBundle | None:
        return peer_bundle(self._context.cluster, self._keyring, link.peer) if link.is_hbone else self._keyring.bundle

    def _is_outdated(self, link: Link) -> bool:
        """Whether a tunnel's peer has gone or is no longer enrolled, or our own certificate on an HBONE link is old.

        After a renewal a federated peer may drop our old root, and by then no new connection should depend on it.
        """
        if not link.is_hbone:
            current = self._context.cluster.endpoint(link.peer.address)
            return not (current.has_owner_of(link.peer) and (current.enrolled or link.note.server))
        identity = link.flow.subject(link.direction).identity
        assert identity is not None
        try:
            return f"{self._keyring.credentials(identity).leaf.serial_number:x}" != link.note.own_serial
        except CertificateError:
            return True


def _is_tunnel_to(link: Link, port: int) -> bool:
    return not link.is_hbone and link.flow.port == port
