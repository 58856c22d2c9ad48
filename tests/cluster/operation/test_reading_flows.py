"""`flows`, `suggest` and `diff` on a real cluster's flow record, for its administrator and for a tenant."""

import json

import yaml

from tests import manifests as m
from tests.cluster.mesh import SLOW, pod
from tests.cluster.operation.steps import allow, pair
from tests.lab.site import eventually
from tests.platforms import every_platform
from tests.watchword.analysis.flows.records import DENIED, flow, records, withheld
from tests.watchword.analysis.flows.test_record import REFUSED, rows_of


def as_tenant(mesh, folder, namespace, role):
    """A function that runs the command with only this role, in this namespace."""
    mesh.kubectl("create", "serviceaccount", "-n", namespace, "tenant")
    binding = f"--clusterrole={role}", f"--serviceaccount={namespace}:tenant"
    mesh.kubectl("create", "rolebinding", "-n", namespace, "tenant", *binding)
    config = json.loads(mesh.kubectl("config", "view", "--minify", "--flatten", "-o", "json").stdout)
    config["users"][0]["user"] = {"token": mesh.kubectl("create", "token", "-n", namespace, "tenant").stdout.strip()}
    config["contexts"][0]["context"]["namespace"] = namespace
    (folder / "kubeconfig").write_text(json.dumps(config))
    return lambda *arguments: mesh.watchword(*arguments, "--kubeconfig", folder / "kubeconfig", check=False)


def test_a_tenant_reads_only_their_own_record_and_an_administrator_the_whole(mesh, tmp_path):
    web, gateway = "reader/deploy/web", "unread/deploy/gateway"
    denial = {"dialled": "unread/svc/gateway:80", "deniedByDestination": True, "count": 3, **REFUSED}
    whole = records(flow("egress", web, gateway, 8443, **denial), stored_in="watchword")
    servers = records(flow("ingress", gateway, web, 8443, answer=DENIED, count=3, **REFUSED))
    mesh.kubernetes.apply(
        m.namespace("reader"), m.namespace("unread"), *records(withheld(web, **denial)), *whole, *servers
    )
    tenant = as_tenant(mesh, tmp_path, "reader", "view")
    mesh.wait_for_record("reader")

    own = tenant("flows")
    assert rows_of(own) == [
        "reader/sa/web | unread/svc/gateway | 80/TCP | no | egress | deny | denied by the destination | 3"
    ]
    assert (own.returncode, "warning" in own.stderr) == (0, False)
    assert "the record covers" in own.stderr
    assert "you may read only the record of reader" in own.stderr
    other = tenant("flows", "-n", "unread")
    assert (other.returncode, other.stdout) == (2, "")

    named = ["reader/sa/web | unread/sa/gateway | 8443/TCP | no | ingress | deny | default | 3"]
    assert rows_of(mesh.watchword("flows", "-n", "reader")) == named
    copy = mesh.kubectl("get", "flowrecords,namespacereports", "-A", "-o", "yaml").stdout
    read_back = mesh.watchword("flows", "-n", "reader", "-f", "-", stdin=copy)
    assert (rows_of(read_back), "skipped" in read_back.stderr) == (named, False)


@every_platform  # it waits for the nodes' reports, which are a minute apart
def test_a_tenant_mends_a_denial_from_the_record_and_nothing_is_counted_twice(mesh, tmp_path):
    service = m.service("called/api", {"app": "api"}, [{"port": 80, "targetPort": 7000}])
    rule = m.identity_policy("called/in", ingress=[m.ingress("Allow", m.account("calling/client"))])
    mesh.start("called", "enforce", *pod("called/api", "b"), service, rule)
    inside = m.egress("Allow", m.account("calling/server"))
    closed = m.identity_policy("calling/egress", isolate=["Egress"], egress=[inside])
    client, server = pair(mesh, "calling", "enforce", allow("calling", "client"), closed)
    address = mesh.kubernetes.get("service", "-n", "called", "api")["spec"]["clusterIP"]
    mesh.listen("called/api", 7000)
    tenant = as_tenant(mesh, tmp_path, "calling", "admin")

    def counts(result):
        return [row.rpartition(" ")[2] for row in rows_of(result)]

    def administrators():
        return counts(mesh.watchword("flows", "--to", "calling/sa/server", "--port", "7001", "--verdict", "allow"))

    eventually(lambda: mesh.is_open(client, server, 7002), SLOW)
    eventually(lambda: mesh.dial(client, address, 80, 1) == "refused", SLOW)
    for _ in range(3):
        mesh.connect(client, server, 7001)
    eventually(lambda: administrators() == ["3"], SLOW)
    eventually(lambda: any("| 7001/TCP | yes | ingress" in row for row in rows_of(tenant("flows"))), SLOW)
    eventually(lambda: any("called/svc/api | 80/TCP" in row for row in rows_of(tenant("flows"))), SLOW)
    assert administrators() == ["3"]
    mesh.connect(client, server, 7001)
    eventually(lambda: administrators() == ["4"], 10)

    narrowed = json.dumps(allow("calling", "client", ports=[{"port": 7002}]))
    changes = json.loads(mesh.watchword("diff", "--to", "-", "-o", "json", stdin=narrowed, check=False).stdout)[
        "changes"
    ]
    assert [(use["from"], use["port"]) for each in changes for use in each["use"]["flows"]] == [(client, 7001)]

    policies = list(filter(None, yaml.safe_load_all(tenant("suggest", "--include-denied").stdout)))
    peers = [peer for each in policies for rule in each["spec"].get("egress", ()) for peer in rule["to"]]
    assert {"service": {"namespace": "called", "name": "api"}} in peers
    mesh.kubernetes.apply(*policies)
    eventually(lambda: mesh.dial(client, address, 80, 1) == "connected", SLOW)
