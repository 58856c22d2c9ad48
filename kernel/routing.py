"""Links, addresses and policy routing in the calling thread's network namespace."""

import errno
import fcntl
import socket
import struct
from collections.abc import Iterable
from contextlib import closing, suppress
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

from kernel import netlink
from kernel.inet import FAMILIES, Address
from kernel.netns import NetworkNamespace

# From linux/rtnetlink.h, linux/if_link.h and linux/fib_rules.h.
_GET_LINK, _GET_ADDRESS, _NEW_ROUTE, _DELETE_ROUTE, _NEW_RULE, _DELETE_RULE = 18, 22, 24, 25, 32, 33
_GET_ROUTE, _ROUTE_DESTINATION = 26, 1
_NO_ROUTE = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EACCES, errno.EINVAL)  # the last is a black hole's
_LINK_NAME, _LINK_PEER, _LINK_MASTER, _LINK_INFO, _INFO_KIND, _INFO_DATA = 3, 5, 10, 18, 1, 2
_PEER_NAMESPACE = 37
_UP, _LOOPBACK = 0x1, 0x8
_BRIDGE_CALLS_NETFILTER = {4: (36, "bridge-nf-call-iptables"), 6: (37, "bridge-nf-call-ip6tables")}
_ADDRESS, _LOCAL_ADDRESS = 1, 2
_ROUTE_INTERFACE, _ROUTE_METRIC, _TABLE = 4, 6, 15
_RULE_PRIORITY, _RULE_MARK, _RULE_MASK = 6, 10, 16
_STATIC, _SCOPE_HOST, _LOCAL_ROUTE, _LOOK_UP_TABLE = 4, 254, 2, 1
_LOOPBACK_INDEX = 1

_LINK = struct.Struct("=BxHiII")
_ADDRESS_HEADER = struct.Struct("=B3xI")
_ROUTE_OR_RULE = struct.Struct("=B4xBBB4x")
_u32 = struct.Struct("=I").pack
_SIOCGIFMTU, _INTERFACE_NAME_BYTES, _INTERFACE_REQUEST_BYTES = 0x8921, 16, 40


class Bridge(NamedTuple):
    """A Linux bridge, and whether the firewall sees the traffic between its ports."""

    name: str
    filtered_versions: frozenset[int]  # the IP versions whose bridged packets reach netfilter's IP hooks


class LoopbackRoute(NamedTuple):
    """A routing rule and its routes, which deliver the packets with a mark locally, whatever their destination."""

    family: int
    mark: int
    mask: int
    table: int
    priority: int

    def add(self) -> None:
        with closing(netlink.Netlink(netlink.ROUTE)) as link:
            netlink.sign(link.socket)
            for route in self._routes():
                link.call(_NEW_ROUTE, route, netlink.CREATE | netlink.REPLACE)
            with suppress(FileExistsError):
                link.call(_NEW_RULE, self._rule(), netlink.CREATE | netlink.EXCLUSIVE)

    def remove(self) -> None:
        with closing(netlink.Netlink(netlink.ROUTE)) as link:
            for kind, body in ((_DELETE_RULE, self._rule()), *((_DELETE_ROUTE, route) for route in self._routes())):
                with suppress(FileNotFoundError, ProcessLookupError):
                    link.call(kind, body)

    def _routes(self) -> list[bytes]:
        # A socket that is bound to an interface sees only the routes through it, so each interface gets one.
        own = (index for address, index in local_addresses().items() if FAMILIES[address.version] == self.family)
        return [
            _ROUTE_OR_RULE.pack(self.family, _STATIC, _SCOPE_HOST, _LOCAL_ROUTE)
            + netlink.attribute(_TABLE, _u32(self.table))
            + netlink.attribute(_ROUTE_INTERFACE, _u32(interface))
            + netlink.attribute(_ROUTE_METRIC, _u32(interface))
            for interface in {_LOOPBACK_INDEX, *own}
        ]

    def _rule(self) -> bytes:
        values = {_RULE_PRIORITY: self.priority, _RULE_MARK: self.mark, _RULE_MASK: self.mask, _TABLE: self.table}
        return _ROUTE_OR_RULE.pack(self.family, 0, 0, _LOOK_UP_TABLE) + b"".join(
            netlink.attribute(kind, _u32(value)) for kind, value in values.items()
        )


def interface_mtu(index: int) -> int:
    """The MTU of an interface of the calling thread's namespace."""
    request = socket.if_indextoname(index).encode().ljust(_INTERFACE_REQUEST_BYTES, b"\0")
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        return int(struct.unpack_from("=i", fcntl.ioctl(sock, _SIOCGIFMTU, request), _INTERFACE_NAME_BYTES)[0])


def local_addresses() -> dict[Address, int]:
    """The namespace's addresses, each with the index of its interface."""
    with closing(netlink.Netlink(netlink.ROUTE)) as link:
        replies = list(link.dump(_GET_ADDRESS, bytes(_ADDRESS_HEADER.size)))
    addresses = {}
    for reply in replies:
        family, interface = _ADDRESS_HEADER.unpack_from(reply)
        if family in (socket.AF_INET, socket.AF_INET6):
            found = netlink.attributes(reply, _ADDRESS_HEADER.size)
            addresses[ip_address(found.get(_LOCAL_ADDRESS) or found[_ADDRESS])] = interface
    return addresses


def interfaces_towards(addresses: Iterable[Address]) -> dict[Address, int]:
    """The index of the interface by which each address is reached. One with no route is left out."""
    interfaces = {}
    with closing(netlink.Netlink(netlink.ROUTE)) as link:
        for address in addresses:
            header = struct.pack("=BB10x", FAMILIES[address.version], address.max_prefixlen)
            try:
                [route] = link.call(_GET_ROUTE, header + netlink.attribute(_ROUTE_DESTINATION, address.packed))
            except OSError as error:
                if error.errno not in _NO_ROUTE:
                    raise
            else:
                if index := netlink.attributes(route, _ROUTE_OR_RULE.size).get(_ROUTE_INTERFACE):
                    [interfaces[address]] = struct.unpack("=I", index)
    return interfaces


def is_local_address(address: Address) -> bool:
    """Whether this namespace has an address. Unlike `local_addresses`, it costs the same however many there are."""
    return interfaces_towards([address]).get(address) == _LOOPBACK_INDEX


def source_for(destination: Address) -> Address | None:
    """The address from which this namespace would send to a destination, or None if it has no route there."""
    with suppress(OSError), socket.socket(FAMILIES[destination.version], socket.SOCK_DGRAM) as sock:
        sock.connect((str(destination), 1))  # this only looks the route up, and sends nothing
        return ip_address(sock.getsockname()[0])
    return None


def bridge_of(interface: str) -> Bridge | None:
    """The bridge that has this interface as a port. None if there is none, or no such interface."""
    by_name = bytes(_LINK.size) + netlink.attribute(_LINK_NAME, interface.encode() + b"\0")
    master = _get_link(by_name).get(_LINK_MASTER)
    if master is None:
        return None
    bridge = _link_by_index(master)
    info = netlink.attributes(bridge.get(_LINK_INFO, b""))
    if info.get(_INFO_KIND) != b"bridge\0":
        return None
    options = netlink.attributes(info[_INFO_DATA])
    filtered = set()
    for version, (option, name) in _BRIDGE_CALLS_NETFILTER.items():
        sysctl = Path("/proc/sys/net/bridge", name)  # absent until br_netfilter is loaded
        if sysctl.exists() and (options.get(option) == b"\1" or sysctl.read_text().strip() == "1"):
            filtered.add(version)
    return Bridge(bridge[_LINK_NAME].rstrip(b"\0").decode(), frozenset(filtered))


def far_end(namespace: NetworkNamespace, address: Address) -> str | None:
    """Find the veth that has this address in another namespace, and return the name of its peer in this one."""
    with namespace.entered():
        index = local_addresses().get(address)
        peer = _link_by_index(_u32(index)).get(_LINK_PEER) if index else None
    here = _link_by_index(peer) if peer else {}
    # Interfaces in different namespaces can have the same number, so the link must also point back.
    return here[_LINK_NAME].rstrip(b"\0").decode() if index and here.get(_LINK_PEER) == _u32(index) else None


def addresses_facing(uplink: int) -> set[Address]:
    """The addresses on the link whose peer has the index `uplink`. The set is empty if that link is a bridge's port."""
    own = local_addresses()
    links = {index: _link_by_index(_u32(index)) for index in set(own.values())}
    facing = {
        index for index, link in links.items() if link.get(_LINK_PEER) == _u32(uplink) and _LINK_MASTER not in link
    }
    return {address for address, index in own.items() if index in facing}


def other_interfaces(uplink: int) -> list[str]:
    """The interfaces that lead out of this namespace, besides the one whose far end has the index `uplink`.

    Those are physical devices, and virtual ones whose peer or parent is in the same namespace as that far end. Bridges,
    tunnels and the veths of nested containers carry traffic only within this namespace, or over another interface.
    """
    with closing(netlink.Netlink(netlink.ROUTE)) as link:
        replies = list(link.dump(_GET_LINK, bytes(_LINK.size)))
    up = (reply for reply in replies if _LINK.unpack_from(reply)[3] & (_UP | _LOOPBACK) == _UP)
    links = [netlink.attributes(reply, _LINK.size) for reply in up]
    primary = next((info for info in links if info.get(_LINK_PEER) == _u32(uplink) and _PEER_NAMESPACE in info), None)
    outside = primary[_PEER_NAMESPACE] if primary else b""
    return sorted(
        info[_LINK_NAME].rstrip(b"\0").decode(errors="replace")
        for info in links
        if info is not primary and (_LINK_INFO not in info or info.get(_PEER_NAMESPACE) == outside)
    )


def _link_by_index(index: bytes) -> dict[int, bytes]:
    return _get_link(_LINK.pack(socket.AF_UNSPEC, 0, *struct.unpack("=i", index), 0, 0))


def _get_link(request: bytes) -> dict[int, bytes]:
    """A link's attributes, which are empty if there is no such link."""
    with closing(netlink.Netlink(netlink.ROUTE)) as link:
        try:
            [reply] = link.call(_GET_LINK, request)
        except OSError as error:
            if error.errno == errno.ENODEV:
                return {}
            raise
    return netlink.attributes(reply, _LINK.size)
