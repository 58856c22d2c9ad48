"""SPIFFE bundle endpoints: how one is named, what it serves, and how its reply replaces a bundle. It does no I/O.

An endpoint serves a trust domain's current roots as a JSON Web Key Set. That format cannot say why a root has gone,
which decides what happens to the connections that were made under it. So ours adds a member, which other software
ignores: `watchword_retired` has the fingerprints of the retired roots. Any other root that has gone was revoked.
"""

import re
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Self

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding
from msgspec import Struct

from identity.bundle import TrustBundle
from identity.bundle_text import read_bundle, to_key_set
from identity.spiffe import SpiffeID
from identity.svid import CertificateError

# The standard demands https, and no user name. The TrustDomain's CRD has the same pattern.
URL = re.compile(r'https://([A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?([/?][!"$-~]*)?')
MAX_URL_LENGTH = 2048

# In seconds. The default is the standard's. The bounds keep a hint from causing a busy loop, or hiding a revocation.
DEFAULT_REFRESH_HINT, MIN_REFRESH_HINT, MAX_REFRESH_HINT = 300, 1, 3600
# These bound what a partner can make every agent hold. A connection that outlives so many roots is cut.
_MAX_ROOTS, _MAX_RETIRED, _MAX_ROOT_BYTES = 64, 32, 4096
_MAX_SEQUENCE = 2**64 - 1


class Profile(StrEnum):
    """How a client authenticates an endpoint."""

    WEB = "https_web"  # by its host name, as a browser does
    SPIFFE = "https_spiffe"  # by its SPIFFE ID


class BundleEndpoint(Struct, frozen=True):
    """Where a trust domain's bundle is served."""

    url: str
    profile: Profile
    identity: SpiffeID | None = None  # for https_spiffe: the server's
    authorities: str = ""  # for https_web: the CAs to trust in place of the public ones, as PEM


class _Members(Struct):
    spiffe_sequence: Annotated[int, msgspec.Meta(ge=0)] | None = None
    spiffe_refresh_hint: int | None = None
    watchword_retired: frozenset[str] | None = None


class EndpointReply(Struct, frozen=True):
    """A bundle, as an endpoint has served it."""

    roots: tuple[x509.Certificate, ...]
    sequence: int | None = None
    refresh_hint: int = DEFAULT_REFRESH_HINT
    retired: frozenset[str] | None = None  # fingerprints. None if the server does not say which roots are retired

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """Raises CertificateError. An empty list of keys is valid: the standard makes it revoke every root."""
        try:
            members = msgspec.json.decode(body, type=_Members)
        except (ValueError, RecursionError) as error:
            raise CertificateError(f"it is no SPIFFE bundle: {error}") from None
        roots = tuple(dict.fromkeys(read_bundle("", body).roots))
        if len(roots) > _MAX_ROOTS or any(len(root.public_bytes(Encoding.DER)) > _MAX_ROOT_BYTES for root in roots):
            raise CertificateError(f"it has more than {_MAX_ROOTS} roots, or one of more than {_MAX_ROOT_BYTES} bytes")
        if (members.spiffe_sequence or 0) > _MAX_SEQUENCE:
            raise CertificateError("its spiffe_sequence has more than 64 bits")
        hint = members.spiffe_refresh_hint or 0
        hint = min(hint, MAX_REFRESH_HINT) if hint >= MIN_REFRESH_HINT else DEFAULT_REFRESH_HINT
        return cls(roots, members.spiffe_sequence, hint, members.watchword_retired)

    def replacing(self, bundle: TrustBundle, sequence: int | None, now: datetime) -> TrustBundle:
        """The bundle that follows `bundle`, which had this sequence number. Raises CertificateError if this is older.

        A root that has gone is retired if it went in an ordinary rotation, and is revoked otherwise. Where the server
        does not say which it was, a rotation counts as ordinary if it keeps one of the roots, or the root had expired.
        """
        if sequence is not None and self.sequence is not None and self.sequence < sequence:
            raise CertificateError(f"its spiffe_sequence has gone back, from {sequence} to {self.sequence}")
        gone = [root for root in (*bundle.roots, *bundle.retired) if root not in self.roots]
        if not self.roots:
            retired = []
        elif self.retired is not None:
            retired = [root for root in gone if fingerprint(root) in self.retired]
        elif set(self.roots).isdisjoint(bundle.roots):
            retired = [root for root in gone if root.not_valid_after_utc <= now]
        else:
            retired = gone
        return TrustBundle(bundle.trust_domain, self.roots, tuple(retired[:_MAX_RETIRED]))


def write_reply(bundle: TrustBundle, sequence: int, refresh_hint: int) -> bytes:
    """The body that our own endpoint serves. Raises CertificateError if a root has no form as a JSON Web Key."""
    members = {"spiffe_refresh_hint": refresh_hint, "watchword_retired": list(map(fingerprint, bundle.retired))}
    return msgspec.json.encode(to_key_set(bundle.roots, sequence) | members)


def fingerprint(root: x509.Certificate) -> str:
    """A hash of the whole certificate. Unlike `root_id`, it tells apart two roots that have one key."""
    return root.fingerprint(hashes.SHA256()).hex()
