"""Obtains and renews the certificates of a node's workloads. Their keys exist only in memory.

`hold` says which identities the node needs. `keep_fresh` runs in the background, and asks the signer for a certificate,
on a new key, for each of them that is due. An identity is due when:

- it has no certificate yet;
- its certificate is about half way through its life;
- its certificate is outdated, because the signer has moved to another root;
- the clock has been set back to before its certificate began.

A request that fails is retried with exponential backoff, and the old certificate stays in use until it expires. If the
signer refused, the retry has a new key. If it did not answer, the retry has the same key, so that a signer that is
behind sees the same request again and not one more.

`credentials` is on the connect path, and never waits: it returns what there is, or raises. A change to the trust bundle
applies there at once, with no need to renew.

In a hand-over, `export` and `adopt` pass the keys to the next agent, which can then work even if the signer is down. A
sidecar whose certificate comes from files calls `supply`, and does not run `keep_fresh`.
"""

import random
from collections.abc import Callable, Set
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

import structlog
import trio
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key

from identity.authority import CLOCK_ALLOWANCE, generate_key
from identity.bundle import TrustBundle
from identity.bundle_text import to_pem
from identity.signer import Signer, SignerUnavailableError, signing_request
from identity.spiffe import SpiffeID
from identity.svid import CertificateError, is_issued_by
from identity.tls import Credentials

# Certificates expire by the wall clock, which can jump, as after a suspend. So poll, instead of sleeping until renewal.
_POLL_INTERVAL = 0.5
_SIGNING_TIMEOUT = 10
_MAX_RETRY_DELAY = 8.0
_FIRST_CERTIFICATE_TIMEOUT = 0.3
# A certificate is renewed at a random point in this part of its life, so that nodes do not all renew together.
_RENEWAL_POINT = (0.45, 0.55)

log = structlog.get_logger()


class _Entry(NamedTuple):
    credentials: Credentials
    renew_at: datetime
    obtained_under: TrustBundle  # the signer's bundle when the certificate arrived


class _Failure(NamedTuple):
    delay: float
    retry_at: float


class Keyring:
    """The current credentials of each identity that runs on this node."""

    def __init__(self, signer: Signer, clock: Callable[[], datetime] = lambda: datetime.now(UTC)) -> None:
        self._signer = signer
        self._clock = clock
        self._wanted: Set[SpiffeID] = frozenset()
        self._entries: dict[SpiffeID, _Entry] = {}
        self._in_flight: set[SpiffeID] = set()
        self._progress = trio.Event()  # set, and replaced, whenever a request ends
        self._failures: dict[SpiffeID, _Failure] = {}
        # The keys of requests that the signer did not answer, to be used again in the retry.
        self._unanswered: dict[SpiffeID, ec.EllipticCurvePrivateKey] = {}
        self._wake_up = trio.Event()

    def credentials(self, identity: SpiffeID) -> Credentials:
        """What a handshake as this identity needs. Raises CertificateError if there is no usable certificate."""
        entry = self._entries.get(identity)
        if entry is None or entry.credentials.leaf.not_valid_after_utc <= self._clock():
            raise CertificateError(f"this node has no valid certificate for {identity}")
        bundle = self._signer.bundle
        if entry.credentials.bundle.roots != bundle.roots:
            # The roots have changed. Keep the certificate, and verify peers against the new roots.
            try:
                credentials = Credentials(entry.credentials.key, entry.credentials.chain, bundle)
            except CertificateError:
                raise CertificateError(
                    f"a root has been removed, and the certificate of {identity} is not renewed yet"
                ) from None
            entry = self._entries[identity] = entry._replace(credentials=credentials)
        return entry.credentials

    @property
    def bundle(self) -> TrustBundle:
        return self._signer.bundle

    @property
    def has_roots(self) -> bool:
        return bool(self._signer.bundle.roots)

    def trusts(self, root: x509.Certificate) -> bool:
        """Whether a new connection may use a certificate under this root."""
        return root in self._signer.bundle.roots

    def honours(self, root: x509.Certificate) -> bool:
        """Whether a connection that was verified under this root may stay open: the root is trusted or retired."""
        return self.trusts(root) or root in self._signer.bundle.retired

    @property
    def is_renewed(self) -> bool:
        """Whether every unexpired certificate has been renewed since the signer last changed its root."""
        now = self._clock()
        outdated = filter(self._is_outdated, self._entries.values())
        return not any(now < entry.credentials.leaf.not_valid_after_utc for entry in outdated)

    def export(self) -> list[bytes]:
        """Each key with its chain, in PEM, for the next agent."""
        return [_key_and_chain(entry.credentials) for entry in self._entries.values()]

    def adopt(self, exported: list[bytes]) -> None:
        """Take what the previous agent exported. A chain that is not trusted is skipped, and requested anew."""
        for pem in exported:
            with suppress(CertificateError, ValueError):
                key, chain = load_pem_private_key(pem, None), x509.load_pem_x509_certificates(pem)
                if isinstance(key, ec.EllipticCurvePrivateKey):
                    credentials = Credentials(key, chain, self._signer.bundle)
                    issued = min(self._clock(), credentials.leaf.not_valid_before_utc + CLOCK_ALLOWANCE)
                    renew_at = _renewal_time(credentials, issued)
                    self._entries[credentials.identity] = _Entry(credentials, renew_at, credentials.bundle)

    def supply(self, credentials: Credentials) -> None:
        """Store credentials that another program obtains and renews. Use this instead of running `keep_fresh`."""
        self._entries[credentials.identity] = _Entry(
            credentials, credentials.leaf.not_valid_after_utc, credentials.bundle
        )

    async def hold(self, identities: Set[SpiffeID]) -> None:
        """Keep certificates for exactly these identities.

        This waits briefly for the certificates of new identities, so that a new pod's first connection finds one. The
        wait is bounded, so that a slow signer does not hold up the caller.
        """
        new, self._wanted = identities - self._wanted, identities
        self._entries = {identity: entry for identity, entry in self._entries.items() if identity in identities}
        self._failures = {identity: failure for identity, failure in self._failures.items() if identity in identities}
        self._unanswered = {identity: key for identity, key in self._unanswered.items() if identity in identities}
        if new:
            self._wake_up.set()
            with trio.move_on_after(_FIRST_CERTIFICATE_TIMEOUT):
                while not all(identity in self._entries or identity in self._failures for identity in new):
                    await self._progress.wait()

    async def keep_fresh(self) -> None:
        """Request certificates as they become due, until cancelled."""
        async with trio.open_nursery() as nursery:
            while True:
                self._wake_up = trio.Event()
                for identity in filter(self._is_due, self._wanted - self._in_flight):
                    self._in_flight.add(identity)
                    nursery.start_soon(self._renew, identity)
                with trio.move_on_after(_POLL_INTERVAL):
                    await self._wake_up.wait()

    def _is_due(self, identity: SpiffeID) -> bool:
        entry, failure = self._entries.get(identity), self._failures.get(identity)
        if failure and trio.current_time() < failure.retry_at:
            return False
        if entry is None or self._is_outdated(entry):
            return True
        # The clock may also have been set back, to before the certificate began.
        return not entry.credentials.leaf.not_valid_before_utc <= self._clock() < entry.renew_at

    def _is_outdated(self, entry: _Entry) -> bool:
        """Whether a certificate is from before the signer's last change of root."""
        bundle = self._signer.bundle
        if bundle.signing is None:  # the signer does not say which root signs, so any change of the bundle counts
            return entry.obtained_under != bundle
        if entry.credentials.root == bundle.signing:
            return False  # the usual case, which is checked often and so should cost no signature check
        # Two roots can vouch for one chain: a root reissued with the same key, or an intermediate and its issuer.
        return not any(is_issued_by(certificate, bundle.signing) for certificate in entry.credentials.chain)

    async def _renew(self, identity: SpiffeID) -> None:
        key, started = self._unanswered.pop(identity, None) or generate_key(), trio.current_time()
        try:
            self._keep(identity, await self._obtain(identity, key))
        except CertificateError as error:
            if isinstance(error, SignerUnavailableError):
                self._unanswered[identity] = key
            # The old certificate serves until it expires.
            earlier = self._failures.get(identity)
            if earlier is None:
                log.error("certificate not issued", identity=str(identity), reason=str(error))
            delay = min(2 * earlier.delay, _MAX_RETRY_DELAY) if earlier else _POLL_INTERVAL
            self._failures[identity] = _Failure(delay, started + delay)
        self._in_flight.remove(identity)
        self._progress.set()
        self._progress = trio.Event()

    def _keep(self, identity: SpiffeID, credentials: Credentials) -> None:
        self._failures.pop(identity, None)
        if identity in self._wanted:
            expiry = credentials.leaf.not_valid_after_utc
            self._entries[identity] = _Entry(credentials, _renewal_time(credentials, self._clock()), credentials.bundle)
            serial = f"{credentials.leaf.serial_number:x}"
            log.info("certificate issued", identity=str(identity), serial=serial, expires=expiry.isoformat())

    async def _obtain(self, identity: SpiffeID, key: ec.EllipticCurvePrivateKey) -> Credentials:
        with trio.move_on_after(_SIGNING_TIMEOUT):
            chain = await self._signer.sign(identity, signing_request(identity, key))
            credentials = Credentials(key, chain, self._signer.bundle)
            if credentials.identity != identity:
                raise CertificateError(f"the signer answered with a certificate for {credentials.identity}")
            return credentials
        raise SignerUnavailableError(f"the signer did not answer within {_SIGNING_TIMEOUT} s")


def _key_and_chain(credentials: Credentials) -> bytes:
    key = credentials.key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return key + to_pem(credentials.chain).encode()


def _renewal_time(credentials: Credentials, issued: datetime) -> datetime:
    return issued + (credentials.leaf.not_valid_after_utc - issued) * random.uniform(*_RENEWAL_POINT)
