//! The state of one HTTP/2 connection, apart from that of its streams.
//!
//! `receive` answers the frames that concern only the connection, and returns the others. The methods that send append
//! to `output`. The caller frames DATA itself, and calls `spend_window` for it.
//!
//! Any peer with a certificate reaches this code, so what it can make us keep is bounded: a frame by
//! `frame::MAX_PAYLOAD`, and headers by `hpack::MAX_HEADER_BYTES`. Every breach is a `Fault`, which ends the connection.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::frame::{self, code, Frame, MAX_31_BITS};
use super::hpack::{self, Decoder, MAX_HEADER_BYTES};
use super::message::{Request, Response};
use crate::clock::Time;
use crate::fault::Fault;
use crate::record::Role;

pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
/// The window that each stream starts with. It is the protocol's default, so it holds from the first frame.
pub const INITIAL_WINDOW: u32 = 65_535;

/// The whole connection's window is kept wide, so that only each stream's own limits it, and none stalls another.
const CONNECTION_WINDOW: u32 = 1 << 30;
/// Each SETTINGS frame can cost a visit to every stream.
const MAX_SETTINGS_FRAMES: u32 = 100;
/// The debug data of a GOAWAY whose sender is losing its pod.
const LEAVING: &[u8] = b"leaving";

const ENABLE_PUSH: u16 = 2;
const MAX_CONCURRENT_STREAMS: u16 = 3;
const INITIAL_WINDOW_SIZE: u16 = 4;
const MAX_FRAME_SIZE: u16 = 5;
const MAX_HEADER_LIST_SIZE: u16 = 6;

const OUT_OF_PLACE: Fault = Fault::Http2(code::PROTOCOL_ERROR, "a frame is out of place");
pub const WINDOW_TOO_LARGE: Fault = Fault::Http2(code::FLOW_CONTROL_ERROR, "a window is too large");

/// What a frame means for the streams.
#[derive(Debug, PartialEq)]
pub enum Incoming<'a> {
    /// Nothing: the session has dealt with it.
    Handled,
    /// `cost` is what the frame takes from the stream's window, padding included.
    Data {
        stream: u32,
        data: &'a [u8],
        cost: u32,
        end: bool,
    },
    /// To a server, on a new stream.
    Request {
        stream: u32,
        request: Request,
        end: bool,
    },
    /// To a client, any header block. To a server, one on a stream that has had its request.
    Response {
        stream: u32,
        response: Response,
        end: bool,
    },
    Reset {
        stream: u32,
        code: u32,
    },
    Credit {
        stream: u32,
        amount: u32,
    },
    /// The send window of every stream changes by this much.
    Settings {
        window_change: i64,
    },
    GoAway {
        last_served: u32,
        leaving: bool,
    },
}

/// A header block whose rest is still to come in CONTINUATION frames.
#[derive(Serialize, Deserialize)]
struct PartialHeaders {
    stream: u32,
    end_stream: bool,
    #[serde(with = "serde_bytes")]
    block: Vec<u8>,
}

/// One end of an HTTP/2 connection. The names of the fields are part of the hand-over's format.
#[derive(Serialize, Deserialize)]
pub struct Session {
    role: Role,
    /// Frames that are ready to be sealed.
    #[serde(with = "serde_bytes")]
    pub output: Vec<u8>,
    awaits_preface: bool,
    settings_frames: u32,
    started: Time,
    round_trip: Option<Duration>,
    peer_max_streams: u32,
    peer_initial_window: u32,
    send_window: u32,
    /// What the peer has used of the connection's window since we last refilled it.
    received: u32,
    last_stream: u32,
    has_sent_headers: bool,
    partial_headers: Option<PartialHeaders>,
    decoder: Decoder,
}

impl Session {
    pub fn new(role: Role, max_streams: u32, now: Time) -> Self {
        let mut session = Self {
            role,
            output: if role == Role::Client { PREFACE.to_vec() } else { Vec::new() },
            awaits_preface: role == Role::Server,
            settings_frames: 0,
            started: now,
            round_trip: None,
            peer_max_streams: u32::MAX,
            peer_initial_window: INITIAL_WINDOW,
            send_window: INITIAL_WINDOW,
            received: 0,
            last_stream: 0,
            has_sent_headers: false,
            partial_headers: None,
            decoder: Decoder::default(),
        };
        let mut payload = Vec::new();
        for (setting, value) in [
            (ENABLE_PUSH, 0),
            (MAX_CONCURRENT_STREAMS, max_streams),
            (MAX_FRAME_SIZE, frame::MAX_PAYLOAD as u32),
            (MAX_HEADER_LIST_SIZE, MAX_HEADER_BYTES as u32),
        ] {
            payload.extend(setting.to_be_bytes().into_iter().chain(value.to_be_bytes()));
        }
        session.send(frame::SETTINGS, 0, 0, &payload);
        session.send_credit(0, CONNECTION_WINDOW - INITIAL_WINDOW);
        session
    }

    /// Whether the peer's first SETTINGS have come. Only then does a TLS 1.3 client know that it has been accepted.
    pub fn is_greeted(&self) -> bool {
        self.settings_frames > 0
    }

    /// How long the peer took to acknowledge our SETTINGS, or zero until it has.
    pub fn round_trip(&self) -> Duration {
        self.round_trip.unwrap_or_default()
    }

    pub fn peer_max_streams(&self) -> u32 {
        self.peer_max_streams
    }

    pub fn peer_initial_window(&self) -> u32 {
        self.peer_initial_window
    }

    pub fn send_window(&self) -> u32 {
        self.send_window
    }

    pub fn spend_window(&mut self, bytes: u32) {
        self.send_window -= bytes;
    }

    /// The highest stream that the client has opened.
    pub fn last_stream(&self) -> u32 {
        self.last_stream
    }

    /// Take the frame at the start of `input`. Returns None if it is incomplete.
    pub fn receive<'a>(&mut self, input: &mut &'a [u8], now: Time) -> Result<Option<Incoming<'a>>, Fault> {
        if self.awaits_preface {
            if !input.iter().zip(PREFACE).all(|(one, other)| one == other) {
                return Err(Fault::Http2(code::PROTOCOL_ERROR, "the preface is wrong"));
            }
            let Some(rest) = input.strip_prefix(PREFACE) else { return Ok(None) };
            (*input, self.awaits_preface) = (rest, false);
        }
        let Some(frame) = Frame::take(input)? else { return Ok(None) };
        self.check_place(frame)?;
        self.handle(frame, now).map(Some)
    }

    /// As a client, send a request on a new stream, and return that stream.
    pub fn send_request(&mut self, block: &[u8]) -> u32 {
        self.last_stream = (self.last_stream + 1) | 1;
        self.send_headers(self.last_stream, block, false);
        self.last_stream
    }

    pub fn send_headers(&mut self, stream: u32, block: &[u8], end_stream: bool) {
        let flags = frame::END_HEADERS | if end_stream { frame::END_STREAM } else { 0 };
        if std::mem::replace(&mut self.has_sent_headers, true) {
            self.send(frame::HEADERS, flags, stream, block);
        } else {
            self.send(frame::HEADERS, flags, stream, &[&[hpack::NO_DYNAMIC_TABLE], block].concat());
        }
    }

    pub fn send_end(&mut self, stream: u32) {
        self.send(frame::DATA, frame::END_STREAM, stream, &[]);
    }

    pub fn send_reset(&mut self, stream: u32, code: u32) {
        self.send(frame::RST_STREAM, 0, stream, &code.to_be_bytes());
    }

    pub fn send_credit(&mut self, stream: u32, amount: u32) {
        self.send(frame::WINDOW_UPDATE, 0, stream, &amount.to_be_bytes());
    }

    pub fn send_ping(&mut self) {
        self.send(frame::PING, 0, 0, &[0; 8]);
    }

    /// A server names the last stream that it serves. A client serves none.
    pub fn send_goaway(&mut self, last_served: u32, code: u32, leaving: bool) {
        let last_served = if self.role == Role::Server { last_served } else { 0 };
        let debug_data = if leaving { LEAVING } else { &[] };
        self.send(frame::GOAWAY, 0, 0, &[&last_served.to_be_bytes(), &code.to_be_bytes(), debug_data].concat());
    }

    fn send(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
        self.output.extend_from_slice(&frame::header(kind, flags, stream, payload.len()));
        self.output.extend_from_slice(payload);
    }

    /// Check that this kind of frame may come now, and on this stream.
    fn check_place(&self, frame: Frame) -> Result<(), Fault> {
        let is_clients = frame.stream % 2 == 1;
        let has_begun = is_clients && frame.stream <= self.last_stream;
        let is_in_place = match (frame.kind, &self.partial_headers) {
            (kind, Some(partial)) => kind == frame::CONTINUATION && frame.stream == partial.stream,
            (kind, None) if !self.is_greeted() => {
                kind == frame::SETTINGS && frame.stream == 0 && !frame.has(frame::ACK)
            }
            (frame::SETTINGS | frame::PING | frame::GOAWAY, None) => frame.stream == 0,
            (frame::HEADERS, None) => has_begun || (is_clients && self.role == Role::Server),
            (frame::DATA | frame::RST_STREAM, None) => has_begun,
            (frame::WINDOW_UPDATE, None) => has_begun || frame.stream == 0,
            (frame::PRIORITY, None) => frame.stream != 0,
            (frame::CONTINUATION | frame::PUSH_PROMISE, None) => false,
            _ => true,
        };
        is_in_place.then_some(()).ok_or(OUT_OF_PLACE)
    }

    fn handle<'a>(&mut self, frame: Frame<'a>, now: Time) -> Result<Incoming<'a>, Fault> {
        let (stream, end) = (frame.stream, frame.has(frame::END_STREAM));
        match frame.kind {
            frame::DATA => {
                let cost = frame.payload.len() as u32;
                self.refill_window(cost);
                Ok(Incoming::Data { stream, data: frame.content()?, cost, end })
            }
            frame::HEADERS if frame.has(frame::END_HEADERS) => self.take_headers(stream, frame.content()?, end),
            frame::HEADERS | frame::CONTINUATION => self.take_partial_headers(frame),
            frame::RST_STREAM => Ok(Incoming::Reset { stream, code: u32::from_be_bytes(frame.fixed()?) }),
            frame::WINDOW_UPDATE => self.take_credit(stream, u32::from_be_bytes(frame.fixed()?) & MAX_31_BITS),
            frame::SETTINGS if frame.has(frame::ACK) => {
                frame.fixed::<0>()?;
                self.round_trip.get_or_insert(now - self.started);
                Ok(Incoming::Handled)
            }
            frame::SETTINGS => self.take_settings(frame.payload),
            frame::PING => {
                let payload = frame.fixed::<8>()?;
                if !frame.has(frame::ACK) {
                    self.send(frame::PING, frame::ACK, 0, &payload);
                }
                Ok(Incoming::Handled)
            }
            frame::GOAWAY => {
                let (fields, debug_data) = frame.payload.split_at(frame.payload.len().min(8));
                let [a, b, c, d, ..] = Frame { payload: fields, ..frame }.fixed::<8>()?;
                let last_served = u32::from_be_bytes([a, b, c, d]) & MAX_31_BITS;
                Ok(Incoming::GoAway { last_served, leaving: debug_data == LEAVING })
            }
            frame::PRIORITY => frame.fixed::<5>().map(|_| Incoming::Handled),
            _ => Ok(Incoming::Handled),
        }
    }

    fn refill_window(&mut self, cost: u32) {
        self.received += cost;
        if self.received > CONNECTION_WINDOW / 2 {
            let amount = std::mem::take(&mut self.received);
            self.send_credit(0, amount);
        }
    }

    fn take_partial_headers(&mut self, frame: Frame) -> Result<Incoming<'static>, Fault> {
        let (mut partial, more) = match self.partial_headers.take() {
            Some(partial) => (partial, frame.payload),
            None => {
                let end_stream = frame.has(frame::END_STREAM);
                (PartialHeaders { stream: frame.stream, end_stream, block: Vec::new() }, frame.content()?)
            }
        };
        if partial.block.len() + more.len() > MAX_HEADER_BYTES {
            return Err(hpack::TOO_LONG);
        }
        partial.block.extend_from_slice(more);
        if frame.has(frame::END_HEADERS) {
            return self.take_headers(partial.stream, &partial.block, partial.end_stream);
        }
        self.partial_headers = Some(partial);
        Ok(Incoming::Handled)
    }

    fn take_headers(&mut self, stream: u32, block: &[u8], end: bool) -> Result<Incoming<'static>, Fault> {
        if block.len() > MAX_HEADER_BYTES {
            return Err(hpack::TOO_LONG);
        }
        if stream <= self.last_stream {
            return Ok(Incoming::Response { stream, response: Response::decode(&mut self.decoder, block)?, end });
        }
        self.last_stream = stream;
        Ok(Incoming::Request { stream, request: Request::decode(&mut self.decoder, block)?, end })
    }

    fn take_credit(&mut self, stream: u32, amount: u32) -> Result<Incoming<'static>, Fault> {
        if amount == 0 {
            return Err(Fault::Http2(code::PROTOCOL_ERROR, "a window grows by nothing"));
        }
        if stream != 0 {
            return Ok(Incoming::Credit { stream, amount });
        }
        if amount > MAX_31_BITS - self.send_window {
            return Err(WINDOW_TOO_LARGE);
        }
        self.send_window += amount;
        Ok(Incoming::Handled)
    }

    fn take_settings(&mut self, payload: &[u8]) -> Result<Incoming<'static>, Fault> {
        self.settings_frames += 1;
        if self.settings_frames > MAX_SETTINGS_FRAMES {
            return Err(Fault::Http2(code::ENHANCE_YOUR_CALM, "there are too many SETTINGS frames"));
        }
        let earlier_window = self.peer_initial_window;
        for setting in payload.chunks(6) {
            let &[high, low, a, b, c, d] = setting else {
                return Err(Fault::Http2(code::FRAME_SIZE_ERROR, "a setting is cut short"));
            };
            match (u16::from_be_bytes([high, low]), u32::from_be_bytes([a, b, c, d])) {
                (MAX_CONCURRENT_STREAMS, value) => self.peer_max_streams = value,
                (INITIAL_WINDOW_SIZE, value @ ..=MAX_31_BITS) => self.peer_initial_window = value,
                (INITIAL_WINDOW_SIZE, _) => return Err(WINDOW_TOO_LARGE),
                // We send no frame above the smallest limit that a peer may set.
                (ENABLE_PUSH, 2..) | (MAX_FRAME_SIZE, ..0x4000 | 0x100_0000..) => {
                    return Err(Fault::Http2(code::PROTOCOL_ERROR, "a setting is out of range"));
                }
                _ => {}
            }
        }
        self.send(frame::SETTINGS, frame::ACK, 0, &[]);
        Ok(Incoming::Settings { window_change: i64::from(self.peer_initial_window) - i64::from(earlier_window) })
    }
}
