"""Lending a pod's SYN queue and listeners to the relay, which passes on to the agent what no grant covers."""

import socket
from contextlib import suppress

import structlog

from kernel.buffers import enlarge_send_buffer
from kernel.inet import FourTuple, address_from, text_of
from kernel.netns import OwnNamespace
from kernel.nflog import PacketLog
from proxy.capture.hold import SynHolder
from proxy.capture.pod import SYN_BUFFER_BYTES, Capture
from proxy.links import messages
from proxy.links.worker import RelayWorker
from proxy.sockets import Socket

log = structlog.get_logger()


class RelayAttachment:
    """The holder reads `forwarded` in place of the pod's own queue, and is given its accepted connections from here."""

    def __init__(self, capture: Capture, holder: SynHolder) -> None:
        self._capture = capture
        self._holder = holder
        self._worker: RelayWorker | None = None
        ours, self._relays_end = socket.socketpair(type=socket.SOCK_DGRAM)
        enlarge_send_buffer(self._relays_end, SYN_BUFFER_BYTES)
        self.forwarded = PacketLog(ours)
        self.problem: str | None = None  # why the relay has not taken the pod

    def attach(self, worker: RelayWorker) -> None:
        capture, self._worker = self._capture, worker
        pod, has_namespace = capture.namespace.inode, not isinstance(capture.namespace, OwnNamespace)
        addresses = [
            (text_of(address), capture.sockets.interface_of(address), capture.segment_sizes[address.version])
            for address in capture.addresses
        ]
        sockets = [capture.syns.socket, self._relays_end, *capture.listeners.values()]
        descriptors = [capture.namespace.fileno()] * has_namespace + [sock.fileno() for sock in sockets]
        worker.pods[pod] = self._handle
        worker.send(messages.Attach(pod, addresses, has_namespace), descriptors)

    def retry(self) -> None:
        """Attach the pod again if that has failed."""
        if self.problem and self._worker:
            self.problem = None
            self.attach(self._worker)

    def close(self) -> None:
        self.forwarded.close()
        self._relays_end.close()

    def _handle(self, event: messages.PodEvent, accepted: socket.SocketType | None) -> None:
        if isinstance(event, messages.NotAttached):
            self.problem = event.reason
            log.error("pod not attached to the relay", address=str(self._capture.addresses[0]), reason=event.reason)
        elif accepted:
            with suppress(OSError), Socket(accepted) as owned:  # it has been reset already
                (client, client_port, *_), (server, port, *_) = accepted.getpeername(), accepted.getsockname()
                ends = FourTuple(address_from(client), client_port, address_from(server), port)
                self._holder.deliver(Socket(owned.unwrapped()), ends)
