from ipaddress import ip_address

from policy.cluster import Cluster
from policy.events import Change
from policy.frontend_decision import Dialled
from policy.nftables.peer_index import PeerIndex
from policy.nftables.peer_lookups import PeerLookups
from policy.ports import Protocol
from tests import manifests as m
from watchword.analysis.placement import manifest_of

WEB, DB = ip_address("10.244.2.5"), ip_address("10.244.2.6")
FRONTEND = Dialled(ip_address("10.96.0.50"), Protocol.TCP, 80)


def service(*addresses):
    ports = [{"name": "http", "port": 80, "protocol": "TCP"}]
    endpoints = {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"namespace": "a", "name": "web-1", "labels": {"kubernetes.io/service-name": "web"}},
        "addressType": "IPv4",
        "ports": ports,
        "endpoints": [{"addresses": [str(address)]} for address in addresses],
    }
    return [
        manifest_of(each).object
        for each in (m.service("a/web", {"app": "web"}, ports, clusterIP="10.96.0.50"), endpoints)
    ]


class Node:
    def __init__(self):
        self.cluster, self.index = Cluster(service(WEB)), PeerIndex("here")

    def lookups(self):
        return PeerLookups(self.cluster, "here", self.index.all_sets())

    def meet_frontend(self, table):
        self.index.note_decided(FRONTEND, self.lookups().translation(FRONTEND))
        self.index.add(FRONTEND, table)

    def stale(self, change):
        return self.index.stale_peers(change, self.lookups())


def test_an_event_goes_to_the_tables_that_have_its_address_or_a_frontend_before_it():
    node = Node()
    node.index.add(WEB, "direct")
    node.index.add(DB, "other")
    node.meet_frontend("by service")
    assert node.stale(Change({WEB})) == {"direct": [WEB], "by service": [FRONTEND]}

    assert node.stale(node.cluster.apply_all(service(DB)))["by service"] == [FRONTEND]
    assert node.stale(Change({WEB})) == {"direct": [WEB]}
    node.index.remove(FRONTEND, "by service")
    assert node.stale(Change({DB})) == {"other": [DB]}


def test_a_frontend_that_is_met_between_a_change_and_its_update_leaves_no_table_behind():
    node = Node()
    node.meet_frontend("early")
    node.cluster.apply_all(service(WEB, DB))
    node.meet_frontend("late")
    node.cluster.apply_all(service(WEB))  # it is as it was, but one table has seen it otherwise
    assert node.stale(Change(frontends=True)).keys() == {"early", "late"}
    assert node.stale(Change(frontends=True)) == {}
