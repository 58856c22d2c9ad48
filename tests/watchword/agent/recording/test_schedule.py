"""When a node's report is written, and that its batches reach the leader exactly once."""

import random
from datetime import timedelta
from itertools import pairwise

import msgspec

from tests.watchword.agent.recording.flows import START, flow
from watchword.agent.recording.schedule import MAX_REPORT_BYTES, MAX_REPORT_FLOWS, FlowSchedule, ScheduleState


class Node:
    """A schedule with its stored report and a leader, on a clock that ticks every five seconds."""

    def __init__(self):
        self.now = START
        self.schedule = FlowSchedule(START, chance=random.Random(1))
        self.stored, self.recorded, self.connections = None, 0, 0
        self.has_leader = True
        self.fault = lambda: None  # "before" or "after" the write has taken effect
        self.reads, self.writes = [], []

    def run(self, minutes, traffic=lambda: ()):
        for _ in range(round(12 * minutes)):
            self.now += timedelta(seconds=5)
            for each in traffic():
                self.schedule.tally.add(each)
            if self.schedule.is_due(self.now):
                self._round()
            for batch in self.stored.batches if self.stored and self.has_leader else ():
                if batch.sequence > self.recorded:
                    self.connections += sum(each.count for each in batch.flows) + sum(batch.left_out.values())
                    self.recorded = batch.sequence

    def replace_agent(self):
        saved = msgspec.json.encode(self.schedule.state(self.now))
        self.schedule = FlowSchedule(self.now, chance=random.Random(2))
        self.schedule.restore(msgspec.json.decode(saved, type=ScheduleState))

    def _round(self):
        self.schedule.start_round(self.now)
        self.reads.append(self.now)
        report, fault = self.schedule.next_report(self.now, self.stored, self.recorded), self.fault()
        if report and fault != "before":
            assert len(msgspec.json.encode(report)) <= MAX_REPORT_BYTES
            assert sum(len(batch.flows) for batch in report.batches) <= MAX_REPORT_FLOWS
            self.stored = report
            self.writes.append(self.now)
        if not fault:
            self.schedule.finish_round()


def gaps(times):
    return [(later - earlier) / timedelta(minutes=1) for earlier, later in pairwise(times)]


def new_flows(per_tick):
    numbers = iter(range(10**9))
    return lambda: [flow(f"n{(number := next(numbers)) % 9}/w{number}") for _ in range(per_tick)]


def test_an_idle_node_writes_once_and_then_leaves_the_server_alone():
    node = Node()
    node.run(24 * 60)
    assert len(node.reads) == len(node.writes) == 1


def test_known_flows_are_reported_every_15_to_30_minutes():
    node = Node()
    node.run(12 * 60, lambda: [flow(at=node.now)])
    assert all(15 <= gap <= 30.1 for gap in gaps(node.writes))
    assert len(set(gaps(node.writes))) > 10


def test_a_new_denial_is_reported_at_once_but_never_within_a_minute_of_the_last_report():
    node = Node()
    node.run(5)
    node.run(1 / 12, lambda: [flow(denied=True)])
    assert (node.writes[-1], node.connections) == (node.now, 1)
    node.run(10, new_flows(1))
    assert set(gaps(node.writes[1:])) == {1}


def test_a_new_agent_keeps_to_the_minute():
    node, traffic = Node(), new_flows(1)
    for _ in range(30):
        node.run(0.25, traffic)
        node.replace_agent()
    assert set(gaps(node.writes)) == {1}


def test_an_endless_scan_soon_counts_as_nothing_new():
    node, ports = Node(), iter(range(1, 65_536))
    node.run(60, lambda: [flow(port=next(ports), denied=True, at=node.now) for _ in range(50)])
    assert len(node.writes) <= 5


def test_while_the_leader_is_away_writes_stop_and_nothing_is_lost():
    node = Node()
    node.has_leader = False
    node.run(120, new_flows(5))
    assert node.writes[-1] < START + timedelta(minutes=30)
    assert gaps(node.reads)[-1] == 8
    node.has_leader = True
    node.run(30)
    assert node.connections == 120 * 12 * 5


def test_failed_writes_and_new_agents_neither_lose_nor_repeat_a_connection():
    node, chance, traffic = Node(), random.Random(2), new_flows(2)
    node.fault = lambda: chance.choice([None, "before", "after"])
    for _ in range(100):
        node.has_leader = chance.random() < 0.5
        node.run(1, lambda: [flow(), *traffic()])
        if chance.random() < 0.3:
            node.replace_agent()
    node.has_leader, node.fault = True, lambda: None
    node.run(60)
    assert node.connections == 100 * 12 * 3


def test_after_a_reboot_with_a_slow_clock_the_stored_batches_stay_and_the_sequence_rises():
    node = Node()
    node.has_leader = False
    node.run(1, lambda: [flow()])
    node.now -= timedelta(days=1)
    node.schedule = FlowSchedule(node.now, chance=random.Random(2))
    node.run(1, lambda: [flow(denied=True)])
    first, second = node.stored.batches
    assert first.sequence < second.sequence
    assert (first.flows[0].key, second.flows[0].key) == (flow().key, flow(denied=True).key)


def test_a_batch_that_the_server_rejects_is_counted_as_left_out():
    schedule = FlowSchedule(START)
    schedule.tally.add(flow(count=7))
    assert schedule.next_report(START, None, 0).batches[0].flows
    schedule.abandon_batches(None)
    [batch] = schedule.next_report(START, None, 0).batches
    assert (batch.flows, batch.left_out) == ([], {"shop": 7})
