"""Reading a DNS answer."""

import re
from itertools import islice
from typing import NamedTuple

import dns.message
import dns.name
import dns.rdata
import dns.wire
from dns.rdataclass import IN
from dns.rdatatype import AAAA, CNAME, A

from kernel.inet import Address, address_from

MAX_ADDRESSES = 256
_MAX_RECORDS = MAX_ADDRESSES + 32  # with room for a CNAME chain and its signatures
_HEADER_BYTES, _MAX_TTL = 12, (1 << 31) - 1  # a longer TTL counts as zero

# A label can hold any bytes, even a dot. Such a name could pass for another as text, so it is left out.
_PLAIN_LABEL = re.compile(rb"[a-z0-9_-]+")


class Resolution(NamedTuple):
    """What one answer says."""

    names: tuple[str, ...]  # the one that was asked for, and those that its CNAME chain passes
    addresses: list[Address]
    ttl: int  # the least along the chain


def read_answer(data: bytes) -> Resolution | None:
    """The addresses at the end of the question's CNAME chain. Other records are ignored. It may raise anything."""
    message = dns.message.from_wire(data, question_only=True)
    if not isinstance(message, dns.message.QueryMessage):
        return None
    [question] = message.question
    if question.rdclass != IN or question.rdtype not in (A, AAAA):
        return None
    _add_records(message, data)
    chain = message.resolve_chaining()
    if chain.answer is None:
        return None
    names = [text for name in (question.name, *(link[0].target for link in chain.cnames)) if (text := _text_of(name))]
    # A resolver may follow the search path itself. The log should then show the name that the application meant.
    if len(names) > 1 and names[0].startswith(f"{names[1]}."):
        names.append(names.pop(0))
    addresses = [address_from(record.address) for record in islice(chain.answer, MAX_ADDRESSES)]
    return Resolution(tuple(names), addresses, chain.minimum_ttl) if names else None


def _add_records(message: dns.message.Message, data: bytes) -> None:
    """Parse the addresses and aliases among the first answers, and skip every other record.

    Thousands of records would hold the agent up. And for each unknown class and type, the library searches for a
    module and then keeps an entry for ever.
    """
    parser = dns.wire.Parser(data, _HEADER_BYTES)
    dns.name.from_wire_parser(parser)
    parser.get_struct("!HH")  # the question's type and class
    for _ in range(min(int.from_bytes(data[6:8]), _MAX_RECORDS)):
        name, (kind, record_class, ttl, length) = dns.name.from_wire_parser(parser), parser.get_struct("!HHIH")
        if record_class == IN and kind in (A, AAAA, CNAME):
            with parser.restrict_to(length):
                record = dns.rdata.from_wire_parser(IN, kind, parser)
            records = message.find_rrset(message.answer, name, IN, record.rdtype, create=True)
            records.add(record, ttl if ttl <= _MAX_TTL else 0)
        else:
            parser.get_bytes(length)


def _text_of(name: dns.name.Name) -> str | None:
    labels = [label.lower() for label in name.labels[:-1]]
    return b".".join(labels).decode() if all(map(_PLAIN_LABEL.fullmatch, labels)) else None
