"""Pacing the recorder's writes, and deciding when to give one up."""

from collections import Counter
from collections.abc import Awaitable, Callable
from enum import Enum, auto
from http import HTTPStatus

import structlog
import trio

from policy.objects import Ref
from watchword.kube.api import ApiError

# etcd keeps every version of an object for five to ten minutes, so the second of these bounds its history to 150 MiB.
MAX_WRITES_PER_SECOND, MAX_BYTES_PER_SECOND = 25, 256 << 10
_MAX_CONFLICTS = 3  # in one round
_MAX_FAILED_ROUNDS = 3

log = structlog.get_logger()


class WriteResult(Enum):
    """What became of a change to one object."""

    DONE = auto()
    RETRY = auto()  # it may work in the next round, so the batches in it must not be acknowledged
    GIVEN_UP = auto()  # the batches are acknowledged all the same, so that one namespace cannot hold up a whole node


class Writer:
    """Every write of records, coverage and acknowledgements goes through one of these, one at a time."""

    def __init__(self) -> None:
        self._next_write = 0.0
        self._failed_rounds: Counter[Ref] = Counter()
        self._given_up: list[str] = []  # the reasons, since they were last logged

    async def wait_for_turn(self, size: int) -> None:
        """Wait until an object of this many bytes may be written."""
        await trio.sleep_until(self._next_write)
        self._next_write = trio.current_time() + max(1 / MAX_WRITES_PER_SECOND, size / MAX_BYTES_PER_SECOND)

    async def attempt(
        self, ref: Ref, write: Callable[[], Awaitable[object]], refresh: Callable[[], Awaitable[object]] | None = None
    ) -> WriteResult:
        """Call `write`. If the object has changed or gone, call `refresh` to read it again, and start over.

        This raises ApiError if the API server cannot be used at all.
        """
        try:
            for conflicts_left in range(_MAX_CONFLICTS, -1, -1):
                try:
                    await write()
                    break
                except ApiError as error:
                    is_outdated = error.is_conflict or error.status == HTTPStatus.NOT_FOUND
                    if not (is_outdated and refresh and conflicts_left):
                        raise
                    await refresh()
        except ApiError as error:
            return self._note_failure(ref, error)
        self._failed_rounds.pop(ref, None)
        return WriteResult.DONE

    def log_failures(self) -> None:
        if self._given_up:
            log.warning("flow record not written", objects=len(self._given_up), reason=self._given_up[0])
            self._given_up = []

    def _note_failure(self, ref: Ref, error: ApiError) -> WriteResult:
        if error.status in (0, HTTPStatus.UNAUTHORIZED) or error.is_throttled:
            raise error
        # A quota or an admission policy will refuse it again. A broken webhook, which gives 500, may yet recover.
        may_recover = error.is_conflict or error.status >= HTTPStatus.INTERNAL_SERVER_ERROR
        self._failed_rounds[ref] += 1
        if may_recover and self._failed_rounds[ref] < _MAX_FAILED_ROUNDS:
            return WriteResult.RETRY
        del self._failed_rounds[ref]
        self._given_up.append(str(error))
        return WriteResult.GIVEN_UP
