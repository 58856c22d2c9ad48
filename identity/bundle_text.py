"""Reads and writes trust bundles, as PEM or as SPIFFE's JSON Web Key Set.

In PEM, the certificates below a line that says `# retired` are the bundle's retired roots.
"""

import base64
import re
from collections.abc import Iterable

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import Encoding

from identity.bundle import TrustBundle
from identity.svid import CertificateError, is_authority

RETIRED_HEADING = b"# retired"
# The heading is matched loosely, because one that went unnoticed would leave the roots below it trusted.
ANY_RETIRED_HEADING = re.compile(rb"#+[ \t]*retired(?:(?!-----)[^\r\n])*", re.IGNORECASE)
_SVID_USE = "x509-svid"
_KEY_TYPES = ("EC", "RSA", "OKP")
_CURVES = {"secp256r1": "P-256", "secp384r1": "P-384", "secp521r1": "P-521"}
_REFRESH_HINT = 300  # seconds; the SPIFFE standard's default
_COMMENT = re.compile(rb"#[^\r\n]*")
_HOLDS_PRIVATE_KEY = "it holds a private key, which must now count as disclosed"


class _KeySet(msgspec.Struct):
    keys: list[dict[str, object]]


def read_bundle(trust_domain: str, text: bytes) -> TrustBundle:
    """Read a bundle in either format. A bundle with no roots is valid, and trusts no one."""
    if b"PRIVATE KEY" in text:
        raise CertificateError(_HOLDS_PRIVATE_KEY)
    text = text.removeprefix(b"\xef\xbb\xbf")
    if text.lstrip().startswith(b"{"):
        return TrustBundle(trust_domain, _key_set_roots(text))
    if b"-----BEGIN" not in text:
        raise CertificateError("it is neither PEM certificates nor a JSON Web Key Set")
    return read_pem_bundle(trust_domain, text)


def read_pem_bundle(trust_domain: str, pem: bytes) -> TrustBundle:
    current, *rest = ANY_RETIRED_HEADING.split(pem)
    roots, retired = _pem_roots(current), _pem_roots(b"".join(rest))
    if not set(roots).isdisjoint(retired):
        raise CertificateError("a root is both trusted and retired")
    return TrustBundle(trust_domain, roots, retired)


def to_pem(certificates: Iterable[x509.Certificate]) -> str:
    return b"".join(certificate.public_bytes(Encoding.PEM) for certificate in certificates).decode()


def to_pem_bundle(bundle: TrustBundle) -> str:
    """Write the roots, then the retired ones. Other software ignores the heading between them, and would trust both."""
    return to_pem(bundle.roots) + (f"{RETIRED_HEADING.decode()}\n{to_pem(bundle.retired)}" if bundle.retired else "")


def to_key_set(roots: Iterable[x509.Certificate], sequence: int) -> dict[str, object]:
    keys = [
        {"use": _SVID_USE, **_public_key(root), "x5c": [base64.b64encode(root.public_bytes(Encoding.DER)).decode()]}
        for root in roots
    ]
    return {"keys": keys, "spiffe_sequence": sequence, "spiffe_refresh_hint": _REFRESH_HINT}


def _public_key(root: x509.Certificate) -> dict[str, str]:
    """A root's key as JWK fields (RFC 7518 and 8037). EC coordinates keep leading zeros, and RSA numbers do not."""
    key = root.public_key()
    match key:
        case ec.EllipticCurvePublicKey() if key.curve.name in _CURVES:
            point = key.public_numbers()
            x, y = (_number(coordinate, key.key_size) for coordinate in (point.x, point.y))
            return {"kty": "EC", "crv": _CURVES[key.curve.name], "x": x, "y": y}
        case rsa.RSAPublicKey():
            numbers = key.public_numbers()
            n, e = (_number(number, number.bit_length()) for number in (numbers.n, numbers.e))
            return {"kty": "RSA", "n": n, "e": e}
        case ed25519.Ed25519PublicKey():
            return {"kty": "OKP", "crv": "Ed25519", "x": _base64url(key.public_bytes_raw())}
    raise CertificateError("a root has a kind of key that a JSON Web Key cannot hold")


def _number(number: int, bits: int) -> str:
    return _base64url(number.to_bytes((bits + 7) // 8))


def _base64url(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def _pem_roots(pem: bytes) -> tuple[x509.Certificate, ...]:
    """Parse strictly. A root that was silently skipped, as in a truncated file, would count as revoked."""
    if pem.count(b"-----BEGIN") != pem.count(b"-----END"):
        raise CertificateError("it ends in the middle of a PEM block")
    try:
        roots = x509.load_pem_x509_certificates(pem) if _COMMENT.sub(b"", pem).strip() else []
    except (ValueError, x509.InvalidVersion):
        raise CertificateError("one of its roots is not PEM") from None
    if len(roots) != pem.count(b"CERTIFICATE-----") // 2:  # cryptography skips kinds such as TRUSTED CERTIFICATE
        raise CertificateError("one of its roots is not a plain PEM certificate")
    return _authorities(roots)


def _key_set_roots(text: bytes) -> tuple[x509.Certificate, ...]:
    """As the SPIFFE standard requires, ignore keys of other uses and types, and all but a key's first certificate."""
    try:
        keys = msgspec.json.decode(text, type=_KeySet).keys
    except (ValueError, RecursionError) as error:
        raise CertificateError(f"it is no JSON Web Key Set: {error}") from None
    if any("d" in key for key in keys):  # the private part of a JSON Web Key
        raise CertificateError(_HOLDS_PRIVATE_KEY)
    chains = (key.get("x5c") for key in keys if key.get("use") == _SVID_USE and key.get("kty") in _KEY_TYPES)
    encoded_roots = [chain[0] for chain in chains if isinstance(chain, list) and chain]
    try:
        return _authorities([x509.load_der_x509_certificate(base64.b64decode(root)) for root in encoded_roots])
    except (ValueError, TypeError, x509.InvalidVersion):
        raise CertificateError("the x5c of one of its keys is not a certificate") from None


def _authorities(roots: list[x509.Certificate]) -> tuple[x509.Certificate, ...]:
    """cryptography decodes a field only when it is used. This uses those that would otherwise crash a later reader."""
    try:
        if all(is_authority(root) and root.not_valid_before_utc and root.not_valid_after_utc for root in roots):
            return tuple(roots)
    except (ValueError, x509.DuplicateExtension, x509.UnsupportedGeneralNameType):
        raise CertificateError("one of its roots has malformed extensions or dates") from None
    raise CertificateError("one of its roots is not allowed to sign others")
