"""HTTP/2 as HBONE uses it: its settings, its headers, and what the h2 library lacks. No I/O.

`Http2` relies on private parts of h2, and is the only code that does. pyproject.toml therefore bounds h2's version, and
tests/proxy/test_http2.py fails if one of those parts changes.
"""

from collections.abc import Mapping
from http import HTTPStatus

from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.events import ConnectionTerminated, Event
from h2.exceptions import DenialOfServiceError
from h2.settings import SettingCodes, Settings
from hyperframe.frame import Frame, GoAwayFrame, HeadersFrame, SettingsFrame

from kernel.inet import Address, host_and_port

ALPN = b"h2"
MAX_STREAMS = 200
MAX_HEADER_BYTES = 64 << 10
INITIAL_WINDOW = 64 << 10
MAX_FRAME_SIZE = 128 << 10
MAX_SETTINGS_FRAMES = 100
MAX_STREAM_ID = (1 << 31) - 1

_LINK_WINDOW = 64 << 20
_FRAME_HEADER = 9

# A header that goes with a 401 if the denial is a silent one. Our client then leaves its application's SYN unanswered.
# Other clients ignore it.
SILENT = {b"watchword-denial": b"silent"}

Headers = Mapping[bytes, bytes]


class Http2(H2Connection):
    """h2's connection with HBONE's settings, a graceful GOAWAY, and stricter limits.

    h2 treats any GOAWAY, sent or received, as the end of all streams, so a link could not drain. It also checks the
    size of a frame or a header block only once it has buffered all of it, and does not limit SETTINGS frames.
    """

    def __init__(self, *, server: bool) -> None:
        super().__init__(H2Configuration(client_side=not server))
        # These only loosen the defaults, so they can hold before the peer has acknowledged them.
        settings = {
            SettingCodes.ENABLE_PUSH: 0,
            SettingCodes.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
            SettingCodes.MAX_HEADER_LIST_SIZE: MAX_HEADER_BYTES,
            SettingCodes.INITIAL_WINDOW_SIZE: INITIAL_WINDOW,
            SettingCodes.MAX_FRAME_SIZE: MAX_FRAME_SIZE,
        }
        self.local_settings = Settings(client=not server, initial_values=settings)
        self.max_inbound_frame_size = MAX_FRAME_SIZE
        self.decoder.max_header_list_size = MAX_HEADER_BYTES
        self.initiate_connection()
        self._settings_frames = 0
        self._refill_link_window()

    def receive_data(self, data: bytes) -> list[Event]:  # type: ignore[override]
        events = super().receive_data(data)
        unfinished = self.incoming_buffer
        header_bytes = sum(len(frame.data) for frame in unfinished._headers_buffer)
        if len(unfinished._data) > _FRAME_HEADER + MAX_FRAME_SIZE or header_bytes > MAX_HEADER_BYTES:
            self.go_away(self.highest_inbound_stream_id, ErrorCodes.ENHANCE_YOUR_CALM)
            raise DenialOfServiceError("a frame or a header block is too long")
        self._refill_link_window()
        return events

    def go_away(self, last_stream: int, code: ErrorCodes = ErrorCodes.NO_ERROR) -> None:
        """Queue a GOAWAY. Unlike h2's `close_connection`, this leaves the open streams usable."""
        self._prepare_for_sending([GoAwayFrame(last_stream_id=last_stream, error_code=code)])

    def _refill_link_window(self) -> None:
        """Keep the whole link's window wide, so that only each stream's own limits it, and none can stall another."""
        window = self.inbound_flow_control_window
        if window < _LINK_WINDOW // 2:
            self.increment_flow_control_window(_LINK_WINDOW - window)

    def _receive_settings_frame(self, frame: SettingsFrame) -> tuple[list[Frame], list[Event]]:
        self._settings_frames += 1
        if self._settings_frames > MAX_SETTINGS_FRAMES:
            raise DenialOfServiceError(f"there are over {MAX_SETTINGS_FRAMES} SETTINGS frames")
        # h2 would keep every unknown setting for as long as the link lasts.
        frame.settings = {code: frame.settings[code] for code in SettingCodes if code in frame.settings}
        return super()._receive_settings_frame(frame)

    def _receive_goaway_frame(self, frame: GoAwayFrame) -> tuple[list[Frame], list[Event]]:
        """Report the GOAWAY, and leave h2's state as it is, so that the open streams go on."""
        event = ConnectionTerminated()
        event.error_code, event.last_stream_id = frame.error_code, frame.last_stream_id
        return [], [event]

    def _receive_headers_frame(self, frame: HeadersFrame) -> tuple[list[Frame], list[Event]]:
        if len(frame.data) > MAX_HEADER_BYTES:
            raise DenialOfServiceError(f"a header block is over {MAX_HEADER_BYTES} bytes")
        return super()._receive_headers_frame(frame)


def request(source: Address, source_port: int, destination: Address, port: int) -> Headers:
    """The headers of a CONNECT. The source is there only for the server's log."""
    return {
        b":method": b"CONNECT",
        b":authority": host_and_port(destination, port).encode(),
        b"forwarded": b'for="%s"' % host_and_port(source, source_port).encode(),
    }


def response(status: HTTPStatus, more: Headers | None = None) -> Headers:
    return {b":status": b"%d" % status, **(more or {})}
