"""Requests in a loop, to a name whose address changes every second."""

import time
from contextlib import contextmanager

from tests.lab.site import eventually
from tests.lab.traffic import meanwhile


@contextmanager
def requests_while_records_change(clients, name, move):
    """Fails if any request does, or if any SYN is sent twice. `move` changes the records, and returns the addresses.

    It gives a function that waits until every client has reached an address that is newer than the call.
    """
    given, reached = list(move()), [set() for _ in clients]
    retransmitted = [client.retransmitted_syns() for client in clients]
    failures = []

    def change_records():
        time.sleep(1)
        given.extend(move())
        return True

    def request():
        for client, addresses in zip(clients, reached, strict=True):
            outcomes = client.fetch(name)
            if set(outcomes.values()) != {"ok"}:
                failures.append(outcomes)
            addresses.update(outcomes)
        time.sleep(0.005)
        return True

    def wait_for_new_address():
        known = len(given)
        eventually(lambda: all(addresses.intersection(given[known:]) for addresses in reached))

    with meanwhile(change_records, request):
        yield wait_for_new_address
    assert not failures, f"{len(failures)} requests failed, beginning with {failures[0]}"
    assert [client.retransmitted_syns() for client in clients] == retransmitted, "a SYN was sent twice"


def outside_peers(policies):
    """The names and networks in these IdentityPolicies' egress rules."""
    peers = (peer for policy in policies for rule in policy["spec"].get("egress", ()) for peer in rule["to"])
    return [peer for peer in peers if peer.keys() & {"domainName", "cidr"}]


def first_outcomes(client, name, addresses):
    """Those of the first fetch that is given these addresses. A cache may give earlier ones for a while."""
    return eventually(lambda: (outcomes := client.fetch(name)).keys() == set(addresses) and outcomes)
