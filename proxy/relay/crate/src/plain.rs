//! A connection with no tunnel: from an application to the Service endpoint that the agent has picked for it.
//!
//! It is in the relay only so that it outlives the agent. The node table polices it like any other plaintext. Each
//! direction reads only when it has written all that it last read, so TCP's window is the only flow control.

use std::io::IoSlice;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use crate::clock::Time;
use crate::link::report::{Tally, Usage};
use crate::link::{token, Terms};
use crate::socket::Socket;
use crate::stream::discard_front;

const READ_SIZE: usize = 64 << 10;
/// An end that writes to one which has gone is reset once it has not read for this long, as on a link.
const DEADLOCK_TIMEOUT: Duration = Duration::from_secs(10);

/// One of the two sockets. The names of the fields are part of the hand-over's format.
#[derive(Default, Serialize, Deserialize)]
struct End {
    #[serde(skip)]
    socket: Option<Socket>,
    /// What has been read from the other end, and has yet to be written to this one.
    #[serde(with = "serde_bytes")]
    unsent: Vec<u8>,
    read_to_end: bool,
    /// A read or a write has failed. What it sent before that is still passed on.
    gone: bool,
}

/// What the agent says of a connection, for the log. The names of the fields are part of the hand-over's format.
#[derive(Serialize, Deserialize)]
pub struct Details {
    port: u16,
    source_port: u16,
    dialled: SocketAddr,
}

/// Dropping it resets both its sockets. The names of the fields are part of the hand-over's format.
#[derive(Serialize, Deserialize)]
pub struct Plain {
    /// It comes from the same IDs as links', and makes epoll tokens in the same way.
    pub id: u32,
    pub terms: Terms,
    /// The application's, and the endpoint's.
    ends: [End; 2],
    /// The endpoint's, and the application's.
    ports: (u16, u16),
    usage: Usage,
    opened_at: Time,
    moved_at: Time,
    /// Its pod is being removed, so it ends once the endpoint has all that the application wrote.
    pub is_leaving: bool,
    pub tally: Tally,
}

impl Plain {
    pub fn new(id: u32, terms: Terms, details: Details, sockets: [OwnedFd; 2], now: Time) -> Self {
        let ends = sockets.map(|socket| End { socket: Some(Socket::new(socket)), ..End::default() });
        let (ports, tally) = ((details.port, details.source_port), Tally::default());
        let usage = Usage { dialled: Some(details.dialled), ..Usage::default() };
        Self { id, terms, ends, ports, usage, opened_at: now, moved_at: now, is_leaving: false, tally }
    }

    /// Put its end in the tally.
    pub fn note_end(&mut self, now: Time) {
        self.tally.endings.push(self.usage.ending(self.ports.0, self.ports.1, self.opened_at, now));
    }

    /// Each socket with its index, for a hand-over.
    pub fn sockets(&mut self) -> impl Iterator<Item = (u32, &mut Option<Socket>)> {
        (0..).zip(self.ends.iter_mut().map(|end| &mut end.socket))
    }

    /// Whether it is ending, or has a socket that is not being read. No event may then come, so it needs ticks.
    pub fn needs_ticks(&self) -> bool {
        self.is_leaving || self.ends.iter().any(|end| end.gone || end.read_to_end || !end.unsent.is_empty())
    }

    /// Take its sockets' pending errors. Returns false if policy has cut it, and it must be dropped.
    pub fn check_sockets(&mut self) -> bool {
        self.ends.iter_mut().all(|end| {
            let error = end.socket.as_ref().and_then(Socket::take_error);
            end.gone |= error.is_some();
            error != Some(Errno::CONNABORTED)
        })
    }

    /// Move what can be moved, and register for more. Returns false when it is over, and must be dropped.
    pub fn turn(&mut self, buffer: &mut [u8], epoll: &Arc<OwnedFd>, now: Time) -> bool {
        let [near, far] = &mut self.ends;
        let buffer = &mut buffer[..READ_SIZE];
        let (Ok(sent), Ok(received)) = (pump(near, far, buffer), pump(far, near, buffer)) else { return false };
        self.tally.sent += sent as u64;
        self.tally.received += received as u64;
        self.usage.sent += sent as u64;
        self.usage.received += received as u64;
        if sent + received > 0 {
            self.moved_at = now;
        }
        if [&*near, &*far].iter().all(|end| end.read_to_end && !end.gone) {
            self.sockets().filter_map(|(_, socket)| socket.take()).for_each(Socket::finish);
            return false;
        }
        if self.is_leaving && sent == 0 && has_all(far) {
            return false;
        }
        let is_stuck = now - self.moved_at > DEADLOCK_TIMEOUT;
        if must_reset(near, far, is_stuck) || must_reset(far, near, is_stuck) {
            return false;
        }
        let wants_data = [wants_data(near, far), wants_data(far, near)];
        self.ends.iter_mut().zip(wants_data).zip(0..).all(|((end, readable), index)| {
            let (token, writable) = (token(self.id, index), !end.unsent.is_empty());
            end.socket.as_mut().is_some_and(|socket| socket.set_interest(epoll, token, readable, writable).is_ok())
        })
    }
}

fn wants_data(source: &End, sink: &End) -> bool {
    !source.read_to_end && !sink.gone && sink.unsent.is_empty()
}

/// Whether this end has acknowledged all that has been read for it.
fn has_all(end: &End) -> bool {
    end.unsent.is_empty() && !end.socket.as_ref().is_some_and(Socket::has_unacknowledged)
}

/// Whether `one` has gone, and `other` has all that it wrote, or is stuck writing to it.
fn must_reset(one: &End, other: &End, is_stuck: bool) -> bool {
    let Some(socket) = other.socket.as_ref().filter(|_| one.gone) else { return false };
    other.gone || (one.read_to_end && has_all(other)) || (is_stuck && socket.has_unread())
}

/// Write to `sink` what is waiting for it, or else what one read of `source` gives. Returns how much was written.
///
/// It fails if policy has cut the connection, which destroys a socket. A cut never waits for a slow reader.
fn pump(source: &mut End, sink: &mut End, buffer: &mut [u8]) -> Result<usize> {
    let (Some(reader), Some(writer)) = (&source.socket, &sink.socket) else { return Err(Errno::BADF) };
    let mut fresh: &[u8] = &[];
    if wants_data(source, sink) {
        match reader.receive(buffer) {
            Ok(None) => {}
            Ok(Some(count @ 1..)) => fresh = &buffer[..count],
            Err(Errno::CONNABORTED) => return Err(Errno::CONNABORTED),
            // A socket reports a reset only once. If a write has had that error, a read looks like a clean end.
            Ok(Some(0)) if !source.gone => (source.read_to_end, sink.gone) = (true, writer.send_end().is_err()),
            Ok(Some(0)) | Err(_) => (source.read_to_end, source.gone) = (true, true),
        }
    }
    if fresh.is_empty() && sink.unsent.is_empty() {
        return Ok(0);
    }
    match writer.send(&[IoSlice::new(if fresh.is_empty() { &sink.unsent } else { fresh })]) {
        Ok(written) if fresh.is_empty() => {
            discard_front(&mut sink.unsent, written);
            Ok(written)
        }
        Ok(written) => {
            sink.unsent = fresh[written..].to_vec();
            Ok(written)
        }
        Err(Errno::CONNABORTED) => Err(Errno::CONNABORTED),
        Err(_) => {
            (sink.gone, sink.unsent) = (true, Vec::new());
            Ok(0)
        }
    }
}
