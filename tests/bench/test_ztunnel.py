"""What stands in for Istio. No test needs a ztunnel binary."""

import os
import socket
import ssl
from pathlib import Path
from urllib.parse import urlsplit

import click
import pytest
import yaml
from cryptography import x509
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding
from h2.connection import H2Connection
from h2.events import DataReceived, StreamEnded

from bench.__main__ import choose_contenders
from bench.errors import BenchError
from bench.layouts import SERVICE_PODS
from bench.ztunnel import zds
from bench.ztunnel.ca import CertificateService
from bench.ztunnel.contender import version
from bench.ztunnel.protobuf import field, leading_field
from bench.ztunnel.workloads import Workload, configuration
from identity.authority import CertificateAuthority, generate_key
from identity.svid import named_identity


@pytest.mark.parametrize(
    ("named", "has_ztunnel", "only_hbone", "expected"),
    [
        ("", False, False, "none haproxy watchword hbone"),
        ("", True, False, "none ztunnel watchword hbone"),
        ("haproxy ztunnel", True, False, "haproxy ztunnel"),
        ("", False, True, "none hbone"),
        ("", True, True, "none ztunnel hbone"),
    ],
)
def test_a_path_makes_ztunnel_the_rival(named, has_ztunnel, only_hbone, expected):
    assert choose_contenders(named.split(), has_ztunnel=has_ztunnel, only_hbone=only_hbone) == set(expected.split())


def test_ztunnel_cannot_be_named_without_a_path():
    with pytest.raises(click.UsageError, match="--ztunnel"):
        choose_contenders(["ztunnel"], has_ztunnel=False)


def test_only_an_optimised_ztunnel_is_accepted(tmp_path):
    def saying(text):
        program = tmp_path / "program"
        program.write_text(f"#!/bin/sh\necho '{text}'\n")
        program.chmod(0o700)
        return program

    assert version(saying('version.BuildInfo{Version:"1.2", BuildProfile:"release"}')) == "1.2 (release)"
    with pytest.raises(BenchError, match="debug build"):
        version(saying('version.BuildInfo{Version:"1.2", BuildProfile:"debug"}'))
    with pytest.raises(BenchError, match="as ztunnel does"):
        version(saying("something else 1.2"))


def test_a_field_is_encoded_as_protobuf_specifies():
    assert field(2, "testing") == b"\x12\x07testing"
    assert field(1, bytes(150)) == b"\x0a\x96\x01" + bytes(150)
    assert leading_field(field(1, bytes(150)) + field(2, "more"), 1) == bytes(150)


@pytest.mark.parametrize("message", [b"", b"\x0a", b"\x0a\x96", b"\x0a\x03ab", b"\x12\x00"])
def test_a_message_without_the_whole_field_is_refused(message):
    with pytest.raises(BenchError):
        leading_field(message, 1)


def test_a_pod_is_sent_with_its_namespace_and_a_refusal_is_raised():
    pod, path = Workload("n/p", "a", "10.0.0.1", "node"), "/proc/self/ns/net"
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours, theirs:
        theirs.send(b"\x0a\x00")
        zds.add_workload(ours, pod, path)
        message, [descriptor], _, _ = socket.recv_fds(theirs, 100, 1)
        inode = os.fstat(descriptor).st_ino
        os.close(descriptor)
        assert message == b"\x0a\x10\x0a\x03n/p\x12\x09\x0a\x01p\x12\x01n\x1a\x01a"
        assert inode == Path(path).stat().st_ino

        theirs.send(field(1, field(1, "no room")))
        with pytest.raises(BenchError, match="no room"):
            zds.add_workload(ours, pod, path)


def test_every_server_is_behind_the_service_and_the_policy():
    text = configuration(with_service=True)
    document = yaml.load(text, yaml.BaseLoader)
    [service], [policy], (client, *servers) = (document[key] for key in ("services", "policies", "workloads"))
    assert len({server["workloadIps"][0] for server in servers}) == SERVICE_PODS
    for server in servers:
        assert server["services"] == {f"bench/{service['hostname']}": service["ports"]}
        assert server["authorizationPolicies"] == [f"bench/{policy['name']}"]
    assert client["services"] == {}
    assert "!Exact 'cluster.local/ns/bench/sa/client'" in text


def call(url, trust_file, request):
    context = ssl.create_default_context(cafile=trust_file)
    address, http, events = urlsplit(url), H2Connection(), []
    http.initiate_connection()
    http.send_headers(1, [(":method", "POST"), (":scheme", "https"), (":authority", address.netloc), (":path", "/")])
    http.send_data(1, b"\0" + len(request).to_bytes(4) + request, end_stream=True)
    plain = socket.create_connection((address.hostname, address.port), timeout=10)
    with context.wrap_socket(plain, server_hostname=address.hostname) as sock:
        sock.sendall(http.data_to_send())
        while not any(isinstance(event, StreamEnded) for event in events) and (data := sock.recv(1 << 16)):
            events += http.receive_data(data)
    return b"".join(event.data for event in events if isinstance(event, DataReceived))[5:]


def test_the_ca_answers_a_signing_request_with_the_leaf_and_the_root(tmp_path):
    uri, key = "spiffe://cluster.local/ns/bench/sa/client", generate_key()
    names = x509.SubjectAlternativeName([x509.UniformResourceIdentifier(uri)])
    csr = x509.CertificateSigningRequestBuilder(x509.Name([])).add_extension(names, critical=True).sign(key, SHA256())
    authority = CertificateAuthority.generate("cluster.local")
    service = CertificateService(authority, tmp_path)
    with service.serving(socket.socket()) as url:
        response = call(url, service.trust_file, field(1, csr.public_bytes(Encoding.PEM)))
    leaf = x509.load_pem_x509_certificate(leading_field(response, 1))
    leaf.verify_directly_issued_by(authority.root)
    assert (str(named_identity(leaf)), leaf.public_key()) == (uri, key.public_key())
    assert response.endswith(field(1, authority.root.public_bytes(Encoding.PEM)))
