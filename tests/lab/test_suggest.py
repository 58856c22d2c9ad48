"""From a real log to policies that real packets obey."""

import yaml
from click.testing import CliRunner

from tests import manifests as m
from tests.lab.site import CLIENT, SERVER, arrives, eventually, is_cut, talks, two_pods, udp
from watchword.cli.main import main


def test_what_audit_saw_working_works_under_enforce_and_nothing_else_does(site):
    others = m.pod("shop/idle", "node-a"), m.pod("old/batch", "node-a")
    site.apply(*two_pods(), *others)
    receiver, target = udp(site, SERVER, 53), (str(site.address(SERVER)), 53)

    def application_works():
        tcp = all(site.works(source) for source in (CLIENT, "old/batch", "203.0.113.9", "node-b"))
        return tcp and arrives(receiver, udp(site, CLIENT), target)

    assert application_works()
    assert site.dial(CLIENT, SERVER, 8081) == "refused"  # nothing listens yet
    eventually(lambda: {line["protocol"] for line in site.logs("connection", by="table")} == {"TCP", "UDP"})
    result = CliRunner().invoke(main, ["suggest", *(str(site.lab.log_path(node)) for node in ("node-a", "node-b"))])
    assert result.stderr.splitlines()[1:] == ["1 policy with 3 rules, 2 to review; 1 flow left out"]

    strangers = [("shop/idle", SERVER, 8080), ("203.0.113.10", SERVER, 8080), (CLIENT, SERVER, 8081), (SERVER, CLIENT)]
    assert all(site.works(*each) for each in strangers)
    site.apply(*two_pods("enforce"), *others, *yaml.safe_load_all(result.stdout))
    assert application_works()
    assert all(site.is_refused(*each) for each in strangers)


def test_a_connection_from_before_the_audit_is_suggested_and_so_survives_enforce(site):
    site.apply(*two_pods(None))
    pooled = site.connect(port=5432)
    site.apply(*two_pods("audit"))
    result = CliRunner().invoke(main, ["suggest", str(site.lab.log_path("node-b"))])
    assert result.stderr.splitlines()[1:] == ["1 policy with 1 rule, 0 to review; 0 flows left out"]
    site.apply(*two_pods("enforce"), *yaml.safe_load_all(result.stdout))
    assert talks(*pooled)
    assert site.works(port=5432)
    site.apply(*two_pods("enforce"))
    assert all(map(is_cut, pooled))


def test_a_pod_that_made_no_query_while_it_was_watched_has_dns_once_egress_is_closed(site):
    resolver, quiet = "kube-system/coredns", "shop/quiet"
    ports = [{"name": protocol.lower(), "protocol": protocol, "port": 53} for protocol in ("UDP", "TCP")]
    cluster = [*two_pods(), m.pod(quiet), m.pod(resolver), m.service("kube-system/kube-dns", {"app": "coredns"}, ports)]
    site.apply(*cluster, m.identity_policy("shop/egress", mode="Audit", isolate=["Egress"]))
    assert site.works()
    eventually(lambda: len(site.logs("connection")) >= 2)
    logs = [str(site.lab.log_path(node)) for node in ("node-a", "node-b")]
    suggested = CliRunner().invoke(main, ["suggest", "--egress", *logs]).stdout
    receiver, target = udp(site, resolver, 53), (str(site.address(resolver)), 53)

    closed = [*cluster, m.identity_policy("shop/egress", isolate=["Egress"])]
    site.apply(*closed)
    assert site.is_refused(quiet, resolver, 53)
    assert not arrives(receiver, udp(site, quiet), target)
    site.apply(*closed, *yaml.safe_load_all(suggested))
    assert site.works(quiet, resolver, 53)
    assert arrives(receiver, udp(site, quiet), target)
    assert site.is_refused(quiet, SERVER)
