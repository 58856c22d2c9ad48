//! Telling the agent what has happened on a worker's links.

use super::channel::Channel;
use super::messages::Event;
use super::worker::Worker;
use crate::clock::Time;
use crate::link::report::{Status, Tally};
use crate::link::Link;

const MAX_OUTCOMES_PER_REPORT: usize = 4096;

impl Worker {
    pub(super) fn report_unreported(&mut self, now: Time) {
        self.reported_at = now;
        while let Some(id) = self.unreported.pop_first() {
            self.report(id, now);
        }
    }

    pub(super) fn report_all(&mut self, now: Time) {
        self.report_plains();
        self.unreported.extend(self.links.entries.keys());
        self.report_unreported(now);
    }

    /// Send the agent a link's news, if it has any. While the agent is away or stalled, they stay with the link.
    pub(super) fn report(&mut self, id: u32, now: Time) {
        let agent = self.agent.as_mut().filter(|agent| agent.knows_links && !agent.is_stalled());
        let (Some(agent), Some(entry)) = (agent, self.links.entries.get_mut(&id)) else { return };
        let status = entry.link.status(now);
        if !status.ended && (status != entry.reported || entry.link.tally != Tally::default()) {
            queue_report(agent, &mut entry.link, &status);
            entry.reported = status;
        }
    }

    /// Have a link's whole status reported again, as to a new agent.
    pub(super) fn forget_reported(&mut self, id: u32) {
        self.links.entries.get_mut(&id).into_iter().for_each(|entry| entry.reported = Status::default());
    }

    pub(super) fn tell(&mut self, event: &Event) {
        self.agent.iter_mut().for_each(|agent| agent.queue(event, None));
    }
}

pub(super) fn queue_report(agent: &mut Channel, link: &mut Link, status: &Status) {
    let mut tally = std::mem::take(&mut link.tally);
    while tally.outcomes.len() > MAX_OUTCOMES_PER_REPORT {
        let outcomes = tally.outcomes.drain(..MAX_OUTCOMES_PER_REPORT).collect();
        let (tally, status) = (Tally { outcomes, ..Tally::default() }, &Status { ended: false, ..status.clone() });
        agent.queue(&Event::Report { link: link.id, tally, status }, None);
    }
    agent.queue(&Event::Report { link: link.id, tally, status }, None);
}
