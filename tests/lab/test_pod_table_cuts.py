"""Cutting the open flows of a pod that has a table."""

import select

import pytest

from policy.nftables.pod_layout import POD_TABLE
from tests import manifests as m
from tests.lab.other_agents import CANNOT_DESTROY, start_patched_agent
from tests.lab.pod_tables import NEIGHBOUR, ONLY_CLIENT, ONLY_SERVER, PODS, STRANGER, shop
from tests.lab.site import (
    CLIENT,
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
from tests.lab.test_datapaths import NODES
from tests.lab.wiring import condition, forget_flows, namespace_of, nft
from watchword.fleet.quarantine import Account, policies_for


@pytest.fixture
def site(new_site):
    return new_site(datapath="redirect")


@pytest.mark.parametrize("cause", ["policy", "relabelling", "deletion"])
def test_open_flows_are_cut_and_an_allowed_one_is_not(site, cause):
    from_both = [{"from": [{"podSelector": m.apps(app)} for app in ("client", "neighbour")]}]
    policy = m.network_policy("shop/in", "server", ingress=from_both)
    site.apply(*shop(), policy)
    doomed, spared = site.connect(version=4), site.connect(NEIGHBOUR, version=4)
    sender, receiver = udp(site, CLIENT, 5000), udp(site, SERVER, 53)
    request, reply = (
        (receiver, sender, (str(site.address(SERVER, 4)), 53)),
        (sender, receiver, (str(site.address(CLIENT, 4)), 5000)),
    )
    assert arrives(*request)
    assert arrives(*reply)

    rest = [*NODES, m.namespace("shop"), *PODS[1:]]
    if cause == "policy":
        site.apply(
            *shop(), m.network_policy("shop/in", "server", ingress=[{"from": [{"podSelector": m.apps("neighbour")}]}])
        )
    else:
        site.apply(*rest, *([m.pod(CLIENT, "node-a", app="other")] if cause == "relabelling" else []), policy)
    assert is_cut(doomed[1])
    assert talks(*spared)
    if cause != "deletion":
        assert is_cut(doomed[0])
        assert not arrives(*reply)
        assert not arrives(*request)
        assert sorted(line["protocol"] for line in site.logs("connection", outcome="cut")) == ["TCP", "UDP"]
        site.apply(*shop(), policy)
        assert arrives(*request)


def test_a_quarantine_cuts_and_refuses_its_account_and_spares_the_others(site):
    site.apply(*two_pods(None), m.pod(STRANGER, "node-a"))
    outgoing, incoming, spared = site.connect(), site.connect(SERVER, CLIENT), site.connect(STRANGER)
    site.apply(*two_pods(None), m.pod(STRANGER, "node-a"), *policies_for(Account.parse(CLIENT), "since now"))
    assert all(map(is_cut, (*outgoing, *incoming)))
    assert site.is_refused(CLIENT, SERVER)
    assert site.is_refused(SERVER, CLIENT)
    assert talks(*spared)
    assert site.works(STRANGER)
    reported = condition(site, "node-b")
    assert (reported.pod_tables.total, reported.quarantines.total) == (1, 2)


def test_an_enrolled_pods_plaintext_client_is_cut_when_it_is_relabelled(site):
    def apply(app):
        enrolled = [m.namespace("shop"), m.service_account(SERVER, "audit"), m.pod(SERVER, "node-b")]
        site.apply(*NODES, *enrolled, m.pod(CLIENT, "node-a", app=app), ONLY_CLIENT)

    apply("client")
    ends = site.connect(version=4)
    assert talks(*ends)
    apply("other")
    assert all(map(is_cut, ends))


@pytest.mark.parametrize("version", [4, 6])
@pytest.mark.parametrize("history", ["tracked", "forgotten before", "forgotten after", "new agent", "repaired"])
def test_the_table_stops_a_cut_connection_whose_socket_cannot_be_destroyed(site, version, history):
    def allow(*apps):
        peers = [{"podSelector": m.apps(app)} for app in apps]
        site.apply(*shop(), m.network_policy("shop/in", "server", ingress=[{"from": peers}]))

    def blocks_any():
        return "@blocked" in site.run(SERVER, "nft", "list", "ruleset")

    allow("client", "neighbour")
    start_patched_agent(site, "node-b", CANNOT_DESTROY)
    incoming, outgoing = site.connect(version=version), site.connect(version=version)
    spared = site.connect(NEIGHBOUR, version=version)
    assert all(talks(*ends) for ends in (incoming, outgoing, spared))

    if history == "forgotten before":
        forget_flows(site, SERVER)
    allow("neighbour")
    if history != "tracked":
        forget_flows(site, SERVER)
    if history == "new agent":
        start_patched_agent(site, "node-b", CANNOT_DESTROY)
    elif history == "repaired":
        nft(namespace_of(site, SERVER), f"delete table {POD_TABLE}")
        eventually(blocks_any)
    allow("neighbour", "nobody")  # another review must keep them blocked
    for sender, receiver in (incoming, reversed(outgoing)):
        sender.sendall(b"too late")
        assert is_cut(sender)
        assert not select.select([receiver], [], [], SILENCE)[0]
    assert talks(*spared)
    assert len(site.logs("connection", outcome="cut")) == (4 if history == "new agent" else 2)

    for end in (*incoming, *outgoing):
        abort(end)
    allow("client", "neighbour")
    assert not blocks_any()
    assert site.works(version=version)


def test_a_client_on_a_servers_port_stays_blocked_when_only_its_socket_is_left_to_go_by(site):
    site.apply(*shop())
    start_patched_agent(site, "node-a", CANNOT_DESTROY)
    client, server = site.connect(CLIENT, NEIGHBOUR, version=4, source_port=4000)
    assert talks(client, server)
    site.apply(*shop(), ONLY_SERVER)
    forget_flows(site, CLIENT)
    site.apply(*shop(), ONLY_SERVER, m.network_policy("shop/in", "client", ingress=[{}]))  # for another review
    client.sendall(b"too late")
    assert is_cut(client)
    assert not select.select([server], [], [], SILENCE)[0]


OPEN_DURING_LISTING = """
from kernel.conntrack import Conntrack

def entries(conntrack, ends=None, listing=Conntrack.entries):
    return (entry for entry in listing(conntrack, ends) if entry.original.source_port != 4000)

Conntrack.entries = entries
"""


def test_a_connection_that_opens_while_the_flows_are_listed_is_not_taken_for_an_older_one(site):
    """An older one on this port would be judged as a server's, and this pod admits nobody."""
    site.apply(*shop())
    start_patched_agent(site, "node-a", OPEN_DURING_LISTING)
    ends = site.connect(version=4, source_port=4000)
    site.apply(*shop(), m.network_policy("shop/in", "client", ingress=[]))
    assert talks(*ends)
