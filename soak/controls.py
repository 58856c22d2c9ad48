"""Before a run, each detector is given what it is there to find. A run whose detector stays silent proves nothing."""

import mmap
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import trio
from trio.socket import SocketType

from soak import cluster, stream
from soak.cluster import ALLOWED, DENIED, UNENROLLED
from soak.faults import Faults
from soak.growth import Gauge
from soak.ledger import Finding, Ledger
from soak.stream import Plan
from soak.traffic import Handler, Traffic
from soak.wire import LOOK_INTERVAL
from watchword.errors import WatchwordError


async def run_controls(ledger: Ledger, traffic: Traffic, faults: Faults) -> None:
    control = partial(_control, ledger)

    async def talk_in_the_clear(route: cluster.Route, handler: Handler) -> None:
        async with trio.open_nursery() as nursery:
            await nursery.start(traffic.serve, route.destination, handler)
            await traffic.converse(route)
            await trio.sleep(3 * LOOK_INTERVAL)
            nursery.cancel_scope.cancel()

    for client, outsider in zip(cluster.CLIENTS, cluster.OUTSIDERS, strict=True):
        with control(f"plaintext that only {outsider.node} carries", Finding.PLAINTEXT):
            await talk_in_the_clear(cluster.Route(client, outsider), stream.answer)
    with control("one flipped bit", Finding.CORRUPTED):
        await talk_in_the_clear(UNENROLLED, _flip_a_bit)
    with control("a clean end one byte early", Finding.CORRUPTED):
        await talk_in_the_clear(UNENROLLED, _end_early)

    faults.cluster.admits_anyone = True
    await faults.apply()
    with control("every denied connect, while policy allows it", Finding.ADMITTED, len(DENIED)):
        for route in DENIED:
            await traffic.trespass(route)
    with control("a connection that is not cut", Finding.ADMITTED):
        await traffic.outstay(DENIED[0], trio.lowlevel.checkpoint)
    with control("a server that accepts a barred address", Finding.ADMITTED):
        traffic.barred |= {route.source.address for route in DENIED}
        await traffic.converse(DENIED[0])
    faults.cluster.admits_anyone = False
    await faults.apply()

    with control("a killed relay with no window", Finding.FAILED):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(traffic.converse, ALLOWED[1], Plan.new(300, 100, 0.1))
            await trio.sleep(0.5)
            await faults.end_relay(ALLOWED[1].source.node)

    _leak_on_purpose()
    ledger.say("control: leaked descriptors and memory: seen")
    ledger.work.clear()


@contextmanager
def _control(ledger: Ledger, name: str, finding: Finding, least: int = 1) -> Iterator[None]:
    """Only what the control provokes is struck out. Anything else that is found meanwhile counts."""
    before = ledger.findings.copy()
    ledger.expected = {finding, Finding.PLAINTEXT} if finding is Finding.CORRUPTED else {finding}
    yield
    if ledger.findings[finding] - before[finding] < least:
        raise WatchwordError(f"a control failed, so a run would prove nothing: {name} went unnoticed")
    for each in ledger.expected:
        ledger.findings[each] = before[each]
    ledger.expected = set()
    ledger.say(f"control: {name}: seen")


async def _flip_a_bit(sock: SocketType) -> None:
    block = await _first_answer(sock)
    await stream.send(sock, block[:-1] + bytes([block[-1] ^ 1]))


async def _end_early(sock: SocketType) -> None:
    await stream.send(sock, (await _first_answer(sock))[:-1])


async def _first_answer(sock: SocketType) -> bytes:
    stream.reset_on_close(sock, False)
    plan = await stream.receive_plan(sock)
    await stream.expect(sock, plan.block(0, "client"))
    return plan.block(0, "server")


def _leak_on_purpose() -> None:
    gauge = Gauge("control", os.getpid())
    with ExitStack() as leaks:
        for _ in range(20):
            leaks.enter_context(Path(os.devnull).open())
            leaks.enter_context(mmap.mmap(-1, 1 << 18, flags=mmap.MAP_PRIVATE)).write(bytes(1 << 18))
            gauge.sample()
    if not all(trend.grows for trend in gauge.trends()):
        raise WatchwordError("a control failed, so a run would prove nothing: a leak went unnoticed")
