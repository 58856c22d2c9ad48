"""Which partners a rotation waits for. tests/cluster/test_bundle_endpoints.py runs a whole rotation."""

from datetime import UTC, datetime, timedelta

import trio
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from identity.authority import CertificateAuthority
from identity.bundle import TrustBundle
from identity.rotation import Rotation, confirm, root_id, set_target
from tests.federated import partner
from watchword.issuer.pending_partners import HINTS_TO_WAIT, PendingPartners
from watchword.kube.trust import fetch_record

OLD, NEW = (CertificateAuthority.generate("cluster.local") for _ in range(2))
NOW = datetime.now(UTC)
PUBLISHING = set_target(Rotation(OLD), NEW, set(), NOW)
HINT = timedelta(minutes=5)
WAIT = HINTS_TO_WAIT * HINT.total_seconds()


class Server:
    def __init__(self):
        self.fetches = {}

    def fetch(self, *authorities):
        self.fetches = dict.fromkeys(("polls", "by-hand"), fetch_record(each.root for each in authorities))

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


def renamed(authority):
    """A root with the same key and another name, so that the old root does not vouch for its leaves."""
    key, old = load_pem_private_key(authority.to_parts()[1], None), authority.root
    name, dates = x509.Name.from_rfc4514_string("CN=Renamed"), (old.not_valid_before_utc, old.not_valid_after_utc)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *dates, list(old.extensions))
    root = builder.sign(key, hashes.SHA256())
    return CertificateAuthority([root], key, TrustBundle("cluster.local", (root,)))


async def test_a_partner_must_fetch_a_new_root_even_if_it_has_the_old_roots_key():
    server, new = Server(), renamed(OLD)
    partners, rotation = PendingPartners(server, "watchword", HINT), set_target(Rotation(OLD), new, set(), NOW)
    server.fetch(OLD)
    assert "has not fetched" in (await partners.awaited(rotation))["polls"]
    server.fetch(OLD, new)
    assert "has fetched" in (await partners.awaited(rotation))["polls"]
