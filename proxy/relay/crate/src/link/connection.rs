//! One application's connection, which is one stream of a link: its state, and its side of the socket.
//!
//! ```text
//! client  Requested ─ get 200 ─▶ Answered ─ release the SYN ─▶ Steered ─ accept ─▶ Open
//! server  Asked ─ a grant, or the agent's word ─▶ Dialling ─ connected, send 200 ─▶ Open
//! ```
//!
//! A connection can outlast its stream. Once the stream is `closed`, whatever came on it is still delivered, since its
//! sender saw it acknowledged. The application then gets a clean end only if the peer ended the stream cleanly.

use std::collections::VecDeque;
use std::io::IoSlice;

use serde::{Deserialize, Serialize};

use super::buffers::Buffers;
use super::report::Usage;
use super::window::Window;
use crate::clock::Time;
use crate::http2::message::Request;
use crate::socket::Socket;
use crate::syn::Syn;

/// How far a connection has got. The names are part of the hand-over's format.
#[derive(Serialize, Deserialize)]
pub enum Stage {
    Requested(Box<Syn>),
    Answered(Box<Syn>),
    Steered(Box<Syn>),
    Asked(Box<Request>),
    Dialling,
    Open,
}

/// The names of the fields are part of the hand-over's format.
#[derive(Serialize, Deserialize)]
pub struct Connection {
    pub stage: Stage,
    /// The server application's port. On a server it is zero until the request is admitted.
    pub port: u16,
    /// The client application's port.
    pub source_port: u16,
    /// When the stage began or, once it is open, when the connection last moved bytes on its way to being over.
    pub since: Time,
    /// When its SYN was first held, or its request came.
    pub held_since: Time,
    pub(super) usage: Usage,
    #[serde(skip)]
    pub socket: Option<Socket>,
    /// It is negative if the peer has lowered its initial window.
    pub(super) send_window: i64,
    pub(super) window: Window,
    pub(super) buffers: Buffers,
    /// What the peer has sent and the application's socket has yet to take.
    #[serde(with = "as_bytes")]
    pub(super) backlog: VecDeque<u8>,
    pub(super) sent_end: bool,
    pub(super) received_end: bool,
    pub(super) delivered_end: bool,
    /// The stream is over, so no frame of it is sent or expected any more.
    pub(super) closed: bool,
    /// A write has failed. What the application wrote before it went, such as an error page, is still sent.
    pub(super) application_gone: bool,
    /// It is in its link's queue, waiting for room on the wire.
    pub(super) waiting: bool,
    /// The last read filled its buffer, so the next gets a large one.
    pub(super) is_bulk: bool,
    /// The socket has been reported writable since the last write.
    #[serde(skip)]
    pub(super) is_writable: bool,
}

/// What is left to do for a connection.
#[derive(PartialEq)]
pub(super) enum Progress {
    Going,
    /// It is ending, and no event will say when it has: `settle` must be called again from time to time.
    Lingering,
    Over,
}

impl Connection {
    pub(super) fn new(stage: Stage, port: u16, source_port: u16, send_window: u32, now: Time) -> Self {
        Self {
            stage,
            port,
            source_port,
            since: now,
            held_since: now,
            usage: Usage::default(),
            socket: None,
            send_window: send_window.into(),
            window: Window::default(),
            buffers: Buffers::default(),
            backlog: VecDeque::new(),
            sent_end: false,
            received_end: false,
            delivered_end: false,
            closed: false,
            application_gone: false,
            waiting: false,
            is_bulk: false,
            is_writable: false,
        }
    }

    pub fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Open)
    }

    /// The client's SYN, until its connection has been accepted.
    pub fn syn(&self) -> Option<&Syn> {
        match &self.stage {
            Stage::Requested(syn) | Stage::Answered(syn) | Stage::Steered(syn) => Some(syn),
            _ => None,
        }
    }

    /// Whether the application may still have bytes for the peer.
    pub(super) fn is_sending(&self) -> bool {
        self.is_open() && !self.sent_end && !self.closed
    }

    /// Whether the application has yet to take what the peer has sent. The peer gets no credit meanwhile.
    ///
    /// Until the window has grown, what waits in the relay's own socket counts too. Crediting that would let in one more
    /// window for a reader that has stalled, and the sending application's buffer grows by five times what is let in.
    pub(super) fn is_behind(&self) -> bool {
        let may_be_unsent = self.window.growth() == 0 && self.window.is_credit_due() && !self.is_writable;
        !self.backlog.is_empty() || (may_be_unsent && self.socket.as_ref().is_some_and(Socket::has_unsent))
    }

    /// Write the peer's data to the application, and keep what it does not take. Returns how much it took.
    pub(super) fn deliver(&mut self, pieces: &[IoSlice]) -> usize {
        let written = if self.backlog.is_empty() { self.write(pieces) } else { 0 };
        if !self.application_gone {
            let mut skipped = written;
            for piece in pieces {
                let start = skipped.min(piece.len());
                skipped -= start;
                self.backlog.extend(&piece[start..]);
            }
        }
        written
    }

    /// Write as much of the backlog as the application takes, and return how much that was.
    pub(super) fn deliver_backlog(&mut self) -> usize {
        if self.backlog.is_empty() {
            return 0;
        }
        let mut backlog = std::mem::take(&mut self.backlog);
        let (front, back) = backlog.as_slices();
        let written = self.write(&[IoSlice::new(front), IoSlice::new(back)]);
        if !self.application_gone {
            backlog.drain(..written);
            self.backlog = backlog;
        }
        written
    }

    /// Pass the end of the peer's data on, once all of it has been written, and say what is left to do.
    pub(super) fn settle(&mut self) -> Progress {
        self.closed |= self.sent_end && self.received_end;
        let (Some(socket), Stage::Open) = (&self.socket, &self.stage) else { return Progress::Going };
        let is_written = self.backlog.is_empty() && !self.application_gone;
        if is_written && self.sent_end && self.received_end {
            return Progress::Over;
        }
        if is_written && self.received_end && !std::mem::replace(&mut self.delivered_end, true) {
            self.application_gone = socket.send_end().is_err();
        }
        match (self.application_gone, self.closed) {
            (true, _) if !self.is_sending() => Progress::Over,
            // Closing may reset the socket, which would discard whatever it has not sent yet.
            (false, true) if is_written && !socket.has_unsent() => Progress::Over,
            (true, _) | (_, true) => Progress::Lingering,
            (false, false) => Progress::Going,
        }
    }

    /// Close the socket of a connection that is `Over`. Dropping a connection instead always resets it.
    pub(super) fn finish(&mut self) {
        if let Some(socket) = self.socket.take().filter(|_| self.received_end && !self.application_gone) {
            socket.finish();
        }
    }

    fn write(&mut self, pieces: &[IoSlice]) -> usize {
        let (Some(socket), Stage::Open, false) = (&self.socket, &self.stage, self.application_gone) else { return 0 };
        let result = if self.received_end { socket.send_last(pieces) } else { socket.send(pieces) };
        (self.application_gone, self.is_writable) = (result.is_err(), false);
        let written = result.unwrap_or(0);
        self.window.consume(written as u32);
        self.usage.received += written as u64;
        written
    }
}

/// Serialises a backlog as one string of bytes, which is far faster than as a list of numbers.
mod as_bytes {
    use std::collections::VecDeque;

    use serde::{Deserializer, Serializer};

    pub fn serialize<S: Serializer>(bytes: &VecDeque<u8>, serializer: S) -> Result<S::Ok, S::Error> {
        let (front, back) = bytes.as_slices();
        serializer.serialize_bytes(&[front, back].concat())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<VecDeque<u8>, D::Error> {
        serde_bytes::deserialize::<Vec<u8>, _>(deserializer).map(VecDeque::from)
    }
}
