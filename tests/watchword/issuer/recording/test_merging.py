"""Keeping records small, and sharing the room."""

import random
from datetime import timedelta

import msgspec
import pytest

from tests.watchword.issuer.recording.flows import ALLOW, DENY, NOW, egress, ingress
from watchword.issuer.recording.merging import combine, fold, trim, usage_of
from watchword.issuer.recording.quota import RECORD_CAP, Quota, Room
from watchword.observability.flow_record import FlowRecord, RecordedEnd


def record_of(flows):
    return FlowRecord(namespace="shop", workload="db", flows=flows)


@pytest.mark.parametrize(
    ("make", "kept"),
    [
        (lambda n, **more: ingress("lab/probe", "shop/db", n, DENY, **more), 32),
        (lambda n, **more: egress("shop/db", RecordedEnd(), 0, DENY, dialled=f"10.0.0.1:{n}", **more), 16),
        (lambda n, **more: egress("shop/db", RecordedEnd(), 0, DENY, dialled=f"pay/svc/api:{n}", **more), 32),
        (lambda n, **more: ingress(RecordedEnd(address=f"2001:db8::{n}"), "shop/db", 80, DENY, **more), 128),
    ],
)
def test_a_scan_is_folded_with_its_count_and_the_latest_denial_stays_apart(make, kept):
    latest = make(9999, age=timedelta(0))
    flows = fold([*(make(number) for number in range(1, 2000)), latest])
    assert (len(flows), sum(flow.count for flow in flows), latest in flows) == (kept + 1, 2000, True)
    assert sorted(map(str, fold(flows))) == sorted(map(str, flows))


def test_a_flood_from_one_namespace_pushes_out_only_its_own_flows():
    others = [ingress(f"{namespace}/c{n}", "shop/db", 80, ALLOW) for n in range(100) for namespace in ("pay", "lab")]
    others.append(ingress("pay/c1", "shop/db", 22, DENY, age=timedelta(days=20)))
    flood = [ingress(f"lab/x{number}", "shop/db", 22, DENY, count=3) for number in range(3000)]
    record = trim(record_of(others + flood), RECORD_CAP, NOW)
    assert all(flow in record.flows for flow in others)
    assert (len(record.flows), record.left_out, record.last_left_out) == (1000, 3 * 2201, NOW)


@pytest.mark.parametrize("seed", range(20))
def test_every_connection_is_kept_or_counted_and_the_record_fits(seed):
    choose, record, reported = random.Random(seed), record_of([]), 0
    room = Room(1, choose.randint(1, 200), choose.randint(1500, 60_000))
    for _ in range(5):
        flows = [
            ingress(
                choose.choice([f"n{choose.randrange(3)}/c{'x' * choose.randrange(4)}", RecordedEnd(address="::1")]),
                "shop/db",
                choose.randrange(100),
                choose.choice([ALLOW, DENY]),
                count=choose.randint(1, 9),
            )
            for _ in range(300)
        ]
        reported += sum(flow.count for flow in flows)
        record = trim(msgspec.structs.replace(record, flows=fold(combine(record.flows + flows))), room, NOW)
        assert sum(flow.count for flow in record.flows) + record.left_out == reported
        assert len({flow.key for flow in record.flows}) == len(record.flows) <= room.flows
        assert len(msgspec.json.encode(record)) <= usage_of(record.flows).size <= room.size


def test_busy_namespaces_leave_a_share_for_each_of_the_others():
    quota, taken = Quota(max_mebibytes=64), []
    for namespace in map(str, range(32)):
        size = 0
        while room := quota.room(namespace, Room(), namespaces=32).size:
            quota.charge(namespace, Room(size=room))
            size += room
        taken.append(size >> 10)
    assert taken == [16 << 10] * 3 + [512] * 29
    assert quota.room("0", Room(size=1000), namespaces=32).size == 1000  # a record need not shrink
