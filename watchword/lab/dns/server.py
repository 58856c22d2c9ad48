"""The process that answers a lab's DNS queries, over UDP and TCP. It asks no other server.

Its arguments are the file of records, and then the descriptors of its sockets, which the supervisor has bound inside
the lab. It reads the file for each query, so a change takes effect at once.
"""

import itertools
import json
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path

import dns.exception
import dns.flags
import dns.message
import dns.query
import dns.rcode
import dns.rdatatype
import dns.rrset

from watchword.lab.dns.records import Records, follow, from_text

_TTL = 30  # as in the CoreDNS that kubeadm installs
_MIN_UDP_PAYLOAD, _MAX_MESSAGE = 512, 65535
_IDLE_TIMEOUT = 10
_IP_VERSIONS = {dns.rdatatype.A: 4, dns.rdatatype.AAAA: 6}


def answer(query: dns.message.Message, records: Records) -> dns.message.Message:
    response = dns.message.make_response(query, recursion_available=True)
    if len(query.question) != 1:
        response.set_rcode(dns.rcode.FORMERR)
        return response
    question = query.question[0]
    chain, addresses = follow(records, question.name.to_text(omit_final_dot=True))
    for alias, target in itertools.pairwise(chain):
        response.answer.append(dns.rrset.from_text(f"{alias}.", _TTL, "IN", "CNAME", f"{target}."))
    wanted = [str(address) for address in addresses or () if address.version == _IP_VERSIONS.get(question.rdtype)]
    if wanted:
        response.answer.append(dns.rrset.from_text_list(f"{chain[-1]}.", _TTL, "IN", question.rdtype, wanted))
    if addresses is None:
        response.set_rcode(dns.rcode.NXDOMAIN)
    return response


def _read(file: Path) -> Records:
    return from_text(json.loads(file.read_bytes()))


def _serve_datagrams(sock: socket.socket, file: Path) -> None:
    while True:
        with suppress(OSError, dns.exception.DNSException):
            wire, client = sock.recvfrom(_MAX_MESSAGE)
            query = dns.message.from_wire(wire)
            size = max(query.payload, _MIN_UDP_PAYLOAD)
            sock.sendto(answer(query, _read(file)).to_wire(max_size=size, prefer_truncation=True), client)


def _serve_streams(listener: socket.socket, file: Path) -> None:
    while True:
        with suppress(ConnectionError):
            threading.Thread(target=_serve_stream, args=(listener.accept()[0], file)).start()


def _serve_stream(client: socket.socket, file: Path) -> None:
    with client, suppress(OSError, EOFError, dns.exception.DNSException):
        client.settimeout(_IDLE_TIMEOUT)
        while True:
            query, _ = dns.query.receive_tcp(client)
            client.sendall(answer(query, _read(file)).to_wire(max_size=_MAX_MESSAGE, prepend_length=True))


def main(file: str, *descriptors: str) -> None:
    for descriptor in descriptors:
        sock = socket.socket(fileno=int(descriptor))
        serve = _serve_datagrams if sock.type == socket.SOCK_DGRAM else _serve_streams
        threading.Thread(target=serve, args=(sock, Path(file))).start()
    threading.Event().wait()  # once the main thread has ended, Python starts no more threads


if __name__ == "__main__":
    main(*sys.argv[1:])
