//! Which entry is applied next. An entry is applied, and readable, only when it is committed and synced here.

use std::ops::Range;
use std::rc::Rc;

use weirline_store::{Entry, LogPosition};

use super::context::Context;
use super::repair::Repair;
use crate::cache::within;

pub(crate) enum Next {
    Nothing,
    Entries(Vec<Entry>),
    OnDisk(Range<u64>),
}

pub(crate) struct Applier {
    context: Rc<Context>,
    applied: LogPosition,
    machine: LogPosition,
}

impl Applier {
    /// For a machine that has been restored to its state at `machine`.
    pub(super) fn new(context: Rc<Context>, machine: LogPosition) -> Applier {
        let log = &context.log;
        let applied = if log.term(machine.index) == Some(machine.term) { machine } else { log.base() };
        Applier { context, applied, machine }
    }

    /// The last entry that readers may see.
    pub fn applied(&self) -> LogPosition {
        self.applied
    }

    /// The last entry that the machine's state and the members include. It is ahead of [`Applier::applied`] while the
    /// entries that a checkpoint covers are still arriving.
    pub fn machine(&self) -> LogPosition {
        self.machine
    }

    pub(super) fn is_level(&self) -> bool {
        self.applied == self.machine
    }

    /// What to apply next, of the entries up to `limit`. There must be some.
    pub(super) fn next(&self, limit: u64, repair: &Repair) -> Next {
        // Of the entries that the machine's state already includes, only the last is needed, for its offset.
        let first = (self.applied.index + 1).max(self.machine.index.min(limit));
        if first == self.machine.index {
            let LogPosition { index, term, offset } = self.machine;
            return Next::Entries(vec![Entry { index, term, offset, ..Default::default() }]);
        }
        let cache = self.context.manager.cache.borrow();
        let cached = cache.starting_at(self.context.group, first).take_while(|entry| entry.index <= limit);
        let cached: Vec<_> = within(cached, self.context.settings().message_bytes).cloned().collect();
        match cached.is_empty() {
            false => Next::Entries(cached),
            true if repair.covers(first) => Next::Nothing,
            true => Next::OnDisk(first..limit + 1),
        }
    }

    /// Counts `entry` as applied, and tells whether it is new to the machine. `None` if it is not the next one.
    pub(super) fn take(&mut self, entry: &Entry) -> Option<bool> {
        if entry.index <= self.applied.index || entry.index > self.machine.index + 1 {
            return None;
        }
        let is_new = entry.index > self.machine.index;
        self.applied = entry.end();
        if is_new {
            self.machine = self.applied;
        }
        Some(is_new)
    }

    /// The machine is now at `machine`, and readers at `applied` if that is given.
    pub(super) fn move_to(&mut self, applied: Option<LogPosition>, machine: LogPosition) {
        (self.applied, self.machine) = (applied.unwrap_or(self.applied), machine);
    }
}
