"""The flow record of real connections, while the agents and the issuer are replaced, and the Events of denials."""

import msgspec
import pytest

from tests import manifests as m
from tests.cluster.mesh import RELEASE, SLOW, pod
from tests.lab.site import eventually, talks
from tests.platforms import every_platform
from watchword.observability.flow_record import FlowRecord

pytestmark = every_platform
WEB, DB, VAULT = "shop/web", "shop/db", "pay/vault"


@pytest.fixture(scope="module")
def mesh(new_mesh):
    with new_mesh() as mesh:
        mesh.install("--set", "flowRecord.reportInterval=1s")
        ports = [{"port": port} for port in range(7000, 7004)]
        only_web = m.identity_policy("shop/only-web", ingress=[m.ingress("Allow", m.account(WEB), ports=ports)])
        mesh.start("shop", "enforce", *pod(WEB, "a"), *pod(DB, "b"), only_web)
        secret = m.identity_policy("pay/secret-policy", ingress=[m.ingress("Allow", m.ANYONE, ports=ports)])
        front = m.service("pay/front", {"app": "vault"}, [{"port": 443, "targetPort": 8443}])
        mesh.start("pay", "enforce", *pod(VAULT, "b"), secret, front)
        for server in (DB, VAULT):
            eventually(lambda server=server: mesh.is_open(WEB, server, 7000), SLOW)
        yield mesh
        assert mesh.logs("flow record failed") == mesh.logs("reported flows refused") == []


def recorded(mesh, stored_in, workload, port):
    """The connections to this port in a workload's record."""
    records = (msgspec.convert(each["spec"], FlowRecord) for each in listed(mesh, "flowrecords", stored_in))
    flows = [flow for record in records if f"{record.namespace}/{record.workload}" == workload for flow in record.flows]
    return sum(flow.count for flow in flows if flow.key.port == port)


def listed(mesh, kind, namespace):
    return mesh.kubernetes.get(kind, "-n", namespace)["items"]


def denials(mesh, namespace):
    events = listed(mesh, "events", namespace)
    denied = {event["message"]: event["count"] for event in events if event["reason"] == "ConnectionDenied"}
    # Port 7000 is tried while the policies are still on their way.
    return {message: count for message, count in denied.items() if "7000/TCP" not in message}


def test_events_name_the_policy_only_in_its_own_namespace(mesh):
    front = mesh.cluster_ip("pay/front")
    assert [mesh.dial(WEB, DB, 5432), mesh.dial(WEB, DB, 5432), mesh.dial(WEB, front, 443)] == ["refused"] * 3
    isolated = "(ingress: no rule allows it)"
    wanted = {
        "shop": {
            f"shop/web to shop/db 5432/TCP denied by IdentityPolicy shop/only-web {isolated}": 2,
            "shop/web to pay/svc/front:443/TCP denied by the destination": 1,
        },
        "pay": {f"shop/web to pay/vault 8443/TCP denied by IdentityPolicy pay/secret-policy {isolated}": 1},
    }

    def found():
        return {namespace: denials(mesh, namespace) for namespace in wanted}

    eventually(lambda: sum(sum(events.values()) for events in found().values()) >= 4, SLOW)
    assert found() == wanted
    readable = str([listed(mesh, kind, "shop") for kind in ("events", "flowrecords")])
    assert not any(secret in readable for secret in ("vault", "secret-policy", "'port': 8443", "8443/TCP"))
    assert recorded(mesh, "watchword", WEB, 8443) == 1


def test_the_record_is_whole_after_every_agent_and_issuer_is_replaced(mesh):
    def call(times, port=7001):
        for _ in range(times):
            client, server = mesh.connect(WEB, DB, port)
            with client, server:
                assert talks(client, server)

    def counts(port=7001):
        return recorded(mesh, "shop", WEB, port), recorded(mesh, "shop", DB, port)

    def own_pods():
        return {each["metadata"]["uid"] for each in mesh.pods("watchword")}

    call(3)
    eventually(lambda: counts() == (3, 3), SLOW)
    first_pods, coverage = own_pods(), listed(mesh, "namespacereports", "shop")[0]["spec"]["coverage"]

    call(4)  # these are no news, so the agents still hold them when they are replaced
    mesh.kubectl("rollout", "restart", "-n", "watchword", "daemonset/watchword-agent", "deployment/watchword-issuer")
    call(5)
    for controller in ("daemonset/watchword-agent", "deployment/watchword-issuer"):
        mesh.kubectl("rollout", "status", "-n", "watchword", controller, f"--timeout={SLOW}s")
    eventually(lambda: not own_pods() & first_pods, SLOW)
    call(6)
    for node in mesh.kubernetes.nodes:
        mesh.kubernetes.on(node, "pkill", "-KILL", "-f", "^[^ ]*python.*watchword issuer ", check=False)
    call(1, 7002)
    eventually(lambda: counts(7002) == (1, 1), SLOW)
    assert counts() == (18, 18)
    assert listed(mesh, "namespacereports", "shop")[0]["spec"]["coverage"] == coverage


def test_a_short_jobs_flow_outlives_its_pod(mesh):
    mesh.listen(VAULT, 7003)
    account, template = pod("shop/once", "a", f"timeout 3 nc {mesh.address(VAULT)} 7003; true")
    spec = {"template": {"spec": template["spec"] | {"restartPolicy": "Never"}}, "ttlSecondsAfterFinished": 0}
    mesh.kubernetes.apply(account, m.document("batch/v1", "Job", "shop/once", spec=spec))
    eventually(lambda: not listed(mesh, "jobs", "shop"), SLOW)
    eventually(lambda: recorded(mesh, "watchword", "shop/job/once", 7003) == 1, SLOW)


def test_turning_it_off_and_uninstalling_keep_the_records(mesh):
    eventually(lambda: recorded(mesh, "shop", DB, 7000), SLOW)
    mesh.kubernetes.helm("upgrade", *RELEASE, "--reuse-values", "--set=flowRecord.enabled=false", "--wait")
    eventually(lambda: "coverage" not in listed(mesh, "namespacereports", "shop")[0]["spec"], SLOW)
    mesh.kubernetes.helm("uninstall", "watchword", "-n", "watchword", "--wait")
    assert recorded(mesh, "shop", DB, 7000)
