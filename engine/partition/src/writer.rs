//! Appending from any core, for callers that have no producer id of their own, such as HTTP's.
//!
//! One append has an id from a pool to itself, and may then be retried through a change of leader without being stored
//! twice. Ids are reused after a success, so that the partitions do not have to remember one for each request.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use weirline_control::{Routing, Topic};
use weirline_core::{Code, Core, Problem, Retry};
use weirline_record::{Batch, PartitionId, ProducerId, TopicId, first_sequence, suggested_start};
use weirline_replica::GroupId;

use crate::append::AppendBatch;
use crate::{Appended, Dedup};

/// The most idle producer ids that a core keeps for one partition.
const IDLE_PRODUCERS: usize = 64;
/// For so long after a change of routing, a request that may be a repeat is first tried where it would have gone before.
const ROUTING_KEPT_MS: u64 = 60 * 60 * 1000;

pub struct Writer {
    core: Rc<Core>,
    /// Each with its next sequence number.
    idle: RefCell<BTreeMap<GroupId, Vec<(ProducerId, u64)>>>,
    /// Turns the keyless events of each request to another partition.
    turn: Cell<u32>,
}

impl Writer {
    pub(crate) fn new(core: &Rc<Core>) -> Rc<Writer> {
        let writer = Rc::new(Writer { core: core.clone(), idle: RefCell::default(), turn: Cell::default() });
        core.view.on_change(&writer, |writer, change| {
            for group in change.placed.iter().filter(|&&group| !writer.exists(group)) {
                writer.idle.borrow_mut().remove(group);
            }
        });
        writer
    }

    fn exists(&self, group: GroupId) -> bool {
        self.core.view.state().topics.partition(group).is_some()
    }

    /// Appends through the partition's leader, once, whatever the retries. The batch's own producer id is replaced.
    pub async fn append(&self, group: GroupId, batch: Batch) -> Result<Appended, Problem> {
        self.append_with(group, Dedup::Identity, |producer, sequence| batch.with_sequence(producer, sequence)).await
    }

    /// As [`Writer::append`], for a batch that is built with the producer id and sequence that it is given.
    pub async fn append_with(
        &self,
        group: GroupId,
        dedup: Dedup,
        build: impl FnOnce(ProducerId, u64) -> Batch,
    ) -> Result<Appended, Problem> {
        self.append_routed(group, dedup, None, build).await
    }

    /// The same. With the number of a `routing`, it is refused as [`Code::Misrouted`] if the topic has a later one.
    pub async fn append_routed(
        &self,
        group: GroupId,
        dedup: Dedup,
        routing: Option<u32>,
        build: impl FnOnce(ProducerId, u64) -> Batch,
    ) -> Result<Appended, Problem> {
        let fresh = |start| (ProducerId(self.core.runtime.random().max(1)), start);
        let idle = self.idle.borrow_mut().get_mut(&group).and_then(Vec::pop);
        let (mut producer, mut sequence) = idle.unwrap_or_else(|| fresh(first_sequence(self.core.runtime.wall_ms())));
        let mut batch = build(producer, sequence);
        let give_up_at = self.core.runtime.now() + self.core.settings.timing.request_timeout();
        loop {
            let request = AppendBatch { group, dedup, routing, batch: vec![batch.bytes().clone()] };
            match self.core.leaders.call(group, request, Retry::Always).await {
                Ok(appended) if !self.exists(group) => return Ok(appended),
                Ok(appended) => {
                    let mut idle = self.idle.borrow_mut();
                    let idle = idle.entry(group).or_default();
                    idle.extend((idle.len() < IDLE_PRODUCERS).then_some((producer, sequence + 1)));
                    return Ok(appended);
                }
                Err(problem) if problem.code != Code::UnknownProducer => return Err(problem),
                Err(problem) if problem.outcome_unknown() => {
                    return Err(Problem::unavailable("the write was interrupted").with_unknown_outcome());
                }
                Err(_) if self.core.runtime.now() >= give_up_at => {
                    return Err(Problem::unavailable("the partition has more new producers than it can remember"));
                }
                Err(problem) => (producer, sequence) = fresh(suggested_start(&problem.detail)),
            }
            batch = batch.with_sequence(producer, sequence);
        }
    }

    /// Appends a batch under its own producer id and sequence, through the partition's leader.
    pub async fn forward(
        &self,
        group: GroupId,
        dedup: Dedup,
        routing: Option<u32>,
        batch: Batch,
    ) -> Result<Appended, Problem> {
        let request = AppendBatch { group, dedup, routing, batch: vec![batch.into_bytes()] };
        self.core.leaders.call(group, request, Retry::Always).await
    }

    /// The first routing of a topic under which a producer may still repeat a batch.
    pub fn first_routing_in_use(&self, topic: &Topic) -> Routing {
        let is_recent = |until_ms: u64| until_ms.saturating_add(ROUTING_KEPT_MS) > self.core.runtime.wall_ms();
        topic.past_routings.iter().find(|past| is_recent(past.1)).map_or_else(|| topic.routing(), |past| past.0)
    }

    /// The routing that follows one that a leader has refused, and the topic as it is now.
    pub async fn routing_after(&self, topic: TopicId, refused: Routing) -> Result<(Rc<Topic>, Routing), Problem> {
        let find = || {
            let topic = self.core.view.state().topics.get(topic)?.clone();
            let mut known = topic.past_routings.iter().map(|past| past.0).chain([topic.routing()]);
            let next = known.find(|routing| routing.number > refused.number)?;
            Some((topic, next))
        };
        if find().is_none() {
            self.core.control.catch_up().await?;
        }
        find().ok_or_else(|| Problem::new(Code::NotFound, "the topic has been deleted"))
    }

    /// The next partition in turn, passing over those whose leader is known to be down.
    pub fn keyless_partition(&self, topic: &Topic) -> PartitionId {
        let is_up = |partition: &PartitionId| {
            let leader = self.core.leaders.leader_of(topic.group(*partition));
            leader.is_some_and(|node| self.core.view.state().is_live(node))
        };
        let next = || {
            self.turn.update(|turn| turn.wrapping_add(1));
            // Mixed, so that a caller that alternates between topics does not keep meeting the same partitions.
            let mixed = u64::from(self.turn.get().wrapping_mul(0x9e37_79b9));
            PartitionId(((mixed * u64::from(topic.partition_count())) >> 32) as u32)
        };
        std::iter::repeat_with(next).take(16).find(is_up).unwrap_or_else(next)
    }
}
