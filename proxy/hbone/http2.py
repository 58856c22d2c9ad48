"""HTTP/2 as HBONE uses it: its settings, its headers, and what h2 lacks. No I/O."""

from collections.abc import Mapping
from http import HTTPStatus

from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.events import ConnectionTerminated, Event
from h2.exceptions import DenialOfServiceError
from h2.settings import SettingCodes, Settings
from hyperframe.frame import Frame, GoAwayFrame, HeadersFrame

from kernel.inet import Address

ALPN = b"h2"
MOST_STREAMS = 200
MOST_HEADER_BYTES = 64 << 10
STREAM_WINDOW = 1 << 20
LARGEST_FRAME = 128 << 10
LAST_STREAM_NUMBER = (1 << 31) - 1

# With a 401, for a denial that upstream's policies want unanswered. Other clients take no notice.
SILENT = {b"watchword-denial": b"silent"}

Headers = Mapping[bytes, bytes]


class Http2(H2Connection):
    """h2 takes any GOAWAY for the end of all streams, and decodes a header block before it looks at the size."""

    def __init__(self, *, server: bool) -> None:
        super().__init__(H2Configuration(client_side=not server))
        # These only loosen the defaults, so they can hold before the peer has acknowledged them.
        settings = {
            SettingCodes.ENABLE_PUSH: 0,
            SettingCodes.MAX_CONCURRENT_STREAMS: MOST_STREAMS,
            SettingCodes.MAX_HEADER_LIST_SIZE: MOST_HEADER_BYTES,
            SettingCodes.INITIAL_WINDOW_SIZE: STREAM_WINDOW,
            SettingCodes.MAX_FRAME_SIZE: LARGEST_FRAME,
        }
        self.local_settings = Settings(client=not server, initial_values=settings)
        self.max_inbound_frame_size = LARGEST_FRAME
        self.decoder.max_header_list_size = MOST_HEADER_BYTES
        self.initiate_connection()
        # Twice what all streams can fill, since h2 gives credit back by halves. So no stream can stall another.
        self.increment_flow_control_window(2 * MOST_STREAMS * STREAM_WINDOW)

    def go_away(self, last_stream: int, code: ErrorCodes = ErrorCodes.NO_ERROR) -> None:
        self._prepare_for_sending([GoAwayFrame(last_stream_id=last_stream, error_code=code)])

    def _receive_goaway_frame(self, frame: GoAwayFrame) -> tuple[list[Frame], list[Event]]:
        event = ConnectionTerminated()
        event.error_code, event.last_stream_id = frame.error_code, frame.last_stream_id
        return [], [event]

    def _receive_headers_frame(self, frame: HeadersFrame) -> tuple[list[Frame], list[Event]]:
        if len(frame.data) > MOST_HEADER_BYTES:
            raise DenialOfServiceError(f"a header block is over {MOST_HEADER_BYTES} bytes")
        return super()._receive_headers_frame(frame)


def request(source: Address, source_port: int, destination: Address, port: int) -> Headers:
    return {
        b":method": b"CONNECT",
        b":authority": _spelt(destination, port),
        b"forwarded": b'for="%s"' % _spelt(source, source_port),
    }


def response(status: HTTPStatus, more: Headers | None = None) -> Headers:
    return {b":status": b"%d" % status, **(more or {})}


def _spelt(address: Address, port: int) -> bytes:
    return (f"[{address}]:{port}" if address.version == 6 else f"{address}:{port}").encode()
