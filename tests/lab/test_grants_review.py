"""The relay process carries nothing that policy has stopped allowing, whatever has become of its agent."""



from tests.lab.federation.partner import BILLING, Partner, Peer
from tests.lab.site import SERVER, is_cut, two_pods


def test_emptying_a_trust_domains_bundle_cuts_its_connections(site):
    partner = Partner()
    site.apply(*two_pods(), partner.domain())
    site.listen(SERVER, 8080)
    peer = Peer.dial(site, partner.leaf(BILLING))
    assert peer.status(peer.ask(f"{site.address(SERVER)}:8080")) == 200
    server = site.accept(SERVER, 8080)
    site.apply(*two_pods(), partner.domain(bundle='{"keys": []}'))
    assert is_cut(server)
