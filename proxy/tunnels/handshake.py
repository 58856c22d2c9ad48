"""The TLS handshake of a tunnel or an HBONE link: from a connected socket to a verified peer."""

from contextlib import suppress

import trio

from identity.keyring import Keyring
from identity.svid import CertificateError
from identity.tls import ExpectedPeer, HandshakeFailure, Session, TlsError
from policy.flow import Endpoint
from proxy import limits
from proxy.fairness import PodBudget
from proxy.relay.frames import ALPN, TunnelError
from proxy.sockets import Socket

LINK_ALPN = b"watchword/2"

_READ_SIZE = 16384
_RECORD_HEADER = 5


class HandshakeError(TunnelError):
    """A TLS handshake failed, or could not begin. `cause` is the label under which it is counted."""

    def __init__(self, reason: object, cause: HandshakeFailure) -> None:
        super().__init__(str(reason))
        self.cause = cause
        self.is_counted = False  # several connects may fail with this one error


def new_session(keyring: Keyring, own: Endpoint, peer: Endpoint, *, server: bool, links: bool = False) -> Session:
    """A session that succeeds only if the peer's certificate names the owner of the peer's address.

    With `links` it prefers `watchword/2`, which only the relay process speaks.
    """
    assert peer.identity is not None
    return session_with(keyring, own, peer.identity, (LINK_ALPN, ALPN) if links else ALPN, server=server)


def session_with(
    keyring: Keyring, own: Endpoint, peer: ExpectedPeer, protocol: bytes | tuple[bytes, ...], *, server: bool
) -> Session:
    """A session that shows the certificate of `own`, and requires this peer and this ALPN protocol."""
    assert own.identity is not None
    try:
        return Session(keyring.credentials(own.identity), peer, protocol, server=server)
    except CertificateError as error:
        raise HandshakeError(error, HandshakeFailure.NO_OWN_CERTIFICATE) from None
    except TlsError as error:
        raise HandshakeError(error, error.cause) from None


async def secure(wire: Socket, session: Session, budget: PodBudget) -> bytes:
    """Like `shake_hands`, within the pod's quota of handshakes. It also starts the socket's keepalives."""
    wire.keep_alive_every(budget.commons.keepalive)
    async with budget.handshakes:
        unread = await shake_hands(wire, session, budget.turn)
    await trio.lowlevel.checkpoint_if_cancelled()  # a guard may have been revoked during the last step
    return unread


async def shake_hands(wire: Socket, session: Session, turn: trio.Lock) -> bytes:
    """Complete the handshake, or raise HandshakeError. Returns the bytes that followed the peer's last record of it.

    One step of a handshake can take a millisecond of CPU time. So that a pod with many cannot stall the others, the
    handshakes that share the lock `turn` take only one step between them in each round of the event loop.
    """
    try:
        with trio.fail_after(limits.HANDSHAKE_TIMEOUT):
            return await _exchange(wire, session, turn)
    except trio.TooSlowError:
        reason = f"the TLS handshake took more than {limits.HANDSHAKE_TIMEOUT:g} s"
        raise HandshakeError(reason, HandshakeFailure.TIMEOUT) from None
    except OSError as error:
        raise HandshakeError(error, HandshakeFailure.CLOSED) from None
    except TlsError as error:
        raise HandshakeError(error, error.cause) from None


async def _exchange(wire: Socket, session: Session, turn: trio.Lock) -> bytes:
    """Feed the session one TLS record at a time, until its handshake is complete.

    The records after that are for the relay, and OpenSSL cannot give back what it has been fed.
    """
    unread, left_of_record = b"", 0
    while not await _step(wire, session, turn):
        while len(unread) < (1 if left_of_record else _RECORD_HEADER):
            more = await wire.receive(_READ_SIZE)
            if not more:
                raise TlsError("the peer closed the connection during the TLS handshake", HandshakeFailure.CLOSED)
            unread += more
        left_of_record = left_of_record or _RECORD_HEADER + int.from_bytes(unread[3:_RECORD_HEADER])
        piece, unread = unread[:left_of_record], unread[left_of_record:]
        left_of_record -= len(piece)
        session.feed(piece)
    return unread


async def _step(wire: Socket, session: Session, turn: trio.Lock) -> bool:
    """Advance the handshake, and send what it produces. Returns whether it is complete."""
    try:
        async with turn:
            complete = session.handshake()
    except TlsError:
        with suppress(OSError):
            await wire.send(bytearray(session.outgoing()))  # the alert, which tells the peer why
        raise
    await wire.send(bytearray(session.outgoing()))
    return complete
