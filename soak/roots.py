"""The lab's CA file through a run. Its keys stay in memory."""

from identity.authority import CertificateAuthority
from identity.bundle_text import RETIRED_HEADING, to_pem
from soak.cluster import TRUST_DOMAIN


class Roots:
    def __init__(self, trust_domain: str = TRUST_DOMAIN) -> None:
        self.signing = CertificateAuthority.generate(trust_domain)
        self._beside: list[CertificateAuthority] = []
        self._retired: list[CertificateAuthority] = []

    def trust_another(self) -> None:
        self._beside = [CertificateAuthority.generate(self.signing.bundle.trust_domain)]

    def sign_with_the_other(self) -> None:
        [self.signing], self._beside = self._beside, [self.signing]

    def retire_the_other(self) -> None:
        self._retired, self._beside = [*self._retired, *self._beside], []

    def forget_the_retired(self) -> None:
        self._retired = []

    def to_pem(self) -> bytes:
        return self.signing.to_pem() + self._others()

    def bundle(self) -> str:
        """With no key, for other trust domains."""
        return (_certificates([self.signing]) + self._others()).decode()

    def _others(self) -> bytes:
        return _certificates(self._beside) + RETIRED_HEADING + b"\n" + _certificates(self._retired)


def _certificates(authorities: list[CertificateAuthority]) -> bytes:
    return to_pem(root for each in authorities for root in each.bundle.roots).encode()
