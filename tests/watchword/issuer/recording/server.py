"""An API server in memory, which can fail at a chosen write. The real server's part is tested in tests/cluster."""

import json
import uuid
from collections import defaultdict
from contextlib import asynccontextmanager

import msgspec
import trio

from tests.watchword.issuer.recording.flows import NOW
from watchword.issuer.recording.service import RecordingService
from watchword.issuer.recording.settings import RecordSettings
from watchword.kube.api import ApiError
from watchword.kube.names import flow_record_name
from watchword.observability.flow_record import Coverage, FlowBatch, FlowRecord


class Server:
    def __init__(self):
        self.objects = defaultdict(dict)  # by plural, then by namespace and name
        self.writes = []  # the issuer's, as (time, plural, namespace, bytes)
        self.before_write = self.after_write = lambda plural, namespace: None
        self._changes, self._changed = [], trio.Event()
        self._sequence = 0
        self.put("namespaces", "", "watchword")

    def put(self, plural, namespace, name, **fields):
        earlier = self.objects[plural].get((namespace, name), {"metadata": {"uid": str(uuid.uuid4())}})
        metadata = earlier["metadata"] | {"name": name, "resourceVersion": str(len(self._changes) + 1)}
        document = earlier | fields | {"metadata": metadata | ({"namespace": namespace} if namespace else {})}
        self.objects[plural][namespace, name] = document
        self._note(plural, "MODIFIED", document)
        return document

    def delete(self, plural, namespace, name):
        document = self.objects[plural].pop((namespace, name))
        metadata = document["metadata"] | {"resourceVersion": str(len(self._changes) + 1)}
        self._note(plural, "DELETED", document | {"metadata": metadata})

    def _note(self, *change):
        self._changes.append(change)
        self._changed.set()
        self._changed = trio.Event()

    def add_pods(self, node, *pods):
        for namespace, name in (pod.split("/") for pod in pods):
            self.put("namespaces", "", namespace)
            spec = {"nodeName": node, "serviceAccountName": name, "containers": [{}]}
            self.put("pods", namespace, name, spec=spec, status={"phase": "Running"})

    def report(self, node, *flows, left_out=None):
        """Add a batch, and drop those that are acknowledged, as an agent does."""
        self._sequence += 1
        batch = FlowBatch(sequence=self._sequence, since=NOW, until=NOW, flows=list(flows), left_out=left_out or {})
        self.put("flowreports", "", node, spec={"batches": [*self.unacknowledged(node), _as_json(batch)]})

    def unacknowledged(self, node):
        report = self.objects["flowreports"].get(("", node), {})
        recorded = report.get("status", {}).get("recorded", 0)
        return [batch for batch in report.get("spec", {}).get("batches", ()) if batch["sequence"] > recorded]

    async def settle(self):
        """Wait until every batch is acknowledged."""
        with trio.fail_after(3600):
            await trio.sleep(15)
            while any(self.unacknowledged(node) for _, node in self.objects["flowreports"]):  # noqa: ASYNC110
                await trio.sleep(1)

    def record(self, workload, for_administrators=False):
        namespace, name = workload.split("/")
        name = flow_record_name(namespace, name, for_administrators=for_administrators)
        found = self.objects["flowrecords"].get(("watchword" if for_administrators else namespace, name))
        return found and msgspec.convert(found["spec"], FlowRecord)

    def count(self, workload, **which):
        return sum(flow.count for flow in self.record(workload, **which).flows)

    def coverage(self, namespace):
        found = self.objects["namespacereports"].get((namespace, "watchword"), {}).get("spec", {}).get("coverage")
        return found and msgspec.convert(found, Coverage)

    def events(self, namespace):
        found = self.objects["events"].items()
        return {event["message"]: event["count"] for (place, _), event in found if place == namespace}

    @asynccontextmanager
    async def issuer(self, leads=True, **settings):
        service = RecordingService(self, "watchword", "cluster.local", RecordSettings(**settings))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(service.follow_pods)
            if leads:
                nursery.start_soon(service.lead)
            yield service
            nursery.cancel_scope.cancel()

    # The rest is the interface of Api.

    async def read(self, path, **_):
        await trio.sleep(0.001)
        plural, namespace, name = _parse(path)
        if not name:
            listed = {"metadata": {"resourceVersion": str(len(self._changes))}}
            return json.dumps(listed | {"items": list(self.objects[plural].values())}).encode()
        if (namespace, name) not in self.objects[plural]:
            raise ApiError("not found", 404)
        return json.dumps(self.objects[plural][namespace, name]).encode()

    async def find(self, path):
        plural, namespace, name = _parse(path)
        return self.objects[plural].get((namespace, name))

    async def stream(self, path, take, _patience, **query):
        position = int(query["resourceVersion"])
        while True:
            changes, position = self._changes[position:], len(self._changes)
            own = [{"type": kind, "object": found} for plural, kind, found in changes if plural == _parse(path)[0]]
            take([json.dumps(event).encode() for event in own])
            await self._changed.wait()
            await trio.sleep(1)  # a watch lags

    async def merge(self, path, patch):
        return await self.call("PUT", path.removesuffix("/status"), patch)

    async def call(self, method, path, body, **_):
        await trio.sleep(0.001)
        plural, namespace, name = _parse(path)
        name = name or body["metadata"]["name"]
        self.before_write(plural, namespace)
        known = self.objects[plural].get((namespace, name))
        version = body.get("metadata", body.get("preconditions", {})).get("resourceVersion")
        if method in ("PUT", "DELETE") and not known:
            raise ApiError("not found", 404)
        if known and (method == "POST" or version not in (None, known["metadata"]["resourceVersion"])):
            raise ApiError("conflict", 409)
        self.writes.append((trio.current_time(), plural, namespace, len(msgspec.json.encode(body))))
        if method == "DELETE":
            return self.delete(plural, namespace, name)
        written = self.put(plural, namespace, name, **_as_json(body))
        self.after_write(plural, namespace)
        return written


def _parse(path):
    parts = path.removeprefix("/api/v1/").removeprefix("/apis/watchword.dev/v1alpha1/").split("/")
    if len(parts) > 2:
        return parts[2], parts[1], "".join(parts[3:])
    return parts[0], "", "".join(parts[1:])


def _as_json(value):
    return json.loads(msgspec.json.encode(value))
