"""Connections between two of the node's pods. Both ends are in one thread, so no scheduler comes between them."""

import multiprocessing
import socket
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from multiprocessing.connection import Connection

from bench.scale.population import HTTP_PORT, Pod
from bench.scale.rig import Rig
from kernel.netns import NetworkNamespace

_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # or sockets in TIME_WAIT would use up the ports
_PATIENCE, _LONGEST_PROBING = 60, 600
_PROBE_INTERVAL = 0.02


class Pair:
    def __init__(self, client: NetworkNamespace, server: NetworkNamespace, address: str) -> None:
        self.client = client
        self._address = address, HTTP_PORT
        self._listener = server.socket(socket.AF_INET, socket.SOCK_STREAM)
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._listener.bind(self._address)
        self._listener.listen()

    @classmethod
    def of(cls, rig: Rig, pods: Sequence[Pod]) -> "Pair":
        client, server = pods
        return cls(rig.namespaces[client], rig.namespaces[server], str(server.address))

    def connect(self) -> tuple[socket.socket, socket.socket]:
        """Call from within the client's namespace."""
        near = socket.socket()
        near.connect(self._address)
        return near, self._listener.accept()[0]

    def rate(self, count: int) -> float:
        """New connections per second."""
        with self.client.entered():
            began = time.perf_counter()
            for _ in range(count):
                near, far = self.connect()
                near.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
                near.close()
                far.close()
            return count / (time.perf_counter() - began)

    def close(self) -> None:
        self._listener.close()


def track_flows(rig: Rig, count: int) -> None:
    """Give the node as many tracked flows as a busy one has, which the agent must look through after each change."""
    rig.node.write_sysctl("netfilter/nf_conntrack_udp_timeout", _LONGEST_PROBING)
    receiver, sender = rig.population.unenrolled_pair
    with rig.namespaces[sender].socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        for port in range(1, count + 1):
            sock.sendto(b"", (str(receiver.address), port))
            if port == 1:
                time.sleep(0.1)  # for ARP, which queues only a few packets
    if int(rig.node.read_sysctl("netfilter/nf_conntrack_count")) < count:
        raise RuntimeError("the node does not track the flows that were sent through it")


@contextmanager
def probing(rig: Rig, pods: Sequence[Pod]) -> Iterator[dict[str, list[float]]]:
    """The seconds that each connect and each round trip of a stream took during the block. Filled in at its end.

    Each has a process of its own, and is due every 20 ms. One that starts late counts from when it was due, so a stall
    weighs as much as it would for clients that do not wait for each other. A failed probe fails the benchmark.
    """
    context, probers = multiprocessing.get_context("fork"), {}
    samples: dict[str, list[float]] = {}
    with closing(Pair.of(rig, pods)) as pair:
        try:
            for name, prepare in (("round_trip", _round_trips), ("connect", _connects)):
                ours, theirs = context.Pipe()
                process = context.Process(target=_probe, args=(pair, prepare, theirs), daemon=True)
                process.start()
                theirs.close()
                probers[name] = process, ours
                _receive(ours)
            yield samples
            for _, pipe in probers.values():
                pipe.send(None)
            samples |= {name: _receive(pipe) for name, (_, pipe) in probers.items()}
        finally:
            for process, _ in probers.values():
                process.kill()
                process.join()


def _receive(pipe: Connection) -> list[float]:
    if not pipe.poll(_PATIENCE):
        raise TimeoutError("a probe between two pods got no answer")
    samples: list[float] = pipe.recv()
    return samples


def _probe(pair: Pair, prepare: Callable[[Pair], Callable[[], None]], pipe: Connection) -> None:
    pair.client.join()
    probe, samples = prepare(pair), []
    probe()
    pipe.send([])
    due = time.perf_counter()
    for _ in range(int(_LONGEST_PROBING / _PROBE_INTERVAL)):
        if (early := due - time.perf_counter()) > 0:
            if pipe.poll():
                break
            time.sleep(early)
            due = time.perf_counter()  # oversleeping is not the agent's doing
        probe()
        samples.append(time.perf_counter() - due)
        due += _PROBE_INTERVAL
    pipe.send(samples)


def _connects(pair: Pair) -> Callable[[], None]:
    def connect() -> None:
        for end in pair.connect():
            end.close()

    return connect


def _round_trips(pair: Pair) -> Callable[[], None]:
    near, far = pair.connect()

    def round_trip() -> None:
        for sender, receiver in ((near, far), (far, near)):
            sender.send(b"x")
            if not receiver.recv(1):
                raise ConnectionError("the stream was cut")

    return round_trip
