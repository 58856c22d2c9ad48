"""The alert rules, the dashboard and the PodMonitor, as Prometheus's own tool reads them."""

import json
import re
from pathlib import Path

import pytest
import yaml

from tests.cluster.test_chart_values import render
from tests.monitoring.promtool import promtool
from tests.monitoring.queries import ALERTS, DASHBOARD, alert_rules, dashboard_queries

CASES = Path(__file__).with_name("alert_cases.yaml")


def rendered(*values):
    result = render(*(f"--set=metrics.{each}" for each in values))
    assert result.returncode == 0, result.stderr
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.load_all(result.stdout, yaml.CSafeLoader)}


@pytest.fixture(scope="module")
def chart():
    extras = (f"{each}.enabled=true" for each in ("podMonitor", "prometheusRule", "dashboard"))
    reader = "readers[0].namespace=monitoring", "readers[0].name=prometheus"
    return rendered(*extras, *reader, "podMonitor.scrapeClass=own", "port=9999", "operatorLabels.release=stack")


def test_each_alert_fires_on_its_fault_and_not_on_a_blip():
    promtool("test", "rules", CASES)
    assert set(re.findall(r'alertname="(\w+)"', CASES.read_text())) == {rule["alert"] for rule in alert_rules()}


def test_the_rules_and_the_dashboards_queries_parse(tmp_path):
    rules = [{"record": f"query{number}", "expr": query} for number, query in enumerate(dashboard_queries())]
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    found = re.findall(r"(\d+) rules found", promtool("check", "rules", ALERTS, tmp_path / "rules.yaml"))
    assert list(map(int, found)) == [len(alert_rules()), len(rules)]


def test_the_chart_ships_the_files_unchanged_and_binds_the_readers(chart):
    rule = chart["PrometheusRule", "watchword"]
    assert (rule["spec"], rule["metadata"]["labels"]["release"]) == (yaml.safe_load(ALERTS.read_text()), "stack")
    assert chart["ConfigMap", "watchword-dashboard"]["data"] == {"watchword.json": DASHBOARD.read_text()}
    [reader] = chart["ClusterRoleBinding", "watchword-metrics"]["subjects"]
    assert reader == {"kind": "ServiceAccount", "namespace": "monitoring", "name": "prometheus"}


def test_the_pod_monitor_finds_an_undeclared_port_and_one_target_for_two_agents_of_a_node(chart, tmp_path):
    containers = chart["DaemonSet", "watchword-agent"]["spec"]["template"]["spec"]["containers"]
    assert not any("ports" in container for container in containers)
    assert "--metrics-address=[$(NODE_IP)]:9999" in containers[0]["args"]

    def discovered(container, pod, node, address):
        """Prometheus finds a target for each container, and the operator labels it with the pod and the container."""
        labels = {"pod": pod, "__meta_kubernetes_pod_node_name": node, "__meta_kubernetes_pod_ip": address}
        labels |= {"container": container, "__meta_kubernetes_pod_container_name": container}
        return {"targets": ["no-port"], "labels": labels}

    [endpoint] = chart["PodMonitor", "watchword-agent"]["spec"]["podMetricsEndpoints"]
    relabelings = [
        {re.sub("([A-Z])", r"_\1", key).lower(): value for key, value in each.items()}
        for each in endpoint["relabelings"]
    ]
    pods = [("old", "a", "192.0.2.1"), ("new", "a", "192.0.2.1"), ("b", "b", "fd00::2")]
    targets = [discovered(container["name"], *pod) for pod in pods for container in containers]
    job = {"job_name": "operators", "static_configs": targets, "relabel_configs": relabelings}
    (tmp_path / "config.yaml").write_text(json.dumps({"scrape_configs": [job]}))
    # This only relabels. It scrapes nothing.
    output = promtool("check", "service-discovery", "--timeout=1s", tmp_path / "config.yaml", "operators")
    shown = [{k: v for k, v in each["labels"].items() if not k.startswith("__")} for each in json.loads(output)]
    assert {frozenset(each.items()) for each in shown if each} == {
        frozenset({"job": "watchword-agent", "container": "agent", "node": node, "instance": instance}.items())
        for node, instance in (("a", "192.0.2.1:9999"), ("b", "[fd00::2]:9999"))
    }


def test_a_pod_monitor_needs_a_token():
    assert "one of scrapeClass and tokenSecret" in render("--set=metrics.podMonitor.enabled=true").stderr
    monitor = rendered("podMonitor.enabled=true", "podMonitor.tokenSecret=mine")["PodMonitor", "watchword-agent"]
    [endpoint] = monitor["spec"]["podMetricsEndpoints"]
    assert endpoint["authorization"] == {"credentials": {"name": "mine", "key": "token"}}


def test_with_metrics_off_the_agent_has_no_port_and_reviews_no_token(chart):
    on, off = (json.dumps(list(each.values())) for each in (chart, rendered("enabled=false")))
    for word in ("--metrics-address", "tokenreviews", "watchword-metrics"):
        assert (word in on, word in off) == (True, False)
