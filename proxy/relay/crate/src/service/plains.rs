//! A worker's connections that have no tunnel. To the agent, each is like a link that has one connection.

use super::messages::Event;
use super::worker::Worker;
use crate::clock::Time;
use crate::link::report::{Status, Tally};
use crate::plain::Plain;

impl Worker {
    pub(super) fn add_plain(&mut self, plain: Plain, now: Time) {
        let id = plain.id;
        self.plains.insert(id, plain);
        self.serve_plain(id, now);
    }

    pub(super) fn serve_plain(&mut self, id: u32, now: Time) {
        if self.plains.get_mut(&id).is_some_and(|plain| !plain.turn(&mut self.scratch.plaintext, &self.epoll, now)) {
            self.remove_plain(id);
        }
    }

    /// End one, which resets any socket that it still has.
    pub(super) fn remove_plain(&mut self, id: u32) {
        self.plains.entry(id).and_modify(|plain| plain.note_end(Time::now()));
        self.forget_plain(id);
    }

    /// Drop one, and tell the agent that this relay no longer has it.
    pub(super) fn forget_plain(&mut self, id: u32) {
        if let Some(Plain { tally, .. }) = self.plains.remove(&id) {
            self.tell(&Event::Report { link: id, tally, status: &Status { ended: true, ..Status::default() } });
        }
    }

    pub(super) fn tick_plains(&mut self, now: Time) {
        for id in self.plains_where(Plain::needs_ticks) {
            match self.plains.get_mut(&id).is_some_and(Plain::check_sockets) {
                true => self.serve_plain(id, now),
                false => self.remove_plain(id),
            }
        }
    }

    pub(super) fn leave_plains(&mut self, pod: u64, now: Time) {
        for id in self.plains_where(|plain| plain.terms.pod == pod) {
            self.plains.entry(id).and_modify(|plain| plain.is_leaving = true);
            self.serve_plain(id, now);
        }
    }

    fn plains_where(&self, wanted: impl Fn(&Plain) -> bool) -> Vec<u32> {
        self.plains.values().filter(|plain| wanted(plain)).map(|plain| plain.id).collect()
    }

    pub(super) fn report_plains(&mut self) {
        let Some(agent) = self.agent.as_mut().filter(|agent| agent.knows_links && !agent.is_stalled()) else { return };
        for plain in self.plains.values_mut().filter(|plain| plain.tally != Tally::default()) {
            let tally = std::mem::take(&mut plain.tally);
            agent.queue(&Event::Report { link: plain.id, tally, status: &Status::default() }, None);
        }
    }

    pub(super) fn list_plains(&mut self) {
        let Some(agent) = &mut self.agent else { return };
        for Plain { id, terms, .. } in self.plains.values() {
            agent.queue(&Event::Listed { link: *id, terms, connections: 1, ports: Vec::new(), is_plain: true }, None);
        }
    }
}
