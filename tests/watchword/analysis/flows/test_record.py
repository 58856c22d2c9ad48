"""`flows` and `suggest` on a saved record. test_record_client.py has them on a server."""

import json
import re
from pathlib import Path

import pytest
import yaml

from tests import manifests as m
from tests.watchword.analysis.flows.logs import SHOP, lines, log, shop
from tests.watchword.analysis.flows.records import (
    DENIED,
    ago,
    both_sides,
    flow,
    records,
    report,
    saved,
    withheld,
    workload,
)

WEB, API, DB, PAY = "shop/deploy/web", "shop/deploy/api", "shop/sts/db", "pay/deploy/gateway"
AUDITED = {"audit": DENIED}
PLAIN = {"mtls": False, "outcome": "direct"}
REFUSED = {"mtls": False, "outcome": "refused"}
ISOLATED = {"verdict": "deny", "step": "identity", "kind": "IdentityPolicy", "policy": "shop/egress"}
WEEK = [
    report("shop"),
    *records(
        *both_sides(WEB, API, 8080, count=6720, last=ago(minutes=5)),
        flow("ingress", DB, API, 5432, count=40, first=ago(days=5), last=ago(days=4), **AUDITED),
        flow("egress", API, {"domainName": "example.com"}, 443, dialled="example.com:443", sampled=True, **PLAIN),
    ),
]


def table(watchword, text, *arguments):
    """The rows, with no age, and standard error."""
    result = watchword("flows", "-f", "-", *arguments, stdin=text)
    assert result.exit_code == 0, result.output
    return rows_of(result), result.stderr


def rows_of(result):
    return [" | ".join(re.split(r"  +", row)[:8]) for row in result.stdout.splitlines()[2:]]


def suggested(watchword, *objects, flags=()):
    result = watchword("suggest", "-", *flags, stdin=saved(*objects))
    assert result.exit_code == 0, result.output
    policies = list(filter(None, yaml.safe_load_all(result.stdout)))
    rules = [rule for each in policies for side in ("ingress", "egress") for rule in each["spec"].get(side, ())]
    return rules, result.stdout


def test_the_table_counts_a_connection_once_and_says_what_it_covers(watchword):
    rows, notes = table(watchword, saved(*WEEK))
    assert rows == [
        "shop/sa/api | example.com | 443/TCP | no | egress | allow | default | >=1",
        "shop/sa/api | shop/sa/db | 5432/TCP | yes | ingress | would be denied | default | 40",
        "shop/sa/web | shop/sa/api | 8080/TCP | yes | ingress | allow | default | 6,720",
    ]
    assert notes.splitlines() == [
        f"note: the record covers {ago(days=7)} to its latest flow, at {ago(minutes=5)}",
        "note: >= marks a count that was sampled, so there were at least that many",
    ]


@pytest.mark.parametrize(
    "form",
    [
        lambda: json.dumps({"kind": "List", "items": WEEK}),
        lambda: yaml.safe_dump(json.loads(saved(*WEEK))),
        lambda: "# October\n\n" + yaml.safe_dump_all(WEEK, explicit_start=True).replace("'", ""),
        lambda: saved(*WEEK).replace("\n", "\r\n").encode("utf-16"),
        lambda: saved(*WEEK).encode("utf-8-sig"),
        lambda: saved(*WEEK) + saved(*WEEK),
    ],
)
def test_a_record_reads_the_same_however_it_was_saved(watchword, form):
    assert table(watchword, form()) == table(watchword, saved(*WEEK))


def test_since_marks_totals_and_warns_if_it_reaches_back_too_far(watchword):
    rows, notes = table(watchword, saved(*WEEK), "--since", "1h")
    assert (rows, "warning" in notes) == (
        ["shop/sa/web | shop/sa/api | 8080/TCP | yes | ingress | allow | default | <=6,720"],
        False,
    )
    rows, notes = table(watchword, saved(*WEEK), "--since", "8d")
    assert rows == table(watchword, saved(*WEEK))[0]
    assert f"warning: --since reaches further back than the record, which begins at {ago(days=7)}" in notes
    expired = [report("shop", since=ago(days=90), retentionDays=3), *WEEK[1:]]
    assert f"which begins at {ago(days=3, minutes=5)}" in table(watchword, saved(*expired), "--since", "4d")[1]


def test_what_is_missing_is_told(watchword):
    assert "does not say what period it covers for shop" in table(watchword, saved(*WEEK[1:]))[1]
    assert "is an empty list" in table(watchword, saved())[1]
    lossy = report("shop", leftOut=5, lastLeftOut=ago(days=2)), *records(flow("ingress", DB, API, 1), leftOut=1000)
    assert "has left out, of shop, shop/sts/db: 1,005" in table(watchword, saved(*lossy))[1]
    assert "has left out, of shop/sts/db: 1,000" in table(watchword, saved(*lossy), "--since", "1d")[1]
    assert "# REVIEW: parts of the record" in suggested(watchword, *lossy)[1]
    assert "# REVIEW: parts of the record" not in suggested(watchword, *WEEK)[1]


@pytest.mark.parametrize(
    ("arguments", "ports", "warned"),
    [
        ("--to shop/db-*", ["5432/TCP"], False),
        ("--from shop/sa/web", ["8080/TCP"], False),
        ("--to *.com --plaintext", ["443/TCP"], False),
        ("--audit", ["5432/TCP"], False),
        ("--to shop/db-0", [], True),
        ("--to 10.244.0.0/16", [], True),
    ],
)
def test_a_filter_that_the_record_cannot_answer_is_warned_of(watchword, arguments, ports, warned):
    rows, notes = table(watchword, saved(*WEEK), *arguments.split())
    assert ([row.split(" | ")[2] for row in rows], "has no pod's name" in notes) == (ports, warned)


@pytest.mark.parametrize("arguments", ["-o json", "-o wide", "--node node-a", "--follow"])
def test_a_record_is_never_passed_off_as_log_lines(watchword, arguments):
    result = watchword("flows", "-f", "-", *arguments.split(), stdin=saved(*WEEK))
    assert (result.exit_code, result.stdout) == (2, "")
    assert "needs a log's lines" in result.stderr


@pytest.mark.parametrize(("peer", "port", "rows"), [("shop/api", 5432, 1), ("shop/api", 0, 2), ({}, 5432, 2)])
def test_a_log_adds_only_what_the_record_has_not_counted(watchword, peer, port, rows):
    times = {"first": "2025-03-01T10:00:01Z", "last": "2025-03-01T10:00:20Z"}
    Path("record").write_text(saved(*records(flow("ingress", "shop/db", peer, port, count=2, **times, **AUDITED))))
    Path("log").write_text(log(*(lines(shop(), "shop/api", "shop/db", 5432, second=at)[1:] for at in (0, 20, 30))))
    found = rows_of(watchword("flows", "-f", "log", "-f", "record"))
    assert (len(found), sum(int(row.rpartition(" ")[2]) for row in found)) == (rows, 3)


def test_two_copies_of_a_record_count_a_flow_once_and_keep_what_has_expired(watchword):
    Path("new").write_text(saved(*records(flow("ingress", DB, API, 1, count=9, last=ago(hours=1)))))
    Path("old").write_text(saved(*records(flow("ingress", DB, API, 1, count=4), flow("ingress", DB, API, 2, count=7))))
    assert [row[-1] for row in rows_of(watchword("flows", "-f", "new", "-f", "old"))] == ["9", "7"]


def test_a_saved_record_among_manifests_is_no_error(watchword):
    result = watchword("check", "-", stdin=saved(*WEEK, *SHOP))
    assert (result.exit_code, "0 errors" in result.stdout) == (0, True)


def test_a_tenant_sees_what_was_dialled_and_an_administrator_who_answered(watchword):
    denial = {"deniedByDestination": True, "count": 3, **REFUSED}
    tenants = records(withheld(WEB, "pay/svc/gateway:80", **denial), withheld(WEB, "*", count=2))
    assert table(watchword, saved(*tenants), "--verdict", "deny")[0] == [
        "shop/sa/web | pay/svc/gateway | 80/TCP | no | egress | deny | denied by the destination | 3"
    ]
    assert table(watchword, saved(*tenants))[0][0].startswith("shop/sa/web | (withheld) | others/TCP")
    whole = records(flow("egress", WEB, PAY, 8443, dialled="pay/svc/gateway:80", **denial), stored_in="watchword")
    servers = records(flow("ingress", PAY, WEB, 8443, answer=DENIED, count=3, **REFUSED))
    assert table(watchword, saved(*tenants, *whole, *servers))[0] == [
        "shop/sa/web | pay/sa/gateway | 8443/TCP | no | ingress | deny | default | 3"
    ]


def test_a_record_and_a_log_of_the_same_flows_get_the_same_policies(watchword):
    text = log(lines(shop(), "shop/api", "shop/db", 5432), lines(shop(), "old/batch", "shop/db", 9000))
    recorded = flow("ingress", DB, API, 5432, **AUDITED), flow("ingress", DB, "old/job/batch", 9000, **AUDITED, **PLAIN)
    rules, policies = suggested(watchword, *records(*recorded))
    assert len(rules) == 2
    assert policies == watchword("suggest", "-", stdin=text).stdout


def test_a_connection_from_before_enrolment_needs_no_allow_plaintext(watchword):
    for predates in (False, True):
        kept = flow(
            "ingress", DB, API, 5432, count=0, mtls=False, outcome="open", predatesEnrolment=predates, **AUDITED
        )
        [rule], _ = suggested(watchword, *records(kept))
        assert ("allowPlaintext" in rule) is not predates


def test_a_tenants_own_denial_is_mended_by_a_rule_for_the_service(watchword):
    cluster = [
        *SHOP,
        m.pod("pay/gateway", "node-b", "10.244.2.20"),
        m.service("pay/gateway", {"app": "gateway"}, [{"port": 80, "targetPort": 8443}]),
        m.identity_policy("shop/egress", isolate=["Egress"]),
    ]
    denied = records(withheld("shop/web", "pay/svc/gateway:80", answer=ISOLATED, **REFUSED))
    assert suggested(watchword, *denied)[0] == []
    [rule], policies = suggested(watchword, *denied, flags=["--include-denied"])
    assert rule["to"] == [{"service": {"namespace": "pay", "name": "gateway"}}]
    Path("cluster.json").write_text(json.dumps(cluster))
    Path("mend.yaml").write_text(policies)
    asked = "explain", "-f", "cluster.json", "shop/web"
    assert watchword(*asked, "pay/svc/gateway", "80").exit_code == 1
    assert watchword(*asked, "pay/svc/gateway", "80", "-f", "mend.yaml").exit_code == 0
    assert watchword(*asked, "pay/gateway", "22", "-f", "mend.yaml").exit_code == 1


def test_a_tenants_dns_gets_the_namespaces_rule_and_no_other(watchword):
    query = withheld(WEB, "kube-system/svc/kube-dns:53", protocol="UDP", audit=ISOLATED, **PLAIN)
    [rule], policies = suggested(watchword, *records(query), flags=["--egress"])
    assert (rule["to"], len(rule["ports"])) == ([{"service": {"namespace": "kube-system", "name": "kube-dns"}}], 2)
    assert "REVIEW" not in policies


@pytest.mark.parametrize(
    ("recorded", "reason"),
    [
        (withheld(WEB, "pay/svc/gateway:80", deniedByDestination=True, **REFUSED), "only the owners of its namespace"),
        (withheld(WEB, "[fd00::9]:80", answer=ISOLATED, **REFUSED), "no Service was dialled"),
        (withheld(WEB, "*:80", answer=ISOLATED, **REFUSED), "no Service was dialled"),
        (flow("ingress", DB, {}, 5432, **AUDITED), "too many peers"),
        (flow("ingress", DB, API, 0, **AUDITED), "too many ports"),
        (flow("ingress", DB, workload("kube-system/etcd-a", "_static"), 1, **AUDITED), "a static pod"),
        (flow("egress", WEB, {"domainName": "db"}, 1, audit=ISOLATED, **PLAIN), "no rule can have that DNS name"),
        (flow("ingress", DB, API, 5432, **PLAIN), "last seen while not audited"),
    ],
)
def test_a_flow_that_says_too_little_gets_no_rule_and_is_listed(watchword, recorded, reason):
    rules, text = suggested(watchword, *records(recorded), flags=["--include-denied", "--egress"])
    assert [rule["name"] for rule in rules] == ["to-kube-system-kube-dns"]
    assert reason in text


INJECTED = "x\n---\nkind: Evil\x1b[2J"


@pytest.mark.parametrize(
    "forged",
    [
        *(
            records(flow("ingress", API, peer, 22, **AUDITED))
            for peer in (
                workload("shop/a", INJECTED),
                workload("shop/a") | {"namespace": INJECTED},
                workload(f"shop/{INJECTED}", "a"),
                {"namespace": "shop", "workload": "a"},
                {"identity": "spiffe://partner.example"},
                {"identity": "spiffe://partner.example/*"},
                {"address": "0.0.0.0/0"},
                {"domainName": "*.com"},
                {"node": INJECTED},
            )
        ),
        records(withheld(API, f"{INJECTED}/svc/a:80", answer=ISOLATED)),
        records(flow("ingress", API, WEB, 70_000, **AUDITED)),
        records(flow("ingress", API, WEB, 22, count=-1, **AUDITED)),
        records(flow("ingress", API, WEB, 22, last="2026-01-01T00:00:00", **AUDITED)),
        records(flow("ingress", API, WEB, 22, first="0001-01-01T00:00:00Z", **AUDITED)),
        records(flow("ingress", PAY, WEB, 22, **AUDITED), stored_in="shop"),
        [records(flow("ingress", PAY, WEB, 22, **AUDITED), stored_in="shop", namespace="shop")[0]],
        [report("shop", retentionDays=10**12)],
    ],
)
def test_a_forged_part_is_reported_and_gives_no_rule(watchword, forged):
    good = records(flow("ingress", DB, API, 5432, **AUDITED))
    result = watchword("suggest", "-", "--include-denied", stdin=saved(*good, *forged))
    assert result.stdout.splitlines() == [
        "# REVIEW: parts of the record are damaged or were left out, so rules may be missing.",
        *suggested(watchword, *good)[1].splitlines(),
    ]
    assert " skipped: " in result.stderr
    assert all(line.isprintable() for line in result.stderr.splitlines())
