"""A real cluster goes from the release to this version and back, under traffic. Each has its own chart and image."""

import json
import os
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib.metadata import version

import pytest

from policy.nftables.flow_log import FLOW_LOG_GROUP
from tests import manifests as m
from tests.cluster.mesh import RELEASE, SLOW, pod
from tests.cluster.operation.steps import succeeds_again, traffic
from tests.lab.site import eventually, leaked, talks
from tests.release import checkout
from tests.release.survey import json_paths

OLD_IMAGE, NEW_IMAGE = "localhost/watchword:released", "localhost/watchword:current"
WITHHELD_IMAGE = "localhost/watchword:withheld"  # the new one, until a node may upgrade
# The group through which a node's table logs tells which version has written it.
OLD, NEW = 5758, FLOW_LOG_GROUP
NODES = ("a", "b")
# Each of the first two is a client and a server, so that each version takes each part.
LEFT, RIGHT, STRANGER, UNENROLLED = "shop/left", "shop/right", "shop/stranger", "plain/server"
CLOSED_PORT = 9000
POLICIES = (
    m.identity_policy(
        "shop/allow",
        ingress=[
            m.ingress("Allow", {"namespace": "shop"}),
            m.ingress("Deny", m.account(STRANGER), ports=[{"port": CLOSED_PORT}]),
        ],
    ),
    m.network_policy("plain/allow", ingress=[{"ports": [{"port": 8080}]}]),
)


@pytest.fixture
def mesh(new_mesh):
    archive = checkout.image()
    with new_mesh() as mesh:
        # Both versions build their image under one tag.
        tag(mesh, NODES, checkout.IMAGE, WITHHELD_IMAGE)
        mesh.kubernetes.import_image(archive)
        tag(mesh, NODES, checkout.IMAGE, OLD_IMAGE)
        yield mesh


def tag(mesh, nodes, image, name):
    for node in nodes:
        mesh.kubernetes.on(node, "ctr", "-n", "k8s.io", "images", "tag", image, name)


def test_an_upgrade_and_a_rollback_keep_the_ca_the_policies_and_every_connection(mesh):
    values = "--set", f"image={OLD_IMAGE},imagePullPolicy=Never", "--set", "podNetworks={10.244.0.0/16}"
    chart = checkout.source() / "deploy/chart"
    mesh.kubernetes.helm("install", "watchword", chart, "-n", "watchword", "--create-namespace", "--wait", *values)
    mesh.kubernetes.apply(m.namespace("plain"), *pod(UNENROLLED, "b"))
    mesh.start("shop", "enforce", *pod(LEFT, "a"), *pod(RIGHT, "b"), *pod(STRANGER, "a"), *POLICIES)
    mesh.wait_for_pods("plain")
    eventually(lambda: mesh.is_open(LEFT, RIGHT, 7999) and mesh.is_open(RIGHT, LEFT, 7999), SLOW)
    assert versions(mesh) == [OLD, OLD]
    assert_enforced(mesh)
    kept, installed = what_is_kept(mesh), what_is_installed(mesh)
    idle = mesh.connect(LEFT, RIGHT), mesh.connect(RIGHT, LEFT)

    with under_traffic(mesh):
        # With --reuse-values, as the docs advise, the values that the release lacks are absent. One of those is given.
        values = f"image={NEW_IMAGE},issuer.probes.startup.failureThreshold=400"
        mesh.kubernetes.helm("upgrade", *RELEASE, "--reuse-values", "--set", values)
        # The rollout stops half way, since only its first node gets the image.
        [first] = eventually(lambda: nodes_of_new_agents(mesh), SLOW)
        tag(mesh, [first], WITHHELD_IMAGE, NEW_IMAGE)
        eventually(lambda: NEW in versions(mesh), SLOW)
        assert_enforced(mesh)
        assert sorted(versions(mesh)) == [OLD, NEW]
        eventually(lambda: reported_versions(mesh) == {"0.1.0", version("watchword")}, SLOW)

        tag(mesh, set(NODES) - {first}, WITHHELD_IMAGE, NEW_IMAGE)
        finish_rollout(mesh, NEW, NEW_IMAGE)
        assert_a_new_pod_joins(mesh, "shop/upgraded")
        assert what_is_kept(mesh) == kept
        assert healthy_status(mesh, checkout.python()) <= healthy_status(mesh, [sys.executable])

        mesh.kubernetes.helm("rollback", "watchword", "-n", "watchword", "--wait")
        finish_rollout(mesh, OLD, OLD_IMAGE)
        assert_a_new_pod_joins(mesh, "shop/rolled-back")
        assert what_is_kept(mesh) == kept
        assert what_is_installed(mesh) == installed

    assert all(talks(*ends) for ends in idle)
    assert [line["tunnels"] > 0 for line in mesh.logs("took over")][-2:] == [True, True]
    assert mesh.logs("not JSON") == []
    assert healthy_status(mesh, checkout.python())

    # The release has not just kept the connections that it was given: it still decides on them.
    mesh.kubernetes.apply(m.identity_policy("shop/deny", ingress=[m.ingress("Deny", m.ANYONE)]))
    for client, _ in idle:
        with pytest.raises(ConnectionResetError):
            client.recv(1)


def nodes_of_new_agents(mesh):
    agents = (each["spec"] for each in mesh.pods("watchword") if "agent" in each["metadata"]["name"])
    return [each["nodeName"] for each in agents if "nodeName" in each and each["containers"][0]["image"] == NEW_IMAGE]


def reported_versions(mesh):
    """The agents' versions, if `watchword status` warns that they differ."""
    command = sys.executable, "-m", "watchword", "status", "-o", "json"
    findings = json.loads(mesh.kubernetes.on("cp", *command, check=False).stdout)["findings"]
    about_versions = [finding for finding in findings if "versions" in finding["problem"]]
    return set(re.findall(r"\d+\.\d+\.\d+", json.dumps(about_versions)))


def finish_rollout(mesh, table_version, image):
    for workload in ("daemonset/watchword-agent", "deployment/watchword-issuer"):
        mesh.kubectl("rollout", "status", "-n", "watchword", workload, f"--timeout={SLOW}s")
    eventually(lambda: {each["spec"]["containers"][0]["image"] for each in mesh.pods("watchword")} == {image}, SLOW)
    assert versions(mesh) == [table_version, table_version]
    assert mesh.restarts("watchword") == 0
    assert_enforced(mesh)


def versions(mesh):
    tables = (mesh.kubernetes.on(node, "nft", "list", "table", "inet", "watchword").stdout for node in NODES)
    return [next(group for group in (OLD, NEW) if f"group {group}" in table) for table in tables]


def assert_enforced(mesh):
    """By the proxies and by the node table. Each denial has a connection beside it that differs in one thing."""
    tap = mesh.tap("b")
    for client, server in ((LEFT, RIGHT), (RIGHT, LEFT)):
        # They are closed, since the release cannot take a `watchword/2` tunnel, and a rollback would wait for them.
        one, other = mesh.connect(client, server, CLOSED_PORT)
        with one, other:
            assert talks(one, other, b"a secret")
    assert not leaked(tap)
    tap.close()
    assert mesh.works(STRANGER, RIGHT)
    assert mesh.is_refused(STRANGER, RIGHT, CLOSED_PORT)

    def denials():
        return [each["time"] for each in mesh.logs("connection", verdict="deny", policy="plain/allow")]

    latest = max(denials(), default="")
    assert mesh.works(LEFT, UNENROLLED)
    assert mesh.is_silent(LEFT, UNENROLLED, CLOSED_PORT)
    eventually(lambda: max(denials(), default="") > latest)


def assert_a_new_pod_joins(mesh, name):
    """That takes this version's CNI plugin, and a certificate from its issuer that the older pods trust."""
    mesh.start("shop", "enforce", *pod(name, "a"))
    assert mesh.works(name, RIGHT)
    eventually(
        lambda: [x for x in mesh.logs("connection", direction="ingress", mtls=True) if x["source"]["pod"] == name]
    )


def healthy_status(mesh, python):
    """The fields of `watchword status -o json`, once it finds no error."""
    command = *python, "-m", "watchword", "status", "-o", "json"
    with suppress(AssertionError):  # the run below then fails, and says what is wrong
        eventually(lambda: mesh.kubernetes.on("cp", *command, check=False).returncode == 0, 60)
    report = json.loads(mesh.kubernetes.on("cp", *command).stdout)
    return json_paths(report | {"findings": []})  # warnings come and go


def what_is_kept(mesh):
    """The CA and the policies, as the same objects."""
    secret = mesh.kubernetes.get("secret", "-n", "watchword", "watchword-ca")
    policies = mesh.kubernetes.get("identitypolicies,networkpolicies", "-A")["items"]
    assert len(policies) == len(POLICIES)
    key = hash(json.dumps(secret["data"], sort_keys=True))  # so that a failure does not print it
    return mesh.roots(), secret["metadata"]["uid"], key, [(each["metadata"]["uid"], each["spec"]) for each in policies]


def what_is_installed(mesh):
    """What a rollback must put back as it was, with nothing added."""
    crds = (f"{plural}.watchword.dev" for plural in ("identitypolicies", "clusteridentitypolicies", "trustdomains"))
    workloads = mesh.kubernetes.get("daemonsets,deployments", "-n", "watchword")["items"]
    return {
        "definitions": [each["spec"] for each in mesh.kubernetes.get("crd", *crds)["items"]],
        "pods": [each["spec"]["template"] for each in workloads],
        "objects": mesh.kubectl("get", "clusterroles,validatingadmissionpolicies", "-o", "name").stdout.split(),
        "tables": [sorted(mesh.kubernetes.on(node, "nft", "list", "tables").stdout.splitlines()) for node in NODES],
        "pods' tables": [mesh.in_pod(name, "nft", "list", "tables") for name in (LEFT, RIGHT, UNENROLLED)],
        "plugins": [mesh.kubernetes.on(node, "sh", "-c", "cat /etc/cni/net.d/*.conflist").stdout for node in NODES],
    }


@contextmanager
def under_traffic(mesh):
    """Through the whole block, two streams lose no byte, every allowed connect works, and no denied one does."""
    stop = threading.Event()
    streams = mesh.connect(LEFT, RIGHT, 7001), mesh.connect(RIGHT, LEFT, 7001)

    def keep_checking(check):
        rounds = 0
        while not stop.wait(0.1) and rounds < 20_000:
            assert check()
            rounds += 1
        return rounds

    checks = [lambda ends=ends: talks(*ends, os.urandom(8192)) for ends in streams]
    checks.append(lambda: mesh.is_refused(STRANGER, RIGHT, CLOSED_PORT))
    with traffic(mesh, LEFT, RIGHT) as outcomes, ThreadPoolExecutor(len(checks)) as threads:
        running = [threads.submit(keep_checking, check) for check in checks]
        try:
            yield
            succeeds_again(outcomes)
        finally:
            stop.set()
    assert all(each.result() > 0 for each in running)
    assert set(outcomes) == {True}
