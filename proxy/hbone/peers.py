"""Whom to expect at the far end of an HBONE link, and under which roots.

a federated address   any identity of a trust domain that lives there, under that domain's bundle
an ambient pod        the pod's own identity, under the bundle of the TrustDomain that covers ambient pods
an enrolled pod       the pod's own identity, under the cluster's own bundle and no other
"""

from identity.bundle import TrustBundle
from identity.keyring import Keyring
from identity.tls import ExpectedPeer, VouchedPeer
from policy.cluster import Cluster
from policy.flow import Endpoint


def expected_peer(cluster: Cluster, keyring: Keyring, peer: Endpoint) -> ExpectedPeer:
    if peer.pod is None:
        return cluster.federation.bundles_at(peer.address)
    assert peer.identity is not None
    bundle = peer_bundle(cluster, keyring, peer) or TrustBundle(peer.identity.trust_domain, ())
    return VouchedPeer(peer.identity, bundle)


def peer_bundle(cluster: Cluster, keyring: Keyring, peer: Endpoint) -> TrustBundle | None:
    """The bundle that vouches at present for a peer whose identity is known. None if its TrustDomain is gone."""
    assert peer.identity is not None
    if peer.pod is None:
        return cluster.federation.bundle_of(peer.identity.trust_domain, peer.address)
    current = cluster.endpoint(peer.address)
    is_enrolled = current.enrolled and current.has_owner_of(peer)
    return keyring.bundle if is_enrolled and cluster.federation.ambient else cluster.federation.ambient
