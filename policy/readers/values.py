"""Reads the values that several APIs share: names, labels, selectors, addresses and ports."""

import re
from ipaddress import ip_network

from policy.addresses import Address, Network, parse_address
from policy.peers import DomainName
from policy.ports import MAX_PORT, NamedPort, Port, PortRange, Protocol
from policy.readers.field import Field, quote
from policy.selectors import Operator, Requirement, Selector

PROTOCOLS = {protocol.value: protocol for protocol in Protocol}

_OPERATORS = {operator.value: operator for operator in Operator}
# A usable name is safe to put in a SPIFFE ID, and any other is an error. The API server is stricter still, but a name
# that only it would refuse gets just a warning.
_USABLE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,252}")
_KUBERNETES_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?")
_LABEL_VALUE = re.compile(r"([A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?)?")
_LABEL_KEY = re.compile(r"([a-z0-9.-]{1,253}/)?[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?")
_PORT_NAME = re.compile(r"(?=.*[A-Za-z])[A-Za-z0-9][A-Za-z0-9_-]{0,62}")
_CIDR = re.compile(r"[0-9A-Fa-f:.]+/[0-9]{1,3}")
_MAX_RULE_NAME_LENGTH = 100
_DOMAIN_PATTERN = re.compile(r"(\*\.)?([a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9])?\.)+[a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9])?")
MAX_DOMAIN_NAME = 253
ONLY_FOR_EGRESS_ALLOW = (
    "can only be a peer that an egress rule allows, since a pod can reach an address without looking its name up;"
    " deny the rest, and allow the names"
)


def is_usable_name(text: str) -> bool:
    return _USABLE_NAME.fullmatch(text) is not None


def is_port_name(text: str) -> bool:
    return _PORT_NAME.fullmatch(text) is not None


def read_name(field: Field, default: str = "default") -> str:
    name = field.text(default)
    advice = "write up to 253 lower-case letters, digits, '-' and '.'"
    if not is_usable_name(name):
        field.error(f"is {quote(name)}, which is not a valid name; {advice}")
        return default
    if not _KUBERNETES_NAME.fullmatch(name):
        field.warn(f"is {quote(name)}, which the API server would refuse; {advice}")
    return name


def read_rule_name(rule: Field) -> str:
    """A rule's own name, or else its place, such as ingress[0]."""
    field = rule["name"]
    name = field.text()
    if len(name) > _MAX_RULE_NAME_LENGTH:
        field.error(f"is {len(name)} characters long; write at most {_MAX_RULE_NAME_LENGTH}")
    return name[:_MAX_RULE_NAME_LENGTH] or f"{rule.path[-2]}[{rule.path[-1]}]"


def read_labels(field: Field) -> dict[str, str]:
    return {key: value.text() for key, value in field.entries().items()}


def read_selector(field: Field) -> Selector:
    # An unknown key must be an error: ignored, it would leave an empty selector, which matches everything.
    field.mapping("matchLabels", "matchExpressions")
    labels = field["matchLabels"].entries()
    exact = Selector.of_labels({_label_key(value, key): _label_value(value) for key, value in labels.items()})
    return Selector((*exact.requirements, *map(_read_requirement, field["matchExpressions"].items())))


def _read_requirement(field: Field) -> Requirement:
    field.mapping("key", "operator", "values")
    key = field["key"].required("a label's key")
    operator = field["operator"].required("In, NotIn, Exists or DoesNotExist").choice(_OPERATORS, Operator.IN)
    values = tuple(_label_value(value) for value in field["values"].items())
    if not field.failed and bool(values) != (operator in (Operator.IN, Operator.NOT_IN)):
        field["values"].error(f"does not suit {operator}; write {'no values' if values else 'at least one value'}")
    return Requirement(_label_key(key, key.text("key")), operator, values)


def _label_key(field: Field, key: str) -> str:
    if not _LABEL_KEY.fullmatch(key):
        field.warn(f"the API server would refuse {quote(key)} as a label's key")
    return key


def _label_value(field: Field) -> str:
    value = field.text()
    if not _LABEL_VALUE.fullmatch(value):
        field.warn(f"the API server would refuse {quote(value)} as a label's value")
    return value


def read_addresses(fields: list[Field]) -> tuple[Address, ...]:
    """The addresses in these fields, without duplicates. An absent or empty field is skipped."""
    addresses = []
    for field in fields:
        text = field.text()
        if text:
            try:
                addresses.append(parse_address(text))
            except ValueError:
                field.error(f"is {quote(text)}; write an IP address, such as 10.0.0.1 or fd00::1")
    return tuple(dict.fromkeys(addresses))


def read_network(field: Field) -> Network | None:
    """A CIDR, or None if it is absent or bad. Host bits are masked off and not refused, as upstream's tests need."""
    text = field.text()
    if not isinstance(field.value, str):
        return None
    try:
        if _CIDR.fullmatch(text):
            return ip_network(text, strict=False)
        address = parse_address(text)
        field.error(f"is {quote(text)}, with no prefix length; write {address}/{address.max_prefixlen}")
    except ValueError:
        field.error(f"is {quote(text)}, which is not a CIDR; write one such as 10.0.0.0/8 or fd00::/64")
    return None


def read_networks(fields: list[Field]) -> list[Network]:
    return [network for network in map(read_network, fields) if network is not None]


def read_protocol(field: Field) -> Protocol:
    return field.choice(PROTOCOLS, Protocol.TCP)


def read_port_number(field: Field) -> int:
    return field.integer(1, MAX_PORT, "a port")


def read_port_name(field: Field) -> str:
    name = field.text()
    if name.isdigit():
        field.error(f"is {quote(name)}, which is read as a port's name; write the number without quotes")
    elif isinstance(field.value, str) and not is_port_name(name):
        field.error(f"is {quote(name)}; write a port from 1 to {MAX_PORT}, or the name of a container's port")
    return name


def read_port(entry: Field) -> Port:
    """An entry with `protocol`, `port` and `endPort`, as NetworkPolicy and the identity policies write it."""
    protocol, port, end = read_protocol(entry["protocol"]), entry["port"], entry["endPort"]
    if end.present and (not port.present or isinstance(port.value, str)):
        end.error("needs a numeric port to start from; write port as a number, or remove endPort")
    if not port.present:
        return PortRange(protocol)
    if isinstance(port.value, str):
        return NamedPort(read_port_name(port), protocol)
    first = read_port_number(port)
    return PortRange(protocol, first, end.integer(first, MAX_PORT, "a port") if end.present else first)


def read_domain_name(field: Field) -> DomainName:
    pattern = field.text("stand.in").lower().removesuffix(".")
    if not (str(field.value).isascii() and len(pattern) <= MAX_DOMAIN_NAME and _DOMAIN_PATTERN.fullmatch(pattern)):
        field.error(
            f"is {quote(field.value)}; write a name such as api.example.com, or *.example.com for all below one"
        )
    elif pattern.rpartition(".")[2].isdigit():
        field.error(f"is {quote(field.value)}, which is an address; write it as a network")
    return DomainName(pattern)
