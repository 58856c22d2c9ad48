"""Istio's ambient mesh in a lab. This plays istiod and istio-cni.

The proxy is the real ztunnel if WATCHWORD_ZTUNNEL has the path of its binary, and otherwise a stand-in.
"""

import os
import socket
import subprocess
import threading
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from bench.testbed import open_namespace
from bench.ztunnel.ca import CertificateService
from bench.ztunnel.contender import CAPTURE_RULES, REPLY_ROUTE
from bench.ztunnel.workloads import Workload
from identity.authority import CertificateAuthority
from identity.bundle_text import to_pem
from tests import manifests as m
from tests.lab.ambient.stand_in import StandIns
from tests.lab.ambient.ztunnel import Ztunnels
from tests.lab.site import PATIENCE, PROGRAMS, SILENCE, read

AMBIENT = {"istio.io/dataplane-mode": "ambient"}  # a Namespace's label
NODES = [m.node("node-a", ["172.18.0.2"], ["10.244.1.0/24"]), m.node("node-b", ["172.18.0.3"], ["10.244.2.0/24"])]
SECRET = b"a secret"


def annotated(pod):
    return pod | {"metadata": pod["metadata"] | {"annotations": {"ambient.istio.io/redirection": "enabled"}}}


def own_authority(site):
    return CertificateAuthority.from_pem(Path(site.lab.describe().authority).read_bytes())


def istiod_authority(*, named=False):
    """A root as istiod makes it, loaded as the issuer loads a Secret. A lab's own CA must also be `named`."""
    key, now = rsa.generate_private_key(65537, 2048), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.ORGANIZATION_NAME, "cluster.local")])
    root = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), now, now + timedelta(3650))
        .add_extension(x509.KeyUsage(False, False, False, False, False, True, False, False, False), True)
        .add_extension(x509.BasicConstraints(True, None), True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
    )
    if named:
        spiffe_id = x509.UniformResourceIdentifier("spiffe://cluster.local")
        root = root.add_extension(x509.SubjectAlternativeName([spiffe_id]), False)
    pem = root.sign(key, SHA256()).public_bytes(Encoding.PEM)
    key_pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    authority = CertificateAuthority.from_parts("cluster.local", pem, key_pem, pem)
    authority.check_accepted_by_peers()
    return authority


def ambient_domain(authority):
    spec = {"ambient": True, "bundle": to_pem([authority.root])}
    return m.document("watchword.dev/v1alpha1", "TrustDomain", "cluster.local", spec=spec)


class Istio:
    def __init__(self, site, authority, folder, pods, accounts=None):
        """ztunnel is told that `pods` speak HBONE. `accounts` has the ServiceAccounts that it is told wrongly.

        It trusts the lab's root as well as the authority's.
        """
        self._site, self._workloads = site, {}
        for name in pods:
            address = site.address(name)
            pod = site.cluster.endpoint(address).pod
            account = (accounts or {}).get(name, pod.service_account)
            self._workloads[name] = Workload(name, account, str(address), pod.node)
        binary, workloads = os.environ.get("WATCHWORD_ZTUNNEL"), list(self._workloads.values())
        roots = list({authority.root, own_authority(site).root})
        if binary:
            self._proxies = Ztunnels(site, CertificateService(authority, folder, roots), workloads, binary, folder)
        else:
            self._proxies = StandIns(site, authority, roots, workloads)

    def take(self, *pods):
        """As istio-cni does, write the rules and then tell ztunnel. The caller adds the annotation."""
        for pod in pods:
            self._run(pod, f"nft --file {CAPTURE_RULES} && {REPLY_ROUTE}")
            self._proxies.add(self._workloads[pod])

    def let_go(self, *pods):
        for pod in pods:
            self._run(pod, "nft delete table ip ambient && ip rule del lookup 100 && ip route flush table 100")
            self._proxies.remove(self._workloads[pod])

    def _run(self, pod, script):
        with closing(open_namespace(self._site.lab, pod)) as namespace, namespace.entered():
            subprocess.run(["sh", "-c", script], env=PROGRAMS, check=True)


def serve_echo(site, target, *ports):
    def echo(sock):
        with sock, suppress(OSError):
            while data := sock.recv(65536):
                sock.sendall(data)

    def accept(listener):
        with suppress(OSError):
            while True:
                threading.Thread(target=echo, args=[listener.accept()[0]], daemon=True).start()

    for port in ports:
        listener = site.listen(target, port)
        listener.settimeout(None)
        site.resources.callback(listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=accept, args=[listener], daemon=True).start()


def opened(site, source, destination, port=8080, patience=PATIENCE):
    """A connection to an echo server that has been seen to work, or None. ztunnel lets every connect() succeed."""
    client = site.socket(source)
    client.settimeout(patience)
    with suppress(OSError):
        client.connect((str(site.address(destination)), port))
        if echoes(client):
            return client
    client.close()
    return None


def echoes(client):
    with suppress(OSError):
        client.sendall(SECRET)
        return read(client, len(SECRET)) == SECRET
    return False


def reaches(site, source, destination, port=8080, patience=PATIENCE):
    client = opened(site, source, destination, port, patience)
    return client is not None and client.close() is None


def is_blocked(site, source, destination, port=8080):
    return not reaches(site, source, destination, port, SILENCE)
