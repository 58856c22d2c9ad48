"""`watchword import`: its input, its report and its output."""

import json
import os
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest

from tests import manifests as m
from tests.watchword.analysis.importer import calico_model, cilium_model, istio_model, linkerd_model
from tests.watchword.analysis.importer.istio_model import authorization_policy
from tests.watchword.analysis.importer.worlds import World, policies_in, run_import
from tests.watchword.api_server import mock_cluster  # noqa: F401 (a fixture)
from watchword.sources.files import Manifests

EXAMPLE = m.ROOT / "examples/import"
HTTP_RULE = {"to": [{"operation": {"methods": ["GET"]}}]}


def test_an_inexact_rule_is_reported_with_its_line_on_stderr_and_in_a_comment(watchword):
    result = watchword("import", "-f", EXAMPLE)
    finding = f"{EXAMPLE / 'istio.yaml'}:16: warning: spec.rules[1]: has a condition that Watchword cannot check"
    assert (result.exit_code, finding in result.stderr, f"# INEXACT: {finding}" in result.stdout) == (1, True, True)


@pytest.mark.parametrize(("arguments", "mode"), [([], "Enforce"), (["--audit"], "Audit")])
def test_every_policy_has_the_mode_that_was_asked_for(arguments, mode):
    policies = policies_in(run_import([authorization_policy("istio-system/nothing")], *arguments).stdout)
    assert {(policy["kind"], policy["spec"]["mode"]) for policy in policies} == {
        ("ClusterIdentityPolicy", mode),
        ("IdentityPolicy", mode),
    }


def test_the_output_passes_check_and_depends_on_neither_the_order_of_the_input_nor_hashing(watchword):
    random = Random(3)
    models = (istio_model, linkerd_model, calico_model, cilium_model)
    documents = World(random).documents + [policy for model in models for policy in model.random_policies(random)]
    outputs = []
    for seed, ordered in enumerate((documents, documents[::-1])):
        Path("all.json").write_text(json.dumps(ordered))  # on one line, so that the comments stay the same
        command = [sys.executable, "-m", "watchword", "import", "-f", "all.json"]
        environment = os.environ | {"PYTHONHASHSEED": str(seed), "PYTHONPATH": str(m.ROOT)}
        outputs.append(subprocess.run(command, env=environment, text=True, capture_output=True).stdout)
    assert outputs[0] == outputs[1]
    assert len(policies_in(outputs[0])) > 3
    assert watchword("check", "-", "all.json", stdin=outputs[0]).exit_code == 0


def test_users_text_stays_in_its_comment_or_string(watchword):
    text = "x\n---\nkind: Pod\r\u2028\x85\x1b[31m\"'}: #" * 5
    rules = [{"when": [{"key": text, "values": ["1"]}]}, {"from": [{"source": {"principals": [text, API]}}]}]
    Path("new\nline.json").write_text(json.dumps(authorization_policy(f"shop/{text}", rules=rules)))
    result = watchword("import", "-f", "new\nline.json")
    assert [policy["kind"] for policy in policies_in(result.stdout)] == ["IdentityPolicy"]
    assert all(line.isprintable() for line in result.output.split("\n"))
    assert watchword("check", "-", stdin=result.stdout).exit_code == 0


API = "cluster.local/ns/shop/sa/api"
ISTIO = "apiVersion: security.istio.io/v1\nkind: AuthorizationPolicy\nmetadata: {name: p}\n"
LINKERD = "apiVersion: policy.linkerd.io/v1beta3\nkind: Server\nmetadata: {name: p}\n"
CALICO = "apiVersion: projectcalico.org/v3\nkind: NetworkPolicy\nmetadata: {name: p}\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ISTIO + "spec: {action: Deny}", ':4: error: spec.action: is "Deny"; write ALLOW, DENY, CUSTOM or AUDIT'),
        (ISTIO + "spec: {selectr: {}}", ":4: error: spec.selectr: unknown field; write selector"),
        (ISTIO + "spec:\naction: DENY", ":5: error: action: unknown field"),
        (ISTIO + "spec: {rules: [{from: [{source: {}}]}]}", "spec.rules[0].from[0]: has no source or an empty one"),
        (ISTIO + "spec: {rules: [{to: [{operation: {ports: [http]}}]}]}", 'is "http"; write a port'),
        (ISTIO + "spec: {rules: [{from: [{source: {ipBlocks: [10.0.0/8]}}]}]}", "write an IP address or a CIDR"),
        (ISTIO + "spec:\n  action: DENY\n  action: ALLOW", ":6: error: spec.action: duplicate key"),
        (ISTIO + "---\n" + ISTIO + "spec: {action: DENY}", "is defined differently at bad.yaml:1"),
        (ISTIO.replace("Policy", "Polcy"), ':2: error: kind: is "AuthorizationPolcy"; write AuthorizationPolicy'),
        (ISTIO.replace("istio.io", "istio.com"), "write security.istio.io/v1"),
        (CALICO + "spec: {selector: app = 'db'}", "is not a Calico selector: an operator such as == is expected"),
        (CALICO + f"spec: {{selector: {'(' * 2000}}}", "less nesting is expected"),
        (LINKERD + 'spec: {podSelector: {}, port: "80"}', "write the number without quotes"),
        (CALICO + "spec: {tier: security}", "add that Tier to the input"),
        (
            ISTIO.replace("p}", "p, annotations: {istio.io/dry-run: t}}") + "---\n" + ISTIO,
            "p is defined differently at",
        ),
        (LINKERD.replace("p}", "p, labels: {a: b}}") + "---\n" + LINKERD, "Server default/p is defined differently"),
        (ISTIO + "specs: {action: DENY, rules: [{}]}", ":4: error: specs: unknown field; write spec"),
        (ISTIO + "spec: {rules: [{when: [{key: source.namespace, values: []}]}]}", "when[0]: has no values"),
    ],
    ids=lambda value: value[-30:],
)
def test_bad_input_is_an_error_and_nothing_is_printed(watchword, text, message):
    Path("bad.yaml").write_text(text)
    result = watchword("import", "-f", "bad.yaml")
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_an_empty_input_is_not_an_exact_import(watchword):
    result = watchword("import", "-f", "-", stdin="")
    assert (result.exit_code, "is empty, as after a failed export" in result.stdout) == (1, True)


def test_other_projects_network_policies_need_no_import_and_go_on_allowing_under_ciliums_default_deny(watchword):
    """In Cilium, a NetworkPolicy's Allow opens a default deny. Watchword's isolation would close it again."""
    folder = m.shared("corpus") / "microservices-demo"
    policies = [document for _, document in Manifests([str(folder)]).checked()]
    apps = {policy["spec"]["podSelector"].get("matchLabels", {}).get("app") for policy in policies} - {None}
    Path("apps.json").write_text(json.dumps([m.controller(f"default/{app}") for app in sorted(apps)]))
    files = ["-f", folder, "-f", "apps.json"]
    result = watchword("import", *files)
    assert (result.exit_code, result.stdout) == (0, "")

    deny = json.dumps(cilium_model.cilium("default/deny", endpointSelector={}, ingress=[{}]))
    result = watchword("import", *files, "-f", "-", stdin=deny)
    assert result.exit_code == 0
    Path("imported.yaml").write_text(result.stdout)
    for client, status in (("cartservice", 0), ("frontend", 1)):
        asked = watchword("explain", *files, "-f", "imported.yaml", f"deploy/{client}", "deploy/redis-cart", 6379)
        assert asked.exit_code == status


AUTHORIZATIONS = "/apis/security.istio.io/v1beta1/authorizationpolicies"  # an older Istio has only this version


def test_a_clusters_objects_are_named_by_kind_and_absent_kinds_are_noted(watchword, cluster):
    cluster[AUTHORIZATIONS] = [authorization_policy("mesh/db", selector=m.apps("db"), rules=[HTTP_RULE])]
    cluster["/api/v1/configmaps"] = [m.document("v1", "ConfigMap", "mesh/istio", data={"mesh": "rootNamespace: mesh"})]
    result = watchword("import", "--kubeconfig", "kubeconfig")
    assert [policy["metadata"]["name"] for policy in policies_in(result.stdout)] == ["imported-db"]
    assert (result.exit_code, "AuthorizationPolicy mesh/db: warning: spec.rules[0]: " in result.stderr) == (1, True)
    assert "Not installed: peerauthentications.security.istio.io, servers.policy.linkerd.io" in result.stderr


@pytest.mark.parametrize(("served", "status"), [([{"name": "authorizationpolicies"}], 1), (403, 1), ([], 0), (404, 0)])
def test_a_kind_that_may_not_be_listed_is_reported_unless_the_server_lacks_it(watchword, cluster, served, status):
    cluster |= {AUTHORIZATIONS: 403, "/apis/security.istio.io/v1beta1": served}
    result = watchword("import", "--kubeconfig", "kubeconfig")
    finding = "authorizationpolicies.security.istio.io: warning: may not be listed"
    assert (result.exit_code, finding in result.stderr, finding in result.stdout) == (status, status, status)


def test_a_failing_server_gives_no_policies(watchword, cluster):
    cluster[AUTHORIZATIONS] = 500
    result = watchword("import", "--kubeconfig", "kubeconfig")
    assert (result.exit_code, result.stdout) == (2, "")


def test_a_clusters_object_that_cannot_be_read_makes_the_import_inexact(watchword, cluster):
    assert watchword("import", "--kubeconfig", "kubeconfig").exit_code == 0
    cluster["/apis/networking.k8s.io/v1/networkpolicies"] = [m.network_policy("shop/db", policyTypes=["Sideways"])]
    result = watchword("import", "--kubeconfig", "kubeconfig")
    assert (result.exit_code, "# INEXACT: NetworkPolicy shop/db: error: " in result.stdout) == (1, True)
