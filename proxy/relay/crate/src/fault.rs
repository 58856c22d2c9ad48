//! Why a tunnel has ended.

use std::fmt;

use rustix::io::Errno;

use crate::frame::Frame;

#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    Closed,
    Socket(Errno),
    Alert(u8),
    BadRecord(&'static str),
    MalformedFrame { kind: u8, length: u16 },
    OutOfTurn(Frame),
    Unfinished,
    Internal(&'static str),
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
            Self::Internal(reason) => write!(out, "the relay failed: {reason}"),
        }
    }
}

/// A client's handshake is over before the server has judged its certificate, so these arrive here.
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
