"""The HBONE routes of a pod whose links the relay process carries. proxy/hbone/ has those that Python carries."""

from functools import partial

from policy.flow import Direction, Flow
from proxy.authorizer import Authorizer
from proxy.capture.dial import Dialler
from proxy.capture.hold import HeldSyn
from proxy.connection_log import LoggedDecision
from proxy.fairness import QuotaError
from proxy.hbone.client import HboneOutbound
from proxy.hbone.links import HboneLinks
from proxy.hbone.server import HboneInbound
from proxy.links.dials import SharedDials
from proxy.links.pod_links import PodLinks
from proxy.node_context import NodeContext
from proxy.relay.frames import TunnelError
from proxy.sockets import Socket


class RelayedHboneOutbound(HboneOutbound):
    """Gets a link, decides by its server's identity, and leaves the SYN to the relay."""

    def __init__(self, authorizer: Authorizer, dialler: Dialler, hbone: HboneLinks, links: PodLinks) -> None:
        super().__init__(authorizer, dialler, hbone)
        self._relayed = links
        self._dials = SharedDials()

    async def connect(self, syn: HeldSyn, hope: LoggedDecision) -> None:
        flow, server = hope.flow, hope.flow.destination.address
        self._budget.require_room(server)
        while self._relayed.wants_another(flow):
            try:
                await self._dials.dial_or_wait(server, partial(self._dial_counted, flow))
            except (TunnelError, QuotaError):
                if self._relayed.choose(flow) is None:
                    raise
                break  # a busy link will do
        link = self._relayed.choose(flow)
        assert link is not None
        decision = link.authorize(flow.port)
        if decision is None:
            raise TunnelError("the server's trust domain is no longer trusted at this address")
        if decision.answer.allowed:
            link.open(syn, decision)
        else:
            self._authorizer.release_or_deny(syn, decision)

    async def _dial_counted(self, flow: Flow) -> None:
        self._budget.require_room(flow.destination.address)
        with self._budget.opening(flow.destination.address):
            await self._dial(flow)

    async def _establish(self, wire: Socket, flow: Flow) -> None:
        await self._relayed.add(wire, *await self._links.shake_hands(wire, flow, Direction.EGRESS), flow)


class RelayedHboneInbound(HboneInbound):
    """Accepts a link, and gives it to the relay. requests.py decides what is then asked on it."""

    def __init__(
        self, context: NodeContext, authorizer: Authorizer, dialler: Dialler, hbone: HboneLinks, links: PodLinks
    ) -> None:
        super().__init__(context, authorizer, dialler, hbone)
        self._relayed = links

    async def _establish(self, wire: Socket, flow: Flow, source_port: int) -> None:
        await self._relayed.add(wire, *await self._links.shake_hands(wire, flow, Direction.INGRESS), flow, source_port)
