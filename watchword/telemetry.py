"""How a long-running command shows what it is doing: its log, and the files that the kubelet's probes look at."""

import functools
import json
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar, NoReturn

import msgspec
import structlog
import trio

from watchword.log_limit import Kind, LogLimit

LINES_PER_SECOND = 500  # of one kind

_BEAT_INTERVAL = 0.5
_ENCODER = msgspec.json.Encoder(enc_hook=repr)


class _Logger(structlog.BoundLoggerBase):
    """There is a line for each connection, so this goes straight to JSON, with no chain of processors."""

    constant: ClassVar[dict[str, str]] = {}
    limit: ClassVar[LogLimit | None] = None
    left_out: ClassVar[int] = 0

    def info(self, event: str, **fields: object) -> None:
        self._write("info", event, fields)

    def warning(self, event: str, **fields: object) -> None:
        self._write("warning", event, fields)

    def error(self, event: str, **fields: object) -> None:
        self._write("error", event, fields)

    def exception(self, event: str, **fields: object) -> None:
        # A traceback without local variables, which could hold a key.
        self._write("error", event, fields | {"exception": traceback.format_exc().rstrip()})

    def _write(self, level: str, event: str, fields: dict[str, object]) -> None:
        if self.limit is None or self.limit.admits(time.monotonic(), event, fields):
            self.write_unlimited(level, event, fields)

    def write_unlimited(self, level: str, event: str, fields: dict[str, object]) -> None:
        second, microsecond = divmod(time.time_ns() // 1000, 1_000_000)
        now = f"{_clock_reading(second)}.{microsecond:06}Z"
        try:
            self._logger.msg(_encode({"time": now, "event": event, **self.constant, **fields, "level": level}))
        except OSError:
            return  # a full disk is no reason to reset the node's connections


def log_as_json(lines_per_second: int = LINES_PER_SECOND, **constant: str) -> None:
    """With a rate of 0, nothing is left out."""

    def report(kind: Kind, count: int) -> None:
        _Logger.left_out += count
        like = {name: value for name, value in kind._asdict().items() if value}
        structlog.get_logger().write_unlimited("warning", "lines left out", {"count": count, "like": like})

    _Logger.constant = constant
    _Logger.limit = LogLimit(lines_per_second, report) if lines_per_second else None
    structlog.configure(
        wrapper_class=_Logger,
        logger_factory=structlog.BytesLoggerFactory(sys.stdout.buffer),
        cache_logger_on_first_use=True,
    )


def lines_left_out() -> int:
    return _Logger.left_out


@functools.lru_cache(1)
def _clock_reading(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


def _encode(line: dict[str, object]) -> bytes:
    """In ASCII, so that no name can steer a terminal."""
    try:
        if (encoded := _ENCODER.encode(line)).isascii():
            return encoded
    except UnicodeEncodeError:
        pass
    return json.dumps(line, default=repr, separators=(",", ":")).encode()


async def report_health(directory: Path, is_ready: Callable[[], bool]) -> NoReturn:
    """Files, since a port on the node's own network could be taken, and would be open to every pod."""
    alive, ready = directory / "alive", directory / "ready"
    while True:
        alive.touch()
        if is_ready():
            ready.touch()
        else:
            ready.unlink(missing_ok=True)
        await trio.sleep(_BEAT_INTERVAL)
