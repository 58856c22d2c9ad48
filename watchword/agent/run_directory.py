"""The lock that makes one process the keeper of a node's rules."""

import fcntl
from pathlib import Path
from typing import BinaryIO

from kernel import nftables
from watchword.errors import WatchwordError


class AgentRunningError(WatchwordError):
    pass


def claim(directory: Path) -> BinaryIO:
    """The claim lasts until the file is closed."""
    try:
        nftables.declarations("chain")
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (directory / "agent.lock").open("wb")
    except (OSError, nftables.NftablesError) as error:
        raise WatchwordError(f"this needs nftables, CAP_NET_ADMIN and the directory {directory}: {error}") from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise AgentRunningError(f"another agent is running in {directory}") from None
    return lock
