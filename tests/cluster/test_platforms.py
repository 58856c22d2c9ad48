"""From install to uninstall, with each mode of kube-proxy and each CNI. The tests of one cluster run in order."""

import json
import re
import select
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import dropwhile

import pytest
import yaml

from tests import manifests as m
from tests.cluster import dns_names
from tests.cluster.mesh import RELEASE, SLOW, VALUES, pod
from tests.lab.names.moving import first_outcomes, outside_peers, requests_while_records_change
from tests.lab.names.resolver import DNS_ADDRESS
from tests.lab.site import eventually, leaked, talks
from tests.lab.test_dns_cache import CACHE
from tests.platforms import ALL_PLATFORMS, every_platform

CLIENT, NEAR, FAR = "shop/client", "shop/near", "shop/far"
PORTS = [{"name": "http", "containerPort": 8080}]
NAME, OTHER_NAME = "api.example.com", "other.example.com"
EVERY_POD = {"namespaces": {}}
# The other clusters of `make test` are nftables-ptp, so with the first of these it has each mode and each CNI.
PLATFORMS = ["iptables-bridge", "nftables-ptp", "nftables-bridge", "iptables-ptp"]
INSTALLED_BY_KUBECTL = ("iptables", "bridge")
KUBELET_ONLY = ("--set", "nodeTraffic=kubelet")


@pytest.fixture(scope="module", params=PLATFORMS if ALL_PLATFORMS else PLATFORMS[:1])
def mesh(request, new_mesh):
    """The shop is running before Watchword is installed."""
    proxy, cni = request.param.split("-")
    with new_mesh(proxy=proxy, cni=cni) as mesh:
        service = m.service(
            "shop/web", {"app": "web"}, [{"port": 80, "targetPort": "http", "nodePort": 30080}], type="NodePort"
        )
        servers = [
            *pod(NEAR, "a", app="web", ports=PORTS),
            *pod(FAR, "b", app="web", ports=[PORTS[0] | {"hostPort": 9000}]),
        ]
        mesh.start("shop", None, *pod(CLIENT, "a"), *servers, service)
        mesh.kubernetes.on("b", "chown", "-R", "1000", "/opt/cni/bin", "/etc/cni/net.d")  # as Kubespray leaves them
        mesh.untouched = traces(mesh)
        if (proxy, cni) == INSTALLED_BY_KUBECTL:
            mesh.kubectl("create", "namespace", "watchword")
            apply_rendered_chart(mesh)
        else:
            mesh.install(*KUBELET_ONLY)
        yield mesh


def apply_rendered_chart(mesh, *options):
    rendered = mesh.kubernetes.directory / "watchword.yaml"
    rendered.write_text(mesh.kubernetes.helm("template", *RELEASE, *VALUES, *KUBELET_ONLY, *options).stdout)
    mesh.kubectl("apply", "-f", rendered)
    mesh.kubectl("rollout", "status", "-n", "watchword", "daemonset,deployment", f"--timeout={SLOW}s")


def traces(mesh):
    """All that Watchword changes on the nodes and in the pods."""
    found = {}
    for node in mesh.kubernetes.nodes:
        found[node, "tables"] = [
            x for x in mesh.kubernetes.on(node, "nft", "list", "tables").stdout.split("\n") if "watchword" in x
        ]
        found[node, "files"] = mesh.kubernetes.on(node, "ls", "/opt/cni/bin", "/etc/cni/net.d").stdout
        found[node, "config"] = json.loads(mesh.kubernetes.on(node, "sh", "-c", "cat /etc/cni/net.d/*").stdout)
    for name in (CLIENT, FAR):
        found[name] = mesh.in_pod(name, "sh", "-c", "nft list ruleset; ip rule; ip -4 route show table all")
    return found


def call(mesh, address, port):
    """The pod that answered, and the connection's two ends."""
    listeners = {mesh.listen(name, 8080): name for name in (NEAR, FAR)}
    client = mesh.socket(CLIENT)
    client.connect((str(address), port))
    [listener], _, _ = select.select(listeners, [], [], 15)
    return listeners[listener], (client, mesh.accept(listeners[listener], 8080))


def spread(mesh, address, port, count):
    answered = Counter()
    for _ in range(count):
        name, (client, server) = call(mesh, address, port)
        with client, server:
            assert talks(client, server, b"a secret")
        answered[name] += 1
    return answered


def test_one_label_puts_running_pods_under_mtls_through_a_service(mesh):
    service, tap = mesh.cluster_ip("shop/web"), mesh.tap("b")
    assert spread(mesh, service, 80, 30).keys() == {NEAR, FAR}
    assert leaked(tap)
    _, before = call(mesh, service, 80)

    mesh.enrol("shop", "audit")
    eventually(lambda: len(mesh.logs("pod enrolled")) == len(mesh.logs("certificate issued")) == 3)
    assert min(spread(mesh, service, 80, 200).values()) > 60  # a fair half is 100, give or take 7
    for node in ("a", "b"):
        assert spread(mesh, mesh.address(node), 30080, 30).keys() == {NEAR, FAR}
    assert spread(mesh, mesh.address("b"), 9000, 3).keys() == {FAR}
    assert not leaked(tap)
    assert talks(*before)
    assert mesh.restarts("shop") == mesh.restarts("watchword") == 0
    assert (
        mesh.logs("connection", direction="ingress")[-1]["source"]["identity"]
        == "spiffe://cluster.local/ns/shop/sa/client"
    )


def test_each_kind_of_policy_takes_effect_within_a_second(mesh):
    # The upstream kinds appear while the agents run.
    mesh.kubectl("apply", "--server-side", "-f", m.shared("crds"))
    mesh.kubectl("wait", "--for=condition=Established", "crd", "--all")
    upstream = [
        m.admin_policy("p", ingress=[m.ingress("Deny", EVERY_POD)]),
        m.baseline_policy(ingress=[m.ingress("Deny", EVERY_POD)]),
        m.cluster_network_policy("p", "Admin", egress=[m.egress("Deny", EVERY_POD)]),
    ]
    others = [
        m.network_policy("shop/p"),
        m.identity_policy("shop/p", isolate=["Ingress"]),
        m.cluster_identity_policy("p", subject={"namespaces": ["shop"]}, defaultDeny=["Egress"]),
    ]
    # An absent kind is looked for every two seconds, so the second is counted from when the agents have found it.
    for policy, limit in [*((each, 15) for each in upstream), *((each, 1) for each in (*upstream, *others))]:
        streams = [mesh.connect(CLIENT, server) for server in (NEAR, FAR)]
        mesh.kubernetes.apply(policy)
        deadline = time.monotonic() + limit
        for client, _ in streams:
            client.settimeout(max(deadline - time.monotonic(), 0.001))
            with pytest.raises(ConnectionResetError):
                client.recv(1)
        assert {mesh.dial(CLIENT, server, 8080, 0.2) for server in (NEAR, FAR)} <= {"refused", "silent"}

        mesh.kubectl("delete", "-f", "-", stdin=json.dumps(policy))
        for server in (NEAR, FAR):
            eventually(lambda server=server: mesh.is_open(CLIENT, server, 8081))


def test_a_namespace_goes_from_audit_to_a_default_deny_by_name_with_no_failed_request(mesh):
    dns, running = dns_names.start_resolver(mesh), dns_names.start_clients(mesh)
    [other] = dns.move(OTHER_NAME)
    assert running[0].fetch(OTHER_NAME) == {other: "ok"}

    def default_deny(**spec):
        subject = {"namespaces": [dns_names.NAMESPACE]}
        return m.cluster_identity_policy("egress", subject=subject, defaultDeny=["Egress"], **spec)

    def lines_with_the_name():
        return [line for line in mesh.logs("connection") if line["destination"].get("name") == NAME]

    def is_allowed_with_no_finding(wait_for_new_address):
        findings = lines_with_the_name()
        wait_for_new_address()
        return lines_with_the_name() == findings

    with requests_while_records_change(running, NAME, lambda: dns.move(NAME)) as wait_for_new_address:
        mesh.resources.enter_context(dns_names.applied(mesh, default_deny(mode="Audit")))
        eventually(lines_with_the_name)
        wait_for_new_address()
        # A request that was under way as the audit began may have no name. It comes before any that has one.
        flows = mesh.watchword("flows", "-n", dns_names.NAMESPACE, "-o", "json").stdout.splitlines(keepends=True)
        log = "".join(dropwhile(lambda line: NAME not in line, flows))
        suggested = list(yaml.safe_load_all(mesh.watchword("suggest", "--egress", "-", stdin=log).stdout))
        assert outside_peers(suggested) == [{"domainName": NAME}]

        mesh.resources.enter_context(dns_names.applied(mesh, *suggested))
        eventually(lambda: is_allowed_with_no_finding(wait_for_new_address))
        assert dns_names.outcome_without_a_name(mesh) == "connected"
        mesh.kubernetes.apply(default_deny(mode="Enforce"))
        eventually(lambda: dns_names.outcome_without_a_name(mesh) == "refused")
        wait_for_new_address()
    assert all(client.fetch(OTHER_NAME) == {other: "refused"} for client in running)


@every_platform
@pytest.mark.parametrize(
    ("kind", "resolver", "is_cached"),
    [
        pytest.param("AdminNetworkPolicy", DNS_ADDRESS, False, id="AdminNetworkPolicy"),
        pytest.param("ClusterNetworkPolicy", DNS_ADDRESS, False, id="ClusterNetworkPolicy"),
        pytest.param("ClusterNetworkPolicy", DNS_ADDRESS, True, id="a cache at the Service's address"),
        pytest.param("ClusterNetworkPolicy", CACHE, True, id="a cache at its own address"),
    ],
)
def test_an_upstream_policy_allows_a_name_whose_address_changes(mesh, kind, resolver, is_cached):
    dns = dns_names.start_resolver(mesh)
    asked_first = dns_names.start_node_cache(mesh) if is_cached else dns
    running = dns_names.start_clients(mesh, resolver)
    [other] = dns.move(OTHER_NAME)
    assert running[0].fetch(OTHER_NAME) == {other: "ok"}

    def namespace(name):
        return {"namespaces": {"matchLabels": {"kubernetes.io/metadata.name": name}}}

    allowed = [namespace("kube-system"), {"domainNames": [NAME]}]
    allowed += [{"networks": [f"{resolver}/32"]}] if is_cached else []
    action = "Allow" if kind == "AdminNetworkPolicy" else "Accept"
    rules = [*(m.egress(action, peer) for peer in allowed), m.egress("Deny", {"networks": ["0.0.0.0/0"]})]
    make = m.admin_policy if kind == "AdminNetworkPolicy" else partial(m.cluster_network_policy, tier="Admin")
    with dns_names.applied(mesh, make("by-name", subject=namespace(dns_names.NAMESPACE), egress=rules)):
        eventually(lambda: dns_names.outcome_without_a_name(mesh) == "silent")
        with requests_while_records_change(running, NAME, lambda: dns.move(NAME)) as wait_for_new_address:
            for _ in range(3):
                wait_for_new_address()
        many = dns.move(NAME, 150)
        with asked_first.questions() as asked:
            assert first_outcomes(running[0], NAME, many) == dict.fromkeys(many, "ok")
        assert (NAME, "TCP") in asked
        assert running[0].fetch(OTHER_NAME) == {other: "failed"}


def test_only_the_kubelet_walks_past_policy_and_probes_never_break(mesh):
    probe = {"tcpSocket": {"port": 8080}, "periodSeconds": 1, "failureThreshold": 1}
    account, stranger = pod("probed/stranger", "b", "printf kubelet >/proc/self/comm; while sleep 600; do :; done")
    stranger["spec"]["hostNetwork"] = True
    server = pod("probed/server", "b", "httpd -f -p 8080", readinessProbe=probe)
    mesh.start("probed", "enforce", *server, account, stranger)
    address = mesh.address("probed/server")

    def stranger_gets_in():
        request = f"printf 'GET / HTTP/1.0\\r\\n\\r\\n' | nc -w 10 {address} 8080 2>&1"
        said = mesh.kubectl("exec", "-n", "probed", "stranger", "--", "sh", "-c", request, check=False).stdout
        assert ("404" in said) != ("refused" in said), said
        return "404" in said

    def probes():
        entries = mesh.kubernetes.on("b", "cat", "/proc/net/nf_conntrack").stdout.splitlines()
        return {x.split("sport=")[1] for x in entries if f"dst={address} " in x and "[ASSURED]" in x}

    def is_probed_again():
        earlier = probes()
        return eventually(lambda: len(probes() - earlier) >= 2)

    def readiness():
        """With the time of its last change."""
        conditions = mesh.kubernetes.get("pod", "-n", "probed", "server")["status"]["conditions"]
        return next((each for each in conditions if (each["type"], each["status"]) == ("Ready", "True")), None)

    ready = eventually(readiness)
    assert "also holds pods" in mesh.logs("kubelet not identified", node="b")[-1]["reason"]
    assert mesh.dial("b", "probed/server", 8080) == "connected"
    assert not stranger_gets_in()

    mesh.kubernetes.give_kubelet_a_new_cgroup("b")
    eventually(lambda: mesh.logs("kubelet identified", node="b"))
    assert not stranger_gets_in()
    assert mesh.dial("b", "probed/server", 8080) == "refused"
    assert is_probed_again()
    assert readiness() == ready

    mesh.kubernetes.give_kubelet_a_new_cgroup("b")
    eventually(lambda: len(mesh.logs("kubelet identified", node="b")) == 2)
    assert is_probed_again()
    assert not stranger_gets_in()
    mesh.kubernetes.apply(m.identity_policy("probed/nodes", ingress=[m.ingress("Allow", {"group": "Nodes"})]))
    eventually(stranger_gets_in)


def test_the_rendered_chart_can_be_applied_again_even_with_its_hook(mesh):
    def agents():
        return mesh.kubernetes.get("daemonset", "-n", "watchword", "watchword-agent")["metadata"]

    if (mesh.kubernetes.proxy, mesh.kubernetes.cni) != INSTALLED_BY_KUBECTL:
        pytest.skip("Helm installed this one")
    before = agents()
    apply_rendered_chart(mesh)
    assert mesh.kubernetes.get("jobs", "-n", "watchword")["items"] == []
    apply_rendered_chart(mesh, "--dry-run=server", "--take-ownership")
    eventually(lambda: any("Nothing was removed" in each["text"] for each in mesh.logs("not JSON")), SLOW)
    assert [agents().get(key) for key in ("uid", "generation", "deletionTimestamp")] == [before["uid"], 1, None]


def test_leaving_drains_and_leaves_no_trace(mesh):
    """By helm uninstall; by kubectl; by cleanup beside a running agent; and by cleanup after the agents have gone."""
    kubernetes, tap = mesh.kubernetes, mesh.tap("b")
    kubernetes.apply(m.identity_policy("shop/p", ingress=[m.ingress("Deny", m.ANYONE, ports=[{"port": 9999}])]))
    eventually(lambda: mesh.is_refused(CLIENT, FAR, 9999))
    assert traces(mesh) != mesh.untouched

    manual = (m.ROOT / "docs/install.md").read_text()

    def clean_up(node):
        kubernetes.on(node, sys.executable, "-m", "watchword", "cleanup")

    if (kubernetes.proxy, kubernetes.cni) == ("iptables", "ptp"):
        mesh.kubectl("delete", "daemonset", "-n", "watchword", "watchword-agent")
        eventually(lambda: len(mesh.pods("watchword")) == 2, SLOW)
        assert mesh.is_silent(CLIENT, FAR)  # with no word that it is uninstalled, an agent leaves its node closed
        clean_up("a")
        [from_the_image] = re.findall(r"```sh\n(ctr .*?)```", manual, re.DOTALL)
        kubernetes.on("b", "sh", "-c", from_the_image)
    else:
        stream = mesh.connect(CLIENT, FAR)
        with ThreadPoolExecutor() as threads:
            if kubernetes.cni == "bridge" and kubernetes.proxy == "nftables":
                kubernetes.stop_api_server()
                leaving = [threads.submit(clean_up, node) for node in kubernetes.nodes]
            elif (kubernetes.proxy, kubernetes.cni) == INSTALLED_BY_KUBECTL:
                [steps] = re.findall(r"```sh\n(kubectl delete .*?)```", manual, re.DOTALL)
                leaving = [threads.submit(kubernetes.on, "cp", "sh", "-ec", f"cd {kubernetes.directory}\n{steps}")]
            else:
                leaving = [threads.submit(kubernetes.helm, "uninstall", "watchword", "-n", "watchword", "--wait")]
            eventually(lambda: len(mesh.logs("leaving the node")) == 2, SLOW)
            eventually(lambda: mesh.is_open(CLIENT, FAR, 9999))
            assert talks(*stream, b"a secret")
            assert not leaked(tap)
            for end in stream:
                end.close()
        for each in leaving:
            each.result()

    assert traces(mesh) == mesh.untouched
    assert mesh.works(CLIENT, FAR, 8082)
    if kubernetes.kubectl("version", check=False).returncode == 0:
        if (kubernetes.proxy, kubernetes.cni) == INSTALLED_BY_KUBECTL:
            assert kubernetes.get("deployments,roles", "-n", "watchword")["items"] == []
        for node in kubernetes.nodes:
            assert (mesh.relays(node), kubernetes.on(node, "ls", "/run/watchword/relays").stdout) == ([], "")
        assert kubernetes.get("identitypolicies", "-n", "shop")["items"]
        mesh.start("shop", "enforce", *pod("shop/later", "b"))
        assert mesh.works(CLIENT, "shop/later")
