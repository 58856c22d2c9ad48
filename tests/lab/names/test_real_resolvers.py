"""Egress by DNS name, with dnsmasq as the cluster's resolver, and glibc's, musl's and Go's resolvers in the pods."""

from contextlib import ExitStack

import pytest
import yaml
from click.testing import CliRunner

from bench import outside
from tests import manifests as m
from tests.lab.names import clients, servers
from tests.lab.names.clients import LIBRARIES, SEARCH_PATH
from tests.lab.names.moving import first_outcomes, outside_peers, requests_while_records_change
from tests.lab.names.resolver import DNS_ADDRESS, DNS_POD, DNS_SERVICE
from tests.lab.site import CLIENT, eventually, sites
from tests.lab.test_dns_cache import CACHE, UNTRACKED
from tests.platforms import every_platform
from watchword.cli.main import main

NAME, OTHER = "api.example.com", "other.example.com"
ALIAS, EDGE = "www.example.com", "edge.cdn.example.net"  # the first is a CNAME for the second
FIRST_ADDRESS = str(next(outside.NETWORK.hosts()))  # the first that the resolver gives out
KUBE_DNS = {"service": {"namespace": "kube-system", "name": "kube-dns"}}
DEFAULT_DENY = {"subject": {"namespaces": ["shop"]}, "defaultDeny": ["Egress"]}
LAYOUTS = {
    "node table": ("routed", None),
    "node table, enrolled": ("routed", "enforce"),
    "pod tables": ("redirect", None),
    "pod tables, enrolled": ("redirect", "enforce"),
}


def layouts(usual):
    """`make test` has time for one."""
    return [pytest.param(name, marks=() if name == usual else every_platform) for name in LAYOUTS]


def allow(*names, resolvers=(KUBE_DNS,)):
    by_name = m.egress("Allow", *({"domainName": name} for name in names), ports=[{"port": servers.PORT}])
    return m.identity_policy("shop/out", egress=[m.egress("Allow", *resolvers), by_name])


def default_deny(**spec):
    return m.cluster_identity_policy("egress", **DEFAULT_DENY, **spec)


class Shop:
    """A namespace with a client pod, the cluster's resolver on another node, and a server outside."""

    def __init__(self, site, mesh, *policies, versions=(4,)):
        self.site, self._mesh = site, mesh
        self.apply(*policies)
        for version in versions:
            outside.route_to_host(site.lab, outside.NETWORK if version == 4 else outside.NETWORK_6)
            servers.greet_everyone(site, outside.HOSTS[version])
        options = "--local=/#/", f"--cname={ALIAS},{EDGE}"
        self.dns = site.resources.enter_context(servers.resolver(site.command(DNS_POD), *options))

    def apply(self, *policies):
        self.site.apply(
            m.node("node-a", ["172.18.0.2", "fd00:18::2"], ["10.244.1.0/24", "fd00:244:1::/64"]),
            m.node("node-b", ["172.18.0.3", "fd00:18::3"], ["10.244.2.0/24", "fd00:244:2::/64"]),
            *(m.namespace("shop", self._mesh), m.pod(CLIENT, "node-a"), m.pod(DNS_POD, "node-b"), DNS_SERVICE),
            *policies,
        )

    def client(self, library, *options, resolver=DNS_ADDRESS):
        return clients.client(self.site.command(CLIENT), library, resolver, *options)


@pytest.fixture(scope="module", params=layouts("pod tables"))
def shop(request):
    datapath, mesh = LAYOUTS[request.param]
    with sites() as start:
        yield Shop(start(datapath=datapath), mesh, default_deny(), allow(NAME, ALIAS), versions=(4, 6))


def all_are(outcome, addresses):
    return dict.fromkeys(addresses, outcome)


@pytest.mark.parametrize("layout", layouts("node table, enrolled"))
def test_a_namespace_goes_from_audit_to_a_default_deny_by_name_with_no_failed_request(new_site, layout):
    datapath, mesh = LAYOUTS[layout]
    site = new_site(datapath=datapath, arguments=["--dns-ttl-floor=0", "--dns-grace=1s"])
    shop = Shop(site, mesh, default_deny(mode="Audit"))
    running = [site.resources.enter_context(shop.client(library)) for library in LIBRARIES]

    with requests_while_records_change(running, ALIAS, lambda: shop.dns.move(EDGE)) as wait_for_new_address:
        wait_for_new_address()
        eventually(lambda: any(line["destination"].get("name") for line in site.logs("connection")))
        result = CliRunner().invoke(main, ["suggest", "--egress", "-n", "shop", str(site.lab.log_path("node-a"))])
        suggested = list(yaml.safe_load_all(result.stdout))
        assert outside_peers(suggested) == [{"domainName": ALIAS}], result.output

        shop.apply(default_deny(mode="Audit"), *suggested)
        wait_for_new_address()
        assert site.works(CLIENT, "203.0.113.9")
        shop.apply(default_deny(), *suggested)
        for _ in range(3):  # by then, the addresses from before the default deny have expired
            wait_for_new_address()
    assert running[0].fetch(FIRST_ADDRESS) == {FIRST_ADDRESS: "refused"}
    assert site.is_refused(CLIENT, "203.0.113.9")
    other = shop.dns.move(OTHER)
    assert all(client.fetch(OTHER) == all_are("refused", other) for client in running)


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_name_is_found_at_the_end_of_the_search_path_in_both_ip_versions(shop, library):
    addresses, other = (shop.dns.move(name, 2, versions=(4, 6)) for name in (NAME, OTHER))
    with shop.client(library) as client:
        assert all(client.fetch(address) == {address: "refused"} for address in addresses)
        with shop.dns.questions() as asked:
            assert client.fetch(NAME) == all_are("ok", addresses)
        assert asked == [*((f"{NAME}.{suffix}", "UDP") for suffix in SEARCH_PATH), (NAME, "UDP")]
        assert client.fetch(OTHER) == all_are("refused", other)
        assert client.retransmitted_syns() == 0


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_name_that_the_search_path_completes_is_another_name(shop, library):
    completed, real = shop.dns.move(f"{ALIAS}.{SEARCH_PATH[1]}"), shop.dns.move(EDGE)
    with shop.client(library) as client:
        assert client.fetch(ALIAS) == all_are("refused", completed)
        assert client.fetch(f"{ALIAS}.") == all_are("ok", real)


# musl has no EDNS, and no TCP before version 1.2.4.
@pytest.mark.parametrize(
    ("library", "options", "count", "protocols"),
    [
        pytest.param("glibc", ["edns0"], 60, ["UDP"], id="glibc, with EDNS"),
        pytest.param("glibc", [], 60, ["UDP", "TCP"], id="glibc, with no EDNS"),
        pytest.param("glibc", ["edns0"], 150, ["UDP", "TCP"], id="glibc, too long for EDNS"),
        pytest.param("glibc", ["use-vc"], 150, ["TCP"], id="glibc, TCP alone"),
        pytest.param("Go", [], 60, ["UDP"], id="Go, with EDNS"),
        pytest.param("Go", [], 150, ["UDP", "TCP"], id="Go, too long for EDNS"),
        pytest.param("Go", ["use-vc"], 150, ["TCP"], id="Go, TCP alone"),
        pytest.param("musl", [], 25, ["UDP"], id="musl, as much as fits a plain datagram"),
    ],
)
def test_every_address_of_a_long_answer_is_open(shop, library, options, count, protocols):
    addresses = shop.dns.move(NAME, count)
    with shop.client(library, *options) as client:
        assert client.fetch(addresses[-1]) == {addresses[-1]: "refused"}
        with shop.dns.questions() as asked:
            assert client.fetch(NAME) == all_are("ok", addresses)
        # glibc repeats the whole look-up each time that it has to enlarge its buffer for the result.
        assert list(dict.fromkeys(protocol for name, protocol in asked if name == NAME)) == protocols
        assert client.retransmitted_syns() == 0


@every_platform
@pytest.mark.parametrize("address", [CACHE, DNS_ADDRESS])
@pytest.mark.parametrize("pod_tables", ["off", "on"])
def test_answers_from_a_cache_on_the_node_count(new_site, pod_tables, address):
    """As NodeLocal DNSCache, it answers at its own address and at the Service's, and neither is tracked."""
    site = new_site(arguments=[f"--pod-tables={pod_tables}", "--service-network=10.96.0.0/12"])
    resolvers = KUBE_DNS, {"cidr": f"{CACHE}/32"}, {"cidr": f"{DNS_ADDRESS}/32"}
    shop = Shop(site, "enforce", default_deny(), allow(NAME, resolvers=resolvers))
    site.run("node-a", "ip", "-batch", "-", stdin=f"address add {CACHE} dev lo\naddress add {DNS_ADDRESS} dev lo\n")
    site.run("node-a", "nft", "-f", "-", stdin=UNTRACKED)
    options = f"--server={site.address(DNS_POD, 4)}", f"--listen-address={CACHE},{DNS_ADDRESS}", "--bind-interfaces"
    with ExitStack() as stack:
        cache = stack.enter_context(servers.resolver(site.command("node-a"), *options))
        running = [stack.enter_context(shop.client(library, resolver=address)) for library in LIBRARIES]
        with requests_while_records_change(running, NAME, lambda: shop.dns.move(NAME)) as wait_for_new_address:
            wait_for_new_address()
        other = shop.dns.move(OTHER)
        assert all(client.fetch(OTHER) == all_are("refused", other) for client in running)

        many = shop.dns.move(NAME, 150)
        with cache.questions() as asked:
            assert first_outcomes(running[0], NAME, many) == dict.fromkeys(many, "ok")
        assert (NAME, "TCP") in asked


@every_platform
def test_a_retransmitted_syn_would_be_noticed(site):
    shop = Shop(site, None, m.network_policy("shop/silent", policyTypes=["Egress"]))
    with shop.client("glibc") as client:
        assert client.retransmitted_syns() == 0
        assert site.is_silent(CLIENT, "203.0.113.9")
        assert client.retransmitted_syns() > 0
