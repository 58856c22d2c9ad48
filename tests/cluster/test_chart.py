"""The chart against a real API server. There are no nodes, so none of its pods runs."""

import copy
import http.client
import json
import random
import shutil
import socket
import ssl
from contextlib import closing
from functools import partial

import pytest

from identity.authority import CertificateAuthority
from identity.bundle_text import to_key_set, to_pem
from policy.readers.document import read_document
from policy.readers.field import Field
from policy.readers.values import ONLY_FOR_EGRESS_ALLOW
from tests import manifests as m
from tests.cluster.harness.cluster import CONTROL_PLANE, Cluster
from tests.cluster.harness.tools import require_cluster
from tests.federated import PARTNER, ROOT, partner
from tests.lab.site import PATIENCE, eventually
from tests.policy.test_readers import ERRORS, ip, peer
from tests.random_clusters import RandomCluster
from tests.watchword.federation.test_bundle_endpoints import BAD_ENDPOINTS, GOOD_ENDPOINTS
from watchword.sources.files import Manifests

CHART = m.ROOT / "deploy/chart"
PLURALS = {
    "IdentityPolicy": "identitypolicies",
    "ClusterIdentityPolicy": "clusteridentitypolicies",
    "TrustDomain": "trustdomains",
}
AGENT, ISSUER = (f"system:serviceaccount:watchword:watchword-{name}" for name in ("agent", "issuer"))
MESH = "watchword.dev/mesh"
MOST = 100  # rules in a direction, and peers, ports and exceptions in a list


def port(**fields):
    return ip(ports=[{key.rstrip("_"): value for key, value in fields.items()}])


def to_name(name, action="Allow", **rule):
    return m.identity_policy("a/p", egress=[m.egress(action, m.ANYONE, {"domainName": name}, **rule)])


def domain(**spec):
    return partner() | {"spec": partner()["spec"] | spec}


def is_ours(document):
    return document["kind"] in PLURALS and document["apiVersion"] == "watchword.dev/v1alpha1"


def random_policies(seeds):
    return [each for seed in range(seeds) for each in RandomCluster(seed).documents if is_ours(each)]


def in_namespace_a(document):
    namespace = {"namespace": "a"} if document["kind"] == "IdentityPolicy" else {}
    return document | {"metadata": {"name": "p", **namespace}}


class Api:
    """One connection to the API server, since kubectl is too slow for a thousand requests."""

    def __init__(self, cluster):
        pki = cluster.directory / "pki"
        context = ssl.create_default_context(cafile=pki / "ca.crt")
        context.load_cert_chain(pki / "admin.crt", pki / "admin.key")
        sock = cluster.namespace(CONTROL_PLANE).socket(socket.AF_INET, socket.SOCK_STREAM)
        sock.settimeout(PATIENCE)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.connect(("10.99.0.1", 6443))
        self.connection = http.client.HTTPConnection("10.99.0.1", 6443)
        self.connection.auto_open = False  # a new connection would start from the machine's own network
        self.connection.sock = context.wrap_socket(sock, server_hostname="10.99.0.1")

    def post(self, path, document):
        self.connection.request("POST", path, json.dumps(document), {"Content-Type": "application/json"})
        response = self.connection.getresponse()
        return response.status, json.load(response)

    def refusal(self, document):
        """Why a dry run fails, or None. The client asks for no help with unknown fields."""
        group = "/api/v1" if document["apiVersion"] == "v1" else f"/apis/{document['apiVersion']}"
        scope = f"/namespaces/{namespace}" if (namespace := document["metadata"].get("namespace")) else ""
        plural = PLURALS.get(document["kind"], f"{document['kind'].lower()}s")
        status, answer = self.post(f"{group}{scope}/{plural}?dryRun=All&fieldValidation=Ignore", document)
        assert status in (201, 422), answer
        return None if status == 201 else answer["message"]

    def may(self, user, verb, resource, namespace="", name=""):
        """The resource is written as plural.group/subresource."""
        resource, _, subresource = resource.partition("/")
        resource, _, group = resource.partition(".")
        asked = {"verb": verb, "group": group, "resource": resource, "subresource": subresource}
        spec = {"user": user, "resourceAttributes": asked | {"namespace": namespace, "name": name}}
        _, answer = self.post("/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec})
        return answer["status"]["allowed"]


@pytest.fixture(scope="module")
def cluster():
    require_cluster()
    with Cluster(nodes=()) as cluster:
        # What admission would refuse has to be there first.
        cluster.apply(m.namespace("a"), m.namespace("misspelt", "on"), m.namespace("doomed", "on"))
        install(cluster)
        yield cluster


@pytest.fixture(scope="module")
def api(cluster):
    api = Api(cluster)
    with closing(api.connection):
        await_admission(api)
        # This takes five seconds, so it starts long before the test that waits for it.
        cluster.kubectl("delete", "namespace", "doomed", "--wait=false")
        yield api


def install(cluster):
    cluster.helm("install", "watchword", CHART, "-n", "watchword", "--create-namespace")
    cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")


def await_admission(api):
    policies = m.identity_policy("a/p", x=1), m.cluster_identity_policy("p", x=1)
    for bad in (m.namespace("new", "on"), *policies, partner() | {"x": 1}):
        eventually(lambda bad=bad: api.refusal(bad))


@pytest.mark.parametrize(("document", "field"), [(each, field) for each, field, _ in ERRORS if is_ours(each)])
def test_what_the_reader_refuses_is_refused(api, document, field):
    refusal = api.refusal(document)
    assert refusal
    assert isinstance(field, int) or field in refusal


def test_what_the_reader_accepts_is_accepted(api):
    examples = [each.document for each in Manifests([str(m.ROOT / "examples/shop")]).checked()]
    examples = list(filter(is_ours, examples))
    assert examples
    for document in map(in_namespace_a, examples + random_policies(20)):
        assert read_document(document).problems == []
        assert api.refusal(document) is None


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        (ip(), ip() | {"ingress": []}),
        (m.identity_policy("a/p"), ip() | {"spec": None}),
        (m.identity_policy("a/p", subject={}), m.identity_policy("a/p", subject=None)),
        (m.identity_policy("a/p", ingress=None), m.identity_policy("a/p", subject={"serviceAccounts": None})),
        (m.identity_policy("a/p", isolate=["Egress", "Egress"]), m.identity_policy("a/p", isolate=["egress"])),
        (ip(name=None), ip(exceptFrom=None)),
        (ip(exceptFrom=[m.ANYONE]), ip(exceptTo=[m.ANYONE])),
        (ip(action="Deny", allowPlaintext=False), ip(allowPlaintext="true")),
        tuple(m.identity_policy("a/p", egress=[m.egress("Allow", m.ANYONE, allowPlaintext=x)]) for x in (False, True)),
        (peer(namespace="a", group=None), peer(namespace="a", grup="Nodes")),
        (peer(namespace="a.b-c"), peer(namespace="Shop")),
        (peer(cidr="10.1.2.3/8"), peer(cidr="10.1.2.3")),
        (peer(cidr="FD00::1/64"), peer(cidr="010.0.0.0/8")),
        (peer(spiffeID="spiffe://a/.../.b"), peer(spiffeID="spiffe://a/../b")),
        (peer(spiffeID="spiffe://a/B_"), peer(spiffeID="spiffe://a/b/")),
        (to_name("API.Example.com."), to_name("api.example.com..")),
        (to_name("*.example.com"), to_name("api.*.example.com")),
        (to_name("_sip.example.com"), to_name("*example.com")),
        (to_name("a.b"), to_name("localhost")),
        (to_name("*.co.uk"), to_name("*.com")),
        (to_name("xn--bcher-kva.example"), to_name("bücher.example")),
        (to_name("192.0.2.1.example"), to_name("192.0.2.1")),
        (to_name("a" * 63 + ".example"), to_name("a" * 64 + ".example")),
        (to_name("a." * 127), to_name("a." * 126 + "aa")),
        (port(), port(port=None)),
        (port(port=65535), port(port=65536)),
        (port(port=1), port(port=0)),
        (port(port="8-a"), port(port="80")),
        (port(port=5, endPort=5), port(port=5, endPort=4)),
        (port(except_=[80]), port(endPort=80)),
        (port(port="http"), port(port="http", except_=[80])),
        (port(port=5, endPort=None), port(port="http", endPort=80)),
        (port(port=5, endPort=7, except_=[5, 7, 7]), port(port=5, endPort=7, except_=[7, 5, 6])),
        (port(port=5, endPort=6, except_=[6, 6]), port(port=5, endPort=6, except_=None)),
        (domain(), domain(network="10.0.0.0/8")),
        (domain(networks=["10.1.2.3/8", "FD00::1/64"]), domain(networks=["10.1.2.3"])),
        (domain(networks=["10.0.0.0/8"] * 1000), domain(networks=["10.0.0.0/8"] * 1001)),
        (domain(), domain(networks=[])),
        (domain(), domain(networks=None)),
        (domain(ambient=False), domain(ambient=False, networks=None)),
        (domain(ambient=None), domain(ambient="false")),
        (domain(), domain(bundle=None)),
        (domain(bundle=json.dumps(to_key_set([ROOT], 1))), domain(bundle=to_key_set([ROOT], 1))),
        (domain(), domain(bundle="bundle.pem")),
        (domain(bundle=to_pem([ROOT] * 200)), domain(bundle=to_pem([ROOT] * 2)[:-40])),
    ],
)
def test_both_draw_the_line_in_the_same_place(api, good, bad):
    assert (read_document(good).problems, api.refusal(good)) == ([], None)
    assert read_document(bad).problems
    assert api.refusal(bad)


def test_a_domain_name_is_refused_with_the_reason_wherever_no_egress_rule_allows_it(api):
    name = {"domainName": "api.example.com"}
    for make in (partial(m.identity_policy, "a/p"), partial(m.cluster_identity_policy, "p")):
        assert api.refusal(make(egress=[m.egress("Allow", name)])) is None
        for rules in (
            {"egress": [m.egress("Deny", m.ANYONE, name)]},
            {"egress": [m.egress("Allow", m.ANYONE, exceptTo=[name])]},
            {"egress": [m.egress("Deny", m.ANYONE, exceptTo=[name])]},
            {"ingress": [m.ingress("Allow", name)]},
            {"ingress": [m.ingress("Deny", m.ANYONE, exceptFrom=[name])]},
        ):
            assert f"domainName {ONLY_FOR_EGRESS_ALLOW}" in api.refusal(make(**rules))
    assert "exactly one of" in api.refusal(m.identity_policy("a/p", egress=[m.egress("Allow", name | m.ANYONE)]))


def test_the_local_trust_domain_is_refused_and_so_is_a_key_which_is_not_repeated(api):
    assert "set sharedTrustDomain" in api.refusal(partner(name="cluster.local"))
    assert "spec.ambient is only for the local trust domain" in api.refusal(domain(ambient=True))
    refusal = api.refusal(domain(bundle=CertificateAuthority.generate(PARTNER).to_pem().decode()))
    assert ("holds a private key" in refusal, "BEGIN" in refusal) == (True, False)


def test_admission_refuses_just_the_bundle_endpoints_that_the_reader_does(api):
    assert [api.refusal(document) for document in GOOD_ENDPOINTS] == [None] * len(GOOD_ENDPOINTS)
    for document, field in BAD_ENDPOINTS:
        refusal = api.refusal(document) or ""
        assert (field in refusal, "PRIVATE KEY" in refusal) == (True, False), document


def test_both_agree_on_damaged_policies(api):
    rng, verdicts = random.Random(1), []
    oddities = [None, "", "x", "X", "a/b", 0, 81, 1.5, True, False, [], [None], [{}], ["x"], [81], {}, {"x": None}]
    for document in map(in_namespace_a, random_policies(12)):
        for _ in range(8):
            damaged = copy.deepcopy(document)
            place, key = damaged, "spec"
            while isinstance(place[key], dict | list) and place[key] and rng.random() < 0.85:
                place = place[key]
                key = rng.choice(list(place) if isinstance(place, dict) else range(len(place)))
            place[key] = rng.choice(oddities)
            verdicts.append(bool(read_document(damaged).problems))
            assert bool(api.refusal(damaged)) == verdicts[-1], damaged
    assert verdicts.count(True) > 200
    assert verdicts.count(False) > 10


def test_the_longest_lists_fit_the_api_servers_budget(api):
    ports = [{"port": 1, "endPort": 1000, "except": [2]}] * 10
    many_rules = ip()["spec"]["ingress"][0] | {"from": [m.account("a/b")] * MOST, "ports": ports}
    long_lists = ip(ports=[{"port": 1, "endPort": 1000, "except": list(range(1, MOST + 1))}] * MOST)
    assert api.refusal(m.identity_policy("a/p", ingress=[many_rules] * MOST)) is None
    assert api.refusal(long_lists) is None
    many_names = m.egress("Allow", *[{"domainName": "*.bucket.s3.eu-central-1.example.com"}] * MOST, ports=ports)
    assert api.refusal(m.identity_policy("a/p", egress=[many_names] * MOST)) is None
    assert "at most 100" in api.refusal(m.identity_policy("a/p", ingress=ip()["spec"]["ingress"] * (MOST + 1)))


@pytest.mark.parametrize("kind", PLURALS)
def test_the_schemas_have_the_readers_fields(cluster, monkeypatch, kind):
    def fill(schema, path):
        """A value with every field, noting each object's fields on the way."""
        if "items" in schema:
            return [fill(schema["items"], (*path, 0))]
        if "properties" not in schema:
            return "x"
        in_schema[path] = set(schema["properties"])
        assert schema["x-kubernetes-preserve-unknown-fields"]
        assert all(each["description"] for each in schema["properties"].values())
        return {key: fill(each, (*path, key)) for key, each in schema["properties"].items()}

    def note(field, *known):
        if field.path[:1] == ("spec",):
            in_reader[field.path] = set(known)
        return field

    in_schema, in_reader = {}, {}
    [version] = cluster.get("crd", f"{PLURALS[kind]}.watchword.dev")["spec"]["versions"]
    spec = fill(version["schema"]["openAPIV3Schema"]["properties"]["spec"], ("spec",))
    monkeypatch.setattr(Field, "mapping", note)
    # Where the reader would take just one of several fields, it is led to each that has fields of its own.
    for choice in ("serviceAccount", "service", "serviceAccounts"):
        monkeypatch.setattr(Field, "chosen", lambda _, *keys, choice=choice: choice if choice in keys else None)
        read_document(m.document("watchword.dev/v1alpha1", kind, "a/p", spec=spec))
    assert in_reader == in_schema


def test_an_edit_is_checked_as_a_new_policy_is(cluster, api):
    cluster.apply(m.identity_policy("a/edited"))
    patch = ("patch", "idp", "edited", "-n", "a", "--type=merge", "-p")
    cluster.kubectl(*patch, '{"spec": {"isolate": ["Ingress"]}}')
    refused = cluster.kubectl(*patch, '{"spec": {"isolat": ["Egress"]}}', check=False)
    assert "unknown field isolat in spec" in refused.stderr


def test_kubectl_apply_cannot_turn_no_value_into_all(cluster, api):
    def apply(accounts):
        policy = m.identity_policy("a/applied", subject={"serviceAccounts": accounts})
        return cluster.kubectl("apply", "-f", "-", stdin=json.dumps(policy), check=False)

    assert "has no value" in apply(None).stderr
    assert apply(["db"]).returncode == 0
    assert "has no value" in apply(None).stderr
    assert apply(["web"]).returncode == 0


def test_kubectl_explains_a_field(cluster):
    assert "Ports to leave out" in cluster.kubectl("explain", "identitypolicies.spec.ingress.ports.except").stdout


def test_the_issuers_conditions_show_in_the_table(cluster, api):
    cluster.apply(m.identity_policy("a/shown"))
    for kind, status in (("Accepted", "True"), ("ReferencesResolved", "False")):
        condition = {"type": kind, "status": status, "reason": "Test", "message": ""}
        condition["lastTransitionTime"] = "2025-01-01T00:00:00Z"
        update = m.document("watchword.dev/v1alpha1", "IdentityPolicy", "a/shown", status={"conditions": [condition]})
        # A manager for each, so that the second would replace the first if the list were not merged by type.
        apply = ("apply", "--server-side", "--subresource=status", f"--field-manager={kind}", "-f", "-")
        cluster.kubectl(*apply, stdin=json.dumps(update))
    row = cluster.kubectl("get", "idp", "shown", "-n", "a", "--no-headers").stdout.split()
    assert row[:4] == ["shown", "Enforce", "True", "False"]
    assert api.may(ISSUER, "patch", "identitypolicies.watchword.dev/status", "a")
    assert not api.may(ISSUER, "patch", "identitypolicies.watchword.dev", "a")


@pytest.mark.parametrize("make", [m.namespace, lambda name, mesh: m.service_account(f"a/{name}", mesh)])
def test_the_mesh_label_takes_three_values(api, make):
    for value in ("disabled", "audit", "enforce"):
        assert api.refusal(make("new", value)) is None
    for value in ("Enforce", "true", ""):
        document = make("new", "audit")
        document["metadata"]["labels"][MESH] = value
        assert "write disabled, audit or enforce" in api.refusal(document)


def test_an_old_bad_label_can_be_corrected_or_deleted(cluster, api):
    label = ("label", "--overwrite", "namespace", "misspelt")
    cluster.kubectl(*label, "team=red")
    assert "write disabled" in cluster.kubectl(*label, f"{MESH}=off", check=False).stderr
    cluster.kubectl(*label, f"{MESH}-", "--dry-run=server")
    cluster.kubectl(*label, f"{MESH}=audit")
    assert "write disabled" in cluster.kubectl(*label, f"{MESH}=on", check=False).stderr
    cluster.kubectl("wait", "--for=delete", "namespace/doomed", "--timeout=60s")


def test_a_namespaces_users_write_only_its_own_policies(cluster, api):
    policies, cluster_policies, domains = (f"{plural}.watchword.dev" for plural in PLURALS.values())
    for role in ("admin", "edit", "view"):
        cluster.kubectl("create", "rolebinding", role, "-n", "a", f"--clusterrole={role}", f"--user={role}")
        eventually(lambda role=role: api.may(role, "list", policies, "a"))
    # Even bound for the whole cluster, admin must not reach the cluster's policies.
    cluster.kubectl("create", "clusterrolebinding", "everywhere", "--clusterrole=admin", "--user=everywhere")
    eventually(lambda: api.may("everywhere", "create", policies, "default"))
    assert api.may("everywhere", "list", domains)
    for verb in ("create", "update", "patch", "delete"):
        assert not api.may("view", verb, policies, "a")
        assert not api.may("everywhere", verb, cluster_policies)
        assert not any(api.may(user, verb, domains) for user in ("everywhere", AGENT, ISSUER))
        for user in ("admin", "edit"):
            assert api.may(user, verb, policies, "a")
            assert not api.may(user, verb, policies, "default")
            assert not api.may(user, verb, f"{policies}/status", "a")
            assert not api.may(user, verb, cluster_policies)


def test_only_the_issuer_writes_the_flow_record_and_a_tenant_reads_only_their_own(cluster, api):
    reports, *kinds = (f"{plural}.watchword.dev" for plural in ("flowreports", "flowrecords", "namespacereports"))
    for role in ("admin", "view"):
        user = f"flows-{role}"
        cluster.kubectl("create", "rolebinding", user, "-n", "a", f"--clusterrole={role}", f"--user={user}")
        eventually(lambda user=user: all(api.may(user, "list", kind, "a") for kind in kinds))
        assert not any(api.may(user, "list", kind, other) for kind in kinds for other in ("default", "watchword"))
        assert not api.may(user, "list", reports)
    for kind in kinds:
        assert api.may(ISSUER, "create", kind, "a")
        for verb in ("create", "update", "patch", "delete", "deletecollection"):
            assert not any(api.may(user, verb, kind, "a") for user in ("flows-admin", AGENT))
    assert (api.may(AGENT, "update", reports), api.may(ISSUER, "update", reports)) == (True, False)
    assert api.may(ISSUER, "patch", f"{reports}/status")
    assert not any(api.may(AGENT, verb, f"{reports}/status") for verb in ("patch", "update"))


def test_only_the_issuer_reads_the_ca_and_signs(api):
    assert api.may(AGENT, "watch", "configmaps", "watchword", "watchword-trust-bundle")
    assert not api.may(AGENT, "watch", "configmaps", "watchword")
    assert api.may(ISSUER, "get", "secrets", "watchword", "watchword-ca")
    assert not api.may(ISSUER, "get", "secrets", "watchword", "another")
    for verb in ("get", "list", "watch"):
        assert not api.may(AGENT, verb, "secrets", "watchword", "watchword-ca")
        assert not api.may(AGENT, verb, "secrets", "watchword", "watchword-ca-rotation")
        assert not api.may(AGENT, verb, "secrets", "a")
    for name in ("watchword-trust-bundle", "watchword-ca-status"):
        assert api.may(ISSUER, "update", "configmaps", "watchword", name)
        assert not api.may(AGENT, "update", "configmaps", "watchword", name)
    for verb in ("approve", "sign"):
        assert api.may(ISSUER, verb, "signers.certificates.k8s.io", name="watchword.dev/workload")
        assert not api.may(ISSUER, verb, "signers.certificates.k8s.io", name="kubernetes.io/kube-apiserver-client")
        assert not api.may(AGENT, verb, "signers.certificates.k8s.io", name="watchword.dev/workload")


def test_the_crds_are_upgraded_kept_and_adopted(cluster, api, tmp_path):
    def shows(column):
        return column in cluster.kubectl("get", "idp", "kept", "-n", "a").stdout

    cluster.apply(m.identity_policy("a/kept"))
    newer = shutil.copytree(CHART, tmp_path / "chart")
    crds = newer / "templates/crds.yaml"
    crds.write_text(crds.read_text().replace("name: Mode", "name: Renamed"))
    cluster.helm("upgrade", "watchword", newer, "-n", "watchword")
    eventually(lambda: shows("RENAMED"))

    cluster.helm("uninstall", "watchword", "-n", "watchword", "--no-hooks")  # no node could run the hook
    assert cluster.get("daemonsets", "-n", "watchword")["items"] == []
    assert shows("RENAMED")

    install(cluster)
    await_admission(api)
    eventually(lambda: shows("MODE"))
