"""Objects of the lasting record, as the API server would serve them."""

import json
from datetime import UTC, datetime, timedelta

from watchword.kube.names import flow_record_name

NOW = datetime.now(UTC).replace(microsecond=0)
ALLOWED = {"verdict": "allow", "step": "default"}
DENIED = {"verdict": "deny", "step": "default"}


def ago(**time):
    return f"{NOW - timedelta(**time):%FT%TZ}"


def workload(name, account=None):
    """`name` is NAMESPACE/POD or NAMESPACE/deploy/NAME. By default, its ServiceAccount is named after it."""
    namespace, _, own = name.partition("/")
    return {"namespace": namespace, "workload": own, "serviceAccount": account or own.rpartition("/")[2]}


def flow(direction, subject, peer, port, *, count=1, first=None, last=None, sampled=False, **key):
    """By default it is allowed, and under mTLS. An end is a workload's name, or the fields of a RecordedEnd."""
    subject, peer = (workload(end) if isinstance(end, str) else end for end in (subject, peer))
    key = {"protocol": "TCP", "mtls": True, "answer": ALLOWED, "outcome": "connected"} | key
    return {
        "key": {"direction": direction, "subject": subject, "peer": peer, "port": port} | key,
        "firstSeen": first or ago(days=6),
        "lastSeen": last or ago(hours=3),
        "count": count,
        "sampled": sampled,
    }


def both_sides(client, server, port, **more):
    return [flow("egress", client, server, port, **more), flow("ingress", server, client, port, **more)]


def withheld(client, dialled, **more):
    """The copy that a tenant gets of a flow which leaves its namespace."""
    return flow("egress", client, {}, 0, dialled=dialled, **more)


def records(*flows, stored_in=None, **spec):
    """A FlowRecord for each subject."""
    by_subject = {}
    for each in flows:
        subject = each["key"]["subject"]
        by_subject.setdefault((subject["namespace"], subject["workload"]), []).append(each)
    return [
        _object(
            "FlowRecord",
            stored_in or namespace,
            flow_record_name(namespace, name, for_administrators=bool(stored_in)),
            {"namespace": namespace, "workload": name, "flows": own} | spec,
        )
        for (namespace, name), own in by_subject.items()
    ]


def report(namespace, **coverage):
    coverage = {"since": ago(days=7), "retentionDays": 30} | coverage
    return _object("NamespaceReport", namespace, "watchword", {"coverage": coverage})


def saved(*objects):
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}, indent=4)


def _object(kind, namespace, name, spec):
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": "watchword.dev/v1alpha1", "kind": kind, "metadata": metadata, "spec": spec}
