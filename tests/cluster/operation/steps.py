"""What the tests of a running installation do again and again."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from tests import manifests as m
from tests.cluster.mesh import SLOW, pod
from tests.lab.site import eventually, read


def pair(mesh, namespace, enrolment, *more, **server):
    client, server_name = f"{namespace}/client", f"{namespace}/server"
    mesh.start(namespace, enrolment, *pod(client, "a"), *pod(server_name, "b", **server), *more)
    return client, server_name


def allow(namespace, *accounts, **rule):
    peers = [m.account(f"{namespace}/{each}") for each in accounts]
    return m.identity_policy(f"{namespace}/allow", ingress=[m.ingress("Allow", *peers, **rule)])


def bearing(mesh, token):
    server = ("--server=https://10.99.0.1:6443", f"--certificate-authority={mesh.kubernetes.directory}/pki/ca.crt")
    return "--kubeconfig=/dev/null", *server, f"--token={token.strip()}"


@contextmanager
def traffic(mesh, source, destination, port=7000, patience=30):
    """Calls without pause. Yields the list of outcomes so far."""
    listener, target, stop, outcomes = (
        mesh.listen(destination, port),
        (str(mesh.address(destination)), port),
        threading.Event(),
        [],
    )
    mesh.address(source)

    def echo():
        listener.settimeout(0.2)
        while not (stop.is_set() and calling.done()):
            with suppress(OSError), listener.accept()[0] as server:
                server.settimeout(patience)  # the caller may be behind an agent that a test has frozen
                server.sendall(server.recv(8))

    def call():
        while not stop.wait(0.02) and len(outcomes) < 20_000:
            try:
                with mesh.open_socket(source, socket.AF_INET, socket.SOCK_STREAM) as client:
                    client.settimeout(patience)
                    client.connect(target)
                    client.sendall(b"a secret")
                    outcomes.append(read(client, 8) == b"a secret")
            except OSError as error:
                outcomes.append(error)

    with ThreadPoolExecutor(2) as threads:
        calling = threads.submit(call)
        threads.submit(echo)
        try:
            yield outcomes
        finally:
            stop.set()


def succeeds_again(outcomes):
    start = len(outcomes)
    return eventually(lambda: outcomes[start:][-5:] == [True] * 5, SLOW)
