//! The native relay, which moves the bytes of Watchword's connections and knows nothing of policy.
//!
//! Python does the TLS handshake and verifies the peer. It then passes the socket and the traffic secrets to this
//! crate, which handles every later record and frame. The crate is built into two things, which share `keys` and
//! `record` (encryption, with no I/O), and `stream` (records on a `socket`).
//!
//! **The program `watchword-relay`** carries `watchword/2` tunnels and HBONE links, which are both called *links*:
//!
//! - `http2` parses and encodes, with no I/O.
//! - `link` carries many connections on one TLS connection. Start reading there.
//! - `capture` and `syn` read and release a pod's held SYNs, and accept and dial in its network namespace.
//! - `service` runs links on a few threads, takes the agent's commands, and passes links to the next relay.
//!
//! **The extension module** carries `watchword/1` tunnels inside the agent, which is called a tunnel's *owner* here:
//!
//! - `frame` parses, and `tunnel` is the state machine that carries one connection after another.
//! - `worker` runs tunnels on one thread, and `relay` spreads them over the workers.
//! - `events` takes what the tunnels report to the owner, and `export` serialises a tunnel for a hand-over.
//! - `python` exposes `relay` to Python.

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
