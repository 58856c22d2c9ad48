//! Decides how many connections a pod may start at once. No I/O.
//!
//! Large batches make each connection cheaper, but a neighbour's connect then waits behind one at every step, in both
//! relays and for a processor. So only a pod that has the worker to itself gets them. The others have just a few
//! connects under way, and the rest of their SYNs wait in their own queue.

use std::collections::VecDeque;
use std::time::Duration;

use crate::clock::Time;
use crate::syn::Ends;

pub const LARGE_BATCH: usize = 32;
const SMALL_BATCH: usize = 3;
/// For how long a worker counts as shared after two of its pods have started connections in turn.
const SHARED_FOR: Duration = Duration::from_secs(1);
/// A connect counts as under way for only this long, so that a slow or dead server does not hold up its client's others.
pub const UNDER_WAY_FOR: Duration = Duration::from_millis(2);

/// Whether several of a worker's pods are connecting.
#[derive(Default)]
pub struct Turns {
    last_pod: u64,
    shared_until: Time,
}

impl Turns {
    /// The size of batch for a pod that has connections to start.
    pub fn batch_for(&mut self, pod: u64, now: Time) -> usize {
        if std::mem::replace(&mut self.last_pod, pod) != pod {
            self.shared_until = now + SHARED_FOR;
        }
        if now < self.shared_until {
            SMALL_BATCH
        } else {
            LARGE_BATCH
        }
    }
}

/// One pod's latest connects, oldest first.
#[derive(Default)]
pub struct UnderWay(VecDeque<(Ends, Time)>);

impl UnderWay {
    pub fn add(&mut self, ends: Ends, now: Time) {
        if self.0.len() == SMALL_BATCH {
            self.0.pop_front();
        }
        self.0.push_back((ends, now));
    }

    /// How many more the pod may start now, given its size of batch and which of its SYNs are still held.
    pub fn room(&mut self, batch: usize, is_held: impl Fn(&Ends) -> bool, now: Time) -> usize {
        if batch > SMALL_BATCH {
            return batch;
        }
        self.0.retain(|(ends, since)| now - *since < UNDER_WAY_FOR && is_held(ends));
        SMALL_BATCH - self.0.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(milliseconds: u64) -> Time {
        Time::default() + Duration::from_millis(milliseconds)
    }

    #[test]
    fn a_pod_gets_large_batches_only_while_no_other_connects() {
        let mut turns = Turns::default();
        turns.batch_for(1, at(0));
        let batches = [(1, 5000), (2, 5000), (1, 5001), (1, 7000)].map(|(pod, time)| turns.batch_for(pod, at(time)));
        assert_eq!(batches, [LARGE_BATCH, SMALL_BATCH, SMALL_BATCH, LARGE_BATCH]);
    }

    #[test]
    fn a_connect_makes_room_when_it_is_answered_or_has_waited() {
        let mut under_way = UnderWay::default();
        for port in 1..=6 {
            under_way.add((([10, 0, 0, 1], port).into(), ([10, 0, 0, 2], 80).into()), at(0));
        }
        assert_eq!(under_way.room(LARGE_BATCH, |_| true, at(1)), LARGE_BATCH);
        assert_eq!(under_way.room(SMALL_BATCH, |_| true, at(1)), 0);
        assert_eq!(under_way.room(SMALL_BATCH, |(client, _)| client.port() != 5, at(1)), 1);
        assert_eq!(under_way.room(SMALL_BATCH, |_| true, at(2)), SMALL_BATCH);
    }
}
