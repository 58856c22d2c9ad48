"""The flows that a node has counted and has yet to report, within limits that a scan cannot use up for others.

The tally remembers each key for a while after it was last seen, and so knows which flows are new. A key takes one unit
of each of these quotas for as long as it is remembered:

    quota       shared by the keys with the same                  what it stops
    pair        subject and peer                                  a scan of ports
    addresses   subject, whose peers are addresses or DNS names   a scan of addresses, or the internet's clients
    client      client's workload                                 a scan of many pods, from crowding out their clients
    namespace   client's namespace                                the same, from many workloads
    caller      subject, and client's namespace if another        the same, from using up one server's quota
    subject     subject                                           a server with very many clients
    node        node                                              the agent's memory from growing

The first two are kept apart for connections that have opened and for those that have not. So a scan, which mostly
fails, leaves room even for the scanner's own real flows.

A flow that does not fit is folded: it loses the address that was dialled, then its port or its peer, and then both.
Each fold may go further beyond the quotas, so there is still room for it. What fits in no way is counted in `left_out`.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from datetime import datetime
from itertools import islice

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from policy.flow import Direction
from proxy.flow_counter import OPENED_OUTCOMES
from watchword.observability.flow_record import ANY, FlowKey, RecordedEnd, RecordedFlow, is_denied, is_service

QUOTAS = {"pair": 16, "addresses": 32, "client": 256, "namespace": 1024, "caller": 256, "subject": 512, "node": 4096}
_MAX_NAMESPACES_AT_ONCE = 500  # of `left_out`, in one batch

_Share = tuple[str, Hashable]  # a quota's name, and whose it is


class _Entry(Struct, gc=False):
    client: RecordedEnd  # whose quotas it uses, which a folded key no longer tells
    last_seen: datetime
    unreported: RecordedFlow | None = None
    is_new: bool = True  # no batch has had it yet


class FlowTally:
    """Adds flows up by their keys, until they are taken for a batch."""

    def __init__(self) -> None:
        self._entries: dict[FlowKey, _Entry] = {}
        self._unreported: dict[FlowKey, _Entry] = {}  # in the order in which they began to wait
        self._used = Counter[_Share]()
        self.left_out = Counter[str]()  # connections, by their subject's namespace
        self.has_new_flows = False

    @property
    def is_empty(self) -> bool:
        return not (self._unreported or self.left_out)

    def add(self, flow: RecordedFlow) -> None:
        """Count a flow, folded if need be. The tally may keep the object, and change it."""
        if entry := self._entries.get(flow.key):
            self._merge(flow.key, entry, flow)
            return
        client = _client_of(flow.key)
        for key, allowance in _folds(flow.key):
            entry = self._entries.get(key)
            if entry is None:
                if any(self._used[share] >= QUOTAS[share[0]] * allowance for share in _shares(key, client)):
                    continue
                entry = self._admit(key, client, flow.last_seen)
            self._merge(key, entry, flow)
            return
        self.leave_out(flow)

    def restore(self, flow: RecordedFlow) -> None:
        """Count a flow that an earlier agent's tally had room for, just as it is."""
        key = flow.key
        self._merge(key, self._entries.get(key) or self._admit(key, _client_of(key), flow.last_seen), flow)

    def as_begun(self, open_flows: Iterable[RecordedFlow]) -> Iterator[RecordedFlow]:
        """Give each flow that is still open the key under which its connections began, where that is remembered."""
        began_as = {_without_history(key): key for key in self._entries if key.outcome in OPENED_OUTCOMES}
        return (replace(flow, key=began_as.get(_without_history(flow.key), flow.key)) for flow in open_flows)

    def leave_out(self, flow: RecordedFlow) -> None:
        """A flow that has only stayed open counts as one connection, or it would look unused with no warning."""
        self.left_out[flow.key.subject.namespace] += max(flow.count, 1)

    def unreported(self) -> list[RecordedFlow]:
        return [entry.unreported for entry in self._unreported.values() if entry.unreported]

    def take(self, max_flows: int, max_bytes: int) -> tuple[list[RecordedFlow], dict[str, int]]:
        """Remove as many flows as fit, and the counts of what was left out. New denials go first, then other news."""
        left_out = {name: self.left_out.pop(name) for name in list(islice(self.left_out, _MAX_NAMESPACES_AT_ONCE))}
        max_bytes -= len(msgspec.json.encode(left_out))
        taken = []
        waiting = sorted(self._unreported.items(), key=lambda item: (not item[1].is_new, not is_denied(item[0])))
        for key, entry in waiting[:max_flows]:
            assert entry.unreported is not None
            max_bytes -= len(msgspec.json.encode(entry.unreported)) + 1
            if max_bytes < 0:
                break
            taken.append(entry.unreported)
            entry.unreported, entry.is_new = None, False
            del self._unreported[key]
        self.has_new_flows = any(entry.is_new for entry in self._unreported.values())
        return taken, left_out

    def forget(self, before: datetime) -> None:
        """Free the quotas of the reported keys that were last seen before this time."""
        for key, entry in list(self._entries.items()):
            if entry.unreported is None and entry.last_seen < before:
                del self._entries[key]
                self._used.subtract(_shares(key, entry.client))
        self._used = +self._used

    def _admit(self, key: FlowKey, client: RecordedEnd, now: datetime) -> _Entry:
        self._used.update(_shares(key, client))
        self.has_new_flows = True
        entry = self._entries[key] = _Entry(client, now)
        return entry

    def _merge(self, key: FlowKey, entry: _Entry, flow: RecordedFlow) -> None:
        entry.last_seen = max(entry.last_seen, flow.last_seen)
        total = entry.unreported
        if total is None:
            flow.key, entry.unreported = key, flow
            self._unreported[key] = entry
            return
        total.count += flow.count
        total.sampled |= flow.sampled
        total.first_seen = min(total.first_seen, flow.first_seen)
        if flow.last_seen >= total.last_seen:
            total.last_seen, total.pod = flow.last_seen, flow.pod


def _folds(key: FlowKey) -> Iterator[tuple[FlowKey, float]]:
    """The key with less and less detail, each with the multiple of a quota up to which it may be admitted."""
    yield key, 1
    if key.dialled and not is_service(key.dialled) and key.dialled != ANY:
        yield replace(key, dialled=f"{ANY}:{key.port}"), 1.25
    # A key with no peer must have no `dialled`, or it would look like one whose peer is withheld from a tenant.
    without_peer = replace(key, peer=RecordedEnd(), dialled="")
    yield replace(key, port=0, dialled=_dialled_without_port(key)), 1.5
    yield without_peer, 1.5
    yield replace(without_peer, port=0), 2


def _dialled_without_port(key: FlowKey) -> str:
    """This must still tell the leader whether an outside peer was dialled itself, or may be behind a Service."""
    if is_service(key.dialled):
        return f"{key.dialled.rpartition(':')[0]}:0"
    is_outside = key.peer.address or key.peer.domain_name or key.peer.identity
    return "" if not key.dialled or (is_outside and key.dialled != ANY) else ANY


def _client_of(key: FlowKey) -> RecordedEnd:
    """A client that is no workload uses its server's quotas."""
    return key.peer if key.direction is Direction.INGRESS and key.peer.workload else key.subject


def _shares(key: FlowKey, client: RecordedEnd) -> Iterator[_Share]:
    yield from (("node", None), ("client", client), ("namespace", client.namespace), ("subject", key.subject))
    if client.namespace != key.subject.namespace:
        yield "caller", (key.subject, client.namespace)
    side = key.direction, key.subject, key.outcome in (*OPENED_OUTCOMES, "open") and not key.denied_by_destination
    if key.port or key.protocol is None:  # with its ports folded, a pair has only as many keys as it has answers
        yield "pair", (*side, key.peer)
    if key.peer.address or key.peer.domain_name:
        yield "addresses", (*side, key.port == 0)


def _without_history(key: FlowKey) -> FlowKey:
    """What can still be told of a connection long after it has opened."""
    return replace(key, outcome="", dialled="")
