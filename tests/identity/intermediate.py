"""A company's CA, which knows nothing of SPIFFE."""

from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import rsa


def users_intermediate(ca=True):
    """The certificate, key and root of a Secret as cert-manager writes it."""
    root_key, key = (rsa.generate_private_key(65537, 2048) for _ in range(2))
    root_name, now = x509.Name.from_rfc4514_string("CN=root"), datetime.now(UTC)

    def certificate(name, subject_key, signs):
        valid = now - timedelta(days=1), now + timedelta(days=1)
        builder = x509.CertificateBuilder(
            root_name, name, subject_key.public_key(), x509.random_serial_number(), *valid
        )
        builder = builder.add_extension(x509.BasicConstraints(signs, None), True)
        return builder.sign(root_key, hashes.SHA256()).public_bytes(pem.Encoding.PEM)

    secret = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.TraditionalOpenSSL, pem.NoEncryption())
    return (
        certificate(x509.Name.from_rfc4514_string("CN=mesh"), key, ca),
        secret,
        certificate(root_name, root_key, True),
    )
