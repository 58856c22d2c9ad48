"""Starts the shop in a lab and reports what it observes there. It fails if anything is not as the policies say."""

import json
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import click

from identity.spiffe import DEFAULT_TRUST_DOMAIN
from policy.cluster import Cluster
from policy.decide import decide_both
from policy.ports import Protocol
from watchword.agent.protocol import Call, Status
from watchword.analysis.ends.resolver import addresses_of, flow_between
from watchword.analysis.placement import place
from watchword.errors import WatchwordError
from watchword.lab.client import Lab
from watchword.lab.protocol import LabOptions
from watchword.sources.files import Manifests, objects_of
from watchword.verify.wire import Tap

CERTIFICATE_SECONDS = 8
SOCKET_TIMEOUT = 2.0
SECRET = b"card=4111-1111-1111-1111"
NODES = ("node-a", "node-b")


class Shop:
    """examples/shop, running in a lab."""

    def __init__(self, lab: Lab) -> None:
        manifests = place(Manifests([str(Path(__file__).parent / "shop")]).checked())
        lab.apply([manifest.document for manifest in manifests])
        self.lab = lab
        self.cluster = Cluster(objects_of(manifests))

    @contextmanager
    def call(self, source: str, destination: str, port: int) -> Iterator[tuple[socket.socket, socket.socket]]:
        """Connect one pod to another, and yield both ends. They are ordinary sockets that know nothing of the mesh."""
        target = (str(addresses_of(self.cluster, destination)[0]), port)
        with self._socket(destination) as listener, self._socket(source) as client:
            listener.bind(target)
            listener.listen()
            client.connect(target)
            with listener.accept()[0] as server:
                listener.close()
                server.settimeout(SOCKET_TIMEOUT)
                yield client, server

    def attempt(self, source: str, destination: str, port: int) -> str:
        try:
            with self.call(source, destination, port):
                return "connected"
        except ConnectionRefusedError:
            return "refused"
        except TimeoutError:
            return "timed out"

    def last_ingress(self, source: str, destination: str) -> dict[str, Any]:
        """The line that the server's agent logged for the latest connection between these two pods."""
        for directory in self.lab.describe().agent_directories.values():
            Call(Path(directory), Status()).wait()  # by its answer, an agent has logged all that its relay has done
        logs = (self.lab.log_path(node).read_text() for node in NODES)
        lines: list[dict[str, Any]] = [json.loads(line) for log in logs for line in log.split("\n")[:-1]]
        ingress = (line for line in lines if line["event"] == "connection" and line["direction"] == "ingress")
        pods = (source, destination)
        return [line for line in ingress if (line["source"]["pod"], line["destination"]["pod"]) == pods][-1]

    def _socket(self, target: str) -> socket.socket:
        sock = self.lab.open_socket(target, socket.AF_INET, socket.SOCK_STREAM)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.settimeout(SOCKET_TIMEOUT)
        return sock


def show(title: str, as_expected: bool, *observations: str) -> None:
    click.echo(f"\n{click.style('ok', fg='green') if as_expected else click.style('FAILED', fg='red')}  {title}")
    for observation in observations:
        click.echo(f"    {observation}")
    if not as_expected:
        sys.exit(1)


def delivers(sender: socket.socket, receiver: socket.socket, message: bytes) -> bool:
    sender.sendall(message)
    with receiver.makefile("rb") as stream:
        return stream.read(len(message)) == message


def allowed_call(shop: Shop) -> None:
    with shop.call("shop/web", "shop/api", 8080) as (client, server):
        arrived, seen = delivers(client, server, SECRET), server.getpeername()[0]
    line = shop.last_ingress("shop/web", "shop/api")
    show(
        "An allowed call, by identity",
        arrived and line["mtls"] and seen == line["source"]["address"],
        f"web -> api:8080 {line['outcome']}, and api saw the client's own address, {seen}",
        f"the peer proved {line['source']['identity']}; {line['kind']} {line['policy']} allowed it",
    )


def ciphertext(shop: Shop) -> None:
    def overheard(source: str, destination: str) -> bytes:
        with shop.call(source, destination, 8080) as (client, server), closing(Tap(shop.lab, "node-a")) as tap:
            delivers(client, server, SECRET)
            return b"".join(packet.payload for packet in tap.packets() if packet.port == 8080)

    outside, meshed = overheard("203.0.113.9", "shop/web"), overheard("shop/web", "shop/api")
    show(
        "Ciphertext on the wire",
        SECRET in outside and bool(meshed) and SECRET not in meshed,
        f"a capture on node-a reads an outside customer's request: {outside[: len(SECRET)].decode(errors='replace')}",
        f"the same bytes from web to api, on the true port: {meshed[:16].hex(' ')} ...",
    )


def port_rule(shop: Shop) -> None:
    sql, admin = (shop.attempt("shop/api", "shop/db", port) for port in (5432, 9090))
    mtls = shop.last_ingress("shop/api", "shop/db")["mtls"]
    answer = decide_both(shop.cluster, flow_between(shop.cluster, "shop/api", "shop/db", Protocol.TCP, 9090)).ingress
    show(
        "A NetworkPolicy's port rule holds under mTLS",
        (sql, mtls, admin) == ("connected", True, "timed out"),
        f"api -> db:5432 {sql} {'under' if mtls else 'without'} mTLS",
        f"api -> db:9090 {admin}, though db listens there (explain: step {answer.step}, policy {answer.policy})",
    )


def wrong_identity(shop: Shop) -> None:
    outcome = shop.attempt("shop/impostor", "shop/db", 5432)
    line = shop.last_ingress("shop/impostor", "shop/db")
    show(
        "The right label with the wrong identity is refused",
        (outcome, line["step"]) == ("refused", "identity"),
        f"impostor, labelled app=api -> db:5432 {outcome} at connect()",
        f"the peer proved {line['source']['identity']}; {line['kind']} {line['policy']} denied it",
    )


def default_deny(shop: Shop) -> None:
    outcome = shop.attempt("shop/db", "shop/api", 8080)
    line = shop.last_ingress("shop/db", "shop/api")
    show(
        "What nothing allows is denied",
        (outcome, line["step"]) == ("refused", "default"),
        f"db -> api:8080 {outcome} at connect(), by step {line['step']}",
    )


def rotation(shop: Shop) -> None:
    def serial_shown_by_web() -> str:
        shop.attempt("shop/web", "shop/api", 8080)
        return str(shop.last_ingress("shop/web", "shop/api")["peer_serial"])

    with shop.call("shop/web", "shop/api", 8080) as (client, server):
        first = shop.last_ingress("shop/web", "shop/api")["peer_serial"]
        started, messages, intact = time.monotonic(), 0, True
        # Keep the stream busy until the certificate that opened it has been replaced, and has also expired.
        while (elapsed := time.monotonic() - started) < CERTIFICATE_SECONDS + 1:
            messages += 1
            intact &= delivers(client, server, b"order %d" % messages) and delivers(server, client, b"ok")
            time.sleep(0.02)
        latest = serial_shown_by_web()
    show(
        f"A certificate rotates under a live stream (here they last {CERTIFICATE_SECONDS} s)",
        intact and latest != first,
        f"web opened the stream with serial {first[:12]}, and its next connection showed {latest[:12]}",
        f"the stream carried {messages} messages in {elapsed:.0f} s, {'all' if intact else 'NOT all'} intact",
    )


def main() -> None:
    click.echo("Starting examples/shop in network namespaces, with a Watchword agent on each node ...")
    try:
        with Lab.temporary(LabOptions(DEFAULT_TRUST_DOMAIN, CERTIFICATE_SECONDS)) as lab:
            shop = Shop(lab)
            for scene in (allowed_call, ciphertext, port_rule, wrong_identity, default_deny, rotation):
                scene(shop)
    except WatchwordError as error:
        sys.exit("\n".join(error.lines()))
    click.echo("\nTo look around yourself: .venv/bin/watchword lab up -f examples/shop")


if __name__ == "__main__":
    main()
