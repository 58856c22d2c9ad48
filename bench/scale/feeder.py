"""A stand-in for the API server and the issuer, since real ones at this size would take the machine's cores.

It speaks HTTPS on loopback, and serves paged lists and watches of JSON that was encoded beforehand.
"""

import base64
import json
import ssl
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from bench.scale.manifests import Json, document
from identity.authority import CertificateAuthority, generate_key
from identity.spiffe import DEFAULT_TRUST_DOMAIN, SpiffeID
from watchword.kube import names
from watchword.kube.resources import CLUSTER_VIEW, CONFIG_MAPS, DAEMON_SETS, SIGNING_REQUESTS
from watchword.kube.trust import write_bundle

_LOOPBACK = "127.0.0.1"
_KINDS = {resource.plural: resource.kind for resource in (*CLUSTER_VIEW, CONFIG_MAPS)}
_EXPIRED = b'{"type":"ERROR","object":{"code":410,"message":"too old resource version"}}\n'
_PATIENCE = 300


class Feeder(ThreadingHTTPServer):
    """Listens in the calling thread's network namespace, once it is made. `start` it from outside that."""

    request_queue_size = 256

    def __init__(self, documents: Iterable[Json], directory: Path) -> None:
        super().__init__((_LOOPBACK, 0), _Handler)
        self.kubeconfig = directory / "kubeconfig"
        self.first_request: float | None = None  # by the wall clock, like the agent's log
        self.last_watch = 0.0  # a client watches a kind once it has read the list
        self._objects: dict[str, dict[str, bytes]] = defaultdict(dict)
        self._listings: dict[str, list[bytes]] = {}
        self._watchers: dict[str, _Handler] = {}
        self._watching = threading.Condition()
        self._authority = CertificateAuthority.generate(DEFAULT_TRUST_DOMAIN)
        self._certificates: dict[str, bytes] = {}  # by the name of their request
        self.store([document("v1", "ConfigMap", names.TRUST_BUNDLE, data=write_bundle(self._authority.bundle))])
        self.store(documents)
        self._secure(directory)

    def start(self) -> None:
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def store(self, documents: Iterable[Json], event: str = "MODIFIED") -> bytes:
        """Change what lists show. Returns the lines that would tell a watcher."""
        lines = []
        for each in documents:
            objects, uid, encoded = self._objects[each["kind"]], each["metadata"]["uid"], msgspec.json.encode(each)
            objects[uid] = encoded
            if event == "DELETED":
                del objects[uid]
            if self._watchers:
                lines.append(b'{"type":"%b","object":%b}\n' % (event.encode(), encoded))
        return b"".join(lines)

    def tell(self, kind: str, lines: bytes) -> None:
        self._watchers[kind].send_lines(lines)

    def expire_watches(self) -> None:
        """Make the client list every kind again."""
        self.forget_watches(_EXPIRED)

    def forget_watches(self, last_words: bytes = b"") -> None:
        with self._watching:
            watchers, self._watchers = self._watchers, {}
        for each in watchers.values():
            if last_words:
                each.send_lines(last_words)
            each.released.set()

    def wait_until_watched(self) -> None:
        with self._watching:
            if not self._watching.wait_for(lambda: len(self._watchers) == len(_KINDS), _PATIENCE):
                raise TimeoutError("the agent does not watch every kind")

    def page(self, kind: str, start: int, limit: int) -> bytes:
        self.first_request = self.first_request or time.time()
        if start == 0:
            self._listings[kind] = list(self._objects[kind].values())
        listing, end = self._listings[kind], start + limit
        metadata = {"resourceVersion": "1", "continue": str(end) if end < len(listing) else ""}
        return b'{"metadata":%b,"items":[%b]}' % (msgspec.json.encode(metadata), b",".join(listing[start:end]))

    def named(self, kind: str, field_selector: str) -> bytes:
        """A list of the objects whose name the selector gives."""
        name = dict(each.split("=", 1) for each in field_selector.split(","))["metadata.name"]
        candidates = [each for each in self._objects[kind].values() if name.encode() in each]
        found = [each for each in candidates if json.loads(each)["metadata"]["name"] == name]
        return b'{"metadata":{"resourceVersion":"1"},"items":[%b]}' % b",".join(found)

    def add_watcher(self, kind: str, watcher: "_Handler") -> None:
        with self._watching:
            self._watchers[kind], self.last_watch = watcher, time.time()
            self._watching.notify_all()

    def sign(self, asked: Json) -> Json:
        request = x509.load_pem_x509_csr(base64.b64decode(asked["spec"]["request"]))
        [name], key = (
            request.extensions.get_extension_for_class(x509.SubjectAlternativeName).value,
            request.public_key(),
        )
        assert isinstance(key, ec.EllipticCurvePublicKey)
        leaf = self._authority.issue(SpiffeID.parse(name.value), key).public_bytes(Encoding.PEM)
        self._certificates[asked["metadata"]["name"]] = leaf
        return asked

    def signed(self, name: str) -> Json:
        return {"status": {"certificate": base64.b64encode(self._certificates[name]).decode()}}

    def close(self) -> None:
        self.forget_watches()
        self.shutdown()
        self.server_close()
        self._objects.clear()
        self._listings.clear()

    def _secure(self, directory: Path) -> None:
        key, now = generate_key(), datetime.now(UTC)
        name = x509.Name.from_rfc4514_string("CN=feeder")
        certificate = (
            x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(days=1), now + timedelta(days=1))
            .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address(_LOOPBACK))]), critical=False)
            .sign(key, hashes.SHA256())
        )
        public, private = directory / "feeder.crt", directory / "feeder.key"
        public.write_bytes(certificate.public_bytes(Encoding.PEM))
        private.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(public, private)
        self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        cluster = {"server": f"https://{_LOOPBACK}:{self.server_port}", "certificate-authority": str(public)}
        config = {
            "clusters": [{"name": "bench", "cluster": cluster}],
            "users": [{"name": "bench", "user": {"token": "unchecked"}}],
            "contexts": [{"name": "bench", "context": {"cluster": "bench", "user": "bench"}}],
            "current-context": "bench",
        }
        self.kubeconfig.write_text(json.dumps(config))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Feeder

    def handle(self) -> None:
        self.released = threading.Event()
        with suppress(OSError):  # the agent has gone
            super().handle()

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        last, query = url.path.rpartition("/")[2], dict(parse_qsl(url.query))
        if url.path.startswith(SIGNING_REQUESTS.path()):
            self._answer(msgspec.json.encode(self.server.signed(last)))
        elif url.path.endswith(f"/{DAEMON_SETS.plural}/{names.AGENT}"):
            self._answer(b"{}")  # as the agent stops, it looks whether it is being uninstalled
        elif last not in _KINDS:
            self.send_error(HTTPStatus.NOT_FOUND)
        elif "watch" in query:
            self._watch(_KINDS[last])
        elif "limit" not in query:  # before it renews a watch, the agent looks for the last object that it saw
            self._answer(self.server.named(_KINDS[last], query["fieldSelector"]))
        else:
            self._answer(self.server.page(_KINDS[last], int(query.get("continue", 0)), int(query["limit"])))

    def do_POST(self) -> None:
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_signing = self.path.startswith(SIGNING_REQUESTS.path())
        self._answer(msgspec.json.encode(self.server.sign(asked) if is_signing else {"status": {"userInfo": {}}}))

    def do_PATCH(self) -> None:
        """The agent's report on its trust bundle."""
        self._answer(self.rfile.read(int(self.headers["Content-Length"])))

    def send_lines(self, lines: bytes) -> None:
        """Each in a chunk of its own, as the API server sends them."""
        self.wfile.write(b"".join(b"%x\r\n%b\r\n" % (len(line), line) for line in lines.splitlines(keepends=True)))

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _answer(self, body: bytes) -> None:
        self._begin("Content-Length", str(len(body)))
        self.wfile.write(body)

    def _watch(self, kind: str) -> None:
        self._begin("Transfer-Encoding", "chunked")
        self.server.add_watcher(kind, self)
        self.released.wait()
        self.close_connection = True

    def _begin(self, header: str, value: str) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "application/json")
        self.send_header(header, value)
        self.end_headers()
