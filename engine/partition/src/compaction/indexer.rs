//! One task a core keeps the key indexes up with their logs, and writes their keys out. Only it moves an index's end.

use std::rc::Rc;
use std::time::Duration;

use weirline_core::Problem;
use weirline_record::Offset;

use super::merge::{self, Merge};
use super::table::{Latest, Table};
use super::{await_enlisted, is_held, list_of};
use crate::history;
use crate::replicas::{Replica, Replicas};

const IDLE: Duration = Duration::from_millis(200);
const RETRY_DELAY: Duration = Duration::from_millis(500);
const READ_BYTES: usize = 1 << 20;
/// The most log that a start reads again for one replica.
const UNFILED_BYTES: usize = 32 << 20;
const MERGES_AT_ONCE: usize = 4;

/// A core holds about `most_keys` in memory, and one replica half as many.
pub(super) async fn keep(replicas: Rc<Replicas>, most_keys: usize) {
    let core = &replicas.core;
    while let Some(enlisted) = await_enlisted(&replicas).await {
        let (woken, mut is_behind) = (replicas.compactions.wake.listen(), false);
        let recent = |replica: &Rc<Replica>| replica.compaction.index.recent_keys();
        let mut keys: usize = enlisted.iter().map(recent).sum();
        for replica in &enlisted {
            let (index, before) = (&replica.compaction.index, recent(replica));
            let is_on = core.view.state().topics.get(replica.id.topic).is_some_and(|topic| topic.settings.compact);
            if !is_on {
                index.clear();
            } else if core.runtime.now() >= index.retry_at.get() {
                let share = if keys >= most_keys { keys / enlisted.len() } else { most_keys / 2 };
                match step(&replicas, replica, share.max(1)).await {
                    Ok(has_more) => is_behind |= has_more,
                    Err(problem) => put_off(&replicas, replica, &problem),
                }
                index.progress.notify();
                start_merge(&replicas, replica);
            }
            index.delete_retired(&*core.disk).await;
            keys = keys + recent(replica) - before;
        }
        drop(enlisted);
        core.runtime.yield_now().await;
        if !is_behind {
            core.runtime.timeout(IDLE * replicas.slowdown(), woken).await;
        }
    }
}

/// Only the first of several failures in a row is logged.
fn put_off(replicas: &Replicas, replica: &Replica, cause: &dyn std::fmt::Display) {
    let now = replicas.core.runtime.now();
    let before = replica.compaction.index.retry_at.replace(now + RETRY_DELAY);
    if (before.is_zero() || now > before + 20 * RETRY_DELAY) && is_held(replicas, replica) {
        tracing::warn!("the key index of {} waits: {cause}", replicas.core.leaders.name_of(replica.id));
    }
}

/// Writes the keys in memory out if there are `most_keys`, and reads on. Says whether there is more to read.
async fn step(replicas: &Replicas, replica: &Replica, most_keys: usize) -> Result<bool, Problem> {
    let index = &replica.compaction.index;
    if let Some(table) = index.rewind(|table| table.is_damaged.get()) {
        tracing::warn!("{} cannot be read, and is made anew from the events", table.path.display());
    }
    let mut unwritten = None;
    if index.recent_keys() >= most_keys || index.unfiled_bytes() >= UNFILED_BYTES {
        let (offsets, keys) = index.unfiled();
        match merge::write(replicas, replica, offsets, keys, |_| true).await {
            Ok(table) => index.file(table),
            Err(error) => unwritten = Some(Problem::unavailable(format!("it cannot be written: {error}"))),
        }
    }
    index.skip_to(replica.start_offset(&replicas.core).min(replica.group.end_offset()));
    // A full disk takes no more events, and the last ones that it took should still be found.
    if index.end() < replica.group.end_offset() && (unwritten.is_none() || index.recent_keys() < 2 * most_keys) {
        history::read(replicas, replica, index.end(), READ_BYTES).await?.iter().for_each(|entry| index.add(entry));
    }
    unwritten.map_or(Ok(index.end() < replica.group.end_offset()), Err)
}

fn start_merge(replicas: &Rc<Replicas>, replica: &Rc<Replica>) {
    let merges = &replicas.compactions.merges;
    if merges.get() < MERGES_AT_ONCE
        && let Some(inputs) = replica.compaction.index.begin_merge()
    {
        merges.update(|merges| merges + 1);
        replicas.core.runtime.spawn(merge_tables(replicas.clone(), replica.clone(), inputs));
    }
}

async fn merge_tables(replicas: Rc<Replicas>, replica: Rc<Replica>, inputs: Vec<Rc<Table>>) {
    let offsets = inputs[0].offsets.start..inputs[inputs.len() - 1].offsets.end;
    // Without a dropped deletion, an older table's word on its key would count again.
    let cleared_below = match offsets.start {
        Offset(0) => list_of(&replicas.core, replica.id).cleared_below,
        _ => Offset(0),
    };
    let start = replica.start_offset(&replicas.core);
    let keeps = |key: &Latest| key.offset >= start && (!key.is_deletion || key.offset >= cleared_below);
    let merged = merge::write(&replicas, &replica, offsets, Merge::new(inputs.clone(), Vec::new()), keeps).await;
    if let Err(error) = &merged {
        tracing::debug!(%error, "tables of a key index cannot be merged for now");
        replicas.core.runtime.sleep(20 * RETRY_DELAY).await;
    }
    replica.compaction.index.end_merge(&inputs, merged.ok());
    replicas.compactions.merges.update(|merges| merges - 1);
}

/// Ends once the index covers `end`. It does so until the caller's next `await`.
pub(super) async fn reach(replicas: &Replicas, replica: &Replica, end: Offset, limit: Duration) -> Result<(), Problem> {
    let index = &replica.compaction.index;
    if index.end() < end {
        replicas.compactions.enlist(replica.id);
        replicas.compactions.wake.notify();
    }
    replicas.core.runtime.timeout(limit, index.progress.until(|| index.end() >= end)).await.ok_or_else(|| {
        let name = replicas.core.leaders.name_of(replica.id);
        Problem::unavailable(format!("the key index of {name} has reached offset {} of {end}", index.end()))
    })
}
