"""The files in the run folder by which one agent passes its unreported flows to the next.

Only the agent in charge writes the state file, every few seconds and when it stops being in charge. An agent that has
handed over may still count a few connections. It leaves those in files of their own, which the one in charge takes.
"""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import structlog

from watchword.agent.recording.schedule import ScheduleState
from watchword.observability.flow_record import RecordedFlow

FILE_PATTERN = "flows-*"  # every file of the flow record in the run folder
STATE_FILE_NAME = "flows-state.json"

_LEFT_PREFIX = "flows-left-"
_MAX_LEFT_FILES = 256  # after a rollback nobody takes them

log = structlog.get_logger()


class StateFiles:
    """Writing raises OSError. A file that cannot be read is skipped, with a warning."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._path = directory / STATE_FILE_NAME

    def load(self) -> ScheduleState | None:
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=ScheduleState)
        except FileNotFoundError:
            return None
        except (OSError, msgspec.DecodeError) as error:
            log.warning("flows lost", reason=f"{self._path} cannot be read: {error}")
            return None

    def save(self, state: ScheduleState) -> None:
        """If this fails, the old file is removed, since flows in it that get reported would be counted again."""
        try:
            self._write(self._path, state)
        except OSError:
            self._path.unlink(missing_ok=True)
            raise

    def leave(self, flows: list[RecordedFlow]) -> None:
        if len(self._left_files()) < _MAX_LEFT_FILES:
            self._write(self._directory / f"{_LEFT_PREFIX}{os.getpid()}-{time.monotonic_ns()}.json", flows)

    def take_left(self) -> Iterator[RecordedFlow]:
        """Each file is removed before its flows are counted, so that a crash cannot have them counted twice."""
        for path in self._left_files():
            try:
                text = path.read_bytes()
                path.unlink()
                yield from msgspec.json.decode(text, type=list[RecordedFlow])
            except (OSError, msgspec.DecodeError) as error:
                log.warning("flows lost", reason=f"{path} cannot be read: {error}")

    def _left_files(self) -> list[Path]:
        with suppress(OSError):  # the agent may be out of descriptors
            return list(self._directory.glob(f"{_LEFT_PREFIX}*.json"))
        return []

    def _write(self, path: Path, content: object) -> None:
        draft = path.with_suffix(".new")
        try:
            draft.touch(0o600)
            draft.write_bytes(msgspec.json.encode(content))
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
