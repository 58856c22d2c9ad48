"""The chart's bundle server as pods, under a default deny, polled through its Service by the cluster's own issuer."""

from identity.bundle_text import to_pem
from tests.cluster.mesh import SLOW
from tests.cluster.test_bundle_endpoints import OUR_ID, domain, stored
from tests.lab.site import eventually
from tests.platforms import every_platform


@every_platform
def test_a_partner_that_polls_the_service_follows_a_rotation_with_no_step_by_hand(new_mesh):
    with new_mesh() as mesh:
        mesh.install("--set=bundleServer.enabled=true,bundleServer.refreshHint=2s,defaultDeny.enabled=true")
        url = f"https://{mesh.cluster_ip('watchword/watchword-bundle-server')}/?partner=mirror.example"
        endpoint = {"url": url, "profile": "https_spiffe", "spiffeID": OUR_ID}
        mesh.kubernetes.apply(domain("mirror.example", roots=(), bundleEndpoint=endpoint, pollsOurBundle=True))
        first = eventually(lambda: stored(mesh.kubernetes, "mirror.example"), SLOW)
        mesh.watchword("ca", "rotate")
        eventually(lambda: stored(mesh.kubernetes, "mirror.example").retired == first.roots, SLOW)
        assert to_pem(stored(mesh.kubernetes, "mirror.example").roots) == mesh.roots()
        assert mesh.restarts("watchword") == 0
