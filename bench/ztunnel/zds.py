"""The node agent's side of ZDS, the protocol by which ztunnel learns of its node's pods.

ztunnel connects to a Unix socket and says hello. It is sent each pod, with a descriptor of the pod's network namespace,
and then word that the list is complete. It acknowledges each message.
"""

import os
import socket
from collections.abc import Sequence
from pathlib import Path

from bench.errors import BenchError
from bench.ztunnel.protobuf import field, leading_field
from bench.ztunnel.workloads import Workload

_ADD_WORKLOAD, _REMOVE_WORKLOAD, _SNAPSHOT_SENT = 1, 2, 3  # fields of a WorkloadRequest
_ACK = _ERROR = 1  # a field of a WorkloadResponse, and one of that
_MAX_MESSAGE = 4096


def listen(path: Path, timeout: float) -> socket.socket:
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(str(path))
    listener.listen()
    listener.settimeout(timeout)
    return listener


def await_hello(ztunnel: socket.socket) -> None:
    if not ztunnel.recv(_MAX_MESSAGE):
        raise BenchError("ztunnel hung up before it said hello")


def add_workload(ztunnel: socket.socket, workload: Workload, namespace_path: str) -> None:
    details = field(1, workload.name) + field(2, workload.namespace) + field(3, workload.service_account)
    namespace = os.open(namespace_path, os.O_RDONLY)
    try:
        _request(ztunnel, field(_ADD_WORKLOAD, field(1, workload.uid) + field(2, details)), [namespace])
    finally:
        os.close(namespace)


def remove_workload(ztunnel: socket.socket, workload: Workload) -> None:
    _request(ztunnel, field(_REMOVE_WORKLOAD, field(2, workload.uid)))


def end_snapshot(ztunnel: socket.socket) -> None:
    _request(ztunnel, field(_SNAPSHOT_SENT))


def _request(ztunnel: socket.socket, message: bytes, descriptors: Sequence[int] = ()) -> None:
    socket.send_fds(ztunnel, [message], descriptors)
    if ack := leading_field(ztunnel.recv(_MAX_MESSAGE), _ACK):
        raise BenchError(f"ztunnel refused a request: {leading_field(ack, _ERROR).decode(errors='replace')}")
