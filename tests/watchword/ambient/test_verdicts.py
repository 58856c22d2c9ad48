"""`explain`, `verify`, `matrix` and `diff` beside another mesh."""

import itertools
import json
from pathlib import Path

import pytest

from policy.objects import Pod
from tests import manifests as m
from tests.federated import local_domain
from tests.watchword.ambient.meshes import CACHE, DB, HBONE_PORT, JOB, WEB, allow, meshes
from tests.watchword.analysis.matrix.test_against_decide import covering
from watchword.analysis.placement import manifest_of
from watchword.analysis.snapshot import Snapshot
from watchword.sources.installation import Installation

DOMAIN = local_domain()
ELSEWHERE = local_domain("198.51.100.0/24", ambient=False)
LOCAL = "spiffe://cluster.local"


@pytest.fixture
def run(watchword):
    def run(line, *documents):
        command, *arguments = line.split()
        return watchword(command, "-f", "-", *arguments, stdin=json.dumps(documents))

    return run


@pytest.fixture
def explained(run):
    return lambda line, *documents: json.loads(run(f"explain {line} -o json", *documents).stdout)


def outcome(found):
    return found["verdict"], found["mtls"], found["ambient"]


@pytest.mark.parametrize(
    ("namespace", "options", "ambient"),
    [
        (m.AMBIENT, {}, True),
        ({}, m.AMBIENT, True),
        ({}, {}, False),
        (m.AMBIENT, m.NOT_AMBIENT, False),
        (m.AMBIENT, {"host": True}, False),
        (m.AMBIENT, {"sidecar.istio.io/inject": "true"}, False),
        (m.AMBIENT | {"istio-injection": "enabled"}, {}, False),
        (m.AMBIENT | {"istio-injection": "enabled"}, {"sidecar.istio.io/inject": "false"}, True),
    ],
)
def test_a_pod_that_does_not_run_yet_is_ambient_if_istio_will_take_it(namespace, options, ambient):
    waiting = m.controller("old/db", **options), m.pod("old/bare", **options)
    documents = m.namespace("old", **namespace), *waiting, m.pod("old/running", "node-a", "10.244.1.99", **options)
    snapshot = Snapshot([manifest_of(each) for each in documents], Installation())
    found = {pod.ref.name: pod.istio_redirected for pod in snapshot.cluster.every(Pod)}
    assert found == {"db-stand-in-0": ambient, "bare": ambient, "running": False}
    assert "redirection" not in json.dumps([document for _, document in snapshot.manifests])  # which a lab is given


def test_a_templates_own_annotation_counts(explained):
    tenant = m.controller("tenant/app")
    assert explained(f"{WEB} tenant/deploy/app 80", *meshes(), DOMAIN, tenant)["ambient"] is None
    tenant["spec"]["template"] = m.annotated(tenant["spec"]["template"])
    assert explained(f"{WEB} tenant/deploy/app 80", *meshes(), DOMAIN, tenant)["ambient"] == "hbone"


def test_enrolled_and_ambient_pods_are_decided_at_the_true_port_by_certificate(run, explained):
    world = *meshes("enforce", "enforce"), allow("new/web", "old/db", 8080), allow("old/db", "new/web", 5432)
    for line in (f"{DB} {WEB} 8080", f"{WEB} {DB} 5432"):
        assert outcome(explained(line, *world, DOMAIN)) == ("allow", True, "hbone")
    for line in (f"{DB} {WEB} 8081", f"{WEB} {DB} 5433", f"{CACHE} {WEB} 8080", f"{JOB} {DB} 5432"):
        found = explained(line, *world, DOMAIN)
        assert outcome(found) == ("deny", True, "hbone")
        assert "allowPlaintext" not in found["remedy"]["yaml"]
        assert explained(line, *world, DOMAIN, *found["remedy"]["policies"])["verdict"] == "allow"
    assert "Tunnel label: " in run(f"explain {DB} {WEB} 8080", *world, DOMAIN).stdout
    assert outcome(explained(f"{DB} {WEB} 8080", *world)) == ("deny", False, None)
    assert "Not covered: " in run(f"explain {DB} {WEB} 8080", *world).stdout


@pytest.mark.parametrize("domain", [[DOMAIN], []], ids=["covered", "not covered"])
def test_between_ambient_pods_only_the_hbone_port_is_decided(run, explained, domain):
    world, line = [*meshes(old="enforce"), *domain], f"{CACHE} {DB} 5432"
    true_port = allow("old/db", "old/cache", 5432)
    found = explained(line, *world, true_port)
    assert (outcome(found), found["port"], found["allowedUnderMtls"]) == (("deny", False, "ztunnel"), 5432, True)
    assert "blocked at port 15008 on ingress" in run(f"explain {line}", *world, true_port).stdout
    [remedy] = found["remedy"]["policies"]
    assert remedy["spec"]["ingress"][0]["ports"] == [{"protocol": "TCP", "port": HBONE_PORT}]
    assert "every TCP port" in found["remedy"]["alsoCovers"][0]
    assert outcome(explained(f"{CACHE} {DB} 22", *world, remedy)) == ("allow", False, "ztunnel")
    assert outcome(explained(f"{line}/UDP", *world, remedy)) == ("deny", False, None)

    table = run(f"matrix --from {CACHE} --to {DB}", *world, remedy).stdout
    assert table.split("\n")[2].split() == [CACHE, DB, "all", "TCP", "Istio", "-"]
    assert "only port 15008 is decided" in table
    assert run(f"matrix --from {CACHE} --to {DB}", *world, true_port).stdout == "No connection is allowed.\n"


@pytest.mark.parametrize(("source", "destination"), [(WEB, JOB), (WEB, DB), (DB, WEB)])
def test_an_ambient_domain_keeps_the_hbone_port_from_applications(explained, source, destination):
    line = f"{source} {destination} {HBONE_PORT}"
    assert explained(line, *meshes())["verdict"] == "allow"
    found = explained(line, *meshes(), DOMAIN)
    assert (outcome(found), found["remedy"]["policies"]) == (("deny", True, "reserved-port"), [])
    assert [each["kind"] for each in found["remedy"]["mustChange"]] == ["TrustDomain"]


def test_an_ambient_domain_with_no_root_lets_no_hbone_through(explained):
    rootless = DOMAIN | {"spec": {"ambient": True, "bundle": '{"keys": []}'}}
    assert outcome(explained(f"{WEB} {DB} 80", *meshes(), rootless)) == ("deny", True, "no-root")
    assert explained(f"{CACHE} {DB} 80", *meshes(), rootless)["verdict"] == "allow"


@pytest.mark.parametrize("line", [f"{WEB} old/own 80", f"old/own {WEB} 80", f"old/own {DB} 80", f"{DB} old/own 80"])
def test_a_pod_that_opts_out_of_ztunnel_under_our_label_has_no_tcp_with_either_mesh(explained, line):
    own, gateway = (m.pod("old/own", **m.NOT_AMBIENT, **more) for more in ({}, {"sidecar.istio.io/inject": "true"}))
    assert outcome(explained(line, *meshes(), DOMAIN, own)) == ("allow", False, None)
    found = explained(line, *meshes(old="audit"), DOMAIN, own)
    assert (found["verdict"], found["ambient"]) == ("deny", "opted-out")
    assert explained(line, *meshes(old="audit"), DOMAIN, gateway)["verdict"] == "allow"


def test_ztunnel_sends_plaintext_to_a_load_balancer(explained):
    service = m.service("new/web", {"app": "web"}, [{"port": 80, "targetPort": 8080}], externalIPs=["203.0.113.9"])
    world = *meshes(), DOMAIN, service
    assert explained(f"{DB} new/svc/web 80", *world)["verdict"] == "allow"
    assert explained(f"{JOB} 203.0.113.9 80", *world)["verdict"] == "allow"
    found = explained(f"{DB} 203.0.113.9 80", *world)
    assert (found["verdict"], found["ambient"]) == ("deny", "translated")


def test_pods_that_are_given_to_linkerd_go_by_address_and_keep_their_default_deny(run, explained):
    linkerd = m.annotated(m.namespace("theirs", "enforce"), {"linkerd.io/inject": "enabled"})
    world, line = (*meshes(), DOMAIN, linkerd, m.pod("theirs/api")), f"{WEB} theirs/api 80"
    assert outcome(explained(line, *world)) == ("deny", False, None)
    assert outcome(explained(line, *world, allow("theirs/api", "new/web", 80))) == ("allow", False, None)
    assert (
        "Not enrolled: the Namespace of theirs/api gives its pods to Linkerd" in run(f"explain {line}", *world).stdout
    )
    ends = json.loads(run("matrix -o json", *world).stdout)["ends"]
    assert {end["namespace"]: end["otherMesh"] for end in ends if "namespace" in end} == {
        "new": None,
        "old": "Istio (ambient)",
        "theirs": "Linkerd",
    }


def test_verify_checks_the_verdict_that_is_enforced(run):
    rows = [f"{CACHE} {DB} TCP 5432 allow", f"{WEB} {DB} TCP 5432 deny", f"{DB} {WEB} TCP 8080 allow yes"]
    Path("expect.tsv").write_text("\n".join(["from to protocol port verdict mtls", *rows]))
    world = *meshes(old="enforce"), DOMAIN
    result = run("verify --expect expect.tsv", *world, allow("old/db", "old/cache", 5432))
    assert (result.exit_code, "1 mismatch" in result.stdout, "(at port 15008" in result.stdout) == (1, True, True)
    assert run("verify --expect expect.tsv", *world, allow("old/db", "old/cache", HBONE_PORT)).exit_code == 0


def test_diff_follows_running_pods_into_and_out_of_istios_mesh(run):
    def changes(before, after, *pods):
        Path("new.json").write_text(json.dumps(after))
        result = run(
            "diff --overlay --to new.json -o json",
            before,
            *pods,
            allow("old/db", "old/cache", 5432, isolate=["Ingress"]),
        )
        found = json.loads(result.stdout)["changes"]
        return [(each["change"], each["from"], each["ports"][0]["first"], each["ambient"]) for each in found]

    pods = [m.pod("old/db", "node-a", "10.244.1.10"), m.pod("old/cache", "node-a", "10.244.1.11")]
    plain, ambient = m.namespace("old"), m.namespace("old", **m.AMBIENT)
    assert changes(plain, ambient, *pods) == [("closes", ["old/cache"], 5432, {"before": None, "after": "ztunnel"})]
    running = list(map(m.annotated, pods))
    assert changes(ambient, plain, *running) == [("opens", ["old/cache"], 5432, {"before": "ztunnel", "after": None})]
    assert changes(ambient, ambient, *running) == []


def test_a_local_identity_may_be_in_another_cluster_too(run, explained):
    world = *meshes("enforce"), allow("new/web", "new/job", 8080)
    here, there = f"{LOCAL}/ns/new/sa/job", f"{LOCAL}/ns/far/sa/job"
    assert run(f"explain {there} {WEB} 8080", *world).exit_code == 2
    assert explained(f"{there} {WEB} 8080", *world, ELSEWHERE)["verdict"] == "deny"
    outcomes = explained(f"{here} {LOCAL}/ns/new/sa/web 8080", *world, ELSEWHERE)["outcomes"]
    assert [(each["ends"]["from"], each["ends"]["to"], each["verdict"]) for each in outcomes] == [
        (JOB, WEB, "allow"),
        (JOB, f"{LOCAL}/ns/new/sa/web", "allow"),
        (here, WEB, "allow"),
    ]
    assert outcome(explained(f"{here}@198.51.100.7 {WEB} 8080", *world, ELSEWHERE)) == ("allow", True, None)
    assert run(f"explain {here}@203.0.113.7 {WEB} 8080", *world, ELSEWHERE).exit_code == 2


def test_the_matrix_tells_another_clusters_identities_apart_as_rules_do(run, explained):
    rules = [
        m.ingress("Allow", {"namespace": "far"}, ports=[{"port": 1}]),
        m.ingress("Allow", m.account("far/job"), ports=[{"port": 2}]),
    ]
    sent = [m.egress("Allow", m.account("far/db"))]
    policy = m.identity_policy("new/p", isolate=["Egress"], ingress=rules, egress=sent)
    world = *meshes("enforce"), ELSEWHERE, policy

    def reached(name):
        found = json.loads(run(f"matrix --from {LOCAL}{name} --to {WEB} -o json", *world).stdout)["connections"]
        return {(source.removeprefix(LOCAL), each["ports"][0]["first"]) for each in found for source in each["from"]}

    assert reached("/ns/far/sa/job") == {("/ns/far/sa/job", 1), ("/ns/far/sa/job", 2)}
    assert reached("/ns/far/sa/unnamed") == {("/ns/far/sa/(other)", 1)}
    assert reached("/ns/unnamed/sa/job") == set()
    outcomes = explained(f"{WEB} 198.51.100.7 80", *world)["outcomes"]
    assert [(each["verdict"], each["servers"]) for each in outcomes] == [
        ("deny", [f"{LOCAL}/(other)"]),
        ("allow", [f"{LOCAL}/ns/far/sa/db"]),
    ]


@pytest.mark.parametrize("domain", [[DOMAIN], []], ids=["covered", "not covered"])
def test_the_matrix_tells_apart_pods_that_differ_only_in_their_proxy(run, explained, domain):
    pods = {
        "old/a": {},
        "old/b": {},
        "old/own": m.NOT_AMBIENT,
        "old/rest": {"sidecar.istio.io/inject": "true"},
        "new/a": {},
    }
    made = (m.pod(name, **labels) for name, labels in pods.items())
    world = m.namespace("new", "audit"), m.namespace("old", "audit", **m.AMBIENT), *made, *domain
    found = json.loads(run("matrix -o json", *world).stdout)["connections"]
    for source, destination in itertools.permutations(pods, 2):
        listed = covering(found, {name: name for name in pods}, source, destination, 4, "TCP", 80)
        verdict, *how = outcome(explained(f"{source} {destination} 80", *world))
        assert [[each["mtls"], each["ambient"]] for each in listed] == [how] * (verdict == "allow")
