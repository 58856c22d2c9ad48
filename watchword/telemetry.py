"""How a long-running command shows what it is doing: its log, and the files that the kubelet's probes look at."""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import structlog
import trio
from structlog.typing import EventDict

_BEAT_INTERVAL = 0.5
_ENCODER = msgspec.json.Encoder(enc_hook=repr)


def log_as_json(**constant: str) -> None:
    def render(_logger: object, level: str, fields: EventDict) -> bytes:
        level = "error" if level == "exception" else level
        time = datetime.now(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
        return _encode({"time": time, "event": fields.pop("event"), **constant, **fields, "level": level})

    structlog.configure(
        # A traceback without local variables, which could hold a key.
        processors=[structlog.processors.format_exc_info, render],
        logger_factory=structlog.BytesLoggerFactory(sys.stdout.buffer),
        cache_logger_on_first_use=True,
    )


def _encode(line: dict[str, Any]) -> bytes:
    """In ASCII, so that no name can steer a terminal. There is a line for each connection, hence the fast path."""
    with suppress(UnicodeEncodeError):
        if (encoded := _ENCODER.encode(line)).isascii():
            return encoded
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
