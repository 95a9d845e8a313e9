//! Retention by age and by size.
//!
//! A partition's leader asks its cursor group what is still needed, and the control group to raise the log's start as far
//! as that, or further if the topic chose `drop_oldest`. Each replica deletes only below a start that has committed.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use weirline_control::{Command, LogStart, OnFull, SYSTEM_TENANT, Topic, TopicKind};
use weirline_core::Core;
use weirline_record::Offset;
use weirline_replica::SegmentInfo;

use crate::replicas::{Replica, Replicas};
use crate::{compaction, letter_retention, room, tiering};

const INTERVAL: Duration = Duration::from_millis(500);
/// Only whole segments are deleted, so the open one is sealed at this fraction of a limit.
const SEGMENTS_A_LIMIT: u64 = 4;
const ASKED_AT_ONCE: usize = 256;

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
        let open = replicas.all_open();
        let starts = stream::iter(&open).map(|replica| tend(&core, replica)).buffer_unordered(ASKED_AT_ONCE);
        let starts: Vec<LogStart> = starts.filter_map(std::future::ready).collect().await;
        if !starts.is_empty() {
            // If it fails, the next round asks again.
            let _ = core.control.propose(Command::RaiseLogStarts(starts)).await;
        }
        for replica in open {
            let topic = core.view.state().topics.get(replica.id.topic).cloned();
            if topic.as_ref().is_some_and(|topic| topic.settings.was_compact) {
                replicas.compactions.enlist(replica.id);
            }
            let partition = topic.as_ref().and_then(|topic| topic.partitions.get(replica.id.partition.0 as usize));
            let floor = partition.map(|partition| partition.floor.max(partition.compacted.end));
            let has_schedule_log = partition.is_some_and(|partition| partition.schedule_log.is_some());
            drop(topic);
            let floor = floor.map(|floor| floor.max(tiering::released(&replicas, &replica)));
            // A publish whose events are all scheduled leaves an entry without events, and no start ever passes those.
            let is_empty = |it: &SegmentInfo| it.sealed && it.start_offset == it.end_offset;
            let starts_empty = has_schedule_log && replica.group.segments().first().is_some_and(is_empty);
            if let Some(floor) = floor.filter(|&floor| floor > replica.group.start_offset() || starts_empty) {
                let (start, since_ms) = (replica.group.start_offset(), replica.dedup_since_ms(&core));
                let needed = replica.machine.window.first_needed(start, since_ms);
                replica.group.drop_before(needed.map_or(floor, |needed| needed.min(floor))).await;
            }
        }
        core.runtime.timeout(INTERVAL * replicas.slowdown(), grown).await;
    }
}

/// Seals the open segment if that is due. A leader gives the start to ask for, if that is beyond the present one.
async fn tend(core: &Rc<Core>, replica: &Replica) -> Option<LogStart> {
    let topic = core.view.state().topics.get(replica.id.topic).cloned().filter(|it| it.kind != TopicKind::Cursors)?;
    let partition = topic.partitions.get(replica.id.partition.0 as usize)?;
    let (floor, unneeded) = (partition.floor, partition.floor.max(partition.compacted.end));
    let (segments, now_ms) = (replica.group.segments(), core.runtime.wall_ms());
    replica.machine.new_bytes.set(0);
    let wants_seal = |open: &SegmentInfo| match topic.kind {
        TopicKind::DeadLetters { .. } | TopicKind::Scheduled { .. } => letter_retention::wants_seal(open, floor),
        // Only a purge and compaction let go of events that are in the open segment.
        _ => (!open.sealed && unneeded > open.start_offset) || should_seal(&replica.limits, open, &topic, now_ms),
    };
    if segments.last().is_some_and(wants_seal) {
        replica.group.roll();
    }
    if replica.needs.is_awaited() {
        // So that no publish has to wait for it. If it fails, the first publish asks again.
        let _ = Box::pin(replica.needs.refresh(core)).await;
    }
    if !replica.group.is_ready_leader() {
        return None;
    }
    if let TopicKind::DeadLetters { subscription, .. } = topic.kind {
        return Box::pin(letter_retention::log_start(core, replica, subscription)).await;
    }
    if let TopicKind::Scheduled { .. } = topic.kind {
        return crate::schedule::log_start(replica, floor);
    }
    // Under a restore's hold nothing ages. Internal topics keep their size, since strangers add to the audit trail.
    let (limit_bytes, now_ms) = match core.view.state().holds_retention(topic.id) {
        true => (topic.bytes_for(replica.id.partition).filter(|_| topic.tenant == SYSTEM_TENANT), 0),
        false => (topic.bytes_for(replica.id.partition), now_ms),
    };
    let segments = if topic.settings.was_tiered { tiering::kept_segments(&topic, &replica.group) } else { segments };
    let segments = match topic.settings.was_compact {
        true => Box::pin(compaction::expirable(core, replica, &topic)).await,
        false => segments,
    };
    let sealed = Sealed { segments: &segments, committed: replica.group.end_offset() };
    let by_size = limit_bytes.and_then(|limit_bytes| sealed.beyond_size(limit_bytes));
    let wanted = sealed.beyond_age(topic.settings.retention_ms, now_ms).max(by_size).filter(|&wanted| wanted > floor);
    if wanted.is_some() || room::filled_below(&topic, &replica.group).is_some() {
        // Without an answer, an older one keeps no less.
        let _ = Box::pin(replica.needs.refresh(core)).await;
    }
    let (wanted, needed) = (wanted?, replica.needs.first(&core.view.state()));
    let forced = by_size
        .filter(|&by_size| topic.settings.on_full == OnFull::DropOldest && needed.is_some_and(|it| it < by_size));
    let start = match forced {
        Some(offset) => LogStart { group: replica.id, offset, seen: None },
        None => {
            let offset = sealed.ends().take_while(|&end| end <= needed.map_or(wanted, |it| it.min(wanted))).last()?;
            LogStart { group: replica.id, offset, seen: Some(replica.needs.seen()) }
        }
    };
    let offset = core.view.state().links.kept_from(replica.id).map_or(start.offset, |kept| kept.min(start.offset));
    Some(LogStart { offset, ..start }).filter(|start| start.offset > floor)
}

fn should_seal(watch: &Watch, open: &SegmentInfo, topic: &Topic, now_ms: u64) -> bool {
    if open.sealed || open.end_offset == open.start_offset {
        return false;
    }
    let seen = watch.open_since.get().filter(|&(start, _)| start == open.start_offset);
    // Another leader's clock may have been ahead, or this one may have stepped back.
    let since_ms = seen.map_or(open.newest_ms, |(_, since_ms)| since_ms).min(now_ms);
    watch.open_since.set(Some((open.start_offset, since_ms)));
    topic.settings.retention_ms.is_some_and(|limit| now_ms.saturating_sub(since_ms) >= limit / SEGMENTS_A_LIMIT)
        || tiering::seal_after_ms(topic).is_some_and(|limit| now_ms.saturating_sub(since_ms) >= limit)
        || topic.partition_bytes().is_some_and(|limit| open.bytes >= limit / SEGMENTS_A_LIMIT)
}

/// A partition's segments, of which the sealed and committed ones may go.
struct Sealed<'a> {
    segments: &'a [SegmentInfo],
    committed: Offset,
}

impl Sealed<'_> {
    fn candidates(&self) -> impl Iterator<Item = &SegmentInfo> {
        self.segments.iter().take_while(|segment| segment.sealed && segment.end_offset <= self.committed)
    }

    fn ends(&self) -> impl Iterator<Item = Offset> {
        self.candidates().map(|segment| segment.end_offset)
    }

    /// The end of those that are too old.
    fn beyond_age(&self, retention_ms: Option<u64>, now_ms: u64) -> Option<Offset> {
        let is_old =
            |segment: &&SegmentInfo| retention_ms.is_some_and(|ms| segment.newest_ms.saturating_add(ms) <= now_ms);
        self.candidates().take_while(is_old).last().map(|segment| segment.end_offset)
    }

    /// The end of those without which the log still has `limit_bytes`.
    fn beyond_size(&self, limit_bytes: u64) -> Option<Offset> {
        let mut left: u64 = self.segments.iter().map(|segment| segment.bytes).sum();
        let is_beyond = |segment: &&SegmentInfo| {
            left -= segment.bytes;
            left >= limit_bytes
        };
        self.candidates().take_while(is_beyond).last().map(|segment| segment.end_offset)
    }
}
