"""Finding the node's kubelet, and keeping the table that tells its connections from the others."""

import os
import time
from contextlib import ExitStack, suppress
from pathlib import Path, PurePosixPath
from typing import NoReturn

import structlog
import trio

from kernel import nftables
from kernel.cgroups import UNIFIED, cgroup_namespace_of, cgroups_of, unified_mount_of
from policy.nftables import kubelet as table
from policy.nftables.kubelet import Cgroup
from watchword.agent.condition import Concern

_LOOK_INTERVAL = 0.5  # a new kubelet takes longer than this to send a probe
_RENEWAL_INTERVAL = table.TRUSTED_SECONDS / 3
_NODES_INIT = Path("/proc/1")
_PODS_CGROUP = "kubepods"  # part of its name, under either cgroup driver

log = structlog.get_logger()


class _UnidentifiedError(Exception):
    pass


class KubeletFinder:
    def __init__(self) -> None:
        self._trouble: str | None = None
        self._process: Path | None = None
        self._written: object = None  # what the table was made from
        self._renewal_due = 0.0

    def concern(self) -> Concern | None:
        if self._trouble is None:
            return None
        return Concern(
            f"the kubelet cannot be identified, so all of the node's traffic reaches its pods: {self._trouble}",
            "run the kubelet in a cgroup (version 2) of its own, as systemd does, or set nodeTraffic to all",
        )

    async def run(self) -> NoReturn:
        self._written, self._trouble = None, None  # another agent may have been in charge
        while True:
            await trio.to_thread.run_sync(self._look)
            await trio.sleep(_LOOK_INTERVAL)

    def _look(self) -> None:
        try:
            # Paths, and a rule's depths, count from the root of a cgroup namespace, and a container has its own.
            with cgroup_namespace_of(_NODES_INIT):
                if not (self._process and _is_kubelet(self._process)):
                    self._process = _find_kubelet()
                self._follow(self._process)
            self._trouble = None
        except (_UnidentifiedError, OSError, nftables.NftablesError) as error:
            if self._trouble != str(error):
                self._written, self._trouble = None, str(error)
                with suppress(OSError, nftables.NftablesError):  # it lapses by itself
                    nftables.run(table.REMOVAL)
                log.warning("kubelet not identified", reason=str(error), outcome="all node traffic passes")

    def _follow(self, process: Path) -> None:
        mount, theirs, ours = unified_mount_of(_NODES_INIT), cgroups_of(process).get(UNIFIED), cgroups_of().get(UNIFIED)
        if not (mount and theirs and ours):
            raise _UnidentifiedError("the node has no cgroups of version 2")
        if ours.is_relative_to(theirs):
            raise _UnidentifiedError(f"the kubelet's cgroup {theirs} also holds pods; give it one of its own")
        with ExitStack() as descriptors:

            def opened(path: PurePosixPath) -> Cgroup:
                descriptor = os.open(mount.joinpath(*path.parts[1:]), os.O_PATH | os.O_DIRECTORY)
                descriptors.callback(os.close, descriptor)
                return Cgroup(len(path.parents), descriptor)

            kubelet = opened(theirs)
            identity = os.fstat(kubelet.descriptor).st_ino
            if identity != self._written or time.monotonic() >= self._renewal_due:
                pods = next((each for each in reversed(ours.parents) if _PODS_CGROUP in each.name), None)
                nftables.run(table.script(kubelet, opened(pods) if pods else None))
                if identity != self._written:
                    log.info("kubelet identified", cgroup=str(theirs))
                self._written, self._renewal_due = identity, time.monotonic() + _RENEWAL_INTERVAL


def _find_kubelet() -> Path:
    found = [each for each in Path("/proc").glob("[0-9]*") if _is_kubelet(each)]
    # A child that has yet to start its own program has its parent's name, and its cgroup too.
    if len({cgroups_of(each).get(UNIFIED) for each in found}) != 1:
        raise _UnidentifiedError(f"{'several processes' if found else 'no process'} named kubelet can be seen")
    return found[0]


def _is_kubelet(process: Path) -> bool:
    """Any process can take the name, but a pod's cannot leave its cgroups, and an ordinary user's is not ours."""
    try:
        return (
            (process / "comm").read_bytes() == b"kubelet\n"
            and process.stat().st_uid == os.geteuid()
            and (process / "ns/net").samefile("/proc/thread-self/ns/net")
            and not any(_PODS_CGROUP in str(path) for path in cgroups_of(process).values())
        )
    except OSError:
        return False
