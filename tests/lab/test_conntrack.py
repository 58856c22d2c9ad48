"""The ways in which flows are picked out by address: through /proc, by the kernel's filter, and by a search."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests import manifests as m
from tests.lab.site import PROGRAMS

LIST_PORTS = """
import sys
from ipaddress import ip_address
from kernel import conntrack
conntrack._ENTRIES_PER_WALK, conntrack._ENTRIES_PER_BATCH = 0, 2  # as if the table were large
conntrack._MAX_ENTRIES_FROM_PROC = 0
table = conntrack.Conntrack()
next(table.entries())  # a listing that is given up must not leak into the next
for ends in sys.argv[1:]:
    entries = table.entries([ip_address(each) for each in ends.split()])
    print(*sorted({entry.original.destination_port for entry in entries if entry.protocol == 17}))
"""


@pytest.mark.parametrize("prefix", ["10.244.1.", "fd00:1::"])
def test_flows_are_found_by_client_and_by_server(site, prefix):
    pods = [m.pod(f"shop/p{number}", "node-a", f"{prefix}{number}") for number in (11, 12, 13)]
    site.apply(m.node("node-a", ["172.18.0.2", "fd00:172::2"], ["10.244.1.0/24", "fd00:1::/64"]), *pods)
    for port, (client, server) in enumerate([(11, 12), (12, 13), (13, 11)], 1):
        receiver = site.socket(f"shop/p{server}", kind=socket.SOCK_DGRAM)
        receiver.bind(("", port))
        site.socket(f"shop/p{client}", kind=socket.SOCK_DGRAM).sendto(b"x", (f"{prefix}{server}", port))
        assert receiver.recv(1)
    questions = [" ".join(f"{prefix}{each}" for each in (12, *range(100, 100 + more))) for more in (0, 50)]
    assert site.run("node-a", sys.executable, "-c", LIST_PORTS, *questions).splitlines() == ["1 2"] * 2


LIST_SMALL_TABLE = """
import socket, sys, tempfile
from pathlib import Path
from kernel import conntrack, nftables
nftables.run("table inet t { chain c { type filter hook output priority 0; ct state new ct label set 3; }; }")
for family, host in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
    socket.socket(family, socket.SOCK_DGRAM).sendto(b"x", (host, 7))
    listener = socket.create_server((host, 8), family=family)
    socket.create_connection((host, 8)).detach(), listener.detach()
table, walks = conntrack.Conntrack(), []
walk = table._list
table._list = lambda request: walks.append(request) or walk(request)

def show():
    found = sorted((e.original.source.version, e.original.destination_port, e.has_label(3)) for e in table.entries())
    print(len(walks), found)

show()
with tempfile.NamedTemporaryFile("w") as file:  # one line is missing, and another is there twice
    lines = conntrack._PROC_FILE.read_text().splitlines(keepends=True)
    file.write("".join([lines[1], *lines[1:]]))
    file.flush()
    conntrack._PROC_FILE = Path(file.name)
    show()
show()  # there is no such file
"""


needs_proc = pytest.mark.skipif(
    not Path("/proc/net/nf_conntrack").exists(), reason="the kernel lacks NF_CONNTRACK_PROCFS"
)


def run_in_empty_namespace(script):
    """Run a script where conntrack has only the script's flows. In a pod it would also have the self-test's probes."""
    with_loopback = "sh", "-c", 'ip link set lo up && exec "$@"', "-"
    command = ["unshare", "--map-root-user", "--net", *with_loopback, sys.executable, "-c", script]
    return subprocess.run(command, env=PROGRAMS, text=True, stdout=subprocess.PIPE, check=True).stdout


@needs_proc
def test_a_small_table_is_walked_only_if_proc_does_not_name_every_entry():
    everything = [(4, 7, True), (4, 8, True), (6, 7, True), (6, 8, True)]
    printed = run_in_empty_namespace(LIST_SMALL_TABLE).splitlines()
    assert printed == [f"{walks} {everything}" for walks in range(3)]


LIST_WHILE_A_FLOW_COMES_AND_GOES = """
import socket
from kernel import conntrack, nftables
nftables.run("table inet t { chain c { type filter hook output priority 0; ct state new ct label set 3; }; }")
socket.socket(socket.AF_INET, socket.SOCK_RAW, 253).sendto(b"a protocol with no ports", ("127.0.0.1", 0))
sender = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
sender.sendto(b"x", ("127.0.0.1", 7))
table, other = conntrack.Conntrack(), conntrack.Conntrack()

def count_while_the_udp_flow_is_gone():
    other.delete(next(entry for entry in other.entries() if entry.protocol == socket.IPPROTO_UDP))
    count = other.count()
    sender.sendto(b"x", ("127.0.0.1", 7))
    return count

table.count = count_while_the_udp_flow_is_gone
print(sorted(entry.protocol for entry in table.entries()))
"""


@needs_proc
def test_a_flow_that_ends_and_begins_again_during_a_listing_hides_no_other():
    assert run_in_empty_namespace(LIST_WHILE_A_FLOW_COMES_AND_GOES).strip() == "[17, 253]"
