"""Joining two sockets with no tunnel between, for a Service's endpoint that is not enrolled or is the pod itself."""

import trio

from proxy import limits
from proxy.sockets import Socket

_READ_SIZE = 1 << 16


async def join(one: Socket, other: Socket) -> None:
    """Move bytes both ways until the connection is over. The caller's close resets both unless both ended cleanly."""
    broken = False

    async def pump(source: Socket, sink: Socket) -> None:
        nonlocal broken
        while True:
            try:
                data = await source.receive(_READ_SIZE)
            except OSError:
                broken, data = True, b""
            if broken and not data:  # once a socket's error has been taken, its reset reads like an end
                return nursery.cancel_scope.cancel()
            try:
                if not data:
                    return sink.send_end()
                await sink.send(bytearray(data))
            except OSError:
                # What the sink wrote before it went still gets its chance to go ahead of the reset.
                broken, nursery.cancel_scope.relative_deadline = True, limits.RESET_TIMEOUT
                return None

    async with trio.open_nursery() as nursery:
        nursery.start_soon(pump, one, other)
        nursery.start_soon(pump, other, one)
    if not broken:
        one.finish()
        other.finish()
