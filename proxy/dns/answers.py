"""Reading a DNS answer."""

import re
import struct
from itertools import islice
from typing import NamedTuple

import dns.message
import dns.name
from dns.rdataclass import IN
from dns.rdatatype import AAAA, A

from kernel.inet import Address, address_from

MAX_ADDRESSES = 256
_MAX_RECORDS = MAX_ADDRESSES + 32  # with room for a CNAME chain and its signatures

# A label can hold any bytes, even a dot. Such a name could pass for another as text, so it is left out.
_PLAIN_LABEL = re.compile(rb"[a-z0-9_-]+")


class Resolution(NamedTuple):
    """What one answer says."""

    names: tuple[str, ...]  # the one that was asked for, and those that its CNAME chain passes
    addresses: list[Address]
    ttl: int  # the least along the chain


def read_answer(data: bytes) -> Resolution | None:
    """The addresses at the end of the question's CNAME chain. Other records are ignored. It may raise anything."""
    # Parsing thousands of records would hold the agent up. So the header is made to count only the first answers.
    counts = struct.pack("!H4x", min(int.from_bytes(data[6:8]), _MAX_RECORDS))
    message = dns.message.from_wire(data[:6] + counts + data[12:], ignore_trailing=True)
    if not isinstance(message, dns.message.QueryMessage):
        return None
    [question] = message.question
    if question.rdclass != IN or question.rdtype not in (A, AAAA):
        return None
    chain = message.resolve_chaining()
    if chain.answer is None:
        return None
    names = [text for name in (question.name, *(link[0].target for link in chain.cnames)) if (text := _text_of(name))]
    # A resolver may follow the search path itself. The log should then show the name that the application meant.
    if len(names) > 1 and names[0].startswith(f"{names[1]}."):
        names.append(names.pop(0))
    addresses = [address_from(record.address) for record in islice(chain.answer, MAX_ADDRESSES)]
    return Resolution(tuple(names), addresses, chain.minimum_ttl) if names else None


def _text_of(name: dns.name.Name) -> str | None:
    labels = [label.lower() for label in name.labels[:-1]]
    return b".".join(labels).decode() if all(map(_PLAIN_LABEL.fullmatch, labels)) else None
