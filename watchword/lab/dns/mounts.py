"""Makes one process use a lab's DNS, by covering the machine's settings in a mount namespace of its own."""

import os
import re
import tempfile
from pathlib import Path

from kernel import libc
from watchword.errors import WatchwordError

_RESOLV_CONF, _NSSWITCH = Path("/etc/resolv.conf"), Path("/etc/nsswitch.conf")
_NSCD_SOCKET = Path("/var/run/nscd/socket")


def use_resolv_conf(text: str) -> None:
    """This process, which must have one thread, and its children will see `text` in /etc/resolv.conf."""
    try:
        libc.unshare(libc.CLONE_NEWNS)
        libc.mount("none", "/", libc.MS_REC | libc.MS_SLAVE)  # so that no mount below spreads to the machine
        _cover(_RESOLV_CONF, text)
        # glibc could otherwise ask systemd-resolved or nscd, whose Unix sockets lead out of the lab.
        if _NSSWITCH.exists():
            _cover(_NSSWITCH, re.sub(r"(?m)^\s*hosts:.*", "hosts: files dns", _NSSWITCH.read_text()))
        if _NSCD_SOCKET.exists():
            _cover(_NSCD_SOCKET, "")
    except OSError as error:
        raise WatchwordError(
            f"the lab's DNS needs to mount a file over {_RESOLV_CONF} for this command, and cannot: {error.strerror}"
        ) from None


def _cover(path: Path, text: str) -> None:
    with tempfile.NamedTemporaryFile("w") as file:  # the mount keeps it after its name has gone
        file.write(text)
        file.flush()
        os.fchmod(file.fileno(), 0o644)
        libc.mount(file.name, str(path), libc.MS_BIND)
