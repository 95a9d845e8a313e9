//! Retention of a partition that has runs: it has `expire_keys`, or is no longer compacted.

use std::time::Duration;

use weirline_control::Topic;
use weirline_core::Core;
use weirline_record::Offset;
use weirline_replica::SegmentInfo;

use super::{list_of, runs};
use crate::replicas::Replica;

const LONGEST_REST_MS: u64 = 60_000;

/// What retention may delete, as sealed segments: the runs, and then the rest of the log.
pub(crate) async fn expirable(core: &Core, replica: &Replica, topic: &Topic) -> Vec<SegmentInfo> {
    if topic.settings.keeps_keys() {
        return Vec::new();
    }
    let (list, floor) = (list_of(core, replica.id), replica.start_offset(core));
    let sealed = |start_offset: Offset, end_offset: Offset, bytes: u64, newest_ms: u64| SegmentInfo {
        start_offset,
        end_offset,
        last_index: 0,
        bytes,
        newest_ms,
        sealed: true,
    };
    // Each pass adds new events to the last run, so a run's age does not tell when its first events are due.
    let (look_at, mut expired_below) = (&replica.compaction.next_expiry, floor);
    if let Some(retention_ms) = topic.settings.retention_ms
        && floor < list.end
        && core.runtime.now() >= look_at.get()
    {
        look_at.set(core.runtime.now() + Duration::from_millis((retention_ms / 4).min(LONGEST_REST_MS)));
        let young = runs::offset_at_time(core, replica, core.runtime.wall_ms().saturating_sub(retention_ms) + 1).await;
        expired_below = young.map_or(floor, |young| young.unwrap_or(list.end).clamp(floor, list.end));
    }
    let expired = (expired_below > floor).then(|| sealed(floor, expired_below, 0, 0));
    let runs = list.runs_from(expired_below).iter();
    let runs = runs.map(|run| sealed(run.offsets.start, run.offsets.end, run.bytes, run.newest_ms));
    let rest = replica.group.segments().into_iter().filter(|segment| segment.end_offset > list.end || !segment.sealed);
    expired.into_iter().chain(runs).chain(rest).collect()
}
