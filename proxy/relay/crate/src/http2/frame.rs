//! The layout of frames, and the numbers that RFC 9113 gives to their parts.

use crate::fault::Fault;

/// The length of a frame's header.
pub const HEADER: usize = 9;
/// The longest payload that we accept.
pub const MAX_PAYLOAD: usize = 64 << 10;
/// The largest stream ID, and also the largest window.
pub const MAX_31_BITS: u32 = u32::MAX >> 1;

pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const PRIORITY: u8 = 2;
pub const RST_STREAM: u8 = 3;
pub const SETTINGS: u8 = 4;
pub const PUSH_PROMISE: u8 = 5;
pub const PING: u8 = 6;
pub const GOAWAY: u8 = 7;
pub const WINDOW_UPDATE: u8 = 8;
pub const CONTINUATION: u8 = 9;

pub const END_STREAM: u8 = 0x1;
pub const ACK: u8 = 0x1;
pub const END_HEADERS: u8 = 0x4;
const PADDED: u8 = 0x8;
const HAS_PRIORITY: u8 = 0x20;
const PRIORITY_FIELDS: usize = 5;

/// The error codes of RST_STREAM and GOAWAY.
pub mod code {
    pub const NO_ERROR: u32 = 0;
    pub const PROTOCOL_ERROR: u32 = 1;
    pub const FLOW_CONTROL_ERROR: u32 = 3;
    pub const STREAM_CLOSED: u32 = 5;
    pub const FRAME_SIZE_ERROR: u32 = 6;
    pub const REFUSED_STREAM: u32 = 7;
    pub const CANCEL: u32 = 8;
    pub const COMPRESSION_ERROR: u32 = 9;
    pub const CONNECT_ERROR: u32 = 10;
    pub const ENHANCE_YOUR_CALM: u32 = 11;
}

const WRONG_LENGTH: Fault = Fault::Http2(code::FRAME_SIZE_ERROR, "a frame has the wrong length");

/// One frame. It borrows its payload, so that data is never copied to be parsed.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    pub kind: u8,
    pub flags: u8,
    pub stream: u32,
    pub payload: &'a [u8],
}

impl<'a> Frame<'a> {
    /// Take the frame at the start of `bytes`. Returns None, and takes nothing, if it is incomplete.
    pub fn take(bytes: &mut &'a [u8]) -> Result<Option<Self>, Fault> {
        let Some((&[high, middle, low, kind, flags, a, b, c, d], rest)) = bytes.split_first_chunk::<HEADER>() else {
            return Ok(None);
        };
        let length = u32::from_be_bytes([0, high, middle, low]) as usize;
        if length > MAX_PAYLOAD {
            return Err(Fault::Http2(code::FRAME_SIZE_ERROR, "a frame is too long"));
        }
        let Some((payload, rest)) = rest.split_at_checked(length) else { return Ok(None) };
        *bytes = rest;
        Ok(Some(Self { kind, flags, stream: u32::from_be_bytes([a, b, c, d]) & MAX_31_BITS, payload }))
    }

    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// The payload of a DATA or HEADERS frame, without its padding and its priority.
    pub fn content(&self) -> Result<&'a [u8], Fault> {
        let (padding, rest) = match self.payload {
            [padding, rest @ ..] if self.has(PADDED) => (usize::from(*padding), rest),
            [] if self.has(PADDED) => return Err(WRONG_LENGTH),
            whole => (0, whole),
        };
        let start = if self.kind == HEADERS && self.has(HAS_PRIORITY) { PRIORITY_FIELDS } else { 0 };
        let content = rest.len().checked_sub(padding).and_then(|end| rest.get(start..end));
        content.ok_or(Fault::Http2(code::PROTOCOL_ERROR, "a frame is shorter than its padding"))
    }

    /// The payload, which must be exactly this long.
    pub fn fixed<const N: usize>(&self) -> Result<[u8; N], Fault> {
        self.payload.try_into().map_err(|_| WRONG_LENGTH)
    }
}

pub fn header(kind: u8, flags: u8, stream: u32, length: usize) -> [u8; HEADER] {
    let ([_, high, middle, low], [a, b, c, d]) = ((length as u32).to_be_bytes(), stream.to_be_bytes());
    [high, middle, low, kind, flags, a, b, c, d]
}
