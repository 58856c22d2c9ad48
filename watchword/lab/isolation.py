"""Leaving the machine's network, and ending the processes that were run in the lab."""

import os
import signal
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from kernel import libc
from kernel.netns import NetworkNamespace
from watchword.errors import WatchwordError


def leave_the_machine(other_labs: Collection[int] = ()) -> bool:
    """Move this single-threaded process into an empty network. Returns whether that took a user namespace.

    It shares that of the user's other labs, given by their processes, since a link takes privileges at both its ends.
    """
    with suppress(PermissionError):
        libc.unshare(libc.CLONE_NEWNET)
        return False
    if any(map(_join_user_namespace, other_labs)):
        libc.unshare(libc.CLONE_NEWNET)
        return True
    user, group = os.geteuid(), os.getegid()
    try:
        libc.unshare(libc.CLONE_NEWUSER | libc.CLONE_NEWNET)
        for name, text in (("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {group} 1")):
            Path("/proc/self", name).write_text(text)
    except OSError as error:
        raise WatchwordError(
            f"the lab needs root or user namespaces, and this machine refuses them ({error.strerror})."
            " Run it with sudo, or allow them: on Ubuntu, sysctl kernel.apparmor_restrict_unprivileged_userns=0"
        ) from None
    return True


def _join_user_namespace(pid: int) -> bool:
    with suppress(OSError), Path(f"/proc/{pid}/ns/user").open("rb") as namespace:
        libc.setns(namespace.fileno(), libc.CLONE_NEWUSER)
        return True
    return False


def end_processes_in(namespaces: Collection[NetworkNamespace], spared: Collection[int]) -> None:
    """Only `lab exec` puts processes there. An agent steps into its pods for moments, and must be spared."""
    inodes = {namespace.inode for namespace in namespaces}

    def is_inside(process: Path) -> bool:
        return (process / "ns/net").stat().st_ino in inodes

    for process in Path("/proc").glob("[0-9]*") if inodes else ():
        with suppress(OSError):
            if int(process.name) not in (os.getpid(), *spared) and is_inside(process):
                handle = os.pidfd_open(int(process.name))
                try:
                    if is_inside(process):  # its number may have passed to another process meanwhile
                        signal.pidfd_send_signal(handle, signal.SIGKILL)
                finally:
                    os.close(handle)
