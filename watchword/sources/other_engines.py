"""Looks for the policies in a cluster that Watchword does not read, since an answer that leaves them out must say so.

They are other engines' policies, and upstream's if the server has them only in another API version.
"""

import functools
from collections.abc import Iterator
from http import HTTPStatus

import trio

from watchword.kube.api import Api, ApiError
from watchword.kube.resources import CLUSTER_VIEW, Resource
from watchword.sources.files import FileFinding
from watchword.sources.foreign_kinds import FOREIGN_KINDS, ForeignKind, group_of
from watchword.sources.unread_kinds import left_out_message, name_of, why_not_applied

# The kinds that can deny a connection by themselves. The others matter only through these.
_DENYING_KINDS = ("Policy", "PeerAuthentication", "Server")


def other_engines_policies(api: Api) -> Iterator[FileFinding]:
    """Yield a warning for each such kind that has objects, or that is installed and may not be listed."""
    groups = (trio.run(api.find, "/apis") or {}).get("groups") or ()
    served = {version["groupVersion"] for group in groups for version in group["versions"]}
    yield from _in_other_versions(api, served)
    for kind in FOREIGN_KINDS:
        versions = [version for version in kind.api_versions if version in served]
        message = kind.kind.endswith(_DENYING_KINDS) and _warning(api, kind, versions)
        if message:
            yield FileFinding(str(kind), None, None, message, warning=True)


def _in_other_versions(api: Api, served: set[str]) -> Iterator[FileFinding]:
    @functools.cache
    def plurals(version: str) -> set[str]:
        found = trio.run(api.find, Resource(version, "", "").path()) if version in served else None
        return {entry["name"] for entry in (found or {}).get("resources") or ()}

    for resource in CLUSTER_VIEW:
        others = sorted(version for version in served - {resource.api_version} if group_of(version) == resource.group)
        if resource.optional and others and resource.plural not in plurals(resource.api_version):
            others = [version for version in others if resource.plural in plurals(version)]
            if others:
                message = f"are served only as {others[0]}, and are left out: Watchword reads {resource.api_version}"
                yield FileFinding(resource.plural, None, None, message, warning=True)


def _warning(api: Api, kind: ForeignKind, versions: list[str]) -> str | None:
    """A group's kinds need not all have the same versions, so each version is tried until one answers."""
    why, message = why_not_applied(kind.engine), None
    for version in versions:
        try:
            items = trio.run(api.items, Resource(version, kind.kind, kind.plural).path())
            return left_out_message(kind.kind, list(map(name_of, items)), why) if items else None
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                failure = "may not be listed" if error.status == HTTPStatus.FORBIDDEN else "cannot be listed"
                message = f"{failure}, and any that exist are left out: {why}"
    return message
