"""Reads the values that several engines share."""

from collections.abc import Iterable, Sequence
from ipaddress import ip_network
from typing import Any

from policy.addresses import AddressSet
from policy.ports import MAX_PORT, NamedPort, Port, PortRange
from policy.readers.field import Field, quote
from policy.spans import Spans
from watchword.analysis.importer.model import Candidate, Place, PodTest, Truth
from watchword.analysis.importer.regions import slots_of
from watchword.sources.documents import parse
from watchword.sources.files import FileFinding
from watchword.sources.foreign import ForeignObject
from watchword.sources.text import UnreadableError


def place_of(found: ForeignObject, field: Field) -> Place:
    return Place(found.ref, field.path, found.finding)


def egress_limit(found: ForeignObject, field: Field) -> FileFinding:
    return found.finding(
        field.path, "limits egress, which is not imported, so the import allows more; write egress rules"
    )


def of_kind(objects: Iterable[ForeignObject], *kinds: str) -> list[ForeignObject]:
    return [found for found in objects if found.ref.kind in kinds]


def texts(field: Field) -> list[str]:
    return [item.text() for item in field.items()]


def unknown_keys(field: Field, known: Iterable[str]) -> list[str]:
    """The keys of a rule that are not `known`. They are no error, since an engine's next version may add conditions."""
    return sorted(field.entries().keys() - set(known))


def read_address_set(fields: Iterable[Field]) -> AddressSet:
    """CIDRs or single addresses."""
    networks = []
    for field in fields:
        try:
            networks.append(ip_network(field.text("::"), strict=False))
        except ValueError:
            field.error(f"is {quote(field.value)}; write an IP address or a CIDR, such as 10.0.0.0/8")
    return AddressSet.of(networks)


def number_in(value: object) -> int | None:
    """A number that is written with or without quotes, or None for anything else."""
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 10:
        return int(value)
    return value if type(value) is int else None


def read_number(field: Field, least: int = 1) -> int:
    """A port, with or without quotes."""
    number = number_in(field.value)
    if number is None or not least <= number <= MAX_PORT:
        field.error(f"is {quote(field.value)}; write a port from {least} to {MAX_PORT}")
        return 1
    return number


def split_ports(ports: Iterable[Port]) -> tuple[Spans, tuple[NamedPort, ...]]:
    """Ports as a rule's `slots` and `named_ports`."""
    listed = list(ports)
    named = tuple(port for port in listed if isinstance(port, NamedPort))
    return slots_of(port for port in listed if isinstance(port, PortRange)), named


def read_embedded(field: Field) -> dict[str, Any]:
    """The mapping that a ConfigMap holds as YAML text."""
    try:
        documents = [document.value for document in parse(field.text())]
    except UnreadableError as error:
        field.error(f"holds text that {error}")
        return {}
    if documents and not isinstance(documents[0], dict):
        field.error("holds no mapping; write the settings as YAML")
    return documents[0] if documents and isinstance(documents[0], dict) else {}


def by_age(objects: Iterable[ForeignObject]) -> list[ForeignObject]:
    """The oldest first. An object with no creation time has yet to be applied, and so comes last."""
    return sorted(objects, key=lambda found: (not found.created, found.created, found.ref.name))


def unless_contested(subject: PodTest, rivals: Sequence[PodTest]) -> PodTest:
    """For objects of which only the oldest counts. With no creation times, it may be any of them."""

    def test(pod: Candidate) -> Truth:
        answer = subject(pod)
        return Truth.MAYBE if answer and any(rival(pod) for rival in rivals) else answer

    return test
