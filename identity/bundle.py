"""Trust bundles."""

from cryptography import x509
from msgspec import Struct


class TrustBundle(Struct, frozen=True):
    """The roots that vouch for one trust domain, and for no other."""

    trust_domain: str
    roots: tuple[x509.Certificate, ...]
