"""A foreign trust domain, and a peer in it whose every frame a test can choose."""

import ssl
import tempfile
import time
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key
from h2 import events

from identity.authority import CertificateAuthority, generate_key
from identity.bundle_text import to_pem
from policy.federation import HBONE_PORT
from proxy.hbone.http2 import Http2
from tests import manifests as m
from tests.lab.site import PATIENCE, SERVER

ABROAD, NETWORK = "198.51.100.7", "198.51.100.0/24"
BILLING = "spiffe://partner.example/billing"


class Partner:
    def __init__(self, name="partner.example"):
        self.name = name
        self.authority = CertificateAuthority.generate(name)
        self.pem = to_pem([self.authority.root])

    def domain(self, network=NETWORK, bundle=None):
        return m.trust_domain(self.name, bundle or self.pem, network)

    def leaf(self, *names, is_ca=False):
        """A key and a certificate with whatever names, which an honest CA would not sign."""
        key, now = generate_key(), datetime.now(UTC)
        usage = x509.KeyUsage(True, False, False, False, False, is_ca, False, False, False)
        certificate = (
            x509.CertificateBuilder(self.authority.root.subject, x509.Name([]), key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(minutes=1))
            .not_valid_after(now + timedelta(hours=1))
            .add_extension(x509.SubjectAlternativeName(list(map(x509.UniformResourceIdentifier, names))), True)
            .add_extension(x509.BasicConstraints(is_ca, None), True)
            .add_extension(usage, True)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self.authority.root.public_key()), False)
            .sign(load_pem_private_key(self.authority.to_parts()[1], None), hashes.SHA256())
        )
        return to_pem([certificate]).encode() + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


def _context(site, leaf, protocol, *, server):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=site.roots())
    context.set_alpn_protocols([protocol])
    with tempfile.NamedTemporaryFile() as file:
        file.write(leaf)
        file.flush()
        context.load_cert_chain(file.name)
    return context


class Peer:
    def __init__(self, site, wire, leaf, *, server, protocol="h2"):
        wire.settimeout(PATIENCE)
        tls = _context(site, leaf, protocol, server=server).wrap_socket(wire, server_side=server)
        self.tls = site.resources.enter_context(tls)
        self.http2 = Http2(server=server)
        self._events = deque()
        self.flush()

    @classmethod
    def dial(cls, site, leaf, target=SERVER, source=ABROAD):
        wire = site.socket(source)
        wire.bind((source, 0))
        wire.connect((str(site.address(target, site.address(source).version)), HBONE_PORT))
        return cls(site, wire, leaf, server=False)

    @classmethod
    def accept(cls, site, leaf, address=ABROAD):
        return cls(site, site.accept(address, HBONE_PORT), leaf, server=True)

    def flush(self):
        self.tls.sendall(self.http2.data_to_send())

    def expect(self, kind, stream=None):
        """The first such event. Others are kept for later."""
        deadline = time.monotonic() + PATIENCE  # the socket's own timeout would start again at each PING
        while True:
            for event in self._events:
                if isinstance(event, kind) and stream in (None, getattr(event, "stream_id", None)):
                    self._events.remove(event)
                    return event
            assert time.monotonic() < deadline, f"no {kind.__name__} came"
            if not (data := self.tls.recv(1 << 16)):
                raise EOFError
            self._events += self.http2.receive_data(data)
            with suppress(OSError):
                self.flush()

    def ask(self, authority, **headers):
        stream = self.http2.get_next_available_stream_id()
        self.http2.send_headers(stream, [(":method", "CONNECT"), (":authority", authority), *headers.items()])
        self.flush()
        return stream

    def status(self, stream):
        return int(dict(self.expect(events.ResponseReceived, stream).headers)[b":status"])

    def answer(self, status=200):
        """The next request's stream, and its headers."""
        request = self.expect(events.RequestReceived)
        self.http2.send_headers(request.stream_id, [(":status", str(status))], end_stream=status != 200)
        self.flush()
        return request.stream_id, dict(request.headers)

    def send(self, stream, data, *, end=False):
        self.http2.send_data(stream, data, end_stream=end)
        self.flush()

    def talks(self, stream, application):
        self.send(stream, b"a secret")
        application.sendall(b"another")
        return (application.recv(100), self.expect(events.DataReceived, stream).data) == (b"a secret", b"another")

    def is_over(self):
        try:
            self.expect(type(None))
        except (EOFError, ConnectionError, ssl.SSLError):
            return True
