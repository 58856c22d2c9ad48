"""A cluster's documents as a tenant gets to see them, through the issuer's real excerpts."""

import json
from datetime import UTC, datetime

import msgspec

from tests import manifests as m
from watchword.analysis.placement import manifest_of
from watchword.analysis.tenants.snapshot import TenantSnapshot
from watchword.issuer.excerpts import Excerpter
from watchword.kube.api import Api, ApiError
from watchword.kube.excerpt import ExcerptHeartbeat
from watchword.observability.condition import Condition
from watchword.sources.files import objects_of
from watchword.sources.installation import Installation
from watchword.sources.namespace_facts import NamespaceFacts

INSTALLATION = Installation()


def healthy(node, **problems):
    return Condition(node=node, version="1", relay="native", **problems)


def reports_of(documents, installation=INSTALLATION, state_of=healthy):
    """Each namespace's NamespaceReport, as the API server would return it."""
    objects = list(objects_of(map(manifest_of, documents)))
    excerpts = Excerpter("watchword").excerpts(objects, installation, state_of)
    spec_of = {name: {"excerpt": json.loads(msgspec.json.encode(excerpt))} for name, excerpt in excerpts.items()}
    return {
        name: m.document("watchword.dev/v1alpha1", "NamespaceReport", f"{name}/watchword", spec=spec)
        for name, spec in spec_of.items()
    }


def is_in(document, namespace):
    return document["metadata"].get("name" if document["kind"] == "Namespace" else "namespace") == namespace


def tenant_snapshot(documents, namespaces, installation=INSTALLATION):
    reports, now = reports_of(documents, installation), datetime.now(UTC)
    facts = [
        NamespaceFacts(name, [manifest_of(each) for each in documents if is_in(each, name)])
        .with_report(reports[name])
        .with_heartbeat(ExcerptHeartbeat(now), now)
        for name in namespaces
    ]
    return TenantSnapshot(facts, Installation())


class ApiServer:
    """Answers the commands' GETs from `documents`, as RBAC would for a user who may view `readable`, or all if None."""

    def __init__(self, monkeypatch, *documents, readable=("shop",), state_of=healthy):
        self.readable = readable
        self.documents = [
            each | {"metadata": each["metadata"] | {"uid": each["metadata"]["name"]}} for each in documents
        ]
        self.reports = reports_of(documents, state_of=state_of)
        self.heartbeat = ExcerptHeartbeat(datetime.now(UTC))
        monkeypatch.setenv("KUBECONFIG", "/nonexistent")
        monkeypatch.setattr(Api, "_connect", lambda _: None)
        monkeypatch.setattr(Api, "call", self._call)

    async def _call(self, method, path, body=None, **query):
        assert method == "GET"
        if path == "/apis":
            return {"groups": []}
        if path.endswith("/namespaces/watchword/leases/watchword-namespace-reports"):
            return self._found(self.heartbeat and self.heartbeat.to_lease())
        match path.split("/")[3 if path.startswith("/api/") else 4 :]:
            case ["namespaces", namespace]:
                plural, name = "namespaces", namespace
            case ["namespaces", namespace, plural, *rest]:
                name = "".join(rest)
            case [plural, *rest]:
                namespace, name = "", "".join(rest)
        if self.readable is not None and namespace not in self.readable:
            raise ApiError(f"permission is lacking: {plural} is forbidden", 403)
        items = [
            each
            for each in (*self.documents, *self.reports.values())
            if f"{each['kind'].lower()}s".replace("ys", "ies") == plural and (not namespace or is_in(each, namespace))
        ]
        if name:
            return self._found(next((each for each in items if each["metadata"]["name"] == name), None))
        return {"metadata": {}, "items": items}

    def _found(self, document):
        if document is None:
            raise ApiError("not found", 404)
        return document
