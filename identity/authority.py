"""A certificate authority that issues X.509-SVIDs."""

from datetime import UTC, datetime, timedelta
from typing import Self

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from identity.bundle import TrustBundle
from identity.spiffe import SpiffeID
from identity.svid import CertificateError, is_authority, named_identity

ROOT_LIFETIME = timedelta(days=3650)
LEAF_LIFETIME = timedelta(hours=24)
# Certificates start this early, so that a peer whose clock is behind accepts a new one.
CLOCK_ALLOWANCE = timedelta(minutes=5)


def generate_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


class CertificateAuthority:
    def __init__(self, root: x509.Certificate, key: ec.EllipticCurvePrivateKey) -> None:
        identity = named_identity(root)
        if identity.path or not is_authority(root):
            raise CertificateError(f"the certificate of {identity} is not the root of a trust domain")
        if root.public_key() != key.public_key():
            raise CertificateError("the CA's key does not belong to its certificate")
        self._root = root
        self._key = key
        self.bundle = TrustBundle(identity.trust_domain, (root,))

    @classmethod
    def generate(cls, trust_domain: str) -> Self:
        key = generate_key()
        name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "Watchword root")])
        now = datetime.now(UTC)
        root = (
            _certificate(key.public_key(), now, now + ROOT_LIFETIME, signs_certificates=True)
            .subject_name(name)
            .issuer_name(name)
            .add_extension(_alternative_name(SpiffeID(trust_domain)), critical=False)
            .sign(key, hashes.SHA256())
        )
        return cls(root, key)

    @classmethod
    def from_pem(cls, pem: bytes) -> Self:
        try:
            root = x509.load_pem_x509_certificate(pem)
            key = serialization.load_pem_private_key(pem, password=None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            raise CertificateError("a CA is a PEM certificate and its unencrypted PEM key, in one file") from None
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise CertificateError("the CA's key must be an elliptic-curve key")
        return cls(root, key)

    def to_pem(self) -> bytes:
        """The root and its private key."""
        return self._root.public_bytes(serialization.Encoding.PEM) + self._key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )

    def issue(
        self,
        identity: SpiffeID,
        key: ec.EllipticCurvePublicKey,
        lifetime: timedelta = LEAF_LIFETIME,
        now: datetime | None = None,
    ) -> x509.Certificate:
        now = now or datetime.now(UTC)
        root_expiry = self._root.not_valid_after_utc
        if identity.trust_domain != self.bundle.trust_domain or not identity.path:
            raise CertificateError(f"{identity} is not a workload of {self.bundle.trust_domain}")
        if root_expiry <= now:
            raise CertificateError(f"the CA's root expired at {root_expiry.isoformat()}")
        usages = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        return (
            _certificate(key, now, min(now + lifetime, root_expiry), signs_certificates=False)
            .subject_name(x509.Name([]))
            .issuer_name(self._root.subject)
            .add_extension(_alternative_name(identity), critical=True)  # critical, as there is no subject
            .add_extension(x509.ExtendedKeyUsage(usages), critical=False)
            .add_extension(self._key_identifier(), critical=False)
            .sign(self._key, hashes.SHA256())
        )

    def _key_identifier(self) -> x509.AuthorityKeyIdentifier:
        for extension in self._root.extensions:
            if isinstance(extension.value, x509.SubjectKeyIdentifier):
                return x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(extension.value)
        return x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())


def _alternative_name(identity: SpiffeID) -> x509.SubjectAlternativeName:
    return x509.SubjectAlternativeName([x509.UniformResourceIdentifier(str(identity))])


def _certificate(
    key: ec.EllipticCurvePublicKey, now: datetime, expiry: datetime, *, signs_certificates: bool
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=not signs_certificates,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - CLOCK_ALLOWANCE)
        .not_valid_after(expiry)
        .add_extension(x509.BasicConstraints(ca=signs_certificates, path_length=None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )
