//! Retention of a dead-letter log: a record goes once no cursor points to it or to an earlier one.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use weirline_control::LogStart;
use weirline_core::Core;
use weirline_cursor_groups::{CursorGroups, release_letters};
use weirline_record::{Offset, SubscriptionId};
use weirline_replica::SegmentInfo;

use crate::replicas::Replica;

/// The wait between two looks doubles while they find the same, and a replay or a purge ends it.
const SHORTEST_WAIT: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_secs(8);

/// A segment that still has letters is sealed once about this much of it is unwanted.
const SEALED_FOR_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Default)]
struct Look {
    at: Duration,
    wait: Duration,
    /// The subscription's finished steps, and its number of subscribers.
    stamp: (u64, usize),
    end: Offset,
    needed: Offset,
}

#[derive(Default)]
pub(crate) struct Watch(Cell<Look>);

/// The start to ask for, at the log's leader.
pub(crate) async fn log_start(core: &Rc<Core>, replica: &Replica, subscription: SubscriptionId) -> Option<LogStart> {
    let (floor, stamp) = {
        let state = core.view.state();
        let found = state.delivery.subscription(subscription).filter(|_| !state.awaits_cursors())?;
        (state.topics.partition(replica.id)?.floor, (found.steps.finished(), found.subscribers.len()))
    };
    let (last, now, end) = (replica.letters.0.get(), core.runtime.now(), replica.group.end_offset());
    if floor >= end || (stamp == last.stamp && now < last.at + last.wait) {
        return None;
    }
    replica.needs.refresh(core).await.ok()?;
    // The pointers to the records since the last look may still be on their way.
    let needed = replica.needs.first(&core.view.state()).unwrap_or(end).min(last.end);
    // On a mirror they are, for every record that the source still has.
    let needed = core.view.state().links.kept_from(replica.id).map_or(needed, |kept| kept.min(needed));
    let is_same = (stamp, end, needed) == (last.stamp, last.end, last.needed);
    let wait = if is_same { LONGEST_WAIT.min(last.wait * 2) } else { SHORTEST_WAIT };
    replica.letters.0.set(Look { at: now, wait, stamp, end, needed });
    if needed <= floor {
        return None;
    }
    let offset = release_letters(&CursorGroups::new(core), subscription, needed).await.ok()?;
    Some(LogStart { group: replica.id, offset, seen: None }).filter(|start| start.offset > floor)
}

/// Whether a replica should seal its open segment, because the log starts within it or after it.
pub(crate) fn wants_seal(open: &SegmentInfo, floor: Offset) -> bool {
    let (unwanted, all) = (floor.0.saturating_sub(open.start_offset.0), open.end_offset.0 - open.start_offset.0);
    !open.sealed && unwanted > 0 && (unwanted >= all || open.bytes / all * unwanted >= SEALED_FOR_BYTES)
}
