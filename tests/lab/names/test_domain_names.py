"""Egress by DNS name, with a resolver that says whatever the test wants."""

import os
import signal
import socket
import struct
import time
from contextlib import contextmanager
from ipaddress import ip_address

import dns.message
import pytest

from policy.learnt_names import MAX_LIVE_PER_POD
from policy.nftables.flow_log import FLOW_LOG_GROUP
from proxy.dns.journal import FILE_NAME
from tests import manifests as m
from tests.lab.names.resolver import DNS_POD, Resolver
from tests.lab.names.world import NAME, TWIN, World, allow_names
from tests.lab.other_agents import agents_arguments, start_agent, start_patched_agent
from tests.lab.site import CLIENT, SERVER, SILENCE, arrives, eventually, is_cut, sites, talks, udp
from tests.lab.wiring import condition
from tests.platforms import every_platform
from tests.release import checkout

OUTSIDE_6, ROGUE, METADATA = "2001:db8:9::1", "203.0.113.53", "100.100.100.200"


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("routed", "audit"), id="node table, enrolled"),
        pytest.param(("redirect", None), id="pod tables"),
        pytest.param(("bridge", None), id="bridge", marks=every_platform),
        pytest.param(("redirect", "audit"), id="pod tables, enrolled", marks=every_platform),
    ],
)
def world(request):
    datapath, mesh = request.param
    with sites() as start:
        yield World(start(datapath=datapath, arguments=["--dns-ttl-floor=0", "--dns-grace=1s"]), mesh)


def lines_to(site, **destination):
    return [line for line in site.logs("connection") if destination.items() <= line["destination"].items()]


@contextmanager
def own_rule(site, pod, rule):
    """A rule of the pod's own, for what it sends."""
    chain = f"chain sent {{ type filter hook output priority -400; {rule}; }}"
    site.run(pod, "nft", "-f", "-", stdin=f"table inet own {{ {chain}; }}")
    try:
        yield
    finally:
        site.run(pod, "nft", "delete table inet own")


def test_a_pod_reaches_only_what_it_has_itself_looked_up_under_an_allowed_name(world):
    site = world.site
    world.apply(allow_names("API.Example.com.", "*.cdn.example.com"))
    allowed = [NAME, "a.cdn.example.com", "a.b.cdn.example.com"]
    denied = ["cdn.example.com", "xcdn.example.com", "www.example.com", f"{NAME}.shop.svc.cluster.local"]
    for name in (*allowed, *denied):
        address = world.host(name)
        assert site.is_refused(CLIENT, address)
        assert world.look_up(name.swapcase()) == [address]
        assert site.works(CLIENT, address) if name in allowed else site.is_refused(CLIENT, address), name
        assert site.is_refused(TWIN, address)
    line = eventually(
        lambda: [each for each in site.logs("connection") if each["destination"].get("name") == denied[2]]
    )
    assert (line[0]["verdict"], line[0]["source"]["pod"]) == ("deny", CLIENT)


def test_only_the_end_of_the_cname_chain_is_learnt(world):
    site = world.site
    world.apply(allow_names(NAME))
    end, stray, by_search = world.host(), world.host(), world.host()
    world.resolver.records[NAME] = [
        *(f"{NAME} 300 CNAME edge.other.net.", f"edge.other.net 300 A {end}"),
        f"unrelated.example.com 300 A {stray}",
    ]
    searched = f"{NAME}.shop.svc.cluster.local"
    world.resolver.records[searched] = [f"{searched} 300 CNAME {NAME}.", f"{NAME} 300 A {by_search}"]
    assert world.look_up() == [end, stray]
    assert world.look_up(searched) == [by_search]
    assert site.works(CLIENT, end)
    assert site.works(CLIENT, by_search)
    assert site.is_refused(CLIENT, stray)


@pytest.mark.parametrize("tcp", [False, True], ids=["in fragments", "over TCP"])
def test_a_long_answer_is_learnt_whole(world, tcp):
    world.apply(allow_names(NAME))
    first, last = world.host(), world.host()
    addresses = [first, *(str(ip_address("192.0.2.1") + number) for number in range(150)), last]
    world.resolver.records[NAME] = [f"{NAME} 300 A {address}" for address in addresses]
    assert len(world.look_up(tcp=tcp)) == len(addresses)
    assert world.site.works(CLIENT, first)
    assert world.site.works(CLIENT, last)


def test_ipv6_answers_and_addresses(world):
    site = world.site
    world.apply(allow_names(NAME))
    server = str(site.address(DNS_POD, 6))
    Resolver(site, DNS_POD, 6, server).records[NAME] = [f"{NAME} 300 AAAA {OUTSIDE_6}"]
    assert site.is_refused(CLIENT, OUTSIDE_6, version=6)
    assert world.look_up(server=server, kind="AAAA") == [OUTSIDE_6]
    assert site.works(CLIENT, OUTSIDE_6, version=6)


def test_an_answer_from_another_resolver_or_to_no_question_opens_nothing(world):
    site = world.site
    world.apply(allow_names(NAME))
    address = world.host(NAME)
    Resolver(site, ROGUE, address=ROGUE).records = world.resolver.records
    assert world.look_up(server=ROGUE) == [address]

    listener, resolver = udp(site, CLIENT, 5300), (str(site.address(DNS_POD, 4)), 53)
    asked, never_asked = dns.message.make_query("other.example.com", "A"), dns.message.make_query(NAME, "A")
    never_asked.id = asked.id
    listener.sendto(asked.to_wire(), resolver)
    assert listener.recv(512)
    forged = world.resolver.answer(never_asked).to_wire()
    for message in (forged, forged[:20], b"\xff" * 40):
        world.resolver.socket.sendto(message, (str(site.address(CLIENT, 4)), 5300))
        assert listener.recv(512) == message
    assert site.is_refused(CLIENT, address)
    assert world.look_up() == [address]
    assert site.works(CLIENT, address)


def test_a_name_never_opens_a_pod_a_node_or_a_metadata_service(world):
    site = world.site
    world.apply(allow_names(NAME))
    control, closed = world.host(), [SERVER, "node-a", "node-b", METADATA]
    addresses = [control, *(site.address(each, 4) for each in closed)]
    world.resolver.records[NAME] = [f"{NAME} 300 A {address}" for address in addresses]
    assert len(world.look_up()) == len(addresses)
    assert site.works(CLIENT, control)
    assert all(site.is_refused(CLIENT, each, version=4) for each in closed)
    world.apply()
    assert all(site.works(CLIENT, each, version=4) for each in closed)


def test_open_flows_outlive_the_ttl_and_not_the_rule(world):
    site = world.site
    world.apply(allow_names(NAME))
    address = world.host(NAME, ttl=1)
    receiver, sender = udp(site, address, 8080, address), udp(site, CLIENT)
    looked_up_at = time.monotonic()
    world.look_up()
    client, server = site.connect(CLIENT, address)
    assert arrives(receiver, sender, (address, 8080))
    assert arrives(sender, receiver, (str(site.address(CLIENT, 4)), sender.getsockname()[1]))
    eventually(lambda: site.dial(CLIENT, address, 8080) == "refused")
    assert time.monotonic() > looked_up_at + 2
    world.apply(allow_names(NAME, "another.example.com"))
    assert talks(client, server)
    assert arrives(receiver, sender, (address, 8080))
    world.apply(allow_names("another.example.com"))
    assert is_cut(client)
    assert not arrives(receiver, sender, (address, 8080))


@pytest.mark.parametrize("kind", ["AdminNetworkPolicy", "ClusterNetworkPolicy"])
def test_an_admin_policy_allows_names_on_its_ports(world, kind):
    site, names, everything = world.site, {"domainNames": [NAME]}, {"networks": ["0.0.0.0/0"]}
    to_dns = {"namespaces": {"matchLabels": {"kubernetes.io/metadata.name": "kube-system"}}}
    if kind == "AdminNetworkPolicy":
        by_name = m.egress("Allow", names, ports=[{"portNumber": {"protocol": "TCP", "port": 8080}}])
        policy = m.admin_policy("p", egress=[m.egress("Allow", to_dns), by_name, m.egress("Deny", everything)])
    else:
        by_name = m.egress("Accept", names, protocols=[{"tcp": {"destinationPort": {"number": 8080}}}])
        rules = [m.egress("Accept", to_dns), by_name, m.egress("Deny", everything)]
        policy = m.cluster_network_policy("p", "Admin", egress=rules)
    world.apply(policy)
    address = world.host(NAME)
    world.look_up()
    assert site.works(CLIENT, address)
    assert site.is_silent(CLIENT, address, 9090)


def test_an_audited_pods_log_has_the_name_and_enforcing_keeps_what_it_has_looked_up(world):
    site = world.site
    world.apply()
    world.apply(allow_names(mode="Audit"))
    address = world.host("audited.example.com")
    world.look_up("audited.example.com")
    connection = site.connect(CLIENT, address)
    [line] = eventually(lambda: lines_to(site, address=address))
    assert (line["destination"]["name"], line["audit"]["finding"]) == ("audited.example.com", "would be denied")
    world.apply(allow_names("audited.example.com"))
    assert talks(*connection)
    assert site.works(CLIENT, address)


def test_what_was_learnt_survives_a_crash_and_a_hand_over(world):
    site = world.site
    world.apply(allow_names(NAME))
    known = world.host(NAME)
    world.look_up()
    connection = site.connect(CLIENT, known)
    site.lab.stop_agent("node-a", signal.SIGKILL)
    new = world.host(NAME)
    assert world.look_up() == [new]
    assert site.works(CLIENT, known)
    assert site.is_silent(CLIENT, new)
    site.lab.start_agent("node-a")
    world.look_up()
    site.lab.restart_agent("node-a")
    assert site.works(CLIENT, known)
    assert site.works(CLIENT, new)
    assert talks(*connection)
    assert site.is_refused(TWIN, known)


def test_a_pod_with_no_such_rule_is_not_watched(world):
    def taps():
        return sum(len(world.site.run(at, "ss", "-H0a", "-f", "link").splitlines()) for at in ("node-a", CLIENT, TWIN))

    world.apply(allow_names(NAME))
    watching = eventually(taps)
    world.apply(allow_names())
    eventually(lambda: taps() == watching - 2)


@every_platform
def test_a_flood_of_answers_is_bounded_and_spares_an_open_connection(world):
    site = world.site
    world.apply(allow_names(NAME))
    first = world.host(NAME)
    world.look_up()
    connection = site.connect(CLIENT, first)
    for block in range(3 * MAX_LIVE_PER_POD // 250 + 2):
        world.resolver.records[NAME] = [f"{NAME} 300 A 198.18.{block}.{number}" for number in range(250)]
        world.look_up(tcp=True)
    last = world.host(NAME)
    world.look_up()
    assert site.works(CLIENT, last)
    assert site.is_refused(CLIENT, first)
    site.lab.restart_agent("node-a")
    world.apply(allow_names(NAME, "another.example.com"))
    assert talks(*connection)
    journal = site.agent_directory("node-a") / FILE_NAME
    eventually(lambda: MAX_LIVE_PER_POD < journal.read_text().count("\n") <= 2 * MAX_LIVE_PER_POD)
    world.apply(allow_names(NAME))
    assert talks(*connection)


@every_platform
def test_a_pod_cannot_have_the_agent_send_a_packet_from_another_pod(world):
    site = world.site
    world.apply(allow_names(NAME))
    address = world.host()
    receiver, posing = udp(site, address, 53, address), udp(site, TWIN, 0, str(site.address(CLIENT, 4)))
    report = f'udp dport 53 log prefix "unknown_address ingress" group {FLOW_LOG_GROUP} drop'
    with own_rule(site, TWIN, report), pytest.raises(PermissionError):
        posing.sendto(b"posing", (address, 53))
    assert site.is_refused(TWIN, address)  # the agent answers this after the report
    world.apply(allow_names(NAME, "another.example.com"))
    assert arrives(receiver, udp(site, CLIENT), (address, 53))


@every_platform
@pytest.mark.parametrize("owner", ["load balancer", "Service network"])
def test_a_looked_up_address_is_closed_while_it_is_for_services(world, owner):
    site = world.site
    world.apply(allow_names(NAME))
    address = world.host(NAME)
    world.look_up()
    client, _ = site.connect(CLIENT, address)
    if owner == "load balancer":
        claim = m.service("shop/front", {"app": "server"}, [{"port": 9090}], type="LoadBalancer")
        claim["status"] = {"loadBalancer": {"ingress": [{"ip": address}]}}
    else:
        claim = m.document("networking.k8s.io/v1", "ServiceCIDR", "more", spec={"cidrs": [f"{address}/32"]})
    world.apply(allow_names(NAME), claim)
    assert site.dial(CLIENT, address, 8080, SILENCE) in ("refused", "silent")
    assert owner != "load balancer" or is_cut(client)
    world.apply(allow_names(NAME))
    assert site.works(CLIENT, address)


@every_platform
def test_a_packet_that_the_table_denies_again_is_not_sent_a_third_time(world):
    site, address = world.site, "2001:db8:9::2"
    no_udp = m.egress("Deny", m.ANYONE, ports=[{"protocol": "UDP", "port": 8080}])
    world.apply(allow_names(NAME), m.identity_policy("shop/no-udp", egress=[no_udp]))
    world.resolver.records[NAME] = [f"{NAME} 300 AAAA {address}"]
    world.look_up(kind="AAAA")
    assert site.works(CLIENT, address, version=6)
    sender = site.socket(CLIENT, 6, socket.SOCK_DGRAM)
    sender.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_DSTOPTS, bytes([0, 0, 1, 4, 0, 0, 0, 0]))  # only padding
    with own_rule(site, CLIENT, f"ip6 daddr {address} udp dport 8080 counter"):
        sender.sendto(b"hidden from the agent", (address, 8080))
        eventually(lambda: "packets 1 " not in site.run(CLIENT, "nft", "list table inet own"))
        assert "packets 2 " in site.run(CLIENT, "nft", "list table inet own")


@every_platform
def test_a_service_that_takes_a_resolvers_address_as_its_external_ip_is_not_trusted(world):
    site, resolver = world.site, str(world.site.address(DNS_POD, 4))
    ports = [{"port": 53, "protocol": "UDP"}]
    world.apply(allow_names(NAME), m.service("shop/posing", {"app": "server"}, ports, externalIPs=[resolver]))
    address = world.host(NAME)
    Resolver(site, SERVER, 4).records = world.resolver.records
    assert world.look_up(server=resolver) == [address]
    assert site.is_refused(CLIENT, address)
    eventually(lambda: "Service shop/posing" in str(condition(site, "node-a").warnings))
    world.apply(allow_names(NAME))
    assert world.look_up(server=resolver) == [address]
    assert site.works(CLIENT, address)


@every_platform
def test_a_looked_up_address_is_closed_once_the_node_has_it(world):
    site = world.site
    world.apply(allow_names(NAME))
    address = world.host(NAME)
    world.look_up()
    assert site.works(CLIENT, address)
    site.listen("node-a", 8080, 4)
    site.run("node-a", "ip", "address", "add", address, "dev", "lo")
    try:
        eventually(lambda: site.dial(CLIENT, address, 8080) == "refused")
    finally:
        site.run("node-a", "ip", "address", "del", f"{address}/32", "dev", "lo")


@every_platform
def test_one_pods_long_answers_do_not_hold_up_another_pod(world):
    site, name = world.site, "long.example.com"
    world.apply(allow_names(NAME))
    address, agent = world.host(), site.agent_pid("node-a")
    query = dns.message.make_query(name, "A")
    wire = world.resolver.answer(query).to_wire()
    records = [struct.pack("!HHHIHI", 0xC00C, 1, 1, 300, 4, int(ip_address("198.19.0.0")) + n) for n in range(4000)]
    long_answer = wire[:6] + len(records).to_bytes(2) + wire[8:] + b"".join(records)
    world.resolver.canned[query.to_wire()] = long_answer
    asker, resolver = udp(site, CLIENT, 5301), (str(site.address(DNS_POD, 4)), 53)
    os.kill(agent, signal.SIGSTOP)
    try:
        for _ in range(40):
            asker.sendto(query.to_wire(), resolver)
            assert asker.recv(65535) == long_answer
        asker.sendto(b"to be decided", (address, 8080))
    finally:
        os.kill(agent, signal.SIGCONT)
    began = time.monotonic()
    assert site.is_refused(TWIN, address)
    assert time.monotonic() < began + 1.5
    eventually(lambda: site.dial(CLIENT, address, 8080, SILENCE) == "refused")


@every_platform
def test_removing_the_last_name_rule_cuts(world):
    world.apply(allow_names(NAME))
    address = world.host(NAME)
    world.look_up()
    client, server = world.site.connect(CLIENT, address)
    assert talks(client, server)
    world.apply(allow_names())
    assert is_cut(client)
    assert world.site.is_refused(CLIENT, address)


@every_platform
def test_a_pod_inherits_no_names_from_the_one_that_it_replaces_nor_from_the_journal(world):
    site, journal = world.site, world.site.agent_directory("node-a") / FILE_NAME
    world.apply(allow_names(NAME))
    address, own_address = world.host(NAME), site.address(CLIENT, 4)
    world.look_up()
    assert site.works(CLIENT, address)
    learnt = journal.read_bytes()
    assert address.encode() in learnt
    world.apply(allow_names(NAME), client_account="successor")
    assert site.address(CLIENT, 4) == own_address
    assert site.is_refused(CLIENT, address)
    site.lab.stop_agent("node-a", signal.SIGKILL)
    journal.write_bytes(learnt + b'["",[],[],9,' + b"[" * 100_000)
    site.lab.start_agent("node-a")
    assert site.is_refused(CLIENT, address)
    world.look_up()
    assert site.works(CLIENT, address)


@every_platform
@pytest.mark.parametrize("killed", [False, True], ids=["by a hand-over", "after a kill"])
def test_the_release_closes_what_names_have_opened(new_site, killed):
    site = new_site(datapath="routed")
    world = World(site, None)
    # The release refuses a file whose identity policy has a name, so this is an admin policy.
    world.apply(allow_names(), m.admin_policy("p", egress=[m.egress("Allow", {"domainNames": [NAME]})]))
    address = world.host(NAME)
    world.look_up()
    client, server = site.connect(CLIENT, address)
    assert talks(client, server)
    arguments = agents_arguments(site, "node-a")
    if killed:
        os.kill(site.agent_pid("node-a"), signal.SIGKILL)
    start_agent(site, "node-a", checkout.python(), arguments)
    assert is_cut(client)
    assert world.look_up() == [address]
    assert site.is_refused(CLIENT, address)


@every_platform
def test_a_link_that_cannot_be_watched_is_reported_and_tried_again(new_site, tmp_path):
    site, obstacle = new_site(datapath="routed"), tmp_path / "obstacle"
    world = World(site, None)
    site.expect_error("look-ups not watched")
    patch = (
        "import os, proxy.dns.watch as watch\n"
        "def fail(*_): raise OSError(24, 'Too many open files')\n"
        "real = watch.PortTap\n"
        f"watch.PortTap = lambda *given: (fail if os.path.exists({str(obstacle)!r}) else real)(*given)"
    )
    obstacle.touch()
    start_patched_agent(site, "node-a", patch)
    eventually(lambda: "cannot be watched" in str(condition(site, "node-a").warnings))
    address = world.host(NAME)
    world.look_up()
    assert site.is_refused(CLIENT, address)
    obstacle.unlink()
    eventually(lambda: "cannot be watched" not in str(condition(site, "node-a").warnings))
    world.look_up()
    assert site.works(CLIENT, address)
