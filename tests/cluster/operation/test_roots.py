"""Upgrades, and every way to a new root."""

import base64
import json
import socket
import ssl
from contextlib import suppress

import pytest
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from identity.authority import CertificateAuthority, generate_key
from identity.bundle_text import read_bundle
from identity.rotation import root_id
from identity.spiffe import SpiffeID
from proxy.capture.marks import Mark
from tests import manifests as m
from tests.cluster.mesh import RELEASE, SLOW, VALUES, pod
from tests.cluster.operation.steps import pair, succeeds_again, traffic
from tests.federated import PARTNER, partner
from tests.identity.intermediate import users_intermediate
from tests.lab.site import eventually, read, talks
from tests.lab.test_certificates import CONNECTED, OPEN

CA_KEYS = ("tls.crt", "tls.key", "ca.crt")


def ca(mesh, *arguments, check=True):
    return mesh.watchword("ca", *arguments, check=check)


def ca_status(mesh):
    """What `ca status` shows, without the time that it takes to start."""
    return json.loads(mesh.kubernetes.get("configmap", "-n", "watchword", "watchword-ca-status")["data"]["status"])


def settles_with(mesh, *roles):
    def settled():
        status = ca_status(mesh)
        return status["step"] == "steady" and tuple(root["role"] for root in status["roots"]) == roles and status

    return eventually(settled, SLOW)


def authority_in(mesh, secret):
    data = mesh.kubernetes.get("secret", "-n", "watchword", secret)["data"]
    return CertificateAuthority.from_parts("cluster.local", *(base64.b64decode(data[key]) for key in CA_KEYS))


def put_users_ca(mesh, parts):
    data = {key: part.decode() for key, part in zip(CA_KEYS, parts, strict=True)}
    mesh.kubernetes.apply(m.document("v1", "Secret", "watchword/ours", type="kubernetes.io/tls", stringData=data))


def accepts_leaf_of(mesh, authority, source, destination, port):
    """The source passes its capture with the proxy's own mark, and opens a tunnel by hand."""
    key, identity = generate_key(), SpiffeID.of_service_account("cluster.local", *source.split("/"))
    chain = b"".join(
        x.public_bytes(Encoding.PEM) for x in (authority.issue(identity, key.public_key()), *authority.intermediates)
    )
    file = mesh.kubernetes.directory / "leaf.pem"
    file.write_bytes(chain + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["watchword/1"])
    context.load_cert_chain(file)
    mesh.listen(destination, 8090)
    with mesh.socket(source) as wire:
        wire.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, Mark.PROXY)
        wire.bind(("", port))
        wire.connect((str(mesh.address(destination)), 8090))
        with suppress(ssl.SSLError, ConnectionError), context.wrap_socket(wire) as tunnel:
            tunnel.sendall(OPEN)
            return read(tunnel, len(CONNECTED)) == CONNECTED
    return False


def test_a_lost_ca_is_replaced_only_when_asked_and_a_compromised_root_is_cut(mesh):
    client, server = pair(mesh, "stolen", "audit")
    stream, [root] = mesh.connect(client, server), ca_status(mesh)["roots"]
    # As an installation from before rotation has it: a CA and a bundle, and nothing else.
    mesh.kubectl("delete", "secret", "-n", "watchword", "watchword-ca-rotation")
    eventually(lambda: "watchword-ca-rotation" in mesh.kubectl("get", "secrets", "-n", "watchword").stdout)
    mesh.kubectl("delete", "secret", "-n", "watchword", "watchword-ca")
    assert "there is no Secret watchword-ca" in eventually(lambda: ca_status(mesh)["problem"])
    assert ca_status(mesh)["roots"] == [root]
    assert talks(*stream)
    assert json.loads(ca(mesh, "rotate", "--compromised", "-o", "json").stdout)["revoked"] == [root["id"]]
    for end in stream:
        with pytest.raises(ConnectionResetError):
            end.recv(1)
    assert mesh.works(client, server)
    settles_with(mesh, "signing")


def test_a_trust_domain_that_overlaps_the_cluster_is_refused_by_the_issuer_and_each_agent(mesh):
    def columns():
        return mesh.kubectl("get", "td", PARTNER, "--no-headers").stdout.split()[2:4]

    def refusing():
        return sorted(line["node"] for line in mesh.logs("trust domain refused", name=PARTNER))

    mesh.kubernetes.apply(partner("10.244.200.0/24"))  # which only the chart's podNetworks cover
    try:
        eventually(lambda: columns() == ["False", "True"] and len(refusing()) == 2)
        [shown] = json.loads(mesh.watchword("status", "-o", "json", check=False).stdout)["trustDomains"]
        assert (shown["accepted"], "at 10.244.200.0" in shown["message"]) == (False, True)
        mesh.kubernetes.apply(partner())
        eventually(lambda: columns() == ["True", "True"])
        assert refusing() == ["a", "b"]
    finally:
        mesh.kubectl("delete", "trustdomain", PARTNER)


def test_no_connection_is_lost_to_an_upgrade_or_a_new_root_and_a_compromised_root_is_cut(mesh):
    client, server = pair(mesh, "l9", "audit", *pod("l9/by-hand", "a"), *pod("l9/near", "b"))
    first, restarts = authority_in(mesh, "watchword-ca"), mesh.restarts("watchword")
    stream = mesh.connect(client, server)

    def serials():
        lines = mesh.logs("connection", direction="ingress", outcome="connected")
        return {line["peer_serial"] for line in lines if line["source"]["pod"] == client}

    def leader():
        return mesh.kubernetes.get("lease", "-n", "watchword", "watchword-issuer")["spec"]["holderIdentity"]

    with traffic(mesh, client, server) as outcomes:
        # The issuer's own root gives way to another, once a partner is said to have that.
        assert succeeds_again(outcomes)
        mesh.kubernetes.apply(partner())
        shown = ca(mesh, "rotate").stdout
        assert "Step: publishing" in shown
        assert f"until these have it: {PARTNER}" in shown
        eventually(lambda: not ca_status(mesh)["awaited"], SLOW)
        offered = read_bundle("cluster.local", ca(mesh, "bundle", "-o", "jwks").stdout.encode())
        assert offered.roots == (first.root, authority_in(mesh, "watchword-ca").root)
        assert (ca_status(mesh)["step"], ca_status(mesh)["partners"]) == ("publishing", [PARTNER])
        ca(mesh, "rotate", "--continue")
        settles_with(mesh, "signing", "retired")
        mesh.kubectl("delete", "trustdomain", PARTNER)
        assert succeeds_again(outcomes)
        assert talks(*stream)
        assert mesh.restarts("watchword") == restarts

        # An upgrade rolls the agents and the issuers, and brings a user's CA. At first that is the same CA.
        second = authority_in(mesh, "watchword-ca")
        put_users_ca(mesh, second.to_parts())
        changes = "certificateLifetime=20s,caSecret=ours,drainTimeout=29s"
        upgraded_at = max(line.get("time", "") for line in mesh.logs())
        mesh.kubernetes.helm("upgrade", *RELEASE, *VALUES, "--set", changes, "--wait")
        eventually(lambda: len(mesh.pods("watchword")) == 4, SLOW)
        assert {line["node"] for line in mesh.logs("took over")} == {"a", "b"}
        adopted = (line for line in mesh.logs("links adopted") if line["time"] > upgraded_at)
        assert {line["node"] for line in adopted if line["connections"]} == {"a", "b"}
        assert succeeds_again(outcomes)
        assert talks(*stream)
        assert set(outcomes) == {True}

    assert accepts_leaf_of(mesh, second, "l9/by-hand", server, 41001)
    assert not accepts_leaf_of(mesh, first, "l9/by-hand", server, 41003)
    eventually(lambda: [line for line in mesh.logs("tunnel failed") if "no trusted root signed it" in line["reason"]])

    # The user's CA changes. A slow agent is waited for, and the leader dies meanwhile.
    with traffic(mesh, client, server, 7002) as outcomes, traffic(mesh, "l9/near", server, 7003) as near:
        killed = leader()
        with mesh.agent_frozen("a"):
            put_users_ca(mesh, users_intermediate())
            eventually(lambda: list(ca_status(mesh)["awaited"]) == ["a"])
            status = json.loads(ca(mesh, "status", "-o", "json").stdout)
            assert (status["step"], list(status["awaited"])) == ("publishing", ["a"])
            assert succeeds_again(near)
            mesh.signal(killed.partition("-")[0], "issuer", "KILL")  # a holder's name starts with its node's
        settles_with(mesh, "signing", "retired", "retired")
        assert succeeds_again(outcomes)
        seen = serials()
        eventually(lambda: serials() - seen, SLOW)  # and its short leaves are renewed
    assert leader() != killed
    assert set(outcomes) == set(near) == {True}
    assert talks(*stream)
    assert mesh.restarts("l9") == 0

    under_new_root = mesh.connect(client, server)
    assert "put a new root in Secret ours" in ca(mesh, "rotate", check=False).stderr
    revoked = json.loads(ca(mesh, "rotate", "--compromised", "-o", "json").stdout)["revoked"]
    assert {root_id(first.root), root_id(second.root)} <= set(revoked)
    for end in stream:
        with pytest.raises(ConnectionResetError):
            end.recv(1)
    assert talks(*under_new_root)

    # A revoked root cannot come back, and the CA in force goes on signing.
    in_force = authority_in(mesh, "ours")
    put_users_ca(mesh, second.to_parts())
    assert "has been revoked" in eventually(lambda: ca_status(mesh)["problem"])
    assert ca(mesh, "status", check=False).returncode == 1
    assert mesh.works(client, server)
    put_users_ca(mesh, in_force.to_parts())
    mesh.kubernetes.helm("upgrade", *RELEASE, *VALUES, "--set", "caSecret=ours,drainTimeout=29s", "--wait")
    eventually(lambda: len(mesh.pods("watchword")) == 4, SLOW)
