"""Real DNS on a real cluster: dnsmasq behind the Service kube-system/kube-dns, and an outside server."""

import json
from contextlib import ExitStack, contextmanager

from bench import outside
from tests.cluster.mesh import SLOW, pod
from tests.lab.names import clients, servers
from tests.lab.names.resolver import DNS_ADDRESS, DNS_POD, DNS_SERVICE
from tests.lab.site import eventually
from tests.lab.test_dns_cache import CACHE, UNTRACKED

NAMESPACE, CALLER, HOST = "payments", "payments/caller", outside.HOSTS[4]


def start_resolver(mesh):
    """It also starts the pod that will ask, on the other node. The pods and the Service outlast the test."""
    mesh.kubernetes.apply(*pod(DNS_POD, "b"), DNS_SERVICE)
    mesh.start(NAMESPACE, "enforce", *pod(CALLER, "a"))
    mesh.wait_for_pods("kube-system")
    mesh.add_outside_host(HOST)
    mesh.kubernetes.on("cp", "ip", "route", "replace", "local", outside.NETWORK, "dev", "lo")
    servers.greet_everyone(mesh, HOST)
    in_pod = _inside(mesh.kubernetes.pod_namespace(DNS_POD))
    resolver = mesh.resources.enter_context(servers.resolver(in_pod, "--local=/#/"))
    eventually(lambda: mesh.dial(CALLER, DNS_ADDRESS, 53, 0.3) == "connected", SLOW)  # kube-proxy has the endpoint
    eventually(lambda: outcome_without_a_name(mesh) == "connected")  # an earlier test's policies have gone
    return resolver


def start_clients(mesh, resolver=DNS_ADDRESS):
    in_pod = _inside(mesh.kubernetes.pod_namespace(CALLER))
    return [mesh.resources.enter_context(clients.client(in_pod, library, resolver)) for library in clients.LIBRARIES]


def start_node_cache(mesh):
    """As NodeLocal DNSCache, it answers at its own address and at the Service's, and neither is tracked."""

    def on_node(*command, stdin=None):
        mesh.kubernetes.on("a", *command, stdin=stdin)

    with ExitStack() as stack:
        for address in (CACHE, DNS_ADDRESS):
            on_node("ip", "address", "add", f"{address}/32", "dev", "lo")
            stack.callback(on_node, "ip", "address", "delete", f"{address}/32", "dev", "lo")
        on_node("nft", "-f", "-", stdin=UNTRACKED)
        stack.callback(on_node, "nft", "delete", "table", "ip", "cache")
        options = f"--server={mesh.address(DNS_POD)}", f"--listen-address={CACHE},{DNS_ADDRESS}", "--bind-interfaces"
        cache = stack.enter_context(servers.resolver(_inside(mesh.kubernetes.namespace("a")), *options))
        mesh.resources.push(stack.pop_all())
    return cache


@contextmanager
def applied(mesh, *policies):
    """They are deleted after the block."""
    mesh.kubernetes.apply(*policies)
    try:
        yield
    finally:
        mesh.kubectl("delete", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": policies}))


def outcome_without_a_name(mesh):
    return mesh.dial(CALLER, HOST, servers.PORT, 0.3)


def _inside(namespace):
    return ["nsenter", f"--net={namespace.path}"]
