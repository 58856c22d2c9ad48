"""Other policy engines' objects, listed once from an API server."""

from http import HTTPStatus

import trio

from watchword.kube.api import Api, ApiError, Json
from watchword.kube.resources import Resource
from watchword.sources.documents import Document
from watchword.sources.foreign import (
    FOREIGN_KINDS,
    ISTIO_CONFIG_MAP,
    LINKERD_CONFIG,
    LINKERD_CONFIG_MAP,
    ForeignKind,
    foreign_objects,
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
        items = [item for kind in FOREIGN_KINDS for item in self._list(api, kind, {})]
        installed = {kind.engine for kind in FOREIGN_KINDS if kind not in self.absent and "Route" not in kind.kind}
        for kind, query in _SETTINGS.items():
            if kind.engine in installed:
                items += self._list(api, kind, query)
        self.objects = foreign_objects(((None, Document(item, 0)) for item in items), "default")

    def _list(self, api: Api, kind: ForeignKind, query: dict[str, str]) -> list[Json]:
        """The kind's objects, in the first version that the server has and lets us list."""

        async def items(version: str) -> list[Json]:
            return await api.items(Resource(version, kind.kind, kind.plural).path(), **query)

        statuses = set()
        for version in kind.api_versions:
            try:
                return [item | {"apiVersion": version, "kind": kind.kind} for item in trio.run(items, version)]
            except ApiError as error:
                if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN):
                    raise
                statuses.add(error.status)
        (self.forbidden if HTTPStatus.FORBIDDEN in statuses else self.absent).append(kind)
        return []
