"""What a sidecar makes of its files. Nothing here runs one, which takes a network namespace of its own."""

from datetime import UTC, datetime, timedelta
from ipaddress import ip_address, ip_network
from pathlib import Path
from unittest.mock import Mock

import pytest
import trio
import trio.testing
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat

from identity.authority import CertificateAuthority
from identity.bundle_text import to_pem
from identity.spiffe import SpiffeID
from policy.decide import decide
from policy.flow import Direction, Flow
from policy.objects import Mesh
from policy.ports import Protocol
from tests import manifests as m
from tests.identity.intermediate import users_intermediate
from tests.lab.sidecars import BUNDLE, CERT, KEY, svid_files
from watchword.errors import WatchwordError
from watchword.sidecar import file_watcher
from watchword.sidecar.model import SidecarModel
from watchword.sidecar.settings import SidecarSettings, SvidPaths
from watchword.sidecar.svid import FileSvid, read_svid
from watchword.sources.yaml_text import yaml_text

DOMAIN = "vm.example"
BILLING, LEDGER = f"spiffe://{DOMAIN}/billing", f"spiffe://{DOMAIN}/ns/books/sa/ledger"
OWN, PEER = ip_address("198.51.100.10"), ip_address("198.51.100.11")
PATHS = SvidPaths(CERT, KEY, BUNDLE)
ANYTHING = m.cluster_identity_policy("anything", egress=[m.egress("Allow", m.ANYONE)])


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def authority():
    """An intermediate, under a root that names no trust domain."""
    return CertificateAuthority.from_parts(DOMAIN, *users_intermediate())


def write(files):
    for name, text in files.items():
        Path(name).write_text(text)


def read(files):
    write(files)
    return read_svid(PATHS)


def model_of(credentials, *documents, namespace=None, mesh=Mesh.ENFORCE):
    networks = (ip_network("198.51.100.0/24"),)
    settings = SidecarSettings(("policies.yaml",), namespace, PATHS, (), networks, mesh, timedelta(0), None, None)
    model = SidecarModel(settings, credentials.identity, (OWN,))
    return model, reload(model, credentials, *documents)


def reload(model, credentials, *documents):
    Path("policies.yaml").write_text(yaml_text(documents))
    manifests = model.read_manifests()
    model.apply(manifests, credentials)
    return [warning.message for warning in manifests.warnings]


def admits(model, peer):
    cluster = model.cluster
    flow = Flow.new(cluster.endpoint(PEER), cluster.endpoint(OWN), Protocol.TCP, 80)
    return decide(cluster, flow.proved(Direction.INGRESS, SpiffeID.parse(peer)), Direction.INGRESS).allowed


def test_every_usual_kind_of_key_is_read(authority):
    keys = (rsa.generate_private_key(65537, 2048), ec.generate_private_key(ec.SECP384R1()))
    forms = [(key, form) for key in keys for form in (PrivateFormat.TraditionalOpenSSL, PrivateFormat.PKCS8)]
    for key, form in (*forms, (ed25519.Ed25519PrivateKey.generate(), PrivateFormat.PKCS8)):
        assert read(svid_files(authority, BILLING, key, form)[1]).key.public_key() == key.public_key()


def test_intermediates_are_sent_and_not_trusted_wherever_they_were_put(authority):
    leaf, files = svid_files(authority, BILLING)
    in_bundle = {CERT: to_pem([leaf]), BUNDLE: files[BUNDLE] + to_pem(authority.intermediates)}
    combined = {CERT: files[KEY] + files[CERT] + files[BUNDLE]}
    for layout in ({}, in_bundle, combined):
        credentials = read(files | layout)
        assert (credentials.chain, credentials.bundle) == ([leaf, *authority.intermediates], authority.bundle)


def test_an_intermediate_is_trusted_if_the_bundle_has_nothing_above_it(authority):
    leaf, files = svid_files(authority, BILLING)
    credentials = read(files | {BUNDLE: to_pem(authority.intermediates)})
    assert (credentials.chain, credentials.bundle.roots) == ([leaf], authority.intermediates)


@pytest.mark.parametrize("name", [CERT, KEY, BUNDLE])
def test_a_file_that_is_cut_short_is_refused(authority, name):
    _, files = svid_files(authority, BILLING)
    whole = files[name].rstrip()
    seam = whole.find("-----\n-----") + 6
    for length in {*range(0, len(whole), 97), *range(seam - 3, seam + 14), len(whole) - 1}:
        with pytest.raises(WatchwordError, match=name):
            read(files | {name: whole[:length]})


def test_a_damaged_root_is_refused_and_not_taken_for_an_intermediate(authority):
    _, files = svid_files(authority, BILLING)
    [root] = CertificateAuthority.generate(DOMAIN).bundle.roots
    assert root in read(files | {BUNDLE: files[BUNDLE] + to_pem([root])}).bundle.roots
    der = root.public_bytes(Encoding.DER)
    damaged = x509.load_der_x509_certificate(der[:-1] + bytes([der[-1] ^ 1]))
    with pytest.raises(WatchwordError, match="is signed by no certificate in the bundle"):
        read(files | {BUNDLE: files[BUNDLE] + to_pem([damaged])})


def test_a_certificate_is_only_as_valid_as_its_issuers(authority):
    svid = FileSvid(read(svid_files(authority, BILLING)[1]))
    assert svid.is_valid
    leaf, files = svid_files(authority, BILLING)
    [issuer], now = authority.intermediates, datetime.now(UTC)
    root_key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=other")

    def signed(subject, key, days):
        valid = now - timedelta(days=9), now + timedelta(days=days)
        builder = x509.CertificateBuilder(name, subject, key, 1, *valid)
        return builder.add_extension(x509.BasicConstraints(True, None), True).sign(root_key, SHA256())

    def under(issuer_days, root_days):
        chain = [leaf, signed(issuer.subject, issuer.public_key(), issuer_days)]
        return read(files | {CERT: to_pem(chain), BUNDLE: to_pem([signed(name, root_key.public_key(), root_days)])})

    svid.check_successor(under(1, 1))
    for lapsed, subject in ((under(-1, 1), "CN=mesh"), (under(1, -1), "CN=other")):
        assert not FileSvid(lapsed).is_valid
        with pytest.raises(WatchwordError, match=f"its issuer '{subject}' is valid only from"):
            svid.check_successor(lapsed)


def test_files_that_do_not_belong_together_are_refused_and_not_quoted(authority):
    _, files = svid_files(authority, BILLING)
    _, others = svid_files(CertificateAuthority.generate(DOMAIN), BILLING)
    for wrong, complaint in (
        ({KEY: others[KEY]}, "is for another key"),
        ({BUNDLE: others[BUNDLE]}, "leads to no root"),
        ({BUNDLE: files[KEY]}, "holds a private key"),
        ({CERT: files[KEY]}, "is not PEM certificates"),
        ({CERT: others[BUNDLE]}, "names a trust domain, not a workload"),
        ({KEY: files[CERT]}, "is no unencrypted PEM key"),
    ):
        with pytest.raises(WatchwordError, match=complaint) as caught:
            read(files | wrong)
        assert files[KEY].splitlines()[2] not in str(caught.value)


def test_only_a_valid_certificate_of_the_same_identity_succeeds_another(authority):
    def issue(identity=BILLING, **validity):
        return read(svid_files(authority, identity, **validity)[1])

    svid = FileSvid(issue())
    svid.check_successor(issue())
    with pytest.raises(WatchwordError, match="restart the sidecar"):
        svid.check_successor(issue(LEDGER))
    for hours in (-2, 2):
        with pytest.raises(WatchwordError, match="is valid only from"):
            svid.check_successor(issue(now=datetime.now(UTC) + timedelta(hours=hours), lifetime=timedelta(hours=1)))


def test_other_domains_roots_in_the_bundle_do_not_vouch_for_its_own(authority):
    [named], [next_own] = (CertificateAuthority.generate(name).bundle.roots for name in ("partner.example", DOMAIN))
    nameless = x509.load_pem_x509_certificate(users_intermediate()[2])
    _, files = svid_files(authority, BILLING)
    credentials = read(files | {BUNDLE: to_pem([authority.root, named, nameless, next_own])})
    model, _ = model_of(credentials, ANYTHING)

    def own_roots():
        return model.cluster.federation.bundle_of(DOMAIN, PEER).roots

    assert own_roots() == (authority.root, nameless, next_own)
    claims_too_much = to_pem([nameless, authority.root, next_own])
    reload(model, credentials, m.trust_domain("other.example", claims_too_much, "203.0.113.0/24"))
    assert own_roots() == (authority.root, next_own)
    reload(model, credentials, ANYTHING)
    assert own_roots() == (authority.root, next_own)
    with pytest.raises(WatchwordError, match=r"policies.yaml:\d+: error: metadata.name: is this sidecar's own"):
        reload(model, credentials, m.trust_domain(DOMAIN, claims_too_much, "203.0.113.0/24"))


@pytest.mark.parametrize(
    ("identity", "namespace", "name", "accounts", "selected"),
    [
        (LEDGER, None, "own", ["ledger"], True),
        (LEDGER, "shop", "books/own", None, True),
        (LEDGER, "shop", "own", None, False),
        (LEDGER, None, "own", ["clerk"], False),
        (BILLING, None, "default/own", None, True),
        (BILLING, "shop", "shop/own", None, True),
        (BILLING, "shop", "default/own", None, False),
        (BILLING, None, "own", ["billing", "default"], False),
    ],
)
def test_which_policies_select_a_sidecar(authority, identity, namespace, name, accounts, selected):
    subject = {"subject": {"serviceAccounts": accounts}} if accounts else {}
    policy = m.identity_policy(name, ingress=[m.ingress("Allow", m.ANYONE)], **subject)
    model, warnings = model_of(read(svid_files(authority, identity)[1]), policy, namespace=namespace)
    assert admits(model, LEDGER) == selected
    assert ["does not select" in warning for warning in warnings] == ([] if selected else [True])


@pytest.mark.parametrize("peer", [{"domainName": "api.example.com"}, {"cidr": "203.0.113.0/24"}])
def test_a_sidecar_warns_that_it_learns_no_dns_names(authority, peer):
    policy = m.identity_policy("own", egress=[m.egress("Allow", peer)])
    _, warnings = model_of(read(svid_files(authority, LEDGER)[1]), policy)
    assert ["learns none" in warning for warning in warnings] == [True] * ("domainName" in peer)


def test_local_peers_match_by_the_path_and_the_domain_of_a_certificate(authority):
    rule = m.ingress("Deny", {"namespace": "books"}, exceptFrom=[m.account("books/clerk")])
    by_label = m.network_policy("labels", policyTypes=["Egress"], egress=[{"to": [{"podSelector": {}}]}])
    documents = m.identity_policy("own", ingress=[rule]), by_label, m.pod("books/ledger", "node-a", str(PEER))
    model, warnings = model_of(read(svid_files(authority, BILLING)[1]), *documents, mesh=Mesh.AUDIT)
    assert not admits(model, LEDGER)
    for old, new in (("ledger", "clerk"), ("books", "shop"), (DOMAIN, "other.example"), ("/sa/ledger", "")):
        assert admits(model, LEDGER.replace(old, new))
    assert [warning.partition(",")[0] for warning in warnings] == ["names pods", "is ignored"]


def test_a_named_port_is_warned_of(authority):
    rules = [{"from": [{"ipBlock": {"cidr": "198.51.100.0/24"}}], "ports": [{"port": "http"}]}]
    _, [warning] = model_of(read(svid_files(authority, BILLING)[1]), m.network_policy("web", ingress=rules))
    assert warning.startswith("names a port")


def test_one_emptied_manifest_among_several_changes_nothing(authority):
    credentials = read(svid_files(authority, BILLING)[1])
    settings = SidecarSettings((".",), None, PATHS, (), (), Mesh.ENFORCE, timedelta(0), None, None)
    model = SidecarModel(settings, credentials.identity, (OWN,))
    write({"policies.yaml": yaml_text([ANYTHING]), "partner.yaml": "# none for now\n"})
    assert len(model.read_manifests().objects) == 1
    for blank in ("", "\n"):
        write({"partner.yaml": blank})
        with pytest.raises(WatchwordError, match=r"partner\.yaml: error: is empty"):
            model.read_manifests()


def test_files_count_once_they_are_left_alone_and_a_bad_one_is_logged_once(authority, monkeypatch):
    _, files = svid_files(authority, BILLING)
    second_root = to_pem(CertificateAuthority.generate(DOMAIN).bundle.roots)
    svid = FileSvid(read(files | {BUNDLE: files[BUNDLE] + second_root}))
    watcher = file_watcher.FileWatcher("certificate", lambda: PATHS, lambda: read_svid(PATHS), svid.loses_a_root_to)
    clock, lines = trio.testing.MockClock(), Mock()
    monkeypatch.setattr(file_watcher, "log", lines)

    async def roots_after(*pauses):
        counts = []
        for seconds in pauses:
            clock.jump(seconds)
            content = await watcher.poll(at_once=False)
            counts.append(content and len(content.bundle.roots))
        return counts

    async def scenario():
        assert await roots_after(0, 0.2, 0.3, 9) == [None, None, 2, None]
        write({BUNDLE: files[BUNDLE]})  # cut between its two roots, or truly without the second
        assert await roots_after(0, 0.5, 1, 1) == [None, None, None, 1]
        lines.error.assert_not_called()
        write({KEY: ""})
        assert await roots_after(0, 0.5, 9, 9) == [None] * 4
        lines.error.assert_called_once()
        write({KEY: files[KEY]})
        assert await watcher.poll(at_once=True)

    trio.run(scenario, clock=clock)
