//! What a link tells the agent. proxy/links/messages.py has the same types, and describes their fields.

use serde::{Deserialize, Serialize};

/// How a `connect()` ends. The numbers are those of `ConnectResult` in proxy/relay/frames.py.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ConnectResult {
    Connected = 0,
    Refused = 1,
    Silent = 2,
    Unreachable = 3,
}

/// What became of one attempt to connect: the server's port, the client's port, the `ConnectResult`, the response's
/// status, and for how many microseconds the relay held the SYN.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome(pub u16, pub u16, pub u8, pub u16, pub u32);

/// What has happened on a link since its last report. The names of the fields are part of the hand-over's format.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    /// The connections that began under a grant. The agent counts those that it starts itself.
    pub opened: u32,
    pub closed: u32,
    pub sent: u64,
    pub received: u64,
    pub outcomes: Vec<Outcome>,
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
