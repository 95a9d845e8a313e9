//! The log as Raft sees it. Raft asks without waiting, so only memory answers; it never gets an error that it
//! would turn into a panic.

use std::rc::Rc;

use raft::eraftpb::{self, EntryType, Snapshot};
use raft::{GetEntriesContext, RaftState, StorageError};
use weirline_store::{Entry, Log};

use crate::cache::within;
use crate::entry;
use crate::hub::Hub;
use crate::ids::GroupId;

pub(crate) struct Storage {
    pub hub: Rc<Hub>,
    pub group: GroupId,
    pub log: Log,
    pub initial: RaftState,
    /// Entries just read from disk for a lagging follower. They are here only while Raft sends them.
    pub staged: Vec<Entry>,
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
        let cache = self.hub.cache.borrow();
        let wanted = |entry: &&Entry| entry.index < high;
        let mut cached = cache.starting_at(self.group, low).take_while(wanted).peekable();
        if !context.can_async() {
            // Raft is looking for a change of members that should hold back a campaign. Unless memory rules one
            // out, it is shown one: that only delays the campaign until these entries are applied.
            let may_change = cached.peek().is_none() || cached.any(|entry| entry.kind == entry::MEMBERS);
            let change = eraftpb::Entry { entry_type: EntryType::EntryConfChangeV2, ..Default::default() };
            return Ok(may_change.then_some(change).into_iter().collect());
        }
        let max_bytes = max_size.into().map_or(usize::MAX, |bytes| bytes as usize);
        if cached.peek().is_some() {
            Ok(within(cached, max_bytes).map(entry::to_raft).collect())
        } else if self.staged.first().is_some_and(|first| first.index == low) {
            Ok(self.staged.iter().take_while(wanted).map(entry::to_raft).collect())
        } else {
            Err(StorageError::LogTemporarilyUnavailable.into())
        }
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
