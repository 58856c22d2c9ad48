"""The applications in the pods. They tell the ledger of all that goes wrong."""

import itertools
import random
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio
from trio.socket import SocketType

from soak import stream
from soak.cluster import ALLOWED, DENIED, PORT, Pod, Route
from soak.ledger import Failure, Finding, Ledger
from soak.stream import CorruptionError, Plan
from watchword.lab.client import Lab

PATIENCE = 10.0  # for a connect or an exchange. Longer is a failure
SILENCE = 1.5  # for what must not pass: longer than the first retransmission of a SYN
_SERVER_PATIENCE = 300.0  # longer than any stream
_CONNECT_INTERVAL, _DENIED_INTERVAL = 0.25, 1.0  # on each route
_RETRY_INTERVAL, _RETRY_PATIENCE = 0.04, 2.0  # of an impatient client
_STOCKED_SOCKETS = 150  # for each pod
# Block size, pause, and the most blocks.
_CHATTY, _IDLE, _BULKY = (2000, 0.1, 900), (100, 20.0, 4), (1 << 20, 1.5, 40)

Handler = Callable[[SocketType], Awaitable[None]]


class Traffic:
    def __init__(self, lab: Lab, ledger: Ledger) -> None:
        self._lab = lab
        self._ledger = ledger
        self._stock: dict[Pod, trio.MemoryReceiveChannel[SocketType]] = {}
        self.barred: set[str] = set()  # addresses from which no server may get a connection

    async def stock_sockets(self, pod: Pod, task_status: trio.TaskStatus[None]) -> None:
        """The lab opens no socket while it restarts an agent, which is just when connects matter most."""
        shelf, stock = trio.open_memory_channel[SocketType](_STOCKED_SOCKETS)
        for count in itertools.count():
            if count == _STOCKED_SOCKETS:
                self._stock[pod] = stock
                task_status.started()
            await shelf.send(await self.socket(pod))

    async def socket(self, pod: Pod) -> SocketType:
        opened = await trio.to_thread.run_sync(self._lab.open_socket, str(pod), socket.AF_INET, socket.SOCK_STREAM)
        sock = trio.socket.from_stdlib_socket(opened)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        stream.reset_on_close(sock)  # which accepted sockets inherit
        return sock

    async def serve(self, pod: Pod, handler: Handler = stream.answer, *, task_status: trio.TaskStatus[None]) -> None:
        with await self.socket(pod) as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            await listener.bind((pod.address, PORT))
            listener.listen(128)
            task_status.started()
            async with trio.open_nursery() as nursery:
                while True:
                    sock, (peer, _) = await listener.accept()
                    if peer in self.barred:
                        self._ledger.find(Finding.ADMITTED, f"{pod} accepted {peer}")
                    nursery.start_soon(self._handle, handler, sock, f"{peer} -> {pod}")

    async def converse(self, route: Route, plan: Plan | None = None, until: trio.Event | None = None) -> None:
        """One connection that must work. With `until`, it may be abandoned between two blocks."""
        plan = plan or Plan.new(1, 200)
        with await self._socket_from_stock(route.source) as sock:
            opened_at = step_began_at = time.monotonic()
            connecting = True
            try:
                with trio.fail_after(PATIENCE):
                    await sock.connect((route.destination.address, PORT))
                connecting = False
                for number in range(plan.blocks):
                    if until is not None and until.is_set():
                        return
                    step_began_at = time.monotonic()
                    with trio.fail_after(plan.pause + PATIENCE):
                        await stream.ask(sock, plan, number)
                    self._ledger.work["bytes checked"] += 2 * plan.block_bytes
                step_began_at = time.monotonic()
                with trio.fail_after(PATIENCE):
                    await stream.finish(sock)
                self._ledger.work["long streams completed" if plan.pause else "short connections completed"] += 1
            except CorruptionError as error:
                self._ledger.find(Finding.CORRUPTED, f"{route}, at the client: {error}")
            except (OSError, trio.TooSlowError) as error:
                reason = str(error) or "no answer"
                self._ledger.fail(Failure(route, reason, opened_at, step_began_at, time.monotonic(), connecting))

    async def keep_retrying(self, route: Route, until: trio.Event) -> None:
        """Connect at a steady rate, and soon give up. The connections that are made stay open."""

        async def attempt() -> None:
            with await self._socket_from_stock(route.source) as sock:
                began_at = time.monotonic()
                try:
                    with trio.fail_after(_RETRY_PATIENCE):
                        await sock.connect((route.destination.address, PORT))
                except (OSError, trio.TooSlowError) as error:
                    reason = str(error) or "no answer"
                    self._ledger.fail(Failure(route, reason, began_at, began_at, time.monotonic(), True))
                else:
                    self._ledger.work["impatient connects served"] += 1
                    await until.wait()

        async with trio.open_nursery() as nursery:
            while not until.is_set():
                nursery.start_soon(attempt)
                await trio.sleep(_RETRY_INTERVAL)

    async def trespass(self, route: Route) -> None:
        """One connection that must not be made."""
        with await self._socket_from_stock(route.source) as sock, trio.move_on_after(SILENCE), suppress(OSError):
            self._ledger.work["denied connects tried"] += 1
            await sock.connect((route.destination.address, PORT))
            self._ledger.find(Finding.ADMITTED, f"{route} connected")

    async def outstay(self, route: Route, revoke: Callable[[], Awaitable[None]]) -> None:
        """One connection that must work until `revoke` returns, and not after."""
        plan = Plan.new(2, 200)
        with await self.socket(route.source) as sock:
            began_at = time.monotonic()
            try:
                with trio.fail_after(PATIENCE):
                    await sock.connect((route.destination.address, PORT))
                    await stream.ask(sock, plan, 0)
            except CorruptionError as error:
                self._ledger.find(Finding.CORRUPTED, f"{route}, at the client: {error}")
            except (OSError, trio.TooSlowError) as error:
                self._ledger.fail(Failure(route, str(error) or "no answer", began_at, began_at, time.monotonic(), True))
            await revoke()
            self._ledger.work["open connections revoked"] += 1
            try:
                with trio.move_on_after(SILENCE), suppress(OSError):
                    await stream.ask(sock, plan, 1)
                    self._ledger.find(Finding.ADMITTED, f"{route} was not cut")
            except CorruptionError as error:
                self._ledger.find(Finding.CORRUPTED, f"{route}, when it was cut: {error}")

    async def flow(self, seed: int, until: trio.Event) -> None:
        """The standing load. It ends once every step that was under way at `until` has an outcome."""

        async def connects(route: Route) -> None:
            while not until.is_set():
                await self.converse(route)
                await trio.sleep(_CONNECT_INTERVAL)

        async def trespasses(route: Route) -> None:
            while not until.is_set():
                await self.trespass(route)
                await trio.sleep(_DENIED_INTERVAL)

        async def streams(route: Route, block_bytes: int, pause: float, most_blocks: int) -> None:
            lengths = random.Random(f"{seed} {route} {block_bytes}")
            while not until.is_set():
                await self.converse(route, Plan.new(lengths.randint(1, most_blocks), block_bytes, pause), until)
                await trio.sleep(_CONNECT_INTERVAL)

        async with trio.open_nursery() as nursery:
            for route in DENIED:
                nursery.start_soon(trespasses, route)
            for route in ALLOWED:
                nursery.start_soon(connects, route)
                nursery.start_soon(streams, route, *_CHATTY)
                nursery.start_soon(streams, route, *_IDLE)
            for route in (ALLOWED[1], ALLOWED[5], ALLOWED[6]):  # a ring: each node sends one and receives one
                nursery.start_soon(streams, route, *_BULKY)

    async def _socket_from_stock(self, pod: Pod) -> SocketType:
        return await (self._stock[pod].receive() if pod in self._stock else self.socket(pod))

    async def _handle(self, handler: Handler, sock: SocketType, label: str) -> None:
        """A reset is the client's to report."""
        with sock, trio.move_on_after(_SERVER_PATIENCE), suppress(OSError):
            try:
                await handler(sock)
            except CorruptionError as error:
                self._ledger.find(Finding.CORRUPTED, f"{label}, at the server: {error}")
