"""A resolver whose every answer a test can choose, and the look-ups of a pod."""

import socket
import threading
from contextlib import suppress

import dns.message
import dns.query
import dns.rrset

from tests import manifests as m
from tests.lab.site import PATIENCE

DNS_POD, DNS_ADDRESS = "kube-system/dns", "10.96.0.10"
DNS_PORTS = [{"name": "dns", "port": 53, "protocol": "UDP"}, {"name": "dns-tcp", "port": 53, "protocol": "TCP"}]
DNS_SERVICE = m.service("kube-system/kube-dns", {"app": "dns"}, DNS_PORTS, clusterIP=DNS_ADDRESS)


class Resolver:
    """It answers each name with the lines in `records`, which are as in a zone file, whatever they say."""

    def __init__(self, site, target, version=None, address=""):
        self.records = {}
        self.canned = {}  # whole datagrams, by the question's
        datagrams = site.socket(target, version, socket.SOCK_DGRAM)
        datagrams.settimeout(None)
        datagrams.bind((address, 53))
        listener = site.listen(target, 53, version)
        listener.settimeout(None)
        self.socket = datagrams
        for serve, sock in ((self._serve_datagrams, datagrams), (self._serve_streams, listener)):
            site.resources.callback(_shut_down, sock)
            threading.Thread(target=serve, args=[sock], daemon=True).start()

    def answer(self, query):
        response = dns.message.make_response(query)
        for line in self.records.get(query.question[0].name.to_text(omit_final_dot=True).lower(), ()):
            name, ttl, kind, value = line.split()
            response.answer.append(dns.rrset.from_text(f"{name}.", int(ttl), "IN", kind, value))
        return response

    def _serve_datagrams(self, sock):
        with suppress(OSError):
            while (received := sock.recvfrom(4096))[0]:
                question, client = received
                canned = self.canned.get(question)
                sock.sendto(canned or self.answer(dns.message.from_wire(question)).to_wire(max_size=65535), client)

    def _serve_streams(self, listener):
        with suppress(OSError):
            while True:
                with listener.accept()[0] as client, suppress(EOFError):
                    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    wire = self.answer(dns.query.receive_tcp(client)[0]).to_wire(max_size=65535, prepend_length=True)
                    for piece in (wire[:1], wire[1:20], wire[20:]):
                        client.sendall(piece)


def look_up(site, pod, name, server=DNS_ADDRESS, kind="A", *, tcp=False):
    """The addresses in the answer."""
    query, version = dns.message.make_query(name, kind, use_edns=0, payload=4096), 6 if ":" in server else 4
    with site.socket(pod, version, socket.SOCK_STREAM if tcp else socket.SOCK_DGRAM) as sock:
        sock.connect((server, 53))
        sock.setblocking(False)
        answer = (dns.query.tcp if tcp else dns.query.udp)(query, server, timeout=PATIENCE, sock=sock)
    return [record.address for records in answer.answer for record in records if hasattr(record, "address")]


def _shut_down(sock):
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
