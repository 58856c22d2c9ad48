"""The credentials of a node's workloads, kept fresh. Keys exist in memory only."""

import random
from collections.abc import Callable, Set
from datetime import UTC, datetime
from typing import NamedTuple, NoReturn

import structlog
import trio

from identity.authority import generate_key
from identity.signer import Signer, signing_request
from identity.spiffe import SpiffeID
from identity.svid import CertificateError
from identity.tls import Credentials

# Renewal follows the wall clock, which jumps when a machine is suspended. So look often, and never sleep until then.
_CHECK_INTERVAL = 0.5
_SIGNING_TIMEOUT = 10
# Spread around half life, so that nodes that started together do not renew together.
_RENEWAL_POINT = (0.45, 0.55)

log = structlog.get_logger()


class _Held(NamedTuple):
    credentials: Credentials
    renew_at: datetime


class Keyring:
    def __init__(self, signer: Signer, clock: Callable[[], datetime] = lambda: datetime.now(UTC)) -> None:
        self._signer = signer
        self._clock = clock
        self._wanted: Set[SpiffeID] = frozenset()
        self._held: dict[SpiffeID, _Held] = {}
        self._failing: set[SpiffeID] = set()
        self._renewing = trio.Lock()

    def credentials(self, identity: SpiffeID) -> Credentials:
        held = self._held.get(identity)
        if held is None or held.credentials.leaf.not_valid_after_utc <= self._clock():
            raise CertificateError(f"this node has no valid certificate for {identity}")
        return held.credentials

    async def hold(self, identities: Set[SpiffeID]) -> None:
        """Forget every other identity, and try once to obtain those that are new."""
        self._wanted = identities
        self._held = {identity: held for identity, held in self._held.items() if identity in identities}
        self._failing &= identities
        await self._renew_due()

    async def keep_fresh(self) -> NoReturn:
        while True:
            await trio.sleep(_CHECK_INTERVAL)
            await self._renew_due()

    async def _renew_due(self) -> None:
        async with self._renewing, trio.open_nursery() as nursery:
            now = self._clock()
            for identity in self._wanted:
                held = self._held.get(identity)
                # The clock may also have been set back, to before the certificate began.
                if held is None or not held.credentials.leaf.not_valid_before_utc <= now < held.renew_at:
                    nursery.start_soon(self._renew, identity)

    async def _renew(self, identity: SpiffeID) -> None:
        try:
            credentials = await self._obtain(identity)
        except CertificateError as error:
            # The old certificate serves until it expires, and the next check tries again.
            if identity not in self._failing:
                log.error("certificate not issued", identity=str(identity), reason=str(error))
            self._failing.add(identity)
            return
        self._failing.discard(identity)
        if identity in self._wanted:
            now, expiry = self._clock(), credentials.leaf.not_valid_after_utc
            self._held[identity] = _Held(credentials, now + (expiry - now) * random.uniform(*_RENEWAL_POINT))
            serial = f"{credentials.leaf.serial_number:x}"
            log.info("certificate issued", identity=str(identity), serial=serial, expires=expiry.isoformat())

    async def _obtain(self, identity: SpiffeID) -> Credentials:
        key = generate_key()
        with trio.move_on_after(_SIGNING_TIMEOUT):
            chain = await self._signer.sign(identity, signing_request(identity, key))
            credentials = Credentials(key, chain, self._signer.bundle)
            if credentials.identity != identity:
                raise CertificateError(f"the signer answered with a certificate for {credentials.identity}")
            return credentials
        raise CertificateError(f"the signer did not answer within {_SIGNING_TIMEOUT} s")
