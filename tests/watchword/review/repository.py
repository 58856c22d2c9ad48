import json
from pathlib import Path

import yaml

from tests import manifests as m

SHOP = [m.namespace("shop"), m.controller("shop/web"), m.controller("shop/db")]
CLOSED = m.network_policy("shop/closed")


def write(path, *documents):
    """Write manifests, or one text as it is."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(documents[0] if isinstance(documents[0], str) else yaml.safe_dump_all(documents))


def diff(watchword, old, new, *flags):
    """The JSON of a diff between two lists of manifests."""
    write("old.yaml", *old)
    write("new.yaml", *new)
    return json.loads(watchword("diff", "-f", "old.yaml", "--to", "new.yaml", "-o", "json", *flags).stdout)


def opened(report):
    """The pairs of ends whose connections a diff opens."""
    changes = (change for change in report["changes"] if change["change"] == "opens")
    return {(client, server) for change in changes for client in change["from"] for server in change["to"]}


def left_out(report):
    return [finding["file"] for finding in report["leftOut"]]
