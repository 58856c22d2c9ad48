"""Each test runs one function of this file in a network namespace of its own, with each version of libnftables."""

import ctypes
import errno
import os
import select
import struct
import subprocess
import sys
from contextlib import closing

import pytest

from kernel import netlink, nftables, nftables_filter
from kernel.interposition import interpose
from kernel.netns import NetworkNamespace
from kernel.nftables import Declaration, NftablesError
from tests import manifests as m
from tests import newer_nft


def names_are_listed_without_what_belongs_to_one_rule():
    nftables.run("""add table ip6 empty
        table inet own {
            set pairs { type ipv4_addr . inet_service; elements = { 192.0.2.1 . 80 } }
            map ways { type ipv4_addr : verdict; }
            chain first { tcp dport { 1, 2 } jump { accept; }; }
        }""")
    assert nftables.tables() == ["ip6 empty", "inet own"]
    found = nftables.declarations("map", "set", "chain")
    assert [(kind, name) for kind, _, name in found] == [("map", "ways"), ("set", "pairs"), ("chain", "first")]
    assert nftables.concatenations(Declaration("set", "inet own", "pairs")) == [["192.0.2.1", 80]]
    for _ in range(2):
        nftables.delete_table("inet own")
    assert nftables.tables() == ["ip6 empty"]


def a_refusal_points_at_its_cause_and_applies_nothing():
    with pytest.raises(NftablesError, match=r"No such file.*\n.*absent\n {80,}\^{6}$"):
        nftables.run("add table inet own; add set inet own hosts { type ipv4_addr; }; delete chain inet own absent")
    assert nftables.tables() == []


def a_transaction_of_several_buffers_arrives_whole_and_its_sets_are_found_again():
    # The library's buffers take 2 MiB each. A user namespace allows a far smaller transaction.
    count = 40 if NetworkNamespace().is_in_user_namespace() else 600
    names = [f"set{number}" for number in range(count)]
    rule = f"add rule inet own rules ip saddr @{{}} {'meta mark 1 ' * 60}tcp dport {{{{ 1, 2 }}}}"
    lines = (line for name in names for line in (f"add set inet own {name} {{ type ipv4_addr; }}", rule.format(name)))
    nftables.run("\n".join(["add table inet own", "add chain inet own rules", *lines]))
    assert [declared.name for declared in nftables.declarations("set")] == names
    nftables.run("\n".join(f"add element inet own {name} {{ 192.0.2.1 }}" for name in (names[0], names[-1])))
    nftables.run(f"delete element inet own {names[-1]} {{ 192.0.2.1 }}")


def a_set_takes_many_of_the_longest_elements_until_it_is_full():
    key = "ipv6_addr . inet_service . ipv6_addr . inet_service"
    nftables.run(f"table inet own {{ set ends {{ type {key}; timeout 1h; size 3000; }}; }}")
    *fitting, excess = (f"2001:db8::1 . {port} . 2001:db8::2 . 80" for port in range(3001))
    nftables.fill("inet own", {"ends": fitting})
    with pytest.raises(OSError, match="could not be filled") as refusal:
        nftables.fill("inet own", {"ends": [excess]})
    assert refusal.value.errno == errno.ENFILE


def elements_change_together_or_not_at_all():
    names = [f"ports6_{number:024}" for number in range(nftables.MAX_CHANGED_ELEMENTS)]
    nftables.run("add table inet own")
    for start in range(0, len(names), 100):
        definition = "{ type ipv6_addr . inet_proto . inet_service; }"
        nftables.run("\n".join(f"add set inet own {name} {definition}" for name in names[start : start + 100]))
    first, last = names[0], names[-1]

    def contents():
        return [nftables.concatenations(Declaration("set", "inet own", name)) for name in (first, last)]

    with closing(nftables.ElementWriter("inet own")) as writer:
        writer.change({}, {name: ["2001:db8::1 . 6 . 80"] for name in names})
        writer.change({first: ["2001:db8::1 . 6 . 80"]}, {first: ["2001:db8::2 . 17 . 53"]})
        changed = [[["2001:db8::2", "udp", 53]], [["2001:db8::1", "tcp", 80]]]
        assert contents() == changed
        with pytest.raises(NftablesError, match="No such file"):
            writer.change({first: ["2001:db8::9 . 6 . 1"]}, {last: ["2001:db8::3 . 6 . 1"]})
        # So many errors overflow the socket's buffer. None of them may be taken for the next transaction's.
        with pytest.raises(NftablesError):
            writer.change({name: ["2001:db8::9 . 6 . 1"] for name in names}, {})
        assert contents() == changed
        writer.change({first: ["2001:db8::2 . 17 . 53"]}, {})
        assert contents() == [[], changed[1]]

        writer.send(nftables.encode_change("inet own", {first: ["2001:db8::9 . 6 . 1"]}, {}))
        assert select.select([writer], [], [], 0)[0]
        with pytest.raises(NftablesError, match="No such file"):
            writer.check()
        writer.send(nftables.encode_change("inet own", {last: ["2001:db8::1 . 6 . 80"]}, {}))
        assert not select.select([writer], [], [], 0)[0]
        assert contents() == [[], []]


def no_user_data_on_a_set_that_is_used_crashes_the_library():
    nftables.run("add table inet own")
    by_constant = bytes.fromhex("00040200000003080004040000000100")  # as nft 1.1.2 writes it
    for number, user_data in enumerate([by_constant, b"\x03\xff", b"\x07\x00", b"\x00\x01\x00", b"\x00\x04\x02"]):
        numbers = {4: 7, 5: 4, 10: 1}  # the key's type and length, and an ID
        fields = {2: f"set{number}\0".encode(), 13: user_data} | {k: struct.pack("!I", v) for k, v in numbers.items()}
        body = nftables.table_header("inet own") + b"".join(netlink.attribute(*field) for field in fields.items())
        with closing(netlink.Netlink(netlink.NETFILTER)) as link:
            assert nftables._transact(link, (0xA09, netlink.CREATE, body)) == 0
        nftables.run(f"add element inet own set{number} {{ 192.0.2.1 }}")
        nftables.run(f"delete element inet own set{number} {{ 192.0.2.1 }}")


def a_failure_of_the_filter_is_raised_and_applies_nothing():
    working, nftables_filter.sent_to_kernel = nftables_filter.sent_to_kernel, lambda _: 1 / 0
    with pytest.raises(ZeroDivisionError):
        nftables.run("add table inet own")
    assert nftables.tables() == []
    nftables_filter.sent_to_kernel = working
    nftables.run("add table inet own")
    assert nftables.tables() == ["inet own"]


def another_user_of_the_library_in_the_process_sees_every_set():
    nftables.run("add table inet own\nadd set inet own hosts { type ipv4_addr; }")
    library = nftables.load()
    context = library.nft_ctx_new(0)
    library.nft_ctx_buffer_output(context)
    for command in (b"add set inet own more { type ipv4_addr; }", b"list table inet own"):
        assert library.nft_run_cmd_from_buffer(context, command) == 0
    assert library.nft_ctx_get_output_buffer(context).count(b"type ipv4_addr") == 2


def a_listing_gives_up_on_rules_that_never_stop_changing():
    real_dump, changes = netlink.Netlink.dump, iter(range(100))

    def dump_during_a_change(*arguments):
        nftables.run(f"add table ip busy{next(changes)}")
        return real_dump(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(NftablesError, match="keep changing"):  # noqa: PT012
        patch.setattr(netlink.Netlink, "dump", dump_during_a_change)
        nftables.tables()
    assert "ip busy0" in nftables.tables()


@pytest.mark.parametrize("library", ["the machine's", "newer"])
@pytest.mark.parametrize(
    "check",
    [
        names_are_listed_without_what_belongs_to_one_rule,
        a_listing_gives_up_on_rules_that_never_stop_changing,
        a_refusal_points_at_its_cause_and_applies_nothing,
        a_transaction_of_several_buffers_arrives_whole_and_its_sets_are_found_again,
        elements_change_together_or_not_at_all,
        a_set_takes_many_of_the_longest_elements_until_it_is_full,
        no_user_data_on_a_set_that_is_used_crashes_the_library,
        a_failure_of_the_filter_is_raised_and_applies_nothing,
        another_user_of_the_library_in_the_process_sees_every_set,
    ],
)
def test_that(check, library):
    python = newer_nft.with_its_library(sys.executable) if library == "newer" else [sys.executable]
    namespaces = ["--net"] if os.geteuid() == 0 else ["--net", "--map-root-user"]
    code = f"from {__name__} import *; {check.__name__}()"
    result = subprocess.run(["unshare", *namespaces, *python, "-c", code], cwd=m.ROOT, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr


def test_a_function_that_the_library_does_not_call_is_an_error():
    with pytest.raises(OSError, match="calls of getppid cannot be found"):
        interpose(nftables.load(), "nft_ctx_new", "getppid", ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0))
