"""The types for IP addresses and for a connection's two ends."""

import functools
import socket
from collections.abc import Callable
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple, Self

Address = IPv4Address | IPv6Address

FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}


# Python's addresses are slow to parse and to print, and a node meets the same few again and again.
address_from: Callable[[str | bytes], Address] = functools.lru_cache(4096)(ip_address)
text_of: Callable[[Address], str] = functools.lru_cache(4096)(str)


def host_and_port(address: Address, port: int) -> str:
    return f"[{text_of(address)}]:{port}" if address.version == 6 else f"{text_of(address)}:{port}"


class FourTuple(NamedTuple):
    """A connection's addresses and ports, in one direction."""

    source: Address
    source_port: int
    destination: Address
    destination_port: int

    def reversed(self) -> Self:
        return type(self)(self.destination, self.destination_port, self.source, self.source_port)
