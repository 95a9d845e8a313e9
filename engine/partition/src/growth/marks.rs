//! Ending a partition for its topic's old count.
//!
//! A leader's view of the control state may lag, so the pause is written into the log itself: a *mark*, which is an empty
//! batch without a producer, whose sequence names the attempt. No leader takes a batch after a mark, and no reader is
//! given one, before its view shows how that attempt ended.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use weirline_control::{Command, GrowthMark, GrowthStep};
use weirline_core::{Core, FIRST_CORE, Problem};
use weirline_record::{Batch, BatchBuilder, Offset, PartitionId, TopicId};
use weirline_replica::GroupId;
use weirline_store::Entry;

use crate::machine::NO_PRODUCER;
use crate::replicas::{Replica, Replicas};

/// Producers wait meanwhile, so it is short.
const INTERVAL: Duration = Duration::from_millis(2);

/// The marks in a replica's log.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Marks {
    /// With the log's end and time there.
    last: Option<(GrowthMark, Offset, u64)>,
    /// The last that has events after it.
    pub(crate) passed: Option<GrowthMark>,
}

impl Marks {
    #[inline]
    pub(crate) fn applied(&mut self, entry: &Entry, batch: &Batch) {
        if entry.events > 0 {
            self.passed = self.last.map(|(mark, ..)| mark);
        } else if is_mark(batch) {
            self.last = Some((GrowthMark(batch.sequence()), entry.offset, entry.timestamp_ms));
        }
    }
}

fn is_mark(batch: &Batch) -> bool {
    batch.count() == 0 && batch.producer() == NO_PRODUCER && batch.sequence() != 0
}

/// A publisher's batch, such that it cannot pass for a mark.
#[inline]
pub(crate) fn without_mark(batch: Batch) -> Batch {
    if is_mark(&batch) { batch.with_sequence(NO_PRODUCER, 0) } else { batch }
}

/// Whether a leader must take no batch just now.
#[inline]
pub(crate) fn is_paused(core: &Core, replica: &Replica) -> bool {
    let (state, last) = (core.view.state(), replica.machine.committed.borrow().growth.last);
    state.topics.growing(replica.id.topic).is_some()
        || last.is_some_and(|(mark, ..)| mark.is_open(&state, replica.id.topic))
}

pub(super) fn paused(core: &Core, group: GroupId) -> Problem {
    Problem::unavailable(format!("{} waits for its topic to be given more partitions", core.leaders.name_of(group)))
}

/// Ends with the pause, or at `deadline`.
pub(crate) async fn wait_out_pause(core: &Core, replica: &Replica, deadline: Duration) {
    if is_paused(core, replica) {
        let resumed = core.view.applied.until(|| !is_paused(core, replica));
        core.runtime.timeout(deadline.saturating_sub(core.runtime.now()), resumed).await;
    }
}

/// Ends once this core knows what became of the attempt at `mark`, which a log has gone past.
pub(crate) async fn await_outcome(core: &Core, group: GroupId, mark: Option<GrowthMark>) -> Result<(), Problem> {
    let is_known = || mark.is_none_or(|mark| !mark.is_open(&core.view.state(), group.topic));
    if is_known() {
        return Ok(());
    }
    let known = core.runtime.timeout(core.settings.timing.request_timeout(), core.view.applied.until(is_known));
    Box::pin(known).await.ok_or_else(|| Problem::unavailable("this node is behind the metadata log"))
}

pub(crate) fn start(core: &Rc<Core>, replicas: &Rc<Replicas>) {
    core.runtime.spawn(mark_and_report(core.clone(), replicas.clone()));
}

/// What one core has done for an attempt.
#[derive(Default)]
struct Attempt {
    /// The term in which each partition's mark was proposed.
    proposed: BTreeMap<PartitionId, u64>,
    /// How many partitions had been reported, and since when.
    progress: Option<(u32, Duration)>,
}

impl Attempt {
    fn next_step(&mut self, replicas: &Replicas, topic: TopicId, mark: GrowthMark) -> Option<GrowthStep> {
        let core = &replicas.core;
        let (reported, awaited) = {
            let state = core.view.state();
            let growing = state.topics.growing(topic).filter(|growing| growing.mark == mark)?;
            let awaited = state.topics.get(topic)?.groups().filter(|it| !growing.ends.contains_key(&it.partition));
            let held = awaited.filter(|group| replicas.held.borrow().contains_key(group));
            (growing.ends.len() as u32, Vec::from_iter(held))
        };
        let (mut ends, mut at_ms) = (Vec::new(), core.runtime.wall_ms());
        for replica in awaited.into_iter().filter_map(|group| replicas.led_and_current(group).ok()) {
            let (partition, term) = (replica.id.partition, replica.group.term());
            let last = replica.machine.committed.borrow().growth.last;
            if let Some((_, end, marked_ms)) = last.filter(|(last, ..)| *last == mark) {
                ends.push((partition, end, term));
                at_ms = at_ms.max(marked_ms);
            } else if self.proposed.get(&partition) != Some(&term)
                && replica.group.propose(BatchBuilder::new().finish(NO_PRODUCER, mark.0).into_bytes(), 0).is_ok()
            {
                self.proposed.insert(partition, term);
            }
        }
        if !ends.is_empty() {
            return Some(GrowthStep::Report { leader: core.address.node, ends, at_ms });
        }
        let now = core.runtime.now();
        self.progress = self.progress.filter(|&(before, _)| before == reported).or(Some((reported, now)));
        // In time for the publishes that wait to be stored after all.
        let patience = core.settings.timing.request_timeout() / 2;
        let is_stuck = self.progress.is_some_and(|(_, since)| now >= since + patience);
        (is_stuck && core.address.core == FIRST_CORE).then_some(GrowthStep::Cancel { reported })
    }
}

async fn mark_and_report(core: Rc<Core>, replicas: Rc<Replicas>) {
    let under_way = || Vec::from_iter(core.view.state().topics.all_growing().map(|(topic, it)| (topic, it.mark)));
    let mut attempts: BTreeMap<(TopicId, GrowthMark), Attempt> = BTreeMap::new();
    while !core.presence.is_leaving() {
        core.view.applied.until(|| core.view.state().topics.all_growing().next().is_some()).await;
        let present = under_way();
        attempts.retain(|attempt, _| present.contains(attempt));
        let mut pause = INTERVAL;
        for (topic, mark) in present {
            // A step that fails is found again.
            if let Some(step) = attempts.entry((topic, mark)).or_default().next_step(&replicas, topic, mark)
                && core.control.propose(Command::Grow { topic, mark, step }).await.is_err()
            {
                pause = core.settings.timing.heartbeat();
            }
        }
        core.runtime.sleep(pause).await;
    }
}
