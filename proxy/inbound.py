"""A connection to a pod from a cluster address: a tunnel if the peer is enrolled, else a decision at the SYN."""

import structlog
import trio

from identity.keyring import Keyring
from policy.flow import Direction, Flow
from proxy.capture.dial import Dialler, is_tunnel_port
from proxy.capture.hold import HeldSyn
from proxy.capture.marks import Mark
from proxy.connection_log import log_tunnel_failure
from proxy.frames import Outcome, TunnelError
from proxy.handshake import new_session
from proxy.judge import Judge
from proxy.sockets import Socket
from proxy.tunnel import ServerTunnel, Tunnels
from proxy.view import View
from proxy.watch import Watch

log = structlog.get_logger()


class Inbound:
    def __init__(self, view: View, keyring: Keyring, judge: Judge, dialler: Dialler, tunnels: Tunnels) -> None:
        self._view = view
        self._keyring = keyring
        self._judge = judge
        self._dialler = dialler
        self._tunnels = tunnels

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        """Hosts the tasks that answer tunnels' requests."""
        async with trio.open_nursery() as self._nursery:
            task_status.started()
            await trio.sleep_forever()

    async def handle(self, syn: HeldSyn) -> None:
        source, source_port, destination, port = syn.ends
        await self._view.wait_for_owner(source)
        if (ruling := self._judge.rule(source, destination, port)) is None:
            return
        if not ruling.flow.mtls:
            self._judge.settle_at_syn(syn, ruling)
        elif is_tunnel_port(source_port):
            with self._judge.watch(ruling.flow, source_port, needs_allow=False) as watch:
                if wire := await syn.accept(Mark.INBOUND):
                    with wire:
                        await self._establish(wire, watch)
        elif self._judge.is_first_silence(ruling.flow, source_port):
            # Most likely the sender's agent has yet to capture its pod, and will catch the retransmission.
            log_tunnel_failure(ruling.flow, source_port, Direction.INGRESS, "an enrolled pod dialled without its proxy")

    async def _establish(self, wire: Socket, watch: Watch) -> None:
        flow = watch.flow
        try:
            session = new_session(self._keyring, flow.destination, flow.source, server=True)
            await ServerTunnel(self._tunnels, watch, self._asked).establish(wire, session)
        except TunnelError as error:
            log_tunnel_failure(flow, watch.source_port, Direction.INGRESS, error)

    def _asked(self, tunnel: ServerTunnel, source_port: int) -> None:
        self._nursery.start_soon(self._see_through, tunnel, source_port)

    async def _see_through(self, tunnel: ServerTunnel, source_port: int) -> None:
        answered = False
        try:
            answered = tunnel.alive and not tunnel.expired and await self._answer(tunnel, source_port)
        except Exception:
            log.exception("connection failed", source=str(tunnel.flow.source.address))
        finally:
            if not answered:
                tunnel.abort()

    async def _answer(self, tunnel: ServerTunnel, source_port: int) -> bool:
        """Decide one connection, and dial its application. False if the tunnel cannot go on."""
        proved = tunnel.flow
        ruling = self._judge.rule(proved.source.address, proved.destination.address, proved.port, tunnelled=True)
        if ruling is None or not ruling.flow.source.has_owner_of(proved.source):
            return False
        if not ruling.answer.allowed:
            tunnel.refuse(self._judge.deny(ruling, source_port))
            return True

        with self._judge.watch(ruling.flow, source_port, needs_allow=True) as watch:
            application = await self._dial_application(ruling.flow)
            if isinstance(application, Outcome):
                self._judge.log(ruling, source_port, application, peer_serial=tunnel.peer_serial)
                tunnel.refuse(application)
                return True
            with application:
                await watch.establish()
                self._judge.log(ruling, source_port, Outcome.CONNECTED, peer_serial=tunnel.peer_serial)
                tunnel.carry(application, watch)
        return watch.established

    async def _dial_application(self, flow: Flow) -> Socket | Outcome:
        try:
            return await self._dialler.application(flow.source.address, flow.destination.address, flow.port)
        except TimeoutError:
            return Outcome.SILENT
        except ConnectionError:
            return Outcome.REFUSED
        except OSError as error:
            log_tunnel_failure(flow, 0, Direction.INGRESS, f"the application cannot be dialled: {error.strerror}")
            return Outcome.UNREACHABLE
