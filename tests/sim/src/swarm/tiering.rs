//! Tiered topics in a run: which seeds have them, and what the store must hold once the faults have ended.

use std::time::Duration;

use fastrand::Rng;
use weirline_control::DEFAULT_TENANT;
use weirline_record::Offset;

use super::plan::{Plan, one_in, pick};
use super::stage::{Stage, found, topic_name};
use crate::archive::audit;
use crate::history::Place;

/// A listing that is never answered takes 100 s, and the last sweep for a late write comes two minutes after it.
pub(super) const BOUND: Duration = Duration::from_secs(280);

/// With numbers of its own, so that the rest of a seed's plan is the same with tiering and without.
pub(super) fn draw(plan: &mut Plan) {
    let random = &mut Rng::with_seed(plan.seed ^ u64::from_le_bytes(*b"tiering!")).fork();
    if one_in(random, 3) {
        plan.store_faults = pick(random, &[0.0, 0.02, 0.1]);
        for topic in &mut plan.topics {
            topic.local_retention_ms = Some(pick(random, &[0, 0, 1_500]));
        }
    }
}

/// Reads the runs into the history, where they must agree with all else that was seen, once they have every event.
pub(super) fn read_archive(stage: &Stage) -> Result<(), String> {
    let nodes = stage.cluster.nodes();
    let brokers = nodes.iter().filter_map(|node| node.broker(0));
    let broker = brokers.max_by_key(|broker| broker.inspect().metadata().applied_index).ok_or("no node is up")?;
    let state = broker.inspect().metadata();
    let mut archived = audit(&state, &stage.archive)?;
    let mut reads = Vec::new();
    for (topic, _) in stage.plan.topics.iter().enumerate().filter(|(_, plan)| plan.local_retention_ms.is_some()) {
        let named = state.topics.named(DEFAULT_TENANT, &topic_name(topic)).ok_or("a topic is missing")?;
        for (group, kept) in named.groups().zip(&named.partitions) {
            let partition = group.partition.0;
            let (reached, end) =
                (kept.archive.end().max(kept.floor), stage.history.borrow().scanned_end(topic, partition));
            if reached < Offset(end) {
                return Err(format!("{group} is archived up to {reached}, and not {end}"));
            }
            for stored in archived.remove(&group).unwrap_or_default() {
                let mut places = (stored.offset.0..).map(|offset| Place { topic, partition, offset });
                for block in stored.batch.blocks() {
                    let events = block.open().map_err(|error| format!("{group}: {error}"))?;
                    reads.extend(events.iter().zip(&mut places).map(|(event, place)| (place, found(event))));
                }
            }
        }
    }
    if stage.archive.counts().overwrites > 0 {
        stage.fail("an object of the archive was overwritten".to_owned());
    }
    *stage.tally.borrow_mut().entry("events archived".to_owned()).or_default() += reads.len() as u64;
    stage.history.borrow_mut().reads.extend(reads);
    Ok(())
}
