"""Which of the connections that `diff` closes are in use. test_page.py has the same on the page of `matrix`."""

import json
import re
from pathlib import Path

import pytest

from tests import manifests as m
from tests.watchword.analysis.flows.logs import lines, log
from tests.watchword.analysis.flows.records import DENIED, ago, both_sides, flow, records, report, saved, withheld

WEB, API, DB, PAY = "shop/deploy/web", "shop/deploy/api", "shop/deploy/db", "pay/deploy/gateway"
WORKLOADS = [
    m.namespace("shop", "enforce"),
    m.namespace("pay", "enforce"),
    *(m.controller(name.replace("/deploy", "")) for name in (WEB, API, DB, PAY)),
]


def allow(client, server, port):
    (namespace, _, name), rule = server.split("/"), {"ports": [{"port": port}]}
    peer = m.account(client.replace("/deploy", "")) if "/deploy/" in client else {"cidr": client}
    return m.identity_policy(
        f"{namespace}/{name}-{port}", subject={"serviceAccounts": [name]}, ingress=[m.ingress("Allow", peer, **rule)]
    )


POLICIES = [allow(WEB, API, 8080), allow(API, DB, 5432), allow(API, PAY, 8443), allow("203.0.113.0/24", WEB, 443)]
RECORDED = [report("shop"), report("pay")]


@pytest.fixture
def diff(watchword):
    """Deletes every policy."""

    def run(flows, *arguments):
        Path("old.json").write_text(json.dumps([*WORKLOADS, *POLICIES]))
        Path("new.json").write_text(json.dumps(WORKLOADS))
        given = ("--flows", "-") if flows else ()
        result = watchword("diff", "-f", "old.json", "--to", "new.json", *given, *arguments, stdin=flows)
        assert result.exit_code == 1, result.output
        return result.stdout

    return run


def uses(diff, flows):
    return {change["ports"][0]["first"]: change["use"] for change in json.loads(diff(flows, "-o", "json"))["changes"]}


def states(diff, *objects):
    return {port: use["state"] for port, use in uses(diff, saved(*objects)).items()}


def test_a_closed_connection_that_is_in_use_is_marked_in_every_format(diff):
    text = saved(*RECORDED, *records(*both_sides(API, DB, 5432, count=1234), flow("ingress", API, WEB, 9090)))
    flows = [{"from": API, "to": DB, "protocol": "TCP", "port": 5432, "count": 1234, "sampled": False}]
    assert uses(diff, text)[5432] == {"state": "used", "flows": [flows[0] | {"lastSeen": ago(hours=3)}]}
    assert uses(diff, text)[8080] == {"state": "not-seen", "flows": []}
    table = diff(text)
    assert re.findall(r"^closes .* (\d+)/TCP .*  (yes|not seen) *$", table, re.MULTILINE) == [
        ("8443", "not seen"),
        ("8080", "not seen"),
        ("5432", "yes"),
        ("443", "not seen"),
    ]
    assert re.search(f"{API} +{DB} +5432/TCP +1,234 +{ago(hours=3)}", table)
    assert f"The record covers {ago(days=7)}" in table
    assert f"| `{API}` | `{DB}` | `5432/TCP` | `1,234` |" in diff(text, "-o", "markdown")


def test_with_no_flows_the_use_is_unknown(diff):
    assert {use["state"] for use in uses(diff, None).values()} == {"unknown"}
    for output in ("table", "markdown"):
        assert "What is in use is not known" in diff(None, "-o", output)


@pytest.mark.parametrize(
    ("objects", "unknown"),
    [
        (RECORDED, set()),
        (records(flow("ingress", DB, WEB, 1)), {443, 5432, 8080, 8443}),  # no NamespaceReport says what it covers
        ([report("pay")], {443, 5432, 8080}),
        ([report("shop")], set()),  # the client's record speaks for its connections to pay
        ([report("shop"), *records(withheld(API, "pay/svc/gateway:80"))], {8443}),
        ([report("shop", leftOut=1), report("pay")], {443, 5432, 8080}),
        ([*RECORDED, *records(flow("ingress", WEB, API, 1), leftOut=1)], {443}),
        ([*RECORDED, *records(flow("ingress", WEB, {}, 443))], {443}),
        ([*RECORDED, *records(flow("ingress", WEB, {"address": "damaged"}, 443))], {443}),
        ([*RECORDED, *records(*both_sides(API, DB, 0))], {5432}),
        ([*RECORDED, *records(*both_sides(API, DB, 0, answer=DENIED, outcome="refused"))], set()),
    ],
)
def test_only_a_whole_record_can_say_not_seen(diff, objects, unknown):
    assert states(diff, *objects) == {
        port: "unknown" if port in unknown else "not-seen" for port in (443, 5432, 8080, 8443)
    }


@pytest.mark.parametrize(
    ("recorded", "used"),
    [
        (flow("ingress", WEB, {"address": "203.0.113.9"}, 443), {443}),
        (flow("ingress", WEB, {"address": "198.51.100.9"}, 443), set()),
        (flow("ingress", DB, API, 5432, count=0, outcome="open"), {5432}),
        (flow("ingress", DB, API, 5432, protocol="UDP"), set()),
        (flow("ingress", DB, "shop/rollout/api", 5432), {5432}),
        (flow("ingress", DB, API, 5432, answer=DENIED, outcome="refused"), set()),
        (flow("egress", API, DB, 5432), {5432}),
        (flow("egress", API, DB, 5432, outcome="direct", deniedByDestination=True), set()),
    ],
)
def test_only_a_connection_that_was_made_counts(diff, recorded, used):
    assert {port for port, state in states(diff, *RECORDED, *records(recorded)).items() if state == "used"} == used


def test_a_log_shows_what_is_used_by_its_pods_names_and_leaves_the_rest_unknown(diff):
    pods = [
        m.pod("shop/api-5f7c9-x2x4z", "node-a", "10.244.1.7", account="api"),
        m.pod("shop/db-77d4b-q9w8n", "node-a", "10.244.1.8", account="db"),
        m.pod("shop/intruder", "node-a", "10.244.1.9", account="api"),
    ]
    cluster = m.cluster_of(WORKLOADS[0], *pods, *POLICIES)
    text = log(*(lines(cluster, client, "10.244.1.8", 5432) for client in ("10.244.1.7", "10.244.1.7", "10.244.1.9")))
    found = uses(diff, text)
    assert [each["count"] for each in found.pop(5432)["flows"]] == [2]
    assert {use["state"] for use in found.values()} == {"unknown"}
    assert "were not read: shop/intruder" in diff(text)
