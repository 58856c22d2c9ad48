"""Importing Cilium's `toFQDNs`."""

import itertools
import os
import random
from ipaddress import ip_address, ip_network

import pytest

from policy.decide import decide
from policy.flow import Direction, Flow
from policy.ports import Protocol
from tests import manifests as m
from tests.watchword.analysis.importer.calico_model import calico
from tests.watchword.analysis.importer.cilium_model import cilium
from tests.watchword.analysis.importer.test_engines import OUTSIDE, SHOP, Imported

NAME = "api.example.com"
NAMESPACE = "k8s:io.kubernetes.pod.namespace"
FIRST_SEED, LAST_SEED = map(int, os.environ.get("WATCHWORD_SEEDS", "1-15").split("-"))


def to(*entries, port=443, **conditions):
    ports = {"toPorts": [{"ports": [{"port": str(port), "protocol": "TCP"}], **conditions}]} if port else {}
    return {"toFQDNs": [{"matchPattern" if "*" in entry else "matchName": entry} for entry in entries], **ports}


def to_dns(queries="*"):
    ports = {"ports": [{"port": "53", "protocol": "ANY"}], "rules": {"dns": [{"matchPattern": queries}]}}
    return {"toEndpoints": [m.apps("db")], "toPorts": [ports]}


def for_api(*rules, queries="*"):
    return cilium("shop/api", endpointSelector=m.apps("api"), egress=[*rules, *([to_dns(queries)] if queries else [])])


def reaches(imported, name, client="api", port=443, address=OUTSIDE):
    server = imported.cluster.named(imported.end(address), (name,) if name else ())
    flow = Flow.new(imported.end(client), server, Protocol.TCP, port)
    return decide(imported.cluster, flow, Direction.EGRESS).allowed


def test_exact_names_and_any_depth_are_translated():
    imported = Imported(for_api(to("API.example.com.", "**.cdn.example.com")))
    names = (NAME, "a.cdn.example.com", "a.b.cdn.example.com", "cdn.example.com", f"x.{NAME}", None)
    assert (imported.status, [reaches(imported, name) for name in names]) == (0, [True] * 3 + [False] * 3)
    assert not reaches(imported, NAME, port=80)
    assert "Before Cilium 1.19" in imported.text


@pytest.mark.parametrize("pattern", ["*.example.org", "*", "a*.example.org", "*.*.example.org", "**.org"])
def test_a_pattern_that_would_be_wider_here_is_left_out_alone(pattern):
    imported = Imported(for_api(to(NAME, pattern)))
    verdicts = [reaches(imported, name) for name in (NAME, "a.example.org", "a.b.example.org")]
    assert (imported.status, verdicts, f'"{pattern}"' in imported.report) == (1, [True, False, False], True)


@pytest.mark.parametrize("rule", [to("*.example.com"), to(NAME, rules={"http": [{"method": "GET"}]})])
def test_a_name_that_is_left_out_can_be_restored_from_its_comment(rule):
    imported = Imported(for_api(rule))
    assert (imported.status, reaches(imported, NAME)) == (1, False)
    assert "#   to: [{domainName: " in imported.text


@pytest.mark.parametrize(("queries", "status"), [("*", 0), ("*.example.com", 1)])
def test_the_allow_of_dns_is_kept_if_it_lets_every_query_through(queries, status):
    imported = Imported(for_api(to(NAME), queries=queries))
    assert (imported.status, imported.allows("api", "db", 53, "UDP")) == (status, not status)
    assert ("limits DNS queries" if status else "every DNS query") in imported.text
    assert (reaches(imported, NAME), imported.allows("api", "db", 80)) == (True, False)


@pytest.mark.parametrize(("selector", "works"), [(m.apps("api"), True), ({}, True), (m.apps("web"), False)])
def test_a_name_is_left_out_for_pods_whose_look_ups_cilium_does_not_see(selector, works):
    imported = Imported(
        for_api(to(NAME), queries=None), cilium("shop/dns", endpointSelector=selector, egress=[to_dns()])
    )
    assert (imported.status, reaches(imported, NAME)) == (int(not works), works)
    assert ("rules.dns for all the pods of shop/api" in imported.report) == (not works)
    assert ("#   to: [{domainName: " in imported.text) == (not works)


def test_a_name_opens_nothing_that_another_engine_closes():
    def with_calico(selector="app == 'api'", **destination):
        rule = {"action": "Allow", "protocol": "TCP", "destination": destination}
        return Imported(
            for_api(to(NAME, port=None)), calico("NetworkPolicy", "shop/p", selector=selector, egress=[rule])
        )

    by_port, by_network = with_calico(ports=[443]), with_calico(nets=["198.51.100.0/24"])
    assert (by_port.status, reaches(by_port, NAME), reaches(by_port, NAME, port=80)) == (0, True, False)
    assert (by_network.status, reaches(by_network, NAME)) == (1, False)
    # The account needs a Deny of what its namespace may reach, and no Deny can spare a name.
    for_all = with_calico("all()", ports=[443])
    assert (for_all.status, reaches(for_all, NAME), reaches(for_all, None)) == (1, False, False)


def test_a_name_is_left_out_for_an_account_of_which_only_some_pods_have_it():
    other = m.pod("shop/extra", "here", "10.0.0.6", account="api")
    imported = Imported(for_api(to(NAME)), base=[*SHOP, other])
    assert (imported.status, reaches(imported, NAME), "only some of the pods" in imported.report) == (1, False, True)


@pytest.mark.parametrize("seed", range(FIRST_SEED, LAST_SEED + 1))
def test_random_policies_never_allow_more_and_allow_the_same_if_they_are_exact(seed):
    chance, names = random.Random(seed), ("a.example", "b.example")
    pods = {"web": "shop", "api": "shop", "db": "shop", "teller": "bank", "extra": "new"}
    selectors = [
        ({}, set(pods)),
        (m.apps("api"), {"api"}),
        ({"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["web"]}]}, set(pods) - {"web"}),
        ({"matchExpressions": [{"key": NAMESPACE, "operator": "NotIn", "values": ["new"]}]}, set(pods) - {"extra"}),
    ]
    documents, model = [], []
    for number in range(chance.randint(2, 4)):
        (selector, selected), scope = chance.choice(selectors), chance.choice(["", "shop"])
        name, network = chance.choice([*names, *names, None]), chance.choice(["192.0.2.0/24", "0.0.0.0/0"])
        port, denies = chance.choice([80, 443, None]), not name and chance.random() < 0.6
        rule = to(name or "", port=port)
        rule = rule if name else {"toCIDR": [network]} | ({"toPorts": rule["toPorts"]} if port else {})
        rules = {"egressDeny" if denies else "egress": [rule]}
        documents.append(cilium(f"{scope}/p{number}".lstrip("/"), endpointSelector=selector, **rules))
        model.append(({pod for pod in selected if scope in ("", pods[pod])}, denies, name, ip_network(network), port))
    selector, proxied = chance.choice([selectors[0], *selectors])
    documents.append(cilium("dns", endpointSelector=selector, egress=[to_dns()], enableDefaultDeny={"egress": False}))
    imported = Imported(*documents)
    later = m.pod("new/extra", "here", "10.0.0.6")
    imported.cluster = m.cluster_of(*SHOP, later, *imported.policies)
    for pod, name, address, port in itertools.product(pods, (*names, None), (OUTSIDE, "198.51.100.1"), (80, 443)):
        own = [rule for selected, *rule in model if pod in selected]
        matched = [
            denies
            for denies, its_name, network, its_port in own
            if its_port in (None, port)
            if (its_name == name and pod in proxied if its_name else ip_address(address) in network)
        ]
        original, verdict = not own or (bool(matched) and not any(matched)), reaches(imported, name, pod, port, address)
        assert verdict == original or (imported.status and not verdict), (pod, name, address, port, imported.text)
