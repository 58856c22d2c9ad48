"""Fetches a bundle from a SPIFFE bundle endpoint, under either of the standard's profiles.

The server is authenticated before the request is sent, and again after each redirect. The time, the redirects and the
size of a reply are all limited, since the process that runs this holds the CA's key and must stay up.
"""

import ssl
from collections.abc import Sequence
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import SplitResult, urljoin, urlsplit

import certifi
import h11
import trio
from cryptography import x509
from OpenSSL import crypto

from identity.bundle_endpoint import MAX_URL_LENGTH, URL, BundleEndpoint, EndpointReply, Profile
from identity.bundle_text import to_pem
from identity.spiffe import SpiffeID
from identity.svid import CertificateError, leaf_identity

FETCH_TIMEOUT = 20.0  # seconds, for all of a fetch and its redirects
MAX_REDIRECTS = 5
MAX_REPLY_BYTES = 256 * 1024

_MAX_HEAD_BYTES = 16384
_READ_SIZE = 4096
_REDIRECTS = (301, 302, 303, 307, 308)


class FetchError(Exception):
    """No usable bundle was fetched. `reason` and the message go into the TrustDomain's condition."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class _Response(NamedTuple):
    status: int
    location: str
    body: bytes


async def fetch_bundle(endpoint: BundleEndpoint, roots: Sequence[x509.Certificate] = ()) -> EndpointReply:
    """Raises FetchError. For https_spiffe, `roots` are those of the trust domain that the server's ID is in."""
    context, url = _client_context(endpoint, roots), endpoint.url
    with trio.move_on_after(FETCH_TIMEOUT):
        for _ in range(MAX_REDIRECTS + 1):
            response = await _get(url, context, endpoint.identity)
            if response.status not in _REDIRECTS:
                return _bundle_in(response)
            url = _redirected(url, response.location)
        raise FetchError("BadReply", f"it redirects more than {MAX_REDIRECTS} times")
    raise FetchError("Unreachable", f"it has not answered in full within {FETCH_TIMEOUT:g} s")


def _client_context(endpoint: BundleEndpoint, roots: Sequence[x509.Certificate]) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    if endpoint.profile is Profile.WEB and not endpoint.authorities:
        context.load_default_certs()
        context.load_verify_locations(certifi.where())  # the image has no CAs of its own
        return context
    if endpoint.profile is Profile.SPIFFE:
        if not (roots and endpoint.identity):
            raise FetchError("NotAuthenticated", f"no root is trusted that could vouch for {endpoint.identity}")
        context.check_hostname = False  # `_check_identity` takes its place
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # a bundle may hold an intermediate
    try:
        context.load_verify_locations(cadata=endpoint.authorities or to_pem(roots))
    except (ssl.SSLError, TypeError):  # TypeError: it is not ASCII
        raise FetchError("NotAuthenticated", "the CA certificates to check it against cannot be read") from None
    return context


async def _get(url: str, context: ssl.SSLContext, identity: SpiffeID | None) -> _Response:
    try:
        parts = urlsplit(url)
        host, port = parts.hostname or "", 443 if parts.port is None else parts.port
        async with await trio.open_tcp_stream(host, port) as connection:
            stream = trio.SSLStream(connection, context, server_hostname=host, https_compatible=True)
            await stream.do_handshake()
            if identity:
                _check_identity(stream.getpeercert(binary_form=True) or b"", identity)
            return await _exchange(stream, parts)
    except h11.ProtocolError:  # its message would quote the reply
        raise FetchError("BadReply", "its reply is not HTTP, or is cut short") from None
    except (OSError, ValueError, trio.BrokenResourceError) as error:
        cause = error.__cause__ or error
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise FetchError("NotAuthenticated", f"its certificate is refused: {cause.verify_message}") from None
        if isinstance(cause, ExceptionGroup):  # there is one for each of the host's addresses
            cause = cause.exceptions[0]
        raise FetchError("Unreachable", f"it cannot be reached: {getattr(cause, 'strerror', '') or cause}") from None


def _check_identity(leaf: bytes, expected: SpiffeID) -> None:
    try:
        identity = leaf_identity(x509.load_der_x509_certificate(leaf))
    except (CertificateError, ValueError, x509.InvalidVersion) as error:
        raise FetchError("NotAuthenticated", f"its certificate is refused: {error}") from None
    if identity != expected:
        raise FetchError("NotAuthenticated", f"its certificate is that of {identity}, and not of {expected}")


async def _exchange(stream: trio.abc.Stream, url: SplitResult) -> _Response:
    """Send a GET and read its response. Only a 200's body is read."""
    http = h11.Connection(h11.CLIENT, max_incomplete_event_size=_MAX_HEAD_BYTES)
    target = (url.path or "/") + (f"?{url.query}" if url.query else "")
    headers = [("Host", url.netloc), ("User-Agent", "watchword"), ("Connection", "close")]
    await stream.send_all(http.send(h11.Request(method="GET", target=target, headers=headers)) or b"")
    body, received = bytearray(), 0
    while True:
        event = http.next_event()
        if event is h11.NEED_DATA:
            data = await stream.receive_some(_READ_SIZE)
            received += len(data)
            if received > MAX_REPLY_BYTES:
                raise FetchError("BadReply", f"its reply is longer than {MAX_REPLY_BYTES // 1024} KiB")
            http.receive_data(bytes(data))
        elif isinstance(event, h11.Response) and event.status_code != HTTPStatus.OK:
            return _Response(event.status_code, dict(event.headers).get(b"location", b"").decode("latin-1"), b"")
        elif isinstance(event, h11.Data):
            body += event.data
        elif isinstance(event, h11.EndOfMessage):
            return _Response(HTTPStatus.OK, "", bytes(body))


def _redirected(url: str, location: str) -> str:
    try:
        target = urljoin(url, location).partition("#")[0]
    except ValueError:
        target = ""
    if not (location and len(target) <= MAX_URL_LENGTH and URL.fullmatch(target)):
        raise FetchError("BadReply", "it redirects to something other than an https URL with no user name")
    return target


def _bundle_in(response: _Response) -> EndpointReply:
    if response.status != HTTPStatus.OK:
        raise FetchError("BadReply", f"it answers with the HTTP status {response.status}")
    try:
        reply = EndpointReply.parse(response.body)
        # A root that the agents' TLS cannot load would fail every handshake, even those under the other roots.
        for root in reply.roots:
            root.public_key()
            crypto.X509.from_cryptography(root)
    except CertificateError as error:
        raise FetchError("BadReply", f"its reply is refused: {error}") from None
    except Exception:  # the parsers raise many kinds, and each means that a certificate is bad
        raise FetchError("BadReply", "its reply is refused: one of its roots cannot be used for TLS") from None
    return reply
