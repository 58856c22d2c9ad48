"""Reviewing one pod's open flows after a change, in the background, since listing them takes longer than a pass."""

import math
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import NoReturn

import structlog
import trio

from kernel.inet import Address
from policy.nftables.pod_compiler import PodCompiler
from policy.nftables.pod_layout import PodTableInputs
from proxy.node_context import NodeContext
from proxy.pod_tables.cut import ended_among, review_flows
from proxy.pod_tables.flows import PodFlow, list_flows
from proxy.pod_tables.peer_limit import PEERS_PER_TURN, PeerLimit
from proxy.pod_tables.table import PodTable

_RETRY_INTERVAL, _LONG_REVIEW = 1.0, 0.1
_UNBLOCK_INTERVAL = 30.0  # only a review frees the ports of a blocked connection whose socket has gone

log = structlog.get_logger()


class Review:
    """What one review has to do. It gathers all the requests that come before it starts."""

    def __init__(self) -> None:
        self.wanted, self.done = trio.Event(), trio.Event()
        self.vacated: set[Address] = set()
        self.audit = False


class ReviewSlots:
    """Lets the node's reviews run one at a time, since more would only compete with passes for the GIL.

    A second may join one that takes long, so that a pod with very many flows does not hold up the others' cuts.
    """

    def __init__(self) -> None:
        self.limiter = trio.CapacityLimiter(2)
        self._latest_ended, self._latest_is_long_at = trio.Event(), -math.inf

    @asynccontextmanager
    async def taken(self) -> AsyncIterator[None]:
        async with self.limiter:
            while trio.current_time() < self._latest_is_long_at and not self._latest_ended.is_set():
                with trio.move_on_at(self._latest_is_long_at):
                    await self._latest_ended.wait()
            ended = self._latest_ended = trio.Event()
            self._latest_is_long_at = trio.current_time() + _LONG_REVIEW
            try:
                yield
            finally:
                ended.set()


class FlowReviewer:
    """Runs the reviews of one table, one at a time. Each takes one of `slots`, which all the node's reviewers share."""

    def __init__(self, context: NodeContext, table: PodTable, limit: PeerLimit, slots: ReviewSlots) -> None:
        self._context = context
        self._table = table
        self._limit = limit
        self._slots = slots
        self._current, self._next = Review(), Review()
        self.last_requested: Review | None = None

    def request(self, vacated: Collection[Address] = (), *, audit: bool = False) -> None:
        """Ask for a review. `review_flows` explains the arguments."""
        review = self.last_requested = self._next
        review.vacated.update(vacated)
        review.audit |= audit
        review.wanted.set()

    def request_trim(self) -> None:
        """Ask for a review only to trim the table's peers. No pass needs to wait for that one."""
        self._next.wanted.set()

    async def end_inherited_flows(self) -> None:
        """End now the flows with a vacated address that has a new pod. A later review would end that pod's too."""
        vacated, inputs = self._current.vacated | self._next.vacated, self._table.inputs
        reused = {address for address in vacated if self._context.cluster.endpoint(address).pod}
        if not (reused and inputs):
            return
        with suppress(OSError):  # the review then ends them, or reports the error
            flows = [flow for flow in await list_flows(self._context, self._table.sandbox) if flow.peer in reused]
            await self._cut(inputs, flows, reused, audit=False)
            self._current.vacated -= reused
            self._next.vacated -= reused
        if self._table.blocked:  # `run` may be waiting with no timeout
            self._next.wanted.set()

    async def run(self) -> NoReturn:
        while True:
            with trio.move_on_after(_UNBLOCK_INTERVAL if self._table.blocked else math.inf):
                await self._next.wanted.wait()
            has_succeeded = False
            try:
                has_succeeded = await self._try_review()
                if not has_succeeded:
                    self._current.done.set()
                    await trio.sleep(_RETRY_INTERVAL)
            finally:  # also if a hand-over cancels it, since that may fail
                review, self._current = self._current, Review()
                review.done.set()
                if not has_succeeded:
                    self.request(review.vacated, audit=review.audit)

    async def _try_review(self) -> bool:
        """Carry out the next review. Returns whether it has succeeded."""
        try:
            async with self._slots.taken():
                await self._context.background_pause.wait()
                self._current, self._next = self._next, Review()
                await self._cut_and_trim(self._current)
            self._table.review_error = None
        except OSError as error:
            if self._table.review_error != str(error):
                log.error("pod flows not reviewed", reason=str(error), outcome="trying again")
            self._table.review_error = str(error)
        return self._table.review_error is None

    async def _cut_and_trim(self, review: Review) -> None:
        """Cut the pod's denied flows, and trim its table's peers."""
        table = self._table
        inputs = await table.written_inputs()
        if inputs is None:  # the next `lay_out` asks for another review, which must do this one's work too
            self._next.vacated |= review.vacated
            self._next.audit |= review.audit
            return
        flows = await list_flows(self._context, table.sandbox)
        await self._context.background_pause.wait()
        if table.sandbox.pod:  # a flow may have begun before its DNS answer was read
            self._context.read_look_ups(table.sandbox.pod.ref)
        # Only a change to a known peer leads to a review. So the table meets the flows' peers before they are decided.
        in_use = {peer for flow in flows for peer in (flow.peer, flow.dialled) if peer}
        peers = list(in_use)
        for start in range(0, len(peers), PEERS_PER_TURN):
            batch = peers[start : start + PEERS_PER_TURN]
            if await table.change(partial(PodCompiler.meet, peers=batch)):
                self._limit.note_met(len(batch))
            await self._context.background_pause.wait()
        await self._cut(inputs, flows, review.vacated, audit=review.audit)
        if await self._limit.trim(table, in_use):
            self._next.wanted.set()  # a peer that was forgotten may have a flow by now

    async def _cut(self, inputs: PodTableInputs, flows: list[PodFlow], vacated: set[Address], *, audit: bool) -> None:
        """Cut the denied flows, and have the table block the connections whose sockets cannot be destroyed.

        A blocked connection is never decided again, since its socket alone does not say which end is the client.
        """
        table = self._table
        await table.block({}, ended=await ended_among(table.sandbox, table.blocked))
        await table.block(
            await review_flows(self._context, table.sandbox, inputs, flows, vacated, audit=audit, blocked=table.blocked)
        )
