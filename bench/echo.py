"""Round trips with sleep between them, which no standard tool makes: sockperf spins to keep its pace.

    serve PORT                  echoes whatever it is sent
    paced HOST PORT SECONDS     times round trips on one connection, at a fixed rate
    connect HOST PORT SECONDS   times new connections, one at a time, from connect() to the first reply

A client warms up, prints an empty line, and starts when it reads one. At the end it prints its times as JSON, in
microseconds, and exits when its input ends. So the caller can read the proxies' CPU around exactly those round trips.
"""

import json
import select
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

PACED_RATE = 1000  # round trips a second
CONNECT_RATE = 250  # low enough for each connection to have closed before the next one starts

_MESSAGE = bytes(range(64))
_WARM_UP_SECONDS = 0.2
_TIMEOUT = struct.pack("ll", 10, 0)  # a struct timeval

Trip = Callable[[], float]  # makes a round trip, and returns the seconds that it took


def serve(listener: socket.socket) -> None:
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted sockets inherit it
    clients: dict[int, socket.socket] = {}
    with select.epoll() as poller:
        poller.register(listener, select.EPOLLIN)
        while True:
            for descriptor, _ in poller.poll():
                if descriptor == listener.fileno():
                    client, _ = listener.accept()
                    clients[client.fileno()] = client
                    poller.register(client, select.EPOLLIN)
                elif not _echo_once(clients[descriptor]):
                    clients.pop(descriptor).close()


def _echo_once(client: socket.socket) -> bool:
    """Returns whether the connection is still open."""
    with suppress(ConnectionError):
        data = client.recv(4096)
        client.sendall(data)
        return bool(data)
    return False


def at_rate(trip: Trip, rate: int, seconds: float) -> list[float]:
    """Make round trips on a schedule, and sleep between them. Time that is lost is not made up in a burst."""
    times = []
    due = time.perf_counter()
    end = due + seconds
    while due < end:
        time.sleep(max(due - time.perf_counter(), 0))
        times.append(trip())
        due = max(due + 1 / rate, time.perf_counter())
    return times


def _new_socket() -> socket.socket:
    sock = socket.socket()
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # The kernel's timeouts are free. Python's would add a poll() to every call.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TIMEOUT)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _TIMEOUT)
    return sock


def _exchange(sock: socket.socket) -> None:
    sock.sendall(_MESSAGE)
    reply = sock.recv(len(_MESSAGE), socket.MSG_WAITALL)
    if reply != _MESSAGE:
        sys.exit(f"the echo was wrong: {reply!r}")


@contextmanager
def _on_one_connection(server: tuple[str, int]) -> Iterator[Trip]:
    def trip() -> float:
        start = time.perf_counter()
        _exchange(sock)
        return time.perf_counter() - start

    with _new_socket() as sock:
        sock.connect(server)
        yield trip


@contextmanager
def _on_new_connections(server: tuple[str, int]) -> Iterator[Trip]:
    def trip() -> float:
        with _new_socket() as sock:
            start = time.perf_counter()
            sock.connect(server)
            _exchange(sock)
            return time.perf_counter() - start

    yield trip


_CLIENTS = {"paced": (_on_one_connection, PACED_RATE), "connect": (_on_new_connections, CONNECT_RATE)}


def _run_client(mode: str, host: str, port: str, seconds: str) -> None:
    trips, rate = _CLIENTS[mode]
    with trips((host, int(port))) as trip:
        at_rate(trip, rate, _WARM_UP_SECONDS)
        print(flush=True)
        sys.stdin.readline()
        times = at_rate(trip, rate, float(seconds))
        print(json.dumps([1e6 * took for took in times]), flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(socket.create_server(("", int(sys.argv[2]))))
    else:
        _run_client(*sys.argv[1:])
