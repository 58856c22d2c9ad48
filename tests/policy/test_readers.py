import copy
import random

import pytest

from policy.flow import Direction
from policy.objects import Mesh
from policy.peers import Group
from policy.readers.document import read_document
from policy.rules import Action, Rule
from tests import manifests as m
from tests.random_clusters import RandomCluster

PODS = {"namespaces": {}}


def np(**rule):
    return m.network_policy("a/p", ingress=[rule])


def anp(**rule):
    return m.admin_policy("p", egress=[m.egress("Deny", PODS) | rule])


def cnp(**rule):
    return m.cluster_network_policy("p", "Admin", egress=[m.egress("Deny", PODS) | rule])


def ip(**rule):
    return m.identity_policy("a/p", ingress=[m.ingress("Allow", m.ANYONE) | rule])


def peer(**fields):
    return ip(**{"from": [fields]})


ERRORS = [
    (m.network_policy("a/p", ingres=[]), "ingres", "write ingress"),
    (m.network_policy("a/p", policyTypes=["ingress"]), 0, "write Ingress or Egress"),
    (m.network_policy("a/p", podSelector={"app": "web"}), "app", "write matchLabels or matchExpressions"),
    (m.network_policy("a/p", podSelector={"matchLabels": {"v": 1}}), "v", "in quotes"),
    (
        m.network_policy("a/p", podSelector={"matchExpressions": [{"key": "k", "operator": "In"}]}),
        "values",
        "at least one",
    ),
    (m.network_policy('a/p"; flush ruleset'), "name", "not a valid name"),
    (np(ports=[{"port": 70000}]), "port", "write a port from 1 to 65535"),
    (np(ports=[{"port": 0}]), "port", "write a port from 1 to 65535"),
    (np(ports=[{"port": True}]), "port", "write a port"),
    (np(ports=[{"port": "80"}]), "port", "without quotes"),
    (np(ports=[{"port": "80-90"}]), "port", "write a port"),
    (np(ports=[{"port": 90, "endPort": 80}]), "endPort", "from 90 to 65535"),
    (np(ports=[{"port": "http", "endPort": 80}]), "endPort", "numeric port"),
    (np(ports=[{"protocol": "tcp"}]), "protocol", "write TCP, UDP or SCTP"),
    (np(ports=[None]), 0, "no value"),
    (np(ports={"port": 80}), "ports", "write a list"),
    (np(to=[]), "to", "unknown field"),
    (np(**{"from": [{}]}), 0, "is empty"),
    (np(**{"from": [{"ipBlock": {"cidr": "10.0.0.0/33"}}]}), "cidr", "such as 10.0.0.0/8"),
    (np(**{"from": [{"ipBlock": {"cidr": "10.0.0.1"}}]}), "cidr", "write 10.0.0.1/32"),
    (np(**{"from": [{"ipBlock": {"cidr": "10.0.0.0/8", "except": ["11.0.0.0/8"]}}]}), 0, "outside 10.0.0.0/8"),
    (np(**{"from": [{"ipBlock": {"cidr": "10.0.0.0/8"}, "podSelector": {}}]}), "ipBlock", "peer of its own"),
    (m.admin_policy("p", 1001), "priority", "from 0 to 1000"),
    (m.admin_policy("p", subject={"namespaces": {"namespaceSelector": {}}}), "namespaceSelector", "unknown field"),
    (m.admin_policy("p", subject={"pods": {"podSelector": {}}}), "namespaceSelector", "is required"),
    (m.admin_policy("p", ingress=[m.ingress("Deny", {"networks": ["10.0.0.0/8"]})]), "networks", "unknown field"),
    (anp(action="Accept"), "action", "write Allow, Deny or Pass"),
    (anp(ports=[]), "ports", "empty list"),
    (anp(to=[]), "to", "empty list"),
    (anp(to=[PODS] * 101), "to", "at most 100"),
    (anp(to=[PODS | {"nodes": {}}]), 0, "exactly one"),
    (m.baseline_policy(egress=[m.egress("Pass", PODS)]), "action", "write Allow or Deny"),
    (m.baseline_policy() | {"metadata": {"name": "second"}}, "name", "write default"),
    (cnp(action="Allow"), "action", "write Accept, Deny or Pass"),
    (cnp(protocols=[{"tcp": {}}]), "destinationPort", "is required"),
    (cnp(protocols=[{"tcp": {"destinationPort": {"range": {"start": 5, "end": 5}}}}]), "end", "from 6"),
    (ip(action=None), "action", "is required"),
    (ip(**{"from": []}), "from", "empty list"),
    (ip(ports=[]), "ports", "empty list"),
    (ip(ports=None), "ports", "no value"),
    (ip(ports=[{"port": 10, "endPort": 20, "except": [30]}]), 0, "from 10 to 20"),
    (ip(ports=[{"port": 10, "except": [10]}]), "except", "leaves no port"),
    (ip(action="Deny", allowPlaintext=True), "allowPlaintext", "ingress Allow"),
    (ip(allowPlainText=True), "allowPlainText", "write allowPlaintext"),
    (ip(name="n" * 101), "name", "at most 100"),
    (peer(serviceAccount={"name": "web"}), "namespace", "is required"),
    (peer(namespace="a", cidr="10.0.0.0/8"), 0, "exactly one"),
    (peer(service={"namespace": "a", "name": "s"}), "service", "egress rules only"),
    (peer(spiffeID="spiffe://Cluster.local/x"), "spiffeID", "lower-case"),
    (peer(spiffeID="spiffe://cluster.local"), "spiffeID", "write trustDomain"),
    (peer(group="Everyone"), "group", "Anyone"),
    (m.identity_policy("a/p", subject={"serviceAccounts": []}), "serviceAccounts", "empty list"),
    (m.identity_policy("a/p", mode="audit"), "mode", "write Enforce or Audit"),
    (m.cluster_identity_policy("p", subject=None), "subject", "is required"),
    (m.cluster_identity_policy("p", subject={"allNamespaces": False}), "allNamespaces", "write true"),
    (
        m.cluster_identity_policy("p", subject={"namespaces": ["a"], "exceptNamespaces": ["b"]}),
        "exceptNamespaces",
        "only",
    ),
    (m.namespace("a", "Enforce"), "watchword.dev/mesh", "write disabled, audit or enforce"),
    (m.namespace("a") | {"metadata": {"name": "a", "lables": {}}}, "lables", "write labels"),
    (m.pod("a/p", "n", "10.0.0.256"), "ip", "write an IP address"),
    (m.pod("a/p", account="../x"), "serviceAccountName", "not a valid name"),
    (np() | {"kind": "\uff2e\uff45\uff54"}, "kind", "plain ASCII"),
    (np() | {"kind": "Networkpolicy"}, "kind", "write NetworkPolicy"),
    (ip() | {"kind": "IdentityPolicies"}, "kind", "write IdentityPolicy"),
    (np() | {"apiVersion": "extensions/v1beta1"}, "apiVersion", "write networking.k8s.io/v1"),
    (np() | {"apiVersion": "networking.k8.io/v1"}, "apiVersion", "write networking.k8s.io/v1"),
    (ip() | {"apiVersion": "watchword.io/v1"}, "apiVersion", "write watchword.dev/v1alpha1"),
]


@pytest.mark.parametrize(("document", "field", "advice"), ERRORS)
def test_one_mistake_gives_one_error_that_says_what_to_write(document, field, advice):
    [problem] = read_document(document).problems
    assert (problem.path[-1], problem.warning) == (field, False)
    assert advice in problem.message


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (m.network_policy("a/p", policyTypes=["Ingress"], egress=[{}]), "has no effect"),
        (m.namespace("a", access="Ajar"), "counts as Closed"),
        (m.namespace("a", **{"watchword.io/mesh": "enforce"}), "did you mean watchword.dev/mesh"),
        (m.pod("a/p", **{"watchword.dev/mesh": "enforce"}), "no effect on a pod"),
        (m.pod("a/p") | {"spec": {"serviceAcountName": "db"}}, "did you mean serviceAccountName"),
        (np() | {"apiVersion": "projectcalico.org/v3"}, "another project's"),
    ],
)
def test_what_is_legal_but_surprising_gets_a_warning(document, message):
    [problem] = read_document(document).problems
    assert problem.warning
    assert message in problem.message


@pytest.mark.parametrize(
    ("version", "kind"),
    [
        ("apps/v1", "Deployment"),
        ("serving.knative.dev/v1", "Service"),
        ("networking.k8s.io/v1", "Ingress"),
        ("v1", "Endpoints"),
        ("v1", "Secret"),
    ],
)
def test_an_unrelated_kind_is_skipped(version, kind):
    assert read_document(m.document(version, kind, "x", spec=1)) == (None, [])


@pytest.mark.parametrize(
    ("spec", "isolates"),
    [
        ({}, "ingress"),
        ({"egress": []}, "ingress"),
        ({"egress": [{}]}, "ingress egress"),
        ({"policyTypes": ["Egress"]}, "egress"),
    ],
)
def test_policy_types_default_as_in_the_api_server(spec, isolates):
    assert read_document(m.network_policy("a/p", **spec)).object.isolates == tuple(map(Direction, isolates.split()))


def test_a_bad_rule_fails_closed_and_alone():
    good, bad = m.ingress("Allow", {"namespace": "a"}), {"ports": [{"port": 70000}]}
    rules = [good, good | bad, good | bad | {"action": "Deny"}, good | {"action": "Permit"}]
    first, *others = read_document(m.identity_policy("a/p", ingress=rules)).object.ingress
    assert first.peers
    assert others == [
        Rule("ingress[1]", Action.ALLOW, ()),
        Rule("ingress[2]", Action.DENY, (Group.ANYONE,)),
        Rule("ingress[3]", Action.DENY, (Group.ANYONE,)),
    ]


def test_a_bad_subject_gives_no_policy_and_a_bad_mesh_label_means_enforce():
    assert read_document(m.identity_policy("a/p", subject={"serviceAcounts": ["db"]})).object is None
    assert read_document(m.namespace("a", "on")).object.mesh is Mesh.ENFORCE


def test_no_value_in_any_place_raises():
    rng, refused = random.Random(1), 0
    oddities = [None, "", "x", "a/b", "\0", 0, -1, 1.5, True, [], [None], [[]], [{}], ["x"], {}, {"x": None}, 1 << 70]
    for document in (each for seed in range(8) for each in RandomCluster(seed).documents):
        for _ in range(30):
            damaged = place = copy.deepcopy(document)
            while True:
                key = rng.choice(list(place) if isinstance(place, dict) else range(len(place)))
                if not (isinstance(place[key], dict | list) and place[key] and rng.random() < 0.8):
                    break
                place = place[key]
            place[key] = rng.choice(oddities)
            refused += any(not problem.warning for problem in read_document(damaged).problems)
    assert refused > 3000


def test_what_the_api_server_lets_through_does_not_cost_the_object():
    pod = m.pod("a/p", ports=[("http", 80, "TCP")])
    pod["spec"]["containers"][0]["ports"][0] |= {"hostPort": 80, "hostIP": "localhost"}
    service = m.service("a/s", {"app": "p"}, [{"port": 80}], "Closed", externalIPs=["198.51.100.010", "198.51.100.1"])
    results = [read_document(each) for each in (pod, service, m.endpoint_slice("a/s", ["10.0.0.1"], 0))]
    assert all(problem.warning for result in results for problem in result.problems)
    assert results[0].object.ports[0].number == 80
    assert list(map(str, results[1].object.external_addresses)) == ["198.51.100.1"]
    assert (len(results[2].object.backends), results[2].object.ports) == (1, ())
