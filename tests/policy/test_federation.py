"""Which TrustDomains are in force, and the best case for egress before a server is known."""

from ipaddress import ip_address, ip_network

import pytest

from identity.spiffe import SpiffeID
from policy.addresses import AddressSet
from policy.cluster import Cluster
from policy.decide import decide
from policy.events import Deleted
from policy.federated_egress import best_case_answer, may_reach, reachable
from policy.flow import Direction, Flow
from policy.objects import Pod, Ref
from policy.ports import Protocol
from policy.readers.document import read_document
from tests import manifests as m
from tests.federated import ADDRESSES, IDENTITIES, OTHER, PARTNER, PORTS, ROOT, partner, random_federation
from watchword.analysis.placement import manifest_of

REF, FEDERATED = Ref("TrustDomain", "", PARTNER), ip_address("198.51.100.200")


def test_a_domain_vouches_only_at_its_own_addresses_which_it_may_share():
    cluster = m.cluster_of(partner(), partner("198.51.100.128/25", "2001:db8::/64", name=OTHER))

    def domains_at(address):
        return [each.trust_domain for each in cluster.federation.bundles_at(ip_address(address))]

    places = ("198.51.100.127", "198.51.100.128", "2001:db8::1", "198.51.101.0")
    assert list(map(domains_at, places)) == [[PARTNER], [OTHER, PARTNER], [OTHER], []]
    assert [cluster.endpoint(ip_address(each)).federated for each in places] == [True, True, True, False]
    assert cluster.federation.bundle_of(PARTNER, FEDERATED).roots == (ROOT,)
    assert cluster.federation.bundle_of(PARTNER, ip_address("2001:db8::1")) is None
    assert cluster.apply_all([Deleted(REF), Deleted(Ref("TrustDomain", "", OTHER))]).policies
    assert not cluster.endpoint(FEDERATED).federated


def test_the_local_name_is_refused_whole_unless_the_domain_is_shared():
    domain = manifest_of(partner(name="cluster.local")).object
    assert Cluster([domain], shared_trust_domain=True).federation.domains == (domain,)
    federation = Cluster([domain], shared_trust_domain=False).federation
    assert (federation.domains, federation.networks.size) == ((), 0)
    assert "local trust domain" in federation.refusals[Ref("TrustDomain", "", "cluster.local")]


@pytest.mark.parametrize(
    "local",
    [
        m.node("n", ["198.51.100.4"]),
        m.node("n", [], ["198.51.100.4/30"]),
        m.pod("a/stray", "node-a", "198.51.100.4"),
        m.document("networking.k8s.io/v1", "ServiceCIDR", "s", spec={"cidrs": ["198.51.100.4/30"]}),
    ],
)
def test_an_overlap_costs_a_domain_its_roots_and_not_its_other_addresses_until_it_ends(local):
    cluster, found = m.cluster_of(partner()), manifest_of(local).object
    assert cluster.apply(found).policies
    assert cluster.federation.refusals[REF].endswith("at 198.51.100.4")
    assert not cluster.endpoint(ip_address("198.51.100.4")).federated
    assert cluster.federation.bundle_of(PARTNER, FEDERATED).roots == ()
    assert cluster.apply(Deleted(found.ref)).policies
    assert (cluster.federation.refusals, cluster.federation.bundle_of(PARTNER, FEDERATED).roots) == ({}, (ROOT,))


def test_an_unreadable_bundle_vouches_for_no_one_and_keeps_its_networks_from_plaintext():
    found, [problem] = read_document(m.trust_domain(PARTNER, "{}", "198.51.100.0/24"))
    assert (problem.path, problem.warning) == (("spec", "bundle"), False)
    assert (found.bundle.roots, found.networks) == ((), AddressSet.of([ip_network("198.51.100.0/24")]))
    assert read_document(partner("nowhere")).object is None


def test_the_best_case_is_what_trying_every_server_address_and_port_finds():
    seen = set()
    for seed in range(25):
        cluster = m.cluster_of(*random_federation(seed))
        for name in ("web", "api"):
            source, open_addresses = cluster.endpoint(cluster.get(Pod, "shop", name).addresses[0]), []
            for address in ADDRESSES:
                bundle_of = cluster.federation.bundle_of
                servers = [each for each in map(SpiffeID.parse, IDENTITIES) if bundle_of(each.trust_domain, address)]
                for port in PORTS if servers else ():
                    flow = Flow.new(source, cluster.endpoint(address), Protocol.TCP, port)
                    answers = [decide(cluster, flow.proved(Direction.EGRESS, x), Direction.EGRESS) for x in servers]
                    best, verdicts = best_case_answer(cluster, flow), frozenset(each.allowed for each in answers)
                    assert (best in answers, best.allowed) == (True, any(verdicts)), (seed, flow)
                    open_addresses += [address] * best.allowed
                    seen.add(verdicts)
                assert may_reach(cluster, source, address) == (address in open_addresses), (seed, name, address)
            assert reachable(cluster, source) == AddressSet.of(open_addresses), (seed, name)
    assert len(seen) == 3  # all allowed, all denied, and depending on the server
