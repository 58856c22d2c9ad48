"""Which relay runs."""

import os

import structlog

from proxy.relay.interface import Relay
from proxy.relay.python.relay import PythonRelay

RELAYS = ("auto", "native", "python")

_MOST_THREADS = 4

log = structlog.get_logger()


def choose_relay(name: str) -> Relay:
    """With "auto", the native one wherever it has been built. With "native", an ImportError where it has not."""
    reason = "it was asked for"
    if name != "python":
        try:
            from proxy.relay.native import NativeRelay
        except ImportError as error:
            reason = f"the native relay cannot be loaded ({error}). Install Watchword again where cargo is on the PATH"
            if name == "native":
                raise ImportError(reason) from None
        else:
            # Half the processors at most: the applications need theirs for the same bytes.
            threads = max(1, min(len(os.sched_getaffinity(0)) // 2, _MOST_THREADS))
            log.info("running the native relay", threads=threads)
            return NativeRelay(threads)
    log.warning("running the slow Python relay", reason=reason)
    return PythonRelay()
