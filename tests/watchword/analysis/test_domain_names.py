"""DNS names in `explain`, `verify`, `matrix`, `diff` and `check`."""

import json
from ipaddress import ip_address
from pathlib import Path

import pytest

from policy.objects import Ref
from policy.resolvers import DnsSettings
from tests import manifests as m
from watchword.analysis.placement import manifest_of
from watchword.analysis.snapshot import Snapshot
from watchword.sources.installation import Installation
from watchword.sources.listing import Listing
from watchword.verify.case import Case

NAME = "api.example.com"
HTTPS = [{"port": 443}]
SHOP = [
    m.node("ip-10-0-0-11.ec2.internal", ["172.18.0.2"], ["10.244.1.0/24"]),
    m.namespace("shop", "enforce"),
    m.pod("shop/web"),
    m.pod("open/tool"),
    m.service("shop/web", {"app": "web"}, HTTPS),
    m.identity_policy("shop/isolate", isolate=["Egress"]),
]
TO_DNS = m.egress("Allow", {"service": {"namespace": "kube-system", "name": "kube-dns"}})
KUBE_DNS = [
    m.pod("kube-system/coredns"),
    m.service("kube-system/kube-dns", {"app": "coredns"}, [{"port": 53, "protocol": "UDP"}]),
]


def allowing(*names, more=()):
    rule = m.egress("Allow", *({"domainName": name} for name in names), ports=HTTPS)
    return m.identity_policy("shop/names", egress=[rule, *more])


def cidr(action, network, **rule):
    return m.egress(action, {"cidr": network}, **rule)


@pytest.fixture
def run(watchword):
    return lambda command, documents, *rest: watchword(command, "-f", "-", *rest, stdin=json.dumps([*SHOP, *documents]))


@pytest.fixture
def explain(run):
    return lambda documents, *ends: json.loads(run("explain", documents, *ends, "-o", "json").stdout)


def test_explain_takes_a_name(explain, run):
    policy = [allowing(NAME, "*.cdn.example.com")]
    servers = (NAME, "API.example.com.", "a.b.cdn.example.com", "*.cdn.example.com", "cdn.example.com", "example.com")
    assert [explain(policy, "shop/web", to, 443)["verdict"] for to in servers] == ["allow"] * 4 + ["deny"] * 2
    found = explain(policy, "shop/web", NAME, 80)
    assert (found["verdict"], found["to"]["name"], found["addressMadeUp"]) == ("deny", NAME, True)
    assert f"write {NAME}@ADDRESS" in run("explain", policy, "shop/web", NAME, 443).stdout


def test_a_wildcard_stands_for_every_name_below_it(explain, run):
    outcomes = explain([allowing(NAME)], "shop/web", "*.example.com", 443)["outcomes"]
    assert [(each["to"]["name"], each["verdict"]) for each in outcomes] == [("*.example.com", "deny"), (NAME, "allow")]
    assert "It depends on the name." in run("explain", [allowing(NAME)], "shop/web", "*.example.com", 443).stdout


def test_a_name_is_at_a_public_address_that_no_rule_singles_out_unless_it_is_given_one(explain):
    policy = [allowing(NAME, more=[cidr("Deny", "192.0.2.0/24"), cidr("Allow", "10.0.0.0/8")])]
    allowed = (NAME, f"{NAME}@192.168.0.1", "other.example@10.1.1.1")
    denied = ("other.example", f"{NAME}@192.0.2.1", f"{NAME}@169.254.169.254", f"{NAME}@172.18.0.2")
    verdicts = [explain(policy, "shop/web", to, 443)["verdict"] for to in (*allowed, *denied)]
    assert verdicts == ["allow"] * 3 + ["deny"] * 4


@pytest.mark.parametrize(
    ("source", "destination", "advice"),
    [
        (NAME, "shop/web", "only a server"),
        ("shop/web", "ip-10-0-0-12.ec2.internal", "the node ip-10-0-0-11.ec2.internal"),
        ("shop/web", "web.shop", "shop/svc/web"),
        ("shop/web", "web.shop.svc.cluster.local", "shop/svc/web"),
        ("shop/web", f"{NAME}@there", "NAME@ADDRESS"),
        ("shop/web", "10.0.0.256", "there is no workload"),
        ("shop/web", "a.*.example.com", "there is no workload"),
    ],
)
def test_what_was_probably_not_meant_as_a_name_is_refused(run, source, destination, advice):
    result = run("explain", [], source, destination, 443)
    assert (result.exit_code, advice in result.stderr) == (2, True), result.stderr


def test_a_node_comes_before_a_name_unless_that_has_a_final_dot(explain):
    node = SHOP[0]["metadata"]["name"]
    verdicts = [explain([allowing(node)], "shop/web", to, 443)["verdict"] for to in (node, f"{node}.")]
    assert verdicts == ["deny", "allow"]


@pytest.mark.parametrize("name", [NAME, "*.example.com"])
def test_the_remedy_allows_the_name(explain, name):
    [policy] = explain([], "shop/web", name, 443)["remedy"]["policies"]
    assert policy["spec"]["egress"][0]["to"] == [{"domainName": name}]
    assert [explain([policy], "shop/web", to, 443)["verdict"] for to in (name, "example.org")] == ["allow", "deny"]


def test_no_network_policy_is_written_for_a_made_up_address(explain):
    isolated = [m.network_policy("shop/np", policyTypes=["Egress"])]
    remedy = explain(isolated, "shop/web", NAME, 443)["remedy"]
    assert (remedy["policies"], [each["policy"] for each in remedy["mustChange"]]) == ([], ["shop/np"])
    assert "203.0.113.9/32" in explain(isolated, "shop/web", f"{NAME}@203.0.113.9", 443)["remedy"]["yaml"]


def test_verify_checks_a_name_offline_and_does_not_probe_it(run):
    rows = [f"{NAME} TCP 443 allow", "example.org TCP 443 deny", "*.example.com TCP 443 deny", "192.0.2.1 TCP 443 deny"]
    Path("t.tsv").write_text("from to protocol port verdict\n" + "".join(f"shop/web {row}\n" for row in rows))
    result = run("verify", [allowing(NAME)], "--expect", "t.tsv")
    assert (result.exit_code, "1 mismatch" in result.stdout) == (1, True)
    assert f"*.example.com ({NAME})" in result.stdout
    snapshot = Snapshot([manifest_of(each) for each in (*SHOP, allowing(NAME))], Installation())
    assert Case.load(snapshot, "t.tsv", "default", None).unprobed_lines == [2, 3, 4]


def pairs(result, key="connections"):
    entries = json.loads(result.stdout)[key]
    return {(client, server) for entry in entries for client in entry["from"] for server in entry["to"]}


def test_the_matrix_lists_a_name_for_those_that_have_a_rule_for_it(run):
    policy = [allowing(NAME, "*.cdn.example.com")]
    assert [NAME, "443/TCP"] in [line.split()[2:4] for line in run("matrix", policy).stdout.splitlines()]
    everywhere = ("open/tool", "0.0.0.0/0")
    assert pairs(run("matrix", policy, "--to", NAME, "-o", "json")) == {("shop/web", NAME), everywhere}
    found = pairs(run("matrix", policy, "--to", "a.cdn.example.com", "-o", "json"))
    assert found == {("shop/web", "*.cdn.example.com"), everywhere}
    assert pairs(run("matrix", policy, "--to", "example.org", "-o", "json")) == {everywhere}
    assert run("matrix", policy, "--from", NAME).exit_code == 2


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        (allowing("example.org"), allowing("example.org", NAME), NAME),
        (allowing(NAME), allowing("*.example.com"), "*.example.com"),
        (
            allowing("example.org", more=[cidr("Allow", "0.0.0.0/0", exceptTo=[{"cidr": "192.168.0.0/16"}])]),
            allowing("example.org", NAME, more=[cidr("Allow", "0.0.0.0/0", exceptTo=[{"cidr": "192.168.0.0/16"}])]),
            f"{NAME}@192.168.0.0/16",
        ),
    ],
)
def test_diff_shows_a_name_that_opens_or_closes(run, old, new, changed):
    for before, after, effect in ((old, new, "opens"), (new, old, "closes")):
        Path("new.json").write_text(json.dumps(after))
        result = run("diff", [before], "--overlay", "--to", "new.json")
        assert result.exit_code == 1
        rows = [line.split()[:4] for line in result.stdout.splitlines() if line.startswith(("opens", "closes"))]
        assert rows == [[effect, "shop/web", changed, "443/TCP"]]
        assert run("diff", [after], "--overlay", "--to", "new.json").stdout == "No connection changes.\n"


@pytest.fixture
def warnings(run):
    def check(documents, *arguments):
        report = json.loads(run("check", documents, "-o", "json", *arguments).stdout)
        assert report["valid"]
        return [
            f"{each['field']}: {each['message']}" for each in report["warnings"] if "cuts off" not in each["message"]
        ]

    return check


@pytest.mark.parametrize("servers", [[], KUBE_DNS], ids=["assumed", "given"])
def test_check_warns_of_a_name_whose_pods_reach_no_trusted_resolver(warnings, servers):
    elsewhere = cidr("Allow", "192.0.2.53/32", ports=[{"port": 53, "protocol": "UDP"}])
    for more in ([], [elsewhere]):
        [warning] = warnings([*servers, allowing(NAME, more=more)])
        assert warning.startswith("spec.egress[0]: has DNS names")
        assert "shop/web" in warning
    assert warnings([*servers, allowing(NAME, more=[TO_DNS])]) == []
    assert warnings([*servers, allowing(NAME, more=[elsewhere])], "--dns-resolver", "192.0.2.53") == []
    assert len(warnings([*servers, allowing(NAME, more=[TO_DNS])], "--dns-resolver", "192.0.2.53")) == 1


def test_check_counts_the_nodes_cache_only_where_one_runs(warnings):
    documents = [*KUBE_DNS, allowing(NAME, more=[cidr("Allow", "169.254.20.10/32")])]
    assert len(warnings(documents)) == 1
    assert warnings([*documents, m.controller("kube-system/node-local-dns", "DaemonSet", host=True)]) == []


def test_check_warns_of_a_resolver_that_is_enrolled_or_denies_the_pods(warnings):
    policy = allowing(NAME, more=[TO_DNS])
    admitted = m.identity_policy("kube-system/all", ingress=[m.ingress("Allow", m.ANYONE)])
    enrolled = [*KUBE_DNS, m.namespace("kube-system", "enforce")]
    [warning] = warnings([*enrolled, admitted, policy])
    assert "kube-system/kube-dns is enrolled" in warning
    assert warnings([*enrolled, admitted]) == []
    assert ["no way to a trusted resolver" in each for each in warnings([*enrolled, policy])].count(True) == 1


def test_check_finds_name_rules_that_never_take_effect(warnings):
    policy = allowing(NAME, more=[TO_DNS])
    only_dns = m.network_policy("shop/np", policyTypes=["Egress"], egress=[{"ports": [{"protocol": "UDP"}]}])
    denied = m.identity_policy("shop/deny", egress=[m.egress("Deny", {"group": "Anonymous"})])
    assert ["NetworkPolicy shop/np closes" in each for each in warnings([policy, only_dns])] == [True]
    assert ["can never take effect" in each for each in warnings([policy, denied])] == [True]
    only_dns["spec"]["egress"].append({"to": [{"ipBlock": {"cidr": "192.168.0.0/16"}}]})
    assert warnings([policy, only_dns]) == []


def test_a_warning_after_a_list_of_names_is_at_its_own_peer(warnings):
    nothing = {"pods": {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "shop"}}}}
    nothing["pods"]["podSelector"] = m.apps("gone")
    rule = m.egress("Allow", {"domainNames": [NAME, "example.org"]}, nothing, {"namespaces": {}})
    assert [each.partition(":")[0] for each in warnings([m.admin_policy("p", egress=[rule])])] == [
        "spec.egress[0].to[1]"
    ]


def test_the_trusted_resolvers_are_read_from_the_agents():
    def settings(*arguments):
        agents = m.controller("watchword/watchword-agent", "DaemonSet")
        agents["spec"]["template"]["spec"]["containers"][0]["args"] = list(arguments)
        listing = Listing.__new__(Listing)
        listing.manifests = [manifest_of(agents)]
        return listing.installation("watchword").dns

    assert settings() == DnsSettings()
    assert settings("--dns-service=dns/main") == DnsSettings((Ref("Service", "dns", "main"),), ())
    assert settings("--dns-resolver", "192.0.2.53") == DnsSettings((), (ip_address("192.0.2.53"),))
