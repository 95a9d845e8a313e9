//! The log as Raft sees it. Raft asks without waiting, so only memory answers; it never gets an error that it
//! would turn into a panic.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use raft::eraftpb::{self, EntryType, Snapshot};
use raft::{GetEntriesContext, RaftState, StorageError};
use weirline_store::Log;

use crate::cache::TailCache;
use crate::entry;
use crate::ids::GroupId;

pub(crate) struct Storage {
    cache: Rc<RefCell<TailCache>>,
    group: GroupId,
    pub(super) log: Log,
    pub(super) initial: RaftState,
    /// What the next message to a follower carries. Raft cannot say whom it asks for, and so whose credit it would
    /// spend: what it sends of its own accord is empty, and only finds out what the follower holds.
    pub(super) staged: Cell<Vec<eraftpb::Entry>>,
}

impl Storage {
    pub fn new(cache: Rc<RefCell<TailCache>>, group: GroupId, log: Log) -> Storage {
        Storage { cache, group, log, initial: RaftState::default(), staged: Cell::default() }
    }
}

impl raft::Storage for Storage {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(self.initial.clone())
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_size: impl Into<Option<u64>>,
        context: GetEntriesContext,
    ) -> raft::Result<Vec<eraftpb::Entry>> {
        if context.can_async() {
            let staged = self.staged.take();
            assert!(staged.first().is_none_or(|first| first.index == low), "a follower is sent what it needs next");
            return Ok(staged);
        }
        if max_size.into().is_some() {
            // Raft wants the committed entries for a ready, and cannot wait for those on disk. The driver reads them
            // itself and needs only the last index, so one empty entry stands for all.
            return Ok(vec![eraftpb::Entry { index: high - 1, ..Default::default() }]);
        }
        // Raft is looking for a change of members that should hold back a campaign. Unless memory rules one out, it is
        // shown one: that only delays the campaign until these entries are applied.
        let cache = self.cache.borrow();
        let mut cached = cache.starting_at(self.group, low).take_while(|entry| entry.index < high).peekable();
        let may_change = cached.peek().is_none() || cached.any(|entry| entry.kind == entry::MEMBERS);
        let change = eraftpb::Entry { entry_type: EntryType::EntryConfChangeV2, ..Default::default() };
        Ok(may_change.then_some(change).into_iter().collect())
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        self.log.term(index).ok_or(StorageError::Compacted.into())
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.log.first_index())
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.log.last_index())
    }

    /// The leader offers snapshots itself, and the follower fetches their content piece by piece.
    fn snapshot(&self, _request_index: u64, _to: u64) -> raft::Result<Snapshot> {
        Err(StorageError::SnapshotTemporarilyUnavailable.into())
    }
}
