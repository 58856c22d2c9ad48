"""A real agent's metrics. The tests share one lab, and each has a client of its own."""

import json
import re
import time
from contextlib import ExitStack
from functools import partial

import pytest

from tests import manifests as m
from tests.lab.site import SERVER, Site, eventually, read, two_pods
from tests.lab.test_certificates import throw_off_capture
from tests.monitoring.promtool import promtool
from tests.monitoring.queries import DASHBOARD, alert_rules, dashboard_queries
from tests.monitoring.scraping import PORT, Page, get
from watchword.lab.client import Lab
from watchword.lab.protocol import LabOptions

CLUSTER_IP = "10.96.0.50"


@pytest.fixture(scope="module")
def site():
    """Node a has the native relay, and node b the one in Python."""
    arguments = f"--metrics-address=127.0.0.1:{PORT}", "--log-rate=1"
    options = LabOptions("cluster.local", 3600, False, False, {"node-a": "native", "node-b": "python"}, arguments)
    with ExitStack() as stack:
        site = Site(stack.enter_context(Lab.temporary(options)))
        stack.enter_context(site.resources)
        site.apply(
            *two_pods(),
            *(m.pod(f"shop/{name}", "node-a") for name in ("talker", "denied", "mover", "garbler")),
            m.pod("plain/legacy", "node-a"),
            m.service("shop/mover", {"app": "mover"}, [{"port": 80, "targetPort": 8080}], clusterIP=CLUSTER_IP),
            m.identity_policy("shop/closed", ingress=[m.ingress("Deny", m.ANYONE, ports=[{"port": 1}])]),
        )
        yield site
        assert site.logs(level="error") == []


def identity(pod):
    return "spiffe://cluster.local/ns/{}/sa/{}".format(*pod.split("/"))


def scrape(site, node):
    def attempt():
        try:
            return get(site.socket(node), "127.0.0.1")
        except ConnectionError:
            return None  # it has yet to listen

    status, text = eventually(attempt)
    assert status == 200
    return Page(text)


def traffic(site, node, source, proof="certificate"):
    page, direction = scrape(site, node), "egress" if node == "node-a" else "ingress"
    names = (f"watchword_{each}_total" for each in ("connections", "sent_bytes", "received_bytes"))
    return tuple(page.total(name, direction=direction, source=identity(source), proof=proof) for name in names)


def exchange(client, server, up, down):
    for sender, receiver, size in ((client, server, up), (server, client, down)):
        sender.sendall(bytes(size))
        assert len(read(receiver, size)) == size


def test_bytes_advance_while_a_connection_is_open_and_count_once_when_its_tunnel_is_reused(site):
    at_client, at_server = (partial(traffic, site, node, "shop/talker") for node in ("node-a", "node-b"))
    for number in range(1, 4):
        client, server = site.connect("shop/talker")
        with client, server:
            for half in (2 * number - 1, 2 * number):
                exchange(client, server, 1000, 10)
                eventually(lambda expected=(number, 1000 * half, 10 * half): at_client() == expected)
                eventually(lambda expected=(number, 10 * half, 1000 * half): at_server() == expected)
    held = scrape(site, "node-a")
    assert held.total("watchword_held_syn_seconds_bucket", direction="egress", le="+Inf") >= 3
    assert held.total("watchword_held_syn_seconds_sum") > 0


def test_a_plaintext_peer_has_its_address_for_proof(site):
    site.connect("plain/legacy")
    assert traffic(site, "node-b", "plain/legacy", "address")[0] == 1
    assert traffic(site, "node-b", "plain/legacy", "certificate")[0] == 0


def test_denials_and_findings_are_counted_though_the_log_leaves_them_out(site):
    earlier = scrape(site, "node-b")
    assert all(site.is_refused("shop/denied", port=1) for _ in range(20))
    before = scrape(site, "node-b")
    denial = {"subject": identity(SERVER), "step": "identity", "kind": "IdentityPolicy", "policy": "shop/closed"}
    assert before.total("watchword_denials_total", **denial) == earlier.total("watchword_denials_total") + 20
    assert before.total("watchword_connections_total", source=identity("shop/denied")) == 0
    eventually(lambda: scrape(site, "node-b").total("watchword_log_lines_left_out_total"))

    assert site.works("shop/denied")
    finding = {"subject": identity(SERVER), "verdict": "deny", "step": "default"}
    counts = [page.total("watchword_audit_findings_total", **finding) for page in (before, scrape(site, "node-b"))]
    assert counts[1] == counts[0] + 1


def test_after_a_hand_over_open_connections_count_on_and_no_byte_counts_twice(site):
    tunnelled = site.connect("shop/mover")
    site.listen("shop/mover", 8080)
    client = site.socket("shop/mover")
    client.connect((CLUSTER_IP, 80))  # its own Service, which the proxy relays with no tunnel
    relayed = client, site.accept("shop/mover", 8080)

    def both():
        return [traffic(site, "node-a", "shop/mover", proof) for proof in ("certificate", "address")]

    for ends in (tunnelled, relayed):
        exchange(*ends, 5000, 50)
    eventually(lambda: both() == [(1, 5000, 50)] * 2)
    site.lab.restart_agent("node-a")
    for ends in (tunnelled, relayed):
        exchange(*ends, 7, 3)
    eventually(lambda: both() == [(0, 7, 3)] * 2)
    assert site.logs("metrics not served") == []


def test_a_handshake_that_is_no_tls_is_counted_by_its_cause(site):
    throw_off_capture(site, "shop/garbler")
    assert scrape(site, "node-b").total("watchword_handshake_failures_total") == 0
    client, _ = site.socket("shop/garbler"), site.listen(SERVER, 8080)
    client.bind(("", 41001))  # a tunnel's port
    client.connect((str(site.address(SERVER)), 8080))
    client.sendall(b"this is not TLS")
    labels = {"direction": "ingress", "cause": "protocol"}
    eventually(lambda: scrape(site, "node-b").total("watchword_handshake_failures_total", **labels) == 1)


def test_whatever_the_rules_the_dashboard_and_the_manual_name_is_exported(site):
    assert site.works()
    assert site.is_refused(port=1)
    page = scrape(site, "node-b")
    promtool("check", "metrics", stdin=page.text)
    labels = {each.name: {"node", *each.labels} for each in page.samples}
    variables = [each["query"] for each in json.loads(DASHBOARD.read_text())["templating"]["list"]]
    for query in [*(rule["expr"] for rule in alert_rules()), *dashboard_queries(), *variables]:
        if names := re.findall(r"watchword_\w+", query):
            used = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))) + re.findall(r'(\w+)=~?"', query)
            assert set(used) <= set().union(*(labels[name] for name in names)), query
    manual = set(re.findall(r"\bwatchword_\w+", (m.ROOT / "docs/monitoring.md").read_text()))
    assert manual == {re.sub("_(bucket|sum|count)$", "", name) for name in labels if name.startswith("watchword_")}
    assert not re.search(r"10\.244\.|\bpod=|port=", page.text)
    assert 0 < page.total("watchword_leaf_expiry_timestamp_seconds") - time.time() <= 3600
    assert page.total("watchword_root_expiry_timestamp_seconds") > time.time() + 3600
    assert (page.total("watchword_ready"), page.total("watchword_enrolled_pods")) == (1, 1)
