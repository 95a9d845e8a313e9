//! Topics and their settings. A topic's id is never reused, and its partition count only rises.

use std::cell::Ref;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use serde::{Deserialize, Serialize};
use weirline_record::{KeyHasher, NodeId, Offset, PartitionId, SubscriptionId, TenantId, TopicId};
use weirline_replica::GroupId;

use crate::census::{Books, Census, Changes};
use crate::growth::{self, Growing, Growth, Routing};
use crate::schemas::Schemas;
use crate::{Outcome, Partition, Refusal, State, cursor_groups, descriptors, quotas};

/// Owns the internal topics. No caller acts in it.
pub const SYSTEM_TENANT: TenantId = TenantId(0);
pub const DEFAULT_TENANT: TenantId = TenantId(1);
pub const DEFAULT_REPLICAS: u32 = 3;
pub const DEFAULT_RETENTION_MS: u64 = 7 * 24 * 60 * 60 * 1000;

/// What a topic does at `retention_bytes` when its oldest events are not settled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnFull {
    #[default]
    Reject,
    DropOldest,
}

/// Which of a topic's events are in order in its log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    /// All with one key, since they are in one partition.
    #[default]
    Key,
    /// Those of one partition. A key may be in several: a Kafka producer chose another, or `key_hash` was changed.
    Partition,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicSettings {
    pub replicas: u32,
    /// `None` keeps events for ever.
    pub retention_ms: Option<u64>,
    /// For the whole topic; each partition has an equal share.
    pub retention_bytes: Option<u64>,
    pub on_full: OnFull,
    /// 0 is off.
    pub dedup_window_ms: u64,
    pub required_attributes: Vec<String>,
    /// Nobody chose `replicas`, and it is below the default only for want of nodes.
    #[serde(with = "crate::codec::since_2")]
    pub awaits_nodes: bool,
    #[serde(with = "crate::codec::since_2")]
    pub key_hash: KeyHasher,
    /// Nobody sets it, and it never goes back.
    #[serde(with = "crate::codec::since_2")]
    pub order: Order,
    /// How long events stay on the disks. With it, they are also put in the archive.
    #[serde(with = "crate::codec::since_2")]
    pub local_retention_ms: Option<u64>,
    /// It has had `local_retention_ms`, so it may have events in the archive. It never goes back.
    #[serde(with = "crate::codec::since_2")]
    pub was_tiered: bool,
    #[serde(with = "crate::codec::since_2")]
    pub compact: bool,
    /// It is compacted or once was, so it may have runs. It never goes back.
    #[serde(with = "crate::codec::since_2")]
    pub was_compact: bool,
    #[serde(with = "crate::codec::since_2")]
    pub compaction: crate::CompactionSettings,
}

impl Default for TopicSettings {
    fn default() -> TopicSettings {
        TopicSettings {
            replicas: DEFAULT_REPLICAS,
            retention_ms: Some(DEFAULT_RETENTION_MS),
            retention_bytes: None,
            on_full: OnFull::Reject,
            dedup_window_ms: 0,
            required_attributes: Vec::new(),
            awaits_nodes: false,
            key_hash: KeyHasher::default(),
            order: Order::Key,
            local_retention_ms: None,
            was_tiered: false,
            compact: false,
            was_compact: false,
            compaction: Default::default(),
        }
    }
}

/// The fields of a PUT. One that is `None` keeps its value, or takes its default in a new topic.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TopicChange {
    pub partitions: Option<u32>,
    pub replicas: Option<u32>,
    pub retention_ms: Option<Option<u64>>,
    pub retention_bytes: Option<Option<u64>>,
    pub on_full: Option<OnFull>,
    pub dedup_window_ms: Option<u64>,
    pub required_attributes: Option<Vec<String>>,
    #[serde(with = "crate::codec::since_2")]
    pub awaits_nodes: bool,
    #[serde(with = "crate::codec::since_2")]
    pub key_hash: Option<KeyHasher>,
    #[serde(with = "crate::codec::since_2")]
    pub local_retention_ms: Option<Option<u64>>,
    /// A topic that exists is not changed, and the command is refused.
    #[serde(with = "crate::codec::since_2")]
    pub must_be_new: bool,
    #[serde(with = "crate::codec::since_2")]
    pub compaction: crate::CompactionChange,
    /// When a user asked for it. Without that, as in format 1, another number of partitions is refused.
    #[serde(with = "crate::codec::since_2")]
    pub asked_ms: Option<u64>,
    /// Those of the topic that this one is a copy of. It then has its `partitions` at once.
    #[serde(with = "crate::codec::since_2")]
    pub growths: Option<Vec<Growth>>,
    /// Likewise.
    #[serde(with = "crate::codec::since_2")]
    pub schemas: Option<Schemas>,
}

impl TopicSettings {
    /// Whether each key's last event stays for good, whatever the limits of retention are.
    pub fn keeps_keys(&self) -> bool {
        self.compact && !self.compaction.expire_keys
    }

    pub(crate) fn changed(&self, change: TopicChange) -> TopicSettings {
        TopicSettings {
            replicas: change.replicas.unwrap_or(self.replicas),
            retention_ms: change.retention_ms.unwrap_or(self.retention_ms),
            retention_bytes: change.retention_bytes.unwrap_or(self.retention_bytes),
            on_full: change.on_full.unwrap_or(self.on_full),
            dedup_window_ms: change.dedup_window_ms.unwrap_or(self.dedup_window_ms),
            required_attributes: change.required_attributes.unwrap_or_else(|| self.required_attributes.clone()),
            awaits_nodes: change.awaits_nodes || (self.awaits_nodes && change.replicas.is_none()),
            key_hash: change.key_hash.unwrap_or(self.key_hash),
            order: self.order,
            local_retention_ms: change.local_retention_ms.unwrap_or(self.local_retention_ms),
            was_tiered: self.was_tiered || change.local_retention_ms.flatten().is_some(),
            compact: change.compaction.compact.unwrap_or(self.compact),
            was_compact: self.was_compact || change.compaction.compact == Some(true),
            compaction: self.compaction.changed(change.compaction),
        }
    }
}

/// What a topic's logs hold. All but events are internal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum TopicKind {
    #[default]
    Events,
    /// Each partition is a cursor group.
    Cursors,
    /// One partition, whose bytes count as `tenant`'s.
    DeadLetters { subscription: SubscriptionId, tenant: TenantId },
    /// One partition, with the events that wait to enter `topic` and were published to its `partition`.
    Scheduled { topic: TopicId, partition: PartitionId, tenant: TenantId },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topic {
    pub id: TopicId,
    pub tenant: TenantId,
    pub name: String,
    pub settings: TopicSettings,
    pub partitions: Vec<Partition>,
    #[serde(with = "crate::codec::since_2")]
    pub kind: TopicKind,
    /// The oldest first. The events between two are a *generation*, counted from 0.
    #[serde(with = "crate::codec::since_2")]
    pub growths: Vec<Growth>,
    /// The last few, the oldest first, each with the time when it ended.
    #[serde(with = "crate::codec::since_2")]
    pub past_routings: Vec<(Routing, u64)>,
    #[serde(with = "crate::codec::since_2")]
    pub schemas: Schemas,
}

impl Topic {
    pub(crate) fn new(
        id: TopicId,
        (tenant, name): (TenantId, String),
        settings: TopicSettings,
        partitions: Vec<Partition>,
        kind: TopicKind,
    ) -> Topic {
        let (growths, past_routings, schemas) = Default::default();
        Topic { id, tenant, name, settings, partitions, kind, growths, past_routings, schemas }
    }

    /// The tenant whose stored bytes it counts in.
    pub fn payer(&self) -> TenantId {
        match self.kind {
            TopicKind::DeadLetters { tenant, .. } | TopicKind::Scheduled { tenant, .. } => tenant,
            TopicKind::Events | TopicKind::Cursors => self.tenant,
        }
    }

    pub fn partition_count(&self) -> u32 {
        self.partitions.len() as u32
    }

    pub fn group(&self, partition: PartitionId) -> GroupId {
        GroupId { topic: self.id, partition }
    }

    pub fn groups(&self) -> impl Iterator<Item = GroupId> + use<> {
        let topic = self.id;
        (0..self.partition_count()).map(move |partition| GroupId { topic, partition: PartitionId(partition) })
    }

    /// The one partition that takes new events with this key. `None` if any may.
    pub fn partition_of_key(&self, key: &[u8]) -> Option<PartitionId> {
        (self.settings.order == Order::Key).then(|| self.settings.key_hash.partition(key, self.partition_count()))
    }

    #[inline]
    pub fn routing(&self) -> Routing {
        Routing {
            number: self.past_routings.last().map_or(0, |(last, _)| last.number + 1),
            partitions: self.partition_count(),
            key_hash: self.settings.key_hash,
            by_identity: self.settings.dedup_window_ms > 0,
        }
    }

    /// How many partitions the events of a generation were shared out among.
    pub fn partitions_in(&self, generation: usize) -> u32 {
        self.growths.get(generation).map_or(self.partition_count(), Growth::partitions_before)
    }

    /// Of two events with one key, that of the later generation is the later.
    pub fn generation_at(&self, partition: PartitionId, offset: Offset) -> usize {
        self.growths.partition_point(|growth| growth.ends.get(partition.0 as usize).is_none_or(|&end| end <= offset))
    }

    /// Each stretch of a partition that may have events with this key, the newest first.
    pub fn homes_of_key(&self, key: &[u8]) -> Vec<(PartitionId, Range<Offset>)> {
        growth::key_homes(self, key)
    }

    /// The same for an event without a key, which was stored under a dedup window.
    pub fn homes_of_identity(&self, source: &str, id: &str) -> Vec<(PartitionId, Range<Offset>)> {
        growth::homes(self, |count| Some(weirline_record::partition_for_identity(source, id, count)))
    }

    /// A partition's share of `retention_bytes`. It keeps the one that it had before a growth for as long as it has
    /// events from then, so that adding partitions deletes nothing.
    pub fn bytes_for(&self, partition: PartitionId) -> Option<u64> {
        let bytes = self.settings.retention_bytes?;
        let floor = self.partitions.get(partition.0 as usize)?.floor;
        Some(bytes / u64::from(self.partitions_in(self.generation_at(partition, floor))))
    }

    /// The internal topics that hold its scheduled events.
    pub fn schedule_logs(&self) -> impl Iterator<Item = TopicId> {
        self.partitions.iter().filter_map(|partition| partition.schedule_log)
    }

    /// An equal share of `retention_bytes`.
    pub fn partition_bytes(&self) -> Option<u64> {
        self.settings.retention_bytes.map(|bytes| bytes / u64::from(self.partition_count()))
    }
}

/// Every topic, by id and by name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Topics {
    /// Whatever changes it tells the books first.
    pub(crate) by_id: BTreeMap<TopicId, Rc<Topic>>,
    pub(crate) by_name: BTreeMap<TenantId, BTreeMap<String, TopicId>>,
    pub(crate) last_id: TopicId,
    /// No replica of a deleted topic had a higher incarnation. A restore brings ids back, and starts above it.
    pub(crate) deleted_incarnation: u32,
    #[serde(with = "crate::codec::since_2")]
    pub(crate) growing: BTreeMap<TopicId, Growing>,
    #[serde(skip)]
    pub(crate) books: Books,
    /// Those that were made or given partitions, until the same entry has told the subscriptions over many topics.
    #[serde(skip)]
    pub(crate) widened: Vec<TopicId>,
}

impl Topics {
    pub fn get(&self, id: TopicId) -> Option<&Rc<Topic>> {
        self.visit();
        self.by_id.get(&id)
    }

    /// Every topic, in the order of their ids.
    pub fn all(&self) -> impl Iterator<Item = &Rc<Topic>> {
        self.by_id.values().inspect(|_| self.visit())
    }

    /// The highest id that a topic has ever had.
    pub fn last_id(&self) -> TopicId {
        self.last_id
    }

    pub fn named(&self, tenant: TenantId, name: &str) -> Option<&Rc<Topic>> {
        self.get(*self.by_name.get(&tenant)?.get(name)?)
    }

    /// A tenant's topics, in the order of their names.
    pub fn of_tenant(&self, tenant: TenantId) -> impl Iterator<Item = &Rc<Topic>> {
        self.by_name
            .get(&tenant)
            .into_iter()
            .flat_map(BTreeMap::values)
            .map(|id| &self.by_id[id])
            .inspect(|_| self.visit())
    }

    pub fn partition(&self, group: GroupId) -> Option<&Partition> {
        self.get(group.topic)?.partitions.get(group.partition.0 as usize)
    }

    pub fn growing(&self, id: TopicId) -> Option<&Growing> {
        self.growing.get(&id)
    }

    pub fn all_growing(&self) -> impl Iterator<Item = (TopicId, &Growing)> {
        self.growing.iter().map(|(&id, growing)| (id, growing))
    }

    /// The topic whose partitions are the cursor groups.
    pub fn cursors(&self) -> Option<&Rc<Topic>> {
        self.named(SYSTEM_TENANT, cursor_groups::CURSORS_TOPIC)
    }

    /// The group that has the cursors of a partition.
    pub fn cursor_group_of(&self, group: GroupId) -> Option<GroupId> {
        Some(self.cursors()?.group(self.partition(group)?.cursor_group?))
    }

    /// Every partition of every topic.
    pub fn partitions(&self) -> impl Iterator<Item = (GroupId, &Rc<Topic>, &Partition)> {
        self.by_id.values().flat_map(|topic| self.partitions_of(topic))
    }

    pub(crate) fn partitions_of<'a>(
        &self,
        topic: &'a Rc<Topic>,
    ) -> impl Iterator<Item = (GroupId, &'a Rc<Topic>, &'a Partition)> {
        topic
            .groups()
            .zip(&topic.partitions)
            .map(move |(group, partition)| (group, topic, partition))
            .inspect(|_| self.visit())
    }

    /// Whether a stored replica may be deleted: it once existed, and its topic is gone or it has been moved away. What
    /// this copy of the state has not heard of is never retired, so a state that lags deletes nothing that is needed.
    pub fn has_retired(&self, group: GroupId, incarnation: u32) -> bool {
        match self.partition(group) {
            Some(partition) => partition.has_retired(incarnation),
            // A restore can leave a topic with fewer partitions.
            None if self.get(group.topic).is_some() => incarnation <= self.deleted_incarnation,
            None => group.topic <= self.last_id,
        }
    }

    /// Whether no partition is moving, and every replica has begun.
    pub fn are_settled(&self) -> bool {
        self.census().unsettled == 0
    }

    /// What has changed since the last call.
    pub fn take_changes(&mut self) -> Changes {
        self.books.take_changes(&self.by_id)
    }

    /// How often a topic or a partition of this copy has been looked at: a measure of work that needs no clock.
    pub fn visits(&self) -> u64 {
        self.books.visits.get()
    }

    fn visit(&self) {
        self.books.visits.update(|visits| visits + 1);
    }

    pub(crate) fn census(&self) -> Ref<'_, Census> {
        self.books.census(&self.by_id)
    }

    /// Puts a topic in under its own id, without a name.
    pub(crate) fn insert(&mut self, topic: Topic) {
        self.touch_all(topic.groups());
        self.widened.push(topic.id);
        self.by_id.insert(topic.id, Rc::new(topic));
    }

    /// Adds the topic that `make` gives for the next id.
    pub(crate) fn add(&mut self, make: impl FnOnce(TopicId) -> Topic) -> TopicId {
        self.last_id.0 += 1;
        let topic = make(self.last_id);
        self.by_name.entry(topic.tenant).or_default().insert(topic.name.clone(), topic.id);
        self.insert(topic);
        self.last_id
    }

    pub(crate) fn add_partition(&mut self, id: TopicId, partition: Partition) {
        if self.widened.last() != Some(&id) {
            self.widened.push(id);
        }
        self.books.touch(&self.by_id, GroupId { topic: id, partition: PartitionId(self.by_id[&id].partition_count()) });
        Rc::make_mut(self.by_id.get_mut(&id).expect("the caller found it")).partitions.push(partition);
    }

    pub(crate) fn partition_mut(&mut self, group: GroupId) -> Option<&mut Partition> {
        self.books.touch(&self.by_id, group);
        Rc::make_mut(self.by_id.get_mut(&group.topic)?).partitions.get_mut(group.partition.0 as usize)
    }

    /// For what the books do not count.
    pub(crate) fn topic_mut(&mut self, id: TopicId) -> &mut Topic {
        Rc::make_mut(self.by_id.get_mut(&id).expect("the caller found it"))
    }

    pub(crate) fn settings_mut(&mut self, id: TopicId) -> &mut TopicSettings {
        self.touch_all(self.by_id[&id].groups());
        &mut Rc::make_mut(self.by_id.get_mut(&id).expect("it was just found")).settings
    }

    fn touch_all(&mut self, groups: impl Iterator<Item = GroupId>) {
        groups.for_each(|group| self.books.touch(&self.by_id, group));
    }

    /// Gives the default number of replicas to the topics that were made before there were enough `nodes` for it.
    pub(crate) fn grow_defaults(&mut self, nodes: usize) {
        let growing = self.all().filter(|topic| nodes >= DEFAULT_REPLICAS as usize && topic.settings.awaits_nodes);
        for id in Vec::from_iter(growing.map(|topic| topic.id)) {
            let settings = self.settings_mut(id);
            (settings.replicas, settings.awaits_nodes) = (DEFAULT_REPLICAS, false);
        }
    }

    pub(crate) fn replace_replicas_of(&mut self, node: NodeId) {
        let held = self.partitions().filter(|(_, _, partition)| partition.replica_on(node).is_some());
        for group in Vec::from_iter(held.map(|(group, _, _)| group)) {
            self.partition_mut(group).expect("it was just listed").replace_replica(node);
        }
    }
}

/// Whether `nodes` can hold a partition: some members, each named once.
pub(crate) fn can_hold(state: &State, nodes: &[NodeId]) -> bool {
    !nodes.is_empty()
        && nodes.iter().enumerate().all(|(at, node)| state.members.contains_key(node) && !nodes[..at].contains(node))
}

pub(crate) fn put(
    state: &mut State,
    tenant: TenantId,
    name: String,
    mut change: TopicChange,
    placement: &[Vec<NodeId>],
) -> Result<Outcome, Refusal> {
    if state.is_restoring() {
        return Err(Refusal::Restoring);
    }
    let (asked_ms, growths, schemas) = (change.asked_ms, change.growths.take(), change.schemas.take());
    let before = state.topics.named(tenant, &name).map(|topic| topic.settings.clone());
    crate::compaction::check(&before.unwrap_or_default().changed(change.clone()))?;
    if let Some(id) = state.topics.named(tenant, &name).map(|topic| topic.id) {
        if change.must_be_new {
            return Err(Refusal::TopicExists);
        }
        if state.restores_alone(id) {
            return Err(Refusal::RestoringTopic);
        }
        if let Some(replicas) = change.replicas.filter(|_| tenant != SYSTEM_TENANT) {
            descriptors::check_for_more(state, &state.topics.by_id[&id], replicas)?;
        }
        let topic = &state.topics.by_id[&id];
        let (count, routing) = (change.partitions.unwrap_or(topic.partition_count()), topic.routing());
        if count != topic.partition_count() && asked_ms.is_none() && growths.is_none() {
            return Err(Refusal::PartitionsFixed(topic.partition_count()));
        }
        let added = growth::plan(state, topic, count, placement)?;
        growths.as_deref().map_or(Ok(()), |growths| growth::check_copied(growths, count))?;
        let settings = state.topics.settings_mut(id);
        if change.key_hash.is_some_and(|hash| hash != settings.key_hash) {
            settings.order = Order::Partition;
        }
        *settings = settings.changed(change);
        crate::schedules::follow_settings(state, id);
        if let Some(now_ms) = asked_ms {
            growth::note_routing(state.topics.topic_mut(id), routing, now_ms);
        }
        if let Some(schemas) = schemas {
            state.topics.topic_mut(id).schemas = schemas;
        }
        match growths {
            Some(growths) => {
                growth::add_partitions(state, id, added);
                state.topics.topic_mut(id).growths = growths;
            }
            None => growth::begin(state, id, added),
        }
        return Ok(Outcome::Topic { topic: id, created: false });
    }
    if placement.is_empty() || !placement.iter().all(|nodes| can_hold(state, nodes)) {
        return Err(Refusal::Outdated);
    }
    let (growths, schemas) = (growths.unwrap_or_default(), schemas.unwrap_or_default());
    growth::check_copied(&growths, placement.len() as u32)?;
    quotas::check_new_topic(state, tenant, placement.len())?;
    let mut members = state.members.clone();
    let partitions: Vec<_> = placement.iter().map(|nodes| Partition::new(nodes, 0, &mut members)).collect();
    if tenant != SYSTEM_TENANT {
        descriptors::check(state, placement.iter().chain(&cursor_groups::needed_by(state, &partitions)))?;
    }
    state.members = members;

    let settings = TopicSettings { replicas: placement[0].len() as u32, ..Default::default() }.changed(change);

    let plain = |id| Topic::new(id, (tenant, name), settings, partitions, TopicKind::Events);
    let id = state.topics.add(|id| Topic { growths, schemas, ..plain(id) });
    cursor_groups::assign(state, id);
    Ok(Outcome::Topic { topic: id, created: true })
}

pub(crate) fn end_order_by_key(state: &mut State, id: TopicId) -> Result<Outcome, Refusal> {
    state.topics.get(id).ok_or(Refusal::NoSuchTopic)?;
    state.topics.settings_mut(id).order = Order::Partition;
    Ok(Outcome::Done)
}

pub(crate) fn purge(state: &mut State, id: TopicId, ends: &[Offset]) -> Result<Outcome, Refusal> {
    let groups = state.topics.get(id).ok_or(Refusal::NoSuchTopic)?.groups();
    if state.awaits_cursors() {
        return Err(if state.is_restoring() { Refusal::Restoring } else { Refusal::Outdated });
    }
    if state.restores_alone(id) {
        return Err(Refusal::RestoringTopic);
    }
    if state.agents.get(id).is_some() {
        return Err(Refusal::HoldsTasks);
    }
    for (group, &end) in groups.zip(ends) {
        let partition = state.topics.partition_mut(group).expect("it was just found");
        partition.floor = partition.floor.max(end);
    }
    // Otherwise what a dispatcher has read ahead would still go out.
    state.delivery.start_epochs(id);
    Ok(Outcome::Done)
}

pub(crate) fn delete(state: &mut State, id: TopicId) -> Result<Outcome, Refusal> {
    let topic = state.topics.get(id).cloned().ok_or(Refusal::NoSuchTopic)?;
    state.topics.touch_all(topic.groups());
    state.topics.by_id.remove(&id);
    state.topics.growing.remove(&id);
    let incarnations = topic.partitions.iter().map(|partition| partition.last_incarnation);
    state.topics.deleted_incarnation = incarnations.fold(state.topics.deleted_incarnation, u32::max);
    if let Some(names) = state.topics.by_name.get_mut(&topic.tenant) {
        names.remove(&topic.name);
    }
    state.delivery.drop_topic(id);
    state.agents.drop_topic(id);
    for log in topic.schedule_logs() {
        // A restore may have deleted it first.
        let _ = delete(state, log);
    }
    state.links.drop_topic(id);
    crate::topic_restore::abandon(state, id);
    state.consumer_groups.note_deletion();
    Ok(Outcome::Done)
}
