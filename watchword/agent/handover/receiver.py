"""The new agent's side of a hand-over. The package's docstring describes the exchange."""

import fcntl
import os
import resource
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import structlog
import trio

from identity.keyring import Keyring
from proxy.links.messages import FORMAT as LINK_FORMAT
from proxy.node import NodeProxy
from proxy.sandbox import Sandbox
from watchword.agent.cleanup import MAINTAINED_TABLES
from watchword.agent.handover.channel import HandOverChannel, HandOverError
from watchword.agent.handover.messages import FORMAT, SOCKET_NAME, Commit, Hello, Offer, Ready, Received, Transfer
from watchword.agent.node_lock import NodeLock

# This is long because the old agent first finishes a pass. Waiting costs the new agent nothing: it carries no traffic.
_TIMEOUT = 60.0
_EXPECTED_DESCRIPTORS = 1 << 16

log = structlog.get_logger()


async def take_over(
    directory: Path, born: float, proxy: NodeProxy, keyring: Keyring, survey: Callable[[], Awaitable[list[Sandbox]]]
) -> NodeLock:
    """Take the node and its connections from the agent that runs in this directory, and return the node lock.

    `born` is when this agent's pod first ran, and `survey` reads the old agent's list of pods. After a HandOverError,
    this process holds none of the node's sockets, and may try again.
    """
    _make_room_for_descriptors()
    tunnel_formats = (proxy.relay.export_format,) if proxy.relay.export_format else ()
    link_formats = (LINK_FORMAT,) if proxy.service else ()
    with socket.socket(socket.AF_UNIX) as sock, ExitStack() as resources:
        try:
            sock.settimeout(_TIMEOUT)
            await trio.to_thread.run_sync(sock.connect, str(directory / SOCKET_NAME))
        except OSError as error:
            raise HandOverError(f"the other agent does not answer: {error}") from None
        channel = HandOverChannel(sock)

        def get_offer() -> Offer:
            channel.send(Hello((FORMAT,), tunnel_formats, born, MAINTAINED_TABLES, True, link_formats), _TIMEOUT)
            return channel.receive(Offer, _TIMEOUT, resources)[0]

        def get_transfer() -> tuple[Transfer, int]:
            channel.send(Ready(), _TIMEOUT)
            transfer, others = channel.receive(Transfer, _TIMEOUT, resources)
            if len(others) != 1:
                raise HandOverError("the lock on the node did not come with its connections")
            return transfer, others[0]

        def get_commit() -> None:
            channel.send(Received(), _TIMEOUT)
            channel.receive(Commit, _TIMEOUT, resources)

        offer = await trio.to_thread.run_sync(get_offer, abandon_on_cancel=True)
        keyring.adopt(offer.credentials)
        sandboxes = await survey()
        transfer, lock = await trio.to_thread.run_sync(get_transfer)
        # This is the last point at which to give up. Once `Received` is sent, the old agent commits and cannot resume.
        await trio.lowlevel.checkpoint_if_cancelled()
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(get_commit)
            resources.pop_all()
            await proxy.inherit(transfer.pods, sandboxes)
    log.info("took over", pods=len(proxy.workloads), tunnels=proxy.tunnel_count())
    return NodeLock(lock)


def _make_room_for_descriptors() -> None:
    """Grow this process's table of descriptors before the connections are paused.

    Each time that a process with threads outgrows that table, the kernel stalls it for some 20 ms.
    """
    highest = min(_EXPECTED_DESCRIPTORS, resource.getrlimit(resource.RLIMIT_NOFILE)[0]) - 1
    with suppress(OSError):
        os.close(fcntl.fcntl(0, fcntl.F_DUPFD_CLOEXEC, highest))
