"""The cgroups of processes."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath

from kernel import libc

_THIS_THREAD = Path("/proc/thread-self")
_MOUNTS = ("sys/fs/cgroup", "sys/fs/cgroup/unified")  # the second beside version 1
UNIFIED = ""


def cgroups_of(process: Path = _THIS_THREAD) -> dict[str, PurePosixPath]:
    """By hierarchy, as this thread's cgroup namespace shows them. `process` is a directory in /proc."""
    lines = (line.split(":", 2) for line in (process / "cgroup").read_text(errors="replace").splitlines())
    return {controllers: PurePosixPath(path) for _, controllers, path in lines}


def unified_mount_of(process: Path) -> Path | None:
    mounts = (process / "root" / each for each in _MOUNTS)
    return next((each for each in mounts if (each / "cgroup.controllers").exists()), None)


@contextmanager
def cgroup_namespace_of(process: Path) -> Iterator[None]:
    """Move this thread in for a block."""
    with ExitStack() as stack:
        home, away = (stack.enter_context((each / "ns/cgroup").open()).fileno() for each in (_THIS_THREAD, process))
        if not os.path.sameopenfile(home, away):
            libc.setns(away, libc.CLONE_NEWCGROUP)
            stack.callback(libc.setns, home, libc.CLONE_NEWCGROUP)
        yield
