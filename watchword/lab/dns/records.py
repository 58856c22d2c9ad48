"""The names that a lab's resolver knows. Each has a list of addresses, or the one name that it is an alias of."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from ipaddress import ip_address

from policy.addresses import Address, parse_address
from policy.cluster import Cluster
from policy.objects import Service
from policy.readers.field import Field, quote
from policy.readers.values import read_domain_name
from watchword.errors import WatchwordError
from watchword.sources.files import Manifest

CLUSTER_DOMAIN = "cluster.local"

Records = dict[str, list[Address] | str]


def outside_records(declared: Mapping[str, Sequence[str]]) -> Records:
    """Check the names that a user has declared. Each comes with its addresses, or with one other name."""
    targets: dict[str, list[str]] = {}
    for written, values in declared.items():
        targets.setdefault(_checked_name(written), []).extend(values)
    records: Records = {}
    for name, values in targets.items():
        if f".{name}".endswith(f".{CLUSTER_DOMAIN}"):
            raise WatchwordError(f"{name} is in the cluster's own domain; write a Service for it")
        records[name] = _addresses_or_alias(name, list(dict.fromkeys(values)))
    return records


def service_records(manifests: Sequence[Manifest], cluster: Cluster) -> Records:
    """Each Service's name, with its cluster IPs, its ready endpoints if it is headless, or its `externalName`."""
    records: Records = {}
    for service, document in manifests:
        if not isinstance(service, Service):
            continue
        name, spec = f"{service.ref.name}.{service.ref.namespace}.svc.{CLUSTER_DOMAIN}", Field(document)["spec"]
        backends = (backend for endpoints in cluster.slices_of(service.ref) for backend in endpoints.backends)
        addresses = list(service.cluster_addresses) or [backend.address for backend in backends if backend.ready]
        if spec["type"].value == "ExternalName":
            records[name] = spec["externalName"].text("").lower().removesuffix(".")
        elif addresses:
            records[name] = addresses
    return records


def find(records: Records, name: str) -> list[Address] | str | None:
    """A name's own record, or else that of the nearest wildcard above it."""
    labels = name.lower().removesuffix(".").split(".")
    candidates = [labels, *(["*", *labels[start:]] for start in range(1, len(labels)))]
    return next((records[key] for key in map(".".join, candidates) if key in records), None)


def follow(records: Records, name: str) -> tuple[list[str], list[Address] | None]:
    """The chain of aliases that starts with this name, and the addresses at its end. None if it ends nowhere."""
    chain = [name]
    while isinstance(found := find(records, chain[-1]), str):
        if found in chain:
            return chain, None
        chain.append(found)
    return chain, found


def to_text(records: Records) -> dict[str, list[str] | str]:
    return {name: found if isinstance(found, str) else list(map(str, found)) for name, found in records.items()}


def from_text(texts: Mapping[str, list[str] | str]) -> Records:
    return {name: found if isinstance(found, str) else list(map(ip_address, found)) for name, found in texts.items()}


def _addresses_or_alias(name: str, values: list[str]) -> list[Address] | str:
    with suppress(ValueError):
        return [parse_address(value) for value in values]
    if len(values) > 1 or values[0].startswith("*") or not _is_name(values[0]):
        raise WatchwordError(
            f"{name} cannot lead to {', '.join(map(quote, values))}; give it IP addresses, or one other name"
        )
    return _checked_name(values[0])


def _is_name(text: str) -> bool:
    field = Field(text)
    read_domain_name(field)
    return not field.problems


def _checked_name(text: str) -> str:
    if not _is_name(text):
        raise WatchwordError(f"{quote(text)} is not a DNS name; write one such as api.example.com or *.example.com")
    return text.lower().removesuffix(".")
