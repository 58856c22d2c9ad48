"""Bundle endpoints beside a real API server. The issuer and the bundle server run with the chart's permissions.

They are processes on the host "cp", and the partner is the SPIFFE project's Go library, on that host's loopback.
"""

import json
from contextlib import contextmanager

import pytest
import trio

from identity.authority import CertificateAuthority, generate_key
from identity.bundle_text import read_bundle, to_pem
from identity.signer import signing_request
from identity.spiffe import SpiffeID
from identity.svid import CertificateError
from policy.cluster import Cluster as PolicyCluster
from tests import manifests as m
from tests.cluster.harness.cluster import CONTROL_PLANE, Cluster
from tests.cluster.harness.link import until
from tests.cluster.harness.tools import require_cluster
from tests.cluster.mesh import RELEASE, SLOW, pod
from tests.cluster.test_chart import ISSUER
from tests.cluster.test_issuer import Issuer, api_as, arguments_of, condition, watchword
from tests.federated import PARTNER, partner
from tests.lab.site import eventually
from tests.platforms import every_platform
from tests.watchword.federation.endpoints import SERVER, go_fetch, go_server, key_set, put, svid, web_certificate
from watchword.agent.signer import KubernetesSigner
from watchword.sources.kubernetes import KubernetesSource

pytestmark = every_platform

A, B, C, WEB = (CertificateAuthority.generate(PARTNER) for _ in range(4))
OUR_ID, OUR_URL = "spiffe://cluster.local/ns/watchword/sa/watchword-bundle-server", "https://127.0.0.1:8443/"
IN_ITS_POD = "--bound-object-kind=Pod", "--bound-object-name=watchword-bundle-server"
FETCHED = "True", "Fetched"


@pytest.fixture(scope="module")
def kubernetes():
    require_cluster()
    with Cluster(nodes=()) as kubernetes:
        values = "--set=bundleServer.enabled=true,bundleServer.refreshHint=1s"
        kubernetes.helm("install", *RELEASE, "--create-namespace", values)
        kubernetes.kubectl("wait", "--for=condition=Established", "crd", "--all")
        kubernetes.apply(m.document("v1", "Node", "a"), pod("watchword/watchword-bundle-server", "a")[1])
        yield kubernetes


@pytest.fixture(autouse=True)
def _no_trust_domain(kubernetes):
    kubernetes.kubectl("delete", "trustdomains", "--all")


@pytest.fixture
def on_host(kubernetes):
    return "nsenter", f"--net={kubernetes.namespace(CONTROL_PLANE).path}"


@contextmanager
def running(kubernetes, folder, program, *token_arguments, arguments=None):
    arguments = arguments_of(kubernetes, program) if arguments is None else arguments
    with Issuer(kubernetes, folder, program, token_arguments).running(*arguments) as process:
        eventually(process.is_ready, SLOW)
        yield process


def domain(name=PARTNER, network="198.51.100.0/24", roots=(A.root,), **spec):
    document = partner(network, name=name, roots=roots)
    return document | {"spec": {key: value for key, value in (document["spec"] | spec).items() if value}}


def fetch_condition(kubernetes, name=PARTNER):
    return condition(kubernetes, "BundleFetched", "trustdomain", name)


def stored(kubernetes, name=PARTNER):
    text = kubernetes.get("trustdomain", name).get("status", {}).get("fetched", {}).get("bundle")
    return text and read_bundle(name, text.encode())


async def test_agents_follow_a_partners_rotation_and_keep_the_last_good_bundle(kubernetes, on_host, tmp_path, nursery):
    async def agent_trusts(roots, retired=()):
        wanted = [tuple([each.root for each in part] for part in (roots, retired))]
        await until(lambda: [(list(x.bundle.roots), list(x.bundle.retired)) for x in view.federation.domains] == wanted)

    async def poll_ends_in(*outcome):
        await until(lambda: fetch_condition(kubernetes) == outcome, SLOW)

    view = PolicyCluster()
    source = KubernetesSource(await api_as(kubernetes, tmp_path, nursery, "watchword-agent"))
    nursery.start_soon(source.run, view.apply_all)
    put(tmp_path, svid(A), key_set(A, B, sequence=5))
    with go_server("https_spiffe", tmp_path, on_host) as url:
        endpoint = {"url": url, "profile": "https_spiffe", "spiffeID": SERVER}
        kubernetes.apply(domain(bundleEndpoint=endpoint))
        await agent_trusts([A])
        with running(kubernetes, tmp_path / "first", "issuer"):
            await agent_trusts([A, B])
            put(tmp_path, svid(B), key_set(B, sequence=6))
            await agent_trusts([B], [A])

        # A new leader goes on from the stored bundle. The root in the spec no longer vouches for the endpoint.
        with running(kubernetes, tmp_path / "second", "issuer") as issuer:
            put(tmp_path, svid(A), key_set(C, sequence=7))
            await poll_ends_in("False", "NotAuthenticated")
            put(tmp_path, bundle=key_set(A, B, sequence=5))
            put(tmp_path, svid(B))
            await poll_ends_in("False", "BadReply")
            [shown] = json.loads(watchword(kubernetes, "status", "-o", "json").stdout)["trustDomains"]
            assert "gone back, from 6 to 5" in shown["fetchProblem"]
            assert "gone back" in issuer.logs("bundle not fetched")[-1]["reason"]
            assert (stored(kubernetes).roots, stored(kubernetes).retired) == ((B.root,), (A.root,))
            put(tmp_path, bundle=key_set(B, C, sequence=7))
            await agent_trusts([B, C], [A])
            assert "unchanged" in kubernetes.apply(domain(bundleEndpoint=endpoint)).stdout
            assert kubernetes.get("trustdomain", PARTNER)["metadata"]["generation"] == 1

        kubernetes.apply(domain(roots=[C.root], bundleEndpoint=endpoint))
        await agent_trusts([C])  # while no issuer runs
    with running(kubernetes, tmp_path / "third", "issuer"):
        await poll_ends_in("False", "Unreachable")
        assert stored(kubernetes) is None
        kubernetes.apply(domain())
        await until(lambda: fetch_condition(kubernetes) is None)
        await agent_trusts([A])


def test_one_domains_endpoint_may_serve_anothers_bundle_and_https_web_needs_no_bundle(kubernetes, on_host, tmp_path):
    (web := tmp_path / "web").mkdir()
    put(web, web_certificate(WEB), key_set(A))
    put(tmp_path, svid(A), key_set(C))
    with (
        go_server("https_web", web, on_host) as web_url,
        go_server("https_spiffe", tmp_path, on_host) as url,
        running(kubernetes, tmp_path / "issuer", "issuer"),
    ):
        by_id = {"url": url, "profile": "https_spiffe", "spiffeID": SERVER}
        kubernetes.apply(domain("hosted.example", bundleEndpoint=by_id))  # its own root would vouch for the server
        eventually(lambda: fetch_condition(kubernetes, "hosted.example") == ("False", "NotAuthenticated"), SLOW)
        by_name = {"url": web_url, "profile": "https_web", "ca": to_pem([WEB.root])}
        kubernetes.apply(domain(roots=(), bundleEndpoint=by_name))
        eventually(lambda: fetch_condition(kubernetes, "hosted.example") == FETCHED, SLOW)
        assert (stored(kubernetes).roots, stored(kubernetes, "hosted.example").roots) == ((A.root,), (C.root,))
        eventually(lambda: condition(kubernetes, "Accepted", "trustdomain", PARTNER) == ("True", "Valid"))

        def refusal(*user):
            patch = json.dumps({"status": {"fetched": {"bundle": to_pem([B.root])}}})
            arguments = "trustdomain", PARTNER, "--subresource=status", "--type=merge", "--dry-run=server", "-p", patch
            return kubernetes.kubectl("patch", *arguments, *user, check=False).stderr

        assert "only the issuer writes status.fetched" in refusal()
        kubernetes.kubectl("create", "clusterrole", "read", "--verb=get", "--resource=trustdomains/status")
        kubernetes.kubectl("create", "clusterrolebinding", "read", "--clusterrole=read", f"--user={ISSUER}")
        eventually(lambda: refusal(f"--as={ISSUER}") == "")


def test_our_rotation_waits_for_each_partner_to_poll_and_for_no_one_else(kubernetes, on_host, tmp_path):
    def status():
        data = kubernetes.get("configmap", "-n", "watchword", "watchword-ca-status")["data"]
        return json.loads(data["status"])

    def poll(name=PARTNER):
        """As a partner does: it authenticates each fetch by the one before."""
        result = go_fetch("cluster.local", f"{OUR_URL}?partner={name}", trusted, OUR_ID, prefix=on_host)
        assert result.returncode == 0, result.stderr
        roots = read_bundle("cluster.local", result.stdout.encode()).roots
        trusted.write_text(to_pem(roots))
        return roots

    trusted = tmp_path / "trusted.pem"
    with (
        running(kubernetes, tmp_path / "issuer", "issuer"),
        running(kubernetes, tmp_path / "server", "bundle-server", *IN_ITS_POD) as server,
    ):
        # The cluster's own issuer plays a second partner, which runs Watchword.
        ours = {"url": f"{OUR_URL}?partner=mirror.example", "profile": "https_spiffe", "spiffeID": OUR_ID}
        mirror = domain("mirror.example", roots=(), bundleEndpoint=ours, pollsOurBundle=True)
        kubernetes.apply(domain(pollsOurBundle=True), mirror)
        trusted.write_text(watchword(kubernetes, "ca", "bundle").stdout)
        [old] = poll()
        assert f"{PARTNER} polls the bundle server: it has not fetched" in watchword(kubernetes, "ca", "rotate").stdout
        assert len(poll("stranger.example")) == 2
        eventually(lambda: status()["partners"] == [PARTNER], SLOW)
        assert status()["step"] == "publishing"
        records = kubernetes.get("configmap", "-n", "watchword", "watchword-bundle-fetches")["data"]
        assert set(records) == {PARTNER, "mirror.example"}

        _, new = poll()
        eventually(lambda: status()["step"] == "steady" and len(server.logs("certificate issued")) == 2, SLOW)
        assert poll() == poll() == (new,)
        eventually(lambda: (stored(kubernetes, "mirror.example").retired) == (old,))

        kubernetes.kubectl("delete", "trustdomain", PARTNER)
        assert watchword(kubernetes, "ca", "rotate", "--compromised").returncode == 0
        eventually(lambda: new not in stored(kubernetes, "mirror.example").roots, SLOW)
        assert stored(kubernetes, "mirror.example").retired == ()


def test_the_server_serves_by_https_web_and_not_while_it_cannot_follow_the_bundle(kubernetes, on_host, tmp_path):
    def fetch():
        return go_fetch("cluster.local", OUR_URL, tmp_path / "roots.pem", prefix=on_host)

    put(tmp_path, web_certificate(WEB))
    (tmp_path / "roots.pem").write_text(to_pem([WEB.root]))
    with running(kubernetes, tmp_path / "issuer", "issuer"):
        eventually(lambda: watchword(kubernetes, "ca", "bundle").returncode == 0)
    arguments = "--profile=https_web", f"--tls-dir={tmp_path}"
    with running(kubernetes, tmp_path / "server", "bundle-server", arguments=arguments) as server:
        served = read_bundle("cluster.local", fetch().stdout.encode())
        assert to_pem(served.roots) == watchword(kubernetes, "ca", "bundle").stdout
        with kubernetes.api_server_stopped():
            eventually(lambda: not server.is_ready())
            assert fetch().returncode
        eventually(lambda: fetch().returncode == 0, SLOW)


async def test_the_server_gets_its_own_identity_only_if_it_is_on_and_reads_no_secret(kubernetes, tmp_path, nursery):
    async def sign(identity, *token_arguments):
        api = await api_as(kubernetes, tmp_path, nursery, "watchword-bundle-server", *token_arguments)
        signer, identity = KubernetesSigner(api, "watchword", "cluster.local"), SpiffeID.parse(identity)
        nursery.start_soon(signer.follow_bundle)
        await until(lambda: signer.bundle.roots, SLOW)
        with trio.fail_after(SLOW):
            return await signer.sign(identity, signing_request(identity, generate_key()))

    kubernetes.apply(m.namespace("shop", "enforce"), *pod("shop/web", "a"))
    with running(kubernetes, tmp_path / "on", "issuer"):
        assert await sign(OUR_ID, *IN_ITS_POD)
        with pytest.raises(CertificateError, match="may have only"):
            await sign("spiffe://cluster.local/ns/shop/sa/web", *IN_ITS_POD)
        with pytest.raises(CertificateError, match="names no node"):
            await sign(OUR_ID)
    for name, arguments in {"off": [], "web": ["--bundle-server=https_web"]}.items():
        issuer = running(kubernetes, tmp_path / name, "issuer", arguments=arguments)
        with issuer, pytest.raises(CertificateError, match="watchword-agent may ask"):
            await sign(OUR_ID, *IN_ITS_POD)

    def may(verb, what):
        user = "--as=system:serviceaccount:watchword:watchword-bundle-server"
        return kubernetes.kubectl("auth", "can-i", "-n", "watchword", verb, what, user, check=False).returncode == 0

    assert may("patch", "configmap/watchword-bundle-fetches")
    assert not any(may(verb, "secret/watchword-ca") for verb in ("get", "list", "watch"))
    assert not any(may(verb, "configmap/watchword-trust-bundle") for verb in ("create", "update", "patch"))
