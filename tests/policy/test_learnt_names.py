from ipaddress import ip_address

import pytest

from policy.learnt_names import MAX_EXPIRED_PER_POD, MAX_LIVE_PER_POD, MAX_NAMES_PER_ADDRESS, LearntNames
from policy.objects import Ref
from policy.ports import Protocol
from policy.resolvers import DnsSettings
from tests import manifests as m

POD, OTHER = Ref("Pod", "shop", "web"), Ref("Pod", "shop", "api")
ADDRESS = ip_address("198.51.100.1")


def test_a_name_is_live_until_its_latest_expiry_and_is_kept_until_it_is_dropped():
    names = LearntNames()
    names.add(POD, ADDRESS, ["a.example"], expiry=20, now=0)
    assert names.take_changed() == {ADDRESS}
    names.add(POD, ADDRESS, ["a.example"], expiry=10, now=1)
    names.expire(19)
    assert (names.names(POD, ADDRESS), names.names(OTHER, ADDRESS), names.has_changes) == (("a.example",), (), False)
    names.expire(20)
    assert (names.names(POD, ADDRESS), names.take_changed()) == ((), {ADDRESS})
    assert names.names(POD, ADDRESS, expired_too=True) == ("a.example",)
    names.drop_expired(POD, names.expired_addresses(POD))
    assert names.addresses(POD) == []


def test_the_oldest_names_make_way():
    names = LearntNames()
    for number in range(MAX_NAMES_PER_ADDRESS + 1):
        names.add(POD, ADDRESS, [f"{number}.example"], expiry=9, now=0)
    assert names.names(POD, ADDRESS) == tuple(f"{number}.example" for number in range(MAX_NAMES_PER_ADDRESS, 0, -1))
    for number in range(1, MAX_LIVE_PER_POD + 1):
        names.add(POD, ADDRESS + number, ["a.example"], expiry=9, now=0)
    assert (names.names(POD, ADDRESS), names.names(POD, ADDRESS + 1)) == ((), ("a.example",))


@pytest.mark.parametrize("names_per_address", [1, MAX_NAMES_PER_ADDRESS])
def test_expired_names_are_bounded_even_if_every_address_has_a_flow(names_per_address):
    names, each = LearntNames(), [f"{number}.example" for number in range(names_per_address)]
    for number in range(2 * MAX_EXPIRED_PER_POD // names_per_address + 1):
        names.add(POD, ADDRESS + number, each, expiry=1, now=0)
    names.expire(2)
    names.add(POD, ADDRESS - 1, ["live.example"], expiry=9, now=2)
    assert names.is_overgrown(POD)
    names.drop_expired(POD, [])
    assert not names.is_overgrown(POD)
    assert len(list(names.records(POD))) == MAX_EXPIRED_PER_POD + 1
    assert names.names(POD, ADDRESS, expired_too=True) == tuple(each)
    assert names.names(POD, ADDRESS - 1) == ("live.example",)


def test_records_restore_the_names_in_order_with_the_expired_ones():
    names, restored = LearntNames(), LearntNames()
    names.add(POD, ADDRESS, ["old.example"], expiry=1, now=0)
    names.add(POD, ADDRESS, ["asked.example", "alias.example"], expiry=9, now=0)
    names.expire(2)
    for address, name, expiry in names.records(POD):
        restored.add(POD, address, [name], expiry, now=2)
    assert restored.names(POD, ADDRESS) == ("asked.example", "alias.example")
    assert restored.names(POD, ADDRESS, expired_too=True) == ("asked.example", "alias.example", "old.example")


def resolver_cluster(*others):
    ports = [{"name": "dns", "port": 53}, {"name": "metrics", "port": 9153}]
    service = m.service("kube-system/kube-dns", {"app": "dns"}, ports, clusterIP="10.96.0.10")
    return m.cluster_of(service, m.pod("kube-system/dns", "node-a", "10.244.1.2"), *others)


def test_a_resolver_is_trusted_only_on_its_dns_port():
    cluster, endpoint = resolver_cluster(), ip_address("10.244.1.2")
    assert DnsSettings().trusts(cluster, endpoint, Protocol.TCP, 53)
    assert not DnsSettings().trusts(cluster, endpoint, Protocol.TCP, 9153)
