"""Reading the DNS names in rules, and deciding on them."""

from ipaddress import ip_address

import pytest

from policy.decide import decide
from policy.flow import Direction, Flow
from policy.peers import DomainName
from policy.ports import Protocol
from policy.readers.document import read_document
from tests import manifests as m
from tests.federated import partner

NAME = "api.example.com"
BASE = [
    m.node("node-a", ["172.18.0.2"], ["10.244.1.0/24"]),
    m.pod("a/web", "node-a", "10.244.1.10", "fd00:1::10"),
    m.pod("b/db", "node-a", "10.244.1.11"),
    m.identity_policy("a/isolate", isolate=["Egress"]),
]


def identity(*names, action="Allow", **rule):
    return m.identity_policy("a/p", egress=[m.egress(action, *({"domainName": name} for name in names), **rule)])


def cluster_identity(*names):
    return m.cluster_identity_policy("p", egress=identity(*names)["spec"]["egress"])


def anp(*names, action="Allow", **rule):
    return m.admin_policy("p", egress=[m.egress(action, {"domainNames": list(names)}, **rule)])


def cnp(*names, action="Accept"):
    return m.cluster_network_policy("p", "Admin", egress=[m.egress(action, {"domainNames": list(names)})])


KINDS = pytest.mark.parametrize("make", [identity, cluster_identity, anp, cnp])


def answer(documents, *names, address="203.0.113.9", port=443, protocol="TCP"):
    cluster = m.cluster_of(*BASE, *documents)
    server = cluster.named(cluster.endpoint(ip_address(address)), names)
    client = cluster.endpoint(ip_address("fd00:1::10" if ":" in address else "10.244.1.10"))
    return decide(cluster, Flow.new(client, server, Protocol(protocol), port), Direction.EGRESS)


@KINDS
def test_letter_case_and_a_final_dot_do_not_matter(make):
    policy, problems = read_document(make("API.Example.com.", "*.CDN.example.com", "_sip._tcp.example.com"))
    patterns = (NAME, "*.cdn.example.com", "_sip._tcp.example.com")
    assert (policy.egress[0].peers, list(problems)) == (tuple(map(DomainName, patterns)), [])


@pytest.mark.parametrize(
    "name",
    [
        *("", ".", "*", "com", "*.com", "**.example.com", "a.*.example.com", "a*.example.com", "a..example.com"),
        *(
            "example.com..",
            "-a.example.com",
            "a b.example.com",
            "example.com\n",
            "example.com:443",
            "https://a.example",
        ),
        *(
            "bücher.example",
            "\N{KELVIN SIGN}.example",
            f"{'a' * 64}.example",
            f"{'a' * 60}." * 5,
            "192.0.2.1",
            7,
            ["a.b"],
        ),
    ],
)
def test_a_bad_name_is_an_error_and_its_rule_matches_nothing(name):
    for make in (identity, anp):
        policy, problems = read_document(make(NAME, name))
        assert any(not problem.warning and "write" in problem.message for problem in problems)
        assert policy.egress[0].peers == ()


@pytest.mark.parametrize(
    "document",
    [
        identity(NAME, action="Deny"),
        m.identity_policy("a/p", ingress=[m.ingress("Allow", {"domainName": NAME})]),
        m.identity_policy("a/p", egress=[m.egress("Allow", m.ANYONE, exceptTo=[{"domainName": NAME}])]),
        m.identity_policy("a/p", egress=[m.egress("Deny", m.ANYONE, exceptTo=[{"domainName": NAME}])]),
        *(make(NAME, action=action) for make in (anp, cnp) for action in ("Deny", "Pass")),
    ],
)
def test_a_name_is_refused_with_the_reason_unless_an_egress_rule_allows_it(document):
    [problem] = read_document(document).problems
    assert not problem.warning
    assert "without looking its name up" in problem.message


@pytest.mark.parametrize(
    "document",
    [
        m.admin_policy("p", ingress=[m.ingress("Allow", {"domainNames": [NAME]})]),
        m.baseline_policy(egress=[m.egress("Allow", {"domainNames": [NAME]})]),
    ],
)
def test_an_api_with_no_such_field_refuses_it(document):
    assert ("domainNames", False) in [(each.path[-1], each.warning) for each in read_document(document).problems]


@pytest.mark.parametrize("action", ["Deny", "Pass"])
def test_a_deny_or_a_pass_with_a_name_denies_all_egress(action):
    [rule] = read_document(anp(NAME, action=action, ports=[{"portNumber": {"port": 443}}])).object.egress
    [control] = read_document(m.cluster_identity_policy("p", egress=[m.egress("Deny", m.ANYONE)])).object.egress
    assert (rule.action, rule.peers, rule.ports) == (control.action, control.peers, None)


@KINDS
@pytest.mark.parametrize(("address", "protocol"), [("203.0.113.9", "TCP"), ("2001:db8::9", "UDP")])
def test_an_address_is_allowed_only_under_an_allowed_name(make, address, protocol):
    given = [(NAME,), ("edge.cdn.example", NAME), (), ("example.com",), (f"x.{NAME}",), (f"{NAME}.evil.example",)]
    verdicts = [answer([make(NAME)], *names, address=address, protocol=protocol).allowed for names in given]
    assert verdicts == [True, True, False, False, False, False]


def test_a_wildcard_is_one_or_more_whole_labels():
    names = ("a.example.com", "a.b.example.com", "example.com", "badexample.com")
    assert [answer([identity("*.example.com")], name).allowed for name in names] == [True, True, False, False]


def test_the_ports_and_exceptions_of_the_rule_hold():
    policy = [identity(NAME, ports=[{"port": 443}], exceptTo=[{"cidr": "192.168.0.0/16"}])]
    tries = ({}, {"port": 80}, {"protocol": "UDP"}, {"address": "192.168.0.1"})
    assert [answer(policy, NAME, **each).allowed for each in tries] == [True, False, False, False]


@pytest.mark.parametrize(
    "address",
    ["10.244.1.11", "10.244.1.99", "172.18.0.2", "10.96.0.7", "198.51.100.7", "169.254.169.254", "fd00:ec2::254"],
)
def test_a_name_opens_no_address_of_the_cluster_and_no_reserved_one(address):
    others = [m.service("b/db", {"app": "db"}, [{"port": 443}], clusterIP="10.96.0.7"), partner()]
    assert not answer([identity(NAME), *others], NAME, address=address).allowed
    assert answer([identity(NAME), *others], NAME, address="192.168.0.1").allowed


def test_a_name_has_the_step_of_its_policy():
    isolated = m.network_policy("a/np", policyTypes=["Egress"])
    denied = m.identity_policy("a/deny", egress=[m.egress("Deny", {"cidr": "203.0.113.0/24"})])
    cases = ([identity(NAME), isolated], [identity(NAME), denied], [anp(NAME), isolated, denied])
    found = [answer(documents, NAME) for documents in cases]
    assert [(each.verdict, each.step) for each in found] == [
        ("deny", "network-policy"),
        ("deny", "identity"),
        ("allow", "admin"),
    ]
