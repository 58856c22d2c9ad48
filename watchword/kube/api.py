"""Requests to the API server.

The `kubernetes` package supplies only the credentials and the transport. Bodies stay plain JSON, and its model classes
are not used. The package blocks, so each request runs in a thread.

`param_serialize` and `call_api` belong to the package's generated code, and may change in any major version.
tests/watchword/kube/test_dependencies.py checks what is expected of them.
"""

import math
import os
import random
import socket
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any, TypeVar

import msgspec
import trio
import urllib3
import yaml
from kubernetes import client, config

from watchword.errors import WatchwordError
from watchword.kube.decoding import decode
from watchword.kube.resources import Resource

Json = dict[str, Any]
Result = TypeVar("Result")

PAGE_SIZE = 500

_CONNECT_TIMEOUT, _READ_TIMEOUT = 5, 30
# The commands also run on macOS, which calls this option TCP_KEEPALIVE.
_KEEPALIVE_IDLE = getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE")  # noqa: B009
# A healthy watch can be quiet for minutes, so TCP keepalive is the only quick way to notice that its server has gone.
_KEEPALIVE = [
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, _KEEPALIVE_IDLE, 10),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 3),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3),
]
_MAX_CONNECTIONS = 32
# How often one call is sent again to a busy server, and the most seconds to wait each time, whatever Retry-After says.
_MAX_RETRIES, _MAX_RETRY_AFTER = 10, 300


class ApiError(WatchwordError):
    """A request to the API server failed, or could not be sent."""

    def __init__(self, message: str, status: int = 0, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status = status  # the HTTP status, or 0 if there was no answer
        self.retry_after = min(retry_after, _MAX_RETRY_AFTER)  # the seconds that the server asked us to wait

    @property
    def is_throttled(self) -> bool:
        """Whether the server was too busy to start on the request, so that the same one may be sent again."""
        unavailable = self.status == HTTPStatus.SERVICE_UNAVAILABLE and self.retry_after > 0
        return unavailable or self.status == HTTPStatus.TOO_MANY_REQUESTS

    async def wait_as_asked(self) -> None:
        """Wait a little longer than the server asked, so that its clients do not all return at once."""
        await trio.sleep(max(self.retry_after, 1) * random.uniform(1, 1.25))

    @property
    def is_conflict(self) -> bool:
        return self.status == HTTPStatus.CONFLICT


class Api:
    """A client of the API server. Every method raises ApiError if it fails.

    In a pod it uses the pod's ServiceAccount. Elsewhere, or if either argument is given, it uses a kubeconfig.
    """

    def __init__(self, kubeconfig: str | None = None, context: str | None = None) -> None:
        self._kubeconfig = kubeconfig
        self._context = context
        self._client = self._connect()
        # Called in a worker thread, as soon as `stream` has data.
        self.on_stream_data: Callable[[], None] = lambda: None
        # Each watch holds a thread for minutes. Under trio's default limiter, they would use up the threads that the
        # agent needs to program the node.
        self._threads = trio.CapacityLimiter(math.inf)

    async def read(self, path: str, **query: str) -> bytes:
        """Send one GET, with no retry, and return its body undecoded."""
        return await self._in_thread(lambda: self._send("GET", path, query).data)

    async def call(self, method: str, path: str, body: Json | None = None, **query: str) -> Json:
        """Send one request and decode its answer. A request that a busy server turns away is sent again.

        A PATCH is a server-side apply.
        """
        return await self._call(method, path, body, query)

    async def merge(self, path: str, patch: Json) -> Json:
        """Send a JSON merge patch. Unlike an apply, it can remove anyone's field, and never creates the object."""
        return await self._call("PATCH", path, patch, {}, "application/merge-patch+json")

    async def _call(self, method: str, path: str, body: Json | None, query: dict[str, str], media: str = "") -> Json:
        for retries_left in range(_MAX_RETRIES, -1, -1):
            try:
                data = await self._in_thread(lambda: self._send(method, path, query, body, media=media).data)
                break
            except ApiError as error:
                if not (error.is_throttled and retries_left):
                    raise
                await error.wait_as_asked()
        try:
            return decode(data, Json)
        except msgspec.DecodeError as error:
            raise ApiError(f"{method} {path}: the answer is not JSON: {error}") from None

    async def find(self, path: str, **query: str) -> Json | None:
        """Get an object. Returns None if it does not exist."""
        try:
            return await self.call("GET", path, None, **query)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def items(self, path: str, **query: str) -> list[Json]:
        """Get all the items of a list, page by page."""
        found: list[Json] = []
        while True:
            page = await self.call("GET", path, None, limit=str(PAGE_SIZE), **query)
            found += page.get("items") or ()
            next_page = page["metadata"].get("continue")
            if not next_page:
                return found
            query["continue"] = next_page

    async def every(self, resource: Resource) -> list[Json]:
        """List a kind in all namespaces. The list is empty if the kind is optional and the server lacks it."""
        try:
            return await self.items(resource.path())
        except ApiError as error:
            if resource.optional and error.status == HTTPStatus.NOT_FOUND:
                return []
            raise

    async def stream(self, path: str, take: Callable[[list[bytes]], None], patience: float, **query: str) -> None:
        """Send a GET, and pass the lines of the answer to `take` as they arrive, until the answer ends.

        The first call of `take` has no lines: it signals that the server has accepted the request. If the server is
        silent for `patience` seconds, this raises ApiError.
        """
        response = await self._in_thread(lambda: self._send("GET", path, query, read_timeout=patience))
        chunks, partial = response.stream(None), b""

        def read() -> bytes:
            chunk = next(chunks, b"")
            self.on_stream_data()
            return chunk

        try:
            take([])
            while chunk := await self._in_thread(read):
                *lines, partial = (partial + chunk).split(b"\n")
                take(lines)
        except BaseException:
            # A thread may still be blocked in a read. `shutdown` wakes it, which `close` would not.
            with suppress(OSError, ValueError, RuntimeError):
                response.shutdown()
            raise

    async def _in_thread(self, work: Callable[[], Result]) -> Result:
        try:
            return await trio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=self._threads)
        except (urllib3.exceptions.HTTPError, client.ApiException, config.ConfigException, OSError) as error:
            host = self._client.configuration.host
            raise ApiError(f"the API server at {host} cannot be reached: {_root_cause(error)}") from None

    def _send(
        self,
        method: str,
        path: str,
        query: dict[str, str],
        body: Json | None = None,
        read_timeout: float = _READ_TIMEOUT,
        media: str = "",
    ) -> urllib3.HTTPResponse:
        content_type = media or ("application/apply-patch+yaml" if method == "PATCH" else "application/json")
        request = self._client.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params={"Accept": "application/json", "Content-Type": content_type},
            body=body,
            auth_settings=["BearerToken"],
        )
        response: urllib3.HTTPResponse = self._client.call_api(*request, (_CONNECT_TIMEOUT, read_timeout)).response
        if response.status == HTTPStatus.UNAUTHORIZED:
            # The token may have been rotated. Read it again, since the library does that only once a minute.
            self._client = self._connect()
            raise ApiError("the API server does not accept these credentials", response.status)
        if response.status == HTTPStatus.FORBIDDEN:
            raise ApiError(f"permission is lacking: {_message(response.data)}", response.status)
        if response.status >= HTTPStatus.MULTIPLE_CHOICES:
            message = f"{method} {path}: {response.status} {_message(response.data)}"
            raise ApiError(message, response.status, _retry_after(response))
        return response

    def _connect(self) -> client.ApiClient:
        settings = client.Configuration()
        try:
            if self._kubeconfig or self._context or "KUBERNETES_SERVICE_HOST" not in os.environ:
                # KUBECONFIG is read here because the library reads it only once, when it is imported.
                file = self._kubeconfig or os.environ.get("KUBECONFIG")
                config.load_kube_config(file, self._context, settings, persist_config=False)
            else:
                config.load_incluster_config(settings)
        except (config.ConfigException, OSError) as error:
            raise ApiError(f"no cluster is set up; check --kubeconfig and --context ({error})") from None
        except (yaml.YAMLError, ValueError, TypeError, AttributeError):
            # The error's own message is left out, because it may quote a private key.
            raise ApiError("the kubeconfig is malformed; kubectl config view says where") from None
        settings.retries = False  # the callers decide when to try again
        settings.socket_options = _KEEPALIVE
        settings.connection_pool_maxsize = _MAX_CONNECTIONS
        return client.ApiClient(settings)


def _root_cause(error: BaseException) -> str:
    while cause := error.__cause__:
        error = cause
    return getattr(error, "strerror", None) or " ".join(str(error).split())


def _retry_after(response: urllib3.HTTPResponse) -> float:
    try:
        return urllib3.Retry().get_retry_after(response) or 0
    except urllib3.exceptions.InvalidHeader:
        return 0


def _message(data: bytes) -> str:
    with suppress(msgspec.DecodeError):
        return str(decode(data, Json).get("message"))
    return data[:200].decode(errors="replace").strip()
