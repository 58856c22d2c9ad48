"""The HTTP server: one process, which answers every request with 1 KiB and counts what it has served."""

import socket
from pathlib import Path
from typing import NamedTuple

from bench.limits import MOST_CONNECTIONS

BODY = b"in plain sight. " * 64

# nginx starts to close idle connections when it has few left, so it gets a quarter more than it needs.
_CONFIGURATION = """
daemon off;
master_process off;
user root;
pid {directory}/nginx.pid;
events {{ worker_connections {connections}; }}
http {{
    access_log off;
    keepalive_requests 1000000000;
    keepalive_timeout 1h;
    {temporary_paths}
    server {{
        listen {port} backlog=4096;
        return 200 "{body}";
    }}
    server {{
        listen unix:{status};
        location / {{ stub_status; }}
    }}
}}
"""


class Counters(NamedTuple):
    open_connections: int
    accepted_connections: int
    requests: int


class Nginx:
    def __init__(self, directory: Path, port: int) -> None:
        self._status = directory / "nginx.sock"
        self._readings = 0
        modules = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        configuration = directory / "nginx.conf"
        configuration.write_text(
            _CONFIGURATION.format(
                directory=directory,
                connections=MOST_CONNECTIONS * 5 // 4,
                temporary_paths=" ".join(f"{module}_temp_path {directory}/nginx;" for module in modules),
                port=port,
                body=BODY.decode(),
                status=self._status,
            )
        )
        self.command = ["nginx", "-e", "stderr", "-c", str(configuration)]

    def counters(self) -> Counters:
        """They leave out the requests that asked for them."""
        with socket.socket(socket.AF_UNIX) as sock, sock.makefile("r") as reply:
            sock.connect(str(self._status))
            sock.sendall(b"GET / HTTP/1.0\r\n\r\n")
            active, accepted, requests = parse_status(reply.read())
        self._readings += 1
        return Counters(active, accepted - self._readings, requests - self._readings)


def parse_status(reply: str) -> Counters:
    """The connection that asked is not counted as open."""
    page = reply.partition("Active connections:")[2]
    active, accepted, _, requests, *_ = (int(word) for word in page.split() if word.isdigit())
    return Counters(active - 1, accepted, requests)
