"""Istio's tunnel label, set by the issuer with the chart's permissions, beside a real API server with no nodes."""

import json
from datetime import datetime
from itertools import pairwise

import pytest

from tests import manifests as m
from tests.cluster.harness.cluster import Cluster
from tests.cluster.harness.tools import require_cluster
from tests.cluster.mesh import RELEASE, SLOW, pod
from tests.cluster.test_chart import ISSUER
from tests.cluster.test_issuer import Issuer, arguments_of, condition
from tests.federated import partner
from tests.lab.site import eventually
from tests.platforms import every_platform
from watchword.issuer.tunnel_labels import MARKER, PATCH_INTERVAL, TUNNEL_LABEL

pytestmark = every_platform

AMBIENT = {"istio.io/dataplane-mode": "ambient"}
ISTIO = partner(name="cluster.local") | {"spec": {"bundle": partner()["spec"]["bundle"], "ambient": True}}


@pytest.fixture(scope="module")
def kubernetes():
    require_cluster()
    with Cluster(nodes=()) as kubernetes:
        values = "--set=sharedTrustDomain=true", "--set=unenrolledRuntimeClasses={kata}"
        kubernetes.helm("install", *RELEASE, "--create-namespace", *values)
        kubernetes.kubectl("wait", "--for=condition=Established", "crd", "--all")
        kubernetes.apply(
            m.document("v1", "Node", "a"),
            m.document("v1", "Node", "windows", {"kubernetes.io/os": "windows"}),
            m.document("node.k8s.io/v1", "RuntimeClass", "kata", handler="kata"),
        )
        # kubectl reads a pod before it patches it, which the issuer does not.
        kubernetes.kubectl("create", "role", "read", "--verb=get", "--resource=pods")
        kubernetes.kubectl("create", "rolebinding", "read", "--role=read", f"--user={ISSUER}")
        yield kubernetes


@pytest.fixture
def issuer(kubernetes, tmp_path):
    with Issuer(kubernetes, tmp_path / "issuer").running(*arguments_of(kubernetes, "issuer")) as issuer:
        eventually(lambda: issuer.logs("leading"), SLOW)
        yield issuer
        kubernetes.kubectl("delete", "trustdomains", "--all")
        eventually(lambda: not having(kubernetes, MARKER))


def with_account(name, labels=(), annotations=(), node="a", **spec):
    account, made = pod(name, node)
    made["metadata"]["labels"].update(labels)
    made["metadata"]["annotations"] = dict(annotations)
    made["spec"] |= spec
    return account, made


def having(kubernetes, selector):
    found = (each["metadata"] for each in kubernetes.get("pods", "-A", "-l", selector)["items"])
    return {f"{each['namespace']}/{each['name']}" for each in found}


def labelled(kubernetes):
    return condition(kubernetes, "PodsLabelled", "trustdomain", "cluster.local")


def test_the_label_follows_enrolment_and_only_the_issuers_own_is_removed(kubernetes, issuer):
    def settles_on(*pods):
        eventually(lambda: having(kubernetes, MARKER) == set(pods) and labelled(kubernetes) == ("True", "Labelled"))
        assert having(kubernetes, f"{TUNNEL_LABEL}=http") == {*pods, "shop/own"}

    kubernetes.apply(
        m.namespace("shop", "enforce"),
        m.namespace("moving", "audit", **AMBIENT),
        m.namespace("staying", **AMBIENT),
        m.namespace("sidecars", "audit", **{"istio-injection": "enabled"}),
        m.namespace("plain"),
        *(each for name in ("shop", "moving", "staying", "sidecars", "plain") for each in pod(f"{name}/web", "a")),
        *with_account("shop/unscheduled", node=""),
        *with_account("shop/own", {TUNNEL_LABEL: "http"}),
        *with_account("shop/host", hostNetwork=True),
        *with_account("shop/kata", runtimeClassName="kata"),
        *with_account("shop/windows", node="windows"),
        *with_account("moving/gateway", {"istio.io/dataplane-mode": "none"}),
        *with_account("moving/injected", annotations={"sidecar.istio.io/status": "{}"}),
    )
    kubernetes.apply(partner(name="cluster.local"))
    eventually(lambda: condition(kubernetes, "Accepted", "trustdomain", "cluster.local") == ("True", "Valid"))
    assert (having(kubernetes, MARKER), labelled(kubernetes)) == (set(), None)

    kubernetes.apply(ISTIO)
    settles_on("shop/web", "shop/unscheduled", "moving/web")
    times = [datetime.fromisoformat(line["time"]) for line in issuer.logs("tunnel label set")]
    assert min(later - earlier for earlier, later in pairwise(times)).total_seconds() >= PATCH_INTERVAL * 0.95

    kubernetes.kubectl("label", "namespace", "moving", "istio.io/dataplane-mode-")
    kubernetes.kubectl("label", "serviceaccount", "-n", "plain", "web", "watchword.dev/mesh=audit")
    kubernetes.kubectl("label", "pod", "-n", "moving", "web", f"{TUNNEL_LABEL}-")
    kubernetes.apply(*pod("moving/new", "a"))
    kubernetes.kubectl("label", "namespace", "shop", "watchword.dev/mesh-")
    settles_on("moving/web", "moving/new", "moving/gateway", "moving/injected", "plain/web")

    kubernetes.apply(partner(name="cluster.local"))
    eventually(lambda: having(kubernetes, TUNNEL_LABEL) == {"shop/own"} and labelled(kubernetes) is None)
    assert condition(kubernetes, "Accepted", "trustdomain", "cluster.local") == ("True", "Valid")


def test_a_pod_that_cannot_be_labelled_is_reported_and_tried_again(kubernetes, issuer):
    def message():
        conditions = kubernetes.get("trustdomain", "cluster.local").get("status", {}).get("conditions", ())
        return "".join(each["message"] for each in conditions if each["status"] == "False")

    kubernetes.apply(m.namespace("odd", "audit"), *with_account("odd/other", {TUNNEL_LABEL: "http3"}), ISTIO)
    eventually(lambda: "odd/other: someone else has set" in message())
    assert "odd/other" in having(kubernetes, f"{TUNNEL_LABEL}=http3")

    rules = kubernetes.get("clusterrole", "watchword-issuer")["rules"]
    fewer = [each for each in rules if (each["resources"], each["verbs"]) != (["pods"], ["patch"])]
    kubernetes.kubectl("patch", "clusterrole", "watchword-issuer", "-p", json.dumps({"rules": fewer}))
    eventually(lambda: kubernetes.kubectl("auth", "can-i", "patch", "pods", f"--as={ISSUER}", check=False).returncode)
    kubernetes.kubectl("label", "pod", "-n", "odd", "other", f"{TUNNEL_LABEL}-")
    kubernetes.apply(*pod("odd/new", "a"))
    eventually(lambda: "odd/new, odd/other" in message() and "permission is lacking" in message())
    assert "odd/new" in [line["pod"] for line in issuer.logs("tunnel label not changed")]

    kubernetes.kubectl("patch", "clusterrole", "watchword-issuer", "-p", json.dumps({"rules": rules}))
    eventually(lambda: labelled(kubernetes) == ("True", "Labelled"), SLOW)
    assert {"odd/new", "odd/other"} <= having(kubernetes, f"{TUNNEL_LABEL}=http")


@pytest.mark.parametrize(
    "patch",
    [
        {"metadata": {"labels": {"app": "other"}}},
        {"metadata": {"labels": {"app": None}}},
        {"metadata": {"labels": {"new": "http"}}},
        {"metadata": {"labels": {TUNNEL_LABEL: "http3"}}},
        {"metadata": {"annotations": {"ambient.istio.io/redirection": "enabled"}}},
        {"metadata": {"finalizers": ["example.org/hold"]}},
        {"metadata": {"ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": "a", "uid": "1"}]}},
        {"spec": {"containers": [{"name": "main", "image": "localhost/other"}]}},
        {"spec": {"activeDeadlineSeconds": 1}},
    ],
)
def test_the_issuer_may_change_nothing_else_of_a_pod(kubernetes, patch):
    def refusal(patch, *user):
        arguments = "patch", "pod", "-n", "default", "guarded", "--dry-run=server", "-p", json.dumps(patch), *user
        return kubernetes.kubectl(*arguments, check=False).stderr

    kubernetes.apply(*pod("default/guarded", "a"))
    eventually(lambda: "may change nothing of a pod but" in refusal(patch, f"--as={ISSUER}"))
    assert "denied" not in refusal(patch)
    assert refusal({"metadata": {"labels": {TUNNEL_LABEL: "http", MARKER: "set"}}}, f"--as={ISSUER}") == ""


@pytest.mark.parametrize("labels", [{TUNNEL_LABEL: "http", MARKER: "set"}, {TUNNEL_LABEL: None, MARKER: None}])
def test_the_issuer_may_neither_mark_nor_remove_a_tunnel_label_that_someone_else_has_set(kubernetes, labels):
    def refusal(name):
        arguments = "patch", "pod", "-n", "default", name, "--dry-run=server", "--type=merge", f"--as={ISSUER}", "-p"
        return kubernetes.kubectl(*arguments, json.dumps({"metadata": {"labels": labels}}), check=False).stderr

    kubernetes.apply(
        *with_account("default/theirs", {TUNNEL_LABEL: "http"}),
        *with_account("default/ours", {TUNNEL_LABEL: "http", MARKER: "set"}),
    )
    eventually(lambda: "someone else has set" in refusal("theirs"))
    assert refusal("ours") == ""


def test_ambient_is_refused_under_any_other_name_even_when_the_trust_domain_is_shared(kubernetes):
    def refusal(name):
        document = json.dumps(ISTIO | {"metadata": {"name": name}})
        return kubernetes.kubectl("create", "--dry-run=server", "-f", "-", stdin=document, check=False).stderr

    eventually(lambda: "only for the local trust domain" in refusal("istio.example"))
    assert refusal("cluster.local") == ""
