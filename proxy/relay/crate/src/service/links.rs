//! A worker's table of links, which remembers those that need a turn.

use std::collections::BTreeMap;

use crate::link::report::Status;
use crate::link::Link;

/// A link, with what the worker last knew of it.
pub(super) struct Entry {
    pub link: Link,
    pub reported: Status,
    /// The growth of its windows that its pod has been charged with.
    pub charged: u32,
    pub is_due: bool,
    /// The agent has decided a connection itself, so it is awake, and gets the next outcome at once.
    pub is_awaited: bool,
}

/// A worker's links, by ID.
#[derive(Default)]
pub(super) struct Links {
    pub entries: BTreeMap<u32, Box<Entry>>,
    /// The links that get a turn in this round.
    pub due: Vec<u32>,
}

impl Links {
    pub fn get(&self, id: u32) -> Option<&Link> {
        self.entries.get(&id).map(|entry| &entry.link)
    }

    /// A link that is about to be changed, and so gets a turn.
    pub fn change(&mut self, id: u32) -> Option<&mut Link> {
        let entry = self.entries.get_mut(&id)?;
        if !std::mem::replace(&mut entry.is_due, true) {
            self.due.push(id);
        }
        Some(&mut entry.link)
    }

    pub fn await_outcome(&mut self, id: u32) {
        self.entries.entry(id).and_modify(|entry| entry.is_awaited = true);
    }

    pub fn change_all(&mut self, mut change: impl FnMut(&mut Link)) {
        for id in self.ids() {
            self.change(id).map(&mut change);
        }
    }

    pub fn ids(&self) -> Vec<u32> {
        self.entries.keys().copied().collect()
    }
}
