"""The agent's use of its relay process: staying connected, taking over the node's links, and confirming changes.

The relay outlives the agent. So an agent that takes charge of a node *adopts* links: its relay pulls those of every
other relay on the node, and lists all that it has. The agent decides each again, and only then attaches its pods. That
one procedure serves for an upgrade, for a restart after a crash, and for a lost connection to the relay.
"""

import secrets
import socket
import subprocess
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, closing
from functools import partial
from pathlib import Path
from typing import NoReturn

import structlog
import trio

from kernel.inet import Address
from policy.events import Change
from proxy.links import messages, process
from proxy.links.worker import RelayError, RelayWorker, connect

_START_TIMEOUT, _PULL_TIMEOUT = 5.0, 60.0
_START_POLL_INTERVAL, _RETRY_INTERVAL = 0.005, 0.5

log = structlog.get_logger()


class RelayService:
    """Connects to the relay called `name` in the run directory.

    With no name it starts a relay of its own there. With no directory either, that relay ends with this process.
    """

    def __init__(self, run_directory: Path | None = None, name: str | None = None) -> None:
        self._run_directory = run_directory
        self._starts_relay = name is None
        self._name = name or secrets.token_hex(4)
        self._process: subprocess.Popen[bytes] | None = None
        self._workers: list[RelayWorker] = []
        self._attachments: dict[int, Callable[[RelayWorker], None]] = {}
        self._routed: set[Address] = set()  # the dialled addresses that have had a `Route`
        self._first_attempt_over = trio.Event()
        self._has_adopted = False
        self.problem: str | None = "the relay has not answered yet"
        self.on_connect: Callable[[], None] = lambda: None  # it must lead to a call of `adopting`

    @property
    def must_adopt(self) -> bool:
        return bool(self._workers) and not self._has_adopted

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        """Stay connected. This counts as started once the first attempt has succeeded or failed."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._stay_connected)
            await self._first_attempt_over.wait()
            task_status.started()

    def worker_for(self, pod: int) -> RelayWorker | None:
        """None while the relay cannot take the pod's links."""
        return self._workers[pod % len(self._workers)] if self._has_adopted else None

    def keep_attached(self, pod: int, attach: Callable[[RelayWorker], None]) -> None:
        """Call `attach` as soon as the pod's worker is ready, and again after each loss of the relay."""
        self._attachments[pod] = attach
        if worker := self.worker_for(pod):
            attach(worker)

    async def detach(self, pod: int) -> None:
        """Once this returns, the relay neither reads nor holds the pod's sockets."""
        del self._attachments[pod]
        if worker := self.worker_for(pod):
            worker.send(messages.Detach(pod))
            await worker.sync()
            worker.pods.pop(pod, None)

    @asynccontextmanager
    async def adopting(self) -> AsyncIterator[list[tuple[RelayWorker, messages.Listed]]]:
        """Yield every link on the node. The block must take those that may go on, and the others are reset."""
        workers = self._workers
        others = self._other_relays()
        for worker in workers:
            for path in others:
                worker.send(messages.Pull(str(path)))
            worker.listed = []
            worker.send(messages.List())
            await worker.sync(_PULL_TIMEOUT)
        # What could not be pulled must not go on with nobody to police it. If our own relay is lost, the next try may.
        for path in () if any(worker.is_lost for worker in workers) else others:
            await trio.to_thread.run_sync(partial(process.abort_links, path, even_with_agent=False))
        yield [(worker, listed) for worker in workers for listed in worker.listed]
        if workers is self._workers:  # or else the relay has been lost meanwhile
            self._finish_adopting()

    def add_route(self, worker: RelayWorker, dialled: Address, route: messages.Route) -> None:
        self._routed.add(dialled)
        worker.send(route)

    def review(self, change: Change) -> None:
        """Have the relay forget its Services' endpoints if they may have changed."""
        if change.frontends or change.policies or not self._routed.isdisjoint(change.addresses):
            self._forget_routes()

    async def confirm(self) -> bool:
        """Wait until every cut and withdrawal so far is in force. It costs nothing if there has been none.

        Returns False if the relay is out of reach, and so may be carrying connections that nobody has decided again.
        """
        for worker in self._workers:
            if worker.has_unconfirmed_commands:
                await worker.sync()
        return self._has_adopted and not any(worker.is_lost for worker in self._workers)

    async def sync(self) -> None:
        """Wait until everything that the relay has done so far is logged and counted."""
        for worker in self._workers:
            await worker.sync()

    def heartbeat(self) -> None:
        """Keep the grants. Call it every few seconds, and only while changes in the cluster are being enforced."""
        self._forget_routes()  # a pick also depends on the node's own labels, which no `Change` reports
        for worker in self._workers:
            worker.send(messages.Heartbeat())

    def retire(self) -> None:
        """Have the links end with this agent, since its successor cannot take them."""
        for worker in self._workers:
            worker.send(messages.Retire())

    def _other_relays(self) -> list[Path]:
        paths = process.worker_sockets(self._run_directory) if self._run_directory else ()
        return [path for path in paths if path.stem != self._name]

    def _finish_adopting(self) -> None:
        for worker in self._workers:
            listed, reports, worker.listed, worker.early_reports = worker.listed, worker.early_reports, [], []
            for unwanted in (each.link for each in listed if each.link not in worker.links):
                worker.reset_unwanted(unwanted)
            for report in reports:
                worker.links.get(report.link, lambda _: None)(report)
        self._has_adopted = True
        for pod, attach in self._attachments.items():
            attach(self._workers[pod % len(self._workers)])

    def _forget_routes(self) -> None:
        for worker in self._workers if self._routed else ():
            worker.send_confirmed(messages.ForgetRoutes())
        self._routed.clear()

    async def _stay_connected(self) -> NoReturn:
        while True:
            try:
                with ExitStack() as connections:
                    await self._serve(await self._connect(connections))
            except* (RelayError, OSError) as errors:
                problem = f"the relay cannot be used: {errors.exceptions[0]}"
                if problem != self.problem:
                    log.error("relay lost", reason=str(errors.exceptions[0]), outcome="new connections wait")
                self.problem = problem
            self._first_attempt_over.set()
            await trio.sleep(_RETRY_INTERVAL)

    async def _serve(self, workers: list[RelayWorker]) -> None:
        self._workers, self.problem = workers, None
        self._first_attempt_over.set()
        self.on_connect()
        try:
            async with trio.open_nursery() as nursery:
                for worker in workers:
                    nursery.start_soon(worker.run)
        finally:
            self._workers, self._has_adopted = [], False

    async def _connect(self, connections: ExitStack) -> list[RelayWorker]:
        if self._run_directory is None:
            self._process, sock = process.start_private()
            worker = connections.enter_context(closing(RelayWorker(sock)))
            await worker.greet()
            return [worker]

        prefix = process.socket_prefix(self._run_directory, self._name)
        if self._starts_relay and (self._process is None or self._process.poll() is not None):
            self._process = process.start_beside_agent(prefix)
        workers: list[RelayWorker] = []
        count = 1
        while len(workers) < count:
            sock = await _connect_patiently(process.worker_socket(prefix, len(workers)))
            workers.append(connections.enter_context(closing(RelayWorker(sock))))
            count = await workers[-1].greet()
        return workers


async def _connect_patiently(path: Path) -> socket.socket:
    """Connect to a relay that may still be starting."""
    deadline = trio.current_time() + _START_TIMEOUT
    while True:
        try:
            return connect(path)
        except (ConnectionRefusedError, FileNotFoundError) as error:
            if trio.current_time() > deadline:
                raise RelayError(f"nothing listens at {path}") from error
        await trio.sleep(_START_POLL_INTERVAL)
