"""Other policy engines' objects, listed once from an API server."""

from http import HTTPStatus

import trio

from watchword.kube.api import Api, ApiError, Json
from watchword.kube.resources import Resource
from watchword.sources.documents import Document
from watchword.sources.foreign import foreign_objects
from watchword.sources.foreign_kinds import (
    FOREIGN_KINDS,
    ISTIO_CONFIG_MAP,
    LINKERD_CONFIG,
    LINKERD_CONFIG_MAP,
    ForeignKind,
)

_SETTINGS = {
    ISTIO_CONFIG_MAP: {"labelSelector": "istio.io/rev"},
    LINKERD_CONFIG_MAP: {"fieldSelector": f"metadata.name={LINKERD_CONFIG}"},
}


class ForeignListing:
    """Lists every kind when it is constructed. Any failure but an absent or a forbidden kind raises ApiError."""

    def __init__(self, api: Api) -> None:
        self.absent: list[ForeignKind] = []  # the server does not have these
        self.forbidden: list[ForeignKind] = []
        self._api = api
        self.objects = foreign_objects(((None, Document(item, 0)) for item in trio.run(self._list_all)), "default")

    async def _list_all(self) -> list[Json]:
        """An engine's routes and settings are listed only if it is installed, since other software has those kinds."""
        own = [kind for kind in FOREIGN_KINDS if not kind.kind.endswith("Route")]
        items = [item for kind in own for item in await self._list(kind)]
        installed = {kind.engine for kind in own if kind not in self.absent}
        for kind in (*FOREIGN_KINDS, *_SETTINGS):
            if kind not in own and kind.engine in installed:
                items += await self._list(kind)
        return items

    async def _list(self, kind: ForeignKind) -> list[Json]:
        """The kind's objects, in the first version that the server has and lets us list."""
        is_forbidden = False
        for version in kind.api_versions:
            try:
                items = await self._api.items(
                    Resource(version, kind.kind, kind.plural).path(), **_SETTINGS.get(kind, {})
                )
                return [item | {"apiVersion": version, "kind": kind.kind} for item in items]
            except ApiError as error:
                if error.status == HTTPStatus.FORBIDDEN:
                    is_forbidden |= await self._is_served(kind, version)
                elif error.status != HTTPStatus.NOT_FOUND:
                    raise
        (self.forbidden if is_forbidden else self.absent).append(kind)
        return []

    async def _is_served(self, kind: ForeignKind, version: str) -> bool:
        """The server checks permission first, so it also forbids kinds that it lacks. Its discovery tells which."""
        try:
            found = await self._api.find(Resource(version, "", "").path())
        except ApiError:
            return True
        return found is not None and any(entry.get("name") == kind.plural for entry in found.get("resources") or ())
