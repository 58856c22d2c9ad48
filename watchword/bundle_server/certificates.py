"""The certificate that the bundle server shows: its SVID for https_spiffe, or one from files for https_web."""

import os
import ssl
from pathlib import Path
from typing import NoReturn, Protocol

import structlog
import trio
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from identity.bundle_text import to_pem
from identity.keyring import Keyring
from identity.signer import Signer
from identity.spiffe import SpiffeID
from identity.svid import CertificateError
from watchword.observability.repeats import RepeatFilter

_RELOAD_INTERVAL = 1.0
# For TLS 1.2. The SPIFFE standard demands Mozilla's "intermediate" settings, which allow only AEAD ciphers.
_CIPHERS = "ECDHE+AESGCM:ECDHE+CHACHA20"

log = structlog.get_logger()


class ServerCertificate(Protocol):
    """A certificate that `keep_fresh` obtains and replaces."""

    def context(self) -> ssl.SSLContext | None:
        """The context for a new connection, or None if there is no certificate."""
        ...

    async def keep_fresh(self) -> None: ...


class SvidCertificate:
    """An SVID from the issuer. It is renewed as a workload's is, and its key exists only in memory."""

    def __init__(self, signer: Signer, identity: SpiffeID) -> None:
        self._keyring = Keyring(signer)
        self._identity = identity
        self._cached: tuple[x509.Certificate, ssl.SSLContext] | None = None

    def context(self) -> ssl.SSLContext | None:
        try:
            credentials = self._keyring.credentials(self._identity)
        except CertificateError:
            return None
        if self._cached is None or self._cached[0] != credentials.leaf:
            key = credentials.key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
            self._cached = credentials.leaf, server_context(to_pem(credentials.chain).encode(), key)
        return self._cached[1]

    async def keep_fresh(self) -> None:
        await self._keyring.hold({self._identity})
        await self._keyring.keep_fresh()


class FileCertificate:
    """The files tls.crt and tls.key of a mounted Secret. While they are unusable, the last good ones serve."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._context: ssl.SSLContext | None = None

    def context(self) -> ssl.SSLContext | None:
        return self._context

    async def keep_fresh(self) -> NoReturn:
        loaded, repeats = None, RepeatFilter()
        while True:
            try:
                found = [(self._directory / name).read_bytes() for name in ("tls.crt", "tls.key")]
                if found != loaded:
                    self._context, loaded = server_context(*found), found
                    log.info("certificate loaded", directory=str(self._directory))
                repeats.reset()
            except OSError as error:
                is_bad = isinstance(error, ssl.SSLError)
                reason = "tls.crt and tls.key are not a PEM certificate and its unencrypted key" if is_bad else error
                if repeats.is_new(str(reason)):
                    log.error("certificate not loaded", directory=str(self._directory), reason=str(reason))
            await trio.sleep(_RELOAD_INTERVAL)


def server_context(chain: bytes, key: bytes) -> ssl.SSLContext:
    """Raises OSError. The standard library loads a key only from a file, so it gets one that exists only in memory."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.set_ciphers(_CIPHERS)
    with os.fdopen(os.memfd_create("certificate"), "wb") as file:
        file.write(b"\n".join([chain, key]))
        file.flush()
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")  # or else OpenSSL might prompt for one
    return context
