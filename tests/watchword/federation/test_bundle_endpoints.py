"""Fetching and serving SPIFFE bundles on loopback, and what a fetched bundle does to a TrustDomain."""

import base64
import json
import re
import ssl
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import pytest
import trio
import yaml
from cryptography.hazmat.primitives.serialization import Encoding
from msgspec.structs import replace
from structlog.testing import capture_logs

from identity.authority import ROOT_LIFETIME, CertificateAuthority
from identity.bundle import TrustBundle
from identity.bundle_endpoint import BundleEndpoint, EndpointReply, Profile, write_reply
from identity.bundle_text import to_pem
from identity.signer import EmbeddedSigner
from identity.spiffe import SpiffeID
from identity.svid import CertificateError
from policy.readers.document import read_document
from policy.readers.field import Field, spell
from policy.readers.trust_domain import source_digest
from tests.cluster.harness.link import until
from tests.federated import PARTNER, partner
from tests.platforms import every_platform
from tests.watchword.federation.endpoints import SERVER, go_fetch, go_server, key_set, put, svid, web_certificate
from watchword.bundle_server import certificates, https
from watchword.bundle_server.certificates import FileCertificate, SvidCertificate, server_context
from watchword.bundle_server.https import BundleHttps, ServedBundle
from watchword.fleet.diagnosis import diagnose
from watchword.fleet.domains import Partner
from watchword.fleet.facts import ClusterFacts
from watchword.issuer import bundle_client
from watchword.issuer.bundle_client import MAX_REDIRECTS, MAX_REPLY_BYTES, FetchError, fetch_bundle
from watchword.issuer.policy_status import domain_conditions
from watchword.kube.trust import publication
from watchword.sources.reload import FileSource

NOW = datetime.now(UTC)
A, B, C, WEB = (CertificateAuthority.generate(PARTNER) for _ in range(4))
EXPIRED = CertificateAuthority.generate(PARTNER, NOW - ROOT_LIFETIME - timedelta(days=1))
BY_NAME = {"url": "https://partner.example/bundle", "profile": "https_web"}
BY_ID = {"url": "https://[fd00::1]:8443/?partner=a", "profile": "https_spiffe", "spiffeID": SERVER}


def by_id(url, identity=SERVER):
    return BundleEndpoint(url, Profile.SPIFFE, SpiffeID.parse(identity))


def by_name(url, authority=WEB):
    return BundleEndpoint(url, Profile.WEB, authorities=to_pem([authority.root]) if authority else "")


def ok(body):
    return f"HTTP/1.1 200 OK\r\nContent-Length: {len(body)}\r\n\r\n{body}"


def redirect(location):
    return f"HTTP/1.1 307 Moved\r\nLocation: {location}\r\n\r\n"


async def listen():
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    return listener, f"https://127.0.0.1:{listener.socket.getsockname()[1]}/"


@pytest.fixture
def scripted(nursery):
    """Starts a server that sends these replies in turn, and stays silent for None. Returns its URL and its requests."""

    async def start(certificate, *replies):
        async def answer(connection):
            with suppress(trio.BrokenResourceError):
                async with trio.SSLStream(connection, context, server_side=True, https_compatible=True) as stream:
                    if request := await stream.receive_some():
                        requests.append(request.split()[1].decode())
                        reply = replies[len(requests) - 1]
                        if reply is None:
                            await trio.sleep_forever()
                        await stream.send_all(reply.encode())

        context, requests = server_context(*certificate), []
        listener, url = await listen()
        nursery.start_soon(trio.serve_listeners, answer, [listener])
        return url, requests

    return start


async def failure(endpoint, roots=(A.root,)):
    with pytest.raises(FetchError) as raised:
        await fetch_bundle(endpoint, roots)
    return f"{raised.value.reason}: {raised.value}"


async def test_https_spiffe_sends_a_request_only_to_the_named_identity_under_the_given_roots(scripted):
    url, requests = await scripted(svid(A), ok(key_set(A, B, sequence=7, hint=60)))
    assert "NotAuthenticated: its certificate is that of" in await failure(by_id(url, f"{SERVER}2"))
    assert "NotAuthenticated: its certificate is refused" in await failure(by_id(url), [B.root])
    assert "NotAuthenticated: no root is trusted" in await failure(by_id(url), [])
    assert "NotAuthenticated" in await failure(by_name(url, A))  # an SVID names no host
    assert await fetch_bundle(by_id(f"{url}a?b=c"), [B.root, A.root]) == EndpointReply((A.root, B.root), 7, 60)
    assert requests == ["/a?b=c"]


@pytest.mark.parametrize(
    ("certificate", "words"),
    [
        (svid(A, now=NOW - timedelta(days=2)), "expired"),
        (web_certificate(A), "0 URI names"),
        (A.to_parts()[:2], "refused"),
    ],
    ids=["expired", "web", "root"],
)
async def test_https_spiffe_demands_a_valid_svid(scripted, certificate, words):
    url, requests = await scripted(certificate, ok(key_set(A)))
    assert words in await failure(by_id(url))
    assert requests == []


async def test_https_web_checks_the_host_and_trusts_the_public_cas_unless_given_others(scripted, tmp_path, monkeypatch):
    url, requests = await scripted(web_certificate(WEB), *[ok(key_set(A))] * 2)
    misnamed, _ = await scripted(web_certificate(WEB, "127.0.0.2"), ok(key_set(A)))
    assert "mismatch" in await failure(by_name(misnamed))
    assert "NotAuthenticated" in await failure(by_name(url, None), [WEB.root])
    assert "cannot be read" in await failure(replace(by_name(url), authorities="-----BEGIN CERTIFICATE-----"))
    assert (await fetch_bundle(by_name(url))).roots == (A.root,)
    (tmp_path / "public.pem").write_text(to_pem([WEB.root]))
    monkeypatch.setattr("certifi.where", lambda: str(tmp_path / "public.pem"))
    assert "NotAuthenticated" in await failure(by_name(url, B))
    assert (await fetch_bundle(by_name(url, None))).roots == (A.root,)
    assert len(requests) == 2


async def test_a_redirect_is_followed_to_the_same_identity_only_and_not_for_ever(scripted):
    moved, requests = await scripted(svid(A), redirect("new#part"), ok(key_set(B)))
    impostor, asked = await scripted(svid(A, f"{SERVER}2"), ok(key_set(C)))
    url, _ = await scripted(svid(A), redirect(moved), redirect(impostor), *[redirect("/")] * (MAX_REDIRECTS + 1))
    assert ((await fetch_bundle(by_id(url), [A.root])).roots, requests) == ((B.root,), ["/", "/new"])
    assert ("NotAuthenticated" in await failure(by_id(url)), asked) == (True, [])
    assert "redirects more than" in await failure(by_id(url))


def with_damaged_root(pattern, replacement):
    """A bundle of A and B, with these bytes of B replaced. No one checks a root's own signature."""
    good = B.root.public_bytes(Encoding.DER)
    bad = bytearray(re.sub(pattern, replacement, good, count=1, flags=re.DOTALL))
    for length in (slice(2, 4), slice(6, 8)):  # that of the certificate, and that of its signed part
        bad[length] = (int.from_bytes(bad[length]) + len(bad) - len(good)).to_bytes(2)
    return key_set(A, B).replace(base64.b64encode(good).decode(), base64.b64encode(bad).decode())


ENDS_IN_YEAR_0 = with_damaged_root(b"\x30\x1e(\x17\x0d.{13})\x17\x0d.{13}", b"\x30\x20\\1\x18\x0f00000101000000Z")
BAD_REPLIES = {
    "plain": (redirect("http://127.0.0.1:1/"), "other than an https URL"),
    "user": (redirect("https://me@127.0.0.1:1/"), "other than an https URL"),
    "nowhere": ("HTTP/1.1 302 Found\r\n\r\n", "other than an https URL"),
    "status": (ok(key_set(A)).replace("200", "404", 1), "HTTP status 404"),
    "silent": ("", "not HTTP"),
    "garbage": ("secret\r\n\r\n", "not HTTP"),
    "cut": (ok(key_set(A))[:-5], "cut short"),
    "long": (ok(key_set(A) + " " * MAX_REPLY_BYTES), "longer than"),
    "interim": ("HTTP/1.1 103 Soon\r\nA: " + "b" * 20_000, "not HTTP"),
    "pem": (ok(to_pem([A.root])), "no SPIFFE bundle"),
    "no keys": (ok("{}"), "no JSON Web Key Set"),
    "deep": (ok('{"keys":' + "[" * 100_000), "refused"),
    "private": (ok('{"keys": [{"d": "secret"}]}'), "private key"),
    "x5c": (ok(key_set(A).replace('"x5c": ["', '"x5c": ["AAAA')), "not a certificate"),
    "year 0": (ok(ENDS_IN_YEAR_0), "dates"),
    "key": (ok(with_damaged_root(b"\x03\x42\x00\x04.{64}", b"\x03\x42\x00\x04" + bytes(64))), "cannot be used"),
    "name": (ok(with_damaged_root(b"(\x55\x04[\x03\x0a])\x0c", b"\\1\x04")), "cannot be used"),
    "negative": (ok(key_set(A, sequence=-1)), "spiffe_sequence"),
    "huge": (ok(key_set(A, sequence=2**64)), "spiffe_sequence"),
    "hint": (ok(key_set(A, hint="secret")), "spiffe_refresh_hint"),
    "many": (ok(key_set(*(CertificateAuthority.generate(PARTNER) for _ in range(65)))), "more than 64 roots"),
}


@pytest.mark.parametrize(("reply", "words"), BAD_REPLIES.values(), ids=BAD_REPLIES)
async def test_a_bad_reply_is_refused_and_not_quoted(scripted, reply, words):
    url, _ = await scripted(svid(A), reply, ok(key_set(A)))
    message = await failure(by_id(url))
    assert (message.startswith("BadReply"), words in message, "secret" in message) == (True, True, False), message
    assert await fetch_bundle(by_id(url), [A.root])


def test_a_root_with_an_impossible_date_is_reported_and_does_not_crash_the_issuer():
    def accepted(bundle):
        condition, _ = domain_conditions(read_document(polled(None, bundle=bundle)), None, NOW)
        return condition.reason

    assert (accepted(key_set(A, B)), accepted(ENDS_IN_YEAR_0)) == ("Valid", "FailedClosed")


async def test_a_server_that_is_gone_or_silent_is_unreachable(scripted, monkeypatch):
    listener, gone = await listen()
    await listener.aclose()
    assert re.fullmatch("Unreachable: .*Connection refused", await failure(by_id(gone)))
    assert "Unreachable" in await failure(by_id("https://127.0.0.1:99999/"))
    monkeypatch.setattr(bundle_client, "FETCH_TIMEOUT", 0.2)
    url, _ = await scripted(svid(A), None)
    assert "Unreachable: it has not answered" in await failure(by_id(url))


@pytest.mark.parametrize(("hint", "seconds"), [(None, 300), (0, 300), (-5, 300), (1, 1), (10**12, 3600)])
def test_the_refresh_hint_is_kept_within_bounds(hint, seconds):
    assert EndpointReply.parse(key_set(A, hint=hint).encode()).refresh_hint == seconds


def bundle_of(roots, retired=()):
    return TrustBundle(PARTNER, tuple(each.root for each in roots), tuple(each.root for each in retired))


@pytest.mark.parametrize(
    ("before", "served", "after"),
    [
        (([A, B],), [B], ([B], [A])),  # an ordinary rotation
        (([B, C], [A]), [C], ([C], [B, A])),
        (([B], [A]), [A, B], ([A, B],)),
        (([A], [C]), [B], ([B],)),  # every root is replaced at once
        (([EXPIRED],), [B], ([B], [EXPIRED])),
        (([A, EXPIRED], [B]), [], ([],)),
    ],
)
def test_a_root_that_other_software_drops_is_retired_only_in_an_ordinary_rotation(before, served, after):
    reply = EndpointReply.parse(key_set(*served).encode())
    assert reply.replacing(bundle_of(*before), None, NOW) == bundle_of(*after)


def test_our_own_endpoint_says_which_roots_are_retired_and_cannot_add_one():
    def after(before, served):
        return EndpointReply.parse(write_reply(served, 1, 300)).replacing(before, None, NOW)

    assert after(bundle_of([A]), bundle_of([B], [A, C])) == bundle_of([B], [A])
    assert after(bundle_of([A, B], [C]), bundle_of([B])) == bundle_of([B])


def test_the_sequence_may_not_go_back_and_ours_rises_when_a_retired_root_is_revoked():
    def roots(served, known):
        return EndpointReply.parse(key_set(B, sequence=served).encode()).replacing(bundle_of([A]), known, NOW).roots

    assert {roots(*each) for each in ((5, 5), (2**64 - 1, 5), (None, 5), (0, None))} == {(B.root,)}
    with pytest.raises(CertificateError, match="gone back, from 5 to 4"):
        roots(4, 5)
    first = publication(bundle_of([B], [A]), None, NOW)
    assert int(publication(bundle_of([B]), {"data": first}, NOW)["sequence"]) > int(first["sequence"])


def polled(endpoint, **spec):
    document = partner(roots=[A.root])
    return document | {"spec": document["spec"] | {"bundleEndpoint": endpoint} | spec}


def test_a_fetched_bundle_counts_until_the_bundle_or_the_endpoint_is_edited():
    def roots(document, fetched=None):
        status = {"fetched": {"source": source_digest(Field(polled(BY_ID))), "bundle": fetched or to_pem([B.root])}}
        return read_document(document | {"status": status}).object.bundle.roots

    assert roots(polled(BY_ID)) == roots(polled(BY_ID, networks=["192.0.2.0/24"], pollsOurBundle=True)) == (B.root,)
    assert roots(polled(BY_ID, bundle=to_pem([C.root]))) == (C.root,)
    for edited in (BY_ID | {"url": BY_NAME["url"]}, BY_ID | {"spiffeID": f"{SERVER}2"}, BY_NAME, None):
        assert roots(polled(edited)) == (A.root,)
    assert roots(polled(BY_ID), "damaged") == ()


# tests/cluster/test_chart.py checks that the API server agrees.
GOOD_ENDPOINTS = [
    polled(BY_ID, pollsOurBundle=True),
    polled(BY_NAME, bundle=None),
    polled(BY_NAME | {"ca": to_pem([WEB.root])}),
    polled(BY_ID | {"spiffeID": f"spiffe://{PARTNER}.org/server"}, bundle=None),
]
BAD_ENDPOINTS = [
    *((polled(BY_NAME | {"url": url}), "url") for url in ("http://a/", "https://me:pw@a/", "https://", "", "a", None)),
    *((polled(BY_NAME | {"url": f"https://a/{path}"}), "url") for path in ("#b", "a b", "é", "\n", "a" * 2048)),
    (polled(BY_NAME | {"profile": "web"}), "profile"),
    (polled({"url": BY_NAME["url"]}), "profile"),
    (polled(BY_NAME | {"spiffeID": SERVER}), "spiffeID"),
    *((polled(BY_ID | {"spiffeID": each}), "spiffeID") for each in (None, f"spiffe://{PARTNER}", "server")),
    (polled(BY_ID | {"ca": to_pem([WEB.root])}), "ca"),
    *((polled(BY_NAME | {"ca": each}), "ca") for each in ("", "ca.pem", WEB.to_pem().decode())),
    (polled(BY_NAME | {"insecure": True}), "insecure"),
    (polled(BY_NAME["url"]), "bundleEndpoint"),
    (polled(BY_ID, bundle=None), "bundle"),
    (polled(BY_ID, pollsOurBundle="yes"), "pollsOurBundle"),
]


@pytest.mark.parametrize(("document", "field"), BAD_ENDPOINTS)
def test_a_bad_endpoint_is_an_error_at_its_field(document, field):
    [error] = [each for each in read_document(document).problems if not each.warning]
    assert (error.path[-1], "pw" in error.message) == (field, False)


@pytest.mark.parametrize("document", GOOD_ENDPOINTS)
def test_files_use_the_specs_bundle_and_warn_that_nothing_polls(watchword, document):
    domain, [warning] = read_document(document)
    assert domain.bundle.roots == ((A.root,) if document["spec"]["bundle"] else ())
    assert (spell(warning.path), warning.warning) == ("spec.bundleEndpoint", True)
    Path("a.yaml").write_text(yaml.dump(document))
    checked = watchword("check", "a.yaml")
    assert (checked.exit_code, "polled only by a cluster's issuer" in checked.output) == (0, True)
    with capture_logs() as lines:
        FileSource(["a.yaml"], "default")
    assert "polled only by" in lines[0]["finding"]


@pytest.mark.parametrize(("kind", "field"), [("BundleFetched", "fetch_problem"), ("PodsLabelled", "label_problem")])
def test_status_has_the_issuers_complaints(kind, field):
    def problem(status):
        conditions = [{"type": kind, "status": status, "message": "why", "lastTransitionTime": "then"}]
        document = partner() | {"status": {"conditions": conditions}}
        findings = diagnose(ClusterFacts([], [], [], trust_domains=[document]), NOW)
        assert ["why" in finding.cases[0] for finding in findings] == [True] * (status == "False")
        return getattr(Partner.of(document, NOW), field)

    assert (problem("False"), problem("True")) == ("why (failing since then)", None)


class Ours:
    """Our HTTPS server, with no API server behind it."""

    def __init__(self):
        self.bundle, self.fetches = ServedBundle(write_reply(bundle_of([A, B], [C]), 9, 120), ""), []

    async def start(self, nursery, certificate):
        nursery.start_soon(certificate.keep_fresh)
        await until(certificate.context)
        listener, self.url = await listen()
        self.port = listener.socket.getsockname()[1]
        server = BundleHttps(certificate.context, lambda: self.bundle, lambda name, _: self.fetches.append(name))
        nursery.start_soon(server.serve, [listener])
        return self

    async def status_for(self, request):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = await trio.open_tcp_stream("127.0.0.1", self.port)
        async with trio.SSLStream(connection, context, https_compatible=True) as stream:
            await stream.send_all(request)
            return int((await stream.receive_some()).split()[1])


@pytest.fixture
async def ours(nursery):
    return await Ours().start(nursery, SvidCertificate(EmbeddedSigner(A), SpiffeID.parse(SERVER)))


async def test_our_server_serves_only_a_current_bundle_and_notes_who_got_it(ours):
    reply = await fetch_bundle(by_id(f"{ours.url}?partner=west.example"), [A.root])
    assert (reply.roots, reply.sequence, reply.refresh_hint, len(reply.retired)) == ((A.root, B.root), 9, 120, 1)
    lines = {b"POST / HTTP/1.1": 405, b"GET /x?partner=a HTTP/1.1": 404, b"\xff": 400, b"GET /?\xff=%% HTTP/1.0": 200}
    for line, status in lines.items():
        assert await ours.status_for(line + b"\r\n\r\n") == status
    assert await ours.status_for(b"GET / HTTP/1.1\r\nA: ".ljust(https.MAX_REQUEST_BYTES, b"b")) == 400
    ours.bundle = None
    assert "503" in await failure(by_id(f"{ours.url}?partner=east.example"))
    assert ours.fetches == ["west.example"]


async def test_idle_clients_are_limited_in_number_and_in_time(ours, monkeypatch):
    monkeypatch.setattr(https, "MAX_CONNECTIONS_PER_CLIENT", 1)
    monkeypatch.setattr(https, "CONNECTION_TIMEOUT", 1.0)
    async with await trio.open_tcp_stream("127.0.0.1", ours.port) as idle:
        assert "Unreachable" in await failure(by_id(ours.url))
        assert await idle.receive_some() == b""
    assert await fetch_bundle(by_id(ours.url), [A.root])


async def test_a_web_certificate_is_reloaded_and_a_bad_one_leaves_the_last_in_use(nursery, tmp_path, monkeypatch):
    monkeypatch.setattr(certificates, "_RELOAD_INTERVAL", 0.01)
    put(tmp_path, web_certificate(WEB))
    chain, key = web_certificate(B)
    with capture_logs() as lines:
        ours = await Ours().start(nursery, FileCertificate(tmp_path))
        (tmp_path / "tls.crt").write_bytes(chain)
        await until(lambda: lines[-1]["event"] == "certificate not loaded")
        assert await fetch_bundle(by_name(ours.url))
        (tmp_path / "tls.key").write_bytes(key)
        await until(lambda: lines[-1]["event"] == "certificate loaded")
    assert await fetch_bundle(by_name(ours.url, B))
    assert "PRIVATE" not in str(lines)


@pytest.mark.parametrize("line", ["--profile https_web", "--tls-dir .", "--refresh-hint 0", "--refresh-hint 2h"])
def test_bad_input_to_the_bundle_server(watchword, line):
    result = watchword("bundle-server", "--kubeconfig", "missing", *line.split())
    assert (result.exit_code, line.split()[0] in result.stderr) == (2, True)


@every_platform
@pytest.mark.parametrize("profile", Profile)
async def test_we_follow_a_rotation_at_the_go_librarys_endpoint(tmp_path, profile):
    is_web, bundle, sequence = profile is Profile.WEB, bundle_of([A]), None
    put(tmp_path, web_certificate(WEB))
    with go_server(profile, tmp_path) as url:
        for step, (signer, *others) in enumerate([(A,), (A, B), (B, A), (B,)], 2**63 - 10):
            put(tmp_path, svid(signer), key_set(signer, *others, sequence=step, hint=45))
            reply = await fetch_bundle(by_name(url) if is_web else by_id(url), bundle.roots)
            bundle, sequence = reply.replacing(bundle, sequence, NOW), reply.sequence
            assert (sequence, reply.refresh_hint) == (step, 45)
        assert bundle == bundle_of([B], [A])
        assert "NotAuthenticated" in await failure(by_name(url, A) if is_web else by_id(url))
        put(tmp_path, bundle="damaged")
        assert "HTTP status 500" in await failure(by_name(url) if is_web else by_id(url), bundle.roots)


@every_platform
@pytest.mark.parametrize("profile", Profile)
async def test_the_go_library_fetches_from_our_endpoint(nursery, ours, tmp_path, profile):
    async def fetch(authority, *identity):
        (tmp_path / "roots.pem").write_text(to_pem([authority.root]))
        return await trio.to_thread.run_sync(partial(go_fetch, PARTNER, ours.url, tmp_path / "roots.pem", *identity))

    if profile is Profile.WEB:
        put(tmp_path, web_certificate(WEB))
        ours = await Ours().start(nursery, FileCertificate(tmp_path))
        fetched, refused = await fetch(WEB), await fetch(A)
    else:
        fetched, refused = await fetch(A, SERVER), await fetch(B, SERVER)
        assert "unexpected ID" in (await fetch(A, f"{SERVER}2")).stderr
    assert json.loads(fetched.stdout) == json.loads(key_set(A, B, sequence=9, hint=120))
    assert "unknown authority" in refused.stderr
