"""The agent's commands to a real relay process: when they count as confirmed, and what ends with the agent."""

import math
import os
import signal
import socket
from contextlib import closing

import pytest
import trio
import trio.testing

from proxy.links import messages, process
from proxy.links.service import RelayService
from proxy.links.worker import RelayWorker, connect
from tests.lab.site import eventually


async def test_a_change_is_not_confirmed_while_another_task_waits_for_its_sync(nursery):
    service = RelayService()
    await nursery.start(service.run)
    async with service.adopting():
        pass
    worker, relay = service.worker_for(0), service._process
    relay.send_signal(signal.SIGSTOP)
    try:
        # Its threads run on for a moment after the signal.
        await trio.to_thread.run_sync(os.waitid, os.P_PID, relay.pid, os.WSTOPPED | os.WNOWAIT)
        worker.send_confirmed(messages.Withdraw(1, 80))
        nursery.start_soon(service.sync)  # as a scrape of the metrics does
        await trio.testing.wait_all_tasks_blocked()
        with trio.move_on_after(0.1) as waiting:
            await service.confirm()
        assert waiting.cancelled_caught
    finally:
        relay.send_signal(signal.SIGCONT)
    await service.confirm()


async def tell(path, *commands):
    """As a worker's agent for a moment, send these commands or call these functions. Returns the listed links."""
    with closing(RelayWorker(connect(path))) as worker:
        await worker.greet()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(worker.run)
            for command in commands:
                command(worker) if callable(command) else worker.send(command)
                await worker.sync()
            nursery.cancel_scope.cancel()
        return [listed.link for listed in worker.listed]


@pytest.mark.parametrize("takes_charge", [False, True])
async def test_links_that_were_not_pulled_end_with_their_agent_unless_it_takes_charge(tmp_path, takes_charge):
    prefix = process.socket_prefix(tmp_path, "old")
    path, (wire, peer) = process.worker_socket(prefix, 0), socket.socketpair()
    terms = messages.Terms(0, "192.0.2.1", "192.0.2.2", False, math.inf, 9.0, b"")
    link = messages.Adopt(1, terms, True, "TLS_AES_128_GCM_SHA256", bytearray(32), bytearray(32), b"")
    with wire, peer, process.start_beside_agent(prefix) as relay:
        try:
            eventually(path.exists)
            await tell(
                path,
                lambda worker: worker.send(link, [wire.fileno()]),
                lambda _: process.abort_links(path, even_with_agent=False),
                messages.List() if takes_charge else messages.Heartbeat(),
            )
            assert await tell(path, messages.List()) == [1] * takes_charge
        finally:
            relay.kill()
