//! How much the kernel may hold in the relay's socket to an application.
//!
//! Within a pod there is no round trip to cover, yet the kernel would grow these buffers to megabytes during a
//! connection's first burst. It would also grow the sending application's own buffer with every byte acknowledged. So
//! they are kept small until the far application has shown that it keeps up. Short connections never get this far.

use serde::{Deserialize, Serialize};

use crate::socket::Socket;

const SMALL_UNSENT_BYTES: u32 = 16 << 10;
/// The kernel doubles it, which gives its own default. Any less, and it would drop bytes that it has offered room for.
const SMALL_RECEIVE_BUFFER: usize = 64 << 10;
/// A stream whose window has reached this is fast. One with a stalled reader does not get there.
const FAST_WINDOW: u32 = 256 << 10;
/// More than a peer with a large first window takes for a stalled reader, in that window and in its own socket.
const FAST_BYTES: u64 = 16 << 20;

/// Whether the far application has shown that it keeps up. Other proxies offer every stream a large window from the
/// start, which shows nothing.
pub fn is_fast(first_window: u32, send_window: i64, bytes_sent: u64) -> bool {
    if first_window < FAST_WINDOW {
        send_window >= FAST_WINDOW.into()
    } else {
        bytes_sent >= FAST_BYTES
    }
}

/// What has been set on one socket. The names of the fields are part of the hand-over's format.
#[derive(Default, Serialize, Deserialize)]
pub struct Buffers {
    unsent_limit: u32,
    receiving: Receiving,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
enum Receiving {
    #[default]
    Untouched,
    Small,
    Growing,
}

impl Buffers {
    /// Call it after a large read.
    pub fn fit_receiving(&mut self, socket: &Socket, is_fast: bool) {
        match self.receiving {
            Receiving::Growing => {}
            // A kernel that cannot let a buffer grow again does not get a small one.
            Receiving::Untouched if socket.let_buffers_grow().is_err() => self.receiving = Receiving::Growing,
            _ if is_fast => {
                let _ = socket.let_buffers_grow();
                self.receiving = Receiving::Growing;
            }
            Receiving::Untouched => {
                socket.fix_receive_buffer(SMALL_RECEIVE_BUFFER);
                self.receiving = Receiving::Small;
            }
            Receiving::Small => {}
        }
    }

    /// Call it when credit is given or held back. The kernel takes more of a fast stream, which saves the relay a copy.
    pub fn fit_sending(&mut self, socket: &Socket, window_growth: u32) {
        let limit = match window_growth {
            0 => 1, // the socket is then writable only once it has sent everything
            _ => window_growth.saturating_sub(FAST_WINDOW).max(SMALL_UNSENT_BYTES),
        };
        if std::mem::replace(&mut self.unsent_limit, limit) != limit {
            socket.limit_unsent(limit);
        }
    }
}
