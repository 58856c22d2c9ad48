//! The native relay, which moves the bytes of Watchword's tunnels and knows nothing of policy.
//!
//! Python does the TLS handshake and verifies the peer. It then passes the socket and the traffic secrets to this
//! crate, which handles every later record and frame. That Python side is called the tunnel's *owner* here.
//!
//! The modules, from the bottom up:
//!
//! - `keys`, `record` and `frame` encrypt and parse, with no I/O.
//! - `stream` sends and receives frames on a `socket`.
//! - `tunnel` is the state machine that carries one connection after another. Start reading there.
//! - `worker` runs tunnels on one thread, and `relay` spreads them over the workers.
//! - `events` takes what the tunnels report to the owner, and `export` serialises a tunnel for a hand-over.
//! - `python` exposes `relay` as an extension module.

mod busy_poll;
pub mod capture;
pub mod clock;
mod events;
pub mod export;
pub mod fault;
pub mod frame;
pub mod http2;
pub mod keys;
pub mod link;
pub mod plain;
#[cfg(feature = "python")]
mod python;
pub mod record;
pub mod relay;
pub mod service;
pub mod socket;
pub mod stream;
pub mod syn;
pub mod tunnel;
mod worker;
