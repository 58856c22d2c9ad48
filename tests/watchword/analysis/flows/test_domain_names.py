"""The DNS names in a flow log."""

import json

import pytest
import yaml

from tests import manifests as m
from tests.watchword.analysis.flows.logs import SHOP, lines, log, shop

NAME = "api.example.com"
AUDIT = m.identity_policy("shop/audit", mode="Audit", isolate=["Egress"])


def call(address, name=None, second=0, client="shop/web", port=443):
    [line] = lines(shop(AUDIT), client, address, port, second=second)
    line["destination"] |= {"name": name} if name else {}
    return [line]


@pytest.fixture
def suggest(watchword):
    def peers(*groups):
        text = watchword("suggest", "--egress", "-", stdin=log(*groups)).stdout
        policies = list(filter(None, yaml.safe_load_all(text)))
        rules = (rule for policy in policies if "subject" in policy["spec"] for rule in policy["spec"]["egress"])
        return [peer for rule in rules for peer in rule["to"]], policies, text

    return peers


def test_flows_shows_the_name_beside_the_address(watchword):
    text = log(call("203.0.113.2", NAME, 2), call("203.0.113.1", NAME, 1), call("203.0.113.3"))

    def flows(*arguments):
        return watchword("flows", "-f", "-", *arguments, stdin=text).stdout

    assert f"{NAME} (203.0.113.2, +1)" in flows()
    assert f"{NAME} (203.0.113.1)" in flows("-o", "wide")
    assert [json.loads(line)["destination"].get("name") for line in flows("-o", "json").splitlines()] == [
        NAME,
        NAME,
        None,
    ]
    filters = ("API.example.com.", "*.example.com", "203.0.113.1", "example.com", "api*")
    assert [len(flows("--to", end, "-o", "json").splitlines()) for end in filters] == [2, 2, 1, 0, 0]


def test_suggest_writes_a_name_in_place_of_its_addresses(suggest):
    calls = call("203.0.113.1", NAME), call("203.0.113.2", NAME), call("203.0.113.2", "b.example"), call("203.0.113.3")
    peers, policies, _ = suggest(*calls)
    assert peers == [{"cidr": "203.0.113.3/32"}, {"domainName": NAME}, {"domainName": "b.example"}]
    enforced = [*SHOP, *policies, m.identity_policy("shop/isolate", isolate=["Egress"])]
    assert [m.decision(enforced, "shop/web", to, 443).allowed for to in (NAME, "c.example")] == [True, False]


def test_dns_stays_reachable_with_no_name(suggest):
    peers, policies, _ = suggest(call("203.0.113.53", "ns.example.com", port=53), call("203.0.113.1", NAME))
    assert peers == [{"cidr": "203.0.113.53/32"}, {"domainName": NAME}]
    [for_all] = [policy["spec"] for policy in policies if "subject" not in policy["spec"]]
    assert for_all["egress"][0]["to"] == [{"service": {"namespace": "kube-system", "name": "kube-dns"}}]


def test_an_address_gets_no_rule_once_the_same_pod_has_used_it_by_name(suggest):
    assert suggest(call("203.0.113.1"), call("203.0.113.1", NAME, 1))[0] == [{"domainName": NAME}]
    for unnamed in (call("203.0.113.1", second=2), call("203.0.113.1", client="shop/api")):
        peers, _, text = suggest(unnamed, call("203.0.113.1", NAME, 1))
        assert peers == [{"cidr": "203.0.113.1/32"}, {"domainName": NAME}]
        assert f"other lines show this as {NAME}" in text


def test_a_name_that_no_rule_can_have_is_not_written(suggest):
    assert suggest(call("203.0.113.1", "intranet"))[0] == [{"cidr": "203.0.113.1/32"}]
    for forged in ("*.example.com", "a.example\n", "a.example}, {group: Anyone"):
        peers, _, text = suggest(call("203.0.113.1", forged), call("203.0.113.2", NAME))
        assert (peers, "the log lacks 1 line" in text) == ([{"domainName": NAME}], True)
