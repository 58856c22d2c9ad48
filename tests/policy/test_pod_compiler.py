"""Several pod tables that follow events together must hold what each would if it were built anew."""

import random
from ipaddress import ip_address

import pytest

from policy.addresses import AddressSet
from policy.events import Deleted
from policy.nftables.members import port_suffixes, suffixes
from policy.nftables.peer_index import PeerIndex
from policy.nftables.peer_lookups import KNOWN_SETS, PeerLookups
from policy.nftables.pod_compiler import PodCompiler
from policy.nftables.pod_layout import PodTableInputs
from policy.peers import ServiceEndpoints
from tests import manifests as m
from watchword.analysis.placement import manifest_of

NAMESPACES, APPS = ("a", "b", "c"), ("web", "db", "cache")
SUBJECTS = {f"subject-{number}": ip_address(f"10.244.1.{number}") for number in range(1, 5)}
PEERS = [ip_address(f"10.244.2.{number}") for number in range(1, 7)]


class Table:
    """A pod's compiler, and what its sets would hold. Like the kernel, it refuses to remove what is not there."""

    def __init__(self, cluster, index, address):
        self.cluster, self.address, self.elements = cluster, address, set()
        self.compiler = PodCompiler(cluster, "here", index)

    def lay_out(self):
        subject, nothing = self.cluster.endpoint(self.address), AddressSet()
        tiers, held = self.cluster.policies_for(subject), self.cluster.pod_networks
        inputs = PodTableInputs(subject, tiers, (self.address,), False, held, False, nothing, nothing, nothing, (), 1)
        changes, layout = self.compiler.lay_out(inputs, ()), self.compiler.layout
        self.elements = {(name, text) for name, text in self.elements if name in layout.members | layout.listed}
        self.apply(changes)
        self.apply(self.compiler.meet(PEERS))

    def apply(self, changes):
        gone, come = ({(name, text) for name in sets for text in sets[name]} for sets in (changes.gone, changes.come))
        assert gone <= self.elements
        self.elements = self.elements - gone | come

    def expected(self):
        """Worked out with no cache, by testing every peer against every set."""
        if KNOWN_SETS[4] not in self.compiler.layout.listed:
            return set()
        found = {(KNOWN_SETS[4], str(peer)) for peer in PEERS}
        sets = {name: each.criterion for name, each in self.compiler.layout.members.items() if each.family.version == 4}
        for name, criterion in sets.items():
            for peer in PEERS:
                if isinstance(criterion, ServiceEndpoints):
                    endings = port_suffixes(self.cluster.service_ports(criterion.service, peer))
                else:
                    endings = suffixes(criterion, self.cluster.endpoint(peer))
                found.update((name, f"{peer}{ending}") for ending in endings)
        return found


def random_policy(rng, subject):
    if rng.random() < 0.3:
        service = {"service": {"namespace": rng.choice(NAMESPACES), "name": "web"}}
        return m.identity_policy(
            f"a/{subject}", subject={"serviceAccounts": [subject]}, egress=[m.egress("Allow", service)]
        )
    peer = {"namespaceSelector": {"matchLabels": {"team": rng.choice("xy")}}, "podSelector": m.apps(rng.choice(APPS))}
    return m.network_policy(f"a/{subject}", subject, ingress=[{"from": [peer]}])


def random_event(rng, cluster):
    namespace, peer = rng.choice(NAMESPACES), rng.choice(PEERS)
    if rng.random() < 0.2:
        return manifest_of(m.namespace(namespace, team=rng.choice("xy"))).object
    if rng.random() < 0.2:
        return manifest_of(m.endpoint_slice(f"{namespace}/web", [str(peer)], 8080)).object
    pod = cluster.endpoint(peer).pod
    if pod and rng.random() < 0.3:
        return Deleted(pod.ref)
    name = f"{pod.ref.namespace if pod else namespace}/peer-{PEERS.index(peer)}"
    return manifest_of(m.pod(name, "there", str(peer), app=rng.choice(APPS))).object


@pytest.mark.parametrize("seed", range(10))
def test_tables_with_different_policies_follow_the_same_events(seed):
    rng, index, kinds_met = random.Random(seed), PeerIndex("here"), set()
    cluster = m.cluster_of(
        m.node("here", ["172.18.0.2"], ["10.244.0.0/16"]),
        *(m.namespace(name, team="x") for name in NAMESPACES),
        *(m.service(f"{name}/web", {"app": "web"}, [{"port": 80}]) for name in NAMESPACES),
        *(m.pod(f"a/{name}", "here", str(address), account=name) for name, address in SUBJECTS.items()),
    )
    tables = {name: Table(cluster, index, address) for name, address in SUBJECTS.items()}
    for _ in range(200):
        if rng.random() < 0.1:
            subject = rng.choice(list(SUBJECTS))
            cluster.apply_all([manifest_of(random_policy(rng, subject)).object])
            tables[subject].lay_out()
        change, lookups = (
            cluster.apply_all([random_event(rng, cluster)]),
            PeerLookups(cluster, "here", index.all_sets()),
        )
        stale = index.stale_peers(change, lookups)
        for table in (table for table in tables.values() if table.compiler in stale):
            table.apply(table.compiler.refresh(stale[table.compiler], lookups))
        for table in (table for table in tables.values() if table.compiler.inputs):
            assert table.elements == table.expected()
            sets = table.compiler.layout.members
            kinds_met.update(type(sets[name].criterion).__name__ for name, _ in table.elements if name in sets)
    assert kinds_met >= {"AnyPeer", "ServiceEndpoints"}
