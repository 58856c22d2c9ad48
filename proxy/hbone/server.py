"""The inbound path from an HBONE client: accept its link, and then serve each request on it.

A request gets a task of its own, which reads it, decides it, dials the application, answers and relays. The status is
200 if it is connected, 400 if the request is malformed, 401 if policy denies it, and 503 if it cannot be served.
"""

from http import HTTPStatus

import trio
from h2.errors import ErrorCodes

from policy.flow import Direction, Flow
from proxy import limits
from proxy.authorizer import Authorizer
from proxy.capture.dial import Dialler
from proxy.capture.hold import HeldSyn
from proxy.connection_log import LoggedDecision, Usage, log_tunnel_failure
from proxy.hbone.http2 import SILENT, response
from proxy.hbone.limits import MAX_UNAUTHENTICATED_LINKS
from proxy.hbone.link import HboneLink
from proxy.hbone.links import HboneLinks
from proxy.hbone.stream import HboneStream
from proxy.hbone.target import RequestError, claimed_source_port, requested_port
from proxy.node_context import NodeContext
from proxy.relay.frames import ConnectResult
from proxy.sockets import Socket
from proxy.tunnels.accept import accept_tunnel
from proxy.tunnels.handshake import HandshakeError


class HboneInbound:
    """The HBONE route of one pod's `Inbound`."""

    def __init__(self, view: NodeContext, judge: Authorizer, dialler: Dialler, links: HboneLinks) -> None:
        self._context = view
        self._authorizer = judge
        self._dialler = dialler
        self._links = links
        self._budget = links.shares[Direction.INGRESS]

    async def accept(self, syn: HeldSyn, flow: Flow) -> None:
        """Accept a link, and do its handshake.

        Anyone in a federated network gets this far, so the number of unauthenticated links is limited. A SYN beyond
        that limit is left unanswered, and its sender retransmits it.
        """
        source_port = syn.ends.source_port

        async def establish(wire: Socket) -> None:
            wire.share_port()  # or the pod could not move to Istio's mesh while it has a link
            await self._establish(wire, flow, source_port)

        try:
            await accept_tunnel(self._budget, syn, flow, establish, MAX_UNAUTHENTICATED_LINKS)
        except HandshakeError as error:
            self._context.meter.failed_handshakes[Direction.INGRESS, error.cause] += 1
            log_tunnel_failure(flow, source_port, Direction.INGRESS, error)

    async def _establish(self, wire: Socket, flow: Flow, source_port: int) -> None:
        await self._links.establish(wire, flow, self._on_request, source_port)

    def _on_request(self, link: HboneLink, stream: HboneStream) -> None:
        self._links.start(self._serve, link, stream)

    async def _serve(self, link: HboneLink, stream: HboneStream) -> None:
        assert stream.headers is not None
        source_port = claimed_source_port(stream.headers) or self._links.live.get(link, 0)
        try:
            decision = None if stream.broken else self._admit(link, stream, source_port)
            if decision:
                await self._connect(link, stream, decision, source_port)
        finally:
            stream.close()

    def _admit(self, link: HboneLink, stream: HboneStream, source_port: int) -> LoggedDecision | None:
        """Read and decide a request. Returns the decision if it may go ahead, or else answers it and returns None."""
        assert stream.headers is not None
        source, dialled = link.flow.source.address, self._context.cluster.endpoint(link.flow.destination.address)
        try:
            port = requested_port(stream.headers, self._context.cluster, dialled)
        except RequestError as error:
            log_tunnel_failure(link.flow, source_port, Direction.INGRESS, error)
            link.answer(stream, response(error.status), final=True)
            return None
        decision = self._authorizer.authorize(source, dialled.address, port, proved=link.peer)
        if decision is None or not self._links.admits_streams(link):
            link.drain()
            link.release(stream, ErrorCodes.REFUSED_STREAM)  # so that its client asks again, on a new link
        elif not decision.answer.allowed:
            silent = self._authorizer.deny(decision, source_port) is ConnectResult.SILENT
            link.answer(stream, response(HTTPStatus.UNAUTHORIZED, SILENT if silent else None), final=True)
        elif shortage := self._budget.shortage(source):
            self._fail(link, stream, decision, source_port, ConnectResult.REFUSED, limit=shortage)
        else:
            return decision
        return None

    async def _connect(self, link: HboneLink, stream: HboneStream, decision: LoggedDecision, source_port: int) -> None:
        """Dial the application for an allowed request, answer, and relay until the connection is over."""
        guard = self._authorizer.new_guard(decision.flow, source_port, needs_allow=True)
        self._links.guard(link, stream, guard)
        application = None
        try:
            with stream.until_broken():
                application = await self._dial(decision)
        except (OSError, trio.TooSlowError) as error:
            outcome = ConnectResult.REFUSED if isinstance(error, ConnectionError) else ConnectResult.UNREACHABLE
            self._fail(link, stream, decision, source_port, outcome)
            return
        if application is None:  # the stream was reset or cut during the dial
            return
        with application:
            if not stream.broken:
                self._authorizer.log(decision, source_port, ConnectResult.CONNECTED, peer_serial=link.peer_serial)
                link.answer(stream, response(HTTPStatus.OK), final=False)
                guard.mark_established()
                await stream.carry_and_log(application, decision, Usage(source_port))

    async def _dial(self, decision: LoggedDecision) -> Socket:
        flow = decision.flow
        application = self._dialler.application(flow.source.address, flow.destination.address, flow.port)
        if application.connecting:
            with trio.fail_after(limits.APPLICATION_TIMEOUT):
                await application.finish_connecting()
        return application

    def _fail(
        self,
        link: HboneLink,
        stream: HboneStream,
        decision: LoggedDecision,
        source_port: int,
        outcome: ConnectResult,
        **more: object,
    ) -> None:
        self._authorizer.log(decision, source_port, outcome, None, peer_serial=link.peer_serial, **more)
        link.answer(stream, response(HTTPStatus.SERVICE_UNAVAILABLE), final=True)
