//! Watches each node apply the metadata log: records how the cursors move, and checks that the copies agree.

use std::collections::BTreeMap;
use std::rc::{Rc, Weak};

use weirline_control::{DEFAULT_TENANT, State, delivery};
use xxhash_rust::xxh3::xxh3_64;

use super::stage::{Audience, Stage, topic_name};
use crate::history::{Cursor, CursorSeen};
use crate::world::Node;

/// The copies are compared at one index in so many.
const COMPARED_EVERY: u64 = 16;

/// The newest metadata that any node has applied.
#[derive(Default)]
pub(super) struct Observed {
    index: u64,
    pub(super) cursors: BTreeMap<Cursor, CursorSeen>,
    /// Replayed dead letters that are not settled yet.
    pub(super) open_replays: usize,
    digests: BTreeMap<u64, u64>,
    /// Alive while a seek is under way.
    pub(super) seeking: Weak<()>,
}

/// Starts a node that is down, with an observer on it.
pub(super) fn start_observed(stage: &Rc<Stage>, node: &Node) {
    node.start();
    let (stage, id) = (stage.clone(), node.id());
    stage.clone().cluster.spawn_on(id.0, node.cores() - 1, async move |engine, _| {
        loop {
            let index = engine.inspect().metadata().applied_index;
            engine.inspect().applied_after(index).await;
            observe(&stage, &engine.inspect().metadata());
        }
    });
}

fn observe(stage: &Stage, state: &State) {
    let (index, mut observed) = (state.applied_index, stage.observed.borrow_mut());
    if index % COMPARED_EVERY == 0 {
        let digest = xxh3_64(&state.encode());
        if *observed.digests.entry(index).or_insert(digest) != digest {
            stage.fail(format!("two copies of the metadata differ at index {index}"));
        }
    }
    if index <= observed.index {
        return;
    }
    (observed.index, observed.open_replays) = (index, 0);
    for (subscriber, audience) in stage.audiences.iter().enumerate() {
        for (held, partition) in cursors_of(state, audience).into_iter().flatten().zip(0..) {
            let (cursor, holder) = (Cursor { subscriber, partition }, held.lease.map(|lease| lease.node.0));
            let seen =
                CursorSeen { cursor, at: stage.now(), epoch: held.epoch.0, holder, floor: held.floor().0, fresh: true };
            observed.open_replays += held.replays.len();
            stage.history.borrow_mut().buried.extend(held.dead_letters.keys().map(|offset| (cursor, offset.0)));
            let essence = |seen: &CursorSeen| (seen.epoch, seen.holder, seen.floor);
            if observed.cursors.get(&cursor).map(essence) != Some(essence(&seen)) {
                tracing::debug!("at index {index}: {seen:?}");
                observed.cursors.insert(cursor, seen);
                stage.history.borrow_mut().cursors.push(seen);
            }
        }
    }
}

fn cursors_of<'a>(state: &'a State, audience: &Audience) -> Option<&'a [delivery::Cursor]> {
    let topic = state.topics.named(DEFAULT_TENANT, &topic_name(audience.topic))?;
    let subscription = state.delivery.named(topic.id, &audience.subscription)?;
    let id = audience.name.as_ref().map_or(Some(&delivery::SHARED), |name| subscription.subscriber_names.get(name))?;
    Some(&subscription.subscribers.get(id)?.cursors)
}
