"""The files in the run folder by which one agent passes its unreported flows to the next.

Only the agent in charge writes the state file, every few seconds and when it stops being in charge. An agent that has
handed over may still count a few connections. It leaves those in files of their own, which the one in charge takes.

The state file's first line is the state without its unreported flows, and each further line is one of those. They can
be megabytes, so they are written a few at a time.
"""

import os
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import structlog
from msgspec.structs import replace

from kernel.files import replacing
from watchword.agent.recording.schedule import ScheduleState
from watchword.observability.flow_record import RecordedFlow

FILE_PATTERN = "flows-*"  # every file of the flow record in the run folder
STATE_FILE_NAME = "flows-state.jsonl"

_LEFT_PREFIX = "flows-left-"
_MAX_LEFT_FILES = 256  # after a rollback nobody takes them
_FLOWS_PER_STEP = 50
_FILE_MODE = 0o600

log = structlog.get_logger()


class StateFiles:
    """Writing raises OSError. A file that cannot be read is skipped, with a warning."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._path = directory / STATE_FILE_NAME

    def load(self) -> ScheduleState | None:
        try:
            first_line, _, flows = self._path.read_bytes().partition(b"\n")
            state = msgspec.json.decode(first_line, type=ScheduleState)
            state.unreported.flows = msgspec.json.Decoder(RecordedFlow).decode_lines(flows)
            return state
        except FileNotFoundError:
            return None
        except (OSError, msgspec.DecodeError) as error:
            log.warning("flows lost", reason=f"{self._path} cannot be read: {error}")
            return None

    def save_in_steps(self, state: ScheduleState) -> Generator[None, None, None]:
        """Yields after each step. The old file stays until the last.

        If a step fails, the old file is removed, since flows in it that get reported would be counted again.
        """
        encoder, flows = msgspec.json.Encoder(), state.unreported.flows
        try:
            with replacing(self._path, _FILE_MODE) as file:
                file.write(encoder.encode_lines([replace(state, unreported=replace(state.unreported, flows=[]))]))
                for start in range(0, len(flows), _FLOWS_PER_STEP):
                    yield
                    file.write(encoder.encode_lines(flows[start : start + _FLOWS_PER_STEP]))
        except OSError:
            self._path.unlink(missing_ok=True)
            raise

    def leave(self, flows: list[RecordedFlow]) -> None:
        if len(self._left_files()) < _MAX_LEFT_FILES:
            path = self._directory / f"{_LEFT_PREFIX}{os.getpid()}-{time.monotonic_ns()}.json"
            with replacing(path, _FILE_MODE) as file:
                file.write(msgspec.json.encode(flows))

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
