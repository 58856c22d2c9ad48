"""The identities of foreign trust domains, grouped by how rules treat them.

A foreign domain can have any number of identities, and we never see a list of them. But rules treat alike all those
that they do not name. So it is enough to ask about each identity that a rule names, and about one more for all the
others. That one is the domain's own SPIFFE ID, which has no path, and is shown as `spiffe://DOMAIN/(other)`.

A TrustDomain with the local name is another cluster of the same mesh. There `serviceAccount` peers name identities too,
and a `namespace` peer adds one for the rest of its namespace, which is shown as `spiffe://DOMAIN/ns/NAME/sa/(other)`.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from identity.spiffe import SpiffeID
from policy.addresses import AddressSet
from policy.cluster import Cluster
from policy.federated_egress import egress_rules
from policy.flow import Endpoint, Flow
from policy.objects import NO_ACCOUNT
from policy.peers import Identity, LocalIdentities
from policy.ports import Protocol
from policy.rules import Rule


def identities_of(trust_domain: str, rules: Iterable[Rule], local_domain: str | None = None) -> list[SpiffeID]:
    """The domain's own ID, which stands for any identity that no rule names, then each that a rule names."""
    found = {SpiffeID(trust_domain)}
    for peer in (peer for rule in rules for peer in (*rule.peers, *rule.exceptions)):
        if isinstance(peer, Identity) and peer.id.trust_domain == trust_domain:
            found.add(peer.id)
        elif isinstance(peer, LocalIdentities) and trust_domain == local_domain:
            found.add(peer.example(trust_domain))
    return sorted(found)


def stand_ins_for(identity: SpiffeID) -> list[SpiffeID]:
    """Those of `identities_of` that can stand for an identity, from the narrowest to the widest."""
    account, domain = identity.service_account, identity.trust_domain
    return [identity, *([LocalIdentities(account[0]).example(domain)] if account else []), SpiffeID(domain)]


def shared_networks(cluster: Cluster) -> AddressSet:
    """The addresses outside the cluster at which a certificate can prove a local identity."""
    trusted = (domain for domain in cluster.federation.domains if domain.bundle.roots)
    return AddressSet.union(domain.networks for domain in trusted if domain.ref.name == cluster.trust_domain)


def possible_servers(cluster: Cluster, flow: Flow) -> list[SpiffeID]:
    """The identities that may answer at a federated address, as far as the sender's rules tell them apart."""
    rules = list(egress_rules(cluster, flow.source))
    bundles = cluster.federation.bundles_at(flow.destination.address)
    trusted = [bundle for bundle in bundles if bundle.roots] or bundles
    return [
        identity for bundle in trusted for identity in identities_of(bundle.trust_domain, rules, cluster.trust_domain)
    ]


def spell_identity(identity: SpiffeID) -> str:
    if identity.service_account and identity.service_account[1] == NO_ACCOUNT:
        return f"{str(identity).removesuffix(NO_ACCOUNT)}(other)"
    return str(identity) if identity.path else f"{identity}/(other)"


def flow_of(source: Endpoint, destination: Endpoint, protocol: Protocol, port: int) -> Flow:
    """Like `Flow.new`, but a foreign end loses its identity if the flow is not under mTLS.

    Only a certificate proves a foreign identity, so an end that gets no chance to show one is Anonymous.
    """
    flow = Flow.new(source, destination, protocol, port)
    if flow.mtls or not (source.federated or destination.federated):
        return flow
    source, destination = (replace(end, identity=None) if end.federated else end for end in (source, destination))
    return replace(flow, source=source, destination=destination)


def lacks_server(flow: Flow) -> bool:
    """Whether the flow goes by HBONE to a federated address, but does not say which identity answers there.

    Such a flow cannot be decided as it stands, since an HBONE server always shows a certificate.
    """
    return flow.mtls and flow.destination.federated and flow.destination.identity is None
