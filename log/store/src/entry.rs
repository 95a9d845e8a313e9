//! What a log holds. As in Raft, an index and a term name one entry, with one history before it, for ever.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirline_record::Offset;

/// The most bytes of data in one entry.
pub const MAX_ENTRY_BYTES: usize = 48 << 20;

/// From this size an entry's data starts on a block in its segment. If it does in memory too, as that of a
/// [`crate::Buffer`] does, it is written without a copy.
pub const ALIGNED_ENTRY_BYTES: usize = 32 << 10;

/// One Raft entry. Two are equal whether or not their checksums are known.
#[derive(Clone, Debug, Default, Eq)]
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
    /// The CRC-32 of `data`, if it is known. The log stores it unchecked, so a wrong one reads back as damage.
    pub checksum: Option<u32>,
}

impl PartialEq for Entry {
    fn eq(&self, other: &Entry) -> bool {
        let fields = |it: &Entry| (it.index, it.term, it.kind, it.offset, it.events, it.timestamp_ms);
        fields(self) == fields(other) && self.data == other.data
    }
}

impl Entry {
    /// The kind of an entry that an offline repair gave up. It has no data, but its `events` still count, so that the
    /// surviving events keep their offsets.
    pub const LOST: u8 = u8::MAX;

    /// The CRC-32 of the data, which is summed only if it is not known.
    pub(crate) fn checksum(&self) -> u32 {
        self.checksum.unwrap_or_else(|| crc32fast::hash(&self.data))
    }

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
