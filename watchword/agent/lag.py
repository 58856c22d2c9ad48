"""Measuring how far enforcement is behind the source, and recording which quarantines are in force."""

from collections.abc import Collection
from typing import NamedTuple

import trio

from policy.events import Event
from policy.rules import Policy
from watchword.kube import names


class _Written(NamedTuple):
    """The events that are in the tables, and wait for one sweep to cut their open flows."""

    since: float | None  # the arrival of the oldest
    quarantines: dict[str, str]


class EnforcementLag:
    """Follows events through four states: waiting for a pass, taken by one, written by it, and enforced once swept."""

    def __init__(self) -> None:
        self._waiting_since: float | None = None  # the arrival of the oldest event that no pass has taken
        self._taken_since: float | None = None  # the arrival of the oldest event that is taken but not yet written
        self._written: dict[int, _Written] = {}  # by the number of their sweep, in order
        self._last_lag = 0.0
        self._taken_quarantines: dict[str, str] = {}
        # The quarantines in force, by policy name, or None at the start and after a fault. Each value is the name of
        # the policy's first rule: a stamp by which `watchword quarantine` tells that this node has its latest version.
        self.quarantines: dict[str, str] | None = None

    @property
    def backlog(self) -> float:
        """The age in seconds of the oldest event that is not yet enforced."""
        oldest = _earliest(self._waiting_since, self._taken_since, *(each.since for each in self._written.values()))
        return 0.0 if oldest is None else trio.current_time() - oldest

    @property
    def lag(self) -> float:
        """How long the last events took to be enforced, or the backlog if that is longer."""
        return max(self._last_lag, self.backlog)

    @property
    def has_unconfirmed_quarantines(self) -> bool:
        """Whether a pass has taken a quarantine that is not confirmed yet."""
        return not self._taken_quarantines.items() <= (self.quarantines or {}).items()

    def note_arrival(self) -> None:
        if self._waiting_since is None:
            self._waiting_since = trio.current_time()

    def note_taken(self, events: Collection[Event]) -> None:
        """A pass begins, with all the events that have arrived."""
        if self._taken_since is None:
            self._taken_since = self._waiting_since
        self._waiting_since = None
        for event in events:
            if event.ref.kind == "ClusterIdentityPolicy" and event.ref.name.startswith(names.QUARANTINE_PREFIX):
                self._taken_quarantines.pop(event.ref.name, None)
                if isinstance(event, Policy) and event.ingress and not event.audit_only:
                    self._taken_quarantines[event.ref.name] = event.ingress[0].name
        for written in self._written.values():  # a quarantine that is lifted and put back needs a sweep of its own
            for name, _ in written.quarantines.items() - self._taken_quarantines.items():
                del written.quarantines[name]

    def note_written(self, sweep: int) -> None:
        """The pass has succeeded, and its events are enforced once the sweep of this number has."""
        earlier = self._written[sweep].since if sweep in self._written else None
        self._written[sweep] = _Written(_earliest(earlier, self._taken_since), self._taken_quarantines.copy())
        self._taken_since = None

    def note_swept(self, sweep: int) -> None:
        """The sweeps up to this number have succeeded."""
        for number in [number for number in self._written if number <= sweep]:
            since, self.quarantines = self._written.pop(number)
            if since is not None:
                self._last_lag = trio.current_time() - since
        if self.quarantines:  # a later pass may have lifted one
            self.quarantines = dict(self.quarantines.items() & self._taken_quarantines.items())

    def note_enforced(self) -> None:
        """The pass has succeeded, and needs no sweep. The agent itself uses `note_written`."""
        self.note_written(0)
        self.note_swept(0)

    def note_fault(self) -> None:
        """A pass or a sweep has failed, so what earlier ones enforced may not hold."""
        self._taken_since = _earliest(self._taken_since, *(each.since for each in self._written.values()))
        self._written.clear()
        self.quarantines = None

    def note_left_to_another(self) -> None:
        """The pass has ended, and enforcing its events is up to the agent that is in charge."""
        self._taken_since = None


def _earliest(*times: float | None) -> float | None:
    return min((time for time in times if time is not None), default=None)
