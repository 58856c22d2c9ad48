"""Listing and watching, against a real API server behind a link that the tests can break."""

import json
import socket
from functools import partial

import pytest
import trio
import yaml

from policy.objects import Ref
from tests import manifests as m
from tests.cluster.harness.cluster import CONTROL_PLANE, Cluster
from tests.cluster.harness.tools import require_cluster
from watchword.kube.api import Api
from watchword.kube.resources import CONFIG_MAPS, POLICIES_WITH_STATUS
from watchword.kube.watch import Watch


@pytest.fixture(scope="module")
def kubernetes():
    require_cluster()
    with Cluster(nodes=()) as kubernetes:
        yield kubernetes


class Link:
    """Forwards a loopback port to the API server, and writes a kubeconfig for it."""

    def __init__(self, kubernetes, folder):
        self.kubernetes = kubernetes
        self.kubeconfig = folder / "kubeconfig"
        self.up = True
        self._namespace = kubernetes.namespace(CONTROL_PLANE)
        self._connections = set()

    async def start(self, nursery):
        [listener] = await nursery.start(partial(trio.serve_tcp, self._forward, 0, host="127.0.0.1"))
        self._config = yaml.safe_load((self.kubernetes.directory / "pki/admin.conf").read_text())
        server = f"https://127.0.0.1:{listener.socket.getsockname()[1]}"
        self._config["clusters"][0]["cluster"] |= {"server": server, "tls-server-name": "kubernetes.default.svc"}
        self.kubeconfig.write_text(json.dumps(self._config))

    def use_token(self, token):
        self._config["users"][0]["user"] = {"token": token.strip()}
        self.kubeconfig.write_text(json.dumps(self._config))

    def cut(self):
        self.up = False
        for scope in self._connections:
            scope.cancel()

    async def _forward(self, near):
        async def copy(source, sink):
            try:
                async for data in source:
                    await sink.send_all(data)
            except trio.BrokenResourceError:
                pass
            nursery.cancel_scope.cancel()

        with trio.socket.from_stdlib_socket(self._namespace.socket(socket.AF_INET, socket.SOCK_STREAM)) as far:
            if self.up:
                await far.connect(("10.99.0.1", 6443))
                async with trio.open_nursery() as nursery:
                    self._connections.add(nursery.cancel_scope)
                    stream = trio.SocketStream(far)
                    nursery.start_soon(copy, near, stream)
                    nursery.start_soon(copy, stream, near)


class Follower:
    def __init__(self, link, nursery, resource, **options):
        self.reports = []
        self.names = set()
        self.watch = Watch(Api(str(link.kubeconfig)), resource, dict, self._take, **options)
        nursery.start_soon(self.watch.run)

    def _take(self, changes):
        self.reports.append(changes)
        for ref, value in changes.items():
            (self.names.add if value else self.names.discard)(ref.name)


async def until(condition):
    with trio.fail_after(30):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.02)


@pytest.fixture
async def link(kubernetes, tmp_path, nursery):
    link = Link(kubernetes, tmp_path)
    await link.start(nursery)
    return link


def config_map(name):
    return m.document("v1", "ConfigMap", name, {"test": "yes"})


async def test_pages_make_one_report_and_a_broken_watch_resumes_without_loss(kubernetes, link, nursery):
    kubernetes.apply(m.namespace("paged"), *(config_map(f"paged/c{number}") for number in range(7)))
    selector = "metadata.name!=kube-root-ca.crt"
    follower = Follower(link, nursery, CONFIG_MAPS, namespace="paged", selector=selector, page_size=2)
    await until(lambda: follower.watch.current)
    assert [len(report) for report in follower.reports] == [7]

    link.cut()
    await until(lambda: not follower.watch.current)
    kubernetes.kubectl("delete", "configmap", "-n", "paged", "c0")
    kubernetes.apply(config_map("paged/new"))
    assert "c0" in follower.names
    link.up = True
    await until(lambda: "new" in follower.names)
    assert follower.reports[1] == {Ref("ConfigMap", "paged", "c0"): None}
    assert len(follower.reports) == 3  # it did not list again


async def test_a_kind_may_appear_be_listed_again_after_a_410_and_vanish(kubernetes, link, nursery):
    definition = m.shared("crds") / "policy.networking.k8s.io_adminnetworkpolicies.yaml"
    follower = Follower(link, nursery, POLICIES_WITH_STATUS[0])
    await until(follower.watch.synced.is_set)
    kubernetes.kubectl("apply", "--server-side", "-f", definition)
    kubernetes.kubectl("wait", "--for=condition=Established", "crd", "--all")
    kubernetes.apply(m.admin_policy("one"), m.admin_policy("two"))
    await until(lambda: follower.names == {"one", "two"} and follower.watch.current)

    link.cut()
    await until(lambda: not follower.watch.current)
    kubernetes.kubectl("delete", "adminnetworkpolicy", "one")
    follower.watch._version = "1"  # as if it had been away for longer than the server remembers
    link.up = True
    await until(lambda: follower.names == {"two"})
    assert {ref.name: bool(value) for ref, value in follower.reports[-1].items()} == {"one": False, "two": True}

    kubernetes.kubectl("delete", "-f", definition)
    await until(lambda: not follower.names)


async def test_a_rotated_token_is_picked_up_at_the_first_refusal(kubernetes, link, nursery):
    kubernetes.kubectl(
        "create", "rolebinding", "reader", "--clusterrole=cluster-admin", "--serviceaccount=default:default"
    )
    link.use_token("expired")
    follower = Follower(link, nursery, CONFIG_MAPS, namespace="default")
    with trio.move_on_after(1):
        await follower.watch.synced.wait()
    assert not follower.watch.synced.is_set()
    link.use_token(kubernetes.kubectl("create", "token", "default").stdout)
    await until(lambda: follower.names)
