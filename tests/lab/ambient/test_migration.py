"""The steps of docs/istio.md, under steady traffic."""

import json
import time
from itertools import permutations

import pytest
import yaml
from click.testing import CliRunner

from tests import manifests as m
from tests.lab.ambient.istio import (
    AMBIENT,
    NODES,
    Istio,
    ambient_domain,
    annotated,
    echoes,
    is_blocked,
    istiod_authority,
    opened,
    reaches,
    serve_echo,
)
from tests.lab.site import eventually, leaked
from tests.lab.traffic import meanwhile
from tests.platforms import every_platform
from watchword.cli.main import main

WEB, API, DB = "front/web", "shop/api", "store/db"
PLACES = {WEB: ("node-a", "10.244.1.10"), API: ("node-b", "10.244.2.10"), DB: ("node-a", "10.244.1.11")}
CLIENTS = {"source": {"principals": ["cluster.local/ns/front/sa/web", "cluster.local/ns/store/sa/db"]}}
ISTIO_POLICIES = [
    m.document("security.istio.io/v1", "PeerAuthentication", "shop/default", spec={"mtls": {"mode": "STRICT"}}),
    m.document(
        "security.istio.io/v1",
        "AuthorizationPolicy",
        "shop/api",
        spec={"rules": [{"from": [CLIENTS], "to": [{"operation": {"ports": ["8080"]}}]}]},
    ),
]


class Migration:
    def __init__(self, site, folder):
        self.site, self.authority = site, istiod_authority(named=True)
        site.lab.replace_authority(self.authority.to_pem())
        self.labels = {pod: dict(AMBIENT) for pod in PLACES}  # of each pod's Namespace
        self.in_istio = set(PLACES)
        self.objects = []
        self.apply()
        self.istio = Istio(site, self.authority, folder, PLACES)
        self.istio.take(*PLACES)
        for pod in PLACES:
            serve_echo(site, pod, 8080, 9090)
        self.taps = [site.tap(node) for node in ("node-a", "node-b")]
        self.probes = dict.fromkeys(permutations(PLACES, 2), 0)
        self.failures = []  # each has the source, the destination, and when the connection began and ended
        self.releases = []  # each has the pod, and when ztunnel began and finished letting go of it

    def apply(self):
        pods = ((annotated if pod in self.in_istio else dict)(m.pod(pod, *PLACES[pod])) for pod in PLACES)
        namespaces = (m.namespace(pod.partition("/")[0], **labels) for pod, labels in self.labels.items())
        self.site.apply(*NODES, *namespaces, *pods, *self.objects)

    def import_policies(self, *options):
        manifests = json.dumps([*self.site.lab.describe().documents, *ISTIO_POLICIES])
        result = CliRunner().invoke(main, ["import", "-f", "-", *options], input=manifests)
        assert result.exit_code == 0, result.stderr
        self.objects = [ambient_domain(self.authority), *filter(None, yaml.safe_load_all(result.stdout))]
        self.step()

    def step(self):
        """Apply, and wait until every pair has made more connections."""
        self.apply()
        before = dict(self.probes)
        eventually(lambda: all(self.probes[pair] > before[pair] + 2 for pair in before))
        assert not leaked(*self.taps)

    def probe(self, pair):
        began = time.monotonic()
        if not reaches(self.site, *pair):
            self.failures.append((*pair, began, time.monotonic()))
        self.probes[pair] += 1
        time.sleep(0.02)
        return True

    def traffic(self):
        return meanwhile(*(lambda pair=pair: self.probe(pair) for pair in self.probes))

    def give_to_watchword(self, pod):
        """The pod's own label keeps it in Istio's mesh as well, until `release`."""
        del self.labels[pod]["istio.io/dataplane-mode"]
        self.step()

    def release(self, pod):
        began = time.monotonic()
        self.istio.let_go(pod)
        self.releases.append((pod, began, time.monotonic()))
        self.in_istio.remove(pod)
        self.step()

    def give_to_istio(self, pod):
        self.istio.take(pod)
        self.in_istio.add(pod)
        self.step()
        self.labels[pod] |= AMBIENT
        self.step()

    def failures_of_new_connections(self):
        """ztunnel closes the connections that it is carrying to a pod when it lets go, however young they are."""
        return [
            (source, destination, began)
            for source, destination, began, ended in self.failures
            if not any(destination == pod and began < last and first < ended for pod, first, last in self.releases)
        ]


@pytest.mark.parametrize("datapath", ["routed", pytest.param("redirect", marks=every_platform)])
def test_namespaces_move_from_istio_and_back_with_no_failure_and_no_plaintext(new_site, tmp_path, datapath):
    site = new_site(datapath=datapath)
    cluster = Migration(site, tmp_path)
    with cluster.traffic():
        # Cover the ambient pods, import, and audit.
        cluster.import_policies("--audit")
        for labels in cluster.labels.values():
            labels["mesh"] = "audit"
        cluster.step()

        # Move two namespaces. ztunnel's connections last until it lets go.
        cluster.give_to_watchword(WEB)
        cluster.release(WEB)
        by_ztunnel = [opened(site, *pair) for pair in cluster.probes if API in pair]
        cluster.give_to_watchword(API)
        assert all(map(echoes, by_ztunnel))
        assert reaches(site, WEB, API, 9090)
        cluster.import_policies()
        assert is_blocked(site, WEB, API, 9090)
        assert site.tunnels(WEB, API)
        by_watchword = [opened(site, *pair) for pair in ((WEB, API), (API, WEB), (API, DB))]
        cluster.release(API)
        assert not any(map(echoes, by_ztunnel))

        # Move one back. Watchword's connections go on.
        cluster.import_policies("--audit")
        cluster.give_to_istio(API)
        assert all(map(echoes, by_watchword))

        # Move the rest, and remove Istio.
        for pod in (API, DB):
            cluster.give_to_watchword(pod)
            cluster.release(pod)
        cluster.import_policies()
        del cluster.objects[0]  # the TrustDomain
        cluster.step()
    assert cluster.failures_of_new_connections() == []
    assert is_blocked(site, DB, API, 9090)
    assert all(site.tunnels(*pair) for pair in cluster.probes)


@every_platform
def test_a_new_agent_spares_ztunnels_connections_in_a_pod_that_is_still_draining(site, tmp_path):
    cluster = Migration(site, tmp_path)
    cluster.objects = [ambient_domain(cluster.authority)]
    cluster.labels[API] = {"mesh": "audit"}
    cluster.apply()
    by_watchword = opened(site, API, DB)
    cluster.labels[API] |= AMBIENT
    cluster.apply()
    by_ztunnel = opened(site, WEB, API)
    with meanwhile(lambda: echoes(by_ztunnel)):
        site.lab.restart_agent("node-b", kill=True)
    assert echoes(by_watchword)


def test_a_pod_that_neither_mesh_has_captured_sends_and_gets_no_plaintext(site, tmp_path):
    cluster = Migration(site, tmp_path)
    cluster.objects = [ambient_domain(cluster.authority)]
    cluster.labels |= {WEB: {"mesh": "audit"}, API: AMBIENT | {"mesh": "audit"}}
    cluster.in_istio = {DB}
    cluster.istio.let_go(WEB, API)
    cluster.apply()
    assert all(is_blocked(site, *pair) for pair in cluster.probes if API in pair)
    cluster.labels[API] = {"mesh": "audit"}
    cluster.apply()
    assert all(reaches(site, *pair) for pair in cluster.probes)
    assert not leaked(*cluster.taps)
