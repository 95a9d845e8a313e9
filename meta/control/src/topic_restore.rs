//! Bringing one topic of a backup into a running cluster, in two steps with the copying of the events between them.
//!
//! The first makes the topic and the logs that go with it, under new ids, and sets ids aside for its subscriptions.
//! Until the second brings those, the topic can be read or deleted, and nothing else.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirline_record::{Epoch, NodeId, Offset, SubscriptionId, TenantId, TopicId};

use crate::delivery::{Role, Subscription};
use crate::restore::{Staged, refusal};
use crate::{Hold, Outcome, Partition, Refusal, State, Topic, TopicKind, cursor_groups, descriptors, quotas, topics};
use crate::{codec, delivery, format1};

/// One that is under way.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TopicRestore {
    pub backup: u64,
    /// The topic's id in the backup.
    pub source: TopicId,
    /// From the backup's ids to this cluster's, for the topic and the internal ones that go with it.
    pub logs: BTreeMap<TopicId, TopicId>,
    pub subscriptions: BTreeMap<SubscriptionId, SubscriptionId>,
    staged: Staged,
}

/// What the first step needs of a backup.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TopicOutline {
    pub backup: u64,
    pub tenant: TenantId,
    pub name: String,
    /// The topic and then the internal ones that go with it, each with new nodes for its partitions.
    pub topics: Vec<(Topic, Vec<Vec<NodeId>>)>,
    pub subscriptions: Vec<SubscriptionId>,
    /// No subscriber of the backup has a higher id. They keep theirs, which their dead letters name.
    pub last_subscriber: u64,
}

/// What the second step needs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedTopic {
    subscriptions: Vec<Subscription>,
    /// Of the backup's subscriptions.
    revision: u64,
}

impl SavedTopic {
    /// The topic, and then the internal ones that go with it.
    pub fn logs_of(saved: &State, topic: TopicId) -> impl Iterator<Item = &Topic> {
        let mut ids = vec![topic];
        ids.extend(SavedTopic::subscriptions_of(saved, topic).filter_map(|subscription| subscription.letter_log));
        // Format 1 has all dead letters in one log, from which theirs are written.
        if saved.is_migrating() && ids.len() > 1 {
            ids.push(format1::SHARED_LETTER_LOG.topic);
        }
        ids.extend(saved.topics.get(topic).into_iter().flat_map(|topic| topic.schedule_logs()));
        ids.into_iter().filter_map(|id| saved.topics.get(id).map(|topic| &**topic))
    }

    pub fn subscriptions_of(saved: &State, topic: TopicId) -> impl Iterator<Item = &Subscription> {
        saved.delivery.of_topic(topic).filter(|subscription| subscription.role != Role::Hold)
    }

    pub fn encode(saved: &State, topic: TopicId) -> Bytes {
        let subscriptions = SavedTopic::subscriptions_of(saved, topic).cloned().collect();
        codec::encode(&SavedTopic { subscriptions, revision: saved.delivery.revision() })
    }
}

/// Each may be repeated.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum TopicRestoreStep {
    Begin(Box<TopicOutline>),
    /// A part of a [`SavedTopic`] that is too large for one entry.
    Stage {
        topic: TopicId,
        at: u32,
        part: Bytes,
    },
    /// `saved` is the rest of it. Cursors go on from `epoch`.
    Finish {
        topic: TopicId,
        saved: Bytes,
        epoch: Epoch,
        /// Where its partitions end.
        ends: Vec<Offset>,
    },
}

pub(crate) fn apply(state: &mut State, step: TopicRestoreStep) -> Result<Outcome, Refusal> {
    if state.awaits_cursors() {
        return Err(Refusal::Restoring);
    }
    match step {
        TopicRestoreStep::Begin(outline) => begin(state, *outline),
        TopicRestoreStep::Stage { topic, at, part } => {
            state.topic_restores.get_mut(&topic).ok_or(Refusal::Outdated)?.staged.put(at, part)
        }
        TopicRestoreStep::Finish { topic, saved, epoch, ends } => finish(state, topic, &saved, epoch, &ends),
    }
}

fn begin(state: &mut State, outline: TopicOutline) -> Result<Outcome, Refusal> {
    let TopicOutline { backup, tenant, name, topics, subscriptions, last_subscriber } = outline;
    let (source, partitions) = topics.first().map(|(it, nodes)| (it.id, nodes.len())).ok_or(Refusal::NoSuchTopic)?;
    if let Some(found) = state.topics.named(tenant, &name) {
        return match state.topic_restores.get(&found.id) {
            Some(it) if (it.backup, it.source) == (backup, source) => Ok(Outcome::Done),
            Some(_) => Err(refusal(format!("another restore of topic {name:?} is unfinished; delete that topic"))),
            None => Err(refusal(format!("topic {name:?} exists; delete it, or give another name with --as"))),
        };
    }
    let placement = || topics.iter().flat_map(|(_, placement)| placement);
    if !placement().all(|nodes| topics::can_hold(state, nodes)) {
        return Err(Refusal::Outdated);
    }
    quotas::check_new_topic(state, tenant, partitions)?;
    quotas::check_room(state, tenant, crate::Quota::Subscriptions, subscriptions.len() as u64)?;
    descriptors::check(state, placement())?;

    let subscriptions = state.delivery.reserve_ids(subscriptions, last_subscriber);
    let mut logs = BTreeMap::<TopicId, TopicId>::new();
    for (mut topic, placement) in topics {
        for (partition, nodes) in topic.partitions.iter_mut().zip(placement) {
            *partition = Partition {
                cursor_group: None,
                schedule_log: None,
                ..partition.placed_anew(&nodes, 0, &mut state.members)
            };
        }
        match &mut topic.kind {
            TopicKind::DeadLetters { subscription, tenant: payer } => {
                (*subscription, *payer) = (subscriptions.get(&*subscription).copied().unwrap_or_default(), tenant);
                let own = topic.name.rsplit('/').nth(2).unwrap_or_default();
                topic.name = format!("{name}/{own}/dead-letters/{subscription}");
            }
            TopicKind::Scheduled { topic: owner, partition, tenant: payer } => {
                (*owner, *payer) = (logs.get(&source).copied().unwrap_or_default(), tenant);
                topic.name = crate::schedules::log_name(&name, *partition);
            }
            _ if topic.id == source => (topic.tenant, topic.name) = (tenant, name.clone()),
            _ => topic.name = format!("{name}/{}/{}", topic.name, state.topics.last_id()),
        }
        let (saved_id, kind) = (topic.id, topic.kind);
        let id = state.topics.add(|id| Topic { id, ..topic });
        logs.insert(saved_id, id);
        if let TopicKind::Scheduled { topic, partition, .. } = kind
            && let Some(beside) = state.topics.partition_mut(weirline_replica::GroupId { topic, partition })
        {
            beside.schedule_log = Some(id);
        }
    }
    let topic = logs[&source];
    cursor_groups::assign(state, topic);
    state.topic_restores.insert(topic, TopicRestore { backup, source, logs, subscriptions, staged: Staged::default() });
    Ok(Outcome::Done)
}

fn finish(state: &mut State, topic: TopicId, rest: &[u8], epoch: Epoch, ends: &[Offset]) -> Result<Outcome, Refusal> {
    let restore = state.topic_restores.get(&topic).ok_or(Refusal::Outdated)?;
    let SavedTopic { mut subscriptions, revision } = codec::decode(&restore.staged.with(rest)).map_err(refusal)?;
    for subscription in &mut subscriptions {
        let id = restore.subscriptions.get(&subscription.id);
        subscription.id = *id.ok_or_else(|| refusal("the snapshot is not the one that the restore began with"))?;
        subscription.topic = topic;
        subscription.take_over();
        subscription.letter_log = subscription.letter_log.and_then(|log| restore.logs.get(&log).copied());
    }
    let hold = state.hold.get_or_insert_with(Hold::default);
    hold.backup = restore.backup;
    hold.topics.insert(topic);
    // Of the internal logs, only that of format 1's dead letters has plain events.
    let is_spent =
        |&&log: &&TopicId| log != topic && state.topics.get(log).is_some_and(|it| it.kind == TopicKind::Events);
    let spent = Vec::from_iter(restore.logs.values().filter(is_spent).copied());
    state.delivery.orphaned_logs.extend(spent);
    state.topic_restores.remove(&topic);
    let owners: Vec<_> = subscriptions.iter().filter_map(|it| it.config.sink.as_ref()?.owner).collect();
    state.delivery.adopt(subscriptions, epoch, revision);
    // Subscriptions over many topics have had these events, or were never meant to.
    if let Some(topic) = state.topics.get(topic) {
        delivery::wildcards::admit_from(&mut state.delivery, topic, &state.links, ends);
    }
    for owner in owners {
        if state.tenants.token(owner).is_none() {
            state.delivery.suspend_sinks_of(owner);
        }
    }
    Ok(Outcome::Done)
}

/// Deletes what an unfinished restore made beside a topic that has been deleted.
pub(crate) fn abandon(state: &mut State, topic: TopicId) {
    if let Some(restore) = state.topic_restores.remove(&topic) {
        state.delivery.orphaned_logs.extend(restore.logs.into_values().filter(|&log| log != topic));
    }
    if let Some(hold) = &mut state.hold {
        hold.topics.remove(&topic);
    }
    state.hold.take_if(|hold| !hold.is_of_cluster() && hold.topics.is_empty());
}
