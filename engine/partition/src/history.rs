//! The one way to read a replica: its log, and below the log's start, its runs.

use weirline_control::TopicKind;
use weirline_core::{Core, Problem};
use weirline_record::Offset;
use weirline_replica::ReadError;
use weirline_store::Entry;

use crate::replicas::{Replica, Replicas};
use crate::{compaction, tiering};

/// Entries that follow one another, from the one that holds `from`: at least one, unless `from` is at the end. One
/// without data stands for offsets whose events are gone. One that counts more events than its batch has ends in a hole
/// that compaction has made. It may give events that retention has just passed.
pub(crate) async fn read(
    replicas: &Replicas,
    replica: &Replica,
    from: Offset,
    max_bytes: usize,
) -> Result<Vec<Entry>, Problem> {
    if is_compacted(&replicas.core, replica, from) {
        return Box::pin(compaction::read(&replicas.core, replica, from, max_bytes)).await;
    }
    match replica.group.read(from, max_bytes).await {
        Err(ReadError::BelowStart(log_start)) if log_start > from => {
            Box::pin(read_below(replicas, replica, from, log_start, max_bytes)).await
        }
        other => other.map_err(|error| replica.unreadable(&replicas.core, &error)),
    }
}

/// Then only the runs count, though the log may still have the offset.
fn is_compacted(core: &Core, replica: &Replica, offset: Offset) -> bool {
    core.view.state().topics.partition(replica.id).is_some_and(|partition| offset < partition.compacted.end)
}

async fn read_below(
    replicas: &Replicas,
    replica: &Replica,
    from: Offset,
    log_start: Offset,
    max_bytes: usize,
) -> Result<Vec<Entry>, Problem> {
    learn_of(&replicas.core, replica, log_start).await?;
    if is_compacted(&replicas.core, replica, from) {
        return compaction::read(&replicas.core, replica, from, max_bytes).await;
    }
    let entries = tiering::read(&replicas.archive, replica, from, max_bytes).await?;
    Ok(if entries.is_empty() { vec![tiering::without_events(from..log_start)] } else { entries })
}

/// The first offset that was stored at or after `time_ms`, or else the end. Retention may have passed it.
pub(crate) async fn offset_at_time(replicas: &Replicas, replica: &Replica, time_ms: u64) -> Result<Offset, Problem> {
    let core = &replicas.core;
    let in_log = replica.group.offset_at_time(time_ms).await.map_err(|error| replica.unreadable(core, &error))?;
    let log_start = replica.group.start_offset();
    learn_of(core, replica, log_start).await?;
    if is_compacted(core, replica, Offset(0)) {
        let end = compaction::list_of(core, replica.id).end;
        return Ok(Box::pin(compaction::offset_at_time(core, replica, time_ms)).await?.unwrap_or(in_log.max(end)));
    }
    let in_runs = Box::pin(tiering::offset_at_time(&replicas.archive, replica, time_ms, log_start, in_log)).await?;
    Ok(in_runs.map_or(in_log, |offset| offset.min(in_log)))
}

/// A replica may have been given its log by a leader that had heard more from the control group. So before offsets
/// below `end` are taken for gone, this core hears it too.
async fn learn_of(core: &Core, replica: &Replica, end: Offset) -> Result<(), Problem> {
    let known = {
        let state = core.view.state();
        let has_events = state.topics.get(replica.id.topic).is_some_and(|topic| topic.kind == TopicKind::Events);
        state
            .topics
            .partition(replica.id)
            .filter(|_| has_events)
            .map(|it| it.floor.max(it.archive.end()).max(it.compacted.end))
    };
    if known.is_some_and(|known| known < end) { Box::pin(core.control.catch_up()).await } else { Ok(()) }
}
