"""What the alert rules and the dashboard ask of Prometheus."""

import json

import yaml

from tests import manifests as m

ALERTS, DASHBOARD = (m.ROOT / "deploy/chart/files" / name for name in ("alerts.yaml", "dashboard.json"))


def alert_rules():
    return [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]


def dashboard_queries():
    """With Grafana's variables filled in."""
    queries = (target["expr"] for panel in json.loads(DASHBOARD.read_text())["panels"] for target in panel["targets"])
    return [each.replace("$__rate_interval", "5m").replace("$node", ".*") for each in queries]
