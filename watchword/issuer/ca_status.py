"""The ConfigMap through which the issuer and `watchword ca` talk. It holds nothing secret.

The issuer writes a `CaStatus` under one key. The command writes a `RotationRequest` under another, which the issuer
removes once it has carried it out. Both are JSON that other versions read, so their fields must keep their names.
"""

from enum import StrEnum
from typing import TypeVar

import msgspec
from msgspec import Struct

from identity.rotation import Rotation, RotationStep, root_id
from watchword.kube.api import Json

STATUS_KEY, REQUEST_KEY = "status", "request"

Message = TypeVar("Message", bound=Struct)


class RootRole(StrEnum):
    """What a root in the trust bundle is used for."""

    SIGNING = "signing"  # new certificates chain to it
    TRUSTED = "trusted"  # accepted in handshakes
    RETIRED = "retired"  # no longer accepted in handshakes, but connections that were opened under it go on


class Root(Struct, frozen=True):
    """One root of the trust bundle, as `watchword ca status` shows it."""

    id: str
    role: RootRole
    subject: str
    expires: str


class CaStatus(Struct, frozen=True):
    """The state of the CA and its rotation, as the leader last saw it."""

    secret: str  # the name of the Secret that holds the wanted CA
    users_own: bool  # whether the user supplies that Secret
    wanted: tuple[str, ...] = ()  # the ids of the roots in that Secret
    step: RotationStep | None = None  # None: there is no CA in force
    roots: tuple[Root, ...] = ()
    revoked: tuple[str, ...] = ()  # the ids of the keys that were revoked as compromised
    awaited: dict[str, str] = {}  # the nodes that this step waits for, each with the reason
    problem: str | None = None
    partners: tuple[str, ...] = ()  # the trust domains that must get the new root before it signs
    deadline: str | None = None  # when the rotation stops waiting for `partners`
    stale: tuple[str, ...] = ()  # the kinds whose changes are not reaching the leader
    polling: dict[str, str] = {}  # those of `partners` that poll our bundle endpoint, each with why it is awaited


class RotationRequest(Struct, frozen=True):
    """What `watchword ca rotate` asks for. It names roots by their ids, so carrying it out twice does no harm."""

    replace: tuple[str, ...] | None = None  # make a new root, if these are still the wanted ones
    revoke: frozenset[str] = frozenset()
    confirm: frozenset[str] = frozenset()  # the user confirms that the other trust domains have these roots


def describe_roots(rotation: Rotation) -> tuple[Root, ...]:
    bundle = rotation.bundle
    roles = dict.fromkeys(bundle.roots, RootRole.TRUSTED) | dict.fromkeys(bundle.retired, RootRole.RETIRED)
    return tuple(
        Root(root_id(root), role, root.subject.rfc4514_string(), f"{root.not_valid_after_utc:%FT%TZ}")
        for root, role in (roles | {rotation.signer.root: RootRole.SIGNING}).items()
    )


def read(config_map: Json | None, key: str, kind: type[Message]) -> Message | None:
    """Decode one key of the ConfigMap. Returns None if it is missing or malformed."""
    try:
        return msgspec.json.decode((config_map or {})["data"][key], type=kind)
    except (KeyError, msgspec.DecodeError):
        return None


def write(message: Struct) -> str:
    return msgspec.json.encode(message, order="deterministic").decode()
