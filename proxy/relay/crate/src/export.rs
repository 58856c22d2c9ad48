//! Serialises a tunnel or a link for a hand-over, so that another process can continue it.
//!
//! The state holds keys and their sequence numbers. **It may be imported once at most**: a second tunnel made from it
//! would repeat the first one's nonces. Exporting consumes the tunnel for the same reason.

use std::os::fd::OwnedFd;

use serde::Serialize;
use zeroize::Zeroizing;

use crate::fault::Fault;
use crate::keys::Secret;
use crate::link::Link;
use crate::socket::Socket;
use crate::tunnel::{Phase, State, Tunnel};

/// The first byte of the state. The rest is MessagePack, with named fields.
pub const FORMAT: u8 = 1;
const UNREADABLE: Fault = Fault::Internal("a tunnel's state cannot be read");

/// A tunnel's serialised state, and its sockets.
pub struct Exported {
    pub state: Secret,
    pub wire: OwnedFd,
    pub application: Option<OwnedFd>,
}

impl From<Tunnel> for Exported {
    fn from(tunnel: Tunnel) -> Self {
        Self {
            state: serialise_secret(&[FORMAT], &tunnel.state),
            wire: tunnel.wire.into_descriptor(),
            application: tunnel.application.map(Socket::into_descriptor),
        }
    }
}

impl TryFrom<Exported> for Tunnel {
    type Error = Fault;

    fn try_from(Exported { state, wire, application }: Exported) -> Result<Self, Fault> {
        let [FORMAT, encoded @ ..] = &state[..] else { return Err(UNREADABLE) };
        // The decoder's error is dropped, because its message could quote a key.
        let state: State = rmp_serde::from_slice(encoded).map_err(|_| UNREADABLE)?;
        if !state.is_valid() {
            return Err(UNREADABLE);
        }
        let tunnel = Self::new(state, wire, application);
        if matches!(tunnel.phase(), Phase::Carrying { .. }) != tunnel.application.is_some() {
            return Err(Fault::Internal("a tunnel's sockets do not match its state"));
        }
        Ok(tunnel)
    }
}

impl Link {
    /// Everything but its sockets.
    pub fn state(&self) -> Secret {
        serialise_secret(&[], self)
    }

    /// The decoder's error is dropped, because its message could quote a key.
    pub fn from_state(state: &[u8]) -> Option<Self> {
        rmp_serde::from_slice(state).ok()
    }
}

/// Serialise a value that holds keys, after `prefix`.
pub(crate) fn serialise_secret(prefix: &[u8], value: &impl Serialize) -> Secret {
    // Measure first and allocate once: a buffer that grew would leave copies of the keys in freed memory.
    let mut length = ByteCounter(prefix.len());
    rmp_serde::encode::write_named(&mut length, value).expect("counting cannot fail");
    let mut state = Zeroizing::new(Vec::with_capacity(length.0));
    state.extend_from_slice(prefix);
    rmp_serde::encode::write_named(&mut *state, value).expect("there is room");
    state
}

/// A writer that only counts what it is given.
struct ByteCounter(usize);

impl std::io::Write for ByteCounter {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0 += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
