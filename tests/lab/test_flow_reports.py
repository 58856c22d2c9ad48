"""What the agents report for the flow record, on real packets."""

import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from kernel.nflog import PacketLog
from policy.flow import Direction
from policy.nftables.flow_log import ALLOWED_GROUP
from tests import manifests as m
from tests.lab.other_agents import agents_arguments, start_agent
from tests.lab.site import CLIENT, SERVER, arrives, eventually, talks, two_pods, udp
from tests.lab.wiring import condition, namespace_of
from tests.platforms import every_platform
from watchword.agent.recording.destinations import BATCHES_FILE_NAME, read_batches
from watchword.issuer.recording.validation import checked

FAST = ("--flow-report-interval=1s",)
OUTSIDE = "203.0.113.9"
WEB, DB, VAULT = "plain/web", "plain/db", "bank/vault"
SERVICES = {"shop/server": "10.96.0.50", "plain/db": "10.96.0.51", "plain/db2": "10.96.0.52", VAULT: "10.96.0.53"}
PLAIN = [m.namespace("plain"), m.pod(WEB, "node-a"), m.pod(DB, "node-b")]


def service(name, app, port, target):
    ports = [{"name": kind.lower(), "port": port, "targetPort": target, "protocol": kind} for kind in ("TCP", "UDP")]
    return m.service(name, {"app": app}, ports, clusterIP=SERVICES[name])


def reported(site):
    """Every flow of both nodes' batches. The leader must be willing to believe each."""
    files = (site.agent_directory(node) / BATCHES_FILE_NAME for node in ("node-a", "node-b"))
    flows = [flow for file in files for batch in read_batches(file) for flow in batch.flows]
    for flow in flows:
        checked(flow, datetime.now(UTC), timedelta(days=1))
    return flows


def spell(key):
    subject, peer = (
        f"{e.namespace}/{e.workload}" if e.workload else e.address or e.node for e in (key.subject, key.peer)
    )
    words = [subject, "to" if key.direction == "egress" else "from", peer, f"{key.port}/{key.protocol}"]
    words += ["mtls" * key.mtls, key.answer.verdict, key.outcome, key.dialled and f"via {key.dialled}"]
    words += ["denied there" * key.denied_by_destination, "audited" * bool(key.audit)]
    return " ".join(filter(None, words))


def counts(site):
    found = Counter()
    for flow in reported(site):
        found[spell(flow.key) + " sampled" * flow.sampled] += flow.count
    return +found


def assert_reported(site, expected):
    try:
        eventually(lambda: counts(site) == expected)
    finally:
        assert counts(site) == expected


def connect_to(site, source, address, port, server, server_port):
    site.listen(server, server_port)
    client = site.socket(source)
    client.connect((address, port))
    return client, site.accept(server, server_port)


def flush(site, port):
    """A new flow on both nodes has them report their counts without waiting for a quiet report."""
    assert site.works(port=port)
    eventually(lambda: len([flow for flow in reported(site) if flow.key.port == port]) == 2)


@pytest.mark.parametrize(
    "datapath",
    ["routed", *(pytest.param(each, marks=every_platform) for each in ("redirect", "bridge", "overlay"))],
)
def test_every_kind_of_flow_is_reported_once_for_each_side(new_site, datapath):
    site = new_site(datapath=datapath, arguments=FAST)
    site.apply(
        *two_pods(),
        *PLAIN,
        m.namespace("bank", "audit"),
        m.pod(VAULT, "node-b"),
        service(SERVER, "server", 80, 8080),
        service(DB, "db", 5432, 5433),
        service("plain/db2", "db", 5434, 5433),
        service(VAULT, "vault", 443, 8443),
        m.identity_policy("shop/open", ingress=[m.ingress("Allow", m.ANYONE, allowPlaintext=True)]),
        m.network_policy("bank/closed"),
    )
    if datapath == "redirect":
        eventually(lambda: len(site.logs("pod table added")) == 5)
    db, server = site.address(DB), site.address(SERVER)

    # The proxy's flows.
    assert talks(*connect_to(site, CLIENT, SERVICES[SERVER], 80, SERVER, 8080))
    assert site.works(CLIENT, DB, 7000)
    assert site.works(WEB, SERVER, 7001)
    with site.socket(CLIENT) as to_vault:
        to_vault.setblocking(False)
        to_vault.connect_ex((SERVICES[VAULT], 443))
        eventually(lambda: site.logs("connection", verdict="deny"))
    # The tables' flows, of pods with no policy too.
    assert talks(*connect_to(site, WEB, SERVICES["plain/db2"], 5434, DB, 5433))
    assert talks(*connect_to(site, CLIENT, SERVICES[DB], 5432, DB, 5433))
    assert arrives(udp(site, SERVER, 53), udp(site, CLIENT), (str(server), 53))
    assert site.works(WEB, OUTSIDE, 443)
    assert site.works(OUTSIDE, DB, 7002)
    assert site.works("node-b", DB, 7003)  # policy has no say in this
    udp(site, WEB).sendto(b"denied", (SERVICES[VAULT], 443))

    expected = [
        "shop/client to shop/server 8080/TCP mtls allow connected via shop/svc/server:80",
        "shop/server from shop/client 8080/TCP mtls allow connected",
        f"shop/client to plain/db 7000/TCP allow direct via {db}:7000",
        "plain/db from shop/client 7000/TCP allow direct sampled",
        f"plain/web to shop/server 7001/TCP allow direct via {server}:7001 sampled",
        "shop/server from plain/web 7001/TCP allow direct",
        "shop/client to bank/vault 8443/TCP mtls allow silent via bank/svc/vault:443 denied there",
        "bank/vault from shop/client 8443/TCP mtls deny silent" + " sampled" * (datapath != "redirect"),
        "plain/web to plain/db 5433/TCP allow direct via plain/svc/db2:5434 sampled",
        "plain/db from plain/web 5433/TCP allow direct sampled",
        "shop/client to plain/db 5433/TCP allow direct via plain/svc/db:5432 sampled",
        "plain/db from shop/client 5433/TCP allow direct sampled",
        f"shop/client to shop/server 53/UDP allow direct via {server}:53 sampled",
        "shop/server from shop/client 53/UDP allow direct sampled",
        f"plain/web to {OUTSIDE} 443/TCP allow direct via {OUTSIDE}:443 sampled",
        f"plain/db from {OUTSIDE} 7002/TCP allow direct sampled",
        "plain/web to bank/vault 8443/UDP allow direct via bank/svc/vault:443 denied there sampled",
        "bank/vault from plain/web 8443/UDP deny silent sampled",
    ]
    assert_reported(site, dict.fromkeys(expected, 1))
    assert {line["verdict"] for line in site.logs("connection", by="table")} == {"deny"}


@every_platform
def test_a_denied_flow_names_its_service_and_is_reported_as_allowed_as_soon_as_it_is(new_site):
    site = new_site(arguments=FAST)
    documents = [*two_pods(), *PLAIN, service(DB, "db", 5432, 5433)]
    site.apply(*documents, m.network_policy("plain/closed", "web", policyTypes=["Egress"]))
    receiver = udp(site, DB, 5433)
    assert not arrives(receiver, udp(site, WEB), (SERVICES[DB], 5432))
    site.apply(*documents)
    assert arrives(receiver, udp(site, WEB), (SERVICES[DB], 5432))
    expected = [
        "plain/web to plain/db 5433/UDP deny silent via plain/svc/db:5432 sampled",
        "plain/web to plain/db 5433/UDP allow direct via plain/svc/db:5432 sampled",
        "plain/db from plain/web 5433/UDP allow direct sampled",
    ]
    assert_reported(site, dict.fromkeys(expected, 1))


def test_counts_are_exact_with_a_limited_log_and_across_hand_overs(new_site):
    site = new_site(arguments=(*FAST, "--log-rate=1"))
    site.apply(*two_pods())
    made = 0
    with ThreadPoolExecutor(1) as thread:
        replacing = thread.submit(lambda: [site.lab.restart_agent(node) for node in ("node-a", "node-b")])
        while not replacing.done() or made < 100:
            assert site.works()
            made += 1
        replacing.result()

    def connections():
        flush(site, next(unused_ports))
        return [sum(f.count for f in reported(site) if (f.key.port, f.key.direction) == (8080, d)) for d in Direction]

    unused_ports = iter(range(9000, 9010))
    eventually(lambda: min(connections()) >= made)
    assert connections() == [made, made]
    assert len(site.logs("connection")) < made


@every_platform
def test_a_scan_is_folded_and_hides_no_other_pods_flow_or_denial(new_site):
    site = new_site(arguments=FAST)
    closed = m.network_policy("plain/in", "db", ingress=[{"ports": [{"protocol": "UDP", "port": 1, "endPort": 9999}]}])
    site.apply(*two_pods("disabled"), *PLAIN, closed)
    scanner, db = udp(site, WEB), str(site.address(DB))
    for port in range(1, 5000):
        scanner.sendto(b"scan", (db, port))
    for port in (5000, 10_000):
        udp(site, CLIENT).sendto(b"real", (db, port))
    wanted = {
        f"shop/client to plain/db 5000/UDP allow direct via {db}:5000 sampled",
        "plain/db from shop/client 5000/UDP allow direct sampled",
        "plain/db from shop/client 10000/UDP deny silent sampled",
        "plain/db from plain/web 0/UDP allow direct sampled",
    }
    eventually(lambda: wanted <= counts(site).keys())
    assert len(counts(site)) < 50


@every_platform
@pytest.mark.parametrize("datapath", ["routed", "redirect"])
def test_connections_that_only_stay_open_are_reported_and_closed_ones_are_not(new_site, datapath):
    site = new_site(datapath=datapath, arguments=("--no-flow-record",))
    site.apply(*two_pods(), *PLAIN, service(DB, "db", 5432, 5433), m.pod("shop/idle", "node-a"))
    kept = site.connect(), connect_to(site, WEB, SERVICES[DB], 5432, DB, 5433)
    assert site.works("shop/idle")
    assert site.works(WEB, DB, 7000)
    assert "allowed_egress" not in site.run("node-a", "nft", "list", "ruleset")
    assert not list(site.agent_directory("node-a").glob("flows-*"))

    for node in ("node-a", "node-b"):
        command = [sys.executable, "-P"]
        start_agent(site, node, command, [*agents_arguments(site, node), "--flow-record", *FAST])
    expected = {
        "shop/client to shop/server 8080/TCP mtls allow open via *",
        "shop/server from shop/client 8080/TCP mtls allow open audited",
        "plain/web to plain/db 5433/TCP allow open via plain/svc/db:5432",
        "plain/db from plain/web 5433/TCP allow open",
    }
    eventually(lambda: len(reported(site)) >= len(expected))
    assert {(spell(flow.key), flow.count) for flow in reported(site)} == {(flow, 0) for flow in expected}
    assert all(talks(*ends) for ends in kept)


def test_status_says_while_another_program_has_the_log_group(new_site):
    site = new_site(arguments=FAST)
    site.apply(*two_pods(), *PLAIN)
    site.lab.stop_agent("node-b")
    with namespace_of(site, "node-b").entered():
        other = PacketLog.open(ALLOWED_GROUP, 64, 4096)
    with closing(other):
        site.lab.start_agent("node-b")
        [warning] = eventually(lambda: condition(site, "node-b").warnings)
        assert f"missing from the log or the flow record: NFLOG group {ALLOWED_GROUP}" in warning.problem
    eventually(lambda: not condition(site, "node-b").warnings)
    assert site.works(WEB, DB, 7000)
    eventually(lambda: "plain/db from plain/web 7000/TCP allow direct sampled" in counts(site))
