"""Spelling values for nftables. A user's text gets into a script only through `comment` and `interface`."""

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

_LONGEST_COMMENT = 120
_INTERFACE = re.compile(r"[A-Za-z0-9_.-]{1,15}")


class Family(NamedTuple):
    version: int
    header: str
    name: str

    @property
    def address_type(self) -> str:
        return f"{self.name}_addr"

    @property
    def timeouts_name(self) -> str:
        """Of the object that holds `half_close_timeouts`."""
        return f"half_close{self.version}"


FAMILIES = {4: Family(4, "ip", "ipv4"), 6: Family(6, "ip6", "ipv6")}


def comment(text: str) -> str:
    """nftables has no escapes within quotes, so anything unusual is percent-encoded."""
    return f'comment "{quote(text, safe=" /[]:", errors="replace")[:_LONGEST_COMMENT]}"'


def interface(name: str) -> str:
    if not _INTERFACE.fullmatch(name):
        raise ValueError(f"{name!r} is not an interface name of up to 15 letters, digits, '_', '.' and '-'")
    return f'"{name}"'


def digest(content: object) -> str:
    """A name for content, so that equal things are shared and a changed thing is a new one."""
    return hashlib.blake2b(repr(content).encode(), digest_size=12).hexdigest()


def any_of(ranges: Iterable[tuple[object, object]]) -> str | None:
    """None if there are no ranges: nftables cannot spell an empty set."""
    parts = [str(first) if first == last else f"{first}-{last}" for first, last in ranges]
    if len(parts) <= 1:
        return parts[0] if parts else None
    return "{ " + ", ".join(parts) + " }"


def addresses(members: AddressSet, family: Family) -> str | None:
    return any_of(members.ranges(family.version))


def port_matches(ranges: Iterable[PortRange]) -> list[str]:
    """One expression for each protocol."""
    ranges = list(ranges)
    return [
        f"{protocol.lower()} dport {numbers}"
        for protocol in Protocol
        if (numbers := any_of(spans.merge((each.first, each.last) for each in ranges if each.protocol is protocol)))
    ]


def half_close_timeouts(family: Family) -> str:
    """Conntrack forgets a half-closed connection after a minute or two. With these it lasts like an open one."""
    return f"{{ protocol tcp; l3proto {family.header}; policy = {{ close_wait: 432000, fin_wait: 432000 }}; }}"
