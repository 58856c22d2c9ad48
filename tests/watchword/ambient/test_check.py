"""The warnings of `check` beside another mesh."""

import itertools
import json
import os

import pytest
from msgspec.structs import replace

from policy.decide import decide
from policy.flow import Direction, Flow
from policy.objects import Pod
from policy.ports import Protocol
from tests import manifests as m
from tests.federated import local_domain
from tests.random_clusters import RandomMeshes
from tests.watchword.ambient.meshes import CACHE, DB, HBONE_PORT, allow, meshes
from watchword.analysis.ambient_paths import has_ztunnel
from watchword.analysis.lint.context import LintContext
from watchword.analysis.lint.hbone_port import blocked_hbone_port
from watchword.analysis.placement import manifest_of
from watchword.analysis.snapshot import Snapshot
from watchword.sources.installation import Installation

FIRST_SEED, LAST_SEED = map(int, os.environ.get("WATCHWORD_SEEDS", "1-30").split("-"))
EVERY_POD = {"namespaces": {}}
TO_DB = allow("old/db", "old/cache", 5432)
NO_INGRESS = m.cluster_identity_policy("deny", defaultDeny=["Ingress"])


@pytest.fixture
def warnings(watchword):
    def check(*documents, about=""):
        result = watchword("check", "-", "-o", "json", stdin=json.dumps(documents))
        assert result.exit_code == 0, result.stdout
        found = (f"{warning['field']}: {warning['message']}" for warning in json.loads(result.stdout)["warnings"])
        return [warning for warning in found if about in warning]

    return check


def network_policy(*ports):
    return m.network_policy("old/db", "db", ingress=[{"ports": [{"port": port} for port in ports]}])


def admin_ports(port):
    return [{"portNumber": {"protocol": "TCP", "port": port}}]


def only_egress(*rules):
    return m.identity_policy("old/out", subject={"serviceAccounts": ["cache"]}, isolate=["Egress"], egress=list(rules))


@pytest.mark.parametrize(
    ("label", "policies", "field", "words"),
    [
        ("enforce", [TO_DB], "spec.ingress[0]", "the default deny of enforce blocks; add TCP port 15008 to this"),
        ("audit", [TO_DB], "spec.ingress[0]", "the default deny of enforce would block"),
        (None, [TO_DB, NO_INGRESS], "spec.ingress[0]", "ClusterIdentityPolicy deny blocks"),
        (
            None,
            [allow("old/db", "old/cache", "sql", isolate=["Ingress"], mode="Audit")],
            "spec.ingress[0]",
            "old/db would block",
        ),
        (None, [network_policy(5432)], "spec.ingress[0]", "NetworkPolicy old/db blocks"),
        (None, [network_policy(5432), TO_DB], "spec.policyTypes", "15008 in a NetworkPolicy"),
        (None, [TO_DB, m.baseline_policy(ingress=[m.ingress("Deny", EVERY_POD)])], "spec.ingress[0]", "Baseline"),
        (
            None,
            [m.admin_policy("a", ingress=[m.ingress("Deny", EVERY_POD, ports=admin_ports(HBONE_PORT))])],
            "spec.ingress[0]",
            "leave port 15008 out of this rule",
        ),
        (
            None,
            [m.cluster_identity_policy("mtls", ingress=[m.ingress("Deny", {"group": "Plaintext"})])],
            "spec.ingress[0]",
            "count as Plaintext",
        ),
        (
            "enforce",
            [m.service("old/db", {"app": "db"}, [{"port": 5432}], "Open")],
            "metadata.annotations",
            "add an identity rule",
        ),
        (
            None,
            [
                m.service("old/db", {"app": "db"}, [{"port": 5432}]),
                only_egress(m.egress("Allow", {"service": {"namespace": "old", "name": "db"}})),
            ],
            "spec.egress[0]",
            "names the peers by serviceAccount",
        ),
    ],
)
def test_whatever_blocks_the_hbone_port_is_named_with_what_to_write(warnings, label, policies, field, words):
    [warning] = warnings(*meshes(old=label), *policies, about="15008")
    assert warning.startswith(field)
    assert words in warning
    assert CACHE in warning
    assert DB in warning
    enrolled = m.namespace("old", label or "audit"), *meshes()[2:]
    assert warnings(*enrolled, *policies, about="15008") == []


@pytest.mark.parametrize(
    "policies",
    [
        [],
        [NO_INGRESS],
        [NO_INGRESS, allow("old/db", "old/cache", 5432, HBONE_PORT)],
        [NO_INGRESS, allow("old/db", "new/web", 5432), allow("new/web", "old/db", 8080)],
        [NO_INGRESS, allow("old/db", "old/db", 5432)],  # it has one pod
        [NO_INGRESS, TO_DB, only_egress()],
        [network_policy(5432, HBONE_PORT)],
        [m.network_policy("old/udp", ingress=[{"ports": [{"port": 5432, "protocol": "UDP"}]}])],
        [m.controller("old/worker"), only_egress(m.egress("Allow", m.ANYONE, ports=[{"port": 53}]))],
    ],
)
def test_nothing_is_said_of_the_hbone_port_if_it_is_open_or_the_pods_may_not_talk(warnings, policies):
    assert warnings(*meshes(), *policies, about="15008") == []


def test_a_policy_is_tried_on_made_up_pods_if_the_files_have_only_its_namespace(warnings):
    namespace = m.namespace("old", "enforce", **m.AMBIENT)
    for policy in (TO_DB, network_policy(5432)):
        [warning] = warnings(namespace, policy, about="15008")
        assert "a pod of old -> a pod of old" in warning
    assert warnings(namespace, allow("old/db", "old/cache", 5432, HBONE_PORT), about="15008") == []
    assert warnings(namespace, allow("old/db", "unknown/web", 5432), about="15008") == []


def test_the_warning_comes_if_trying_every_pair_finds_a_blocked_one():
    def allowed(cluster, flow, audit):
        return all(decide(cluster, flow, direction, audit=audit).allowed for direction in Direction)

    seen = set()
    for seed in range(FIRST_SEED, LAST_SEED + 1):
        documents = RandomMeshes(seed).documents
        for pod in (each for each in documents if each["kind"] == "Pod"):
            pod["spec"]["containers"][0]["ports"] = []  # so that any port counts
        documents = [each for each in documents if each["kind"] != "Service"]
        context = LintContext(Snapshot([manifest_of(each) for each in documents], Installation()), whole=True)
        cluster = context.cluster
        ends = [
            end
            for pod in cluster.every(Pod)
            if has_ztunnel(end := cluster.endpoint(pod.addresses[0])) and not pod.finished
        ]
        links = [Flow.new(*pair, Protocol.TCP, HBONE_PORT) for pair in itertools.permutations(ends, 2)]
        ports = {1, *(port + step for port in RandomMeshes.ports for step in (-1, 0, 1))} - {65536}
        blocked = any(
            allowed(cluster, replace(link, port=port, mtls=True), audit)
            for link, audit in itertools.product(links, (False, True))
            if not allowed(cluster, link, audit)
            for port in ports
        )
        assert bool(list(blocked_hbone_port(context))) == blocked, seed
        seen.add(blocked)
    assert seen == {True, False}


def test_a_trust_domain_with_the_local_name_is_pointed_out(warnings):
    [warning] = warnings(local_domain())
    assert all(words in warning for words in ("vouch for local identities", "sharedTrustDomain", "--trust-domain"))


@pytest.mark.parametrize(
    ("labels", "annotations", "words"),
    [
        (m.AMBIENT, None, "the label istio.io/dataplane-mode"),
        ({"istio-injection": "enabled"}, None, "the label istio-injection"),
        ({"istio.io/rev": "1"}, None, "the label istio.io/rev"),
        ({}, {"linkerd.io/inject": "enabled"}, "the annotation linkerd.io/inject"),
    ],
)
def test_our_label_enrols_nothing_in_another_meshs_namespace(warnings, labels, annotations, words):
    assert warnings(m.document("v1", "Namespace", "a", labels, annotations)) == []
    [warning] = warnings(m.document("v1", "Namespace", "a", labels | {"watchword.dev/mesh": "audit"}, annotations))
    assert "enrols no pod" in warning
    assert warning.endswith(f"remove {words}")


@pytest.mark.parametrize(
    ("section", "key", "value", "mesh"),
    [
        ("labels", "istio.io/dataplane-mode", "ambient", "Istio (ambient)"),
        ("labels", "sidecar.istio.io/inject", "true", "Istio (sidecars)"),
        ("labels", "istio.io/rev", "1", "Istio (sidecars)"),
        ("annotations", "linkerd.io/inject", "enabled", "Linkerd"),
        ("labels", "sidecar.istio.io/inject", "false", None),
        ("annotations", "linkerd.io/inject", "disabled", None),
    ],
)
def test_a_template_cannot_move_an_enrolled_pod_to_another_mesh(warnings, section, key, value, mesh):
    job, pod = m.controller("a/job", "CronJob"), m.pod("a/pod")
    for made in (job["spec"]["jobTemplate"]["spec"]["template"], pod):
        made["metadata"][section] = {key: value}
    assert warnings(m.namespace("a"), job, pod) == []
    found = warnings(m.namespace("a", "audit"), job, pod)
    assert [warning.partition(section)[0] for warning in found if f"asks for {mesh}" in warning] == (
        ["spec.jobTemplate.spec.template.metadata.", "metadata."] if mesh else []
    )
    assert len(found) == (2 if mesh else 0)


def test_a_pod_that_opts_out_of_ztunnel_under_our_label_is_pointed_out(warnings):
    own = m.controller("old/own", **m.NOT_AMBIENT)
    assert len(warnings(*meshes(old="audit"), local_domain(), own, about="no ztunnel")) == 1
    assert warnings(*meshes(), local_domain(), own, about="no ztunnel") == []


def test_an_enrolled_pod_cannot_serve_on_the_hbone_port(warnings):
    declaring = m.controller("new/odd", ports=[(None, HBONE_PORT, "TCP")])
    service = m.service("new/job", {"app": "job"}, [{"port": 80, "targetPort": HBONE_PORT}])
    harmless = (
        m.controller("old/odd", ports=[(None, HBONE_PORT, "TCP")]),
        m.controller("new/udp", ports=[(None, HBONE_PORT, "UDP")]),
    )
    found = warnings(*meshes(), local_domain(), declaring, service, *harmless, about="15008")
    assert sorted(warning.partition(":")[0] for warning in found) == [
        "spec.ports",
        "spec.template.spec.containers[0].ports[0].containerPort",
    ]
    assert warnings(*meshes(), declaring, service, about="15008") == []


def test_a_peer_may_name_a_workload_of_another_cluster_with_the_local_domain(warnings):
    elsewhere = local_domain("198.51.100.0/24", ambient=False)
    no_pods = m.admin_policy("a", ingress=[m.ingress("Deny", EVERY_POD)])
    for about, policies in (
        ("no ServiceAccount new/far", [allow("new/web", "new/far", 8080)]),
        ("can never take effect", [allow("new/web", "new/job", 8080), no_pods]),
    ):
        assert len(warnings(*meshes(), *policies, about=about)) == 1
        assert warnings(*meshes(), *policies, elsewhere, about=about) == []
    assert len(warnings(*meshes(), allow("new/far", "new/job", 8080), elsewhere, about="no ServiceAccount")) == 1
