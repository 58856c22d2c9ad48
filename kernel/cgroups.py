"""The cgroups of processes."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath

from kernel import libc

_THIS_THREAD = Path("/proc/thread-self")
_MOUNTS = ("sys/fs/cgroup", "sys/fs/cgroup/unified")  # the second beside version 1


def cgroups_of(process: Path = _THIS_THREAD) -> dict[str, PurePosixPath]:
    """By hierarchy, as this thread's cgroup namespace shows them. `process` is a directory in /proc."""
    # A name may hold any byte but a line feed.
    lines = (os.fsdecode(line).split(":", 2) for line in (process / "cgroup").read_bytes().split(b"\n") if line)
    return {controllers: PurePosixPath(path) for _, controllers, path in lines}


def unified_cgroup_of(process: Path = _THIS_THREAD) -> PurePosixPath:
    if (cgroup := cgroups_of(process).get("")) is None:
        raise LookupError("there are no cgroups of version 2")
    return cgroup


def unified_mount_of(process: Path) -> Path:
    for mount in (process / "root" / each for each in _MOUNTS):
        if (mount / "cgroup.controllers").exists():
            return mount
    raise LookupError("the cgroups of version 2 are not mounted")


@contextmanager
def cgroup_namespace_of(process: Path) -> Iterator[None]:
    """Move this thread in for a block."""
    with ExitStack() as stack:
        home, away = (stack.enter_context((each / "ns/cgroup").open()).fileno() for each in (_THIS_THREAD, process))
        if not os.path.sameopenfile(home, away):
            libc.setns(away, libc.CLONE_NEWCGROUP)
            stack.callback(libc.setns, home, libc.CLONE_NEWCGROUP)
        yield
