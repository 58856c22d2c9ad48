"""What a tenant's `diff` says of the use of connections whose other side is hidden."""

import json
from pathlib import Path

from tests import manifests as m
from tests.watchword.analysis.flows.records import flow, records, report
from tests.watchword.tenants.tenancy import ApiServer
from tests.watchword.tenants.test_commands import CLUSTER


def to_web(*peers):
    return m.identity_policy("shop/web", subject={"serviceAccounts": ["web"]}, ingress=[m.ingress("Allow", *peers)])


def test_a_client_of_another_namespace_that_would_be_shut_out_is_named(watchword, monkeypatch):
    clients = "bank/deploy/ledger", "bank/deploy/audit", "edge/deploy/ingress"
    used = records(*(flow("ingress", "shop/web", client, 8080, count=7) for client in clients))
    ledger, bank, edge = m.account("bank/ledger"), {"namespace": "bank"}, {"namespace": "edge"}
    server = ApiServer(monkeypatch, *CLUSTER, to_web(ledger, bank, edge))
    server.documents += used
    server.reports["shop"]["spec"] |= report("shop")["spec"]

    def diff(policy, output="json"):
        Path("new.json").write_text(json.dumps(policy))
        return watchword("diff", "-n", "shop", "--to", "new.json", "-o", output).stdout

    def at_risk(*peers):
        return [use["from"] for use in json.loads(diff(to_web(*peers)))["uncertainUse"]]

    assert at_risk(ledger, bank, edge) == []
    assert at_risk(ledger, edge) == ["bank/deploy/audit"]
    assert at_risk(bank) == ["edge/deploy/ingress"]
    for output in ("table", "markdown"):
        assert "edge/deploy/ingress" in diff(to_web(bank), output).partition("may close, and are in use")[2]
    isolated = json.loads(diff(m.identity_policy("shop/egress", isolate=["Egress"])))
    assert "servers that you may not read is not known" in isolated["useNotes"][-1]
