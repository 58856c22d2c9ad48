"""Which partners a rotation waits for. tests/cluster/test_bundle_endpoints.py runs a whole rotation."""

from datetime import UTC, datetime, timedelta

import trio

from identity.authority import CertificateAuthority
from identity.rotation import Rotation, confirm, root_id, set_target
from tests.federated import partner
from watchword.issuer.pending_partners import HINTS_TO_WAIT, PendingPartners
from watchword.kube.trust import write_root_ids

OLD, NEW = (CertificateAuthority.generate("cluster.local") for _ in range(2))
PUBLISHING = set_target(Rotation(OLD), NEW, set(), datetime.now(UTC))
HINT = timedelta(minutes=5)
WAIT = HINTS_TO_WAIT * HINT.total_seconds()


class Server:
    def __init__(self):
        self.fetches = {}

    def fetch(self, *authorities):
        self.fetches = dict.fromkeys(("polls", "by-hand"), write_root_ids(root_id(each.root) for each in authorities))

    async def every(self, resource):
        polls = partner(name="polls")
        polls["spec"]["pollsOurBundle"] = True
        return [polls, partner(name="by-hand")]

    async def find(self, path):
        return {"data": self.fetches}


async def test_only_a_declared_partner_that_has_had_the_new_root_for_long_enough_is_done(autojump_clock):
    server = Server()
    partners, without_server = PendingPartners(server, "watchword", HINT), PendingPartners(server, "watchword")

    async def after(seconds):
        await partners.awaited(PUBLISHING)
        await without_server.awaited(PUBLISHING)
        await trio.sleep(seconds)
        return await partners.awaited(PUBLISHING)

    server.fetch(OLD)
    assert "has not fetched" in (await after(100 * WAIT))["polls"]
    server.fetch(OLD, NEW)
    assert "has fetched" in (await after(WAIT - 1))["polls"]
    server.fetch(OLD)  # a replica that is behind has taken the root away again, so the wait starts afresh
    assert "has not fetched" in (await after(1))["polls"]
    server.fetch(OLD, NEW)
    assert "has fetched" in (await after(WAIT - 1))["polls"]
    assert await after(1) == {"by-hand": None}
    assert await without_server.awaited(PUBLISHING) == {"by-hand": None, "polls": None}
    assert await without_server.awaited(confirm(PUBLISHING, {root_id(NEW.root)})) == {}
