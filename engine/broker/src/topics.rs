//! Creating, describing, browsing and deleting topics.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use weirline_access::{Access, Action, Context, Rule};
use weirline_control::agents::name_of;
use weirline_control::{
    Command, DEFAULT_REPLICAS, OnFull, Order, Outcome, Topic, TopicChange, TopicSettings, placement,
};
use weirline_core::{Code, Core, Problem, unexpected};
use weirline_delivery::{PurgeAnswer, given};
use weirline_partition::{Partitions, Reader};
use weirline_record::{Event, KeyHasher, NodeId, Offset, PartitionId, TopicId};
use weirline_replica::GroupId;

use crate::TopicInfo;
use crate::growth::{self, GrowthView};
use crate::settings::Settings;

const DEFAULT_PARTITIONS: u32 = 8;
/// How long a description waits for a partition's leader before it shows the partition without offsets.
const DESCRIBE_LIMIT: Duration = Duration::from_secs(1);
/// How long a PUT waits for a new topic's leaders while none more comes.
const LEADERS_LIMIT: Duration = Duration::from_secs(10);
const DESCRIBED_AT_ONCE: usize = 512;
const BROWSE_MAX_EVENTS: usize = 10_000;
/// What an event that cannot be read counts as, so that a page of those ends too.
const UNREADABLE_BYTES: usize = 16 << 10;
const BROWSE_MAX_BYTES: usize = 4 << 20;

/// The body of a PUT. An omitted field keeps its value or takes its default; a `null` limit is no limit.
#[derive(Clone, Debug, Default, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TopicRequest {
    /// 8 by default. It can be raised, and never lowered.
    #[schemars(range(min = 1), extend("x-rising" = true))]
    pub partitions: Option<u32>,
    /// 3 by default; never more than there are nodes.
    #[schemars(range(min = 1))]
    pub replicas: Option<u32>,
    /// 7 days by default. `null` keeps events for ever.
    #[serde(deserialize_with = "given")]
    #[schemars(range(min = 1))]
    pub retention_ms: Option<Option<u64>>,
    /// For the whole topic. `null`, the default, is no limit.
    #[serde(deserialize_with = "given")]
    #[schemars(range(min = 1))]
    pub retention_bytes: Option<Option<u64>>,
    /// How long events stay on the nodes' disks, before they are in the archive alone. `null`, the default, archives none.
    #[serde(deserialize_with = "given")]
    pub local_retention_ms: Option<Option<u64>>,
    /// At `retention_bytes`, with the oldest events not settled. `reject` by default.
    pub on_full: Option<OnFull>,
    /// How long a `source` and `id` are remembered. 0, the default, is off.
    pub dedup_window_ms: Option<u64>,
    /// Events that lack one are refused.
    pub required_attributes: Option<Vec<String>>,
    /// How a key chooses its partition. `xxh3` by default. A change ends the order by key.
    pub key_hash: Option<KeyHasher>,
    /// Keeps each `partitionkey`'s last event for good, and removes its earlier ones. An event without data deletes its key.
    pub compact: Option<bool>,
    /// How long a deletion stays once compaction has removed its key's values. 1 day by default.
    pub delete_retention_ms: Option<u64>,
    /// Compaction leaves younger events alone. 10 seconds by default.
    pub compact_after_ms: Option<u64>,
    /// Lets retention delete from a compacted topic, a key's last event too.
    pub expire_keys: Option<bool>,
}

#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
#[schemars(rename = "Topic")]
pub struct TopicView {
    pub name: String,
    pub partitions: u32,
    pub replicas: u32,
    pub retention_ms: Option<u64>,
    pub retention_bytes: Option<u64>,
    pub local_retention_ms: Option<u64>,
    pub on_full: OnFull,
    pub dedup_window_ms: u64,
    pub required_attributes: Vec<String>,
    pub key_hash: KeyHasher,
    pub order: Order,
    /// The version of the schema of each event type that has one.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub schemas: BTreeMap<String, u32>,
    /// Each time that it was given more partitions, the oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub growths: Vec<GrowthView>,
    /// The link that it is a mirror of, until that is promoted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link: Option<String>,
    pub compact: bool,
    pub delete_retention_ms: u64,
    pub compact_after_ms: u64,
    pub expire_keys: bool,
    /// Left out of a list of topics.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub partition_states: Vec<PartitionState>,
}

/// Without a leader that answers, `leader` and the offsets are `null` and `problem` says why.
#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
pub struct PartitionState {
    pub partition: PartitionId,
    /// A node id.
    pub leader: Option<NodeId>,
    /// Node ids.
    pub replicas: Vec<NodeId>,
    /// The replicas that are live and caught up.
    pub in_step: Vec<NodeId>,
    /// The oldest stored event.
    pub start_offset: Option<Offset>,
    /// The next offset to be given.
    pub end_offset: Option<Offset>,
    pub stored_bytes: Option<u64>,
    /// In a topic that has been tiered: the oldest event on the leader's disk. Older ones are in the archive alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub local_start_offset: Option<Offset>,
    /// In a topic that has been tiered: its compressed size in the archive.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub archived_bytes: Option<u64>,
    /// Compaction has reached this offset. Left out until it has begun.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compacted_offset: Option<Offset>,
    /// It refuses publishes for want of space: in the topic, its tenant's quota or on its disk.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub full: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}

/// Events of one partition, in order.
#[derive(Clone, Debug)]
pub struct Page {
    pub events: Vec<(Offset, Event)>,
    /// When the leader appended each.
    pub stored_ms: Vec<u64>,
    pub next_offset: Offset,
    /// The events that it passes over.
    pub unreadable: Vec<Unreadable>,
}

/// The events from `from` up to, but not including, `to`, whose block cannot be opened.
#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
pub struct Unreadable {
    pub from: Offset,
    pub to: Offset,
    pub reason: String,
}

impl Page {
    fn pass_over(&mut self, offset: Offset, reason: String) {
        match self.unreadable.last_mut().filter(|last| last.to == offset && last.reason == reason) {
            Some(last) => last.to = offset + 1,
            None => self.unreadable.push(Unreadable { from: offset, to: offset + 1, reason }),
        }
    }
}

/// Without the states of its partitions.
impl From<&TopicInfo> for TopicView {
    fn from(info: &TopicInfo) -> TopicView {
        TopicView::of(&info.topic)
    }
}

impl TopicView {
    /// The settings that a new topic gets where its request is silent.
    pub fn defaults() -> TopicView {
        TopicView::with(String::new(), DEFAULT_PARTITIONS, TopicSettings::default())
    }

    /// Without the states of its partitions.
    pub(crate) fn of(topic: &Topic) -> TopicView {
        let growths = topic.growths.iter().map(GrowthView::from).collect();
        let schemas = topic.schemas.iter().map(|(event_type, schema)| (event_type.clone(), schema.version)).collect();
        TopicView {
            schemas,
            growths,
            ..TopicView::with(topic.name.clone(), topic.partition_count(), topic.settings.clone())
        }
    }

    /// With what only the rest of the state says of it.
    pub fn within(state: &weirline_control::State, topic: &Topic) -> TopicView {
        TopicView { link: state.links.mirror(topic.id).map(|mirror| mirror.link.clone()), ..TopicView::of(topic) }
    }

    fn with(name: String, partitions: u32, settings: TopicSettings) -> TopicView {
        TopicView {
            name,
            partitions,
            replicas: settings.replicas,
            retention_ms: settings.retention_ms,
            retention_bytes: settings.retention_bytes,
            local_retention_ms: settings.local_retention_ms,
            on_full: settings.on_full,
            dedup_window_ms: settings.dedup_window_ms,
            required_attributes: settings.required_attributes,
            key_hash: settings.key_hash,
            order: settings.order,
            schemas: BTreeMap::new(),
            growths: Vec::new(),
            link: None,
            compact: settings.compact,
            delete_retention_ms: settings.compaction.delete_retention_ms,
            compact_after_ms: settings.compaction.compact_after_ms,
            expire_keys: settings.compaction.expire_keys,
            partition_states: Vec::new(),
        }
    }
}

/// Waits until each partition has had a leader, or until they stop coming.
pub(crate) async fn await_leaders(core: &Core, id: TopicId) {
    let leaderless =
        || core.view.state().topics.get(id).map_or(0, |t| t.partitions.iter().filter(|p| p.leader.is_none()).count());
    while let before @ 1.. = leaderless()
        && core.runtime.timeout(LEADERS_LIMIT, core.leaders.changed.until(|| leaderless() < before)).await.is_some()
    {
    }
}

pub struct Topics {
    core: Rc<Core>,
    access: Rc<Access>,
    reader: Rc<Reader>,
    has_archive: bool,
    settings: Arc<Settings>,
}

impl Topics {
    pub(crate) fn new(
        core: &Rc<Core>,
        access: &Rc<Access>,
        partitions: &Partitions,
        settings: &Arc<Settings>,
    ) -> Topics {
        Topics {
            core: core.clone(),
            access: access.clone(),
            reader: partitions.reader.clone(),
            has_archive: partitions.replicas.has_archive(),
            settings: settings.clone(),
        }
    }

    /// Creates or updates a topic, and says whether it was created. A new one has its leaders when this returns.
    pub async fn put(
        &self,
        context: &Context,
        name: &str,
        request: TopicRequest,
    ) -> Result<(TopicView, bool), Problem> {
        self.store(context, name, request, false).await
    }

    /// Creates a topic, or gives `None` and changes nothing if it exists.
    pub async fn create(
        &self,
        context: &Context,
        name: &str,
        request: TopicRequest,
    ) -> Result<Option<TopicView>, Problem> {
        let exists = || self.core.view.state().topics.named(context.tenant(), name).is_some();
        match self.store(context, name, request, true).await {
            Err(problem)
                if problem.code == Code::Conflict && self.core.control.catch_up().await.is_ok() && exists() =>
            {
                Ok(None)
            }
            stored => stored.map(|(view, _)| Some(view)),
        }
    }

    /// Refuses the values that [`Topics::put`] would, for a new topic or for `existing`.
    pub fn validate(&self, request: &TopicRequest, existing: Option<&TopicInfo>) -> Result<(), Problem> {
        self.check(request.clone(), existing.map(|info| &*info.topic)).map(drop)
    }

    pub fn default_partitions(&self) -> u32 {
        DEFAULT_PARTITIONS.min(self.settings.max_partitions)
    }

    async fn store(
        &self,
        context: &Context,
        name: &str,
        request: TopicRequest,
        must_be_new: bool,
    ) -> Result<(TopicView, bool), Problem> {
        self.access.check_unprotected(context, name)?;
        let existing = match self.access.topic_for(context, name, Action::Manage).await {
            Ok(topic) => Some(topic),
            Err(problem) if problem.code == Code::NotFound => None,
            Err(problem) => return Err(problem),
        };
        let asked_ms = Some(self.core.runtime.wall_ms());
        let mut change = TopicChange { must_be_new, asked_ms, ..self.check(request, existing.as_deref())? };
        let asked_partitions = change.partitions;
        if let Some(topic) =
            existing.as_ref().filter(|it| !must_be_new && asked_partitions > Some(it.partition_count()))
        {
            growth::check_leaders(&self.core, &self.reader, topic.id).await?;
        }
        // Placed even if the topic seems to exist: it may have been deleted since this core last heard.
        let replicas = change.replicas.or(existing.as_ref().map(|it| it.settings.replicas)).unwrap_or(DEFAULT_REPLICAS);
        let partitions = change.partitions.unwrap_or(self.default_partitions());
        let placement = placement::for_new_topic(&self.core.view.state(), partitions, replicas);
        if existing.is_none() {
            // A node that is being removed takes no replica, but the one that replaces it will.
            let nodes = self.core.view.state().members.len() as u32;
            change.awaits_nodes = change.replicas.is_none() && nodes < replicas;
            change.replicas = Some(replicas.min(nodes));
        }
        let command = Command::PutTopic { tenant: context.tenant(), name: name.to_owned(), change, placement };
        let record = self.access.audit.record_of(context, "topic.updated", name, serde_json::json!({}));
        let entry = command.audited(record).provided(context.precondition());
        let Outcome::Topic { topic, created } = self.core.control.propose(entry).await? else {
            return unexpected();
        };
        if let Some(partitions) = asked_partitions
            && let Err(problem) = growth::await_end(&self.core, topic, partitions).await
        {
            if !problem.outcome_unknown() {
                let details = serde_json::json!({"partitions": partitions});
                let _ = self.access.audit.act(context, "topic.growth_cancelled", name, details).await;
            }
            return Err(problem);
        }
        await_leaders(&self.core, topic).await;
        let topic = self.core.view.state().topics.get(topic).cloned();
        let topic = topic.ok_or_else(|| Problem::new(Code::Conflict, "the topic was deleted meanwhile"))?;
        Ok((self.view(&topic).await, created))
    }

    pub async fn get(&self, context: &Context, name: &str) -> Result<TopicView, Problem> {
        self.core.control.try_catch_up().await?;
        let topic = self.access.topic_for(context, name, Action::Describe).await?;
        Ok(self.view(&topic).await)
    }

    /// The topics that the caller has a grant on, by name, without their partitions' states.
    pub async fn list(&self, context: &Context) -> Result<Vec<TopicView>, Problem> {
        self.access.permit(context, Rule::Admitted)?;
        self.core.control.try_catch_up().await?;
        let state = self.core.view.state();
        let seen = state.topics.of_tenant(context.tenant()).filter(|topic| context.may(Action::Describe, &topic.name));
        Ok(seen.map(|topic| TopicView::within(&state, topic)).collect())
    }

    /// Deletes a topic with its subscriptions. Each node frees the space as it hears of it.
    pub async fn delete(&self, context: &Context, name: &str) -> Result<(), Problem> {
        self.core.control.try_catch_up().await?;
        self.access.check_unprotected(context, name)?;
        let topic = self.access.topic_for(context, name, Action::Manage).await?;
        let record = |action, subject| self.access.audit.record_of(context, action, subject, serde_json::json!({}));
        // An agent goes with the topic of its tasks.
        let agent = self.core.view.state().agents.get(topic.id).and_then(|_| record("agent.deleted", name_of(&topic)));
        let records = record("topic.deleted", name).into_iter().chain(agent);
        let entry = Command::DeleteTopic { topic: topic.id }.audited(records).provided(context.precondition());
        self.core.control.propose(entry).await.map(drop)
    }

    /// Deletes every event that was acknowledged before the call, settled or not. Offsets go on from where they were.
    pub async fn purge(&self, context: &Context, name: &str) -> Result<PurgeAnswer, Problem> {
        self.core.control.try_catch_up().await?;
        self.access.check_unprotected(context, name)?;
        let topic = self.access.topic_for(context, name, Action::Manage).await?;
        let ends = stream::iter(topic.groups()).map(|group| self.reader.latest_end(group)).buffered(DESCRIBED_AT_ONCE);
        let ends: Vec<Offset> = ends.try_collect().await?;
        let events = |(kept, end): (&weirline_control::Partition, &Offset)| {
            end.0.saturating_sub(kept.floor.0 + kept.compacted.holes_from(kept.floor))
        };
        let purged: u64 = topic.partitions.iter().zip(&ends).map(events).sum();
        let record = self.access.audit.record_of(context, "topic.purged", name, serde_json::json!({"events": purged}));
        self.core.control.propose(Command::PurgeTopic { topic: topic.id, ends }.audited(record)).await?;
        Ok(PurgeAnswer { purged })
    }

    /// The first offset of a partition that was stored at or after `time_ms`, or else its end.
    pub async fn offset_at(
        &self,
        context: &Context,
        topic: &str,
        partition: PartitionId,
        time_ms: u64,
    ) -> Result<Offset, Problem> {
        self.reader.offset_at_time(self.log_to_read(context, topic, partition).await?, time_ms).await
    }

    async fn log_to_read(&self, context: &Context, topic: &str, partition: PartitionId) -> Result<GroupId, Problem> {
        let topic = self.access.topic_for(context, topic, Action::Consume).await?;
        if partition.0 >= topic.partition_count() {
            return Err(Problem::new(Code::NotFound, format!("topic {:?} has no partition {partition}", topic.name)));
        }
        Ok(topic.group(partition))
    }

    /// Up to `max` events from `offset` on, or from the start if that is later. It moves no cursor. A page ends early at
    /// 10,000 events or about 4 MiB.
    pub async fn browse(
        &self,
        context: &Context,
        topic: &str,
        partition: PartitionId,
        offset: Offset,
        max: usize,
    ) -> Result<Page, Problem> {
        let (group, max) = (self.log_to_read(context, topic, partition).await?, max.min(BROWSE_MAX_EVENTS));
        let mut page = Page { events: Vec::new(), stored_ms: Vec::new(), next_offset: offset, unreadable: Vec::new() };
        let mut bytes = 0;
        while page.events.len() < max && bytes < BROWSE_MAX_BYTES {
            let chunk = self.reader.read_latest(group, page.next_offset, BROWSE_MAX_BYTES / 8).await?;
            page.next_offset = page.next_offset.max(chunk.start_offset);
            let mut events = chunk.events_from(page.next_offset);
            while page.events.len() < max && bytes < BROWSE_MAX_BYTES {
                let Some((offset, event)) = events.next() else {
                    page.next_offset = page.next_offset.max(chunk.next_offset);
                    break;
                };
                match event {
                    Ok(event) => {
                        bytes += event.view().size();
                        page.events.push((offset, event.view().to_event()));
                        let batch = chunk.batches.partition_point(|stored| stored.offset <= offset) - 1;
                        page.stored_ms.push(chunk.batches[batch].stored_ms);
                    }
                    Err(cause) => {
                        bytes += UNREADABLE_BYTES;
                        page.pass_over(offset, cause.to_string());
                    }
                }
                page.next_offset = offset + 1;
            }
            // An empty page says that the log ends here, which a deposed leader would say too soon.
            if page.next_offset >= chunk.end_offset
                && (!page.events.is_empty()
                    || self.reader.latest_end(group).await? <= page.next_offset.max(chunk.end_offset))
            {
                break;
            }
        }
        Ok(page)
    }

    fn check(&self, request: TopicRequest, existing: Option<&Topic>) -> Result<TopicChange, Problem> {
        let TopicRequest { partitions, replicas, retention_ms, retention_bytes, on_full, dedup_window_ms, .. } =
            request;
        let (most, nodes) = (self.settings.max_partitions, self.core.view.state().members.len() as u32);
        if partitions.is_some_and(|partitions| !(1..=most).contains(&partitions)) {
            return Err(Problem::invalid(format!("partitions must be from 1 to {most} (limits.partitions)")));
        }
        let changed_replicas =
            replicas.filter(|&replicas| existing.is_none_or(|topic| topic.settings.replicas != replicas));
        if changed_replicas.is_some_and(|replicas| !(1..=nodes).contains(&replicas)) {
            return Err(Problem::invalid(format!("replicas must be from 1 to {nodes}, the number of nodes")));
        }
        for (name, limit) in [("retention_ms", retention_ms), ("retention_bytes", retention_bytes)] {
            if limit == Some(Some(0)) {
                return Err(Problem::invalid(format!("{name} must be at least 1, or null for no limit")));
            }
        }
        let local_retention_ms = request.local_retention_ms;
        let is_tiered = existing.is_some_and(|topic| topic.settings.local_retention_ms.is_some());
        if local_retention_ms.flatten().is_some() && !is_tiered && !self.has_archive {
            return Err(Problem::invalid(
                "local_retention_ms needs an archive: set archive.url in every node's settings",
            ));
        }
        let mut required_attributes = request.required_attributes;
        if required_attributes.as_ref().is_some_and(|names| names.len() > self.settings.limits.attributes) {
            return Err(Problem::invalid("required_attributes names more than an event may have (limits.attributes)"));
        }
        for (index, name) in required_attributes.iter_mut().flatten().enumerate() {
            if !(1..=255).contains(&name.len()) || !name.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
                return Err(Problem::invalid(format!(
                    "required_attributes[{index}] must be 1 to 255 letters and digits"
                )));
            }
            name.make_ascii_lowercase();
        }
        Ok(TopicChange {
            partitions,
            replicas,
            retention_ms,
            retention_bytes,
            on_full,
            dedup_window_ms,
            required_attributes,
            local_retention_ms,
            key_hash: request.key_hash,
            compaction: weirline_control::CompactionChange {
                compact: request.compact,
                delete_retention_ms: request.delete_retention_ms,
                compact_after_ms: request.compact_after_ms,
                expire_keys: request.expire_keys,
            },
            ..TopicChange::default()
        })
    }

    async fn view(&self, topic: &Topic) -> TopicView {
        let over_quota = self.access.quotas.spent_storage_quota(topic.tenant).is_some();
        let describe = |(group, partition): (_, &weirline_control::Partition)| {
            let replicas = partition.nodes();
            let archived_bytes = topic.settings.was_tiered.then(|| partition.archive.bytes_from(partition.floor));
            let compacted_offset = Some(partition.compacted.end).filter(|end| end.0 > 0);
            async move {
                let state = self.reader.describe(group, DESCRIBE_LIMIT).await;
                let known = state.as_ref().ok();
                PartitionState {
                    partition: group.partition,
                    leader: known.map(|state| state.leader),
                    replicas,
                    in_step: known.map(|state| state.in_sync.clone()).unwrap_or_default(),
                    start_offset: known.map(|state| state.start_offset),
                    end_offset: known.map(|state| state.end_offset),
                    stored_bytes: known.map(|state| state.stored_bytes),
                    local_start_offset: archived_bytes.and(known).map(|state| state.log_start.max(state.start_offset)),
                    archived_bytes,
                    compacted_offset,
                    full: over_quota || known.is_some_and(|state| state.full),
                    problem: state.err().map(|problem| problem.detail),
                }
            }
        };
        let states = stream::iter(topic.groups().zip(&topic.partitions)).map(describe).buffered(DESCRIBED_AT_ONCE);
        let partition_states = states.collect().await;
        TopicView { partition_states, ..TopicView::within(&self.core.view.state(), topic) }
    }
}
