//! What a link tells the agent. proxy/links/messages.py has the same types, and describes their fields.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::clock::Time;

/// How a `connect()` ends. The numbers are those of `ConnectResult` in proxy/relay/frames.py.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ConnectResult {
    Connected = 0,
    Refused = 1,
    Silent = 2,
    Unreachable = 3,
}

/// What became of one attempt to connect: the server's port, the client's port, the `ConnectResult`, the response's
/// status, for how many microseconds the relay held the SYN, and `Usage::dialled`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome(pub u16, pub u16, pub u8, pub u16, pub u32, pub Option<SocketAddr>);

/// A connection that has ended: the server's port, the client's port, the bytes sent and received, how many
/// microseconds it lasted, and `Usage::dialled`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending(pub u16, pub u16, pub u64, pub u64, pub u64, pub Option<SocketAddr>);

/// What is counted of one connection until it ends. The names of the fields are part of the hand-over's format.
#[derive(Default, Serialize, Deserialize)]
pub struct Usage {
    /// What the client asked for, if that is not the server's own address and port. Only the client's end knows it.
    pub dialled: Option<SocketAddr>,
    pub sent: u64,
    pub received: u64,
}

impl Usage {
    pub fn ending(&self, port: u16, source_port: u16, since: Time, now: Time) -> Ending {
        Ending(port, source_port, self.sent, self.received, (now - since).as_micros() as u64, self.dialled)
    }
}

/// What has happened on a link since its last report. The names of the fields are part of the hand-over's format.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    /// The connections that began under a grant. The agent counts those that it starts itself.
    pub opened: u32,
    pub closed: u32,
    pub sent: u64,
    pub received: u64,
    pub outcomes: Vec<Outcome>,
    pub endings: Vec<Ending>,
}

/// What the agent needs to know to choose a link for a new connection.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Status {
    pub greeted: bool,
    /// How many connections it may have. Zero while it takes no new one.
    pub capacity: u32,
    /// Whether it carries a bulk transfer.
    pub busy: bool,
    pub failure: Option<Failure>,
    pub ended: bool,
}

/// Why the wire has ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    /// A value of `HandshakeFailure` in identity/tls.py.
    pub cause: String,
    pub reason: String,
}
