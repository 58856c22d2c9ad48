"""A node's agent, run as the same command that a real node runs."""

import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from kernel import libc
from kernel.netns import NetworkNamespace
from watchword.agent.protocol import SOCKET_NAME, STARTING, Call, Status
from watchword.errors import WatchwordError

LOG_NAME = "agent.log"
# -P keeps the working directory, which may well have a folder named policy, out of the import path.
PYTHON_MODULE = (sys.executable, "-P", "-m")

_START_TIMEOUT, _STOP_TIMEOUT = 60, 10
_POLL_INTERVAL = 0.02
_DYING_TIME = 0.3  # from closing its socket to exiting
_LAST_WORDS = 15


class AgentProcess:
    def __init__(self, node: str, namespace: NetworkNamespace, directory: Path, arguments: list[str]) -> None:
        self.directory = directory
        self._node = node
        self._namespace = namespace
        self._command = [
            *PYTHON_MODULE,
            "watchword",
            "agent",
            f"--node={node}",
            f"--run-dir={directory}",
            *arguments,
        ]
        self._process: subprocess.Popen[bytes] | None = None
        self._replaced: list[subprocess.Popen[bytes]] = []
        directory.mkdir(mode=0o700)

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process and self._process.poll() is None else None

    def start(self) -> None:
        if self.pid is None:
            (self.directory / SOCKET_NAME).unlink(missing_ok=True)
            self._process = self._spawn([])

    def restart(self, *, kill: bool, arguments: list[str]) -> None:
        """The old agent is told to stop once the new one is ready, as the kubelet would tell it, and may drain."""
        if kill:
            self.stop(signal.SIGKILL)
        old, self._process = self._process, self._spawn(["--take-over", *arguments])
        try:
            self.wait_until_started(as_successor=True)
        except WatchwordError:
            old, self._process = self._process, old
            raise
        finally:
            if old:
                old.terminate()
                self._replaced = [old, *(each for each in self._replaced if each.poll() is None)]

    def tell_predecessors(self) -> None:
        """To read the manifests again. Those that are draining have no socket any more."""
        for each in self._replaced:
            each.send_signal(signal.SIGHUP)

    def wait_until_started(self, *, as_successor: bool = False) -> None:
        deadline = time.monotonic() + _START_TIMEOUT
        while self.pid and time.monotonic() < deadline:
            with suppress(WatchwordError):
                call = Call(self.directory, Status())
                if call.reply().error != STARTING and (call.agent_pid == self.pid or not as_successor):
                    return
            time.sleep(_POLL_INTERVAL)
        raise WatchwordError(self.explain("the agent did not start"))

    def explain(self, error: object) -> str:
        """An error, with the end of the agent's log if the agent has gone."""
        if self._process:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_DYING_TIME)
        log = [] if self.pid else (self.directory / LOG_NAME).read_text(errors="replace").splitlines()
        return "\n".join([f"{self._node}: {error}", *log[-_LAST_WORDS:]])

    def stop(self, number: int = signal.SIGTERM) -> None:
        while self._replaced:
            with self._replaced.pop() as draining:
                draining.kill()
        if self._process:
            self._process.send_signal(number)
            try:
                self._process.wait(_STOP_TIMEOUT)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()

    def _spawn(self, arguments: list[str]) -> subprocess.Popen[bytes]:
        with (self.directory / LOG_NAME).open("ab") as log, self._namespace.entered():
            return subprocess.Popen(
                [*self._command, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=libc.die_with_parent,
            )
