//! The one path of a publish, for every adapter and service: [`Publisher::accept`] checks, claims, appends and charges.
//!
//! What it stores is a [`Publication`]: a producer's own `batch`, Kafka's `records`, or `loose` events that this core sorts into batches.

mod batch;
mod claims;
mod held;
mod loose;
mod numbered;
mod records;
mod timing;

use std::collections::BTreeMap;
use std::future::{Future, ready};
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::Either;
use serde::Serialize;
use weirline_access::{Access, Action, Context, EventCheck, Scope};
use weirline_control::Topic;
use weirline_core::{Code, Core, Problem, Report, core_endpoint};
use weirline_partition::{Appended, Dedup, Partitions};
use weirline_record::{
    Attributes, Batch, Event, KeyHasher, Limits, NodeId, Offset, PartitionId, ProducerId, TenantId, TopicId,
};
use weirline_replica::GroupId;
use weirline_runtime::{Budget, Reservation};

use self::batch::ProducerBatch;
pub(crate) use self::claims::Claims;
pub use self::claims::REPLY_TO;
use self::held::{Held, Line};
use self::loose::Loose;
pub use self::numbered::Numbered;
use self::records::Records;
use self::timing::Timing;
use crate::schemas::{Checker, Submitted};
use crate::settings::Settings;

/// Where one event is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, schemars::JsonSchema)]
pub struct Stored {
    pub partition: PartitionId,
    pub offset: Offset,
    /// The dedup window knew it, and this is its first position.
    pub duplicate: bool,
    /// It waits for its `deliverafter`, and `offset` means nothing.
    #[serde(skip)]
    pub scheduled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum PublishOutcome {
    /// Nothing of the request will ever appear.
    Rejected,
    /// No event is known to be stored, but some may be.
    Unknown,
    /// Some events are stored and others are not, or may not be.
    Partial,
}

#[derive(Clone, Debug)]
pub struct PublishFailure {
    pub problem: Problem,
    pub outcome: PublishOutcome,
    /// One for each event, in input order; empty when the outcome is `Rejected`.
    pub results: Vec<Result<Stored, Rc<Problem>>>,
}

impl From<Problem> for PublishFailure {
    /// For a refusal that came before any append.
    fn from(problem: Problem) -> PublishFailure {
        PublishFailure { problem, outcome: PublishOutcome::Rejected, results: Vec::new() }
    }
}

/// What a producer needs to send straight to the owning cores.
#[derive(Clone, Debug)]
pub struct TopicRoute {
    pub id: TopicId,
    /// `None` for a partition whose leader is not known.
    pub partitions: Vec<Option<PartitionRoute>>,
    /// The topic has a dedup window, so a keyless event goes by the hash of its `source` and `id`.
    pub route_by_identity: bool,
    pub key_hash: KeyHasher,
}

#[derive(Clone, Debug)]
pub struct PartitionRoute {
    pub node: NodeId,
    /// `host:port` of the core that owns the leader's replica.
    pub quic: String,
}

/// Events on their way into one topic.
trait Publication: 'static {
    /// Whether the caller has waited for the tenant's rates. If not, a rate that is spent refuses it.
    const IS_PACED: bool;
    type Stored;

    /// Its events, and their bytes before any compression.
    fn size(&self) -> (usize, usize);

    fn timing(&self) -> Timing;

    /// For a topic that has schemas.
    fn submitted(&self) -> Submitted;

    /// Finds each event's partition, in the one walk over them. `check` sees each first.
    fn place(
        &mut self,
        partitions: &Partitions,
        topic: &Topic,
        check: impl FnMut(Attributes<'_>, u32) -> Result<(), Problem>,
    ) -> Result<(), Problem>;

    /// Those of one line reach the log in the order of their calls.
    fn line(&self, topic: &Topic) -> Option<Line>;

    /// One that has a line takes its place in the log inside this call.
    fn append(
        self,
        partitions: &Partitions,
        topic: &Topic,
    ) -> Result<impl Future<Output = Result<Self::Stored, Problem>> + 'static + use<Self>, Problem>;
}

#[inline]
fn check_event(allowed: &EventCheck<'_>, topic: &Topic, event: Attributes<'_>) -> Result<(), Problem> {
    allowed.check(event)?;
    if topic.settings.compact && event.key().is_none() {
        let needed = if event.kafka().is_some() { "a key, and no other partitionkey" } else { "a partitionkey" };
        let detail = format!("topic {:?} is compacted, so each event needs {needed}", topic.name);
        return Err(Problem::new(Code::InvalidEvent, detail));
    }
    // `specversion` is implied by the encoding.
    let lacks = |name: &&String| *name != "specversion" && event.attribute(name).is_none();
    match topic.settings.required_attributes.iter().find(lacks) {
        Some(name) => {
            Err(Problem::new(Code::InvalidEvent, format!("topic {:?} requires the attribute {name:?}", topic.name)))
        }
        None => Ok(()),
    }
}

pub struct Publisher {
    core: Rc<Core>,
    access: Rc<Access>,
    partitions: Rc<Partitions>,
    limits: Limits,
    budget: Budget,
    held: Rc<Held>,
}

impl Publisher {
    pub(crate) fn new(
        core: &Rc<Core>,
        access: &Rc<Access>,
        partitions: &Rc<Partitions>,
        checker: &Rc<Checker>,
        settings: &Settings,
    ) -> Publisher {
        Publisher {
            core: core.clone(),
            access: access.clone(),
            partitions: partitions.clone(),
            limits: settings.limits,
            budget: Budget::new(settings.storage.publish_memory_bytes),
            held: Held::new(core, partitions, checker),
        }
    }

    /// An empty reservation in this core's memory for publishes. [Cover](Reservation::cover) a body with it as that is
    /// read, and hold it until the answer. `payer` is the caller's [`Context::payer`].
    pub fn memory(&self, payer: Option<TenantId>) -> Reservation {
        self.budget.open(payer.map(|tenant| tenant.0))
    }

    /// Stores `events`, on any core of any node, and gives their positions in input order. One invalid event rejects all
    /// of them. Those of one partition are stored together or not at all.
    pub async fn publish(
        &self,
        context: &Context,
        topic: &str,
        events: Vec<Event>,
    ) -> Result<Vec<Stored>, PublishFailure> {
        self.publish_with(context, topic, events, Dedup::Identity).await
    }

    /// The same, with a choice of what the topic's dedup window takes for a repeat.
    pub async fn publish_with(
        &self,
        context: &Context,
        topic: &str,
        events: Vec<Event>,
        dedup: Dedup,
    ) -> Result<Vec<Stored>, PublishFailure> {
        self.publish_numbered(context, topic, events, dedup, None).await
    }

    /// The same. If it is `numbered`, a repeat through any node gets the first positions, and stores only what is missing.
    pub async fn publish_numbered(
        &self,
        context: &Context,
        topic: &str,
        events: Vec<Event>,
        dedup: Dedup,
        numbered: Option<Numbered>,
    ) -> Result<Vec<Stored>, PublishFailure> {
        let topic = self.access.topic_for(context, topic, Action::Publish).await?;
        conclude(self.accept(context, &topic, Loose::new(events, dedup).numbered(numbered), Claims::default())?.await?)
    }

    /// Looks up who leads each partition of a topic, as far as this node knows.
    pub async fn route(&self, context: &Context, topic: &str, action: Action) -> Result<TopicRoute, Problem> {
        let topic = self.access.topic_within(context, topic, action, Scope::AnySubscription).await?;
        let partitions = topic.groups().map(|group| self.leader_route(group)).collect();
        // A consumer has no use for the hash, and one of the first release cannot read a route that names another.
        let key_hash = if action == Action::Publish { topic.settings.key_hash } else { KeyHasher::default() };
        Ok(TopicRoute { id: topic.id, partitions, route_by_identity: topic.settings.dedup_window_ms > 0, key_hash })
    }

    /// For a consumer of many topics: each core that leads a partition of those that match, and that it may consume.
    pub async fn route_of_many(&self, context: &Context, pattern: &str) -> Result<TopicRoute, Problem> {
        weirline_access::check_pattern("the pattern", pattern)?;
        self.access.permit(context, weirline_access::Rule::Admitted)?;
        self.core.presence.serving().await?;
        let state = self.core.view.state();
        let topics = weirline_control::delivery::matching(&state.topics, context.tenant(), pattern);
        let granted = topics.filter(|topic| context.may_within(Action::Consume, &topic.name, Scope::AnySubscription));
        let leader = |group: GroupId| Some((state.address_of(group, self.core.leaders.leader_of(group)?)?, group));
        let leaders = BTreeMap::from_iter(granted.flat_map(|topic| topic.groups()).filter_map(leader));
        let mut partitions: Vec<_> = leaders.into_values().map(|group| self.leader_route(group)).collect();
        // A route has at least one partition.
        partitions.resize(partitions.len().max(1), None);
        Ok(TopicRoute { id: TopicId::default(), partitions, route_by_identity: false, key_hash: KeyHasher::default() })
    }

    fn leader_route(&self, group: GroupId) -> Option<PartitionRoute> {
        let (state, node) = (self.core.view.state(), self.core.leaders.leader_of(group)?);
        let quic = core_endpoint(&state.members.get(&node)?.profile.quic, state.address_of(group, node)?.core)?;
        Some(PartitionRoute { node, quic })
    }

    /// Checks a producer's batch in place and gives it its turn, inside this call: the order of calls is the order in the log.
    /// The future ends once the batch is durable. Only the core that owns the partition's leader takes it.
    pub fn publish_batch(
        &self,
        context: &Context,
        topic: TopicId,
        partition: PartitionId,
        batch: Bytes,
    ) -> impl Future<Output = Result<Appended, Problem>> + use<> {
        self.publish_or_schedule(context, (topic, partition), batch, false)
    }

    /// The same. Unless the producer `may_schedule`, an event whose `deliverafter` is in the future is refused.
    pub fn publish_or_schedule(
        &self,
        context: &Context,
        (topic, partition): (TopicId, PartitionId),
        batch: Bytes,
        may_schedule: bool,
    ) -> impl Future<Output = Result<Appended, Problem>> + use<> {
        let take = || {
            let topic = self.access.topic_by_id(context, topic, Action::Publish)?;
            let batch = ProducerBatch::verify(&topic, partition, batch, &self.limits, may_schedule)?;
            self.accept(context, &topic, batch, Claims::default())
        };
        take().map_or_else(|problem| Either::Left(ready(Err(problem))), Either::Right)
    }

    /// As [`Publisher::publish_batch`], for a batch of Kafka records, which was checked as it was built. If it
    /// `has_stray_key`, one that belongs to another partition, the topic says so before the batch is stored.
    pub fn publish_records(
        &self,
        context: &Context,
        topic: TopicId,
        partition: PartitionId,
        batch: Batch,
        has_stray_key: bool,
    ) -> impl Future<Output = Result<Appended, Problem>> + use<> {
        let take = || {
            let topic = self.access.topic_by_id(context, topic, Action::Publish)?;
            self.accept(context, &topic, Records::new(&topic, partition, batch), Claims::of_records(has_stray_key))
        };
        take().map_or_else(|problem| Either::Left(ready(Err(problem))), Either::Right)
    }

    /// An id for an idempotent Kafka producer.
    pub fn new_kafka_producer(&self) -> ProducerId {
        weirline_partition::new_kafka_producer(self.core.runtime.wall_ms(), self.core.runtime.random())
    }

    /// Publishes a request, which makes `claims` of its own.
    pub(crate) async fn publish_claiming(
        &self,
        context: &Context,
        topic: &str,
        request: Event,
        claims: Claims,
    ) -> Result<Vec<Stored>, PublishFailure> {
        let topic = self.access.topic_for(context, topic, Action::Publish).await?;
        conclude(self.accept(context, &topic, Loose::new(vec![request], Dedup::Identity), claims)?.await?)
    }

    pub(crate) fn report(&self, out: &mut Report) {
        self.held.checker.report(out);
        out.gauge("publish_memory_bytes", "Memory held by publishes in flight").add(self.budget.used_bytes() as u64);
        out.gauge("publish_memory_waiters", "Publishes that wait for that memory").add(self.budget.waiters() as u64);
    }

    /// Takes a publication of a caller who may publish to `topic`. The future ends once it is durable.
    ///
    /// It waits for nothing, so that the order of calls can be the order in the log.
    fn accept<P: Publication>(
        &self,
        context: &Context,
        topic: &Rc<Topic>,
        mut publication: P,
        mut claims: Claims,
    ) -> Result<impl Future<Output = Result<P::Stored, Problem>> + use<P>, Problem> {
        self.core.view.state().links.check_writable(topic.id)?;
        if P::IS_PACED { self.access.quotas.check_stored_bytes(context) } else { self.access.quotas.check(context) }?;
        let (allowed, timing) = (self.access.event_check(context, topic), publication.timing());
        publication.place(&self.partitions, topic, |event, index| {
            check_event(&allowed, topic, event).map_err(|problem| problem.at_event(index))?;
            timing.check(event, || self.core.runtime.wall_ms()).map_err(|problem| problem.at_event(index))?;
            claims.note(context, topic, event, index);
            Ok(())
        })?;
        let ((events, bytes), line) = (publication.size(), publication.line(topic));
        let stored = if claims.is_empty() && topic.schemas.is_empty() && !line.is_some_and(|line| self.held.has(line)) {
            Either::Left(publication.append(&self.partitions, topic)?)
        } else {
            Either::Right(self.held.append_in_turn(context, topic, publication, claims))
        };
        self.access.quotas.charge(context, events, bytes);
        Ok(stored)
    }
}

fn conclude(results: Vec<Result<Stored, Rc<Problem>>>) -> Result<Vec<Stored>, PublishFailure> {
    let problems = || results.iter().filter_map(|result| result.as_ref().err());
    let Some(first) = problems().next() else { return Ok(results.into_iter().flatten().collect()) };
    let unknown = problems().find(|problem| problem.outcome_unknown());
    let problem = Problem::clone(unknown.unwrap_or(first));
    let outcome = match (results.iter().any(Result::is_ok), unknown) {
        (true, _) => PublishOutcome::Partial,
        (false, Some(_)) => PublishOutcome::Unknown,
        (false, None) => return Err(problem.into()),
    };
    Err(PublishFailure { problem, outcome, results })
}
