"""Trust bundles as they pass between trust domains: PEM, or SPIFFE's JSON Web Key Set."""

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
# However it is typed, since a heading that went unnoticed would leave its roots trusted.
ANY_RETIRED_HEADING = re.compile(rb"#+[ \t]*retired(?:(?!-----)[^\r\n])*", re.IGNORECASE)
_SVID_USE = "x509-svid"
_KEY_TYPES = ("EC", "RSA", "OKP")
_CURVES = {"secp256r1": "P-256", "secp384r1": "P-384", "secp521r1": "P-521"}
_REFRESH_HINT = 300  # seconds, which is also what the standard has a reader assume
_COMMENT = re.compile(rb"#[^\r\n]*")
_DISCLOSED = "it holds a private key, which must now count as disclosed"


class _KeySet(msgspec.Struct):
    keys: list[dict[str, object]]


def read_bundle(trust_domain: str, text: bytes) -> TrustBundle:
    """In either form. It may hold no root, and then vouches for no one."""
    if b"PRIVATE KEY" in text:
        raise CertificateError(_DISCLOSED)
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
    return b"".join(each.public_bytes(Encoding.PEM) for each in certificates).decode()


def to_pem_bundle(bundle: TrustBundle) -> str:
    """Other software takes the heading for a comment, and so trusts the retired roots."""
    return to_pem(bundle.roots) + (f"{RETIRED_HEADING.decode()}\n{to_pem(bundle.retired)}" if bundle.retired else "")


def to_key_set(roots: Iterable[x509.Certificate], sequence: int) -> dict[str, object]:
    keys = [
        {"use": _SVID_USE, **_public_key(root), "x5c": [base64.b64encode(root.public_bytes(Encoding.DER)).decode()]}
        for root in roots
    ]
    return {"keys": keys, "spiffe_sequence": sequence, "spiffe_refresh_hint": _REFRESH_HINT}


def _public_key(root: x509.Certificate) -> dict[str, str]:
    """As RFC 7518 and RFC 8037 write it. A coordinate keeps its leading zeros, and an RSA number does not."""
    match key := root.public_key():
        case ec.EllipticCurvePublicKey() if key.curve.name in _CURVES:
            point = key.public_numbers()
            x, y = (_number(each, key.key_size) for each in (point.x, point.y))
            return {"kty": "EC", "crv": _CURVES[key.curve.name], "x": x, "y": y}
        case rsa.RSAPublicKey():
            numbers = key.public_numbers()
            n, e = (_number(each, each.bit_length()) for each in (numbers.n, numbers.e))
            return {"kty": "RSA", "n": n, "e": e}
        case ed25519.Ed25519PublicKey():
            return {"kty": "OKP", "crv": "Ed25519", "x": _base64url(key.public_bytes_raw())}
    raise CertificateError("a root has a kind of key that a JSON Web Key cannot hold")


def _number(number: int, bits: int) -> str:
    return _base64url(number.to_bytes((bits + 7) // 8))


def _base64url(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def _pem_roots(pem: bytes) -> tuple[x509.Certificate, ...]:
    """A file that is cut short must not pass for one from which a root was removed."""
    if pem.count(b"-----BEGIN") != pem.count(b"-----END"):
        raise CertificateError("it ends in the middle of a PEM block")
    try:
        roots = x509.load_pem_x509_certificates(pem) if _COMMENT.sub(b"", pem).strip() else []
    except (ValueError, x509.InvalidVersion):
        raise CertificateError("one of its roots is not PEM") from None
    if len(roots) != pem.count(b"CERTIFICATE-----") // 2:  # the library passes over those that it does not know
        raise CertificateError("one of its roots is not a plain PEM certificate")
    return _authorities(roots)


def _key_set_roots(text: bytes) -> tuple[x509.Certificate, ...]:
    """The standard has a reader ignore keys of other uses and types, and all but the first of a key's certificates."""
    try:
        keys = msgspec.json.decode(text, type=_KeySet).keys
    except (ValueError, RecursionError) as error:
        raise CertificateError(f"it is no JSON Web Key Set: {error}") from None
    if any("d" in key for key in keys):
        raise CertificateError(_DISCLOSED)
    chains = (key.get("x5c") for key in keys if key.get("use") == _SVID_USE and key.get("kty") in _KEY_TYPES)
    firsts = [chain[0] for chain in chains if isinstance(chain, list) and chain]
    try:
        return _authorities([x509.load_der_x509_certificate(base64.b64decode(each)) for each in firsts])
    except (ValueError, TypeError, x509.InvalidVersion):
        raise CertificateError("the x5c of one of its keys is no certificate") from None


def _authorities(roots: list[x509.Certificate]) -> tuple[x509.Certificate, ...]:
    try:
        if all(map(is_authority, roots)):
            return tuple(roots)
    except (ValueError, x509.DuplicateExtension, x509.UnsupportedGeneralNameType):
        raise CertificateError("one of its roots has malformed extensions") from None
    raise CertificateError("one of its roots is not allowed to sign others")
