"""When the issuer writes the excerpts and the heartbeat, against an API server in memory and a clock that jumps."""

import json
from collections import defaultdict
from contextlib import asynccontextmanager

import pytest
import structlog
import trio

from tests import manifests as m
from watchword.issuer import excerpt_writer
from watchword.issuer.excerpts import Excerpter
from watchword.kube.api import ApiError
from watchword.kube.excerpt import ExcerptHeartbeat

AGENTS = m.controller("watchword/watchword-agent", "DaemonSet")
DENY_ALL = m.cluster_identity_policy("closed", subject={"namespaces": ["n0"]}, defaultDeny=["Ingress"])


class Server:
    """Lists, watches and applies. It refuses to write in the `refusing` namespaces, or to serve the `broken` kinds."""

    def __init__(self, *documents):
        self.objects, self.watchers, self.version = defaultdict(dict), defaultdict(list), 0
        self.writes, self.heartbeats, self.refusing, self.broken = [], [], set(), set()
        for document in documents:
            self.put(document)

    def put(self, document, event="MODIFIED"):
        self.version += 1
        metadata = document["metadata"] | {"resourceVersion": str(self.version), "uid": document["metadata"]["name"]}
        plural, key = f"{document['kind'].lower()}s".replace("ys", "ies"), (metadata.get("namespace"), metadata["name"])
        self.objects[plural][key] = document = document | {"metadata": metadata}
        if event == "DELETED":
            del self.objects[plural][key]
        for take in self.watchers[plural]:
            take([json.dumps({"type": event, "object": document}).encode()])

    async def read(self, path, **query):
        plural = self._served(path)
        items = list(self.objects[plural].values())
        return json.dumps({"metadata": {"resourceVersion": str(self.version)}, "items": items}).encode()

    async def stream(self, path, take, patience, **query):
        plural = self._served(path)
        take([])
        self.watchers[plural].append(take)
        try:
            while True:
                await trio.sleep(5)
                self._served(path)
        finally:
            self.watchers[plural].remove(take)

    async def call(self, method, path, body, **query):
        namespace = path.split("/")[-3]
        if body["kind"] == "Lease":
            self.heartbeats.append(ExcerptHeartbeat.from_lease(body))
            return
        self.writes.append((trio.current_time(), namespace))
        if namespace in self.refusing:
            raise ApiError("permission is lacking: exceeded quota", 403)
        self.put(body | {"metadata": body["metadata"] | {"namespace": namespace}})

    def written(self):
        """The namespaces that were written to since the last call."""
        names, self.writes = [namespace for _, namespace in self.writes], []
        return names

    def _served(self, path):
        plural = path.rpartition("/")[2]
        if plural in self.broken:
            raise ApiError("the server is down", 500)
        return plural


@pytest.fixture
def writing(monkeypatch):
    """Starts the writer on a cluster with this many namespaces."""

    async def in_line(work, **_):  # the clock would jump while a thread worked
        return work()

    monkeypatch.setattr(trio.to_thread, "run_sync", in_line)

    @asynccontextmanager
    async def start(namespaces):
        server = Server(AGENTS, *(m.namespace(f"n{number}") for number in range(namespaces)))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: excerpt_writer.write_excerpts(server, "watchword", with_pod_pools=False))
            await trio.sleep(5)
            yield server
            nursery.cancel_scope.cancel()

    return start


async def test_an_excerpt_is_written_only_when_it_changes_or_has_gone(writing, autojump_clock):
    async with writing(3) as server:
        assert server.written() == ["n0", "n1", "n2"]
        server.put(m.service_account("n1/web", "audit"))
        server.put(m.identity_policy("n1/own", isolate=["Ingress"]))
        await trio.sleep(600)
        assert server.written() == []
        assert 20 <= len(server.heartbeats) <= 31
        assert {each.outdated for each in server.heartbeats} == {()}

        server.put(DENY_ALL)
        server.put(server.objects["namespacereports"]["n2", "watchword"], "DELETED")
        await trio.sleep(5)
        assert server.written() == ["n0", "n2"]


async def test_writes_keep_to_the_rate_and_the_heartbeat_names_those_that_wait(writing, autojump_clock):
    async with writing(750) as server:
        await trio.sleep(120)
        times = [time for time, _ in server.writes]
        assert sorted(server.written()) == sorted(f"n{number}" for number in range(750))
        assert min(later - earlier for earlier, later in zip(times, times[10:], strict=False)) > 0.99
        assert [len(each.outdated) for each in server.heartbeats[:8]] == [1, 1, 450, 350, 250, 150, 50, 0]
        assert not server.heartbeats[0].vouches_for("n0")  # there were too many to name


async def test_a_namespace_that_refuses_its_report_is_named_and_holds_up_no_other(writing, autojump_clock):
    async with writing(2) as server:
        server.written()
        server.refusing.add("n0")
        with structlog.testing.capture_logs() as logs:
            server.put(DENY_ALL)
            server.put(m.namespace("n2"))
            await trio.sleep(100)
        assert [line["event"] for line in logs] == ["namespace report not written"]
        assert 3 <= server.written().count("n0") <= 6
        assert [server.heartbeats[-1].vouches_for(name) for name in ("n0", "n1", "n2")] == [False, True, True]
        server.refusing.clear()
        await trio.sleep(40)
        assert server.heartbeats[-1].outdated == ()


async def test_there_is_no_heartbeat_while_a_watch_is_held_up(writing, autojump_clock):
    async with writing(1) as server:
        server.broken.add("clusteridentitypolicies")
        await trio.sleep(10)
        server.heartbeats.clear()
        await trio.sleep(300)
        assert server.heartbeats == []
        server.broken.clear()
        await trio.sleep(30)
        assert server.heartbeats


async def test_a_fault_is_logged_and_the_writer_starts_again(writing, autojump_clock, monkeypatch):
    async with writing(1) as server:
        server.written()
        with monkeypatch.context() as patch, structlog.testing.capture_logs() as logs:
            patch.setattr(Excerpter, "excerpts", lambda *_: 1 / 0)
            server.put(DENY_ALL)
            await trio.sleep(20)
        assert ([line["event"] for line in logs], server.written()) == (["namespace reports failed"], [])
        await trio.sleep(30)
        assert server.written() == ["n0"]
