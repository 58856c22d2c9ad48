"""Enrolled pods and Istio's ambient pods in one cluster, with one trust domain."""

import socket

import pytest

from identity.authority import CertificateAuthority
from proxy.capture.marks import Mark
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
    own_authority,
    reaches,
    serve_echo,
)
from tests.lab.site import SILENCE, eventually, is_cut, leaked, sites
from tests.platforms import every_platform

WEB, JOB = "new/web", "new/job"  # enrolled
DB, CACHE = "old/db", "old/cache"  # ambient
IMPOSTOR = "old/impostor"  # ambient, but ztunnel shows the database's certificate for it
TENANT = "tenant/app"  # has the annotation, and no ztunnel
SERVICE, OTHER_SERVICE, HBONE_PORT = "10.96.0.20", "10.96.0.30", 15008


class Meshes:
    def __init__(self, site, folder):
        self.site = site
        self.authority = own_authority(site)
        self.apply()
        pods = [WEB, JOB, DB, CACHE, IMPOSTOR]
        Istio(site, self.authority, folder, pods, {IMPOSTOR: "db"}).take(DB, CACHE, IMPOSTOR)
        for pod in pods:
            serve_echo(site, pod, 8080, 9090)
        serve_echo(site, TENANT, 8080, HBONE_PORT)

    def apply(self, *policies, new="audit", old=None, domain=None, tenant=annotated, tenants_namespace=None):
        self.site.apply(
            *NODES,
            *(m.namespace("new", new), m.namespace("old", old, **AMBIENT), tenants_namespace or m.namespace("tenant")),
            *(m.pod(WEB, "node-a", "10.244.1.10"), m.pod(JOB, "node-b", "10.244.2.10")),
            annotated(m.pod(DB, "node-b", "10.244.2.20")),
            annotated(m.pod(CACHE, "node-a", "10.244.1.20")),
            annotated(m.pod(IMPOSTOR, "node-b", "10.244.2.21")),
            tenant(m.pod(TENANT, "node-b", "10.244.2.30")),
            m.service("old/db", {"app": "db"}, [{"port": 80, "targetPort": 8080}], clusterIP=SERVICE),
            *([ambient_domain(self.authority)] if domain is None else domain),
            *policies,
        )


@pytest.fixture(
    scope="module",
    params=[
        pytest.param({}, id="node table"),
        pytest.param({"datapath": "redirect"}, id="pod tables", marks=every_platform),
        pytest.param({"relays": ("python", "python")}, id="Python relay", marks=every_platform),
    ],
)
def meshes(request, tmp_path_factory):
    with sites() as start:
        yield Meshes(start(**request.param), tmp_path_factory.mktemp("istio"))


def allow(name, peer, port=8080, **spec):
    return m.identity_policy(name, ingress=[m.ingress("Allow", m.account(peer), ports=[{"port": port}])], **spec)


def on_port(port):
    return [{"ports": [{"port": port}]}]


def test_each_side_proves_its_identity_and_nothing_goes_in_the_clear(meshes):
    site = meshes.site
    meshes.apply(allow("new/in", DB), allow("old/in", WEB), new="enforce", old="enforce")
    taps = [site.tap(node) for node in ("node-a", "node-b")]
    assert reaches(site, DB, WEB)
    assert reaches(site, DB, JOB)
    assert reaches(site, WEB, DB)
    assert reaches(site, WEB, CACHE)
    assert reaches(site, WEB, SERVICE, 80)
    assert not leaked(*taps)
    assert is_blocked(site, CACHE, WEB)
    assert is_blocked(site, DB, WEB, 9090)
    assert site.dial(JOB, DB, 8080) == site.dial(WEB, DB, 9090) == "refused"

    def is_logged(direction, source, destination, port, verdict):
        lines = site.logs("connection", direction=direction, verdict=verdict, mtls=True)
        ends = ((line["source"]["pod"], line["destination"]["pod"], line["destination"]["port"]) for line in lines)
        return (source, destination, port) in ends

    assert all(is_logged(direction, WEB, DB, 8080, "allow") for direction in ("egress", "ingress"))
    assert all(is_logged(direction, DB, WEB, 8080, "allow") for direction in ("egress", "ingress"))
    assert is_logged("ingress", WEB, DB, 9090, "deny")
    assert is_logged("ingress", CACHE, WEB, 8080, "deny")


@pytest.mark.parametrize(("source", "destination"), [(WEB, DB), (DB, WEB)])
@pytest.mark.parametrize("direction", ["ingress", "egress"])
def test_a_network_policy_at_either_end_applies_to_the_true_port(meshes, source, destination, direction):
    site, subject = meshes.site, destination if direction == "ingress" else source

    def only(port):
        name = subject.partition("/")[2]
        return m.network_policy(subject, name, policyTypes=[direction.title()], **{direction: on_port(port)})

    meshes.apply(only(8080))
    connection = opened(site, source, destination)
    assert connection
    assert is_blocked(site, source, destination, 9090)
    meshes.apply(only(9090))
    assert not echoes(connection)
    assert reaches(site, source, destination, 9090)


def test_an_ambient_pods_audit_findings_name_the_true_port(meshes):
    meshes.apply(old="audit")
    assert reaches(meshes.site, JOB, CACHE, 9090)
    lines = meshes.site.logs("connection", direction="ingress", outcome="connected")
    [line] = (line for line in lines if (line["source"]["pod"], line["destination"]["pod"]) == (JOB, CACHE))
    assert (line["destination"]["port"], line["audit"]["finding"]) == (9090, "would be denied")


def test_between_ambient_pods_policy_sees_only_the_hbone_port(meshes):
    meshes.apply(allow("old/in", CACHE), old="enforce")
    assert is_blocked(meshes.site, CACHE, DB)
    meshes.apply(allow("old/in", CACHE, HBONE_PORT), old="enforce")
    assert reaches(meshes.site, CACHE, DB, 9090)


def test_a_certificate_must_name_the_owner_of_its_address(meshes):
    site = meshes.site
    meshes.apply()
    assert reaches(site, DB, WEB)
    assert is_blocked(site, IMPOSTOR, WEB)
    assert site.dial(WEB, IMPOSTOR, 8080) == "refused"
    wrong = [line for line in site.logs("tunnel failed") if "ns/old/sa/db, and the peer's address" in line["reason"]]
    assert {line["direction"] for line in wrong} == {"ingress", "egress"}


def test_only_the_domains_bundle_vouches_for_ambient_pods(meshes):
    site = meshes.site
    meshes.apply()
    connections = [opened(site, WEB, DB), opened(site, DB, WEB)]
    assert all(connections)
    meshes.apply(domain=[ambient_domain(CertificateAuthority.generate("cluster.local"))])
    assert is_cut(connections[0])
    assert not echoes(connections[1])
    assert is_blocked(site, DB, WEB)
    assert site.dial(WEB, DB, 8080) == "refused"
    assert reaches(site, WEB, JOB)
    meshes.apply()
    assert reaches(site, WEB, DB)
    assert eventually(lambda: reaches(site, DB, WEB))


def test_connections_outlive_an_agent_and_the_next_one_decides_them_again(meshes):
    site = meshes.site
    meshes.apply()
    if not site.relay_pids("node-a"):
        pytest.skip("the Python relay's links end with their agent")
    connections = [opened(site, WEB, DB), opened(site, DB, WEB)]
    site.lab.restart_agent("node-a", kill=True)
    assert reaches(site, WEB, DB)
    assert all(map(echoes, connections))
    only_others = {"ingress": on_port(9090), "egress": on_port(9090)}
    meshes.apply(m.network_policy("old/others", policyTypes=["Ingress", "Egress"], **only_others))
    assert not any(map(echoes, connections))


def test_the_annotation_gets_a_pod_no_plaintext(meshes):
    site = meshes.site
    meshes.apply(tenant=dict)
    tap = site.tap("node-b")
    assert reaches(site, WEB, TENANT)
    assert reaches(site, TENANT, WEB)
    assert leaked(tap)
    meshes.apply()
    assert is_blocked(site, WEB, TENANT)
    assert is_blocked(site, TENANT, WEB)
    assert site.dial(WEB, TENANT, HBONE_PORT) == "refused"
    assert not leaked(tap)
    assert any("must be HBONE" in line["reason"] for line in site.logs("tunnel failed"))


def test_the_annotation_is_no_way_round_a_default_deny(meshes):
    site = meshes.site

    def passes_the_tables(port):
        """Whether an enrolled pod that has got round its own proxy can connect."""
        with site.socket(WEB) as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, Mark.DIRECT)
            client.settimeout(SILENCE)
            return client.connect_ex((str(site.address(TENANT)), port)) == 0

    def deny(namespace, direction):
        return m.cluster_identity_policy("deny", subject={"namespaces": [namespace]}, defaultDeny=[direction])

    meshes.apply(deny("tenant", "Ingress"), allow("tenant/in", WEB))
    assert passes_the_tables(HBONE_PORT)
    assert not passes_the_tables(8080)
    for denial in (deny("tenant", "Ingress"), deny("new", "Egress")):
        meshes.apply(denial)
        assert not passes_the_tables(HBONE_PORT)

    # An admin's Pass for one port leads on to the later steps, in spite of a Deny of the others.
    everyone, one_port = {"from": [{"namespaces": {}}]}, [{"portNumber": {"protocol": "TCP", "port": 8080}}]
    passing = m.admin_policy("pass", 1, ingress=[{"action": "Pass", **everyone, "ports": one_port}])
    admin = passing, m.admin_policy("rest", 2, ingress=[{"action": "Deny", **everyone}])
    meshes.apply(*admin, deny("tenant", "Ingress"), allow("tenant/in", WEB))
    assert passes_the_tables(HBONE_PORT)
    meshes.apply(*admin, deny("tenant", "Ingress"))
    assert not passes_the_tables(HBONE_PORT)


def test_the_annotation_does_not_keep_a_plaintext_connection_from_being_cut(meshes):
    def policy(plaintext):
        return m.identity_policy("new/in", ingress=[m.ingress("Allow", m.account(TENANT), allowPlaintext=plaintext)])

    meshes.apply(policy(True), new="enforce", tenant=dict)
    connection = opened(meshes.site, TENANT, WEB)
    meshes.apply(policy(True), new="enforce")
    assert echoes(connection)
    meshes.apply(policy(False), new="enforce")
    assert is_cut(connection)


@pytest.mark.parametrize(("source", "destination"), [(WEB, TENANT), (TENANT, JOB)])
def test_the_annotation_does_not_pass_an_open_connection_off_as_a_link(meshes, source, destination):
    site = meshes.site
    meshes.apply(tenant=dict)
    if destination == JOB:
        serve_echo(site, JOB, HBONE_PORT)
    connection = opened(site, source, destination, HBONE_PORT)
    assert connection
    meshes.apply(m.network_policy(destination, ingress=on_port(8080)))
    assert is_cut(connection)


@every_platform
def test_the_annotation_does_not_keep_plaintext_to_a_service_from_being_cut(meshes):
    service = m.service(TENANT, {"app": "app"}, [{"port": 80, "targetPort": 8080}], clusterIP=OTHER_SERVICE)
    meshes.apply(service, tenant=dict)
    connection = opened(meshes.site, WEB, OTHER_SERVICE, 80)
    meshes.apply(service)
    assert echoes(connection)
    meshes.apply(service, m.identity_policy("new/out", egress=[m.egress("Deny", {"group": "Plaintext"})]))
    assert is_cut(connection)


@every_platform
def test_a_labelled_pod_with_no_ztunnel_sends_an_ambient_service_no_plaintext(meshes):
    meshes.apply(tenant=dict)
    assert reaches(meshes.site, TENANT, SERVICE, 80)
    meshes.apply(tenants_namespace=m.namespace("tenant", "audit", **AMBIENT))
    assert meshes.site.dial(TENANT, SERVICE, 80, SILENCE) == "silent"


@pytest.mark.parametrize("datapath", ["routed", pytest.param("redirect", marks=every_platform)])
def test_an_enrolled_pod_takes_hbone_from_istios_gateway_and_from_no_other_pod(new_site, tmp_path, datapath):
    """ztunnel plays the gateway's Envoy, which has a label of Istio's and not the annotation."""
    site, gateway, other = new_site(datapath=datapath), "edge/gateway", "edge/other"
    pods = [
        m.pod(WEB, "node-a"),
        m.pod(gateway, "node-b", **{"service.istio.io/canonical-name": "gateway"}),
        m.pod(other, "node-b", account="gateway"),
    ]
    authority = own_authority(site)

    def apply(ingress_port, egress_port):
        egress = m.network_policy("edge/out", policyTypes=["Egress"], egress=on_port(egress_port))
        policies = [ambient_domain(authority), allow("new/in", gateway, ingress_port), egress]
        site.apply(*NODES, m.namespace("new", "enforce"), m.namespace("edge"), *pods, *policies)

    apply(8080, 8080)
    Istio(site, authority, tmp_path, [WEB, gateway, other]).take(gateway, other)
    serve_echo(site, WEB, 8080, 9090)
    connection = opened(site, gateway, WEB)
    assert connection
    assert is_blocked(site, other, WEB)
    apply(9090, 8080)
    assert not echoes(connection)
    assert is_blocked(site, gateway, WEB, 9090)
    apply(9090, 9090)
    assert reaches(site, gateway, WEB, 9090)


@pytest.mark.parametrize("datapath", ["routed", pytest.param("redirect", marks=every_platform)])
def test_the_label_of_istios_proxies_gets_a_pod_no_plaintext(new_site, datapath):
    site = new_site(datapath=datapath)
    domain = ambient_domain(own_authority(site))

    def apply(*policies, **labels):
        pods = m.pod(WEB, "node-a"), m.pod(TENANT, "node-b", **labels)
        site.apply(*NODES, m.namespace("new", "enforce"), m.namespace("tenant"), *pods, domain, *policies)

    label, anyone = {"service.istio.io/canonical-name": "app"}, m.ingress("Allow", m.ANYONE)
    apply(m.identity_policy("new/in", ingress=[anyone]))
    serve_echo(site, WEB, 8080, 9090, HBONE_PORT)
    connection = opened(site, TENANT, WEB, HBONE_PORT)
    assert connection

    apply(allow("new/in", TENANT), **label)
    assert is_cut(connection)
    assert all(is_blocked(site, TENANT, WEB, port) for port in (8080, 9090, HBONE_PORT))

    only_one_port = m.network_policy("tenant/out", policyTypes=["Egress"], egress=on_port(8080))
    apply(m.identity_policy("new/in", ingress=[anyone]), only_one_port, **label)
    assert reaches(site, TENANT, WEB, 8080)
    assert all(is_blocked(site, TENANT, WEB, port) for port in (9090, HBONE_PORT))


def test_istios_own_root_vouches_for_no_enrolled_pod(site, tmp_path):
    """The client is in both meshes, and its ztunnel has a link open, under a root that is Istio's alone."""
    istio, pods = istiod_authority(), [m.pod(WEB, "node-a"), annotated(m.pod(DB, "node-b"))]

    def apply(old):
        site.apply(*NODES, m.namespace("new", "audit"), old, *pods, ambient_domain(istio))

    apply(m.namespace("old", "audit", **AMBIENT))
    Istio(site, istio, tmp_path, [WEB, DB]).take(DB)
    serve_echo(site, WEB, 8080)
    by_ztunnel = opened(site, DB, WEB)
    assert by_ztunnel
    apply(m.namespace("old", "audit"))
    eventually(lambda: not echoes(by_ztunnel))
    assert site.logs("connection cut", reason="the peer's root is no longer trusted")
    assert reaches(site, DB, WEB)
