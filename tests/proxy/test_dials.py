import gc
import weakref

import pytest
import trio

from proxy.links.dials import SharedDials
from proxy.relay.frames import TunnelError


async def test_a_failed_dial_fails_its_waiters_and_is_freed_with_no_garbage_collection(autojump_clock, request):
    dials, errors = SharedDials(), []

    async def dial():
        await trio.sleep(1)
        raise TunnelError("it failed")

    async def connect():
        try:
            await dials.dial_or_wait("peer", dial)
        except TunnelError as error:
            errors.append((id(error), weakref.ref(error)))
        else:
            pytest.fail("the failure was lost")

    gc.disable()
    request.addfinalizer(gc.enable)
    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(connect)
    assert len({number for number, _ in errors}) == 1
    assert [reference() for _, reference in errors] == [None] * 3
