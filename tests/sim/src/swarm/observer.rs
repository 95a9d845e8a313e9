//! Watches each node apply the control log and the cursor groups' logs: records how the cursors move, and checks that the
//! copies agree.

use std::collections::BTreeMap;
use std::rc::{Rc, Weak};

use weirline_control::delivery::{CursorId, SHARED, SubscriberKey};
use weirline_control::{DEFAULT_TENANT, State};
use weirline_cursors::Tenure;
use weirline_record::PartitionId;
use weirline_replica::GroupId;
use xxhash_rust::xxh3::xxh3_64;

use super::stage::{Audience, Stage, topic_name};
use crate::history::{Cursor, CursorSeen};
use crate::world::Node;

/// The copies are compared at one index in so many.
const COMPARED_EVERY: u64 = 16;

/// One cursor, as the newest control state has it.
struct Watched {
    id: CursorId,
    group: GroupId,
    tenure: Tenure,
    holder: Option<u32>,
}

/// The newest that any node has applied.
#[derive(Default)]
pub(super) struct Observed {
    indexes: BTreeMap<GroupId, u64>,
    watched: BTreeMap<Cursor, Watched>,
    /// The tenure that each cursor's group has taken up, with its floor and its open replays there. In a restore these
    /// come before the control state names the cursor.
    stored: BTreeMap<CursorId, (Tenure, u64, u64)>,
    pub(super) cursors: BTreeMap<Cursor, CursorSeen>,
    /// Replayed dead letters that are not settled yet, and replays that are not carried out yet.
    pub(super) open_replays: u64,
    pending_steps: u64,
    digests: BTreeMap<(GroupId, u64), u64>,
    /// Alive while a seek is under way.
    pub(super) seeking: Weak<()>,
}

impl Observed {
    /// Compares a copy of a group's state with the others, and says whether it is newer than all before.
    fn is_news(
        &mut self,
        stage: &Stage,
        (group, index): (GroupId, u64),
        encode: impl FnOnce() -> bytes::Bytes,
    ) -> bool {
        if index % COMPARED_EVERY == 0 {
            let digest = xxh3_64(&encode());
            if *self.digests.entry((group, index)).or_insert(digest) != digest {
                stage.fail(format!("two copies of {group} differ at index {index}"));
            }
        }
        let newest = self.indexes.entry(group).or_default();
        std::mem::replace(newest, index.max(*newest)) < index
    }

    fn record(&mut self, stage: &Stage) {
        self.open_replays = self.pending_steps;
        for (&cursor, Watched { id, tenure, holder, .. }) in &self.watched {
            let stored = self.stored.get(id).copied();
            self.open_replays += stored.map_or(0, |(.., replays)| replays);
            let floor = match stored {
                // The node that shows the new epoch has not been looked at yet.
                Some((taken_up, ..)) if taken_up.epoch > tenure.epoch => continue,
                Some((taken_up, floor, _)) if taken_up.origin == tenure.origin => floor,
                _ => tenure.origin.offset.0,
            };
            let seen =
                CursorSeen { cursor, at: stage.now(), epoch: tenure.epoch.0, holder: *holder, floor, fresh: true };
            let essence = |seen: &CursorSeen| (seen.epoch, seen.holder, seen.floor);
            if self.cursors.get(&cursor).map(essence) != Some(essence(&seen)) {
                tracing::debug!("{seen:?}");
                self.cursors.insert(cursor, seen);
                stage.history.borrow_mut().cursors.push(seen);
            }
        }
    }
}

/// Starts a node that is down, with observers on it.
pub(super) fn start_observed(stage: &Rc<Stage>, node: &Node) {
    node.start();
    let (id, own) = (node.id(), stage.clone());
    stage.cluster.spawn_on(id.0, node.cores() - 1, async move |broker, _| {
        loop {
            let index = broker.inspect().metadata().applied_index;
            broker.inspect().applied_after(index).await;
            observe_control(&own, &broker.inspect().metadata());
        }
    });
    for core in 0..node.cores() {
        let own = stage.clone();
        stage.cluster.spawn_on(id.0, core, async move |broker, _| {
            let (host, mut indexes) = (broker.inspect().cursor_groups(), BTreeMap::new());
            loop {
                let applied = host.applied.listen();
                for replica in host.replicas() {
                    if indexes.insert(replica.id, replica.index()) != Some(replica.index()) {
                        observe_control(&own, &broker.inspect().metadata());
                        observe_cursors(&own, (replica.id, replica.index()), &replica.state());
                    }
                }
                applied.await;
            }
        });
    }
}

fn observe_control(stage: &Stage, state: &State) {
    let mut observed = stage.observed.borrow_mut();
    if !observed.is_news(stage, (GroupId::METADATA, state.applied_index), || state.encode()) {
        return;
    }
    for (subscriber, audience) in stage.audiences.iter().enumerate() {
        let Some((topic, key)) = key_of(state, audience) else { continue };
        for (assignment, partition) in
            state.delivery.subscriber(key).into_iter().flat_map(|it| &it.assignments).zip(0..)
        {
            let (cursor, id) = (Cursor { subscriber, partition }, CursorId { key, partition: PartitionId(partition) });
            let group =
                state.topics.cursor_group_of(GroupId { topic, partition: id.partition }).expect("it has cursors");
            let (tenure, holder) = (assignment.tenure, assignment.holder().map(|holder| holder.node.0));
            observed.watched.insert(cursor, Watched { id, group, tenure, holder });
        }
    }
    observed.pending_steps = state.delivery.subscriptions().filter(|it| it.steps.next().is_some()).count() as u64;
    observed.record(stage);
}

fn observe_cursors(stage: &Stage, (group, index): (GroupId, u64), state: &weirline_cursors::State) {
    let mut observed = stage.observed.borrow_mut();
    if !observed.is_news(stage, (group, index), || state.encode()) {
        return;
    }
    let summaries = state.cursors().map(|(id, it)| (id, (it.tenure, it.floor().0, it.letters.replay_count())));
    observed.stored.extend(summaries);
    for (&cursor, watched) in observed.watched.iter().filter(|(_, watched)| watched.group == group) {
        let Some(stored) = state.cursor(watched.id) else { continue };
        let letters = stored.letters.runs(0..u64::MAX).flat_map(|(run, _)| run);
        stage.history.borrow_mut().buried.extend(letters.map(|offset| (cursor, offset)));
    }
    observed.record(stage);
}

fn key_of(state: &State, audience: &Audience) -> Option<(weirline_record::TopicId, SubscriberKey)> {
    let topic = state.topics.named(DEFAULT_TENANT, &topic_name(audience.topic))?;
    let subscription = state.delivery.named(topic.id, &audience.subscription)?;
    let id = audience.name.as_ref().map_or(Some(&SHARED), |name| subscription.subscriber_names.get(name))?;
    Some((topic.id, SubscriberKey { subscription: subscription.id, subscriber: *id }))
}
