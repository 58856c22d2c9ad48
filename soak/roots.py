"""The lab's CA file through a run. Its keys stay in memory."""

from cryptography.hazmat.primitives.serialization import Encoding

from identity.authority import CertificateAuthority
from identity.bundle_text import RETIRED_HEADING
from soak.cluster import TRUST_DOMAIN


class Roots:
    def __init__(self) -> None:
        self._signing = CertificateAuthority.generate(TRUST_DOMAIN)
        self._beside: list[CertificateAuthority] = []
        self._retired: list[CertificateAuthority] = []

    def trust_another(self) -> None:
        self._beside = [CertificateAuthority.generate(TRUST_DOMAIN)]

    def sign_with_the_other(self) -> None:
        [self._signing], self._beside = self._beside, [self._signing]

    def retire_the_other(self) -> None:
        self._retired, self._beside = [*self._retired, *self._beside], []

    def to_pem(self) -> bytes:
        retired = RETIRED_HEADING + b"\n" + _certificates(self._retired)
        return self._signing.to_pem() + _certificates(self._beside) + retired


def _certificates(authorities: list[CertificateAuthority]) -> bytes:
    return b"".join(root.public_bytes(Encoding.PEM) for each in authorities for root in each.bundle.roots)
