//! Why a tunnel has ended.

use std::fmt;

use rustix::io::Errno;

use crate::frame::Frame;

/// An error that ends a tunnel. The owner gets its text, as the reason to log.
#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    /// The peer closed the TCP connection, or sent TLS's close_notify.
    Closed,
    Socket(Errno),
    /// The peer sent the TLS alert with this code.
    Alert(u8),
    BadRecord(&'static str),
    MalformedFrame {
        kind: u8,
        length: u16,
    },
    /// The frame is well formed, but the protocol does not allow it in the tunnel's phase.
    OutOfTurn(Frame),
    /// After a reset, the exchange of DONE took longer than the reset timeout.
    Unfinished,
    /// The peer has broken the rules of HTTP/2, or one of our limits. This has the error code that it is sent.
    Http2(u32, &'static str),
    Internal(&'static str),
}

impl Fault {
    /// The kind of failure, as a value of `HandshakeFailure` in identity/tls.py.
    pub fn cause(&self) -> &'static str {
        match self {
            Self::Closed | Self::Socket(_) => "closed",
            Self::Alert(_) => "refused-by-peer",
            _ => "protocol",
        }
    }
}

impl From<Errno> for Fault {
    fn from(error: Errno) -> Self {
        Self::Socket(error)
    }
}

impl From<aws_lc_rs::error::Unspecified> for Fault {
    fn from(_: aws_lc_rs::error::Unspecified) -> Self {
        Self::Internal("the cipher failed")
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Closed => write!(out, "the peer closed the tunnel"),
            Self::Socket(error) => write!(out, "{error}"),
            Self::Alert(code) => write!(out, "TLS failed: the peer sent alert {code}{}", alert_name(*code)),
            Self::BadRecord(reason) => write!(out, "TLS failed: {reason}"),
            Self::MalformedFrame { kind, length } => {
                write!(out, "the peer sent a malformed frame, of kind {kind} and length {length}")
            }
            Self::OutOfTurn(Frame { body, connection }) => {
                write!(out, "the peer sent {} for connection {connection} out of turn", body.name())
            }
            Self::Unfinished => write!(out, "the peer did not finish a connection that was reset"),
            Self::Http2(_, reason) => write!(out, "the peer broke the rules of HTTP/2: {reason}"),
            Self::Internal(reason) => write!(out, "the relay failed: {reason}"),
        }
    }
}

/// Names the alerts about certificates. In TLS 1.3 a client's handshake is complete before the server has verified
/// the client's certificate, so the server's refusal reaches the relay and not OpenSSL.
fn alert_name(code: u8) -> &'static str {
    match code {
        42 => ", bad certificate",
        45 => ", certificate expired",
        46 => ", certificate unknown",
        48 => ", unknown ca",
        51 => ", decrypt error",
        80 => ", internal error",
        _ => "",
    }
}
