//! Which of a partition's events are in its runs and which on the disk, for retention, quotas and the trace index.

use weirline_archive::RunRef;
use weirline_control::{State, Topic};
use weirline_core::Core;
use weirline_record::Offset;
use weirline_replica::{Group, SegmentInfo};

use crate::replicas::{Replica, Replicas};

/// Sealing costs a run, so it is never done more often than this.
const SHORTEST_SEGMENT_MS: u64 = 1_000;

/// How long the open segment may hold events, for them to leave the disk about when they should.
pub(crate) fn seal_after_ms(topic: &Topic) -> Option<u64> {
    topic.settings.local_retention_ms.map(|limit_ms| (limit_ms / 4).max(SHORTEST_SEGMENT_MS))
}

/// All that a partition keeps, with each event counted once: its runs as sealed segments, then the rest of its log.
pub(crate) fn kept_segments(topic: &Topic, group: &Group) -> Vec<SegmentInfo> {
    let (partition, segments) = (topic.partitions.get(group.id().partition.0 as usize), group.segments());
    let Some(partition) = partition.filter(|it| !it.archive.entries().is_empty()) else { return segments };
    let archived = partition.archive.end().max(partition.floor);
    let as_segment = |entry: &RunRef| SegmentInfo {
        start_offset: entry.offsets.start,
        end_offset: entry.offsets.end,
        last_index: 0,
        bytes: entry.bytes,
        newest_ms: entry.newest_ms,
        sealed: true,
    };
    let rest = segments.into_iter().filter(|segment| segment.end_offset > archived || !segment.sealed);
    let rest = rest.map(|segment| SegmentInfo { bytes: bytes_from(&segment, archived), ..segment });
    partition.archive.reaching(partition.floor).iter().map(as_segment).chain(rest).collect()
}

/// About how much of a segment lies at `from` and beyond.
pub(crate) fn bytes_from(segment: &SegmentInfo, from: Offset) -> u64 {
    let (Offset(start), Offset(end)) = (segment.start_offset, segment.end_offset);
    if from.0 <= start {
        return segment.bytes;
    }
    (u128::from(segment.bytes) * u128::from(end.saturating_sub(from.0)) / u128::from((end - start).max(1))) as u64
}

/// What a partition counts for in its tenant's quota: its log, or where events are archived, their runs.
pub fn kept_bytes(topic: &Topic, group: &Group) -> u64 {
    match topic.settings.was_tiered {
        true => kept_segments(topic, group).iter().map(|segment| segment.bytes).sum(),
        false => {
            let partition = topic.partitions.get(group.id().partition.0 as usize);
            group.status().stored_bytes + partition.map_or(0, |partition| partition.compacted.bytes())
        }
    }
}

/// The first offset that a replica can read. Retention may have passed it, even to the middle of a batch.
pub(crate) fn first_stored(core: &Core, replica: &Replica) -> Offset {
    let first_run = |state: &State| {
        let partition = state.topics.partition(replica.id)?;
        let compacted = partition.compacted.runs_from(partition.floor).first().map(|run| run.offsets.start);
        compacted.or_else(|| Some(partition.archive.reaching(partition.floor).first()?.offsets.start))
    };
    let log_start = replica.group.start_offset();
    first_run(&core.view.state()).map_or(log_start, |first| first.min(log_start))
}

/// The end of the segments that have had their time on the disk. On a full disk all the sealed ones have.
pub(super) fn due_to_leave(replicas: &Replicas, replica: &Replica) -> Option<Offset> {
    let limit_ms = replicas.core.view.state().topics.get(replica.id.topic)?.settings.local_retention_ms?;
    let is_full = replica.group.is_disk_full() || !replicas.full_directories.borrow().is_empty();
    let now_ms = replicas.core.runtime.wall_ms();
    let is_due = |it: &SegmentInfo| it.sealed && (is_full || it.newest_ms.saturating_add(limit_ms) <= now_ms);
    replica.group.segments().into_iter().take_while(is_due).last().map(|segment| segment.end_offset)
}

/// Below this a replica's log may go, because the store has its events.
pub(crate) fn released(replicas: &Replicas, replica: &Replica) -> Offset {
    match replica.tiering.checked.get() {
        Offset(0) => Offset(0),
        checked => checked.min(due_to_leave(replicas, replica).unwrap_or_default()),
    }
}
