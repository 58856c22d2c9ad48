"""When a node's FlowReport is written, and which batches it holds.

A round reads the report, which tells what the leader has recorded, and then writes it if there is more to say. Rounds
are at least one interval apart:

    there is                                           the next round is after
    a new flow, or more than the last batch held       one interval
    only more connections of known flows               15 to 30 intervals, at random
    nothing, and the leader has recorded every batch   never

A batch never changes once it has a sequence number, and stays in the report until the leader has recorded it. So a
write may be repeated, by this agent or the next, and nothing is counted twice. While the report is full, rounds only
read, ever more seldom, and the tally goes on adding up.
"""

import random
from datetime import datetime, timedelta

import msgspec
from msgspec import Struct

from watchword.agent.recording.tally import FlowTally
from watchword.observability.flow_record import FlowBatch, FlowReport

INTERVAL = timedelta(minutes=1)
MAX_REPORT_BYTES, MAX_REPORT_FLOWS, MAX_BATCHES = 512 << 10, 2000, 16

_MIN_BATCH_BYTES, _BATCH_OVERHEAD = 48 << 10, 256  # the first is more than the largest `left_out` and one flow
# These three are in intervals. A key is remembered for longer than it takes to list the open flows again.
_QUIET, _MAX_BACKOFF, _MEMORY = (15, 30), 8, 90


class ScheduleState(Struct, kw_only=True):
    """What the next agent needs. A field may be added with a default, and none may change."""

    sequence: int
    last_round: datetime
    batches: list[FlowBatch]  # those that the leader is not known to have recorded
    unreported: FlowBatch  # the tally. Its `sequence` means nothing


class FlowSchedule:
    """Cuts a tally into batches. For a round, call `start_round`, then `next_report`, and then `finish_round`."""

    def __init__(self, now: datetime, interval: timedelta = INTERVAL, chance: random.Random | None = None) -> None:
        self.tally = FlowTally()
        self._interval = interval
        self._chance = chance or random.Random()
        self._since = now
        self._sequence = 0
        self._batches: list[FlowBatch] = []
        # The agents of a new cluster all start together, so their first rounds are spread over one interval.
        self._last_round = now - interval * self._chance.random()
        self._quiet = self._chance.uniform(*_QUIET)
        self._backoff = 1
        self._is_behind = True  # the report may lack something that should not wait
        self._has_had_room = False  # for a new batch, in the last round
        self._is_cut_short = False  # that round has left something in the tally

    def is_due(self, now: datetime) -> bool:
        self._last_round = min(self._last_round, now)  # the clock may have been set back
        waited = (now - self._last_round) / self._interval
        if self._is_behind or self.tally.has_new_flows:
            return waited >= self._backoff
        return waited >= self._quiet and bool(self._batches or not self.tally.is_empty)

    def start_round(self, now: datetime) -> None:
        """The round counts as a failure until `finish_round` is called."""
        self._last_round, self._quiet = now, self._chance.uniform(*_QUIET)
        self._is_behind, self._backoff = True, min(2 * self._backoff, _MAX_BACKOFF)
        self.tally.forget(now - _MEMORY * self._interval)

    def next_report(self, now: datetime, stored: FlowReport | None, recorded: int) -> FlowReport | None:
        """What to write in place of the `stored` report, or None if that lacks nothing.

        Stored batches that are unknown here are kept, since they may be from before the node's last boot.
        """
        stored_batches = {batch.sequence: batch for batch in stored.batches} if stored else {}
        known = stored_batches | {batch.sequence: batch for batch in self._batches}
        self._sequence = max(self._sequence, recorded, *known)
        self._batches = [known[sequence] for sequence in sorted(known) if sequence > recorded]
        self._cut_batch(now)
        if stored and all(batch.sequence in stored_batches for batch in self._batches):
            return None
        return FlowReport(list(self._batches))

    def finish_round(self) -> None:
        """Note that the stored report now has every batch."""
        self._is_behind = self._is_cut_short
        if self._has_had_room:
            self._backoff = 1

    def abandon_batches(self, stored: FlowReport | None) -> None:
        """The server will never take the batches that it lacks, so count their connections as left out."""
        kept = {batch.sequence for batch in stored.batches} if stored else set()
        for batch in (batch for batch in self._batches if batch.sequence not in kept):
            self.tally.left_out.update(batch.left_out)
            for flow in batch.flows:
                self.tally.leave_out(flow)
        self._batches = [batch for batch in self._batches if batch.sequence in kept]

    def state(self, now: datetime) -> ScheduleState:
        flows, left_out = self.tally.unreported(), dict(self.tally.left_out)
        unreported = FlowBatch(sequence=0, since=self._since, until=now, flows=flows, left_out=left_out)
        return ScheduleState(
            sequence=self._sequence, last_round=self._last_round, batches=self._batches, unreported=unreported
        )

    def restore(self, state: ScheduleState) -> None:
        """Go on from an earlier agent's state. Call it before the first round."""
        self._sequence, self._last_round, self._batches = state.sequence, state.last_round, state.batches
        self._since = state.unreported.since
        self.tally.left_out.update(state.unreported.left_out)
        for flow in state.unreported.flows:
            self.tally.restore(flow)

    def _cut_batch(self, now: datetime) -> None:
        max_bytes = MAX_REPORT_BYTES - len(msgspec.json.encode(self._batches)) - _BATCH_OVERHEAD
        max_flows = MAX_REPORT_FLOWS - sum(len(batch.flows) for batch in self._batches)
        self._has_had_room = len(self._batches) < MAX_BATCHES and max_bytes >= _MIN_BATCH_BYTES and max_flows > 0
        if self._has_had_room and not self.tally.is_empty:
            flows, left_out = self.tally.take(max_flows, max_bytes)
            # The time keeps the sequence rising even if both this node's state and its report have been lost.
            self._sequence = max(self._sequence + 1, int(now.timestamp() * 1000))
            since = min(self._since, now, *(flow.first_seen for flow in flows))
            batch = FlowBatch(sequence=self._sequence, since=since, until=now, flows=flows, left_out=left_out)
            self._batches.append(batch)
            self._since = now
        self._is_cut_short = not self.tally.is_empty
