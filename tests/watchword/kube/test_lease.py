"""Leader election when calls are slow. The real server's part is tested in tests/cluster."""

import copy

import pytest
import trio

from watchword.kube.api import ApiError
from watchword.kube.lease import Lease


class Candidate:
    """A holder with its own view of one stored Lease. Each of its calls takes `latency` seconds."""

    def __init__(self, store, name, leaders, latency):
        self._store, self._name, self._leaders = store, name, leaders
        self.latency = latency
        self.terms = 0

    async def find(self, path):
        await trio.sleep(self.latency)
        return copy.deepcopy(self._store) or None

    async def call(self, method, path, lease):
        await trio.sleep(self.latency)
        if (version := self._store.get("version", 0)) != lease.get("version", 0):
            raise ApiError("conflict", 409)
        self._store.update(lease, version=version + 1)
        return copy.deepcopy(self._store)

    async def run(self):
        await Lease(self, "watchword", "issuer", self._name).lead(self._work)

    async def _work(self):
        assert not self._leaders
        self.terms += 1
        self._leaders.append(self)
        try:
            await trio.sleep_forever()
        finally:
            self._leaders.clear()


@pytest.mark.parametrize(("latency", "max_terms", "replaced_within"), [(0.01, 1, 8), (2, 2, 45)])
async def test_a_slow_leader_keeps_the_lead_and_a_dead_one_loses_it(
    autojump_clock, nursery, latency, max_terms, replaced_within
):
    store, leaders = {}, []
    candidates = [Candidate(store, name, leaders, latency) for name in ("one", "two")]
    for candidate in candidates:
        nursery.start_soon(candidate.run)
    await trio.sleep(600)
    assert sum(candidate.terms for candidate in candidates) <= max_terms
    [leader] = leaders
    leader.latency = 1e6
    await trio.sleep(replaced_within)
    assert leaders == [candidate for candidate in candidates if candidate is not leader]


async def lead_with_a_long_lease(nursery, store, leaders):
    leader = Candidate(store, "one", leaders, 0.01)
    nursery.start_soon(leader.run)
    for leader.latency in (0.01, 1, 2, 4, 0.01):
        await trio.sleep(20)
    assert (leaders, store["spec"]["leaseDurationSeconds"] > 50) == ([leader], True)
    return leader


async def test_a_leader_stops_when_it_reads_another_holders_name(autojump_clock, nursery):
    store, leaders = {}, []
    await lead_with_a_long_lease(nursery, store, leaders)
    store.update(spec={"holderIdentity": "two", "leaseDurationSeconds": 6}, version=store["version"] + 1)
    await trio.sleep(2.5)
    assert not leaders


async def test_a_shorter_lease_binds_its_writer_though_the_answer_is_lost(autojump_clock, nursery):
    store, leaders = {}, []
    leader = await lead_with_a_long_lease(nursery, store, leaders)
    call = leader.call

    async def lose_the_answer(method, path, lease):
        answer = await call(method, path, lease)
        if answer["spec"]["leaseDurationSeconds"] < 10:
            leader.latency = 1e6
            raise ApiError("no answer")
        return answer

    leader.call = lose_the_answer
    successor = Candidate(store, "two", leaders, 0.01)
    nursery.start_soon(successor.run)  # its work asserts that no other leads
    await trio.sleep(200)
    assert leaders == [successor]


async def test_a_leader_that_is_slow_only_once_its_work_begins_keeps_the_lead(autojump_clock, nursery):
    store, leaders = {}, []
    leader = Candidate(store, "one", leaders, 0.01)
    nursery.start_soon(leader.run)
    await trio.sleep(0.5)
    leader.latency = 2.5
    await trio.sleep(60)
    assert (leaders, leader.terms) == ([leader], 1)
