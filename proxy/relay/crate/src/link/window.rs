//! One stream's receive window. No I/O.
//!
//! The window is the most that the relay can be made to hold for a stream, so it starts small. It grows only while the
//! application keeps up and the window itself is what limits the stream.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::clock::Time;
use crate::fault::Fault;
use crate::http2::frame::code;
use crate::http2::session::INITIAL_WINDOW;

/// Enough for 3 Gbit/s over a round trip of 20 ms, since credit is returned half a window at a time.
const MAX_WINDOW: u32 = 16 << 20;
/// On a busy machine a relay may wait this long for a processor, however short the round trip is.
const TIME_SLICE: Duration = Duration::from_millis(10);
/// The kernel takes about this much even for an application that never reads.
const KERNEL_BUFFERS: u32 = 192 << 10;
/// The peer may always send this much, so that the relay finds out when the application reads again.
const LEAST_WINDOW: u32 = 4 << 10;
/// One step of growth takes at most this part of the pod's budget, so that some is always left for the next stream.
const STEPS_PER_BUDGET: u32 = 16;
/// How much more a peer may send at a time, while it is losing its pod.
const PARTING_STEP: u32 = 256 << 10;

/// The names of the fields are part of the hand-over's format.
#[derive(Serialize, Deserialize)]
pub struct Window {
    size: u32,
    /// What the peer may still send.
    available: u32,
    /// What has left the relay since the peer last got credit.
    consumed: u32,
    /// What had left it before that.
    total: u32,
    credited_at: Time,
}

impl Default for Window {
    fn default() -> Self {
        Self { size: INITIAL_WINDOW, available: INITIAL_WINDOW, consumed: 0, total: 0, credited_at: Time::default() }
    }
}

impl Window {
    /// How far it has grown.
    pub fn growth(&self) -> u32 {
        self.size - INITIAL_WINDOW
    }

    pub fn receive(&mut self, bytes: u32) -> Result<(), Fault> {
        let left = self.available.checked_sub(bytes);
        self.available = left.ok_or(Fault::Http2(code::FLOW_CONTROL_ERROR, "a stream has overrun its window"))?;
        Ok(())
    }

    pub fn consume(&mut self, bytes: u32) {
        self.consumed += bytes;
    }

    pub fn is_credit_due(&self) -> bool {
        self.consumed >= self.size / 2
    }

    /// The credit to send now, which is usually zero. `budget` is how much the window may grow, and `room` tells how
    /// much more the application's socket would take, if that is known.
    ///
    /// Call it only when the application has taken everything so far. A slow one has no use for more.
    pub fn take_credit(
        &mut self,
        now: Time,
        round_trip: Duration,
        budget: u32,
        room: impl FnOnce() -> Option<u32>,
    ) -> u32 {
        if !self.is_credit_due() {
            return 0;
        }
        // Early on, a socket that is filling up may have a reader that never reads. It gets little more than will fit.
        if let Some(room) = (self.total <= KERNEL_BUFFERS).then(room).flatten().filter(|&room| room < self.size / 2) {
            let credit = room.max(LEAST_WINDOW).saturating_sub(self.available);
            (self.consumed, self.available, self.total) =
                (self.consumed - credit, self.available + credit, self.total + credit);
            return credit;
        }
        self.total = self.total.saturating_add(self.consumed);
        let is_limiting = self.total > KERNEL_BUFFERS && now - self.credited_at < (2 * round_trip).max(TIME_SLICE);
        let growth = if is_limiting { (self.consumed / 2).min(budget / STEPS_PER_BUDGET) } else { 0 };
        self.credited_at = now;
        self.open(growth)
    }

    /// The credit to send to a peer that is losing its pod, and so cannot wait for a slow application.
    pub fn take_parting_credit(&mut self, budget: u32) -> u32 {
        if self.available > 0 {
            return 0;
        }
        self.open(PARTING_STEP.min(budget))
    }

    fn open(&mut self, growth: u32) -> u32 {
        let growth = growth.min(MAX_WINDOW - self.size);
        let credit = std::mem::take(&mut self.consumed) + growth;
        self.size += growth;
        self.available += credit;
        credit
    }
}
