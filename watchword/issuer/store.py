"""The CA in its Secret, and its roots in the ConfigMap that the agents follow."""

import base64

import structlog
from cryptography.hazmat.primitives.serialization import Encoding

from identity.authority import CertificateAuthority
from identity.svid import CertificateError
from watchword.kube import names
from watchword.kube.api import Api, Json
from watchword.kube.resources import CONFIG_MAPS, SECRETS

# As cert-manager writes them: the signing certificate and its chain, its key, and the root.
_KEYS = ("tls.crt", "tls.key", "ca.crt")

log = structlog.get_logger()


class Store:
    def __init__(self, api: Api, namespace: str, trust_domain: str, users_secret: str | None) -> None:
        self._api = api
        self._namespace = namespace
        self._trust_domain = trust_domain
        self._users_secret = users_secret

    async def load(self) -> CertificateAuthority:
        """The CA as it is now, with its roots published. Raises CertificateError or ApiError."""
        name = self._users_secret or names.CA_SECRET
        published = await self._api.find(CONFIG_MAPS.path(self._namespace, names.TRUST_BUNDLE))
        secret = await self._api.find(SECRETS.path(self._namespace, name)) or await self._create(published)
        chain, key, roots = (base64.b64decode(secret.get("data", {}).get(each, "")) for each in _KEYS)
        try:
            authority = CertificateAuthority.from_parts(self._trust_domain, chain, key, roots)
        except CertificateError as error:
            raise CertificateError(f"Secret {name} cannot be used as the CA: {error}") from None
        await self._publish(authority, published)
        return authority

    async def _create(self, published: Json | None) -> Json:
        if self._users_secret:
            raise CertificateError(f"there is no Secret {self._users_secret} in namespace {self._namespace}")
        if published:
            raise CertificateError(
                f"Secret {names.CA_SECRET} has gone, and agents still trust its root. Restore it, or delete"
                f" ConfigMap {names.TRUST_BUNDLE} to start again with a new root"
            )
        parts = CertificateAuthority.generate(self._trust_domain).to_parts()
        data = {key: base64.b64encode(part).decode() for key, part in zip(_KEYS, parts, strict=True)}
        secret = {"metadata": {"name": names.CA_SECRET}, "type": "kubernetes.io/tls", "data": data}
        created = await self._api.call("POST", SECRETS.path(self._namespace), secret)
        log.info("root created", secret=names.CA_SECRET)
        return created

    async def _publish(self, authority: CertificateAuthority, published: Json | None) -> None:
        roots = b"".join(root.public_bytes(Encoding.PEM) for root in authority.bundle.roots)
        data = {names.TRUST_BUNDLE_KEY: roots.decode()}
        if published is None:
            bundle = {"metadata": {"name": names.TRUST_BUNDLE}, "data": data}
            await self._api.call("POST", CONFIG_MAPS.path(self._namespace), bundle)
        elif published.get("data") != data:
            await self._api.call(
                "PUT", CONFIG_MAPS.path(self._namespace, names.TRUST_BUNDLE), published | {"data": data}
            )
