"""DNS for the test cluster, which has none, and a web server outside it whose address keeps changing."""

import json
import socket
import threading
import time
from contextlib import contextmanager, suppress
from ipaddress import ip_network

from tests.cluster.mesh import SLOW, pod
from tests.lab.names.resolver import DNS_ADDRESS, DNS_SERVICE, Resolver
from tests.lab.site import eventually

_NETWORK, _DNS_POD = ip_network("203.0.113.0/24"), "kube-system/coredns"
_PAGE = b"HTTP/1.0 200 OK\r\nContent-Length: 5\r\n\r\npaid\n"


class _MovingResolver(Resolver):
    moving = None  # the name that gets another address every second

    def answer(self, query):
        self.records[self.moving] = [f"{self.moving} 1 A {_NETWORK[1 + int(time.monotonic()) % 199]}"]
        response = super().answer(query)
        response.answer = [records for records in response.answer if records.rdtype == query.question[0].rdtype]
        return response


@contextmanager
def outside_world(mesh, moving, fixed):
    """Both names lead to the server, at addresses that they never share."""
    host = str(_NETWORK[200])
    mesh.kubernetes.apply(*pod(_DNS_POD, "b", app="dns"), DNS_SERVICE)
    mesh.wait_for_pods("kube-system")
    mesh.add_outside_host(host)
    mesh.kubernetes.on("cp", "ip", "route", "add", "local", _NETWORK, "dev", "lo")
    resolver = _MovingResolver(mesh, _DNS_POD)
    resolver.moving, resolver.records[fixed] = moving, [f"{fixed} 1 A {host}"]
    listener = mesh.listen(host, 80)
    listener.settimeout(None)
    threading.Thread(target=_serve, args=[listener], daemon=True).start()
    try:
        yield
    finally:
        listener.shutdown(socket.SHUT_RDWR)
        mesh.kubernetes.on("cp", "ip", "route", "delete", "local", _NETWORK, "dev", "lo")
        mesh.kubectl("delete", "-n", "kube-system", "service/kube-dns", "pod/coredns", "serviceaccount/coredns")


def use_the_resolver(mesh, namespace, deployment):
    """The kubelets have no `clusterDNS`, so name the resolver in the pods' spec. Waits for the old pods to go."""
    spec = {"dnsPolicy": "None", "dnsConfig": {"nameservers": [DNS_ADDRESS]}}
    mesh.kubectl("patch", "-n", namespace, deployment, "-p", json.dumps({"spec": {"template": {"spec": spec}}}))
    mesh.kubectl("rollout", "status", "-n", namespace, deployment)
    eventually(lambda: not any("deletionTimestamp" in each["metadata"] for each in mesh.pods(namespace)), SLOW)


def _serve(listener):
    with suppress(OSError):
        while True:
            with listener.accept()[0] as client, suppress(ConnectionError):
                client.recv(4096)
                client.sendall(_PAGE)
