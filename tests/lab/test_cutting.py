"""Open connections whose decision turns to deny."""

import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from kernel.conntrack import Conntrack, TcpState
from tests import manifests as m
from tests.lab.other_agents import CANNOT_DESTROY, start_patched_agent
from tests.lab.pod_tables import ONLY_SERVER, STRANGER, shop
from tests.lab.site import (
    CLIENT,
    FROM_CLIENT,
    PATIENCE,
    SERVER,
    SILENCE,
    abort,
    arrives,
    eventually,
    is_cut,
    talks,
    two_pods,
    udp,
)
from tests.lab.wiring import forget_flows, namespace_of, nft


@pytest.mark.parametrize("mesh", [None, "audit"])
@pytest.mark.parametrize("cause", ["ingress policy", "egress policy", "relabelling"])
def test_a_stream_is_cut_when_its_decision_turns(site, mesh, cause):
    def state(app="client", *more):
        admitted = m.network_policy("shop/server", "server", ingress=FROM_CLIENT)
        return *two_pods(mesh), m.pod("shop/victim", "node-a", app=app), admitted, *more

    site.apply(*state())
    bystander, idle, busy = site.connect(), site.connect("shop/victim"), site.connect("shop/victim")
    assert all(talks(*ends) for ends in (bystander, idle, busy))

    def chatter():
        with suppress(ConnectionError):
            for _ in range(20_000):
                busy[1].sendall(b"the server speaks")
                time.sleep(0.001)
            return "never cut"
        return "cut"

    subject = {"serviceAccounts": ["victim"]}
    changed = {
        "ingress policy": state(
            "client", m.identity_policy("shop/no", ingress=[m.ingress("Deny", m.account("shop/victim"))])
        ),
        "egress policy": state("client", m.identity_policy("shop/no", subject=subject, isolate=["Egress"])),
        "relabelling": state("stranger"),
    }
    with ThreadPoolExecutor(1) as threads:
        chatting = threads.submit(chatter)
        site.apply(*changed[cause])
        assert all(is_cut(end) for end in (*idle, busy[0]))
        assert chatting.result(1) == "cut"
    assert talks(*bystander)
    assert [line["source"]["pod"] for line in site.logs("connection", outcome="cut")] == ["shop/victim"] * 2

    site.apply(*state())
    assert site.works("shop/victim")


@pytest.mark.parametrize("datapath", ["redirect", "routed"])
def test_a_denied_client_cannot_reconnect_from_the_port_of_a_connection_that_was_reset(new_site, datapath):
    """After the server's reset, conntrack keeps the entry for 10 s, and takes the client's next SYN for part of it."""

    def apply(app):
        site.apply(*two_pods(None), m.pod("shop/victim", "node-a", app=app), admitted)

    site, admitted = new_site(datapath=datapath), m.network_policy("shop/server", "server", ingress=FROM_CLIENT)
    apply("client")
    client, server = site.connect("shop/victim", version=4, source_port=4000)
    assert talks(client, server)
    abort(server)
    assert is_cut(client)
    client.close()
    apply("stranger")
    with site.socket("shop/victim", 4) as again:
        again.bind(("", 4000))
        again.settimeout(0.3)
        with pytest.raises(TimeoutError):
            again.connect((str(site.address(SERVER, 4)), 8080))


def on_arrival(site, target, rule):
    """Give a pod a firewall of its own, with just this rule."""
    chain = f"chain arriving {{ type filter hook input priority 0; {rule}; }}"
    nft(namespace_of(site, target), f"add table inet own; delete table inet own; table inet own {{ {chain}; }}")


@pytest.mark.parametrize(("version", "new_agent"), [(4, False), (6, False), (4, True)])
def test_a_cut_connection_whose_socket_survives_stays_cut_once_conntrack_has_forgotten_it(site, version, new_agent):
    def allow(*apps):
        rules = [{"from": [{"podSelector": m.apps(app)}]} for app in apps]
        site.apply(*shop(), m.network_policy("shop/in", "server", ingress=rules))

    allow("client", "stranger")
    start_patched_agent(site, "node-b", CANNOT_DESTROY)
    client, server = site.connect(version=version, source_port=4000)
    spared = site.connect(STRANGER, version=version)
    allow("stranger")
    forget_flows(site, "node-b")
    if new_agent:
        start_patched_agent(site, "node-b", CANNOT_DESTROY)
    server.sendall(b"the server speaks first")
    assert is_cut(server)
    assert not select.select([client], [], [], SILENCE)[0]
    assert talks(*reversed(spared))

    abort(client)
    server.close()
    allow("client")
    assert talks(*site.connect(version=version, source_port=4000))


def test_a_cut_connection_to_a_node_stays_cut_once_conntrack_has_forgotten_it(site):
    site.apply(*shop())
    start_patched_agent(site, "node-a", CANNOT_DESTROY)
    (client, server), spared = site.connect(CLIENT, "node-a", version=4), site.connect(STRANGER, "node-a", version=4)
    site.apply(*shop(), ONLY_SERVER)
    forget_flows(site, "node-a")
    server.sendall(b"the server speaks first")
    assert is_cut(server)
    assert not select.select([client], [], [], SILENCE)[0]
    assert talks(*reversed(spared))


def close_only_the_entry(site, tracker, client, server):
    """Send a reset that conntrack in `tracker` sees, but no socket does. With NET_RAW, a short TTL does that."""

    def states():
        with namespace_of(site, tracker).entered(), closing(Conntrack()) as table:
            return {entry.tcp_state for entry in table.entries() if entry.original.source_port == 4000}

    on_arrival(site, SERVER, "tcp flags & rst == rst drop")
    on_arrival(site, CLIENT, "meta l4proto tcp reject with tcp reset")
    server.sendall(b"hello")
    eventually(lambda: states() == {TcpState.CLOSED})
    on_arrival(site, CLIENT, "accept")
    assert client.recv(5) == b"hello"
    assert talks(client, server)


@pytest.mark.parametrize("datapath", ["routed", "redirect"])
def test_a_connection_is_cut_even_if_a_reset_that_its_server_never_got_has_closed_its_entry(new_site, datapath):
    site = new_site(datapath=datapath)
    site.apply(*shop())
    client, server = site.connect(version=4, source_port=4000)
    close_only_the_entry(site, "node-b" if datapath == "routed" else SERVER, client, server)
    site.apply(*shop(), m.network_policy("shop/in", "server", ingress=[]))
    assert is_cut(server)


def test_a_client_on_a_servers_port_is_still_taken_for_the_client_once_its_entry_is_closed(new_site):
    site = new_site(datapath="redirect")
    site.apply(*shop())
    client, server = site.connect(version=4, source_port=4000)
    close_only_the_entry(site, CLIENT, client, server)
    site.apply(*shop(), m.network_policy("shop/in", "client", ingress=[]))
    assert talks(client, server)
    site.apply(*shop(), m.network_policy("shop/out", "client", policyTypes=["Egress"]))
    assert is_cut(client)


@pytest.mark.parametrize("entry", ["closed before the cut", "forgotten after it"])
def test_a_connection_whose_socket_cannot_be_found_stays_cut(site, entry):
    """The server's own NAT hides its socket, as Kata or gVisor would."""
    site.apply(*shop())
    redirect = "chain arriving { type nat hook prerouting priority dstnat; tcp dport 9000 redirect to 8080; }"
    nft(namespace_of(site, SERVER), f"table inet own_nat {{ {redirect}; }}")
    site.listen(SERVER, 8080, 4)
    with site.socket(CLIENT, 4) as client:
        client.bind(("", 4000))
        client.connect((str(site.address(SERVER, 4)), 9000))
        server = site.accept(SERVER, 8080, 4)
        assert talks(client, server)
        if entry == "closed before the cut":
            close_only_the_entry(site, "node-b", client, server)
            on_arrival(site, SERVER, "accept")  # so that it can hear of the cut
        site.apply(*shop(), m.network_policy("shop/in", "server", ingress=[]))
        if entry == "forgotten after it":
            forget_flows(site, "node-b")
        server.sendall(b"the server speaks first")
        assert is_cut(server)
        assert not select.select([client], [], [], SILENCE)[0]


def test_a_udp_flow_is_cut_even_if_the_server_keeps_talking_and_resumes_when_allowed(site):
    site.apply(*two_pods())
    client, server = udp(site, CLIENT, 4000), udp(site, SERVER, 53)
    to_server, to_client = (str(site.address(SERVER)), 53), (str(site.address(CLIENT)), 4000)
    assert arrives(server, client, to_server)
    assert arrives(client, server, to_client)
    site.apply(*two_pods(), m.network_policy("shop/server", "server"))
    assert not arrives(client, server, to_client)
    assert not arrives(server, client, to_server)
    site.apply(*two_pods())
    assert arrives(server, client, to_server)


@pytest.mark.parametrize(
    ("source", "destination"), [("203.0.113.9", SERVER), (CLIENT, "203.0.113.9"), (CLIENT, "node-a")]
)
def test_streams_with_the_outside_and_with_the_node_are_cut_too(site, source, destination):
    site.apply(*two_pods())
    ends, from_own_node = site.connect(source, destination), site.connect("node-b")
    site.apply(*two_pods(), m.network_policy("shop/deny", policyTypes=["Ingress", "Egress"]))
    assert all(map(is_cut, ends))
    assert talks(*from_own_node)


def test_a_change_while_the_agent_was_down_cuts_when_it_is_back(site):
    site.apply(*two_pods(None))
    ends = site.connect()
    site.lab.stop_agent("node-b")
    assert talks(*ends)
    site.apply(*two_pods(None), m.network_policy("shop/deny"))
    assert all(map(is_cut, ends))


def test_a_client_hears_of_a_cut_even_if_its_server_sends_at_that_very_moment(site):
    """The node table answers such a packet with a reset to the server alone."""
    site.apply(*two_pods(None))
    connections = [site.connect() for _ in range(20)]

    def chatter():
        live, deadline = set(connections), time.monotonic() + PATIENCE
        while live and time.monotonic() < deadline:
            for client, server in list(live):
                try:
                    server.send(b".")
                    # A delayed acknowledgement would be answered with a reset too, and hide the fault.
                    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
                except ConnectionError:
                    live.remove((client, server))
        return live

    for _, server in connections:
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with ThreadPoolExecutor(1) as threads:
        uncut = threads.submit(chatter)
        site.apply(*two_pods(None), m.network_policy("shop/deny", "server"))
        assert not uncut.result()
    resets = select.poll()
    for client, _ in connections:
        resets.register(client, select.POLLERR)  # reading would send a window update, which hides the fault too
    eventually(lambda: len(resets.poll(0)) == len(connections), patience=1)
    assert len(site.logs("connection", outcome="cut")) == len(connections)
