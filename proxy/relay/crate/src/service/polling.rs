//! Decides whether a worker that has run out of work polls again or goes to sleep. No I/O.
//!
//! Waking a sleeping processor can cost more than relaying a message. So a worker stays awake while its work comes in
//! an unbroken run of short gaps. A request and its reply, followed by a pause, never make such a run.

use std::time::Duration;

use crate::clock::Time;

/// How long a worker polls. A gap that is longer ends the run.
const SHORT_GAP: Duration = Duration::from_micros(150);
/// How many short gaps make a run.
const RUN: u32 = 8;
/// A worker that polls yields its processor, and a busy process then keeps it for a whole time slice. One that sleeps
/// would have been woken ahead of that process. So after a yield this long, the worker does not poll for a while.
const LONG_YIELD: Duration = Duration::from_millis(1);
const PAUSE: Duration = Duration::from_millis(200);

/// What one worker remembers of its last rounds.
#[derive(Default)]
pub struct Polling {
    idle_since: Time,
    short_gaps: u32,
    paused_until: Time,
}

impl Polling {
    pub fn should_poll(&self, now: Time) -> bool {
        self.short_gaps >= RUN && now - self.idle_since < SHORT_GAP && now >= self.paused_until
    }

    pub fn note_work(&mut self, from: Time, until: Time) {
        self.short_gaps = if from - self.idle_since < SHORT_GAP { self.short_gaps.saturating_add(1) } else { 0 };
        self.idle_since = until;
    }

    pub fn note_yield(&mut self, from: Time, until: Time) {
        if until - from > LONG_YIELD {
            self.paused_until = until + PAUSE;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(microseconds: u64) -> Time {
        Time::default() + Duration::from_micros(microseconds)
    }

    /// After rounds of work at these times, which each take 10 µs.
    fn after(times: impl IntoIterator<Item = u64>) -> Polling {
        let mut polling = Polling::default();
        times.into_iter().for_each(|time| polling.note_work(at(time), at(time + 10)));
        polling
    }

    #[test]
    fn only_an_unbroken_run_keeps_a_worker_awake_and_not_for_long() {
        let back_to_back = after((1000..2000).step_by(50));
        assert!(back_to_back.should_poll(at(2000)));
        assert!(!back_to_back.should_poll(at(2200)));
        let requests_and_replies = after((1..=20).flat_map(|number| [1000 * number, 1000 * number + 50]));
        assert!(!requests_and_replies.should_poll(at(20_070)));
    }

    #[test]
    fn a_worker_stops_polling_on_a_saturated_machine() {
        for (yield_took, polls) in [(100, true), (3000, false)] {
            let mut polling = after((10_000..11_000).step_by(50));
            polling.note_yield(at(5000), at(5000 + yield_took));
            assert_eq!(polling.should_poll(at(11_000)), polls);
        }
    }
}
