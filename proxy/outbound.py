"""The outbound path: from a captured pod's held SYN to a connection, a refusal or silence.

The application's `connect()` waits for as long as its SYN is held. One attempt has three phases:

1. Pick. If the address is a Service's or a host port, the balancer picks the endpoint.
2. Decide the pod's egress to that endpoint. A denial refuses the SYN, or drops it if the denial is a silent one.
3. Connect, by one of four routes:

    direct      no mutual TLS is needed. The SYN is released, and the proxy sees no more of the connection
    plaintext   the same, but the balancer picked the endpoint. The proxy dials it and relays the bytes
    HBONE       the server is an ambient pod, or is in a federated network. See hbone/client.py
    tunnel      both pods are enrolled. The proxy takes a tunnel that has room or dials one, and asks the far proxy,
                which decides ingress and dials its application

On a link, which is a `watchword/2` tunnel or an HBONE link, the relay process does the asking (see links/). It usually
gets a grant with the SYN, so that the next connections to the same port never come here.

Where the proxy carries the connection, it accepts the application's SYN only once the far application has accepted.
So `connect()` reports the true outcome, and no application byte has been sent before then, which makes it safe to
try again. `handle` does so, from the first phase, whenever a tunnel fails or the guard is revoked during set-up.
A failed tunnel is never a reason to fall back to plaintext.

The attempts end with an outcome, or when the application gives up. `SynHolder` then cancels the task.
"""

import math
from functools import partial
from typing import NamedTuple

import trio

from identity.keyring import Keyring
from identity.tls import HandshakeFailure
from kernel.inet import Address
from policy.ambient import is_link
from policy.flow import Direction, Flow
from proxy import limits
from proxy.authorizer import Authorizer
from proxy.balancer import Balancer
from proxy.capture.dial import DialError, Dialler
from proxy.capture.hold import HeldSyn
from proxy.capture.marks import Mark
from proxy.connection_log import LoggedDecision, log_tunnel_failure
from proxy.fairness import QuotaError
from proxy.guards import ConnectionGuard
from proxy.hbone.client import HboneOutbound
from proxy.links.dials import SharedDials
from proxy.links.pod_links import PodLinks
from proxy.node_context import NodeContext
from proxy.relay.frames import ConnectResult, TunnelError
from proxy.relay.plaintext import PlaintextRelay
from proxy.tunnels.handshake import LINK_ALPN, HandshakeError, new_session, secure
from proxy.tunnels.pool import TunnelPool
from proxy.tunnels.tunnel import ClientTunnel, Tunnels

_TRANSIENT_CAUSES = (HandshakeFailure.NO_OWN_CERTIFICATE, HandshakeFailure.CLOSED, HandshakeFailure.TIMEOUT)
# How a SYN is released to report each failure. For SILENT it is not released at all.
_FAILURE_MARKS = {ConnectResult.REFUSED: Mark.REFUSE, ConnectResult.UNREACHABLE: Mark.UNREACHABLE}


class _Retry(NamedTuple):
    """The result of an attempt that has left the SYN held."""

    flow: Flow
    failure: str | None = None  # what to log, if anything
    pause: bool = False  # whether to wait before the next attempt
    keep_endpoint: bool = False  # whether the next attempt must not pick again, since a link to this one is ready


class Outbound:
    """Handles the connections that one captured pod opens."""

    def __init__(
        self,
        view: NodeContext,
        keyring: Keyring,
        judge: Authorizer,
        dialler: Dialler,
        tunnels: Tunnels,
        joints: PlaintextRelay,
        balancer: Balancer,
        hbone: HboneOutbound,
        links: PodLinks | None = None,
    ) -> None:
        self._context = view
        self._keyring = keyring
        self._authorizer = judge
        self._dialler = dialler
        self._tunnels = tunnels
        self._budget = tunnels.shares[Direction.EGRESS]
        self._plaintext = joints
        self._balancer = balancer
        self._hbone = hbone
        self._links = links
        self._dials = SharedDials()
        self._without_links: dict[Address, float] = {}  # when each peer last chose `watchword/1`
        self.pool = TunnelPool()

    async def handle(self, syn: HeldSyn) -> None:
        """Make attempts until the SYN has an outcome, or the application gives up."""
        await self._context.wait_for_owner(syn.ends.destination)
        refuse_after = trio.current_time() + limits.DISAGREEMENT_WAIT
        delay = limits.MIN_RETRY_DELAY
        last_logged = retry = None

        while retry := await self._attempt(syn, refuse_after, retry):
            if retry.failure is not None and retry.failure != last_logged:
                last_logged = retry.failure
                log_tunnel_failure(retry.flow, syn.ends.source_port, Direction.EGRESS, retry.failure)
            if retry.pause:
                await self._context.wait_for_change(delay)
                delay = min(2 * delay, limits.MAX_RETRY_DELAY)

    def blank_tunnel(self, flow: Flow, _tunnel_port: int = 0) -> ClientTunnel:
        """A tunnel that has yet to be established or resumed. It goes into the pool whenever it becomes idle."""
        if len(self._without_links) >= limits.MAX_REMEMBERED_ADDRESSES:
            self._without_links.clear()
        self._without_links[flow.destination.address] = trio.current_time()
        return ClientTunnel(self._tunnels, flow, self.pool.put)

    async def _attempt(self, syn: HeldSyn, refuse_after: float, last: _Retry | None) -> _Retry | None:
        """Pick, decide and connect, once. Returns None if there is nothing more to do for this SYN."""
        # Pick.
        ends = self._balancer.route(syn.cluster_ends)
        if ends is None:  # no tunnel can be involved, so the node routes it and the node table decides it
            syn.release(Mark.DIRECT)
            return None
        picked = ends != syn.cluster_ends
        if picked and last and last.keep_endpoint:
            ends = ends._replace(destination=last.flow.destination.address, destination_port=last.flow.port)
        if picked:
            await self._context.wait_for_owner(ends.destination)

        # Decide. Nothing may yield from here until `_via_tunnel` has its guard, or a change could be missed.
        decision = self._authorizer.authorize(ends.source, ends.destination, ends.destination_port)
        if decision is None or decision.flow.source.ambient:
            return None  # if the pod has just been given to Istio, the retransmitted SYN finds ztunnel
        flow = decision.flow
        is_to_hbone_port = is_link(self._context.cluster, flow)
        if is_to_hbone_port and syn.is_ztunnels_last_dial:
            syn.release(Mark.DIRECT)  # the tables decide a link
            return None
        proxied = flow.mtls or (picked and flow.source.enrolled)
        if not (decision.answer.allowed and proxied):
            self._authorizer.release_or_deny(syn, decision)  # a denial, or the direct route
            return None
        if syn.abandoned():
            return None

        # Connect.
        try:
            if not flow.mtls:
                await self._via_plaintext(syn, decision)
            elif is_to_hbone_port:
                self._fail(syn, decision, ConnectResult.REFUSED, limit="the port is kept for HBONE")
            elif flow.destination.federated or flow.via_ztunnel:
                await self._hbone.connect(syn, decision)
            elif not self._open_on_link(syn, decision, accept_busy=last is not None):
                return await self._via_tunnel(syn, decision)
            if picked and self._links and syn.left_to_relay:
                self._links.offer_route(syn.cluster_ends, self._balancer.random_choices(syn.cluster_ends))
        except QuotaError as error:
            self._fail(syn, decision, ConnectResult.REFUSED, limit=str(error))
        except TunnelError as error:
            if isinstance(error, DialError) and error.timed_out:
                self._record_if_dropped(syn, decision)
            return self._fail_or_retry(syn, decision, error, refuse_after)
        except trio.Cancelled:
            self._record_if_dropped(syn, decision)
            raise
        return None

    def _record_if_dropped(self, syn: HeldSyn, decision: LoggedDecision) -> None:
        """A tunnel's dial that the server's node drops never has an outcome, and so no line that would count it."""
        is_dropped = decision.flow.mtls and decision.is_dropped_at_destination()
        if is_dropped and self._authorizer.is_first_silence(decision.flow, syn.ends.source_port):
            decision.record("silent", self._authorizer.service_of(syn, decision))

    async def _via_plaintext(self, syn: HeldSyn, decision: LoggedDecision) -> None:
        """Relay to the endpoint that the balancer picked, with no tunnel.

        The SYN cannot simply be released: the node would pick again, and might pick an enrolled endpoint. There is no
        guard, because the proxy's connection to the endpoint is policed and cut like any other that has no tunnel.
        """
        flow = decision.flow
        self._budget.require_room(flow.destination.address)
        with self._budget.opening(flow.destination.address):
            try:
                endpoint = await self._dialler.plain(flow.source.address, flow.destination.address, flow.port)
            except TimeoutError:
                self._fail(syn, decision, ConnectResult.SILENT)
            except ConnectionError:
                self._fail(syn, decision, ConnectResult.REFUSED)
            except OSError:
                self._fail(syn, decision, ConnectResult.UNREACHABLE)
            else:
                with endpoint:
                    usage = self._authorizer.log_syn(decision, syn, ConnectResult.CONNECTED)
                    application = await syn.accept(Mark.OUTBOUND)
                    if application and self._links:
                        self._links.plaintext.join(application, endpoint, decision, syn.ends)
                    elif application:
                        self._plaintext.join(application, endpoint, decision.pair, usage, decision.log_end)

    def _open_on_link(self, syn: HeldSyn, decision: LoggedDecision, *, accept_busy: bool) -> bool:
        """Leave the SYN to the relay process, if a `watchword/2` tunnel has room for it. Raises QuotaError."""
        link = self._links.choose(decision.flow) if self._links else None
        if not (self._links and link) or (not accept_busy and self._links.wants_another(decision.flow)):
            return False
        if link.connections:  # the link itself counts as its first connection
            self._budget.require_room(link.peer.address)
        link.open(syn, decision)
        return True

    def _may_have_links(self, flow: Flow) -> bool:
        """Whether a dial may lead to a link. A peer that has lacked them is tried again, since it may be upgraded."""
        lacked_at = self._without_links.get(flow.destination.address, -math.inf)
        return self._links is not None and trio.current_time() > lacked_at + limits.IDLE_TUNNEL_LIFETIME

    async def _via_tunnel(self, syn: HeldSyn, decision: LoggedDecision) -> _Retry | None:
        """Get a tunnel. If that is `watchword/1`, ask the far proxy for the connection, and pass its answer on."""
        flow = decision.flow
        guard = self._authorizer.new_guard(flow, syn.ends.source_port, needs_allow=True)
        pooled = None if self._may_have_links(flow) else self.pool.take(flow, self._keyring.trusts)
        tunnel = pooled or await self._wait_for_tunnel(guard, syn)
        if tunnel is None:
            return _Retry(flow, keep_endpoint=not guard.ended)
        guard.depend_on_root(tunnel.peer_root)
        tunnel.guard(guard)

        try:
            outcome = await tunnel.open(guard.source_port)
        except TunnelError:
            if pooled or guard.ended:  # it died while it was idle, or the guard aborted it: neither is a fault
                return _Retry(flow)
            raise
        if guard.ended:
            return _Retry(flow)

        await self._answer(syn, decision, tunnel, outcome)
        return None

    async def _wait_for_tunnel(self, guard: ConnectionGuard, syn: HeldSyn) -> ClientTunnel | None:
        """Get a `watchword/1` tunnel, from the pool or by dialling. The guard stays registered, and will abort it.

        Returns None, and releases the guard, if the dial has led to a link or if the guard is revoked meanwhile.
        """
        flow = guard.flow
        peer = flow.destination.address, flow.port
        with guard:
            guard.start_dialling()
            if self._may_have_links(flow):
                tunnel = await self._dials.dial_or_wait(peer, partial(self._dial_tunnel, flow))
            else:
                async with self._budget.peer_slot(peer):
                    if syn.abandoned():
                        return None
                    # In a burst of connections, a tunnel may have become idle during the wait.
                    tunnel = self.pool.take(flow, self._keyring.trusts) or await self._dial_tunnel(flow)
            if tunnel:
                guard.finish_dialling()
                guard.on_revoke(tunnel.abort)
            return tunnel
        return None  # the guard was revoked, which cancelled the block

    async def _dial_tunnel(self, flow: Flow) -> ClientTunnel | None:
        """Returns None if the peer speaks `watchword/2`. The relay process then has the tunnel."""
        server = flow.destination.address
        if self._context.is_local(flow.destination) and server not in self._context.captured:
            raise TunnelError("the destination is enrolled, and not captured yet")
        self._budget.require_room(server)
        with self._budget.opening(server):
            session = new_session(self._keyring, flow.source, flow.destination, server=False, links=bool(self._links))
            try:
                wire = await self._dialler.tunnel(flow.source.address, server, flow.port)
            except OSError as error:
                raise DialError(error) from None
            with wire:
                unread = await secure(wire, session, self._budget)
                if self._links and session.protocol == LINK_ALPN:
                    self._without_links.pop(server, None)
                    await self._links.add(wire, session, unread, flow)
                    return None
                tunnel = self.blank_tunnel(flow)
                tunnel.adopt(wire, session, unread)
            return tunnel

    async def _answer(
        self, syn: HeldSyn, decision: LoggedDecision, tunnel: ClientTunnel, outcome: ConnectResult
    ) -> None:
        """Give the application the far proxy's answer. After this, a tunnel that fails shows as a reset."""
        try:
            if outcome is ConnectResult.CONNECTED:
                usage = self._authorizer.log_syn(decision, syn, outcome, peer_serial=tunnel.peer_serial)
                tunnel.carry(await syn.accept(Mark.OUTBOUND), usage)
            else:
                self._fail(syn, decision, outcome)
                tunnel.idle()
        except BaseException:
            tunnel.abort()
            raise

    def _fail_or_retry(
        self, syn: HeldSyn, decision: LoggedDecision, error: TunnelError, refuse_after: float
    ) -> _Retry | None:
        """After a tunnel or an HBONE link has failed, tell the application only if trying again is unlikely to help."""
        if isinstance(error, HandshakeError) and not error.is_counted:
            error.is_counted = True
            self._context.meter.failed_handshakes[Direction.EGRESS, error.cause] += 1
        if isinstance(error, DialError) and error.unreachable:
            self._fail(syn, decision, ConnectResult.UNREACHABLE)
            return None
        if _is_refusal(error, decision.flow) and trio.current_time() > refuse_after:
            self._fail(syn, decision, ConnectResult.REFUSED)
            return None
        has_waited = isinstance(error, DialError) and error.timed_out
        return _Retry(decision.flow, str(error), pause=not has_waited)

    def _fail(self, syn: HeldSyn, decision: LoggedDecision, outcome: ConnectResult, **more: object) -> None:
        self._authorizer.log_syn(decision, syn, outcome, **more)
        if outcome in _FAILURE_MARKS:
            syn.release(_FAILURE_MARKS[outcome])


def _is_refusal(error: TunnelError, flow: Flow) -> bool:
    """Whether the application should be refused if this failure lasts for `DISAGREEMENT_WAIT`.

    A failed handshake counts only over HBONE, where someone has to correct a trust bundle. An enrolled pod's
    certificate that fails is soon renewed.
    """
    if isinstance(error, HandshakeError):
        return (flow.destination.federated or flow.via_ztunnel) and error.cause not in _TRANSIENT_CAUSES
    return isinstance(error, DialError) and error.refused
