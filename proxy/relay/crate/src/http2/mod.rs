//! HTTP/2 (RFC 9113), as far as CONNECT needs it. No I/O.
//!
//! This is not a library's HTTP/2 because a hand-over must serialise a connection between any two frames, and because
//! DATA has to be read straight into the record that carries it.

pub mod frame;
pub mod hpack;
pub mod message;
pub mod session;
