//! When a leader makes a pass, and how far it goes. A core makes one at a time.
//!
//! A pass may rewrite all the runs, so it waits until the log has gained as much as they hold. Then what is rewritten
//! for each byte that is published does not depend on the number of keys. A partition that gains little is compacted at
//! a fixed, slow pace.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use weirline_control::{CompactionStep, Partition, Topic, may_compact};
use weirline_core::Problem;
use weirline_record::Offset;

use super::pass::{self, commit};
use super::{await_enlisted, indexer, is_held, list_of};
use crate::replicas::{Replica, Replicas};
use crate::tiering::bytes_from;
use crate::{Settings, history};

const INTERVAL: Duration = Duration::from_millis(250);
/// The wait after finding that a pass is due and cannot be made.
const HELD_DELAY: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_secs(3);
/// A pass that is not owed to the log's growth waits after the last, beyond the setting, by the size of the runs.
const IDLE_BYTES_PER_MS: u64 = 16;
const PROMPT_BYTES_PER_MS: u64 = 1_024;
/// Once nothing more is published, growth by one part in this many is a reason.
const QUIET_SHARE: u64 = 16;
/// Less growth than this is never a reason by itself.
const LEAST_GROWTH_BYTES: u64 = 1 << 20;

pub(super) struct Plan {
    pub(super) topic: Rc<Topic>,
    /// From the floor to where the pass ends. No cursor needs them.
    pub(super) offsets: Range<Offset>,
    /// The deletions below it have stayed long enough.
    pub(super) expired_below: Offset,
    /// The revision of the subscriptions that it holds for.
    pub(super) seen: u64,
}

impl Plan {
    pub(super) fn partition(&self, replica: &Replica) -> &Partition {
        &self.topic.partitions[replica.id.partition.0 as usize]
    }

    /// Ends a pass early whose result would be refused.
    pub(super) fn check(&self, replicas: &Replicas, replica: &Replica) -> Result<(), Problem> {
        let state = replicas.core.view.state();
        let is_needed =
            replica.needs.first(&state).is_some_and(|first| first.max(self.offsets.start) < self.offsets.end);
        #[cfg(feature = "planted-faults")]
        let is_needed = is_needed && !super::planted::COMPACT_UNSETTLED.get();
        match is_held(replicas, replica) && replica.group.is_ready_leader() && may_compact(&state, replica.id) {
            true if !is_needed => Ok(()),
            _ => Err(weirline_control::Refusal::Outdated.into()),
        }
    }
}

pub(super) async fn keep(replicas: Rc<Replicas>, settings: Settings) {
    let runtime = &replicas.core.runtime;
    while let Some(enlisted) = await_enlisted(&replicas).await {
        for replica in enlisted {
            if replica.group.is_ready_leader() && runtime.now() >= replica.compaction.next_look.get() {
                let delay = Box::pin(tend(&replicas, &replica, &settings)).await;
                replica.compaction.next_look.set(runtime.now() + delay * replicas.slowdown());
            }
        }
        runtime.sleep(INTERVAL * replicas.slowdown()).await;
    }
}

/// Gives the time until the next look.
async fn tend(replicas: &Replicas, replica: &Replica, settings: &Settings) -> Duration {
    let (core, list) = (&replicas.core, list_of(&replicas.core, replica.id));
    if list.runs.first().is_some_and(|run| run.offsets.end <= replica.start_offset(core)) {
        let _ = commit(core, replica, list.version, CompactionStep::Tidy).await;
        return HELD_DELAY;
    }
    let topic = core.view.state().topics.get(replica.id.topic).cloned();
    let Some(topic) = topic.filter(|_| may_compact(&core.view.state(), replica.id)) else { return Duration::ZERO };
    let rest_ms = settings.compaction_rest_ms.saturating_mul(replicas.slowdown().into());
    let end = replica.group.end_offset();
    if replica.compaction.grown.get().0 != end {
        replica.compaction.grown.set((end, core.runtime.now()));
    }
    if !is_due(replicas, replica, &topic, rest_ms, end) {
        return Duration::ZERO;
    }
    // An index that is being built is no failure.
    if indexer::reach(replicas, replica, end, HELD_DELAY).await.is_err() {
        return HELD_DELAY;
    }
    let plan = match make(replicas, replica, &topic, rest_ms).await {
        Ok(Some(plan)) => plan,
        Ok(None) => return HELD_DELAY,
        Err(problem) => {
            tracing::debug!(%problem, "a pass of compaction cannot begin");
            return RETRY_DELAY;
        }
    };
    replicas.compactions.is_in_pass.set(true);
    let outcome = pass::run(replicas, replica, &plan, settings.compaction_keys).await;
    replicas.compactions.is_in_pass.set(false);
    let Err(problem) = outcome else {
        return Duration::ZERO;
    };
    if plan.check(replicas, replica).is_ok() {
        replicas.compactions.failures.add(1);
        tracing::warn!("{} cannot be compacted for now: {problem}", core.leaders.name_of(replica.id));
    }
    RETRY_DELAY
}

/// About the bytes that the log has for `offsets`.
fn log_bytes(replica: &Replica, offsets: Range<Offset>) -> u64 {
    let share = |segment| bytes_from(&segment, offsets.start).saturating_sub(bytes_from(&segment, offsets.end));
    replica.group.segments().into_iter().map(share).sum()
}

/// Whether a pass that ends at `end` is worth its cost.
fn is_due(replicas: &Replicas, replica: &Replica, topic: &Topic, rest_ms: u64, end: Offset) -> bool {
    let list = list_of(&replicas.core, replica.id);
    let (core, retention_ms) = (&replicas.core, topic.settings.compaction.delete_retention_ms);
    let (now_ms, new) = (core.runtime.wall_ms(), list.end.max(replica.start_offset(core))..end);
    let (since_ms, run_bytes) =
        (now_ms.abs_diff(list.passed_ms), list.runs.iter().map(|it| it.plain_bytes).sum::<u64>());
    let has_rested = |bytes_per_ms: u64| since_ms >= rest_ms.saturating_add(run_bytes / bytes_per_ms);
    let owes_deletions = list.is_unfinished
        || list.asked > list.answered
        || list.expired_below(retention_ms, now_ms).is_some()
        || list.is_postdated(retention_ms, now_ms)
        || (!new.is_empty() && since_ms >= retention_ms);
    let least_bytes = run_bytes.max(LEAST_GROWTH_BYTES.min(core.settings.segment_bytes));
    let (grown_to, grown_at) = replica.compaction.grown.get();
    let is_quiet = end == grown_to && core.runtime.now() - grown_at >= Duration::from_millis(rest_ms);
    let wanted_bytes = if is_quiet && has_rested(PROMPT_BYTES_PER_MS) { run_bytes / QUIET_SHARE } else { least_bytes };
    (owes_deletions && has_rested(PROMPT_BYTES_PER_MS))
        || (!new.is_empty() && (has_rested(IDLE_BYTES_PER_MS) || log_bytes(replica, new) >= wanted_bytes))
}

/// `None` if too little is settled and old enough.
async fn make(replicas: &Replicas, replica: &Replica, topic: &Topic, rest_ms: u64) -> Result<Option<Plan>, Problem> {
    let core = &replicas.core;
    let mut end = match topic.settings.compaction.compact_after_ms {
        0 => replica.group.end_offset(),
        age_ms => {
            let young = replica.group.offset_at_time(core.runtime.wall_ms().saturating_sub(age_ms)).await;
            young.map_err(|error| replica.unreadable(core, &error))?
        }
    };
    replica.needs.refresh(core).await?;
    let (list, floor) = (list_of(core, replica.id), replica.start_offset(core));
    let (needed, seen) = (replica.needs.first(&core.view.state()).map(|first| first.max(floor)), replica.needs.seen());
    #[cfg(feature = "planted-faults")]
    let needed = needed.filter(|_| !super::planted::COMPACT_UNSETTLED.get());
    let least = list.end.max(floor);
    if needed.is_some_and(|needed| needed < least) || least > replica.group.end_offset() {
        return Ok(None);
    }
    end = needed.map_or(end, |needed| needed.min(end)).max(least);
    if !is_due(replicas, replica, topic, rest_ms, end) {
        return Ok(None);
    }
    // The log's first batch after the runs must be whole.
    if end > least && end < replica.group.end_offset() {
        let entries = history::read(replicas, replica, end, 1).await?;
        end = entries.first().map_or(least, |entry| entry.offset.clamp(least, end));
        if !is_due(replicas, replica, topic, rest_ms, end) {
            return Ok(None);
        }
    }
    // It must know every partition that had a key before these events were written.
    core.control.catch_up().await?;
    let topic = core.view.state().topics.get(topic.id).cloned().filter(|_| is_held(replicas, replica));
    let is_same = |topic: &Rc<Topic>| {
        topic.partitions.get(replica.id.partition.0 as usize).is_some_and(|it| it.compacted.version == list.version)
    };
    Ok(topic.filter(is_same).map(|topic| {
        let expired_below = list.expired_below(topic.settings.compaction.delete_retention_ms, core.runtime.wall_ms());
        Plan { topic, offsets: floor..end, expired_below: expired_below.unwrap_or_default(), seen }
    }))
}
