"""Mutual TLS 1.3 between two SPIFFE identities, on pyOpenSSL. It does no I/O: bytes go in and bytes come out.

`Credentials` holds one identity's key, chain and OpenSSL context, which all its connections share. A `Session` is one
connection. The caller passes what it receives to `feed`, calls `handshake`, and sends what `outgoing` returns, until
`handshake` returns True. Nothing can be read or written before that.

A session is told beforehand whom to expect. It verifies the peer inside the handshake, in OpenSSL's callback
`_verify`, so a peer that is refused gets a TLS alert. The checks are:

1. OpenSSL finds a valid path from the peer's certificate to a trusted root.
2. The leaf has the form of an X.509-SVID (see `identity.svid`).
3. It names the expected identity. For a federated peer, it names any identity of a trust domain whose own bundle holds
   that root, so that one partner cannot sign for another.

`handshake` then checks that ALPN agreed on the protocol. Sessions are never resumed, since that would skip all this.

After the handshake, a session is used in one of two ways. `read` and `write` leave the records to OpenSSL. Or
`export_keys` gives the traffic secrets to the native relay, which counts records from zero. If both encrypted under one
key, nonces would repeat and AES-GCM would be broken. So the secrets are wiped as soon as OpenSSL may have used them,
and exporting them ends the session.
"""

from collections.abc import Sequence
from datetime import UTC, datetime
from enum import StrEnum

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from msgspec import Struct
from OpenSSL import SSL, crypto

from identity.bundle import TrustBundle
from identity.spiffe import SpiffeID
from identity.svid import CertificateError, leaf_identity

PrivateKey = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey | ed25519.Ed25519PrivateKey

_CIPHER_SUITES = b"TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384"
# SSL_MODE_NO_AUTO_CHAIN, which stops OpenSSL from appending the root to our chain. pyOpenSSL has no name for it.
_MODE_NO_AUTO_CHAIN = 8
_MAX_RECORD_BYTES = 16384
_MAX_FOREIGN_CONTEXTS = 32
_READ_SIZE = 1 << 17
_CLIENT_SECRET, _SERVER_SECRET = b"CLIENT_TRAFFIC_SECRET_0", b"SERVER_TRAFFIC_SECRET_0"


class HandshakeFailure(StrEnum):
    """Why a handshake failed. The kinds are few, because they are the values of a metric's label."""

    NO_OWN_CERTIFICATE = "no-own-certificate"
    UNTRUSTED = "untrusted"
    EXPIRED = "expired"  # or not valid yet
    WRONG_IDENTITY = "wrong-identity"
    BAD_CERTIFICATE = "bad-certificate"
    REFUSED_BY_PEER = "refused-by-peer"
    CLOSED = "closed"
    TIMEOUT = "timeout"
    PROTOCOL = "protocol"


_UNTRUSTED = HandshakeFailure.UNTRUSTED, "no trusted root signed it"
_TOO_WEAK = HandshakeFailure.BAD_CERTIFICATE, "a key or a signature in its chain is too weak"
_OUTSIDE_CONSTRAINTS = HandshakeFailure.BAD_CERTIFICATE, "a name constraint of its CA rules out its name"
_MAY_NOT_SIGN = (
    HandshakeFailure.BAD_CERTIFICATE,
    "the key usage or basic constraints of its CA do not allow signing certificates",
)
# These are X509_V_ERR_* codes from OpenSSL's x509_vfy.h, for which pyOpenSSL has no names.
_ERR_EE_KEY_TOO_SMALL, _ERR_CA_KEY_TOO_SMALL, _ERR_CA_MD_TOO_WEAK = 66, 67, 68
_VERIFY_ERRORS = {
    _ERR_EE_KEY_TOO_SMALL: _TOO_WEAK,
    _ERR_CA_KEY_TOO_SMALL: _TOO_WEAK,
    _ERR_CA_MD_TOO_WEAK: _TOO_WEAK,
    SSL.X509VerificationCodes.ERR_INVALID_CA: _MAY_NOT_SIGN,
    SSL.X509VerificationCodes.ERR_KEYUSAGE_NO_CERTSIGN: _MAY_NOT_SIGN,
    SSL.X509VerificationCodes.ERR_PERMITTED_VIOLATION: _OUTSIDE_CONSTRAINTS,
    SSL.X509VerificationCodes.ERR_EXCLUDED_VIOLATION: _OUTSIDE_CONSTRAINTS,
    SSL.X509VerificationCodes.ERR_PATH_LENGTH_EXCEEDED: (
        HandshakeFailure.BAD_CERTIFICATE,
        "its chain is longer than a CA's path length allows",
    ),
    SSL.X509VerificationCodes.ERR_INVALID_PURPOSE: (
        HandshakeFailure.BAD_CERTIFICATE,
        "a key usage or extended key usage in its chain does not allow this side of TLS",
    ),
    SSL.X509VerificationCodes.ERR_CERT_HAS_EXPIRED: (HandshakeFailure.EXPIRED, "it has expired"),
    SSL.X509VerificationCodes.ERR_CERT_NOT_YET_VALID: (HandshakeFailure.EXPIRED, "it is not valid yet"),
    SSL.X509VerificationCodes.ERR_CERT_SIGNATURE_FAILURE: _UNTRUSTED,
    SSL.X509VerificationCodes.ERR_DEPTH_ZERO_SELF_SIGNED_CERT: _UNTRUSTED,
    SSL.X509VerificationCodes.ERR_SELF_SIGNED_CERT_IN_CHAIN: _UNTRUSTED,
    SSL.X509VerificationCodes.ERR_UNABLE_TO_GET_ISSUER_CERT_LOCALLY: _UNTRUSTED,
    SSL.X509VerificationCodes.ERR_UNABLE_TO_VERIFY_LEAF_SIGNATURE: _UNTRUSTED,
}


class TlsError(Exception):
    """The session is over: the handshake failed, a record was bad, or the peer closed it."""

    def __init__(self, message: str, cause: HandshakeFailure = HandshakeFailure.PROTOCOL) -> None:
        super().__init__(message)
        self.cause = cause


class TrafficKeys:
    """The cipher suite and traffic secrets with which another record layer takes over from OpenSSL.

    This is a plain class on purpose. A tuple or a struct would print the secrets if it were ever logged.
    """

    def __init__(self, suite: str, sending: bytearray, receiving: bytearray) -> None:
        self.suite = suite
        self.sending = sending
        self.receiving = receiving


class Credentials:
    """One identity's key and certificate, and the roots against which it verifies peers."""

    def __init__(self, key: PrivateKey, chain: Sequence[x509.Certificate], bundle: TrustBundle) -> None:
        self.key, self.chain = key, chain
        self.leaf = chain[0]
        self.identity = leaf_identity(self.leaf)
        self.bundle = bundle
        if self.leaf.public_key() != key.public_key():
            raise CertificateError(f"the certificate of {self.identity} is for another key")
        # This raises if the chain's root is not trusted. That can happen in a rotation, if the signer is a step behind
        # the bundle, and every peer would refuse such a certificate.
        self.root = bundle.root_of(chain)
        try:
            self.context = self._new_context(bundle.roots)
        except SSL.Error as error:
            raise CertificateError(f"the certificate of {self.identity} is unusable: {_to_tls_error(error)}") from None
        self._foreign_contexts: dict[tuple[x509.Certificate, ...], SSL.Context] = {}

    def context_for(self, roots: tuple[x509.Certificate, ...]) -> SSL.Context:
        """A context for federated peers, which shows the same certificate but trusts these roots instead."""
        if roots not in self._foreign_contexts:
            if len(self._foreign_contexts) >= _MAX_FOREIGN_CONTEXTS:
                self._foreign_contexts.clear()
            self._foreign_contexts[roots] = self._new_context(roots)
        return self._foreign_contexts[roots]

    def _new_context(self, roots: Sequence[x509.Certificate]) -> SSL.Context:
        context = SSL.Context(SSL.TLS_METHOD)
        context.set_min_proto_version(SSL.TLS1_3_VERSION)
        context.set_tls13_ciphersuites(_CIPHER_SUITES)
        # A resumed session would skip verification. Reusing tunnels saves more than resumption does.
        context.set_options(SSL.OP_NO_TICKET)
        context.set_session_cache_mode(SSL.SESS_CACHE_OFF)
        context.set_mode(_MODE_NO_AUTO_CHAIN)
        context.use_certificate(self.leaf)
        context.use_privatekey(self.key)
        for intermediate in self.chain[1:]:
            context.add_extra_chain_cert(intermediate)
        store = context.get_cert_store()
        assert store is not None
        # SPIFFE lets a bundle hold an intermediate. Without this, OpenSSL ends a path only at a self-signed root.
        store.set_flags(crypto.X509StoreFlags.PARTIAL_CHAIN)
        for root in roots:
            store.add_cert(crypto.X509.from_cryptography(root))
        context.set_verify(SSL.VERIFY_PEER | SSL.VERIFY_FAIL_IF_NO_PEER_CERT, _verify)
        context.set_alpn_select_callback(_select_protocol)
        context.set_keylog_callback(_keep_secret)
        return context


class VouchedPeer(Struct, frozen=True):
    """One identity, whose certificate must be under this bundle."""

    identity: SpiffeID
    bundle: TrustBundle


# One identity under the local bundle, one under another, or any that one of these foreign bundles vouches for.
ExpectedPeer = SpiffeID | VouchedPeer | tuple[TrustBundle, ...]


class _HandshakeState:
    """What one handshake expects of its peer, and what it has learnt. OpenSSL's callbacks find it as app data."""

    def __init__(self, peer: SpiffeID | tuple[TrustBundle, ...], protocols: tuple[bytes, ...]) -> None:
        self.peer = peer
        self.protocols = protocols
        self.leaf: x509.Certificate | None = None
        self.root: x509.Certificate | None = None
        self.refusal: tuple[str, HandshakeFailure] | None = None
        self.secrets: dict[bytes, bytearray] = {}

    def identity_mismatch(self, identity: SpiffeID) -> str | None:
        """Why a peer with this identity is not the expected one, or None if it is."""
        if isinstance(self.peer, SpiffeID):
            return None if identity == self.peer else f"the peer's address belongs to {self.peer}"
        # OpenSSL trusts the roots of all these bundles alike, but a root may vouch only for its own trust domain.
        vouching = [bundle.trust_domain for bundle in self.peer if self.root in bundle.roots]
        if identity.trust_domain in vouching:
            return None
        return f"its root vouches only for {', '.join(vouching)}"

    def refuse(self, cause: HandshakeFailure, reason: object) -> bool:
        """Record the reason for `Session.handshake` to raise. Returns False, which makes OpenSSL fail the handshake."""
        self.refusal = f"the peer's certificate was refused: {reason}", cause
        return False


class Session:
    """One TLS connection, whose peer must prove the expected identity and speak the given ALPN protocol."""

    def __init__(
        self, credentials: Credentials, peer: ExpectedPeer, protocol: bytes | tuple[bytes, ...], *, server: bool
    ) -> None:
        """Of several protocols, the server takes its first that the client offers."""
        protocols = (protocol,) if isinstance(protocol, bytes) else protocol
        if isinstance(peer, VouchedPeer):
            self._roots, peer = peer.bundle.roots, peer.identity
            context = credentials.context_for(self._roots)
        elif not isinstance(peer, SpiffeID):
            self._roots = tuple(dict.fromkeys(root for bundle in peer for root in bundle.roots))
            context = credentials.context_for(self._roots)
        elif peer.trust_domain == credentials.bundle.trust_domain:
            self._roots, context = credentials.bundle.roots, credentials.context
        else:
            raise TlsError(f"there is no trust bundle for {peer.trust_domain}", HandshakeFailure.UNTRUSTED)
        self.is_server = server
        self.own_leaf = credentials.leaf
        self.protocol = b""  # the one that the handshake has agreed on
        self._state = _HandshakeState(peer, protocols)
        self._established = False
        self._tls = SSL.Connection(context, None)
        self._tls.set_app_data(self._state)
        if server:
            self._tls.set_accept_state()
        else:
            self._tls.set_alpn_protos(list(protocols))
            self._tls.set_connect_state()

    @property
    def peer_leaf(self) -> x509.Certificate:
        if not self._established or self._state.leaf is None:
            raise TlsError("the peer has not been verified")
        return self._state.leaf

    @property
    def peer_root(self) -> x509.Certificate:
        if not self._established or self._state.root is None:
            raise TlsError("the peer has not been verified")
        # Return the bundle's equal object, which all sessions share, so that no connection keeps a copy of its own.
        return self._roots[self._roots.index(self._state.root)]

    @property
    def expiry(self) -> datetime:
        """When the first of the two certificates expires."""
        return min(self.own_leaf.not_valid_after_utc, self.peer_leaf.not_valid_after_utc)

    def handshake(self) -> bool:
        """Go as far as the bytes so far allow. Returns whether the handshake is complete; raises if it failed."""
        try:
            self._tls.do_handshake()
        except SSL.WantReadError:
            return False
        except SSL.Error as error:
            self._forget_secrets()
            refusal = self._state.refusal
            raise (TlsError(*refusal) if refusal else _to_tls_error(error)) from None
        if self._state.leaf is None:
            raise TlsError("the peer showed no certificate", HandshakeFailure.BAD_CERTIFICATE)
        self.protocol = self._tls.get_alpn_proto_negotiated()
        if self.protocol not in self._state.protocols:
            raise TlsError(f"the peer does not speak {b' or '.join(self._state.protocols).decode()}")
        self._established = True
        return True

    def feed(self, ciphertext: bytes) -> None:
        self._tls.bio_write(ciphertext)

    def outgoing(self) -> bytes:
        """The ciphertext that is waiting to be sent."""
        chunks = []
        while True:
            try:
                chunks.append(self._tls.bio_read(_READ_SIZE))
            except SSL.WantReadError:
                break
            if len(chunks[-1]) < _READ_SIZE:
                break
        if chunks and self._established and self.is_server:
            # Whatever a server sends after the handshake, even a ticket, uses a nonce of its traffic key.
            self._forget_secrets()
        return b"".join(chunks)

    def export_keys(self) -> TrafficKeys:
        """Give the traffic secrets to another record layer, and end the TLS session so that no nonce is used twice.

        Call it once the handshake is complete and all its bytes are sent, before any `read` or `write`.
        """
        secrets = self._state.secrets
        if not self._established or self.outgoing() or not secrets:
            raise TlsError("the session's keys are not fresh")
        client, server = secrets.pop(_CLIENT_SECRET), secrets.pop(_SERVER_SECRET)
        suite = self._tls.get_cipher_name() or ""
        self._established = False
        del self._tls
        return TrafficKeys(suite, server, client) if self.is_server else TrafficKeys(suite, client, server)

    def write(self, plaintext: bytes) -> None:
        self._before_using_keys()
        try:
            self._tls.sendall(plaintext)
        except SSL.Error as error:
            raise _to_tls_error(error) from None

    def read(self) -> bytes:
        """The plaintext of the next record. Empty if no whole record has been fed."""
        self._before_using_keys()
        try:
            return self._tls.recv(_MAX_RECORD_BYTES)
        except SSL.WantReadError:
            return b""
        except SSL.Error as error:
            raise _to_tls_error(error) from None

    def _before_using_keys(self) -> None:
        # On a read or a write OpenSSL would finish the handshake by itself, which would skip the checks in `handshake`.
        if not self._established:
            raise TlsError("the handshake is not complete")
        self._forget_secrets()

    def _forget_secrets(self) -> None:
        while self._state.secrets:
            _, secret = self._state.secrets.popitem()
            secret[:] = bytes(len(secret))


def try_handshake(credentials: Credentials, when: datetime) -> None:
    """Run a handshake in memory, with these credentials on both sides. Raises TlsError if either side is refused.

    Certificates are verified as of `when`. That time stays set in the credentials, so use them for nothing else.
    """
    store = credentials.context.get_cert_store()
    assert store is not None
    store.set_time(when)
    client, server = (Session(credentials, credentials.identity, b"trial", server=side) for side in (False, True))
    for sender, receiver in ((client, server), (server, client), (client, server)):
        sender.handshake()
        receiver.feed(sender.outgoing())
    if not server.handshake():
        raise TlsError("the handshake did not complete")


def _keep_secret(connection: SSL.Connection, line: bytes) -> None:
    """OpenSSL's key log callback, which is its only public way to the traffic secrets. Nothing is written to a log."""
    label, _, secret = line.split()
    if label in (_CLIENT_SECRET, _SERVER_SECRET):
        state: _HandshakeState = connection.get_app_data()
        state.secrets[label] = bytearray.fromhex(secret.decode())


def _verify(connection: SSL.Connection, certificate: crypto.X509, code: int, depth: int, path_valid: int) -> bool:
    """OpenSSL's verify callback. It is called for each certificate of the path, ending with the leaf at depth 0."""
    state: _HandshakeState = connection.get_app_data()
    try:
        parsed = certificate.to_cryptography()
        if not path_valid:
            if depth == 0 and code == SSL.X509VerificationCodes.ERR_INVALID_PURPOSE:
                leaf_identity(parsed)  # raises with a more precise reason, if it finds one
            return state.refuse(*_describe_path_error(code, parsed))
        state.root = state.root or parsed  # OpenSSL checks a path from its root down
        if depth == 0:
            identity = leaf_identity(parsed)
            mismatch = state.identity_mismatch(identity)
            if mismatch:
                return state.refuse(HandshakeFailure.WRONG_IDENTITY, f"it names {identity}, and {mismatch}")
            state.leaf = parsed
    except (CertificateError, ValueError, x509.InvalidVersion) as error:
        return state.refuse(HandshakeFailure.BAD_CERTIFICATE, error)
    return True


def _describe_path_error(code: int, certificate: x509.Certificate) -> tuple[HandshakeFailure, str]:
    """Explain a verification code. If the certificate is outside its dates, add them, to show up a wrong clock."""
    unknown = HandshakeFailure.BAD_CERTIFICATE, f"path validation failed with OpenSSL code {code}"
    cause, reason = _VERIFY_ERRORS.get(code, unknown)
    now = datetime.now(UTC)
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if start <= now < end:
        return cause, reason
    return cause, f"{reason} (valid from {start:%F %T} to {end:%F %T} UTC, and it is {now:%F %T} here)"


def _select_protocol(connection: SSL.Connection, offered: list[bytes]) -> bytes:
    state: _HandshakeState = connection.get_app_data()
    return next((own for own in state.protocols if own in offered), SSL.NO_OVERLAPPING_PROTOCOLS)  # type: ignore[return-value]


def _to_tls_error(error: SSL.Error) -> TlsError:
    if error.args and isinstance(error.args[0], list) and error.args[0]:
        # pyOpenSSL gives OpenSSL's error queue as (library, function, reason) texts, with no codes. It does not
        # document that, so tests/identity/test_pyopenssl.py checks it.
        reason = error.args[0][0][-1]
        return TlsError(
            f"TLS failed: {reason}",
            HandshakeFailure.REFUSED_BY_PEER if " alert " in reason else HandshakeFailure.PROTOCOL,
        )
    return TlsError("the peer closed the TLS session", HandshakeFailure.CLOSED)
