"""Listing in the background the flows that a changed address has on this node, since some may have to be cut.

Most pods of a large cluster have no flow with this node, but to be sure of that the kernel must walk its whole
conntrack table. That takes many times longer than a pass of the reconciler, and the next event should not wait for it.
The flows that are found are kept, so that the pass which cuts them needs no walk either.
"""

from collections.abc import Callable, Collection
from contextlib import closing
from itertools import islice
from typing import NoReturn

import trio

from kernel.conntrack import Conntrack, ConntrackEntry
from policy.addresses import Address
from policy.events import Change

# After a check the task pauses, so that constant churn cannot keep a core busy. The pause is capped, as it delays cuts.
_PAUSE_PER_SECOND_OF_WORK, _MAX_PAUSE = 6, 0.2
_MAX_KEPT_FLOWS = 500  # with more, a second walk is cheaper than reading each again


class FlowPrecheck:
    """Checks the changes that are submitted, keeps those that have flows for `take`, and forgets the rest."""

    def __init__(self, on_finding: Callable[[], None], between_steps: Callable[[], None] = lambda: None) -> None:
        """`on_finding` is called whenever a check finds flows. `between_steps` is for `Conntrack`."""
        self._between_steps = between_steps
        self._on_finding = on_finding
        self._queued, self._checking, self._with_flows = Change(), Change(), Change()
        self._flows: list[ConntrackEntry] | None = []  # those of `_with_flows`, or None if not all are known
        self._wake = trio.Event()

    def submit(self, change: Change) -> None:
        """Queue a change. The node table must already have it, or a denied flow could begin after the check."""
        if change.addresses:
            self._queued.add(change)
            self._wake.set()

    def take(self, *, doubtful_too: bool) -> Change:
        """Return the changes whose flows the caller must review. `doubtful_too` adds those not yet checked."""
        return self.take_with_flows(doubtful_too=doubtful_too)[0]

    def take_with_flows(self, *, doubtful_too: bool) -> tuple[Change, list[ConntrackEntry] | None]:
        """As `take`, with all the flows of those changes, or with None if the caller must list them itself."""
        taken, flows = self._with_flows, self._flows
        self._with_flows, self._flows = Change(), []
        if doubtful_too:
            taken.add(self._queued)
            taken.add(self._checking)
            self._queued, self._checking = Change(), Change()
        return taken, None if doubtful_too else flows

    async def run(self) -> NoReturn:
        with closing(Conntrack(self._between_steps)) as conntrack:
            while True:
                await self._wake.wait()
                self._checking, self._queued, self._wake = self._queued, Change(), trio.Event()
                began = trio.current_time()
                flows = await trio.to_thread.run_sync(list_flows, self._checking.addresses, conntrack)
                if flows != [] and self._checking.addresses:  # `take` may have given them out meanwhile
                    self._with_flows.add(self._checking)
                    self._flows = None if flows is None or self._flows is None else self._flows + flows
                    self._on_finding()
                self._checking = Change()
                await trio.sleep(min(_PAUSE_PER_SECOND_OF_WORK * (trio.current_time() - began), _MAX_PAUSE))


def list_flows(addresses: Collection[Address], conntrack: Conntrack) -> list[ConntrackEntry] | None:
    """The flows of these addresses. None if there are too many to keep, or if they cannot be listed."""
    try:
        flows = list(islice(conntrack.entries(addresses), _MAX_KEPT_FLOWS + 1))
    except OSError:
        return None  # the sweep will meet the same error, and the reconciler will report it
    return flows if len(flows) <= _MAX_KEPT_FLOWS else None


def may_have_flows(addresses: Collection[Address]) -> bool:
    """Whether these addresses have flows, or that cannot be told. The agent itself uses `list_flows`."""
    try:
        with closing(Conntrack()) as conntrack:
            return list_flows(addresses, conntrack) != []
    except OSError:
        return True
