"""`flows` and `suggest` on the lines that the agents' own code writes for ambient pods."""

import json

import pytest
import yaml
from structlog.testing import capture_logs

from policy.decide import decide
from policy.flow import Direction
from policy.ports import Protocol
from proxy.connection_log import LoggedDecision
from proxy.node_context import NodeContext
from tests import manifests as m
from tests.federated import local_domain
from tests.watchword.ambient.meshes import HBONE_PORT
from tests.watchword.analysis.flows.logs import log
from watchword.analysis.ends.resolver import flow_between

PODS = [m.pod("new/web"), m.pod("plain/job"), m.annotated(m.pod("old/db")), m.annotated(m.pod("old/cache"))]


def logged(source, destination, port, *, mode="audit", by="proxy", outcome="connected"):
    """Both directions from a proxy, and only the ingress from a table."""
    cluster = m.cluster_of(m.namespace("new", mode), m.namespace("old", mode, **m.AMBIENT), local_domain(), *PODS)
    flow = flow_between(cluster, source, destination, Protocol.TCP, port)
    context = NodeContext(cluster, "node-a", observing=False, is_stale=lambda: False)
    with capture_logs() as lines:
        for side in Direction if by == "proxy" else [Direction.INGRESS]:
            LoggedDecision(context, flow, side, decide(cluster, flow, side), by).log(40000, outcome)
    return [line | {"time": "2025-03-01T10:00:00Z", "node": "node-a"} for line in lines]


@pytest.fixture
def suggest(watchword):
    def run(lines, *flags):
        text = watchword("suggest", "-", *flags, stdin=log(lines)).stdout
        return [rule for policy in yaml.safe_load_all(text) if policy for rule in policy["spec"]["ingress"]], text

    return run


@pytest.mark.parametrize(("source", "destination"), [("old/db", "new/web"), ("new/web", "old/db")])
def test_one_agents_two_lines_are_one_connection_that_needs_one_rule(watchword, suggest, source, destination):
    lines = logged(source, destination, 8080)
    assert watchword("flows", "-f", "-", stdin=log(lines)).stdout.count("8080/TCP") == 1
    printed = watchword("flows", "-f", "-", "-o", "json", stdin=log(lines)).stdout
    for line in map(json.loads, printed.splitlines()):
        assert [line[end].get("ambient", False) for end in ("source", "destination")] == [
            name == "old/db" for name in (source, destination)
        ]
    [rule], text = suggest(lines)
    assert (rule["from"], rule["ports"][0]["port"]) == ([m.account(source)], 8080)
    assert "allowPlaintext" not in rule
    assert "REVIEW" not in text


def test_a_link_between_ambient_pods_gets_a_rule_to_review_and_no_plaintext(suggest):
    [rule], text = suggest(logged("old/cache", "old/db", HBONE_PORT, by="table", outcome="direct"))
    assert (rule["ports"][0]["port"], "allowPlaintext" in rule) == (HBONE_PORT, False)
    assert "opens every TCP port" in text
    [rule], _ = suggest(logged("plain/job", "old/db", 5432, by="table", outcome="direct"))
    assert rule["allowPlaintext"]  # which it needs once the database is enrolled


def test_a_link_that_a_table_denied_names_no_true_port_and_gets_no_rule(suggest):
    denied = {"mode": "enforce", "outcome": "refused"}
    rules, text = suggest(logged("old/db", "new/web", HBONE_PORT, by="table", **denied), "--include-denied")
    assert (rules, "HBONE link" in text) == ([], True)
    assert suggest(logged("old/db", "new/web", 8080, **denied), "--include-denied")[0]
