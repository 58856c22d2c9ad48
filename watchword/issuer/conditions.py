"""Status conditions, and how the issuer's controllers write them.

Each controller applies its part of a status under a field manager of its own. So it leaves the other controllers'
parts alone, and the API server removes whatever it has written before and now leaves out.
"""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

from watchword.kube.api import Api, Json
from watchword.kube.resources import Resource

_MAX_MESSAGE_LENGTH = 4000


class StatusCondition(NamedTuple):
    """A condition, without the fields that say when it was written."""

    type: str
    status: str
    reason: str
    message: str


def conditions_of(document: Json) -> dict[str, Json]:
    """An object's conditions, by type."""
    return {condition["type"]: condition for condition in (document.get("status") or {}).get("conditions") or ()}


def stamp(document: Json, wanted: Iterable[StatusCondition]) -> list[Json]:
    """The conditions as they should stand in this object. One whose status stays the same keeps its time."""
    written, conditions = conditions_of(document), []
    for condition in wanted:
        before = written.get(condition.type, {})
        unchanged = before.get("status") == condition.status
        fields = {
            "message": condition.message[:_MAX_MESSAGE_LENGTH],
            "observedGeneration": document["metadata"]["generation"],
            "lastTransitionTime": before["lastTransitionTime"] if unchanged else f"{datetime.now(UTC):%FT%TZ}",
        }
        conditions.append(condition._asdict() | fields)
    return conditions


def has_conditions(document: Json, conditions: Iterable[Json]) -> bool:
    written = conditions_of(document)
    return all(written.get(condition["type"]) == condition for condition in conditions)


async def apply_status(
    api: Api, resource: Resource, document: Json, manager: str, status: Json, *, if_unchanged: bool = False
) -> None:
    """Set one manager's part of a status. With `if_unchanged`, it is a conflict if the object has changed since."""
    metadata = document["metadata"]
    precondition = {"resourceVersion": metadata["resourceVersion"]} if if_unchanged else {}
    patch: Json = {"apiVersion": resource.api_version, "kind": resource.kind}
    patch |= {"metadata": {"name": metadata["name"], **precondition}} | ({"status": status} if status else {})
    path = resource.path(metadata.get("namespace", ""), metadata["name"])
    await api.call("PATCH", f"{path}/status", patch, fieldManager=manager, force="true")
