"""What a rule can name as its peer, and a policy as its subject."""

from enum import Enum

from msgspec import Struct

from identity.spiffe import SpiffeID
from policy.addresses import AddressSet
from policy.flow import Endpoint
from policy.objects import NO_ACCOUNT, Ref
from policy.selectors import EVERYTHING, Selector


class Pods(Struct, frozen=True):
    """Pods, by their labels and their namespace's name and labels. All must match."""

    namespace: str | None = None  # None: any
    namespaces: Selector = EVERYTHING
    pods: Selector = EVERYTHING

    def matches(self, end: Endpoint) -> bool:
        return end.pod is not None and self.matches_namespace(end) and self.pods.matches(end.pod.labels)

    def matches_namespace(self, end: Endpoint) -> bool:
        return (
            end.pod is not None
            and self.namespace in (None, end.pod.ref.namespace)
            and self.namespaces.matches(end.namespace_labels)
        )


class Nodes(Struct, frozen=True):
    """Nodes, by their labels. This includes their hostNetwork pods."""

    selector: Selector = EVERYTHING
    listed_only: bool = False  # never match an address that a node only claims. An admin policy's `nodes` sets this

    def matches(self, end: Endpoint) -> bool:
        if end.claimed_by:
            return not (self.listed_only or self.selector.requirements)
        return end.node is not None and self.selector.matches(end.node.labels)


class LocalIdentities(Struct, frozen=True):
    """The pods of a ServiceAccount, or of a whole namespace, in the local trust domain."""

    namespace: str
    service_account: str | None = None  # None: all in the namespace

    def matches(self, end: Endpoint) -> bool:
        return (
            end.pod is not None
            and end.pod.ref.namespace == self.namespace
            and self.service_account in (None, end.pod.service_account)
        )

    def matches_namespace(self, end: Endpoint) -> bool:
        return end.pod is not None and end.pod.ref.namespace == self.namespace

    def names(self, identity: SpiffeID, local_domain: str) -> bool:
        """Like `matches`, for a peer that has no pod here and is known by its certificate, as between two sidecars."""
        account = identity.service_account
        if identity.trust_domain != local_domain or account is None:
            return False
        return account[0] == self.namespace and self.service_account in (None, account[1])

    def example(self, local_domain: str) -> SpiffeID:
        """An identity that this names, and that no narrower peer does."""
        return SpiffeID.of_service_account(local_domain, self.namespace, self.service_account or NO_ACCOUNT)


class Identity(Struct, frozen=True):
    """One SPIFFE ID, local or federated."""

    id: SpiffeID

    def matches(self, end: Endpoint) -> bool:
        return end.identity == self.id


class TrustDomainPeer(Struct, frozen=True):
    """Every identity in a trust domain, local or federated."""

    name: str

    def matches(self, end: Endpoint) -> bool:
        return end.identity is not None and end.identity.trust_domain == self.name


class Networks(Struct, frozen=True):
    """Peers by their addresses."""

    addresses: AddressSet
    anonymous_only: bool = False  # never match a peer that has an identity. An identity policy's `cidr` sets this

    def matches(self, end: Endpoint) -> bool:
        return end.address in self.addresses and not (self.anonymous_only and end.identity)


class ServiceEndpoints(Struct, frozen=True):
    """The endpoints of a Service, on their target ports."""

    service: Ref


class DomainName(Struct, frozen=True):
    """The addresses outside the cluster that the subject has looked up under a name. It is for egress Allow rules."""

    pattern: str  # in lower case, with no final dot. `*.` at its start stands for one or more whole labels

    def matches(self, end: Endpoint) -> bool:
        return any(map(self.matches_name, end.names))

    def matches_name(self, name: str) -> bool:
        return name.endswith(self.pattern[1:]) if self.pattern.startswith("*.") else name == self.pattern


class Group(Enum):
    """The built-in groups of peers. `group: Nodes` is not here, because it is read as `Nodes()`."""

    ANONYMOUS = "Anonymous"  # any peer with no identity, such as a node or an outside address
    PLAINTEXT = "Plaintext"  # any TCP connection that is not under mTLS, whoever the peer is
    ANYONE = "Anyone"


ByIdentity = LocalIdentities | Identity | TrustDomainPeer
ByOwner = Pods | Nodes | ByIdentity  # these go by who has an address, so the node table keeps them in member sets
Peer = ByOwner | Networks | ServiceEndpoints | DomainName | Group
