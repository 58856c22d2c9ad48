"""A sidecar's cluster model, which lets it use the same `decide` and the same proxy as an agent.

The model has one made-up pod, which stands for the sidecar's own network namespace. It knows no other pod, so every
peer is federated: it is known by its certificate, and is reached by HBONE. That includes the peers of the sidecar's own
trust domain, for which the model has a made-up TrustDomain.
"""

from collections.abc import Iterator
from typing import NamedTuple

from cryptography import x509
from msgspec.structs import replace

from identity.bundle import TrustBundle
from identity.spiffe import SpiffeID
from identity.svid import CertificateError, named_identity
from identity.tls import Credentials
from policy.addresses import Address, AddressSet
from policy.cluster import Cluster
from policy.events import Change, Deleted
from policy.objects import NAMESPACE_NAME_LABEL, NO_ACCOUNT, STATIC_ACCOUNT, Namespace, Pod, Ref, TrustDomain
from policy.peers import Nodes, Pods, ServiceEndpoints
from policy.ports import NamedPort
from policy.readers.field import FieldPath
from policy.rules import Policy
from watchword.errors import WatchwordError
from watchword.sidecar.settings import SidecarSettings
from watchword.sources.files import BadFilesError, FileFinding, Manifests

NAME = "sidecar"  # of the pod, and of its node
_NAME_FIELD = ("metadata", "name")


class LoadedManifests(NamedTuple):
    """The objects that a sidecar uses from its manifests, and the warnings about them."""

    objects: dict[Ref, Policy | TrustDomain]
    warnings: list[FileFinding]


class SidecarModel:
    """Builds the cluster model, and keeps it equal to the manifests and the trust bundle."""

    def __init__(self, settings: SidecarSettings, identity: SpiffeID, addresses: tuple[Address, ...]) -> None:
        self._settings = settings
        self._identity = identity
        # Every root that a foreign TrustDomain has ever listed. Deleting that domain must not make its roots ours.
        self._foreign_roots: set[x509.Certificate] = set()
        self._applied: set[Ref] = set()
        name, account = identity.service_account or (settings.namespace or "default", NO_ACCOUNT)
        account = NO_ACCOUNT if account == STATIC_ACCOUNT else account  # a static pod cannot be enrolled
        self.pod = Pod(Ref("Pod", name, NAME), "", {}, account, NAME, addresses)
        namespace = Namespace(Ref("Namespace", "", name), {NAMESPACE_NAME_LABEL: name}, settings.mesh)
        self.cluster = Cluster([namespace, self.pod], identity.trust_domain, sole_identity=identity)

    def read_manifests(self) -> LoadedManifests:
        """Read and check the manifests, without applying them. Blocks."""
        manifests = Manifests(self._settings.manifests, self._settings.namespace or self.pod.ref.namespace)
        found = [obj for obj, _ in manifests.whole_state()]
        objects = {obj.ref: obj for obj in found if isinstance(obj, Policy | TrustDomain)}
        if not objects:
            raise WatchwordError("the manifests hold no policy and no TrustDomain, so nothing was changed")
        if self._own_domain in objects:
            message = "is this sidecar's own trust domain; give its roots with --bundle and its networks with --network"
            raise BadFilesError([replace(manifests.warning_at(self._own_domain, _NAME_FIELD, message), warning=False)])
        warnings = (manifests.warning_at(obj.ref, *warning) for obj in found for warning in self._warnings_about(obj))
        return LoadedManifests(objects, [*manifests.warnings, *warnings])

    def apply(self, orders: LoadedManifests, credentials: Credentials) -> Change:
        """Replace the model's policies and TrustDomains with those in the manifests, `orders`."""
        domains = [obj for obj in orders.objects.values() if isinstance(obj, TrustDomain)]
        for domain in domains:
            self._foreign_roots.update(domain.bundle.roots, domain.bundle.retired)
        domains.append(
            TrustDomain(self._own_domain, self.own_bundle(credentials), AddressSet.of(self._settings.networks))
        )
        # The sidecar's own addresses usually lie in one of these networks, but must not count as a peer's.
        own = AddressSet.of(self.pod.addresses)
        objects = orders.objects | {domain.ref: replace(domain, networks=domain.networks - own) for domain in domains}
        gone, self._applied = self._applied - objects.keys(), set(objects)
        return self.cluster.apply_all([*map(Deleted, gone), *objects.values()])

    def own_bundle(self, credentials: Credentials) -> TrustBundle:
        """The trust bundle of the sidecar's own domain: the bundle file without any other domain's roots.

        spiffe-helper can be told to add those to the file, and they must not be able to sign for this domain.
        """
        roots = (root for root in credentials.bundle.roots if root == credentials.root or not self._is_foreign(root))
        return replace(credentials.bundle, roots=tuple(roots))

    def _is_foreign(self, root: x509.Certificate) -> bool:
        try:
            return named_identity(root).trust_domain != self._identity.trust_domain
        except CertificateError:
            return root in self._foreign_roots

    @property
    def _own_domain(self) -> Ref:
        return Ref("TrustDomain", "", self._identity.trust_domain)

    def _warnings_about(self, found: object) -> Iterator[tuple[FieldPath, str]]:
        if isinstance(found, Policy):
            rules = (*found.ingress, *found.egress)
            peers = (peer for rule in rules for peer in (*rule.peers, *rule.exceptions))
            if not found.subject.matches(self.cluster.endpoint(self.pod.addresses[0])):
                account = "no ServiceAccount" if self.pod.service_account == NO_ACCOUNT else self.pod.service_account
                place = f"in namespace {self.pod.ref.namespace}, with no labels"
                yield _NAME_FIELD, f"does not select this sidecar, which runs as {account} {place}"
                return
            if found.has_domain_names:
                yield _NAME_FIELD, "allows DNS names, and a sidecar learns none, so they open nothing; name CIDRs"
            if any(isinstance(peer, Pods | Nodes | ServiceEndpoints) for peer in peers):
                yield _NAME_FIELD, "names pods, nodes or Services, and a sidecar knows none; name identities or CIDRs"
            elif any(isinstance(port, NamedPort) for rule in rules for port in rule.ports or ()):
                yield _NAME_FIELD, "names a port, and a sidecar knows no port's name; give its number"
        elif not isinstance(found, TrustDomain):
            yield ("kind",), "is ignored, since a sidecar reads only policies and TrustDomains"
