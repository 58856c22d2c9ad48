from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.x509.oid import ExtendedKeyUsageOID

from identity.authority import ROOT_LIFETIME, CertificateAuthority, generate_key
from identity.spiffe import SpiffeID
from identity.svid import CertificateError, leaf_identity
from tests.identity.intermediate import users_intermediate

WEB = SpiffeID.parse("spiffe://cluster.local/ns/shop/sa/web")


@pytest.fixture
def authority():
    return CertificateAuthority.generate("cluster.local")


def extension(certificate, kind):
    return certificate.extensions.get_extension_for_class(kind)


def test_a_leaf_is_an_svid(authority):
    leaf = authority.issue(WEB, generate_key().public_key())
    leaf.verify_directly_issued_by(authority.bundle.roots[0])
    names, usage = extension(leaf, x509.SubjectAlternativeName), extension(leaf, x509.KeyUsage)
    assert list(names.value) == [x509.UniformResourceIdentifier(str(WEB))]
    assert (len(leaf.subject), names.critical, usage.critical) == (0, True, True)
    assert (usage.value.digital_signature, usage.value.key_cert_sign, usage.value.crl_sign) == (True, False, False)
    assert not extension(leaf, x509.BasicConstraints).value.ca
    purposes = set(extension(leaf, x509.ExtendedKeyUsage).value)
    assert purposes == {ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH}
    assert leaf.public_key().curve.name == "secp256r1"
    assert timedelta(hours=23, minutes=59) < leaf.not_valid_after_utc - datetime.now(UTC) <= timedelta(hours=24)


def test_the_root_signs_and_cannot_authenticate(authority):
    [root] = authority.bundle.roots
    usage = extension(root, x509.KeyUsage)
    assert (usage.critical, usage.value.key_cert_sign, usage.value.digital_signature) == (True, True, False)
    assert extension(root, x509.BasicConstraints).value.ca
    assert [name.value for name in extension(root, x509.SubjectAlternativeName).value] == ["spiffe://cluster.local"]
    with pytest.raises(CertificateError):
        leaf_identity(root)


@pytest.mark.parametrize("uri", ["spiffe://other.example/web", "spiffe://cluster.local"])
def test_it_signs_only_for_its_own_workloads(authority, uri):
    with pytest.raises(CertificateError, match="not a workload of"):
        authority.issue(SpiffeID.parse(uri), generate_key().public_key())


def test_no_leaf_outlives_the_root(authority):
    key, [root] = generate_key().public_key(), authority.bundle.roots
    assert authority.issue(WEB, key, 2 * ROOT_LIFETIME).not_valid_after_utc == root.not_valid_after_utc
    with pytest.raises(CertificateError, match="CA expired"):
        authority.issue(WEB, key, now=root.not_valid_after_utc)


def test_it_is_read_back_from_pem_only_whole_and_matching(authority):
    marker = b"-----BEGIN PRIVATE"
    assert CertificateAuthority.from_pem(authority.to_pem()).bundle == authority.bundle
    root = authority.to_pem().partition(marker)[0]
    other_key = CertificateAuthority.generate("cluster.local").to_pem().partition(marker)[2]
    for damaged in (b"", root, authority.to_pem()[:-60], root + marker + other_key):
        with pytest.raises(CertificateError):
            CertificateAuthority.from_pem(damaged)


def test_an_intermediate_signs_and_is_sent_along():
    chain, key, root = users_intermediate()
    for parts in ((chain, key, root), (chain + root, key, b"")):
        authority = CertificateAuthority.from_parts("cluster.local", *parts)
        [intermediate] = authority.intermediates
        leaf = authority.issue(WEB, generate_key().public_key(), ROOT_LIFETIME)
        leaf.verify_directly_issued_by(intermediate)
        assert leaf.not_valid_after_utc == intermediate.not_valid_after_utc
        assert authority.to_parts()[2] == root


def test_ca_material_that_cannot_work_is_refused_with_the_reason(authority):
    chain, key, root = users_intermediate()
    not_a_ca = users_intermediate(ca=False)
    for parts, reason in [
        ((chain, key, not_a_ca[2]), "does not lead to its root"),
        ((chain, key, b""), "self-signed root"),
        ((chain, not_a_ca[1], root), "does not belong"),
        (not_a_ca, "not allowed to sign"),
        ((b"", key, root), "missing"),
        (authority.to_parts(), "is for spiffe://cluster.local"),
    ]:
        with pytest.raises(CertificateError, match=reason):
            CertificateAuthority.from_parts("other.example", *parts)
