from ipaddress import ip_address

import pytest

from watchword.errors import WatchwordError
from watchword.lab.dns.records import follow, outside_records


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("api", ["192.0.2.1"], "is not a DNS name"),
        ("192.0.2.1", ["api.example.com"], "is not a DNS name"),
        ("api.shop.svc.cluster.local", ["192.0.2.1"], "write a Service"),
        ("api.example.com", ["192.0.2.256"], "IP addresses, or one other name"),
        ("api.example.com", ["*.example.net"], "IP addresses, or one other name"),
        ("api.example.com", ["192.0.2.1", "api.example.net"], "IP addresses, or one other name"),
    ],
)
def test_a_bad_name_is_refused(name, values, reason):
    with pytest.raises(WatchwordError, match=reason):
        outside_records({name: values})


def test_the_nearest_record_wins_and_a_loop_ends_nowhere():
    records = outside_records(
        {
            "*.example.com": ["192.0.2.1"],
            "*.eu.example.com": ["www.example.com"],
            "loop.example.com": ["loop.example.com"],
        }
    )
    assert follow(records, "a.b.EU.example.com") == (
        ["a.b.EU.example.com", "www.example.com"],
        [ip_address("192.0.2.1")],
    )
    assert follow(records, "example.com")[1] is None
    assert follow(records, "loop.example.com")[1] is None
