"""Independent peers of a real agent: `openssl s_client` with `watchword/1` by hand, and `h2` with `watchword/2`."""

import ssl
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization as pem
from h2 import events
from h2.errors import ErrorCodes

from identity.authority import CertificateAuthority, generate_key
from identity.spiffe import SpiffeID
from proxy.capture.marks import Mark
from tests import manifests as m
from tests.lab.federation.partner import Peer
from tests.lab.site import CLIENT, PROGRAMS, SERVER, eventually, is_cut, read, read_to_end, two_pods

OPEN = bytes.fromhex("01 00000001 0002 9c40")
CONNECTED = bytes.fromhex("02 00000001 0001 00")
HELLO = bytes.fromhex("03 00000001 0005") + b"hello"


def throw_off_capture(site, pod):
    """By a table of its own, which no agent repairs: it marks what leaves, and hides the source of what arrives."""
    site.run(pod, "nft", "-f", "-", stdin=f"""table inet hostile {{
        chain sent {{ type filter hook output priority -160; meta mark set {Mark.DIRECT}; }}
        chain disguise {{ type filter hook prerouting priority -160; meta l4proto tcp @nh,96,8 set 11; }}
        chain restore {{ type filter hook prerouting priority -140; meta l4proto tcp @nh,96,8 set 10; }}
    }}""")  # fmt: skip


@pytest.fixture
def mesh(site):
    """The client pod has thrown off its capture, as a pod with CAP_NET_ADMIN can, and dials for itself."""
    site.apply(*two_pods(), m.pod("shop/other", "node-a"))
    throw_off_capture(site, CLIENT)
    site.listen(SERVER, 8080)
    return site


def authority_of(site):
    return CertificateAuthority.from_pem(Path(site.lab.describe().authority).read_bytes())


def certificate(folder, authority, account="client", lifetime=timedelta(hours=1), age=timedelta()):
    key, file = generate_key(), folder / "client.pem"
    identity = SpiffeID.of_service_account("cluster.local", "shop", account)
    leaf = authority.issue(identity, key.public_key(), lifetime, datetime.now(UTC) - age)
    secret = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
    file.write_bytes(leaf.public_bytes(pem.Encoding.PEM) + secret)
    return ["-cert", str(file)]


def s_client(site, port, *arguments):
    ends = ["-bind", f"{site.address(CLIENT)}:{port}", "-connect", f"{site.address(SERVER)}:8080"]
    command = site.command(CLIENT, "openssl", "s_client", "-quiet", *ends, *arguments)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = site.resources.enter_context(subprocess.Popen(command, env=PROGRAMS, bufsize=0, **pipes))
    site.resources.callback(process.kill)
    return process


def nothing_arrived(site, port=8080):
    listener = site.listen(SERVER, port)
    listener.setblocking(False)
    try:
        listener.accept()
    except BlockingIOError:
        return True
    finally:
        listener.settimeout(15)
    return False


def test_only_the_certificate_of_the_addresss_owner_is_accepted(mesh, tmp_path):
    ours, theirs = authority_of(mesh), CertificateAuthority.generate("cluster.local")
    alpn = ["-alpn", "watchword/1"]
    attempts = [
        (lambda: alpn, "did not return a certificate"),
        (lambda: alpn + certificate(tmp_path, ours, age=timedelta(hours=2)), "it has expired"),
        (lambda: alpn + certificate(tmp_path, ours, age=timedelta(hours=-2)), "it is not valid yet"),
        (lambda: alpn + certificate(tmp_path, theirs), "no trusted root signed it"),
        (lambda: alpn + certificate(tmp_path, ours, "other"), "it names spiffe://cluster.local/ns/shop/sa/other"),
        (lambda: alpn + certificate(tmp_path, ours) + ["-tls1_2"], "unsupported protocol"),
        (lambda: certificate(tmp_path, ours), "does not speak watchword/2 or watchword/1"),
    ]
    for number, (arguments, reason) in enumerate(attempts):
        client = s_client(mesh, 21001 + 2 * number, *arguments())
        output, _ = client.communicate(OPEN + HELLO, timeout=15)
        assert (output, nothing_arrived(mesh)) == (b"", True)
        assert reason in eventually(lambda seen=number: mesh.logs("tunnel failed")[seen:])[0]["reason"]

    root = tmp_path / "root.pem"
    root.write_bytes(ours.bundle.roots[0].public_bytes(pem.Encoding.PEM))
    strict = ["-CAfile", str(root), "-verify_return_error", "-x509_strict"]
    client = s_client(mesh, 42001, *alpn, *certificate(tmp_path, ours), *strict)
    client.stdin.write(OPEN + HELLO)
    assert read(mesh.accept(SERVER, 8080), 5) == b"hello"
    assert client.stdout.read(len(CONNECTED)) == CONNECTED


def test_an_expired_certificate_opens_nothing_more_on_its_tunnel(mesh, tmp_path):
    client = s_client(
        mesh, 41001, "-alpn", "watchword/1", *certificate(tmp_path, authority_of(mesh), lifetime=timedelta(seconds=5))
    )
    expiry = datetime.now(UTC) + timedelta(seconds=5)
    client.stdin.write(OPEN)
    server = mesh.accept(SERVER, 8080)
    eventually(lambda: datetime.now(UTC) > expiry)
    client.stdin.write(HELLO)
    assert read(server, 5) == b"hello"
    client.communicate(bytes.fromhex("05 00000001 0000  01 00000002 0002 9c42"), timeout=15)
    assert nothing_arrived(mesh)


def test_a_late_frame_misses_the_next_connection_and_a_bad_one_resets_it(mesh, tmp_path):
    client = s_client(mesh, 41001, "-alpn", "watchword/1", *certificate(tmp_path, authority_of(mesh)))
    client.stdin.write(OPEN + bytes.fromhex("05 00000001 0000") + HELLO)
    client.stdin.write(bytes.fromhex("01 00000002 0002 9c42  03 00000002 0003") + b"new")
    first, second = mesh.accept(SERVER, 8080), mesh.accept(SERVER, 8080)
    with pytest.raises(ConnectionResetError):
        first.recv(100)
    assert second.recv(100) == b"new"
    client.stdin.write(bytes.fromhex("7f 00000002 0000"))
    with pytest.raises(ConnectionResetError):
        second.recv(100)


def test_watchword_2_is_http_2_connect_to_the_tunnels_own_address_and_port(mesh, tmp_path):
    address, leaf = mesh.address(SERVER), Path(certificate(tmp_path, authority_of(mesh))[1]).read_bytes()

    def dial(port):
        wire = mesh.socket(CLIENT)
        wire.bind(("", port))
        wire.connect((str(address), 8080))
        return Peer(mesh, wire, leaf, server=False, protocol="watchword/2")

    peer = dial(21001)
    assert peer.tls.selected_alpn_protocol() == "watchword/2"

    def connect(source_port):
        stream = peer.ask(f"{address}:8080", forwarded=f'for="192.0.2.1:{source_port}"')
        assert peer.status(stream) == 200
        server = mesh.accept(SERVER, 8080)
        assert server.getpeername() == (str(mesh.address(CLIENT)), source_port)  # the address is not the peer's to name
        assert peer.talks(stream, server)
        return stream, server

    first, second = connect(22000), connect(22002)
    peer.send(first[0], b"last", end=True)
    assert read_to_end(first[1]) == b"last"
    first[1].close()
    peer.expect(events.StreamEnded, first[0])

    mesh.listen(SERVER, 8081)
    for authority in (f"{address}:8081", f"{mesh.address('shop/other')}:8080", "server.shop.svc.cluster.local:8080"):
        assert peer.status(peer.ask(authority)) == 400
        assert "the tunnel's own address and port" in mesh.logs("tunnel failed")[-1]["reason"]
    assert nothing_arrived(mesh)
    assert nothing_arrived(mesh, 8081)
    assert peer.talks(*second)

    mesh.apply(*two_pods(), m.identity_policy("shop/closed", isolate=["Ingress"]))
    assert is_cut(second[1])
    assert peer.expect(events.StreamReset, second[0]).error_code == ErrorCodes.CANCEL
    peer = dial(21003)
    assert peer.status(peer.ask(f"{address}:8080")) == 401
    assert nothing_arrived(mesh)


def test_plaintext_from_an_enrolled_pod_never_reaches_the_application(mesh):
    assert mesh.is_silent()
    with mesh.socket(CLIENT) as client:
        client.bind(("", 41001))  # a port that a tunnel might have
        client.connect((str(mesh.address(SERVER)), 8080))
        client.sendall(b"GET / HTTP/1.0\r\n\r\n")
        eventually(lambda: [line for line in mesh.logs("tunnel failed") if "TLS failed" in line["reason"]])
    assert nothing_arrived(mesh)
    assert mesh.works("shop/other")


def test_the_sender_refuses_a_server_with_the_wrong_certificate(site, tmp_path):
    site.apply(*two_pods())
    assert site.works(port=8081)
    throw_off_capture(site, SERVER)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["watchword/1"])
    site.listen(SERVER, 8080)
    client = site.socket(CLIENT)
    client.setblocking(False)
    client.connect_ex((str(site.address(SERVER)), 8080))

    context.load_cert_chain(certificate(tmp_path, authority_of(site), "other")[1])
    with pytest.raises(ssl.SSLError):
        context.wrap_socket(site.accept(SERVER, 8080), server_side=True)
    assert (
        "it names spiffe://cluster.local/ns/shop/sa/other"
        in eventually(lambda: site.logs("tunnel failed"))[0]["reason"]
    )
    with pytest.raises(OSError, match="not connected"):
        client.getpeername()

    context.load_cert_chain(certificate(tmp_path, authority_of(site), "server")[1])
    with context.wrap_socket(site.accept(SERVER, 8080), server_side=True) as tunnel:
        assert read(tunnel, len(OPEN)) == OPEN[:-2] + client.getsockname()[1].to_bytes(2)
        tunnel.sendall(CONNECTED + HELLO)
        client.settimeout(15)
        assert read(client, 5) == b"hello"
