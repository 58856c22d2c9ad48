"""Tells which lines of a log the lasting record has counted already.

The record lags behind the logs, by a different time for each node. So there is no one moment from which the logs take
over. A line counts as recorded if the record has a flow that it would belong to, which was first seen no later and last
seen no earlier. That never counts a connection twice. It can miss some for a while, if one node has reported a flow
and another has not yet.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import timedelta

from watchword.analysis.flows.record import LoggedEnd, LogRecord
from watchword.analysis.flows.recorded import SummedLine

# An agent dates a connection when it takes the count, which is some time after it was logged, and in whole seconds.
_MAX_DELAY, _ROUNDING = timedelta(minutes=1), timedelta(seconds=1)
_ANY_PEER, _ANY_NODE, _WITHHELD = "any peer", "any node", "withheld"


class Overlap:
    """An index of the record's flows."""

    def __init__(self, flows: Iterable[SummedLine]) -> None:
        self._flows = defaultdict[tuple[object, ...], list[SummedLine]](list)
        for flow in filter(lambda flow: flow.count, flows):
            # A withheld flow has the port that was dialled, where a line has the server's own.
            port = 0 if flow.peer.withheld else flow.destination.port
            self._flows[*_decision(flow), _recorded_peer(flow.peer), port].append(flow)

    def has(self, line: LogRecord) -> bool:
        if not self._flows:
            return False
        decision = _decision(line)
        return any(
            flow.first_seen - _MAX_DELAY <= line.time <= flow.time + _ROUNDING
            for peer in _possible_peers(line)
            for port in (line.destination.port, 0)
            for flow in self._flows.get((*decision, peer, port), ())
        )


def _decision(line: LogRecord) -> tuple[object, ...]:
    return line.direction, line.subject.account, line.protocol, line.verdict, line.audit is None


def _recorded_peer(peer: LoggedEnd) -> str:
    if peer.withheld:
        return _WITHHELD
    return _ANY_PEER if peer.unnamed else _ANY_NODE if peer.node else peer.principal


def _possible_peers(line: LogRecord) -> Iterator[str]:
    """Each way in which the record may have named the line's peer."""
    peer, subject = line.peer, line.subject.account
    yield from (peer.principal, peer.address, _ANY_PEER)
    if not peer.identity:
        yield _ANY_NODE  # a log does not know all of a node's addresses
    if peer.node or (peer.account and subject and peer.account.namespace != subject.namespace):
        yield _WITHHELD
