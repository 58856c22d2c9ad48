"""What the agent logs of connections."""

from tests import manifests as m
from tests.lab.site import CLIENT, SERVER, arrives, eventually, talks, two_pods, udp


def test_an_observing_table_logs_what_it_would_drop_and_the_proxy_enforces_only_identity(new_site):
    site = new_site(observing=True)
    closed = m.identity_policy("shop/p", ingress=[m.ingress("Deny", m.ANYONE, ports=[{"port": 8081}])])
    site.apply(*two_pods())
    ends = site.connect("203.0.113.9")
    site.apply(*two_pods(), m.network_policy("shop/deny"), closed)
    assert talks(*ends)
    assert site.works()
    assert site.works("203.0.113.9")
    assert arrives(udp(site, SERVER, 53), udp(site, CLIENT), (str(site.address(SERVER)), 53))
    assert site.is_refused(port=8081)
    lines = eventually(lambda: (found := site.logs("would be denied"))[2:] and found)
    assert {(line["source"]["pod"], line["protocol"], line["policy"]) for line in lines} == {
        (CLIENT, "TCP", "shop/deny"),
        (None, "TCP", "shop/deny"),
        (CLIENT, "UDP", "shop/deny"),
    }


def test_each_connection_and_denial_is_one_line_with_identities_step_and_rule(site):
    hostile = 'a"; flush ruleset\n\x1b[31m{}\\ é\ud7ff'
    rules = [
        m.ingress("Allow", m.account(CLIENT), ports=[{"port": 8080}], allowPlaintext=True, name=hostile),
        m.ingress("Deny", m.ANYONE, ports=[{"port": 8081}], name="closed"),
    ]
    site.apply(*two_pods(), m.identity_policy("shop/server", ingress=rules))
    assert site.works()
    assert site.is_refused(port=8081)
    assert site.works(port=8082)

    allowed, denied, audited = site.logs("connection", direction="ingress")
    assert allowed["source"]["identity"] == "spiffe://cluster.local/ns/shop/sa/client"
    assert allowed["destination"]["identity"] == "spiffe://cluster.local/ns/shop/sa/server"
    summaries = [(x["verdict"], x["step"], x["policy"], x["rule"], x["outcome"]) for x in (allowed, denied, audited)]
    assert summaries == [
        ("allow", "identity", "shop/server", hostile, "connected"),
        ("deny", "identity", "shop/server", "closed", "refused"),
        ("allow", "default", None, None, "connected"),
    ]
    assert "audit" not in allowed
    assert (audited["audit"]["finding"], audited["audit"]["step"]) == ("would be denied", "default")
    assert len(site.logs("connection", direction="egress")) == 3
    assert "a%22%3B flush ruleset%0A%1B" in site.run("node-b", "nft", "list", "ruleset")
    assert "PRIVATE KEY" not in site.lab.log_path("node-b").read_text()


def test_a_silent_denial_is_logged_once_however_often_the_syn_comes(site):
    site.apply(*two_pods(), m.network_policy("shop/deny", policyTypes=["Egress"]))
    assert site.dial(CLIENT, SERVER, 8080, 3.5) == "silent"
    assert [line["outcome"] for line in site.logs("connection")] == ["silent"]
