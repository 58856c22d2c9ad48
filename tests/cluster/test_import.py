"""`watchword import` against a real API server, which has stand-ins for the other engines' CRDs and no nodes."""

import json
import subprocess
import sys
from random import Random

import pytest
import trio

from tests import manifests as m
from tests.cluster.harness.cluster import Cluster
from tests.cluster.harness.link import Link
from tests.cluster.harness.tools import require_cluster
from tests.cluster.test_chart import install
from tests.lab.site import eventually
from tests.platforms import every_platform
from tests.watchword.analysis.importer import calico_model, cilium_model, istio_model, linkerd_model
from tests.watchword.analysis.importer.worlds import NAMESPACES, World, policies_in, run_import
from watchword.kube.resources import CLUSTER_VIEW, CONTROLLERS

pytestmark = every_platform


def definition(api_version, kind, plural):
    group, version = api_version.split("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    versions = [{"name": version, "served": True, "storage": True, "schema": schema}]
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": versions}
    return m.document("apiextensions.k8s.io/v1", "CustomResourceDefinition", f"{plural}.{group}", spec=spec)


def deployment(name):
    made = m.controller(name)
    made["spec"]["selector"] = {"matchLabels": made["spec"]["template"]["metadata"]["labels"]}
    made["spec"]["template"]["spec"]["containers"][0]["image"] = "example"
    return made


@pytest.fixture(scope="module")
def kubernetes():
    require_cluster()
    with Cluster(nodes=()) as kubernetes:
        kubernetes.apply(
            definition("security.istio.io/v1", "AuthorizationPolicy", "authorizationpolicies"),
            definition("cilium.io/v2", "CiliumNetworkPolicy", "ciliumnetworkpolicies"),
            *map(m.namespace, (*NAMESPACES, "istio-system", "new", "mesh")),
        )
        install(kubernetes)
        yield kubernetes


async def test_a_cluster_is_imported_and_what_may_not_be_listed_is_reported(kubernetes, tmp_path, nursery):
    link = Link(kubernetes, tmp_path)
    await link.start(nursery)

    async def imported():
        command = [sys.executable, "-m", "watchword", "import", "--kubeconfig", str(link.kubeconfig)]
        return await trio.to_thread.run_sync(
            lambda: subprocess.run(command, cwd=m.ROOT, text=True, capture_output=True)
        )

    rules = [{"from": [{"source": {"principals": ["cluster.local/ns/shop/sa/api"]}}]}]
    kubernetes.apply(
        m.document("v1", "ConfigMap", "mesh/istio", {"istio.io/rev": "default"}, data={"mesh": "rootNamespace: mesh"}),
        deployment("shop/db"),
        istio_model.authorization_policy("mesh/db", selector=m.apps("db"), rules=rules),
        cilium_model.cilium("shop/db", endpointSelector=m.apps("db"), egress=[{}]),
    )
    result = await imported()
    (policy,) = policies_in(result.stdout)
    assert (result.returncode, policy["spec"]["isolate"]) == (0, ["Ingress", "Egress"]), result.stderr
    assert policy["spec"]["ingress"][0]["from"] == [m.account("shop/api")]
    assert "Not installed: peerauthentications.security.istio.io" in result.stderr

    listed = [(resource.group, resource.plural) for resource in (*CLUSTER_VIEW, *CONTROLLERS)]
    listed += [("security.istio.io", "authorizationpolicies"), ("", "configmaps")]
    grants = [{"apiGroups": [group], "resources": [plural], "verbs": ["list"]} for group, plural in listed]
    kubernetes.apply(m.document("rbac.authorization.k8s.io/v1", "ClusterRole", "reader", rules=grants))
    kubernetes.kubectl("create", "serviceaccount", "reader", "-n", "mesh")
    kubernetes.kubectl("create", "clusterrolebinding", "reader", "--clusterrole=reader", "--serviceaccount=mesh:reader")
    link.use_token(kubernetes.kubectl("create", "token", "reader", "-n", "mesh").stdout)
    result = await imported()
    forbidden = [line.partition(":")[0] for line in result.stderr.splitlines() if "may not be listed" in line]
    assert (result.returncode, forbidden) == (1, ["ciliumnetworkpolicies.cilium.io"]), result.stderr
    assert [policy["spec"]["isolate"] for policy in policies_in(result.stdout)] == [["Ingress"]]


async def test_the_other_commands_name_another_engines_policies_and_read_older_kinds(kubernetes, tmp_path, nursery):
    link = Link(kubernetes, tmp_path)
    await link.start(nursery)

    async def left_out():
        command = [sys.executable, "-m", "watchword", "explain", "--kubeconfig", str(link.kubeconfig), "-o", "json"]
        result = await trio.run_process([*command, "192.0.2.1", "new/rc/old", "80"], cwd=m.ROOT, capture_stdout=True)
        return " ".join(finding["message"] for finding in json.loads(result.stdout)["leftOut"])

    template = deployment("new/old")["spec"]["template"]
    kubernetes.apply(m.document("v1", "ReplicationController", "new/old", spec={"replicas": 0, "template": template}))
    assert "new/closed" not in await left_out()
    kubernetes.apply(m.document("cilium.io/v2", "CiliumNetworkPolicy", "new/closed", spec={"endpointSelector": {}}))
    assert "new/closed" in await left_out()
    kubernetes.kubectl("delete", "-n", "new", "ciliumnetworkpolicy/closed", "rc/old")


@pytest.mark.parametrize("seed", range(8))
def test_the_api_server_accepts_what_is_printed(kubernetes, seed):
    def apply(text):
        return kubernetes.kubectl("apply", "--dry-run=server", "-f", "-", stdin=text, check=False)

    random = Random(seed)
    models = (istio_model, linkerd_model, calico_model, cilium_model)
    documents = World(random).documents + [policy for model in models for policy in model.random_policies(random)]
    text = run_import(documents).stdout
    eventually(lambda: apply(text.replace("mode: Enforce", "moed: Enforce")).returncode)  # once admission has started
    result = apply(text)
    assert result.returncode == 0, result.stderr
