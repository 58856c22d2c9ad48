"""A load that no standard tool makes: connections that each exchange 1 KiB with nginx, and then stay open.

It runs in the client pod, with the arguments HOST PORT COUNT AT_ONCE. It prints the seconds that opening them took, and
holds them until its input ends. It fails if any was not served, or did not last.
"""

import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from bench.errors import BenchError
from bench.nginx import BODY

_REQUEST = b"GET / HTTP/1.1\r\nHost: server\r\nPadding: ".ljust(1020, b"x") + b"\r\n\r\n"
_TIMEOUT = 30


def exchange(sock: socket.socket) -> None:
    sock.sendall(_REQUEST)
    reply = b""
    while not reply.endswith(BODY) and (more := sock.recv(4096)):
        reply += more
    if not (reply.startswith(b"HTTP/1.1 200 ") and reply.endswith(BODY)):
        raise BenchError(f"nginx did not answer in full: {reply[:100]!r}")


def _open(host: str, port: int) -> socket.socket:
    sock = socket.socket()
    sock.settimeout(_TIMEOUT)
    sock.connect((host, port))
    exchange(sock)
    return sock


def _is_open(sock: socket.socket) -> bool:
    sock.setblocking(False)
    try:
        sock.recv(1)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def main(host: str, port: int, count: int, at_once: int) -> None:
    start = time.perf_counter()
    with ThreadPoolExecutor(at_once) as threads:
        shares = [range(first, count, at_once) for first in range(at_once)]
        opened = list(threads.map(lambda share: [_open(host, port) for _ in share], shares))
    print(time.perf_counter() - start, flush=True)
    sys.stdin.read()
    if lost := sum(not _is_open(sock) for share in opened for sock in share):
        sys.exit(f"{lost} of {count} idle connections were closed")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
