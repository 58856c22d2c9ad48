"""The HTTPS server for GET /. It answers one request on each connection, and then closes it.

Anyone may connect, as the SPIFFE standard demands. So everything that a client can use up has a limit: the number of
connections, the size of a request, and the time that it takes.
"""

import ssl
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple, NoReturn
from urllib.parse import parse_qs

import structlog
import trio

MAX_CONNECTIONS, MAX_CONNECTIONS_PER_CLIENT = 512, 32
MAX_REQUEST_BYTES = 8192
CONNECTION_TIMEOUT = 5.0

_END_OF_HEAD = b"\r\n\r\n"

log = structlog.get_logger()


class ServedBundle(NamedTuple):
    """The body of a reply, and what is recorded for a partner that has fetched it."""

    body: bytes
    record: str


class BundleHttps:
    """Serves what `bundle` returns, and 503 while that is None.

    `on_fetch` is called once a bundle has been sent to a client that gave a name, as in `/?partner=NAME`.
    """

    def __init__(
        self,
        context: Callable[[], ssl.SSLContext | None],
        bundle: Callable[[], ServedBundle | None],
        on_fetch: Callable[[str, ServedBundle], None],
    ) -> None:
        self._context = context
        self._bundle = bundle
        self._on_fetch = on_fetch
        self._connections: Counter[str] = Counter()  # by the client's address

    async def serve(self, listeners: list[trio.SocketListener]) -> NoReturn:
        await trio.serve_listeners(self._handle, listeners)

    async def _handle(self, connection: trio.SocketStream) -> None:
        try:
            client = connection.socket.getpeername()[0]
        except OSError:  # it has gone already
            return
        if self._connections.total() >= MAX_CONNECTIONS or self._connections[client] >= MAX_CONNECTIONS_PER_CLIENT:
            return
        self._connections[client] += 1
        try:
            with trio.move_on_after(CONNECTION_TIMEOUT), suppress(trio.BrokenResourceError):
                context = self._context()
                if context:
                    async with trio.SSLStream(connection, context, server_side=True, https_compatible=True) as stream:
                        await self._answer(stream)
        except Exception:  # a bug in one request must not stop the server
            log.exception("request failed")
        finally:
            self._connections -= Counter([client])

    async def _answer(self, stream: trio.abc.Stream) -> None:
        # Nothing in the headers matters, so only the request line is parsed.
        words = (await _read_head(stream)).partition(b"\r\n")[0].decode("latin-1").split(" ")
        if len(words) != 3 or not words[2].startswith("HTTP/1."):
            return await _refuse(stream, HTTPStatus.BAD_REQUEST)
        path, _, query = words[1].partition("?")
        if words[0] != "GET":
            return await _refuse(stream, HTTPStatus.METHOD_NOT_ALLOWED)
        if path != "/":
            return await _refuse(stream, HTTPStatus.NOT_FOUND)
        bundle = self._bundle()
        if bundle is None:
            return await _refuse(stream, HTTPStatus.SERVICE_UNAVAILABLE, "the current bundle is not known")
        await _respond(stream, HTTPStatus.OK, "application/json", bundle.body)
        for partner in parse_qs(query).get("partner", ())[:1]:
            self._on_fetch(partner, bundle)
        return None


async def _read_head(stream: trio.abc.Stream) -> bytes:
    """Read the request line and the headers. Returns no bytes if they are too long, or if the stream ends first."""
    head = b""
    while _END_OF_HEAD not in head:
        room = MAX_REQUEST_BYTES - len(head)
        more = await stream.receive_some(room) if room else b""
        if not more:
            return b""
        head += more
    return head


async def _refuse(stream: trio.abc.Stream, status: HTTPStatus, advice: str = "there is only GET /") -> None:
    await _respond(stream, status, "text/plain", f"{advice}\n".encode())


async def _respond(stream: trio.abc.Stream, status: HTTPStatus, content_type: str, body: bytes) -> None:
    lines = [
        f"HTTP/1.1 {status.value} {status.phrase}",
        f"Content-Type: {content_type}",
        f"Content-Length: {len(body)}",
        "Allow: GET",
        "Cache-Control: no-store",
        "Connection: close",
    ]
    await stream.send_all("\r\n".join(lines).encode() + _END_OF_HEAD + body)
