//! Which of a leader's entries a follower takes. Those that it cannot take now are dropped: the leader finds the gap,
//! as after any lost message.

use weirline_store::Entry;

use super::context::Context;
use super::disk_health::DiskHealth;
use crate::entry::{self, cost_bytes};
use crate::ids::EntryId;

/// Whether Raft may see `entries`, which follow `previous`.
pub(super) fn can_take(context: &Context, disk: &mut DiskHealth, previous: EntryId, entries: &[Entry]) -> bool {
    let Context { group, manager, log, .. } = context;
    // Raft will refuse them, and tell the leader where to go on.
    if log.term(previous.index) != Some(previous.term) {
        return true;
    }
    let entries = &entries[entries.iter().take_while(|it| log.term(it.index) == Some(it.term)).count()..];
    let Some(first) = entries.first() else { return true };
    let (end, cache) = (log.end(), manager.cache.borrow());
    let replaced = cache.get(*group, first.index).map(|entry| entry.offset);
    let expected_offset = if first.index > end.index { Some(end.offset) } else { replaced };
    // Only a leader with a far larger window than ours, or a succession of leaders, can send this much.
    let is_flooded = cache.unsynced_bytes(*group) > 2 * manager.settings.window_bytes;
    if expected_offset.is_some_and(|offset| offset != first.offset) || is_flooded {
        return false;
    }
    // Raft's own entries are tiny and may use the reserve, so that a full disk stops no election.
    let proposed_bytes: usize = entries.iter().filter(|it| it.kind == entry::PROPOSED).map(cost_bytes).sum();
    proposed_bytes == 0 || disk.find_room(proposed_bytes)
}
