"""Istio's mesh-wide settings, and how its rules match identities."""

import functools
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from identity.spiffe import DEFAULT_TRUST_DOMAIN, InvalidSpiffeIDError, SpiffeID
from policy.objects import NO_ACCOUNT
from policy.readers.field import Field
from watchword.analysis.importer.engines.fields import egress_limit, of_kind, read_embedded, texts
from watchword.analysis.importer.inventory import Inventory
from watchword.analysis.importer.model import (
    Counterpart,
    PeerTest,
    Truth,
    all_of,
    any_of,
    has_certificate,
    perhaps,
)
from watchword.errors import WatchwordError
from watchword.sources.files import FileFinding
from watchword.sources.foreign import ForeignObject

_DEFAULT_ROOT_NAMESPACE = "istio-system"
_ACCOUNT_PATH = re.compile(r"/ns/([^/*]+)/(?:sa/([^/*]+)$)?")


class IstioSettings(NamedTuple):
    """The parts of the mesh config that policies depend on."""

    root_namespace: str  # its policies apply to the whole mesh
    trust_domain: str
    aliases: tuple[str, ...]
    assumed: bool = False  # the input has no mesh config


def read_settings(objects: Iterable[ForeignObject], trust_domain: str, root_namespace: str | None) -> IstioSettings:
    """The settings in Istio's ConfigMaps and IstioOperators. `root_namespace` overrides them."""
    settings: dict[IstioSettings, ForeignObject] = {}
    for found in of_kind(objects, "ConfigMap", "IstioOperator"):
        field = _mesh_config(found)
        # Istio's charts make the namespace that it is installed in the root namespace.
        root = field["rootNamespace"].text() or found.spec["namespace"].text() or _DEFAULT_ROOT_NAMESPACE
        aliases = tuple(sorted(texts(field["trustDomainAliases"])))
        settings[IstioSettings(root_namespace or root, field["trustDomain"].text(DEFAULT_TRUST_DOMAIN), aliases)] = (
            found
        )
    if len(settings) > 1:
        names = " and ".join(f"{found.ref.kind} {found.ref}" for found in settings.values())
        raise WatchwordError(f"{names} differ in Istio's root namespace or trust domains; import from files with one")
    return next(
        iter(settings), IstioSettings(root_namespace or _DEFAULT_ROOT_NAMESPACE, trust_domain, (), assumed=True)
    )


def egress_limits(objects: Iterable[ForeignObject]) -> Iterator[FileFinding]:
    """A finding for each setting under which sidecars refuse the destinations that Istio does not know."""
    for found in of_kind(objects, "ConfigMap", "IstioOperator", "Sidecar"):
        mode = (found.spec if found.ref.kind == "Sidecar" else _mesh_config(found))["outboundTrafficPolicy"]["mode"]
        if mode.value == "REGISTRY_ONLY":
            yield egress_limit(found, mode)


def _mesh_config(found: ForeignObject) -> Field:
    if found.ref.kind != "ConfigMap":
        return found.spec["meshConfig"].mapping()
    field = found.root["data"]["mesh"]
    field.value = read_embedded(field)
    return field


class IstioIdentities:
    """Tests for the values of `principals`, `namespaces`, `serviceAccounts` and `trustDomains`.

    None of them matches a connection that has no certificate.
    """

    def __init__(self, inventory: Inventory, settings: IstioSettings) -> None:
        # The trust domains that principals name, and that may be the mesh's own for all that the input shows.
        self.doubtful_domains: set[str] = set()
        self._inventory, self._assumed = inventory, settings.assumed
        self._domain = settings.trust_domain
        self._same_domains = list(dict.fromkeys((settings.trust_domain, *settings.aliases)))

    def principal(self, pattern: str) -> PeerTest:
        domain, _, path = pattern.partition("/")
        # In a whole principal, cluster.local and the aliases stand for the mesh's own trust domain and all its aliases.
        is_own = domain == DEFAULT_TRUST_DOMAIN or any(
            _matches(domain, same) or _matches(same, domain) for same in self._same_domains
        )
        patterns = [pattern]
        if pattern.count("/") == 4 and domain != "*" and is_own:
            patterns = [
                pattern if domain.startswith("*") and _matches(domain, same) else f"{same}/{path}"
                for same in self._same_domains
            ]
        for written in patterns:
            self._mention(written)
        tests: list[PeerTest] = [functools.partial(self._principal, written) for written in patterns]
        if path and self._may_be_own(domain):
            tests.append(all_of([perhaps, self.principal(f"{self._domain}/{path}")]))
        return all_of([has_certificate, any_of(tests)])

    def namespace(self, pattern: str) -> PeerTest:
        if "*" not in pattern:
            self._inventory.mention(pattern)
        # A sidecar lets a * stand for any text, even past the namespace's end. ztunnel matches only the name.
        parts = f"/ns/{pattern}/".split("*")

        def test(peer: Counterpart) -> Truth:
            namespace, account = _account_of(peer)
            if not peer.mtls or (namespace is None and peer.foreign and peer.path):
                return Truth.NO
            if namespace is None:
                if pattern == "*" and peer.pod:
                    return Truth.YES
                return Truth.MAYBE if ("*" in pattern if peer.pod else peer.trust_domain) else Truth.NO
            in_sidecar = _holds_in_order(f"/ns/{namespace}/sa/{account or NO_ACCOUNT}", parts)
            return Truth.of(in_sidecar) if in_sidecar == _matches(pattern, namespace) else Truth.MAYBE

        return test

    def service_account(self, value: str, default_namespace: str) -> PeerTest:
        namespace, _, account = value.partition("/") if "/" in value else (default_namespace, "", value)
        self._inventory.mention(namespace, account)

        def test(peer: Counterpart) -> Truth:
            if peer.trust_domain and not peer.path:
                return Truth.MAYBE
            return Truth.of(peer.mtls and _account_of(peer) == (namespace, account))

        return test

    def trust_domain(self, pattern: str) -> PeerTest:
        names = self._same_domains if pattern in self._same_domains else [pattern]
        for name in names:
            self._mention_foreign(name)
        may_be_own = self._may_be_own(pattern)

        def test(peer: Counterpart) -> Truth:
            if may_be_own and peer.pod and peer.mtls:
                return Truth.MAYBE
            domain = self._domain if peer.pod else peer.trust_domain
            if not peer.mtls or domain is None:
                return Truth.of(peer.mtls and pattern == "*")
            before, star, after = pattern.partition("*")
            return Truth.of(domain in names or (star and domain.startswith(before) and domain.endswith(after)))

        return test

    def _may_be_own(self, domain: str) -> bool:
        is_known = domain in (self._domain, DEFAULT_TRUST_DOMAIN) or self._inventory.foreign_domains.get(domain)
        if self._assumed and "*" not in domain and not is_known:
            self.doubtful_domains.add(domain)
        return domain in self.doubtful_domains

    def _principal(self, pattern: str, peer: Counterpart) -> Truth:
        stem, is_whole = self._stem(peer)
        if is_whole or pattern == "*":
            return Truth.of(_matches(pattern, stem))
        if "*" not in (pattern[:1], pattern[-1:]) or not (peer.pod or peer.trust_domain):
            return Truth.NO  # a principal that is named in full has a class of its own
        if pattern.startswith("*"):
            return Truth.NO if peer.pod and "/ns/" in pattern else Truth.MAYBE
        prefix = pattern[:-1]
        if stem.startswith(prefix):
            return Truth.YES
        is_named = peer.pod and peer.pod.namespace is None and _ACCOUNT_PATH.search(prefix)
        return Truth.MAYBE if prefix.startswith(stem) and not is_named else Truth.NO

    def _stem(self, peer: Counterpart) -> tuple[str, bool]:
        """As much of a peer's principal as is known, and whether that is all of it."""
        if peer.pod is None:
            return f"{peer.trust_domain or '_'}{peer.path or '/'}", peer.path is not None
        if peer.pod.namespace is None:
            return f"{self._domain}/ns/", False
        return f"{self._domain}/ns/{peer.pod.namespace}/sa/{peer.pod.account or ''}", peer.pod.account is not None

    def _mention(self, pattern: str) -> None:
        domain = pattern.partition("/")[0]
        named = _ACCOUNT_PATH.search(pattern)
        if named and (domain == self._domain or domain.startswith("*")):
            self._inventory.mention(*named.groups())
        elif not pattern.startswith("*"):
            self._mention_foreign(domain if "*" in pattern else pattern)

    def _mention_foreign(self, principal: str) -> None:
        if principal.partition("/")[0] != self._domain:
            with suppress(InvalidSpiffeIDError):  # then no certificate can have it
                self._inventory.mention_foreign(SpiffeID.parse(f"spiffe://{principal}"))


def read_values(field: Field) -> list[str]:
    """A list of patterns. Istio refuses an empty one, and it could be taken to match everything."""
    for item in field.items():
        if item.value == "":
            item.error("is empty; fill it in or remove it")
    return texts(field)


def _matches(pattern: str, text: str) -> bool:
    if pattern.startswith("*"):
        return text.endswith(pattern[1:])
    return text.startswith(pattern[:-1]) if pattern.endswith("*") else text == pattern


def _holds_in_order(text: str, parts: list[str]) -> bool:
    for part in parts:
        start = text.find(part)
        if start < 0:
            return False
        text = text[start + len(part) :]
    return True


def _account_of(peer: Counterpart) -> tuple[str | None, str | None]:
    if peer.pod:
        return peer.pod.namespace, peer.pod.account
    named = _ACCOUNT_PATH.search(peer.path or "")
    return (named[1], named[2]) if named else (None, None)
