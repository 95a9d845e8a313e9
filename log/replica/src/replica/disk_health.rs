//! Whether the disk is full or hangs, and looking again until it has room.

use std::rc::Rc;

use super::context::Context;

/// A flush that takes this many election timeouts is more than load.
const HUNG_ELECTION_TIMEOUTS: u32 = 15;

pub(crate) struct DiskHealth {
    context: Rc<Context>,
    /// For how long the flush in progress has run.
    flush_ticks: u32,
    /// The last flush found no room.
    blocked: bool,
    /// The size of an entry that was refused for lack of room.
    wanted_bytes: Option<usize>,
}

impl DiskHealth {
    pub(super) fn new(context: Rc<Context>) -> DiskHealth {
        DiskHealth { context, flush_ticks: 0, blocked: false, wanted_bytes: None }
    }

    pub fn is_full(&self) -> bool {
        self.blocked || self.wanted_bytes.is_some()
    }

    pub fn is_hung(&self) -> bool {
        self.flush_ticks > HUNG_ELECTION_TIMEOUTS * self.context.settings().election_ticks
    }

    pub fn note_flush_ended(&mut self, found_no_room: bool) {
        (self.flush_ticks, self.blocked) = (0, found_no_room);
    }

    /// Whether the log takes `bytes` more. If not, the replica looks for room until it does.
    pub fn find_room(&mut self, bytes: usize) -> bool {
        let has_room = !self.blocked && self.context.log.has_room(bytes);
        if !has_room && self.wanted_bytes.replace(bytes).is_none() {
            self.context.signals.upkeep.raise();
        }
        has_room
    }

    /// The room to ask the disk for, if there is still too little.
    pub fn wanted_room(&mut self) -> Option<usize> {
        self.wanted_bytes.take_if(|bytes| self.context.log.has_room(*bytes));
        self.wanted_bytes
    }

    pub fn tick(&mut self, beat: bool, is_flushing: bool) {
        if is_flushing {
            self.flush_ticks = self.flush_ticks.saturating_add(1);
        }
        if beat && self.blocked {
            self.context.signals.writer.raise();
        }
        if beat && (self.wanted_bytes.is_some() || self.context.log.needs_upkeep()) {
            self.context.signals.upkeep.raise();
        }
    }
}
