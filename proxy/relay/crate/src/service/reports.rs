//! Telling the agent what has happened on a worker's links.

use super::channel::Channel;
use super::messages::Event;
use super::worker::Worker;
use crate::clock::Time;
use crate::link::report::{Status, Tally};
use crate::link::Link;

/// This many outcomes and this many endings fit in one packet, even with IPv6 addresses.
const MAX_PER_REPORT: usize = 512;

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
    // Every outcome goes before any ending, so that no connection's end is logged before its opening.
    if tally.outcomes.len().max(tally.endings.len()) > MAX_PER_REPORT {
        let (outcomes, endings) = (std::mem::take(&mut tally.outcomes), std::mem::take(&mut tally.endings));
        let opening = outcomes.chunks(MAX_PER_REPORT).map(|some| Tally { outcomes: some.into(), ..Tally::default() });
        let ending = endings.chunks(MAX_PER_REPORT).map(|some| Tally { endings: some.into(), ..Tally::default() });
        let status = &Status { ended: false, ..status.clone() };
        opening.chain(ending).for_each(|tally| agent.queue(&Event::Report { link: link.id, tally, status }, None));
    }
    agent.queue(&Event::Report { link: link.id, tally, status }, None);
}
