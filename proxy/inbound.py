"""A connection to a pod from a cluster address: a tunnel if the peer is enrolled, else a decision at the SYN."""

from contextlib import nullcontext, suppress

import trio
from msgspec.structs import replace

from identity.keyring import Keyring
from kernel.inet import FourTuple
from policy.flow import Direction, Flow
from proxy import limits
from proxy.capture.dial import Dialler, is_tunnel_port
from proxy.capture.hold import HeldSyn
from proxy.capture.marks import Mark
from proxy.connection_log import log_tunnel_failure
from proxy.frames import Outcome, TunnelError
from proxy.judge import Judge, Watch
from proxy.sockets import Socket
from proxy.tunnel import ServerTunnel, new_session
from proxy.view import View


class Inbound:
    def __init__(self, view: View, keyring: Keyring, judge: Judge, dialler: Dialler) -> None:
        self._view = view
        self._keyring = keyring
        self._judge = judge
        self._dialler = dialler

    async def handle(self, syn: HeldSyn) -> None:
        await self._view.wait_for_owner(syn.ends.source)
        flow, port = self._view.new_flow(syn.ends), syn.ends.source_port
        if not self._judge.is_own(flow):
            return
        if not flow.mtls:
            self._judge.settle_at_syn(syn, flow, self._judge.decide(flow))
        elif is_tunnel_port(port):
            with self._judge.watch(flow, port, needs_allow=False) as watch:
                if wire := await syn.accept(Mark.INBOUND):
                    with wire:
                        await self._serve(wire, syn.ends, watch)
        elif self._judge.is_first_silence(flow, port):
            # Most likely the sender's agent has yet to capture its pod, and will catch the retransmission.
            log_tunnel_failure(flow, port, Direction.INGRESS, "an enrolled pod dialled without its proxy")

    async def _serve(self, wire: Socket, ends: FourTuple, watch: Watch) -> None:
        flow = watch.flow
        try:
            session = new_session(self._keyring, flow.destination, flow.source, server=True)
            tunnel = await ServerTunnel.establish(wire, session)
        except TunnelError as error:
            log_tunnel_failure(flow, ends.source_port, Direction.INGRESS, error)
            return
        watch.peer_root = tunnel.peer_root
        with suppress(TunnelError):  # which is how every tunnel ends: the sender closes it
            while True:
                source_port = await tunnel.next_open()
                if tunnel.expired or not await self._connect(tunnel, ends, flow, source_port):
                    return

    async def _connect(self, tunnel: ServerTunnel, ends: FourTuple, proved: Flow, source_port: int) -> bool:
        """Decide, answer and relay one connection. Returns whether the tunnel can take another."""
        flow = replace(self._view.new_flow(ends), mtls=True)
        if not (flow.source.has_owner_of(proved.source) and self._judge.is_own(flow)):
            return False
        answer = self._judge.decide(flow)
        if not answer.allowed:
            await tunnel.answer(self._judge.deny(flow, source_port, answer))
            return True

        with self._judge.watch(flow, source_port, needs_allow=True) as watch:
            application = await self._dial_application(flow)
            outcome = Outcome.CONNECTED if isinstance(application, Socket) else application
            with application if isinstance(application, Socket) else nullcontext():
                await watch.establish()
                self._judge.log(flow, source_port, answer, outcome, peer_serial=tunnel.peer_serial)
                await tunnel.answer(outcome)
                if isinstance(application, Socket):
                    await tunnel.wind_up(await tunnel.carry(application))
        return not watch.scope.cancel_called

    async def _dial_application(self, flow: Flow) -> Socket | Outcome:
        with trio.move_on_after(limits.APPLICATION_TIMEOUT):
            try:
                return await self._dialler.application(flow.source.address, flow.destination.address, flow.port)
            except ConnectionError:
                return Outcome.REFUSED
            except OSError as error:
                log_tunnel_failure(flow, 0, Direction.INGRESS, f"the application cannot be dialled: {error.strerror}")
                return Outcome.UNREACHABLE
        return Outcome.SILENT
