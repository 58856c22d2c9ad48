import random
from ipaddress import ip_address, ip_network

import pytest

from policy import spans
from policy.addresses import AddressSet, parse_address


def members(some):
    return {number for first, last in some for number in range(first, last + 1)}


def test_spans_behave_like_sets():
    rng = random.Random(1)
    for _ in range(2000):
        one, other = ([tuple(sorted(rng.choices(range(30), k=2))) for _ in range(rng.randrange(4))] for _ in "ab")
        assert members(spans.merge(one)) == members(one)
        assert members(spans.subtract(one, other)) == members(one) - members(other)
        assert spans.merge(one) == spans.merge((number, number) for number in members(one))


def test_a_set_keeps_the_families_apart():
    addresses = AddressSet.of([ip_network("0.0.0.0/0")]) - AddressSet.of([ip_address("10.0.0.1"), ip_network("::/0")])
    inside = {text: ip_address(text) in addresses for text in ("10.0.0.0", "10.0.0.1", "255.255.255.255", "::1")}
    assert inside == {"10.0.0.0": True, "10.0.0.1": False, "255.255.255.255": True, "::1": False}


def test_an_address_can_carry_no_text():
    assert parse_address("::ffff:10.0.0.1") == ip_address("10.0.0.1")
    with pytest.raises(ValueError, match="zone"):
        parse_address("fd00::1%x }; flush ruleset")
