"""Reads whom Linkerd's authorizations and default policies admit."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from identity.spiffe import InvalidSpiffeIDError, SpiffeID
from policy.addresses import AddressSet
from policy.objects import Ref
from policy.readers.field import Field, quote
from watchword.analysis.importer.engines.fields import of_kind, read_address_set, read_embedded, texts
from watchword.analysis.importer.inventory import PRIVATE_NETWORKS, Inventory
from watchword.analysis.importer.model import Counterpart, PeerTest, Truth, all_of, always, any_of, has_certificate
from watchword.errors import WatchwordError
from watchword.sources.foreign import ForeignObject

ACCESS_POLICIES = (
    *("all-unauthenticated", "all-authenticated", "cluster-unauthenticated", "cluster-authenticated", "deny", "audit"),
)
ACCESS_CHOICES = {policy: policy for policy in ACCESS_POLICIES}


class LinkerdSettings(NamedTuple):
    """The values of Linkerd's installation that policies depend on. The defaults are its chart's."""

    namespace: str = "linkerd"
    trust_domain: str = "cluster.local"
    networks: AddressSet = PRIVATE_NETWORKS
    default_policy: str = ACCESS_POLICIES[0]


class Clients(NamedTuple):
    """Whom an authorization admits. With a doubt, it may be fewer."""

    test: PeerTest
    doubt: str = ""


def read_settings(objects: Sequence[ForeignObject], trust_domain: str) -> LinkerdSettings:
    """The settings in the ConfigMap linkerd-config, if that is in the input."""
    found = of_kind(objects, "ConfigMap")
    if len(found) > 1:
        raise WatchwordError(f"{found[0].ref} and {found[1].ref} both configure Linkerd; import from files with one")
    if not found:
        return LinkerdSettings(trust_domain=trust_domain)
    values = found[0].root["data"]["values"]
    values.value = read_embedded(values)
    listed = values["clusterNetworks"]
    networks = [Field(text.strip(), listed.path, values) for text in listed.text().split(",") if text]
    return LinkerdSettings(
        found[0].ref.namespace,
        values["identityTrustDomain"].text() or values["clusterDomain"].text() or LinkerdSettings().trust_domain,
        read_address_set(networks) if networks else PRIVATE_NETWORKS,
        values["proxy"]["defaultInboundPolicy"].choice(ACCESS_CHOICES, ACCESS_POLICIES[0]),
    )


def nobody(_: Counterpart) -> Truth:
    return Truth.NO


class ClientReader:
    """Reads the clients of each kind of authorization."""

    def __init__(self, objects: Sequence[ForeignObject], inventory: Inventory, settings: LinkerdSettings) -> None:
        self._inventory, self._settings = inventory, settings
        # An identity is SERVICE_ACCOUNT.NAMESPACE, followed by this.
        self._suffix = f".serviceaccount.identity.{settings.namespace}.{settings.trust_domain}"
        self._authentications = {
            found.ref: self._mesh_tls(found) for found in of_kind(objects, "MeshTLSAuthentication")
        }
        for found in of_kind(objects, "NetworkAuthentication"):
            networks = found.spec.mapping("networks")["networks"].required("a list of networks")
            self._authentications[found.ref] = self._networks(networks)

    def of_access_policy(self, policy: str) -> PeerTest:
        if policy == "deny":
            return nobody
        tests = [self._inventory.within(self._settings.networks)] if policy.startswith("cluster-") else [always]
        return all_of([*tests, has_certificate] if policy.endswith("-authenticated") else tests)

    def of_server_authorization(self, found: ForeignObject) -> Clients:
        client = found.spec["client"].required("the clients to admit").mapping("networks", "unauthenticated", "meshTLS")
        listed = client["networks"]
        networks = self._networks(listed) if listed.value else self._inventory.within(self._settings.networks)
        if client["unauthenticated"].boolean():
            return Clients(networks)
        tls = client["meshTLS"].required("meshTLS, or unauthenticated: true")
        tls.mapping("unauthenticatedTLS", "identities", "serviceAccounts")
        if tls["unauthenticatedTLS"].boolean():  # a client may use TLS with no certificate, which Watchword has not
            return Clients(all_of([networks, lambda peer: Truth.YES if peer.mtls else Truth.MAYBE]))
        accounts = [self._account(entry, found.ref.namespace) for entry in tls["serviceAccounts"].items()]
        return Clients(all_of([networks, any_of([*accounts, *self._identities(tls["identities"])])]))

    def of_authorization_policy(self, found: ForeignObject) -> Clients:
        """A client must meet every required authentication. With an empty list, anyone does."""
        references = found.spec["requiredAuthenticationRefs"].required("a list, which may be empty").items()
        tests: list[PeerTest] = [always]
        kinds = []
        for reference in references:
            kind = reference.mapping("group", "kind", "name", "namespace")["kind"].required("its kind").text()
            kinds.append(kind == "NetworkAuthentication")
            if kind == "ServiceAccount":
                tests.append(self._account(reference, found.ref.namespace))
                continue
            namespace, name = reference["namespace"].text() or found.ref.namespace, reference["name"].text()
            ref = Ref(kind, namespace, name)
            if ref not in self._authentications:
                return Clients(nobody, f"requires {quote(f'{kind} {ref}')}, which is not in the input")
            tests.append(self._authentications[ref])
        if len(set(kinds)) < len(kinds):
            return Clients(nobody, "requires two identities or two networks, which Linkerd refuses")
        return Clients(all_of(tests))

    def _mesh_tls(self, found: ForeignObject) -> PeerTest:
        spec = found.spec.mapping("identities", "identityRefs")
        tests = self._identities(spec["identities"])
        for reference in spec["identityRefs"].items():
            kinds = {"ServiceAccount": True, "Namespace": False}
            if reference["kind"].required("ServiceAccount or Namespace").choice(kinds, True):
                tests.append(self._account(reference, found.ref.namespace))
            else:
                tests.append(self._local(reference["name"].required("its name").text(), None))
        return any_of(tests)

    def _networks(self, field: Field) -> PeerTest:
        sets = []
        for entry in field.items():
            cidr = entry.mapping("cidr", "except")["cidr"].required("a CIDR")
            sets.append(read_address_set([cidr]) - read_address_set(entry["except"].items()))
        return self._inventory.within(AddressSet.union(sets))

    def _account(self, reference: Field, default_namespace: str) -> PeerTest:
        reference.mapping("group", "kind", "name", "namespace")
        name = reference["name"].required("its name").text()
        return self._local(reference["namespace"].text() or default_namespace, name)

    def _local(self, namespace: str, account: str | None) -> PeerTest:
        self._inventory.mention(namespace, account)

        def test(peer: Counterpart) -> Truth:
            pod = peer.pod if peer.mtls else None
            return Truth.of(pod and pod.namespace == namespace and account in (None, pod.account))

        return test

    def _identities(self, field: Field) -> list[PeerTest]:
        return list(map(self._identity, texts(field)))

    def _identity(self, pattern: str) -> PeerTest:
        """A pattern is an identity, or * followed by the last labels of some."""
        if pattern == "*":
            return has_certificate
        if pattern.startswith("*.") and self._suffix.endswith(pattern[1:]):
            return lambda peer: Truth.of(peer.pod and peer.mtls)
        if pattern.endswith(self._suffix):
            account, _, namespace = pattern.removesuffix(self._suffix).rpartition(".")
            if "*" not in account or account == "*":
                return self._local(namespace, None if account == "*" else account)
        with suppress(InvalidSpiffeIDError):
            identity = SpiffeID.parse(pattern)
            if identity.trust_domain != self._inventory.trust_domain and identity.path:
                self._inventory.mention_foreign(identity)
                return lambda peer: Truth.of((peer.trust_domain, peer.path) == (identity.trust_domain, identity.path))
        # It is another mesh's, or this mesh's settings are not those that were assumed.
        return lambda peer: Truth.MAYBE if peer.foreign else Truth.NO
