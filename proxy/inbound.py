"""The inbound path: from a SYN that arrives at a captured pod to a connection with its application.

First, `handle` sorts the held SYN by who sent it. Nothing is sniffed.

    a federated address, to the HBONE port    an HBONE link. See hbone/server.py
    an ambient pod                            the same on that port. On any other, the SYN is dropped
    a peer that needs no mutual TLS           decided at once. The SYN is released, refused or dropped
    an enrolled pod, from an odd port         a tunnel. It is accepted, and the TLS handshake proves who the peer is
    an enrolled pod, from an even port        plaintext that went round the sender's proxy. The SYN is dropped

Accepting a tunnel allows nothing yet, since the sender asks for each connection on it. A `watchword/2` tunnel goes to
the relay process, and links/requests.py decides its requests. For a `watchword/1` tunnel the relay in this process
calls `_on_request`, which has these phases:

1. Check that the tunnel is still good: its certificates, its root, and the pods at both ends.
2. Decide the pod's ingress. A denial goes back as the answer, and the tunnel stays open for the next request.
3. Dial the application from the client's address, and guard the connection.
4. Answer, and give the application's socket to the relay.

All four normally run with no await, since the kernel completes a handshake within a pod at once. Only if the
application's backlog is full does a task wait for it. During a hand-over no such task can run, so requests are
deferred. If the hand-over fails they are served here after all, and otherwise by the next agent.
"""

from functools import partial

import structlog
import trio
from msgspec.structs import replace

from identity.keyring import Keyring
from policy.ambient import is_link
from policy.federation import HBONE_PORT
from policy.flow import Direction, Flow
from proxy import limits
from proxy.authorizer import Authorizer
from proxy.capture.dial import Dialler, is_tunnel_port
from proxy.capture.hold import HeldSyn
from proxy.connection_log import LoggedDecision, Usage, log_tunnel_failure
from proxy.guards import ConnectionGuard
from proxy.hbone.server import HboneInbound
from proxy.links.pod_links import PodLinks
from proxy.node_context import NodeContext
from proxy.relay.frames import ConnectResult
from proxy.sockets import Socket
from proxy.tunnels.accept import accept_tunnel
from proxy.tunnels.handshake import LINK_ALPN, HandshakeError, new_session, secure
from proxy.tunnels.tunnel import ServerTunnel, Tunnels

log = structlog.get_logger()


class Inbound:
    """Handles the connections that arrive at one captured pod."""

    def __init__(
        self,
        view: NodeContext,
        keyring: Keyring,
        judge: Authorizer,
        dialler: Dialler,
        tunnels: Tunnels,
        hbone: HboneInbound,
        links: PodLinks | None = None,
    ) -> None:
        self._context = view
        self._keyring = keyring
        self._authorizer = judge
        self._dialler = dialler
        self._tunnels = tunnels
        self._budget = tunnels.shares[Direction.INGRESS]
        self._hbone = hbone
        self._links = links
        self._nursery: trio.Nursery | None = None
        self._deferred: list[tuple[ServerTunnel, int]] = []  # requests, as the tunnel and the client's port
        self._retired = False

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        """Host the tasks that wait for a slow application. While this is not running, requests are deferred."""
        try:
            async with trio.open_nursery() as self._nursery:
                task_status.started()
                deferred, self._deferred = self._deferred, []
                for tunnel, source_port in deferred:
                    tunnel.asked(source_port)
                await trio.sleep_forever()
        finally:
            self._nursery = None

    def retire(self) -> None:
        """Serve no more requests. A tunnel that has one is aborted, so that its sender dials the next agent."""
        self._retired = True
        for tunnel, _ in self._deferred:
            tunnel.abort()

    def blank_tunnel(self, flow: Flow, tunnel_port: int) -> ServerTunnel:
        """A tunnel that has yet to be resumed after a hand-over. `tunnel_port` is the source port of its socket."""
        guard = self._authorizer.new_guard(flow, tunnel_port, needs_allow=False)
        return ServerTunnel(self._tunnels, guard, self._on_request)

    async def handle(self, syn: HeldSyn) -> None:
        """Take a held SYN as an HBONE link, a plaintext connection or a tunnel."""
        source, source_port, destination, port = syn.ends
        await self._context.wait_for_client(source, syn.syn.hop_limit)
        decision = self._authorizer.authorize(source, destination, port)
        if decision is None or decision.flow.destination.ambient:
            return  # if the pod has just been given to Istio, the retransmitted SYN finds ztunnel
        flow = decision.flow
        is_from_partner = port == HBONE_PORT and flow.source.federated and flow.destination.enrolled
        if is_from_partner or is_link(self._context.cluster, flow):
            await self._hbone.accept(syn, flow)
        elif not flow.mtls:
            self._authorizer.release_or_deny(syn, decision)
        elif is_tunnel_port(source_port) and not flow.via_ztunnel:
            with self._authorizer.new_guard(flow, source_port, needs_allow=False) as guard:
                await accept_tunnel(self._budget, syn, flow, partial(self._establish_tunnel, guard=guard))
        elif self._authorizer.is_first_silence(flow, source_port):
            # Most likely the sender's agent has yet to capture its pod, and will catch the retransmitted SYN.
            reason = f"an {'ambient' if flow.via_ztunnel else 'enrolled'} pod dialled without its proxy"
            log_tunnel_failure(replace(flow, mtls=False), source_port, Direction.INGRESS, reason)

    async def _establish_tunnel(self, wire: Socket, guard: ConnectionGuard) -> None:
        flow = guard.flow
        try:
            session = new_session(self._keyring, flow.destination, flow.source, server=True, links=bool(self._links))
            unread = await secure(wire, session, self._budget)
            if self._links and session.protocol == LINK_ALPN:
                await self._links.add(wire, session, unread, flow, guard.source_port)
            else:
                ServerTunnel(self._tunnels, guard, self._on_request).adopt(wire, session, unread)
        except HandshakeError as error:
            self._context.meter.failed_handshakes[Direction.INGRESS, error.cause] += 1
            log_tunnel_failure(flow, guard.source_port, Direction.INGRESS, error)

    def _on_request(self, tunnel: ServerTunnel, source_port: int) -> None:
        """Serve the sender's request for one connection. `source_port` is its application's, for the log."""
        source, destination, port = tunnel.flow.source, tunnel.flow.destination, tunnel.flow.port
        decision = self._authorizer.authorize(source.address, destination.address, port, tunnelled=True)

        # Check the tunnel. If it is aborted, the sender asks again on a new one.
        untrusted = tunnel.expired or not self._keyring.trusts(tunnel.peer_root)
        if self._retired or untrusted or decision is None or not decision.flow.source.has_owner_of(source):
            tunnel.abort()
            return
        if self._nursery is None:
            self._deferred.append((tunnel, source_port))
            return

        # Apply the decision.
        if not decision.answer.allowed:
            tunnel.refuse(self._authorizer.deny(decision, source_port))
            return

        # Dial the application.
        try:
            application = self._dialler.application(source.address, destination.address, port)
        except OSError as error:
            self._fail(tunnel, decision, source_port, error)
            return
        tunnel.guard(self._authorizer.new_guard(decision.flow, source_port, needs_allow=True))

        # Answer, and relay.
        if application.connecting:
            self._nursery.start_soon(self._wait_for_application, tunnel, decision, source_port, application)
        else:
            self._carry(tunnel, decision, source_port, application)

    async def _wait_for_application(
        self, tunnel: ServerTunnel, decision: LoggedDecision, source_port: int, application: Socket
    ) -> None:
        """Finish a request whose application has a full backlog. The wait is cut short if the tunnel ends."""
        try:
            with application, trio.move_on_after(limits.APPLICATION_TIMEOUT if tunnel.alive else 0) as timeout:
                tunnel.when_ended = timeout.cancel
                await application.finish_connecting()
                self._carry(tunnel, decision, source_port, application)
                return
            self._fail(tunnel, decision, source_port, TimeoutError())
        except OSError as error:
            self._fail(tunnel, decision, source_port, error)
        except trio.Cancelled:  # `run` is stopping, as for a hand-over, so the request is served again later
            tunnel.idle()
            self._deferred.append((tunnel, source_port))
            raise
        except Exception:
            log.exception("connection failed")  # one connection's fault must not end the others
            tunnel.abort()
        finally:
            tunnel.when_ended = None

    def _carry(self, tunnel: ServerTunnel, decision: LoggedDecision, source_port: int, application: Socket) -> None:
        """Give the application's socket to the relay, which also tells the sender that it is connected."""
        with application:
            if tunnel.alive:
                self._authorizer.log(decision, source_port, ConnectResult.CONNECTED, peer_serial=tunnel.peer_serial)
                tunnel.carry(application, Usage(source_port))

    def _fail(self, tunnel: ServerTunnel, decision: LoggedDecision, source_port: int, error: OSError) -> None:
        """Tell the sender that the connection is allowed but the application did not accept it."""
        if not tunnel.alive:
            return
        if isinstance(error, ConnectionError):
            outcome = ConnectResult.REFUSED
        elif isinstance(error, TimeoutError):
            outcome = ConnectResult.SILENT
        else:
            outcome = ConnectResult.UNREACHABLE
            reason = f"the application cannot be dialled: {error.strerror}"
            log_tunnel_failure(decision.flow, source_port, Direction.INGRESS, reason)
        self._authorizer.log(decision, source_port, outcome, peer_serial=tunnel.peer_serial)
        tunnel.refuse(outcome)
