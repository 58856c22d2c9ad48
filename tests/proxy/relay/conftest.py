import itertools

import pytest

from proxy import limits
from tests.proxy.relay.rig import RELAYS, Pair


@pytest.fixture
async def start(nursery, monkeypatch):
    monkeypatch.setattr(limits, "RESET_TIMEOUT", 0.5)

    async def start(make):
        relay = make()
        await nursery.start(relay.run)
        return relay

    return start


@pytest.fixture(params=RELAYS)
async def relay(request, start):
    return await start(RELAYS[request.param])


@pytest.fixture(params=itertools.product(RELAYS, repeat=2), ids=" to ".join)
async def pair(request, start):
    return await Pair().establish(*[await start(RELAYS[name]) for name in request.param])
