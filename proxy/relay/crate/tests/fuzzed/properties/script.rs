//! The other end of a link, which sends whichever HTTP/2 frames it is told to.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use relay::http2::frame::{self, Frame};
use relay::http2::message::Request;
use relay::http2::session::PREFACE;
use relay::record::{Opened, Role, FULL_CONTENT};

use super::driver::{Driver, ADDRESS, PORT};
use super::peer::{Peer, DATA, HANDSHAKE};

pub struct Script {
    /// All the plaintext so far, in each direction.
    pub sent: Vec<u8>,
    pub received: Vec<u8>,
    peer: Peer,
    wire: UnixStream,
    unsent: Vec<u8>,
    unopened: Vec<u8>,
}

impl Script {
    /// A peer that has said no more than a client's preface, and the link that it talks to, which has this role.
    pub fn facing(role: Role, is_hbone: bool, records_per_key: u64) -> (Self, Driver) {
        let (peer, records) = Peer::facing(role, records_per_key);
        let (wire, theirs) = narrow_pair();
        let (sent, received, unsent, unopened) = Default::default();
        let mut script = Self { sent, received, peer, wire, unsent, unopened };
        if role == Role::Server {
            script.send(PREFACE);
        }
        (script, Driver::new(records, theirs.into(), is_hbone))
    }

    pub fn say(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
        self.send(&encode(kind, flags, stream, payload));
    }

    pub fn request(&mut self, stream: u32) {
        let block = Request::encode((ADDRESS, 40_000).into(), (ADDRESS, PORT).into());
        self.say(frame::HEADERS, frame::END_HEADERS, stream, &block);
    }

    pub fn send(&mut self, plaintext: &[u8]) {
        self.sent.extend(plaintext);
        for content in plaintext.chunks(FULL_CONTENT) {
            self.unsent.extend(self.peer.seal(&[content, &[DATA]].concat()));
        }
    }

    pub fn update_key(&mut self, requested: bool) {
        self.unsent.extend(self.peer.seal(&[24, 0, 0, 1, requested.into(), HANDSHAKE]));
        self.peer.key.update().unwrap();
    }

    /// Returns whether the wire took anything.
    pub fn write(&mut self, limit: usize) -> bool {
        let count = self.wire.write(&self.unsent[..limit.min(self.unsent.len())]).unwrap_or(0);
        self.unsent.drain(..count);
        count > 0
    }

    pub fn read(&mut self) {
        let _ = self.wire.read_to_end(&mut self.unopened); // it keeps what it read before it would block
        let (mut out, mut opened) = (vec![0; self.unopened.len()], Opened::default());
        self.peer.records.open(&self.unopened, &mut out, &mut opened).expect("the link's records are sound");
        self.received.extend(&out[..opened.plaintext]);
        self.unopened.drain(..opened.ciphertext);
    }

    /// Write and read until the link has nothing more to do. Returns whether it did anything.
    pub fn exchange(&mut self, driver: &mut Driver) -> bool {
        let mut has_moved = false;
        loop {
            let (before, has_written) = (self.received.len(), self.write(usize::MAX));
            let was_ready = driver.run();
            self.read();
            if !has_written && !was_ready && before == self.received.len() {
                return has_moved;
            }
            has_moved = true;
        }
    }
}

pub fn encode(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&frame::header(kind, flags, stream, payload.len())[..], payload].concat()
}

/// The whole frames of one direction, as far as they can be told apart.
pub fn frames(bytes: &[u8]) -> impl Iterator<Item = Frame<'_>> {
    let mut rest = bytes.strip_prefix(PREFACE).unwrap_or(bytes);
    std::iter::from_fn(move || Frame::take(&mut rest).ok()?)
}

/// The number at the start of a payload, such as a GOAWAY's last stream.
pub fn number(payload: &[u8]) -> u32 {
    u32::from_be_bytes(*payload.first_chunk().unwrap())
}

/// A socket pair: our end, and the link's, which has a small send buffer so that it soon fills.
pub fn narrow_pair() -> (UnixStream, UnixStream) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    ours.set_nonblocking(true).unwrap();
    rustix::net::sockopt::set_socket_send_buffer_size(&theirs, 4096).unwrap();
    (ours, theirs)
}
