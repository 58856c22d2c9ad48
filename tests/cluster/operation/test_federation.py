"""HBONE between real pods and a host outside the cluster."""

from concurrent.futures import ThreadPoolExecutor

from policy.federation import HBONE_PORT
from tests import manifests as m
from tests.cluster.operation.steps import pair
from tests.lab.federation.partner import ABROAD, BILLING, Partner, Peer
from tests.lab.site import eventually, is_cut


def test_a_trust_domain_opens_hbone_both_ways_until_it_is_deleted(mesh):
    partner, billing = Partner("abroad.example"), BILLING.replace("partner", "abroad")
    allow = m.identity_policy("abroad/billing", ingress=[m.ingress("Allow", {"spiffeID": billing})])
    client, server = pair(mesh, "abroad", "enforce", allow)
    mesh.add_outside_host(ABROAD)

    def is_open(pod):
        with mesh.socket(ABROAD) as probe:
            probe.bind((ABROAD, 0))
            return probe.connect_ex((str(mesh.address(pod)), HBONE_PORT)) == 0

    assert not is_open(server)
    mesh.kubernetes.apply(partner.domain())
    eventually(lambda: is_open(client) and is_open(server))

    mesh.listen(server, 8080)
    friend, stranger = (Peer.dial(mesh, partner.leaf(each), server) for each in (billing, f"{billing}2"))
    assert stranger.status(stranger.ask(f"{mesh.address(server)}:8080")) == 401
    assert friend.status(stream := friend.ask(f"{mesh.address(server)}:8080")) == 200
    assert friend.talks(stream, accepted := mesh.accept(server, 8080))

    mesh.listen(ABROAD, HBONE_PORT)
    with ThreadPoolExecutor() as threads:
        calling = threads.submit((caller := mesh.socket(client)).connect, (ABROAD, 443))
        host = Peer.accept(mesh, partner.leaf(billing))
        stream, _ = host.answer()
        calling.result()
    assert host.talks(stream, caller)

    mesh.kubectl("delete", "trustdomain", partner.name)
    eventually(lambda: len(mesh.logs("connection cut", reason="the peer's trust domain is gone")) == 2)
    assert is_cut(accepted)
    assert is_cut(caller)
