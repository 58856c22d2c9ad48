"""Reading the copies of packets that an nftables `log group` statement sends to user space (NFLOG)."""

import select
import socket
import struct
import time
from typing import NamedTuple, Self

from kernel import netlink
from kernel.buffers import enlarge_receive_buffer

_PACKET, _CONFIGURE = 0x400, 0x401
_COMMAND, _MODE, _QUEUE_THRESHOLD = 1, 2, 5
_BIND, _COPY_PACKET = b"\x01", 2
_OUTGOING_HOOKS = (3, 4)  # output and postrouting
_PACKET_HEADER, _MARK, _TIMESTAMP, _PAYLOAD, _PREFIX, _LINK_HEADER = 1, 2, 3, 9, 10, 16
_SOL_NETLINK, _NO_ENOBUFS = 270, 5
_SO_MEMINFO, _MEMINFO_DROPS = 55, struct.Struct("=32xI")


class LoggedPacket(NamedTuple):
    """The copy of one packet."""

    outgoing: bool  # it was logged at the output or postrouting hook
    data: bytes  # from the start of its IP header
    prefix: bytes = b""  # the log statement's prefix, with a NUL at its end
    timestamp: bytes = b""  # recent kernels give every incoming packet one
    mark: int = 0
    link_header: bytes = b""  # of an incoming packet

    @property
    def age(self) -> float | None:
        """The seconds since it arrived, by the wall clock, if the kernel says."""
        if not self.timestamp:
            return None
        seconds, microseconds = struct.unpack("!QQ", self.timestamp)
        return time.time() - float(seconds + microseconds / 1e6)


class PacketLog:
    """One log group of the network namespace that it was opened in. Packets that overflow the buffer are lost."""

    def __init__(self, bound: socket.SocketType) -> None:
        if bound.family == socket.AF_NETLINK:
            netlink.connect_to_kernel(bound)  # an agent of 0.1.0 hands its sockets over unconnected
        self.socket = bound
        self._poll = select.poll()
        self._poll.register(bound, select.POLLIN)

    @classmethod
    def open(cls, group: int, copied_bytes: int, buffer_bytes: int) -> Self:
        """Bind a group in the calling thread's namespace, and ask for the first `copied_bytes` of each packet."""
        link = netlink.Netlink(netlink.NETFILTER)
        try:
            enlarge_receive_buffer(link.socket, buffer_bytes)
            link.socket.setsockopt(_SOL_NETLINK, _NO_ENOBUFS, 1)
            link.call(
                _CONFIGURE,
                netlink.netfilter_header(socket.AF_UNSPEC, group)
                + netlink.attribute(_COMMAND, _BIND)
                + netlink.attribute(_MODE, struct.pack("!IBx", copied_bytes, _COPY_PACKET))
                # By default the kernel batches for up to a second.
                + netlink.attribute(_QUEUE_THRESHOLD, struct.pack("!I", 1)),
            )
        except OSError:
            link.close()
            raise
        return cls(link.socket)

    def fileno(self) -> int:
        return self.socket.fileno()

    def read(self, most: int) -> list[LoggedPacket]:
        """Return the packets that have arrived, without waiting. `most` limits how many datagrams are read."""
        packets = []
        for _ in range(most):
            try:
                datagram, sender = self.socket.recvfrom(netlink.MAX_DATAGRAM, socket.MSG_DONTWAIT)
            except OSError:  # most likely, there is no more
                break
            if sender and not netlink.is_from_kernel(sender):  # the relay's copies come by a Unix socket, with no name
                continue
            for kind, body in netlink.messages(datagram):
                if kind == _PACKET:
                    found = netlink.netfilter_attributes(body)
                    outgoing = found[_PACKET_HEADER][2] in _OUTGOING_HOOKS
                    prefix, timestamp = found.get(_PREFIX, b""), found.get(_TIMESTAMP, b"")
                    mark, link_header = int.from_bytes(found.get(_MARK, b"")), found.get(_LINK_HEADER, b"")
                    packets.append(
                        LoggedPacket(outgoing, found.get(_PAYLOAD, b""), prefix, timestamp, mark, link_header)
                    )
        return packets

    def count_lost(self) -> int:
        """How many packets have overflowed the buffer so far."""
        counters = self.socket.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, _MEMINFO_DROPS.size)
        return int(_MEMINFO_DROPS.unpack(counters)[0])

    def is_empty(self) -> bool:
        return not self._poll.poll(0)

    def close(self) -> None:
        self.socket.close()
