//! The kinds of entry in a group's log, and an entry's form while Raft holds it.

use bytes::{Buf, BufMut, Bytes};
use raft::eraftpb::{self, EntryType};
use weirline_record::Offset;
use weirline_store::Entry;

/// Given to [`crate::Group::propose`], and to the machine when it is committed.
pub(crate) const PROPOSED: u8 = 0;
/// A leader's first entry. It has no data.
pub(crate) const ELECTED: u8 = 1;
/// The group's whole membership from here on.
pub(crate) const MEMBERS: u8 = 2;

const STAMP_BYTES: usize = 21;
/// What an entry costs beside its data, so that a flood of empty ones still meets every limit.
const OVERHEAD_BYTES: usize = 128;

pub(crate) fn cost_bytes(entry: &Entry) -> usize {
    entry.data.len() + OVERHEAD_BYTES
}

/// The fields that Raft has no place for. They ride in its `context`.
pub(crate) fn stamp(kind: u8, offset: Offset, events: u32, timestamp_ms: u64) -> Bytes {
    let mut stamp = Vec::with_capacity(STAMP_BYTES);
    stamp.put_u8(kind);
    stamp.put_u64_le(offset.0);
    stamp.put_u32_le(events);
    stamp.put_u64_le(timestamp_ms);
    stamp.into()
}

pub(crate) fn to_raft(entry: &Entry) -> eraftpb::Entry {
    eraftpb::Entry {
        entry_type: if entry.kind == MEMBERS { EntryType::EntryConfChangeV2 } else { EntryType::EntryNormal },
        index: entry.index,
        term: entry.term,
        data: entry.data.clone(),
        context: stamp(entry.kind, entry.offset, entry.events, entry.timestamp_ms),
        ..Default::default()
    }
}

pub(crate) fn from_raft(entry: &eraftpb::Entry) -> Entry {
    let mut stamp = &entry.context[..];
    assert_eq!(stamp.len(), STAMP_BYTES, "an entry is stamped before it leaves Raft");
    let (kind, offset, events, timestamp_ms) =
        (stamp.get_u8(), Offset(stamp.get_u64_le()), stamp.get_u32_le(), stamp.get_u64_le());
    Entry { index: entry.index, term: entry.term, kind, offset, events, timestamp_ms, data: entry.data.clone() }
}
