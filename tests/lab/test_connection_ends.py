"""The log's line at the end of each connection that the proxy carries."""

import json
import time

import pytest
from click.testing import CliRunner

from tests import manifests as m
from tests.lab.site import CLIENT, SERVER, abort, eventually, read, read_to_end, two_pods
from watchword.cli.main import main

SERVICE, ENDED = ("10.96.0.9", 80), "connection ended"


def exchange(client, server, request, response):
    client.sendall(bytes(request))
    assert len(read(server, request)) == request
    server.sendall(bytes(response))
    assert len(read(client, response)) == response


def close(client, server):
    client.close()
    assert read_to_end(server) == b""
    server.close()


def ended(site, source_port, sides=2):
    """The lines of one connection, by direction, once each side has written its own."""

    def lines():
        return [line for line in site.logs(ENDED) if line["source"]["port"] == source_port]

    eventually(lambda: len(lines()) >= sides)
    assert len(lines()) == sides
    return {line["direction"]: line for line in lines()}


def bytes_of(line):
    return line["sent_bytes"], line["received_bytes"]


def with_service(*endpoints):
    return [
        *two_pods()[:-1],
        m.pod(SERVER, "node-b", "10.244.2.8"),
        m.pod("plain/server", "node-b", "10.244.2.9"),
        m.service("shop/api", None, [{"port": 80}], clusterIP=SERVICE[0]),
        m.endpoint_slice("shop/api", list(endpoints), 8080),
    ]


@pytest.mark.parametrize("relays", [("native", "native"), ("native", "python")], ids=["watchword/2", "watchword/1"])
def test_each_side_logs_a_connections_own_bytes_its_duration_and_the_service(new_site, relays):
    site = new_site(relays=relays)
    site.apply(*with_service("10.244.2.8"))
    site.listen(SERVER, 8080)
    for number in range(1, 4):  # the later ones reuse the tunnel, and the relay opens them under a grant
        began, client = time.monotonic(), site.socket(CLIENT)
        client.connect(SERVICE)
        opened, server, port = time.monotonic(), site.accept(SERVER, 8080), client.getsockname()[1]
        exchange(client, server, 1000 * number, 200_000 * number)
        at_least = time.monotonic() - opened
        close(client, server)
        lines = ended(site, port)
        assert bytes_of(lines["egress"]) == bytes_of(lines["ingress"])[::-1] == (1000 * number, 200_000 * number)
        assert at_least <= lines["egress"]["seconds"] <= time.monotonic() - began
        assert (lines["egress"]["service"], lines["egress"]["destination"]["pod"]) == ("shop/svc/api:80", SERVER)
    assert [line["service"] for line in site.logs("connection", direction="egress")] == ["shop/svc/api:80"] * 3

    # As a collector would ship it.
    shipped = "".join(json.dumps({"stream": "stdout", "log": json.dumps(line)}) + "\n" for line in site.logs())
    table = CliRunner().invoke(main, ["flows", "--ended", "-n", "shop", "-f", "-"], input=shipped).stdout
    assert [row.split()[:-1] for row in table.splitlines()[2:]] == [
        ["shop/sa/client", "shop/sa/server", "8080/TCP", side, service, "3", "6,000", "1,200,000"]
        for side, service in (("egress", "shop/svc/api:80"), ("ingress", "-"))
    ]
    printed = CliRunner().invoke(main, ["flows", "--ended", "-o", "json", "-f", "-"], input=shipped).stdout
    assert [json.loads(line) | {"level": "info"} for line in printed.splitlines()] == site.logs(ENDED)

    client, server = site.connect()
    port = client.getsockname()[1]
    exchange(client, server, 5, 7)
    for node in ("node-a", "node-b")[: relays.count("native")]:  # the Python relay hands nothing over
        site.lab.restart_agent(node)
    exchange(client, server, 10, 20)
    abort(client)
    lines = ended(site, port)
    assert bytes_of(lines["egress"]) == bytes_of(lines["ingress"])[::-1] == (15, 27)
    assert "service" not in lines["egress"]

    before = len(site.logs(ENDED))
    assert site.dial(CLIENT, SERVER, 9) == "refused"
    site.apply(*with_service("10.244.2.8"), m.identity_policy("shop/deny", egress=[m.egress("Deny", m.ANYONE)]))
    with pytest.raises(ConnectionRefusedError):
        site.socket(CLIENT).connect(SERVICE)
    assert [line["service"] for line in site.logs("connection", verdict="deny")] == ["shop/svc/api:80"]
    assert len(site.logs(ENDED)) == before


@pytest.mark.parametrize("relay", ["native", "python"])
def test_a_relayed_connection_to_an_unenrolled_endpoint_has_the_line_too(new_site, relay):
    site = new_site(relays=[relay])
    site.apply(*with_service("10.244.2.8", "10.244.2.9"))
    site.listen("plain/server", 8080)
    # Nothing listens in the enrolled endpoint, so a connect that succeeds has reached the other.
    client = next(each for each in (site.socket(CLIENT) for _ in range(50)) if each.connect_ex(SERVICE) == 0)
    server, port = site.accept("plain/server", 8080), client.getsockname()[1]
    exchange(client, server, 3, 100_000)
    if relay == "native":
        site.lab.restart_agent("node-a", kill=True)
    close(client, server)
    line = ended(site, port, sides=1)["egress"]
    assert (bytes_of(line), line["service"], line["mtls"]) == ((3, 100_000), "shop/svc/api:80", False)
    assert (line["destination"]["pod"], line["destination"]["port"]) == ("plain/server", 8080)
