"""The rival when there is no ztunnel: an HAProxy in each pod, in TCP mode, with mutual TLS between them."""

import csv
import socket
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from bench.layouts import CLIENT, NAMESPACE, TRUST_DOMAIN, Port
from bench.limits import MOST_CONNECTIONS
from bench.proxies import Proxies
from bench.testbed import Testbed
from identity.authority import CertificateAuthority, generate_key
from identity.spiffe import SpiffeID

_LOOPBACK = "127.0.0.1"
_TLS_PORTS = {port: port + 10_000 for port in Port}

_Routes = dict[Port, tuple[str, list[str]]]  # what to bind, and the servers among which to balance

_COMMON = """
global
    nbthread 1
    maxconn {connections}
    # Sixteen records for each pass of the event loop. Larger buffers gave no more throughput.
    tune.bufsize 262144
    ssl-default-bind-ciphersuites TLS_AES_128_GCM_SHA256
    ssl-default-server-ciphersuites TLS_AES_128_GCM_SHA256
    # Sessions then resume from the cache, which is faster than from tickets that hold the client's certificate.
    ssl-default-bind-options ssl-min-ver TLSv1.3 no-tls-tickets
    ssl-default-server-options ssl-min-ver TLSv1.3
    stats socket {statistics}
defaults
    mode tcp
    timeout connect 10s
    timeout client 1h
    timeout server 1h
"""
# HAProxy 2.6 has no keyword for a client's groups, or for the number of tickets.
_OPENSSL = """
openssl_conf = init
[init]
ssl_conf = ssl
[ssl]
system_default = defaults
[defaults]
Groups = X25519
NumTickets = {tickets}
"""


@contextmanager
def haproxy_pair(testbed: Testbed, *, cold: bool) -> Iterator[Proxies]:
    """A cold pair neither resumes sessions nor pays for tickets."""
    directory = testbed.directory
    _issue_certificates(directory)
    openssl = directory / "openssl.cnf"
    openssl.write_text(_OPENSSL.format(tickets=0 if cold else 1))
    variables = {"OPENSSL_CONF": str(openssl)}

    def tls(role: str) -> str:
        return f"ssl crt {directory}/{role}.pem ca-file {directory}/root.pem verify required"

    sending = {
        port: (f"{_LOOPBACK}:{port}", [f"{pod}:{_TLS_PORTS[port]} {tls('client')}" for pod in testbed.servers.values()])
        for port in Port
    }
    receiving = {port: (f":{_TLS_PORTS[port]} {tls('server')} no-ca-names", [f"{_LOOPBACK}:{port}"]) for port in Port}
    with ExitStack() as stack:

        def start(pod: str, routes: _Routes, ports: Collection[int]) -> int:
            return stack.enter_context(testbed.serving(pod, _command(directory, pod, routes), ports, variables)).pid

        def full_handshakes() -> int:
            return sum(_full_handshakes(_statistics_socket(directory, pod)) for pod in testbed.servers)

        client = start(CLIENT, sending, list(Port))
        servers = [start(pod, receiving, _TLS_PORTS.values()) for pod in testbed.servers]
        yield Proxies(testbed, _LOOPBACK, (client, *servers), full_handshakes)


def _command(directory: Path, pod: str, routes: _Routes) -> list[str]:
    lines = [_COMMON.format(connections=MOST_CONNECTIONS, statistics=_statistics_socket(directory, pod))]
    for port, (bind, servers) in routes.items():
        lines += [f"listen port{port}", f"    bind {bind}"]
        lines += (f"    server next{number} {server}" for number, server in enumerate(servers))
    configuration = directory / f"{Path(pod).name}.cfg"
    configuration.write_text("\n".join(lines) + "\n")
    return ["haproxy", "-db", "-f", str(configuration)]


def _statistics_socket(directory: Path, pod: str) -> Path:
    return directory / f"{Path(pod).name}.sock"


def _issue_certificates(directory: Path) -> None:
    """Of the same form as Watchword's: ECDSA P-256, straight from the root."""
    authority = CertificateAuthority.generate(TRUST_DOMAIN)
    (directory / "root.pem").write_bytes(authority.bundle.roots[0].public_bytes(Encoding.PEM))
    for role in ("client", "server"):
        key = generate_key()
        leaf = authority.issue(SpiffeID.of_service_account(TRUST_DOMAIN, NAMESPACE, role), key.public_key())
        secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        (directory / f"{role}.pem").write_bytes(leaf.public_bytes(Encoding.PEM) + secret)


def _full_handshakes(statistics: Path) -> int:
    with socket.socket(socket.AF_UNIX) as sock, sock.makefile("r") as reply:
        sock.connect(str(statistics))
        sock.sendall(b"show stat\n")
        # ssl_sess leaves out the resumed sessions, which are ssl_reused_sess.
        return sum(int(row["ssl_sess"]) for row in csv.DictReader(reply) if row["svname"] == "FRONTEND")
