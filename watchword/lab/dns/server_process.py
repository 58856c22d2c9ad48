"""Runs a lab's DNS server, and holds the sockets that it answers on."""

import json
import socket
import subprocess
from collections.abc import Mapping
from pathlib import Path

from kernel import libc
from kernel.files import replacing
from kernel.inet import FAMILIES
from kernel.netns import NetworkNamespace
from policy.ports import Protocol
from watchword.errors import WatchwordError
from watchword.lab.agent_process import PYTHON_MODULE
from watchword.lab.dns.records import Records, to_text
from watchword.lab.dns.service import DnsEndpoint


class DnsServerProcess:
    """One process answers for every DNS pod. Its sockets are bound before it starts, so early queries wait for it."""

    def __init__(self, directory: Path) -> None:
        self._file = directory / "dns.json"
        self._sockets: dict[tuple[int, DnsEndpoint], socket.socket] = {}  # the number is the namespace's inode
        self._process: subprocess.Popen[bytes] | None = None

    def serve(self, records: Records, endpoints: Mapping[DnsEndpoint, NetworkNamespace]) -> None:
        """From now on, answer with these records, at exactly these endpoints."""
        with replacing(self._file) as file:
            file.write(json.dumps(to_text(records)).encode())
        wanted = {(namespace.inode, endpoint): namespace for endpoint, namespace in endpoints.items()}
        if wanted.keys() == self._sockets.keys() and self._process and self._process.poll() is None:
            return
        self.stop()
        for key in self._sockets.keys() - wanted.keys():
            self._sockets.pop(key).close()
        for key in wanted.keys() - self._sockets.keys():
            self._sockets[key] = _bound_socket(wanted[key], key[1])
        descriptors = [sock.fileno() for sock in self._sockets.values()]
        self._process = subprocess.Popen(
            [*PYTHON_MODULE, "watchword.lab.dns.server", str(self._file), *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            preexec_fn=libc.die_with_parent,
        )

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()


def _bound_socket(namespace: NetworkNamespace, endpoint: DnsEndpoint) -> socket.socket:
    address, protocol, port = endpoint
    is_stream = protocol is Protocol.TCP
    sock = namespace.socket(FAMILIES[address.version], socket.SOCK_STREAM if is_stream else socket.SOCK_DGRAM)
    try:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, is_stream)
        sock.bind((str(address), port))
        if is_stream:
            sock.listen(socket.SOMAXCONN)
    except OSError as error:
        sock.close()
        raise WatchwordError(f"the lab's DNS cannot use {port}/{protocol} of {address}: {error.strerror}") from None
    return sock
