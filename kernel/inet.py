"""Addresses and socket pairs, as the other bindings take and give them."""

import socket
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple, Self

Address = IPv4Address | IPv6Address

FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}


class FourTuple(NamedTuple):
    source: Address
    source_port: int
    destination: Address
    destination_port: int

    def reversed(self) -> Self:
        return type(self)(self.destination, self.destination_port, self.source, self.source_port)
