"""The commands as a tenant of the namespace `shop` runs them."""

import json
from datetime import timedelta
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests import manifests as m
from tests.watchword.tenants.tenancy import ApiServer, healthy
from watchword.cli.main import main
from watchword.kube.excerpt import ExcerptHeartbeat
from watchword.observability.agent_state import NoReport
from watchword.observability.condition import HealthIssue, NamedCount

LEDGER = "bank/sa/ledger"
SECRETS = ("vault", "teller", "node-c", "10.244.3.", "keep-out", "robbers")
CLUSTER = (
    *(m.node(f"node-{name}", [f"172.18.0.{n}"], [f"10.244.{n}.0/24"]) for n, name in enumerate("abc", start=1)),
    m.namespace("shop", "enforce"),
    m.namespace("bank", "enforce"),
    m.pod("shop/web", "node-a", "10.244.1.10"),
    m.pod("shop/db", "node-b", "10.244.2.10"),
    m.pod("bank/ledger", "node-a", "10.244.1.11"),
    m.pod("bank/vault", "node-c", "10.244.3.10"),
    m.identity_policy("bank/teller", ingress=[m.ingress("Allow", {"namespace": "bank"})]),
    m.cluster_identity_policy("no-telnet", egress=[m.egress("Deny", m.ANYONE, ports=[{"port": 23}], name="telnet")]),
    m.cluster_identity_policy(
        "keep-out", egress=[m.egress("Deny", m.account("bank/vault"), ports=[{"port": 22}], name="robbers")]
    ),
)
WEB_TO_DB = m.identity_policy(
    "shop/db", subject={"serviceAccounts": ["db"]}, ingress=[m.ingress("Allow", m.account("shop/web"))]
)


@pytest.fixture
def tenant(watchword):
    """Runs a command, and checks that it shows nothing of the other namespace."""

    def run(*arguments):
        result = watchword(*arguments, "-n", "shop")
        assert not [secret for secret in SECRETS if secret in result.output and secret not in str(arguments)]
        return result

    return run


def as_json(run, *arguments):
    result = run(*arguments, "-o", "json")
    return result.exit_code, json.loads(result.stdout)


def written(*documents):
    Path("new.json").write_text(json.dumps(documents))
    return "new.json"


@pytest.mark.parametrize(
    ("question", "status"),
    [
        (("web", "db", 5432), 0),
        (("db", "web", 80), 1),
        (("web", "203.0.113.9", 23), 1),
        (("web", "example.org", 443), 0),
    ],
)
def test_within_its_namespace_and_to_the_outside_a_tenant_is_told_just_what_an_administrator_is(
    tenant, monkeypatch, question, status
):
    server = ApiServer(monkeypatch, *CLUSTER, WEB_TO_DB)
    own = [tenant("explain", *question, "-o", output) for output in ("table", "json")]
    assert [(result.exit_code, result.stderr) for result in own] == [(status, "")] * 2
    server.readable = None
    assert [result.stdout for result in own] == [
        tenant("explain", *question, "-o", o).stdout for o in ("table", "json")
    ]


def test_the_other_side_of_a_connection_is_unknown_and_never_allowed(tenant, monkeypatch):
    ApiServer(monkeypatch, *CLUSTER)
    status, found = as_json(tenant, "explain", "web", LEDGER, 80)
    assert (status, found["verdict"], found["egress"]["verdict"]) == (3, "unknown", "allow")
    assert found["ingress"] == dict.fromkeys(("step", "kind", "policy", "rule")) | {
        "verdict": "unknown",
        "possible": [],
    }
    assert found["unknown"] == [f"the ingress policies of {LEDGER}, which you may not read"]
    assert "only namespace shop was read" in found["leftOut"][0]["message"]
    assert tenant("explain", "web", LEDGER, 80).stdout.startswith(f"unknown: shop/web -> {LEDGER} 80/TCP\n")


def test_it_is_not_told_whether_something_exists_in_another_namespace(tenant, monkeypatch):
    ApiServer(monkeypatch, *CLUSTER)
    real, made_up = (tenant("explain", "web", f"bank/{name}", 80) for name in ("ledger", "nobody"))
    assert (real.exit_code, real.output.replace("ledger", "nobody")) == (3, made_up.output)
    assert tenant("explain", "bank/ledger", "bank/vault", 80).exit_code == 3


def test_a_cluster_wide_denial_is_certain_and_a_withheld_one_is_not(tenant, monkeypatch):
    ApiServer(monkeypatch, *CLUSTER)
    status, found = as_json(tenant, "explain", "web", "bank/deploy/ledger", 23)
    assert (status, found["egress"]["policy"], found["egress"]["rule"]) == (1, "no-telnet", "telnet")
    status, found = as_json(tenant, "explain", "web", LEDGER, 22)
    assert (status, found["egress"]["verdict"]) == (3, "unknown")
    assert [(each["verdict"], each["policy"]) for each in found["egress"]["possible"]] == [
        ("deny", "(withheld)"),
        ("allow", None),
    ]


def test_a_denial_of_another_namespaces_client_comes_with_a_remedy_that_works(tenant, monkeypatch):
    ApiServer(monkeypatch, *CLUSTER)
    status, found = as_json(tenant, "explain", LEDGER, "db", 5432)
    assert (status, found["verdict"], found["ingress"]["step"]) == (1, "deny", "default")
    assert "as far as your own policies go" in tenant("explain", LEDGER, "db", 5432).stdout

    server = ApiServer(monkeypatch, *CLUSTER, *found["remedy"]["policies"])
    assert tenant("explain", LEDGER, "db", 5432).exit_code == 3
    server.readable = ("shop", "bank")
    assert tenant("explain", LEDGER, "db", 5432).exit_code == 0
    server.readable = None
    assert tenant("explain", LEDGER, "db", 5432).exit_code == 0


@pytest.mark.parametrize(("traffic_policy", "administrators", "tenants"), [("Local", 0, 0), ("Cluster", 1, 3)])
def test_an_outside_client_may_enter_by_a_node_that_the_tenant_does_not_know(
    tenant, monkeypatch, traffic_policy, administrators, tenants
):
    ports = [{"port": 80, "nodePort": 30080}]
    service = m.service("shop/web", {"app": "web"}, ports, type="NodePort", externalTrafficPolicy=traffic_policy)
    rule = m.identity_policy("shop/office", ingress=[m.ingress("Allow", {"cidr": "203.0.113.0/24"})])
    server = ApiServer(monkeypatch, *(each for each in CLUSTER if each["metadata"]["name"] != "db"), service, rule)
    assert tenant("explain", "203.0.113.9", "svc/web", 80).exit_code == tenants
    server.readable = None
    assert CliRunner().invoke(main, ["explain", "203.0.113.9", "shop/svc/web", "80"]).exit_code == administrators


def test_a_pair_of_own_pods_is_uncertain_if_a_rule_names_a_service_that_may_lead_to_them(tenant, monkeypatch):
    deny = m.cluster_identity_policy(
        "wall", egress=[m.egress("Deny", {"service": {"namespace": "bank", "name": "vault"}})]
    )
    service = m.service("bank/vault", None, [{"port": 80}])
    for address, status, listed in (("10.244.3.10", 0, "connections"), ("10.244.2.10", 3, "uncertain")):
        ApiServer(monkeypatch, *CLUSTER, WEB_TO_DB, deny, service, m.endpoint_slice("bank/vault", [address], 80))
        assert tenant("explain", "web", "db", 80).exit_code == status
        found = as_json(tenant, "matrix", "--from", "web", "--to", "db")[1]
        assert [key for key in ("connections", "uncertain") if found[key]] == [listed]


def in_other_networks(*documents):
    """A cluster whose pods are not in the networks from which addresses are made up for files."""
    nodes = (m.node(f"node-{name}", [f"172.18.0.{n}"], [f"192.168.{n}.0/24"]) for n, name in enumerate("ab", start=1))
    db = m.pod("shop/db", "node-b", "192.168.2.10")
    return *nodes, m.namespace("shop"), db, m.controller("shop/backup", "CronJob"), *documents


def only_from(**block):
    return m.network_policy("shop/db", "db", ingress=[{"from": [{"ipBlock": block}]}])


@pytest.mark.parametrize(
    ("block", "status", "listed"),
    [
        ({"cidr": "192.168.0.0/16"}, 0, ["connections"]),
        ({"cidr": "0.0.0.0/0", "except": ["192.168.0.0/16"]}, 1, []),
        ({"cidr": "0.0.0.0/0", "except": ["192.168.0.0/22"]}, 3, ["uncertain"]),
    ],
)
def test_a_workload_with_no_pod_may_get_any_address_in_the_pod_networks(tenant, monkeypatch, block, status, listed):
    ApiServer(monkeypatch, *in_other_networks(only_from(**block)))
    assert tenant("explain", "cronjob/backup", "db", 80).exit_code == status
    found = as_json(tenant, "matrix", "--from", "cronjob/backup", "--to", "db")[1]
    assert [key for key in ("connections", "uncertain") if found[key]] == listed


def test_a_workload_with_no_pod_may_run_on_any_node(tenant, monkeypatch):
    on_host = m.controller("shop/probe", "CronJob", host=True)
    ApiServer(monkeypatch, *in_other_networks(on_host, m.network_policy("shop/closed", policyTypes=["Ingress"])))
    assert tenant("explain", "node/node-b", "db", 80).exit_code == 0
    assert tenant("explain", "node/node-b", "cronjob/backup", 80).exit_code == 3
    assert tenant("explain", "cronjob/probe", "db", 80).exit_code == 3


def stale(server):
    server.heartbeat = ExcerptHeartbeat(server.heartbeat.time - timedelta(minutes=2))


def excerpt_of(server):
    return server.reports["shop"]["spec"]["excerpt"]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda server: server.reports.clear(), "is missing"),
        (stale, "the issuer last checked it at"),
        (lambda server: setattr(server, "heartbeat", None), "no issuer vouches for it"),
        (lambda server: setattr(server, "heartbeat", server.heartbeat._replace(outdated=("shop",))), "yet to write"),
        (lambda server: excerpt_of(server)["namespaceLabels"].update(team="b"), "labels changed"),
        (lambda server: excerpt_of(server).update(policies=None), "has no room"),
        (lambda server: excerpt_of(server)["policies"][0].update(later=True), "cannot be read"),
        (lambda server: excerpt_of(server)["settings"].update(podNetworks=["10.0.0.0/99"]), "cannot be read"),
    ],
)
def test_with_a_report_that_is_in_doubt_nothing_is_certain(tenant, monkeypatch, spoil, words):
    server = ApiServer(monkeypatch, *CLUSTER, WEB_TO_DB)
    commands = [("explain", "web", "db", 80), ("matrix", "--to", "db", "--from", "web"), ("status",)]
    commands.append(("diff", "--to", written(WEB_TO_DB)))
    assert [tenant(*command).exit_code for command in commands] == [0] * 4

    spoil(server)
    for command in commands:
        result = tenant(*command)
        assert (result.exit_code, words in result.output) == (3, True)
    assert as_json(tenant, *commands[0])[1]["verdict"] == "unknown"
    assert as_json(tenant, *commands[1])[1]["connections"] == []
    assert as_json(tenant, "status")[1]["healthy"] is None
    assert words in as_json(tenant, "check")[1]["leftOut"][0]["message"]


def test_another_namespaces_outdated_report_does_not_matter(tenant, monkeypatch):
    server = ApiServer(monkeypatch, *CLUSTER, WEB_TO_DB)
    server.heartbeat = server.heartbeat._replace(outdated=("bank",))
    assert tenant("explain", "web", "db", 80).exit_code == 0


@pytest.mark.parametrize(
    "command", [("explain", "web", "db", 80), ("check",), ("matrix",), ("status",), ("diff", "--enforce")]
)
def test_a_user_who_may_read_nothing_is_told_to_name_a_namespace(tenant, monkeypatch, command):
    ApiServer(monkeypatch, *CLUSTER, readable=())
    result = tenant(*command)
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.startswith("error: permission is lacking")
    assert result.stderr.endswith("name a namespace of yours with -n\n")


@pytest.mark.parametrize("command", ["check", "status", "matrix"])
def test_a_lack_of_permission_is_still_an_error_if_no_namespace_was_chosen(watchword, monkeypatch, command):
    own = m.namespace("default"), m.pod("default/web", "node-a", "10.244.1.12")
    ApiServer(monkeypatch, *CLUSTER, *own, readable=("default",))
    result = watchword(command)
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.endswith("is forbidden; to read just one namespace, name it with -n\n")
    assert watchword(command, "-n", "default").exit_code in (0, 3)


def test_the_json_of_check_says_if_it_is_about_one_namespace(tenant, monkeypatch):
    server = ApiServer(monkeypatch, *CLUSTER)
    assert as_json(tenant, "check")[1]["namespace"] == "shop"
    server.readable = None
    assert "namespace" not in json.loads(CliRunner().invoke(main, ["check", "-o", "json"]).stdout)


def test_the_matrix_keeps_what_is_certain_apart_from_the_rest(tenant, monkeypatch):
    from_ledger = m.identity_policy(
        "shop/ledger", ingress=[m.ingress("Allow", m.account("bank/ledger"), ports=[{"port": 80}])]
    )
    ApiServer(monkeypatch, *CLUSTER, WEB_TO_DB, from_ledger)
    status, found = as_json(tenant, "matrix")
    assert status == 3
    assert {end["kind"] for end in found["ends"]} == {"workload", "outside"}
    assert (["shop/web"], ["shop/db"]) in [(each["from"], each["to"]) for each in found["connections"]]
    inward = [each for each in found["uncertain"] if "shop/db" in each["to"]]
    assert [(each["from"], each["ports"]) for each in inward] == [
        ([LEDGER], [{"protocol": "TCP", "first": 80, "last": 80}])
    ]
    assert "These may be allowed too" in tenant("matrix").stdout
    assert "without the uncertain connections" in tenant("matrix", "-o", "html").stdout
    assert [each["from"] for each in as_json(tenant, "matrix", "--from", "bank/*")[1]["uncertain"]] == [["bank/*"]]
    assert tenant("matrix", "--from", "nodes").exit_code == 0


def test_a_diff_is_unqualified_only_if_nothing_can_change(tenant, monkeypatch):
    ApiServer(monkeypatch, *CLUSTER, WEB_TO_DB)
    result = tenant("diff", "--to", written(WEB_TO_DB))
    assert (result.exit_code, result.output) == (0, "No connection changes.\n")

    to_web = m.identity_policy("shop/web", ingress=[m.ingress("Allow", m.account("shop/db"))])
    status, found = as_json(tenant, "diff", "--to", written(to_web))
    assert (status, [each["change"] for each in found["changes"]], found["leftOut"]) == (1, ["opens"], [])

    to_bank = m.identity_policy("shop/bank", ingress=[m.ingress("Allow", {"namespace": "bank"}, allowPlaintext=True)])
    status, found = as_json(tenant, "diff", "--to", written(to_bank))
    assert (status, found["changes"]) == (3, [])
    [change] = found["uncertain"]
    assert (change["change"], change["from"], change["after"]["ingress"]) == ("may-open", ["bank/*"], "allow")
    for output in ("table", "markdown"):
        shown = tenant("diff", "--to", "new.json", "-o", output).stdout
        assert ("No connection is certain to change." in shown, "may open" in shown) == (True, True)


def test_enforcing_may_close_what_another_namespace_only_audits(tenant, monkeypatch):
    ApiServer(monkeypatch, *CLUSTER)
    assert tenant("diff", "--enforce").exit_code == 3


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (
            m.cluster_identity_policy("all", ingress=[m.ingress("Allow", m.ANYONE)]),
            "not in a namespace that you may read",
        ),
        (m.identity_policy("bank/all", ingress=[m.ingress("Allow", m.ANYONE)]), "not in a namespace that you may read"),
        (m.namespace("shop", "enforce", team="b"), "other cluster-wide policies may apply"),
        (m.pod("shop/web", "node-a", "10.244.1.10", tier="front"), "only namespace shop was read"),
    ],
)
def test_a_change_whose_effect_a_tenant_cannot_see_is_named(tenant, monkeypatch, document, words):
    ApiServer(monkeypatch, *CLUSTER)
    result = tenant("diff", "--to", written(document))
    assert (result.exit_code, words in result.stderr) == (3, True)
    assert result.stdout.startswith("No connection changes in what was read.\nThis may be incomplete")


def test_check_finds_the_namespaces_own_mistakes_and_says_what_it_could_not_check(tenant, monkeypatch):
    ApiServer(monkeypatch, *CLUSTER, WEB_TO_DB)
    assert tenant("check", "--strict").output == "4 objects in namespace shop: 0 errors, 0 warnings\n"

    peers = m.account("shop/wbe"), m.account("bank/nobody"), {"namespace": "shops"}
    telnet = m.egress("Allow", m.ANYONE, ports=[{"port": 23}])
    ApiServer(
        monkeypatch, *CLUSTER, m.identity_policy("shop/typo", ingress=[m.ingress("Allow", *peers)], egress=[telnet])
    )
    status, found = as_json(tenant, "check")
    assert (status, [each["message"] for each in found["warnings"]]) == (
        0,
        [
            "names or selects something in another namespace, and whether that exists is not checked",
            "there is no ServiceAccount shop/wbe in the cluster; did you mean web?",
            "can never take effect: all that it matches is decided first by rule telnet of ClusterIdentityPolicy"
            " no-telnet",
        ],
    )
    assert found["leftOut"] == found["warnings"][:1]


def test_check_says_that_it_cannot_see_the_resolvers_that_dns_names_need(tenant, monkeypatch):
    names = m.identity_policy("shop/names", egress=[m.egress("Allow", {"domainName": "example.org"})])
    server = ApiServer(monkeypatch, *CLUSTER, names)
    [left_out] = as_json(tenant, "check")[1]["leftOut"]
    assert left_out["message"] == "has DNS names, and whether a trusted resolver runs is not checked"
    server.readable = None
    assert "no trusted resolver runs" in CliRunner().invoke(main, ["check"]).output


def test_status_shows_the_health_of_the_namespaces_own_pods_and_nodes(tenant, monkeypatch):
    ApiServer(monkeypatch, *CLUSTER)
    status, found = as_json(tenant, "status")
    assert (status, found["healthy"], found["findings"]) == (0, True, [])
    assert found["nodes"] == [{"name": f"node-{n}", "ready": True, "pods": 1, "enrolled": 1, "failed": 0} for n in "ab"]
    assert tenant("status").stdout.endswith("This covers only the pods of namespace shop.\n")

    states = {
        "node-a": healthy(
            "node-a",
            failed_pods=NamedCount.of(
                {"shop/web": "no loopback", "bank/teller": "it is a vault", "shopping/teller": ""}
            ),
            plaintext_pods=NamedCount.of({"shop/web": "2 from bank/vault"}),
            unready=HealthIssue("bank/vault is stuck", "delete the vault"),
            warnings=(HealthIssue("bank/vault may be denied names"),),
        ),
        "node-b": NoReport(HealthIssue("the agent's report is stale", "check the vault"), "pod of node-c"),
        "node-c": healthy("node-c", observing=True),
    }
    server = ApiServer(monkeypatch, *CLUSTER, state_of=states.get)
    assert not [secret for secret in SECRETS if secret in json.dumps(server.reports["shop"])]
    status, found = as_json(tenant, "status")
    assert (status, [tuple(node.values()) for node in found["nodes"]]) == (
        1,
        [("node-a", False, 1, 0, 1), ("node-b", None, 1, None, None)],
    )
    assert [each["cases"] for each in found["findings"]] == [
        ["node-a"],
        ["node-a: shop/web: no loopback"],
        ["node-b"],
        ["node-a: shop/web: its peers are not shown here"],
        ["node-a"],
    ]
    assert tenant("status").stdout.endswith("only the pods of namespace shop, and may miss an error.\n")


@pytest.mark.parametrize("field", ["failed_pods", "failed_pod_tables"])
def test_a_report_does_not_have_the_line_that_nftables_refused(tenant, monkeypatch, field):
    line = 'ip daddr 10.244.3.10 drop comment "keep-out robbers"'
    failed = NamedCount.of({"shop/web": f"Error: Could not process rule: No buffer space available\n{line}"})
    server = ApiServer(monkeypatch, *CLUSTER, state_of=lambda node: healthy(node, **{field: failed}).abridged())
    assert not [secret for secret in SECRETS if secret in json.dumps(server.reports["shop"])]
    result = tenant("status")
    assert (result.exit_code, "shop/web: nftables refused its rules" in result.stdout) == (1, True)


def test_status_is_unknown_if_an_agent_has_an_error_that_a_tenant_may_not_read(tenant, monkeypatch):
    issue = HealthIssue("bank/vault and shop/web may be denied names that they have looked up")
    ApiServer(monkeypatch, *CLUSTER, state_of=lambda node: healthy(node, warnings=(issue,)))
    status, found = as_json(tenant, "status")
    assert (status, found["healthy"], found["findings"][0]["cases"]) == (3, None, ["node-a", "node-b"])


def test_status_covers_the_node_of_a_pod_that_cannot_start(tenant, monkeypatch):
    states = {"node-d": NoReport(HealthIssue("the agent has not reported"))}
    stuck = m.pod("shop/new", "node-d", phase="Pending"), m.pod("shop/next", "node-a", phase="Pending")
    ApiServer(monkeypatch, *CLUSTER, *stuck, state_of=lambda node: states.get(node) or healthy(node))
    status, found = as_json(tenant, "status")
    assert (status, [each["cases"] for each in found["findings"]]) == (1, [["node-d"]])
    assert [(node["pods"], node["enrolled"]) for node in found["nodes"]] == [(2, 1), (1, 1), (1, None)]


def test_status_is_unknown_if_an_agent_had_no_room_to_name_every_failed_pod(tenant, monkeypatch):
    crowded = NamedCount(9, {"bank/vault": "no loopback"})
    ApiServer(monkeypatch, *CLUSTER, state_of=lambda node: healthy(node, failed_pods=crowded))
    status, found = as_json(tenant, "status")
    assert (status, found["healthy"], found["nodes"][0]["failed"]) == (3, None, None)


def test_status_names_the_namespaces_own_quarantine_and_no_other(tenant, monkeypatch):
    def quarantine(namespace, name):
        subject, deny = {"serviceAccounts": [{"namespace": namespace, "name": name}]}, m.ingress("Deny", m.ANYONE)
        yield m.cluster_identity_policy(f"quarantine.pods.{namespace}.{name}", subject=subject, ingress=[deny])
        peers = [m.ingress("Deny", m.account(f"{namespace}/{name}"))]
        yield m.cluster_identity_policy(f"quarantine.peers.{namespace}.{name}", ingress=peers)

    server = ApiServer(monkeypatch, *CLUSTER, *quarantine("shop", "web"), *quarantine("bank", "vault"))
    assert "vault" not in json.dumps(server.reports["shop"])
    assert [each["cases"] for each in as_json(tenant, "status")[1]["findings"]] == [["shop/web"]]
