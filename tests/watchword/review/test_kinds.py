"""Workloads of other kinds, ServiceAccounts with no pod, and the kinds that are not read."""

import json

import pytest

from tests import manifests as m
from tests.watchword.api_server import mock_cluster  # noqa: F401 (a fixture)
from tests.watchword.review.repository import CLOSED, SHOP, diff, left_out, opened, write
from watchword.analysis.placement import manifest_of
from watchword.analysis.snapshot import Snapshot
from watchword.sources.installation import Installation

ROLLOUT = "argoproj.io/v1alpha1", "Rollout"
WEB = "shop/deploy/web"


def template(app, **labels):
    return {"metadata": {"labels": {"app": app, **labels}}, "spec": {"containers": [{"name": "main"}]}}


def admitting_web(selector):
    return m.network_policy("shop/open", podSelector=selector, ingress=[{"from": [{"podSelector": m.apps("web")}]}])


def owned(document, version, kind, name):
    document["metadata"]["ownerReferences"] = [{"apiVersion": version, "kind": kind, "name": name, "controller": True}]
    return document


@pytest.mark.parametrize(
    ("version", "kind", "spec", "name", "label"),
    [
        (*ROLLOUT, {"template": template("cart")}, "rollout", "rollouts-pod-template-hash"),
        ("serving.knative.dev/v1", "Service", {"template": template("cart")}, "ksvc", "serving.knative.dev/service"),
        ("apps.openshift.io/v1", "DeploymentConfig", {"template": template("cart")}, "dc", "deploymentconfig"),
        ("v1", "ReplicationController", {"template": template("cart")}, "rc", "app"),
        ("extensions/v1beta1", "Deployment", {"template": template("cart")}, "deploy", "app"),
        ("batch/v1beta1", "CronJob", {"jobTemplate": {"spec": {"template": template("cart")}}}, "cronjob", "app"),
        ("apps.kruise.io/v1beta1", "StatefulSet", {"template": template("cart")}, "sts", "app"),
        ("example.com/v1", "Cache", {"pools": [{"podTemplate": template("cart")}]}, "cache", "app"),
        ("example.com/v1", "Service", {"template": template("cart")}, "service.example.com", "app"),
        ("example.com/v1", "Node", {"template": template("cart")}, "node.example.com", "app"),
    ],
)
def test_an_object_with_a_pod_template_is_a_workload(watchword, version, kind, spec, name, label):
    old = [
        *SHOP,
        CLOSED,
        m.document(version, kind, "shop/cart", spec=spec),
        m.service("shop/cart", {"app": "cart"}, []),
    ]
    selector = {**m.apps("cart"), "matchExpressions": [{"key": label, "operator": "Exists"}]}
    report = diff(watchword, old, [*old, admitting_web(selector)])
    assert (opened(report), left_out(report)) == ({(WEB, f"shop/{name}/cart")}, [])
    verdicts = [watchword("explain", "-f", file, WEB, f"shop/{name}/cart", 80) for file in ("old.yaml", "new.yaml")]
    assert [result.exit_code for result in verdicts] == [1, 0]
    assert [watchword(*command, "new.yaml").exit_code for command in (["check"], ["import", "-f"])] == [0, 0]


def test_each_of_several_templates_has_pods(watchword):
    spec = {"head": {"template": template("head")}, "workers": [{"template": template("worker")}]}
    old = [*SHOP, CLOSED, m.document("example.com/v1", "Grid", "shop/grid", spec=spec)]
    [(client, server)] = opened(diff(watchword, old, [*old, admitting_web(m.apps("worker"))]))
    assert (client, server.startswith("shop/grid/grid[")) == (WEB, True)


def test_a_rollout_takes_the_template_of_its_workload_ref(watchword):
    rollout = m.document(*ROLLOUT, "shop/next", spec={"workloadRef": {"kind": "Deployment", "name": "db"}})
    old = [*SHOP, CLOSED, rollout]
    report = diff(watchword, old, [*old, admitting_web(m.apps("db"))])
    assert (opened(report), left_out(report)) == ({(WEB, "shop/deploy/db"), (WEB, "shop/rollout/next")}, [])
    assert watchword("import", "-f", "new.yaml").exit_code == 0
    write("alone.yaml", rollout)
    assert "are unknown without Deployment shop/db" in watchword("check", "alone.yaml").stderr


def test_a_template_of_an_unknown_kind_that_cannot_be_read_is_left_out(watchword):
    write("in.yaml", m.document("example.com/v1", "Cache", "shop/x", spec={"template": template(["a list"])}))
    report = json.loads(watchword("check", "in.yaml", "-o", "json").stdout)
    assert (report["valid"], report["leftOut"][0]["field"]) == (True, "spec.template.metadata.labels.app")


def test_a_pattern_for_pods_is_no_workload(watchword):
    rule = {"validate": {"pattern": {"spec": {"template": template("?*")}}}}
    write("in.yaml", m.document("kyverno.io/v1", "ClusterPolicy", "labels", spec={"rules": [rule]}))
    assert watchword("check", "--strict", "in.yaml").stdout.endswith("0 warnings (skipped: 1 ClusterPolicy)\n")


@pytest.mark.parametrize(
    ("owner", "labels", "name"),
    [
        (("apps/v1", "ReplicaSet", "cart-7f"), {"rollouts-pod-template-hash": "7f"}, "rollout/cart"),
        (
            ("apps/v1", "ReplicaSet", "cart-00002-deployment-7f"),
            {"pod-template-hash": "7f", "serving.knative.dev/service": "cart"},
            "ksvc/cart",
        ),
        (("v1", "ReplicationController", "cart-3"), {"deploymentconfig": "cart"}, "dc/cart"),
        (("v1", "ReplicationController", "cart"), {}, "rc/cart"),
        (("postgresql.cnpg.io/v1", "Cluster", "orders"), {}, "cluster/orders"),
    ],
)
def test_pods_group_under_their_owner_by_the_name_that_the_agents_give(owner, labels, name):
    pods = [manifest_of(owned(m.pod(f"shop/pod-{number}", **labels), *owner)) for number in range(2)]
    [workload] = Snapshot(pods, Installation()).workloads
    assert (workload.name, [pod.workload for pod in workload.pods]) == (f"shop/{name}", [name, name])


def test_an_unlisted_rollout_with_no_pod_is_known_by_its_newest_replica_set():
    def replica_set(name, created):
        made = owned(m.controller(f"shop/{name}", "ReplicaSet", replicas=0), *ROLLOUT, "cart")
        made["metadata"]["creationTimestamp"] = created
        return manifest_of(made)

    sets = [replica_set(f"cart-{day}", f"2026-01-0{day}T00:00:00Z") for day in (1, 3, 2)]
    [workload] = Snapshot(sets, Installation()).workloads
    assert (workload.name, [pod.service_account for pod in workload.pods]) == ("shop/rollout/cart", ["cart-3"])


@pytest.mark.parametrize(("labels", "status"), [({"tier": "closed"}, 0), ({}, 1)])
def test_a_rollout_that_is_applied_to_a_cluster_replaces_the_pods_that_differ(watchword, cluster, labels, status):
    pod = m.pod("shop/cart-7f-a", account="default", app="cart", tier="closed", **{"rollouts-pod-template-hash": "7f"})
    cluster["/api/v1/pods"] += [owned(pod, "apps/v1", "ReplicaSet", "cart-7f")]
    closed = m.network_policy("shop/closed", podSelector={"matchLabels": {"tier": "closed"}})
    cluster["/apis/networking.k8s.io/v1/networkpolicies"] = [closed]
    write("new.yaml", m.document(*ROLLOUT, "shop/cart", spec={"template": template("cart", **labels)}))
    assert watchword("diff", "--kubeconfig", "kubeconfig", "--to", "new.yaml").exit_code == status


def test_a_clusters_replication_controller_is_a_workload_with_no_pod(watchword, cluster):
    spec = {"replicas": 0, "template": template("old")}
    cluster["/api/v1/replicationcontrollers"] = [m.document("v1", "ReplicationController", "shop/old", spec=spec)]
    assert watchword("explain", "--kubeconfig", "kubeconfig", "shop/rc/old", "shop/db", 80).exit_code == 0


def endpoints(address):
    return m.document(
        "v1", "Endpoints", "shop/legacy", subsets=[{"addresses": [{"ip": address}], "ports": [{"port": 5432}]}]
    )


def test_endpoints_give_a_service_with_no_selector_its_backends(watchword):
    policy = m.identity_policy(
        "shop/out", isolate=["Egress"], egress=[m.egress("Allow", {"service": {"namespace": "shop", "name": "legacy"}})]
    )
    rest = [*SHOP, policy, m.service("shop/legacy", None, [{"port": 5432}])]
    mirrored = m.endpoint_slice("shop/legacy", ["192.0.2.1"], 5432)
    mirrored["metadata"]["labels"]["endpointslice.kubernetes.io/managed-by"] = (
        "endpointslicemirroring-controller.k8s.io"
    )
    for old in (endpoints("192.0.2.1"), mirrored):
        report = diff(watchword, [*rest, old], [endpoints("192.0.2.9")], "--overlay")
        assert {(change["change"], *change["to"]) for change in report["changes"]} == {
            ("closes", "192.0.2.1/32"),
            ("opens", "192.0.2.9/32"),
        }


def test_an_error_in_endpoints_has_its_field(watchword):
    write("in.yaml", endpoints("192.0.2"))
    result = watchword("check", "in.yaml")
    assert (result.exit_code, "error: subsets[0].addresses[0].ip:" in result.stderr) == (2, True)


ENROLLED = [m.namespace("shop", "enforce"), m.controller("shop/web")]


def for_vault(action, *peers):
    return m.identity_policy("shop/vault", subject={"serviceAccounts": ["vault"]}, ingress=[m.ingress(action, *peers)])


@pytest.mark.parametrize("workloads", [ENROLLED, ENROLLED[:1]])
def test_opening_an_account_with_no_pod_shows_in_a_diff(watchword, workloads):
    report = diff(watchword, workloads, [*workloads, for_vault("Allow", {"group": "Anyone"})])
    assert ("0.0.0.0/0", "shop/sa/vault") in opened(report)
    assert ({server for _, server in opened(report)}, report["added"], left_out(report)) == ({"shop/sa/vault"}, [], [])


def test_removing_the_deny_of_an_account_with_no_pod_opens_it(watchword):
    rest = [m.namespace("shop"), m.controller("shop/web")]
    report = diff(watchword, [*rest, for_vault("Deny", m.account("shop/web"))], rest)
    assert (opened(report), report["removed"]) == ({(WEB, "shop/sa/vault")}, [])


def test_an_account_with_no_pod_is_an_end_in_every_command(watchword):
    write("in.yaml", *ENROLLED, for_vault("Allow", m.account("shop/web")))
    for end in ("shop/sa/vault", "spiffe://cluster.local/ns/shop/sa/vault"):
        assert [
            watchword("explain", "-f", "in.yaml", client, end, 80).exit_code for client in ("shop/sa/web", "192.0.2.1")
        ] == [0, 1]
    table = f"from to protocol port verdict\n{WEB} shop/sa/vault TCP 80 allow"
    assert watchword("verify", "--strict", "-f", "in.yaml", "--expect", "-", stdin=table).exit_code == 0
    assert WEB in watchword("matrix", "--strict", "-f", "in.yaml", "--to", "shop/sa/vault").stdout


@pytest.mark.parametrize(
    ("rest", "words"),
    [([*ENROLLED, CLOSED, admitting_web(m.apps("vault"))], "labels"), (ENROLLED[1:], "Namespace is missing")],
)
def test_what_is_unknown_of_an_account_with_no_pod_is_named(watchword, rest, words):
    [warning] = diff(watchword, rest, [*rest, for_vault("Allow", {"group": "Anyone"})])["leftOut"]
    assert (warning["file"], words in warning["message"]) == ("ServiceAccount shop/vault", True)


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ([], [admitting_web(m.apps("cart"))], "NetworkPolicy shop/open"),
        (
            [],
            [m.network_policy("shop/in", "db", ingress=[{"from": [{"podSelector": m.apps("cart")}]}])],
            "NetworkPolicy shop/in",
        ),
        ([m.namespace("cart", "enforce")], [m.namespace("cart")], "Namespace cart"),
        ([], [m.service("shop/cart", {"app": "cart"}, [{"port": 80}], access="Open")], "Service shop/cart"),
    ],
)
def test_a_change_for_pods_that_the_files_lack_is_named(watchword, old, new, name):
    rest = [*SHOP, CLOSED]
    report = diff(watchword, rest + old, rest + new)
    assert (report["changes"], left_out(report)) == ([], [name])
    rest += m.controller("shop/cart"), m.controller("cart/cart")
    assert left_out(diff(watchword, rest + old, rest + new)) == []


@pytest.mark.parametrize(
    ("version", "kind", "advice"),
    [
        ("cilium.io/v2", "CiliumClusterwideNetworkPolicy", "translate them with `watchword import`"),
        ("crd.projectcalico.org/v1", "NetworkPolicy", "Calico's policies; translate"),
        ("security.istio.io/v1beta1", "PeerAuthentication", "Istio's policies; translate"),
        ("policy.linkerd.io/v1beta1", "Server", "Linkerd's policies; translate"),
        ("crd.antrea.io/v1beta1", "ClusterNetworkPolicy", "cannot translate them"),
        ("helm.toolkit.fluxcd.io/v2", "HelmRelease", "render it"),
    ],
)
def test_a_kind_that_could_change_the_answer_gets_one_warning(watchword, version, kind, advice):
    others = [m.document(version, kind, f"shop/{name}", spec={}) for name in "ab"]
    [warning] = diff(watchword, SHOP, [*SHOP, *others, m.document("v1", "ConfigMap", "shop/c")])["leftOut"]
    assert warning["message"].startswith(f"{kind} shop/a, shop/b are left out")
    assert advice in warning["message"]


CILIUM = "/apis/cilium.io/v2/ciliumnetworkpolicies"


@pytest.mark.parametrize(("answer", "warned"), [([m.document("", "", "shop/closed")], True), (403, True), ([], False)])
@pytest.mark.parametrize("command", ["check", "matrix"])
def test_a_clusters_policies_of_another_engine_are_named(watchword, cluster, command, answer, warned):
    cluster |= {"/apis": [{"versions": [{"groupVersion": "cilium.io/v2"}]}], CILIUM: answer}
    cluster["/apis/security.istio.io/v1/authorizationpolicies"] = 403  # as a server answers for a kind that it lacks
    report = json.loads(watchword(command, "--kubeconfig", "kubeconfig", "-o", "json").stdout)
    assert left_out(report) == ["ciliumnetworkpolicies.cilium.io"] * warned


def test_a_kind_that_the_cluster_has_only_in_another_version_is_named(watchword, cluster):
    versions = [f"policy.networking.k8s.io/{version}" for version in ("v1alpha1", "v1")]
    cluster["/apis"] = [{"versions": [{"groupVersion": version} for version in versions]}]
    cluster[f"/apis/{versions[0]}"] = [{"name": "adminnetworkpolicies"}]
    cluster[f"/apis/{versions[1]}"] = [{"name": "adminnetworkpolicies"}, {"name": "clusternetworkpolicies"}]
    report = json.loads(watchword("matrix", "--kubeconfig", "kubeconfig", "-o", "json").stdout)
    assert left_out(report) == ["clusternetworkpolicies"]
