"""A pod's connection to a cluster address: pick, decide, get a tunnel, open, answer the application, relay."""

import errno
from contextlib import suppress

import trio

from identity.keyring import Keyring
from policy.decide import Answer
from policy.flow import Direction, Flow
from proxy import limits
from proxy.balancer import Balancer
from proxy.capture.dial import Dialler
from proxy.capture.hold import HeldSyn
from proxy.capture.marks import Mark
from proxy.connection_log import log_tunnel_failure
from proxy.frames import Outcome, TunnelError
from proxy.judge import Judge, Watch
from proxy.pool import Pool
from proxy.relay.plain import join
from proxy.relay.python import Ending
from proxy.tunnel import ClientTunnel, new_session
from proxy.view import View

_MARKS = {Outcome.REFUSED: Mark.REFUSE, Outcome.UNREACHABLE: Mark.UNREACHABLE}


class _DialError(TunnelError):
    def __init__(self, error: OSError) -> None:
        super().__init__(f"the dial failed: {error.strerror}")
        self.unreachable = error.errno in (errno.EHOSTUNREACH, errno.ENETUNREACH)
        self.refused = error.errno == errno.ECONNREFUSED


class Outbound:
    def __init__(
        self, view: View, keyring: Keyring, judge: Judge, dialler: Dialler, pool: Pool, balancer: Balancer
    ) -> None:
        self._view = view
        self._keyring = keyring
        self._judge = judge
        self._dialler = dialler
        self._pool = pool
        self._balancer = balancer

    async def handle(self, syn: HeldSyn) -> None:
        """The SYN stays held through every failure, until there is an outcome or the application gives up."""
        await self._view.wait_for_owner(syn.ends.destination)
        port = syn.ends.source_port
        patience_ends = trio.current_time() + limits.DISAGREEMENT_WAIT
        delay = limits.FIRST_RETRY
        reported = None

        while ends := self._balancer.route(syn.ends):
            picked = ends != syn.ends
            if picked:
                await self._view.wait_for_owner(ends.destination)
            if not self._judge.is_own(flow := self._view.new_flow(ends)):
                return None
            answer = self._judge.decide(flow)
            if not (answer.allowed and (flow.mtls or (picked and flow.source.enrolled))):
                return self._judge.settle_at_syn(syn, flow, answer)
            if syn.abandoned():
                return None
            if not flow.mtls:
                return await self._in_plaintext(syn, flow, answer)
            try:
                if await self._through_tunnel(syn, flow, answer):
                    return None
            except TunnelError as error:
                if isinstance(error, _DialError) and error.unreachable:
                    return self._fail(syn, flow, answer, Outcome.UNREACHABLE)
                if isinstance(error, _DialError) and error.refused and trio.current_time() > patience_ends:
                    return self._fail(syn, flow, answer, Outcome.REFUSED)
                if reported != (reported := str(error)):
                    log_tunnel_failure(flow, port, Direction.EGRESS, error)
                await self._view.wait_for_change(delay)
                delay = min(2 * delay, limits.SLOWEST_RETRY)
        return syn.release(Mark.DIRECT)

    async def _in_plaintext(self, syn: HeldSyn, flow: Flow, answer: Answer) -> None:
        """If the SYN were released, the node would pick again, and perhaps an enrolled endpoint.

        The node table judges and cuts the far leg, like any connection that has no tunnel.
        """
        try:
            endpoint = await self._dialler.plain(flow.source.address, flow.destination.address, flow.port)
        except TimeoutError:
            return self._fail(syn, flow, answer, Outcome.SILENT)
        except OSError as error:
            refused = isinstance(error, ConnectionError)
            return self._fail(syn, flow, answer, Outcome.REFUSED if refused else Outcome.UNREACHABLE)
        with endpoint:
            self._judge.log(flow, syn.ends.source_port, answer, Outcome.CONNECTED)
            if application := await syn.accept(Mark.OUTBOUND):
                with application:
                    await join(application, endpoint)
        return None

    async def _through_tunnel(self, syn: HeldSyn, flow: Flow, answer: Answer) -> bool:
        """Returns False if the cluster changed first, and the connection must be decided again."""
        tunnel = None
        try:
            with self._judge.watch(flow, syn.ends.source_port, needs_allow=True) as watch:
                tunnel, outcome = await self._open(watch)
                watch.peer_root = tunnel.peer_root
                await watch.establish()
                if outcome is Outcome.CONNECTED:
                    self._judge.log(flow, syn.ends.source_port, answer, outcome, peer_serial=tunnel.peer_serial)
                else:
                    self._fail(syn, flow, answer, outcome)
                # From here on the application has its answer, and a tunnel that fails shows as a reset.
                with suppress(TunnelError):
                    if outcome is Outcome.CONNECTED:
                        application = await syn.accept(Mark.OUTBOUND)
                        await tunnel.wind_up(await tunnel.carry(application) if application else Ending.RESET_HERE)
                    self._pool.put(flow, tunnel)
                    tunnel = None
            return watch.established
        finally:
            if tunnel:
                tunnel.abort()

    async def _open(self, watch: Watch) -> tuple[ClientTunnel, Outcome]:
        while idle := self._pool.take(watch.flow):
            with suppress(TunnelError):  # it died while it was idle
                return await _request(idle, watch.source_port)
        watch.dialling = True
        fresh = await self._dial(watch.flow)
        watch.dialling = False
        return await _request(fresh, watch.source_port)

    async def _dial(self, flow: Flow) -> ClientTunnel:
        if self._view.is_local(flow.destination) and flow.destination.address not in self._view.captured:
            raise TunnelError("the destination is enrolled, and not captured yet")
        session = new_session(self._keyring, flow.source, flow.destination, server=False)
        try:
            wire = await self._dialler.tunnel(flow.source.address, flow.destination.address, flow.port)
        except OSError as error:
            raise _DialError(error) from None
        try:
            return await ClientTunnel.establish(wire, session)
        except BaseException:
            wire.close()
            raise

    def _fail(self, syn: HeldSyn, flow: Flow, answer: Answer, outcome: Outcome) -> None:
        self._judge.log(flow, syn.ends.source_port, answer, outcome)
        if outcome in _MARKS:
            syn.release(_MARKS[outcome])


async def _request(tunnel: ClientTunnel, source_port: int) -> tuple[ClientTunnel, Outcome]:
    try:
        await trio.lowlevel.checkpoint_if_cancelled()
        return tunnel, await tunnel.open(source_port)
    except BaseException:
        tunnel.abort()
        raise
