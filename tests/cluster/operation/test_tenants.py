"""The commands with a real tenant's token, which gives a role in one namespace and nothing else."""

import json

from tests import manifests as m
from tests.cluster.mesh import SLOW, pod
from tests.cluster.operation.steps import allow, pair
from tests.cluster.operation.test_reading_flows import as_tenant
from tests.lab.site import eventually
from tests.platforms import every_platform


def as_json(run, *arguments):
    result = run(*arguments, "-o", "json")
    return result.returncode, json.loads(result.stdout or "null")


def test_every_command_works_for_a_tenant_and_shows_nothing_of_others(mesh, tmp_path):
    subject = {"namespaces": ["renter", "secretive"]}
    rules = [
        m.ingress("Deny", m.ANYONE, ports=[{"port": 23}], name="telnet"),
        m.ingress("Allow", m.account("secretive/scraper"), ports=[{"port": 9090}], name="secretive-scraper"),
    ]
    wide = m.cluster_identity_policy("house-rules", subject=subject, ingress=rules)
    mesh.kubernetes.apply(m.namespace("secretive", "enforce"), *pod("secretive/scraper", "a"), wide)
    pair(mesh, "renter", "enforce", allow("renter", "client"))
    run, shown = as_tenant(mesh, tmp_path, "renter", "view"), []

    def tenant(*arguments):
        result = run(*arguments)
        shown.append(result.stdout + result.stderr)
        return result

    def kubectl(*arguments):
        return mesh.kubectl("--kubeconfig", tmp_path / "kubeconfig", *arguments, check=False)

    eventually(lambda: "house-rules" in kubectl("get", "namespacereports", "-o", "yaml").stdout, SLOW)
    denied = eventually(
        lambda: (result := tenant("explain", "client", "server", "23")).returncode == 1 and result, SLOW
    )
    assert "house-rules" in denied.stdout
    assert denied.stdout == mesh.watchword("explain", "-n", "renter", "client", "server", "23", check=False).stdout

    status, found = as_json(tenant, "matrix")
    assert (["renter/client"], ["renter/server"]) in [(each["from"], each["to"]) for each in found["connections"]]
    [inward] = [each for each in found["uncertain"] if "renter/server" in each["to"]]
    assert (status, inward["ports"], inward["ingress"]) == (
        3,
        [{"protocol": "TCP", "first": 9090, "last": 9090}],
        "unknown",
    )

    (tmp_path / "narrower.json").write_text(json.dumps(allow("renter", "client", ports=[{"port": 80}])))
    status, found = as_json(tenant, "diff", "--to", tmp_path / "narrower.json")
    assert (status, {each["change"] for each in found["changes"]}) == (1, {"closes"})
    assert tenant("check").stdout.endswith("in namespace renter: 0 errors, 0 warnings\n")

    def nodes():
        return [(node["name"], node["ready"], node["enrolled"]) for node in as_json(tenant, "status")[1]["nodes"]]

    eventually(lambda: nodes() == [("a", True, 1), ("b", True, 1)], SLOW)
    shown.append(kubectl("get", "namespacereports", "-o", "yaml").stdout)
    assert not [text for text in shown if "secretive" in text or "scraper" in text]
    assert "Forbidden" in kubectl("get", "namespacereports", "-n", "secretive").stderr
    assert "Forbidden" in kubectl("get", "leases", "-n", "watchword").stderr
    mesh.kubectl("delete", "clusteridentitypolicy", "house-rules")
    mesh.kubectl("delete", "namespace", "renter", "secretive", "--wait=false")


@every_platform  # it waits for the nodes' reports, which are a minute apart
def test_a_tenant_finds_their_own_denials_and_mends_them(mesh, tmp_path):
    mesh.start("visiting", "enforce", *pod("visiting/guest", "a"))
    client, server = pair(mesh, "mending", "enforce")
    tenant = as_tenant(mesh, tmp_path, "mending", "admin")

    def kubectl(*arguments, **options):
        return mesh.kubectl("--kubeconfig", tmp_path / "kubeconfig", *arguments, **options)

    eventually(lambda: all(mesh.logs("pod enrolled", pod=each) for each in (client, server, "visiting/guest")), SLOW)
    clients = {client: "mending/sa/client", "visiting/guest": "visiting/sa/guest"}
    for name in clients:
        eventually(lambda name=name: mesh.is_refused(name, server, 5432), SLOW)
    for name, account in clients.items():
        event = f"{name} to {server} 5432/TCP denied by default"
        eventually(lambda event=event: event in kubectl("get", "events").stdout, 2 * SLOW)
        assert account in tenant("flows", "--verdict", "deny").stdout

        status, found = as_json(tenant, "explain", account, "server", "5432")
        assert (status, found["verdict"], found["ingress"]["step"]) == (1, "deny", "default")
        assert mesh.is_refused(name, server, 5432)
        kubectl("apply", "-f", "-", stdin=found["remedy"]["yaml"])
        eventually(lambda name=name: mesh.dial(name, server, 5432) == "connected", SLOW)

    assert tenant("explain", "client", "server", "5432").returncode == 0
    assert tenant("explain", "visiting/sa/guest", "server", "5432").returncode == 3  # its egress cannot be read
    assert mesh.is_refused(client, server, 5433)
    assert kubectl("delete", "namespacereport", "watchword", check=False).returncode == 1

    # With no issuer, nothing vouches for the report, and the tenant is told so.
    mesh.kubectl("scale", "-n", "watchword", "deploy/watchword-issuer", "--replicas=0")
    try:
        doubtful = eventually(
            lambda: (result := tenant("explain", "client", "server", "5432")).returncode and result, SLOW
        )
        assert (doubtful.returncode, "may be out of date" in doubtful.stderr) == (3, True)
    finally:
        mesh.kubectl("scale", "-n", "watchword", "deploy/watchword-issuer", "--replicas=2")
    eventually(lambda: tenant("explain", "client", "server", "5432").returncode == 0, SLOW)
    mesh.kubectl("delete", "namespace", "mending", "visiting", "--wait=false")
