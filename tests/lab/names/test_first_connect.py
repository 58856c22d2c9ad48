"""The races between a pod's first connect to a looked-up address, and the agent's learning of that address."""

import errno
import os
import select
import signal
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import dns.message
import pytest

from tests.lab.names.resolver import DNS_ADDRESS
from tests.lab.names.world import NAME, World, allow_names
from tests.lab.other_agents import SlowPass, flag_file, start_patched_agent
from tests.lab.site import CLIENT, PATIENCE, eventually, is_cut, sites, talks, udp

# Each fault lasts while a file of its name exists.
FAULTS = """
import pathlib, trio
from kernel import nftables
from proxy.dns.learner import NameLearner
from proxy.pod_tables import element_writes

folder = pathlib.Path({folder!r})
read, learn, encode = NameLearner._read, NameLearner._learn, nftables.encode_change

async def late_read(*given):
    while (folder / "unread answers").exists():
        await trio.sleep(0.01)
    await read(*given)

def short_learn(learner, watch, seconds):
    return learn(learner, watch, 0 if (folder / "no time to catch up").exists() else seconds)

def refused_change(table, removed, added):
    if (folder / "refused elements").exists() and "198.51.100." in str(added):
        (folder / "refused").touch()
        removed = dict(absent_set=["192.0.2.1"])
    return encode(table, removed, added)

NameLearner._read, NameLearner._learn = late_read, short_learn
nftables.encode_change = element_writes.encode_change = refused_change
"""


@pytest.fixture(scope="module", params=["routed", "redirect"], ids=["node table", "pod tables"])
def world(request, tmp_path_factory):
    with sites() as start:
        world = World(start(datapath=request.param), None)
        world.faults = tmp_path_factory.mktemp("faults")
        world.slow_pass = SlowPass(world.faults)
        start_patched_agent(world.site, "node-a", world.slow_pass.patch + FAULTS.format(folder=str(world.faults)))
        yield world


def fault(world, name):
    return flag_file(world.faults / name)


@contextmanager
def during_a_long_pass(world):
    """The lab is busy meanwhile, so make any sockets before."""
    with ThreadPoolExecutor() as threads, world.slow_pass.held():
        applying = threads.submit(world.apply, allow_names(NAME, "other.example.com"))
        world.slow_pass.wait_until_begun()
        yield
    applying.result()


def look_up_with(asker):
    asker.sendto(dns.message.make_query(NAME, "A").to_wire(), (DNS_ADDRESS, 53))
    asker.recv(512)


def retransmissions(client):
    return struct.unpack_from("100xI", client.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 104))[0]


def test_a_connect_that_comes_before_the_agent_has_read_the_answer_is_not_lost(world):
    site = world.site
    world.apply(allow_names(NAME))
    address, client, sender = world.host(NAME), site.socket(CLIENT, 4), udp(site, CLIENT)
    receiver = udp(site, address, 8080, address)
    agent = site.agent_pid("node-a")
    world.look_up("other.example.com")  # a pod table needs the agent for its first contact with the resolver
    client.setblocking(False)
    os.kill(agent, signal.SIGSTOP)
    try:
        assert world.look_up() == [address]
        client.connect_ex((address, 8080))
        sender.sendto(b"first", (address, 8080))
    finally:
        os.kill(agent, signal.SIGCONT)
    client.settimeout(15)
    assert talks(client, site.accept(address, 8080))
    assert retransmissions(client) == 0
    assert receiver.recv(100) == b"first"


def test_a_first_connect_does_not_wait_for_a_pass(world):
    site = world.site
    world.apply(allow_names(NAME))
    address = world.host(NAME)
    asker, control, client = udp(site, CLIENT), site.socket(CLIENT, 4), site.socket(CLIENT, 4)
    with during_a_long_pass(world):
        with pytest.raises(ConnectionRefusedError):
            control.connect((address, 8080))
        look_up_with(asker)
        client.connect((address, 8080))
        server = site.accept(address, 8080)
        assert talks(client, server)
        assert retransmissions(client) == 0
    assert talks(client, server)


def test_enforcing_spares_a_connection_whose_answer_the_agent_has_yet_to_read(world):
    world.apply()  # the pod gets a new watch with the next policy
    named, unnamed = world.host(NAME), world.host()
    with fault(world, "unread answers"):
        world.apply(allow_names(NAME, mode="Audit"))
        # The agent reads a pod's answers when it logs a flow. So have this flow logged before the look-up, not after.
        assert world.site.works(CLIENT, named)
        control, _ = world.site.connect(CLIENT, unnamed)
        eventually(lambda: unnamed in str(world.site.logs("connection")))
        world.look_up()
        client, server = world.site.connect(CLIENT, named)
        world.apply(allow_names(NAME))
    assert is_cut(control)
    assert talks(client, server)


@pytest.mark.parametrize("name", [NAME, "other.example.com"])
def test_a_first_connect_is_decided_as_soon_as_a_backlog_of_answers_is_read(world, name):
    site = world.site
    world.apply()  # the pod gets a new watch with the next policy
    address, client = world.host(name), site.socket(CLIENT, 4)
    client.setblocking(False)
    with fault(world, "unread answers"), fault(world, "no time to catch up"):
        world.apply(allow_names(NAME))
        for _ in range(3):
            world.look_up("unknown.example.com")
        world.look_up(name)
        client.connect_ex((address, 8080))
        eventually(lambda: f'"{address}"' in site.lab.log_path("node-a").read_text())
        assert not select.select([], [client], [], 0)[1]
    assert select.select([], [client], [], PATIENCE)[1]
    assert client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == (0 if name == NAME else errno.ECONNREFUSED)
    assert retransmissions(client) == 0


def test_if_the_kernel_refuses_an_address_the_next_pass_writes_it(world):
    site = world.site
    world.apply(allow_names(NAME))
    address, asker, client = world.host(NAME), udp(site, CLIENT), site.socket(CLIENT, 4)
    client.setblocking(False)
    with during_a_long_pass(world), fault(world, "refused elements"):
        look_up_with(asker)
        client.connect_ex((address, 8080))
        eventually((world.faults / "refused").exists)
    client.settimeout(PATIENCE)
    assert talks(client, site.accept(address, 8080))
