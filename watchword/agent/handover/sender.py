"""The old agent's side of a hand-over. The package's docstring describes the exchange."""

import socket
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, ExitStack
from pathlib import Path
from typing import TypeVar

import structlog
import trio

from identity.keyring import Keyring
from proxy.handover_state import PodState
from proxy.links.messages import FORMAT as LINK_FORMAT
from proxy.node import NodeProxy
from watchword.agent.handover.channel import HandOverChannel, HandOverError
from watchword.agent.handover.messages import (
    FORMAT,
    SOCKET_NAME,
    Commit,
    Hello,
    Offer,
    Ready,
    Received,
    Refusal,
    Transfer,
)
from watchword.agent.handover.nested import drain_nested, reset_nested
from watchword.agent.node_lock import NodeLock

Message = TypeVar("Message")

# How long to wait for the new agent. Until it is ready, only the node's rules wait. After that, connections do too.
_TIMEOUT, _TIMEOUT_WHILE_PAUSED = 10.0, 2.0
# Nested containers' connections drain before the offer is sent, and the new agent waits only 60 s for that.
_MAX_NESTED_DRAIN = 45.0

log = structlog.get_logger()


class HandOverSender:
    """Waits for a newer agent, and hands the node over to it.

    `claim` is the node lock, and `born` is when this agent's pod first ran. Inside the context that `hands_off` gives,
    nothing else in this agent changes the node. That lasts for good, unless the block raises.
    """

    def __init__(
        self,
        proxy: NodeProxy,
        keyring: Keyring,
        claim: NodeLock,
        born: float,
        hands_off: Callable[[], AbstractAsyncContextManager[None]],
        drain_seconds: float = 0.0,
    ) -> None:
        self._proxy = proxy
        self._keyring = keyring
        self._node_lock = claim
        self._pod_start_time = born
        self._handing_over = hands_off
        self._drain_seconds = min(drain_seconds, _MAX_NESTED_DRAIN)

    async def serve(self, directory: Path) -> Hello:
        """Serve attempts until one succeeds. Returns what that agent has said of itself."""
        path = directory / SOCKET_NAME
        with socket.socket(socket.AF_UNIX) as listener:
            await trio.Path(path).unlink(missing_ok=True)
            listener.bind(str(path))
            await trio.Path(path).chmod(0o600)
            listener.listen()
            while True:
                await trio.lowlevel.wait_readable(listener)
                try:
                    with listener.accept()[0] as sock:
                        channel = HandOverChannel(sock)
                        hello = await _receive(channel, Hello, _TIMEOUT)
                        pods = await self._hand_over(channel, hello)
                    break
                except (HandOverError, OSError) as error:
                    log.warning("hand-over failed", reason=str(error), outcome="this agent goes on")
                await trio.sleep(0.1)  # or the loop would spin when accept() fails for lack of descriptors
        # Close this process's copies at once. While they are open, the new agent cannot reset a socket by closing it.
        for pod in pods:
            pod.close()
        self._node_lock.close()
        self._proxy.retire(links_move=LINK_FORMAT in hello.link_formats)
        tunnels = sum(len(pod.tunnels) for pod in pods)
        log.info("handed over", pods=len(pods), tunnels=tunnels, draining=self._proxy.tunnel_count())
        return hello

    async def _hand_over(self, channel: HandOverChannel, hello: Hello) -> list[PodState]:
        reason = self._reason_to_refuse(hello)
        if reason:
            await trio.to_thread.run_sync(channel.send, Refusal(reason), _TIMEOUT)
            raise HandOverError(reason)
        if not hello.nested:
            await drain_nested(self._proxy, self._drain_seconds)
        async with self._handing_over():
            await trio.to_thread.run_sync(channel.send, Offer(FORMAT, self._keyring.export()), _TIMEOUT)
            await _receive(channel, Ready, _TIMEOUT)
            # Shielded, because after a cancellation this agent could not tell whether it had sent `Commit`.
            with trio.CancelScope(shield=True):
                return await self._transfer(channel, hello)
        raise AssertionError("nothing cancels that scope")

    def _reason_to_refuse(self, hello: Hello) -> str | None:
        if FORMAT not in hello.formats:
            return f"it hands over in format {FORMAT}, and the new agent reads {', '.join(map(str, hello.formats))}"
        if hello.born < self._pod_start_time:
            return "it is the newer of the two"
        return None

    async def _transfer(self, channel: HandOverChannel, hello: Hello) -> list[PodState]:
        """Pause the pods' connections and send them. Either `Commit` is sent, or they are resumed and this raises."""
        pods = await self._proxy.suspend(with_tunnels=self._proxy.relay.export_format in hello.tunnel_formats)

        def exchange() -> None:
            channel.send(Transfer(pods), _TIMEOUT_WHILE_PAUSED, [self._node_lock.fileno()])
            channel.receive(Received, _TIMEOUT_WHILE_PAUSED, resources)
            channel.send(Commit(), _TIMEOUT_WHILE_PAUSED)

        with ExitStack() as resources:
            try:
                if not hello.nested:
                    reset_nested(self._proxy)  # the proxy is suspended, so no new one can begin
                await trio.to_thread.run_sync(exchange)
            except Exception as error:  # sending `Commit` is the last step, so it has not happened
                await self._proxy.resume(pods)
                raise HandOverError(str(error)) from error
        return pods


async def _receive(channel: HandOverChannel, kind: type[Message], seconds: float) -> Message:
    with ExitStack() as resources:
        message, _ = await trio.to_thread.run_sync(channel.receive, kind, seconds, resources)
        return message
