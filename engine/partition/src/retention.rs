//! Retention by age and by size.
//!
//! A partition's leader asks the metadata log to raise its floor, and the log stops it at the first unsettled event
//! unless the topic chose `drop_oldest`. Each replica deletes only below a floor that has committed.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use weirline_control::{Command, OnFull, SYSTEM_TENANT, Topic, TopicSettings};
use weirline_core::Core;
use weirline_record::Offset;
use weirline_replica::SegmentInfo;

use crate::replicas::Replicas;

const INTERVAL: Duration = Duration::from_millis(500);
/// Only whole segments are deleted, so the open one is sealed at this fraction of a limit.
const SEGMENTS_A_LIMIT: u64 = 4;

#[derive(Default)]
pub(crate) struct Watch {
    /// The open segment's first offset, and when it was first seen to hold events.
    open_since: Cell<Option<(Offset, u64)>>,
}

pub(crate) fn start(core: &Rc<Core>, replicas: &Rc<Replicas>) {
    core.runtime.spawn(retain(core.clone(), replicas.clone()));
}

async fn retain(core: Rc<Core>, replicas: Rc<Replicas>) {
    while !core.presence.is_leaving() {
        let grown = replicas.grown.listen();
        let (open, mut floors) = (replicas.all_open(), Vec::new());
        for replica in &open {
            let Some(topic) = core.view.state().topics.get(replica.id.topic).cloned() else { continue };
            let (segments, now_ms) = (replica.group.segments(), core.runtime.wall_ms());
            replica.machine.new_bytes.set(0);
            if segments.last().is_some_and(|open| should_seal(&replica.limits, open, &topic, now_ms)) {
                replica.group.roll();
            }
            if replica.group.is_ready_leader() {
                let Some(floor) = core.view.state().topics.partition(replica.id).map(|it| it.floor) else { continue };
                let sealed = Sealed { segments: &segments, committed: replica.group.end_offset() };
                // Under a restore's hold nothing ages. Internal topics keep their size, since strangers add to the audit trail.
                let (limit_bytes, now_ms) = match core.view.state().holds_retention(topic.id) {
                    true => (topic.partition_bytes().filter(|_| topic.tenant == SYSTEM_TENANT), 0),
                    false => (topic.partition_bytes(), now_ms),
                };
                let wanted =
                    sealed.floor(&topic.settings, limit_bytes, now_ms, || core.view.state().first_needed(replica.id));
                floors.extend(
                    wanted.filter(|&(wanted, _)| wanted > floor).map(|(wanted, force)| (replica.id, wanted, force)),
                );
            }
        }
        if !floors.is_empty() {
            // If it fails, the next round asks again.
            let _ = core.control.propose(Command::RaiseFloors(floors)).await;
        }
        for replica in open {
            let floor = core.view.state().topics.partition(replica.id).map(|partition| partition.floor);
            if let Some(floor) = floor.filter(|&floor| floor > replica.group.start_offset()) {
                let (start, since_ms) = (replica.group.start_offset(), replica.dedup_since_ms(&core));
                let needed = replica.machine.window.first_needed(start, since_ms);
                replica.group.drop_before(needed.map_or(floor, |needed| needed.min(floor))).await;
            }
        }
        core.runtime.timeout(INTERVAL * replicas.slowdown(), grown).await;
    }
}

fn should_seal(watch: &Watch, open: &SegmentInfo, topic: &Topic, now_ms: u64) -> bool {
    if open.sealed || open.end_offset == open.start_offset {
        return false;
    }
    let seen = watch.open_since.get().filter(|&(start, _)| start == open.start_offset);
    let since_ms = seen.map_or(open.newest_ms, |(_, since_ms)| since_ms);
    watch.open_since.set(Some((open.start_offset, since_ms)));
    topic.settings.retention_ms.is_some_and(|limit| now_ms.saturating_sub(since_ms) >= limit / SEGMENTS_A_LIMIT)
        || topic.partition_bytes().is_some_and(|limit| open.bytes >= limit / SEGMENTS_A_LIMIT)
}

/// A partition's segments, of which the sealed and committed ones may go.
struct Sealed<'a> {
    segments: &'a [SegmentInfo],
    committed: Offset,
}

impl Sealed<'_> {
    /// The floor to ask for, and whether it passes unsettled events.
    fn floor(
        &self,
        settings: &TopicSettings,
        limit_bytes: Option<u64>,
        now_ms: u64,
        first_needed: impl FnOnce() -> Option<Offset>,
    ) -> Option<(Offset, bool)> {
        let candidates =
            || self.segments.iter().take_while(|segment| segment.sealed && segment.end_offset <= self.committed);
        let is_old = |segment: &&SegmentInfo| {
            settings.retention_ms.is_some_and(|ms| segment.newest_ms.saturating_add(ms) <= now_ms)
        };
        let by_age = candidates().take_while(is_old).last().map(|segment| segment.end_offset);
        let by_size = limit_bytes.and_then(|limit| {
            let mut left: u64 = self.segments.iter().map(|segment| segment.bytes).sum();
            let is_beyond = |segment: &&SegmentInfo| {
                left -= segment.bytes;
                left >= limit
            };
            candidates().take_while(is_beyond).last().map(|segment| segment.end_offset)
        });
        let wanted = by_age.max(by_size)?;
        let Some(needed) = first_needed() else { return Some((wanted, false)) };
        let settled =
            candidates().map(|segment| segment.end_offset).take_while(|&end| end <= wanted.min(needed)).last();
        match by_size.filter(|&by_size| by_size > needed && settings.on_full == OnFull::DropOldest) {
            Some(forced) => Some((forced, true)),
            None => settled.map(|settled| (settled, false)),
        }
    }
}
