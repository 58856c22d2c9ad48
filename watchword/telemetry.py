"""How a long-running command shows what it is doing: its log, and the files that the kubelet's probes look at."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import structlog
import trio

_BEAT_INTERVAL = 0.5


def log_as_json(**constant: str) -> None:
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso", key="time"),
            lambda _logger, _level, line: {"time": line.pop("time"), "event": line.pop("event"), **constant, **line},
            structlog.processors.format_exc_info,  # a traceback without local variables, which could hold a key
            structlog.processors.JSONRenderer(),
        ],
        logger_factory=structlog.WriteLoggerFactory(sys.stdout),
        cache_logger_on_first_use=True,
    )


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
