"""The lab's own DNS, as programs under `lab exec` see it."""

import json
import socket
import sys
from pathlib import Path

import pytest

from tests import manifests as m
from tests.lab.names.resolver import look_up
from tests.lab.site import CLIENT, SERVER, two_pods, udp
from tests.platforms import every_platform
from watchword.errors import WatchwordError

EXAMPLE, API, WEB = m.ROOT / "examples/dns-names", "shop/deploy/api", "shop/deploy/web"
PAYMENTS, IMAGES, OTHER, MOVED = (f"203.0.113.{number}" for number in range(10, 14))
# For each HOST:PORT, the address that the C library connects to, or why it does not.
DIAL = """
import socket, sys
for host, port in (argument.split(":") for argument in sys.argv[1:]):
    try:
        print(socket.create_connection((host, port), 10).getpeername()[0])
    except (socket.gaierror, ConnectionRefusedError) as error:
        print("unknown" if error.errno == socket.EAI_NONAME else "refused" if error.errno > 0 else error)
"""


def dial(site, pod, *servers):
    return site.run(pod, sys.executable, "-c", DIAL, *servers).splitlines()


def apply_example(site, *names):
    site.watchword("apply", "-f", EXAMPLE, *(f"--dns-name={name}" for name in names))


@pytest.mark.parametrize("site", [pytest.param("as root", marks=every_platform), "in a user namespace"], indirect=True)
def test_the_example_allows_its_names_and_no_others(site):
    machine = Path("/etc/resolv.conf").read_text()
    outside = f"api.example.com={PAYMENTS}", f"www.example.com={OTHER}", f"edge.example.net={IMAGES}"
    apply_example(site, *outside, "*.cdn.example.com=edge.example.net")
    for address in (PAYMENTS, IMAGES, OTHER, MOVED):
        site.listen(address, 443)
    backend = site.resources.enter_context(site.lab.open_socket(API, socket.AF_INET, socket.SOCK_STREAM))
    backend.bind(("", 8080))
    backend.listen()

    found = dial(site, API, f"{PAYMENTS}:443", "api.example.com:443", "www.example.com:443", "cdn.example.com:443")
    assert found == ["refused", PAYMENTS, "refused", "unknown"]
    assert dial(site, WEB, "api.example.com:443", "eu.img.cdn.example.com:443") == ["refused", IMAGES]
    services = {
        each["name"]: each for each in json.loads(site.watchword("apply", "-f", EXAMPLE, "-o", "json"))["services"]
    }
    assert (
        dial(site, WEB, "api:80", "api.shop:80", "api.shop.svc.cluster.local:80")
        == services["shop/api"]["addresses"] * 3
    )
    assert PAYMENTS in site.run("api.example.com", "ip", "address")  # that `apply` has kept the names

    apply_example(site, f"api.example.com={MOVED}")
    assert dial(site, API, "api.example.com:443", "www.example.com:443") == [MOVED, "unknown"]
    assert Path("/etc/resolv.conf").read_text() == machine


def test_a_lab_gets_dns_only_when_asked_and_makes_up_what_that_needs(site):
    headless = m.service("shop/each", {"app": "server"}, [{"port": 80}], clusterIP="None")
    alias = m.service("shop/pay", None, [], type="ExternalName", externalName="api.example.com.")
    nodes = [
        m.node(name, [f"172.18.0.{n}", f"fd00:18::{n}"], [f"10.244.{n}.0/24", f"fd00:244:{n}::/64"])
        for n, name in ((2, "node-a"), (3, "node-b"))
    ]
    documents = [*nodes, *two_pods()[2:], headless, alias]
    site.apply(*documents)
    assert "kube-dns" not in json.dumps(site.lab.describe().documents)
    assert site.run(CLIENT, "cat", "/etc/resolv.conf") == Path("/etc/resolv.conf").read_text()

    many = [f"198.51.100.{number}" for number in range(1, 101)]
    site.lab.apply(documents, {"API.example.com.": [PAYMENTS, "2001:db8::1"], "many.example.com": many})
    settings = site.run(CLIENT, "cat", "/etc/resolv.conf").splitlines()
    assert settings[0] == "search shop.svc.cluster.local svc.cluster.local cluster.local"
    servers = [line.removeprefix("nameserver ") for line in settings[1:3]]
    assert [":" in server for server in servers] == [False, True]
    for server in servers:
        assert look_up(site, CLIENT, "each.shop.svc.cluster.local", server) == [str(site.address(SERVER, 4))]
        assert look_up(site, CLIENT, "pay.shop.svc.cluster.local", server, "AAAA", tcp=True) == ["2001:db8::1"]

    udp(site, CLIENT).sendto(b"not a query", (servers[0], 53))
    too_long_for_udp = "import socket; print(*socket.gethostbyname_ex('many.example.com')[2])"
    assert set(site.run(CLIENT, sys.executable, "-c", too_long_for_udp).split()) == set(many)

    with pytest.raises(WatchwordError, match="a pod behind its port 53"):
        site.apply(*documents, m.service("kube-system/kube-dns", {"app": "absent"}, [{"port": 53}]))
    # The resolver follows the Service to a pod of the user's, at that pod's own port.
    ports = [{"port": 53, "protocol": "UDP", "targetPort": 5353}]
    site.apply(
        *documents,
        m.pod("kube-system/own"),
        m.service("kube-system/kube-dns", {"app": "own"}, ports, clusterIP="10.96.0.53"),
    )
    assert look_up(site, CLIENT, "api.example.com", "10.96.0.53") == [PAYMENTS]
