"""The outbound path to a federated address: get a link, decide by its server's identity, send the request, relay."""

import trio

from policy.federation import HBONE_PORT
from policy.flow import Direction, Flow
from proxy import limits
from proxy.authorizer import Authorizer
from proxy.capture.dial import DialError, Dialler
from proxy.capture.hold import HeldSyn
from proxy.capture.marks import Mark
from proxy.connection_log import LoggedDecision
from proxy.hbone.http2 import SILENT, Headers, request
from proxy.hbone.link import HboneLink
from proxy.hbone.links import HboneLinks
from proxy.hbone.stream import HboneStream
from proxy.relay.frames import ConnectResult, TunnelError
from proxy.sockets import Socket


class HboneOutbound:
    """The HBONE route of one pod's `Outbound`."""

    def __init__(self, judge: Authorizer, dialler: Dialler, links: HboneLinks) -> None:
        self._authorizer = judge
        self._dialler = dialler
        self._links = links
        self._budget = links.shares[Direction.EGRESS]

    async def connect(self, syn: HeldSyn, hope: LoggedDecision) -> None:
        """Connect a held SYN to a federated address.

        The server's identity is unknown until the handshake, so the decision `hope` only says that some identity there
        would be allowed. Policy is checked again with the real one before any request is sent.

        After a TunnelError or a QuotaError the SYN is still held, and the caller must answer it or try again.
        """
        flow = hope.flow
        source, destination, port = flow.source.address, flow.destination.address, flow.port

        # Get a link.
        self._budget.require_room(destination)
        link = self._links.with_room(destination) or await self._get_link(flow)

        # Decide, with the identity in the server's certificate.
        decision = self._authorizer.authorize(source, destination, port, proved=link.peer)
        if decision is None:
            raise TunnelError(f"{link.peer.trust_domain} is no longer trusted at this address")
        if not decision.answer.allowed:
            self._authorizer.release_or_deny(syn, decision)
            return

        # Send the request, and pass the response on to the application.
        stream = link.open(request(source, syn.ends.source_port, destination, port))
        guard = self._authorizer.new_guard(decision.flow, syn.ends.source_port, needs_allow=True)
        self._links.guard(link, stream, guard)
        try:
            if await self._answer(syn, decision, link, stream):
                guard.mark_established()
        finally:
            if not guard.established:
                stream.close()

    async def _answer(self, syn: HeldSyn, decision: LoggedDecision, link: HboneLink, stream: HboneStream) -> bool:
        """Wait for the server's response, and answer the SYN to match. Returns whether the connection is open."""
        response = await _response_to(stream)
        status = response[b":status"]
        if status != b"200":
            silent = SILENT.items() <= response.items()
            outcome = ConnectResult.SILENT if silent else ConnectResult.REFUSED
            self._authorizer.log_syn(decision, syn, outcome, status=status[:3].decode("latin-1"))
            if not silent:
                syn.release(Mark.REFUSE)
            return False
        usage = self._authorizer.log_syn(decision, syn, ConnectResult.CONNECTED, peer_serial=link.peer_serial)
        application = await syn.accept(Mark.OUTBOUND)
        if application:
            self._links.start(stream.carry_and_log, application, decision, usage)
        return application is not None

    async def _get_link(self, flow: Flow) -> HboneLink:
        """Dial a link. Only one task at a time dials each server, so that a burst of connects shares one handshake."""
        server = flow.destination.address
        async with self._budget.peer_slot(server, width=1):
            link = self._links.with_room(server)
            if link:
                return link
            with self._budget.opening(server):
                await self._dial(flow)
        link = self._links.with_room(server)
        if link is None:
            raise TunnelError("the new link to the peer accepts no streams")
        return link

    async def _dial(self, flow: Flow) -> None:
        try:
            wire = await self._dialler.tunnel(flow.source.address, flow.destination.address, HBONE_PORT)
        except OSError as error:
            raise DialError(error) from None
        with wire:
            await self._establish(wire, flow)

    async def _establish(self, wire: Socket, flow: Flow) -> None:
        await self._links.establish(wire, flow)


async def _response_to(stream: HboneStream) -> Headers:
    with trio.move_on_after(limits.ANSWER_TIMEOUT):
        return await stream.response()
    raise TunnelError(f"the peer did not answer within {limits.ANSWER_TIMEOUT:g} s")
