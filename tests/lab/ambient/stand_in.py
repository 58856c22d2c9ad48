"""A stand-in for ztunnel, on h2 and Python's ssl, for short messages over IPv4.

As ztunnel does, it listens inside each pod, accepts the application's connection before it knows the outcome, admits
only clients of its own trust domain, and ends a pod's connections when the pod is removed. It reuses no link it dials.
"""

import errno
import select
import socket
import ssl
import tempfile
import threading
from contextlib import ExitStack, suppress
from functools import partial

from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import ProtocolError

from identity.authority import generate_key
from identity.bundle_text import to_pem
from identity.spiffe import SpiffeID
from tests.lab.site import PATIENCE, eventually

_MARK, _SO_ORIGINAL_DST = 0x539, 80
_OUTBOUND_PORT, _PLAINTEXT_PORT, _HBONE_PORT = 15001, 15006, 15008
_DOMAIN = "cluster.local"


class StandIns:
    def __init__(self, site, authority, roots, workloads):
        self._site, self._authority, self._roots = site, authority, roots
        self._identities = {workload.address: _identity_of(workload) for workload in workloads}
        self._proxies = {}

    def add(self, workload):
        identity = _identity_of(workload)
        contexts = {server: _context(self._authority, self._roots, identity, server) for server in (False, True)}
        proxy = self._proxies[workload] = _PodProxy(self._site.lab, contexts, workload, self._identities)
        self._site.resources.callback(proxy.stop)

    def remove(self, workload):
        self._proxies.pop(workload).stop()


class _PodProxy:
    def __init__(self, lab, contexts, workload, identities):
        self._lab, self._contexts, self._workload, self._identities = lab, contexts, workload, identities
        self._open = set()
        handlers = {_OUTBOUND_PORT: self._outbound, _PLAINTEXT_PORT: self._plaintext, _HBONE_PORT: self._inbound}
        for port, handler in handlers.items():
            listener = self._socket()
            eventually(partial(_binds, listener, port), patience=1)
            listener.listen()
            self._start(lambda listener, _, handler=handler: self._accept(listener, handler), listener)

    def stop(self):
        for sock in list(self._open):
            with suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)

    def _socket(self):
        sock = self._lab.open_socket(self._workload.uid, socket.AF_INET, socket.SOCK_STREAM)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, _MARK)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        return sock

    def _start(self, handler, sock):
        """Call the handler in a thread, with the socket and a function that takes charge of further ones."""

        def keep(sock):
            self._open.add(sock)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            stack.callback(self._open.discard, sock)
            return stack.enter_context(sock)

        def run():
            with stack, suppress(OSError, EOFError, ProtocolError):
                handler(sock, keep)

        stack = ExitStack()
        keep(sock)
        threading.Thread(target=run, daemon=True).start()

    def _accept(self, listener, handler):
        while True:
            self._start(handler, listener.accept()[0])

    def _dial(self, keep, address, port, source=None):
        sock = keep(self._socket())
        sock.settimeout(PATIENCE)
        if source:
            sock.setsockopt(socket.IPPROTO_IP, socket.IP_TRANSPARENT, 1)
            sock.bind((source, 0))
        sock.connect((address, port))
        return sock

    def _plaintext(self, client, keep):
        _splice(client, self._dial(keep, *_original_destination(client), source=client.getpeername()[0]))

    def _outbound(self, application, keep):
        address, port = _original_destination(application)
        if address not in self._identities:
            _splice(application, self._dial(keep, address, port))
            return
        link = _Link(keep(self._contexts[False].wrap_socket(self._dial(keep, address, _HBONE_PORT))))
        if link.peer == self._identities[address]:
            link.send_headers((":method", "CONNECT"), (":authority", f"{address}:{port}"))
            if link.headers(events.ResponseReceived)[":status"] == "200":
                link.carry(application)

    def _inbound(self, wire, keep):
        link = _Link(keep(self._contexts[True].wrap_socket(wire, server_side=True)))
        if link.peer.trust_domain != _DOMAIN:
            return
        while True:  # a client may use a link again, but this serves one stream at a time, as its settings say
            address, _, port = link.headers(events.RequestReceived)[":authority"].partition(":")
            try:
                application = self._dial(keep, address, int(port), source=link.tls.getpeername()[0])
            except ConnectionRefusedError:
                link.send_headers((":status", "503"), end_stream=True)
            else:
                link.send_headers((":status", "200"))
                with application:
                    link.carry(application)


def _binds(listener, port):
    """A link that Watchword has only just accepted does not share its port yet. ztunnel tries again too, after 5 s."""
    try:
        listener.bind(("", port))
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True


class _Link:
    def __init__(self, tls):
        self.tls = tls
        tls.settimeout(None)
        self.peer = SpiffeID.parse(dict(tls.getpeercert()["subjectAltName"])["URI"])
        self._http = H2Connection(H2Configuration(not tls.server_side, "ascii", False, True, False))
        self._http.local_settings.max_concurrent_streams = 1
        self._http.local_settings.acknowledge()
        self._http.initiate_connection()
        self._stream, self._events = 1, []

    def send_headers(self, *headers, end_stream=False):
        self._http.send_headers(self._stream, headers, end_stream=end_stream)
        self._flush()

    def headers(self, kind):
        while not isinstance(event := self._next_event(), kind):
            pass
        self._stream = event.stream_id
        return dict(event.headers)

    def carry(self, application):
        reading, receiving = [application], True
        while reading or receiving:
            has_input = self._events or self.tls.pending()
            if not has_input and application in select.select([self.tls, *reading], [], [])[0]:
                data = application.recv(16384)
                self._http.send_data(self._stream, data, end_stream=not data)
                self._flush()
                reading = reading if data else []
                continue
            match self._events.pop(0) if self._events else self._receive():
                case events.DataReceived() as event:
                    application.sendall(event.data)
                    self._http.acknowledge_received_data(event.flow_controlled_length, self._stream)
                case events.StreamEnded():
                    application.shutdown(socket.SHUT_WR)
                    receiving = False
                case events.StreamReset():
                    return

    def _next_event(self):
        while not self._events:
            self._receive()
        return self._events.pop(0)

    def _receive(self):
        self._flush()
        if not (data := self.tls.recv(1 << 16)):
            raise EOFError
        self._events += self._http.receive_data(data)
        self._flush()

    def _flush(self):
        self.tls.sendall(self._http.data_to_send())


def _identity_of(workload):
    return SpiffeID.of_service_account(_DOMAIN, workload.namespace, workload.service_account)


def _context(authority, roots, identity, server):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=to_pem(roots))
    context.set_alpn_protocols(["h2"])
    key = generate_key()
    with tempfile.NamedTemporaryFile() as file:
        file.write(authority.issue(identity, key.public_key()).public_bytes(Encoding.PEM))
        file.write(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        file.flush()
        context.load_cert_chain(file.name)
    return context


def _original_destination(sock):
    address = sock.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16)
    return socket.inet_ntoa(address[4:8]), int.from_bytes(address[2:4])


def _splice(one, other):
    far = {one: other, other: one}
    while far:
        for sock in select.select(list(far), [], [])[0]:
            if data := sock.recv(16384):
                far[sock].sendall(data)
            else:
                far.pop(sock).shutdown(socket.SHUT_WR)
