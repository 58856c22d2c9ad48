"""SPIFFE IDs. Nothing is normalised: an ID has one spelling, and any other is refused."""

import re
from typing import Self

from msgspec import Struct

DEFAULT_TRUST_DOMAIN = "cluster.local"

_SCHEME = "spiffe://"
_LONGEST_ID = 2048
_TRUST_DOMAIN = re.compile(r"[a-z0-9._-]{1,255}")
_SEGMENT = re.compile(r"[a-zA-Z0-9._-]+")


class InvalidSpiffeIDError(ValueError):
    pass


def check_trust_domain(name: str) -> str:
    if not _TRUST_DOMAIN.fullmatch(name):
        raise InvalidSpiffeIDError("a trust domain is 1 to 255 lower-case letters, digits, '.', '-' and '_'")
    return name


def _check_segment(segment: str) -> str:
    if not _SEGMENT.fullmatch(segment) or segment in (".", ".."):
        raise InvalidSpiffeIDError(
            "a path segment holds only letters, digits, '.', '-' and '_', and is not empty, '.' or '..'"
        )
    return segment


class SpiffeID(Struct, frozen=True, order=True):
    trust_domain: str
    path: str = ""  # empty for the trust domain itself, else it starts with "/"

    def __post_init__(self) -> None:
        check_trust_domain(self.trust_domain)
        before, *segments = self.path.split("/")
        if before:
            raise InvalidSpiffeIDError("a path starts with '/'")
        for segment in segments:
            _check_segment(segment)
        if len(str(self)) > _LONGEST_ID:
            raise InvalidSpiffeIDError(f"a SPIFFE ID is at most {_LONGEST_ID} bytes")

    @classmethod
    def parse(cls, uri: str) -> Self:
        if not uri.startswith(_SCHEME):
            raise InvalidSpiffeIDError(f"a SPIFFE ID starts with {_SCHEME}")
        trust_domain, slash, path = uri.removeprefix(_SCHEME).partition("/")
        return cls(trust_domain, slash + path)

    @classmethod
    def of_service_account(cls, trust_domain: str, namespace: str, name: str) -> Self:
        return cls(trust_domain, f"/ns/{_check_segment(namespace)}/sa/{_check_segment(name)}")

    @property
    def service_account(self) -> tuple[str, str] | None:
        """Its namespace and name, if the path follows Kubernetes' convention."""
        match self.path.split("/"):
            case ["", "ns", namespace, "sa", name]:
                return namespace, name
        return None

    def __str__(self) -> str:
        return f"{_SCHEME}{self.trust_domain}{self.path}"
