"""A tunnel: mutual TLS between two pods, which carries one connection after another."""

import math
from abc import ABC, abstractmethod
from contextlib import suppress
from datetime import UTC, datetime
from typing import Self

import trio

from identity.keyring import Keyring
from identity.svid import CertificateError
from identity.tls import Session, TlsError
from policy.flow import Endpoint
from proxy import limits
from proxy.frames import ALPN, LAST_CONNECTION, Frame, Kind, Outcome, TunnelError
from proxy.relay.python import Ending, Relay
from proxy.sockets import Socket

_HANDSHAKE_READ_SIZE = 16384


def new_session(keyring: Keyring, own: Endpoint, peer: Endpoint, *, server: bool) -> Session:
    """A session that succeeds only if the peer's certificate names the owner of the peer's address."""
    assert own.identity is not None
    assert peer.identity is not None
    try:
        return Session(keyring.credentials(own.identity), peer.identity, ALPN, server=server)
    except (CertificateError, TlsError) as error:
        raise TunnelError(str(error)) from None


class _Tunnel(ABC):
    """What the two ends have in common. After a TunnelError or a cancellation, a tunnel is only good to abort."""

    def __init__(self, wire: Socket, session: Session) -> None:
        self._wire = wire
        self._relay = Relay(wire, session)
        self._expiry = session.expiry
        self._connection = 0
        self.peer_root = session.peer_root
        self.peer_serial = f"{session.peer_leaf.serial_number:x}"

    @classmethod
    async def establish(cls, wire: Socket, session: Session) -> Self:
        try:
            with trio.fail_after(limits.HANDSHAKE_TIMEOUT):
                await _shake_hands(wire, session)
        except trio.TooSlowError:
            raise TunnelError(f"the TLS handshake took more than {limits.HANDSHAKE_TIMEOUT:g} s") from None
        except (OSError, TlsError) as error:
            raise TunnelError(str(error)) from None
        return cls(wire, session)

    @property
    def expired(self) -> bool:
        return self._expiry <= datetime.now(UTC)

    async def carry(self, application: Socket) -> Ending:
        """Relay the connection that was just opened, and end the application's side of it as the far side ended."""
        with application:
            ending = await self._relay.carry(self._connection, application)
            if ending is Ending.CLEAN:
                application.finish()
            return ending

    async def wind_up(self, ending: Ending) -> None:
        """Make the tunnel ready for its next connection."""
        if ending is Ending.RESET_HERE:
            self._queue(Kind.RESET)
        # After a clean end, bytes may still be on their way to a slow reader, and it is owed them all.
        with trio.move_on_after(math.inf if ending is Ending.CLEAN else limits.RESET_TIMEOUT):
            return await self._exchange_done()
        raise TunnelError("the peer did not finish a connection that was reset")

    def abort(self) -> None:
        self._wire.close()

    @abstractmethod
    async def _exchange_done(self) -> None: ...

    def _queue(self, kind: Kind, payload: bytes = b"") -> None:
        self._relay.queue(Frame(kind, self._connection, payload))


class ClientTunnel(_Tunnel):
    @property
    def reusable(self) -> bool:
        return not self.expired and self._connection < LAST_CONNECTION and self._wire.is_quiet()

    async def open(self, source_port: int) -> Outcome:
        """Ask for a connection. No application byte goes with the request, so a failed one is safe to repeat."""
        self._connection += 1
        self._queue(Kind.OPEN, source_port.to_bytes(2))
        await self._relay.flush()
        frame = await self._relay.receive()
        if (frame.kind, frame.connection) != (Kind.ANSWER, self._connection):
            raise frame.out_of_turn()
        try:
            return Outcome(frame.payload[0])
        except ValueError:
            return Outcome.REFUSED  # a later version's reason for saying no

    def close(self) -> None:
        self._wire.finish()

    async def _exchange_done(self) -> None:
        await self._relay.flush()
        while True:
            frame = await self._relay.receive()
            if frame.connection != self._connection or frame.kind in (Kind.OPEN, Kind.ANSWER):
                raise frame.out_of_turn()
            if frame.kind is Kind.DONE:
                return


class ServerTunnel(_Tunnel):
    async def next_open(self) -> int:
        """Wait for the next connection, and return the client application's port."""
        while True:
            frame = await self._relay.receive()
            if (frame.kind, frame.connection) == (Kind.OPEN, self._connection + 1):
                self._connection += 1
                return int.from_bytes(frame.payload)
            # The client may have sent more of the last connection before it learnt of a reset.
            late = frame.kind in (Kind.DATA, Kind.END, Kind.RESET) and 0 < frame.connection <= self._connection
            if not late:
                raise frame.out_of_turn()

    async def answer(self, outcome: Outcome) -> None:
        self._queue(Kind.ANSWER, bytes([outcome]))
        await self._relay.flush()

    async def _exchange_done(self) -> None:
        self._queue(Kind.DONE)
        await self._relay.flush()


async def _shake_hands(wire: Socket, session: Session) -> None:
    while True:
        try:
            complete = session.handshake()
        except TlsError:
            with suppress(OSError):
                await wire.send(bytearray(session.outgoing()))  # the alert, which tells the peer why
            raise
        await wire.send(bytearray(session.outgoing()))
        if complete:
            return
        if not (data := await wire.receive(_HANDSHAKE_READ_SIZE)):
            raise TlsError("the peer closed the connection during the TLS handshake")
        session.feed(data)
