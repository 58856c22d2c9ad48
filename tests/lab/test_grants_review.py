"""The relay process carries nothing that policy has stopped allowing, whatever has become of its agent."""

import signal

import trio
import trio.testing

from proxy.links import messages
from proxy.links.service import RelayService
from tests.lab.federation.partner import BILLING, Partner, Peer
from tests.lab.site import SERVER, is_cut, two_pods


def test_emptying_a_trust_domains_bundle_cuts_its_connections(site):
    partner = Partner()
    site.apply(*two_pods(), partner.domain())
    site.listen(SERVER, 8080)
    peer = Peer.dial(site, partner.leaf(BILLING))
    assert peer.status(peer.ask(f"{site.address(SERVER)}:8080")) == 200
    server = site.accept(SERVER, 8080)
    site.apply(*two_pods(), partner.domain(bundle='{"keys": []}'))
    assert is_cut(server)


async def test_a_change_is_not_confirmed_while_another_task_waits_for_its_sync(nursery):
    service = RelayService()
    await nursery.start(service.run)
    async with service.adopting():
        pass
    worker, relay = service.worker_for(0), service._process
    relay.send_signal(signal.SIGSTOP)
    try:
        worker.send_confirmed(messages.Withdraw(1, 80))
        nursery.start_soon(service.sync)  # as a scrape of the metrics does
        await trio.testing.wait_all_tasks_blocked()
        with trio.move_on_after(0.1) as waiting:
            await service.confirm()
        assert waiting.cancelled_caught
    finally:
        relay.send_signal(signal.SIGCONT)
    await service.confirm()
