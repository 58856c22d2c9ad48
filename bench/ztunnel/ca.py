"""Istio's certificate service: one gRPC call, over TLS, that turns a signing request into a chain.

It signs any name in its trust domain, for whoever asks. So it must listen only on the loopback of a lab's node.
"""

import socket
import ssl
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import DataReceived, StreamEnded

from bench.errors import BenchError
from bench.ztunnel.protobuf import field, leading_field
from identity.authority import CertificateAuthority, generate_key
from identity.spiffe import SpiffeID

_LOOPBACK = "127.0.0.1"
_CSR = _CERT_CHAIN = 1  # a field of the request, and one of the response
_GRPC_PREFIX_BYTES = 5  # a flag for compression, and the message's length


class CertificateService:
    """Its workload certificates have the same form as Watchword's. `trust_file` holds its own TLS certificate."""

    def __init__(
        self, authority: CertificateAuthority, directory: Path, roots: Sequence[x509.Certificate] = ()
    ) -> None:
        """ztunnel is given `roots` to trust, or else the authority's own."""
        self._authority = authority
        self._roots = b"".join(root.public_bytes(Encoding.PEM) for root in roots or [authority.root])
        # ztunnel watches this file's folder, and reconnects whenever anything in it changes.
        self.trust_file = directory / "trust/ca.pem"
        self.trust_file.parent.mkdir(exist_ok=True)
        key, key_file = generate_key(), directory / "ca.key"
        self.trust_file.write_bytes(_self_signed(key).public_bytes(Encoding.PEM))
        key_file.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(self.trust_file, key_file)
        self._tls.set_alpn_protocols(["h2"])

    @contextmanager
    def serving(self, listener: socket.socket) -> Iterator[str]:
        """Serve one ztunnel on a new socket, and yield the URL. That ztunnel must end before the block does."""
        with listener, ThreadPoolExecutor(1) as thread:
            listener.bind((_LOOPBACK, 0))
            listener.listen()
            accepting = thread.submit(self._accept, listener)
            try:
                yield f"https://{_LOOPBACK}:{listener.getsockname()[1]}"
            finally:
                listener.shutdown(socket.SHUT_RDWR)  # which makes accept() fail
                accepting.result()

    def sign(self, request: bytes) -> bytes:
        """Answer an IstioCertificateRequest with the leaf, and then the roots."""
        csr = x509.load_pem_x509_csr(leading_field(request, _CSR))
        names = csr.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        [uri], key = names.get_values_for_type(x509.UniformResourceIdentifier), csr.public_key()
        if not isinstance(key, ec.EllipticCurvePublicKey):
            raise BenchError("ztunnel asked for a certificate for a key that is not ECDSA")
        leaf = self._authority.issue(SpiffeID.parse(uri), key)
        return field(_CERT_CHAIN, leaf.public_bytes(Encoding.PEM)) + field(_CERT_CHAIN, self._roots)

    def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                connection, _ = listener.accept()
            except OSError:
                return
            # ztunnel is killed at the end of a sample, so its connection does not close cleanly.
            with connection, suppress(OSError), self._tls.wrap_socket(connection, server_side=True) as secured:
                self._answer_calls(secured)

    def _answer_calls(self, sock: ssl.SSLSocket) -> None:
        http = H2Connection(H2Configuration(client_side=False))
        http.initiate_connection()
        bodies: defaultdict[int, bytes] = defaultdict(bytes)
        while received := sock.recv(1 << 16):
            for event in http.receive_data(received):
                if isinstance(event, DataReceived):
                    bodies[event.stream_id] += event.data
                    http.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                elif isinstance(event, StreamEnded):
                    response = self.sign(bodies.pop(event.stream_id)[_GRPC_PREFIX_BYTES:])
                    _send_response(http, event.stream_id, response)
            sock.sendall(http.data_to_send())


def _send_response(http: H2Connection, stream: int, message: bytes) -> None:
    http.send_headers(stream, [(":status", "200"), ("content-type", "application/grpc")])
    http.send_data(stream, len(message).to_bytes(_GRPC_PREFIX_BYTES) + message)  # so the flag is zero
    http.send_headers(stream, [("grpc-status", "0")], end_stream=True)


def _self_signed(key: ec.EllipticCurvePrivateKey) -> x509.Certificate:
    name, now = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "benchmark CA")]), datetime.now(UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(minutes=1))
        .not_valid_after(now + timedelta(days=1))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address(_LOOPBACK))]), critical=False)
        .sign(key, SHA256())
    )
