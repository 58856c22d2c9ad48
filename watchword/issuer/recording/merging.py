"""Adding flows to a record, and keeping the record small. This does no I/O.

A record is kept small in two ways. First, flows that are much alike are folded into one that leaves out what they
differ in, as the ports of a scan are. That loses detail but no count. If the record is still too large, flows are left
out, always from the largest group. So one namespace's scan pushes out nothing but its own denials.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from datetime import datetime

import msgspec
from msgspec.structs import replace

from policy.flow import Direction
from watchword.issuer.recording.privacy import UNNAMED, is_redacted
from watchword.issuer.recording.quota import Room
from watchword.observability.flow_record import ANY, FlowKey, FlowRecord, RecordedFlow, is_denied, is_service

MAX_COUNT = 2**53  # JSON's readers keep a number exact up to here
# Allowances for what is not a key: a record's metadata, and a flow's times and count. They are fixed, so that a full
# record does not have to drop a flow whenever a count gains a digit.
_RECORD_OVERHEAD, _FLOW_OVERHEAD = 1024, 128
# A client namespace that has no room left keeps this many flows in each record, so that it cannot call unseen.
_MIN_CLIENT_FLOWS = 2


def total(counts: Iterable[int]) -> int:
    return min(sum(counts), MAX_COUNT)


def usage_of(flows: list[RecordedFlow]) -> Room:
    """The room that a record with these flows takes."""
    return Room(1, len(flows), _RECORD_OVERHEAD + sum(map(_size, flows)))


def client_sizes(flows: list[RecordedFlow]) -> Counter[str]:
    """For each other namespace that calls a record's workload, the size of its flows."""
    sizes = Counter[str]()
    for flow in flows:
        if _is_from_other_namespace(flow.key):
            sizes[flow.key.peer.namespace] += _size(flow)
    return sizes


def combine(flows: Iterable[RecordedFlow]) -> list[RecordedFlow]:
    """Make one flow of those that have the same key."""
    by_key: dict[FlowKey, RecordedFlow] = {}
    for flow in flows:
        known = by_key.get(flow.key)
        if known is None:
            by_key[flow.key] = flow
            continue
        by_key[flow.key] = replace(
            flow if flow.last_seen >= known.last_seen else known,
            first_seen=min(known.first_seen, flow.first_seen),
            count=total((known.count, flow.count)),
            sampled=known.sampled or flow.sampled,
        )
    return list(by_key.values())


def _without_dialled_address(key: FlowKey) -> FlowKey:
    return key if is_service(key.dialled) else replace(key, dialled=ANY if is_redacted(key) else "")


def _without_port(key: FlowKey) -> FlowKey:
    if not is_redacted(key):
        return replace(key, port=0, dialled="")
    return replace(key, dialled=f"{key.dialled.rpartition(':')[0]}:0") if is_service(key.dialled) else key


def _without_outside_peer(key: FlowKey) -> FlowKey:
    return replace(key, peer=UNNAMED, dialled="") if key.peer.address or key.peer.domain_name else key


# Each way to leave something out of a key, with the number of flows that may differ in only that.
_FOLDS: tuple[tuple[Callable[[FlowKey], FlowKey], int], ...] = (
    (_without_dialled_address, 16),
    (_without_port, 32),
    (_without_outside_peer, 128),
)


def fold(flows: list[RecordedFlow]) -> list[RecordedFlow]:
    """Where too many flows differ in only a port or an address, keep some and count the rest together."""
    for coarsen, limit in _FOLDS:
        if len(flows) <= limit:
            break
        alike: defaultdict[FlowKey, list[RecordedFlow]] = defaultdict(list)
        for flow in flows:
            alike[coarsen(flow.key)].append(flow)
        folded = []
        for coarse_key, group in alike.items():
            distinct = sorted((flow for flow in group if flow.key != coarse_key), key=_importance, reverse=True)
            surplus = [flow for flow in group if flow.key == coarse_key] + distinct[limit:]
            folded += distinct[:limit] + combine(replace(flow, key=coarse_key) for flow in surplus)
        flows = folded
    return flows


def trim_clients(record: FlowRecord, room: Callable[[str], int], now: datetime) -> FlowRecord:
    """Leave out the flows of each other namespace that exceed the size which `room` gives it. Denials go first."""
    over = {client for client, size in client_sizes(record.flows).items() if size > room(client)}
    if not over:
        return record
    kept, dropped, counts, sizes = [], [], Counter[str](), Counter[str]()
    for flow in sorted(record.flows, key=lambda flow: (not is_denied(flow.key), _importance(flow)), reverse=True):
        client = flow.key.peer.namespace
        if client in over and _is_from_other_namespace(flow.key):
            counts[client] += 1
            sizes[client] += _size(flow)
            if counts[client] > _MIN_CLIENT_FLOWS and sizes[client] > room(client):
                dropped.append(max(flow.count, 1))
                continue
        kept.append(flow)
    if not dropped:
        return record
    return replace(record, flows=kept, left_out=total([record.left_out, *dropped]), last_left_out=now)


def trim(record: FlowRecord, room: Room, now: datetime) -> FlowRecord:
    """Leave out flows until the record fits, and count their connections."""
    _, count, size = usage_of(record.flows)
    if count <= room.flows and size <= room.size:
        return record
    groups: defaultdict[tuple[str, bool, str], list[RecordedFlow]] = defaultdict(list)
    for flow in sorted(record.flows, key=_importance, reverse=True):
        groups[flow.key.direction, is_denied(flow.key), flow.key.peer.namespace].append(flow)
    # Of groups that are equally large, one of denials gives way first.
    largest = [(-len(group), not name[1], name) for name, group in groups.items()]
    heapq.heapify(largest)
    left_out = record.left_out
    while count and (count > room.flows or size > room.size):
        negated_length, is_allowed, name = largest[0]
        flow = groups[name].pop()
        heapq.heapreplace(largest, (negated_length + 1, is_allowed, name))
        count, size, left_out = count - 1, size - _size(flow), total((left_out, max(flow.count, 1)))
    kept = [flow for group in groups.values() for flow in group]
    return replace(record, flows=kept, left_out=left_out, last_left_out=now)


def expire(record: FlowRecord, cutoff: datetime) -> FlowRecord:
    """Forget what was last seen, or last left out, before the cutoff."""
    if record.last_left_out and record.last_left_out < cutoff:
        record = replace(record, left_out=0, last_left_out=None)
    return replace(record, flows=[flow for flow in record.flows if flow.last_seen >= cutoff])


def _is_from_other_namespace(key: FlowKey) -> bool:
    return key.direction is Direction.INGRESS and key.peer.namespace not in ("", key.subject.namespace)


def _importance(flow: RecordedFlow) -> tuple[float, ...]:
    """Of denials, the latest matter most, since someone may be trying to mend them. Of the rest, the most used do."""
    if is_denied(flow.key):
        return flow.last_seen.timestamp(), flow.count
    return flow.count, -flow.first_seen.timestamp()


def _size(flow: RecordedFlow) -> int:
    return len(msgspec.json.encode(flow.key)) + len(flow.pod) + _FLOW_OVERHEAD
