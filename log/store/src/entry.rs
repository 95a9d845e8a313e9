//! What a log holds. As in Raft, an index and a term name one entry, with one history before it, for ever.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirline_record::Offset;

/// The most bytes of data in one entry.
pub const MAX_ENTRY_BYTES: usize = 48 << 20;

/// One Raft entry.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Entry {
    /// From 1, without holes.
    pub index: u64,
    pub term: u64,
    /// The caller's own, apart from [`Entry::LOST`].
    pub kind: u8,
    /// The sum of all earlier entries' `events`.
    pub offset: Offset,
    pub events: u32,
    pub timestamp_ms: u64,
    pub data: Bytes,
}

impl Entry {
    /// The kind of an entry that an offline repair gave up. It has no data, but its `events` still count, so that the
    /// surviving events keep their offsets.
    pub const LOST: u8 = u8::MAX;

    /// The offset after this entry's events.
    pub fn end_offset(&self) -> Offset {
        self.offset + u64::from(self.events)
    }

    /// The place just after this entry.
    pub fn end(&self) -> LogPosition {
        LogPosition { index: self.index, term: self.term, offset: self.end_offset() }
    }
}

/// A place between two entries: the index and term of the one before, and the offset of the one after.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogPosition {
    pub index: u64,
    pub term: u64,
    pub offset: Offset,
}

/// What Raft must remember across a restart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HardState {
    pub term: u64,
    pub vote: u64,
    pub commit: u64,
}

/// The caller's state after it applied the entry at `index`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Checkpoint {
    pub index: u64,
    pub state: Bytes,
}
