"""Agents that a lab would not start by itself: those of another version, or with another libnftables."""

import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.lab.site import PROGRAMS, eventually
from watchword.errors import WatchwordError


def start_agent(site, node, python, arguments):
    """Start an agent with these words for Python, and return its process once it is in charge of the node."""
    command = site.command(node, *python, "-m", "watchword", *arguments, "--take-over")
    before = _times_ready(site, node)
    with site.lab.log_path(node).open("a") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=PROGRAMS)
    site.resources.callback(process.wait)
    site.resources.callback(process.kill)

    def is_in_charge():
        assert process.poll() is None, site.lab.log_path(node).read_text()[-2000:]
        with suppress(WatchwordError):
            return _times_ready(site, node) > before and site.status(node)

    eventually(is_in_charge, 60)
    return process


def start_patched_agent(site, node, patch):
    """Replace a node's agent with one that first runs this Python code, as to lower a limit."""
    command = f"{patch}\nimport sys, watchword.cli.main as cli; del sys.argv[1:3]; cli.main()"
    return start_agent(site, node, [sys.executable, "-c", command], agents_arguments(site, node))


@contextmanager
def flag_file(path):
    """The file exists during the block, which tells a patched agent to show a fault."""
    path.touch()
    try:
        yield
    finally:
        path.unlink()


class SlowPass:
    """Makes a pass last, once it has written the tables. `patch` is for `start_patched_agent`."""

    def __init__(self, folder):
        self._held, self._begun = folder / "pass held", folder / "pass begun"
        self.patch = f"""
import pathlib, trio
from watchword.agent.passes import PassRunner

async def slow_cut(runner, cut=PassRunner._cut, **options):
    while runner._backlog.policies and pathlib.Path({str(self._held)!r}).exists():
        pathlib.Path({str(self._begun)!r}).touch()
        await trio.sleep(0.01)
    await cut(runner, **options)

PassRunner._cut = slow_cut
"""

    def held(self):
        self._begun.unlink(missing_ok=True)
        return flag_file(self._held)

    def wait_until_begun(self):
        eventually(self._begun.exists)


# A patch for an agent on a kernel that lacks INET_DIAG_DESTROY.
CANNOT_DESTROY = """
import errno
from kernel.sockdiag import TcpSockets

def refuse(sockets, found):
    raise OSError(errno.EOPNOTSUPP, "Operation not supported")

TcpSockets.destroy = refuse
"""


def agents_arguments(site, node):
    """Those of the node's running agent, from the word `agent` on."""
    words = Path(f"/proc/{site.agent_pid(node)}/cmdline").read_text().split("\0")[:-1]
    return words[words.index("agent") :]


def _times_ready(site, node):
    return len(site.logs("ready", node=node))
