//! The kinds of entry in a group's log, and what an entry costs.

use weirline_store::Entry;

/// Given to [`crate::Group::propose`], and to the machine when it is committed.
pub(crate) const PROPOSED: u8 = 0;
/// A leader's first entry. It has no data.
pub(crate) const ELECTED: u8 = 1;
/// The group's whole membership from here on.
pub(crate) const MEMBERS: u8 = 2;

/// What an entry costs beside its data, so that a flood of empty ones still meets every limit.
const OVERHEAD_BYTES: usize = 128;

pub(crate) fn cost_bytes(entry: &Entry) -> usize {
    entry.data.len() + OVERHEAD_BYTES
}

/// Whether the data still has the checksum that its producer gave it, if that is known.
pub(crate) fn is_intact(entry: &Entry) -> bool {
    entry.checksum.is_none_or(|checksum| crc32fast::hash(&entry.data) == checksum)
}
