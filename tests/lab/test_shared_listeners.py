"""Two tables of one pod, whose changes are heard on one socket."""

import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from kernel.netns import NetworkNamespace
from kernel.notices import SharedTableListener, are_notices_waiting
from tests.lab.site import PROGRAMS

ONE, OTHER = "inet watchword_one", "inet watchword_other"
NETLINK_NETFILTER = "12"


@pytest.fixture
def namespace():
    with closing(NetworkNamespace.create()) as made:
        yield made


def nft(namespace, script):
    """In another process, since a listener ignores this one's changes."""
    with namespace.entered():
        subprocess.run(["nft", script], check=True, env=PROGRAMS)


def count_listening_sockets(namespace):
    with namespace.entered(), Path("/proc/thread-self/net/netlink").open() as listing:
        return sum(row[1] == NETLINK_NETFILTER and int(row[3], 16) != 0 for row in map(str.split, listing))


def test_each_hears_once_of_its_own_table_whoever_reads_the_socket(namespace):
    with closing(SharedTableListener(namespace, ONE)) as one:
        nft(namespace, f"add table {ONE}; add table {OTHER}")
        with closing(SharedTableListener(namespace, OTHER, small=True)) as other:
            assert count_listening_sockets(namespace) == 1
            assert not other.take()  # that change is older than this listener
            assert are_notices_waiting()
            assert [one.take(), one.take()] == [True, False]
            nft(namespace, f"add chain {OTHER} rules")
            assert [one.take(), other.take(), other.take()] == [False, True, False]


def test_many_changes_to_one_table_neither_count_for_the_other_nor_hide_its_change(namespace):
    with closing(SharedTableListener(namespace, ONE)) as one, closing(SharedTableListener(namespace, OTHER)) as other:
        nft(namespace, f"add table {ONE}")
        for has_changed in (False, True):
            for number in range(80):
                nft(namespace, f"add chain {ONE} chain_{has_changed}_{number}")
            if has_changed:
                nft(namespace, f"add table {OTHER}")
            assert [one.take(), other.take(), one.take(), other.take()] == [True, has_changed, True, False]


def test_the_socket_lasts_as_long_as_either_listener(namespace):
    one, other = SharedTableListener(namespace, ONE), SharedTableListener(namespace, OTHER, small=True)
    one.close()
    nft(namespace, f"add table {OTHER}")
    assert other.take()
    other.close()
    assert count_listening_sockets(namespace) == 0
