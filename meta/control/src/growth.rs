//! Giving a topic more partitions.
//!
//! A key's partition is its hash modulo the count, so keys move. While a topic is growing, each leader takes no batch,
//! writes a [`GrowthMark`] to its log and reports where that log ends. The entry with the last report adds the partitions.
//! So every event is on one side of a [`Growth`] or the other, and a growth that cannot finish is simply dropped.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use weirline_record::{Attributes, KeyHasher, NodeId, Offset, PartitionId, TenantId, TopicId, partition_for_identity};

use crate::{
    Order, Outcome, Partition, Refusal, State, Topic, TopicKind, Topics, cursor_groups, descriptors, quotas, topics,
};

pub const GROWTHS_PER_TOPIC: usize = 64;
const PAST_ROUTINGS: usize = 16;
const INDEX_BITS: u32 = 40;

/// One rise of a topic's number of partitions.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Growth {
    /// Where each partition that there was before it ended.
    pub ends: Vec<Offset>,
    /// By the latest of the leaders' clocks.
    pub at_ms: u64,
}

impl Growth {
    pub fn partitions_before(&self) -> u32 {
        self.ends.len() as u32
    }

    /// The partitions, with their ends, that had keys which belong to `partition` once there are `count`.
    pub fn sources_of(&self, partition: PartitionId, count: u32) -> impl Iterator<Item = (PartitionId, Offset)> {
        let (mut divisor, mut rest) = (count, self.partitions_before());
        while rest > 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
        let all = (0..).map(PartitionId).zip(self.ends.iter().copied());
        all.filter(move |(source, _)| source.0 % divisor == partition.0 % divisor && *source != partition)
    }
}

/// Names an attempt to grow: a part of its cluster's id, and the index of the entry that began it. It is never 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GrowthMark(pub u64);

impl GrowthMark {
    fn at(state: &State) -> GrowthMark {
        GrowthMark(state.cluster.as_ref().map_or(0, |cluster| cluster.id) << INDEX_BITS | state.applied_index)
    }

    /// Whether `state` has yet to hear how this attempt ended. A mark that a log has from another cluster means nothing.
    pub fn is_open(self, state: &State, topic: TopicId) -> bool {
        let now = GrowthMark::at(state);
        let is_ahead = self.0 >> INDEX_BITS == now.0 >> INDEX_BITS && self > now;
        is_ahead || state.topics.growing(topic).is_some_and(|growing| growing.mark == self)
    }
}

/// A growth that waits for the ends of the partitions.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Growing {
    pub mark: GrowthMark,
    pub ends: BTreeMap<PartitionId, Offset>,
    /// The nodes of each new partition.
    placement: Vec<Vec<NodeId>>,
    at_ms: u64,
}

impl Growing {
    pub fn added(&self) -> u32 {
        self.placement.len() as u32
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum GrowthStep {
    /// From one leader, whose marks have committed: each partition, its end, and the leader's term.
    Report { leader: NodeId, ends: Vec<(PartitionId, Offset, u64)>, at_ms: u64 },
    /// Unless more partitions have been reported meanwhile.
    Cancel { reported: u32 },
}

/// How events choose their partitions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Routing {
    /// Rises with each change of the rest.
    pub number: u32,
    pub partitions: u32,
    pub key_hash: KeyHasher,
    /// The topic has a dedup window, so a keyless event goes by its `source` and `id`.
    pub by_identity: bool,
}

impl Routing {
    /// `None` for an event that may go anywhere.
    #[inline]
    pub fn home_of(self, event: Attributes<'_>) -> Option<PartitionId> {
        match event.partition_key() {
            Some(key) => Some(self.key_hash.partition(key.as_bytes(), self.partitions)),
            None => self.by_identity.then(|| partition_for_identity(event.source(), event.id(), self.partitions)),
        }
    }
}

/// Each stretch of a log that may have an event, the newest first. `home` gives its partition for a count, if it has one.
pub(crate) fn homes(topic: &Topic, home: impl Fn(u32) -> Option<PartitionId>) -> Vec<(PartitionId, Range<Offset>)> {
    let end = |generation: usize, partition: PartitionId| match topic.growths.get(generation) {
        Some(growth) => growth.ends.get(partition.0 as usize).copied().unwrap_or_default(),
        None => Offset(u64::MAX),
    };
    let of_generation = |generation: usize| {
        let count = topic.partitions_in(generation);
        let partitions = home(count).map_or(0..count, |home| home.0..home.0 + 1).map(PartitionId);
        partitions.map(move |partition| {
            let start = generation.checked_sub(1).map_or(Offset(0), |before| end(before, partition));
            (partition, start..end(generation, partition))
        })
    };
    (0..=topic.growths.len()).rev().flat_map(of_generation).filter(|(_, offsets)| !offsets.is_empty()).collect()
}

pub(crate) fn key_homes(topic: &Topic, key: &[u8]) -> Vec<(PartitionId, Range<Offset>)> {
    homes(topic, |count| (topic.settings.order == Order::Key).then(|| topic.settings.key_hash.partition(key, count)))
}

/// Remembers the routing that a topic had until `now_ms`, if it has another now.
pub(crate) fn note_routing(topic: &mut Topic, before: Routing, now_ms: u64) {
    if topic.routing() != before {
        topic.past_routings.push((before, now_ms));
        topic.past_routings.drain(..topic.past_routings.len().saturating_sub(PAST_ROUTINGS));
    }
}

/// The partitions that a tenant is about to gain.
pub(crate) fn promised(topics: &Topics, tenant: TenantId) -> u64 {
    let own = topics.growing.iter().filter(|&(&id, _)| topics.get(id).is_some_and(|topic| topic.tenant == tenant));
    own.map(|(_, growing)| u64::from(growing.added())).sum()
}

/// The nodes of the partitions that `topic` lacks of `count`, out of a placement for that many. It changes nothing.
pub(crate) fn plan(
    state: &State,
    topic: &Topic,
    count: u32,
    placement: &[Vec<NodeId>],
) -> Result<Vec<Vec<NodeId>>, Refusal> {
    let present = topic.partition_count();
    let added = count.checked_sub(present).ok_or(Refusal::FewerPartitions(present))?;
    match state.topics.growing(topic.id).map(Growing::added) {
        _ if added == 0 => return Ok(Vec::new()),
        Some(under_way) if under_way == added => return Ok(Vec::new()),
        Some(under_way) => return Err(Refusal::Growing(present + under_way)),
        None => {}
    }
    if topic.kind != TopicKind::Events || state.agents.get(topic.id).is_some() {
        return Err(Refusal::PartitionsFixed(present));
    }
    if topic.growths.len() >= GROWTHS_PER_TOPIC {
        return Err(Refusal::TooManyGrowths);
    }
    let placement = placement.get(..added as usize).ok_or(Refusal::Outdated)?;
    if state.is_migrating() || !placement.iter().all(|nodes| topics::can_hold(state, nodes)) {
        return Err(Refusal::Outdated);
    }
    quotas::check_more_partitions(state, topic.tenant, placement.len())?;
    let mut members = state.members.clone();
    let partitions: Vec<_> = placement.iter().map(|nodes| Partition::new(nodes, 0, &mut members)).collect();
    descriptors::check(state, placement.iter().chain(&cursor_groups::needed_by(state, &partitions)))?;
    Ok(placement.to_vec())
}

pub(crate) fn begin(state: &mut State, topic: TopicId, placement: Vec<Vec<NodeId>>) {
    if !placement.is_empty() {
        let growing = Growing { mark: GrowthMark::at(state), ends: BTreeMap::new(), placement, at_ms: 0 };
        state.topics.growing.insert(topic, growing);
    }
}

/// Refuses another topic's growths unless they lead up to `count` partitions.
pub(crate) fn check_copied(growths: &[Growth], count: u32) -> Result<(), Refusal> {
    let counts = [0].into_iter().chain(growths.iter().map(Growth::partitions_before)).chain([count]);
    let is_sound = growths.len() <= GROWTHS_PER_TOPIC && counts.is_sorted_by(|before, after| before < after);
    is_sound.then_some(()).ok_or(Refusal::UnsoundGrowths)
}

pub(crate) fn apply(state: &mut State, id: TopicId, mark: GrowthMark, step: GrowthStep) -> Outcome {
    let Some(count) = state.topics.get(id).map(|topic| topic.partition_count()) else { return Outcome::Done };
    let Some(mut growing) = state.topics.growing.extract_if(id..=id, |_, it| it.mark == mark).next().map(|it| it.1)
    else {
        return Outcome::Done;
    };
    match step {
        GrowthStep::Cancel { reported } if reported as usize >= growing.ends.len() => return Outcome::Done,
        GrowthStep::Cancel { .. } => {}
        GrowthStep::Report { leader, ends, at_ms } => {
            growing.at_ms = growing.at_ms.max(at_ms);
            for (partition, end, term) in ends.into_iter().filter(|(partition, ..)| partition.0 < count) {
                growing.ends.entry(partition).or_insert(end);
                // No route with the new count may name a leader from before the mark.
                let stored = state.topics.partition_mut(weirline_replica::GroupId { topic: id, partition });
                if let Some(stored) = stored.filter(|it| it.leader.is_none_or(|(_, known)| known < term)) {
                    stored.leader = Some((leader, term));
                }
            }
        }
    }
    if growing.ends.len() < count as usize {
        state.topics.growing.insert(id, growing);
        return Outcome::Done;
    }
    // An agent may have taken the topic for its tasks since.
    if state.agents.get(id).is_some() {
        return Outcome::Done;
    }
    let before = state.topics.by_id[&id].routing();
    add_partitions(state, id, growing.placement);
    let topic = state.topics.topic_mut(id);
    topic.growths.push(Growth { ends: growing.ends.into_values().collect(), at_ms: growing.at_ms });
    note_routing(topic, before, growing.at_ms);
    Outcome::Topic { topic: id, created: false }
}

pub(crate) fn add_partitions(state: &mut State, id: TopicId, placement: Vec<Vec<NodeId>>) {
    if placement.is_empty() {
        return;
    }
    for mut nodes in placement {
        // A node may have been removed while the leaders reported.
        nodes.retain(|node| state.members.contains_key(node));
        if nodes.is_empty() {
            nodes = state.topics.by_id[&id].partitions[0].nodes();
        }
        // A view without this partition takes a replica with a lower incarnation for one that a restore has left behind.
        let partition = Partition::new(&nodes, state.topics.deleted_incarnation, &mut state.members);
        state.topics.add_partition(id, partition);
    }
    cursor_groups::assign(state, id);
    state.delivery.add_cursors(id, state.topics.by_id[&id].partition_count());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sources_are_exactly_the_other_partitions_that_a_key_can_come_from() {
        for (before, count) in [(1, 4), (2, 4), (2, 3), (4, 6), (6, 9), (5, 7)] {
            let growth = Growth { ends: vec![Offset(1); before], at_ms: 0 };
            for partition in 0..count {
                let hashes = (0..1000).filter(|hash| hash % count == partition);
                let mut expected: Vec<u32> = hashes.map(|hash| hash % before as u32).collect();
                expected.retain(|&source| source != partition);
                expected.sort_unstable();
                expected.dedup();
                let sources = growth.sources_of(PartitionId(partition), count).map(|(source, _)| source.0);
                assert_eq!(Vec::from_iter(sources), expected, "{partition} of {count}, from {before}");
            }
        }
    }
}
