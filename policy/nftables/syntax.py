"""Writes values in nftables syntax. Text from users may enter a script only through `comment` and `interface`."""

import hashlib
import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import quote

from policy import spans
from policy.addresses import AddressSet
from policy.ports import PortRange, Protocol

PROTOCOL_NUMBERS = {Protocol.TCP: 6, Protocol.UDP: 17, Protocol.SCTP: 132}
PROTOCOLS_BY_NUMBER = {number: protocol for protocol, number in PROTOCOL_NUMBERS.items()}
SYN = "tcp flags & (syn | ack) == syn"
NOT_SYN = "tcp flags & (syn | ack) != syn"
# Matches every TCP packet but a SYN. Unlike `tcp flags` it does not check the protocol, which saves a function call in
# the kernel. So it also fails for some packets of other protocols, which need a later rule.
SURELY_NOT_SYN = "@th,104,8 & 0x12 != 0x2"
# The rules for the packets of a connection that is cut. Resets pass, so that both ends learn that it is over.
RESET_RULES = ("tcp flags & rst == rst accept", "meta l4proto tcp reject with tcp reset")
HALF_CLOSED_SECONDS = 5 * 24 * 3600  # how long conntrack keeps an idle, half-closed connection

_MAX_COMMENT_LENGTH = 120
_INTERFACE = re.compile(r"[A-Za-z0-9_.-]{1,15}")


class Family(NamedTuple):
    """An IP version, with the words that nftables has for it."""

    version: int
    header: str  # as in "ip6 saddr"
    name: str

    @property
    def address_type(self) -> str:
        return f"{self.name}_addr"

    @property
    def connection_type(self) -> str:
        """The type of a set whose elements are an address and a port for each end of a connection."""
        return " . ".join([self.address_type, "inet_service"] * 2)

    @property
    def timeouts_name(self) -> str:
        """The name of the `ct timeout` object that holds `half_close_timeouts`."""
        return f"half_close{self.version}"


FAMILIES = {4: Family(4, "ip", "ipv4"), 6: Family(6, "ip6", "ipv6")}


def comment(text: str) -> str:
    """A rule's comment. nftables has no escapes within quotes, so anything unusual is percent-encoded."""
    return f'comment "{quote(text, safe=" /[]:", errors="replace")[:_MAX_COMMENT_LENGTH]}"'


def interface(name: str) -> str:
    """An interface's name, in quotes. Raises ValueError if it is not safe to put in a script."""
    if not _INTERFACE.fullmatch(name):
        raise ValueError(f"{name!r} is not an interface name of up to 15 letters, digits, '_', '.' and '-'")
    return f'"{name}"'


def digest(content: object) -> str:
    """A hash of the content's `repr`, by which to name a chain or set."""
    return hashlib.blake2b(repr(content).encode(), digest_size=12).hexdigest()


def any_of(ranges: Iterable[tuple[object, object]]) -> str | None:
    """A value, a range or an anonymous set for these inclusive ranges. With no ranges, None: a set cannot be empty."""
    parts = [str(first) if first == last else f"{first}-{last}" for first, last in ranges]
    if len(parts) <= 1:
        return parts[0] if parts else None
    return "{ " + ", ".join(parts) + " }"


def addresses(members: AddressSet, family: Family) -> str | None:
    """The members of this IP version, as `any_of` writes them. None if there are none."""
    return any_of(members.ranges(family.version))


def port_matches(ranges: Iterable[PortRange]) -> list[str]:
    """Expressions that match these destination ports, one for each protocol that has any."""
    ranges = list(ranges)
    return [
        f"{protocol.lower()} dport {numbers}"
        for protocol in Protocol
        if (numbers := any_of(spans.merge((port.first, port.last) for port in ranges if port.protocol is protocol)))
    ]


def half_close_timeouts(family: Family) -> str:
    """Conntrack timeouts that keep a half-closed connection for five days, like an open one.

    By default conntrack forgets it after a minute or two, and its later packets would not count as established.
    """
    policy = f"close_wait: {HALF_CLOSED_SECONDS}, fin_wait: {HALF_CLOSED_SECONDS}"
    return f"{{ protocol tcp; l3proto {family.header}; policy = {{ {policy} }}; }}"
