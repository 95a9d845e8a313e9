//! The one path of a publish: checks, routing, and the append at each partition's leader.

use std::collections::BTreeMap;
use std::future::Future;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::{Either, join_all};
use serde::Serialize;
use weirline_control::Topic;
use weirline_core::core_endpoint;
use weirline_partition::Appended;
use weirline_record::{
    Batch, BatchBuilder, Event, EventRef, NodeId, Offset, PartitionId, TopicId, partition_for_identity,
    partition_for_key,
};

use crate::admission::EventCheck;
use crate::request::{Claims, append_in_turn};
use crate::{Action, Code, Context, Dedup, Engine, Problem, Scope};

/// Where one event is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Stored {
    pub partition: PartitionId,
    pub offset: Offset,
    /// The dedup window knew it, and this is its first position.
    pub duplicate: bool,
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
}

#[derive(Clone, Debug)]
pub struct PartitionRoute {
    pub node: NodeId,
    /// `host:port` of the core that owns the leader's replica.
    pub quic: String,
}

pub(crate) fn check_event(allowed: &EventCheck<'_>, topic: &Topic, event: EventRef<'_>) -> Result<(), Problem> {
    allowed.check(event)?;
    // `specversion` is implied by the encoding.
    let lacks = |name: &&String| *name != "specversion" && event.attribute(name).is_none();
    match topic.settings.required_attributes.iter().find(lacks) {
        Some(name) => {
            Err(Problem::new(Code::InvalidEvent, format!("topic {:?} requires the attribute {name:?}", topic.name)))
        }
        None => Ok(()),
    }
}

impl Engine {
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
        self.store(context, topic, events, dedup, Some(Claims::default())).await
    }

    /// `claims` is `None` for a request, which has made its own.
    pub(crate) async fn store(
        &self,
        context: &Context,
        topic: &str,
        events: Vec<Event>,
        dedup: Dedup,
        mut claims: Option<Claims>,
    ) -> Result<Vec<Stored>, PublishFailure> {
        let shard = &self.shard;
        let topic = shard.topic_for(context, topic, Action::Publish).await?;
        shard.check_quotas(context)?;
        let allowed = EventCheck::new(shard, context, &topic);
        let (count, mut keyless) = (topic.partition_count(), None);
        let mut shares: BTreeMap<PartitionId, Vec<usize>> = BTreeMap::new();
        for (index, event) in events.iter().map(Event::view).enumerate() {
            check_event(&allowed, &topic, event).map_err(|problem| problem.at_event(index as u32))?;
            claims.iter_mut().for_each(|claims| claims.note(context, &topic, event, index as u32));
            let partition = match event.partition_key() {
                Some(key) => partition_for_key(key, count),
                None if topic.settings.dedup_window_ms > 0 => partition_for_identity(event.source(), event.id(), count),
                None => *keyless.get_or_insert_with(|| shard.partitions.writer.keyless_partition(&topic)),
            };
            shares.entry(partition).or_default().push(index);
        }

        shard.charge(context, events.len(), events.iter().map(|event| event.bytes().len()).sum());
        if let Some(claims) = claims.filter(|claims| !claims.is_empty()) {
            Box::pin(claims.make(shard, context)).await?;
        }
        let append = |(&partition, indexes): (&PartitionId, &Vec<usize>)| {
            let mut builder =
                BatchBuilder::with_capacity(indexes.iter().map(|&index| events[index].bytes().len()).sum());
            indexes.iter().for_each(|&index| builder.push(events[index].view()));
            shard.relay(topic.group(partition), dedup, |producer, sequence| builder.finish(producer, sequence))
        };
        let appends: Vec<_> = shares.iter().map(append).collect();
        let mut results = vec![None; events.len()];
        drop(events);
        let answers = join_all(appends).await;

        for ((&partition, indexes), answer) in shares.iter().zip(answers) {
            let answer = answer.map_err(Rc::new);
            for (at, &index) in indexes.iter().enumerate() {
                let position = answer.as_ref().map(|appended| appended.position(at)).map_err(Rc::clone);
                results[index] = Some(position.map(|(offset, duplicate)| Stored { partition, offset, duplicate }));
            }
        }
        conclude(results.into_iter().flatten().collect())
    }

    /// Looks up who leads each partition of a topic, as far as this node knows.
    pub async fn route(&self, context: &Context, topic: &str, action: Action) -> Result<TopicRoute, Problem> {
        let shard = &self.shard;
        let topic = shard.topic_within(context, topic, action, Scope::AnySubscription).await?;
        let route = |group| {
            let (state, node) = (shard.state(), shard.leader_of(group)?);
            let quic = core_endpoint(&state.members.get(&node)?.profile.quic, state.address_of(group, node)?.core)?;
            Some(PartitionRoute { node, quic })
        };
        let partitions = topic.groups().map(route).collect();
        Ok(TopicRoute { id: topic.id, partitions, route_by_identity: topic.settings.dedup_window_ms > 0 })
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
        let accept = || {
            let topic = self.shard.topic_by_id(context, topic, Action::Publish)?;
            let count = topic.partition_count();
            if partition.0 >= count {
                return Err(Problem::invalid(format!("topic {:?} has no partition {partition}", topic.name)));
            }
            self.shard.check_stored_bytes(context)?;
            let allowed = EventCheck::new(&self.shard, context, &topic);
            let batch = Batch::validate(batch, self.limits())?;
            let mut claims = Claims::default();
            for (event, index) in batch.iter().zip(0..) {
                check_event(&allowed, &topic, event).map_err(|problem| problem.at_event(index))?;
                claims.note(context, &topic, event, index);
                // Order within a key rests on every producer using the one hash.
                if let Some(home) =
                    event.partition_key().map(|key| partition_for_key(key, count)).filter(|&home| home != partition)
                {
                    let detail = format!("its partitionkey belongs to partition {home}, not {partition}");
                    return Err(Problem::new(Code::InvalidEvent, detail).at_event(index));
                }
            }
            let (events, bytes) = (batch.count() as usize, batch.bytes().len());
            let (shard, group) = (&self.shard, topic.group(partition));
            let accepted = if claims.is_empty() && !shard.requests.held.has_line(group, batch.producer()) {
                Either::Left(shard.partitions.appender.append(group, batch, Dedup::Identity)?)
            } else {
                Either::Right(append_in_turn(shard, context, group, (batch, claims)))
            };
            shard.charge(context, events, bytes);
            Ok(accepted)
        };
        let accepted = accept();
        async move {
            match accepted? {
                Either::Left(accepted) => accepted.committed().await,
                Either::Right(held) => held.await,
            }
        }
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
