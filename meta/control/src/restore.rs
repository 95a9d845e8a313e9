//! Putting a backup's state in force, in two steps with the copying of the events between them.
//!
//! The first makes the partitions, nameless so that nobody can use them. The second brings the names and all else. So
//! nothing is ever seen half restored, and no cursor exists before its events do.

use std::collections::BTreeSet;
use std::mem::take;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirline_record::{Epoch, NodeId, Offset, TopicId};
use weirline_replica::GroupId;

use crate::{Outcome, Refusal, SYSTEM_TENANT, State, TokenId, Topic, Topics, descriptors, topics};

/// The latest restore, by the id of its backup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Restore {
    UnderWay(u64),
    Done(u64),
}

/// What a restore holds back until it is resumed. Each held sink is marked in its subscription.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    pub backup: u64,
    /// These are not admitted.
    pub tokens: BTreeSet<TokenId>,
    /// Retention deletes nothing from the topics up to this one.
    pub(crate) last_topic: TopicId,
    /// Nor from these, which were restored alone.
    pub(crate) topics: BTreeSet<TopicId>,
}

impl Hold {
    pub(crate) fn is_of_cluster(&self) -> bool {
        self.last_topic > TopicId(0)
    }
}

/// The first parts of something that is too large for one entry.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Staged(Vec<Bytes>);

impl Staged {
    pub(crate) fn put(&mut self, at: u32, part: Bytes) -> Result<Outcome, Refusal> {
        if at as usize == self.0.len() {
            self.0.push(part);
        } else {
            *self.0.get_mut(at as usize).ok_or(Refusal::Outdated)? = part;
        }
        Ok(Outcome::Done)
    }

    pub(crate) fn with(&self, last: &[u8]) -> Vec<u8> {
        Vec::from_iter(self.0.iter().map(|part| &part[..]).chain([last])).concat()
    }
}

/// Each step may be repeated.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum RestoreStep {
    /// Replaces the internal topics with all of a backup's, each with new nodes for its partitions.
    Begin { backup: u64, topics: Vec<(Topic, Vec<Vec<NodeId>>)>, last_id: TopicId },
    /// `state` is the rest of the backup's [`State`], and `floors` say where the restored logs start. Cursors go on from `epoch`,
    /// which must be beyond any that the old cluster reached after the backup.
    Finish {
        backup: u64,
        state: Bytes,
        floors: Vec<(GroupId, Offset)>,
        epoch: Epoch,
        /// Format 1 knew no [`Hold`].
        #[serde(with = "crate::codec::since_2")]
        hold: bool,
    },
    /// A part of the backup's [`State`], if that is too large for one entry.
    Stage { backup: u64, at: u32, part: Bytes },
}

pub(crate) fn refusal(cause: impl ToString) -> Refusal {
    Refusal::CannotRestore(cause.to_string())
}

pub(crate) fn resume(state: &mut State, backup: u64) {
    if state.hold.take_if(|hold| hold.backup == backup).is_some() {
        state.delivery.hold_sinks(false);
        state.links.hold(false);
    }
}

pub(crate) fn apply(state: &mut State, step: RestoreStep) -> Result<Outcome, Refusal> {
    let (RestoreStep::Begin { backup, .. } | RestoreStep::Finish { backup, .. } | RestoreStep::Stage { backup, .. }) =
        step;
    match (step, state.restore) {
        (_, Some(Restore::UnderWay(other))) if other != backup => {
            Err(refusal("the restore of another backup is unfinished; finish that one, or empty the data directories"))
        }
        (RestoreStep::Begin { .. }, Some(Restore::UnderWay(_))) => Ok(Outcome::Done),
        (RestoreStep::Begin { topics, last_id, .. }, _) => begin(state, backup, topics, last_id),
        (RestoreStep::Finish { state: saved, floors, epoch, hold, .. }, Some(Restore::UnderWay(_))) => {
            let saved = State::decode(&state.staged.with(&saved)).map_err(refusal)?;
            finish(state, backup, saved, &floors, epoch)?;
            if hold {
                let tokens = state.tenants.token_ids().collect();
                state.hold = Some(Hold { backup, tokens, last_topic: state.topics.last_id, topics: BTreeSet::new() });
                state.delivery.hold_sinks(true);
                state.links.hold(true);
            }
            Ok(Outcome::Done)
        }
        (RestoreStep::Stage { at, part, .. }, Some(Restore::UnderWay(_))) => state.staged.put(at, part),
        (_, latest) if latest == Some(Restore::Done(backup)) => Ok(Outcome::Done),
        _ => Err(refusal("no restore has begun")),
    }
}

fn begin(
    state: &mut State,
    backup: u64,
    topics: Vec<(Topic, Vec<Vec<NodeId>>)>,
    last_id: TopicId,
) -> Result<Outcome, Refusal> {
    if let Some(topic) = state.topics.all().find(|topic| topic.tenant != SYSTEM_TENANT) {
        let name = &topic.name;
        return Err(refusal(format!(
            "a whole backup is restored only where there are no topics, and here is {name:?}; --topic restores one beside it"
        )));
    }
    if !topics.iter().flat_map(|(_, placement)| placement).all(|nodes| topics::can_hold(state, nodes)) {
        return Err(Refusal::Outdated);
    }
    descriptors::check(state, topics.iter().flat_map(|(_, placement)| placement))?;
    for id in state.topics.all().map(|topic| topic.id).collect::<Vec<_>>() {
        topics::delete(state, id)?;
    }
    state.delivery.drop_wildcards(|_| true);
    // Their ids may be those of the backup's topics.
    state.delivery.orphaned_logs.clear();
    (state.consumer_groups, state.links) = Default::default();
    let incarnation = state.topics.deleted_incarnation;
    for (mut topic, placement) in topics {
        for (partition, nodes) in topic.partitions.iter_mut().zip(placement) {
            *partition = partition.placed_anew(&nodes, incarnation, &mut state.members);
        }
        state.topics.insert(topic);
    }
    state.topics.last_id = state.topics.last_id.max(last_id);
    state.restore = Some(Restore::UnderWay(backup));
    Ok(Outcome::Done)
}

fn finish(
    state: &mut State,
    backup: u64,
    mut saved: State,
    floors: &[(GroupId, Offset)],
    epoch: Epoch,
) -> Result<Outcome, Refusal> {
    // The conversion of an older backup reads from an internal topic, which it then drops.
    let is_spent = |topic: &Topic| topic.tenant == SYSTEM_TENANT && saved.topics.get(topic.id).is_none();
    let spent: Vec<TopicId> = state.topics.all().filter(|topic| is_spent(topic)).map(|topic| topic.id).collect();
    if !state.topics.by_id.keys().filter(|id| !spent.contains(id)).eq(saved.topics.by_id.keys()) {
        return Err(refusal("the snapshot has other topics than the restore began with"));
    }
    spent.into_iter().try_for_each(|topic| topics::delete(state, topic).map(drop))?;
    for topic in saved.topics.all() {
        state.topics.topic_mut(topic.id).schemas = topic.schemas.clone();
    }
    for &(group, floor) in floors {
        if let Some(partition) = state.topics.partition_mut(group) {
            partition.floor = partition.floor.max(floor);
        }
    }
    saved.delivery.start_anew(epoch, state.delivery.revision());
    saved.agents.succeed(&state.agents);
    saved.tenants.revision = saved.tenants.revision.max(state.tenants.revision) + 1;
    // What describes these nodes stays. Everything else comes from the backup.
    *state = State {
        applied_index: state.applied_index,
        cluster: state.cluster.take(),
        members: take(&mut state.members),
        topics: Topics { by_name: take(&mut saved.topics.by_name), ..take(&mut state.topics) },
        restore: Some(Restore::Done(backup)),
        staged: Staged::default(),
        backups: Default::default(),
        last_incarnation: state.last_incarnation,
        last_session: state.last_session,
        retired_disks: take(&mut state.retired_disks),
        archive_claims: take(&mut state.archive_claims),
        audit: take(&mut state.audit).followed_by(take(&mut saved.audit)),
        ..saved
    };
    Ok(Outcome::Done)
}
