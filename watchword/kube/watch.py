"""Following one kind: list it, then watch it, and mend whatever goes wrong."""

import random
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, Generic, NoReturn, TypeVar

import msgspec
import structlog
import trio
from msgspec import Raw, Struct

from policy.objects import Ref
from watchword.kube.api import Api, ApiError, Json
from watchword.kube.decoding import decode
from watchword.kube.resources import Resource

Value = TypeVar("Value")

_PAGE_SIZE = 500
_FIRST_RETRY, _SLOWEST_RETRY = 0.1, 4.0
_ABSENT_KIND_CHECK = 2.0
# The server ends each watch after about this long, so one that stays silent for longer is dead.
_WATCH_SECONDS = (240, 300)
# The version to resume from is too old, or is ahead of a server whose storage was restored.
_LOST_PLACE = (HTTPStatus.GONE, HTTPStatus.GATEWAY_TIMEOUT)

log = structlog.get_logger()


class _ListMetadata(Struct, rename={"version": "resourceVersion", "next_page": "continue"}):
    version: str
    next_page: str = ""


class _Page(Struct):
    metadata: _ListMetadata
    items: list[Raw] | None = None


class _Event(Struct):
    type: str
    object: Raw


class Watch(Generic[Value]):
    """Reports what changes, with None for a deletion. A whole listing comes as one report, so none is seen in part."""

    def __init__(
        self,
        api: Api,
        resource: Resource,
        read: Callable[[Json], Value],
        report: Callable[[dict[Ref, Value | None]], None],
        namespace: str = "",
        selector: str = "",
        page_size: int = _PAGE_SIZE,
    ) -> None:
        self._api = api
        self._resource = resource
        self._read = read
        self._report = report
        self._path = resource.path(namespace)
        self._query = {"fieldSelector": selector} if selector else {}
        self._page_size = page_size
        self._known: set[Ref] = set()
        self._version: str | None = None
        self.synced = trio.Event()
        self.current = False  # whether changes are arriving as they happen

    async def run(self) -> NoReturn:
        delay, complaint = _FIRST_RETRY, None
        while True:
            try:
                if self._version is None:
                    await self._list()
                await self._watch()
                delay, complaint = _FIRST_RETRY, None
            except (ApiError, msgspec.DecodeError) as error:
                status = error.status if isinstance(error, ApiError) else HTTPStatus.GONE
                if self.current:
                    delay, complaint = _FIRST_RETRY, None
                if status == HTTPStatus.NOT_FOUND and self._resource.optional and await self._is_absent():
                    self._replace({}, None)
                    delay = _ABSENT_KIND_CHECK
                else:
                    self._version = None if status in _LOST_PLACE else self._version
                    delay = min(2 * delay, _SLOWEST_RETRY)
                    if complaint != (complaint := status):
                        log.warning("watch interrupted", kind=self._resource.kind, reason=str(error))
            self.current = False
            await trio.sleep(delay * random.uniform(0.5, 1))

    async def _is_absent(self) -> bool:
        """A 404 alone must not drop what is enforced: the kind may only have moved to a version that is not read."""
        if not self._known:
            return True
        root = f"/apis/{self._resource.api_version.partition('/')[0]}"
        try:
            for version in (await self._api.find(root) or {}).get("versions", ()):
                served = (await self._api.find(f"{root}/{version['version']}") or {}).get("resources", ())
                if any(each["name"] == self._resource.plural for each in served):
                    return False
        except ApiError:
            return False
        return True

    async def _list(self) -> None:
        found: dict[Ref, Value | None] = {}
        query = {**self._query, "limit": str(self._page_size)}
        while True:
            page = decode(await self._api.read(self._path, **query), _Page)
            for ref, document in map(self._decode, page.items or ()):
                found[ref] = self._read(document)
            if not page.metadata.next_page:
                return self._replace(found, page.metadata.version)
            query["continue"] = page.metadata.next_page

    def _replace(self, found: dict[Ref, Value | None], version: str | None) -> None:
        gone = dict.fromkeys(self._known - found.keys())
        self._known, self._version = set(found), version
        if found or gone:
            self._report(gone | found)
        self.synced.set()

    async def _watch(self) -> None:
        seconds = random.randint(*_WATCH_SECONDS)
        query = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(seconds), **self._query}
        await self._api.stream(self._path, self._take, seconds + 30, resourceVersion=self._version or "", **query)

    def _take(self, lines: list[bytes]) -> None:
        self.current = True
        for line in lines:
            event = decode(line, _Event)
            if event.type == "ERROR":
                status = decode(event.object, Json)
                self.current = False
                raise ApiError(str(status.get("message")), status.get("code", 0))
            ref, document = self._decode(event.object)
            self._version = document["metadata"]["resourceVersion"]
            if event.type == "DELETED":
                self._known.discard(ref)
                self._report({ref: None})
            elif event.type != "BOOKMARK":
                self._known.add(ref)
                self._report({ref: self._read(document)})

    def _decode(self, raw: Raw) -> tuple[Ref, Json]:
        resource = self._resource
        fields: Any = decode(raw, resource.shape)
        ref = Ref(resource.kind, fields["metadata"].get("namespace", ""), fields["metadata"].get("name", ""))
        return ref, {"apiVersion": resource.api_version, "kind": resource.kind, **fields}
