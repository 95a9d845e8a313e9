//! How many replicas a node's file descriptors are enough for. One that cannot open its log would never get a leader.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use weirline_record::NodeId;

use crate::{Member, Profile, Refusal, Standing, State, Topic};

/// Its open segment, and the next one or one that is being read.
const FOR_A_REPLICA: u64 = 2;
/// Its rings and sockets, and its first connections.
const FOR_A_CORE: u64 = 16;
const FOR_THE_PROCESS: u64 = 32;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error(
    "node {node} may open {limit} file descriptors, and {replicas} partition replicas need {needed}; raise its limit \
     (`ulimit -n`, or LimitNOFILE in its unit) and restart it, or use fewer partitions"
)]
pub struct DescriptorShortage {
    pub node: NodeId,
    pub limit: u64,
    pub replicas: u64,
    pub needed: u64,
}

impl Profile {
    fn descriptors_for(&self, replicas: u64) -> u64 {
        FOR_THE_PROCESS + FOR_A_CORE * u64::from(self.cores) + FOR_A_REPLICA * replicas
    }

    pub(crate) fn most_replicas(&self) -> u64 {
        self.descriptors.map_or(u64::MAX, |limit| limit.saturating_sub(self.descriptors_for(0)) / FOR_A_REPLICA)
    }
}

fn shortage_with(member: &Member, replicas: u64) -> Option<DescriptorShortage> {
    let (limit, needed) = (member.profile.descriptors?, member.profile.descriptors_for(replicas));
    (needed > limit).then_some(DescriptorShortage { node: member.id, limit, replicas, needed })
}

/// How many replicas each node holds, with one more each time that `added` names it.
fn replicas_with(state: &State, added: impl IntoIterator<Item = NodeId>) -> BTreeMap<NodeId, u64> {
    let census = state.topics.census();
    let mut counts: BTreeMap<NodeId, u64> =
        state.members.keys().map(|&node| (node, census.stored.of(node) as u64)).collect();
    added.into_iter().for_each(|node| *counts.entry(node).or_default() += 1);
    counts
}

pub(crate) fn shortages(state: &State, added: impl IntoIterator<Item = NodeId>) -> Vec<DescriptorShortage> {
    let counts = replicas_with(state, added);
    state.members.values().filter_map(|member| shortage_with(member, counts[&member.id])).collect()
}

/// Refuses new partitions that one of their nodes could not open.
pub(crate) fn check<'a>(state: &State, placement: impl Iterator<Item = &'a Vec<NodeId>>) -> Result<(), Refusal> {
    let added: Vec<NodeId> = placement.flatten().copied().collect();
    let shortages = shortages(state, added.iter().copied());
    shortages.into_iter().find(|it| added.contains(&it.node)).map_or(Ok(()), |it| Err(Refusal::Descriptors(it)))
}

/// Refuses more replicas of `topic` than the nodes could open between them.
pub(crate) fn check_for_more(state: &State, topic: &Topic, replicas: u32) -> Result<(), Refusal> {
    let mut counts = replicas_with(state, []);
    for partition in topic.partitions.iter().filter(|_| replicas > topic.settings.replicas) {
        let is_free = |it: &&Member| it.standing == Standing::Active && partition.replica_on(it.id).is_none();
        let mut free: Vec<&Member> = state.members.values().filter(is_free).collect();
        free.sort_by_key(|member| std::cmp::Reverse(member.profile.most_replicas().saturating_sub(counts[&member.id])));
        for member in free.into_iter().take((replicas as usize).saturating_sub(partition.holders().count())) {
            *counts.entry(member.id).or_default() += 1;
        }
    }
    let before = replicas_with(state, []);
    let grown = state.members.values().filter(|member| counts[&member.id] > before[&member.id]);
    let shortage = grown.filter_map(|member| shortage_with(member, counts[&member.id])).next();
    shortage.map_or(Ok(()), |it| Err(Refusal::Descriptors(it)))
}
