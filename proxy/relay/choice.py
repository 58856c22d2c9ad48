"""Chooses between the native relay and the Python one."""

import os
from pathlib import Path

import structlog

from proxy.links.service import RelayService
from proxy.relay.interface import Relay
from proxy.relay.python.relay import PythonRelay

RELAYS = ("auto", "native", "python")

_MAX_THREADS = 4

log = structlog.get_logger()


def choose_service(relay: Relay, run_directory: Path | None = None, name: str | None = None) -> RelayService | None:
    """The relay process, which is built with the native relay and is used whenever that is."""
    return RelayService(run_directory, name) if relay.name == "native" else None


def choose_relay(name: str) -> Relay:
    """Make the relay that `--relay` names.

    If the native relay has not been built, "auto" falls back to the Python one, and "native" raises ImportError.
    """
    reason = "it was asked for"
    if name != "python":
        try:
            from proxy.relay.native import NativeRelay
        except ImportError as error:
            reason = f"the native relay cannot be loaded ({error}). Install Watchword again where cargo is on the PATH"
            if name == "native":
                raise ImportError(reason) from None
        else:
            # Use at most half the processors, since the applications need the rest to handle the same bytes.
            threads = max(1, min(len(os.sched_getaffinity(0)) // 2, _MAX_THREADS))
            log.info("running the native relay", threads=threads)
            return NativeRelay(threads)
    log.warning("running the slow Python relay", reason=reason)
    return PythonRelay()
